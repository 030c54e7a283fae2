"""One-dimensional quadrature against a Gaussian, vectorized over rows."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ssgp_bayes.data.arrays import FloatArray

NodeValues = Float[np.ndarray, "nodes n"] | Float[Array, "nodes n"]

# Equally spaced nodes are more accurate than Gauss–Hermite nodes if the likelihood changes steeply
# within a wide Gaussian.
_NODES = np.linspace(-7.0, 7.0, 36)[:, None]
_NODE_WEIGHT = 1 / np.exp(-0.5 * _NODES**2).sum(axis=0)
# This rule integrates exp(f) to 1e-6 up to a standard deviation of 6.
_HERMITE_NODES, _HERMITE_WEIGHTS = np.polynomial.hermite_e.hermegauss(32)


class Gaussian(NamedTuple):
    """Independent univariate Gaussians, one per row."""

    mean: FloatArray
    variance: FloatArray

    def log_density(self, x: FloatArray) -> Array:
        return -0.5 * (jnp.log(2 * np.pi * self.variance) + (x - self.mean) ** 2 / self.variance)


class TiltedMoments(NamedTuple):
    """The normalizer and moments of a tilted distribution: a Gaussian times a likelihood."""

    log_normalizer: Float[Array, " n"]
    mean_shift: Float[Array, " n"]
    """The mean of the tilted distribution minus the mean of the Gaussian."""
    variance: Float[Array, " n"]


def evaluate_tilted_density(
    log_likelihood: Callable[[NodeValues], NodeValues], prior: Gaussian, approximation: Gaussian
) -> tuple[NodeValues, NodeValues]:
    """Return the nodes' offsets from ``approximation.mean``, and the log density at each.

    The density is ``prior`` times the likelihood, up to a constant factor.
    """
    offsets = jnp.sqrt(approximation.variance) * _NODES
    prior_residuals = approximation.mean - prior.mean + offsets
    log_likelihoods = log_likelihood(approximation.mean + offsets)
    return offsets, log_likelihoods - 0.5 * prior_residuals**2 / prior.variance


def integrate_tilted_density(
    log_likelihood: Callable[[NodeValues], NodeValues], prior: Gaussian, approximation: Gaussian
) -> TiltedMoments:
    """Return the moments of ``prior`` times the likelihood, with nodes at ``approximation``."""
    offsets, log_densities = evaluate_tilted_density(log_likelihood, prior, approximation)
    moments = compute_mixture_moments(log_densities, _NODE_WEIGHT, offsets, 0.0)
    log_scale_ratio = 0.5 * jnp.log(approximation.variance / prior.variance)
    return TiltedMoments(
        moments.log_normalizer + log_scale_ratio,
        approximation.mean - prior.mean + moments.mean_shift,
        moments.variance,
    )


def compute_mixture_moments(
    log_weights: NodeValues, factors: FloatArray, means: NodeValues, variances: NodeValues | float
) -> TiltedMoments:
    """Return the moments of a mixture with unnormalized weights ``factors · exp(log_weights)``."""
    max_log_weight = jnp.max(log_weights, axis=0)
    weights = factors * jnp.exp(log_weights - max_log_weight)
    total = weights.sum(axis=0)
    mean = (weights * means).sum(axis=0) / total
    variance = (weights * (variances + (means - mean) ** 2)).sum(axis=0) / total
    return TiltedMoments(max_log_weight + jnp.log(total), mean, variance)


def propagate_moments(
    conditional_moments: Callable[[NodeValues], tuple[NodeValues, NodeValues | float]], f: Gaussian
) -> Gaussian:
    """Return the marginal mean and variance of a variable, from its moments given ``f``."""
    means, variances = conditional_moments(f.mean + jnp.sqrt(f.variance) * _HERMITE_NODES[:, None])
    moments = compute_mixture_moments(
        jnp.zeros((1, 1)), _HERMITE_WEIGHTS[:, None], means, variances
    )
    return Gaussian(moments.mean_shift, moments.variance)
