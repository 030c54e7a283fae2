"""Choose between XLA and segments in SIMD lanes, for one gradient on a long series.

Both give the same result to rounding error, so the estimates here affect only the run time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from ssgp_bayes.kalman.backends import LANE_COUNT, ScanConfig
from ssgp_bayes.kalman.model import FilterableModel
from ssgp_bayes.kalman.parallel_scan import compute_repeated_sensitivity
from ssgp_bayes.kalman.scalar_model import ScalarStepModel
from ssgp_bayes.kalman.scan import RowTree, count_rows
from ssgp_bayes.kalman.segments import CONVERGENCE_TOLERANCE
from ssgp_bayes.kalman.steady_state import estimate_constant_fraction
from ssgp_bayes.simd.graph import GraphSizeError
from ssgp_bayes.simd.interpreter import UnsupportedPrimitiveError

MIN_LANE_ROWS = 50_000
"""From this row count, lanes save their compilation time within a few thousand gradients."""

# Measured: above these sizes, XLA's vectorization along the matrices' rows is about as fast.
_MAX_LANE_STATES = 20
_MAX_LANE_COLUMNS = 16
_BLOCK_LENGTH = 496
# The steady-state filter is faster than lanes if at least this fraction of the blocks can use it.
_MIN_CONSTANT_FRACTION = 0.75
_MIN_SAMPLE_ROWS = 32


def run_in_lanes_if_faster[Result](
    function: Callable[[ScanConfig, Any, RowTree], Result],
    config: ScanConfig,
    model: FilterableModel,
    rows: RowTree,
) -> Result:
    """Return ``function(config, model, rows)``, for a caller under ``guard_transformations``.

    Lanes have the conditions of a fused call: a CPU, and no ``vmap`` or differentiation.
    """
    run_with_xla = partial(function, config, model, rows)
    if not (
        config.fusion_scope
        and isinstance(model, ScalarStepModel)
        and count_rows(rows) >= MIN_LANE_ROWS
        and sum(model.state_sizes) <= _MAX_LANE_STATES
        and sum(model.column_sizes) <= _MAX_LANE_COLUMNS
    ):
        return run_with_xla()
    is_faster = _predict_fast_convergence(model, rows)
    if config.use_steady_state:
        is_faster &= estimate_constant_fraction(config, model, rows) < _MIN_CONSTANT_FRACTION
    run_in_lanes = partial(function, ScanConfig(_BLOCK_LENGTH, use_lanes=True), model, rows)
    try:
        return jax.lax.cond(is_faster, run_in_lanes, run_with_xla)
    except GraphSizeError, UnsupportedPrimitiveError:
        return run_with_xla()


def _predict_fast_convergence(model: ScalarStepModel, rows: RowTree) -> Bool[Array, ""]:
    """Predict whether the effect of a segment's initial state vanishes within half the segment.

    An evenly spaced sample of the rows is repeated to that length.
    """
    half_length = count_rows(rows) // (2 * LANE_COUNT)
    doubling_count = (half_length // _MIN_SAMPLE_ROWS).bit_length() - 1
    stride = count_rows(rows) // (half_length >> doubling_count)
    sample = jax.tree.map(lambda leaf: leaf[stride - 1 :: stride], rows)
    sample_steps = jax.vmap(model.build_step)(sample)
    sensitivity = compute_repeated_sensitivity(model.state_sizes, sample_steps, doubling_count)
    return (jnp.abs(sensitivity) < CONVERGENCE_TOLERANCE).all()
