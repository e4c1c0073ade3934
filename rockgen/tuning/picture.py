"""Draws, as text, which key tiles a kernel skips, masks and takes whole."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from rockgen.core.extents import ceil_div
from rockgen.tuning.tiles import Bounds, Walk, batch_bounds, rows_of, walk_tiles

if TYPE_CHECKING:
    from rockgen.passes.planning.kernel_plan import Plan

WHOLE, MASKED, SKIPPED = "#", "/", "."
MAX_COLUMNS, MAX_LINES, MAX_ENTRIES = 96, 32, 16


def draw(plan: Plan, given: Mapping[str, Sequence[int] | None]) -> str:
    """`given` has the run-time bounds, as for `batch_bounds`."""
    attention, tiling = plan.attention, plan.tiling
    bounds = batch_bounds(plan, given)
    tiles = walk_tiles(plan, bounds)
    key_tiles = ceil_div(attention.key_count, tiling.block_n)
    across, down = ceil_div(key_tiles, MAX_COLUMNS), ceil_div(plan.row_tiles, MAX_LINES)
    packing = f" ({tiling.packed_heads} heads packed)" if tiling.packed_heads > 1 else ""
    lines = [f"{plan.target.name}: tiles of {tiling.block_m} rows{packing} by {tiling.block_n} keys"]
    if across * down > 1:
        lines.append(f"a character stands for {down} by {across} tiles, and is {MASKED} unless they are all alike")

    for entry, rows in list(tiles.entries.items())[:MAX_ENTRIES]:
        lines += ["", _heading(entry, bounds.index(entry), tiles.batch[entry])]
        width = len(str(attention.rows - 1))
        for start in range(0, plan.row_tiles, down):
            block = rows[start : start + down]
            first, last = rows_of(plan, start)[0], rows_of(plan, start + len(block) - 1)[1]
            marks = "".join(_marks(block, tiling.block_n, key_tiles, across))
            lines.append(f"  rows {first:>{width}}-{last:<{width}}  {marks}")
    if len(tiles.entries) > MAX_ENTRIES:
        lines += ["", f"{len(tiles.entries) - MAX_ENTRIES} more kinds of group are counted but not drawn"]

    heads = plan.head_groups
    taken, whole = tiles.total("tiles") * heads, tiles.total("whole") * heads
    skipped = max(attention.batch * heads * plan.row_tiles * key_tiles - taken, 0)
    totals = f"{WHOLE} {whole} whole, {MASKED} {taken - whole} masked, {SKIPPED} {skipped} skipped"
    return "\n".join([*lines, "", f"over all groups and heads: {totals} ({skipped / (skipped + taken):.1%})", ""])


def _heading(entry: Bounds, first: int, count: int) -> str:
    values = ", ".join(f"{name} {value}" for name, value in entry._asdict().items() if value is not None)
    return f"group {first}" + f" and {count - 1} more" * (count > 1) + f": {values}" * bool(values)


def _marks(block: list[list[Walk]], tile_keys: int, key_tiles: int, across: int) -> Iterator[str]:
    """A tile is drawn in the column of its first key."""
    taken: set[int] = set()
    whole_in_all = set(range(ceil_div(key_tiles, across)))
    for walks in set(map(tuple, block)):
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
