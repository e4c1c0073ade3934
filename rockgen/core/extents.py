"""Sizes and strides: integers, or expressions in the scalars that a launch gives.

The two mix, so a size is written once for static and dynamic shapes. What cannot be decided stays safe: `==` holds only
for the same expression, and an order comparison that the ranges do not settle raises.

IR and saved programs hold an extent in its plain form: an integer, a scalar's name, or (operator, left, right).
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping
from math import gcd
from typing import Any, NamedTuple, TypeAlias

from rockgen.core.dtypes import I32, I64, DType
from rockgen.core.expr import Expr

Extent: TypeAlias = Any  # An int or a Symbolic.
Plain: TypeAlias = "int | str | tuple[str, Plain, Plain]"

MAX_EXTENT = 2**30  # The sum of two indices then fits in 32 bits.


class Symbol(NamedTuple):
    """A scalar argument, with what the compiler may assume of it."""

    name: str
    low: int
    high: int
    typical: int  # The value to plan for.
    factor: int  # Divides every value.


class Symbolic(Expr):
    """An expression that the host evaluates at launch, with the range of its values."""

    __slots__ = ("factor", "high", "low", "typical")

    def __init__(self, op: str, dtype: DType, *args: Extent, value: Symbol | None = None) -> None:
        super().__init__(op, dtype, *args, value=value)
        if value is not None:
            _, self.low, self.high, self.typical, self.factor = value
            return
        apply, (left, right) = OPERATORS[op], args
        corners = [apply(a, b) for a in (lowest(left), highest(left)) for b in (lowest(right), highest(right))]
        self.low, self.high, self.typical = min(corners), max(corners), apply(typical(left), typical(right))
        self.factor = 1 if op.endswith("div") else common_factor(left, right)
        if op == "*":
            self.factor = common_factor(left) * common_factor(right)

    def __add__(self, other: Extent) -> Extent:
        return self if other == 0 else _combine("+", self, other)

    def __sub__(self, other: Extent) -> Extent:
        if self.op == "+" and self.args[1] == other:
            return self.args[0]
        return self if other == 0 else _combine("-", self, other)

    def __rsub__(self, other: int) -> Extent:
        return _combine("-", other, self)

    def __neg__(self) -> Extent:
        if self.op == "floordiv":  # -(-a // b) is how a division rounds up.
            dividend, divisor = self.args
            if isinstance(dividend, int):
                return _combine("ceildiv", -dividend, divisor)
            if dividend.op == "-" and dividend.args[0] == 0:
                return _combine("ceildiv", dividend.args[1], divisor)
        return 0 - self

    def __mul__(self, other: Extent) -> Extent:
        return self if other == 1 else _combine("*", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: Extent) -> Extent:
        return self if other == 1 else _combine("floordiv", self, other)

    def __rfloordiv__(self, other: int) -> Extent:
        return _combine("floordiv", other, self)

    def __mod__(self, other: int) -> Extent:
        return 0 if self.factor % other == 0 else self - self // other * other

    def __lt__(self, other: Extent) -> bool:
        return _is_below(self, other)

    def __gt__(self, other: Extent) -> bool:
        return _is_below(other, self)

    def __le__(self, other: Extent) -> bool:
        return not _is_below(other, self)

    def __ge__(self, other: Extent) -> bool:
        return not _is_below(self, other)

    def __repr__(self) -> str:
        if self.op == "symbol":
            return self.value.name
        left, right = self.args
        return f"{self.op}({left}, {right})" if self.op.isalpha() else f"({left} {self.op} {right})"


def symbol(
    name: str,
    dtype: DType = I32,
    low: int | None = None,
    high: int | None = None,
    typical: int | None = None,
    factor: int = 1,
) -> Symbolic:
    """By default it takes any value of its type. Of an f32 only the name matters."""
    limit = 1 << dtype.bits - 1
    low, high = -limit if low is None else low, limit - 1 if high is None else high
    return Symbolic("symbol", dtype, value=Symbol(name, low, high, low if typical is None else typical, factor))


def symbols_in(*extents: Extent) -> list[Symbolic]:
    nodes = (node for extent in extents if isinstance(extent, Symbolic) for node in extent.nodes())
    return list(dict.fromkeys(node for node in nodes if isinstance(node, Symbolic) and node.op == "symbol"))


def typical(extent: Extent) -> int:
    return extent.typical if isinstance(extent, Symbolic) else extent


def lowest(extent: Extent) -> int:
    return extent.low if isinstance(extent, Symbolic) else extent


def highest(extent: Extent) -> int:
    return extent.high if isinstance(extent, Symbolic) else extent


def common_factor(*extents: Extent) -> int:
    """The largest number known to divide them all."""
    return gcd(*(extent.factor if isinstance(extent, Symbolic) else extent for extent in extents))


def smallest(first: Extent, *others: Extent) -> Extent:
    for other in others:
        if highest(first) > lowest(other):
            first = other if highest(other) <= lowest(first) else _combine("min", first, other)
    return first


def largest(first: Extent, *others: Extent) -> Extent:
    for other in others:
        if lowest(first) < highest(other):
            first = other if lowest(other) >= highest(first) else _combine("max", first, other)
    return first


def one_if_below(left: Extent, right: Extent) -> Extent:
    """1 where left < right, else 0."""
    return smallest(largest(right - left, 0), 1)


def ceil_div(number: Extent, divisor: Extent) -> Extent:
    return -(-number // divisor)


def round_up(number: Extent, multiple: Extent) -> Extent:
    return ceil_div(number, multiple) * multiple


def power_factor(number: int, limit: int = 1 << 62) -> int:
    """The largest power of two, up to `limit`, that divides `number`."""
    return min(number & -number, limit) if number else limit


OPERATORS: dict[str, Callable[[Extent, Extent], Extent]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "floordiv": operator.floordiv,
    "ceildiv": ceil_div,
    "min": smallest,
    "max": largest,
}


def plain(extent: Extent) -> Plain:
    if not isinstance(extent, Symbolic):
        return extent
    return extent.value.name if extent.op == "symbol" else (extent.op, plain(extent.args[0]), plain(extent.args[1]))


def frozen(value: Any) -> Any:
    """Plain forms as JSON gives them, with tuples for its lists."""
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value


def evaluate(extent: Plain, scalars: Mapping[str, Extent]) -> Extent:
    """The value of a plain form. Where the scalars are symbols, this gives the expression back."""
    if isinstance(extent, tuple):
        name, left, right = extent
        return OPERATORS[name](evaluate(left, scalars), evaluate(right, scalars))
    return scalars[extent] if isinstance(extent, str) else extent


def is_plain(value: object, names: Collection[str]) -> bool:
    """Whether it is the plain form of an extent in these scalars."""
    match value:
        case (str(name), left, right):
            return name in OPERATORS and is_plain(left, names) and is_plain(right, names)
        case str():
            return value in names
    return type(value) is int


def _combine(name: str, left: Extent, right: Extent) -> Extent:
    if not isinstance(left, int | Symbolic) or not isinstance(right, int | Symbolic):
        return NotImplemented
    if name == "floordiv" and lowest(right) <= 0:
        raise ZeroDivisionError(f"the divisor {right} may not be positive")
    combined = Symbolic(name, I64, left, right)
    return combined.low if combined.low == combined.high else combined


def _is_below(left: Extent, right: Extent) -> bool:
    if highest(left) < lowest(right) or lowest(left) >= highest(right):
        return highest(left) < lowest(right)
    raise TypeError(f"whether {left} < {right} is known only at launch")
