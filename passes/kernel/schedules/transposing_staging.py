"""The staging of fp8 products, whose wgmma needs V with the keys along its lines.

One warp loads K and V with TMA. Two others transpose each V tile into a second ring, half of its keys each.
"""

from __future__ import annotations

from collections import deque
from functools import partial
from itertools import product

from rockgen.core.dtypes import I32
from rockgen.core.views import VECTOR_BYTES
from rockgen.passes.kernel.attention.work import Work
from rockgen.passes.kernel.ir.control import loop, when
from rockgen.passes.kernel.ir.values import Val, call, constant, select
from rockgen.passes.kernel.isa.base import Words
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.isa.nvptx import operand_list, ptx
from rockgen.passes.kernel.isa.warpgroups import Ring, SharedOperand, Slot, publish_to_async_units, sync_warp
from rockgen.passes.kernel.scheduler.tile_scheduler import TileScheduler
from rockgen.passes.kernel.schedules.tma_staging import SharedStorage, deliver_queries, fill_rings, tma_streams
from rockgen.passes.planning.fp8_plan import TILE_KEYS, Fp8Plan
from rockgen.passes.planning.hopper import PANEL_ROW_BYTES, SWIZZLE_LINES

TRANSPOSING_WARPS = 2
_STEP_KEYS = 32  # One step moves 16 columns of so many keys.
_READS_AHEAD = 3
_EVEN_BYTES, _ODD_BYTES = 0x6420, 0x7531  # As prmt picks them from two words.


class TransposingStorage(SharedStorage):
    """The transposing warps are the readers of `value_ring`, and the consumers those of `transposed_ring`."""

    plan: Fp8Plan

    def __init__(self, frame: Frame, plan: Fp8Plan) -> None:
        super().__init__(frame, plan)
        self._transposed = (frame.lds + plan.transposed_start).address(I32)
        self.transposed_ring = Ring(self.transposed_stage(plan.tiling.stages), plan.tiling.stages)

    def initialize_rings(self) -> None:
        self.key_ring.initialize(self.plan.tiling.waves)
        self.value_ring.initialize(TRANSPOSING_WARPS)
        self.transposed_ring.initialize(self.plan.tiling.waves, TRANSPOSING_WARPS)

    def transposed_stage(self, stage: Val | int) -> Val:
        return self._transposed + stage * self.plan.transposed_bytes

    def transposed_operand(self, stage: Val, first_column: int) -> SharedOperand:
        return SharedOperand(self.transposed_stage(stage) + first_column * PANEL_ROW_BYTES, self.plan.transposed_bytes)


def produce_transposed(shared: TransposingStorage, scheduler: TileScheduler, warp: Val) -> None:
    """The odd warps transpose. The third brings Q."""
    with when(warp.equals(0)):
        fill_rings(shared, scheduler.led_by(), tma_streams(shared))
    with when((warp % 2).equals(1)):
        scheduler.for_each(Slot.first(), partial(_transpose_tiles, shared, warp // 2))
    if shared.plan.prefetches_queries:
        with when(warp.equals(2)):
            deliver_queries(shared, scheduler, constant(0))


def _transpose_tiles(shared: TransposingStorage, half: Val, work: Work, slot: Slot) -> Slot:
    lane = shared.frame.isa.lane

    def key_tile(_: Val, slot: Slot) -> Slot:
        shared.transposed_ring.empty(slot.stage).wait(slot.parity ^ 1)
        shared.value_ring.full(slot.stage).wait(slot.parity)
        source, destination = shared.value_stage(slot.stage).address(I32), shared.transposed_stage(slot.stage)
        _transpose(source, destination, half * (TILE_KEYS // TRANSPOSING_WARPS), lane, shared.plan.tiling.block_dv)
        publish_to_async_units()
        sync_warp()
        shared.transposed_ring.full(slot.stage).arrive(lane.equals(0))
        shared.value_ring.empty(slot.stage).arrive(lane.equals(0))
        return slot.next(shared.plan.tiling.stages)

    return loop(0, work.visibility(shared.frame).walk(work.split, work.splits).count, slot, key_tile)


def _swizzled(line: Val, unit: Val | int) -> Val:
    return line * PANEL_ROW_BYTES + (line % SWIZZLE_LINES ^ unit) * VECTOR_BYTES


def _transpose(source: Val, destination: Val, first_key: Val, lane: Val, columns: int) -> None:
    """ldmatrix turns pairs of columns, and prmt parts them.

    That leaves each 16 keys in the order 0 1 8 9, 2 3 10 11 and so on, which is how the QK product deals them to the
    lanes. So the weights need no exchange.
    """
    # A stored matrix takes even columns from the low lanes and odd ones from the high, or the reverse. Its eight lines
    # then lie in different banks.
    picks = [select(lane < 16, *both) for both in ((_EVEN_BYTES, _ODD_BYTES), (_ODD_BYTES, _EVEN_BYTES))]
    source += _swizzled(first_key + lane, 0)
    destination += _swizzled(lane % 8 * 2 + (lane // 4 ^ lane // 8) % 2, first_key // VECTOR_BYTES + lane // 16)

    def read(column: int, key: int) -> Words:
        panel, within = divmod(column, PANEL_ROW_BYTES)
        address = (source ^ within) + (panel * TILE_KEYS + key) * PANEL_ROW_BYTES
        load = f"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {operand_list(0, 4)}, [$4];"
        return ptx(load, address, results=[I32] * 4)

    steps = list(product(range(0, columns, VECTOR_BYTES), range(0, TILE_KEYS // TRANSPOSING_WARPS, _STEP_KEYS)))
    ahead = deque(read(*step) for step in steps[:_READS_AHEAD])
    for number, (column, key) in enumerate(steps, _READS_AHEAD):
        words = ahead.popleft()
        parted = [call("nvvm.prmt", I32, words[at], words[at + 1], pick) for at in (0, 2) for pick in picks]
        if number < len(steps):
            ahead.append(read(*steps[number]))
        store = f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {operand_list(1, 4)};"
        ptx(store, (destination ^ key) + column * PANEL_ROW_BYTES, *parted)
