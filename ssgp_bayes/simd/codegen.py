"""Generate the LLVM IR of a loop over rows from the expression graph of its body.

Each node is computed as rarely as its dependencies allow:

===============================================  =============================================
Depends on                                       Computed
===============================================  =============================================
Shared parameters and shared row values          Once per row, into a table for all the lanes
Parameters                                       Once per vector of lanes
Parameters and the most used shared row value    When that value differs from the previous row's
Anything else                                    At every row
===============================================  =============================================

The third case is the transition matrix, which is constant on a regular grid.
"""

from collections import Counter
from typing import NamedTuple

from ssgp_bayes.simd.builder import FunctionBuilder
from ssgp_bayes.simd.graph import Node, Operand, collect_nodes

# The bit flags of an input's dependencies. Shared row value `i` has `FIRST_SHARED_ROW_FLAG << i`.
LANE_FLAG, RECURRENT_FLAG, FIRST_SHARED_ROW_FLAG = 1, 2, 4
_NAN_LITERAL = "0x7ff8000000000000"


class LoopGraph(NamedTuple):
    """The inputs of a loop body, and the values of its carry and its output after the body."""

    shared_parameters: list[Node]
    lane_parameters: list[Node]
    shared_row: list[Node]
    lane_row: list[Node]
    carry: list[Node]
    next_carry: list[Operand]
    output: list[Operand]


class LoopSource(NamedTuple):
    """The IR of the two functions below, whose pointers are to contiguous arrays of float64.

    ``tabulate(row_count, shared_parameters, shared_rows, table)`` fills ``table``, which has
    ``table_column_count`` values for each row.

    ``run(row_count, stride, shared_parameters, table, lane_parameters, lane_rows, carry,
    next_carry, outputs)`` loops over the rows for one vector of lanes, which are the last axis of
    the last five arrays. It swaps the two carries after each row. The rows of ``outputs`` are
    ``stride`` floats apart.
    """

    text: str
    table_column_count: int


def generate_loop_source(loop: LoopGraph, width: int) -> LoopSource:
    """Return the IR of ``loop``, for vectors of ``width`` lanes and at least one row."""
    results = loop.next_carry + loop.output
    nodes = collect_nodes(results)
    key_flag = _find_most_used_row_flag(nodes)
    tabulated, invariant, cached, recurrent = (list[Node]() for _ in range(4))
    for node in nodes:
        flags = node.dependencies
        if flags >= FIRST_SHARED_ROW_FLAG and not flags & (LANE_FLAG | RECURRENT_FLAG):
            tabulated.append(node)
        elif node.operation != "input":
            is_cached = flags == LANE_FLAG | key_flag
            (invariant if flags <= LANE_FLAG else cached if is_cached else recurrent).append(node)

    def select_used(candidates: list[Node], consumers: list[Node]) -> list[Node]:
        used = {x for node in consumers for x in node.operands}.union(results)
        return [node for node in candidates if node in used]

    keys = [node for node in loop.shared_row if node.dependencies == key_flag]
    table = list(dict.fromkeys(keys + select_used(tabulated, cached + recurrent)))
    invariant_outputs = select_used(invariant, cached + recurrent)
    cached_outputs = select_used(cached, recurrent)

    scalar = FunctionBuilder(1)
    scalar.bind_scalars(loop.shared_parameters, "%shared")
    scalar.begin_row_loop()
    scalar.bind_scalars(loop.shared_row, scalar.locate_row("%rows", len(loop.shared_row)))
    table_nodes = [node for node in collect_nodes([*table]) if node.operation != "input"]
    scalar.compute_block(table_nodes, {scalar.locate_row("%table", len(table)): table})

    vector = FunctionBuilder(width)
    vector.bind_scalars(loop.shared_parameters, "%shared")
    vector.bind_vectors(loop.lane_parameters, "%parameters")
    invariants, cache = (
        vector.emit(f"alloca {vector.float_type}, i64 {len(outputs) + 1}")
        for outputs in (invariant_outputs, cached_outputs)
    )
    vector.compute_block(invariant, {invariants: invariant_outputs})
    vector.bind_vectors(invariant_outputs, invariants)
    vector.begin_row_loop()
    vector.lines += [
        "%current = phi ptr [%carry, %0], [%next, %latch]",
        "%next = phi ptr [%next_carry, %0], [%current, %latch]",
        f"%previous_key = phi double [{_NAN_LITERAL}, %0], [%key, %latch]",
    ]
    table_row = vector.locate_row("%table", len(table))
    vector.bind_scalars(table, table_row)
    vector.lines += [
        f"%key = load double, ptr {table_row}",
        "%is_repeated = fcmp oeq double %key, %previous_key",
        "br i1 %is_repeated, label %body, label %refresh",
        "refresh:",
    ]
    vector.compute_block(cached, {cache: cached_outputs})
    vector.lines += ["br label %body", "body:"]
    vector.bind_vectors(cached_outputs, cache)
    vector.bind_vectors(loop.lane_row, vector.locate_row("%rows", len(loop.lane_row) * width))
    vector.bind_vectors(loop.carry, "%current")
    output_row = vector.locate_row("%outputs", "%stride")
    vector.compute_block(recurrent, {"%next": loop.next_carry, output_row: loop.output})

    functions = (
        scalar.finish_function("tabulate", [], ["shared", "rows", "table"]),
        vector.finish_function(
            "run",
            ["stride"],
            ["shared", "table", "parameters", "rows", "carry", "next_carry", "outputs"],
        ),
    )
    return LoopSource("\n".join(functions), len(table))


def _find_most_used_row_flag(nodes: list[Node]) -> int:
    """Return the flag of the shared row value that most nodes combine with parameters alone."""
    counts = Counter({FIRST_SHARED_ROW_FLAG: 0})
    for node in nodes:
        flag = node.dependencies ^ LANE_FLAG
        if flag >= FIRST_SHARED_ROW_FLAG and flag.bit_count() == 1:
            counts[flag] += 1
    return counts.most_common(1)[0][0]
