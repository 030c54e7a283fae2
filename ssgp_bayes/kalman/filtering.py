"""The forward driver: filter block by block, and sum the sufficient statistics."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ssgp_bayes.kalman import parallel_scan, scan, segments
from ssgp_bayes.kalman.backends import ScanConfig, guard_transformations
from ssgp_bayes.kalman.linear_terms import (
    Marginal,
    Shift,
    SufficientStatistics,
    marginalize_coefficients,
)
from ssgp_bayes.kalman.model import ColumnTransform, FilterableModel
from ssgp_bayes.kalman.scalar_model import ScalarStepModel
from ssgp_bayes.kalman.scan import RowBlocks, RowTree
from ssgp_bayes.kalman.steady_state import scan_with_steady_state
from ssgp_bayes.kalman.steps import FilterState, FilterStep
from ssgp_bayes.kalman.tangents import PrimalAndTangents, apply_jvp, instantiate_zeros
from ssgp_bayes.statespace.matrix import Matrix

type LikelihoodTerms = tuple[Array, Matrix | Array, Array]
"""The summands of the three fields of ``SufficientStatistics``."""
type BlockResult = tuple[PrimalAndTangents[FilterState], PrimalAndTangents[LikelihoodTerms]]


class FilterResult(NamedTuple):
    statistics: SufficientStatistics
    final_state: FilterState


class Innovation(NamedTuple):
    precision: Float[Array, "*updates"]
    v: Matrix


def run_filter(
    model: FilterableModel,
    rows: RowTree,
    initial_state: FilterState | None = None,
    *,
    shift: Shift | None = None,
    config: ScanConfig | None = None,
) -> FilterResult:
    """Filter ``rows``, and return their sufficient statistics and the state after the last row.

    To continue with later rows, pass ``final_state`` as their ``initial_state``. The statistics of
    consecutive calls sum to those of one call on all the rows.

    Args:
        model: The state-space model. Each row may have one update or several.
        rows: The model's rows, stacked along a leading axis.
        initial_state: The state before the first row, with every block present. The default is
            ``model.build_initial_state()``.
        shift: Regression coefficients for which ``X shift`` is subtracted from ``y``. The default
            is zero. Consecutive calls must use the same value.
        config: The block length and fusion scope. By default the model chooses them. A caller
            that passes ``config`` must apply ``guard_transformations`` itself.
    """
    if shift is None:
        shift = jnp.zeros(model.coefficient_count)

    def run(config: ScanConfig, model: FilterableModel, *arguments: Any) -> FilterResult:
        return run_filter_with_tangents(config, [model], *arguments)[0]

    if config is not None:
        return run(config, model, rows, shift, initial_state)
    config = model.choose_scan_config(rows, parallel=False, forward_only=True)
    return guard_transformations(run, config)(model, rows, shift, initial_state)


def run_filter_with_tangents(
    config: ScanConfig,
    models: PrimalAndTangents[Any],
    rows: RowTree,
    shift: Shift,
    initial_state: FilterState | None = None,
) -> PrimalAndTangents[FilterResult]:
    """Compute the result of ``run_filter`` and its derivative along each tangent of the model.

    This returns no checkpoints, so ``config`` may select the steady-state filter.
    """
    model = models[0]
    if not config.use_steady_state:
        blocks = model.split_rows(rows, config)
        return filter_blocks(config, models, blocks, shift, initial_state)[0]
    states, totals = scan_with_steady_state(
        config,
        model,
        partial(_filter_block, config, models, shift),
        partial(_filter_block_steady_state, config, models, shift),
        instantiate_zeros(apply_jvp(partial(_resolve_initial_state, initial_state), models)),
        rows,
    )
    return _build_results(model, states, totals)


def filter_blocks(
    config: ScanConfig,
    models: PrimalAndTangents[Any],
    blocks: RowBlocks,
    shift: Shift,
    initial_state: FilterState | None = None,
) -> tuple[PrimalAndTangents[FilterResult], FilterState]:
    """Filter every block, and return the results and the checkpoint before each block."""

    def process_block(states: PrimalAndTangents[FilterState], block: RowBlocks) -> PyTree:
        return *_filter_block(config, models, shift, states, block), states[0]

    compute_carry = partial(_compute_initial_carry, config, blocks, shift, initial_state)
    carry = instantiate_zeros(apply_jvp(compute_carry, models))
    if config.use_lanes:
        filter_row = partial(_filter_block, config, models, shift)
        states, totals, (checkpoints, *_) = segments.scan_forward(filter_row, carry, blocks)
    else:
        states, totals, checkpoints = scan.scan_blocks(config, process_block, carry, blocks)
    return _build_results(models[0], states, totals), checkpoints


def filter_and_marginalize(
    config: ScanConfig, model: FilterableModel, blocks: RowBlocks
) -> tuple[Marginal, ColumnTransform, FilterState]:
    """Return the marginal likelihood, and the transform and checkpoints for a backward pass."""

    def compute_statistics(shift: Shift) -> tuple[SufficientStatistics, FilterState]:
        (result,), checkpoints = filter_blocks(config, [model], blocks, shift)
        return result.statistics, checkpoints

    marginal, shift, checkpoints = marginalize_coefficients(
        compute_statistics, model.coefficient_count
    )
    mixing = marginal.compute_mixing_matrix(shift)
    transform = ColumnTransform.from_mixing_matrix(shift, mixing, model.column_sizes)
    return marginal, transform, checkpoints


def whiten_blocks(
    config: ScanConfig, model: FilterableModel, blocks: RowBlocks
) -> tuple[Array, Array]:
    """Return the standardized innovations and ``√S``, for a model with no regression columns."""
    shift = jnp.zeros(0)

    def process_block(state: FilterState, block: RowBlocks) -> tuple[FilterState, None, PyTree]:
        block_steps = model.build_block_steps(block, ColumnTransform(shift))
        advance_state = partial(_advance_state, config, model)
        state, (precision, v) = scan.scan_rows(config, advance_state, state, block_steps)
        return state, None, (v.single_block * jnp.sqrt(precision), jax.lax.rsqrt(precision))

    carry = _compute_initial_carry(config, blocks, shift, None, model)
    return scan.scan_blocks(config, process_block, carry, blocks)[2]


def compute_row_outputs[Model: FilterableModel](
    process_blocks: Callable[[ScanConfig, Model, RowBlocks], PyTree],
    model: Model,
    rows: RowTree,
    parallel: bool = False,
) -> RowTree:
    """Split ``rows`` into blocks, call ``process_blocks``, and join its per-row outputs."""

    def run(config: ScanConfig, model: Model, rows: RowTree) -> RowTree:
        outputs = process_blocks(config, model, model.split_rows(rows, config))
        return scan.join_blocks(outputs, scan.count_rows(rows))

    config = model.choose_scan_config(rows, parallel=parallel, forward_only=False, uses_blas=True)
    return guard_transformations(run, config)(model, rows)


def _resolve_initial_state(state: FilterState | None, model: FilterableModel) -> FilterState:
    return model.build_initial_state() if state is None else state


def _compute_initial_carry(
    config: ScanConfig,
    blocks: RowBlocks,
    shift: Shift,
    initial_state: FilterState | None,
    model: FilterableModel,
) -> FilterState:
    """Return the initial state or, if blocks run in parallel, the state before each block."""
    state = _resolve_initial_state(initial_state, model)
    if not config.parallel_block_count:
        return state
    shape = parallel_scan.ParallelScanShape(
        model.state_sizes, model.column_sizes, config.parallel_block_count
    )
    build_steps = jax.tree_util.Partial(_build_block_steps, model, shift)
    return parallel_scan.compute_block_start_states(shape, build_steps, state, blocks)


def _build_block_steps(model: FilterableModel, shift: Shift, block: RowBlocks) -> Any:
    return model.build_block_steps(block, ColumnTransform(shift))


def _filter_block(
    config: ScanConfig,
    models: PrimalAndTangents[FilterableModel],
    shift: Shift,
    states: PrimalAndTangents[FilterState],
    block: RowBlocks,
) -> BlockResult:
    block_steps = apply_jvp(lambda model: _build_block_steps(model, shift, block), models)
    advance_states = partial(_advance_with_tangents, config, models)
    states, innovations = scan.scan_rows(config, advance_states, states, block_steps)
    compute_terms = partial(
        _compute_terms, observed=block_steps[0].observed, column_sizes=models[0].column_sizes
    )
    return states, instantiate_zeros(apply_jvp(compute_terms, innovations))


def _filter_block_steady_state(
    config: ScanConfig,
    models: PrimalAndTangents[ScalarStepModel],
    shift: Shift,
    states: PrimalAndTangents[FilterState],
    block: RowBlocks,
) -> BlockResult:
    """Filter a block whose rows repeat one step, given that ``P`` has converged.

    Only the mean is carried, so the gain is loop-invariant and is computed once.
    """
    first_row, ones = jax.tree.map(lambda leaf: leaf[0], block.rows), jnp.ones(block.length)

    def build_first_step(model: ScalarStepModel) -> FilterStep:
        return model.build_transformed_step(first_row, jnp.ones(()), ColumnTransform(shift))

    first_steps = apply_jvp(build_first_step, models)
    advance_states = partial(_advance_with_tangents, config, models)

    def replace_means(means: PrimalAndTangents[Matrix]) -> PrimalAndTangents[FilterState]:
        return [state._replace(m=m) for state, m in zip(states, means, strict=True)]

    def advance_means(means: PrimalAndTangents[Matrix], data: PrimalAndTangents[Matrix]) -> PyTree:
        row_steps = [step._replace(Y=Y) for step, Y in zip(first_steps, data, strict=True)]
        next_states, innovations = advance_states(replace_means(means), row_steps)
        return [state.m for state in next_states], [innovation.v for innovation in innovations]

    def compute_terms(first_innovation: Innovation, v: Matrix) -> LikelihoodTerms:
        innovations = Innovation(first_innovation.precision * ones, v)
        return _compute_terms(innovations, ones, models[0].column_sizes)

    data = apply_jvp(lambda model: _build_block_steps(model, shift, block).Y, models)
    means, v = scan.scan_rows(config, advance_means, [state.m for state in states], data)
    _, first_innovations = advance_states(states, first_steps)
    return replace_means(means), instantiate_zeros(apply_jvp(compute_terms, first_innovations, v))


def _advance_state(
    config: ScanConfig, model: FilterableModel, state: FilterState, step: Any
) -> tuple[FilterState, Innovation]:
    state, cache = model.advance_state(config, state, step)
    return state, Innovation(cache.update.precision, cache.update.v)


def _advance_with_tangents(
    config: ScanConfig,
    models: PrimalAndTangents[Any],
    states: PrimalAndTangents[FilterState],
    row_steps: PrimalAndTangents[Any],
) -> tuple[PrimalAndTangents[FilterState], PrimalAndTangents[Innovation]]:
    results = apply_jvp(partial(_advance_state, config), models, states, row_steps)
    next_states, innovations = zip(*results, strict=True)
    return instantiate_zeros(list(next_states)), list(innovations)


def compute_log_variances(precision: Array, observed: Array) -> Array:
    """Return ``log(2π S)`` for each innovation variance ``S``, or 0 where nothing was observed."""
    return -jnp.log(precision * (0.5 / math.pi) + (1 - observed))


def _compute_terms(
    innovations: Innovation, observed: Float[Array, "length *updates"], column_sizes: Sequence[int]
) -> LikelihoodTerms:
    """Return each update's summands. The Gram matrix of wide columns is summed by one product."""
    (precision, v), observed = jax.tree.map(
        lambda leaf: leaf.reshape(-1, *leaf.shape[observed.ndim :]), (innovations, observed)
    )
    log_variances = compute_log_variances(precision, observed)
    if max(column_sizes) == 1:
        gram = jax.vmap(lambda v, weight: v.T.matmul(v * weight, symmetric=True))(v, precision)
        return log_variances, gram, observed
    stacked = scan.stack_columns(v, column_sizes)
    return log_variances, ((stacked.T * precision) @ stacked)[None], observed


def _build_results(
    model: FilterableModel,
    states: PrimalAndTangents[FilterState],
    totals: PrimalAndTangents[LikelihoodTerms],
) -> PrimalAndTangents[FilterResult]:
    results = []
    for state, (log_determinant, gram, count) in zip(states, totals, strict=True):
        if isinstance(gram, Matrix):
            gram = gram.to_array(model.column_sizes, model.column_sizes)
        results.append(FilterResult(SufficientStatistics(log_determinant, gram, count), state))
    return results
