"""Independent processes with one kernel structure: an array batch, or labelled series."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int, PyTree

from ssgp_bayes.data.arrays import FloatArray, is_traced, take_rows
from ssgp_bayes.data.labels import Labels
from ssgp_bayes.distributions.shapes import Shape, flatten_batch
from ssgp_bayes.distributions.validation import check_observed_rows
from ssgp_bayes.kernels.paths import update_kernel_parameters
from ssgp_bayes.kernels.truncated import get_truncated_leaves
from ssgp_bayes.solvers.problem import Problem


class MemberValues(NamedTuple):
    """The values that differ between members. Each array has a leading axis over the members."""

    parameters: dict[str, FloatArray]
    """Kernel parameters, by path."""
    noise: FloatArray | None
    rows: dict[str, FloatArray]
    """Columns, by their field name in ``Rows``."""

    def take(self, member_indices: int | Int[np.ndarray, " members"]) -> MemberValues:
        return jax.tree.map(lambda leaf: leaf[member_indices, ...], self)

    def substitute_into(self, problem: Problem) -> Problem:
        """Return ``problem`` with its values replaced by these, which must be of one member."""
        kernel = problem.kernel
        return problem._replace(
            kernel=update_kernel_parameters(kernel, self.parameters) if self.parameters else kernel,
            noise=problem.noise if self.noise is None else self.noise,
            rows=problem.rows._replace(**self.rows),
        )


def broadcast_members(tree: PyTree, shape: Shape, batch_shape: Shape) -> PyTree:
    """Broadcast the flat member axis of each leaf from ``shape`` to ``batch_shape``."""
    return jax.tree.map(
        lambda x: flatten_batch(x.reshape(shape + x.shape[1:]), shape, batch_shape), tree
    )


class ProblemBatch(NamedTuple):
    """A base problem and per-member values. An empty ``shape`` means one unbatched process."""

    base: Problem
    """The first member's problem. For labelled series, it has the rows of every series."""
    varying: MemberValues
    shape: Shape
    labels: Labels | None = None
    groups: list[Int[np.ndarray, " rows"]] | None = None
    """The row indices of each series, cached because ``labels.group_rows()`` sorts."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def get_member_problem(self, index: int) -> Problem:
        return self.varying.take(index).substitute_into(self._get_member_base(index))

    def _get_member_base(self, index: int) -> Problem:
        if self.groups is None:
            return self.base
        row_indices = self.groups[index]
        rows = jax.tree.map(lambda column: take_rows(column, row_indices), self.base.rows)
        return self.base._replace(rows=rows)

    def list_selection_problems(self) -> list[Problem]:
        """Return the problems that a solver selection must cover.

        The first is the longest member, with zero noise if any member has a noiseless row.
        """
        if not self.shape:
            return [self.base]
        longest = self.get_member_problem(
            int(np.argmax([*map(len, self.groups)])) if self.groups else 0
        )
        if self._has_noiseless_rows():
            zero = np.zeros(())
            longest = longest._replace(noise=zero, rows=longest.rows._replace(y_error=zero))
        if all(leaf.order for leaf in get_truncated_leaves(longest.kernel).values()):
            return [longest]
        # Traced values give no error bound, and slicing each member's would enlarge the program.
        parameters, noise, rows = self.varying
        concrete = self._replace(
            varying=MemberValues(
                _drop_traced_values(parameters),
                None if is_traced(noise) else noise,
                _drop_traced_values(rows),
            )
        )
        if self.groups is None and not jax.tree.leaves(concrete.varying):
            return [longest]
        if self.groups is not None:
            concrete_rows = jax.tree.map(_fill_nan_if_traced, self.base.rows)
            concrete = concrete._replace(base=self.base._replace(rows=concrete_rows))
        # Validating a new kernel takes milliseconds, so the members are sliced from a batched one.
        kernel = self.base.kernel
        batched_kernel = update_kernel_parameters(kernel, concrete.varying.parameters)
        leaves, structure = jax.tree.flatten(batched_kernel)
        is_batched = [
            np.ndim(x) > np.ndim(y) for x, y in zip(leaves, jax.tree.leaves(kernel), strict=True)
        ]
        without_parameters = concrete._replace(varying=concrete.varying._replace(parameters={}))

        def build_member_problem(index: int) -> Problem:
            member_leaves = [
                x[index, ...] if flag else x for x, flag in zip(leaves, is_batched, strict=True)
            ]
            return without_parameters.get_member_problem(index)._replace(
                kernel=jax.tree.unflatten(structure, member_leaves)
            )

        return [longest, *map(build_member_problem, range(self.size))]

    def _broadcast_to_rows(self, values: FloatArray) -> FloatArray:
        """Reshape or index one value per member so that it broadcasts against ``y``."""
        return values[:, None] if self.labels is None else values[self.labels.codes]

    def get_column(self, field: str) -> FloatArray:
        """Return ``field`` of ``Rows`` for all members, in a shape that broadcasts to ``y``'s."""
        values = self.varying.rows.get(field)
        if values is None:
            return getattr(self.base.rows, field)
        return self._broadcast_to_rows(values) if values.ndim == 1 else values

    def _compute_noise_scales(self) -> np.ndarray | None:
        """Return each row's total noise standard deviation, or ``None`` if it is traced."""
        noise = self.varying.noise
        if is_traced(noise, self.base.noise, self.base.rows.y_error):
            return None
        noise = self.base.noise if noise is None else self._broadcast_to_rows(noise)
        return np.asarray(np.hypot(noise, self.get_column("y_error")))

    def _has_noiseless_rows(self) -> bool:
        noise_scales = self._compute_noise_scales()
        return noise_scales is not None and bool((noise_scales == 0).any())

    def check_observed(self, observed: Bool[np.ndarray, "members n"]) -> None:
        """Apply ``check_observed_rows`` to every member.

        For labelled series and an unbatched process, ``observed`` has the shape ``(1, n)``.
        """
        if not self.shape:
            check_observed_rows(self.base.rows, self.base.noise, observed[0])
            return
        mean, y_error = (
            np.ones(()) if is_traced(values) else np.asarray(values)
            for values in map(self.get_column, ["mean", "y_error"])
        )
        x, noise_scales = self.varying.rows.get("x", self.base.rows.x), self._compute_noise_scales()
        # A nonzero noise skips the search for repeated times, which only noiseless rows need.
        noise = 0.0 if self._has_noiseless_rows() and not is_traced(x) else 1.0
        noise_scales = y_error if noise_scales is None else noise_scales
        if self.labels is not None:
            # Different series may have the same time.
            row_keys = x if noise else np.column_stack([self.labels.codes, x])
            check_observed_rows(
                self.base.rows._replace(x=row_keys, mean=mean, y_error=noise_scales),
                noise,
                observed[0],
            )
        elif not noise or np.isnan(mean).any() or np.isnan(noise_scales).any():
            mean, noise_scales = (
                np.broadcast_to(array, observed.shape) for array in (mean, noise_scales)
            )
            for index, member_observed in enumerate(observed):
                member_inputs = x[index] if "x" in self.varying.rows and not noise else x
                try:
                    check_observed_rows(
                        self.base.rows._replace(
                            x=member_inputs, mean=mean[index], y_error=noise_scales[index]
                        ),
                        noise,
                        member_observed,
                    )
                except ValueError as error:
                    raise ValueError(f"In member {index} of the batch, {error}") from None


def _drop_traced_values(values: dict[str, FloatArray]) -> dict[str, FloatArray]:
    return {name: array for name, array in values.items() if not is_traced(array)}


def _fill_nan_if_traced(values: FloatArray) -> FloatArray:
    return np.full(values.shape, np.nan) if is_traced(values) else values
