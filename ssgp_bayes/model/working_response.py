"""The working response: Gaussian data that approximate non-Gaussian data on the link's scale.

The default priors, the period search and the solver selection use it.
"""

import jax
import numpy as np
from jaxtyping import Array, Float

from ssgp_bayes.data.arrays import FloatArray, take_rows
from ssgp_bayes.data.covariates import find_varying_columns
from ssgp_bayes.distributions.quantiles import compute_prior_quantiles
from ssgp_bayes.likelihoods.base import Likelihood
from ssgp_bayes.model.dataset import Dataset


def compute_working_response(dataset: Dataset, likelihood: Likelihood) -> Dataset:
    """Return ``dataset`` with ``y`` and ``y_error`` on the scale of the link of ``likelihood``."""
    row_index = dataset.build_row_index(dense=False)
    rows, size = row_index.observed, np.ones(()) if dataset.size is None else dataset.size
    medians = {k: compute_prior_quantiles(x, 0.5)[0] for k, x in likelihood.parameters.items()}
    padded = _compute_guess_and_curvature(
        likelihood.replace(medians), dataset.y[row_index.rows], take_rows(size, row_index.rows)
    )
    guess, curvature = (np.asarray(values)[: row_index.observed_count] for values in padded)
    # A single row cannot estimate the rate of rare events, so the level comes from all the rows.
    level = likelihood.estimate_intercept(
        dataset.y[rows], np.broadcast_to(take_rows(size, rows), rows.shape)
    )
    y, errors = np.full((2, len(dataset.y)), np.nan)
    y[rows], errors[rows] = guess - np.median(guess) + level, np.maximum(curvature, 1e-4) ** -0.5
    return dataset._replace(y=y, y_error=errors)


@jax.jit
def _compute_guess_and_curvature(
    likelihood: Likelihood, y: FloatArray, size: FloatArray
) -> tuple[FloatArray, Array]:
    guess = likelihood.guess(y, size)
    return guess, likelihood.compute_gradient_and_curvature(y, size, guess)[1]


def remove_covariate_effects(
    dataset: Dataset, y: Float[np.ndarray, " n"]
) -> Float[np.ndarray, " n"]:
    """Return ``y`` minus its least-squares fit on the covariates, if there are enough rows."""
    rows = dataset.observed
    if dataset.covariates is None or rows.sum() < 2 * len(dataset.covariates.names) + 2:
        return y
    design, residuals = standardize_columns(dataset.covariates.values[rows]), y.copy()
    residuals[rows] -= design @ np.linalg.lstsq(design, y[rows] - y[rows].mean(), rcond=1e-8)[0]
    return residuals


def standardize_columns(columns: Float[np.ndarray, "n p"]) -> Float[np.ndarray, "n p"]:
    """Center and scale each column. One that is constant up to rounding becomes zeros."""
    varies = find_varying_columns(columns)
    return (columns - columns.mean(axis=0)) / np.where(varies, columns.std(axis=0), np.inf)
