"""Emit the LLVM IR of one function, whose values are the nodes of an expression graph."""

import struct
from collections.abc import Callable, Mapping, Sequence

from ssgp_bayes.simd.graph import Node, Operand

_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_COMPARISONS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole"}
_INTRINSICS = {"sqrt": "sqrt", "floor": "floor", "abs": "fabs", "round": "rint"}
_MANTISSA_BIT_COUNT, _EXPONENT_BIAS = 52, 1023
# Adding this to a small nonnegative integer puts that integer in the low bits of the float.
_INTEGER_OFFSET = 2.0**_MANTISSA_BIT_COUNT


class FunctionBuilder:
    """The instructions of one function, whose values are vectors of ``width`` lanes."""

    def __init__(self, width: int) -> None:
        self.width, self.lines = width, list[str]()
        self.float_type, self._boolean_type, self._integer_type = (
            f"<{width} x {element}>" for element in ("double", "i1", "i64")
        )
        self.registers: dict[Node, str] = {}
        # A value in memory is loaded at its first use, which keeps its live range short.
        self.loaders: dict[Node, Callable[[], str]] = {}

    def emit(self, instruction: str) -> str:
        self.lines.append(f"%v{len(self.lines)} = {instruction}")
        return f"%v{len(self.lines) - 1}"

    def read(self, operand: Operand) -> str:
        if isinstance(operand, bool):
            return f"splat (i1 {int(operand)})"
        if not isinstance(operand, Node):
            return f"splat (double 0x{struct.pack('>d', operand).hex()})"
        if operand not in self.registers:
            value = self.loaders[operand]()
            if operand.is_boolean:
                value = self.emit(f"fcmp one {self.float_type} {value}, zeroinitializer")
            self.registers[operand] = value
        return self.registers[operand]

    def advance_pointer(self, pointer: str, float_count: int | str) -> str:
        return self.emit(f"getelementptr double, ptr {pointer}, i64 {float_count}")

    def bind_vectors(self, nodes: list[Node], pointer: str) -> None:
        """Make each of ``nodes`` load from the vector with its index at ``pointer``."""

        def load_vector(index: int) -> str:
            address = self.advance_pointer(pointer, index * self.width)
            return self.emit(f"load {self.float_type}, ptr {address}, align 8")

        self.loaders |= {x: lambda i=i: load_vector(i) for i, x in enumerate(nodes)}  # type: ignore[misc]

    def bind_scalars(self, nodes: list[Node], pointer: str) -> None:
        """Make each of ``nodes`` broadcast the scalar with its index at ``pointer``."""

        def load_scalar(index: int) -> str:
            scalar = self.emit(f"load <1 x double>, ptr {self.advance_pointer(pointer, index)}")
            return self.emit(
                f"shufflevector <1 x double> {scalar}, <1 x double> poison, "
                f"<{self.width} x i32> zeroinitializer"
            )

        self.loaders |= {x: lambda i=i: load_scalar(i) for i, x in enumerate(nodes)}  # type: ignore[misc]

    def store(self, operand: Operand, pointer: str, index: int) -> None:
        value, vector = self.read(operand), self.float_type
        if isinstance(operand, Node) and operand.is_boolean:
            value = self.emit(f"uitofp {self._boolean_type} {value} to {vector}")
        address = self.advance_pointer(pointer, index * self.width)
        self.lines.append(f"store {vector} {value}, ptr {address}, align 8")

    def compute_block(self, nodes: list[Node], outputs: Mapping[str, Sequence[Operand]]) -> None:
        """Compute ``nodes``, store each of ``outputs`` at its pointer, and clear the registers."""
        addresses: dict[Operand, list[tuple[str, int]]] = {}
        for pointer, operands in outputs.items():
            for index, output in enumerate(operands):
                addresses.setdefault(output, []).append((pointer, index))
        for node in nodes:
            self.registers[node] = self._compute_node(node)
            for pointer, index in addresses.pop(node, ()):
                self.store(node, pointer, index)
        for output, remaining_addresses in addresses.items():
            for pointer, index in remaining_addresses:
                self.store(output, pointer, index)
        self.registers = {}

    def _compute_node(self, node: Node) -> str:
        name, vector, boolean = node.operation, self.float_type, self._boolean_type
        values = list(map(self.read, node.operands))
        operands = ", ".join(values)
        if name in _ARITHMETIC:  # `contract` allows fused multiply-add, as XLA does.
            return self.emit(f"{_ARITHMETIC[name]} contract {vector} {operands}")
        if name in _COMPARISONS:
            return self.emit(f"fcmp {_COMPARISONS[name]} {vector} {operands}")
        if name in _INTRINSICS:
            function = f"@llvm.{_INTRINSICS[name]}.v{self.width}f64"
            return self.emit(f"call {vector} {function}({vector} {operands})")
        if name in ("and", "or"):
            return self.emit(f"{name} {boolean} {operands}")
        if name == "select":
            kind = boolean if node.is_boolean else vector
            return self.emit(
                f"select {boolean} {values[0]}, {kind} {values[1]}, {kind} {values[2]}"
            )
        return self._manipulate_bits(name, values[0])

    def _manipulate_bits(self, name: str, value: str) -> str:
        """Emit ``power_of_two`` of an integer, or a normal float's ``exponent`` or ``mantissa``."""
        vector, integer = self.float_type, self._integer_type
        offset = self.read(_INTEGER_OFFSET + _EXPONENT_BIAS)
        if name == "power_of_two":
            value = self.emit(f"fadd {vector} {value}, {offset}")
        steps = {
            "power_of_two": [("shl", _MANTISSA_BIT_COUNT)],
            "exponent": [("lshr", _MANTISSA_BIT_COUNT), ("or", _to_bits(_INTEGER_OFFSET))],
            "mantissa": [("and", 2**_MANTISSA_BIT_COUNT - 1), ("or", _to_bits(1.0))],
        }[name]
        bits = self.emit(f"bitcast {vector} {value} to {integer}")
        for instruction, constant in steps:
            bits = self.emit(f"{instruction} {integer} {bits}, splat (i64 {constant})")
        value = self.emit(f"bitcast {integer} {bits} to {vector}")
        return self.emit(f"fsub {vector} {value}, {offset}") if name == "exponent" else value

    def begin_row_loop(self) -> None:
        self.lines += ["br label %loop", "loop:", "%row = phi i64 [0, %0], [%next_row, %latch]"]

    def locate_row(self, pointer: str, floats_per_row: int | str) -> str:
        return self.advance_pointer(pointer, self.emit(f"mul i64 %row, {floats_per_row}"))

    def finish_function(self, name: str, integers: list[str], pointers: list[str]) -> str:
        """Close the loop over rows, and return the text of a function with these arguments."""
        arguments = [f"i64 %{x}" for x in ("row_count", *integers)]
        signature = ", ".join([*arguments, *(f"ptr noalias %{x}" for x in pointers)])
        latch = [
            "br label %latch",
            "latch:",
            "%next_row = add i64 %row, 1",
            "%has_next_row = icmp slt i64 %next_row, %row_count",
            "br i1 %has_next_row, label %loop, label %exit",
            "exit:",
            "ret void",
        ]
        return "\n".join([f"define void @{name}({signature}) {{", *self.lines, *latch, "}"])


def _to_bits(value: float) -> int:
    return int.from_bytes(struct.pack(">d", value))
