"""Hopper's GEMM: two producer warps have the TMA fill a ring of tiles, and consumer warpgroups take 64 rows each.

A workgroup takes one output tile after another, so the next one's loads run under the epilogue.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from rockgen.core.dtypes import I32
from rockgen.core.spec import HEAD
from rockgen.passes.kernel.ir.control import loop, when
from rockgen.passes.kernel.ir.values import Val, constant, divide_up, int_attribute, lane_index
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.isa.nvptx import ptx
from rockgen.passes.kernel.isa.warpgroups import Ring, Slot, publish_to_async_units, start_wgmma, sync_warp
from rockgen.passes.kernel.matmul.gemm_epilogue import Results
from rockgen.passes.kernel.matmul.output_tile import OutputTile
from rockgen.passes.kernel.tiles.register_tile import ColumnOrder, Columns, WgmmaAccumulator
from rockgen.passes.kernel.tiles.tma import Piece, TmaTile
from rockgen.passes.planning.gemm_plan import GemmPlan
from rockgen.passes.planning.hopper import (
    BARRIER_BYTES,
    PANEL_ROW_BYTES,
    QUANTISED_REGISTER_SHARES,
    WARPGROUP_ROWS,
    WARPGROUP_WAVES,
)


def operand_tiles(plan: GemmPlan) -> list[TmaTile]:
    """To the TMA, an operand's lines are keys, and its inner dim is a head dim."""
    pairs = zip((operand.for_tma for operand in plan.operands), plan.tile_lines, strict=True)
    return [TmaTile(view, plan.dtype, lines, plan.tiling.block_k, 0) for view, lines in pairs if view]


class WarpgroupGemm:
    def __init__(self, frame: Frame, plan: GemmPlan, results: Results) -> None:
        self._frame, self._isa, self._plan, self._results = frame, frame.isa, plan, results
        self._tiles = operand_tiles(plan)
        self._ring = Ring((frame.lds + (plan.lds_bytes - BARRIER_BYTES)).address(I32), plan.tiling.stages)

    def emit(self) -> None:
        isa, plan = self._isa, self._plan
        # Without this promise, ptxas does not know how many registers there are to hand over.
        self._frame.function.attributes["nvvm.minctasm"] = int_attribute(1)
        with when(isa.thread.equals(0)):
            self._ring.initialize(plan.tiling.waves, producer_warps=len(self._tiles))
            publish_to_async_units()
        isa.barrier()
        isa.wait_for_previous_kernel()
        isa.let_next_kernel_start()
        warp = isa.read_lane(isa.thread // plan.target.wave_size, constant(0))
        consumers = plan.tiling.waves // WARPGROUP_WAVES
        consumer_registers, producer_registers = QUANTISED_REGISTER_SHARES[consumers]
        with when(warp < WARPGROUP_WAVES):
            if consumers > 1:
                ptx(f"setmaxnreg.dec.sync.aligned.u32 {producer_registers};")
            for side in range(len(self._tiles)):
                with when(warp.equals(side)):
                    self._for_each_tile(partial(self._produce, side))
            ptx("exit;")
        with when(warp >= WARPGROUP_WAVES):
            if consumers > 1:
                ptx(f"setmaxnreg.inc.sync.aligned.u32 {consumer_registers};")
            self._for_each_tile(partial(self._consume, warp - WARPGROUP_WAVES))

    def _for_each_tile(self, take: Callable[[OutputTile, Slot], Slot]) -> None:
        plan, first = self._plan, self._isa.workgroup_id()
        stride = constant(plan.workgroups)
        count = constant(1) if plan.workgroups == plan.output_tiles else divide_up(plan.output_tiles - first, stride)
        loop(0, count, Slot.first(), lambda turn, slot: take(OutputTile.numbered(plan, first + turn * stride), slot))

    def _stage(self, side: int, slot: Slot) -> Val:
        start = side * self._plan.tiling.stages * self._tiles[0].size
        return (self._frame.lds + (slot.stage * self._tiles[side].size + start)).address(I32)

    def _produce(self, side: int, tile: OutputTile, slot: Slot) -> Slot:
        own, tiling = self._tiles[side], self._plan.tiling
        inner_batch = own.operand.shape[HEAD]
        piece, head = Piece(self._isa.lane, tile.batch // inner_batch, tile.first_lines[side]), tile.batch % inner_batch

        def load(step: Val, slot: Slot) -> Slot:
            self._ring.empty(slot.stage).wait(slot.parity ^ 1)
            first, full = (tile.first_step + step) * tiling.block_k, self._ring.full(slot.stage)
            own.load(self._frame.tensor_maps[side], head, piece, first, self._stage(side, slot), full)
            sync_warp()  # No lane may fall a whole phase behind the first.
            return slot.next(tiling.stages)

        return loop(0, tile.steps, slot, load)

    def _consume(self, warp: Val, tile: OutputTile, slot: Slot) -> Slot:
        isa, plan, tiling, (left, right) = self._isa, self._plan, self._plan.tiling, self._tiles
        # A transposed tile has a panel for each consumer's rows.
        lines = tiling.block_k if plan.operands[0].is_transposed else WARPGROUP_ROWS
        own_rows = warp // WARPGROUP_WAVES * (lines * PANEL_ROW_BYTES)
        is_leader = isa.lane.equals(0)

        def multiply(step: Val, state: tuple[Slot, Val, WgmmaAccumulator]) -> tuple[Slot, Val, WgmmaAccumulator]:
            slot, previous, sums = state
            self._ring.full(slot.stage).wait(slot.parity)
            rows = left.as_operand(self._stage(0, slot) + own_rows, sums_over_keys=False)
            columns = right.as_operand(self._stage(1, slot), sums_over_keys=False)
            start = partial(start_wgmma, plan.dtype, rows, columns, (tiling.block_n, tiling.block_k))
            if plan.sums_each_tile_apart:
                own = WgmmaAccumulator(start()).wait(0)
                self._ring.empty(slot.stage).arrive(is_leader)
                sums = WgmmaAccumulator(list(map(Val.__add__, sums.registers, own.registers)))
            else:
                sums = WgmmaAccumulator(start(sums.registers)).wait(1)
                self._ring.empty(previous).arrive(is_leader & (step > 0))
            return slot.next(tiling.stages), slot.stage, sums

        zeros = WgmmaAccumulator([constant(0, plan.gemm.sum_dtype)] * (tiling.block_n // 2))
        slot, last, sums = loop(0, tile.steps, (slot, slot.stage, zeros), multiply)
        if not plan.sums_each_tile_apart:
            sums = sums.wait(0)
            self._ring.empty(last).arrive(is_leader & (tile.steps > 0))

        instruction, (first_row, first_column) = plan.instruction, tile.first_lines
        row = first_row + warp * plan.wave_rows + lane_index(instruction.row_lanes, isa.thread)
        columns = Columns.of(instruction, tiling.block_n, ColumnOrder(), isa.thread).shifted(first_column)
        self._results.store(tile, [row + offset for offset in instruction.lane_rows], columns, sums.tile())
        return slot
