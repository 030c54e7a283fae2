"""Run one recurrence on consecutive segments of the rows at once, with one in each SIMD lane.

A segment's initial carry is not known until the previous segment has ended. But the filter and its
adjoint are contractions, so the effect of a wrong initial carry decays. The first round starts
every segment from the same carry. Each later round starts a segment from the final carry of the
previous one, and overwrites the stored results until the carries equal the stored ones to rounding
error. That usually takes a few blocks. With no decay, each round makes one more segment exact.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int, PyTree

from ssgp_bayes.kalman.backends import LANE_COUNT
from ssgp_bayes.kalman.scan import RowBlocks
from ssgp_bayes.simd.xla_scan import LaneCarry, LaneRows, scan_lanes

# Two carries are equal if each entry differs by less than this fraction, which is rounding error.
CONVERGENCE_TOLERANCE = 1e-11


class _LoopState(NamedTuple):
    iteration: Int[Array, ""]
    carry: LaneCarry
    converged: Bool[Array, ""]
    checkpoints: Float[Array, "blocks entries lanes"]
    """The carry before each block."""
    final_carry: LaneCarry
    results: PyTree[Array, "blocks ... lanes"]


def scan_forward(
    process_row: Callable[[PyTree, RowBlocks], tuple[PyTree, PyTree]],
    carry: PyTree,
    blocks: RowBlocks,
) -> tuple[PyTree, PyTree, PyTree]:
    """Return the final carry, the sum of the terms, and the carry before each block.

    ``process_row(carry, block)`` returns the next carry and the terms of a block of one row.
    """
    carry, totals, _, checkpoints = _scan_segments(
        lambda carry, row: (*process_row(carry, row), None), _expand_block, carry, blocks, False
    )
    return carry, totals, checkpoints


def scan_backward(
    filter_row: Callable[[PyTree, RowBlocks], PyTree],
    process_row: Callable[[PyTree, tuple[RowBlocks, PyTree]], tuple[PyTree, PyTree, PyTree]],
    carry: PyTree,
    inputs: tuple[RowBlocks, PyTree],
) -> tuple[PyTree, PyTree, PyTree]:
    """Compute the result of ``scan.scan_blocks`` in reverse, over blocks and their checkpoints.

    Both functions receive blocks of one row. ``filter_row(state, block)`` returns the next state,
    which recovers the state before each row for ``process_row(carry, (block, state))``.
    """
    blocks, checkpoints = inputs
    unravel = ravel_pytree(jax.tree.map(lambda leaf: leaf[0], checkpoints))[1]

    def record_state(state: Array, row: RowBlocks) -> tuple[Array, Array]:
        return _ravel(filter_row(unravel(state), row)), state

    def expand_inputs(inputs: tuple[RowBlocks, LaneCarry]) -> LaneRows:
        rows = _expand_block(inputs[0])
        return rows, scan_lanes(record_state, inputs[1], rows)[1]

    return _scan_segments(
        lambda carry, inputs: process_row(carry, (inputs[0], unravel(inputs[1]))),
        expand_inputs,
        carry,
        (blocks, jax.vmap(_ravel)(checkpoints)),
        True,
    )[:3]


def _ravel(tree: PyTree) -> Float[Array, " entries"]:
    return ravel_pytree(tree)[0]


def _expand_block(block: RowBlocks) -> RowBlocks:
    """Split one block in each lane into blocks of one row."""
    offsets = np.arange(len(jax.tree.leaves(block.rows)[0]), dtype=float)[:, None]
    rows = jax.tree.map(lambda leaf: leaf[:, None], block.rows)
    return RowBlocks(rows, block.remaining_row_count - offsets)


def _scan_segments(
    process_row: Callable[[PyTree, PyTree], tuple[PyTree, PyTree, PyTree]],
    expand_inputs: Callable[[PyTree], LaneRows],
    carry: PyTree,
    inputs: PyTree[Array, "blocks ..."],
    reverse: bool,
) -> tuple[PyTree, PyTree, PyTree, PyTree]:
    """Return the final carry, the sum of the terms, the outputs and the carry before each block."""
    initial, unravel = ravel_pytree(carry)
    inputs = jax.tree.map(lambda leaf: leaf.reshape(LANE_COUNT, -1, *leaf.shape[1:]), inputs)
    block_count = jax.tree.leaves(inputs)[0].shape[1]
    process_row = jax.jit(process_row)

    @jax.jit
    def get_rows(index: Array) -> LaneRows:
        return expand_inputs(jax.tree.map(lambda x: jnp.moveaxis(x[:, index], 0, -1), inputs))

    row_shapes = jax.eval_shape(get_rows, jnp.array(0))
    row_shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:-1], x.dtype), row_shapes)
    terms = jax.eval_shape(process_row, unravel(initial), row_shapes)[1]
    zeros, unravel_terms = ravel_pytree(jax.tree.map(lambda x: jnp.zeros(x.shape[1:]), terms))

    def accumulate_row(values: Array, row: PyTree) -> tuple[Array, PyTree]:
        carry, totals = jnp.split(values, [initial.size])
        carry, terms, outputs = process_row(unravel(carry), row)
        values = jnp.concatenate([_ravel(carry), totals + _ravel(terms)])
        return values, jax.tree.map(lambda leaf: leaf[0], outputs)

    @jax.jit
    def process_block(carry: LaneCarry, index: Array) -> tuple[LaneCarry, PyTree]:
        values = jnp.pad(carry, ((0, zeros.size), (0, 0)))
        values, outputs = scan_lanes(accumulate_row, values, get_rows(index), reverse)
        carry, totals = jnp.split(values, [initial.size])
        return carry, (totals, outputs)

    def locate_block(iteration: Array) -> Array:
        return block_count - 1 - iteration % block_count if reverse else iteration % block_count

    first_lane, last_lane = (-1, 0) if reverse else (0, -1)

    def advance_loop(loop: _LoopState) -> _LoopState:
        index, iteration = locate_block(loop.iteration), loop.iteration + 1
        carry, results = process_block(loop.carry, index)
        checkpoints, results = jax.tree.map(
            lambda stored, value: jax.lax.dynamic_update_index_in_dim(stored, value, index, 0),
            (loop.checkpoints, loop.results),
            (loop.carry, results),
        )
        ends_round = iteration % block_count == 0
        final_carry = jnp.where(ends_round, carry, loop.final_carry)
        shifted = jnp.roll(carry, -1 if reverse else 1, 1).at[:, first_lane].set(initial)
        carry = jnp.where(ends_round, shifted, carry)
        scale = jnp.abs(carry) + jnp.where(ends_round, 0.0, jnp.abs(loop.carry))
        error = jnp.abs(carry - checkpoints[locate_block(iteration)])
        converged = (iteration >= block_count) & (error <= CONVERGENCE_TOLERANCE * scale).all()
        return _LoopState(iteration, carry, converged, checkpoints, final_carry, results)

    def create_storage(value: Any) -> Array:
        return jnp.zeros((block_count, *value.shape))

    carries = jnp.tile(initial[:, None], LANE_COUNT)
    results = jax.tree.map(create_storage, jax.eval_shape(process_block, carries, jnp.array(0))[1])
    loop = jax.lax.while_loop(
        lambda loop: ~loop.converged & (loop.iteration < LANE_COUNT * block_count),
        advance_loop,
        _LoopState(
            jnp.array(0), carries, jnp.array(False), create_storage(carries), carries, results
        ),
    )
    totals, outputs = loop.results
    outputs, checkpoints = jax.tree.map(
        lambda x: jnp.moveaxis(x, -1, 0).reshape(LANE_COUNT * block_count, *x.shape[1:-1]),
        (outputs, loop.checkpoints),
    )
    return (
        unravel(loop.final_carry[:, last_lane]),
        unravel_terms(totals.sum(axis=(0, 2))),
        outputs,
        jax.vmap(unravel)(checkpoints),
    )
