"""Forward-mode differentiation along a few directions, with symbolic zeros in each."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

type PrimalAndTangents[Value] = list[Value]
"""The primal value, then its tangent along each direction. ``None`` is a symbolic zero leaf."""


def apply_jvp(
    function: Callable[..., Any], *arguments: PrimalAndTangents[Any]
) -> PrimalAndTangents[Any]:
    """Evaluate ``function`` and its JVP along each direction of ``arguments``.

    Each direction is traced separately, so operations that do not depend on it are omitted.
    """
    primals, *directions = zip(*arguments, strict=True)
    if not directions:
        return [function(*primals)]
    results = [eqx.filter_jvp(function, primals, tangents) for tangents in directions]
    return [results[0][0], *(tangent for _, tangent in results)]


def instantiate_zeros[Value](values: PrimalAndTangents[Value]) -> PrimalAndTangents[Value]:
    """Replace symbolic zeros by arrays, because a loop carry must have a fixed structure."""
    primal, *tangents = values
    return [primal, *(eqx.combine(x, jax.tree.map(jnp.zeros_like, primal)) for x in tangents)]
