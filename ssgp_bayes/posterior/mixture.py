"""Moments and quantiles of an equal-weight Gaussian mixture, with one component for each draw."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy import special

from ssgp_bayes.posterior.intervals import Band
from ssgp_bayes.solvers.batching import map_in_threads
from ssgp_bayes.solvers.problem import Moments

Batches = Callable[[], Iterable[Moments]]
"""A function that iterates over all the draws, in batches of shape ``(draws, targets)``."""

MAX_STORED_ENTRIES = 50_000_000
"""The limit on draws times targets to cache. Beyond it, each pass recomputes the draws."""

# Both are in probits. One more step follows, which squares the first error and cubes the second.
_PROBIT_TOLERANCE, _LINEAR_PROBIT_TOLERANCE = 1e-3, 1e-2
_PILOT_DRAWS = 32
_MAX_PASSES = 60
# The CDF is summed over blocks of this many draws times targets, which stay in cache.
_BLOCK_ENTRIES = 20_000


def cache_batches[Batch](
    iterate_batches: Callable[[], Iterable[Batch]], entry_count: int
) -> Callable[[], Iterable[Batch]]:
    """Evaluate ``iterate_batches`` once and replay its result, if ``entry_count`` is storable."""
    return list(iterate_batches()).copy if entry_count <= MAX_STORED_ENTRIES else iterate_batches


def summarize_mixture(iterate_batches: Batches, levels: Float[np.ndarray, " levels"]) -> Band:
    """Return the mixture's mean, sd and quantiles at ``levels``.

    The quantiles are found by Halley's method on the probit of the CDF, which is nearly linear. A
    few pilot draws give the initial value, so one pass yields both the moments and the first step,
    and for a long series that step converges. Cantelli's inequality brackets each quantile, and a
    step that leaves its bracket is replaced by bisection.
    """
    target_probit, tails = special.ndtri(levels)[:, None], np.minimum(levels, 1 - levels)[:, None]
    _, center, scale = compute_moments(_take_pilot_batches(iterate_batches()))
    offsets = target_probit * scale
    cdf = _CdfAccumulator(slice(None), center, scale, offsets)
    draw_count, mean, sd = compute_moments(map(cdf.add_batch, iterate_batches()))
    low, high = (mean - center + sign * sd / np.sqrt(tails) for sign in (-1, 1))
    active = np.arange(len(mean))
    for _ in range(_MAX_PASSES):
        current = offsets[:, active]
        probit, proposal, correction = cdf.compute_halley_step(target_probit, draw_count)
        is_below = probit < target_probit
        lower = np.where(is_below, np.fmax(current, low[:, active]), low[:, active])
        upper = np.where(is_below, high[:, active], np.fmin(current, high[:, active]))
        low[:, active], high[:, active] = lower, upper
        is_bracketed = (lower <= proposal) & (proposal <= upper)
        error = np.abs(probit - target_probit)
        is_accurate = (error < _PROBIT_TOLERANCE) | (
            is_bracketed & (np.maximum(error, np.abs(correction)) < _LINEAR_PROBIT_TOLERANCE)
        )
        fallback = np.where(is_accurate, current, (lower + upper) / 2)
        offsets[:, active] = np.where(is_bracketed, proposal, fallback)
        has_converged = is_accurate | ~(upper - lower > 1e-9 * sd[active])
        if not (active := active[~has_converged.all(axis=0)]).size:
            break
        cdf = _CdfAccumulator(active, center[active], sd[active], offsets[:, active])
        for batch in iterate_batches():
            cdf.add_batch(batch)
    return Band(mean, sd, center + offsets)


def _take_pilot_batches(batches: Iterable[Moments]) -> Iterator[Moments]:
    draw_count = 0
    for batch in batches:
        yield batch
        if (draw_count := draw_count + len(batch.mean)) >= _PILOT_DRAWS:
            return


def compute_empirical_quantiles(
    samples: Float[np.ndarray, "*draws targets"], levels: Float[np.ndarray, " levels"]
) -> Float[np.ndarray, "levels targets"]:
    """Return the order statistics of ``samples`` at ``levels``. It is reordered in place."""
    flat = samples.reshape(-1, samples.shape[-1])
    return np.quantile(flat, levels, axis=0, overwrite_input=True, method="inverted_cdf")


def compute_moments(batches: Iterable[Moments]) -> tuple[int, np.ndarray, np.ndarray]:
    """Return the number of draws, and the mixture's mean and standard deviation."""
    draw_count, reference = 0, None
    total: Any = 0.0
    square_total: Any = 0.0
    for means, variances in batches:
        # Offsets from the first draw avoid cancellation in the variance when the mean is large.
        reference = np.asarray(means[0]) if reference is None else reference
        offsets = means - reference
        draw_count, total = draw_count + len(means), total + offsets.sum(axis=0)
        square_total = square_total + (offsets**2 + variances).sum(axis=0)
    assert reference is not None
    variance = np.maximum(square_total / draw_count - (total / draw_count) ** 2, 0)
    return draw_count, reference + total / draw_count, np.sqrt(variance)


class _CdfAccumulator:
    """Sums of the components' CDF and its first two derivatives, at ``center + offsets``."""

    def __init__(
        self, targets: Any, center: np.ndarray, scale: np.ndarray, offsets: np.ndarray
    ) -> None:
        self._targets, self._center, self._offsets = targets, center, offsets.copy()
        self._min_sd = 1e-12 * scale + 1e-150
        self._sums = np.zeros((3, *offsets.shape))

    def add_batch(self, batch: Moments) -> Moments:
        selected = Moments(*(moment[:, self._targets] for moment in batch))
        length = max(1, _BLOCK_ENTRIES // len(batch.mean))
        blocks = [slice(start, start + length) for start in range(0, len(self._center), length)]
        map_in_threads(partial(self._add_block, selected), blocks)
        return batch

    def _add_block(self, batch: Moments, targets: slice) -> None:
        means, variances = (moment[:, targets] for moment in batch)
        inverse_sd = 1 / np.maximum(np.sqrt(variances), self._min_sd[targets])
        z = (self._offsets[:, None, targets] - (means - self._center[targets])) * inverse_sd
        with np.errstate(all="ignore"):
            density = np.exp(-0.5 * z * z) * inverse_sd
            for total, term in zip(
                self._sums, (special.ndtr(z), density, -density * z * inverse_sd), strict=True
            ):
                total[:, targets] += term.sum(axis=1)

    def compute_halley_step(
        self, target_probit: np.ndarray, draw_count: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the probit, the next offsets, and the relative correction to Newton's step."""
        cdf, density, density_derivative = self._sums / draw_count
        probit = special.ndtri(np.minimum(cdf, 1.0))
        with np.errstate(all="ignore"):
            probit_derivative = density * np.exp(0.5 * probit**2)
            newton_step = (target_probit - probit) / probit_derivative
            curvature = density_derivative / density + probit * probit_derivative
            correction = 0.5 * newton_step * curvature
            halley_step = newton_step / (1 + np.clip(correction, -0.5, 0.5))
            return probit, self._offsets + halley_step, correction
