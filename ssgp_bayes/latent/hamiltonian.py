"""Exact draws of the function given the hyperparameters, by Hamiltonian Monte Carlo.

The posterior is expectation propagation's Gaussian ``N(m, Σ)`` times ``exp(w(f))``, where ``w`` is
the log-likelihood minus the log density of the pseudo-observations. With the mass matrix ``Σ⁻¹``,
the Gaussian's dynamics are a rotation, which is integrated exactly. Only the gradient of ``w`` is
discretized, and each step costs one pass of the smoother. A trajectory is a quarter of a rotation,
so successive draws are nearly independent, whatever the number of rows.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ssgp_bayes.latent import mode_jumps
from ssgp_bayes.latent.expectation_propagation import EPState
from ssgp_bayes.latent.pseudo_observations import (
    LikelihoodData,
    PseudoObservations,
    smooth_pseudo_observations,
)
from ssgp_bayes.likelihoods import quadrature
from ssgp_bayes.solvers.problem import Problem, Solver

WARMUP_ITERATIONS = 16
_TRAJECTORY_ANGLE = math.pi / 2
_TARGET_ACCEPTANCE = 0.85
_MAX_STEP_COUNT = 200
# A draw is passed to the solver as an observation whose variance is this fraction of the smaller of
# the row's marginal variance and the likelihood's reference variance.
_NUGGET_FRACTION = 1e-4
# In the Cornish-Fisher expansion of a 97.5% quantile, the excess kurtosis has this weight relative
# to the skewness.
_KURTOSIS_WEIGHT = 0.15
_PRECISION_PERTURBATION = 1e-2


class _HamiltonianState(NamedTuple):
    offset: Float[Array, " n"]
    """The latent function minus the approximate posterior mean, ``f − m``."""
    log_weight: Float[Array, ""]
    step_count: Float[Array, ""]
    """The mean number of steps in a trajectory."""


@jax.jit
def estimate_skewness(
    solver: Solver, problem: Problem, data: LikelihoodData, ep_state: EPState
) -> Float[Array, ""]:
    """Return a first-order bound on the largest absolute skewness of ``f`` at any row.

    Row ``i`` contributes the skewness of its tilted distribution to row ``j``, times the cube of
    their correlation. The sum with squares instead is the derivative of the log variance at ``j``
    with respect to the precisions, so it takes one pass of the smoother.
    """
    pseudo_observations, marginal = ep_state.pseudo_observations, ep_state.smoothed.marginal
    skewness = _measure_nonnormality(data, ep_state)
    increment = _PRECISION_PERTURBATION * skewness / marginal.variance
    perturbed = smooth_pseudo_observations(
        solver,
        problem,
        data,
        pseudo_observations._replace(precision=pseudo_observations.precision + increment),
    )
    ratio = marginal.variance / perturbed.marginal.variance
    return data.compute_max_norm(ratio - 1) / _PRECISION_PERTURBATION


def _measure_nonnormality(data: LikelihoodData, ep_state: EPState) -> Float[Array, " n"]:
    """Return how far each row's tilted distribution is from its Gaussian, as a skewness.

    It also counts the kurtosis, and any variance that a positive precision could not match.
    """
    marginal, cavity = ep_state.smoothed
    offsets, log_densities = quadrature.evaluate_tilted_density(data.log_density, cavity, marginal)
    weights = jax.nn.softmax(log_densities, axis=0)
    offsets -= (weights * offsets).sum(axis=0)
    second, third, fourth = ((weights * offsets**power).sum(axis=0) for power in (2, 3, 4))
    total = jnp.abs(third / second**1.5) + _KURTOSIS_WEIGHT * jnp.abs(fourth / second**2 - 3)
    if not data.likelihood.log_concave:
        total += jnp.abs(jnp.log(second / marginal.variance))
    return jnp.where(data.observed_mask, total, 0.0)


@partial(jax.jit, static_argnames=("draw_count", "is_dense"))
def sample_pseudo_observations(
    solver: Solver,
    problem: Problem,
    data: LikelihoodData,
    ep_state: EPState,
    key: PRNGKeyArray,
    sign: float,
    step_count: float,
    draw_count: int,
    is_dense: bool,
) -> tuple[Problem, Float[Array, "2 draws n"]]:
    """Run one chain, and return a Gaussian problem whose data constrain ``f`` to each draw.

    The first set of data has the exact draws. The second has draws of expectation propagation's
    Gaussian from the same random numbers, which serve as a control variate. ``step_count`` is the
    initial number of steps in a trajectory, and the warmup adapts it. ``sign`` is ±1, and
    multiplies every velocity, so that two chains with one key are antithetic.
    """
    pseudo_observations = ep_state.pseudo_observations
    center, variance = ep_state.smoothed.marginal
    iteration_count = WARMUP_ITERATIONS + draw_count
    noise_variance = 1 / pseudo_observations.precision
    prior_key, normal_key, uniform_key, jump_key = jax.random.split(key, 4)
    noiseless_problem = problem.replace_noise(jnp.zeros(()))
    prior_draws = sign * solver.sample_prior(noiseless_problem, prior_key, iteration_count).T
    normals = sign * jax.random.normal(normal_key, (iteration_count + draw_count, len(center)))
    apply_smoother = _build_smoother(solver, problem, data, pseudo_observations, is_dense)
    initial_offset = jnp.zeros_like(center)
    if is_multimodal := not data.likelihood.log_concave:
        key = jax.random.fold_in(jump_key, iteration_count)
        initial_offset = mode_jumps.draw_initial_offset(solver, problem, data, ep_state, key)
        row_weights = jnp.minimum(_measure_nonnormality(data, ep_state), 1.0) ** 2

    def compute_log_weight(offset: Array) -> Array:
        f = center + offset
        # This form drops a constant, to avoid the rounding error of squaring a distant
        # pseudo-observation.
        value, precision = pseudo_observations
        gaussian_log_density = precision * offset * (value - center - offset / 2)
        return data.sum_observed(data.log_density(f) - gaussian_log_density)

    def run_iteration(
        state: _HamiltonianState, inputs: tuple[Array, ...]
    ) -> tuple[_HamiltonianState, Array]:
        index, prior_draw, normal, (jitter, threshold) = inputs
        if is_multimodal:
            jump_arguments = row_weights, apply_smoother, compute_log_weight
            key = jax.random.fold_in(jump_key, index)
            offset = mode_jumps.jump_between_modes(
                state.offset, data, ep_state, *jump_arguments, key
            )
            state = state._replace(offset=offset, log_weight=compute_log_weight(offset))
        trajectory_steps = jnp.ceil(state.step_count * (0.6 + 0.8 * jitter)).astype(int)
        step_size = _TRAJECTORY_ANGLE / trajectory_steps
        cos, sin = jnp.cos(step_size / 2), jnp.sin(step_size / 2)

        def integrate_step(step_index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            """Take one step. Step 0 draws the velocity, so that the smoother compiles only once."""
            offset, velocity, energy, control_draw = carry
            offset, velocity = cos * offset + sin * velocity, cos * velocity - sin * offset
            impulse = step_size * jax.grad(compute_log_weight)(offset)
            simulated = prior_draw + normal * jnp.sqrt(noise_variance)
            change = apply_smoother(jnp.where(step_index == 0, simulated, impulse * noise_variance))
            energy += impulse @ (velocity + change / 2)
            velocity += change
            advanced_carry = (
                cos * offset + sin * velocity,
                cos * velocity - sin * offset,
                energy,
                control_draw,
            )
            # By Matheron's rule, this is a draw from N(0, Σ).
            initial_velocity = jnp.where(data.observed_mask, prior_draw - change, 0.0)
            initial_carry = state.offset, initial_velocity, 0.0, initial_velocity
            return jax.tree.map(partial(jnp.where, step_index == 0), initial_carry, advanced_carry)

        carry = state.offset, state.offset, jnp.zeros(()), state.offset
        offset, _, energy, control_draw = jax.lax.fori_loop(
            0, trajectory_steps + 1, integrate_step, carry
        )
        log_weight = compute_log_weight(offset)
        acceptance = jnp.exp(jnp.minimum(log_weight - state.log_weight - energy, 0.0))
        acceptance = jnp.nan_to_num(acceptance)
        adaptation_rate = (index < WARMUP_ITERATIONS) / jnp.sqrt(1.0 + index)
        adapted_step_count = state.step_count * jnp.exp(
            adaptation_rate * (_TARGET_ACCEPTANCE - acceptance)
        )
        state = _HamiltonianState(
            jnp.where(threshold < acceptance, offset, state.offset),
            jnp.where(threshold < acceptance, log_weight, state.log_weight),
            jnp.clip(adapted_step_count, 1.0, _MAX_STEP_COUNT),
        )
        return state, jnp.stack([state.offset, control_draw])

    initial_state = _HamiltonianState(
        initial_offset, compute_log_weight(initial_offset), jnp.asarray(step_count, float)
    )
    uniforms = jax.random.uniform(uniform_key, (iteration_count, 2))
    inputs = jnp.arange(iteration_count), prior_draws, normals[:iteration_count], uniforms
    _, offsets = jax.lax.scan(run_iteration, initial_state, inputs)
    offsets = offsets[WARMUP_ITERATIONS:].swapaxes(0, 1)

    nugget = _NUGGET_FRACTION * jnp.minimum(variance, data.reference_variance)
    noisy = center + offsets + jnp.sqrt(nugget) * normals[iteration_count:]
    precision = pseudo_observations.precision + 1 / nugget
    values = noisy + pseudo_observations.precision / precision * (pseudo_observations.value - noisy)
    values = jnp.where(data.observed_mask, values, jnp.nan)
    return problem.replace_noise(jax.lax.rsqrt(precision)), values


def _build_smoother(
    solver: Solver,
    problem: Problem,
    data: LikelihoodData,
    pseudo_observations: PseudoObservations,
    is_dense: bool,
) -> Callable[[Array], Array]:
    """Return the linear map from pseudo-observations to the smoothed mean of a centered f."""
    gaussian_problem, _ = pseudo_observations.to_gaussian_problem(problem, data.observed_mask)
    zeros = jnp.where(data.observed_mask, 0.0, jnp.nan)

    def apply_smoother(values: Array) -> Array:
        # The values enter through the mean, so that the pattern of missing rows is a constant.
        shifted = gaussian_problem._replace(rows=gaussian_problem.rows._replace(mean=-values))
        alpha, _ = solver.apply_precision(shifted, zeros)
        return jnp.where(data.observed_mask, values - alpha / pseudo_observations.precision, 0.0)

    # Linearization moves the Cholesky factorization out of the loop.
    return jax.linearize(apply_smoother, jnp.zeros_like(zeros))[1] if is_dense else apply_smoother
