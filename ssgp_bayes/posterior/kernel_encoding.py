"""Conversion of kernels and likelihoods to and from JSON.

Decoding calls only the constructors in the ``file_keys`` tables. A user's class is saved with the
type ``"custom"``, and is restored from the instance that the user passes to ``load``.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ssgp_bayes.data.times import read_times
from ssgp_bayes.kernels.base import Composite, Kernel
from ssgp_bayes.kernels.file_keys import COMPOSITE_KERNEL_KEYS, LEAF_KERNEL_KEYS, ClassKeys
from ssgp_bayes.kernels.keyed import KeyedKernel
from ssgp_bayes.kernels.origin import KernelWithOrigin
from ssgp_bayes.kernels.paths import get_parameter_entries, update_kernel_parameters
from ssgp_bayes.likelihoods.base import Likelihood
from ssgp_bayes.likelihoods.file_keys import LIKELIHOOD_KEYS
from ssgp_bayes.posterior.encoding import (
    Json,
    NotSerializableError,
    decode_value,
    decode_values,
    encode_dates,
    encode_value,
)

_CUSTOM_TYPE = "custom"
# Formats 1 and 2 held only the printed text of a kernel that contains a user's class.
_PRINTED_TYPE = "printed"
_COMPOSITE_TYPES = {cls: key for key, cls in COMPOSITE_KERNEL_KEYS.items()}


def encode_kernel(kernel: Kernel, with_values: bool = True) -> Json:
    """Convert a kernel to a JSON tree. Unless ``with_values``, every parameter is ``None``."""
    if isinstance(kernel, Composite) and (key := _COMPOSITE_TYPES.get(type(kernel))):
        terms = [encode_kernel(term, with_values) for term in kernel.terms]
        return {"type": key, "name": kernel.name, "terms": terms}
    roles = kernel.get_roles()
    custom_fields = [x for x in (*roles, *kernel.get_displayed_settings()) if x != "name"]
    header, fields = _identify_class(kernel, LEAF_KERNEL_KEYS, custom_fields)
    if isinstance(kernel, KeyedKernel):
        fields = {**fields, **{key: key for key in roles}}
    return header | {
        "name": kernel.name,
        "parameters": {
            key: encode_value(getattr(kernel, field)) if with_values else None
            for key, field in fields.items()
            if field in roles
        },
        "settings": {
            key: _encode_setting(kernel, field)
            for key, field in fields.items()
            if field not in roles
        },
    }


def decode_kernel(data: Json | None) -> Kernel | None:
    """Invert ``encode_kernel``, or return ``None`` if the kernel contains a user's class."""
    if data is None or data["type"] in (_CUSTOM_TYPE, _PRINTED_TYPE):
        return None
    if data["type"] in COMPOSITE_KERNEL_KEYS:
        terms = [x for x in map(decode_kernel, data["terms"]) if x is not None]
        if len(terms) < len(data["terms"]):
            return None
        return COMPOSITE_KERNEL_KEYS[data["type"]](tuple(terms), name=data["name"])
    cls, fields = LEAF_KERNEL_KEYS[data["type"]]
    values = decode_values(data["parameters"] | data["settings"])
    keyed = [{x: values.pop(x) for x in data["parameters"]}] if issubclass(cls, KeyedKernel) else []
    return cls(*keyed, name=data["name"], **{fields[key]: x for key, x in values.items()})


def decode_seasons(data: Json) -> list[Kernel]:
    """Return the seasonal terms that ``structural_kernel`` gave the saved kernel ``data``."""
    leaves = (decode_kernel(x) for x in _iter_saved_leaves(data) if x["type"] == "seasonal")
    return list(filter(None, leaves))


def restore_kernel_parameters(kernel: Kernel, data: Json) -> Kernel:
    """Return the user's ``kernel`` with the parameter values of the saved kernel ``data``.

    Raises:
        ValueError: If the two differ in a class, a name or a setting.
    """
    if data["type"] == _PRINTED_TYPE:
        return _restore_printed_kernel(kernel, data)
    actual, expected = map(_format_structure, (encode_kernel(kernel, with_values=False), data))
    if actual != expected:
        raise _build_mismatch_error(actual, expected)
    saved_leaves = _iter_saved_leaves(data)

    def restore_leaf(_: str, leaf: Kernel) -> Kernel:
        values = decode_values(next(saved_leaves)["parameters"])
        fields = _identify_class(leaf, LEAF_KERNEL_KEYS, list(values))[1]
        changes = {fields.get(key, key): value for key, value in values.items()}
        return leaf.replace(**changes) if changes else leaf

    return kernel.map_leaves(restore_leaf)


def encode_likelihood(likelihood: Likelihood, with_values: bool = True) -> Json:
    """Convert a likelihood to JSON. Unless ``with_values``, every parameter is ``None``."""
    header, fields = _identify_class(likelihood, LIKELIHOOD_KEYS, list(likelihood.parameters))
    parameters = {
        key: encode_value(getattr(likelihood, field)) if with_values else None
        for key, field in fields.items()
    }
    return header | {"parameters": parameters}


def decode_likelihood(data: Json, user_likelihood: Likelihood | None) -> Likelihood | None:
    """Invert ``encode_likelihood``. A user's class is that of ``user_likelihood``, if given."""
    values = decode_values(data["parameters"])
    if data["type"] != _CUSTOM_TYPE:
        cls, fields = LIKELIHOOD_KEYS[data["type"]]
        return cls(**{fields[key]: value for key, value in values.items()})
    if user_likelihood is None:
        return None
    if user_likelihood.display_name != data["label"]:
        raise ValueError(
            f"likelihood is {user_likelihood.display_name}, but the saved posterior has "
            f"{data['label']}. Pass the one that was fitted."
        )
    return user_likelihood.replace(values)


def _identify_class(
    instance: Kernel | Likelihood, table: Mapping[str, ClassKeys], custom_fields: list[str]
) -> tuple[Json, Mapping[str, str]]:
    """Return the JSON that identifies the class of ``instance``, and its fields by file key."""
    for key, (cls, fields) in table.items():
        if type(instance) is cls:
            return {"type": key}, fields
    header = {"type": _CUSTOM_TYPE, "label": instance.display_name}
    return header, {field: field for field in custom_fields}


def _encode_setting(leaf: Kernel, field: str) -> Any:
    value = getattr(leaf, field)
    if isinstance(leaf, KernelWithOrigin) and field == "origin" and value is not None:
        dates = read_times([value]).dates
        if dates is not None:
            ticks, dtype = encode_dates(dates)
            return {"date": int(ticks[0]), "dtype": dtype}
    try:
        return encode_value(value)
    except NotSerializableError:  # The snapshot of the user's class detects a change in it.
        return {"code": True}


def _iter_saved_leaves(data: Json) -> Iterator[Json]:
    """Yield the leaves of a saved kernel in the order of ``Kernel.map_leaves``."""
    if "terms" not in data:
        yield data
    for term in data.get("terms", ()):
        yield from _iter_saved_leaves(term)


def _format_structure(data: Json) -> str:
    """Format everything in a saved kernel except the values of its parameters."""
    if "terms" in data:
        parts = [_format_structure(term) for term in data["terms"]]
    else:
        parts = sorted(data["parameters"])
        parts += sorted(f"{key}={_format_setting(x)}" for key, x in data["settings"].items())
    if data["name"]:
        parts.append(f"name={data['name']!r}")
    return f"{data.get('label', data['type'])}({', '.join(parts)})"


def _format_setting(data: Any) -> str:
    """Format a setting. A date is in UTC, since a loaded time zone may have another name."""
    if not (isinstance(data, dict) and "date" in data):
        return str(data)
    date = decode_value(data)
    return str(date.tz_convert("UTC") if getattr(date, "tz", None) else date)


def _restore_printed_kernel(kernel: Kernel, data: Json) -> Kernel:
    if list(data["parameters"]) == list(get_parameter_entries(kernel)):
        kernel = update_kernel_parameters(kernel, decode_values(data["parameters"]))
    actual, expected = repr(kernel), data["text"]
    if actual != expected and _convert_origins_to_utc(actual) != _convert_origins_to_utc(expected):
        raise _build_mismatch_error(actual, expected)
    return kernel


def _convert_origins_to_utc(text: str) -> str:
    """Rewrite each zoned origin in a printed kernel, since a loaded zone may have another name."""
    import pandas as pd

    pattern = r"Timestamp\('([^']*)', tz='.*?'\)(?=\)|, name=)"
    return re.sub(pattern, lambda match: str(pd.Timestamp(match[1]).tz_convert("UTC")), text)


def _build_mismatch_error(actual: str, expected: str) -> ValueError:
    return ValueError(
        f"kernel is\n{actual}\nbut the saved posterior has\n{expected}\n"
        "Pass the one that was fitted."
    )
