"""Sample from a state-space model by running the filter with simulated innovations.

This multiplies standard normals by the Cholesky factor of the data's covariance. Unlike simulating
the state, it needs no matrix square root of ``Q``, which is singular at repeated times.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ssgp_bayes.kalman import scan, steps
from ssgp_bayes.kalman.backends import ScanConfig, choose_scan_config, guard_transformations
from ssgp_bayes.kalman.model import ColumnTransform
from ssgp_bayes.kalman.scalar_model import ScalarStepModel
from ssgp_bayes.kalman.scan import RowBlocks, RowTree
from ssgp_bayes.kalman.steps import FilterState, FilterStep
from ssgp_bayes.statespace import blocks
from ssgp_bayes.statespace.matrix import Matrix

# An innovation variance below this fraction of the magnitude of its summands is rounding error.
_RELATIVE_VARIANCE_TOLERANCE = 1e-14


def count_standard_normals(model: ScalarStepModel, rows: RowTree) -> int:
    """Return the number of standard normals that one sample needs."""
    return scan.count_rows(rows) + model.coefficient_count


def correlate_normals(
    model: ScalarStepModel, rows: RowTree, normals: Float[Array, "normals samples"]
) -> Float[Array, "n samples"]:
    """Map each column of ``normals`` to a prior sample of the observations.

    The ``y`` of ``rows`` must be zero.
    """
    row_count, sample_count = scan.count_rows(rows), normals.shape[1]
    config = choose_scan_config(
        row_count,
        model.state_sizes,
        [sample_count],
        forward_only=True,
        uses_blas=len(normals) > row_count,
    )
    correlate = guard_transformations(_correlate_normals, config)
    return correlate(model, rows, normals[:row_count], normals[row_count:])


def _correlate_normals(
    config: ScanConfig, model: ScalarStepModel, rows: RowTree, normals: Array, coefficients: Array
) -> Array:
    row_count, sample_count = normals.shape

    def process_block(
        state: FilterState, inputs: tuple[RowBlocks, Array]
    ) -> tuple[FilterState, None, Array]:
        block, block_normals = inputs
        block_steps = model.build_block_steps(block, ColumnTransform(jnp.zeros(0)))
        columns = scan.stack_columns(block_steps.Y, model.column_sizes)
        row_inputs = block_steps._replace(Y=Matrix({})), block_normals
        state, samples = scan.scan_rows(
            config, partial(_sample_row, sample_count), state, row_inputs
        )
        if len(coefficients):
            samples += columns[:, 1:] @ coefficients
        return state, None, samples

    initial_state = model.build_initial_state()._replace(
        m=Matrix({}).fill_blocks(model.state_sizes, [sample_count])
    )
    inputs = model.split_rows(rows, config), scan.split_rows(normals, config, jnp.zeros(())).rows
    _, _, samples = scan.scan_blocks(config, process_block, initial_state, inputs)
    return scan.join_blocks(samples, row_count)


def _sample_row(
    sample_count: int, state: FilterState, inputs: tuple[FilterStep, Array]
) -> tuple[FilterState, Array]:
    step, normals = inputs
    m, P = steps.predict_state(state, step)
    S = step.h.inner(P @ step.h) + step.R
    # A noiseless repeated observation has S = 0. It is deterministic, and its update is skipped.
    absolute_h, absolute_P = jax.tree.map(jnp.abs, (step.h, P))
    magnitude = absolute_h.inner(absolute_P @ absolute_h)
    is_deterministic = _RELATIVE_VARIANCE_TOLERANCE * magnitude >= S
    sd = jnp.where(is_deterministic, 0.0, jnp.sqrt(jnp.where(is_deterministic, 1.0, S)))
    Y = step.h.T @ m + Matrix.from_array(normals[None], [1], [sample_count]) * sd
    step = step._replace(
        Y=Y,
        R=jnp.where(is_deterministic, 1.0, step.R),
        observed=jnp.where(is_deterministic, 0.0, 1.0),
    )
    return steps.forward_step(state, step)[0], blocks.to_array(Y.single_block)[0, 0]
