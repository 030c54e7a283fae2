"""Parallel expectation propagation (EP): each sweep matches the tilted moments of every row.

It is accurate to first order where the Laplace approximation is biased, as for sparse counts and
binary data. Its cavity distributions give leave-one-out predictions at no extra cost.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ssgp_bayes.latent import laplace
from ssgp_bayes.latent.pseudo_observations import (
    LikelihoodData,
    PseudoObservations,
    SmoothedMarginals,
    Vector,
    compute_pseudo_log_likelihood,
    smooth_pseudo_observations,
)
from ssgp_bayes.likelihoods.quadrature import Gaussian, TiltedMoments
from ssgp_bayes.solvers.problem import Problem, Solver

# Thresholds on the moment mismatch, in standard deviations. The evidence is stationary at the fixed
# point, so its error is quadratic in the mismatch.
_TOLERANCE, _MAX_ACCEPTED_MISMATCH = 3e-3, 0.3
_MAX_SWEEPS = 80
_MAX_STEP_SIZE, _MIN_STEP_SIZE = 0.9, 0.15
# If the mismatch exceeds _MAX_ACCEPTED_MISMATCH after _MAX_SWEEPS, the sweeps continue with more
# damping.
_MAX_RETRY_SWEEPS, _MIN_RETRY_STEP_SIZE = 400, 0.03
_INITIAL_MODE_TOLERANCE, _REWEIGHTING_STEPS = 0.1, 2
# The step is negative, so that it increases a precision that is at its lower bound.
_FINITE_DIFFERENCE_STEP = -1e-4
_NEWTON_STEPS = 30


class EPState(NamedTuple):
    """The pseudo-observations of an EP sweep, and the distributions that they imply."""

    pseudo_observations: PseudoObservations
    smoothed: SmoothedMarginals
    tilted: TiltedMoments
    """Each cavity times the exact likelihood. Its normalizer is the leave-one-out density."""
    mismatch: Float[Array, ""]
    """The largest difference between the tilted and marginal moments, in standard deviations."""


_SweepCarry = tuple[EPState, PseudoObservations, Array, Array]
"""The last sweep's state, the next pseudo-observations, the step size and the sweep count."""


@jax.jit
def run_expectation_propagation(solver: Solver, problem: Problem, data: LikelihoodData) -> EPState:
    """Run damped EP sweeps, starting from a Laplace approximation with a loose tolerance."""
    step_limit = () if data.likelihood.log_concave else (_REWEIGHTING_STEPS,)
    newton_state = laplace.find_mode(solver, problem, data, _INITIAL_MODE_TOLERANCE, *step_limit)
    initial_observations = data.expand_log_likelihood(newton_state.expansion_point)

    def run_sweep(carry: _SweepCarry) -> _SweepCarry:
        previous, current, step_size, sweep_count = carry
        marginal, cavity = smoothed = smooth_pseudo_observations(solver, problem, data, current)
        tilted = data.compute_tilted_moments(cavity, marginal)
        precision = jnp.maximum(_compute_matching_precision(cavity, tilted), data.min_precision)
        value = cavity.mean + tilted.mean_shift * (1 + 1 / (cavity.variance * precision))
        mean_error = (cavity.mean + tilted.mean_shift - marginal.mean) / jnp.sqrt(marginal.variance)
        mismatch = data.compute_max_norm(
            jnp.abs(mean_error) + jnp.abs(precision - current.precision) * marginal.variance / 2
        )
        # Parallel updates of correlated rows can overshoot, so the step size is adaptive.
        min_step_size = jnp.where(sweep_count < _MAX_SWEEPS, _MIN_STEP_SIZE, _MIN_RETRY_STEP_SIZE)
        step_size *= jnp.where(mismatch < previous.mismatch, 1.05, 0.6)
        step_size = jnp.clip(step_size, min_step_size, _MAX_STEP_SIZE)
        old_weight, new_weight = (1 - step_size) * current.precision, step_size * precision
        updated = PseudoObservations(
            (old_weight * current.value + new_weight * value) / (old_weight + new_weight),
            old_weight + new_weight,
        )
        updated = jax.tree.map(lambda a, b: jnp.where(data.observed_mask, a, b), updated, current)
        return EPState(current, smoothed, tilted, mismatch), updated, step_size, sweep_count + 1

    placeholder, x = Gaussian(*initial_observations), jnp.asarray(initial_observations.value)
    initial_state = EPState(
        initial_observations,
        SmoothedMarginals(placeholder, placeholder),
        TiltedMoments(x, x, x),
        jnp.array(jnp.inf),
    )

    def should_continue(carry: _SweepCarry) -> Array:
        mismatch, sweep_count = carry[0].mismatch, carry[3]
        tolerance = jnp.where(sweep_count < _MAX_SWEEPS, _TOLERANCE, _MAX_ACCEPTED_MISMATCH)
        return (mismatch > tolerance) & (sweep_count < _MAX_RETRY_SWEEPS)

    initial_carry = initial_state, initial_observations, jnp.array(_MAX_STEP_SIZE), jnp.array(0)
    return jax.lax.while_loop(should_continue, run_sweep, initial_carry)[0]


@jax.jit
def compute_log_evidence(
    solver: Solver, problem: Problem, data: LikelihoodData
) -> Float[Array, ""]:
    """Return the EP log evidence, or NaN if the sweeps do not converge."""
    detached_problem, detached_data = jax.lax.stop_gradient((problem, data))
    ep_state = run_expectation_propagation(solver, detached_problem, detached_data)
    converged, (marginal, cavity), tilted, _ = ep_state
    # Where the moments match, the cavities do not contribute to the gradient. Matching an outlier
    # would need a negative precision, so its contribution is the directional derivative of the
    # gradient toward that precision.
    precision_error = _compute_matching_precision(cavity, tilted) - converged.precision
    precision = converged.precision + _FINITE_DIFFERENCE_STEP * precision_error
    precision = jnp.maximum(precision, converged.precision / 2)
    information = converged.precision * (converged.value - cavity.mean)
    information += _FINITE_DIFFERENCE_STEP * (tilted.mean_shift / tilted.variance - information)
    perturbed = PseudoObservations(cavity.mean + information / precision, precision)
    log_likelihood = compute_pseudo_log_likelihood(
        solver, problem, detached_data, converged, perturbed, _FINITE_DIFFERENCE_STEP
    )
    if data.likelihood.parameters or data.likelihood.has_noise:
        ep_state = ep_state._replace(tilted=data.compute_tilted_moments(cavity, marginal))
    return log_likelihood + compute_evidence_correction(detached_data, ep_state)


def compute_evidence_correction(data: LikelihoodData, ep_state: EPState) -> Float[Array, ""]:
    """Return the log evidence minus the log-likelihood of the pseudo-observations."""
    (value, precision), (_, cavity), tilted, mismatch = ep_state
    predictive = Gaussian(cavity.mean, cavity.variance + 1 / precision)
    correction = data.sum_observed(tilted.log_normalizer - predictive.log_density(value))
    return jnp.where(mismatch <= _MAX_ACCEPTED_MISMATCH, correction, jnp.nan)


def compute_log_predictive(data: LikelihoodData, prior: Gaussian) -> Vector:
    """Return the marginal log predictive density of each row, if its ``f`` follows ``prior``."""
    prior = prior._replace(variance=jnp.maximum(prior.variance, 1e-12 * data.reference_variance))

    def take_newton_step(approximation: Gaussian, _: None) -> tuple[Gaussian, None]:
        value, precision = data.expand_log_likelihood(approximation.mean)
        variance = 1 / (1 / prior.variance + precision)
        step = prior.mean + variance * precision * (value - prior.mean) - approximation.mean
        step = laplace.clip_newton_step(data, approximation.mean, step)
        return Gaussian(approximation.mean + step, variance), None

    initial = Gaussian(data.guess_latent_values(), prior.variance)
    approximation, _ = jax.lax.scan(take_newton_step, initial, length=_NEWTON_STEPS)
    tilted = data.compute_tilted_moments(prior, approximation)
    refined = Gaussian(prior.mean + tilted.mean_shift, tilted.variance)
    return data.compute_tilted_moments(prior, refined).log_normalizer


def _compute_matching_precision(cavity: Gaussian, tilted: TiltedMoments) -> Vector:
    """Return the pseudo-observation precision that matches the tilted variance."""
    return 1 / tilted.variance - 1 / cavity.variance
