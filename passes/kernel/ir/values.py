"""SSA values with operators, so that kernel code reads like the algorithm.

Integer constants fold as the code is built. An extent is thus written once, whether it is static or an argument, and
what a static graph rules out is never emitted. A Symbolic becomes a parameter of the kernel, which the host computes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import reduce
from typing import Any

from torch_mlir import ir

from rockgen.core import dtypes
from rockgen.core.dtypes import F32, I1, I32, I64, DType
from rockgen.core.extents import Extent, Symbolic
from rockgen.passes.bits import LaneMap

_FLOAT_TYPES = {
    dtypes.F16: ir.F16Type,
    dtypes.BF16: ir.BF16Type,
    dtypes.F32: ir.F32Type,
    dtypes.F64: ir.F64Type,
    dtypes.F8_OCP: ir.Float8E4M3FNType,
    dtypes.F8_FNUZ: ir.Float8E4M3FNUZType,
    dtypes.F8_E5M2: ir.Float8E5M2Type,
}
# arith's predicate numbers: signed for integers, ordered for floats.
_INT_PREDICATES = {"eq": 0, "ne": 1, "lt": 2, "le": 3, "gt": 4, "ge": 5}
_FLOAT_PREDICATES = {"eq": 1, "gt": 2, "ge": 3, "lt": 4, "le": 5, "ne": 6}


# Gives the parameter that holds a Symbolic. kernel_frame sets it.
PARAMETER: ContextVar[Callable[[Symbolic, DType], ir.Value]] = ContextVar("parameter")


def ir_type(dtype: DType, length: int = 1) -> ir.Type:
    element = _FLOAT_TYPES[dtype].get() if dtype.is_float else ir.IntegerType.get_signless(dtype.bits)
    return element if length == 1 else ir.VectorType.get([length], element)


def int_attribute(number: int, dtype: DType = I32) -> ir.Attribute:
    return ir.IntegerAttr.get(ir_type(dtype), number)


def create(
    name: str,
    results: Sequence[ir.Type] = (),
    operands: Sequence[Any] = (),
    attributes: Mapping[str, ir.Attribute] | None = None,
    regions: int = 0,
) -> ir.Operation:
    values = [operand.value if isinstance(operand, Val) else operand for operand in operands]
    return ir.Operation.create(name, list(results), values, dict(attributes or {}), regions=regions).operation


def emit(name: str, dtype: DType, *operands: Any, length: int = 1, **attributes: ir.Attribute) -> Val:
    """Creates an op with one result."""
    return Val(create(name, [ir_type(dtype, length)], operands, attributes).result, dtype, length)


def intrinsic(name: str, result: ir.Type | None, *operands: Val | ir.Value) -> ir.Operation:
    attributes = {
        "intrin": ir.StringAttr.get(f"llvm.{name}"),
        "op_bundle_sizes": ir.DenseI32ArrayAttr.get([]),
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(operands), 0]),
    }
    return create("llvm.call_intrinsic", [] if result is None else [result], operands, attributes)


def call(name: str, dtype: DType, *operands: Val | ir.Value, length: int = 1) -> Val:
    return Val(intrinsic(name, ir_type(dtype, length), *operands).result, dtype, length)


class Val:
    """A scalar, or a vector of `length` elements. `known` is its value where that is a constant."""

    __slots__ = ("_value", "dtype", "known", "length")

    def __init__(self, value: ir.Value | None, dtype: DType, length: int = 1, known: Any = None) -> None:
        self._value, self.dtype, self.length, self.known = value, dtype, length, known

    @property
    def value(self) -> ir.Value:
        if self.known is None:
            return self._value
        # A constant is made where it is used, so that it dominates the use.
        element = ir_type(self.dtype)
        content = (ir.FloatAttr if self.dtype.is_float else ir.IntegerAttr).get(element, self.known)
        if self.length > 1:
            content = ir.DenseElementsAttr.get_splat(ir_type(self.dtype, self.length), content)
        return create("arith.constant", [content.type], attributes={"value": content}).result

    def __bool__(self) -> bool:
        raise TypeError("a kernel value has no truth at compile time: use .known, select or when")

    def like(self, other: Val | float) -> Val:
        """`other` with this value's type."""
        if not isinstance(other, Val):
            return constant(other, self.dtype, self.length)
        return other if other.length == self.length else vector([other] * self.length)

    def _binary(self, other: Val | float, names: tuple[str, str], fold: Callable[[Any, Any], Any], unit: Any) -> Val:
        """`names` are the integer and the float op, and `unit` is the right operand that changes nothing."""
        other = self.like(other)
        if self.known is not None and other.known is not None and not self.dtype.is_float:
            return self.like(fold(self.known, other.known))
        if other.known is not None and other.known == unit:
            return self
        return emit(f"arith.{names[self.dtype.is_float]}", self.dtype, self, other, length=self.length)

    def _commuting(self, other: Val | float, names: tuple[str, str], fold: Any, unit: Any, zero: Any = None) -> Val:
        """`zero` is the integer operand that decides the result alone."""
        left, right = (self.like(other), self) if self.known is not None else (self, self.like(other))
        if zero is not None and right.known == zero and not self.dtype.is_float:
            return right
        return left._binary(right, names, fold, unit)

    def __add__(self, other: Val | float) -> Val:
        return self._commuting(other, ("addi", "addf"), operator.add, 0)

    def __mul__(self, other: Val | float) -> Val:
        return self._commuting(other, ("muli", "mulf"), operator.mul, 1, zero=0)

    def __and__(self, other: Val | int) -> Val:
        return self._commuting(other, ("andi", ""), operator.and_, True if self.dtype == I1 else -1, zero=0)

    def __or__(self, other: Val | int) -> Val:
        return self._commuting(other, ("ori", ""), operator.or_, 0, zero=True if self.dtype == I1 else -1)

    def __xor__(self, other: Val | int) -> Val:
        return self._commuting(other, ("xori", ""), operator.xor, 0)

    __radd__, __rmul__, __rand__ = __add__, __mul__, __and__

    def __sub__(self, other: Val | float) -> Val:
        return self._binary(other, ("subi", "subf"), operator.sub, 0)

    def __rsub__(self, other: float) -> Val:
        return self.like(other) - self

    def __neg__(self) -> Val:
        return emit("arith.negf", self.dtype, self, length=self.length) if self.dtype.is_float else 0 - self

    def __invert__(self) -> Val:
        return self ^ (True if self.dtype == I1 else -1)

    def __floordiv__(self, other: Val | int) -> Val:
        """For indices: neither side may be negative. The same holds for % and >>."""
        return self._binary(other, ("divui", ""), operator.floordiv, 1)

    def __mod__(self, other: Val | int) -> Val:
        return self.like(0) if self.like(other).known == 1 else self._binary(other, ("remui", ""), operator.mod, None)

    def __lshift__(self, other: Val | int) -> Val:
        return self._binary(other, ("shli", ""), operator.lshift, 0)

    def __rshift__(self, other: Val | int) -> Val:
        return self._binary(other, ("shrui", ""), operator.rshift, 0)

    def _compare(self, predicate: str, other: Val | float) -> Val:
        other = self.like(other)
        if self.known is not None and other.known is not None:
            return constant(getattr(operator, predicate)(self.known, other.known), I1)
        name, numbers = ("cmpf", _FLOAT_PREDICATES) if self.dtype.is_float else ("cmpi", _INT_PREDICATES)
        return emit(f"arith.{name}", I1, self, other, predicate=int_attribute(numbers[predicate], I64))

    def __lt__(self, other: Val | float) -> Val:
        return self._compare("lt", other)

    def __le__(self, other: Val | float) -> Val:
        return self._compare("le", other)

    def __gt__(self, other: Val | float) -> Val:
        return self._compare("gt", other)

    def __ge__(self, other: Val | float) -> Val:
        return self._compare("ge", other)

    def equals(self, other: Val | float) -> Val:
        return self._compare("eq", other)

    def __getitem__(self, index: int) -> Val:
        if self.length == 1:
            return self
        if self.known is not None:
            return constant(self.known, self.dtype)
        return emit("vector.extract", self.dtype, self, static_position=ir.DenseI64ArrayAttr.get([index]))

    def elements(self) -> list[Val]:
        return [self[index] for index in range(self.length)]

    def to(self, dtype: DType, signed: bool = True) -> Val:
        """Converts by value. Floats round to nearest even, and toward zero on the way to an integer."""
        source = self.dtype
        if dtype == source:
            return self
        if self.known is not None and not source.is_float:
            return constant(self.known, dtype, self.length)
        if source.is_float and dtype.is_float:
            if source.bits == dtype.bits:
                return self.to(F32).to(dtype)
            name = "extf" if dtype.bits > source.bits else "truncf"
        elif source.is_float or dtype.is_float:
            name = "fptosi" if source.is_float else "sitofp"
        else:
            name = "trunci" if dtype.bits < source.bits else "extsi" if signed else "extui"
        return emit(f"arith.{name}", dtype, self, length=self.length)

    def bitcast(self, dtype: DType) -> Val:
        """The same bits as another type, in as many elements as they make."""
        if dtype == self.dtype:
            return self
        length = self.length * self.dtype.bits // dtype.bits
        return emit("llvm.bitcast", dtype, self, length=length)


def constant(number: float | Extent, dtype: DType = I32, length: int = 1) -> Val:
    if isinstance(number, Symbolic):
        return vector([Val(PARAMETER.get()(number, dtype), dtype)] * length)
    if dtype.is_float:
        return Val(None, dtype, length, float(number))
    if dtype == I1:
        return Val(None, dtype, length, bool(number))
    half = 1 << dtype.bits - 1
    return Val(None, dtype, length, (int(number) + half) % (2 * half) - half)


TRUE, FALSE = constant(True, I1), constant(False, I1)


def index(value: Val | int) -> Val:
    return value if isinstance(value, Val) else constant(value)


def vector(elements: Sequence[Val]) -> Val:
    first = elements[0]
    if len(elements) == 1:
        return first
    if first.known is not None and all(element.known == first.known for element in elements):
        return constant(first.known, first.dtype, len(elements))
    return emit("vector.from_elements", first.dtype, *elements, length=len(elements))


def select(condition: Val, chosen: Val | float, otherwise: Val | float) -> Val:
    model = chosen if isinstance(chosen, Val) else otherwise if isinstance(otherwise, Val) else constant(0)
    chosen, otherwise = model.like(chosen), model.like(otherwise)
    if condition.known is not None:
        return chosen if condition.known else otherwise
    return emit("arith.select", model.dtype, condition, chosen, otherwise, length=model.length)


def minimum(first: Val, *others: Val | int) -> Val:
    return reduce(lambda left, right: left._commuting(right, ("minsi", ""), min, None), others, first)


def maximum(first: Val, *others: Val | int) -> Val:
    return reduce(lambda left, right: left._commuting(right, ("maxsi", ""), max, None), others, first)


def clamp(value: Val, low: Val | int, high: Val | int) -> Val:
    return minimum(maximum(value, low), high)


def divide_up(value: Val, divisor: Val | int) -> Val:
    return (value + (divisor - 1)) // divisor


def float_maximum(left: Val, right: Val) -> Val:
    """Ignores a NaN, as the hardware does. The flag spares the instructions that would quiet one first."""
    return emit("llvm.intr.maxnum", F32, left, right, fastmathFlags=ir.Attribute.parse("#llvm.fastmath<nnan>"))


def absolute(value: Val) -> Val:
    return call("fabs", value.dtype, value)


def fma(value: Val, factor: Val | float, addend: Val | float) -> Val:
    return call("fma", value.dtype, value, value.like(factor), value.like(addend), length=value.length)


def lane_index(lanes: LaneMap, thread: Val) -> Val:
    """Evaluates a lane map, with one mask and shift for all bits that move by the same distance."""
    masks: dict[int, int] = {}
    for source, image in enumerate(lanes):
        for destination in range(image.bit_length()):
            if image >> destination & 1:
                masks[destination - source] = masks.get(destination - source, 0) | 1 << source
    parts = [(thread & mask) << shift if shift >= 0 else (thread & mask) >> -shift for shift, mask in masks.items()]
    return reduce(operator.xor, parts, constant(0))


def unravel(number: Val, extents: Sequence[Extent]) -> list[Val]:
    """The digits of a number, fastest first."""
    digits = []
    for extent in extents:
        digits.append(number % extent)
        number //= extent
    return digits


def struct_type(dtypes: Sequence[DType]) -> ir.Type:
    """For an instruction's results. One alone needs no struct."""
    return ir_type(dtypes[0]) if len(dtypes) == 1 else ir.Type.parse(f"!llvm.struct<({', '.join(map(str, dtypes))})>")


def unpack(value: ir.Value, dtypes: Sequence[DType]) -> list[Val]:
    """The parts of a value of struct_type."""
    if len(dtypes) == 1:
        return [Val(value, dtypes[0])]
    positions = (ir.DenseI64ArrayAttr.get([at]) for at in range(len(dtypes)))
    return [emit("llvm.extractvalue", dtype, value, position=at) for dtype, at in zip(dtypes, positions, strict=True)]


def call_many(name: str, dtypes: Sequence[DType], *operands: Val | ir.Value) -> list[Val]:
    """An intrinsic with several results."""
    return unpack(intrinsic(name, struct_type(dtypes), *operands).result, dtypes)
