"""The ``LinearGaussianSSM`` that ``to_dynamax`` returns."""

from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np
from dynamax.linear_gaussian_ssm import LinearGaussianSSM
from jaxtyping import Array, Float, PRNGKeyArray

from ssgp_bayes.data.arrays import FloatArray, is_traced, to_float_array
from ssgp_bayes.distributions.lgssm import lgssm_log_likelihood
from ssgp_bayes.export.kernel_ssm import KernelSSM


class ExportedSSM(KernelSSM, LinearGaussianSSM):
    """A model whose parameters are a kernel's matrices. ``mask`` is 1 at each observed step."""

    def __init__(self, state_count: int, mask: FloatArray) -> None:
        LinearGaussianSSM.__init__(self, state_count, 1)
        self._mask = mask[:, None]

    def to_lgssm_params(self, params: Any) -> Any:
        return params

    def marginal_log_prob(
        self, params: Any, emissions: Any, inputs: None = None
    ) -> Float[Array, ""]:
        return lgssm_log_likelihood(*self._bind_emissions(params, emissions, inputs))

    def sample(
        self, params: Any, key: PRNGKeyArray, num_timesteps: int, inputs: None = None
    ) -> tuple[Float[Array, "time states"], Float[Array, "time 1"]]:
        """Draw the states and the emissions, which are 0 at a masked step."""
        states, emissions = super().sample(params, key, num_timesteps, inputs)
        return states, emissions * self._mask

    def posterior_predictive(
        self, params: Any, emissions: Any, inputs: None = None
    ) -> tuple[Float[Array, "time 1"], Float[Array, "time 1"]]:
        self._require_no_mask()
        return super().posterior_predictive(params, emissions, inputs)

    def emission_distribution(self, params: Any, state: Any, inputs: Any = None) -> Any:
        self._require_no_mask()
        return super().emission_distribution(params, state, inputs)

    def forecast(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "The exported matrices cover only the times t. Append the future times to t and NaN "
            "to the emissions, and call posterior_predictive. Or call forecast of "
            "sb.GaussianProcessSSM."
        )

    def fit_sgd(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "The parameters of an export are each step's matrices, which are not free. To train "
            "the kernel's hyperparameters, call initialize and fit_sgd of sb.GaussianProcessSSM."
        )

    initialize = fit_sgd

    def _bind_emissions(self, params: Any, emissions: Any, inputs: None) -> tuple[Any, Any, None]:
        y = to_float_array(emissions, "emissions")
        if y.shape in (self._mask.shape, self._mask.shape[:1]):  # Otherwise the caller raises.
            xp = jnp if is_traced(y, self._mask) else np
            y = xp.where(self._mask, y.reshape(-1, 1), np.nan)
        return params, y, inputs

    def _require_no_mask(self) -> None:
        if is_traced(self._mask) or not self._mask.all():
            raise ValueError(
                "With observed=, the export has no emission model at a masked step. Call "
                "sb.to_dynamax without it, and mark missing emissions with NaN."
            )
