"""Normalises a workgroup's rows and writes them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import reduce

from rockgen.core.dtypes import F32, I32, DType
from rockgen.core.fused_work import leaf_of
from rockgen.core.spec import BATCH, HEAD_DIM, SPLIT, AttentionSpec, by_column_group
from rockgen.core.tensor_expr import TensorExpr
from rockgen.core.views import View
from rockgen.passes.kernel.attention.score_tile import Scale, deferred_scale, plain_cap, row_scales, weight_gain
from rockgen.passes.kernel.attention.softmax import OnlineSoftmax, RowResult, inverse_or_zero
from rockgen.passes.kernel.attention.work import Row, Work
from rockgen.passes.kernel.ir.control import when
from rockgen.passes.kernel.ir.pointers import Pointer, Tensor
from rockgen.passes.kernel.ir.values import TRUE, Val, constant, float_maximum, fma, minimum, select, vector
from rockgen.passes.kernel.isa.base import rounded
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.tiles.element_run import ElementRun, store_run
from rockgen.passes.kernel.tiles.register_tile import Columns

VALUE_AXIS = 4


@dataclass(frozen=True)
class Destination:
    """The op's results, or the workspace that the merge kernel reads."""

    output: View  # [B,Hq,S,Sq,Dv]; when balanced, [1,Hq,slots,Sq,Dv].
    lse: View | None
    shares: View | None = None  # When balanced, [B,2]: each sequence's first slot and how many it has.
    unsplit: Destination | None = None  # Takes the results instead, in a launch that has one split.
    totals: View | None = None  # With these, `lse` holds each row's row_max, and LSE is that plus log(row_sum).
    by_tile: bool = False  # The axes are [1,head groups,slots,tile rows], and `unsplit` takes any tile of one split.
    # In a stream of keys, each stretch's first sequence. With these, `unsplit` takes any sequence that is not cut.
    firsts: View | None = None
    # As in FusedWork. They go with the op's results, so whichever kernel writes those applies them.
    output_work: TensorExpr | None = None
    lse_work: TensorExpr | None = None

    @classmethod
    def of(cls, attention: AttentionSpec) -> Destination:
        fused = attention.fused
        return cls(attention.output, attention.lse, output_work=fused.output, lse_work=fused.lse)

    @property
    def work_inputs(self) -> list[View]:
        return [view for work in (self.output_work, self.lse_work) if work for view in work.inputs]

    @property
    def rounded_dtype(self) -> DType:
        """O's type before any work on it."""
        return leaf.dtype if (leaf := leaf_of(self.output_work, "product")) else self.output.dtype

    def fetch_for_output(self, frame: Frame, place: Sequence[Val], length: int) -> list[Val] | None:
        """Starts the loads that `store_output` would wait for."""
        run = self.output_work and ElementRun(frame, self.output_work, HEAD_DIM, length)
        return run.loads(_coordinates(self.output, place)) if run else None

    def store_output(
        self, frame: Frame, place: Sequence[Val], values: Val, lse: Val | None, fetched: list[Val] | None = None
    ) -> None:
        """Neighbours in a row of O, which start at `place` in `output`."""
        if self.output_work is None:
            frame.tensor(self.output).at(*place).store(rounded(values, self.output.dtype))
        else:
            _store_worked(frame, self.output, self.output_work, place, {"product": values, "lse": lse}, fetched)

    def store_lse(self, frame: Frame, place: Sequence[Val], lse: Val) -> None:
        assert self.lse is not None
        if self.lse_work is None:
            frame.tensor(self.lse).at(*place).store(lse.to(self.lse.dtype))
        else:
            _store_worked(frame, self.lse, self.lse_work, place, {"lse": lse})

    def takes(self, work: Work) -> Val:
        """Whether this tile's results come here, and not to `unsplit`."""
        return (work.splits if self.by_tile or self.firsts else constant(work.plan.splits)) > 1

    def select(self, work: Work, store: Callable[[Destination], None]) -> None:
        """Runs `store` on the place that takes this tile's results."""
        if self.unsplit is None:
            store(self)
            return
        is_split = self.takes(work)
        with when(~is_split):
            store(self.unsplit)
        with when(is_split):
            store(replace(self, unsplit=None))


def _coordinates(result: View, place: Sequence[Val]) -> list[Val]:
    """A result that has an expression has one split. Packed sequences all lie in entry 0."""
    batch, head, _, *rest = place
    return [constant(0) if result.shape[BATCH] == 1 else batch, head, *rest]


def _store_worked(
    frame: Frame,
    result: View,
    work: TensorExpr,
    place: Sequence[Val],
    leaves: dict[str, Val | None],
    fetched: list[Val] | None = None,
) -> None:
    """Each leaf is first rounded as the attention's own result would be."""
    found = ((leaf_of(work, op), value) for op, value in leaves.items())
    given = {leaf: value.to(leaf.dtype).elements() for leaf, value in found if leaf and value is not None}
    coordinates = _coordinates(result, place)
    axis, length = len(coordinates) - 1, max(value.length for value in leaves.values() if value is not None)
    values = ElementRun(frame, work, axis, length).values(coordinates, given, fetched)
    store_run(frame.tensor(result.without_axis(SPLIT)), coordinates, axis, values)


def join_key_waves(frame: Frame, work: Work, softmax: OnlineSoftmax, results: list[RowResult]) -> list[RowResult]:
    """The result over all key waves, which only the first of each group may use. Reuses the tiles' LDS."""
    plan, isa = work.plan, frame.isa
    key_waves, wave_size = plan.tiling.key_waves, plan.target.wave_size
    if key_waves == 1:
        return results
    wave = isa.thread // wave_size
    key_wave = wave % key_waves
    # Lanes are 16 bytes apart, so each access is wide and free of bank conflicts.
    piece_bytes = wave_size * 16

    def pieces(result: RowResult) -> list[Val]:
        numbers = [result.row_max, result.row_sum, constant(0, F32), constant(0, F32)]
        numbers += [value * result.gain for value in result.values]
        numbers += [constant(0, F32)] * (-len(numbers) % 4)
        return [vector(numbers[start : start + 4]) for start in range(0, len(numbers), 4)]

    per_row = len(pieces(results[0]))

    def place(sender: Val | int, row: int, piece: int) -> Pointer:
        slot = wave // key_waves * (key_waves - 1) + sender - 1
        return (
            frame.lds
            + (slot * (len(results) * per_row * piece_bytes) + isa.lane * 16)
            + (row * per_row + piece) * piece_bytes
        )

    isa.barrier()
    with when(key_wave > 0):
        for row, result in enumerate(results):
            for number, piece in enumerate(pieces(result)):
                place(key_wave, row, number).store(piece)
    isa.barrier()

    joined = []
    for row, own in enumerate(results):
        heads = [place(sender, row, 0).load(F32, 4) for sender in range(1, key_waves)]
        row_max = reduce(float_maximum, (head[0] for head in heads), own.row_max)
        weight = softmax.weight(own.row_max, row_max)
        row_sum, values = own.row_sum * weight, [value * (own.gain * weight) for value in own.values]
        for sender, head in enumerate(heads, 1):
            weight = softmax.weight(head[0], row_max)
            theirs = [
                value for piece in range(1, per_row) for value in place(sender, row, piece).load(F32, 4).elements()
            ]
            row_sum = fma(head[1], weight, row_sum)
            values = [fma(other, weight, value) for value, other in zip(values, theirs, strict=False)]
        joined.append(RowResult(row_max, row_sum, values))
    return joined


class Epilogue:
    def __init__(self, frame: Frame, work: Work, softmax: OnlineSoftmax, destination: Destination) -> None:
        self._frame, self._work, self._softmax, self._destination = frame, work, softmax, destination
        self._fetched: dict[tuple[int, int], list[Val] | None] = {}  # By a row's number in the lane, and a column.

    def finished(self, rows: Sequence[Row], results: Sequence[RowResult]) -> list[RowResult]:
        """With the scales of V and O, and the sinks. `store` does this itself."""
        attention, results = self._work.plan.attention, list(results)
        scale, factors = attention.value_scale, [constant(1, F32)] * len(rows)
        if scale and not (attention.scales_each_key(scale) or by_column_group(scale)):
            factors = [Scale(self._frame, self._work, scale).of_head] * len(rows)
        if attention.weight_factor:
            factors = [factor * weight_gain(attention)[1] for factor in factors]
        if attention.output_scale:
            divisors = row_scales(self._frame, self._work, attention.output_scale, rows)
            factors = [factor * self._frame.isa.reciprocal(own) for factor, own in zip(factors, divisors, strict=True)]
        for at, factor in enumerate(factors):
            results[at] = replace(results[at], gain=results[at].gain * factor)
        if attention.sinks:
            sinks = self._frame.tensor(attention.sinks)
            results = [self._with_sink(sinks.read(row.head), result) for row, result in zip(rows, results, strict=True)]
        return results

    def _with_sink(self, sink: Val, result: RowResult) -> RowResult:
        """A sink is one more key, whose value is zero. The first split has it."""
        score = sink.to(F32) * (1 / deferred_scale(self._work.plan.attention))
        score = select(self._work.split.equals(0), score, -math.inf)
        row_max = float_maximum(result.row_max, score)
        kept = self._softmax.weight(result.row_max, row_max)
        row_sum = fma(result.row_sum, kept, self._softmax.weight(score, row_max))
        gain = select(result.row_sum.equals(0), 0.0, result.gain * kept)
        return RowResult(row_max, row_sum, self._cleared(result, result.values), gain)

    def normalized(self, result: RowResult) -> list[Val]:
        factor = result.gain * inverse_or_zero(self._frame.isa, result.row_sum)
        return self._cleared(result, [value * factor for value in result.values])

    def _cleared(self, result: RowResult, values: list[Val]) -> list[Val]:
        """An empty row has multiplied the values that its neighbours see by zero, and those may not be finite."""
        attention = self._work.plan.attention
        if attention.zeroes_nan_rows:
            return [select(result.row_sum > 0, value, 0.0) for value in values]
        masks, score_hides = attention.masks, attention.score is not None and not plain_cap(attention)
        may_start_late = masks.causal and (len(masks.given) > 1 or attention.checks_pages)
        if not (score_hides or may_start_late or attention.condition or attention.tree_mask):
            return values
        is_empty = result.row_sum.equals(0)
        return [select(is_empty, 0.0, value) for value in values]

    def fetch(self, rows: Sequence[Row], columns: Columns) -> None:
        """Starts all the loads of the work on O. `store` does that itself, unless it was done earlier."""
        work, final = self._work, self._destination.unsplit or self._destination
        if final.output_work is None or self._fetched:
            return
        length, runs = columns.runs(final.output.vector_width(VALUE_AXIS))
        for at, row in enumerate(rows):
            for offset in () if row.is_padding else runs:
                column = minimum(columns.first + offset, work.plan.attention.head_dim_v - length)
                place = work.batch, row.head, work.slot, row.position, column
                self._fetched[at, offset] = final.fetch_for_output(self._frame, place, length)

    def store(self, rows: Sequence[Row], results: Sequence[RowResult], columns: Columns) -> None:
        """`columns` count from the start of V's head dim."""
        self.fetch(rows, columns)
        results, is_split = self.finished(rows, results), TRUE
        if (unsplit := self._destination.unsplit) is not None:
            is_split = self._destination.takes(self._work)
            with when(~is_split):
                self._writing_to(unsplit)._store(rows, results, columns)
        with when(is_split):
            self._store(rows, results, columns)

    def _writing_to(self, destination: Destination) -> Epilogue:
        epilogue = copy(self)
        epilogue._destination = destination
        return epilogue

    def _store(self, rows: Sequence[Row], results: Sequence[RowResult], columns: Columns) -> None:
        for at, (row, result) in enumerate(zip(rows, results, strict=True)):
            with when(row.exists):
                self._store_values(at, row, result, columns)
                self.store_lse(row, result, columns)
        self.store_share()

    def _at(self, tensor: Tensor, row: Row) -> Pointer:
        work, heads = self._work, self._work.plan.tiling.packed_heads
        if self._destination.by_tile:
            in_tile = row.position * heads + (row.head - work.first_head) - work.first_row
            return tensor.at(0, work.first_head // heads, work.slot, in_tile)
        return tensor.at(work.batch, row.head, work.slot, row.position)

    def _store_values(self, at: int, row: Row, result: RowResult, columns: Columns) -> None:
        work, destination, values = self._work, self._destination, self.normalized(result)
        plan, output = work.plan, self._frame.tensor(destination.output)
        lse = self._lse(result) if leaf_of(destination.output_work, "lse") else None
        start, head_dim = self._at(output, row), plan.attention.head_dim_v
        length, runs = columns.runs(output.operand.vector_width(VALUE_AXIS))
        ascending = columns.ascending(values)
        for number, offset in enumerate(runs):
            if offset >= head_dim or (destination.output_work and row.is_padding):
                break
            with when(TRUE if head_dim % plan.tiling.block_dv == 0 else columns.first + offset < head_dim):
                run = vector(ascending[number * length :][:length])
                if destination.output_work:
                    place = work.batch, row.head, work.slot, row.position, columns.first + offset
                    destination.store_output(self._frame, place, run, lse, self._fetched[at, offset])
                else:
                    run = rounded(run, output.dtype)
                    (start + output.split_offset(VALUE_AXIS, columns.first, offset)).store(run)

    def _lse(self, result: RowResult) -> Val:
        return self._softmax.log_sum_exp(result.row_max, result.row_sum)

    def store_lse(self, row: Row, result: RowResult, columns: Columns) -> None:
        if self._destination.lse is None:
            return
        lse, totals = self._frame.tensor(self._destination.lse), self._destination.totals
        with when(columns.first.equals(0)):
            if self._destination.lse_work:
                place = self._work.batch, row.head, self._work.slot, row.position
                self._destination.store_lse(self._frame, place, self._lse(result))
            elif totals is None:
                self._at(lse, row).store(self._lse(result).to(lse.dtype))
            else:
                self._at(lse, row).store(result.row_max * deferred_scale(self._work.plan.attention))
                self._at(self._frame.tensor(totals), row).store(result.row_sum)

    def store_share(self) -> None:
        if self._destination.shares is not None:
            work, shares = self._work, self._frame.tensor(self._destination.shares)
            producers = work.plan.threads - work.plan.tiling.waves * work.plan.target.wave_size
            is_first = work.split | work.first_head | work.first_value | self._frame.isa.thread - producers
            with when(is_first.equals(0)):
                shares.at(work.batch).store(vector([work.slot, work.splits]).to(I32))
