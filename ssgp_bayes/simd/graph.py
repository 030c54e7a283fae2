"""Scalar expression graphs, with constant folding and elimination of common subexpressions."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

type Operand = Node | float | bool

_CONSTANT_FOLDERS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "round": np.rint,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "and": np.logical_and,
    "or": np.logical_or,
}
_BOOLEAN_OPERATIONS = frozenset({"eq", "ne", "lt", "le", "and", "or"})
# The right operand that leaves the left one unchanged. `x * 0` is not folded: `x` may be NaN.
_IDENTITY_ELEMENTS = {"add": 0.0, "sub": 0.0, "mul": 1.0, "div": 1.0}


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """One float64 or boolean value.

    Attributes:
        index: The creation order, in which every node follows its operands.
        operation: ``"input"``, or an operation of ``ExpressionGraph.apply``.
        operands: The nodes and constants that the operation reads.
        dependencies: The union of the bit flags of the inputs that the value depends on.
        is_boolean: Whether the value is a condition.
    """

    index: int
    operation: str
    operands: tuple[Operand, ...]
    dependencies: int
    is_boolean: bool = False


class GraphSizeError(Exception):
    """A graph has reached its maximum number of nodes."""


class ExpressionGraph:
    """A factory of up to ``max_node_count`` nodes, which creates equal expressions only once."""

    def __init__(self, max_node_count: int) -> None:
        self._max_node_count = max_node_count
        self._nodes: dict[Any, Node] = {}

    def add_input(self, dependencies: int) -> Node:
        index = len(self._nodes)
        return self._nodes.setdefault(index, Node(index, "input", (), dependencies))

    def apply(self, operation: str, *operands: Operand) -> Operand:
        """Return the result of ``operation``, as a constant or an operand if it simplifies."""
        nodes = [operand for operand in operands if isinstance(operand, Node)]
        if operation == "select" and not isinstance(operands[0], Node):
            return operands[1] if operands[0] else operands[2]
        if not nodes:
            with np.errstate(all="ignore"):
                return np.asarray(_CONSTANT_FOLDERS[operation](*operands)).item()
        if operation in ("add", "mul"):
            operands = tuple(sorted(operands, key=lambda x: -getattr(x, "index", -1)))
        if operation in _IDENTITY_ELEMENTS and operands[1] == _IDENTITY_ELEMENTS[operation]:
            return operands[0]
        # The text of a constant distinguishes −0.0 from 0.0, and makes NaN equal to itself.
        key = operation, *(x if isinstance(x, Node) else repr(x) for x in operands)
        if key not in self._nodes:
            if len(self._nodes) >= self._max_node_count:
                raise GraphSizeError
            dependencies = 0
            for node in nodes:
                dependencies |= node.dependencies
            is_boolean = operation in _BOOLEAN_OPERATIONS or (
                operation == "select" and _is_boolean(operands[1])
            )
            self._nodes[key] = Node(len(self._nodes), operation, operands, dependencies, is_boolean)
        return self._nodes[key]


def _is_boolean(operand: Operand) -> bool:
    return operand.is_boolean if isinstance(operand, Node) else isinstance(operand, bool)


def collect_nodes(outputs: list[Operand]) -> list[Node]:
    """Return the nodes that ``outputs`` depend on, in creation order."""
    visited: set[Node] = set()
    pending = list(outputs)
    while pending:
        if isinstance(node := pending.pop(), Node) and node not in visited:
            visited.add(node)
            pending += node.operands
    return sorted(visited, key=lambda node: node.index)
