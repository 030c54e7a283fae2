"""Declaration of the dataclass fields of kernels and likelihoods."""

import dataclasses
from typing import Any

import equinox as eqx

from ssgp_bayes.kernels.parameters import Role


def parameter(role: Role) -> Any:
    """Declare a field as a parameter, which has a path, a range check and a default prior.

    Example:
        >>> class Level(sb.custom.Kernel):
        ...     height: float = sb.custom.parameter(sb.custom.VARIANCE)
        ...
        ...     def covariance(self, x, y):
        ...         return jnp.full((len(x), len(y)), self.height)
        >>> sb.kernel_parameters(Level(2.0, name="level"), flatten=True)
        {'level.height': 2.0}
    """
    return eqx.field(default=None, metadata={"role": role})


def get_declared_roles(cls: Any) -> dict[str, Role]:
    """Return the role of each field of ``cls`` that was declared with ``parameter``."""
    fields = dataclasses.fields(cls)
    return {field.name: field.metadata["role"] for field in fields if "role" in field.metadata}


def setting(default: Any = None) -> Any:
    """Declare a field as a setting: a static option that has no path and is never inferred.

    Example:
        >>> class Polynomial(sb.custom.Kernel):
        ...     degree: int = sb.custom.setting(2)
        ...
        ...     def covariance(self, x, y):
        ...         return (1 + x @ y.T) ** self.degree
        >>> sb.kernel_parameters(Polynomial(degree=3))
        {}
    """
    return eqx.field(default=default, static=True, kw_only=True)
