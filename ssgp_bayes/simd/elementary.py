"""``exp`` and ``log`` as arithmetic, since LLVM would call the C library once for each lane.

Both are accurate to a few units in the last place, and give IEEE results for 0, infinity and NaN.
"""

import math
from collections.abc import Sequence

import numpy as np

from ssgp_bayes.simd.graph import ExpressionGraph, Node, Operand

# The high part has 32 significant bits, so its product with an exponent is exact.
_LN2_HIGH = float.fromhex("0x1.62e42feep-1")
_LN2_LOW = float.fromhex("0x1.a39ef35793c76p-33")
# Beyond these arguments, exp is exactly 0 or infinity.
_MIN_EXP_ARGUMENT, _MAX_EXP_ARGUMENT = -746.0, 710.0
_EXP_COEFFICIENTS = [1 / math.factorial(k) for k in range(14)]
_ATANH_COEFFICIENTS = [2 / (2 * k + 1) for k in range(11)]


def build_exp(graph: ExpressionGraph, x: Operand) -> Operand:
    """Return ``2^k exp(r)``, where ``x = k log 2 + r`` and ``|r| ≤ log(2) / 2``."""
    if not isinstance(x, Node):
        with np.errstate(all="ignore"):
            return float(np.exp(x))
    apply = graph.apply
    x = apply("select", apply("lt", x, _MIN_EXP_ARGUMENT), _MIN_EXP_ARGUMENT, x)
    x = apply("select", apply("lt", _MAX_EXP_ARGUMENT, x), _MAX_EXP_ARGUMENT, x)
    exponent = apply("round", apply("mul", x, 1 / math.log(2)))
    for part in (_LN2_HIGH, _LN2_LOW):
        x = apply("sub", x, apply("mul", exponent, part))
    result = _build_polynomial(graph, _EXP_COEFFICIENTS, x)
    # Each half of the exponent is within the range of normal numbers.
    half = apply("floor", apply("mul", exponent, 0.5))
    for power in (half, apply("sub", exponent, half)):
        result = apply("mul", result, apply("power_of_two", power))
    return result


def build_log(graph: ExpressionGraph, x: Operand) -> Operand:
    """Return ``k log 2 + 2 atanh((m − 1) / (m + 1))``, where ``x = 2^k m`` and ``m`` is near 1."""
    if not isinstance(x, Node):
        with np.errstate(all="ignore"):
            return float(np.log(x))
    apply = graph.apply
    exponent, mantissa = apply("exponent", x), apply("mantissa", x)
    is_large = apply("lt", math.sqrt(2), mantissa)
    mantissa = apply("select", is_large, apply("mul", mantissa, 0.5), mantissa)
    exponent = apply("select", is_large, apply("add", exponent, 1.0), exponent)
    ratio = apply("div", apply("sub", mantissa, 1.0), apply("add", mantissa, 1.0))
    polynomial = _build_polynomial(graph, _ATANH_COEFFICIENTS, apply("mul", ratio, ratio))
    result = apply("add", apply("mul", exponent, math.log(2)), apply("mul", ratio, polynomial))
    result = apply("select", apply("lt", x, math.inf), result, x)
    at_nonpositive = apply("select", apply("eq", x, 0.0), -math.inf, math.nan)
    return apply("select", apply("le", x, 0.0), at_nonpositive, result)


def _build_polynomial(graph: ExpressionGraph, coefficients: Sequence[float], x: Operand) -> Operand:
    """Evaluate the odd and the even terms separately, which halves the latency."""
    apply = graph.apply

    def apply_horner(coefficients: Sequence[Operand], x: Operand) -> Operand:
        total = coefficients[-1]
        for coefficient in coefficients[-2::-1]:
            total = apply("add", apply("mul", total, x), coefficient)
        return total

    odd, even = (apply_horner(coefficients[first::2], apply("mul", x, x)) for first in (1, 2))
    return apply_horner([coefficients[0], odd, even], x)
