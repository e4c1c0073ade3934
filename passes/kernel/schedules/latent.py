"""Hopper's schedule for latent attention, where V is the start of K and too wide for one warpgroup's registers.

The producer copies each key tile once, and it serves both products. Two warpgroups share 64 rows and take half of
V's columns each. The leader also computes the scores and their softmax, and hands the weights to the follower.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from operator import or_

from rockgen.core.dtypes import F32, I32
from rockgen.core.views import VECTOR_BYTES
from rockgen.passes.kernel.attention.epilogue import Destination
from rockgen.passes.kernel.attention.plain_weights import weights_for
from rockgen.passes.kernel.attention.score_tile import EdgeMask, ScoreMod
from rockgen.passes.kernel.attention.softmax import OnlineSoftmax, RowResult, RowState
from rockgen.passes.kernel.attention.work import Work, lane_rows
from rockgen.passes.kernel.ir.control import loop, update_if, when
from rockgen.passes.kernel.ir.pointers import Pointer
from rockgen.passes.kernel.ir.values import Val, constant, vector
from rockgen.passes.kernel.isa.base import Words
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.isa.nvptx import ptx
from rockgen.passes.kernel.isa.warpgroups import (
    WARPGROUP_THREADS,
    MBarrier,
    PairBarrier,
    Ring,
    Slot,
    publish_to_async_units,
    start_wgmma,
)
from rockgen.passes.kernel.scheduler.tile_scheduler import TileScheduler
from rockgen.passes.kernel.schedules.copy_staging import produce_latent_by_copies
from rockgen.passes.kernel.schedules.tma_staging import QoBuffer, SharedStorage, TmaStream, as_row_operand, fill_rings
from rockgen.passes.kernel.tiles.register_tile import ColumnOrder, Columns, RegisterTile, WgmmaAccumulator
from rockgen.passes.kernel.tiles.tma import TmaTile
from rockgen.passes.planning.hopper import PANEL_ELEMENTS, PANEL_ROW_BYTES, WARPGROUP_WAVES
from rockgen.passes.planning.latent_plan import LatentPlan

_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232  # The three warpgroups start with 168 each.
_QUERIES_LOADED, _HANDOVER_FULL, _HANDOVER_EMPTY = map(PairBarrier, (1, 2, 3))

_LeaderState = tuple[Slot, list[RowState], WgmmaAccumulator]


def latent_tile(plan: LatentPlan) -> TmaTile:
    return TmaTile(plan.attention.keys, plan.qk.dtype, plan.tiling.block_n, plan.tile_columns, plan.copied_keys)


def emit_latent(frame: Frame, plan: LatentPlan, scheduler: TileScheduler, destination: Destination) -> None:
    """Sets up the barriers, and gives each warpgroup its role and its share of the registers."""
    isa, shared = frame.isa, _Storage(frame, plan)
    warp = shared.set_up(scheduler)
    with when(warp < WARPGROUP_WAVES):
        ptx(f"setmaxnreg.dec.sync.aligned.u32 {_PRODUCER_REGISTERS};")
        (_produce_by_tma if plan.uses_tma else produce_latent_by_copies)(shared, scheduler, warp)
        ptx("exit;")
    with when(warp < 2 * WARPGROUP_WAVES):
        ptx(f"setmaxnreg.inc.sync.aligned.u32 {_CONSUMER_REGISTERS};")
        scheduler.for_each(Slot.first(), _Leader(shared, warp % WARPGROUP_WAVES, destination).query_tile)
        isa.let_next_kernel_start()
        ptx("exit;")
    ptx(f"setmaxnreg.inc.sync.aligned.u32 {_CONSUMER_REGISTERS};")
    _HANDOVER_EMPTY.arrive()
    scheduler.for_each(Slot.first(), _Follower(shared, warp % WARPGROUP_WAVES, destination).query_tile)
    isa.let_next_kernel_start()


def _produce_by_tma(shared: _Storage, scheduler: TileScheduler, warp: Val) -> None:
    with when(warp.equals(0)):
        stream = TmaStream(
            shared.keys, shared.frame.tensor_maps[0], shared.key_ring, shared.key_stage, has_keys=True, has_values=True
        )
        fill_rings(shared, scheduler.led_by(), [stream])


class _Storage(SharedStorage):
    """Shared memory: the stages, Q's buffer, the handover, and the barriers."""

    plan: LatentPlan

    def __init__(self, frame: Frame, plan: LatentPlan) -> None:
        self.frame, self.plan, self.keys = frame, plan, latent_tile(plan)
        self.queries = frame.lds + plan.tiling.stages * self.keys.size
        self.handover = self.queries + plan.qo_buffer_bytes
        self.barriers = self.handover + plan.handover_bytes
        self.key_ring = Ring(self.barriers.address(I32), plan.tiling.stages)
        self.cleaning = MBarrier(self.key_ring.end)

    def initialize_rings(self) -> None:
        self.key_ring.initialize(self.plan.tiling.waves, self.plan.tile_arrivals(is_keys=True))


class _Handover:
    """Passes registers from each thread of the leader to the same thread of the follower, whose layouts are alike."""

    def __init__(self, shared: _Storage) -> None:
        self._own = shared.handover + shared.frame.isa.thread % WARPGROUP_THREADS * VECTOR_BYTES

    def _pieces(self, words: int) -> list[tuple[Pointer, int, int]]:
        starts = range(0, words, 4)
        return [(self._own + start * 4 * WARPGROUP_THREADS, start, min(words - start, 4)) for start in starts]

    def send(self, weights: Words, numbers: Sequence[Val]) -> None:
        words = [*weights, *(number.bitcast(I32) for number in numbers)]
        _HANDOVER_EMPTY.wait()
        for place, start, length in self._pieces(len(words)):
            place.store(vector(words[start : start + length]))
        _HANDOVER_FULL.arrive()

    def receive(self, weights: int, numbers: int) -> tuple[Words, list[Val]]:
        _HANDOVER_FULL.wait()
        pieces = [place.load(I32, length) for place, _, length in self._pieces(weights + numbers)]
        _HANDOVER_EMPTY.arrive()
        words = [word for piece in pieces for word in piece.elements()]
        return words[:weights], [word.bitcast(F32) for word in words[weights:]]


class _Consumer:
    """What both warpgroups do with their half of V's columns.

    A warp's O leaves through the very part of the buffer that the warp then fills with the next Q.
    """

    def __init__(self, shared: _Storage, warp: Val, destination: Destination, half: int) -> None:
        """`warp` counts within the warpgroup."""
        self._shared, self._frame, self._plan = shared, shared.frame, shared.plan
        self._warp, self._destination, self._handover = warp, destination, _Handover(shared)
        self._qo = QoBuffer(shared.frame, shared.plan, lambda _: shared.queries, warp)
        self._width = shared.plan.tiling.block_dv // 2
        self._first_column = half * self._width
        self._zeros = WgmmaAccumulator([constant(0, F32)] * (self._width // 2))
        starts = range(0, shared.plan.tiling.block_d, PANEL_ELEMENTS)
        self._query_panels = [start for start in starts if (self._width <= start < 2 * self._width) == half]

    def _wait_for_queries(self) -> None:
        self._qo.wait_for_queries()
        publish_to_async_units()

    def _add_pv(self, slot: Slot, weights: Words, output: WgmmaAccumulator) -> WgmmaAccumulator:
        """Also frees the stage."""
        shared, keys = self._shared, self._plan.tiling.block_n
        start = shared.key_stage(slot.stage) + self._first_column // PANEL_ELEMENTS * keys * PANEL_ROW_BYTES
        values = shared.keys.as_operand(start.address(I32), sums_over_keys=True)
        pv = start_wgmma(self._plan.pv.dtype, weights, values, (self._width, keys), output.registers)
        output = WgmmaAccumulator(pv).wait(0)
        shared.key_ring.empty(slot.stage).arrive(self._frame.isa.lane.equals(0))
        return output

    def _store(self, work: Work, softmax: OnlineSoftmax, results: list[RowResult]) -> None:
        rows = lane_rows(self._frame.isa, work, self._plan.pv, self._warp)
        store = partial(self._qo.store_results, work, softmax, rows, results, first_column=self._first_column)
        self._destination.select(work, store)


class _Leader(_Consumer):
    def __init__(self, shared: _Storage, warp: Val, destination: Destination) -> None:
        super().__init__(shared, warp, destination, half=0)

    def query_tile(self, work: Work, slot: Slot) -> Slot:
        self._qo.fetch_queries(work, self._query_panels)
        frame, plan = self._frame, self._plan
        visibility = work.visibility(frame)
        walk = visibility.walk(work.split, work.splits)
        rows = lane_rows(frame.isa, work, plan.pv, self._warp)
        keys = Columns.of(plan.qk, plan.tiling.block_n, ColumnOrder(), frame.isa.thread)
        score_mod, mask = ScoreMod(frame, work, rows, keys), EdgeMask(frame, work, visibility, rows)
        softmax = weights_for(frame.isa, plan, exact_sum=True, row_factors=score_mod.deferred_factors)
        has_edges = walk.interior is not walk.count or plan.attention.checks_pages

        def key_tile(step: Val, state: _LeaderState) -> _LeaderState:
            (slot, states, output), first_key = state, walk.first_key(step)
            qk, has_strays = self._qk(slot)
            scores = score_mod(qk, first_key, has_edges)
            if has_edges:
                masked = partial(mask, scores, keys.shifted(first_key), has_strays)
                scores = update_if((step >= walk.interior) | has_strays, scores, masked)

            tile_max = scores.row_max()
            rescales = softmax.needs_rescale(states, tile_max)
            raised = partial(softmax.update_max, states, tile_max)
            states, corrections = update_if(rescales, (states, [constant(1, F32)] * 2), raised)
            exponentials = softmax.exp2(states, scores)
            weights = as_row_operand(softmax.pack(exponentials, keys))
            states = softmax.amend(softmax.add_row_sum(states, exponentials), tile_max)
            self._handover.send(weights, corrections)
            output = update_if(rescales, output, partial(output.scale_rows, corrections))
            return slot.next(plan.tiling.stages), states, self._add_pv(slot, weights, output)

        self._wait_for_queries()
        _QUERIES_LOADED.wait()
        slot, states, output = loop(0, walk.count, (slot, softmax.start(2), self._zeros), key_tile)
        results = softmax.finish(states, output.tile())
        # This also waits for all of the leader's warps, so that no product still reads Q.
        self._handover.send([], [number for own in results for number in (own.row_max, own.row_sum, own.gain)])
        self._store(work, softmax, results)
        return slot

    def _qk(self, slot: Slot) -> tuple[RegisterTile, Val]:
        """Also tells whether the tile has a stray page."""
        shared, tiling = self._shared, self._plan.tiling
        has_strays = shared.wait_for_keys(slot)
        keys = shared.keys.as_operand(shared.key_stage(slot.stage).address(I32), sums_over_keys=False)
        qk = start_wgmma(self._plan.qk.dtype, self._qo.as_operand, keys, (tiling.block_n, tiling.block_d))
        return WgmmaAccumulator(qk).wait(0).tile(), has_strays


class _Follower(_Consumer):
    def __init__(self, shared: _Storage, warp: Val, destination: Destination) -> None:
        super().__init__(shared, warp, destination, half=1)

    def query_tile(self, work: Work, slot: Slot) -> Slot:
        self._qo.fetch_queries(work, self._query_panels)
        walk = work.visibility(self._frame).walk(work.split, work.splits)
        self._wait_for_queries()
        _QUERIES_LOADED.arrive()
        slot, output = loop(0, walk.count, (slot, self._zeros), self._key_tile)
        _, numbers = self._handover.receive(0, 6)
        softmax = weights_for(self._frame.isa, self._plan, exact_sum=True)
        self._store(work, softmax, list(map(RowResult, numbers[::3], numbers[1::3], output.tile().rows, numbers[2::3])))
        return slot

    def _key_tile(self, step: Val, state: tuple[Slot, WgmmaAccumulator]) -> tuple[Slot, WgmmaAccumulator]:
        slot, output = state
        self._shared.key_ring.full(slot.stage).wait(slot.parity)
        weights, corrections = self._handover.receive(self._plan.tiling.block_n // 4, 2)
        rescales = self._frame.isa.any(reduce(or_, (~correction.equals(1) for correction in corrections)))
        output = update_if(rescales, output, partial(output.scale_rows, corrections))
        return slot.next(self._plan.tiling.stages), self._add_pv(slot, weights, output)
