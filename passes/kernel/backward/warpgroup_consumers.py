"""The backward pipeline's two consumers. Each owns 64 keys or rows, and weighs them under the other's products.

The scores have the owned side along their rows, so P and dS go from registers straight into the next products. A step's
product for dQ needs the dS of both consumers, so it is issued with the next step's, and neither waits for it.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from rockgen.core.dtypes import F32, I32
from rockgen.core.views import VECTOR_BYTES, View
from rockgen.passes.kernel.backward.gradient_lines import WARP_LINES, store_lines, store_partial_lines
from rockgen.passes.kernel.backward.query_pieces import QueryPieces, SharedStep
from rockgen.passes.kernel.backward.query_sums import QuerySums
from rockgen.passes.kernel.backward.score_gradient import ScoreGradients
from rockgen.passes.kernel.backward.score_place import ScorePlace
from rockgen.passes.kernel.backward.warpgroup_order import Step, Task, TaskScheduler
from rockgen.passes.kernel.backward.warpgroup_producers import BackwardStorage
from rockgen.passes.kernel.ir.control import when
from rockgen.passes.kernel.ir.values import TRUE, Val, constant, lane_index, minimum
from rockgen.passes.kernel.isa.base import Words
from rockgen.passes.kernel.isa.nvptx import operand_list, ptx
from rockgen.passes.kernel.isa.warpgroups import (
    STEP,
    SharedOperand,
    Slot,
    Turns,
    publish_to_async_units,
    settle,
    start_wgmma,
    sync_warp,
    wait_for_bulk_additions,
)
from rockgen.passes.kernel.schedules.tma_staging import as_row_operand
from rockgen.passes.kernel.tiles.register_tile import ColumnOrder, Columns, RegisterTile, WgmmaAccumulator
from rockgen.passes.planning.hopper import PANEL_ROW_BYTES, WARPGROUP_ROWS, WARPGROUP_WAVES
from rockgen.passes.planning.kernel_plan import matrix_pairs
from rockgen.passes.planning.warpgroup_backward_plan import CONSUMERS

_LSE, _DELTA, _LOG_SUM = range(3)
_MOST_EARLY_COLUMNS = 64  # With more, no registers are left to read delta under the product for dP.


@dataclass(frozen=True)
class _Slots:
    owned: list[Slot]
    streamed: Slot
    gradients: Slot


@dataclass(frozen=True)
class _Owned:
    """What all steps of a task share."""

    task: Task
    slots: list[Slot]
    lines: Columns  # The lane's.
    terms: list[list[Val]]  # Where those are rows.


@dataclass(frozen=True)
class _State:
    streamed: Slot
    gradients: Slot
    sums: list[WgmmaAccumulator]
    waiting: SharedStep | None  # For its product for dQ.


class Consumer:
    def __init__(self, shared: BackwardStorage, sums: QuerySums | None, partials: tuple[View, ...], warp: Val) -> None:
        self._shared, self._partials, self._warp = shared, partials, warp
        self._frame, self._isa, self._pipeline = frame, isa, pipeline = shared.frame, shared.frame.isa, shared.pipeline
        self._number, self._is_leader = warp // WARPGROUP_WAVES, isa.lane.equals(0)
        self._first_line = self._number * (pipeline.owned_lines - WARPGROUP_ROWS)
        self._first_column = self._number * (pipeline.step - pipeline.score_columns)
        self._layout = matrix_pairs(pipeline.attention, isa.target)[0][0]
        self._gradients = ScoreGradients(
            frame, pipeline.spec, shared.row_terms, adds_input_gradients=pipeline.owns_keys
        )
        self._pieces = QueryPieces(shared, sums, warp) if sums else None
        self._turns = Turns(self._number, CONSUMERS if pipeline.takes_turns else 1)

    def emit(self, scheduler: TaskScheduler) -> None:
        self._turns.begin()
        scheduler.for_each_task(_Slots([Slot.first()] * 2, Slot.first(), Slot.first()), self._task)
        if self._pieces:
            wait_for_bulk_additions(only_reads=False)

    def _task(self, task: Task, slots: _Slots) -> _Slots:
        pipeline, rings, lanes = self._pipeline, self._shared.owned, self._layout.row_lanes
        first = task.tile.first + self._first_line + self._warp % WARPGROUP_WAVES * WARP_LINES
        lines = Columns(first + lane_index(lanes, self._isa.thread), tuple(self._layout.lane_rows), lanes)
        owned = _Owned(task, slots.owned, lines, [] if pipeline.owns_keys else self._owned_terms(task, lines))
        for ring, slot in zip(rings, slots.owned, strict=True):
            ring.wait_until_ready(slot)
        zeros = [WgmmaAccumulator([constant(0, F32)] * (size // 2)) for size in pipeline.sum_columns]
        waiting = SharedStep.before(slots.gradients) if self._pieces else None
        state = task.for_each_step(_State(slots.streamed, slots.gradients, zeros, waiting), partial(self._step, owned))
        rings[1].release(slots.owned[1], self._is_leader)
        if self._pieces and state.waiting:
            with when(state.waiting.head >= 0):
                self._pieces.add(task.tile, state.waiting, self._pieces.start(slots.owned[0], state.waiting).wait(0))
        rings[0].release(slots.owned[0], self._is_leader)
        for side in range(len(pipeline.results)):
            with when(self._number.equals(side) if pipeline.shares_keys else TRUE):
                self._store(task, side, first, state.sums[0 if pipeline.shares_keys else side])
        following = [ring.next(slot) for ring, slot in zip(rings, slots.owned, strict=True)]
        return _Slots(following, state.streamed, state.gradients)

    def _step(self, owned: _Owned, step: Step, state: _State) -> _State:
        shared, pieces, waiting = self._shared, self._pieces, state.waiting
        operands = self._score_gradient(owned, step, state.streamed)
        if self._pipeline.shares_keys:
            self._share(state.gradients, operands)
            sums = [self._start_shared_sum(state)]
        else:
            settle([word for words in operands for word in words])
            self._turns.take()
            piece = pieces.start(owned.slots[0], waiting) if pieces and waiting else None
            sums = [self._start_sum(state, side, operands[side]) for side in reversed(range(len(operands)))][::-1]
            self._turns.hand_over()
            if pieces and waiting and piece:
                pieces.add(owned.task.tile, waiting, piece.wait(len(sums)))
                self._share(state.gradients, operands[:1])
        sums = [total.wait(0) for total in sums]
        shared.streamed.release(state.streamed, self._is_leader)
        waiting = waiting and SharedStep(state.gradients, step.head, step.first)
        return _State(shared.streamed.next(state.streamed), state.gradients.next(2), sums, waiting)

    def _score_gradient(self, owned: _Owned, step: Step, slot: Slot) -> list[Words]:
        """dS, and where there is a dV also P, as operands."""
        pipeline, lines = self._pipeline, owned.lines
        columns = Columns.of(self._layout, pipeline.score_columns, ColumnOrder(), self._isa.thread)
        columns = columns.shifted(step.first + self._first_column)
        rows, keys = (columns, lines) if pipeline.owns_keys else (lines, columns)
        place = ScorePlace(step.walk, step.head, rows, keys, step.is_edge, pipeline.owns_keys)
        terms = partial(self._streamed_terms, slot) if pipeline.owns_keys else owned.terms.__getitem__

        self._shared.streamed.wait_until_ready(slot)
        self._turns.take()
        qk, dp = (self._start_scores(owned.slots[side], slot, side) for side in range(2))
        self._turns.hand_over()
        scores, log_sum = qk.wait(1).tile(), self._shared.row_terms.log_sum
        weights = self._gradients.weights(place, scores, terms(_LSE), terms(_LOG_SUM) if log_sum else None)
        if pipeline.has_plain_weights:  # They are then computed under the product for dP. Others need more registers.
            settle(weights.tile.elements())
        early = terms(_DELTA) if pipeline.score_columns <= _MOST_EARLY_COLUMNS else None
        gradient = self._pack(weights.score_gradient(dp.wait(0).tile(), early or terms(_DELTA)))
        return [gradient, self._pack(weights.tile)] if pipeline.owns_keys else [gradient]

    def _owned_terms(self, task: Task, rows: Columns) -> list[list[Val]]:
        positions = [minimum(rows.first + offset, self._pipeline.attention.rows - 1) for offset in rows.offsets]
        tensors = map(self._frame.tensor, self._shared.term_views)
        return [[tensor.read(task.tile.batch, task.head, row) for row in positions] for tensor in tensors]

    def _streamed_terms(self, slot: Slot, number: int) -> list[Val]:
        own = self._isa.lane % 4 * VECTOR_BYTES + self._first_column * F32.size
        start, rows = self._shared.terms(slot.stage, number) + own, range(0, self._pipeline.score_columns, STEP)
        return [value for row in rows for value in (start + row * F32.size).load(F32, 4).elements()]

    def _pack(self, tile: RegisterTile) -> Words:
        return as_row_operand([self._isa.pack(row, self._layout.dtype) for row in tile.rows])

    def _start_scores(self, own: Slot, slot: Slot, side: int) -> WgmmaAccumulator:
        """The product of Q and K, or on side 1 that of dO and V."""
        owned, streamed = self._shared.owned[side], self._shared.streamed
        address = owned.at(own.stage).address(I32) + self._first_line * PANEL_ROW_BYTES
        rows = owned.operands[0].as_operand(address, sums_over_keys=False)
        address = streamed.at(slot.stage, side).address(I32) + self._first_column * PANEL_ROW_BYTES
        columns = streamed.operands[side].as_operand(address, sums_over_keys=False)
        shape = self._pipeline.score_columns, self._pipeline.head_dims[side]
        return WgmmaAccumulator(start_wgmma(self._layout.dtype, rows, columns, shape))

    def _start_sum(self, state: _State, side: Val | int, rows: Words | SharedOperand) -> WgmmaAccumulator:
        """The tiles of both sides have panels of one size."""
        streamed, totals = self._shared.streamed, state.sums[side if isinstance(side, int) else 0].registers
        address = streamed.at(state.streamed.stage, side).address(I32)
        columns = streamed.operands[0].as_operand(address, sums_over_keys=True)
        shape = 2 * len(totals), self._pipeline.step
        return WgmmaAccumulator(start_wgmma(self._layout.dtype, rows, columns, shape, totals))

    def _start_shared_sum(self, state: _State) -> WgmmaAccumulator:
        """dK in the first consumer, and dV in the second. The narrower has columns of anything, which it drops."""
        slot, panel = state.gradients, self._pipeline.step * PANEL_ROW_BYTES
        address = self._shared.gradients(slot.stage).address(I32) + self._number * panel
        self._shared.gradients_stored(slot.stage).wait(slot.parity)
        return self._start_sum(state, self._number, SharedOperand(address, panel, transposed=True))

    def _share(self, slot: Slot, tiles: list[Words]) -> None:
        """Stores them transposed. Every warp had finished with this stage before it stored to the other."""
        lane, pipeline = self._isa.lane, self._pipeline
        line = self._number * pipeline.score_columns + lane // 16 * 8 + lane % 8
        unit = (self._warp % WARPGROUP_WAVES * 2 + lane // 8 % 2) ^ lane % 8
        start = self._shared.gradients(slot.stage).address(I32) + (line * PANEL_ROW_BYTES + unit * VECTOR_BYTES)
        for panel, words in enumerate(tiles):
            for step in range(len(words) // 4):
                offset = (panel * pipeline.step + step * STEP) * PANEL_ROW_BYTES
                store = f"stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$0+{offset}], {operand_list(1, 4)};"
                ptx(store, start, *words[4 * step :][:4])
        publish_to_async_units()
        sync_warp()
        self._shared.gradients_stored(slot.stage).arrive(self._is_leader)

    def _store(self, task: Task, side: int, first: Val, sums: WgmmaAccumulator) -> None:
        pipeline, view = self._pipeline, list(self._pipeline.results.values())[side]
        tile = WgmmaAccumulator(sums.registers[: pipeline.head_dims[side] // 2]).tile()
        tile *= self._gradients.value_scale if side else self._gradients.scale
        place, is_split = (task.tile.batch, task.head, first), constant(pipeline.splits(self._isa.target)) > 1
        if is_split.known is not True:
            with when(~is_split):
                words = [self._isa.pack(row, view.dtype) for row in tile.rows]
                store_lines(self._frame, view, place, task.tile.end, words)
        if is_split.known is not False:
            with when(is_split):
                store_partial_lines(self._frame, self._partials[side], (task.split, *place), task.tile.end, tile)
