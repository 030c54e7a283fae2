"""The likelihood, filter and smoother of any of dynamax's linear Gaussian models."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Array, Float
from numpyro.distributions import Unit

from ssgp_bayes.data.arrays import is_traced, raise_if_any_row
from ssgp_bayes.distributions.lgssm_params import read_system
from ssgp_bayes.distributions.shapes import mask_values
from ssgp_bayes.kalman.general.evaluation import compute_innovations, compute_system_log_likelihood
from ssgp_bayes.kalman.general.states import filter_states, smooth_states
from ssgp_bayes.kalman.general.system import LinearGaussianSystem


class LgssmFactor(Unit):
    """The distribution of a ``numpyro.factor`` site, which also exposes its system to a trace."""

    def __init__(self, system: LinearGaussianSystem) -> None:
        self.system = system
        # The log-likelihood may be NaN at a sampler's initial point. That must not raise an
        # error, so that the sampler can try another point.
        super().__init__(compute_system_log_likelihood(system), validate_args=False)

    def mask(self, mask: Any) -> Any:
        """Treat masked steps, or masked entries, as missing."""
        if not np.ndim(mask):
            return super().mask(mask)
        mask = jnp.reshape(jnp.asarray(mask), (len(mask), -1))
        emissions = jnp.asarray(mask_values(self.system.emissions, mask, "emissions"))
        return LgssmFactor(self.system._replace(emissions=emissions))


def lgssm_log_likelihood(params: Any, emissions: Any, inputs: Any = None) -> Float[Array, ""]:
    """Return ``log p(emissions | inputs)`` under a linear Gaussian state-space model.

    The state is ``z_t = F z_(t−1) + B u_t + b + Normal(0, Q)``, from ``params.initial`` at the
    first step. The emission is ``H z_t + D u_t + d + Normal(0, R)``, for the inputs ``u``. The
    result is a scalar, in nats.

    It works under ``jit``, ``grad``, ``vmap`` and ``hessian``, and adds no jitter. Any covariance
    may be singular, so long as no observed entry is predicted exactly.

    Args:
        params: dynamax's ``ParamsLGSSM``. Biases and input weights may be ``None``. Every field
            of the dynamics and the emissions may have a leading axis of time, whose entry ``t``
            of the dynamics is the transition into step ``t``.
        emissions: ``(steps, entries)``, or ``(steps,)`` for one entry. NaN is a missing entry.
        inputs: ``(steps, inputs)``, or ``(steps,)`` for one input.

    Example:
        >>> from dynamax.linear_gaussian_ssm.inference import make_lgssm_params
        >>> one = np.eye(1)
        >>> walk = make_lgssm_params(np.zeros(1), one, one, one, one, one)
        >>> print(sb.lgssm_log_likelihood(walk, [0.5, np.nan, 0.2]).round(3))
        -2.874
    """
    system = read_system(params, emissions, inputs)
    return _check_log_likelihood(compute_system_log_likelihood(system), system)


def lgssm_filter(params: Any, emissions: Any, inputs: Any = None) -> Any:
    """Return dynamax's ``PosteriorGSSMFiltered``, for the arguments of ``lgssm_log_likelihood``.

    As there, NaN is a missing entry, no jitter is added, and a covariance may be singular.

    Example:
        >>> from dynamax.linear_gaussian_ssm.inference import make_lgssm_params
        >>> one = np.eye(1)
        >>> walk = make_lgssm_params(np.zeros(1), one, one, one, one, one)
        >>> print(sb.lgssm_filter(walk, [1.0, np.nan]).filtered_covariances.ravel())
        [0.5 1.5]
    """
    from dynamax.linear_gaussian_ssm import PosteriorGSSMFiltered

    system = read_system(params, emissions, inputs)
    log_likelihood, filtered = filter_states(system)
    return PosteriorGSSMFiltered(_check_log_likelihood(log_likelihood, system), *filtered)


def lgssm_smoother(params: Any, emissions: Any, inputs: Any = None) -> Any:
    """Return dynamax's ``PosteriorGSSMSmoothed``, for the arguments of ``lgssm_log_likelihood``.

    As in dynamax, ``smoothed_cross_covariances`` holds the expected products ``E[z_t z_(t+1)ᵀ]``.

    Example:
        >>> from dynamax.linear_gaussian_ssm.inference import make_lgssm_params
        >>> one = np.eye(1)
        >>> walk = make_lgssm_params(np.zeros(1), one, one, one, one, one)
        >>> print(sb.lgssm_smoother(walk, [np.nan, 3.0]).smoothed_means.ravel())
        [1. 2.]
    """
    from dynamax.linear_gaussian_ssm import PosteriorGSSMSmoothed

    system = read_system(params, emissions, inputs)
    log_likelihood, filtered, smoothed, cross_covariance = smooth_states(system)
    products = cross_covariance + smoothed.mean[:-1, :, None] * smoothed.mean[1:, None, :]
    log_likelihood = _check_log_likelihood(log_likelihood, system)
    return PosteriorGSSMSmoothed(log_likelihood, *filtered, *smoothed, products)


def _check_log_likelihood(
    value: Float[Array, ""], system: LinearGaussianSystem
) -> Float[Array, ""]:
    """Return ``value``. If it is concrete and not finite, raise an error that names the row."""
    if not is_traced(value) and not math.isfinite(value):
        raise_if_any_row(
            np.asarray(~jnp.isfinite(compute_innovations(system)) & ~jnp.isnan(system.emissions)),
            "The predicted variance of the emissions is not a positive, finite number",
            "Check that each covariance is positive semi-definite, and give some noise to any "
            "entry that the model predicts exactly.",
        )
    return value


def lgssm_factor(name: str, params: Any, emissions: Any, inputs: Any = None) -> None:
    """Add :func:`lgssm_log_likelihood` to a NumPyro model, as the factor ``name``.

    Example:
        >>> from dynamax.linear_gaussian_ssm.inference import make_lgssm_params
        >>> one = np.eye(1)
        >>> def model(y):
        ...     step = numpyro.sample("step", dist.LogNormal())
        ...     walk = make_lgssm_params(np.zeros(1), one, one, step**2 * one, one, one)
        ...     sb.lgssm_factor("y", walk, y)
        >>> list(numpyro.handlers.trace(numpyro.handlers.seed(model, 0)).get_trace([0.5, 1.0, 0.2]))
        ['step', 'y']
    """
    factor = LgssmFactor(read_system(params, emissions, inputs))
    numpyro.sample(name, factor, obs=jnp.zeros(0), infer={"is_auxiliary": True})
