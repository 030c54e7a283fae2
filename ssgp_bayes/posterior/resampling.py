"""The efficiency of importance weights, and resampling by them."""

import numpy as np
from jaxtyping import Float, Int
from scipy import special


def compute_efficiency(log_weights: np.ndarray) -> float:
    """Return Kish's effective sample size, as a fraction of the number of weights."""
    weights = np.exp(log_weights - log_weights.max())
    return float(weights.sum() ** 2 / (weights @ weights) / len(weights))


def resample_systematically(
    log_weights: Float[np.ndarray, "*chains points"], count: int, rng: np.random.Generator
) -> Int[np.ndarray, "*chains count"]:
    """Return ``count`` ascending indices for each chain.

    Duplicates are adjacent, so an ESS from the autocorrelation accounts for them.
    """
    cumulative = special.softmax(log_weights, axis=-1).cumsum(axis=-1)
    uniforms = (np.arange(count) + rng.random((*log_weights.shape[:-1], 1))) / count
    indices = np.empty(uniforms.shape, int)
    for chain in np.ndindex(log_weights.shape[:-1]):
        indices[chain] = np.searchsorted(cumulative[chain][:-1], uniforms[chain])
    return indices
