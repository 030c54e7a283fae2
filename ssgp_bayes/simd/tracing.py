"""Trace a loop body to the expression graph from which ``codegen`` generates its loop."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from ssgp_bayes.simd import codegen
from ssgp_bayes.simd.graph import ExpressionGraph, Node
from ssgp_bayes.simd.interpreter import UnsupportedPrimitiveError, interpret_jaxpr

# Compilation takes about a second for this many operations, and its time grows faster than that.
MAX_NODE_COUNT = 30_000


def trace_loop(
    body: Callable[..., tuple[PyTree, PyTree]],
    examples: tuple[PyTree, PyTree, PyTree],
    is_batched: tuple[PyTree[bool], PyTree[bool]],
) -> tuple[codegen.LoopGraph, PyTree]:
    """Return the graph of ``carry, output = body(parameters, carry, row)``, and the output's shape.

    Args:
        body: A traceable function of one lane and one row.
        examples: The shapes of ``parameters``, ``carry`` and ``row``, for one lane.
        is_batched: Whether each leaf of ``parameters`` and of ``row`` differs between the lanes.

    Raises:
        GraphSizeError: If ``body`` has too many operations.
        UnsupportedPrimitiveError: If ``body`` has an operation that cannot be compiled.
    """
    parameter_flags, row_flags = map(jax.tree.leaves, is_batched)
    graph, loop = ExpressionGraph(MAX_NODE_COUNT), codegen.LoopGraph([], [], [], [], [], [], [])
    recurrent_flags = codegen.LANE_FLAG | codegen.RECURRENT_FLAG

    def create_inputs(leaf: Any, nodes: list[Node], dependencies: int | None) -> np.ndarray:
        """Append a node for each entry of ``leaf``. With ``None``, each has a flag of its own."""
        if leaf.dtype != np.float64:
            raise UnsupportedPrimitiveError(f"an argument of dtype {leaf.dtype}")
        array = np.empty(leaf.shape, object)
        for index in np.ndindex(leaf.shape):
            own_flag = codegen.FIRST_SHARED_ROW_FLAG << len(nodes) if dependencies is None else 0
            array[index] = node = graph.add_input(dependencies or own_flag)
            nodes.append(node)
        return array

    parameter_leaves, carry_leaves, row_leaves = map(jax.tree.leaves, examples)
    inputs = []
    for leaf, has_lanes in zip(parameter_leaves, parameter_flags, strict=True):
        nodes = loop.lane_parameters if has_lanes else loop.shared_parameters
        inputs.append(create_inputs(leaf, nodes, codegen.LANE_FLAG if has_lanes else 0))
    inputs += [create_inputs(leaf, loop.carry, recurrent_flags) for leaf in carry_leaves]
    for leaf, has_lanes in zip(row_leaves, row_flags, strict=True):
        nodes = loop.lane_row if has_lanes else loop.shared_row
        inputs.append(create_inputs(leaf, nodes, recurrent_flags if has_lanes else None))
    if not loop.shared_row:
        raise UnsupportedPrimitiveError("rows with no shared value")
    jaxpr, (_, output_shapes) = jax.make_jaxpr(body, return_shape=True)(*examples)
    results = [x for array in interpret_jaxpr(graph, jaxpr, *inputs) for x in array.flat]
    loop.next_carry.extend(results[: len(loop.carry)])
    loop.output.extend(results[len(loop.carry) :])
    return loop, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, float), output_shapes)
