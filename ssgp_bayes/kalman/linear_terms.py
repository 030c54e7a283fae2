"""Marginalize Gaussian regression coefficients, whose regressors are extra data columns.

The model is ``y = X c + e`` with ``c ~ N(0, I)`` and ``e ~ N(0, C)``. A solver treats ``[y, X]``
as ``k`` data columns and returns their sufficient statistics. One small linear solve remains.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, PyTree

MixingMatrix = Float[Array, "columns columns"]
Shift = Float[Array, " coefficients"]
"""Coefficients for which ``X shift`` is subtracted from ``y``, to avoid cancellation."""

# The sum of squares of y may exceed the residual sum of squares by this factor: 4 of 16 digits.
_MAX_CANCELLATION_RATIO = 1e4


def compute_column_scale(variance: Float[Array, "..."]) -> Float[Array, "..."]:
    # The offset keeps the gradient finite and correct at a variance of 0.
    return jnp.sqrt(variance + 1e-200)


class SufficientStatistics(NamedTuple):
    log_determinant: Float[Array, ""]
    """``log det(2π C)``."""
    gram: Float[Array, "columns columns"]
    """``Yᵀ C⁻¹ Y``."""
    observation_count: Float[Array, ""] | None = None


class Marginal(NamedTuple):
    """The marginal log-likelihood, and the posterior of the regression coefficients."""

    log_likelihood: Float[Array, ""]
    mean: Float[Array, " coefficients"]
    """The posterior mean of the coefficients."""
    covariance_factor: Float[Array, "coefficients coefficients"]
    """A matrix ``L`` such that ``L Lᵀ`` is their posterior covariance."""
    log_scale_gradient: Float[Array, " coefficients"]
    """The log-likelihood's gradient with respect to the log of each column's scale. A sum over
    rows would lose every digit to cancellation where a column is much larger than the noise."""

    def compute_mixing_matrix(self, shift: Shift | float = 0.0) -> MixingMatrix:
        """Return ``M`` such that the gradient is that of ``−(log det C + tr(Mᵀ Yᵀ C⁻¹ Y M)) / 2``.

        ``Y`` is ``[y − X shift, X]``.
        """
        mixing = jnp.eye(len(self.mean) + 1).at[1:, 0].set(shift - self.mean)
        return mixing.at[1:, 1:].set(self.covariance_factor)


def marginalize_precision(
    alpha: Float[Array, "*n columns"], beta: Float[Array, "*n"]
) -> tuple[Array, Array]:
    """Convert the mixed columns' ``α`` and ``β`` to those of ``y`` with covariance ``C + X Xᵀ``."""
    return alpha[..., 0], beta - (alpha[..., 1:] ** 2).sum(axis=-1)


class MarginalizationResult(NamedTuple):
    """The marginal, with the shift and the auxiliary output of the last pass over the data."""

    marginal: Marginal
    shift: Shift
    auxiliary: PyTree


def marginalize_coefficients(
    compute_statistics: Callable[[Shift], tuple[SufficientStatistics, PyTree]],
    coefficient_count: int,
) -> MarginalizationResult:
    """Integrate out the regression coefficients, in one pass over the data or two.

    ``compute_statistics(shift)`` returns the statistics of ``[y − X shift, X]`` and an auxiliary
    output. If ``X`` explains nearly all of ``y``, as with a large offset, the statistics suffer
    cancellation. A second pass then uses the first pass's posterior mean as ``shift``.
    """
    zeros = jnp.zeros(coefficient_count)
    if not coefficient_count:
        statistics, auxiliary = compute_statistics(zeros)
        log_likelihood = -0.5 * (statistics.log_determinant + statistics.gram[0, 0])
        marginal = Marginal(log_likelihood, zeros, jnp.zeros((0, 0)), zeros)
        return MarginalizationResult(marginal, zeros, auxiliary)

    # With jit, one trace serves both eval_shape and the loop.
    @jax.jit
    def run_pass(shift: Shift) -> tuple[MarginalizationResult, Bool[Array, ""]]:
        statistics, auxiliary = compute_statistics(shift)
        marginal, has_cancellation = solve_coefficients(statistics, shift)
        return MarginalizationResult(marginal, shift, auxiliary), has_cancellation

    def refine_result(carry: tuple[MarginalizationResult, Array], _: None) -> tuple[PyTree, None]:
        result, needs_pass = carry
        # The marginal does not depend on the shift, so neither do its derivatives.
        shift = jax.lax.stop_gradient(result.marginal.mean)
        return jax.lax.cond(needs_pass, lambda: run_pass(shift), lambda: carry), None

    placeholder, _ = jax.tree.map(jnp.zeros_like, jax.eval_shape(run_pass, zeros))
    (result, _), _ = jax.lax.scan(refine_result, (placeholder, jnp.array(True)), length=2)
    return result


def pack_gram_terms(v: Float[Array, " columns"], precision: Array) -> Float[Array, " entries"]:
    """Return the upper triangle of one row's term of the Gram matrix, in row-major order."""
    weighted = v * precision
    return jnp.concatenate([weighted[i] * v[i:] for i in range(len(v))])


def unpack_gram(packed: Float[Array, " entries"], size: int) -> Float[Array, "size size"]:
    """Return the symmetric matrix of a sum of results of ``pack_gram_terms``."""
    indices = np.zeros((size, size), int)
    indices[np.triu_indices(size)] = np.arange(len(packed))
    return packed[np.maximum(indices, indices.T)]


def solve_coefficients(
    statistics: SufficientStatistics, shift: Shift
) -> tuple[Marginal, Bool[Array, ""]]:
    """Return the marginal, and whether its cancellation exceeds ``_MAX_CANCELLATION_RATIO``."""
    identity = jnp.eye(len(shift))
    precision = identity + statistics.gram[1:, 1:]
    if len(shift) == 1:
        # One constant mean is the usual case, and a LAPACK call costs more than a short filter.
        factor = jax.lax.rsqrt(precision)
    else:
        factor = solve_triangular(jnp.linalg.cholesky(precision), identity, lower=True).T
    whitened = (statistics.gram[1:, 0] - shift) @ factor
    total = statistics.gram[0, 0] + shift @ shift
    residual = total - whitened @ whitened
    log_likelihood = (
        -0.5 * (statistics.log_determinant + residual) + jnp.log(jnp.diag(factor)).sum()
    )
    has_cancellation = total > _MAX_CANCELLATION_RATIO * (1 + residual)
    mean, covariance, gram = shift + factor @ whitened, factor @ factor.T, statistics.gram[1:, 1:]
    # The two forms are equal. The first is accurate for a small column, and the second for a large.
    variance_reduction = jnp.where(
        jnp.diag(gram) < 1, (covariance * gram).sum(1), 1 - jnp.diag(covariance)
    )
    return Marginal(log_likelihood, mean, factor, mean**2 - variance_reduction), has_cancellation
