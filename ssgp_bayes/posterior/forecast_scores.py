"""Pointwise scores of forecasts, in the units of the user's ``y``.

``original_y`` holds the held-out values if the forecasts are of their logarithms.
"""

import math
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy import special

from ssgp_bayes.data.arrays import take_rows
from ssgp_bayes.data.keys import make_key
from ssgp_bayes.latent.expectation_propagation import compute_log_predictive
from ssgp_bayes.latent.pseudo_observations import LikelihoodData
from ssgp_bayes.likelihoods.quadrature import Gaussian, propagate_moments
from ssgp_bayes.posterior.intervals import Intervals
from ssgp_bayes.posterior.log_scale import compute_log_normal_distance
from ssgp_bayes.posterior.mixture import compute_empirical_quantiles
from ssgp_bayes.solvers.batching import concatenate_chunks
from ssgp_bayes.solvers.problem import Moments


def score_gaussian_forecasts(
    batches: Any, draw_count: int, intervals: Intervals, original_y: np.ndarray | None
) -> pd.DataFrame:
    """Score a Gaussian mixture, from each draw's forecast errors and variances.

    The column ``rmse`` holds squared errors, which the caller averages.
    """
    log_score, totals, zero = -np.inf, 0.0, np.zeros(())
    compute_distance = (
        _compute_normal_distance if original_y is None else compute_log_normal_distance
    )
    for error, variance in batches:
        log_densities = -0.5 * (error**2 / variance + np.log(2 * math.pi * variance))
        log_score = np.logaddexp(log_score, special.logsumexp(log_densities, axis=0))
        # CRPS is E|X − y| − E|X − X'|/2, with X' from another draw.
        forecast, pit = Moments(-error, variance), special.ndtr(error / np.sqrt(variance))
        other = Moments(*(np.roll(x, len(x) // 2, axis=0) for x in forecast))
        crps = (
            compute_distance(forecast, Moments(zero, zero)) - compute_distance(forecast, other) / 2
        )
        if original_y is not None:
            crps, error = original_y * crps, -original_y * np.expm1(variance / 2 - error)
        totals = totals + np.sum([crps, pit, error], axis=1)
    crps, pit, error = np.asarray(totals) / draw_count
    return pd.DataFrame(
        {
            "log_score": log_score - np.log(draw_count * (1 if original_y is None else original_y)),
            "crps": crps,
            "rmse": error**2,
        }
        | _label_coverage(np.abs(pit - 0.5) <= intervals.probabilities[..., None] / 2, intervals)
    )


@partial(jax.jit, static_argnums=4)
def simulate_forecast_errors(
    data: LikelihoodData, held_out: Any, f: Gaussian, seed: int, count: int
) -> tuple[Any, ...]:
    """Return each held-out row's log density, and its errors from the mean and from simulations."""
    data = LikelihoodData(data.likelihood, *(take_rows(column, held_out) for column in data[1:]))
    mean, _ = propagate_moments(lambda x: data.likelihood.compute_moments(x, data.size), f)
    simulations = data.simulate_observations(f, make_key(seed), count)
    return compute_log_predictive(data, f), data.y - mean, data.y - simulations


def score_simulated_forecasts(
    batches: Any, draw_count: int, intervals: Intervals, original_y: np.ndarray | None
) -> pd.DataFrame:
    """Score the results of ``simulate_forecast_errors``. ``rmse`` holds squared errors."""
    log_densities, mean_errors, errors = concatenate_chunks(batches, draw_count)
    errors = np.sort(errors.reshape(-1, errors.shape[-1]), axis=0)
    mean_error = mean_errors.mean(axis=0)
    if original_y is not None:  # This forecast has no finite mean, so the error is the median's.
        log_densities -= np.log(original_y)
        errors, mean_error = (-original_y * np.expm1(-x) for x in (errors, mean_error))
    # For sorted draws, E|X − X'|/2 is a weighted sum.
    half_spread = np.linspace(-1, 1, len(errors)) @ errors / len(errors)
    ends = intervals.split_quantiles(compute_empirical_quantiles(errors, intervals.quantile_levels))
    return pd.DataFrame(
        {
            "log_score": special.logsumexp(log_densities, axis=0) - math.log(draw_count),
            "crps": np.abs(errors).mean(axis=0) - half_spread,
            "rmse": mean_error**2,
        }
        | _label_coverage((ends["lower"] <= 0) & (ends["upper"] >= 0), intervals)
    )


def _label_coverage(is_covered: np.ndarray, intervals: Intervals) -> dict[str, np.ndarray]:
    """Name the coverage columns. Several intervals each get a suffix, as in ``coverage_95``."""
    if not intervals.probabilities.ndim:
        return {"coverage": is_covered}
    names = [f"coverage_{100 * x:g}" for x in intervals.probabilities]
    return dict(zip(names, is_covered, strict=True))


def _compute_normal_distance(first: Moments, second: Moments) -> np.ndarray:
    """Return ``E|a − b|``, for independent Gaussians ``a`` and ``b``."""
    mean, variance = first.mean - second.mean, first.variance + second.variance
    z = mean / np.sqrt(2 * variance)
    return mean * special.erf(z) + np.sqrt(2 * variance / math.pi) * np.exp(-z * z)
