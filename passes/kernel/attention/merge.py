"""The kernel that merges partial results. Idle splits, whose LSE is -inf, add nothing."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from math import prod

from rockgen.core.dtypes import F32
from rockgen.core.extents import Extent, ceil_div, highest, largest, lowest, one_if_below, smallest
from rockgen.core.fused_work import leaf_of
from rockgen.core.views import View
from rockgen.passes.bits import log2, powers
from rockgen.passes.kernel.attention.epilogue import VALUE_AXIS, Destination
from rockgen.passes.kernel.attention.softmax import RowResult, inverse_or_zero, lse_weight
from rockgen.passes.kernel.ir.control import loop, update_if, when
from rockgen.passes.kernel.ir.values import (
    FALSE,
    Val,
    constant,
    divide_up,
    float_maximum,
    fma,
    index,
    int_attribute,
    minimum,
    select,
    unravel,
    vector,
)
from rockgen.passes.kernel.isa.base import Isa
from rockgen.passes.kernel.isa.expressions import LN_2
from rockgen.passes.kernel.isa.frame import Frame

THREADS = 256
WORKGROUPS_PER_UNIT = 4  # That are resident at once.
MAX_SPLIT_LANES = 16
LARGE_ROWS = 32  # Of a tile whose merge is bound by its instructions rather than by their latency.
SPLITS_PER_LANE = 4  # Loaded together, so that their latencies overlap.
RESIDENT_THREADS = 2**17  # About what a chip runs at once. More lanes than these would slow every sequence.
Place = tuple[Val, Val, Val, Val]  # A batch entry, a head, a row and a first column.
_Sums = tuple[Val, Val, Val]  # A row's maximum and sum, and a piece's values.


@dataclass(frozen=True)
class Merge:
    """A thread takes a few neighbouring outputs of one row. Several lanes of a wave share out the splits."""

    partial: Destination
    merged: Destination
    splits: Extent  # Per sequence; when balanced, on average.
    zeroes_nan_rows: bool = False
    long_splits: Extent = 0  # When balanced, about what one long sequence among short ones needs lanes for.
    omits_softmax: bool = False  # The splits all have the weight 1, and their sum is not divided.
    stretches: Extent = 0  # Of a stream of keys. At most one sequence ends in each after a cut.
    resident: int = 0  # After such a stream, the workgroups that the chip runs at once.
    is_large: bool = False  # The partial results are tall tiles.

    @property
    def buffers(self) -> tuple[list[View], list[View]]:
        """What it reads and writes, where no two share a buffer."""
        read, written = ([item for item in (side.lse, side.output) if item] for side in (self.partial, self.merged))
        return read, written

    @property
    def width(self) -> int:
        return min(4, *(side.output.vector_width(VALUE_AXIS) for side in (self.partial, self.merged)))

    @property
    def row_pieces(self) -> int:
        return self.merged.output.shape[VALUE_AXIS] // (self.width * len(self._chunk_starts))

    @property
    def _chunk_starts(self) -> range:
        """Of a piece's runs of columns. Two halve the arithmetic on the splits' weights, which bounds a large merge."""
        head_dim = self.merged.output.shape[VALUE_AXIS]
        halves = self.is_large and self.merged.output_work is None and head_dim % (2 * self.width) == 0
        return range(0, head_dim, head_dim // 2 if halves else head_dim)

    @property
    def _split_lanes(self) -> Extent:
        """The power of two that takes all splits in one round, up to the limit."""
        affordable = RESIDENT_THREADS * SPLITS_PER_LANE // prod(self._pieces) if self.long_splits != 0 else 0
        splits = largest(self.splits, smallest(self.long_splits, affordable))
        if self.partial.firsts:
            splits = smallest(splits, RESIDENT_THREADS * SPLITS_PER_LANE // prod(self._pieces))
        return prod(1 + one_if_below(lanes * SPLITS_PER_LANE, splits) for lanes in powers(MAX_SPLIT_LANES))

    @property
    def _pieces(self) -> tuple[Extent, ...]:
        """What a piece's number counts, fastest first."""
        batch, heads, _, rows, _ = self.merged.output.shape
        return self.row_pieces, rows, heads, smallest(batch, self.stretches) if self.partial.firsts else batch

    @property
    def _turns(self) -> Extent:
        return ceil_div(prod((self._split_lanes, *self._pieces)), THREADS)

    @property
    def workgroups(self) -> Extent:
        """After a stream all are resident at once, since most of their turns may find nothing to merge."""
        return smallest(self._turns, self.resident) if self.partial.firsts else self._turns

    def _place(self, isa: Isa, turn: Val) -> tuple[Place, Val, Val]:
        """Also the thread's lane among those that share it, and whether it exists."""
        # Whole groups of lanes may repeat the last piece: all must stay for the exchange.
        own, lane = piece_and_lane(isa, self._split_lanes)
        piece, pieces = turn * (THREADS // self._split_lanes) + own, prod(self._pieces)
        column, row, head, batch = unravel(minimum(piece, pieces - 1), self._pieces)
        return (batch, head, row, column * self.width), lane, piece < pieces

    def emit(self, frame: Frame) -> None:
        isa, lanes = frame.isa, self._split_lanes
        give_registers(frame, self.merged)
        if self.partial.firsts is not None:
            isa.wait_for_previous_kernel()
            turns, peers = constant(self._turns), constant(self.resident)
            isa.stride(isa.workgroup_id(), turns, peers, partial(self._merge_cut_sequence, frame))
            return
        (batch, head, row, column), lane, exists = self._place(isa, isa.workgroup_id())

        # These were whole before the previous kernel started.
        fetched = self.merged.fetch_for_output(frame, (batch, head, constant(0), row, column), self.width)
        isa.wait_for_previous_kernel()
        first, count = constant(0), constant(self.splits)
        if self.partial.shares is not None:
            shares = frame.tensor(self.partial.shares)
            first, count = shares.load_from(shares.at(batch), 2)
        total = self.total(frame, (batch, head, row, column), (first, count), lane, lanes)
        with when(lane.equals(0) & exists):
            self.store(frame, (batch, head, row, column), total, fetched)

    def _merge_cut_sequence(self, frame: Frame, turn: Val) -> None:
        """In a batch of more sequences than stretches, a place's entry is the stretch in which the sequence ends."""
        assert self.partial.shares is not None and self.partial.firsts is not None
        (entry, head, row, column), lane, exists = self._place(frame.isa, turn)
        firsts, shares = frame.tensor(self.partial.firsts), frame.tensor(self.partial.shares)
        by_stretch = constant(self.stretches) < (sequences := self.merged.output.shape[0])
        batch = update_if(by_stretch, entry, lambda: firsts.read(entry))
        nothing = [constant(0), constant(0)]
        first, count = update_if(batch < sequences, nothing, lambda: list(shares.load_from(shares.at(batch), 2)))
        is_cut = (count > 1) & (~by_stretch | (first + count - 1).equals(batch + entry))
        with when(frame.isa.any(is_cut)):
            batch = minimum(batch, sequences - 1)
            fetched = self.merged.fetch_for_output(frame, (batch, head, constant(0), row, column), self.width)
            slots = first, select(is_cut, count, 0)
            total = self.total(frame, (batch, head, row, column), slots, lane, self._split_lanes)
            with when(lane.equals(0) & exists & is_cut):
                self.store(frame, (batch, head, row, column), total, fetched)

    def total(self, frame: Frame, place: Place, slots: tuple[Val, Val], lane: Val, lanes: Extent | Val) -> RowResult:
        """Of a piece of the partial results, over the slots from the first on. `lanes` lanes share these."""
        assert self.partial.lse is not None
        isa, width, (batch, head, row, column), (first, count) = frame.isa, self.width, place, slots
        outputs, lses = frame.tensor(self.partial.output), frame.tensor(self.partial.lse)
        totals = None if self.partial.totals is None else frame.tensor(self.partial.totals)

        def add_splits(together: int, round_: Val, state: _Sums) -> _Sums:
            parts = []
            for step in range(together):
                split = (round_ * together + step) * lanes + lane
                slot = first + minimum(split, count - 1)
                lse = select(split < count, lses.read(batch, head, slot, row).to(F32), -math.inf)
                start = outputs.at(batch, head, slot, row, column)
                runs = [start + outputs.byte_offset(VALUE_AXIS, constant(at)) for at in self._chunk_starts[1:]]
                output, *others = (run.load(outputs.dtype, width).to(F32) for run in (start, *runs))
                output = vector([item for run in (output, *others) for item in run.elements()]) if others else output
                parts.append((lse, totals.read(batch, head, slot, row) if totals else constant(1, F32), output))
            row_max, row_sum, values = state
            new_max = reduce(float_maximum, (lse for lse, _, _ in parts), row_max)
            weight = lse_weight(isa, row_max, new_max)
            row_sum, values = row_sum * weight, values * weight
            for lse, own_total, output in parts:
                weight = lse_weight(isa, lse, new_max) * own_total
                row_sum, values = row_sum + weight, select(lse.equals(-math.inf), values, fma(output, weight, values))
            return new_max, row_sum, values

        start = constant(-math.inf, F32), constant(0, F32), constant(0, F32, width * len(self._chunk_starts))

        def in_rounds() -> _Sums:
            return loop(0, divide_up(count, lanes * SPLITS_PER_LANE), start, partial(add_splits, SPLITS_PER_LANE))

        def over_lanes(row_max: Val, row_sum: Val, values: Val) -> list[Val]:
            new_max = _reduce(isa, row_max, lanes, float_maximum)
            weight = lse_weight(isa, row_max, new_max)
            parts = row_sum, *values.elements()
            return [new_max, *(_reduce(isa, part * weight, lanes, Val.__add__) for part in parts)]

        def pair() -> list[Val]:
            row_max, row_sum, values = update_if(count > 0, start, partial(add_splits, 2, constant(0), start))
            return [row_max, row_sum, *values.elements()]

        # Most sequences of a large batch are cut once.
        is_pair = ~isa.any(count > 2) & index(lanes).equals(1) if self.is_large else FALSE
        result = update_if(is_pair, [*start[:2], *start[2].elements()], pair)
        row_max, row_sum, *sums = update_if(~is_pair, result, lambda: over_lanes(*in_rounds()))
        return RowResult(row_max, row_sum, sums)

    def store(self, frame: Frame, place: Place, total: RowResult, fetched: list[Val] | None = None) -> None:
        isa, (batch, head, row, column), row_sum = frame.isa, place, total.row_sum
        factor = 1 if self.omits_softmax else inverse_or_zero(isa, row_sum)

        def lse() -> Val:
            return fma(isa.log2(row_sum), LN_2, total.row_max)

        of_row, reads_lse = (batch, head, constant(0), row), leaf_of(self.merged.output_work, "lse")
        for number, at in enumerate(self._chunk_starts):
            merged = vector(total.values[number * self.width :][: self.width]) * factor
            if self.zeroes_nan_rows:
                merged = vector([select(row_sum > 0, value, 0.0) for value in merged.elements()])
            self.merged.store_output(frame, (*of_row, column + at), merged, lse() if reads_lse else None, fetched)
        if self.merged.lse is not None:
            with when(column.equals(0)):
                self.merged.store_lse(frame, of_row, lse())


def give_registers(frame: Frame, merged: Destination) -> None:
    """Left to itself, ptxas saves them by waiting for one split's loads after another. Fused work may need more."""
    if frame.isa.target.warpgroups and merged.output_work is None:
        frame.function.attributes["nvvm.minctasm"] = int_attribute(WORKGROUPS_PER_UNIT)


def piece_and_lane(isa: Isa, lanes: Extent | Val) -> tuple[Val, Val]:
    """A thread's piece among the workgroup's, and its place among the lanes that share it.

    Those lie far apart in the wave, so that neighbours read neighbouring bytes of one split.
    """
    wave = isa.target.wave_size
    if isinstance(lanes, int) and lanes == 1:
        return isa.thread, constant(0)
    shifts = (select(index(lanes) > distance, 1, 0) for distance in powers(MAX_SPLIT_LANES))
    shift = log2(wave) - reduce(Val.__add__, shifts)
    return (isa.thread // wave << shift) + (isa.lane & (constant(1) << shift) - 1), isa.lane >> shift


def _reduce(isa: Isa, value: Val, lanes: Extent | Val, combine: Callable[[Val, Val], Val]) -> Val:
    """Over the lanes that share a piece."""
    least, most = (1, MAX_SPLIT_LANES) if isinstance(lanes, Val) else (lowest(lanes), highest(lanes))
    for distance in powers(most):
        combined = isa.reduce_lanes(value, [isa.target.wave_size // 2 // distance], combine)
        value = combined if distance < least else select(index(lanes) > distance, combined, value)
    return value
