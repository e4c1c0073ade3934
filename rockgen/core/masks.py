"""The masks that bound a row's keys, and the range of keys that they leave. docs/masks.md defines them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from rockgen.core.expr import BATCH_INDEX, HEAD_INDEX, Expr, load
from rockgen.core.extents import Extent, Symbolic, smallest
from rockgen.core.views import View


@dataclass(frozen=True)
class Bound:
    """A key index per batch entry and head: one number, or an i32 expression in inputs of shape [B,Hq]."""

    value: Extent | Expr
    inputs: tuple[View, ...] = ()

    @classmethod
    def stored_in(cls, view: View) -> Bound:
        return cls(load(0, view.dtype), (view,))

    @cached_property
    def constant(self) -> Extent | None:
        """Its value, where the host knows it at launch."""
        return self.value if isinstance(self.value, Symbolic) or not isinstance(self.value, Expr) else None

    @cached_property
    def per_batch(self) -> bool:
        return self._varies(0, BATCH_INDEX)

    @cached_property
    def per_head(self) -> bool:
        return self._varies(1, HEAD_INDEX)

    def _varies(self, axis: int, index: Expr) -> bool:
        is_computed = self.constant is None and self.value.uses(index)
        return is_computed or any(view.varies_along(axis) for view in self.inputs)


class Rule(NamedTuple):
    """What a field of Masks holds. The dialect, the report and the front ends go by this."""

    kind: type  # A Bound is run-time data, an int is a look-back, and a bool a switch.
    least: int = 0
    needs: str | None = None


def _rule(kind: type, least: int = 0, needs: str | None = None) -> Any:
    return field(default=False if kind is bool else None, metadata={"rule": Rule(kind, least, needs)})


@dataclass(frozen=True)
class Masks:
    """Row i keeps key j where every rule holds. Both count from the start of their own sequence."""

    last_valid_kv_index: Bound | None = _rule(Bound)  # j <= P
    prefix_offset: Bound | None = _rule(Bound, needs="causal")  # Moves the diagonal to j = i + offset.
    first_valid_kv_index: Bound | None = _rule(Bound)  # j >= F
    sliding_window_look_back: int | None = _rule(int, least=1, needs="last_valid_kv_index")  # j >= P - L
    causal: bool = _rule(bool)  # j <= the diagonal
    bottom_right: bool = _rule(bool, needs="causal")  # The last row's diagonal is the last key that P keeps.
    causal_look_back: int | None = _rule(int, needs="causal")  # j >= the diagonal - C
    window_start: Bound | None = None  # Takes the place of P - L, for a graph in whose arithmetic that wraps around.

    @property
    def given(self) -> dict[str, Any]:
        """The rules that are on."""
        return {name: value for name, value in vars(self).items() if value is not None and value is not False}

    @property
    def bounds(self) -> dict[str, Bound]:
        return {name: value for name, value in self.given.items() if isinstance(value, Bound)}

    @property
    def look_backs(self) -> dict[str, int]:
        return {name: value for name, value in self.given.items() if type(value) is int}

    @property
    def band(self) -> int | None:
        """How far a row's first key lies from its last at most, where both move with the row."""
        return self.causal_look_back

    def most_keys(self, keys: Extent, rows: Extent, tile_rows: Extent = 1, alignment: int = 1) -> Extent:
        """The most keys that so many neighbouring rows span, from a multiple of `alignment`, whatever the bounds."""
        spans = [keys]
        if self.sliding_window_look_back is not None:
            spans.append(self.sliding_window_look_back + alignment)
        if self.causal_look_back is not None:
            spans.append(self.causal_look_back + tile_rows + alignment - 1)
        if self.causal and self.prefix_offset is None and not self.bottom_right:
            spans.append(rows)
        return smallest(*spans)


RULES: dict[str, Rule] = {item.name: item.metadata["rule"] for item in fields(Masks) if item.metadata}
BOUNDS = tuple(name for name, rule in RULES.items() if rule.kind is Bound)


class Integers(NamedTuple):
    """The arithmetic of a range: Python's own by default, or that of a kernel's 32-bit values."""

    minimum: Callable[[Any, Any], Any] = min
    maximum: Callable[[Any, Any], Any] = max
    widen: Callable[[Any], Any] = int  # To 64 bits.
    narrow: Callable[[Any], Any] = int
    zero: Any = 0
    select: Callable[[Any, Any, Any], Any] = lambda holds, chosen, other: chosen if holds else other

    def clamp(self, value: Any, low: Any, high: Any) -> Any:
        return self.minimum(self.maximum(value, low), high)


class Reach(NamedTuple):
    """The keys that some row of a tile sees, and those that all do. Or likewise the rows, for a tile of keys.

    Either range is empty where its end is not past its start.
    """

    begin: Any
    end: Any
    whole_begin: Any
    whole_end: Any

    def in_tiles(self, start: Any, size: int, integers: Integers = Integers()) -> Reach:  # noqa: B008
        """As numbers of tiles, the first of which is at `start`. The second range then lies within the first."""

        def tile(position: Any, rounding: int = 0) -> Any:
            return (integers.maximum(position - start, 0) + rounding) // size

        begin = tile(self.begin)
        end = integers.select(self.end > self.begin, tile(self.end, size - 1), begin)
        whole_begin = integers.clamp(tile(self.whole_begin, size - 1), begin, end)
        return Reach(begin, end, whole_begin, integers.clamp(tile(self.whole_end), whole_begin, end))


class VisibleKeys:
    """The keys that each row of one sequence sees, and the inverse: the one place where the masks are interpreted.

    Bounds may have any value. Each is clamped, without changing what it keeps, before any sum.
    """

    def __init__(
        self,
        masks: Masks,
        read: Callable[[str], Any],
        rows: Any,
        keys: Any,
        integers: Integers = Integers(),  # noqa: B008 (it is immutable)
        *,
        within: tuple[Any, Any] | None = None,
        starts: tuple[Any, Any] = (0, 0),
    ) -> None:
        """`read` gives the value of a bound by its name. `within` is a split's range of keys.

        `starts` are the sequence's first row and key in their tensors. All rows and keys below count as those do.
        """
        minimum, maximum, widen, narrow, zero, _ = self._integers = integers
        clamp, begin, end = integers.clamp, zero, keys
        if masks.last_valid_kv_index:
            last = maximum(read("last_valid_kv_index"), -1)
            end = minimum(last, keys - 1) + 1
            if masks.window_start:
                begin = clamp(read("window_start"), 0, keys)
            elif masks.sliding_window_look_back is not None:
                begin = clamp(last - masks.sliding_window_look_back, 0, keys)
        offset, self._kept_keys, self.first_key = widen(end - rows), end, starts[1]
        if masks.causal and not masks.bottom_right:
            offset = widen(read("prefix_offset") if masks.prefix_offset else zero)
        if masks.first_valid_kv_index:
            begin = clamp(read("first_valid_kv_index"), begin, keys)
        if within is not None:
            low, high = (narrow(minimum(cut, widen(keys))) for cut in within)
            begin, end = maximum(begin, low), minimum(end, high)

        # No row sees a key outside these. Row i sees those from i + behind up to, but not including, i + ahead.
        self.begin, self.end = begin + starts[1], end + starts[1]
        self.ahead = self.behind = None
        self._rows, self._first_row, self._offset, self._shift = rows, starts[0], offset, starts[1] - starts[0]
        if masks.causal:
            reach = widen(-rows), widen(keys)
            self.ahead = narrow(clamp(offset + 1, *reach)) + self._shift
            if masks.causal_look_back is not None:
                self.behind = narrow(clamp(offset - masks.causal_look_back, *reach)) + self._shift

    @property
    def first_own_key(self) -> Any:
        """The first of the last keys that P keeps, if those are as many as the rows. It may lie before the first."""
        return self._kept_keys - self._rows + self.first_key

    def row_begin(self, row: Any) -> Any:
        return self.begin if self.behind is None else self._integers.maximum(self.begin, row + self.behind)

    def row_end(self, row: Any) -> Any:
        return self.end if self.ahead is None else self._integers.minimum(self.end, row + self.ahead)

    def keys_of(self, first_row: Any, size: int) -> Reach:
        """Of a tile that starts at one of the sequence's rows. No key is seen by a row past the last."""
        end_row = self._first_row + self._rows
        last_row = self._integers.minimum(first_row + size, end_row) - 1
        whole_end = self._integers.select(first_row + size <= end_row, self.row_end(first_row), 0)
        return Reach(self.row_begin(first_row), self.row_end(last_row), self.row_begin(last_row), whole_end)

    def rows_of(self, first_key: Any, size: int) -> Reach:
        """The rows that see a tile which starts at one of the sequence's keys."""
        minimum, maximum, select = self._integers.minimum, self._integers.maximum, self._integers.select
        low, high = maximum(first_key, self.begin), minimum(first_key + size, self.end)
        end = select(high > low, self._key_end(high - 1), 0)
        whole_end = select(high - low >= size, self._key_end(low), 0)
        return Reach(self._key_begin(low), end, self._key_begin(high - 1), whole_end)

    def _key_begin(self, key: Any) -> Any:
        """The first row that sees a key between `begin` and `end`."""
        return self._first_row if self.ahead is None else self._integers.maximum(key - self.ahead + 1, self._first_row)

    def _key_end(self, key: Any) -> Any:
        end = self._first_row + self._rows
        return end if self.behind is None else self._integers.minimum(key - self.behind + 1, end)

    def diagonal(self, row: Any) -> Any:
        """A row's place among the keys, in 64 bits. With no causal rule, the last row is at the last key."""
        return self._integers.widen(row) + self._integers.widen(self._shift) + self._offset

    def key_count(self) -> int:
        """How many keys some row sees, or lie between such keys. For Python's integers only."""
        first, last = self._first_row, self._first_row + self._rows - 1
        return max(self.row_end(last) - self.row_begin(first), 0) if self._rows else 0

    def score_count(self) -> int:
        """The sum of the rows' keys. It is linear between the rows where a diagonal meets an end."""
        first, stop = self._first_row, self._first_row + self._rows
        reaches = [reach for reach in (self.ahead, self.behind) if reach is not None]
        bends = {key - reach for key in (self.begin, self.end) for reach in reaches}
        total = 0
        for low, high in pairwise(sorted({first, stop, *(row for row in bends if first < row < stop)})):
            total += sum(max(self.row_end(row) - self.row_begin(row), 0) for row in (low, high - 1)) * (high - low)
        return total // 2


def attribute_name(name: str) -> str:
    """A field of Masks, of a spec or of a tiling, as the dialect and the report spell it."""
    first, *others = name.split("_")
    return first + "".join("KV" if word == "kv" else word.capitalize() for word in others)
