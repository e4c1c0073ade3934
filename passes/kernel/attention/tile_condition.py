"""Whether a mask's condition holds somewhere in a tile, and whether it fails somewhere.

A lane takes a few keys, and evaluates the condition for all of the tile's rows at once, in interval arithmetic. That
settles nearly every tile of a regular mask. In the others the wave goes over the rows until it has seen both outcomes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_, or_

from rockgen.core.dtypes import I1, I32, I64, INT32_MAX, INT32_MIN, DType
from rockgen.core.expr import Expr
from rockgen.core.extents import ceil_div, highest
from rockgen.core.narrowing import limits
from rockgen.core.spec import Score
from rockgen.passes.kernel.attention.tile_expression import Follows, Scope, TileExpression
from rockgen.passes.kernel.attention.work import Row
from rockgen.passes.kernel.ir.control import repeat, update_if
from rockgen.passes.kernel.ir.values import FALSE, TRUE, Val, clamp, constant, emit, maximum, minimum, select
from rockgen.passes.kernel.isa.frame import Frame

_ROWS_AT_ONCE = 4  # So that their loads overlap.


@dataclass(frozen=True)
class Interval:
    """All values of an integer, in i64. Of a condition, `low` is whether it must hold, and `high` whether it may."""

    low: Val
    high: Val

    @classmethod
    def of(cls, value: Val) -> Interval:
        return cls(*[value if value.dtype == I1 else value.to(I64)] * 2)

    @classmethod
    def whole(cls, dtype: DType) -> Interval:
        return cls(FALSE, TRUE) if dtype == I1 else cls(*(constant(end, I64) for end in limits(dtype)))

    def __invert__(self) -> Interval:
        return Interval(~self.high, ~self.low)

    def fits(self, dtype: DType) -> Val:
        low, high = limits(dtype)
        return (self.low >= low) & (self.high <= high)

    def where(self, condition: Val, otherwise: Interval) -> Interval:
        return Interval(select(condition, self.low, otherwise.low), select(condition, self.high, otherwise.high))


class TileCondition:
    """Of one query tile. All lanes of a wave use it together."""

    def __init__(
        self,
        frame: Frame,
        scope: Scope,
        condition: Score,
        row_at: Callable[[Val | int], Row],
        rows: int,
        heads: int = 1,
    ) -> None:
        """`row_at` finds each of the tile's `rows`, in which so many `heads` take turns."""
        self._isa, self._key_count, self._row_at, self._rows = frame.isa, scope.attention.key_count, row_at, rows
        self._expression = expression = TileExpression(frame, scope, [], condition)
        # Where the heads agree, one of the rows that are packed together stands for all.
        self._row_step = 1 if highest(condition.follows_heads) else heads
        self._row_count = ceil_div(rows - 1, self._row_step) + 1
        self._fixed = self._values(Follows.NOTHING, {}, row_at(0))

        wave = frame.isa.target.wave_size
        own = [self._row(frame.isa.lane + first) for first in range(0, self._row_count, wave)]
        per_row = [self._values(Follows.ROW, self._fixed, row) for row in own]
        used = [arg for node in self._nodes(Follows.BOTH) for arg in node.args] + [expression.value]
        self._over_rows = {
            node: self._hull([values[node] for values in per_row])
            for node in dict.fromkeys(used)
            if expression.follows[node] == Follows.ROW and not node.dtype.is_float
        }

    def outcomes(self, first_key: Val, size: int) -> tuple[Val, Val]:
        """Whether it holds for some score of the key tile, and whether it fails for some."""
        isa, root = self._isa, self._expression.value
        last = minimum(first_key + (size - 1), self._key_count - 1)
        keys = [minimum(first_key + isa.lane + at, last) for at in range(0, size, isa.target.wave_size)]
        per_key = [self._values(Follows.KEY, self._fixed, self._row_at(0), key) for key in keys]
        found = list(map(self._interval, per_key))
        holds = isa.any(reduce(or_, (interval.low for interval in found)))
        fails = isa.any(reduce(or_, (~interval.high for interval in found)))
        is_open = isa.any(reduce(or_, (interval.high & ~interval.low for interval in found)))
        rounds = ceil_div(self._row_count, _ROWS_AT_ONCE)

        def scan(state: tuple[Val, Val, Val]) -> tuple[tuple[Val, Val, Val], Val]:
            """From both ends, since a mask's edge seldom misses both the first row and the last."""
            round_, holds, fails = state
            ahead = [round_ + rounds * part for part in range(_ROWS_AT_ONCE // 2)]
            kept = []
            for row in map(self._row, ahead + [maximum(self._row_count - 1 - number, 0) for number in ahead]):
                of_row = self._values(Follows.ROW, self._fixed, row)
                pairs = zip(keys, per_key, strict=True)
                kept += [self._values(Follows.BOTH, of_row | of_key, row, key)[root] for key, of_key in pairs]
            holds, fails = holds | isa.any(reduce(or_, kept)), fails | isa.any(~reduce(and_, kept))
            return (round_ + 1, holds, fails), (round_ + 1 < rounds) & ~(holds & fails)

        start = constant(0), holds, fails
        return update_if(is_open & ~(holds & fails), (holds, fails), lambda: repeat(start, scan)[1:])

    def _row(self, number: Val) -> Row:
        return self._row_at(minimum(number * self._row_step, self._rows - 1))

    def _nodes(self, follows: Follows) -> list[Expr]:
        return [node for node in self._expression.nodes if self._expression.follows[node] == follows]

    def _values(self, follows: Follows, known: dict[Expr, Val], row: Row, key: Val | None = None) -> dict[Expr, Val]:
        """`known` and the nodes that follow just this."""
        values = dict(known)
        for node in self._nodes(follows):
            values[node] = self._expression.compute(node, [values[arg] for arg in node.args], row, key)
        return values

    def _hull(self, values: Sequence[Val]) -> Interval:
        """Over the wave, which compares in 32 bits. A value that reaches an end of those may lie past it."""
        isa, whole = self._isa, Interval.whole(I64)
        if values[0].dtype == I1:
            return Interval(~isa.any(~reduce(and_, values)), isa.any(reduce(or_, values)))
        words = [(clamp(value, INT32_MIN, INT32_MAX) if value.dtype == I64 else value).to(I32) for value in values]
        low, high = ~isa.wave_maximum(~minimum(*words)), isa.wave_maximum(maximum(*words))
        return Interval(
            select(low > INT32_MIN, low.to(I64), whole.low), select(high < INT32_MAX, high.to(I64), whole.high)
        )

    def _interval(self, of_key: dict[Expr, Val]) -> Interval:
        known = self._over_rows | {
            node: Interval.of(value) for node, value in of_key.items() if not node.dtype.is_float
        }
        for node in self._nodes(Follows.BOTH):
            if not node.dtype.is_float:
                has_integers = bool(node.args) and all(arg in known for arg in node.args)
                interval = _bounded(node, [known[arg] for arg in node.args]) if has_integers else None
                known[node] = interval or Interval.whole(node.dtype)
        return known[self._expression.value]


_MONOTONIC: dict[str, Callable[[Val, Val], Val]] = {"arith.minsi": minimum, "arith.maxsi": maximum}
_AT_CORNERS: dict[str, Callable[[Val, Val], Val]] = {
    "arith.addi": Val.__add__,
    "arith.subi": Val.__sub__,
    "arith.muli": Val.__mul__,
}


def _bounded(node: Expr, args: list[Interval]) -> Interval | None:
    """None where nothing is known of the op."""
    op, left, right, whole = node.op, args[0], args[-1], Interval.whole(node.dtype)
    if op == "arith.select":
        choice, chosen, other = args
        least, most = (and_, or_) if node.dtype == I1 else (minimum, maximum)
        either = Interval(least(chosen.low, other.low), most(chosen.high, other.high))
        return chosen.where(choice.low, either.where(choice.high, other))
    if node.args[0].dtype == I1:
        return _logical(node, left, right)
    if op == "arith.cmpi":
        return _compared(node.value, left, right)
    if node.dtype == I1:
        return None
    if op in ("arith.extsi", "arith.trunci"):
        return left.where(left.fits(node.dtype), whole)
    if op in _MONOTONIC:
        return Interval(_MONOTONIC[op](left.low, right.low), _MONOTONIC[op](left.high, right.high))
    if op in _AT_CORNERS:
        corners = [_AT_CORNERS[op](a, b) for a in (left.low, left.high) for b in (right.low, right.high)]
        exact = Interval(minimum(*corners), maximum(*corners))
    elif op == "math.absi":
        exact = Interval(maximum(left.low, -left.high, 0), maximum(-left.low, left.high))
    elif op in ("arith.divsi", "arith.divui") and node.args[1].op == "arith.constant" and node.args[1].value > 0:
        # Only a dividend that is never negative is divided as unsigned.
        divisor = constant(node.args[1].value, I64)
        exact = Interval(*(emit("arith.divsi", I64, end, divisor) for end in (left.low, left.high)))
    else:
        return None
    # Operands of 32 bits cannot overflow these 64, and a result that fits its type has not wrapped around.
    return exact.where(left.fits(I32) & right.fits(I32) & exact.fits(node.dtype), whole)


def _logical(node: Expr, left: Interval, right: Interval) -> Interval | None:
    if node.op in ("arith.andi", "arith.ori"):
        combine = and_ if node.op == "arith.andi" else or_
        return Interval(combine(left.low, right.low), combine(left.high, right.high))
    if node.op == "arith.xori":
        return Interval(
            left.low & ~right.high | ~left.high & right.low, left.high & ~right.low | ~left.low & right.high
        )
    if node.op == "arith.extui":
        return Interval(*(select(end, constant(1, I64), 0) for end in (left.low, left.high)))
    return None


def _compared(predicate: str, left: Interval, right: Interval) -> Interval | None:
    if predicate in ("eq", "ne"):
        is_same = left.low.equals(right.high) & left.high.equals(right.low)
        equal = Interval(is_same, (left.low <= right.high) & (right.low <= left.high))
        return equal if predicate == "eq" else ~equal
    if predicate not in ("slt", "sge", "sgt", "sle"):
        return None
    if predicate in ("sgt", "sle"):
        left, right = right, left
    below = Interval(left.high < right.low, left.low < right.high)
    return below if predicate in ("slt", "sgt") else ~below
