"""The kernel that runs first, and leaves the numbers that the main loops need of each row."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce
from operator import add

from rockgen.core.backward_spec import BackwardSpec
from rockgen.core.dtypes import F32
from rockgen.core.expr import load
from rockgen.core.extents import Extent, power_factor
from rockgen.core.spec import HEAD_DIM, ROW, SPLIT
from rockgen.core.tensor_expr import TensorExpr
from rockgen.core.views import VECTOR_BYTES, View
from rockgen.passes.bits import powers
from rockgen.passes.kernel.backward.clearing import THREADS, Clearing, owned_range
from rockgen.passes.kernel.ir.control import update_if, when
from rockgen.passes.kernel.ir.values import Val, absolute, constant, float_maximum, fma, minimum, select, unravel
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.tiles.element_run import ElementRun

ROW_PADDING = 128
_LANE_RUNS = 4  # Of O and of dO, so that their loads overlap.
_SINK_ROUNDING = 2.0**-20  # How far the LSE of a sink alone may lie from it, relative.


@dataclass(frozen=True)
class RowTerms:
    """Each is [B,Hq,Sq] in f32, indexed as the LSE is, and dense in the workspace, with Sq padded to ROW_PADDING.

    The padding, and packed rows that no sequence owns, count as rows that see no key.
    """

    lse: View  # Times `lse_unit`. +inf for a row that sees no key or has no share, so that its weights come out as 0.
    delta: View  # sum(dO * O) - dLSE, or 0 for a row that sees no key.
    # In f32, and where the attention may_yield_fill, a weight is exp((score - lse) - log_sum).
    # It starts as -log(share). Where there is none, the LSE takes that in.
    log_sum: View | None = None

    @property
    def lse_unit(self) -> float:
        """Near a fill, the LSE must be subtracted before anything is rounded."""
        return 1.0 if self.log_sum else math.log2(math.e)


@dataclass(frozen=True)
class RowTermsKernel:
    """A few lanes share a row. The workgroups after those of the rows do the clearing."""

    spec: BackwardSpec
    terms: RowTerms
    sink_shares: View | None = None  # What each row adds to its sink's gradient, laid out as the terms are.
    clearings: tuple[Clearing, ...] = ()

    @property
    def workgroups(self) -> Extent:
        return self._row_workgroups + sum(clearing.workgroups for clearing in self.clearings)

    @property
    def _width(self) -> int:
        gradient = self.spec.output_gradient
        return power_factor(gradient.shape[HEAD_DIM], VECTOR_BYTES // gradient.dtype.size)

    @property
    def _lanes(self) -> int:
        """Eight take a whole line of the cache at once. Their workgroup's rows divide ROW_PADDING."""
        runs = self.spec.attention.head_dim_v // self._width
        return next((lanes for lanes in (2, 4) if runs <= lanes), 8 if runs <= 8 * _LANE_RUNS else 32)

    @property
    def _grid(self) -> list[Extent]:
        batch, heads, rows = self.terms.lse.shape
        return [rows // (THREADS // self._lanes), heads, batch]

    @property
    def _row_workgroups(self) -> Extent:
        return math.prod(self._grid)

    def emit(self, frame: Frame) -> None:
        frame.isa.let_next_kernel_start()
        number = frame.isa.workgroup_id()
        with when(number < self._row_workgroups):
            self._emit_row(frame, number)
        first = self._row_workgroups
        for clearing in self.clearings:
            with when((number >= first) & (number < first + clearing.workgroups)):
                clearing.emit(frame, number - first)
            first += clearing.workgroups

    def _emit_row(self, frame: Frame, workgroup: Val) -> None:
        spec, attention, thread = self.spec, self.spec.attention, frame.isa.thread
        assert attention.lse is not None
        tile, head, batch = unravel(workgroup, self._grid)
        row, lane = tile * (THREADS // self._lanes) + thread // self._lanes, thread % self._lanes
        place = [batch, head, minimum(row, attention.queries.shape[ROW] - 1)]
        start, end = owned_range(frame, attention.cu_seqlens_q, attention.rows)
        lse = frame.tensor(attention.lse.without_axis(SPLIT)).read(*place).to(F32)
        given = frame.tensor(spec.lse_gradient).read(*place) if spec.lse_gradient else constant(0, F32)
        dot, largest = self._sums(frame, place, lane)
        is_absent = (row < start) | (row >= end) | lse.equals(-math.inf)
        log_share = frame.isa.log2(frame.tensor(spec.share).read(*place)) if spec.share else None
        if log_share is not None:
            is_absent |= log_share.equals(-math.inf)
        is_empty, stored = is_absent, []
        if attention.sinks:
            # An empty row then has its sink for an LSE, but so has one whose keys weigh next to nothing. The masks
            # give an empty one no weights anyway, so it need be told apart only where it would spread a NaN.
            sink = frame.tensor(attention.sinks).read(head).to(F32)
            is_near = absolute(lse - sink) <= (absolute(sink) + 1) * _SINK_ROUNDING
            may_be_empty = largest.equals(0) & (lse.equals(sink) | (is_near & (sink > -math.inf)))
            zero = dot + given * 0
            zero = update_if(frame.isa.any(may_be_empty), zero, lambda: zero + self._zeroed_query(frame, place, lane))
            is_empty |= may_be_empty & ~zero.equals(0)
            weight = frame.isa.exp2((sink - lse) * math.log2(math.e))
            of_sink = select(may_be_empty, given, weight * (given - dot))
            of_sink = of_sink * frame.tensor(spec.share).read(*place) if spec.share else of_sink
            stored.append((self.sink_shares, select(is_absent, 0.0, of_sink)))
        lse, log_sum = lse * self.terms.lse_unit, constant(0, F32)
        if log_share is not None and self.terms.log_sum:
            log_sum = select(is_empty, 0.0, log_share * -math.log(2))
        elif log_share is not None:
            lse -= log_share
        stored.append((self.terms.lse, select(is_empty, math.inf, lse)))
        stored.append((self.terms.delta, select(is_empty, 0.0, dot - given)))
        stored.append((self.terms.log_sum, log_sum))
        with when(lane.equals(0)):
            for view, value in stored:
                if view is not None:
                    frame.tensor(view).at(batch, head, row).store(value)

    def _zeroed_query(self, frame: Frame, place: list[Val], lane: Val) -> Val:
        """The sum of 0 times the row's Q, which is NaN unless that is finite."""
        view, lanes = self.spec.attention.queries, self._lanes
        width = power_factor(view.shape[HEAD_DIM], VECTOR_BYTES // view.dtype.size)
        run, count = _in_f32(frame, view, width), view.shape[HEAD_DIM] // width
        columns = (minimum(lane + first, count - 1) * width for first in range(0, count, lanes))
        total = constant(0, F32)
        for value in (value for column in columns for value in run.values([*place, column])):
            total = fma(value, constant(0, F32), total)
        return frame.isa.reduce_lanes(total, powers(lanes), add)

    def _sums(self, frame: Frame, place: list[Val], lane: Val) -> tuple[Val, Val]:
        """The row's sum(dO * O), and its largest |O| where there are sinks."""
        attention, width, lanes = self.spec.attention, self._width, self._lanes
        views = self.spec.output_gradient, attention.output.without_axis(SPLIT)
        runs = [_in_f32(frame, view, width) for view in views]
        count, dots, largest = attention.head_dim_v // width, [], constant(0, F32)
        for first in range(0, count, lanes):
            is_whole, dot = first + lanes <= count, constant(0, F32)
            column = (lane + first if is_whole else minimum(lane + first, count - 1)) * width
            for gradient, output in zip(*(run.values([*place, column]) for run in runs), strict=True):
                dot = fma(gradient, output, dot)
                largest = float_maximum(largest, absolute(output)) if attention.sinks else largest
            dots.append(dot if is_whole else select(lane + first < count, dot, 0.0))
        if attention.sinks:
            largest = frame.isa.reduce_lanes(largest, powers(lanes), float_maximum)
        return frame.isa.reduce_lanes(reduce(add, dots), powers(lanes), add), largest


def _in_f32(frame: Frame, view: View, width: int) -> ElementRun:
    return ElementRun(frame, TensorExpr(load(0, view.dtype).to(F32), (view,)), HEAD_DIM, width)
