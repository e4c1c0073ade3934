"""The kernel that takes the rounding of O and of the LSE out of the row terms, in f32.

A row's weights must sum to 1, and its dS to dLSE. With terms from the forward pass they miss by a few roundings, which
is as much as all of dS where one key dominates, and which ALiBi multiplies by a distance. So the loop of dQ first runs
for those two sums alone, with the very weights and dP that it will have again, and the terms take up what is left over.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

from rockgen.core.dtypes import F32
from rockgen.core.views import View
from rockgen.passes.bits import powers
from rockgen.passes.kernel.backward.cooperative_loop import GradientKernel, WeightLoop
from rockgen.passes.kernel.backward.cooperative_staging import DELTA, LSE
from rockgen.passes.kernel.backward.kernel_launch import KernelLaunch
from rockgen.passes.kernel.backward.lost_sums import LARGE_LSE, LSE_ROUNDING
from rockgen.passes.kernel.backward.owned_tile import OwnedTile
from rockgen.passes.kernel.backward.row_terms import RowTerms
from rockgen.passes.kernel.backward.score_gradient import Weights
from rockgen.passes.kernel.ir.control import when
from rockgen.passes.kernel.ir.values import Val, absolute, constant, select
from rockgen.passes.kernel.isa.expressions import LOG2_E
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.tiles.register_tile import RegisterTile
from rockgen.passes.planning.gradient_plan import GradientPlan

_DELTA_ROUNDING = 2.0**-12  # Relative. It is generous, as a dot product may cancel.

_Sums = list[list[Val]]  # Of P, of dS and of |dS|, for each of the lane's rows.


def balance_launch(plan: GradientPlan, terms: RowTerms, sink_shares: View | None) -> KernelLaunch:
    """`plan` is that of dQ. Another tiling might round dP otherwise."""
    plan = replace(plan, spec=replace(plan.spec, input_gradients=()), tiling=replace(plan.tiling, splits=1))
    kernel = RowBalance(plan.spec, terms, plan.tiling, plan.gradients, sink_shares=sink_shares)
    writes = [view for view in (terms.delta, terms.log_sum, sink_shares) if view]
    return KernelLaunch("balance", kernel, writes, plan.workgroups, plan.threads, plan.lds_bytes)


@dataclass(frozen=True)
class RowBalance(GradientKernel):
    sink_shares: View | None = None  # Those of RowTermsKernel, which it corrects likewise.

    def _loop(self, frame: Frame, plan: GradientPlan, own: OwnedTile, head: Val, split: Val) -> _BalanceLoop:
        return _BalanceLoop(frame, self, plan, own, head, split)


class _BalanceLoop(WeightLoop[_Sums]):
    _kernel: RowBalance

    def _zeros(self) -> _Sums:
        return [[constant(0, F32)] * 3 for _ in self._positions]

    def _added(self, earlier: _Sums, step: Val, weights: Weights, dp: Callable[[], RegisterTile]) -> _Sums:
        probabilities, gradients = weights.softmax_terms(dp(), self._held_terms[DELTA])
        rows = zip(earlier, probabilities.rows, gradients.rows, gradients.map(absolute).rows, strict=True)
        return [[total + reduce(add, own) for total, own in zip(sums, parts, strict=True)] for sums, *parts in rows]

    def _store(self, sums: _Sums) -> None:
        columns, own = self._staging.columns, self._own
        lanes = zip(powers(self._plan.target.wave_size), self._plan.instruction.column_lanes, strict=True)
        mates = [lane for lane, column in lanes if column]
        totals = [[self._isa.reduce_lanes(value, mates, add) for value in row] for row in sums]
        for number, offset in enumerate(self._rows.offsets):
            with when(columns.first.equals(0) & (self._rows.first + offset < own.end)):
                self._correct(number, *totals[number])

    def _correct(self, number: int, of_keys: Val, gradient: Val, size: Val) -> None:
        frame, spec, terms, shares = self._frame, self._plan.spec, self._kernel.terms, self._kernel.sink_shares
        assert terms.log_sum is not None
        place = self._own.batch, self._head, self._positions[number]
        lse, delta = (self._held_terms[term][number] for term in (LSE, DELTA))
        log_sum, of_sink = frame.tensor(terms.log_sum).read(*place), constant(0, F32)
        if sinks := spec.attention.sinks:  # One more key, whose dP is 0.
            of_sink = self._isa.exp2((frame.tensor(sinks).read(self._head).to(F32) - lse - log_sum) * LOG2_E)
        given = frame.tensor(spec.lse_gradient).read(*place) if spec.lse_gradient else constant(0, F32)
        excess = of_keys + of_sink - 1
        shift = gradient - of_sink * delta - given - given * excess
        # What rounding cannot explain belongs to the keys of other calls, whose results were merged with this one's.
        rounding = (select(absolute(lse) < LARGE_LSE, absolute(lse), LARGE_LSE) + 1) * LSE_ROUNDING
        is_whole = (absolute(excess) <= rounding) & (absolute(shift) <= (size + absolute(delta)) * _DELTA_ROUNDING)
        with when((of_keys > 0) & is_whole):
            frame.tensor(terms.log_sum).at(*place).store(log_sum + excess)  # log(1 + excess), for one so small.
            frame.tensor(terms.delta).at(*place).store(delta + shift)
            if shares:
                frame.tensor(shares).at(*place).store((of_sink * excess - of_sink) * (delta + shift))
