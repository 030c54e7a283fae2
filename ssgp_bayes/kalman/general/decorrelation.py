"""Whiten observations that have many entries with correlated noise.

Augmenting the state with ``m`` noise terms costs ``O(m³)`` per step. If ``R`` is constant and each
step is either fully observed or fully missing, one Cholesky factor decorrelates every step instead.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from ssgp_bayes.kalman.general.system import LinearGaussianSystem
from ssgp_bayes.kalman.steps import Scalar

# Measured: with fewer entries, decorrelation saves less than the cost of compiling both branches.
_MIN_ENTRY_COUNT = 12
# Each noise term's variance given the earlier terms must exceed this fraction of its variance.
_MIN_CONDITIONAL_VARIANCE_FRACTION = 1e-4


def evaluate_with_decorrelation(
    compute_log_likelihood: Callable[[LinearGaussianSystem], Scalar], system: LinearGaussianSystem
) -> Scalar:
    """Return ``compute_log_likelihood(system)``, using decorrelation where it is stable."""
    R, entry_count = system.R_full, system.emissions.shape[1]
    if R is None or R.ndim > 2 or entry_count < _MIN_ENTRY_COUNT:
        return compute_log_likelihood(system)
    missing = jnp.isnan(system.emissions)
    is_complete = ~missing.any(axis=1)
    conditional_variances = jnp.diag(jnp.linalg.cholesky(jax.lax.stop_gradient(R))) ** 2
    is_applicable = (is_complete | missing.all(axis=1)).all()
    min_variances = _MIN_CONDITIONAL_VARIANCE_FRACTION * jnp.diag(R)
    is_applicable &= (conditional_variances > min_variances).all()

    def evaluate_decorrelated(system: LinearGaussianSystem) -> Scalar:
        # Under vmap both branches run, and a NaN in either would propagate to the gradient.
        cholesky = jnp.linalg.cholesky(jnp.where(is_applicable, R, jnp.eye(entry_count)))
        whitening = solve_triangular(cholesky, jnp.eye(entry_count), lower=True)
        residuals = jnp.where(missing, 0.0, system.emissions - system.c)
        H = system.H if system.H.ndim == 2 else jnp.where(missing[:, :, None], 0.0, system.H)
        decorrelated = system._replace(
            H=whitening @ H,
            c=jnp.zeros(entry_count),
            R_diagonal=jnp.ones(entry_count),
            R_full=None,
            emissions=jnp.where(missing, jnp.nan, residuals @ whitening.T),
        )
        log_jacobian = is_complete.sum() * jnp.log(jnp.diag(cholesky)).sum()
        return compute_log_likelihood(decorrelated) - log_jacobian

    return jax.lax.cond(is_applicable, evaluate_decorrelated, compute_log_likelihood, system)
