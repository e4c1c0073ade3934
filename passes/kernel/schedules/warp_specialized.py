"""The kernel's entry: sets up the barriers and gives each warpgroup its role and its share of the registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch_mlir import ir

from rockgen.core.dtypes import F32, I32
from rockgen.core.views import VECTOR_BYTES
from rockgen.passes.kernel.attention.epilogue import VALUE_AXIS, Destination, Epilogue, RowResult
from rockgen.passes.kernel.attention.scores import ScoreModifier, Scores, mask
from rockgen.passes.kernel.attention.softmax import OnlineSoftmax, RowState
from rockgen.passes.kernel.attention.work import Work, lane_rows, load_queries
from rockgen.passes.kernel.ir.control import loop, update_if, when
from rockgen.passes.kernel.ir.values import FALSE, Val, constant, int_attribute
from rockgen.passes.kernel.isa.base import Words
from rockgen.passes.kernel.isa.frame import Frame, Signature
from rockgen.passes.kernel.isa.nvptx import ptx
from rockgen.passes.kernel.isa.warpgroups import (
    SharedOperand,
    Slot,
    Turns,
    publish_to_async_units,
    start_wgmma,
    wait_for_wgmma,
)
from rockgen.passes.kernel.scheduler.tile_scheduler import (
    PRODUCER_WARPS,
    DealOnDemand,
    TileCounter,
    deal_without_counter,
)
from rockgen.passes.kernel.schedules.producer import produce_keys, produce_values
from rockgen.passes.kernel.schedules.shared_storage import Pipeline, Slab, tma_tiles
from rockgen.passes.kernel.tiles.gemm import Product
from rockgen.passes.kernel.tiles.page_table import PageTable
from rockgen.passes.kernel.tiles.register_tile import ColumnOrder, Columns
from rockgen.passes.planning.hopper import REGISTER_SHARES, WARPGROUP_WAVES, WarpgroupPlan


def persistent_signature(plan: WarpgroupPlan, signature: Signature, counter: TileCounter | None) -> Signature:
    maps = [tile.tensor_map(list(signature.inputs).index(tile.operand.buffer)) for tile in tma_tiles(plan)]
    deal = DealOnDemand if counter else deal_without_counter(plan)
    signature = replace(signature, workgroups=deal.workgroups(plan), tensor_maps=maps)
    return counter.added_to(signature) if counter else signature


def emit_warpgroup_kernel(
    frame: Frame, plan: WarpgroupPlan, destination: Destination, counter: TileCounter | None
) -> None:
    # Without this promise, ptxas does not know how many registers there are to hand over.
    ir.InsertionPoint.current.block.owner.attributes["nvvm.minctasm"] = int_attribute(1)
    isa, pipeline = frame.isa, Pipeline(frame, plan, counter)
    with when(isa.thread.equals(0)):
        for ring in (pipeline.key_ring, pipeline.value_ring):
            ring.initialize(plan.tiling.waves)
        pipeline.cleaning.initialize(1)
        pipeline.deal.initialize()
        publish_to_async_units()
    isa.barrier()
    pipeline.deal.wait_for_inputs()

    # Read from one lane, the warp's number is known to be uniform, and so is all that follows from it.
    warp = isa.read_lane(isa.thread // plan.target.wave_size, constant(0))
    consumer_registers, producer_registers = REGISTER_SHARES[plan.consumers]
    with when(warp < WARPGROUP_WAVES):
        if plan.consumers > 1:
            ptx(f"setmaxnreg.dec.sync.aligned.u32 {producer_registers};")
        for number, produce in enumerate((produce_keys, produce_values)):
            with when(warp.equals(number)):
                produce(pipeline)
        if isinstance(pipeline.deal, DealOnDemand):
            with when(warp.equals(PRODUCER_WARPS)):
                pipeline.deal.draw_all()
        # If the consumers' code could follow this, ptxas would keep their addresses out of the uniform registers.
        ptx("exit;")
    with when(warp >= WARPGROUP_WAVES):
        if plan.consumers > 1:
            ptx(f"setmaxnreg.inc.sync.aligned.u32 {consumer_registers};")
        Consumer(pipeline, warp - WARPGROUP_WAVES, destination).emit()
        isa.let_next_kernel_start()


def _by_row(registers: Sequence[Val]) -> Scores:
    """A result's registers alternate, in pairs, between a lane's two rows."""
    return [[value for at, value in enumerate(registers) if at // 2 % 2 == row] for row in (0, 1)]


def _scaled(registers: Sequence[Val], factors: Sequence[Val]) -> list[Val]:
    return [value * factors[at // 2 % 2] for at, value in enumerate(registers)]


def _as_row_operand(rows: Sequence[Words]) -> Words:
    return [word for pair in zip(*rows, strict=True) for word in pair]


@dataclass(frozen=True)
class _State:
    slot: Slot  # Of the tile whose weights these are.
    rows: list[RowState]
    weights: Words
    output: list[Val]


class Consumer:
    def __init__(self, pipeline: Pipeline, warp: Val, destination: Destination) -> None:
        self.pipeline, self.warp, self.destination = pipeline, warp, destination
        self.slab = Slab(pipeline, warp)
        self.turns = Turns(warp // WARPGROUP_WAVES, pipeline.plan.consumers)

    def emit(self) -> None:
        pipeline, plan = self.pipeline, self.pipeline.plan
        self.turns.begin()
        if not (plan.holds_queries and plan.copies_queries):
            pipeline.deal.each(Slot.first(), self._item)
            return
        self.slab.fetch_queries(pipeline.work(pipeline.deal.first))
        self.slab.wait_for_queries()
        pipeline.deal.each_with_next((Slot.first(), self.slab.read_queries()), self._item_fetching_next)

    def _item_fetching_next(self, number: Val, upcoming: Val, state: tuple[Slot, Words]) -> tuple[Slot, Words]:
        slot, queries = state
        with when(upcoming < self.pipeline.deal.items):
            self.slab.fetch_queries(self.pipeline.work(upcoming))
        item = _Item(self, self.pipeline.work(number), queries)
        slot, results = item.attend(slot)
        self.slab.wait_for_queries()
        queries = self.slab.read_queries()
        item.store(results)
        return slot, queries

    def _item(self, number: Val, slot: Slot) -> Slot:
        plan, work = self.pipeline.plan, self.pipeline.work(number)
        in_slab = not plan.holds_queries
        item = _Item(self, work, self._queries_in_slab(work) if in_slab else self._gather_queries(work))
        slot, results = item.attend(slot)
        if in_slab:
            self.turns.gather()
        item.store(results)
        return slot

    def _queries_in_slab(self, work: Work) -> SharedOperand:
        self.slab.fetch_queries(work)
        self.slab.wait_for_queries()
        publish_to_async_units()
        self.turns.gather()
        return self.slab.as_operand

    def _gather_queries(self, work: Work) -> Words:
        frame, plan = self.pipeline.frame, self.pipeline.plan
        product = Product(plan.first, plan.tiling.block_n, plan.tiling.block_d, run=2)
        rows = lane_rows(frame.isa, work, plan.first, self.warp)
        return _as_row_operand(load_queries(frame, work, rows, product, constant(0)))


class _Item:
    """One query tile's pass over its keys."""

    def __init__(self, consumer: Consumer, work: Work, queries: Words | SharedOperand) -> None:
        self._consumer, self._work, self._queries = consumer, work, queries
        self._pipeline = pipeline = consumer.pipeline
        self._frame, self._plan = frame, plan = pipeline.frame, pipeline.plan
        self._visibility = work.visibility(frame)
        self._walk = self._visibility.walk(work.split, work.splits)
        self._rows = lane_rows(frame.isa, work, plan.second, consumer.warp)
        self._keys = Columns.of(plan.first, plan.tiling.block_n, ColumnOrder(), frame.isa.thread)
        self._modifier = ScoreModifier(frame, work, self._rows, self._keys)
        self._softmax = OnlineSoftmax(
            frame.isa,
            plan.second,
            self._modifier.deferred_scale,
            exact_total=True,
            exact_differences=plan.attention.may_yield_fill,
        )
        self._is_leader = frame.isa.lane.equals(0)

    def attend(self, slot: Slot) -> tuple[Slot, list[RowResult]]:
        zeros = [constant(0, F32)] * (self._plan.tiling.block_dv // 2)
        nothing = slot, self._softmax.start(2), zeros

        def all_tiles() -> tuple[Slot, list[RowState], list[Val]]:
            state = loop(1, self._walk.count, self._first_tile(slot, zeros), self._tile)
            output = self._finish_output(state.slot, self._start_output(state))
            return state.slot.next(self._plan.tiling.stages), state.rows, output

        slot, rows, output = update_if(self._walk.count > 0, nothing, all_tiles)
        pairs = zip(rows, _by_row(output), strict=True)
        return slot, [RowResult(row.reference, self._softmax.row_total(row), values) for row, values in pairs]

    def _first_tile(self, slot: Slot, zeros: list[Val]) -> _State:
        has_strays = self._wait_for_keys(slot)
        scores = self._finish_scores(constant(0), slot, wait_for_wgmma(0, self._start_scores(slot)), has_strays)
        rows, _ = self._softmax.follow(self._softmax.start(2), self._softmax.peaks(scores))
        return _State(slot, *self._weigh(rows, scores), zeros)

    def _tile(self, step: Val, state: _State) -> _State:
        turns, slot = self._consumer.turns, state.slot.next(self._plan.tiling.stages)
        has_strays = self._wait_for_keys(slot)
        turns.take()
        product = self._start_scores(slot)
        output = self._start_output(state)
        turns.hand_over()

        scores = self._finish_scores(step, slot, wait_for_wgmma(1, product), has_strays)
        softmax = self._softmax_on_trust if self._plan.trusts_weights else self._softmax_after_peaks
        return softmax(replace(state, slot=slot), scores, partial(self._finish_output, state.slot, output))

    def _softmax_on_trust(self, state: _State, scores: Scores, finish_output: Callable[[], list[Val]]) -> _State:
        """Looks for no maximum, and starts again in the rare tile whose weights turn out too large."""
        softmax, output = self._softmax, finish_output()
        weights = softmax.exponentiate(state.rows, scores)
        rows, must_restart = softmax.add_up_on_trust(state.rows, weights)
        # Were the packing moved past the branch, the weights would need registers beside the scores.
        packed = ptx("", updates=self._pack(weights))

        def again() -> _State:
            rows, corrections = softmax.follow(state.rows, softmax.peaks(scores))
            return _State(state.slot, *self._weigh(rows, scores), _scaled(output, corrections))

        return update_if(must_restart, _State(state.slot, rows, packed, output), again)

    def _softmax_after_peaks(self, state: _State, scores: Scores, finish_output: Callable[[], list[Val]]) -> _State:
        """Finds the maxima first, under this consumer's own second product."""
        softmax = self._softmax
        peaks = softmax.peaks(scores)
        outgrown = softmax.outgrown(state.rows, peaks)
        unchanged = state.rows, [constant(1, F32)] * 2
        rows, corrections = update_if(outgrown, unchanged, partial(softmax.follow, state.rows, peaks))
        weights = softmax.exponentiate(rows, scores)
        rows, output = softmax.add_up(rows, weights), finish_output()
        output = update_if(outgrown, output, partial(_scaled, output, corrections))
        return _State(state.slot, rows, self._pack(weights), output)

    def _weigh(self, rows: list[RowState], scores: Scores) -> tuple[list[RowState], Words]:
        weights = self._softmax.exponentiate(rows, scores)
        return self._softmax.add_up(rows, weights), self._pack(weights)

    def _wait_for_keys(self, slot: Slot) -> Val:
        """Returns whether the tile has a stray page."""
        self._pipeline.key_ring.full(slot.stage).wait(slot.parity)
        if not self._plan.attention.checks_pages:
            return FALSE
        # After the vote all lanes have read the flag, so their leader may free the stage.
        return self._frame.isa.any(self._pipeline.stray_flag(slot.stage).load(I32) > 0)

    def _start_scores(self, slot: Slot) -> list[Val]:
        pipeline, tiling = self._pipeline, self._plan.tiling
        keys = pipeline.keys.as_operand(pipeline.key_stage(slot.stage).address(I32), sums_over_keys=False)
        return start_wgmma(self._plan.first.dtype, self._queries, keys, (tiling.block_n, tiling.block_d))

    def _start_output(self, state: _State) -> list[Val]:
        pipeline, tiling, slot = self._pipeline, self._plan.tiling, state.slot
        pipeline.value_ring.full(slot.stage).wait(slot.parity)
        values = pipeline.values.as_operand(pipeline.value_stage(slot.stage).address(I32), sums_over_keys=True)
        shape = tiling.block_dv, tiling.block_n
        return start_wgmma(self._plan.second.dtype, state.weights, values, shape, state.output)

    def _finish_output(self, slot: Slot, product: list[Val]) -> list[Val]:
        output = wait_for_wgmma(0, product)
        self._pipeline.value_ring.empty(slot.stage).arrive(self._is_leader)
        return output

    def _finish_scores(self, step: Val, slot: Slot, product: list[Val], has_strays: Val) -> Scores:
        self._pipeline.key_ring.empty(slot.stage).arrive(self._is_leader)
        walk = self._walk
        first_key = walk.first_key(step)
        has_edges = walk.interior is not walk.count or self._plan.attention.checks_pages
        scores = self._modifier(_by_row(product), first_key, has_edges)
        if not has_edges:
            return scores
        keys, table = self._keys.shifted(first_key), PageTable.of(self._frame, self._work)

        def masked() -> Scores:
            kept = mask(scores, self._visibility, self._rows, keys)
            if table is None:
                return kept
            return update_if(has_strays, kept, partial(table.mask_strays, kept, self._visibility, keys))

        return update_if((step >= walk.interior) | has_strays, scores, masked)

    def _pack(self, weights: Scores) -> Words:
        return _as_row_operand(self._softmax.pack(weights, self._keys))

    def store(self, results: list[RowResult]) -> None:
        frame, plan, work, destination = self._frame, self._plan, self._work, self._consumer.destination
        epilogue, output = Epilogue(frame, work, self._softmax, destination), frame.tensor(destination.output)
        columns = Columns.of(plan.second, plan.tiling.block_dv, ColumnOrder(), frame.isa.thread)
        columns = columns.shifted(work.first_value)
        if output.dtype.size != 2 or output.operand.vector_width(VALUE_AXIS) * 2 != VECTOR_BYTES:
            epilogue.store(self._rows, results, columns)
            return
        results = epilogue.finished(self._rows, results)
        words = [frame.isa.pack(epilogue.normalized(result), output.dtype) for result in results]
        self._consumer.slab.store_output(work, output, _as_row_operand(words))
        for row, result in zip(self._rows, results, strict=True):
            with when(row.exists):
                epilogue.store_lse(row, result, columns)
