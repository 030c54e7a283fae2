"""Brownian motion and its integral: the local level and the smooth trend."""

from typing import Any

import jax.numpy as jnp

from ssgp_bayes.kernels.base import Covariance, Kernel, Points, TemporalKernel, TimeExtent
from ssgp_bayes.kernels.origin import AnchoredKernel
from ssgp_bayes.kernels.parameters import Parameter
from ssgp_bayes.statespace.brownian import BrownianProcess, IntegratedBrownianProcess
from ssgp_bayes.statespace.model import StateSpace


class Brownian(AnchoredKernel, TemporalKernel):
    def covariance(self, x: Points, y: Points) -> Covariance:
        return self.variance * self._compute_path_lengths(x, y)[0]

    def state_space(self) -> StateSpace:
        return StateSpace((BrownianProcess(jnp.asarray(self.variance), self.origin_time),))

    def compute_variance_factor(self, extent: TimeExtent) -> float:
        return extent.window / 6

    def _compute_path_lengths(self, x: Points, y: Points) -> tuple[Covariance, Covariance]:
        """Return each pair's shared path length from the origin, and its longer path length."""
        s, t = self.subtract_origin(x), self.subtract_origin(y).T
        same_side, s, t = (s > 0) == (t > 0), jnp.abs(s), jnp.abs(t)
        # At a tie, jnp.minimum would assign half of the gradient to each argument.
        return jnp.where(same_side, jnp.where(s < t, s, t), 0.0), jnp.where(s < t, t, s)


class IntegratedBrownian(Brownian):
    differentiable = True

    def covariance(self, x: Points, y: Points) -> Covariance:
        shared, longer = self._compute_path_lengths(x, y)
        return self.variance * shared**2 * (longer / 2 - shared / 6)

    def state_space(self) -> StateSpace:
        process = IntegratedBrownianProcess(jnp.asarray(self.variance), self.origin_time)
        return StateSpace((process,))

    def compute_variance_factor(self, extent: TimeExtent) -> float:
        return extent.window**3 / 30


def brownian_kernel(
    variance: Parameter = None, *, origin: Any = None, name: str | None = None
) -> Kernel:
    """``variance · (min(x, x') − origin)``: a random walk, with ``variance`` per unit time.

    Before ``origin`` the function is an independent copy that runs backward. An omitted
    ``origin`` is 0, or 1970 for dates. :func:`fit` sets it to the first time.

    ``variance`` is in units of ``y² / x``, and ``x`` has one dimension.

    Example:
        >>> kernel = sb.brownian_kernel(variance=3.0)
        >>> print(sb.evaluate_kernel(kernel, [1.0], [0.0, 1.0, 2.0]).round(3))
        [[0. 3. 3.]]
    """
    return Brownian(variance=variance, origin=origin, name=name)


def integrated_brownian_kernel(
    variance: Parameter = None, *, origin: Any = None, name: str | None = None
) -> Kernel:
    """``variance · m² (m/3 + |x − x'|/2)``, with ``m = min(x, x') − origin``.

    This is the integral of :func:`brownian_kernel` from ``origin``, and is mirrored before it
    in the same way. With a linear term, its posterior mean is the cubic smoothing spline.

    ``variance`` is in units of ``y² / x³``, and ``x`` has one dimension.

    Example:
        >>> kernel = sb.integrated_brownian_kernel(variance=3.0)
        >>> print(sb.evaluate_kernel(kernel, [1.0], [0.0, 1.0, 2.0]).round(3))
        [[0.  1.  2.5]]
    """
    return IntegratedBrownian(variance=variance, origin=origin, name=name)
