"""Sequences that lie one after another in a tensor, with their starts in cu_seqlens.

The starts are run-time data. Whatever they hold, no access leaves the tensors.
"""

from __future__ import annotations

from dataclasses import dataclass

from rockgen.core.dtypes import I32
from rockgen.core.extents import Extent, ceil_div
from rockgen.core.views import View
from rockgen.passes.kernel.control import loop
from rockgen.passes.kernel.frame import Frame
from rockgen.passes.kernel.values import Val, clamp, constant, maximum, minimum, select
from rockgen.passes.planning.plan import Plan

SEQUENCES_PER_LANE = 4  # Loaded together, so that their latencies overlap.


@dataclass(frozen=True)
class PackedRows:
    """The rows of the sequence that a workgroup works on."""

    start: Val
    end: Val
    is_idle: Val  # The tile has no rows, or they are the padding after the last sequence. It sees no key.


def _start(frame: Frame, starts: View, sequence: Val, total: Extent) -> Val:
    return clamp(frame.tensor(starts).read(sequence), 0, total).to(I32)


def packed_range(frame: Frame, starts: View, sequence: Val, total: Extent) -> tuple[Val, Val]:
    start = _start(frame, starts, sequence, total)
    return start, maximum(_start(frame, starts, sequence + 1, total), start)


def find_sequence(frame: Frame, plan: Plan, tile: Val) -> tuple[Val, PackedRows, Val]:
    """The batch entry of a query tile, its rows, and the tile's first packed row.

    Sequence b's tiles start at number (its first packed row) // blockM + b, which leaves each sequence enough.
    """
    isa, attention, tiling = frame.isa, plan.attention, plan.tiling
    starts, batch, wave = attention.cu_seqlens_q, attention.batch, plan.target.wave_size
    assert starts is not None

    def first_tile(sequence: Val, start: Val) -> Val:
        return start * tiling.packed_heads // tiling.block_m + sequence

    def search(round_: Val, last: Val) -> Val:
        for step in range(SEQUENCES_PER_LANE):
            sequence = minimum((round_ * SEQUENCES_PER_LANE + step) * wave + isa.lane, batch)
            has_begun = first_tile(sequence, _start(frame, starts, sequence, attention.rows)) <= tile
            last = select(has_begun, sequence, last)
        return last

    last = loop(0, ceil_div(batch + 1, SEQUENCES_PER_LANE * wave), constant(0), search)
    sequence = isa.wave_maximum(last)
    is_padding, entry = sequence.equals(batch), minimum(sequence, batch - 1)
    start, end = packed_range(frame, starts, entry, attention.rows)
    start, end = select(is_padding, end, start), select(is_padding, attention.rows, end)
    own_tile = tile - first_tile(sequence, start)
    first_row = start * tiling.packed_heads + clamp(own_tile, 0, plan.row_tiles) * tiling.block_m
    first_row = minimum(first_row, end * tiling.packed_heads)
    is_idle = is_padding | first_row.equals(end * tiling.packed_heads)
    return entry, PackedRows(start, end, is_idle), first_row
