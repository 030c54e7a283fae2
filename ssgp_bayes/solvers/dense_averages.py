"""The covariance of averages over intervals, by quadrature, for the dense solver."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ssgp_bayes.kernels.base import Kernel
from ssgp_bayes.kernels.origin import KernelWithOrigin
from ssgp_bayes.solvers.problem import Rows
from ssgp_bayes.statespace.averages import get_quadrature_rule

# It gives nine digits for intervals of up to about six length scales or two periods.
_NODE_COUNT = 12


def map_rows(function: Callable[[Rows], Array], rows: Rows, batch_size: int = 1024) -> Array:
    """Apply ``function`` to each of ``rows``, as a ``Rows`` of length 1."""
    columns, scalars = eqx.partition(jax.tree.map(jnp.asarray, rows), lambda leaf: leaf.ndim > 0)

    def apply_to_row(row: Rows) -> Array:
        return function(eqx.combine(jax.tree.map(lambda x: x[None], row), scalars))

    return jax.lax.map(apply_to_row, columns, batch_size=batch_size)


def average_covariance(
    observe_instants: Callable[[Rows, Rows], Array], kernel: Kernel, left: Rows, right: Rows
) -> Float[Array, "left right"]:
    """Average over both intervals, in pieces that end wherever the integrand may have a kink."""
    origins = [x.kink_time for _, x in kernel.iter_leaves() if isinstance(x, KernelWithOrigin)]

    def average_pair(first: Rows, second: Rows) -> Array:
        def evaluate(s: Array, t: Array) -> Array:
            pair = (
                x._replace(x=time[None], intervals=None) for x, time in ((first, s), (second, t))
            )
            return observe_instants(*pair)[0, 0]

        def average_second(s: Array) -> Array:
            return _average_function(lambda t: evaluate(s, t), second, [s, *origins])

        ends = [second.x[0] + sign * _get_width(second) / 2 for sign in (-1, 1)]
        return _average_function(average_second, first, [*ends, *origins])

    @jax.checkpoint
    def average_row(row: Rows) -> Array:
        return map_rows(lambda other: average_pair(row, other), right)

    return map_rows(average_row, left, batch_size=1)


def _get_width(row: Rows) -> Any:
    return 0.0 if row.intervals is None else row.intervals.sum()


def _average_function(function: Callable[[Array], Array], row: Rows, kinks: list[Array]) -> Array:
    center, width = jnp.asarray(row.x[0]), _get_width(row)
    if row.intervals is None:
        return function(center)
    fractions = (jnp.stack(kinks) - center) / jnp.where(width > 0, width, 1.0)
    # The integral does not depend on where it is split.
    fractions = jnp.sort(jnp.clip(jax.lax.stop_gradient(fractions), -0.5, 0.5))
    edges = jnp.concatenate([jnp.array([-0.5]), fractions, jnp.array([0.5])])
    (nodes, weights), lengths = get_quadrature_rule(_NODE_COUNT), jnp.diff(edges)[:, None]
    times = center + width * (edges[:-1, None] + lengths * nodes)
    return jax.vmap(function)(times.ravel()) @ (lengths * weights).ravel()
