"""Which key tiles a kernel skips, masks and takes whole: what the kernel computes at run time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from rockgen.core.extents import ceil_div
from rockgen.core.spec import Entry
from rockgen.errors import RockgenError

if TYPE_CHECKING:
    from rockgen.core.masks import Bound
    from rockgen.passes.planning.kernel_plan import Plan

MAX_WALKS = 2**20


class Bounds(NamedTuple):
    """One batch entry's run-time data. None is a bound that the attention lacks."""

    last_valid_kv_index: int | None
    first_valid_kv_index: int | None
    prefix_offset: int | None


class Walk(NamedTuple):
    """Neighbouring tiles from key `origin` on: `leading` masked ones, `whole` ones, then masked ones up to `tiles`."""

    origin: int
    tiles: int
    leading: int
    whole: int


@dataclass(frozen=True)
class Tiles:
    """Per kind of batch entry, the walks of each query tile: one, or one per split where a graph fixes the borders."""

    entries: dict[Bounds, list[list[Walk]]]
    batch: Counter[Bounds]

    def total(self, field: str) -> int:
        """Of a field of all walks, for one group of packed heads."""
        return sum(
            self.batch[bounds] * getattr(walk, field)
            for bounds, rows in self.entries.items()
            for walks in rows
            for walk in walks
        )


def batch_bounds(plan: Plan, given: Mapping[str, Sequence[int] | None]) -> list[Bounds]:
    """`given` has values per batch entry, by the names of the flags. A bound without any is at its widest, or 0.

    The list has one item where all entries are alike.
    """
    attention = plan.attention

    def values(name: str, bound: Bound | None, usual: int) -> Sequence[int | None]:
        if bound is None or bound.constant is not None:
            return [None if bound is None else bound.constant]
        found = given.get(name) or [usual]
        if len(found) not in (1, attention.batch):
            raise RockgenError(
                f"{name} must contain one value per group (expected {attention.batch}, got {len(found)})"
            )
        return found

    columns = [
        values("last_valid_kv_index", attention.masks.last_valid_kv_index, attention.key_count - 1),
        values("first_valid_kv_index", attention.masks.first_valid_kv_index, 0),
        values("prefix_offset", attention.masks.prefix_offset, 0),
    ]
    return [Bounds(*(column[entry % len(column)] for column in columns)) for entry in range(max(map(len, columns)))]


def walk_tiles(plan: Plan, bounds: Sequence[Bounds]) -> Tiles:
    attention = plan.attention
    batch = Counter(bounds) if len(bounds) > 1 else Counter({bounds[0]: attention.batch})
    borders = plan.tiling.splits if attention.split_length else 1
    if len(batch) * plan.row_tiles * borders > MAX_WALKS:
        raise RockgenError(f"too large to count: over {MAX_WALKS} query tiles differ; take fewer rows or groups")
    entries = {entry: [list(_walks(plan, entry, tile)) for tile in range(plan.row_tiles)] for entry in batch}
    return Tiles(entries, batch)


def rows_of(plan: Plan, row_tile: int) -> tuple[int, int]:
    """The first and the last."""
    tiling = plan.tiling
    last = min((row_tile + 1) * tiling.block_m, plan.packed_rows) - 1
    return row_tile * tiling.block_m // tiling.packed_heads, last // tiling.packed_heads


def _walks(plan: Plan, bounds: Bounds, row_tile: int) -> Iterator[Walk]:
    attention, rows = plan.attention, rows_of(plan, row_tile)
    entry = Entry(attention.masks, tuple(bounds._asdict().items()), range(attention.rows), range(attention.key_count))
    length = attention.split_length or attention.key_count
    for low in range(0, attention.key_count, length):
        visible = entry.visible(within=(low, low + length))
        yield _walk(plan, [visible.row_begin(row) for row in rows], [visible.row_end(row) for row in rows])


def _walk(plan: Plan, begins: Sequence[int], ends: Sequence[int]) -> Walk:
    """`begins` and `ends` are those of the tile's first row and of its last."""
    size, origin = plan.tiling.block_n, begins[0] & -plan.key_alignment
    count = ceil_div(ends[1] - origin, size) if ends[1] > begins[0] else 0
    leading = min(ceil_div(begins[1] - origin, size), count)
    return Walk(origin, count, leading, min(max((ends[0] - origin) // size, leading), count) - leading)
