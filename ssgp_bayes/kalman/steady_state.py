"""The steady-state filter for regular grids: once the gain has converged, only the mean changes.

It is exact to rounding error. A missing value or a different time step changes the gain, and the
full step then runs until the gain has converged again.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from ssgp_bayes.kalman import scan
from ssgp_bayes.kalman.backends import ScanConfig, fuse_call
from ssgp_bayes.kalman.scalar_model import ScalarStepModel
from ssgp_bayes.kalman.scan import RowBlocks, RowTree
from ssgp_bayes.kalman.steps import FilterState
from ssgp_bayes.kalman.tangents import PrimalAndTangents

type _States = PrimalAndTangents[FilterState]
type BlockFilter = Callable[[_States, RowBlocks], tuple[_States, PyTree]]

# P has converged if one block changes each entry by less than this fraction, which is rounding
# error. The tolerance for tangents is looser because they are subject to cancellation.
_CONVERGENCE_TOLERANCE = 1e-13
_TANGENT_CONVERGENCE_TOLERANCE = 1e-11
_SAMPLE_BLOCK_COUNT = 8


class _BlockLoopState(NamedTuple):
    block_index: Int[Array, ""]
    states: _States
    totals: PyTree
    converged: Bool[Array, ""]


def scan_with_steady_state(
    config: ScanConfig,
    model: ScalarStepModel,
    full_filter: BlockFilter,
    steady_state_filter: BlockFilter,
    initial_states: _States,
    rows: RowTree,
) -> tuple[_States, PyTree]:
    """Return the final state, and the sum of the log-likelihood terms over blocks.

    Use ``steady_state_filter`` where ``P`` has converged and ``A``, ``Q``, ``h`` and ``R`` are
    constant, and ``full_filter`` elsewhere. The two alternate as separate loops, because a branch
    inside a fused call makes it a third slower.
    """
    full_filter = jax.jit(full_filter)
    row_count, length = scan.count_rows(rows), config.block_length
    block_count, full_block_count = -(-row_count // length), row_count // length
    remainder_start = full_block_count * length
    is_repeated = model.find_repeated_steps(rows)[:remainder_start]
    is_constant = is_repeated.reshape(full_block_count, length).all(axis=1)
    is_constant = jnp.pad(is_constant, (0, block_count + 1 - full_block_count))
    # Only the remainder is padded: copying all the rows costs as much as the steady-state filter.
    remainder = scan.pad_rows(
        jax.tree.map(lambda leaf: leaf[remainder_start:], rows),
        length,
        model.build_padding_row(scan.get_last_values(rows)),
    )

    def get_block(index: Int[Array, ""]) -> RowBlocks:
        def slice_leaf(leaf: Array, remainder_leaf: Array) -> Array:
            full_block = jax.lax.dynamic_slice_in_dim(
                leaf, index * length, length, allow_negative_indices=False
            )
            return jnp.where(index < full_block_count, full_block, remainder_leaf)

        block_rows = jax.tree.map(slice_leaf, rows, remainder)
        return RowBlocks(block_rows, (row_count - index * length).astype(float))

    def run_segment(loop: _BlockLoopState, is_steady: bool) -> _BlockLoopState:
        filter_block = steady_state_filter if is_steady else full_filter

        def accumulate_block(states: _States, totals: PyTree, block: RowBlocks) -> PyTree:
            next_states, terms = filter_block(states, block)
            totals = jax.tree.map(jnp.add, totals, terms)
            return next_states, totals, _has_converged(states, next_states)

        def process_block(loop: _BlockLoopState) -> _BlockLoopState:
            index = loop.block_index
            states, totals, converged = fuse_call(accumulate_block, config, "block")(
                loop.states, loop.totals, get_block(index)
            )
            return _BlockLoopState(index + 1, states, totals, converged & is_constant[index])

        def should_continue(loop: _BlockLoopState) -> Bool[Array, ""]:
            index = loop.block_index
            return (index < block_count) & ((loop.converged & is_constant[index]) == is_steady)

        return jax.lax.while_loop(should_continue, process_block, loop)

    terms = jax.eval_shape(lambda: full_filter(initial_states, get_block(jnp.array(0)))[1])
    zeros = jax.tree.map(jnp.zeros_like, terms)
    final = jax.lax.while_loop(
        lambda loop: loop.block_index < block_count,
        lambda loop: run_segment(run_segment(loop, is_steady=False), is_steady=True),
        _BlockLoopState(jnp.array(0), initial_states, zeros, jnp.array(False)),
    )
    return final.states, jax.tree.map(lambda total: total.sum(axis=0), final.totals)


def estimate_constant_fraction(
    config: ScanConfig, model: ScalarStepModel, rows: RowTree
) -> Float[Array, ""]:
    """Return the fraction of blocks that repeat one step, in an evenly spaced sample of blocks."""
    length = config.block_length
    starts = np.linspace(0, scan.count_rows(rows) - length, _SAMPLE_BLOCK_COUNT, dtype=int)
    sample = jax.tree.map(lambda leaf: jnp.stack([leaf[i : i + length] for i in starts]), rows)
    return jax.vmap(model.find_repeated_steps)(sample)[:, 1:].all(axis=1).mean()


def _has_converged(states: _States, next_states: _States) -> Bool[Array, ""]:
    flags = []
    for index, (state, next_state) in enumerate(zip(states, next_states, strict=True)):
        tolerance = _TANGENT_CONVERGENCE_TOLERANCE if index else _CONVERGENCE_TOLERANCE
        for old, new in zip(jax.tree.leaves(state.P), jax.tree.leaves(next_state.P), strict=True):
            flags.append(jnp.all(jnp.abs(new - old) <= tolerance * jnp.abs(old)))
    return reduce(jnp.logical_and, flags)
