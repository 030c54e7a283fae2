"""The cosine kernel: a sinusoid of unknown amplitude and phase."""

import jax.numpy as jnp

from ssgp_bayes.kernels.base import Covariance, Kernel, Points, TemporalKernel
from ssgp_bayes.kernels.distance import compute_lag
from ssgp_bayes.kernels.fields import parameter
from ssgp_bayes.kernels.parameters import PERIOD, VARIANCE, Parameter
from ssgp_bayes.statespace.basis import HarmonicProcess
from ssgp_bayes.statespace.model import StateSpace
from ssgp_bayes.statespace.special import cos_2pi


class Cosine(TemporalKernel):
    variance: Parameter = parameter(VARIANCE)
    period: Parameter = parameter(PERIOD)
    differentiable = True

    def covariance(self, x: Points, y: Points) -> Covariance:
        return self.variance * cos_2pi(compute_lag(x, y) * (1 / self.period))

    def state_space(self) -> StateSpace:
        return StateSpace(
            (HarmonicProcess(jnp.reshape(self.variance, 1), 1 / self.period, first=1),)
        )


def cosine_kernel(
    variance: Parameter = None, period: Parameter = None, *, name: str | None = None
) -> Kernel:
    """``variance · cos(2π (x − x') / period)``: a sinusoid of unknown amplitude and phase.

    ``variance`` is in the squared units of ``y``, and ``period`` in those of ``x``, which has one
    dimension.

    Example:
        >>> kernel = sb.cosine_kernel(variance=3.0, period=6.0)
        >>> print(sb.evaluate_kernel(kernel, [0.0], [0.0, 1.0, 2.0]).round(3))
        [[ 3.   1.5 -1.5]]
    """
    return Cosine(variance, period, name=name)
