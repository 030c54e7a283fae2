"""The methods of a dynamax ``SSM`` whose matrices come from a kernel, and so vary by step."""

import math
from abc import abstractmethod
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np
from dynamax.ssm import SSM
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, PRNGKeyArray
from tensorflow_probability.substrates.jax import distributions as tfd

from ssgp_bayes.data.arrays import is_traced, raise_if_any_row
from ssgp_bayes.distributions import lgssm, lgssm_sampling
from ssgp_bayes.distributions.lgssm_params import read_system
from ssgp_bayes.kalman.general.states import compute_emission_moments, smooth_states
from ssgp_bayes.kalman.general.system import LinearGaussianSystem

# A deterministic state may differ from its prediction by this much. The states are of order 1.
_DETERMINISTIC_TOLERANCE = 1e-8


class KernelSSM(SSM):
    """dynamax's methods on this package's filter, which accepts NaN and singular covariances."""

    @abstractmethod
    def to_lgssm_params(self, params: Any) -> Any:
        """Return the ``ParamsLGSSM`` of ``params``, with matrices for each step."""

    @property
    def emission_shape(self) -> tuple[int]:
        return (1,)

    def filter(self, params: Any, emissions: Any, inputs: None = None) -> Any:
        """Return dynamax's ``PosteriorGSSMFiltered``."""
        return lgssm.lgssm_filter(*self._bind_emissions(params, emissions, inputs))

    def smoother(self, params: Any, emissions: Any, inputs: None = None) -> Any:
        """Return dynamax's ``PosteriorGSSMSmoothed``."""
        return lgssm.lgssm_smoother(*self._bind_emissions(params, emissions, inputs))

    def posterior_sample(
        self, key: PRNGKeyArray, params: Any, emissions: Any, inputs: None = None
    ) -> Float[Array, "time states"]:
        """Draw the states given the emissions."""
        system = read_system(*self._bind_emissions(params, emissions, inputs))
        return lgssm_sampling.sample_posterior(system, key)

    def posterior_predictive(
        self, params: Any, emissions: Any, inputs: None = None
    ) -> tuple[Float[Array, "time 1"], Float[Array, "time 1"]]:
        """Return the mean and the standard deviation of a new emission at each step."""
        system = read_system(*self._bind_emissions(params, emissions, inputs))
        require_known_noise(system, slice(None))
        states = smooth_states(system).smoothed
        mean, covariance = compute_emission_moments(system, states, include_noise=True)
        return mean, jnp.sqrt(jnp.maximum(covariance[..., 0], 0.0))

    def sample(
        self, params: Any, key: PRNGKeyArray, num_timesteps: int, inputs: None = None
    ) -> tuple[Float[Array, "time states"], Float[Array, "time 1"]]:
        """Draw the states and the emissions. ``num_timesteps`` is the number of times."""
        lgssm_params = self.to_lgssm_params(params)
        if num_timesteps != (step_count := len(lgssm_params.emissions.weights)):
            raise ValueError(
                f"num_timesteps is {num_timesteps}, but the model has {step_count} times. Build "
                "a model with the times that you need."
            )
        system = read_system(lgssm_params, jnp.full(step_count, jnp.nan), inputs)
        require_known_noise(system, slice(None))
        return lgssm_sampling.sample_prior(system, key)

    def log_prob(
        self, params: Any, states: Any, emissions: Any, inputs: None = None
    ) -> Float[Array, ""]:
        """Return the joint log density of the states and the observed emissions.

        A state entry with no process noise adds 0 if it equals its prediction, and else −∞.
        """
        system = read_system(*self._bind_emissions(params, emissions, inputs))
        states = jnp.asarray(states)
        if states.shape != (shape := (len(system.emissions), len(system.initial_mean))):
            raise ValueError(f"states has shape {states.shape}. Give it shape {shape}.")
        predicted = jnp.vstack([system.initial_mean, jnp.matvec(system.A[1:], states[:-1])])
        covariances = system.Q.at[0].set(system.initial_covariance)
        is_missing = jnp.isnan(system.emissions)
        assert system.R_diagonal is not None
        errors = system.emissions - lgssm_sampling.observe_states(system, states)
        total = _sum_normal_log_densities(states - predicted, covariances)
        total += _sum_normal_log_densities(
            jnp.where(is_missing, 0.0, errors),
            jnp.where(is_missing, 0.0, system.R_diagonal)[..., None],
        )
        if not is_traced(total) and math.isnan(total):
            raise ValueError(
                "The states have no joint density, because a covariance of this kernel's states is "
                "numerically singular, or a state is NaN. Call marginal_log_prob."
            )
        return total

    def initial_distribution(self, params: Any, inputs: Any = None) -> Any:
        """Return the distribution of the first state."""
        initial = self.to_lgssm_params(params).initial
        return _build_normal(initial.mean, initial.cov)

    def transition_distribution(self, params: Any, state: Any, inputs: Any = None) -> Any:
        """Return the distribution of the state at the step index ``inputs``, given the previous."""
        dynamics = self.to_lgssm_params(params).dynamics
        step = _require_step(inputs, len(dynamics.weights))
        return _build_normal(dynamics.weights[step] @ state, dynamics.cov[step])

    def emission_distribution(self, params: Any, state: Any, inputs: Any = None) -> Any:
        """Return the distribution of the emission at the step index ``inputs``."""
        emissions = self.to_lgssm_params(params).emissions
        step = _require_step(inputs, len(emissions.weights))
        mean = emissions.weights[step] @ state + emissions.bias[step]
        return _build_normal(mean, emissions.cov[step])

    def fit_em(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise ``NotImplementedError``, as do the other methods of expectation-maximization."""
        raise NotImplementedError(
            "A kernel's hyperparameters have no closed-form M step. Call fit_sgd of "
            "sb.GaussianProcessSSM, or sb.fit."
        )

    e_step = m_step = initialize_m_step_state = fit_em

    def _bind_emissions(self, params: Any, emissions: Any, inputs: None) -> tuple[Any, Any, None]:
        """Return the arguments of ``lgssm_filter``."""
        return self.to_lgssm_params(params), emissions, inputs


def require_known_noise(system: LinearGaussianSystem, steps: slice) -> None:
    """Raise ``ValueError`` if the noise of a new emission at one of ``steps`` is NaN."""
    if not is_traced(system.R_diagonal):
        is_unknown = np.zeros(len(system.emissions), bool)
        is_unknown[steps] = np.isnan(np.asarray(system.R_diagonal)[steps, 0])
        raise_if_any_row(is_unknown, "y_error is NaN", "Give the new emission's, or 0 for none.")


def _require_step(inputs: Any, step_count: int) -> Any:
    if inputs is None or np.ndim(inputs) or not (is_traced(inputs) or 0 <= inputs < step_count):
        raise ValueError(
            "This model's matrices differ between steps. Pass the index of one step as inputs, "
            f"from 0 to {step_count - 1}, or call sample or log_prob."
        )
    return inputs


def _build_normal(mean: Array, covariance: Array) -> Any:
    factor = jnp.linalg.cholesky(covariance)
    if not is_traced(factor) and not jnp.isfinite(factor).all():
        raise ValueError("The covariance at this step is singular. Call sample or log_prob.")
    return tfd.MultivariateNormalTriL(mean, factor)


def _sum_normal_log_densities(
    errors: Float[Array, "time size"], covariances: Float[Array, "time size size"]
) -> Float[Array, ""]:
    is_random = jnp.diagonal(covariances, axis1=1, axis2=2) != 0
    factors = jnp.linalg.cholesky(covariances + jnp.eye(errors.shape[1]) * ~is_random[:, None])
    whitened = solve_triangular(factors, (errors * is_random)[..., None], lower=True)
    deviance = (whitened**2).sum() + is_random.sum() * math.log(2 * math.pi)
    log_density = -deviance / 2 - jnp.log(jnp.diagonal(factors, axis1=1, axis2=2)).sum()
    is_impossible = (~is_random & (jnp.abs(errors) > _DETERMINISTIC_TOLERANCE)).any()
    return jnp.where(is_impossible, -jnp.inf, log_density)
