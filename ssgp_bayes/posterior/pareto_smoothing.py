"""Pareto-smoothed importance sampling (PSIS), vectorized over the left-out observations.

The algorithm is that of Vehtari et al. (2024). Its results equal those of ArviZ's ``psislw``, which
smooths one observation at a time.
"""

import math

import numpy as np
from jaxtyping import Float
from scipy import special

type RowValues = Float[np.ndarray, " rows"]

_MIN_TAIL_LENGTH = 5
# The Pareto k is shrunk toward the first, with the weight of the second in draws.
_PRIOR_SHAPE, _PRIOR_DRAW_COUNT = 0.5, 10


@np.errstate(all="ignore")
def smooth_log_weights(
    log_ratios: Float[np.ndarray, "rows draws"], relative_ess: float
) -> tuple[Float[np.ndarray, "rows draws"], RowValues]:
    """Return the smoothed log weights, which are not normalized, and each row's Pareto k.

    A row whose tail cannot be fitted keeps its ratios, and has a Pareto k that is not finite.
    """
    draw_count = log_ratios.shape[1]
    is_long = draw_count * relative_ess > 225
    length = int(3 * math.sqrt(draw_count / relative_ess)) if is_long else draw_count // 5
    length = max(length, _MIN_TAIL_LENGTH)
    log_weights = log_ratios - log_ratios.max(axis=1, keepdims=True)
    # The first of these is the cutoff: the largest weight that is not in the tail.
    indices = np.argpartition(log_weights, -length - 1)[:, -length - 1 :]
    rows = np.arange(len(indices))[:, None]
    indices = indices[rows, np.argsort(log_weights[rows, indices])]
    cutoff, tail = np.split(log_weights[rows, indices], [1], axis=1)
    shape, scale = _fit_generalized_pareto(-np.exp(tail) * np.expm1(cutoff - tail))
    shape = np.where(np.isfinite(log_weights).all(axis=1), shape, np.nan)
    exponential_quantiles = -np.log1p(-np.arange(0.5, length) / length)
    quantiles = exponential_quantiles * special.exprel(shape[:, None] * exponential_quantiles)
    smoothed = np.minimum(np.log(np.exp(cutoff) + scale[:, None] * quantiles), 0.0)
    log_weights[rows, indices[:, 1:]] = np.where(np.isfinite(shape)[:, None], smoothed, tail)
    return log_weights, shape


def _fit_generalized_pareto(
    exceedances: Float[np.ndarray, "rows length"],
) -> tuple[RowValues, RowValues]:
    """Return Zhang and Stephens' (2009) estimates of the shape and scale of each sorted row."""
    length = exceedances.shape[1]
    quartile, grid_size = exceedances[:, int(length / 4 - 0.5)], 30 + math.isqrt(length)

    def estimate_shape(theta: RowValues) -> RowValues:
        return np.log1p(-theta[:, None] * exceedances).mean(axis=1)

    offsets = 1 - np.sqrt(grid_size / np.arange(0.5, grid_size))
    grid = offsets[:, None] / (3 * quartile) + 1 / exceedances[:, -1]
    shapes = np.array([estimate_shape(theta) for theta in grid])
    weights = special.softmax(length * (np.log(-grid / shapes) - shapes - 1), axis=0)
    shape = estimate_shape(theta := (grid * weights).sum(axis=0))
    shrunk = (length * shape + _PRIOR_DRAW_COUNT * _PRIOR_SHAPE) / (length + _PRIOR_DRAW_COUNT)
    shrunk = np.where(np.isnan(shrunk), np.inf, shrunk)
    return np.where(quartile > exceedances[:, 0], shrunk, np.nan), -shape / theta
