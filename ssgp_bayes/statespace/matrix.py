"""A block matrix whose sparsity pattern and unit entries are known at trace time."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import accumulate, pairwise

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ssgp_bayes.statespace import blocks
from ssgp_bayes.statespace.blocks import Block, Ones

BlockIndex = tuple[int, int]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matrix:
    """A sparse block matrix. A block that is absent from ``stored`` is zero.

    The Kalman steps are written once, over this type. With scalar blocks they unroll into scalar
    arithmetic, which is fastest for a few states. With array blocks they compile quickly, which
    matters for many states. The arguments ``rows`` and ``columns`` of the methods below are the
    heights of the block rows and the widths of the block columns.

    A symmetric matrix stores only the blocks on and above the diagonal.
    """

    stored: Mapping[BlockIndex, Block]
    symmetric: bool = field(default=False, metadata={"static": True})

    @classmethod
    def from_array(
        cls, array: Float[ArrayLike, "rows columns"], rows: Sequence[int], columns: Sequence[int]
    ) -> Matrix:
        """Split a dense ``array`` into blocks."""
        array = jnp.asarray(array, dtype=float)
        return cls(
            {
                (i, j): blocks.from_array(array[None, top:bottom, left:right])
                for i, (top, bottom) in enumerate(pairwise(accumulate(rows, initial=0)))
                for j, (left, right) in enumerate(pairwise(accumulate(columns, initial=0)))
            }
        )

    @classmethod
    def from_symmetric_array(
        cls, array: Float[ArrayLike, "rows rows"], sizes: Sequence[int], first_index: int = 0
    ) -> Matrix:
        """Split the upper triangle of ``array`` into blocks, indexed from ``first_index``."""
        grid = cls.from_array(array, sizes, sizes).stored
        return cls(
            {(first_index + i, first_index + j): x for (i, j), x in grid.items() if i <= j}, True
        )

    @classmethod
    def identity(cls, sizes: Sequence[int]) -> Matrix:
        return cls({(i, i): Ones(size) for i, size in enumerate(sizes)})

    def items(self) -> Iterator[tuple[BlockIndex, Block]]:
        for (row, column), block in self.stored.items():
            yield (row, column), block
            if self.symmetric and row != column:
                yield (column, row), blocks.transpose(block)

    @property
    def single_block(self) -> Float[Array, "..."]:
        """The values of the only stored block."""
        (block,) = self.stored.values()
        return blocks.get_values(block)

    @property
    def T(self) -> Matrix:
        if self.symmetric:
            return self
        return Matrix({(j, i): blocks.transpose(block) for (i, j), block in self.stored.items()})

    def __add__(self, other: Matrix) -> Matrix:
        return self._combine_blocks(other, operator.add)

    def __sub__(self, other: Matrix) -> Matrix:
        return self._combine_blocks(other, operator.sub)

    def __mul__(self, scalar: Float[ArrayLike, ""]) -> Matrix:
        scaled = {index: blocks.get_values(block) * scalar for index, block in self.stored.items()}
        return Matrix(scaled, self.symmetric)

    def __matmul__(self, other: Matrix) -> Matrix:
        return self.matmul(other)

    def matmul(self, other: Matrix, *, symmetric: bool = False, use_blas: bool = False) -> Matrix:
        """Compute the matrix product. With ``symmetric``, compute only its upper triangle.

        Set ``use_blas`` for a product that ``vmap`` will turn into one large matrix product.
        """
        right = list(other.items())
        product: dict[BlockIndex, Block] = {}
        for (row, inner), first in self.items():
            for (other_inner, column), second in right:
                if inner == other_inner and (row <= column or not symmetric):
                    if self.symmetric and row == inner and blocks.get_shape(second)[::2] == (1, 1):
                        # XLA vectorizes a sum down the columns, but not a sum along the rows.
                        term = blocks.transpose(blocks.multiply(blocks.transpose(second), first))
                    else:
                        term = blocks.multiply(first, second, use_blas)
                    if (row, column) in product:
                        term = operator.add(*blocks.align_layouts(product[row, column], term))
                    product[row, column] = term
        return Matrix(product, symmetric)

    def inner(self, other: Matrix) -> Float[Array, ""]:
        """Compute the Frobenius inner product."""
        both_symmetric = self.symmetric and other.symmetric
        left, right = self._get_blocks(both_symmetric), other._get_blocks(both_symmetric)
        terms = []
        for row, column in sorted(left.keys() & right.keys()):
            term = blocks.multiply_entrywise(left[row, column], right[row, column])
            term = term.sum() if term.ndim else term
            terms.append(2 * term if both_symmetric and row != column else term)
        return reduce(operator.add, terms) if terms else jnp.zeros(())

    def kron(self, other: Matrix, other_shape: BlockIndex) -> Matrix:
        """Compute the Kronecker product. ``other_shape`` counts ``other``'s blocks on each axis."""
        symmetric = self.symmetric and other.symmetric
        rows, columns = other_shape
        right = list(other.items())
        product = {}
        for (i, j), first in self.items():
            for (k, m), second in right:
                row, column = i * rows + k, j * columns + m
                if row <= column or not symmetric:
                    product[row, column] = blocks.kron(first, second)
        return Matrix(product, symmetric)

    def pack_blocks(self, shape: BlockIndex, copy_count: int) -> Matrix:
        """Merge blocks of shape ``(copy_count, 1, 1)`` into one of ``(copy_count, *shape)``."""
        if not self.stored or shape == (1, 1):
            return self
        entries = {index: blocks.to_array(block)[:, 0, 0] for index, block in self.items()}
        zero = jnp.zeros(copy_count)
        flat = [entries.get((i, j), zero) for i in range(shape[0]) for j in range(shape[1])]
        return Matrix({(0, 0): jnp.stack(flat, axis=1).reshape(copy_count, *shape)}, self.symmetric)

    def fill_blocks(self, rows: Sequence[int], columns: Sequence[int]) -> Matrix:
        """Return the same matrix with every block stored as a dense array."""
        dense_blocks: dict[BlockIndex, Block] = {}
        for i, height in enumerate(rows):
            for j, width in enumerate(columns):
                if (i, j) in self.stored:
                    dense_blocks[i, j] = blocks.expand_copies(self.stored[i, j])
                elif i <= j or not self.symmetric:
                    dense_blocks[i, j] = blocks.from_array(jnp.zeros((1, height, width)))
        return Matrix(dense_blocks, self.symmetric)

    def to_array(self, rows: Sequence[int], columns: Sequence[int]) -> Float[Array, "rows columns"]:
        dense_blocks = dict(self.fill_blocks(rows, columns).items())
        return jnp.block(
            [
                [blocks.to_array(dense_blocks[i, j])[0] for j in range(len(columns))]
                for i in range(len(rows))
            ]
        )

    def _get_blocks(self, upper_triangle_only: bool) -> dict[BlockIndex, Block]:
        return dict(self.stored.items() if upper_triangle_only else self.items())

    def _combine_blocks(self, other: Matrix, operation: Callable[..., Array]) -> Matrix:
        symmetric = self.symmetric and other.symmetric
        result, right = self._get_blocks(symmetric), other._get_blocks(symmetric)
        for index, block in right.items():
            if index in result:
                result[index] = operation(*blocks.align_layouts(result[index], block))
            else:
                result[index] = block if operation is operator.add else -blocks.get_values(block)
        return Matrix(result, symmetric)
