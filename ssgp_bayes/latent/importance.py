"""Unbiased importance-sampling estimates of the evidence, with the EP Gaussian as proposal."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ssgp_bayes.latent.expectation_propagation import EPState, compute_evidence_correction
from ssgp_bayes.latent.pseudo_observations import LikelihoodData
from ssgp_bayes.solvers.problem import Problem, Solver

_MIN_PAIRS, _MAX_PAIRS, _TARGET_ELEMENT_COUNT = 8, 128, 2**19


def estimate_log_evidence_ratios(
    solver: Solver, problem: Problem, data: LikelihoodData, ep_state: EPState, key: PRNGKeyArray
) -> Float[Array, " 2"]:
    """Return the logs of two independent estimates of the exact evidence over the EP evidence."""
    pseudo_observations = ep_state.pseudo_observations
    center, row_count = ep_state.smoothed.marginal.mean, len(data.y)
    pair_count = 2 * (min(_MAX_PAIRS, max(_MIN_PAIRS, _TARGET_ELEMENT_COUNT // row_count)) // 2)
    prior_key, noise_key = jax.random.split(key)
    prior_draws = solver.sample_prior(problem.replace_noise(jnp.zeros(())), prior_key, pair_count).T
    gaussian_problem, _ = pseudo_observations.to_gaussian_problem(problem, data.observed_mask)

    def compute_log_weights(prior_draw: Array, normals: Array) -> Array:
        # Matheron's rule at the observed rows: f − E[f | f + e] = R C⁻¹ (f + e) − e.
        noise = normals * gaussian_problem.rows.y_error
        y = jnp.where(data.observed_mask, problem.rows.mean + prior_draw + noise, jnp.nan)
        alpha, _ = solver.apply_precision(gaussian_problem, y)
        offset = alpha / pseudo_observations.precision - noise
        # Antithetic draws cancel the skewness of the likelihood, which dominates the variance of
        # the weights.
        antithetic_pair = center + offset, center - offset
        return jnp.stack(
            [
                data.sum_observed(data.log_density(f) - pseudo_observations.gaussian.log_density(f))
                for f in antithetic_pair
            ]
        )

    normals = jax.random.normal(noise_key, (pair_count, row_count))
    log_weights = jax.vmap(compute_log_weights)(prior_draws, normals).reshape(2, pair_count)
    log_mean_weights = jax.nn.logsumexp(log_weights, axis=1) - math.log(pair_count)
    return log_mean_weights - compute_evidence_correction(data, ep_state)
