"""The constant kernel: an unknown level."""

import jax.numpy as jnp

from ssgp_bayes.kernels.base import Covariance, Kernel, Points
from ssgp_bayes.kernels.fields import parameter
from ssgp_bayes.kernels.parameters import VARIANCE, Parameter
from ssgp_bayes.statespace.basis import ConstantProcess
from ssgp_bayes.statespace.model import StateSpace


class Constant(Kernel):
    variance: Parameter = parameter(VARIANCE)
    differentiable = True

    def covariance(self, x: Points, y: Points) -> Covariance:
        return jnp.full((len(x), len(y)), self.variance)

    def evaluate_basis(self, x: Points) -> Points:
        return jnp.ones((len(x), 1))

    def state_space(self) -> StateSpace:
        return StateSpace((ConstantProcess(jnp.asarray(self.variance)),))


def constant_kernel(variance: Parameter = None, *, name: str | None = None) -> Kernel:
    """``variance``, for every pair of inputs: an unknown level, in the squared units of ``y``.

    Example:
        >>> kernel = sb.constant_kernel(variance=3.0)
        >>> print(sb.evaluate_kernel(kernel, [0.0], [0.0, 1.0, 2.0]).round(3))
        [[3. 3. 3.]]
    """
    return Constant(variance, name=name)
