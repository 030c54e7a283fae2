"""Rational approximations to the spectrum of ``exp(−τ²/2)``, computed once for each order.

With ``x = ω²/2`` the spectrum is ``√(2π) exp(−x)``. Vector fitting (Gustavsen and Semlyen, 1999)
selects the poles, and each additional pole reduces the error by a factor of 9. The numerator's
degree is two less than the denominator's, so that the process is differentiable. A small positive
correction then makes the approximation nonnegative everywhere, as a spectrum must be.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float
from scipy import linalg

ORDERS = range(2, 15)
"""The supported orders. At the highest, the approximation error equals the rounding error."""

_GRID_POINT_COUNT = 1000
_FIT_ITERATION_COUNT = 12
_POSITIVITY_MARGIN = 1.5
# At larger angles, the sum of the partial fractions is dominated by rounding error.
_MAX_GRID_ANGLE = 1.52


class ModalCoefficients(NamedTuple):
    """The covariance is ``Re Σ amplitudes · exp(−rates · |τ|)``."""

    amplitudes: Complex[np.ndarray, " modes"]
    rates: Complex[np.ndarray, " modes"]
    error: float
    """The integral of the spectrum's absolute error, which bounds the covariance's error."""


class OrthonormalCoefficients(NamedTuple):
    """The same process as ``dx = F x dτ + L dβ`` and ``f = hᵀx``, with ``P = I``."""

    F: Float[np.ndarray, "order order"]
    L: Float[np.ndarray, " order"]
    h: Float[np.ndarray, " order"]


@cache
def compute_modal_coefficients(order: int) -> ModalCoefficients:
    x, envelope = _build_grid(order)
    poles = _fit_poles(order)
    poles = poles[poles.imag >= 0]
    fractions = 1 / (x[:, None] - poles)
    is_complex = poles.imag > 0
    # Residues whose real parts sum to 0 make the tail decay as 1/x².
    null_space_basis = linalg.null_space(
        np.append(np.ones(len(poles)), np.zeros(is_complex.sum()))[None]
    )
    basis = np.hstack([fractions.real, -fractions.imag[:, is_complex]]) @ null_space_basis
    solution = _solve_least_squares(basis, np.stack([np.exp(-x), envelope], axis=1), envelope)
    fit, correction = (basis @ solution).T
    weights = solution @ [1.0, _POSITIVITY_MARGIN * max(0.0, (-fit / correction).max())]
    residue_parts = null_space_basis @ weights
    residues = residue_parts[: len(poles)].astype(complex)
    residues[is_complex] += 1j * residue_parts[len(poles) :]
    rates = np.sqrt(-2 * poles + 0j)
    error = np.trapezoid(np.abs(basis @ weights - np.exp(-x)), np.sqrt(2 * x))
    return ModalCoefficients(
        math.sqrt(2 * math.pi) * residues / rates, rates, math.sqrt(2 / math.pi) * error
    )


@cache
def compute_orthonormal_coefficients(order: int) -> OrthonormalCoefficients:
    """Build orthonormal states from a cascade of all-pass sections, and fit ``h`` to the spectral
    factor."""
    amplitudes, rates, _ = compute_modal_coefficients(order)
    sections = [
        np.array([[-2 * rate.real, -abs(rate)], [abs(rate), 0.0]]) if rate.imag else -rate.real
        for rate in rates
    ]
    F = linalg.block_diag(*sections)
    L = np.sqrt(-2 * np.diag(F))
    F -= np.tril(np.outer(L, L), -1)

    is_complex = rates.imag != 0
    residues = np.where(is_complex, 0.5, 1.0) * amplitudes * rates
    rates, residues = (np.append(array, array[is_complex].conj()) for array in (rates, residues))
    # The spectrum is Σ 2 residues / (ω² + rates²), and these are its finite zeros in −ω².
    pencil = np.block([[np.zeros((1, 1)), residues], [np.ones((order, 1)), np.diag(rates**2)]])
    alpha, beta = linalg.eigvals(pencil, np.diag([0.0] + [1.0] * order), homogeneous_eigvals=True)
    finite = np.argsort(-np.abs(beta / alpha))[: order - 2]
    zeros = np.sqrt(alpha[finite] / beta[finite])

    s = 1j * np.sqrt(2 * _build_grid(order)[0])[:, None]
    factor = np.prod(1 + s / zeros, axis=1) / np.prod(1 + s / rates, axis=1)
    states = np.linalg.solve(s[:, :, None] * np.eye(order) - F, L)
    h = np.linalg.lstsq(states, factor)[0].real
    return OrthonormalCoefficients(F, L, h * math.sqrt(amplitudes.real.sum() / (h @ h)))


def _build_grid(order: int) -> tuple[np.ndarray, np.ndarray]:
    """Return grid points from 0 to the far tail, and the target envelope of the error there."""
    ratio = np.tan(np.linspace(0, _MAX_GRID_ANGLE, _GRID_POINT_COUNT)) ** 2
    return 2 * order * ratio, 1 / (1 + ratio) ** 2


def _fit_poles(order: int) -> np.ndarray:
    x, envelope = _build_grid(order)
    poles = np.roots([1 / math.factorial(k) for k in range(order, -1, -1)])
    for _ in range(_FIT_ITERATION_COUNT):
        fractions = 1 / (x[:, None] - poles)
        basis = np.hstack([fractions[:, :-1] * fractions[:, -1:], -np.exp(-x)[:, None] * fractions])
        solution = _solve_least_squares(basis, np.exp(-x)[:, None], envelope)[order - 1 :, 0]
        poles = np.linalg.eigvals(np.diag(poles) - solution)
    return np.roots(np.poly(poles).real)  # This makes the pairs exactly conjugate.


def _solve_least_squares(
    basis: np.ndarray, targets: np.ndarray, envelope: np.ndarray
) -> np.ndarray:
    weighted = basis / envelope[:, None]
    column_norms = np.linalg.norm(weighted, axis=0)
    solution = np.linalg.lstsq(weighted / column_norms, targets / envelope[:, None], rcond=1e-17)[0]
    return solution / column_norms[:, None]
