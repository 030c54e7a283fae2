"""The squared-exponential kernel."""

from typing import Any

import jax.numpy as jnp

from ssgp_bayes.kernels.base import Covariance, Kernel, Points
from ssgp_bayes.kernels.columns import Columns, SpatialKernel, require_no_temporal_options
from ssgp_bayes.kernels.distance import compute_squared_distance
from ssgp_bayes.kernels.evaluate import evaluate_kernel
from ssgp_bayes.kernels.fields import parameter
from ssgp_bayes.kernels.parameters import LENGTH, VARIANCE, Parameter
from ssgp_bayes.kernels.truncated import TruncatedKernel
from ssgp_bayes.statespace import rational
from ssgp_bayes.statespace.model import StateSpace
from ssgp_bayes.statespace.squared_exponential import SquaredExponentialModalForm


class RBF(TruncatedKernel):
    variance: Parameter = parameter(VARIANCE)
    length_scale: Parameter = parameter(LENGTH)
    valid_orders = rational.ORDERS
    order_step = 2  # The states form complex-conjugate pairs.
    differentiable = True

    def covariance(self, x: Points, y: Points) -> Covariance:
        return self.variance * jnp.exp(-0.5 * compute_squared_distance(x, y, self.length_scale))

    def build_expansion(self, order: int) -> StateSpace:
        variance, length_scale = jnp.reshape(self.variance, 1), jnp.reshape(self.length_scale, 1)
        return StateSpace((SquaredExponentialModalForm(variance, 1 / length_scale, order),))

    def estimate_truncation_error(self, order: int, information: float, span: float) -> float:
        return 0.5 * information * self.variance * rational.compute_modal_coefficients(order).error


class SpatialRBF(SpatialKernel):
    family_name = "RBF"
    covariance = RBF.covariance  # type: ignore[assignment]


def rbf_kernel(
    variance: Parameter = None,
    length_scale: Parameter = None,
    *,
    order: int | None = None,
    columns: Columns = None,
    name: str | None = None,
) -> Kernel:
    """``variance · exp(−r²/2)``, with ``r = |x − x'| / length_scale``.

    The state-space form is a rational approximation of the spectrum, with ``order`` states: 2 to
    14. An omitted ``order`` is chosen so that the truncation error is negligible.

    ``variance`` is in the squared units of ``y``, and ``length_scale`` in those of ``x``.
    On inputs of several dimensions, it may have an entry for each.
    ``columns``, a name or a list of names in ``inputs``, are read in place of time.

    Example:
        >>> kernel = sb.rbf_kernel(variance=3.0, length_scale=2.0)
        >>> print(sb.evaluate_kernel(kernel, [0.0], [0.0, 1.0, 2.0]).round(3))
        [[3.    2.647 1.82 ]]
    """
    if columns is not None:
        require_no_temporal_options(order=order)
        return SpatialRBF(variance, length_scale=length_scale, columns=columns, name=name)
    return RBF(variance, length_scale, order=order, name=name)


def kernel_rbf(
    x: Any, y: Any = None, variance: Parameter = None, length_scale: Parameter = None
) -> Covariance:
    """``variance · exp(−r²/2)``, with ``r = |x_i − y_j| / length_scale``.

    This is the ``(n, m)`` matrix of :func:`rbf_kernel`, as :func:`evaluate_kernel` gives it.

    Example:
        >>> print(sb.kernel_rbf([0.0], [0.0, 1.0, 2.0], length_scale=2.0).round(3))
        [[1.    0.882 0.607]]
    """
    return evaluate_kernel(rbf_kernel(variance, length_scale), x, y)
