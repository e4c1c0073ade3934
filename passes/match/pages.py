"""A gather through a block table: K or V as a pool of pages."""

from __future__ import annotations

from dataclasses import dataclass

from rockgen.core.dtypes import INT32_MAX
from rockgen.core.polynomials import Size, highest, lowest
from rockgen.passes.match.index import Axis, Index
from rockgen.passes.match.nodes import Node, index_value, postorder
from rockgen.passes.match.simplify import as_index, rebuild


@dataclass(frozen=True)
class Pages:
    """`entry`, a load of the table, gives the coordinate along `pool`."""

    entry: Node
    pool: Axis
    # A negative entry counts from the pool's end, as in PyTorch. Otherwise it is page 0.
    wraps: bool


def read_through_table(chosen: Node, count: Size) -> tuple[Pages, Index] | None:
    """Which of its `count` rows a gather reads, if `chosen` is a multiple of one table's entry plus an index."""
    loads = [node for node in postorder(chosen) if node.op == "load"]
    if len(loads) != 1 or loads[0].type not in ("i32", "i64"):
        return None
    (entry,) = loads

    def row_at(page: Index) -> Index | None:
        return as_index(rebuild(chosen, {entry: index_value(page, entry.type)}.get))

    first, second = row_at(Index(0)), row_at(Index(1))
    if first is None or second is None or (second - first).terms or (second - first).sizes or first.limits[0] < 0:
        return None
    stride = (second - first).offset
    if stride <= 0 or first.sizes or first.limits[1] + stride >= highest(count):
        return None
    pool = Axis("pool", (count - 1 - first.limits[1]) // stride + 1)
    inside = first + pool.index * stride
    if row_at(pool.index) != inside:
        return None

    def clamps_or_leaves(pages: Index, nearest: Size) -> bool:
        """A row outside the gather's operand is undefined, so the nearest page may stand for it."""
        row, unclamped = row_at(pages), first + pages * stride
        return row == first + nearest * stride or (row == unclamped and (nearest != 0 or first.limits[0] < stride))

    far = Axis("far", max(INT32_MAX // stride - highest(pool.extent) - lowest(pool.extent), 2))
    wraps = row_at(pool.index - pool.extent) == inside
    if clamps_or_leaves(far.index + pool.extent, pool.extent - 1) and (
        wraps or clamps_or_leaves(far.index * -1 - 1, 0)
    ):
        return Pages(entry, pool, wraps), inside
    return None
