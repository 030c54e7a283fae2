"""Extreme quantiles of the priors, for selecting truncation orders before sampling."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from numpyro.distributions import Normal
from numpyro.distributions.transforms import AffineTransform, ExpTransform
from scipy.special import ndtri

from ssgp_bayes.data.arrays import is_traced
from ssgp_bayes.data.keys import make_key
from ssgp_bayes.distributions.sampling import get_kernel_priors
from ssgp_bayes.distributions.shapes import PerMember
from ssgp_bayes.kernels.base import Kernel, to_numeric_kernel
from ssgp_bayes.kernels.parameters import VARIANCE, Parameter, is_prior
from ssgp_bayes.kernels.paths import get_parameter_entries, update_kernel_parameters
from ssgp_bayes.solvers.problem import Problem, Rows
from ssgp_bayes.solvers.truncation import TruncationTolerance

PRIOR_TAIL_PROBABILITY = 0.001
# All parameters are at their worst-case quantiles together, so the typical error is far smaller.
PRIOR_QUANTILE_TOLERANCE = TruncationTolerance(1e-2, 5e-2)

_QUANTILE_DRAW_COUNT = 20_000
_MIN_QUANTILE, _MAX_QUANTILE = 1e-300, 1e300


def build_prior_corner_problems(problem: Problem, tail: float) -> list[Problem]:
    """Return ``problem`` at the corners of its priors' ``tail`` and ``1 - tail`` quantiles.

    Variances take the upper quantile, and the noise takes the lower one. A leaf's other parameters
    take all four combinations, alternating by position. With ``tail=0.5``, the only corner is at
    the medians.
    """
    kernel = problem.kernel
    quantiles = {
        path: compute_prior_quantiles(value, tail)
        for path, (value, _) in get_parameter_entries(kernel).items()
    }

    def build_corner_kernel(corner_index: int) -> Kernel:
        values = {}
        for prefix, leaf in kernel.iter_leaves():
            for position, (field, role) in enumerate(leaf.get_roles().items()):
                quantile_index = 1 if role == VARIANCE else (corner_index >> position % 2) & 1
                values[prefix + field] = quantiles[prefix + field][quantile_index]
        return to_numeric_kernel(update_kernel_parameters(kernel, values))

    noise = compute_prior_quantiles(problem.noise, tail)[0]
    corner_count = 4 if tail < 0.5 else 1
    return [
        problem._replace(kernel=build_corner_kernel(index), noise=noise)
        for index in range(corner_count)
    ]


def iterate_prior_corners(kernel: Kernel, noise: Parameter) -> Iterator[tuple[Kernel, Parameter]]:
    """Yield ``kernel`` and ``noise`` at each corner of their priors. Fixed values are unchanged."""
    zero, prior_paths = np.zeros(()), get_kernel_priors(kernel)
    problem = Problem(kernel, noise, Rows(zero, zero, zero))
    for corner in build_prior_corner_problems(problem, PRIOR_TAIL_PROBABILITY):
        entries = get_parameter_entries(corner.kernel)
        yield (
            update_kernel_parameters(kernel, {path: entries[path].value for path in prior_paths}),
            PerMember(corner.noise) if is_prior(noise) else noise,
        )


def compute_prior_quantiles(value: Parameter, tail: float) -> Any:
    """Return the ``tail`` and ``1 - tail`` quantiles of a prior, or a fixed ``value`` twice.

    They are estimated from draws, because few NumPyro distributions implement ``icdf``.
    """
    if not is_prior(value):
        return value, value
    if is_traced(value):
        traced_draw = value.sample(make_key(0))
        return traced_draw, traced_draw
    if (shift := _get_log_normal_shift(value)) is not None:  # Its closed form compiles nothing.
        loc, scale = np.broadcast_arrays(value.base_dist.loc, value.base_dist.scale)
        log_quantiles = loc + np.multiply.outer(ndtri([tail, 1 - tail]), scale)
        return shift + np.exp(np.clip(log_quantiles, np.log(_MIN_QUANTILE), np.log(_MAX_QUANTILE)))
    try:
        with jax.ensure_compile_time_eval():
            draws = np.asarray(value.sample(make_key(0), (_QUANTILE_DRAW_COUNT,)))
    except NotImplementedError:  # An improper prior gets unbounded tails and a median of 1.
        draws = np.multiply.outer([_MIN_QUANTILE, 1.0, _MAX_QUANTILE], np.ones(value.shape()))
    return np.clip(
        np.quantile(draws, [tail, 1 - tail], axis=0, method="nearest"), _MIN_QUANTILE, _MAX_QUANTILE
    )


def _get_log_normal_shift(prior: Any) -> float | None:
    """Return ``c`` if ``prior`` is ``c`` plus a log-normal, as each default scale prior is."""
    if type(getattr(prior, "base_dist", None)) is not Normal:
        return None
    match getattr(prior, "transforms", None):
        case [ExpTransform()]:
            return 0.0
        case [ExpTransform(), AffineTransform(loc=float(shift), scale=float(1.0))]:
            return shift
    return None
