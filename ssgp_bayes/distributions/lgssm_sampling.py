"""Joint draws from a ``LinearGaussianSystem``, whose covariances may be singular."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ssgp_bayes.kalman.general.states import smooth_states
from ssgp_bayes.kalman.general.system import LinearGaussianSystem

type States = Float[Array, "time states"]
type Emissions = Float[Array, "time entries"]


@jax.jit
def sample_prior(system: LinearGaussianSystem, key: PRNGKeyArray) -> tuple[States, Emissions]:
    """Draw the states and the emissions. Only the shape of ``system.emissions`` is read."""
    initial_key, state_key, noise_key = jax.random.split(key, 3)
    step_count, state_count = len(system.emissions), len(system.initial_mean)
    initial = system.initial_mean + _sample_normal(system.initial_covariance, initial_key, 1)[0]
    increments = system.b + _sample_normal(system.Q, state_key, step_count)
    A = jnp.broadcast_to(system.A, (step_count, state_count, state_count))

    def advance_state(state: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        state = step[0] @ state + step[1]
        return state, state

    later_states = jax.lax.scan(advance_state, initial, (A[1:], increments[1:]))[1]
    states = jnp.vstack([initial, later_states])
    return states, observe_states(system, states) + sample_noise(system, noise_key)


@jax.jit
def sample_posterior(system: LinearGaussianSystem, key: PRNGKeyArray) -> States:
    """Draw the states given the emissions, by Durbin and Koopman's simulation smoother."""
    is_missing, R = jnp.isnan(system.emissions), system.R_full
    if R is not None and R.ndim > 2:  # The row and the column of a missing entry may hold NaN.
        R = jnp.where(is_missing[:, :, None] | is_missing[:, None, :], 0.0, R)
    zeros = jnp.zeros_like(system.initial_mean)
    centered = system._replace(initial_mean=zeros, b=zeros, c=jnp.zeros(()), R_full=R)
    states, emissions = sample_prior(centered, key)
    residual_system = system._replace(emissions=system.emissions - emissions)
    return states + smooth_states(residual_system).smoothed.mean


def observe_states(system: LinearGaussianSystem, states: States) -> Emissions:
    """Return the emissions without their noise."""
    return jnp.matvec(system.H, states) + system.c


def sample_noise(system: LinearGaussianSystem, key: PRNGKeyArray) -> Emissions:
    if system.R_full is not None:
        return _sample_normal(system.R_full, key, len(system.emissions))
    assert system.R_diagonal is not None
    return jnp.sqrt(system.R_diagonal) * jax.random.normal(key, system.emissions.shape)


def _sample_normal(
    covariance: Float[Array, "*count size size"], key: PRNGKeyArray, count: int
) -> Float[Array, "count size"]:
    """Factorize the correlation matrix, so that the accuracy does not depend on the units."""
    sd = jnp.sqrt(jnp.maximum(jnp.diagonal(covariance, axis1=-2, axis2=-1), 0.0))
    scale = jnp.where(sd == 0, 1.0, sd)
    variances, axes = jnp.linalg.eigh(covariance / scale[..., None] / scale[..., None, :])
    normals = jax.random.normal(key, (count, covariance.shape[-1]))
    return sd * jnp.matvec(axes, jnp.sqrt(jnp.maximum(variances, 0.0)) * normals)
