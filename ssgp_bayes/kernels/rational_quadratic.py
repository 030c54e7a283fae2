"""The rational-quadratic kernel: a mixture of squared exponentials over their length scale."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from ssgp_bayes.kernels.base import Covariance, Kernel, Points
from ssgp_bayes.kernels.columns import Columns, SpatialKernel, require_no_temporal_options
from ssgp_bayes.kernels.distance import compute_squared_distance
from ssgp_bayes.kernels.evaluate import evaluate_kernel
from ssgp_bayes.kernels.fields import parameter
from ssgp_bayes.kernels.parameters import LENGTH, SHAPE, VARIANCE, Parameter
from ssgp_bayes.kernels.truncated import TruncatedKernel
from ssgp_bayes.statespace.model import StateSpace
from ssgp_bayes.statespace.rational import compute_modal_coefficients
from ssgp_bayes.statespace.squared_exponential import SquaredExponentialModalForm

_FINE_GRID_SIZE = 400


class RationalQuadratic(TruncatedKernel):
    variance: Parameter = parameter(VARIANCE)
    length_scale: Parameter = parameter(LENGTH)
    alpha: Parameter = parameter(SHAPE)
    valid_orders = range(1, 33)
    differentiable = True

    def covariance(self, x: Points, y: Points) -> Covariance:
        ratio = compute_squared_distance(x, y, self.length_scale) * (0.5 / self.alpha)
        return self.variance * jnp.exp(-self.alpha * jnp.log1p(ratio))

    def build_expansion(self, order: int) -> StateSpace:
        precisions, weights = _compute_gauss_rule(self.alpha, order, jnp)
        rates = jnp.sqrt(precisions) / jnp.reshape(self.length_scale, ())
        return StateSpace(
            (
                SquaredExponentialModalForm(
                    self.variance * weights, rates, _choose_pole_count(order)
                ),
            )
        )

    def estimate_truncation_error(self, order: int, information: float, span: float) -> float:
        """Integrate the quadrature's spectral error over frequency, as in Whittle's likelihood."""
        signal_to_noise, scaled_span = information * self.variance, span / self.length_scale.item()
        if np.isnan(signal_to_noise + scaled_span + self.alpha):
            return np.nan
        scaled_span = max(scaled_span, 1e-3)
        fine, coarse = (
            _discretize_gamma_mixture(self.alpha, np),
            _compute_gauss_rule(self.alpha, order, np),
        )
        omega = np.geomspace(0.1 / scaled_span, 10 * np.sqrt(fine[0].max() + scaled_span**-2), 200)

        def compute_spectrum(precisions: np.ndarray, weights: np.ndarray) -> np.ndarray:
            # The span of the data limits the frequency resolution.
            broadened = precisions + scaled_span**-2
            return np.exp(-0.5 * omega[:, None] ** 2 / broadened) @ (weights / np.sqrt(broadened))

        noise_floor = scaled_span / max(signal_to_noise, 1e-300) / np.sqrt(2 * np.pi)
        expected = compute_spectrum(*fine)
        absolute_error = np.abs(compute_spectrum(*coarse) - expected)
        relative_error = absolute_error / (expected + noise_floor + 1e-300)
        quadrature_error = scaled_span / (2 * np.pi) * np.trapezoid(relative_error, omega)
        rational_error = compute_modal_coefficients(_choose_pole_count(order)).error
        return quadrature_error + 0.5 * signal_to_noise * rational_error


def _choose_pole_count(node_count: int) -> int:
    """Return an order for each squared exponential whose error is near the quadrature error."""
    return min(12, 6 + 2 * (node_count // 3))


def _discretize_gamma_mixture(alpha: Any, xp: Any) -> tuple[Any, Any]:
    """Return a fine grid and weights for ``g ~ Gamma(alpha, alpha)``.

    The kernel is ``E exp(−g r²/2)``. ``xp`` is the array module: NumPy or ``jax.numpy``.
    """
    log_lower = -32 / alpha - 12 / xp.sqrt(alpha)
    log_upper = xp.log1p(90 / alpha + 13 / xp.sqrt(alpha))
    unit_grid = (np.arange(_FINE_GRID_SIZE) + 0.5) / _FINE_GRID_SIZE
    log_precisions = log_upper - (log_upper - log_lower) * unit_grid**2
    weights = unit_grid * xp.exp(alpha * (log_precisions - xp.expm1(log_precisions)))
    return xp.exp(xp.maximum(log_precisions, -600.0)), weights / weights.sum()


def _compute_gauss_rule(alpha: Any, node_count: int, xp: Any) -> tuple[Any, Any]:
    """Return the Gauss quadrature rule in the cube root of ``g``, by the Lanczos recurrence.

    The rule in ``g`` itself underweights long length scales, and has up to 100 times the error.
    """
    # Above this alpha the kernel is a squared exponential to rounding, and the grid degenerates.
    alpha = xp.minimum(alpha, 1e15)
    precisions, weights = _discretize_gamma_mixture(alpha, xp)
    centered = xp.cbrt(precisions) - 1
    vector, previous, norm = xp.sqrt(weights + 1e-300), 0.0, 0.0
    diagonal, off_diagonal = [], []
    for _ in range(node_count):
        diagonal.append(vector @ (centered * vector))
        residual = (centered - diagonal[-1]) * vector - norm * previous
        off_diagonal.append(norm := xp.sqrt(residual @ residual))
        vector, previous = residual / norm, vector
    lower = xp.diag(xp.stack(off_diagonal)[:-1], -1)
    eigenvalues, eigenvectors = xp.linalg.eigh(xp.diag(xp.stack(diagonal)) + lower + lower.T)
    return xp.maximum(1 + eigenvalues, 1e-30) ** 3, eigenvectors[0] ** 2


class SpatialRationalQuadratic(SpatialKernel):
    alpha: Parameter = parameter(SHAPE)
    family_name = "RationalQuadratic"
    covariance = RationalQuadratic.covariance  # type: ignore[assignment]


def rational_quadratic_kernel(
    variance: Parameter = None,
    length_scale: Parameter = None,
    alpha: Parameter = None,
    *,
    order: int | None = None,
    columns: Columns = None,
    name: str | None = None,
) -> Kernel:
    """``variance · (1 + r²/(2 alpha))^(−alpha)``, with ``r = |x − x'| / length_scale``.

    The state-space form is a mixture of ``order`` squared exponentials, at most 32, with 6 to 12
    states each. An omitted ``order`` is chosen so that the truncation error is negligible.

    ``variance`` is in the squared units of ``y``, and ``length_scale`` in those of ``x``.
    On inputs of several dimensions, it may have an entry for each. ``alpha`` has no unit.
    ``columns``, a name or a list of names in ``inputs``, are read in place of time.

    Example:
        >>> kernel = sb.rational_quadratic_kernel(variance=3.0, length_scale=2.0, alpha=0.5)
        >>> print(sb.evaluate_kernel(kernel, [0.0], [0.0, 1.0, 2.0]).round(3))
        [[3.    2.683 2.121]]
    """
    if columns is not None:
        require_no_temporal_options(order=order)
        return SpatialRationalQuadratic(
            variance, length_scale=length_scale, alpha=alpha, columns=columns, name=name
        )
    return RationalQuadratic(variance, length_scale, alpha, order=order, name=name)


def kernel_rational_quadratic(
    x: Any,
    y: Any = None,
    variance: Parameter = None,
    length_scale: Parameter = None,
    alpha: Parameter = None,
) -> Covariance:
    """``variance · (1 + r²/(2 alpha))^(−alpha)``, with ``r = |x_i − y_j| / length_scale``.

    This is the ``(n, m)`` matrix of :func:`rational_quadratic_kernel`, as :func:`evaluate_kernel`
    gives it.

    Example:
        >>> matrix = sb.kernel_rational_quadratic([0.0], [0.0, 1.0, 2.0], 1.0, 2.0, alpha=0.5)
        >>> print(matrix.round(3))
        [[1.    0.894 0.707]]
    """
    return evaluate_kernel(rational_quadratic_kernel(variance, length_scale, alpha), x, y)
