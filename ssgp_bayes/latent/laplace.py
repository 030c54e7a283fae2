"""The Laplace approximation. Each Newton step is one smoother pass over pseudo-observations."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ssgp_bayes.latent.pseudo_observations import (
    LikelihoodData,
    PseudoObservations,
    Vector,
    compute_pseudo_log_likelihood,
    keep_gradient_only,
    smooth_pseudo_observations,
)
from ssgp_bayes.likelihoods.quadrature import Gaussian
from ssgp_bayes.solvers.problem import Problem, Solver

_TOLERANCE, _MAX_NEWTON_STEPS, _UNDAMPED_STEPS = 1e-5, 200, 25
_FINITE_DIFFERENCE_STEP = 1e-4


class NewtonState(NamedTuple):
    """The state of the Newton iteration for the posterior mode of ``f``."""

    expansion_point: Vector
    """The value of ``f`` at which the next step expands the log-likelihood."""
    pseudo_observations: PseudoObservations
    marginal: Gaussian
    change: Float[Array, ""]
    """The largest entry of the last Newton step, in reference standard deviations."""
    step_count: Array


def find_mode(
    solver: Solver,
    problem: Problem,
    data: LikelihoodData,
    tolerance: float,
    max_steps: int = _MAX_NEWTON_STEPS,
) -> NewtonState:
    """Run Newton's method until ``change`` is at most ``tolerance``, or for ``max_steps`` steps."""
    initial_point = choose_initial_point(data)

    def take_newton_step(state: NewtonState) -> NewtonState:
        pseudo_observations = data.expand_log_likelihood(state.expansion_point)
        marginal = smooth_pseudo_observations(solver, problem, data, pseudo_observations).marginal
        newton_step = marginal.mean - state.expansion_point
        damping = jnp.where(state.step_count < _UNDAMPED_STEPS, 1.0, 0.5)
        clipped_step = clip_newton_step(data, state.expansion_point, newton_step)
        point = state.expansion_point + damping * clipped_step
        change = data.compute_max_norm(newton_step / jnp.sqrt(data.reference_variance))
        return NewtonState(point, pseudo_observations, marginal, change, state.step_count + 1)

    initial_state = NewtonState(
        initial_point,
        PseudoObservations(initial_point, initial_point),
        Gaussian(initial_point, initial_point),
        jnp.array(jnp.inf),
        jnp.array(0),
    )
    return jax.lax.while_loop(
        lambda x: (x.change > tolerance) & (x.step_count < max_steps),
        take_newton_step,
        initial_state,
    )


def clip_newton_step(data: LikelihoodData, point: Vector, step: Vector) -> Vector:
    """Clip ``step``, because Newton's method overshoots on an exponential inverse link.

    The bound grows with the distance of ``point`` from the per-row estimate of ``f``.
    """
    if data.likelihood.has_noise:
        return step
    max_step = 1.5 + 0.3 * jnp.abs(point - data.guess_latent_values())
    return jnp.clip(step, -max_step, max_step)


@jax.jit
def compute_log_evidence(
    solver: Solver, problem: Problem, data: LikelihoodData
) -> Float[Array, ""]:
    """Return the Laplace log evidence, or NaN if Newton's method does not converge.

    The gradient uses implicit differentiation, and costs two gradient evaluations of the solver.
    The mode ``f̂`` enters only through the log determinant, with gradient ``s = −Σᵢᵢ W′ / 2`` for
    the curvature ``W``. Adding ``ε s / W`` to the pseudo-observations adds ``ε sᵀ f̂`` to their
    log-likelihood.
    """
    detached_problem, detached_data = jax.lax.stop_gradient((problem, data))
    _, pseudo_observations, (f, variance), change, _ = find_mode(
        solver, detached_problem, detached_data, _TOLERANCE
    )
    curvature_derivative = jax.jvp(detached_data.compute_curvature, (f,), (jnp.ones_like(f),))[1]
    value, precision = pseudo_observations
    perturbation = _FINITE_DIFFERENCE_STEP * variance * curvature_derivative / precision / 2
    perturbed = PseudoObservations(value - perturbation, precision)
    log_evidence = compute_pseudo_log_likelihood(
        solver, problem, detached_data, pseudo_observations, perturbed, _FINITE_DIFFERENCE_STEP
    )
    log_evidence += data.sum_observed(
        data.log_density(f) - pseudo_observations.gaussian.log_density(f)
    )
    if data.likelihood.parameters or data.likelihood.has_noise:
        smoothed = smooth_pseudo_observations(solver, detached_problem, detached_data, perturbed)
        mode_sensitivity = (smoothed.marginal.mean - f) / _FINITE_DIFFERENCE_STEP
        gradient, curvature = data.likelihood.compute_gradient_and_curvature(data.y, data.size, f)
        log_evidence += keep_gradient_only(
            data.sum_observed(mode_sensitivity * gradient - variance * curvature / 2)
        )
    return jnp.where(change <= _TOLERANCE, log_evidence, jnp.nan)


def choose_initial_point(data: LikelihoodData) -> Vector:
    """Return the value of ``f`` at which Newton's method starts."""
    values, observed_mask = jnp.asarray(data.guess_latent_values()), data.observed_mask
    if data.likelihood.log_concave:
        return values
    # A running median of three removes isolated outliers from the initial point.
    previous, following = jnp.roll(values, 1).at[0].set(values[1]), jnp.roll(values, -1)
    following = jnp.where(jnp.roll(observed_mask, -1).at[-1].set(False), following, previous)
    return jnp.clip(values, jnp.minimum(previous, following), jnp.maximum(previous, following))
