"""The tile of keys, or of rows, that a backward workgroup owns, and its walk over the other side's tiles."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from rockgen.core.dtypes import INT32_MAX
from rockgen.core.expr import Expr
from rockgen.core.extents import Extent, largest
from rockgen.core.masks import VisibleKeys
from rockgen.core.spec import ROW, AttentionSpec
from rockgen.core.views import View
from rockgen.passes.kernel.attention.tile_expression import Scope
from rockgen.passes.kernel.attention.visibility import (
    INTEGERS,
    ListedTiles,
    PackedRows,
    TileWalk,
    own_key,
    packed_range,
    visible_keys,
)
from rockgen.passes.kernel.backward.mask_condition import (
    FIRST_KEY,
    FIRST_ROW,
    ROW_BLOCKS,
    TILE_KEY,
    TILE_ROW,
    TREE_START,
)
from rockgen.passes.kernel.ir.values import FALSE, TRUE, Val, constant, minimum, select
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.scheduler.tile_scheduler import last_sequence
from rockgen.passes.planning.score_tiles import ScoreTiles


def walks_follow_heads(attention: AttentionSpec) -> bool:
    """Whether the query heads of one tile may each have another walk."""
    lists = attention.tile_lists
    return any(bound.per_head for bound in attention.masks.bounds.values()) or bool(lists and lists.shape[1] != 1)


@dataclass(frozen=True)
class OwnedTile:
    """It reaches from `first` to the end of the tile or of its sequence. Packed sequences leave some with nothing."""

    frame: Frame
    attention: AttentionSpec
    tiles: ScoreTiles
    batch: Val
    number: Val  # Among those of its entry in the tensor.
    first: Val
    rows: tuple[Val, Val]  # The start and the end of the sequence.
    keys: tuple[Val, Val]

    @classmethod
    def find(cls, frame: Frame, attention: AttentionSpec, tiles: ScoreTiles, number: Val) -> OwnedTile:
        """By its number among those of all sequences. All lanes of a wave call this together."""
        size, length = tiles.owned, tiles.lengths(attention)[0]
        if (starts := tiles.starts(attention)) is None:
            per_entry = largest(tiles.per_entry(attention), 1)
            batch, number = number // per_entry, number % per_entry
        else:  # Sequence b's tiles start at number (its start) // size + b, which leaves each enough.
            last = last_sequence(frame, starts, length, lambda sequence, start: start // size + sequence <= number)
            batch = minimum(last, attention.batch - 1)

        def span(starts: View | None, total: Extent) -> tuple[Val, Val]:
            if starts is None:
                return constant(0), constant(total)
            start, end = packed_range(frame, starts, batch, total)
            return frame.isa.uniform(start), frame.isa.uniform(end)

        rows, keys = span(attention.cu_seqlens_q, attention.rows), span(attention.cu_seqlens_k, attention.key_count)
        first = number * size
        if starts is not None:
            start, end = keys if tiles.owns_keys else rows
            own = number - (start // size + batch)
            first = select((own >= 0) & (own <= (end - start) // size), start + own * size, end)
        return cls(frame, attention, tiles, batch, number, first, rows, keys)

    @property
    def end(self) -> Val:
        """Of its sequence."""
        return (self.keys if self.tiles.owns_keys else self.rows)[1]

    def walk(self, head: Val) -> Walk:
        """For one query head."""
        bounded, lists = self.bounded_walk(head), self.attention.tile_lists
        if lists is None:
            return bounded
        listed = ListedTiles(self.frame, lists, self.batch, head, self.number)
        return Walk(self, bounded.visible, listed.walk(bounded.order, constant(0), constant(1)), bounded.span)

    def bounded_walk(self, head: Val) -> Walk:
        """With no look at a condition."""
        sequence = PackedRows(*self.rows, FALSE, self.number)
        visible, tiles = visible_keys(self.frame, self.attention, self.batch, head, sequence), self.tiles
        reach = (visible.rows_of if tiles.owns_keys else visible.keys_of)(self.first, tiles.owned)
        if tiles.starts(self.attention):
            reach = reach._replace(end=select(self.first < self.end, reach.end, 0))
        start = (self.rows if tiles.owns_keys else self.keys)[0]
        begin, end, whole_begin, whole_end = (
            tile if tile.known is not None else self.frame.isa.uniform(tile)
            for tile in reach.in_tiles(start, tiles.walked, INTEGERS)
        )
        counts = end - begin, whole_begin - begin, whole_end - whole_begin
        return Walk(self, visible, TileWalk(start + begin * tiles.walked, tiles.walked, *counts), (begin, end))


@dataclass(frozen=True)
class Walk:
    """The tiles that need no mask come first, and then the edges. One that either side does not fill is an edge."""

    own: OwnedTile
    visible: VisibleKeys
    order: TileWalk
    span: tuple[Val, Val]  # The first tile that the bounds leave and their end, from the sequence's start.

    @property
    def count(self) -> Val:
        return self.order.count

    @property
    def interior(self) -> Val:
        return self.order.interior

    @property
    def key_range(self) -> tuple[Val, Val]:
        """No row sees a key outside it."""
        start, end = self.own.rows
        return self.visible.row_begin(start), self.visible.row_end(end - 1)

    def first(self, step: Val) -> Val:
        """The first row or key of a step's tile. Past the last step, that of the sequence."""
        start = (self.own.rows if self.own.tiles.owns_keys else self.own.keys)[0]
        return select(step < self.count, self.order.first_key(step), start)

    def scope(self, row: Val, key: Val, has_short_weights: bool = False) -> Scope:
        """Of the tile that has this score."""
        own, attention = self.own, self.own.attention
        (first_row, end_row), first_key = own.rows, own.keys[0]
        indices: dict[Expr, Val] = {FIRST_ROW: first_row, FIRST_KEY: first_key}
        if attention.blocks and attention.blocks.table:
            indices[TILE_ROW], indices[TILE_KEY] = map(own.frame.isa.uniform, (row - first_row, key - first_key))
            indices[ROW_BLOCKS] = constant(attention.blocks.table.shape[ROW])
        if attention.tree_mask is not None:
            has_tree = end_row - first_row <= attention.tree_mask.shape[-1] if attention.cu_seqlens_q else TRUE
            indices[TREE_START] = select(has_tree, self.visible.first_own_key, INT32_MAX)
        return Scope(
            attention,
            own.batch,
            lambda: partial(own_key, self.visible),
            has_short_weights=has_short_weights,
            aligns_keys=attention.cu_seqlens_k is None,
            indices=indices,
        )
