"""Hopper's schedule: producer warps load K and V, and consumer warpgroups take 64 query rows each.

A key tile's QK product is issued together with the previous tile's PV. Its softmax runs under the products of the
other consumers. Products in fp8 have consumers of their own, in fp8_consumer.py.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import or_

from rockgen.core.dtypes import F32, I32
from rockgen.core.extents import Symbolic
from rockgen.core.views import View
from rockgen.passes.kernel.attention.epilogue import Destination
from rockgen.passes.kernel.attention.plain_weights import weights_for
from rockgen.passes.kernel.attention.score_tile import EdgeMask, ScoreMod, ValueScales, WeightFactors, plain_cap
from rockgen.passes.kernel.attention.soft_cap import CapSeries
from rockgen.passes.kernel.attention.softmax import RowResult, RowState
from rockgen.passes.kernel.attention.work import Work, lane_rows, load_queries
from rockgen.passes.kernel.ir.control import either, loop, update_if, when
from rockgen.passes.kernel.ir.values import TRUE, Val, constant, maximum, select
from rockgen.passes.kernel.isa.base import Words
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.isa.nvptx import ptx
from rockgen.passes.kernel.isa.warpgroups import (
    SharedOperand,
    Slot,
    Turns,
    publish_to_async_units,
    start_wgmma,
    sync_warp,
)
from rockgen.passes.kernel.scheduler.tile_scheduler import TileScheduler
from rockgen.passes.kernel.schedules.copy_staging import SharedScales, produce_by_copies
from rockgen.passes.kernel.schedules.fp8_consumer import consume_in_fp8
from rockgen.passes.kernel.schedules.input_staging import InputStaging
from rockgen.passes.kernel.schedules.prepared_cache import PreparedCache
from rockgen.passes.kernel.schedules.tma_staging import QoBuffer, SharedStorage, as_row_operand, produce_by_tma
from rockgen.passes.kernel.schedules.transposing_staging import TransposingStorage, produce_transposed
from rockgen.passes.kernel.tiles.gemm import Gemm
from rockgen.passes.kernel.tiles.register_tile import ColumnOrder, Columns, RegisterTile, WgmmaAccumulator
from rockgen.passes.kernel.tiles.rescaled_queries import rescaled_to_f16
from rockgen.passes.planning.fp8_plan import Fp8Plan
from rockgen.passes.planning.hopper import WARPGROUP_WAVES, WarpgroupPlan, per_key_scales


def emit_warp_specialized(
    frame: Frame,
    plan: WarpgroupPlan,
    scheduler: TileScheduler,
    destination: Destination,
    prepared: PreparedCache | None,
) -> None:
    """Sets up the barriers, and gives each warpgroup its role and its share of the registers."""
    isa = frame.isa
    shared = TransposingStorage(frame, plan) if isinstance(plan, Fp8Plan) else SharedStorage(frame, plan)
    warp = shared.set_up(scheduler)
    consumer_registers, producer_registers = plan.register_shares
    hands_over = plan.consumers > 1 or plan.residents > 1
    with when(warp < WARPGROUP_WAVES):
        if hands_over:
            ptx(f"setmaxnreg.dec.sync.aligned.u32 {producer_registers};")
        if isinstance(shared, TransposingStorage):
            produce_transposed(shared, scheduler, warp, prepared)
        elif plan.uses_tma:
            produce_by_tma(shared, scheduler, warp)
        else:
            produce_by_copies(shared, scheduler, warp, prepared)
        # If the consumers' code could follow this, ptxas would keep their addresses out of the uniform registers.
        ptx("exit;")
    with when(warp >= WARPGROUP_WAVES):
        if hands_over:
            ptx(f"setmaxnreg.inc.sync.aligned.u32 {consumer_registers};")
        if isinstance(shared, TransposingStorage):
            consume_in_fp8(shared, scheduler, warp - WARPGROUP_WAVES, destination)
        else:
            _Consumer(shared, warp - WARPGROUP_WAVES, destination).emit(scheduler)
        isa.let_next_kernel_start()


class _Consumer:
    """Brings each query tile's Q to the main loop: in registers where they suffice, else in shared memory."""

    def __init__(self, shared: SharedStorage, warp: Val, destination: Destination) -> None:
        self.shared, self.warp, self.destination = shared, warp, destination
        self.qo = QoBuffer(shared.frame, shared.plan, shared.qo_buffer, warp)
        self.turns = Turns(warp // WARPGROUP_WAVES, shared.plan.consumers)

    def emit(self, scheduler: TileScheduler) -> None:
        plan = self.shared.plan
        self.turns.begin()
        if not plan.prefetches_queries:
            scheduler.for_each(Slot.first(), self._query_tile)
            return
        queries = self._read_queries(constant(0))
        self._free_buffer()
        scheduler.for_each((Slot.first(), queries, constant(1)), self._prefetched_tile)

    def _prefetched_tile(self, work: Work, state: tuple[Slot, Words, Val]) -> tuple[Slot, Words, Val]:
        slot, queries, parity = state
        mainloop = _Mainloop(self, work, *self._operand(queries))
        slot, results = mainloop.attend(slot)
        queries = self._read_queries(parity)
        mainloop.store(results)
        self._free_buffer()
        return slot, queries, parity ^ 1

    def _read_queries(self, parity: Val) -> Words:
        self.shared.query_ring.full(0).wait(parity)
        return self.qo.read_queries()

    def _free_buffer(self) -> None:
        sync_warp()
        self.shared.query_ring.empty(0).arrive(self.shared.frame.isa.lane.equals(0))

    def _query_tile(self, work: Work, slot: Slot) -> Slot:
        is_shared = not self.shared.plan.holds_queries
        queries = self._shared_queries(work) if is_shared else self._operand(self._gather_queries(work))
        mainloop = _Mainloop(self, work, *queries)
        slot, results = mainloop.attend(slot)
        if is_shared:
            self.turns.gather()
        mainloop.store(results)
        return slot

    def _operand(self, queries: Words) -> tuple[Words, list[Val]]:
        """In the product's type, and what that has divided each row by."""
        return rescaled_to_f16(self.shared.frame.isa, queries) if self.shared.plan.rescales_queries else (queries, [])

    def _shared_queries(self, work: Work) -> tuple[SharedOperand, list[Val]]:
        self.qo.fetch_queries(work)
        self.qo.wait_for_queries()
        factors: list[Val] = []
        if self.shared.plan.rescales_queries:
            queries, factors = self._operand(self.qo.read_queries())
            self.qo.write_fragments(queries)
        publish_to_async_units()
        self.turns.gather()
        return self.qo.as_operand, factors

    def _gather_queries(self, work: Work) -> Words:
        frame, plan = self.shared.frame, self.shared.plan
        if plan.copies_queries:
            self.qo.fetch_queries(work)
            self.qo.wait_for_queries()
            return self.qo.read_queries()
        gemm = Gemm(plan.instructions[0], plan.tiling.block_n, plan.tiling.block_d, run=2)
        rows = lane_rows(frame.isa, work, plan.qk, self.warp)
        return as_row_operand(load_queries(frame, work, rows, gemm, constant(0)))


@dataclass(frozen=True)
class _State:
    slot: Slot  # Of the tile whose weights these are.
    rows: list[RowState]
    weights: Words
    output: WgmmaAccumulator
    hopeful_steps: Val  # Those in which a softmax that has two ways tries the quicker.


_Pv = Callable[[], WgmmaAccumulator]  # Waits for the PV product.


class _Mainloop:
    """One query tile's pass over its keys."""

    def __init__(self, consumer: _Consumer, work: Work, queries: Words | SharedOperand, factors: list[Val]) -> None:
        self._consumer, self._work, self._queries = consumer, work, queries
        self._shared = shared = consumer.shared
        self._frame, self._plan = frame, plan = shared.frame, shared.plan
        visibility = work.visibility(frame)
        self._walk = visibility.walk(work.split, work.splits)
        self._rows = lane_rows(frame.isa, work, plan.pv, consumer.warp)
        self._keys = Columns.of(plan.qk, plan.tiling.block_n, ColumnOrder(), frame.isa.thread)
        self._inputs = InputStaging(shared, work, self._walk, consumer.warp, self._rows, self._keys)
        self._score_mod = ScoreMod(frame, work, self._rows, self._keys, None, self._inputs.reads, factors)
        self._mask = EdgeMask(frame, work, visibility, self._rows, self._inputs.reads, by_bits=True)
        self._factors = WeightFactors(frame, work, self._rows, self._keys)
        self._softmax = weights_for(frame.isa, plan, exact_sum=True, row_factors=self._score_mod.deferred_factors)
        cap = plain_cap(plan.attention) if plan.has_room_for_a_series else None
        self._series = CapSeries(frame.isa, *cap) if cap else None
        self._softmax.amends &= not (cap or plan.adapts)
        self._is_leader = frame.isa.lane.equals(0)

    def attend(self, slot: Slot) -> tuple[Slot, list[RowResult]]:
        zeros = WgmmaAccumulator([constant(0, F32)] * (self._plan.tiling.block_dv // 2))

        def all_tiles() -> tuple[Slot, list[RowState], WgmmaAccumulator]:
            state = self._first_key_tile(slot, zeros)
            if not self._plan.has_one_key_tile:
                if self._plan.speculates:
                    state = replace(state, rows=self._softmax.spread_sums(state.rows))
                state = loop(1, self._walk.count, state, self._key_tile)
            output = self._finish_pv(state.slot, self._start_pv(state))
            return state.slot.next(self._plan.tiling.stages), state.rows, output

        slot, rows, output = update_if(self._walk.count > 0, (slot, self._softmax.start(2), zeros), all_tiles)
        return slot, self._softmax.finish(rows, output.tile())

    def _first_key_tile(self, slot: Slot, zeros: WgmmaAccumulator) -> _State:
        step = constant(0)
        self._inputs.prefetch(step)
        inputs = self._inputs.start(step)
        has_strays = self._shared.wait_for_keys(slot)
        qk = self._start_qk(slot)
        self._inputs.finish(step, inputs)
        products, hopeful_steps = self._products(slot, qk.wait(0)), self._walk.count
        if self._series:  # It takes no tile that needs a mask.
            hopeful_steps = select(self._frame.isa.any(self._series.may_miss_later(products)), 0, self._walk.interior)
        scores = self._scores(step, slot, has_strays, products)
        self._inputs.prefetch(step + 1)
        rows, _ = self._softmax.update_max(self._softmax.start(2), self._tile_max(slot, scores))
        if self._plan.adapts:
            hopeful_steps = select(self._frame.isa.any(reduce(or_, map(self._softmax.is_far, rows))), 0, hopeful_steps)
        return _State(slot, *self._weigh(step, slot, rows, scores), zeros, hopeful_steps)

    def _key_tile(self, step: Val, state: _State) -> _State:
        turns, slot = self._consumer.turns, state.slot.next(self._plan.tiling.stages)
        inputs = self._inputs.start(step)
        has_strays = self._shared.wait_for_keys(slot)
        turns.take()
        qk = self._start_qk(slot)
        pv = self._start_pv(state)
        turns.hand_over()

        self._inputs.finish(step, inputs)
        products = self._products(slot, qk.wait(1))
        state, finish_pv = replace(state, slot=slot), partial(self._finish_pv, state.slot, pv)
        scores = partial(self._scores, step, slot, has_strays)
        if self._series:
            is_hopeful = ~has_strays & (step < state.hopeful_steps)
            return self._series_softmax(step, state, products, scores, is_hopeful, finish_pv)
        computed = scores(products)
        self._inputs.prefetch(step + 1)
        if self._plan.adapts:
            return self._adaptive_softmax(step, state, computed, finish_pv)
        softmax = self._speculative_softmax if self._plan.speculates else self._online_softmax
        return softmax(step, state, computed, finish_pv)

    def _speculative_softmax(self, step: Val, state: _State, scores: RegisterTile, pv: _Pv) -> _State:
        """Looks for maxima only in a tile that stands out, and starts again if its weights turn out too large."""
        state, softmax = replace(state, output=pv()), self._softmax
        tried, must_look = self._attempt(step, state, softmax.exp2(state.rows, scores))

        def largest() -> RegisterTile:
            return softmax.exp2(state.rows, RegisterTile.column(self._maxima_above(state.rows, scores)))

        redo = partial(self._redo, step, state, scores)
        return update_if(must_look, tried, partial(self._amend_or_redo, state, tried, largest, redo))

    def _amend_or_redo(
        self, state: _State, tried: _State, largest: Callable[[], RegisterTile], redo: Callable[[], _State]
    ) -> _State:
        """`largest` gives each lane's largest weights again, just as they were tried."""
        if not (softmax := self._softmax).amends:
            return redo()
        amended = replace(tried, rows=softmax.amend_with(tried.rows, largest()))
        done = update_if(softmax.must_redo(state.rows, tried.rows), amended, redo)
        return replace(done, rows=softmax.spread_sums(done.rows))  # Any earlier, this would make ptxas spill.

    def _maxima_above(self, rows: list[RowState], scores: RegisterTile) -> list[Val]:
        """Each lane's largest score if that is above row_max, and else any of its scores.

        Positive numbers compare as their bits do, and one instruction compares three integers.
        """
        by_bits = [maximum(*(score.bitcast(I32) for score in row)).bitcast(F32) for row in scores.rows]
        return update_if(self._frame.isa.any((rows[0].row_max < 0) | (rows[1].row_max < 0)), by_bits, scores.row_max)

    def _series_softmax(
        self,
        step: Val,
        state: _State,
        products: RegisterTile,
        scores_of: Callable[[RegisterTile], RegisterTile],
        is_hopeful: Val,
        pv: _Pv,
    ) -> _State:
        """The speculative one, with a soft cap's series until that first fails."""
        assert self._series
        series, tile = self._series, update_if(~is_hopeful, products, partial(scores_of, products))
        state = replace(state, output=pv())
        tried, fails = either(
            is_hopeful,
            (state, TRUE),
            lambda: self._attempt(step, state, series.weigh(state.rows, tile)),
            lambda: self._attempt(step, state, self._softmax.exp2(state.rows, tile)),
        )

        def redo() -> _State:
            scores = update_if(is_hopeful, tile, partial(scores_of, tile))
            return replace(self._redo(step, state, scores), hopeful_steps=constant(0))

        return update_if(fails, tried, redo)

    def _adaptive_softmax(self, step: Val, state: _State, scores: RegisterTile, pv: _Pv) -> _State:
        """Speculates until that first fails, and is the online one for the rest of the query tile."""
        state = replace(state, output=pv())

        def attempt() -> tuple[_State, Val]:
            return self._attempt(step, state, self._softmax.weigh_near_zero(state.rows, scores))

        def online() -> _State:
            return replace(self._online_softmax(step, state, scores, lambda: state.output), hopeful_steps=constant(0))

        tried, fails = update_if(step < state.hopeful_steps, (state, TRUE), attempt)
        return update_if(fails, tried, online)

    def _attempt(self, step: Val, state: _State, weights: RegisterTile) -> tuple[_State, Val]:
        """With weights that were made against the old maxima. Also tells whether the warp must look at them."""
        scaled = self._value_scales(state.slot).applied(weights)
        rows, must_look = self._softmax.speculate(state.rows, weights, scaled)
        # Were the packing moved past the branch, the weights would need registers beside the scores.
        return replace(state, rows=rows, weights=ptx("", updates=self._pack(step, scaled))), must_look

    def _redo(self, step: Val, state: _State, scores: RegisterTile) -> _State:
        rows, corrections = self._softmax.update_max(state.rows, self._tile_max(state.slot, scores))
        rows, weights = self._weigh(step, state.slot, rows, scores)
        return replace(state, rows=rows, weights=weights, output=state.output.scale_rows(corrections))

    def _online_softmax(self, step: Val, state: _State, scores: RegisterTile, pv: _Pv) -> _State:
        """Finds the maxima first, under this consumer's own PV product."""
        softmax, tile_max = self._softmax, self._tile_max(state.slot, scores)
        rescales = softmax.needs_rescale(state.rows, tile_max)
        unchanged = state.rows, [constant(1, F32)] * 2
        rows, corrections = update_if(rescales, unchanged, partial(softmax.update_max, state.rows, tile_max))
        weights = softmax.exp2(rows, scores)
        rows, output = softmax.amend(softmax.add_row_sum(rows, weights), tile_max), pv()
        output = update_if(rescales, output, partial(output.scale_rows, corrections))
        packed = self._pack(step, self._value_scales(state.slot).applied(weights))
        return replace(state, rows=rows, weights=packed, output=output)

    def _scales(self, slot: Slot, scale: View | Symbolic | None) -> list[Val] | None:
        """The tile's, if each key has its own."""
        scales = per_key_scales(self._plan.attention)
        if not isinstance(scale, View) or scale not in scales:
            return None
        return SharedScales(self._shared.scales(slot, scales.index(scale))).of_keys(self._keys)

    def _value_scales(self, slot: Slot) -> ValueScales:
        """Read again for each use, as no registers are left to keep them."""
        return ValueScales(self._scales(slot, self._plan.attention.value_scale), self._score_mod)

    def _tile_max(self, slot: Slot, scores: RegisterTile) -> list[Val]:
        return self._value_scales(slot).raised(self._frame.isa, scores).row_max()

    def _weigh(self, step: Val, slot: Slot, rows: list[RowState], scores: RegisterTile) -> tuple[list[RowState], Words]:
        weights = self._softmax.exp2(rows, scores)
        return self._softmax.add_row_sum(rows, weights), self._pack(step, self._value_scales(slot).applied(weights))

    def _pack(self, step: Val, weights: RegisterTile) -> Words:
        # Only a second pass has a factor that follows the product.
        weights = self._factors.applied(weights, weights, self._walk.first_key(step), is_edge=True)
        return as_row_operand(self._softmax.pack(weights, self._keys))

    def _start_qk(self, slot: Slot) -> WgmmaAccumulator:
        shared, tiling = self._shared, self._plan.tiling
        keys = shared.keys.as_operand(shared.key_stage(slot.stage).address(I32), sums_over_keys=False)
        return WgmmaAccumulator(start_wgmma(self._plan.qk.dtype, self._queries, keys, (tiling.block_n, tiling.block_d)))

    def _start_pv(self, state: _State) -> WgmmaAccumulator:
        shared, tiling, slot = self._shared, self._plan.tiling, state.slot
        shared.value_ring.full(slot.stage).wait(slot.parity)
        values = shared.values.as_operand(shared.value_stage(slot.stage).address(I32), sums_over_keys=True)
        shape = tiling.block_dv, tiling.block_n
        return WgmmaAccumulator(start_wgmma(self._plan.pv.dtype, state.weights, values, shape, state.output.registers))

    def _finish_pv(self, slot: Slot, pv: WgmmaAccumulator) -> WgmmaAccumulator:
        output = pv.wait(0)
        self._shared.value_ring.empty(slot.stage).arrive(self._is_leader)
        return output

    def _products(self, slot: Slot, qk: WgmmaAccumulator) -> RegisterTile:
        """Also frees K's stage."""
        self._shared.key_ring.empty(slot.stage).arrive(self._is_leader)
        return qk.tile()

    def _scores(self, step: Val, slot: Slot, has_strays: Val, products: RegisterTile) -> RegisterTile:
        walk, first_key = self._walk, self._walk.first_key(step)
        has_edges = walk.interior is not walk.count or self._plan.attention.checks_pages
        scores = self._score_mod(products, first_key, has_edges, self._scales(slot, self._plan.attention.key_scale))
        if not has_edges:
            return scores
        masked = partial(self._mask, scores, self._keys.shifted(first_key), has_strays)
        return update_if((step >= walk.interior) | has_strays, scores, masked)

    def store(self, results: list[RowResult]) -> None:
        store = partial(self._consumer.qo.store_results, self._work, self._softmax, self._rows, results)
        self._consumer.destination.select(self._work, store)
