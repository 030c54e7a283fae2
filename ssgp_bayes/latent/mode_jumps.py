"""Moves between the modes of a likelihood that is not log-concave.

Under heavy tails, ``f`` at an outlying row is either near the observation or near the cavity.
A Hamiltonian trajectory rarely crosses between the two, so these moves propose both directly.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ssgp_bayes.latent.expectation_propagation import EPState
from ssgp_bayes.latent.pseudo_observations import LikelihoodData, smooth_pseudo_observations
from ssgp_bayes.likelihoods.quadrature import Gaussian
from ssgp_bayes.solvers.problem import Problem, Solver

Vector = Float[Array, " n"]

_CANDIDATE_COUNT = 64
_JUMPS_PER_ITERATION = 6


def draw_initial_offset(
    solver: Solver, problem: Problem, data: LikelihoodData, ep_state: EPState, key: PRNGKeyArray
) -> Vector:
    """Return ``f − m`` in a mode that each row draws from its tilted distribution."""
    marginal, cavity = ep_state.smoothed
    proposal, (candidate_key, choice_key) = _build_proposal(data, ep_state), jax.random.split(key)
    candidates = _draw_proposal(proposal, candidate_key, (_CANDIDATE_COUNT, len(data.y)))
    log_weights = data.log_density(candidates) + cavity.log_density(candidates)
    log_weights -= _compute_log_proposal(proposal, candidates)
    chosen = jax.random.categorical(choice_key, log_weights, axis=0)
    pseudo_observations = data.expand_log_likelihood(
        jnp.take_along_axis(candidates, chosen[None], axis=0)[0]
    )
    offset = (
        smooth_pseudo_observations(solver, problem, data, pseudo_observations).marginal.mean
        - marginal.mean
    )
    return jnp.where(data.observed_mask, offset, 0.0)


def jump_between_modes(
    offset: Vector,
    data: LikelihoodData,
    ep_state: EPState,
    row_weights: Vector,
    apply_smoother: Callable[[Array], Array],
    compute_log_weight: Callable[[Array], Array],
    key: PRNGKeyArray,
) -> Vector:
    """Take Metropolis-Hastings steps, each at one row that is drawn by ``row_weights``.

    The other rows follow by their regression on it under the Gaussian, so the Gaussian's density
    changes only by that of the row's marginal.
    """
    proposal, center = _build_proposal(data, ep_state), ep_state.smoothed.marginal.mean
    row_key, proposal_key, uniform_key = jax.random.split(key, 3)
    rows = jax.random.choice(row_key, len(offset), (_JUMPS_PER_ITERATION,), p=row_weights)
    proposals = jax.tree.map(lambda x: jnp.broadcast_to(x, offset.shape)[rows], proposal)
    values = _draw_proposal(proposals, proposal_key, rows.shape)

    def propose_jump(offset: Array, inputs: tuple) -> tuple[Array, None]:
        row, proposal, value, threshold = inputs
        covariances = apply_smoother(
            (jnp.arange(len(offset)) == row) / ep_state.pseudo_observations.precision
        )
        proposed_offset = offset + covariances / covariances[row] * (
            value - center[row] - offset[row]
        )
        current, proposed = (
            compute_log_weight(x)
            - x[row] ** 2 / covariances[row] / 2
            - _compute_log_proposal(proposal, center[row] + x[row])
            for x in (offset, proposed_offset)
        )
        return jnp.where(jnp.log(threshold) < proposed - current, proposed_offset, offset), None

    thresholds = jax.random.uniform(uniform_key, rows.shape)
    return jax.lax.scan(propose_jump, offset, (rows, proposals, values, thresholds))[0]


def _build_proposal(data: LikelihoodData, ep_state: EPState) -> tuple[Gaussian, Gaussian]:
    """Return the two components of an equal mixture: at the cavity, and at the observation."""
    return ep_state.smoothed.cavity, Gaussian(
        data.guess_latent_values(), jnp.asarray(2 * data.reference_variance)
    )


def _draw_proposal(
    proposal: tuple[Gaussian, Gaussian], key: PRNGKeyArray, shape: tuple[int, ...]
) -> Array:
    component_key, normal_key = jax.random.split(key)
    normals = jax.random.normal(normal_key, shape)
    first, second = (x.mean + jnp.sqrt(x.variance) * normals for x in proposal)
    return jnp.where(jax.random.bernoulli(component_key, shape=shape), first, second)


def _compute_log_proposal(proposal: tuple[Gaussian, Gaussian], f: Array) -> Array:
    return jnp.logaddexp(proposal[0].log_density(f), proposal[1].log_density(f))
