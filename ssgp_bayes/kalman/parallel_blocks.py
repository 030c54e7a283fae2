"""Process blocks of rows in parallel, in batches that fit in memory."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ssgp_bayes.kalman.backends import ScanConfig

_MIN_BLOCK_LENGTH = 16
# The backward pass stores a state for each row of the current batch. This many floats are 0.5 GB.
_MAX_STORED_ENTRIES = 2**26


def choose_parallel_scan_config(
    state_sizes: Sequence[int], column_sizes: Sequence[int]
) -> ScanConfig:
    state_count, column_count = sum(state_sizes), sum(column_sizes)
    # Each block stores matrices of these dimensions. A block length proportional to the dimension
    # makes the memory per row linear in it.
    length = _MIN_BLOCK_LENGTH * math.ceil(max(state_count, column_count) / _MIN_BLOCK_LENGTH)
    entries_per_block = length * state_count * (state_count + column_count)
    return ScanConfig(length, parallel_block_count=max(1, _MAX_STORED_ENTRIES // entries_per_block))


def map_blocks(
    function: Callable[..., PyTree], batch_size: int, *inputs: PyTree[Array, "blocks ..."]
) -> PyTree[Array, "blocks ..."]:
    """Apply ``vmap(function)`` to sequential batches of at most ``batch_size`` blocks."""
    block_count = len(jax.tree.leaves(inputs)[0])
    if block_count <= batch_size:
        return jax.vmap(function)(*inputs)
    # Copies of the last block pad the last batch: ``lax.map`` would compile a remainder separately.
    batch_count = math.ceil(block_count / batch_size)
    padded_count = batch_count * math.ceil(block_count / batch_count)
    indices = jnp.arange(padded_count).clip(max=block_count - 1).reshape(batch_count, -1)
    results = jax.lax.map(
        lambda batch: jax.vmap(function)(*jax.tree.map(lambda leaf: leaf[batch], inputs)), indices
    )
    return jax.tree.map(lambda x: x.reshape(padded_count, *x.shape[2:])[:block_count], results)


def scan_blocks_in_parallel(
    batch_size: int,
    process_block: Callable[[PyTree, PyTree], tuple[PyTree, PyTree, PyTree]],
    carries: PyTree[Array, "blocks ..."],
    inputs: PyTree[Array, "blocks ..."],
    reverse: bool,
) -> tuple[PyTree, PyTree, PyTree]:
    """Compute the result of ``scan.scan_blocks``, given the initial carry of every block."""

    def sum_terms(terms: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: leaf.sum(axis=0), terms)

    def process_and_sum(carry: PyTree, block: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        carry, terms, outputs = process_block(carry, block)
        return carry, sum_terms(terms), outputs

    final_carries, terms, outputs = map_blocks(process_and_sum, batch_size, carries, inputs)
    final_carry = jax.tree.map(lambda leaf: leaf[0 if reverse else -1], final_carries)
    return final_carry, sum_terms(terms), outputs
