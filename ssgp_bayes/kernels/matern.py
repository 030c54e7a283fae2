"""The Matérn family, at every half-integer order."""

import math
from typing import Any

import jax.numpy as jnp

from ssgp_bayes.kernels.base import Covariance, Kernel, Points
from ssgp_bayes.kernels.columns import Columns, SpatialKernel
from ssgp_bayes.kernels.distance import compute_distance
from ssgp_bayes.kernels.evaluate import evaluate_kernel
from ssgp_bayes.kernels.fields import parameter, setting
from ssgp_bayes.kernels.parameters import LENGTH, VARIANCE, Parameter
from ssgp_bayes.statespace.matern import MaternProcess
from ssgp_bayes.statespace.model import StateSpace

_MAX_NU = 50.5
# Beyond this scaled distance the exponential underflows to 0, and the polynomial could overflow.
_MAX_SCALED_DISTANCE = 800.0


class Matern(Kernel):
    variance: Parameter = parameter(VARIANCE)
    length_scale: Parameter = parameter(LENGTH)
    nu: float = setting(1.5)

    def __check_init__(self) -> None:
        if not (isinstance(self.nu, float) and self.nu % 1 == 0.5 and 0 < self.nu <= _MAX_NU):
            raise ValueError(
                f"nu is {self.nu!r}, but it must be one of 0.5, 1.5, 2.5, … {_MAX_NU}. "
                "For a smoother function than that, use sb.rbf_kernel."
            )

    def covariance(self, x: Points, y: Points) -> Covariance:
        p = int(self.nu)
        z = jnp.minimum(
            math.sqrt(2 * self.nu) * compute_distance(x, y, self.length_scale), _MAX_SCALED_DISTANCE
        )
        polynomial: Any = 0.0
        for i in range(p, -1, -1):
            polynomial = polynomial * z + 2**i * math.comb(p, i) / math.perm(2 * p, i)
        return self.variance * polynomial * jnp.exp(-z)

    def state_space(self) -> StateSpace:
        rate = math.sqrt(2 * self.nu) / jnp.reshape(self.length_scale, ())
        return StateSpace((MaternProcess(jnp.asarray(self.variance), rate, int(self.nu)),))

    @property
    def differentiable(self) -> bool:
        return self.nu > 1

    @property
    def display_name(self) -> str:
        return f"Matern-{2 * self.nu:.0f}/2"

    def get_displayed_settings(self) -> dict[str, Any]:
        return {
            key: value for key, value in super().get_displayed_settings().items() if key != "nu"
        }


class SpatialMatern(SpatialKernel):
    nu: float = setting(1.5)
    __check_init__, covariance = Matern.__check_init__, Matern.covariance  # type: ignore[assignment]

    @property
    def family_name(self) -> str:
        return f"Matern-{2 * self.nu:.0f}/2"


def matern_kernel(
    variance: Parameter = None,
    length_scale: Parameter = None,
    *,
    nu: float,
    columns: Columns = None,
    name: str | None = None,
) -> Kernel:
    """Matérn of order ``nu`` = 0.5, 1.5, 2.5, …; the function has ``nu − 1/2`` derivatives.

    With ``p = nu − 1/2``, ``r = |x − x'| / length_scale`` and ``z = √(2 nu) r``::

        variance · exp(−z) · Σᵢ binomial(p, i) (2p − i)! / (2p)! · (2z)ⁱ

    The sum runs from 0 to ``p``, and ``nu`` is at most 50.5. The parameters' units and shapes are
    those of :func:`matern32_kernel`.

    Example:
        >>> kernel = sb.matern_kernel(variance=3.0, length_scale=2.0, nu=3.5)
        >>> print(sb.evaluate_kernel(kernel, [0.0], [0.0, 1.0, 2.0]).round(3))
        [[3.    2.539 1.635]]
    """
    if columns is not None:
        return SpatialMatern(variance, length_scale=length_scale, nu=nu, columns=columns, name=name)
    return Matern(variance, length_scale, nu=nu, name=name)


def matern12_kernel(
    variance: Parameter = None,
    length_scale: Parameter = None,
    *,
    columns: Columns = None,
    name: str | None = None,
) -> Kernel:
    """``variance · exp(−r)``, with ``r = |x − x'| / length_scale``: the damped random walk.

    ``variance`` is in the squared units of ``y``, and ``length_scale`` in those of ``x``.
    On inputs of several dimensions, it may have an entry for each.
    ``columns``, a name or a list of names in ``inputs``, are read in place of time.

    Example:
        >>> kernel = sb.matern12_kernel(variance=3.0, length_scale=2.0)
        >>> print(sb.evaluate_kernel(kernel, [0.0], [0.0, 1.0, 2.0]).round(3))
        [[3.    1.82  1.104]]
    """
    return matern_kernel(variance, length_scale, nu=0.5, columns=columns, name=name)


def matern32_kernel(
    variance: Parameter = None,
    length_scale: Parameter = None,
    *,
    columns: Columns = None,
    name: str | None = None,
) -> Kernel:
    """``variance · (1 + √3 r) exp(−√3 r)``, with ``r = |x − x'| / length_scale``.

    ``variance`` is in the squared units of ``y``, and ``length_scale`` in those of ``x``.
    On inputs of several dimensions, it may have an entry for each.
    ``columns``, a name or a list of names in ``inputs``, are read in place of time.

    Example:
        >>> kernel = sb.matern32_kernel(variance=3.0, length_scale=2.0)
        >>> print(sb.evaluate_kernel(kernel, [0.0], [0.0, 1.0, 2.0]).round(3))
        [[3.    2.355 1.45 ]]
    """
    return matern_kernel(variance, length_scale, nu=1.5, columns=columns, name=name)


def matern52_kernel(
    variance: Parameter = None,
    length_scale: Parameter = None,
    *,
    columns: Columns = None,
    name: str | None = None,
) -> Kernel:
    """``variance · (1 + √5 r + 5r²/3) exp(−√5 r)``, with ``r = |x − x'| / length_scale``.

    ``variance`` is in the squared units of ``y``, and ``length_scale`` in those of ``x``.
    On inputs of several dimensions, it may have an entry for each.
    ``columns``, a name or a list of names in ``inputs``, are read in place of time.

    Example:
        >>> kernel = sb.matern52_kernel(variance=3.0, length_scale=2.0)
        >>> print(sb.evaluate_kernel(kernel, [0.0], [0.0, 1.0, 2.0]).round(3))
        [[3.    2.486 1.572]]
    """
    return matern_kernel(variance, length_scale, nu=2.5, columns=columns, name=name)


def kernel_matern12(
    x: Any, y: Any = None, variance: Parameter = None, length_scale: Parameter = None
) -> Covariance:
    """``variance · exp(−r)``, with ``r = |x_i − y_j| / length_scale``.

    This is the ``(n, m)`` matrix of :func:`matern12_kernel`, as :func:`evaluate_kernel` gives it.

    Example:
        >>> print(sb.kernel_matern12([0.0], [0.0, 1.0, 2.0], length_scale=2.0).round(3))
        [[1.    0.607 0.368]]
    """
    return evaluate_kernel(matern12_kernel(variance, length_scale), x, y)


def kernel_matern32(
    x: Any, y: Any = None, variance: Parameter = None, length_scale: Parameter = None
) -> Covariance:
    """``variance · (1 + √3 r) exp(−√3 r)``, with ``r = |x_i − y_j| / length_scale``.

    This is the ``(n, m)`` matrix of :func:`matern32_kernel`, as :func:`evaluate_kernel` gives it.

    Example:
        >>> print(sb.kernel_matern32([0.0], [0.0, 1.0, 2.0], length_scale=2.0).round(3))
        [[1.    0.785 0.483]]
    """
    return evaluate_kernel(matern32_kernel(variance, length_scale), x, y)


def kernel_matern52(
    x: Any, y: Any = None, variance: Parameter = None, length_scale: Parameter = None
) -> Covariance:
    """``variance · (1 + √5 r + 5r²/3) exp(−√5 r)``, with ``r = |x_i − y_j| / length_scale``.

    This is the ``(n, m)`` matrix of :func:`matern52_kernel`, as :func:`evaluate_kernel` gives it.

    Example:
        >>> print(sb.kernel_matern52([0.0], [0.0, 1.0, 2.0], length_scale=2.0).round(3))
        [[1.    0.829 0.524]]
    """
    return evaluate_kernel(matern52_kernel(variance, length_scale), x, y)
