"""The second pass of an attention whose hidden keys have a finite score.

The first pass skips those keys, and leaves each row's LSE in a workspace. This kernel computes a row again, over all
keys, only where that LSE is low enough for them to count. It never writes the workspace, so all workgroups that share
a row decide alike.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from rockgen.core.dtypes import F32
from rockgen.core.extents import ceil_div
from rockgen.core.views import View
from rockgen.passes.kernel.attention.epilogue import Destination
from rockgen.passes.kernel.attention.work import Row, Work
from rockgen.passes.kernel.ir.control import loop, when
from rockgen.passes.kernel.ir.values import FALSE, Val, constant, float_maximum, minimum
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.scheduler.tile_scheduler import TileScheduler
from rockgen.passes.kernel.schedules.cooperative import CooperativeMainloop
from rockgen.passes.planning.kernel_plan import Plan

# This far below a row's LSE, 2^30 keys together weigh less than the smallest f32.
MARGIN = 128


@dataclass(frozen=True)
class SecondPass:
    plan: Plan  # Over all keys, with no splits of the compiler's own.
    hidden_score: float
    visible_lse: View  # [B,Hq,S,Sq], in f32.
    results: Destination  # O holds the first pass's rows. LSE holds nothing yet.

    def emit(self, frame: Frame) -> None:
        frame.isa.wait_for_previous_kernel()
        TileScheduler(frame, self.plan).for_each(None, lambda work, _: self._redo_low_rows(frame, work))

    def _redo_low_rows(self, frame: Frame, work: Work) -> None:
        isa, plan = frame.isa, self.plan

        def if_low(row: Row) -> Row:
            return replace(row, exists=row.exists & self._is_low(frame, work, row))

        # Each wave looks at all of the tile's rows, so the waves agree with no barrier.
        any_low = FALSE
        for round_ in range(ceil_div(plan.tiling.block_m, plan.target.wave_size)):
            row = work.row(minimum(isa.lane + round_ * plan.target.wave_size, plan.tiling.block_m - 1))
            is_low = self._is_low(frame, work, row)
            any_low |= row.exists & is_low
            self._keep_lse(frame, work, row, row.exists & ~is_low)
        with when(isa.any(any_low)):
            CooperativeMainloop(frame, work, self.results).emit(if_low)

    def _is_low(self, frame: Frame, work: Work, row: Row) -> Val:
        lses = frame.tensor(self.visible_lse)

        def with_split(split: Val, greatest: Val) -> Val:
            return float_maximum(greatest, lses.read(work.batch, row.head, split, row.position))

        if self.plan.splits == 1 or self.plan.attention.split_length is not None:
            return lses.read(work.batch, row.head, work.slot, row.position) <= self._threshold
        # Splits with no fixed borders share out other keys in this pass, so all of a row's are computed again or none.
        return loop(0, self.plan.splits, constant(-math.inf, F32), with_split) <= self._threshold

    @property
    def _threshold(self) -> float:
        """Rounded up: near the lowest f32, the margin is far less than one step."""
        with np.errstate(over="ignore"):
            return float(np.nextafter(np.float32(self.hidden_score + MARGIN), np.float32(math.inf)))

    def _keep_lse(self, frame: Frame, work: Work, row: Row, is_kept: Val) -> None:
        if self.results.lse is not None:
            place, lse = (work.batch, row.head, work.slot, row.position), frame.tensor(self.results.lse)
            with when(is_kept & work.first_value.equals(0) & (frame.isa.thread < self.plan.target.wave_size)):
                lse.at(*place).store(frame.tensor(self.visible_lse).read(*place).to(lse.dtype))
