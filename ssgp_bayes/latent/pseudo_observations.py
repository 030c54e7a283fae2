"""Gaussian pseudo-observations that approximate a non-Gaussian likelihood.

The literature on expectation propagation calls them sites. Given the pseudo-observations, inference
on the latent function is a Gaussian problem, which any solver handles.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ssgp_bayes.data.arrays import FloatArray
from ssgp_bayes.likelihoods.base import Likelihood
from ssgp_bayes.likelihoods.quadrature import Gaussian, TiltedMoments
from ssgp_bayes.solvers.problem import Problem, Solver

Vector = Float[np.ndarray, " n"] | Float[Array, " n"]

# The filter requires positive noise variances, and loses too many digits at a lower precision.
_MIN_RELATIVE_PRECISION = 1e-7
_MIN_RELATIVE_VARIANCE, _RELATIVE_ROUNDING_ERROR = 1e-12, 1e-14


class LikelihoodData(NamedTuple):
    """A likelihood with its observations. Missing rows contain a copy of row 0, to avoid NaN."""

    likelihood: Likelihood
    y: Vector
    size: FloatArray
    observed_mask: FloatArray

    @classmethod
    def from_problem(
        cls, likelihood: Likelihood, problem: Problem, y: FloatArray, size: FloatArray | None
    ) -> LikelihoodData:
        """Combine ``y`` and ``size`` with the noise of ``problem``. Row 0 must be observed."""
        observed_mask = ~jnp.isnan(y)
        size = resolve_likelihood_size(likelihood, problem.noise, problem.rows.y_error, size)
        y, size = (jnp.where(observed_mask, x, x[0]) if x.ndim else x for x in (y, size))
        return cls(likelihood, y, size, observed_mask)

    @property
    def reference_variance(self) -> FloatArray | float:
        """A typical variance of ``f``, to which tolerances and lower bounds are relative."""
        return self.size**2 if self.likelihood.has_noise else 1.0

    @property
    def min_precision(self) -> FloatArray | float:
        return _MIN_RELATIVE_PRECISION / self.reference_variance

    def guess_latent_values(self) -> FloatArray:
        return self.likelihood.guess(self.y, self.size)

    def log_density(self, f: FloatArray) -> Array:
        return self.likelihood.distribution(f, self.size).log_prob(self.y)

    def compute_curvature(self, f: FloatArray) -> Array:
        return self.likelihood.compute_gradient_and_curvature(self.y, self.size, f)[1]

    def expand_log_likelihood(self, f: FloatArray) -> PseudoObservations:
        """Return pseudo-observations with the log-likelihood's gradient and curvature at ``f``."""
        gradient, curvature = self.likelihood.compute_gradient_and_curvature(self.y, self.size, f)
        precision = jnp.maximum(curvature, self.min_precision)
        return PseudoObservations(f + gradient / precision, precision)

    def compute_tilted_moments(self, prior: Gaussian, approximation: Gaussian) -> TiltedMoments:
        return self.likelihood.compute_tilted_moments(self.y, self.size, prior, approximation)

    def sum_observed(self, terms: Array) -> Float[Array, ""]:
        """Return the sum of ``terms`` over the observed rows."""
        return jnp.where(self.observed_mask, terms, 0.0).sum()

    def compute_max_norm(self, values: Array) -> Float[Array, ""]:
        """Return the largest absolute entry of ``values`` over the observed rows."""
        return jnp.where(self.observed_mask, jnp.abs(values), 0.0).max()

    def simulate_observations(
        self, f: Gaussian, key: PRNGKeyArray, draw_count: int
    ) -> Float[Array, "count n"]:
        return simulate_observations(self.likelihood, self.size, f, key, draw_count)


def resolve_likelihood_size(
    likelihood: Likelihood, noise: FloatArray, y_error: FloatArray, size: FloatArray | None
) -> Array:
    """Return the ``size`` argument of the likelihood: the total noise scale if it has noise."""
    if likelihood.has_noise:
        return jnp.sqrt(noise**2 + y_error**2)
    return jnp.asarray(1.0 if size is None else size)


def simulate_observations(
    likelihood: Likelihood, size: FloatArray, f: Gaussian, key: PRNGKeyArray, draw_count: int
) -> Float[Array, "count *batch n"]:
    """Draw ``draw_count`` observations per row, independently, from the marginals ``f``."""
    latent_key, observation_key = jax.random.split(key)
    normals = jax.random.normal(latent_key, (draw_count, *f.mean.shape))
    latent_draws = f.mean + jnp.sqrt(f.variance) * normals
    # Some NumPyro samplers do not terminate if a parameter is NaN.
    is_finite = jnp.isfinite(latent_draws + size)
    y = likelihood.sample_observations(
        observation_key, jnp.where(is_finite, latent_draws, 0.0), jnp.where(is_finite, size, 1.0)
    )
    return jnp.where(is_finite, y, jnp.nan)


class PseudoObservations(NamedTuple):
    """One Gaussian observation of ``f`` per row, as its value and noise precision."""

    value: Vector
    precision: Vector

    @property
    def gaussian(self) -> Gaussian:
        return Gaussian(self.value, 1 / self.precision)

    def to_gaussian_problem(
        self, problem: Problem, observed_mask: FloatArray
    ) -> tuple[Problem, Vector]:
        """Return ``problem`` with these noise variances, and the values as its data."""
        errors = jax.lax.rsqrt(self.precision)
        return problem.replace_noise(errors), jnp.where(observed_mask, self.value, jnp.nan)


class SmoothedMarginals(NamedTuple):
    """The distribution of ``f`` at each row, given the pseudo-observations."""

    marginal: Gaussian
    cavity: Gaussian
    """The distribution given all pseudo-observations except that of the row itself."""


def smooth_pseudo_observations(
    solver: Solver, problem: Problem, data: LikelihoodData, pseudo_observations: PseudoObservations
) -> SmoothedMarginals:
    """Return the marginal and cavity distribution of each row, from one smoother pass."""
    alpha, beta = solver.apply_precision(
        *pseudo_observations.to_gaussian_problem(problem, data.observed_mask)
    )
    noise_variance = 1 / pseudo_observations.precision
    beta = jnp.where(data.observed_mask, beta, pseudo_observations.precision / 2)
    cavity_variance = jnp.maximum(
        1 / beta - noise_variance,
        _MIN_RELATIVE_VARIANCE * data.reference_variance
        + _RELATIVE_ROUNDING_ERROR * noise_variance,
    )
    return SmoothedMarginals(
        Gaussian(
            pseudo_observations.value - noise_variance * alpha,
            cavity_variance * noise_variance / (cavity_variance + noise_variance),
        ),
        Gaussian(pseudo_observations.value - alpha / beta, cavity_variance),
    )


def compute_pseudo_log_likelihood(
    solver: Solver,
    problem: Problem,
    data: LikelihoodData,
    base: PseudoObservations,
    perturbed: PseudoObservations,
    step: float,
) -> Float[Array, ""]:
    """Return the log-likelihood of the pseudo-observations ``base``, with a modified gradient.

    To first order, the gradient is the one at ``base + (perturbed − base) / step``. This accounts
    for the dependence of the pseudo-observations on the parameters.
    """
    base_value, perturbed_value = jax.lax.map(
        lambda each: solver.log_likelihood(*each.to_gaussian_problem(problem, data.observed_mask)),
        jax.tree.map(lambda *pair: jnp.stack(pair), base, perturbed),
    )
    return base_value + keep_gradient_only((perturbed_value - base_value) / step)


@jax.custom_jvp
def keep_gradient_only(x: Array) -> Array:
    """Return zero, with the derivative of ``x``."""
    return jnp.zeros_like(x)


keep_gradient_only.defjvps(lambda tangent, *_: tangent)
