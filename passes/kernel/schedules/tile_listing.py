"""The kernel that lists, for each query tile, the key tiles in which a mask's condition keeps a score.

It runs once for all batch entries and heads that share the condition. attention/visibility.py reads the lists.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

from rockgen.core.dtypes import I32
from rockgen.core.extents import Extent
from rockgen.core.views import View
from rockgen.passes.kernel.attention.tile_condition import TileCondition
from rockgen.passes.kernel.attention.tile_expression import Scope
from rockgen.passes.kernel.attention.visibility import CUT_TILES, FIRST_ENTRY, WHOLE_TILES, TileWalk
from rockgen.passes.kernel.attention.work import Work
from rockgen.passes.kernel.ir.control import loop, update_if, when
from rockgen.passes.kernel.ir.values import Val, constant, divide_up, select, unravel
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.scheduler.tile_scheduler import find_sequence
from rockgen.passes.planning.kernel_plan import Plan
from rockgen.passes.targets import Target

THREADS = 1024
# A tile's kind. One running total counts both.
_WHOLE, _CUT = 1, 1 << 16


@dataclass(frozen=True)
class ListTiles:
    """A workgroup per list. Its waves judge a key tile each, and then one wave appends as many as it has lanes."""

    plan: Plan

    @property
    def table(self) -> View:
        assert self.plan.attention.tile_lists is not None
        return self.plan.attention.tile_lists

    @property
    def workgroups(self) -> Extent:
        return prod(self.table.shape[:3])

    @property
    def lds_bytes(self) -> int:
        return list_bytes(self.plan.target)

    def emit(self, frame: Frame) -> None:
        attention, tiling = self.plan.attention, self.plan.tiling
        assert attention.condition is not None
        place = list_place(frame, self.table)
        work = self._work(frame, *place)
        walk = work.visibility(frame).bounded_walk(work.split, work.splits)
        scope = Scope.of(frame, work)
        condition = TileCondition(frame, scope, attention.condition, work.row, tiling.block_m, tiling.packed_heads)
        write_list(frame, self.table, place, walk, partial(condition.outcomes, size=tiling.block_n))

    def _work(self, frame: Frame, batch: Val, group: Val, tile: Val) -> Work:
        plan, zero, sequence = self.plan, constant(0), None
        first_row = tile * plan.tiling.block_m
        if plan.attention.cu_seqlens_q is not None:
            batch, sequence, first_row = find_sequence(frame, plan, tile)
        return Work(plan, batch, group * plan.tiling.packed_heads, first_row, zero, zero, constant(1), zero, sequence)


def list_bytes(target: Target) -> int:
    """The LDS that write_list takes."""
    return 2 * I32.size * target.wave_size


def list_place(frame: Frame, lists: View) -> list[Val]:
    """The batch entry, the group of heads and the tile whose list the workgroup writes."""
    return list(map(frame.isa.uniform, unravel(frame.isa.workgroup_id(), lists.shape[2::-1])))[::-1]


def write_list(
    frame: Frame, lists: View, place: Sequence[Val], walk: TileWalk, outcomes: Callable[[Val], tuple[Val, Val]]
) -> None:
    """`outcomes` tells whether the condition holds somewhere in a tile of the walk, and whether it fails somewhere."""
    isa, table, lanes, entries = frame.isa, frame.tensor(lists), frame.isa.target.wave_size, lists.shape[-1]
    wave, waves = isa.uniform(isa.thread // lanes), THREADS // lanes

    def judge(step: Val) -> tuple[Val, Val]:
        first_key = walk.first_key(step)
        holds, fails = outcomes(first_key)
        return first_key, select(holds, select(fails | (step >= walk.interior), _CUT, _WHOLE), 0)

    def add_tiles(round_: Val, counts: tuple[Val, Val]) -> tuple[Val, Val]:
        def share(turn: Val, _: tuple[()]) -> tuple[()]:
            slot = turn * waves + wave
            step = round_ * lanes + slot
            found = update_if(step < walk.count, (constant(0), constant(0)), lambda: judge(step))
            with when(isa.lane.equals(0)):
                for part, value in enumerate(found):
                    (frame.lds + (slot + part * lanes) * I32.size).store(value)
            return ()

        loop(0, lanes // waves, (), share)
        isa.barrier()
        first_key, kind = ((frame.lds + (isa.lane + part * lanes) * I32.size).load(I32) for part in (0, 1))
        through = isa.running_total(kind)
        isa.barrier()
        whole, cut = counts[0] + through % _CUT, counts[1] + through // _CUT
        with when(wave.equals(0) & (kind > 0)):
            entry = select(kind.equals(_WHOLE), whole + (FIRST_ENTRY - 1), constant(entries) - cut)
            table.at(*place, entry).store(first_key)
        return isa.read_lane(whole, constant(lanes - 1)), isa.read_lane(cut, constant(lanes - 1))

    whole, cut = loop(0, divide_up(walk.count, lanes), (constant(0), constant(0)), add_tiles)
    with when(isa.thread.equals(0)):
        table.at(*place, WHOLE_TILES).store(whole)
        table.at(*place, CUT_TILES).store(cut)
