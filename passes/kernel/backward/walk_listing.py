"""The kernel that lists, for each tile that a backward workgroup owns, the other side's tiles that it must take."""

from __future__ import annotations

from dataclasses import dataclass

from rockgen.core.spec import AttentionSpec
from rockgen.passes.kernel.attention.tile_condition import TileCondition
from rockgen.passes.kernel.attention.work import Row
from rockgen.passes.kernel.backward.owned_tile import OwnedTile
from rockgen.passes.kernel.ir.values import TRUE, Val, minimum
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.schedules.tile_listing import list_place, write_list
from rockgen.passes.planning.score_tiles import ScoreTiles


@dataclass(frozen=True)
class ListWalks:
    """A workgroup per list, which has the form of the forward pass's."""

    attention: AttentionSpec
    tiles: ScoreTiles

    def emit(self, frame: Frame) -> None:
        attention, tiles = self.attention, self.tiles
        condition, lists = attention.condition, attention.tile_lists
        assert condition is not None and lists is not None
        entry, head, number = place = list_place(frame, lists)
        own = OwnedTile.find(frame, attention, tiles, entry * tiles.per_entry(attention) + number)
        walk = own.bounded_walk(head)

        def outcomes(first: Val) -> tuple[Val, Val]:
            row, key = (first, own.first) if tiles.owns_keys else (own.first, first)

            def row_at(offset: Val | int) -> Row:
                return Row(head, minimum(row + offset, own.rows[1] - 1), TRUE)

            return TileCondition(frame, walk.scope(row, key), condition, row_at, tiles.rows).outcomes(key, tiles.keys)

        write_list(frame, lists, place, walk.order, outcomes)
