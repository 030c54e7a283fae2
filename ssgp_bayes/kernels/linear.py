"""The linear kernel: a straight line of unknown slope."""

from typing import Any

import jax.numpy as jnp

from ssgp_bayes.kernels.base import Covariance, Kernel, Points, TimeExtent
from ssgp_bayes.kernels.columns import ColumnLinear, Columns, require_no_temporal_options
from ssgp_bayes.kernels.evaluate import evaluate_kernel
from ssgp_bayes.kernels.origin import AnchoredKernel
from ssgp_bayes.kernels.parameters import Parameter
from ssgp_bayes.statespace.basis import LinearProcess
from ssgp_bayes.statespace.model import StateSpace


class Linear(AnchoredKernel):
    differentiable = True

    def covariance(self, x: Points, y: Points) -> Covariance:
        return self.variance * (self.subtract_origin(x) @ self.subtract_origin(y).T)

    def evaluate_basis(self, x: Points) -> Points:
        return self.subtract_origin(x)

    def state_space(self) -> StateSpace:
        return StateSpace((LinearProcess(jnp.asarray(self.variance), self.origin_time),))

    def compute_variance_factor(self, extent: TimeExtent) -> float:
        return extent.span**2 / 12


def linear_kernel(
    variance: Parameter = None,
    *,
    origin: Any = None,
    columns: Columns = None,
    name: str | None = None,
) -> Kernel:
    """``variance · (x − origin)·(x' − origin)``; ``variance`` is that of the slope.

    An omitted ``origin`` is 0, or 1970 for dates. :func:`fit` sets it to the first time.

    ``variance`` is in units of ``(y / x)²``. ``origin`` is a number, a date, or a number for each
    dimension.
    ``columns``, a name or a list of names in ``inputs``, are read in place of time, with origin 0.

    Example:
        >>> kernel = sb.linear_kernel(variance=3.0, origin=-1.0)
        >>> print(sb.evaluate_kernel(kernel, [0.0], [0.0, 1.0, 2.0]).round(3))
        [[3. 6. 9.]]
    """
    if columns is not None:
        require_no_temporal_options(origin=origin)
        return ColumnLinear(variance, columns=columns, name=name)
    return Linear(variance=variance, origin=origin, name=name)


def kernel_linear(
    x: Any, y: Any = None, variance: Parameter = None, *, origin: Any = None
) -> Covariance:
    """``variance · (x_i − origin)·(y_j − origin)``.

    This is the ``(n, m)`` matrix of :func:`linear_kernel`, as :func:`evaluate_kernel` gives it.

    Example:
        >>> print(sb.kernel_linear([0.0], [0.0, 1.0, 2.0], origin=-1.0).round(3))
        [[1. 2. 3.]]
    """
    return evaluate_kernel(linear_kernel(variance, origin=origin), x, y)
