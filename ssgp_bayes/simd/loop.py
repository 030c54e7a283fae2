"""Compile a traced loop body to machine code, and call it from a JAX program."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from ssgp_bayes.simd import codegen
from ssgp_bayes.simd.batch_driver import generate_driver_source
from ssgp_bayes.simd.ffi import register_function
from ssgp_bayes.simd.graph import GraphSizeError
from ssgp_bayes.simd.interpreter import UnsupportedPrimitiveError
from ssgp_bayes.simd.machine_code import choose_width
from ssgp_bayes.simd.tracing import trace_loop

type BatchedLoop = Callable[[PyTree, PyTree, PyTree, Bool[Array, " batch"]], PyTree]


def compile_loop(
    body: Callable[[PyTree, PyTree, PyTree], PyTree],
    arguments: tuple[PyTree, PyTree, PyTree],
    is_batched: tuple[PyTree[bool], PyTree[bool]],
) -> BatchedLoop | None:
    """Compile the loop ``carry = body(parameters, carry, row)`` for a batch of parameter sets.

    Args:
        body: A traceable function of one member of the batch and one row.
        arguments: Examples of ``parameters``, ``carry`` and the stacked ``rows``, as the loop will
            receive them. Every leaf is float64, and every leaf of ``carry`` is batched.
        is_batched: Whether each leaf of ``parameters`` and of ``rows`` has a leading batch axis.

    Returns:
        A traceable function of ``(parameters, carry, rows, is_active)`` that returns the final
        carry. A member that is not active costs no time, and keeps its initial carry. The result is
        ``None`` if the body is too large or has an unsupported operation.
    """
    parameters, carry, rows = arguments
    parameter_flags, row_flags = map(jax.tree.leaves, is_batched)
    examples = (
        jax.tree.map(_drop_axes, parameters, is_batched[0]),
        jax.tree.map(lambda leaf: _drop_axes(leaf, 1), carry),
        jax.tree.map(lambda leaf, flag: _drop_axes(leaf, 1 + flag), rows, is_batched[1]),
    )
    try:
        graph, _ = trace_loop(lambda *x: (body(*x), None), examples, is_batched)
    except GraphSizeError, UnsupportedPrimitiveError:
        return None
    width = choose_width(len(graph.carry), max_register_count=4)
    source = codegen.generate_loop_source(graph, width)
    driver = generate_driver_source(graph, width)
    target = register_function(source.text + driver, "run_batch", (0, 1), 6, 6)

    def run_loop(parameters: PyTree, carry: PyTree, rows: PyTree, is_active: Array) -> PyTree:
        carry_leaves, structure = jax.tree.flatten(carry)
        batch_size, row_count = len(is_active), jax.tree.leaves(rows)[0].shape[int(row_flags[0])]
        if not row_count:
            return carry
        shapes = [
            (batch_size, len(graph.carry)),
            (row_count, source.table_column_count),
            (len(graph.lane_parameters), width),
            (row_count, len(graph.lane_row), width),
            *[(len(graph.carry), width)] * 2,
        ]
        result, *_ = jax.ffi.ffi_call(target, [jax.ShapeDtypeStruct(x, float) for x in shapes])(
            is_active,
            _pack_leaves(rows, row_flags, False, (row_count,)),
            _pack_leaves(parameters, parameter_flags, False, ()),
            _pack_leaves(parameters, parameter_flags, True, (batch_size,)),
            _pack_leaves(rows, row_flags, True, (batch_size, row_count)),
            _pack_leaves(carry_leaves, [True] * len(carry_leaves), True, (batch_size,)),
        )
        offsets = np.cumsum([leaf.size // batch_size for leaf in carry_leaves])[:-1]
        parts = zip(jnp.split(result, offsets, axis=1), carry_leaves, strict=True)
        return jax.tree.unflatten(structure, [part.reshape(leaf.shape) for part, leaf in parts])

    return run_loop


def _drop_axes(leaf: Any, axis_count: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape[int(axis_count) :], leaf.dtype)


def _pack_leaves(
    tree: PyTree, flags: list[bool], is_batched: bool, leading_shape: tuple[int, ...]
) -> Array:
    """Join the leaves whose flag equals ``is_batched``, flattened after ``leading_shape``."""
    parts = [
        leaf.reshape(*leading_shape, math.prod(leaf.shape[len(leading_shape) :]))
        for leaf, flag in zip(jax.tree.leaves(tree), flags, strict=True)
        if flag == is_batched
    ]
    return jnp.concatenate([jnp.zeros((*leading_shape, 0)), *parts], axis=-1)
