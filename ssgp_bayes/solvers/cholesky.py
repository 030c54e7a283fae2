"""Dense linear algebra: the covariance matrix, its factor and inverse, and the log-likelihood."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Float

from ssgp_bayes.data.arrays import FloatArray
from ssgp_bayes.kalman.linear_terms import (
    Marginal,
    SufficientStatistics,
    compute_column_scale,
    marginalize_coefficients,
)
from ssgp_bayes.kernels.constant import Constant
from ssgp_bayes.kernels.evaluate import to_points
from ssgp_bayes.solvers.observation_model import ObservationModel
from ssgp_bayes.solvers.problem import Problem, Rows

Square = Float[Array, "n n"]
Columns = Float[Array, "n columns"]

_MIN_SPLIT_SIZE = 200


class DenseTerm(NamedTuple):
    """An additive term of the model: the constant, a summand of the kernel, or the regressors."""

    kernel: Any
    """The term's kernel, or ``None`` for the regressors."""
    is_marginalized: bool
    """True if the term contributes regression columns, and False if it adds to the covariance."""
    has_loading: bool
    """True for a summand of the kernel. The constant and the regressors have no loading."""

    def observe_covariance(self, model: ObservationModel, left: Rows, right: Rows) -> Array:
        """Compute the term's part of the covariance matrix, without the loadings."""
        if self.is_marginalized:
            return jnp.zeros((len(left.x), len(right.x)))
        return model.observe_covariance(self.kernel, left, right, apply_loading=False)

    def observe_basis(
        self, model: ObservationModel, rows: Rows, apply_loading: bool = True
    ) -> Columns:
        """Compute the term's regression columns at ``rows``, without their prior scale."""
        if self.kernel is None:
            return jnp.asarray(rows.design)
        if not self.is_marginalized:
            return jnp.zeros((len(rows.x), 0))
        return model.observe_function(
            lambda x: self.kernel.evaluate_basis(to_points(x)),
            rows,
            apply_loading and self.has_loading,
        )

    @property
    def coefficient_variance(self) -> Any:
        """The prior variance of each coefficient of a marginalized term."""
        return 1.0 if self.kernel is None else self.kernel.variance


class DenseSystem(NamedTuple):
    """A problem as dense arrays. A missing row is an independent standard normal with value 0."""

    terms: list[DenseTerm]
    """The first term is the constant ``c``, with variance 0 if the problem has no constant."""
    covariance: Square
    unscaled_columns: Columns
    """The residual ``y − mean``, followed by the bases of the marginalized terms."""
    column_scales: Float[Array, " columns"]
    missing_row_correction: Float[Array, ""]
    """The number that cancels the missing rows' contribution to the log-likelihood."""

    @property
    def columns(self) -> Columns:
        return self.unscaled_columns * self.column_scales


def assemble_system(
    problem: Problem, y: FloatArray, marginalize_static_states: bool
) -> DenseSystem:
    rows, model = problem.rows, ObservationModel.from_problem(problem)
    observed, residual, noise_variance = model.mask_missing_rows(y, rows.mean, rows)
    terms = _list_terms(problem, marginalize_static_states)
    covariance: Any = sum(term.observe_covariance(model, rows, rows) for term in terms[1:])
    weights = model.multiply_by_loading(observed, rows)
    covariance *= weights[:, None] * weights
    covariance += jnp.where(jnp.eye(len(y), dtype=bool), noise_variance, 0.0)
    columns, scales = [residual[:, None]], [jnp.ones(1)]
    for term in terms:
        if term.is_marginalized:
            basis = term.observe_basis(model, rows)
            columns.append(basis * observed[:, None])
            scales.append(jnp.full(basis.shape[1], compute_column_scale(term.coefficient_variance)))
    missing_row_correction = 0.5 * math.log(2 * math.pi) * (1 - observed).sum()
    return DenseSystem(
        terms, covariance, jnp.hstack(columns), jnp.hstack(scales), missing_row_correction
    )


def _list_terms(problem: Problem, marginalize_static_states: bool) -> list[DenseTerm]:
    has_constant = problem.mean_scale is not None
    variance = 0.0 if problem.mean_scale is None else jnp.square(problem.mean_scale)
    terms = [DenseTerm(Constant(variance), is_marginalized=has_constant, has_loading=False)]
    for kernel in problem.kernel.get_summands().values():
        is_marginalized = (
            marginalize_static_states
            and kernel.evaluate_basis(to_points(problem.rows.x)) is not None
        )
        terms.append(DenseTerm(kernel, is_marginalized, has_loading=True))
    if problem.rows.design is not None:
        terms.append(DenseTerm(None, is_marginalized=True, has_loading=False))
    return terms


cholesky = partial(jax.lax.linalg.cholesky, symmetrize_input=False)


def invert_covariance(factor: Square, max_depth: int = 2) -> Square:
    """Invert a covariance matrix, given its Cholesky ``factor``, by recursive block inversion.

    That takes less than half the arithmetic of solving against the identity matrix.
    """
    half = len(factor) // 2
    if not max_depth or half < _MIN_SPLIT_SIZE:
        return cho_solve((factor, True), jnp.eye(len(factor)))
    top_factor = factor[:half, :half]
    bottom_right = invert_covariance(factor[half:, half:], max_depth - 1)
    regression = jax.lax.linalg.triangular_solve(top_factor, factor[half:, :half], lower=True)
    bottom_left = -bottom_right @ regression
    top_left = invert_covariance(top_factor, max_depth - 1) - regression.T @ bottom_left
    return jnp.block([[top_left, bottom_left.T], [bottom_left, bottom_right]])


def compute_matrix_square_root(covariance: Square) -> Square:
    """Return the Cholesky factor, or a square root from the eigendecomposition if that fails.

    The covariance of a smooth kernel with no noise is numerically singular, but can be sampled.
    """
    is_definite = jnp.isfinite(cholesky(jax.lax.stop_gradient(covariance))).all()
    return jax.lax.cond(is_definite, cholesky, _compute_singular_square_root, covariance)


def _compute_singular_square_root(covariance: Square) -> Square:
    eigenvalues, eigenvectors = jnp.linalg.eigh(covariance)
    return eigenvectors * jnp.sqrt(jnp.maximum(eigenvalues, 0.0))


def compute_marginal(factor: Square, columns: Columns) -> Marginal:
    """Marginalize the coefficients of ``columns[:, 1:]``, given the Cholesky ``factor``."""
    log_determinant = jnp.log(2 * math.pi * jnp.diag(factor) ** 2).sum()

    def compute_statistics(shift: Array) -> tuple[SufficientStatistics, None]:
        shifted = columns.at[:, 0].add(-columns[:, 1:] @ shift)
        whitened = solve_triangular(factor, shifted, lower=True)
        return SufficientStatistics(log_determinant, whitened.T @ whitened), None

    return marginalize_coefficients(compute_statistics, columns.shape[1] - 1).marginal


@jax.custom_jvp
def compute_log_likelihood(
    covariance: Square, unscaled_columns: Columns, column_scales: Array
) -> Float[Array, ""]:
    return compute_marginal(cholesky(covariance), unscaled_columns * column_scales).log_likelihood


@compute_log_likelihood.defjvp
def _compute_log_likelihood_jvp(
    primals: tuple[Square, Columns, Array], tangents: tuple[Square, Columns, Array]
) -> tuple[Array, Array]:
    # The closed form (α αᵀ − C⁻¹)/2 is much cheaper than differentiating the factorization.
    covariance, unscaled_columns, scales = primals
    covariance_tangent, column_tangent, scale_tangent = tangents
    factor, columns = cholesky(covariance), unscaled_columns * scales
    marginal = compute_marginal(factor, columns)
    mixing = marginal.compute_mixing_matrix()
    alpha = cho_solve((factor, True), columns @ mixing)
    tangent = 0.5 * ((alpha @ alpha.T - invert_covariance(factor)) * covariance_tangent).sum()
    tangent += (marginal.log_scale_gradient / scales[1:]) @ scale_tangent[1:]
    return marginal.log_likelihood, tangent - (alpha @ mixing.T * scales * column_tangent).sum()
