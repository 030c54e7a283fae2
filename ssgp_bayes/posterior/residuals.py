"""Residuals of a fit: innovations, their autocorrelation, and leave-one-out PIT values."""

from typing import Any

import numpy as np
import xarray as xr
from scipy import signal, special

from ssgp_bayes.data.arrays import check_count, to_host
from ssgp_bayes.kernels.constant import constant_kernel
from ssgp_bayes.likelihoods.quadrature import Gaussian
from ssgp_bayes.model.conditional import ConditionalProblem
from ssgp_bayes.posterior import loo
from ssgp_bayes.posterior.draw_batches import map_draw_batches
from ssgp_bayes.posterior.groups import get_row_labels
from ssgp_bayes.posterior.query import build_coordinates
from ssgp_bayes.posterior.response import compute_randomized_pit
from ssgp_bayes.posterior.series_collection import SeriesCollection
from ssgp_bayes.posterior.series_posterior import SeriesPosterior
from ssgp_bayes.posterior.timezone_results import build_dataset
from ssgp_bayes.solvers.batching import concatenate_chunks
from ssgp_bayes.solvers.lane_smoother import whiten_batch
from ssgp_bayes.solvers.problem import Problem

INNOVATION_DRAW_COUNT, _SIMULATION_COUNT = 16, 400


def compute_innovations(posterior: SeriesPosterior) -> np.ndarray:
    """Return the standardized one-step prediction errors in time order, averaged over draws.

    Under a non-Gaussian likelihood, each is the normal score of its rank among simulations.
    """
    indices = posterior.select_draws(INNOVATION_DRAW_COUNT).ravel()
    has_design = bool(posterior.dataset.covariates or posterior.dataset.outputs)
    build_problem = posterior.make_problem_builder(marginalize=not has_design)
    tie_fractions = np.random.default_rng(0).random(len(posterior.row_index.rows))
    simulations_per_draw = -(-_SIMULATION_COUNT // len(indices))

    def prepare(conditional: ConditionalProblem) -> tuple[Problem, Any]:
        problem = conditional.problem
        if problem.mean_scale is not None:
            kernel = problem.kernel + constant_kernel(to_host(problem.mean_scale) ** 2)
            problem = problem._replace(kernel=kernel, mean_scale=None)
        return problem, conditional.y

    def whiten_draw(index: int) -> Any:
        problem, y = prepare(conditional := build_problem(posterior.get_draw(index)))
        errors, sd = map(np.asarray, posterior.solver.whiten_residuals(problem, y))
        if conditional.likelihood_data is None:
            return errors
        sd = np.where(np.isnan(np.asarray(y)), 0.0, sd)
        variance = np.maximum(sd**2 - np.asarray(problem.rows.y_error) ** 2, 0.0)
        forecast = Gaussian(np.asarray(y) - errors * sd, variance)
        return compute_randomized_pit(
            conditional.likelihood_data, forecast, tie_fractions, index, simulations_per_draw
        )

    chunks = map_draw_batches(
        posterior,
        lambda draw: prepare(build_problem(draw)),
        lambda batch, selected: whiten_batch(batch[0], batch[1], len(selected)),
        indices,
        "filtering",
    ) or posterior.map_items(whiten_draw, indices, "filtering")
    values = concatenate_chunks(chunks, len(indices)).mean(0)
    if posterior.model.likelihood:
        # The observation counts as a tie with itself, so no probability is 0 or 1.
        ranks = values * len(indices) * simulations_per_draw + tie_fractions
        values = special.ndtri(ranks / (len(indices) * simulations_per_draw + 1))
    return values[: posterior.row_index.observed_count]


def compute_autocorrelation(values: np.ndarray, lags: int) -> np.ndarray:
    """Return the autocorrelation of ``values`` at the lags from 1 to ``lags``."""
    centered = values - values.mean()
    products = signal.correlate(centered, centered)[len(values) - 1 :][: lags + 1]
    return products[1:] / (products[0] or 1.0)


def compute_residuals(collection: SeriesCollection, lags: int, draws: int | None) -> xr.Dataset:
    """Return each row's leave-one-out PIT and innovation, and the innovations' autocorrelation."""
    check_count(lags, "lags", minimum=1)
    pit_values, innovations, correlations = [], [], []
    for posterior in collection.iterate_series("filtering"):
        sorted_innovations = compute_innovations(posterior)
        correlations.append(compute_autocorrelation(sorted_innovations, lags))
        innovations.append(sorted_innovations[posterior.row_index.inverse_order])
        pit_values.append(loo.compute_loo_pit(posterior, draws))
    lags, dataset = max(map(len, correlations)), collection.dataset
    by_lag = np.array([np.pad(x, (0, lags - len(x)), constant_values=np.nan) for x in correlations])
    # Each lag is averaged over the series that are long enough, weighted by their lengths.
    weights = np.isfinite(by_lag) * np.array([[len(values)] for values in innovations])
    dimension, labels = build_coordinates(dataset.times, dataset.observed)
    return build_dataset(
        {
            "loo_pit": (dimension, collection.concatenate_rows(pit_values)),
            "innovation": (dimension, collection.concatenate_rows(innovations)),
            "autocorrelation": ("lag", np.nansum(by_lag * weights, axis=0) / weights.sum(axis=0)),
        },
        labels | get_row_labels(dataset, dimension) | {"lag": np.arange(1, lags + 1)},
        {"t_name": dataset.names.t},
    )
