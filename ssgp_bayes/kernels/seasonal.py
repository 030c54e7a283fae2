"""A seasonal pattern of zero mean, whose harmonics drift."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ssgp_bayes.kernels.base import Covariance, Points, TemporalKernel
from ssgp_bayes.kernels.distance import compute_lag
from ssgp_bayes.kernels.fields import parameter, setting
from ssgp_bayes.kernels.parameters import LENGTH, PERIOD, SHAPE, VARIANCE, Parameter
from ssgp_bayes.statespace.basis import HarmonicProcess
from ssgp_bayes.statespace.matern import MaternProcess
from ssgp_bayes.statespace.model import StateSpace
from ssgp_bayes.statespace.special import cos_2pi


class Seasonal(TemporalKernel):
    """``variance · exp(−|τ| / length_scale) · Σⱼ wⱼ cos(2π j τ / period)``, at the lag ``τ``.

    The sum is over ``j`` from 1 to ``harmonic_count``. The weights ``wⱼ`` are proportional to
    ``j^−smoothness``, and sum to 1. The sum is finite, so the state-space form is exact.
    """

    variance: Parameter = parameter(VARIANCE)
    length_scale: Parameter = parameter(LENGTH)
    smoothness: Parameter = parameter(SHAPE)
    period: Parameter = parameter(PERIOD)
    harmonic_count: int = setting(1)

    def covariance(self, x: Points, y: Points) -> Covariance:
        lag = compute_lag(x, y)
        harmonics = (
            weight * cos_2pi(lag * (multiple / self.period))
            for multiple, weight in enumerate(self._compute_weights(), start=1)
        )
        return self.variance * jnp.exp(-jnp.abs(lag) / self.length_scale) * sum(harmonics)

    def state_space(self) -> StateSpace:
        rate = 1 / jnp.reshape(self.length_scale, ())
        envelope = MaternProcess(jnp.asarray(self.variance), rate, 0)
        harmonics = HarmonicProcess(self._compute_weights(), 1 / self.period, first=1)
        return StateSpace((envelope,)) * StateSpace((harmonics,))

    def _compute_weights(self) -> Float[Array, " harmonics"]:
        return jax.nn.softmax(-self.smoothness * np.log(np.arange(1, self.harmonic_count + 1)))
