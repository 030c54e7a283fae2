"""Find the modes of each series under partial pooling.

Given the population, the series are independent. So one gradient of the model advances a separate
BFGS run for every series, and the number of gradients does not grow with the number of series.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ssgp_bayes.inference.batched_bfgs import minimize_batch
from ssgp_bayes.inference.workers import WorkerPool
from ssgp_bayes.model.pooling import ComponentAssignment, GaussianNaturalParameters

Values = Float[np.ndarray, " series"]
Points = Float[np.ndarray, "series pooled"]
Matrices = Float[np.ndarray, "series pooled pooled"]
LogLikelihood = Callable[[Points], tuple[Values, Points]]
"""Each series' log-likelihood and its gradient, at that series' unconstrained parameters."""

MAX_MODES_PER_SERIES = 8
NEGLIGIBLE_MODE_NATS = 10.0
"""A mode whose log mass is this far below its series' best is dropped."""

_MAX_ITERATIONS = 60
# In prior standard deviations. It is smaller than the width of a period's peak.
_DIFFERENCE_STEP = 1e-7
_MIN_SEPARATION_SD = 3.0


class QuadraticExpansion(NamedTuple):
    """Each series' log-likelihood to second order at ``point``, with no negative curvature."""

    point: Points
    value: Values
    gradient: Points
    precision: Matrices

    @classmethod
    def from_log_likelihood(
        cls, evaluate: LogLikelihood, point: Points, sd: Points
    ) -> QuadraticExpansion:
        """Expand by finite differences, with steps in units of the prior ``sd``."""
        value, gradient = evaluate(point)
        steps = [_DIFFERENCE_STEP * sd * axis for axis in np.eye(point.shape[1])]
        differences = np.stack([sd * (gradient - evaluate(point + x)[1]) for x in steps], axis=1)
        curvatures, eigenvectors = np.linalg.eigh(
            (differences + differences.mT) / (2 * _DIFFERENCE_STEP)
        )
        scaled = (eigenvectors * np.maximum(curvatures, 0)[:, None]) @ eigenvectors.mT
        return cls(point, value, gradient, scaled / (sd[:, :, None] * sd[:, None]))

    def compute_scaled_precision(self, sd: Points) -> Matrices:
        """Return the posterior precision of ``u / sd`` under a normal prior with that ``sd``."""
        return self.precision * sd[:, :, None] * sd[:, None] + np.eye(sd.shape[1])

    def compute_log_mass(self, center: Points, sd: Points) -> Values:
        """Return the Laplace estimate of each mode's mass under ``Normal(center, sd)``."""
        log_prior = -(((self.point - center) / sd) ** 2).sum(axis=1) / 2
        return self.value + log_prior - np.linalg.slogdet(self.compute_scaled_precision(sd))[1] / 2

    def is_separate_from(self, point: Points, sd: Points) -> Bool[np.ndarray, " series"]:
        offset = (point - self.point) / sd
        squares = np.vecdot(offset, np.matvec(self.compute_scaled_precision(sd), offset))
        return squares > _MIN_SEPARATION_SD**2


def search_series_modes(
    evaluate: LogLikelihood,
    current: Points,
    starts: list[Points],
    center: Points,
    sd: Points,
    workers: WorkerPool,
) -> tuple[Points, list[Points]]:
    """Return each series' best mode, and its modes outside the basin of ``current``, best first.

    The prior is ``Normal(center, sd)``. A series with fewer modes than others repeats ``current``.
    """

    def maximize(start: Points) -> QuadraticExpansion:
        mode = _maximize_posterior(evaluate, start, center, sd)
        workers.report_progress(1)
        return mode

    workers.begin_stage("searching each series", 1 + len(starts))
    modes = workers.map(maximize, [current, *starts])
    points = np.stack([mode.point for mode in modes])
    log_masses = np.stack([mode.compute_log_mass(center, sd) for mode in modes])
    is_kept = _flag_distinct(modes, sd) & (log_masses > log_masses.max(0) - NEGLIGIBLE_MODE_NATS)
    is_kept[0] = False  # It is the mode of `current`.
    order = np.argsort(np.where(is_kept, -log_masses, np.inf), axis=0)
    order = order[: min(is_kept.sum(axis=0).max(), MAX_MODES_PER_SERIES - 1)]
    series = np.arange(len(current))
    others = np.where(is_kept[order, series, None], points[order, series], current)
    return points[log_masses.argmax(axis=0), series], list(others)


def build_mixture_approximations(
    expansions: list[QuadraticExpansion], sd: Points
) -> GaussianNaturalParameters | None:
    """Make each distinct expansion a component. Return ``None`` if every series has only one."""
    is_distinct = _flag_distinct(expansions, sd).T
    if not is_distinct[:, 1:].any():
        return None
    point, value, gradient, precision = (
        np.stack(field, axis=1)[is_distinct] for field in zip(*expansions, strict=True)
    )
    counts = is_distinct.sum(axis=1)
    table = np.full((len(counts), counts.max()), -1)
    table[np.arange(counts.max()) < counts[:, None]] = np.arange(counts.sum())
    information_vector = gradient + np.matvec(precision, point)
    constant = value - np.vecdot(point, gradient + information_vector) / 2
    return GaussianNaturalParameters(
        precision,
        information_vector,
        ComponentAssignment(np.nonzero(is_distinct)[0], table, constant),
    )


def _flag_distinct(modes: list[QuadraticExpansion], sd: Points) -> Bool[np.ndarray, "modes series"]:
    """Flag the first mode, and each later one that is separate from every flagged one before it."""
    flags = [np.ones(len(sd), dtype=bool)]
    for mode in modes[1:]:
        is_separate = [
            ~flag | earlier.is_separate_from(mode.point, sd)
            for flag, earlier in zip(flags, modes, strict=False)
        ]
        flags.append(np.all(is_separate, axis=0) & np.isfinite(mode.value))
    return np.stack(flags)


def _maximize_posterior(
    evaluate: LogLikelihood, start: Points, center: Points, sd: Points
) -> QuadraticExpansion:
    """Maximize each series' log-likelihood plus the log density of ``Normal(center, sd)``."""

    def evaluate_potential(x: Points, _: np.ndarray) -> tuple[Values, Points]:
        value, gradient = evaluate(center + sd * x)
        return (x**2).sum(axis=1) / 2 - value, x - sd * gradient

    x = (start - center) / sd
    expansion = QuadraticExpansion.from_log_likelihood(evaluate, start, sd)
    inverse_hessian = np.linalg.pinv(expansion.compute_scaled_precision(sd), hermitian=True)
    x, _ = minimize_batch(evaluate_potential, x, inverse_hessian, _MAX_ITERATIONS)
    return QuadraticExpansion.from_log_likelihood(evaluate, center + sd * x, sd)
