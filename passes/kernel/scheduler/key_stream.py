"""Balanced decodes in one round: the key tiles of all sequences are laid end to end, and cut into equal stretches.

A workgroup takes one stretch for one group of heads, and so the end of one sequence, any whole ones, and the start of
another. Sequence b's part in stretch s has slot b + s, so a sequence's slots are neighbours.
"""

from __future__ import annotations

from collections.abc import Callable

from rockgen.core.dtypes import F32
from rockgen.core.extents import MAX_EXTENT, Extent, ceil_div, largest, one_if_below
from rockgen.passes.bits import powers
from rockgen.passes.kernel.attention.visibility import Visibility
from rockgen.passes.kernel.attention.work import Work
from rockgen.passes.kernel.ir.control import loop, repeat, update_if
from rockgen.passes.kernel.ir.values import Val, clamp, constant, divide_up, maximum, minimum, select, unravel
from rockgen.passes.kernel.scheduler.tile_scheduler import State, TileScheduler, TileSource
from rockgen.passes.planning.kernel_plan import Plan
from rockgen.passes.planning.splits import STREAMING_TILES_PER_SPLIT, stretches

_START_TILES = 4  # What it costs to start on a sequence and to store its result. They follow its own tiles.


class StreamScheduler(TileScheduler):
    """In a launch with one split, a workgroup takes one sequence."""

    @staticmethod
    def workgroups(plan: Plan, source: TileSource) -> Extent:
        is_split = one_if_below(1, plan.splits)
        return (stretches(plan) + (1 - is_split) * plan.attention.batch) * (plan.head_groups * plan.value_tiles)

    def for_each(self, state: State, body: Callable[[Work, State], State]) -> State:
        isa, plan, tiling = self._frame.isa, self._plan, self._plan.tiling
        value_tile, group, stretch = unravel(self.first, (plan.value_tiles, plan.head_groups, MAX_EXTENT))
        is_split = constant(plan.splits) > 1
        whole = constant(MAX_EXTENT), stretch, constant(0), constant(0)
        length, first, before, total = update_if(is_split, whole, lambda: self._locate(stretch))
        own = select(is_split, stretch, 0)
        begin = own * length

        def take(carried: tuple[Val, Val, State]) -> tuple[tuple[Val, Val, State], Val]:
            sequence, before, state = carried
            isa.reread_thread(plan.threads)
            tiles = isa.uniform(self._tiles(sequence))
            earliest, latest = before // length, (before + tiles - 1) // length
            # The last one also takes whatever `_tiles` has not counted.
            share = maximum(begin - before, 0), select(own < latest, begin + length - before, MAX_EXTENT)
            place = group * tiling.packed_heads, constant(0), value_tile * tiling.block_dv
            splits = own - earliest, latest - earliest + 1, sequence + own
            per_group = select(is_split, total.to(F32), tiles.to(F32) * constant(plan.attention.batch).to(F32))
            all_tiles = per_group * (plan.head_groups * plan.value_tiles)
            state = body(Work(plan, sequence, *place, *splits, tiles=share, all_tiles=all_tiles), state)
            isa.barrier()
            sequence, before = sequence + 1, before + tiles + _START_TILES
            return (sequence, before, state), is_split & (sequence < plan.attention.batch) & (before < begin + length)

        has_work = (first < plan.attention.batch) & (before < begin + length)
        return update_if(has_work, state, lambda: repeat((first, before, state), take)[-1])

    def _tiles(self, sequence: Val) -> Val:
        """At least one, so that each sequence is some workgroup's, and so few that their sum fits an i32."""
        attention = self._plan.attention
        rows, batch = (constant(0), constant(attention.rows - 1)), largest(attention.batch, 1)
        tiles = Visibility(self._frame, self._plan, minimum(sequence, batch - 1), constant(0), rows).tiles
        return maximum(minimum(tiles, MAX_EXTENT // 2 // batch), 1)

    def _locate(self, stretch: Val) -> tuple[Val, Val, Val, Val]:
        """The stretches' length, the first sequence with a tile in or after this one, its start, and the last's end.

        Each wave works this out for itself, a sequence per lane.
        """
        isa, plan, batch, wave = self._frame.isa, self._plan, self._plan.attention.batch, self._plan.target.wave_size

        def cost(round_: Val) -> Val:
            sequence = round_ * wave + isa.lane
            return select(sequence < batch, self._tiles(sequence) + _START_TILES, 0)

        def wave_sum(value: Val) -> Val:
            return isa.uniform(isa.reduce_lanes(value, powers(wave), Val.__add__))

        rounds = ceil_div(batch, wave)
        total = wave_sum(loop(0, rounds, constant(0), lambda round_, total: total + cost(round_))) - _START_TILES
        one_a_unit = max(plan.target.compute_units // (plan.head_groups * plan.value_tiles), 1)
        count = clamp(total // STREAMING_TILES_PER_SPLIT, one_a_unit, largest(stretches(plan), 1))
        length = isa.uniform(divide_up(total, count))

        def skip(round_: Val, state: tuple[Val, Val, Val]) -> tuple[Val, Val, Val]:
            passed, sequences, before = state
            through = isa.running_total(own := cost(round_)) + passed
            is_over = (own > 0) & (through - _START_TILES <= stretch * length)
            passed = isa.read_lane(through, constant(wave - 1))
            return passed, sequences + select(is_over, 1, 0), before + select(is_over, own, 0)

        _, sequences, before = loop(0, rounds, (constant(0), constant(0), constant(0)), skip)
        return length, wave_sum(sequences), wave_sum(before), total
