"""The staging of fp8 products, whose wgmma needs V with the keys along its lines.

One warp loads K with TMA and another V. All four transpose each V tile into a second ring, since a warp that did more
would slow the consumers' warps that share its issue slots, and the others with them. They also bring Q.
"""

from __future__ import annotations

from collections import deque
from functools import partial

from rockgen.core.dtypes import I32
from rockgen.core.views import VECTOR_BYTES
from rockgen.passes.kernel.attention.work import Work
from rockgen.passes.kernel.ir.control import loop, update_if, when
from rockgen.passes.kernel.ir.values import TRUE, Val, call, constant, select
from rockgen.passes.kernel.isa.base import Words
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.isa.nvptx import operand_list, ptx
from rockgen.passes.kernel.isa.warpgroups import (
    MBARRIER_BYTES,
    Ring,
    SharedOperand,
    Slot,
    publish_to_async_units,
    sync_warp,
)
from rockgen.passes.kernel.scheduler.tile_scheduler import TileScheduler
from rockgen.passes.kernel.schedules.tma_staging import KeyTile, QoBuffer, SharedStorage, load_tile, tma_streams
from rockgen.passes.kernel.tiles.register_tile import ColumnOrder
from rockgen.passes.planning.fp8_plan import INSTRUCTION, Fp8Plan
from rockgen.passes.planning.hopper import PANEL_ROW_BYTES, SWIZZLE_LINES, WARPGROUP_WAVES

# The lines of a transposed tile. Each lane of a consumer gets four neighbours in O, to store at once.
OUTPUT_ORDER = ColumnOrder.in_runs(INSTRUCTION, VECTOR_BYTES, run=4, spread=False)
_WARP_KEYS = PANEL_ROW_BYTES // WARPGROUP_WAVES  # A warp's share of a panel, of which one step moves 16 columns.
_READS_AHEAD = 3
_EVEN_BYTES, _ODD_BYTES = 0x6420, 0x7531  # As prmt picks them from two words.
_QUARTERS = 0x28282828  # In e4m3. Each of a row's four lanes gets a quarter of its sum.


class TransposingStorage(SharedStorage):
    """The producer's warps are the readers of `value_ring`, and the consumers those of `transposed_ring`."""

    plan: Fp8Plan

    def __init__(self, frame: Frame, plan: Fp8Plan) -> None:
        super().__init__(frame, plan)
        self._transposed = self.qo_buffer(constant(plan.consumers)).address(I32)
        self.transposed_ring = Ring(self.cleaning.address + MBARRIER_BYTES, plan.tiling.stages)
        self.delivery_ring = Ring(self.transposed_ring.end, plan.consumers)  # Each consumer's Q is a stage.

    def initialize_rings(self) -> None:
        self.key_ring.initialize(self.plan.tiling.waves)
        self.value_ring.initialize(WARPGROUP_WAVES)
        self.transposed_ring.initialize(self.plan.tiling.waves, WARPGROUP_WAVES)
        self.delivery_ring.initialize(WARPGROUP_WAVES, WARPGROUP_WAVES)

    def transposed_panel(self, stage: Val | int, first_key: int) -> Val:
        panel = stage * len(self.plan.parts) + first_key // PANEL_ROW_BYTES
        return self._transposed + panel * self.plan.transposed_panel_bytes

    def transposed_operand(self, stage: Val, first_key: int, first_column: int) -> SharedOperand:
        start = self.transposed_panel(stage, first_key) + first_column * PANEL_ROW_BYTES
        return SharedOperand(start, self.plan.transposed_panel_bytes)


def produce_transposed(shared: TransposingStorage, scheduler: TileScheduler, warp: Val) -> None:
    """Each step loads a tile, and transposes the one before it."""
    frame, stages = shared.frame, shared.plan.tiling.stages
    _fill_summing_columns(shared, warp)

    def query_tile(work: Work, state: tuple[Slot, Val, Val]) -> tuple[Slot, Val, Val]:
        visibility = work.visibility(frame)
        walk = visibility.walk(work.split, work.splits)
        slot, cleaning_parity, query_parity = state

        def load(step: Val, slot: Slot, parity: Val) -> Val:
            tile = KeyTile(work, visibility, walk.first_key(step), slot)
            for number, stream in enumerate(tma_streams(shared)):
                is_own = warp.equals(number) & (step < walk.count)
                parity = update_if(is_own, parity, partial(load_tile, shared, stream, tile, parity))
            sync_warp()  # No lane may fall a whole phase behind the first.
            return parity

        def key_tile(step: Val, state: tuple[Slot, Val]) -> tuple[Slot, Val]:
            slot, cleaning_parity = state
            following = slot.next(stages)
            cleaning_parity = load(step + 1, following, cleaning_parity)
            _transpose_tile(shared, warp, slot)
            return following, cleaning_parity

        def all_tiles() -> tuple[Slot, Val, Val]:
            parity = load(constant(0), slot, cleaning_parity)
            _deliver_queries(shared, work, warp, query_parity)
            return *loop(0, walk.count, (slot, parity), key_tile), query_parity ^ 1

        return update_if(walk.count > 0, state, all_tiles)

    scheduler.led_by(warp.equals(0)).for_each((Slot.first(), constant(0), constant(0)), query_tile)


def _fill_summing_columns(shared: TransposingStorage, warp: Val) -> None:
    """They follow V's own in each panel, and are published with the first tile."""
    plan, thread = shared.plan, warp * shared.plan.target.wave_size + shared.frame.isa.lane
    start = shared.transposed_panel(0, 0) + (thread * 8 + plan.tiling.block_dv * PANEL_ROW_BYTES)
    for panel in range(plan.tiling.stages * len(plan.parts) * bool(plan.summing_columns)):
        ptx("st.shared.v2.b32 [$0], {$1, $1};", start + panel * plan.transposed_panel_bytes, constant(_QUARTERS))


def _deliver_queries(shared: TransposingStorage, work: Work, warp: Val, parity: Val) -> None:
    """To each consumer as soon as it has the last scores of the query tile before."""

    def deliver(consumer: Val, _: None) -> None:
        buffer = QoBuffer(shared.frame, shared.plan, shared.qo_buffer, consumer * WARPGROUP_WAVES + warp)
        shared.delivery_ring.empty(consumer).wait(parity ^ 1)
        buffer.fetch_queries(work)
        buffer.wait_for_queries()
        publish_to_async_units()
        sync_warp()
        shared.delivery_ring.full(consumer).arrive(shared.frame.isa.lane.equals(0))

    loop(0, shared.plan.consumers, None, deliver)


def _transpose_tile(shared: TransposingStorage, warp: Val, slot: Slot) -> None:
    lane, tiling = shared.frame.isa.lane, shared.plan.tiling
    shared.transposed_ring.empty(slot.stage).wait(slot.parity ^ 1)
    shared.value_ring.full(slot.stage).wait(slot.parity)
    for part in shared.plan.parts:
        source = shared.value_stage(slot.stage).address(I32) + part.start * PANEL_ROW_BYTES
        with when(TRUE if len(part) == PANEL_ROW_BYTES else warp * _WARP_KEYS < len(part)):
            destination = shared.transposed_panel(slot.stage, part.start)
            _transpose(source, destination, warp * _WARP_KEYS, lane, (tiling.block_n, tiling.block_dv))
    publish_to_async_units()
    sync_warp()
    shared.transposed_ring.full(slot.stage).arrive(lane.equals(0))
    shared.value_ring.empty(slot.stage).arrive(lane.equals(0))


def _swizzled(line: Val, unit: Val | int) -> Val:
    return line * PANEL_ROW_BYTES + (line % SWIZZLE_LINES ^ unit) * VECTOR_BYTES


def _transpose(source: Val, destination: Val, first_key: Val, lane: Val, shape: tuple[int, int]) -> None:
    """One warp's keys of a tile of (keys, columns). ldmatrix turns pairs of columns, and prmt parts them.

    That leaves each 16 keys in the order 0 1 8 9, 2 3 10 11 and so on, which is how the QK product deals them to the
    lanes. So the weights need no exchange.
    """
    keys, columns = shape
    # A stored matrix takes the even column of one pair and the odd one of the next, or the reverse. Its eight lines
    # then lie in different banks.
    picks = [select((lane & 4).equals(0), *both) for both in ((_EVEN_BYTES, _ODD_BYTES), (_ODD_BYTES, _EVEN_BYTES))]
    source += _swizzled(first_key + lane, 0)
    line = lane % 2 * 8 + (lane & 6) + (lane ^ lane // 8) % 2
    destination += _swizzled(line, first_key // VECTOR_BYTES + lane // 16)

    def read(column: int) -> Words:
        panel, within = divmod(column, PANEL_ROW_BYTES)
        load = f"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {operand_list(0, 4)}, [$4];"
        return ptx(load, (source ^ within) + panel * keys * PANEL_ROW_BYTES, results=[I32] * 4)

    steps = range(0, columns, VECTOR_BYTES)
    ahead = deque(map(read, steps[:_READS_AHEAD]))
    for number, column in enumerate(steps, _READS_AHEAD):
        words = ahead.popleft()
        parted = [call("nvvm.prmt", I32, words[at], words[at + 1], pick) for at in (0, 2) for pick in picks]
        if number < len(steps):
            ahead.append(read(steps[number]))
        store = f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {operand_list(1, 4)};"
        ptx(store, destination + column * PANEL_ROW_BYTES, *parted)
