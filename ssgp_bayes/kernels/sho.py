"""The kernel of a stochastically driven, damped harmonic oscillator."""

from collections.abc import Collection

import jax.numpy as jnp
import numpy as np

from ssgp_bayes.kernels.base import Covariance, Kernel, Points, TemporalKernel
from ssgp_bayes.kernels.distance import compute_lag
from ssgp_bayes.kernels.fields import parameter
from ssgp_bayes.kernels.parameters import PERIOD, QUALITY, VARIANCE, Parameter
from ssgp_bayes.statespace.model import StateSpace
from ssgp_bayes.statespace.oscillator import OscillatorProcess
from ssgp_bayes.statespace.special import solve_damped_oscillator


class SHO(TemporalKernel):
    variance: Parameter = parameter(VARIANCE)
    period: Parameter = parameter(PERIOD)
    quality: Parameter = parameter(QUALITY)
    differentiable = True

    def covariance(self, x: Points, y: Points) -> Covariance:
        zeta = 0.5 / self.quality
        cos, sin, _ = solve_damped_oscillator(
            jnp.abs(compute_lag(x, y)) * (2 * jnp.pi / self.period), zeta
        )
        return self.variance * (cos + zeta * sin)

    def state_space(self) -> StateSpace:
        parameters = map(jnp.asarray, (self.variance, 2 * jnp.pi / self.period, 0.5 / self.quality))
        return StateSpace((OscillatorProcess(*parameters),))

    def diagnose_parameters(self, inferred: Collection[str]) -> list[str]:
        if not {"period", "quality"} <= set(inferred) or np.max(self.quality) >= 0.5:
            return []
        return [
            f"does not oscillate, since its quality is {np.max(self.quality):.2g}, under 1/2. "
            "It is overdamped and fits noise or drift, so its period is not a cycle length. Omit "
            "noise so that it is inferred, add a Matérn term, or give quality a prior above 1/2."
        ]


def sho_kernel(
    variance: Parameter = None,
    period: Parameter = None,
    quality: Parameter = None,
    *,
    name: str | None = None,
) -> Kernel:
    """``variance · exp(−ζu) (cos νu + ζ sin(νu) / ν)``, with ``u = 2π |x − x'| / period``.

    Here ``ζ = 1 / (2 quality)`` and ``ν² = 1 − ζ²``. ``period`` is that of the undamped
    oscillator. Below ``quality = 1/2`` it is overdamped, and the sine and cosine are
    hyperbolic. At 1/2 the kernel is Matérn-3/2.

    ``variance`` is in the squared units of ``y``, and ``period`` in those of ``x``, which has one
    dimension. ``quality`` has no unit.

    Example:
        >>> kernel = sb.sho_kernel(variance=3.0, period=4.0, quality=5.0)
        >>> print(sb.evaluate_kernel(kernel, [0.0], [0.0, 1.0, 2.0]).round(3))
        [[ 3.     0.278 -2.187]]
    """
    return SHO(variance, period, quality, name=name)
