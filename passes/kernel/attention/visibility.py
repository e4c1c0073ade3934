"""Which key tiles a query tile sees, and in which order it takes them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from rockgen.core.dtypes import I32, I64
from rockgen.core.expr import BATCH_INDEX, HEAD_INDEX
from rockgen.core.extents import MAX_EXTENT, Extent
from rockgen.core.masks import Integers, VisibleKeys
from rockgen.core.spec import AttentionSpec
from rockgen.core.views import View
from rockgen.passes.kernel.attention.sparse import PresentKeys
from rockgen.passes.kernel.ir.control import update_if
from rockgen.passes.kernel.ir.values import TRUE, Val, clamp, constant, divide_up, index, maximum, minimum, select
from rockgen.passes.kernel.isa.expressions import evaluate
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.planning.kernel_plan import Plan

INTEGERS = Integers(minimum, maximum, lambda value: value.to(I64), lambda value: value.to(I32), constant(0), select)
WHOLE_TILES, CUT_TILES, FIRST_ENTRY = range(3)  # Places in a list of tiles.


@dataclass(frozen=True)
class TileWalk:
    """A workgroup's key tiles in the order that it takes them: those that need no mask, then the edges."""

    origin: Val  # The first key of the first tile.
    tile_keys: int
    count: Val
    leading_edges: Val
    interior: Val  # The number of tiles that every row sees whole.
    key_of: Callable[[Val], Val] | None = None  # With sparse blocks, `origin` counts present keys, and this finds one.
    listed_key: Callable[[Val], Val] | None = None  # Under a condition, this gives each step's first key.

    def first_key(self, step: Val) -> Val:
        if self.listed_key is not None:
            return select(step < self.count, self.listed_key(step), 0)
        tile = step + self.leading_edges
        if self.leading_edges.known != 0:
            tile = select(tile >= self.count, tile - self.count, tile)
        key = self.origin + tile * self.tile_keys
        return key if self.key_of is None else select(step < self.count, self.key_of(key), 0)


class ListedTiles:
    """The key tiles that a condition leaves one query tile, as schedules/tile_listing.py has listed them.

    Two counts come first. The first keys of the tiles that need no mask follow, and those of the others lie backwards
    from the list's end. A call that is too small for a listing takes all tiles as edges.
    """

    def __init__(self, frame: Frame, lists: View, batch: Val, group: Val, tile: Val, is_listed: Extent = 1) -> None:
        self._isa, self._table = frame.isa, frame.tensor(lists)
        entries, groups, _, self._length = lists.shape
        self._place = minimum(batch, constant(entries) - 1), minimum(group, constant(groups) - 1), tile
        self._is_listed = constant(is_listed) > 0

    def _read(self, entry: Val | int) -> Val:
        return self._isa.uniform(self._table.read(*self._place, entry))

    def walk(self, bounded: TileWalk, split: Val, splits: Val) -> TileWalk:
        """One split's share. `bounded` is its share of the tiles that the bounds leave."""
        zero = constant(0)

        def counted() -> tuple[Val, Val, Val]:
            whole = self._read(WHOLE_TILES)
            return *_share(whole + self._read(CUT_TILES), split, splits), whole

        start, count, whole = update_if(self._is_listed, (zero, bounded.count, zero), counted)

        def key_of(step: Val) -> Val:
            def listed() -> Val:
                number = start + step
                entry = select(number < whole, number + FIRST_ENTRY, constant(self._length) - 1 - (number - whole))
                return self._read(select(step < count, entry, WHOLE_TILES))

            return update_if(self._is_listed, bounded.first_key(step), listed)

        return replace(bounded, count=count, interior=clamp(whole - start, 0, count), listed_key=key_of)


def _share(tiles: Val, split: Val, splits: Val) -> tuple[Val, Val]:
    """A split's first tile, and how many it has."""
    share, extra = tiles // splits, tiles % splits
    longer_before = constant(0) if extra.known == 0 else minimum(split, extra)
    count = share if extra.known == 0 else share + select(split < extra, 1, 0)
    return split * share + longer_before, count


@dataclass(frozen=True)
class PackedRows:
    """The rows of the sequence that a workgroup works on."""

    start: Val
    end: Val
    is_idle: Val  # The tile has no rows, or they are the padding after the last sequence. It sees no key.
    tile: Val  # Its number among the query tiles of all sequences.


def packed_start(frame: Frame, starts: View, sequence: Val, total: Extent) -> Val:
    """The starts are run-time data. Whatever they hold, no access leaves the tensors."""
    return clamp(frame.tensor(starts).read(sequence), 0, total).to(I32)


def packed_range(frame: Frame, starts: View, sequence: Val, total: Extent) -> tuple[Val, Val]:
    start = packed_start(frame, starts, sequence, total)
    return start, maximum(packed_start(frame, starts, sequence + 1, total), start)


def whole_sequence(frame: Frame, plan: Plan, number: Val) -> tuple[PackedRows, Visibility]:
    """Its rows, and what they see together. The batch size stands for the rows after the last one."""
    attention = plan.attention
    entry, is_past = minimum(number, attention.batch - 1), number >= attention.batch
    start, end = constant(0), constant(attention.rows)
    if attention.cu_seqlens_q is not None:
        start, end = packed_range(frame, attention.cu_seqlens_q, entry, attention.rows)
    start, end = select(is_past, end, start), select(number.equals(attention.batch), attention.rows, end)
    rows = PackedRows(start, end, is_past | start.equals(end), constant(0))
    return rows, Visibility(frame, plan, entry, constant(0), (start, end - 1), sequence=rows)


def visible_keys(
    frame: Frame, attention: AttentionSpec, batch: Val, head: Val, sequence: PackedRows | None, split: Val | None = None
) -> VisibleKeys:
    """Of one sequence, whose bounds it reads."""

    def read(name: str) -> Val:
        bound = attention.masks.bounds[name]
        if bound.constant is not None:
            return constant(bound.constant)
        inputs = [frame.tensor(operand).read(batch, head) for operand in bound.inputs]
        return evaluate(frame.isa, bound.value, {BATCH_INDEX: batch, HEAD_INDEX: head}, inputs)

    key_start, keys = constant(0), constant(attention.key_count)
    if attention.cu_seqlens_k is not None:
        key_start, key_end = packed_range(frame, attention.cu_seqlens_k, batch, attention.key_count)
        keys = key_end - key_start
    row_start, row_count = constant(0), constant(attention.rows)
    if sequence is not None:
        row_start, row_count = sequence.start, sequence.end - sequence.start
        keys = select(sequence.is_idle, 0, keys)
    within = None
    if split is not None and attention.split_length is not None:
        within = split.to(I64) * attention.split_length, (split.to(I64) + 1) * attention.split_length
    starts = row_start, key_start
    return VisibleKeys(attention.masks, read, row_count, keys, INTEGERS, within=within, starts=starts)


def own_key(visible: VisibleKeys, row: Val) -> Val:
    """A row's place among the keys. With no causal rule, the last row is at the last key.

    It stops at the ends of a range in which its distance to any key is an i32.
    """
    return clamp(visible.diagonal(row), -MAX_EXTENT, 2**31 - 1).to(I32)


class Visibility:
    def __init__(
        self,
        frame: Frame,
        plan: Plan,
        batch: Val,
        head: Val,
        rows: tuple[Val, Val],
        split: Val | None = None,
        sequence: PackedRows | None = None,
        listed: ListedTiles | None = None,
        share: tuple[Val, Val] | None = None,
    ) -> None:
        """`rows` are the tile's first and last. With `split`, fixed split borders count as bounds too."""
        attention = plan.attention
        self._plan, self._listed, self._share = plan, listed, share

        self._keys = visible_keys(frame, attention, batch, head, sequence, split)
        self.first_row = constant(0) if sequence is None else sequence.start
        self.row_begin, self.row_end = self._keys.row_begin, self._keys.row_end

        first_row, last_row = rows
        self.begin, self.end = self.row_begin(first_row), self.row_end(last_row)
        shared_end = self.row_end(first_row)
        if attention.tree_mask is not None:
            has_tree = TRUE if sequence is None else sequence.end - sequence.start <= attention.tree_mask.shape[-1]
            self.tree_start = select(has_tree, self._keys.first_own_key, self.end + plan.tiling.block_n)
            shared_end = minimum(shared_end, self.tree_start)
        borders = self.begin, self.row_begin(last_row), shared_end, self.end
        self._present = attention.blocks and PresentKeys(
            frame, attention, batch, head, first_row - self.first_row, self._keys.first_key
        )
        # Counting only the keys of present blocks keeps their order, so the walk is that of a dense range.
        counted: Iterable[Val] = map(self._present.count_before, borders) if self._present else borders
        begin, self._shared_begin, self._shared_end, self._walk_end = counted
        self._origin = begin - begin % plan.tiling.block_n if self._present else begin & -plan.key_alignment
        self.tiles = select(
            self._walk_end > begin, divide_up(maximum(self._walk_end - self._origin, 0), plan.tiling.block_n), 0
        )

    @property
    def allowed(self) -> tuple[Val, Val]:
        """The range of keys that P, L, F and the sequence's own length leave, whatever the row."""
        return self._keys.begin, self._keys.end

    def own_key(self, row: Val) -> Val:
        return own_key(self._keys, row)

    @property
    def starts_early(self) -> bool:
        """Whether alignment can start the first tile before the first visible key."""
        return (self._plan.key_alignment > 1 or self._present is not None) and self.begin.known != 0

    @property
    def masks_low_keys(self) -> bool:
        return self.starts_early or self._keys.behind is not None

    def key_range(self, walk: TileWalk) -> tuple[Val, Val]:
        """Holds all visible keys of the walk."""
        if walk.key_of or walk.listed_key:
            return self.begin, self.end
        return maximum(self.begin, walk.origin), minimum(self.end, walk.origin + walk.count * walk.tile_keys)

    def walk(self, split: Val, splits: Val | int) -> TileWalk:
        """One split's share."""
        bounded = self.bounded_walk(split, splits)
        return bounded if self._listed is None else self._listed.walk(bounded, split, index(splits))

    def bounded_walk(self, split: Val, splits: Val | int) -> TileWalk:
        """With no look at a condition. Tiles start at the first visible key, not at a multiple of their size."""
        tile_keys, splits = self._plan.tiling.block_n, index(splits)
        if self._plan.attention.split_length is not None:
            split, splits = constant(0), constant(1)
        if self._share is None:
            start, count = _share(self.tiles, split, splits)
        else:
            start, end = (minimum(border, self.tiles) for border in self._share)
            count = end - start
        origin = self._origin + start * tile_keys

        leading = constant(0)
        if self.masks_low_keys:
            leading = minimum(divide_up(maximum(self._shared_begin - origin, 0), tile_keys), count)
        known = (self._origin.known, self._shared_end.known, self._walk_end.known)
        if None not in known and known[1] == known[2] and (known[2] - known[0]) % tile_keys == 0:
            whole = count
        else:
            whole = clamp(maximum(self._shared_end - origin, 0) // tile_keys, leading, count)
        key_of = self._present.key_of if self._present else None
        return TileWalk(origin, tile_keys, count, leading, whole - leading, key_of)
