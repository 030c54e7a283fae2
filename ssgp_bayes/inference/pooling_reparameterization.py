"""Fit the coordinates of partial pooling: a Gaussian approximation of each series' likelihood.

The model's ``approximations`` hold their natural parameters. Given the population,
the series are independent. So one pair of gradients gives a finite difference in one parameter for
every series at once, and the number of gradients does not grow with the number of series.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from ssgp_bayes.inference.log_density import CompiledLogDensity, LogDensity, Point, draw_key
from ssgp_bayes.inference.mode_search import (
    PRIOR_DRAW_COUNT,
    compute_value_and_gradient,
    draw_prior,
    replace_nonfinite_potential,
)
from ssgp_bayes.inference.optimization import Potential, Vector, minimize_potential
from ssgp_bayes.inference.result import Variables
from ssgp_bayes.inference.series_modes import (
    Points,
    QuadraticExpansion,
    Values,
    build_mixture_approximations,
    search_series_modes,
)
from ssgp_bayes.inference.workers import WorkerPool
from ssgp_bayes.model.multi_series import MultiSeriesModel
from ssgp_bayes.model.pooling import SPREAD, GaussianNaturalParameters, PoolingCoordinates

FrameFunction = Callable[[Vector], PoolingCoordinates]

_MAX_ROUNDS, _MAX_EVALUATIONS_PER_ROUND = 8, 40
_DIFFERENCE_STEP = 1e-3
# In each series' posterior standard deviations.
_TOLERANCE_SD = 0.1
_PINNING_PRECISION = 1e10
_MAX_INCREASE_NATS = 2.0
# With one more nat per parameter, this gain is larger than a wider prior alone would explain.
_MIN_GAIN_NATS = 5.0
# Subtracted from each log spread, it gives a start for the mode at which all series agree.
_SPREAD_REDUCTION = 4.0


class Centering(NamedTuple):
    """A model with one component per series, and a mode ``z`` of its posterior."""

    model: MultiSeriesModel
    z: Vector
    frame: PoolingCoordinates

    @property
    def point(self) -> Points:
        """Each series' unconstrained parameters at that mode."""
        return np.asarray(self.frame.center + self.frame.spread * self.frame.v)


def fit_pooling_reparameterization(
    model: MultiSeriesModel,
    series_starts: Sequence[Variables],
    workers: WorkerPool,
    rng: np.random.Generator,
) -> tuple[MultiSeriesModel, tuple[Vector, ...]]:
    """Return ``model`` with its approximations fitted, and starting points for the mode search.

    Entry ``k`` of ``series_starts`` has every series' sites at its ``k``-th best mode when fitted
    independently. It is empty unless a period is free.
    """
    assert model.approximations is not None
    log_density = CompiledLogDensity(model)
    compile_async = log_density.compile_async
    keys = np.stack([draw_key(rng) for _ in range(PRIOR_DRAW_COUNT)])
    z, dense_block = np.zeros(log_density.dimension), slice(log_density.dense_dimension)
    compile_async(compute_value_and_gradient, z)  # `_fit_centering` then finds it in the cache.
    series_program = compile_async(_evaluate_series, z, model.approximations.information_vector)
    z[dense_block] = np.nanmedian(compile_async(draw_prior, keys)(keys), axis=0)[dense_block]
    starts = [compile_async(_unconstrain_sites, z, sites)(z, sites) for sites in series_starts]
    prior_spread = compile_async(_compute_frame, z)(z).spread
    initial = _fit_centering(model, z, starts[0] if starts else None, workers)

    def evaluate(u: Points) -> tuple[Values, Points]:
        workers.report_progress()
        value, gradient = series_program(initial.z, u)
        is_finite = np.isfinite(value) & np.isfinite(gradient).all(axis=1)
        return np.where(is_finite, value, -np.inf), np.where(is_finite[:, None], gradient, 0.0)

    # A small population spread can keep an outlying series in the wrong mode. So each series'
    # search uses a prior as wide as its largest deviation, in units of the prior spread. That
    # includes its independent modes, to which all the series may move together.
    center = np.median(initial.point, axis=0)
    deviations = np.abs(np.stack([initial.point, *starts]) - center) / prior_spread
    max_deviation = deviations.max(axis=(0, 2))[:, None]
    sd = np.maximum(initial.frame.spread, max_deviation * prior_spread)
    distance = 2 * np.maximum(max_deviation, 1.0) * prior_spread
    directions = np.vstack([np.eye(len(center)), -np.eye(len(center))])
    starts.append(np.broadcast_to(center, sd.shape))
    starts += [initial.point + distance * direction for direction in directions]
    best_point, other_points = search_series_modes(
        evaluate, initial.point, starts, center, sd, workers
    )
    gain = evaluate(best_point)[0] - evaluate(initial.point)[0]
    final = initial
    if (is_better := gain > _MIN_GAIN_NATS + len(center)).any():
        start = np.where(is_better[:, None], best_point, initial.point)
        final = _fit_centering(model, z, start, workers)
    expansions = [
        QuadraticExpansion.from_log_likelihood(evaluate, point, sd)
        for point in [final.point, initial.point, *other_points]
    ]
    approximations = build_mixture_approximations(
        expansions, np.broadcast_to(final.frame.spread, sd.shape)
    )
    if approximations is None:
        return final.model, (final.z,)
    is_spread = np.concatenate(
        [np.full(shape, SPREAD in name).ravel() for name, shape in log_density.shapes]
    )
    extra_starts = initial.z, final.z, final.z - _SPREAD_REDUCTION * is_spread
    return model.with_approximations(approximations), extra_starts


def _fit_centering(
    model: MultiSeriesModel, z: Vector, start: Points | None, workers: WorkerPool
) -> Centering:
    """Alternate between minimizing the potential and re-expanding each series' log-likelihood.

    If ``start`` is given, the first expansion is at that value of each series' parameters.
    """
    assert model.approximations is not None
    series_count, pooled_count = model.approximations.information_vector.shape
    dense_dimension = len(z) - series_count * pooled_count

    def compile_programs(model: MultiSeriesModel) -> tuple[Potential, FrameFunction]:
        log_density = CompiledLogDensity(model)
        program = log_density.compile_async(compute_value_and_gradient, z)
        compute_frame = log_density.compile_async(_compute_frame, z)
        return replace_nonfinite_potential(program, workers), compute_frame

    if start is not None:
        precision = _PINNING_PRECISION * np.tile(np.eye(pooled_count), (series_count, 1, 1))
        pinned = GaussianNaturalParameters(precision, _PINNING_PRECISION * start)
        model = dataclasses.replace(model, approximations=pinned)
    workers.begin_stage("centering", _MAX_ROUNDS)
    potential, compute_frame = compile_programs(model)
    best, best_value = Centering(model, z, compute_frame(z)), np.inf
    for round_index in range(_MAX_ROUNDS):
        if round_index > 0 or start is None:
            # A few steps are enough, since each round gives the next one better coordinates.
            _, z = minimize_potential(
                potential, z, np.ones_like(z), max_evaluations=_MAX_EVALUATIONS_PER_ROUND
            )
        has_converged = round_index > 0 and np.abs(z[dense_dimension:]).max() < _TOLERANCE_SD
        frame = compute_frame(z)
        model = dataclasses.replace(
            model, approximations=_expand_log_likelihood(potential, z, frame)
        )
        potential, compute_frame = compile_programs(model)
        z = _convert_to_new_frame(compute_frame, z, frame)
        # `value` is the negative Laplace log evidence. If it rises, a series is converging to a
        # narrow mode of little probability mass.
        if not (value := potential(z)[0]) < best_value + _MAX_INCREASE_NATS:
            break
        best, best_value = Centering(model, z, frame), min(value, best_value)
        workers.report_progress(1)
        if has_converged:
            break
    return best


def _expand_log_likelihood(
    potential: Potential, z: Vector, frame: PoolingCoordinates
) -> GaussianNaturalParameters:
    """Expand each series' log-likelihood to second order, with negative precisions set to 0."""
    center, spread, cholesky, v, _ = map(np.asarray, frame)
    series_count, pooled_count = v.shape

    def compute_offset_gradient(step: np.ndarray) -> Points:
        """Add ``step`` to every series' offsets, and return the gradient in those offsets."""
        shifted = z + np.append(np.zeros(len(z) - v.size), np.tile(step, series_count))
        return potential(shifted)[1][-v.size :].reshape(v.shape)

    identity = np.eye(pooled_count)
    differences = [
        compute_offset_gradient(step) - compute_offset_gradient(-step)
        for step in _DIFFERENCE_STEP * identity
    ]
    hessian = np.stack(differences, axis=1) / (2 * _DIFFERENCE_STEP)
    scaled_precision = cholesky @ (hessian + hessian.mT) @ cholesky.mT / 2 - identity
    eigenvalues, eigenvectors = np.linalg.eigh(scaled_precision)
    scaled_precision = (eigenvectors * np.maximum(eigenvalues, 0)[:, None]) @ eigenvectors.mT
    precision = scaled_precision / np.outer(spread, spread)
    gradient = (v - np.matvec(cholesky, compute_offset_gradient(np.zeros(pooled_count)))) / spread
    information_vector = gradient + np.matvec(precision, center + spread * v)
    return GaussianNaturalParameters(precision, information_vector)


def _convert_to_new_frame(
    compute_frame: FrameFunction, z: Vector, old_frame: PoolingCoordinates
) -> Vector:
    """Return ``z`` in the coordinates of ``compute_frame``, with every parameter unchanged."""
    dense_block = z[: len(z) - old_frame.v.size]
    new_frame = compute_frame(np.append(dense_block, np.zeros(old_frame.v.size)))
    offsets = np.matvec(new_frame.precision_cholesky.mT, old_frame.v - new_frame.v)
    return np.append(dense_block, offsets)


def _compute_frame(density: LogDensity, z: Point) -> PoolingCoordinates:
    return density.replay(density.model.sample_pooling_coordinates, z)[1]


def _unconstrain_sites(density: LogDensity, z: Point, values: dict[str, Any]) -> Any:
    return density.replay(lambda: density.model.unconstrain(values), z)[1]


def _evaluate_series(density: LogDensity, z: Point, u: Array) -> tuple[Array, Array]:
    """Return each series' log density at its pooled parameters ``u``, and the gradient in ``u``."""

    def compute_total(u: Array) -> tuple[Array, Array]:
        values = density.replay(lambda: density.model.compute_log_densities(u), z)[1]
        return values.sum(), values

    gradient, values = jax.grad(compute_total, has_aux=True)(u)
    return values, gradient
