"""The periodic kernel."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import special

from ssgp_bayes.kernels.base import Covariance, Kernel, Points, TemporalKernel
from ssgp_bayes.kernels.distance import compute_lag
from ssgp_bayes.kernels.evaluate import evaluate_kernel
from ssgp_bayes.kernels.fields import parameter
from ssgp_bayes.kernels.parameters import PERIOD, SHAPE, VARIANCE, Parameter
from ssgp_bayes.kernels.truncated import TruncatedKernel
from ssgp_bayes.statespace.basis import HarmonicProcess
from ssgp_bayes.statespace.model import StateSpace
from ssgp_bayes.statespace.special import sin_2pi

_MAX_HARMONICS = 256


class Periodic(TruncatedKernel, TemporalKernel):
    variance: Parameter = parameter(VARIANCE)
    length_scale: Parameter = parameter(SHAPE)
    period: Parameter = parameter(PERIOD)
    valid_orders = range(1, _MAX_HARMONICS + 1)
    differentiable = True

    def covariance(self, x: Points, y: Points) -> Covariance:
        chord = sin_2pi(compute_lag(x, y) * (0.5 / self.period))
        return self.variance * jnp.exp(-2 / self.length_scale**2 * chord**2)

    def build_expansion(self, order: int) -> StateSpace:
        weights = self.variance * _compute_harmonic_weights(jnp.asarray(self.length_scale), order)
        return StateSpace((HarmonicProcess(weights, 1 / self.period, first=0),))

    def select_spectrum_order(self) -> int:
        # The harmonics' weights fall at least as fast as a Gaussian whose sd is 1 / length_scale.
        return min(_MAX_HARMONICS, 12 + int(7 / self.length_scale))

    def estimate_truncation_error(self, order: int, information: float, span: float) -> float:
        # SciPy returns NaN for very large arguments, at which no order is accurate.
        z = np.maximum(self.length_scale, 1e-4) ** -2.0
        weights = 2 * special.ive(np.arange(order + 1), z)
        tail_mass = 1 + weights[0] / 2 - weights.sum()
        # The subtraction has lost precision, and the tail is short enough to sum directly.
        if tail_mass < 1e-6:
            tail_mass = 2 * special.ive(np.arange(order + 1, 2 * order + 10), z).sum()
        return 0.5 * information * self.variance * tail_mass if tail_mass else 0.0


def _compute_harmonic_weights(
    length_scale: Float[Array, ""], order: int
) -> Float[Array, " harmonics"]:
    """Return ``exp(−z) I_j(z)`` at ``z = 1 / length_scale²`` up to ``order``, doubled if j > 0.

    The ratios ``I_j / I_(j−1)`` follow a recurrence that is stable downward and cannot overflow.
    """
    z = jnp.clip(length_scale, 1e-75, 1e75) ** -2.0
    max_index = 2 * order + 24

    def compute_ratio(next_ratio: Array, j: Array) -> tuple[Array, Array]:
        ratio = z / (2 * j + z * next_ratio)
        return ratio, ratio

    # Amos' bound on the ratio is accurate even for large z, where the recurrence damps the initial
    # error slowly.
    initial_ratio = z / (max_index + 0.5 + jnp.sqrt((max_index + 1) ** 2 + z * z))
    indices = jnp.arange(1.0, max_index + 1)
    _, ratios = jax.lax.scan(compute_ratio, initial_ratio, indices, reverse=True)
    return jax.scipy.special.i0e(z) * jnp.append(1.0, 2 * jnp.cumprod(ratios[:order]))


def periodic_kernel(
    variance: Parameter = None,
    length_scale: Parameter = None,
    period: Parameter = None,
    *,
    order: int | None = None,
    name: str | None = None,
) -> Kernel:
    """``variance · exp(−2 sin²(π (x − x') / period) / length_scale²)``.

    ``length_scale`` has no unit: it sets how smooth the function is within a cycle. The
    state-space form is truncated to ``order`` harmonics, at most 256. An omitted ``order`` is
    chosen so that the truncation error is negligible.

    ``variance`` is in the squared units of ``y``, and ``period`` in those of ``x``, which has one
    dimension.

    Example:
        >>> kernel = sb.periodic_kernel(variance=3.0, length_scale=0.8, period=2.0)
        >>> print(sb.evaluate_kernel(kernel, [0.0], [0.0, 1.0, 2.0]).round(3))
        [[3.    0.132 3.   ]]
    """
    return Periodic(variance, length_scale, period, order=order, name=name)


def kernel_periodic(
    x: Any,
    y: Any = None,
    variance: Parameter = None,
    length_scale: Parameter = None,
    period: Parameter = None,
) -> Covariance:
    """``variance · exp(−2 sin²(π (x_i − y_j) / period) / length_scale²)``.

    This is the ``(n, m)`` matrix of :func:`periodic_kernel`, as :func:`evaluate_kernel` gives it.

    Example:
        >>> print(sb.kernel_periodic([0.0], [0.0, 1.0, 2.0], period=2.0).round(3))
        [[1.    0.135 1.   ]]
    """
    return evaluate_kernel(periodic_kernel(variance, length_scale, period), x, y)
