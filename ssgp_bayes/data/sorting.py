"""Sorting of rows by time. Concrete times are sorted once in NumPy, and only if unsorted."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, PyTree

from ssgp_bayes.data.arrays import FloatArray


class SortOrder(NamedTuple):
    """The permutation that sorts rows by time. If both fields are ``None``, they are sorted."""

    permutation: Int[np.ndarray, " n"] | None = None
    traced_times: FloatArray | None = None

    @classmethod
    def from_times(cls, times: FloatArray) -> SortOrder:
        """Return the sort order along the last axis of ``times``. Leading axes are batch axes."""
        if not isinstance(times, np.ndarray):
            return cls(traced_times=times)
        is_sorted = (times[..., 1:] >= times[..., :-1]).all()
        return cls() if is_sorted else cls(np.argsort(times, kind="stable"))

    def sort_rows(self, rows: PyTree) -> PyTree:
        """Sort each array in the pytree ``rows``. Scalars are returned unchanged."""
        if self.permutation is not None:
            return _permute_rows(rows, self.permutation)
        if (times := self.traced_times) is None:
            return rows
        # XLA's sort costs more than the filter, even on sorted input.
        leaves, structure = jax.tree.flatten(rows)
        arrays = [leaf if np.ndim(leaf) else None for leaf in leaves]
        sorted_arrays = jax.lax.cond(
            (times[1:] >= times[:-1]).all(),
            lambda arrays: arrays,
            lambda arrays: _permute_rows(arrays, jnp.argsort(times)),
            arrays,
        )
        return jax.tree.unflatten(
            structure,
            [old if new is None else new for old, new in zip(leaves, sorted_arrays, strict=True)],
        )


def apply_in_sorted_order(
    order: SortOrder, function: Callable[[PyTree], PyTree], rows: PyTree
) -> PyTree:
    """Apply ``function`` to the sorted ``rows``, and return its results in the original order."""
    if order.permutation is None and order.traced_times is None:
        return function(rows)
    row_count = next(len(leaf) for leaf in jax.tree.leaves(rows) if np.ndim(leaf))
    rows, original_indices = order.sort_rows((rows, np.arange(row_count)))
    return jax.tree.map(
        lambda leaf: jnp.empty_like(leaf).at[original_indices].set(leaf, unique_indices=True),
        function(rows),
    )


def _permute_rows(rows: PyTree, permutation: Int[np.ndarray | jax.Array, " n"]) -> PyTree:
    def permute_leaf(leaf: FloatArray) -> FloatArray:
        if not np.ndim(leaf):
            return leaf
        return (
            leaf[permutation]
            if isinstance(permutation, np.ndarray)
            else jnp.asarray(leaf)[permutation]
        )

    return jax.tree.map(permute_leaf, rows)
