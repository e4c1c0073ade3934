"""Evaluates a score or a bound on a lane's values.

The math ops are expanded here, to f32's accuracy: upstream would call a device library that users may not have.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from torch_mlir import ir

from rockgen.core.dtypes import F32, F64, I32, I64
from rockgen.core.expr import INDICES, Expr
from rockgen.core.extents import Extent, lowest, smallest
from rockgen.dialect.conversion import scalar_op
from rockgen.passes.kernel.ir.control import update_if
from rockgen.passes.kernel.ir.pointers import Tensor
from rockgen.passes.kernel.ir.values import Val, absolute, call, clamp, constant, emit, fma, maximum, select
from rockgen.passes.kernel.isa.base import Isa

LOG2_E, LN_2 = math.log2(math.e), math.log(2)
_SMALLEST_NORMAL = 2.0**-126


def evaluate(isa: Isa, expression: Expr, leaves: Mapping[Expr, Val], inputs: Sequence[Val]) -> Val:
    def compute(node: Expr, args: list[Val]) -> Val:
        return inputs[node.value] if node.op == "input" else operate(isa, node, args)

    return expression.fold(leaves, compute)


def operate(isa: Isa, node: Expr, args: Sequence[Val]) -> Val:
    """One node that reads no input."""
    if node.op in _FLOAT_MATH:
        return _FLOAT_MATH[node.op](isa, *(value.to(F32) for value in args)).to(node.dtype)
    if node.op == "arith.divsi" and node.args[0] in INDICES and _is_positive(node.args[1]):
        return args[0] // args[1]  # An index is not negative, which LLVM cannot always tell.
    if node.op == "math.absi":
        return maximum(args[0], -args[0])
    if node.op == "math.ctlz":
        return emit("llvm.intr.ctlz", node.dtype, args[0], is_zero_poison=ir.BoolAttr.get(False))
    if node.op in _INTRINSICS:
        return call(_INTRINSICS[node.op], node.dtype, *args)
    return Val(scalar_op(node, [value.value for value in args]), node.dtype)


def look_up(table: Tensor, indices: Sequence[Val], wraps: bool) -> Val:
    return unless_empty(table, lambda: [table.read(*table_place(table, indices, wraps))])[0]


def table_place(table: Tensor, indices: Sequence[Val], wraps: bool) -> list[Val]:
    """The element that a look-up reads."""

    def inside(index: Val, extent: Extent) -> Val:
        size = constant(extent, index.dtype)
        if wraps:  # As an unsigned number, a negative one is past any size.
            index = emit("arith.minui", index.dtype, index, index + size)
            return emit("arith.minui", index.dtype, index, size - 1).to(I32)
        return clamp(index, 0, size - 1).to(I32)

    return list(map(inside, indices, table.operand.shape))


def unless_empty(table: Tensor, read: Callable[[], list[Val]]) -> list[Val]:
    """A look-up reads some element, but a part of a concatenation may have none, as the past of a prompt does."""
    if not (sizes := [size for size in table.operand.shape if lowest(size) <= 0]):
        return read()
    zeros = [constant(0, unused.dtype, unused.length) for unused in read()]
    return update_if(constant(smallest(*sizes), I64) > 0, zeros, read)


def _is_positive(node: Expr) -> bool:
    return node.op == "arith.constant" and node.value > 0


def _polynomial(x: Val, *coefficients: float) -> Val:
    """Highest power first."""
    total = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


def _with_sign_of(magnitude: Val, x: Val) -> Val:
    return (magnitude.bitcast(I32) | x.bitcast(I32) & -(2**31)).bitcast(F32)


def _exp(isa: Isa, x: Val) -> Val:
    return isa.exp2(x * LOG2_E)


def _log2(isa: Isa, x: Val) -> Val:
    """The instruction takes a subnormal for zero."""
    is_tiny = x < _SMALLEST_NORMAL
    return isa.log2(x * select(is_tiny, x.like(2.0**32), 1.0)) - select(is_tiny, x.like(32.0), 0.0)


def _power(isa: Isa, base: Val, exponent: Val) -> Val:
    """With the special cases of C's pow."""
    size = absolute(base)
    magnitude = select(exponent.equals(0) | size.equals(1), 1.0, isa.exp2(exponent * _log2(isa, size)))
    is_whole = call("floor", F32, exponent).equals(exponent)
    is_odd = is_whole & ~call("floor", F32, exponent * 0.5).equals(exponent * 0.5)
    is_complex = (base < 0) & (base > -math.inf) & ~is_whole
    return select(is_complex, math.nan, select(is_odd, _with_sign_of(magnitude, base), magnitude))


def tanh(isa: Isa, x: Val) -> Val:
    """The closed form loses its relative accuracy near zero, where a soft cap spends most of its time."""
    near_zero = x * _polynomial(x * x, -17 / 315, 2 / 15, -1 / 3, 1.0)
    elsewhere = fma(isa.reciprocal(isa.exp2(x * (2 * LOG2_E)) + 1), -2.0, 1.0)
    return select(absolute(x) < 0.25, near_zero, elsewhere)


def _erf(isa: Isa, x: Val) -> Val:
    """Abramowitz and Stegun 7.1.26, and the series near zero."""
    t = isa.reciprocal(fma(absolute(x), 0.3275911, 1.0))
    tail = t * _polynomial(t, 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592) * _exp(isa, -(x * x))
    near_zero = x * _polynomial(x * x, -1 / 42, 1 / 10, -1 / 3, 1.0) * (2 / math.sqrt(math.pi))
    return select(absolute(x) < 0.25, near_zero, _with_sign_of(1 - tail, x))


def _sine(x: Val, phase: float) -> Val:
    """sin(x + phase * pi). The argument is reduced in f64."""
    half_turns = fma(x.to(F64), 1 / math.pi, phase)
    nearest = call("roundeven", F64, half_turns)
    angle = ((half_turns - nearest) * math.pi).to(F32)
    series = angle * _polynomial(angle * angle, *((-1) ** n / math.factorial(2 * n + 1) for n in range(6, -1, -1)))
    return select(call("floor", F64, nearest * 0.5).equals(nearest * 0.5), series, -series)


_FLOAT_MATH: dict[str, Callable[..., Val]] = {
    "math.exp": _exp,
    "math.log": lambda isa, x: _log2(isa, x) * LN_2,
    "math.powf": _power,
    "math.sqrt": lambda isa, x: isa.approximate("sqrt", x),
    "math.rsqrt": lambda isa, x: isa.reciprocal(isa.approximate("sqrt", x)),
    "math.tanh": tanh,
    "math.erf": _erf,
    "math.sin": lambda _, x: _sine(x, 0.0),
    "math.cos": lambda _, x: _sine(x, 0.5),
}
_INTRINSICS = {
    "math.absf": "fabs",
    "math.ceil": "ceil",
    "math.floor": "floor",
    "math.roundeven": "roundeven",
    "arith.maxnumf": "maxnum",
    "arith.minnumf": "minnum",
}
