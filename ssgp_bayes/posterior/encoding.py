"""Conversion of numbers, dates and priors to and from JSON.

Decoding calls only the constructors that ``numpyro_keys`` lists, so a file cannot run other code.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import numpyro.distributions as dist

from ssgp_bayes.data.durations import Duration
from ssgp_bayes.posterior.numpyro_keys import DISTRIBUTION_KEYS, TRANSFORM_KEYS
from ssgp_bayes.posterior.zones import get_zone_name, parse_zone_text

if TYPE_CHECKING:
    import pandas as pd

Json = dict[str, Any]

_CONSTRUCTOR_TABLES = {
    "distribution": (dist, DISTRIBUTION_KEYS),
    "transform": (dist.transforms, TRANSFORM_KEYS),
}
# The constructor arguments that NumPyro stores under another attribute name.
_ATTRIBUTE_NAMES = {"base_distribution": "base_dist"}
# The keys of the arguments that NumPyro accepts as lists, but not as tuples.
_LIST_KEYS = "transforms", "parts"


class NotSerializableError(Exception):
    """The value contains a user's code, or has a type that the file format lacks."""


def encode_dates(index: pd.Index) -> tuple[np.ndarray, str]:
    """Return the integer ticks of dates or durations, and a dtype that ``decode_dates`` reads."""
    zone = getattr(index, "tz", None)
    dtype = f"datetime64[{index.unit}, {get_zone_name(zone)}]" if zone else str(index.dtype)
    return index.array.view("int64"), dtype


def decode_dates(ticks: Any, dtype: str) -> pd.Index:
    """Invert ``encode_dates``."""
    import pandas as pd

    base, _, zone = dtype.removesuffix("]").partition(", ")
    index = pd.Index(np.asarray(ticks, dtype="int64").view(f"{base}]"))
    return index.tz_localize("UTC").tz_convert(parse_zone_text(zone)) if zone else index


def encode_value(value: Any) -> Any:
    """Convert a number, array, duration, sequence or prior to JSON.

    Raises:
        NotSerializableError: If ``value`` or a part of it has another type.
    """
    if isinstance(value, Duration):
        return {"days": float(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.ndarray | np.number | jax.Array):
        return {"array": np.asarray(value).tolist()}
    if isinstance(value, tuple | list):
        return [encode_value(element) for element in value]
    if isinstance(value, dist.Distribution):
        return _encode_constructor("distribution", value)
    if isinstance(value, dist.transforms.Transform):
        return _encode_constructor("transform", value)
    raise NotSerializableError


def decode_value(data: Any) -> Any:
    """Invert ``encode_value``, and decode a kernel's dated origin. Sequences become tuples."""
    if isinstance(data, list):
        return tuple(map(decode_value, data))
    if not isinstance(data, dict):
        return data
    if "days" in data:
        return Duration(data["days"])
    if "array" in data:
        return np.asarray(data["array"])
    if "date" in data:
        return decode_dates([data["date"]], data["dtype"])[0]
    return _decode_constructor("distribution" if "distribution" in data else "transform", data)


def encode_values(values: Mapping[str, Any]) -> Json:
    """Apply ``encode_value`` to each value of a mapping."""
    return {key: encode_value(value) for key, value in values.items()}


def decode_values(data: Json) -> dict[str, Any]:
    """Invert ``encode_values``."""
    return {key: decode_value(value) for key, value in data.items()}


@lru_cache(maxsize=64)  # Pooled series share most of their priors.
def encode_prior(prior: Any) -> Json | None:
    """Convert a prior to JSON, or return ``None`` if decoding would not restore its density."""
    try:
        encoded = encode_value(prior)
        transform = dist.biject_to(prior.support)
        unconstrained = np.ones(transform.inverse_shape(prior.shape()))
        points = transform(np.multiply.outer([-1.0, 0.3], unconstrained))
        decoded_density = decode_value(encoded).log_prob(points)
        is_restored = np.allclose(decoded_density, prior.log_prob(points), rtol=1e-12)
    except NotSerializableError, TypeError, ValueError:
        return None
    return encoded if is_restored else None


def _encode_constructor(kind: str, value: Any) -> Json:
    module, table = _CONSTRUCTOR_TABLES[kind]
    key = next(
        (key for key, x in table.items() if getattr(module, x.class_name, None) is type(value)),
        None,
    )
    if key is None:
        raise NotSerializableError
    try:
        arguments = {
            argument_key: getattr(value, _ATTRIBUTE_NAMES.get(name, name))
            for argument_key, name in table[key].arguments.items()
        }
    except AttributeError:
        raise NotSerializableError from None
    encoded: Json = {kind: key, "arguments": encode_values(arguments)}
    if isinstance(value, dist.transforms.AffineTransform):
        encoded["has_positive_domain"] = value.domain is dist.constraints.positive
    return encoded


def _decode_constructor(kind: str, data: Json) -> Any:
    module, table = _CONSTRUCTOR_TABLES[kind]
    keys = table.get(data[kind])
    if keys is None or not hasattr(module, keys.class_name):
        raise ValueError(
            f"The file has the {kind} {data[kind]!r}, which this version of ssgp_bayes or of "
            "NumPyro does not define. Upgrade both."
        )
    arguments = {
        keys.arguments[key]: list(value) if key in _LIST_KEYS else value
        for key, value in decode_values(data["arguments"]).items()
    }
    if data.get("has_positive_domain"):
        arguments["domain"] = dist.constraints.positive
    return getattr(module, keys.class_name)(**arguments)
