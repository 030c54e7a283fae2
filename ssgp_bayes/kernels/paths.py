"""Access to a kernel's parameters by path."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from ssgp_bayes.kernels.base import Kernel, require_kernel
from ssgp_bayes.kernels.parameters import Parameter, Role, read_parameter


class ParameterEntry(NamedTuple):
    value: Parameter
    """The fixed value or the prior, or ``None`` if the parameter was omitted."""
    role: Role


def get_parameter_entries(kernel: Kernel) -> dict[str, ParameterEntry]:
    """Return the value and the role of each parameter, keyed by path, depth first."""
    return {
        prefix + field: ParameterEntry(getattr(leaf, field), role)
        for prefix, leaf in require_kernel(kernel).iter_leaves()
        for field, role in leaf.get_roles().items()
    }


def kernel_parameters(kernel: Kernel, flatten: bool = False) -> dict[str, Any]:
    """Return the kernel's parameters, depth first.

    An omitted parameter is reported as 1, and a duration in days. The result is nested dicts or,
    with ``flatten``, one dict keyed by paths such as ``"kernel2.kernel1.period"``. The ``name`` of
    a kernel replaces the path prefix that it would inherit.

    Example:
        >>> kernel = sb.constant_kernel(2.0) + sb.cosine_kernel(period=7.0, name="week")
        >>> sb.kernel_parameters(kernel)
        {'kernel1': {'variance': 2.0}, 'week': {'variance': 1.0, 'period': 7.0}}
        >>> sb.kernel_parameters(kernel, flatten=True)
        {'kernel1.variance': 2.0, 'week.variance': 1.0, 'week.period': 7.0}
    """
    flat = {
        path: 1.0 if value is None else value
        for path, (value, _) in get_parameter_entries(kernel).items()
    }
    if flatten:
        return flat
    nested: dict[str, Any] = {}
    for path, value in flat.items():
        *branches, field = path.split(".")
        node = nested
        for branch in branches:
            node = node.setdefault(branch, {})
        node[field] = value
    return nested


def update_kernel_parameters(kernel: Kernel, values: Mapping[str, Parameter]) -> Kernel:
    """Return a kernel with the parameters at the given paths replaced. A value may be a prior.

    Example:
        >>> kernel = sb.cosine_kernel(period=7.0, name="week")
        >>> sb.update_kernel_parameters(kernel, {"week.variance": dist.HalfNormal(2.0)})
        Cosine(variance=HalfNormal(2), period=7, name='week')
    """
    check_paths(values, get_parameter_entries(kernel))

    def update_leaf(prefix: str, leaf: Kernel) -> Kernel:
        changes = {
            field: read_parameter(values[prefix + field], role, prefix + field, allow_batch=True)
            for field, role in leaf.get_roles().items()
            if prefix + field in values
        }
        return leaf.replace(**changes) if changes else leaf

    return kernel.map_leaves(update_leaf)


def substitute_parameters(kernel: Kernel, values: Mapping[str, Parameter]) -> Kernel:
    """Return ``kernel`` updated with ``values``, ignoring keys that are not parameter paths."""
    known_paths = get_parameter_entries(kernel)
    return update_kernel_parameters(kernel, {k: v for k, v in values.items() if k in known_paths})


def check_paths(paths: Iterable[str], known_paths: Collection[str]) -> None:
    """Raise ``ValueError`` for a path that is not in ``known_paths``, and suggest the closest."""
    for path in paths:
        if path not in known_paths:
            nearest = difflib.get_close_matches(str(path), list(known_paths), n=1, cutoff=0)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            raise ValueError(
                f"{path!r} is not a known path.{hint} The paths are: {', '.join(known_paths)}."
            )
