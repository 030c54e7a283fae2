"""A compiled loop over NumPy arrays, with one parameter set in each lane and a per-row output.

The row count is an argument of the machine code, so one compilation serves every series and every
set of prediction times.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, PyTree

from ssgp_bayes.simd import codegen
from ssgp_bayes.simd.machine_code import compile_async
from ssgp_bayes.simd.tracing import trace_loop

type Lanes = Float[np.ndarray, "entries lanes"]
type LaneRows = Float[np.ndarray, "rows entries lanes"]


class SharedInputs(NamedTuple):
    """The parameters that all lanes share, and the values computed from them for each row."""

    parameters: Float[np.ndarray, " entries"]
    table: Float[np.ndarray, "rows columns"]


class LaneScan:
    """The machine code of ``carry, output = body(parameters, carry, row)``.

    The constructor takes the arguments of ``trace_loop``, and the number of lanes. The arguments of
    the methods are packed: the entries of a pytree's leaves are concatenated on one axis.
    """

    def __init__(
        self,
        body: Callable[[PyTree, PyTree, PyTree], tuple[PyTree, PyTree]],
        examples: tuple[PyTree, PyTree, PyTree],
        is_batched: tuple[PyTree[bool], PyTree[bool]],
        width: int,
    ) -> None:
        graph, self.output_shapes = trace_loop(body, examples, is_batched)
        source = codegen.generate_loop_source(graph, width)
        self.width, self.carry_size, self.output_size = width, len(graph.carry), len(graph.output)
        self._table_column_count = source.table_column_count
        self._future = compile_async(source.text)

    def tabulate(
        self, parameters: Float[np.ndarray, " entries"], rows: Float[np.ndarray, "rows entries"]
    ) -> SharedInputs:
        """Compute the values that depend only on the shared parameters and row entries."""
        parameters, rows = map(np.ascontiguousarray, (parameters, rows))
        table = np.empty((len(rows), self._table_column_count))
        with (code := self._future.result()).flush_subnormals():
            code.tabulate(len(rows), *(x.ctypes.data for x in (parameters, rows, table)))
        return SharedInputs(parameters, table)

    def run(
        self,
        shared: SharedInputs,
        parameters: Lanes,
        carry: Lanes,
        rows: LaneRows,
        outputs: LaneRows | None = None,
    ) -> Lanes:
        """Return the final carry, and fill ``outputs``, whose rows may have any stride.

        ``rows`` has the entries that differ between the lanes, for each row of ``shared.table``.
        """
        if not (row_count := len(shared.table)):
            return carry
        carries = np.array([carry, carry], order="C")
        stride = 0 if outputs is None else outputs.strides[0] // outputs.itemsize
        target = np.empty((self.output_size, self.width)) if outputs is None else outputs
        inputs = [np.ascontiguousarray(x) for x in (*shared, parameters, rows)]
        with (code := self._future.result()).flush_subnormals():
            code.run(row_count, stride, *(x.ctypes.data for x in (*inputs, *carries, target)))
        return carries[row_count % 2]


def pack_leaves(leaves: list[np.ndarray], leading_shape: tuple[int, ...]) -> np.ndarray:
    """Concatenate ``leaves``, broadcast to ``leading_shape`` and flattened after it."""
    parts = [np.empty((*leading_shape, 0))]
    for leaf in leaves:
        shape = leaf.shape[len(leading_shape) :]
        leaf = np.broadcast_to(leaf, leading_shape + shape)
        parts.append(leaf.reshape(*leading_shape, math.prod(shape)))
    return np.concatenate(parts, axis=-1)
