"""Split rows into blocks of equal length, and scan over the blocks and over their rows.

Only the recurrence is sequential. ``A``, ``Q``, the logarithms and the gradient's contractions
are vectorized over the rows of a block.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from ssgp_bayes.kalman.backends import LANE_COUNT, ScanConfig, fuse_call
from ssgp_bayes.kalman.parallel_blocks import scan_blocks_in_parallel
from ssgp_bayes.statespace.matrix import Matrix

type RowTree = PyTree[Array, "n ..."]

# Block lengths are multiples of the unrolled SIMD width, so no loop has a scalar remainder.
_VECTOR_WIDTH = 16


class RowBlocks(NamedTuple):
    """Padded blocks of rows or, inside a scan over them, one such block."""

    rows: PyTree[Array, "*blocks length ..."]
    remaining_row_count: Float[Array, "*blocks"]
    """The number of rows from the start of each block to the end of the data."""

    @property
    def length(self) -> int:
        return jax.tree.leaves(self.rows)[0].shape[self.remaining_row_count.ndim]

    @property
    def valid_mask(self) -> Float[Array, " length"]:
        """For one block, this is 1 at each data row and 0 at each padding row."""
        return jnp.where(np.arange(self.length, dtype=float) < self.remaining_row_count, 1.0, 0.0)


def count_rows(rows: RowTree) -> int:
    return len(jax.tree.leaves(rows)[0])


def get_last_values(rows: RowTree) -> PyTree[Array, ""]:
    """Return the last element of each leaf of ``rows``, as a scalar."""
    return jax.tree.map(lambda leaf: leaf.ravel()[-1], rows)


def pad_rows(rows: RowTree, length: int, padding_row: PyTree[Array, ""]) -> RowTree:
    """Extend each leaf of ``rows`` to ``length`` rows with its scalar in ``padding_row``."""

    def pad_leaf(leaf: Array, value: Array) -> Array:
        widths = [(0, length - len(leaf))] + [(0, 0)] * (leaf.ndim - 1)
        return jnp.pad(leaf, widths, constant_values=value)

    return jax.tree.map(pad_leaf, rows, padding_row)


def split_rows(rows: RowTree, config: ScanConfig, padding_row: PyTree[Array, ""]) -> RowBlocks:
    """Split ``rows`` into equal blocks of about ``config.block_length``, padding the last one."""
    row_count = count_rows(rows)
    mean_length = row_count / math.ceil(row_count / config.block_length)
    length = _VECTOR_WIDTH * math.ceil(mean_length / _VECTOR_WIDTH)
    block_count = math.ceil(row_count / length)
    if config.use_lanes:
        block_count = LANE_COUNT * math.ceil(block_count / LANE_COUNT)
    padded_rows = pad_rows(rows, block_count * length, padding_row)
    return RowBlocks(
        jax.tree.map(lambda leaf: leaf.reshape(block_count, length, *leaf.shape[1:]), padded_rows),
        row_count - length * jnp.arange(block_count, dtype=float),
    )


def join_blocks(blocks: PyTree[Array, "blocks length ..."], row_count: int) -> RowTree:
    """Concatenate per-block outputs, and remove the padding after ``row_count`` rows."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:row_count], blocks)


def scan_rows(
    config: ScanConfig,
    process_row: Callable[..., Any],
    carry: PyTree,
    inputs: PyTree,
    reverse: bool = False,
) -> tuple[PyTree, PyTree]:
    """Run ``lax.scan`` over the rows of one block, fused if ``config`` requests it."""
    if config.use_lanes:
        # In lanes, the drivers' functions receive blocks of one row.
        carry, outputs = process_row(carry, jax.tree.map(lambda leaf: leaf[0], inputs))
        return carry, jax.tree.map(lambda leaf: leaf[None], outputs)

    def run_loop(carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        return jax.lax.scan(process_row, carry, inputs, reverse=reverse)

    return fuse_call(run_loop, config, "loop")(carry, inputs)


def scan_blocks(
    config: ScanConfig,
    process_block: Callable[[PyTree, PyTree], tuple[PyTree, PyTree, PyTree]],
    carry: PyTree,
    inputs: PyTree,
    reverse: bool = False,
) -> tuple[PyTree, PyTree, PyTree]:
    """Scan over blocks, and return the final carry, the sum of the terms and the stacked outputs.

    ``process_block(carry, block)`` returns the next carry, per-row terms to sum, and outputs. The
    terms accumulate elementwise and are reduced over the rows once at the end, because XLA's
    reductions are scalar loops that would cost as much as the recurrence.

    If ``config.parallel_block_count`` is nonzero, ``carry`` holds the initial carry of each block.
    """
    if config.parallel_block_count:
        return scan_blocks_in_parallel(
            config.parallel_block_count, process_block, carry, inputs, reverse
        )
    process_block = jax.jit(process_block)
    block_shape = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), inputs)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(process_block, carry, block_shape)[1])

    def accumulate_block(loop_state: tuple[PyTree, PyTree], block: PyTree) -> tuple[PyTree, PyTree]:
        carry, totals = loop_state
        carry, terms, outputs = process_block(carry, block)
        return (carry, jax.tree.map(jnp.add, totals, terms)), outputs

    (carry, totals), outputs = jax.lax.scan(
        fuse_call(accumulate_block, config, "block"), (carry, zeros), inputs, reverse=reverse
    )
    return carry, jax.tree.map(lambda total: total.sum(axis=0), totals), outputs


def stack_columns(Y: Matrix, column_sizes: Sequence[int]) -> Float[Array, "length columns"]:
    """Convert the data columns of a block's rows to one dense array."""
    return jax.vmap(lambda row: row.to_array([1], column_sizes)[0])(Y)
