"""Pairwise distances between inputs, in units of the length scale."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from ssgp_bayes.kernels.base import Points

PairwiseMatrix = Float[Array, "rows columns"]
LengthScale = Float[Array, "*dimensions"]


def compute_lag(x: Points, y: Points, dimension: int = 0) -> PairwiseMatrix:
    """Return ``x − y`` along ``dimension``. Subtracting before scaling avoids cancellation."""
    return x[:, dimension, None] - y[None, :, dimension]


def compute_squared_distance(x: Points, y: Points, length_scale: LengthScale) -> PairwiseMatrix:
    # Per-dimension terms fuse into one loop, without an (n, m, dimensions) intermediate array.
    inverse_scales = jnp.broadcast_to(1 / length_scale, x.shape[1:])
    squares = [(compute_lag(x, y, i) * inverse_scales[i]) ** 2 for i in range(x.shape[1])]
    return sum(squares[1:], squares[0])


def compute_distance(x: Points, y: Points, length_scale: LengthScale) -> PairwiseMatrix:
    if x.shape[1] == 1:
        return jnp.abs(compute_lag(x, y)) * (1 / length_scale)
    squared = compute_squared_distance(x, y, length_scale)
    # The derivative of the square root is infinite at 0.
    return jnp.where(squared == 0, 0.0, jnp.sqrt(jnp.where(squared == 0, 1.0, squared)))
