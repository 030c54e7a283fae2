"""One step of the Kalman filter, and one step of its backward pass.

=========  ======================================================================
``A, Q``   the transition matrix and the process noise covariance
``h, R``   the observation vector and the observation noise variance
``Y``      the observation: one number for each of ``k`` data columns
``m, P``   the state mean, with ``k`` columns, and the state covariance
``v, S``   the innovation and its variance; ``K`` is the Kalman gain
``r, N``   the adjoint: the score and the information matrix of the later rows
``α, β``   this row of ``C⁻¹ Y``, and of the diagonal of ``C⁻¹``, for covariance ``C``
=========  ======================================================================
"""

from typing import NamedTuple

import jax
from jaxtyping import Array, Float

from ssgp_bayes.statespace.blocks import Ones, get_shape
from ssgp_bayes.statespace.matrix import Matrix

Scalar = Float[Array, ""]

_FIRST_UNIT_VECTOR = Matrix({(0, 0): Ones()})


class FilterStep(NamedTuple):
    """A transition followed by one scalar measurement update."""

    A: Matrix
    Q: Matrix
    h: Matrix
    R: Scalar
    Y: Matrix
    observed: Scalar
    """1 or 0. Where it is 0, ``Y`` must still be finite and ``R`` positive."""
    information_shift: Matrix = Matrix({})
    """Multiplies each column's prior by ``exp(information_shiftᵀ x)``. If ``Y`` is zero, the
    smoothed mean is then the covariance of the state with the sum of those exponents."""
    readout: tuple[Matrix, Matrix] | None = None
    """The ``h`` and ``Y`` from which the smoother computes components, if they differ from those
    of the observation."""

    def get_readout(self) -> tuple[Matrix, Matrix]:
        return (self.h, self.Y) if self.readout is None else self.readout


class FilterState(NamedTuple):
    m: Matrix
    P: Matrix


class MeasurementUpdate(NamedTuple):
    """The innovation and gain of one scalar update."""

    precision: Scalar
    """``1/S``, or 0 where the observation is missing."""
    v: Matrix
    K: Matrix


class Adjoint(NamedTuple):
    r: Matrix
    N: Matrix


class SmootherTerms(NamedTuple):
    """The backward quantities of one step. ``r`` and ``N`` refer to its predicted state."""

    r: Matrix
    N: Matrix
    alpha: Matrix
    beta: Scalar
    w: Matrix
    """``N K``, where ``N`` refers to the updated state."""


def predict_state(state: FilterState, step: FilterStep) -> FilterState:
    m, P = propagate_state(state, step.A, step.Q)
    return FilterState(m + P @ step.information_shift, P)


def propagate_state(
    state: FilterState, A: Matrix, Q: Matrix, use_blas: bool = False
) -> FilterState:
    P = A.matmul(state.P, use_blas=use_blas).matmul(A.T, symmetric=True, use_blas=use_blas)
    return FilterState(A @ state.m, P + Q)


def forward_step(state: FilterState, step: FilterStep) -> tuple[FilterState, MeasurementUpdate]:
    """Apply the transition of ``step`` to ``state``, and then its measurement update."""
    m, P = predict_state(state, step)
    h = step.h
    Ph = P @ h
    precision = _compute_precision(step.observed, (h.T @ Ph).single_block + step.R)
    v = step.Y - h.T @ m
    K = Ph * precision
    updated_P = P - K.matmul(Ph.T, symmetric=True)
    if _observes_only_first_state(h):
        # For any loading, the update multiplies the first row of P by R/S. That form has no
        # subtraction, so it is accurate however small R is.
        column = P @ _FIRST_UNIT_VECTOR
        column = column * step.R * precision + column * (1 - step.observed)
        updated_P = Matrix({**updated_P.stored, **column.T.stored}, symmetric=True)
    return FilterState(m + K @ v, updated_P), MeasurementUpdate(precision, v, K)


def _observes_only_first_state(h: Matrix) -> bool:
    """Return True if the sparsity pattern of ``h`` is a scalar times the first unit vector."""
    return h.stored.keys() == {(0, 0)} and get_shape(h.stored[0, 0]) == (1, 1, 1)


@jax.custom_jvp
def _compute_precision(observed: Scalar, S: Scalar) -> Scalar:
    return observed / S


@_compute_precision.defjvp
def _compute_precision_jvp(
    primals: tuple[Scalar, Scalar], tangents: tuple[Scalar, Scalar]
) -> tuple[Scalar, Scalar]:
    # The default JVP rule would repeat the division for each tangent direction.
    precision = _compute_precision(*primals)
    return precision, -precision * (precision * tangents[1])


def backward_step(
    adjoint: Adjoint, step: FilterStep, update: MeasurementUpdate
) -> tuple[Adjoint, SmootherTerms]:
    """Apply the Bryson–Frazier step. It inverts no matrix, so ``Q`` and ``P`` may be singular."""
    r, N = adjoint
    h = step.h
    precision, v, K = update
    alpha = v * precision - K.T @ r
    w = N @ K
    beta = precision + (K.T @ w).single_block
    r = r + h @ alpha
    N = N - w.matmul(h.T, symmetric=True) + h.matmul((h * beta - w).T, symmetric=True)
    previous_adjoint = propagate_adjoint(Adjoint(r + step.information_shift, N), step.A)
    return previous_adjoint, SmootherTerms(r, N, alpha, beta, w)


def propagate_adjoint(adjoint: Adjoint, A: Matrix, use_blas: bool = False) -> Adjoint:
    """Map the adjoint of the state after the transition ``A`` to that of the state before it."""
    N = A.T.matmul(adjoint.N.matmul(A, use_blas=use_blas), symmetric=True, use_blas=use_blas)
    return Adjoint(A.T @ adjoint.r, N)


def compute_covariance_score(r: Matrix, N: Matrix) -> Matrix:
    """Return twice the log-likelihood's gradient with respect to a state's covariance, given
    that state's adjoint ``r``, ``N``."""
    return r.matmul(r.T, symmetric=True, use_blas=True) - N


def linearize_log_likelihood(
    variable: FilterStep, step: FilterStep, state: FilterState, smoother_terms: SmootherTerms
) -> Scalar:
    """Evaluate a linear function of ``variable`` with the log-likelihood's gradient at ``step``.

    ``state`` is the state before ``step``. Unlike explicit gradient formulas, differentiating this
    function computes only the entries that depend on the model's parameters.
    """
    r, N, alpha, beta, w = smoother_terms
    G = compute_covariance_score(r, N)
    total = (
        variable.A.inner(r.matmul(state.m.T, use_blas=True))
        + G.inner(variable.A @ (state.P @ step.A.T))
        + 0.5 * G.inner(variable.Q)
        + 0.5 * (alpha.inner(alpha) - beta) * variable.R
        - alpha.inner(variable.Y)
    )
    if all(isinstance(block, Ones) for block in step.h.stored.values()):
        return total
    m, P = predict_state(state, step)
    m_alpha, r_alpha = (matrix.matmul(alpha.T, use_blas=True) for matrix in (m, r))
    return total + variable.h.inner(m_alpha + P @ (r_alpha - step.h * beta + w))
