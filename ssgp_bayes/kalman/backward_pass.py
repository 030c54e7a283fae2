"""The backward driver, which computes gradients, predictions and leave-one-out terms.

The forward pass stores one checkpoint per block, and this pass filters each block again from its
checkpoint. Memory therefore holds a state covariance per block, not per row.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ssgp_bayes.kalman import parallel_scan, scan, segments
from ssgp_bayes.kalman.backends import ScanConfig
from ssgp_bayes.kalman.model import ColumnTransform, FilterableModel
from ssgp_bayes.kalman.scan import RowBlocks
from ssgp_bayes.kalman.steps import Adjoint, FilterState

type _BackwardCarry = tuple[Adjoint, PyTree]


class BackwardResult(NamedTuple):
    initial_adjoint: Adjoint
    """The adjoint of the state before the first row."""
    accumulator: PyTree
    """The last accumulator that ``read_row`` returned."""
    totals: PyTree
    """The sum over all rows of the terms that ``finish_block`` returned."""
    outputs: PyTree[Array, "blocks length ..."]


def run_backward_pass(
    config: ScanConfig,
    model: FilterableModel,
    blocks: RowBlocks,
    transform: ColumnTransform,
    checkpoints: FilterState,
    read_row: Callable[[PyTree, Any, Any, Any], tuple[PyTree, PyTree]],
    finish_block: Callable[[RowBlocks, Any, Any, PyTree], tuple[PyTree, PyTree]] | None = None,
    accumulator: PyTree = None,
) -> BackwardResult:
    """Propagate the adjoint from the last row to the first.

    Args:
        checkpoints: The state before each block, from a forward pass with ``transform.shift``.
        read_row: ``read_row(accumulator, step, cache, smoother_terms)`` runs inside the
            recurrence, and returns the next accumulator and the row's output.
        finish_block: ``finish_block(block, steps, caches, outputs)`` runs once per block, and
            returns per-row terms to sum and the final outputs. By default there are no terms.
        accumulator: The initial accumulator. It must be ``None`` if blocks run in parallel.
    """

    def build_steps(block: RowBlocks) -> Any:
        return model.build_block_steps(block, transform)

    def process_row(carry: _BackwardCarry, inputs: tuple[Any, Any]) -> tuple[PyTree, PyTree]:
        (adjoint, accumulator), (step, cache) = carry, inputs
        adjoint, smoother_terms = model.propagate_backward(config, adjoint, step, cache)
        accumulator, output = read_row(accumulator, step, cache, smoother_terms)
        return (adjoint, accumulator), output

    def process_block(
        carry: _BackwardCarry, inputs: tuple[RowBlocks, FilterState]
    ) -> tuple[_BackwardCarry, PyTree, PyTree]:
        block, checkpoint = inputs
        block_steps = build_steps(block)
        advance_state = partial(model.advance_state, config)
        _, caches = scan.scan_rows(
            config, advance_state, transform.mix_state(checkpoint), block_steps
        )
        carry, outputs = scan.scan_rows(
            config, process_row, carry, (block_steps, caches), reverse=True
        )
        if finish_block is None:
            return carry, None, outputs
        return carry, *finish_block(block, block_steps, caches, outputs)

    def filter_row(state: FilterState, block: RowBlocks) -> FilterState:
        block_steps = model.build_block_steps(block, ColumnTransform(transform.shift))
        return scan.scan_rows(config, partial(model.advance_state, config), state, block_steps)[0]

    if config.parallel_block_count:
        shape = parallel_scan.ParallelScanShape(
            model.state_sizes, model.column_sizes, config.parallel_block_count
        )
        start_states = jax.vmap(transform.mix_state)(checkpoints)
        adjoint = parallel_scan.compute_block_end_adjoints(shape, build_steps, start_states, blocks)
    else:
        adjoint = Adjoint(*jax.tree.map(lambda leaf: jnp.zeros(leaf.shape[1:]), checkpoints))
    if config.use_lanes:
        run_scan = partial(segments.scan_backward, filter_row)
    else:
        run_scan = partial(scan.scan_blocks, config, reverse=True)
    (adjoint, accumulator), totals, outputs = run_scan(
        process_block, (adjoint, accumulator), (blocks, checkpoints)
    )
    return BackwardResult(adjoint, accumulator, totals, outputs)
