"""Which scores of a backward tile a lane holds.

A transposed tile is the same registers under other names. So whatever works on rows of scores serves both.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from rockgen.core.expr import Expr
from rockgen.core.spec import ROW, Score
from rockgen.core.views import View
from rockgen.passes.kernel.attention.tile_expression import TileExpression
from rockgen.passes.kernel.attention.work import Row
from rockgen.passes.kernel.backward.owned_tile import Walk
from rockgen.passes.kernel.ir.values import TRUE, Val, minimum, select
from rockgen.passes.kernel.tiles.register_tile import Columns, RegisterTile


@dataclass(frozen=True)
class ScorePlace:
    """Rows and keys count in their tensors. In an edge tile, some may lie past their sequence."""

    walk: Walk
    head: Val
    rows: Columns
    keys: Columns
    is_edge: bool
    keys_along_rows: bool  # Each row of a RegisterTile has the scores of one key.

    @cached_property
    def _order(self) -> list[int]:
        return sorted(range(len(self.rows.offsets)), key=self.rows.offsets.__getitem__)

    @cached_property
    def query_rows(self) -> list[Row]:
        """Ascending, as all that is per row below."""
        end, offsets = self.walk.own.rows[1], sorted(self.rows.offsets)
        positions = [self.rows.first + offset for offset in offsets]
        return [
            Row(self.head, minimum(at, end - 1), at < end, offset) if self.is_edge else Row(self.head, at, TRUE, offset)
            for at, offset in zip(positions, offsets, strict=True)
        ]

    def by_rows(self, tile: RegisterTile) -> RegisterTile:
        rows = _transposed(tile.rows) if self.keys_along_rows else tile.rows
        return RegisterTile([rows[number] for number in self._order])

    def as_held(self, tile: RegisterTile) -> RegisterTile:
        """The inverse of by_rows."""
        rows = [tile.rows[self._order.index(number)] for number in range(len(self._order))]
        return RegisterTile(_transposed(rows) if self.keys_along_rows else rows)

    def per_row(self, view: View, given: Sequence[Val] | None = None) -> list[Val]:
        """Of a [B,Hq,Sq], unless the schedule has its values, in the order of the rows' offsets."""
        if given is not None:
            return [given[number] for number in self._order]
        tensor = self.walk.own.frame.tensor(view)
        start = tensor.at(self.walk.own.batch, self.head)
        return [tensor.load_from(start + tensor.byte_offset(ROW, row.position))[0] for row in self.query_rows]

    def expression(
        self,
        score: Score,
        others: Sequence[Expr],
        gain: float,
        leaves: Mapping[Expr, Val] | None = None,
        is_rounded: bool = False,
    ) -> TileExpression:
        """`is_rounded` says that all that follows from it is rounded to 16 bits."""
        own = self.walk.own
        scope = self.walk.scope(self.rows.first, self.keys.first, is_rounded)
        scope = replace(scope, indices={**scope.indices, **(leaves or {})})
        return TileExpression(own.frame, scope, self.query_rows, score, gain=gain, others=others)

    def within_bounds(self, number: int) -> Iterator[Val]:
        """For each key of the row of this number. The bounds are those of the side of which the lane has fewer."""
        if not self.is_edge:
            return iter([TRUE] * len(self.keys.offsets))
        if len(self.rows.offsets) <= len(self.keys.offsets):
            row, visible = self.query_rows[number], self.walk.visible
            begin, end = visible.row_begin(row.position), select(row.exists, visible.row_end(row.position), 0)
            low = None if visible.behind is None and not self._hides_low_keys else begin - self.keys.first
            high = end - self.keys.first
            return (_inside(offset, low, high) for offset in self.keys.offsets)
        return (_inside(self.rows.offsets[self._order[number]], *bounds) for bounds in self._rows_of_keys)

    @property
    def _hides_low_keys(self) -> bool:
        masks = self.walk.own.attention.masks
        return (
            masks.first_valid_kv_index is not None
            or masks.sliding_window_look_back is not None
            or bool(masks.window_start)
        )

    @cached_property
    def _rows_of_keys(self) -> list[tuple[Val | None, Val]]:
        """As offsets of the lane's rows."""
        visible, first = self.walk.visible, self.rows.first
        reaches = (visible.rows_of(self.keys.first + offset, 1) for offset in self.keys.offsets)
        return [(None if visible.ahead is None else reach.begin - first, reach.end - first) for reach in reaches]


def _inside(offset: int, low: Val | None, high: Val) -> Val:
    return high > offset if low is None else (high > offset) & (low <= offset)


def _transposed(rows: Sequence[Sequence[Val]]) -> list[list[Val]]:
    return list(map(list, zip(*rows, strict=True)))
