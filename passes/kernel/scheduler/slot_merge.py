"""The kernel that merges the splits of a packed batch, for all its kinds of tile.

The work follows the slots, so a tile has as many workgroups as it has splits, and a tile with one split has none.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

from rockgen.core.extents import Extent, ceil_div, smallest
from rockgen.passes.bits import powers
from rockgen.passes.kernel.attention.epilogue import Destination
from rockgen.passes.kernel.attention.merge import (
    LARGE_ROWS,
    MAX_SPLIT_LANES,
    SPLITS_PER_LANE,
    THREADS,
    WORKGROUPS_PER_UNIT,
    Merge,
    give_registers,
    piece_and_lane,
)
from rockgen.passes.kernel.ir.control import when
from rockgen.passes.kernel.ir.values import Val, constant, divide_up, maximum, minimum, select, unravel
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.scheduler.work_list import WorkList, read_item

_VALUES_PER_WORKGROUP = 4096  # Of a tile's. Two splits of a larger tile would take it in too many turns.


@dataclass(frozen=True)
class MergeSlots:
    lists: tuple[WorkList, ...]
    partials: tuple[Destination, ...]  # By tile.
    merged: Destination
    compute_units: int
    zeroes_nan_rows: bool = False

    @property
    def workgroups(self) -> Extent:
        """All are resident at once, so that a batch with no splits pays for one look at the counts."""
        kinds = zip(self.lists, self.partials, strict=True)
        most = sum(listed.slots * (partial.output.shape[1] * _parts(partial)) for listed, partial in kinds)
        return smallest(most, WORKGROUPS_PER_UNIT * self.compute_units)

    def emit(self, frame: Frame) -> None:
        give_registers(frame, self.merged)
        # The lists were whole before the previous kernel let this one start.
        counts = [listed.counts(frame).slots for listed in self.lists]
        frame.isa.wait_for_previous_kernel()
        for listed, partial, slots in zip(self.lists, self.partials, counts, strict=True):
            is_large = frame.isa.target.warpgroups and partial.output.shape[3] > LARGE_ROWS
            merge = Merge(partial, self.merged, 1, self.zeroes_nan_rows, is_large=is_large)
            self._merge_kind(frame, listed, merge, slots)

    def _merge_kind(self, frame: Frame, listed: WorkList, merge: Merge, slots: Val) -> None:
        isa, parts, (_, groups, _, tile_rows, _) = frame.isa, _parts(merge.partial), merge.partial.output.shape
        heads, row_pieces = self.merged.output.shape[1] // groups, merge.row_pieces

        def merge_share(number: Val) -> None:
            part, group = unravel(number, (parts, groups))
            item = read_item(frame, listed.slot_line(frame, number // (parts * groups)))
            batch = minimum(item.sequence, self.merged.output.shape[0] - 1)
            doubles = (select(item.splits > lanes * SPLITS_PER_LANE, 1, 0) for lanes in powers(MAX_SPLIT_LANES))
            shift = reduce(Val.__add__, doubles)
            lanes, per_turn = constant(1) << shift, constant(THREADS) >> shift
            own, lane = piece_and_lane(isa, lanes)
            pieces = minimum(item.end * heads - item.first_row, tile_rows) * row_pieces

            def merge_pieces(turn: Val) -> None:
                piece = turn * per_turn + own
                column, row = (index := minimum(piece, pieces - 1)) % row_pieces * merge.width, index // row_pieces
                slots = item.slot - item.split, item.splits
                total = merge.total(frame, (constant(0), group, row, column), slots, lane, lanes)
                with when(lane.equals(0) & (piece < pieces)):
                    head, position = group * heads + (packed := item.first_row + row) % heads, packed // heads
                    merge.store(frame, (batch, head, position, column), total)

            isa.stride(item.split * parts + part, divide_up(pieces, per_turn), item.splits * parts, merge_pieces)

        isa.stride(isa.workgroup_id(), slots * (groups * parts), maximum(constant(self.workgroups), 1), merge_share)


def _parts(partial: Destination) -> int:
    *_, rows, head_dim = partial.output.shape
    return ceil_div(rows * head_dim, _VALUES_PER_WORKGROUP)
