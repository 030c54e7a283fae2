"""A ``lax.scan`` over several independent sequences, with one in each SIMD lane."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jaxtyping import Array, Float, PyTree

from ssgp_bayes.simd import codegen
from ssgp_bayes.simd.builder import FunctionBuilder
from ssgp_bayes.simd.ffi import register_function
from ssgp_bayes.simd.graph import ExpressionGraph, Node, Operand, collect_nodes
from ssgp_bayes.simd.interpreter import UnsupportedPrimitiveError, interpret_jaxpr
from ssgp_bayes.simd.tracing import MAX_NODE_COUNT

type LaneCarry = Float[Array, "entries lanes"]
type LaneRows = PyTree[Float[Array, "n ... lanes"]]


class _ScanGraph(NamedTuple):
    """The entries of a loop body's inputs and outputs, with one list for each array."""

    parameters: list[list[Node]]
    carry: list[Node]
    row: list[list[Node]]
    next_carry: list[Operand]
    outputs: list[list[Operand]]


def scan_lanes(
    body: Callable[[Array, PyTree], tuple[Array, PyTree]],
    carry: LaneCarry,
    rows: LaneRows,
    reverse: bool = False,
) -> tuple[LaneCarry, LaneRows]:
    """Compute ``lax.scan(body, carry, rows, reverse=reverse)`` for each index of the last axis.

    The values that ``body`` closes over are shared by the lanes. The result is not differentiable.

    Raises:
        GraphSizeError: If ``body`` has too many operations.
        UnsupportedPrimitiveError: If ``body`` has an operation that cannot be compiled.
    """
    row_leaves = jax.tree.leaves(rows)
    row_count, lane_count = len(row_leaves[0]), carry.shape[-1]
    closed, (_, output_shapes) = jax.make_jaxpr(body, return_shape=True)(
        jax.ShapeDtypeStruct(carry.shape[:-1], carry.dtype),
        jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:-1], leaf.dtype), rows),
    )
    parameters = [value for value in closed.consts if isinstance(value, jax.core.Tracer)]
    result_shapes = [carry.shape]
    result_shapes += [(row_count, *x.shape, lane_count) for x in jax.tree.leaves(output_shapes)]
    source = _generate_source(_build_graph(closed), lane_count, reverse)
    count = len(parameters) + 1 + len(row_leaves)
    target = register_function(source, "run", (count - 1,), count, len(result_shapes))
    call = jax.ffi.ffi_call(target, [jax.ShapeDtypeStruct(x, np.float64) for x in result_shapes])

    def process_row(carry: Array, row: list[Array]) -> tuple[Array, list[Array]]:
        carry, *outputs = jax.vmap(core.jaxpr_as_fun(closed), -1, -1)(carry, *row)
        return carry, outputs

    def run_machine_code() -> tuple[Array, list[Array]]:
        final_carry, *outputs = call(*parameters, carry, *row_leaves)
        return final_carry, outputs

    final_carry, outputs = jax.lax.platform_dependent(
        cpu=run_machine_code,
        default=lambda: jax.lax.scan(process_row, carry, row_leaves, reverse=reverse),
    )
    return final_carry, jax.tree.unflatten(jax.tree.structure(output_shapes), outputs)


def _build_graph(closed: Any) -> _ScanGraph:
    graph = ExpressionGraph(MAX_NODE_COUNT)

    def create_inputs(value: Any, dependencies: int) -> np.ndarray:
        if value.dtype != np.float64:
            raise UnsupportedPrimitiveError(f"an argument of dtype {value.dtype}")
        nodes = [graph.add_input(dependencies) for _ in range(math.prod(value.shape))]
        return np.array(nodes, object).reshape(value.shape)

    parameters = {
        index: create_inputs(value, 0)
        for index, value in enumerate(closed.consts)
        if isinstance(value, jax.core.Tracer)
    }
    constants = [parameters.get(index, value) for index, value in enumerate(closed.consts)]
    inputs = [create_inputs(value, codegen.RECURRENT_FLAG) for value in closed.in_avals]
    outputs = interpret_jaxpr(graph, closed.replace(consts=constants), *inputs)
    parameter_nodes, (carry, *row), (next_carry, *output_nodes) = (
        [list(array.flat) for array in arrays] for arrays in (parameters.values(), inputs, outputs)
    )
    return _ScanGraph(parameter_nodes, carry, row, next_carry, output_nodes)


def _generate_source(loop: _ScanGraph, width: int, reverse: bool) -> str:
    """Return the IR of ``run(row_count, *parameters, carry, *rows, final_carry, *outputs)``."""
    parameter_names, row_names, output_names = (
        [f"{prefix}{index}" for index in range(len(arrays))]
        for prefix, arrays in (("shared", loop.parameters), ("in", loop.row), ("out", loop.outputs))
    )
    results = loop.next_carry + [operand for output in loop.outputs for operand in output]
    nodes = [node for node in collect_nodes(results) if node.operation != "input"]
    invariant = [node for node in nodes if not node.dependencies]
    recurrent = [node for node in nodes if node.dependencies]

    builder = FunctionBuilder(width)
    invariants, first, second = (
        builder.emit(f"alloca {builder.float_type}, i64 {len(values) + 1}")
        for values in (invariant, loop.carry, loop.carry)
    )
    for name, parameter in zip(parameter_names, loop.parameters, strict=True):
        builder.bind_scalars(parameter, f"%{name}")
    builder.compute_block(invariant, {invariants: invariant})
    builder.bind_vectors(invariant, invariants)
    builder.bind_vectors(loop.carry, "%carry")
    builder.compute_block([], {first: loop.carry})

    builder.begin_row_loop()
    builder.lines += [
        f"%current = phi ptr [{first}, %0], [%next, %latch]",
        f"%next = phi ptr [{second}, %0], [%current, %latch]",
    ]
    index = "%row"
    if reverse:
        index = builder.emit(f"sub i64 {builder.emit('sub i64 %row_count, 1')}, %row")

    def locate_row(name: str, entry_count: int) -> str:
        offset = builder.emit(f"mul i64 {index}, {entry_count * width}")
        return builder.advance_pointer(f"%{name}", offset)

    builder.bind_vectors(loop.carry, "%current")
    for name, row in zip(row_names, loop.row, strict=True):
        builder.bind_vectors(row, locate_row(name, len(row)))
    named_outputs = zip(output_names, loop.outputs, strict=True)
    outputs = {locate_row(name, len(output)): output for name, output in named_outputs}
    builder.compute_block(recurrent, {"%next": loop.next_carry} | outputs)

    builder.lines += [
        "%successor = add i64 %row, 1",
        "%is_last = icmp eq i64 %successor, %row_count",
        "br i1 %is_last, label %finish, label %latch",
        "finish:",
    ]
    builder.bind_vectors(loop.carry, "%next")
    builder.compute_block([], {"%final_carry": loop.carry})
    pointers = [*parameter_names, "carry", *row_names, "final_carry", *output_names]
    return builder.finish_function("run", [], pointers)
