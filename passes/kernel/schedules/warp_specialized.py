"""Hopper's schedule: producer warps load K and V, and consumer warpgroups take 64 query rows each.

Their pass over the keys is in warpgroup_mainloop.py. Products in fp8 have consumers of their own, in fp8_consumer.py.
"""

from __future__ import annotations

from rockgen.passes.kernel.attention.epilogue import Destination
from rockgen.passes.kernel.attention.work import Work, lane_rows, load_queries
from rockgen.passes.kernel.ir.control import when
from rockgen.passes.kernel.ir.values import Val, constant
from rockgen.passes.kernel.isa.base import Words
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.isa.nvptx import ptx
from rockgen.passes.kernel.isa.warpgroups import (
    SharedOperand,
    Slot,
    Turns,
    publish_to_async_units,
    sync_warp,
)
from rockgen.passes.kernel.scheduler.tile_scheduler import TileScheduler
from rockgen.passes.kernel.schedules.copy_staging import produce_by_copies
from rockgen.passes.kernel.schedules.fp8_consumer import consume_in_fp8
from rockgen.passes.kernel.schedules.prepared_cache import PreparedCache
from rockgen.passes.kernel.schedules.tma_staging import QoBuffer, SharedStorage, as_row_operand, produce_by_tma
from rockgen.passes.kernel.schedules.transposing_staging import TransposingStorage, produce_transposed
from rockgen.passes.kernel.schedules.warpgroup_mainloop import Mainloop
from rockgen.passes.kernel.tiles.gemm import Gemm
from rockgen.passes.kernel.tiles.rescaled_queries import rescaled_to_f16
from rockgen.passes.planning.fp8_plan import Fp8Plan
from rockgen.passes.planning.hopper import WARPGROUP_WAVES, WarpgroupPlan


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
        mainloop = Mainloop(self.shared, self.warp, self.turns, work, *self._operand(queries))
        slot, results = mainloop.attend(slot)
        queries = self._read_queries(parity)
        mainloop.store(results, self.qo, self.destination)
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
        mainloop = Mainloop(self.shared, self.warp, self.turns, work, *queries)
        slot, results = mainloop.attend(slot)
        if is_shared:
            self.turns.gather()
        mainloop.store(results, self.qo, self.destination)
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
