"""Balanced decodes in one round: the key tiles of all sequences are laid end to end, and cut into equal stretches.

A workgroup takes one stretch for one query tile, and so the end of one sequence, any whole ones, and the start of
another. Sequence b's part in stretch s has slot b + s, so a sequence's slots are neighbours.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

from rockgen.core.dtypes import F32, I32
from rockgen.core.extents import MAX_EXTENT, Extent, ceil_div, largest, one_if_below
from rockgen.passes.bits import powers
from rockgen.passes.kernel.attention.epilogue import Destination
from rockgen.passes.kernel.attention.visibility import Visibility
from rockgen.passes.kernel.attention.work import Work
from rockgen.passes.kernel.ir.control import loop, repeat, update_if, when
from rockgen.passes.kernel.ir.values import TRUE, Val, clamp, constant, divide_up, maximum, minimum, select, vector
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.scheduler.tile_scheduler import SEQUENCES_PER_LANE, State, TileScheduler, TileSource, divide
from rockgen.passes.planning.kernel_plan import Plan
from rockgen.passes.planning.splits import STREAMING_TILES_PER_SPLIT, stretch_costs, stretches, workgroups_per_stretch


class _Cuts(NamedTuple):
    """How the batch is cut, and where a workgroup starts. All but `first` count key tiles."""

    length: Val  # Of each stretch.
    pitch: Val  # From one sequence's start to the next one's. With 0, a sequence takes only the room that it needs.
    first: Val  # The first sequence with room in or after the stretch.
    begin: Val  # The stretch's start, from that sequence's.
    total: Val


class StreamScheduler(TileScheduler):
    """In a launch with one split, a workgroup takes one sequence."""

    def __init__(self, frame: Frame, plan: Plan, destination: Destination) -> None:
        """`destination` has the tables that tell the merge where the parts lie."""
        super().__init__(frame, plan)
        self._costs, self._is_split = stretch_costs(plan), constant(plan.splits) > 1
        self._query_tile, stretch = divide(frame, self.first, workgroups_per_stretch(plan))
        whole = _Cuts(constant(MAX_EXTENT), constant(0), stretch, constant(0), constant(0))
        cuts = update_if(self._is_split, tuple(whole), lambda: tuple(self._locate(stretch)))
        self._cuts = _Cuts(*map(self._uniform, cuts))
        self._stretch = select(self._is_split, stretch, 0)
        self._destination = destination

    @staticmethod
    def workgroups(plan: Plan, source: TileSource) -> Extent:
        is_split = one_if_below(1, plan.splits)
        return (stretches(plan) + (1 - is_split) * plan.attention.batch) * workgroups_per_stretch(plan)

    def _uniform(self, value: Val) -> Val:
        """Read from one lane, it is known to be uniform, and so is all that follows from it."""
        return self._frame.isa.read_lane(value, constant(0)) if self._plan.tiling.warpgroups else value

    def wait_for_inputs(self) -> None:
        """Past the barrier, a consumer has the time for this until the first keys arrive."""
        self._report()

    def _report(self) -> None:
        isa = self._frame.isa
        is_last_wave = isa.read_lane(isa.thread, constant(0)).equals(self._plan.threads - self._plan.target.wave_size)
        with when(self._is_split & self._query_tile.equals(0) & is_last_wave):
            self._write_tables(self._destination)

    def _write_tables(self, destination: Destination) -> None:
        """The last stretch is the shortest, so its workgroup has the time to write all the shares."""
        frame, cuts, batch, wave = self._frame, self._cuts, self._plan.attention.batch, self._plan.target.wave_size
        if destination.firsts is not None:
            with when(frame.isa.lane.equals(0) & (self._stretch < batch)):
                frame.tensor(destination.firsts).at(self._stretch).store(select(cuts.begin > 0, cuts.first, batch))

        def write(round_: Val, passed: Val) -> Val:
            assert destination.shares is not None
            tiles = self._tiles(sequence := round_ * wave + frame.isa.lane)
            room = select(sequence < batch, self._room(tiles), 0)
            through = frame.isa.running_total(room) + passed
            earliest, latest = (through - room) // cuts.length, (through - room + tiles - 1) // cuts.length
            with when(sequence < batch):
                share = vector([sequence + earliest, latest - earliest + 1])
                frame.tensor(destination.shares).at(sequence).store(share.to(I32))
            return frame.isa.read_lane(through, constant(wave - 1))

        with when((self._stretch + 1).equals(stretches(self._plan))):
            loop(0, ceil_div(batch, wave), constant(0), write)

    def _room(self, tiles: Val) -> Val:
        return select(self._cuts.pitch > 0, self._cuts.pitch, tiles + self._costs.start)

    @contextmanager
    def if_any(self) -> Iterator[None]:
        has_work = self._holds(self._cuts.first, self._cuts.begin)
        with when(~has_work if self._plan.tiling.warpgroups else TRUE):
            self._report()
        with when(has_work):
            yield

    def _holds(self, sequence: Val, begin: Val) -> Val:
        return (sequence < self._plan.attention.batch) & (begin + self._cuts.length > 0)

    def for_each(self, state: State, body: Callable[[Work, State], State]) -> State:
        frame, plan, tiling, length = self._frame, self._plan, self._plan.tiling, self._cuts.length

        def take(carried: tuple[Val, Val, State]) -> tuple[tuple[Val, Val, State], Val]:
            sequence, begin, state = carried
            if not tiling.warpgroups:
                frame.isa.reread_thread(plan.threads)
            # Else all that follows from the tile's rows would be hoisted, and then spilled.
            query_tile, stretch = divide(frame, self._uniform(frame.isa.workgroup_id()), workgroups_per_stretch(plan))
            value_tile, number = divide(frame, query_tile, plan.value_tiles)
            row_tile, group = divide(frame, number, plan.row_tiles)
            place = group * tiling.packed_heads, row_tile * tiling.block_m, value_tile * tiling.block_dv
            tiles = self._tiles(sequence)
            # The last part also takes whatever `_tiles` has not counted.
            share = maximum(begin, 0), select(begin + length < tiles, begin + length, MAX_EXTENT)
            # A part need only know whether it is the first, and whether there are others.
            split = select(begin > 0, 1, 0)
            splits = split, split + select(begin + length < tiles, 2, 1), sequence + select(self._is_split, stretch, 0)
            alike = tiles.to(F32) * constant(plan.attention.batch).to(F32)
            all_tiles = select(self._is_split, self._cuts.total.to(F32), alike) * (plan.head_groups * plan.value_tiles)
            begin -= self._room(tiles)
            state = body(Work(plan, sequence, *place, *splits, tiles=share, all_tiles=all_tiles), state)
            if not tiling.warpgroups:
                frame.isa.barrier()
            return (sequence + 1, begin, state), self._is_split & self._holds(sequence + 1, begin)

        return repeat((self._cuts.first, self._cuts.begin, state), take)[-1]

    def _tiles(self, sequence: Val) -> Val:
        """At least one, so that each sequence is some workgroup's, and so few that their sum fits an i32."""
        attention = self._plan.attention
        rows, batch = (constant(0), constant(attention.rows - 1)), largest(attention.batch, 1)
        tiles = Visibility(self._frame, self._plan, minimum(sequence, batch - 1), constant(0), rows).tiles
        return maximum(minimum(tiles, MAX_EXTENT // 4 // batch), 1)

    def _locate(self, stretch: Val) -> _Cuts:
        """Each wave works this out for itself, a sequence per lane."""
        isa, plan, batch, wave = self._frame.isa, self._plan, self._plan.attention.batch, self._plan.target.wave_size
        rounds, start = ceil_div(batch, wave), self._costs.start

        def cost(round_: Val) -> Val:
            sequence = round_ * wave + isa.lane
            return select(sequence < batch, self._tiles(sequence) + start, 0)

        def wave_sum(value: Val) -> Val:
            return isa.uniform(isa.reduce_lanes(value, powers(wave), Val.__add__))

        def add(round_: Val, state: tuple[Val, Val]) -> tuple[Val, Val]:
            costs = [cost(round_ * SEQUENCES_PER_LANE + step) for step in range(SEQUENCES_PER_LANE)]
            return reduce(Val.__add__, costs, state[0]), reduce(maximum, costs, state[1])

        total, longest = loop(0, ceil_div(batch, SEQUENCES_PER_LANE * wave), (constant(0), constant(0)), add)
        total, longest = wave_sum(total), isa.wave_maximum(longest)
        total, longest = (isa.read_lane(value, constant(0)) - start for value in (total, longest))
        most = constant(largest(stretches(plan), 1))
        one_a_unit = minimum(most, largest(plan.target.compute_units // workgroups_per_stretch(plan), 1))
        count = clamp(total // STREAMING_TILES_PER_SPLIT, one_a_unit, most)
        length = isa.uniform(maximum(divide_up(total, count), self._costs.shortest))

        # Sequences of about one length are better cut alike, or not at all.
        each, cuts = divide_up(constant(batch), count), maximum(count // largest(batch, 1), 1)
        piece = maximum(divide_up(longest, cuts), minimum(longest, self._costs.shortest))
        spared = select(piece < longest, start, start + self._costs.merge)
        is_even = each * (piece + start) - start <= length + spared

        def evenly() -> tuple[Val, ...]:
            first, begin = stretch * each // cuts, stretch % cuts * piece
            first = select((begin < self._tiles(first)) & (first < batch), first, batch)
            return tuple(map(isa.uniform, (each * piece, cuts * piece, first, begin)))

        def skip(round_: Val, state: tuple[Val, Val, Val]) -> tuple[Val, Val, Val]:
            passed, sequences, before = state
            through = isa.running_total(own := cost(round_)) + passed
            is_over = (own > 0) & (through - start <= stretch * length)
            passed = isa.read_lane(through, constant(wave - 1))
            return passed, sequences + select(is_over, 1, 0), before + select(is_over, own, 0)

        def end_to_end() -> tuple[Val, ...]:
            _, sequences, before = loop(0, rounds, (constant(0), constant(0), constant(0)), skip)
            return length, constant(0), wave_sum(sequences), stretch * length - wave_sum(before)

        zeros: tuple[Val, ...] = (constant(0),) * 4
        return _Cuts._make((*update_if(is_even, update_if(~is_even, zeros, end_to_end), evenly), total))
