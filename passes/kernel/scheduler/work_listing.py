"""The kernel that deals the sequences of a packed batch to the kinds of tile, and gives each its share of the splits.

A workgroup lists one kind's work, the longest first. A thread takes a sequence, and then an item.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from rockgen.core.dtypes import F32, I32
from rockgen.core.extents import MAX_EXTENT, ceil_div, largest
from rockgen.passes.bits import powers
from rockgen.passes.kernel.attention.visibility import whole_sequence
from rockgen.passes.kernel.ir.control import loop, update_if, when
from rockgen.passes.kernel.ir.pointers import Pointer
from rockgen.passes.kernel.ir.values import (
    FALSE,
    TRUE,
    Val,
    clamp,
    constant,
    divide_up,
    float_maximum,
    fma,
    maximum,
    minimum,
    select,
    vector,
)
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.scheduler.work_list import LINE_WORDS, Counts, Item, WorkList, load_line, store_line
from rockgen.passes.planning.hopper import WarpgroupPlan
from rockgen.passes.planning.kernel_plan import DECODE_ROWS
from rockgen.passes.planning.splits import (
    MAX_SPLITS,
    PREFILL_TILES_PER_SPLIT,
    START_TILES,
    prefill_tiles_per_split,
    resident_workgroups,
)
from rockgen.passes.planning.tile_kinds import TileKind

THREADS = 256
_ENTRY_BYTES, _LINE_BYTES = 4 * I32.size, LINE_WORDS * I32.size
LDS_BYTES = THREADS * (_ENTRY_BYTES + _LINE_BYTES)
_READ_TOGETHER = 8
# What the matrix units compute while a byte arrives from memory, less a margin. An H200 has about 190, an H100 260.
_FLOPS_PER_BYTE = 140
_DECODE_UNITS = 0.6  # The share of the units that keeps memory busy.
# Measured on an H200, in the time of a key tile: what a latent split takes to start and to store, and to be merged.
_SPLIT_TILES, _MERGE_TILES = 4.7, 0.04
_ROUNDING_LOSS = 1.1  # Splits in proportion to each sequence's length still differ in theirs.
_WORTH_A_CUT = 1.5  # In shares. A decode of less stays whole.
_SHORT_SPLIT = 12  # In key tiles.
_EXCESS = 1 + 2.0**-10  # Keeps a share that is a whole number from being rounded down.


@dataclass(frozen=True)
class ListWork:
    kinds: tuple[TileKind, ...]
    lists: tuple[WorkList, ...]
    follows_slots: bool = False  # The kernel before it finds how many keys each row lists.

    def emit(self, frame: Frame) -> None:
        frame.isa.let_next_kernel_start()
        for number, (kind, listed) in enumerate(zip(self.kinds, self.lists, strict=True)):
            with when(frame.isa.workgroup_id().equals(number)):
                takes_full = constant(kind.is_small) > 0 if self.follows_slots else FALSE
                with when(~takes_full if self.follows_slots else FALSE):
                    frame.isa.wait_for_previous_kernel()
                _Listing(frame, kind, listed, takes_full).emit()
        if self.follows_slots:
            frame.isa.wait_for_previous_kernel()


@dataclass(frozen=True)
class _Sequence:
    number: Val
    start: Val
    end: Val
    query_tiles: Val  # 0 if it is another kind's.
    key_tiles: Val


@dataclass(frozen=True)
class _Totals:
    query_tiles: Val
    key_tiles: Val  # Over all query tiles, in f32.
    later_key_tiles: Val  # Of the shorter kinds' sequences, whose kernels follow.
    longest: Val  # The most key tiles of one query tile.


def _capped_sum(left: Val, right: Val) -> Val:
    return left + minimum(right, MAX_EXTENT - left)


class _Listing:
    def __init__(self, frame: Frame, kind: TileKind, listed: WorkList, takes_full: Val) -> None:
        """With `takes_full`, each sequence is one row whose list counts as full, so no length is waited for."""
        self._takes_full = takes_full
        self._frame, self._isa, self._kind, self._plan, self._list = frame, frame.isa, kind, kind.plan, listed
        self._count = kind.plan.attention.batch + 1
        self._rounds = ceil_div(self._count, THREADS)

    def emit(self) -> None:
        totals = self._totals()
        # Only starts that do not rise can overrun the list. Such a call's results have no meaning.
        rounds = select(totals.query_tiles <= self._kind.query_tiles, constant(self._rounds), 0)
        counts = loop(0, rounds, (constant(0), constant(0)), lambda round_, counts: self._add(round_, totals, *counts))
        with when(self._isa.thread.equals(0)):
            units = self._units(counts[0], totals)
            self._list.write_counts(self._frame, Counts(*counts, units, totals.key_tiles.bitcast(I32)))

    def _units(self, items: Val, totals: _Totals) -> Val:
        """Decodes keep memory busy from a part of the chip. So a prefill takes more rounds, and leaves them units."""
        plan, units = self._plan, resident_workgroups(self._plan)
        if not (isinstance(plan, WarpgroupPlan) and plan.consumers > 1):
            return constant(units)
        workgroups = items * self._kind.workgroups_per_item
        decodes = totals.later_key_tiles * self._read_cost * self._isa.reciprocal(totals.key_tiles + 1)
        slowdown = fma(decodes, _DECODE_UNITS, 1.0)
        stretched = workgroups.to(F32) * slowdown * (1 / units)
        rounds = select(stretched < MAX_EXTENT, stretched.to(I32), MAX_EXTENT)
        in_rounds = select(rounds > divide_up(workgroups, units), divide_up(workgroups, maximum(rounds, 1)), units)
        # Tiles of many lengths even out over any number of units.
        is_uneven = totals.key_tiles < totals.query_tiles.to(F32) * totals.longest.to(F32) * 0.75
        is_uneven &= items.equals(totals.query_tiles)
        fewer = select(decodes > 0, self._isa.reciprocal(slowdown) * units + 1, float(units)).to(I32)
        return select(is_uneven, minimum(fewer, units), in_rounds)

    def _sequence(self, round_: Val) -> _Sequence:
        number = round_ * THREADS + self._isa.thread
        plan, is_present = self._plan, number < self._plan.attention.batch

        def read() -> tuple[Val, Val, Val]:
            rows, visibility = whole_sequence(self._frame, plan, number)
            return rows.start, rows.end, minimum(visibility.tiles, plan.most_tiles)

        full = constant(0), select(is_present, 1, 0), select(is_present, constant(plan.most_tiles), 0)
        start, end, key_tiles = update_if(~self._takes_full, full, read)
        is_own = (end - start > self._kind.above_rows) & (end - start <= self._kind.most_rows)
        return _Sequence(number, start, end, select(is_own, self._query_tiles(start, end), 0), key_tiles)

    def _query_tiles(self, start: Val, end: Val) -> Val:
        return divide_up((end - start) * self._plan.tiling.packed_heads, self._plan.tiling.block_m)

    def _is_decode(self, sequence: _Sequence) -> Val:
        return (sequence.query_tiles <= 1) | (sequence.end - sequence.start <= DECODE_ROWS)

    def _mean_tiles(self, sequence: _Sequence) -> Val:
        """Under a causal mask, a prompt's earlier query tiles see fewer keys. The list has room for down to half."""
        tiles, masks = sequence.key_tiles, self._plan.attention.masks
        if masks.causal and not masks.look_backs:
            fewer = clamp((sequence.end - sequence.start) // (2 * self._plan.tiling.block_n), 0, tiles // 2)
            tiles -= select(self._is_decode(sequence), 0, fewer)
        return tiles.to(F32)

    def _totals(self) -> _Totals:
        def add(round_: Val, totals: _Totals) -> _Totals:
            sequence = self._sequence(round_)
            key_tiles, is_later = sequence.key_tiles.to(F32), sequence.end - sequence.start <= self._kind.above_rows
            return _Totals(
                _capped_sum(totals.query_tiles, sequence.query_tiles),
                totals.key_tiles + self._mean_tiles(sequence) * sequence.query_tiles.to(F32),
                totals.later_key_tiles + select(is_later, key_tiles, 0.0),
                maximum(totals.longest, select(sequence.query_tiles > 0, sequence.key_tiles, 0)),
            )

        isa, lanes = self._isa, self._plan.target.wave_size
        own = loop(0, self._rounds, _Totals(constant(0), constant(0, F32), constant(0, F32), constant(0)), add)
        sums: list[Callable[[Val, Val], Val]] = [_capped_sum, Val.__add__, Val.__add__, maximum]
        parts = list(zip(vars(own).values(), sums, strict=True))
        words = [isa.reduce_lanes(value, powers(lanes), add).bitcast(I32) for value, add in parts]
        with when(isa.lane.equals(0)):
            store_line(self._line(isa.thread // lanes), words)
        isa.barrier()
        waves = [load_line(self._line(wave)) for wave in range(THREADS // lanes)]
        return _Totals(
            *(reduce(add, (wave[at].bitcast(value.dtype) for wave in waves)) for at, (value, add) in enumerate(parts))
        )

    def _splits(self, round_: Val, sequence: _Sequence, totals: _Totals) -> Val:
        """A decode is cut until its kind fills the chip `decode_rounds` times, and a prefill until it does so once."""
        isa, kind, tiles = self._isa, self._kind, sequence.key_tiles
        resident = kind.resident_items * _EXCESS
        share = tiles.to(F32) * isa.reciprocal(totals.key_tiles + 2.0**-20) * resident
        share = select(sequence.query_tiles > 0, share, 0.0)
        rounds = share * kind.decode_rounds
        is_measured = self._plan.target.splits_in_rounds and not isinstance(self._plan, WarpgroupPlan)
        decode = maximum(rounds.to(I32), select(rounds > (_WORTH_A_CUT if is_measured else _EXCESS**2), 2, 1))
        if is_measured:
            decode = select(self._suits_one_round(totals), share.to(I32), decode)
        decode = minimum(decode, tiles // kind.tiles_per_split)
        if kind.has_costly_splits:
            decode = self._in_even_rounds(round_, sequence, totals, decode)
        shortest = max(prefill_tiles_per_split(self._plan), kind.tiles_per_split)
        prefill = select(tiles < PREFILL_TILES_PER_SPLIT, 1, minimum(share.to(I32), tiles // shortest))
        if self._plan.target.early_launch:
            # It need only end with the decodes, which run on the units that it leaves.
            whole = totals.key_tiles + totals.later_key_tiles * self._read_cost + 2.0**-20
            prefill = minimum(prefill, (tiles.to(F32) * isa.reciprocal(whole) * resident).to(I32) + 1)
        return clamp(select(self._is_decode(sequence), decode, prefill), 1, MAX_SPLITS)

    def _suits_one_round(self, totals: _Totals) -> Val:
        """Whether the splits are short anyway, or equal sequences fill the chip with whole numbers of them."""
        isa, resident, longest = self._isa, self._kind.resident_items, totals.longest.to(F32)
        ideal = totals.key_tiles * (1 / (resident * _EXCESS))
        cuts = (longest * isa.reciprocal(ideal + 2.0**-20)).to(I32).to(F32)
        is_even = totals.query_tiles.to(F32) * longest < totals.key_tiles * _ROUNDING_LOSS
        is_short = (ideal < _SHORT_SPLIT) & (totals.query_tiles <= int(resident))
        return is_short | (is_even & (longest < cuts * ideal * _ROUNDING_LOSS))

    def _in_even_rounds(self, round_: Val, sequence: _Sequence, totals: _Totals, otherwise: Val) -> Val:
        """Whole tiles fill as many rounds as they can, and the rest are cut alike. Unless another way is quicker."""
        isa, kind, resident = self._isa, self._kind, max(int(self._kind.resident_items), 1)
        count = maximum(totals.query_tiles, 1)
        whole_rounds, of_a_sequence = (count - 1) // resident, divide_up(count, largest(self._count - 1, 1))
        rest = minimum(divide_up(count - whole_rounds * resident, of_a_sequence) * of_a_sequence, count)
        mean, longest = totals.key_tiles * isa.reciprocal(count.to(F32)), totals.longest.to(F32)
        before = whole_rounds.to(F32) * (mean + START_TILES)
        # The shortest tiles come last. Lengths are taken to spread evenly about their mean.
        last = select(whole_rounds > 0, float_maximum(mean * 2 - longest, mean.like(0)), longest)
        best, splits = float_maximum(before + last, longest) + START_TILES, constant(1)
        for rounds in range(1, kind.decode_rounds + 1):
            cuts = maximum(minimum(constant(rounds * resident) // rest, totals.longest // kind.tiles_per_split), 1)
            piece = select(whole_rounds > 0, mean, longest) * isa.reciprocal(cuts.to(F32)) + _SPLIT_TILES
            ends = before + piece * divide_up(rest * cuts, resident).to(F32)
            time = float_maximum(ends, select(whole_rounds > 0, longest, 0.0)) + (rest * cuts).to(F32) * _MERGE_TILES
            best, splits = select(time < best, time, best), select(time < best, cuts, splits)

        def is_among_first() -> Val:
            earlier = self._sort(constant(0), sequence.query_tiles, constant(0), constant(THREADS))[1]
            isa.barrier()
            return round_.equals(0) & (earlier + sequence.query_tiles <= rest)

        is_cut = update_if((whole_rounds > 0) & (splits > 1), TRUE, is_among_first)
        even = select(is_cut, minimum(splits, sequence.key_tiles // kind.tiles_per_split), 1)
        overhead = kind.decode_rounds * (_SPLIT_TILES + resident * _MERGE_TILES)
        by_length = fma(totals.key_tiles, _ROUNDING_LOSS / resident, overhead)
        splits, best = select(best < by_length, even, otherwise), select(best < by_length, best, by_length)
        time, in_one_round = self._in_one_round(sequence, totals, resident)
        return select(time < best, in_one_round, splits)

    def _in_one_round(self, sequence: _Sequence, totals: _Totals, resident: int) -> tuple[Val, Val]:
        """The time and the splits where all are cut to one length, at which they fit the chip however each rounds."""
        kind, count = self._kind, totals.query_tiles.to(F32)
        length = (totals.key_tiles - count) * self._isa.reciprocal(maximum(resident - totals.query_tiles, 1).to(F32))
        tiles = select(length < totals.longest.to(F32), length.to(I32) + 1, totals.longest)
        tiles = maximum(tiles, kind.tiles_per_split)
        splits = minimum(divide_up(sequence.key_tiles, tiles), sequence.key_tiles // kind.tiles_per_split)
        merged = fma(totals.key_tiles, self._isa.reciprocal(tiles.to(F32)), count * 0.5)
        time = fma(merged, _MERGE_TILES, tiles.to(F32) + _SPLIT_TILES)
        return select(totals.query_tiles < resident, time, math.inf), splits

    @property
    def _read_cost(self) -> float:
        """The time to read a key, against that of its products with one query tile."""
        attention, size = self._plan.attention, self._plan.cache_bytes_per_key
        return size * _FLOPS_PER_BYTE / (2 * self._plan.tiling.block_m * (attention.head_dim + attention.head_dim_v))

    def _entry(self, number: Val | int) -> Pointer:
        return self._frame.lds + number * _ENTRY_BYTES

    def _line(self, number: Val | int) -> Pointer:
        return self._frame.lds + (number * _LINE_BYTES + THREADS * _ENTRY_BYTES)

    def _add(self, round_: Val, totals: _Totals, items: Val, slots: Val) -> tuple[Val, Val]:
        """Appends one sequence's items for each thread, and returns the new counts."""
        isa, sequence = self._isa, self._sequence(round_)
        present, splits = minimum(self._count_left(round_), THREADS), self._splits(round_, sequence, totals)
        own_items = sequence.query_tiles * splits
        own_slots = select(splits > 1, own_items, 0)
        length = minimum(select(own_items > 0, sequence.key_tiles // splits, 0), MAX_EXTENT // THREADS)
        rank, first_item, first_slot = self._sort(length, own_items, own_slots, present)
        first_item, first_slot = first_item + items, first_slot + slots
        with when(isa.thread < present):
            line = first_item, first_slot, sequence.number, sequence.start, sequence.end, splits
            store_line(self._line(rank), (*line, first_item + own_items, first_slot + own_slots))
        isa.barrier()
        all_items, all_slots = map(isa.uniform, load_line(self._line(present - 1))[-2:])

        def write(turn: Val, _: tuple[()]) -> tuple[()]:
            number = items + turn * THREADS + isa.thread
            with when(number < all_items):
                self._write(number, self._owner(number, present))
            return ()

        loop(0, divide_up(all_items - items, THREADS), (), write)
        return all_items, all_slots

    def _count_left(self, round_: Val) -> Val:
        return constant(self._count) - round_ * THREADS

    def _sort(self, length: Val, items: Val, slots: Val, present: Val) -> tuple[Val, ...]:
        """How many sequences are longer than this thread's, and their items and slots."""
        key = length * THREADS + (THREADS - 1 - self._isa.thread)
        self._entry(self._isa.thread).store(vector([key, constant(1), items, slots]))
        self._isa.barrier()

        def add(turn: Val, sums: tuple[Val, ...]) -> tuple[Val, ...]:
            for step in range(_READ_TOGETHER):
                other, *counts = self._entry(turn * _READ_TOGETHER + step).load(I32, 4).elements()
                sums = tuple(total + select(other > key, count, 0) for total, count in zip(sums, counts, strict=True))
            return sums

        nothing: tuple[Val, ...] = (constant(0),) * 3
        return loop(0, divide_up(present, _READ_TOGETHER), nothing, add)

    def _owner(self, number: Val, present: Val) -> list[Val]:
        """The line of the last sequence whose items start at or before this one."""
        rank = constant(0)
        for step in reversed(powers(THREADS)):
            later = minimum(rank + step, present - 1)
            rank = select(self._line(later).load(I32) <= number, later, rank)
        return load_line(self._line(rank))

    def _write(self, number: Val, owner: list[Val]) -> None:
        """A sequence's last tiles come first: a prefill's are its longest."""
        first_item, first_slot, sequence, start, end, splits, *_ = owner
        tiling, own = self._plan.tiling, number - first_item
        first_row = start * tiling.packed_heads + (self._query_tiles(start, end) - 1 - own // splits) * tiling.block_m
        item = Item(sequence, start, end, first_row, own % splits, splits, select(splits > 1, first_slot + own, 0))
        store_line(self._list.item_line(self._frame, number), item)
        with when(splits > 1):
            store_line(self._list.slot_line(self._frame, item.slot), item)
