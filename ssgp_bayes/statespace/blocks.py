"""Arithmetic on one block of a matrix.

A block is a scalar, or an array of shape ``(copies, r, c)`` that represents the block-diagonal
matrix with ``copies`` submatrices of shape ``(r, c)``. This layout includes a diagonal matrix
``(n, 1, 1)`` and a dense matrix ``(1, r, c)``. A block with one entry is always a scalar.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

# A BLAS call is faster than a broadcast product only above about this many multiplications.
_MAX_BROADCAST_MULTIPLICATIONS = 24**3


@jax.tree_util.register_static
@dataclass(frozen=True)
class Ones:
    """A static ``(copy_count, 1, 1)`` block of ones. Multiplying by it emits no operation."""

    copy_count: int = 1


Block = Float[Array, "..."] | Ones


def from_array(array: Float[ArrayLike, "copies rows columns"]) -> Float[Array, "..."]:
    array = jnp.asarray(array)
    return array.reshape(()) if array.size == 1 else array


def from_diagonal(entries: Float[Array, "..."]) -> Float[Array, "..."]:
    return from_array(entries.reshape(-1, 1, 1))


def get_values(block: Block) -> Float[Array, "..."]:
    return from_array(jnp.ones((block.copy_count, 1, 1))) if isinstance(block, Ones) else block


def to_array(block: Block) -> Float[Array, "copies rows columns"]:
    return jnp.atleast_3d(get_values(block))


def get_shape(block: Block) -> tuple[int, ...]:
    return (block.copy_count, 1, 1) if isinstance(block, Ones) else block.shape or (1, 1, 1)


def transpose(block: Block) -> Block:
    copies, rows, columns = get_shape(block)
    if rows == columns == 1:
        return block
    return (
        get_values(block).reshape(copies, columns, rows)
        if 1 in (rows, columns)
        else get_values(block).mT
    )


def expand_copies(block: Block) -> Float[Array, "..."]:
    """Convert ``block`` to the dense layout, with explicit zeros between its copies."""
    copies, rows, columns = get_shape(block)
    if copies == 1:
        return get_values(block)
    expanded = get_values(block)[:, :, None, :] * np.eye(copies)[:, None, :, None]
    return expanded.reshape(1, copies * rows, copies * columns)


def align_layouts(left: Block, right: Block) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """Convert two blocks of equal size to a common layout, for entrywise operations."""
    if get_shape(left) == get_shape(right):
        return get_values(left), get_values(right)
    return expand_copies(left), expand_copies(right)


def multiply_entrywise(left: Block, right: Block) -> Float[Array, "..."]:
    """Compute the entrywise product, omitting entries outside the sparser block's copies."""
    sparse, dense = sorted([left, right], key=lambda block: -get_shape(block)[0])
    copies, rows, columns = get_shape(sparse)
    if copies == 1 or get_shape(dense)[0] > 1:
        return jnp.multiply(*align_layouts(left, right))
    grid, indices = get_values(dense).reshape(copies, rows, copies, columns), np.arange(copies)
    return get_values(sparse) * grid[indices, :, indices]


def multiply(left: Block, right: Block, use_blas: bool = False) -> Block:
    if isinstance(left, Ones):
        return right
    if isinstance(right, Ones):
        return left
    copies, rows, inner = get_shape(left)
    if copies == get_shape(right)[0]:
        if inner == 1:
            return left * right
        if use_blas or rows * inner * right.shape[2] > _MAX_BROADCAST_MULTIPLICATIONS:
            return from_array(left @ right)
        return from_array((left[:, :, :, None] * right[:, None, :, :]).sum(axis=2))
    if copies == 1:
        _, rows, _ = left.shape
        copies, inner, _ = right.shape
        return (left.reshape(rows, copies, inner, 1) * right).sum(axis=2).reshape(1, rows, -1)
    products = multiply(left, expand_copies(right).reshape(copies, inner, -1))
    return get_values(products).reshape(1, copies * rows, -1)


def kron(left: Block, right: Block) -> Block:
    """Compute the Kronecker product of every copy of ``left`` with every copy of ``right``."""
    if isinstance(left, Ones) and isinstance(right, Ones):
        return Ones(left.copy_count * right.copy_count)
    if isinstance(left, Ones) and left.copy_count == 1:
        return right
    if isinstance(right, Ones) and right.copy_count == 1:
        return left
    first, second = get_values(left), get_values(right)
    if first.ndim == 0 or second.ndim == 0:
        return first * second
    product = first[:, None, :, None, :, None] * second[None, :, None, :, None, :]
    return product.reshape(np.multiply(first.shape, second.shape))
