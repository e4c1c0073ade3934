"""Which key tiles a kernel skips, masks and takes whole, as it computes at run time, and a picture of that."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

from rockgen.core.extents import ceil_div
from rockgen.core.masks import RULES
from rockgen.core.spec import Entry, Lengths
from rockgen.errors import RockgenError

if TYPE_CHECKING:
    from rockgen.passes.planning.kernel_plan import Plan

WHOLE, MASKED, SKIPPED = "#", "/", "."
MAX_COLUMNS, MAX_LINES, MAX_ENTRIES = 96, 32, 16
MAX_WALKS = 2**20


class Walk(NamedTuple):
    """Neighbouring tiles from key `origin` on: `leading` masked ones, `whole` ones, then masked ones up to `tiles`."""

    origin: int
    tiles: int
    leading: int
    whole: int


class KeyTiles:
    """Per kind of batch entry, the walks of each query tile: one, or one per split where a graph fixes the borders."""

    def __init__(self, plan: Plan, lengths: Lengths) -> None:
        self.plan, self.batch = plan, plan.attention.sequences(lengths)
        row_tiles = {
            entry: ceil_div(len(entry.rows) * plan.tiling.packed_heads, plan.tiling.block_m) for entry in self.batch
        }
        if sum(row_tiles.values()) * (plan.tiling.splits if plan.attention.split_length else 1) > MAX_WALKS:
            raise RockgenError(f"too large to count: over {MAX_WALKS} query tiles differ; take fewer rows or groups")
        self.entries = {entry: [self._walks(entry, tile) for tile in range(row_tiles[entry])] for entry in self.batch}

    def counted(self) -> Iterator[tuple[Walk, int]]:
        """Each walk, with how many batch entries and groups of packed heads take it."""
        for entry, rows in self.entries.items():
            yield from ((walk, self.batch[entry] * self.plan.head_groups) for walks in rows for walk in walks)

    def rows_of(self, entry: Entry, row_tile: int) -> tuple[int, int]:
        """The first and the last."""
        size, heads = self.plan.tiling.block_m, self.plan.tiling.packed_heads
        return entry.rows[row_tile * size // heads], entry.rows[: ceil_div((row_tile + 1) * size, heads)][-1]

    def _walks(self, entry: Entry, row_tile: int) -> tuple[Walk, ...]:
        size, (first, last) = self.plan.tiling.block_n, self.rows_of(entry, row_tile)
        length, walks = self.plan.attention.split_length or len(entry.keys) or 1, []
        for low in range(0, len(entry.keys), length):
            visible = entry.visible(within=(low, low + length))
            origin, end = visible.row_begin(first) & -self.plan.key_alignment, visible.row_end(last)
            tiles = ceil_div(end - origin, size) if end > visible.row_begin(first) else 0
            leading = min(ceil_div(visible.row_begin(last) - origin, size), tiles)
            whole = min(max((visible.row_end(first) - origin) // size, leading), tiles) - leading
            walks.append(Walk(max(origin - entry.keys.start, 0), tiles, leading, whole))
        return tuple(walks)


def draw(plan: Plan, lengths: Lengths) -> str:
    attention, tiling, tiles = plan.attention, plan.tiling, KeyTiles(plan, lengths)
    key_tiles = {entry: ceil_div(len(entry.keys), tiling.block_n) for entry in tiles.entries}
    across = ceil_div(max(key_tiles.values()), MAX_COLUMNS) or 1
    down = ceil_div(max(map(len, tiles.entries.values())), MAX_LINES) or 1
    packing = f" ({tiling.packed_heads} heads packed)" if tiling.packed_heads > 1 else ""
    lines = [f"{plan.target.name}: tiles of {tiling.block_m} rows{packing} by {tiling.block_n} keys"]
    if across * down > 1:
        lines.append(f"a character stands for {down} by {across} tiles, and is {MASKED} unless they are all alike")
    if attention.blocks:
        lines.append("every sparse block is drawn as present, since the blocks are run-time data")

    width = len(str(attention.rows - 1))
    for entry, rows in list(tiles.entries.items())[:MAX_ENTRIES]:
        group = next(number for number in count() if attention.entry(number, lengths) == entry)
        lines += ["", _heading(entry, group, tiles.batch[entry])]
        for start in range(0, len(rows), down):
            block = rows[start : start + down]
            first, last = tiles.rows_of(entry, start)[0], tiles.rows_of(entry, start + len(block) - 1)[1]
            marks = "".join(_marks(block, tiling.block_n, key_tiles[entry], across))
            lines.append(f"  rows {first:>{width}}-{last:<{width}}  {marks}")
    if len(tiles.entries) > MAX_ENTRIES:
        lines += ["", f"{len(tiles.entries) - MAX_ENTRIES} more kinds of group are counted but not drawn"]

    taken = sum(walk.tiles * times for walk, times in tiles.counted())
    whole = sum(walk.whole * times for walk, times in tiles.counted())
    every = sum(tiles.batch[entry] * len(rows) * key_tiles[entry] for entry, rows in tiles.entries.items())
    skipped = max(every * plan.head_groups - taken, 0)
    totals = f"{WHOLE} {whole} whole, {MASKED} {taken - whole} masked, {SKIPPED} {skipped} skipped"
    return "\n".join([*lines, "", f"over all groups and heads: {totals} ({skipped / (skipped + taken or 1):.1%})", ""])


def _heading(entry: Entry, first: int, alike: int) -> str:
    values = ", ".join(f"{name} {value}" for name, value in entry.bounds if name in RULES)
    return f"group {first}" + f" and {alike - 1} more" * (alike > 1) + f": {values}" * bool(values)


def _marks(block: list[tuple[Walk, ...]], tile_keys: int, key_tiles: int, across: int) -> Iterator[str]:
    """A tile is drawn in the column of its first key."""
    taken: set[int] = set()
    whole_in_all = set(range(ceil_div(key_tiles, across)))
    for walks in set(block):
        whole: set[int] = set()
        for walk in (walk for walk in walks if walk.tiles):
            start = walk.origin // tile_keys
            taken.update(range(start // across, ceil_div(start + walk.tiles, across)))
            low, high = start + walk.leading, start + walk.leading + walk.whole
            stop = ceil_div(high, across) if high == key_tiles else high // across
            whole.update(range(ceil_div(low, across), stop))
        whole_in_all &= whole
    for column in range(ceil_div(key_tiles, across)):
        yield WHOLE if column in whole_in_all else MASKED if column in taken else SKIPPED
