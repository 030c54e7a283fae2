"""The log-likelihood, innovations and leave-one-out terms of a ``LinearGaussianSystem``."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, PyTree

from ssgp_bayes.kalman.backends import ScanConfig
from ssgp_bayes.kalman.backward_pass import run_backward_pass
from ssgp_bayes.kalman.filtering import compute_row_outputs, filter_and_marginalize
from ssgp_bayes.kalman.general.conversion import convert_system
from ssgp_bayes.kalman.general.decorrelation import evaluate_with_decorrelation
from ssgp_bayes.kalman.general.system import LinearGaussianSystem
from ssgp_bayes.kalman.general.vector_model import VectorSmootherTerms, VectorStepModel
from ssgp_bayes.kalman.likelihood import compute_log_likelihood
from ssgp_bayes.kalman.scan import RowBlocks
from ssgp_bayes.kalman.smoothing import whiten_observations
from ssgp_bayes.kalman.steps import Scalar


class LeaveOneStepOut(NamedTuple):
    """The prediction of each time step from all the other time steps."""

    log_density: Float[Array, " time"]
    """The joint log density of the step's observed entries, or NaN if it has none."""
    error: Float[Array, "time entries"]
    """Each entry minus its predictive mean, divided by its predictive standard deviation."""


@jax.jit
def compute_system_log_likelihood(system: LinearGaussianSystem) -> Scalar:
    return evaluate_with_decorrelation(
        lambda system: compute_log_likelihood(*convert_system(system)), system
    )


@jax.jit
def compute_innovations(system: LinearGaussianSystem) -> Float[Array, "time entries"]:
    """Return the standardized innovations, with NaN at missing entries.

    Each entry is predicted from earlier steps and from the earlier entries of its own step, so
    under the model the innovations are independent standard normals.
    """
    innovations, _ = whiten_observations(*convert_system(system))
    return jnp.where(jnp.isnan(system.emissions), jnp.nan, innovations)


@jax.jit
def compute_leave_one_out(system: LinearGaussianSystem) -> LeaveOneStepOut:
    alpha, beta = compute_row_outputs(_apply_precision, *convert_system(system.with_full_noise()))
    return jax.vmap(_leave_step_out)(alpha, beta, ~jnp.isnan(system.emissions))


def _apply_precision(
    config: ScanConfig, model: VectorStepModel, blocks: RowBlocks
) -> tuple[Array, Array]:
    """Return each step's entries of ``C⁻¹ y`` and its diagonal block of ``C⁻¹``.

    They are the adjoint of the noise terms, so ``model`` must store ``R`` as a full matrix.
    """

    def read_row(_: None, step: Any, cache: Any, terms: VectorSmootherTerms) -> tuple[None, PyTree]:
        r, N = terms.augmented_adjoint
        beta = model.get_noise_rows(N, model.augmented_sizes)[:, sum(model.state_sizes) :]
        return None, (model.get_noise_rows(r, (1,))[:, 0], beta)

    _, transform, checkpoints = filter_and_marginalize(config, model, blocks)
    return run_backward_pass(config, model, blocks, transform, checkpoints, read_row).outputs


def _leave_step_out(alpha: Array, beta: Array, observed: Array) -> LeaveOneStepOut:
    cholesky = jnp.linalg.cholesky(beta + jnp.diag(jnp.where(observed, 0.0, 1.0)))
    inverse = solve_triangular(cholesky, jnp.eye(len(alpha)), lower=True)
    whitened = inverse @ alpha
    deviance = whitened @ whitened + observed.sum() * math.log(2 * math.pi)
    error = whitened @ inverse / jnp.linalg.norm(inverse, axis=0)
    return LeaveOneStepOut(
        jnp.where(observed.any(), jnp.log(jnp.diag(cholesky)).sum() - deviance / 2, jnp.nan),
        jnp.where(observed, error, jnp.nan),
    )
