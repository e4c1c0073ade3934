"""The kernel that sums a row's weights again, where its LSE is too large to have kept the logarithm of their sum."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from rockgen.core.extents import ceil_div
from rockgen.core.views import View
from rockgen.passes.kernel.attention.epilogue import Destination, join_key_waves
from rockgen.passes.kernel.attention.score_tile import deferred_scale
from rockgen.passes.kernel.attention.work import Row, Work
from rockgen.passes.kernel.backward.row_terms import RowTerms
from rockgen.passes.kernel.ir.control import when
from rockgen.passes.kernel.ir.values import FALSE, Val, absolute, minimum
from rockgen.passes.kernel.isa.base import Words
from rockgen.passes.kernel.isa.expressions import LOG2_E
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.scheduler.tile_scheduler import TileScheduler
from rockgen.passes.kernel.schedules.cooperative import CooperativeMainloop, Sums
from rockgen.passes.kernel.tiles.register_tile import Accumulator
from rockgen.passes.planning.kernel_plan import Plan

LARGE_LSE = 256  # Below this, rounding an LSE moves a weight by less than 1e-5.
LSE_ROUNDING = 2.0**-21  # Relative.


@dataclass(frozen=True)
class LostSums:
    """The forward pass, whose workgroups leave at once unless they have such a row. It gets its maximum for an LSE."""

    plan: Plan  # Cooperative, with no splits.
    terms: RowTerms
    sink_shares: View | None = None  # Those of RowTermsKernel, which it corrects likewise.
    share: View | None = None  # That of BackwardSpec.

    def emit(self, frame: Frame) -> None:
        TileScheduler(frame, self.plan).for_each(None, lambda work, _: self._emit_tile(frame, work))

    def _emit_tile(self, frame: Frame, work: Work) -> None:
        isa, block, wave_size = frame.isa, self.plan.tiling.block_m, self.plan.target.wave_size

        def if_lost(row: Row) -> Row:
            size = absolute(_given_lse(frame, work, row))
            is_lost = row.exists & (size >= LARGE_LSE) & (size < math.inf)
            if self.share:  # A part at a fill mostly has no share.
                is_lost &= frame.tensor(self.share).read(work.batch, row.head, row.position) > 0
            return replace(row, exists=is_lost)

        # Each wave looks at all of the tile's rows, so the waves agree with no barrier.
        any_lost = FALSE
        for round_ in range(ceil_div(block, wave_size)):
            any_lost |= if_lost(work.row(minimum(isa.lane + round_ * wave_size, block - 1))).exists
        with when(isa.any(any_lost) & work.first_value.equals(0)):
            _SummingMainloop(frame, work, self).emit(if_lost)


def _given_lse(frame: Frame, work: Work, row: Row) -> Val:
    assert work.plan.attention.lse is not None
    return frame.tensor(work.plan.attention.lse).read(work.batch, row.head, 0, row.position)


class _SummingMainloop(CooperativeMainloop):
    """It has no second product, and stores no O."""

    def __init__(self, frame: Frame, work: Work, kernel: LostSums) -> None:
        super().__init__(frame, work, Destination.of(work.plan.attention))
        self._terms, self._sink_shares, self._share = kernel.terms, kernel.sink_shares, kernel.share

    def _pv(self, step: Val, weights: list[Words], output: Accumulator) -> Accumulator:
        return output

    def _store(self, sums: Sums, to_store: Callable[[Row], Row]) -> None:
        frame, work, softmax, terms = self._frame, self._work, self._softmax, self._terms
        assert terms.log_sum is not None
        results = join_key_waves(frame, work, softmax, softmax.finish(sums.rows, sums.output.tile()))
        is_first = (self._wave % self._plan.tiling.key_waves).equals(0) & self._staging.values.columns.first.equals(0)
        totals = self._epilogue.finished(self._rows, results)
        for row, keys, total in zip(map(to_store, self._rows), results, totals, strict=True):
            largest, given = total.row_max * deferred_scale(self._plan.attention), _given_lse(frame, work, row)
            log_sum = self._isa.log2(total.row_sum) * math.log(2)
            excess = given - largest - log_sum
            # A row with a large sink and no key stays empty, and an LSE that counts further keys stays as it is.
            with when(is_first & row.exists & (keys.row_sum > 0) & (excess <= absolute(given) * LSE_ROUNDING)):
                place = work.batch, row.head, row.position
                frame.tensor(terms.lse).at(*place).store(largest)
                log_sums = frame.tensor(terms.log_sum)
                log_sums.at(*place).store(log_sum + log_sums.read(*place) if self._share else log_sum)
                if self._sink_shares:
                    shares = frame.tensor(self._sink_shares)
                    shares.at(*place).store(shares.read(*place) * self._isa.exp2(excess * LOG2_E))
