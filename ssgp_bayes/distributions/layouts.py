"""Array layouts that apply a ``BatchOperation`` to members of equal or of different lengths."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, PyTree

from ssgp_bayes.data.arrays import FloatArray
from ssgp_bayes.data.sorting import SortOrder
from ssgp_bayes.distributions.operations import BatchOperation
from ssgp_bayes.distributions.problem_batch import MemberValues, ProblemBatch, broadcast_members
from ssgp_bayes.distributions.shapes import Shape
from ssgp_bayes.kernels.truncated import set_truncation_orders
from ssgp_bayes.solvers.batching import (
    Bucket,
    compute_flat_row_indices,
    concatenate_in_row_order,
    concatenate_in_series_order,
    make_buckets,
    map_batch,
)
from ssgp_bayes.solvers.problem import Problem
from ssgp_bayes.solvers.selection import SolverSelection


class UniformBatch(eqx.Module):
    """Members with equal row counts. An empty ``shape`` means one unbatched process."""

    base: Problem
    varying: MemberValues
    order: SortOrder
    """The sort order of the rows. It has a member axis unless the members share their times."""
    shape: Shape = eqx.field(static=True)

    @classmethod
    def from_problem(
        cls, base: Problem, varying: MemberValues, shape: Shape, should_sort: bool
    ) -> UniformBatch:
        order = (
            SortOrder.from_times(varying.rows.get("x", base.rows.x)) if should_sort else SortOrder()
        )
        return cls(base, varying, order, shape)

    @property
    def shares_times(self) -> bool:
        return "x" not in self.varying.rows

    def expand(self, shape: Shape) -> UniformBatch:
        if shape == self.shape:
            return self
        order = (
            self.order if self.shares_times else broadcast_members(self.order, self.shape, shape)
        )
        return UniformBatch(
            self.base, broadcast_members(self.varying, self.shape, shape), order, shape
        )

    def apply(
        self, operation: BatchOperation, y: FloatArray | None = None, member_input: PyTree = None
    ) -> PyTree:
        """Apply ``operation`` to each member. The result's leading axes are ``shape``.

        ``y`` and ``member_input`` have one flat leading axis over the members.
        """
        if not self.shape:
            return operation(
                self.base, self.order, *jax.tree.map(lambda x: x[0], (y, member_input))
            )
        results = _apply_to_members(self, operation, y, member_input)
        return jax.tree.map(lambda x: x.reshape(self.shape + x.shape[1:]), results)


@jax.jit
def _apply_to_members(
    batch: UniformBatch, operation: BatchOperation, y: FloatArray | None, member_input: PyTree
) -> PyTree:
    def apply_to_member(member: tuple[MemberValues, SortOrder | None, Any, PyTree, Any]) -> PyTree:
        varying, order, y, member_input, _ = member
        return operation(varying.substitute_into(batch.base), order or batch.order, y, member_input)

    order = None if batch.shares_times else batch.order
    # The indices determine the loop's length if no other value varies between members.
    members = batch.varying, order, y, member_input, np.arange(np.prod(batch.shape))
    return map_batch(
        jax.checkpoint(apply_to_member) if operation.needs_checkpoint else apply_to_member, members
    )


class RaggedBatch(NamedTuple):
    """Labelled series of different lengths, as one ``UniformBatch`` per bucket."""

    buckets: tuple[Bucket, ...]
    batches: tuple[UniformBatch, ...]
    flat_row_indices: Int[np.ndarray, " n"]
    """Index of each original row in the flattened concatenation of the buckets."""

    @property
    def base(self) -> Problem:
        return self.batches[0].base

    @property
    def shape(self) -> Shape:
        return (sum(len(bucket.series_indices) for bucket in self.buckets),)

    def apply(
        self, operation: BatchOperation, y: FloatArray | None = None, member_input: PyTree = None
    ) -> PyTree:
        """Apply ``operation`` to each series. ``y`` has shape ``(n,)``.

        The result's leading axis is over the original rows if ``operation.is_per_row``, and
        otherwise over the series.
        """
        results = [
            batch.apply(
                operation,
                None if y is None else _gather_rows(y, bucket.row_indices) + bucket.nan_padding,
                jax.tree.map(partial(_gather_rows, indices=bucket.series_indices), member_input),
            )
            for bucket, batch in zip(self.buckets, self.batches, strict=True)
        ]
        if operation.is_per_row:
            return concatenate_in_row_order(self.flat_row_indices, results)
        series_indices = [bucket.series_indices for bucket in self.buckets]
        return concatenate_in_series_order(series_indices, results)


def _gather_rows(values: FloatArray, indices: Int[Any, "..."]) -> FloatArray:
    if isinstance(values, np.ndarray) and isinstance(indices, np.ndarray):
        return values[indices]
    return (
        jnp.asarray(values).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
    )


def build_layout(members: ProblemBatch, selection: SolverSelection) -> UniformBatch | RaggedBatch:
    """Apply the selected truncation orders to ``members``, and arrange them for the solver."""
    base, groups, should_sort = members.base, members.groups, selection.solver.needs_sorted_rows
    should_sort &= not base.has_shifted_rows  # A CoordinateSolver sorts them itself.
    base = base._replace(kernel=set_truncation_orders(base.kernel, selection.orders))
    if groups is None:
        return UniformBatch.from_problem(base, members.varying, members.shape, should_sort)
    if should_sort and isinstance(x := base.rows.x, np.ndarray):
        groups = [rows[np.argsort(x[rows], kind="stable")] for rows in groups]
    buckets = make_buckets(groups, is_dense=selection.is_dense)
    columns = {field: x for field, x in base.rows._asdict().items() if np.ndim(x)}

    def build_bucket_batch(bucket: Bucket) -> UniformBatch:
        varying = members.varying.take(bucket.series_indices)
        bucket_columns = {
            field: _gather_rows(values, bucket.row_indices) for field, values in columns.items()
        }
        # The base keeps one row, so that the full columns are not passed to every bucket.
        rows = base.rows._replace(**{field: values[:1] for field, values in columns.items()})
        varying = varying._replace(rows=varying.rows | bucket_columns)
        return UniformBatch.from_problem(
            base._replace(rows=rows), varying, (len(bucket.series_indices),), should_sort
        )

    batches = tuple(map(build_bucket_batch, buckets))
    return RaggedBatch(buckets, batches, compute_flat_row_indices(buckets))
