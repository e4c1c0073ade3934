"""The staging of fp8 products, whose wgmma needs V with the keys along its lines.

One warp loads K with TMA and another V. All four transpose each V tile into a second ring, since a warp that did more
would slow the consumers' warps that share its issue slots, and the others with them. They also bring Q. Where an
earlier kernel has transposed all that a query tile sees, V's warp fills the second ring from that copy instead.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, replace
from functools import partial

from rockgen.core.dtypes import I32
from rockgen.core.views import VECTOR_BYTES
from rockgen.passes.kernel.attention.work import Work
from rockgen.passes.kernel.ir.control import loop, update_if, when
from rockgen.passes.kernel.ir.pointers import Pointer
from rockgen.passes.kernel.ir.values import FALSE, TRUE, Val, call, constant, select
from rockgen.passes.kernel.isa.base import Words
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.isa.nvptx import operand_list, ptx
from rockgen.passes.kernel.isa.warpgroups import (
    MBARRIER_BYTES,
    Ring,
    SlabOperand,
    Slot,
    publish_to_async_units,
    sync_warp,
)
from rockgen.passes.kernel.scheduler.tile_scheduler import TileScheduler
from rockgen.passes.kernel.schedules.prepared_cache import PreparedCache
from rockgen.passes.kernel.schedules.tma_staging import (
    KeyTile,
    QoBuffer,
    SharedStorage,
    load_tile,
    prefetch_queries,
    tma_streams,
)
from rockgen.passes.planning.fp8_plan import PART_KEYS, Fp8Plan
from rockgen.passes.planning.hopper import PANEL_ROW_BYTES, SLAB_KEYS, SWIZZLE_LINES, WARPGROUP_WAVES

_WARP_KEYS = PART_KEYS // WARPGROUP_WAVES  # A warp's share of a part, of which one step moves 16 columns.
_READS_AHEAD = 2
_EVEN_BYTES, _ODD_BYTES = 0x6420, 0x7531  # As prmt picks them from two words.
_QUARTERS = 0x28282828  # In e4m3. Each of a row's four lanes gets a quarter of its sum.


class TransposingStorage(SharedStorage):
    """The producer's warps are the readers of `value_ring`, and the consumers those of `transposed_ring`."""

    plan: Fp8Plan

    def __init__(self, frame: Frame, plan: Fp8Plan) -> None:
        super().__init__(frame, plan)
        self._transposed = self.qo_buffer(constant(plan.consumers))
        self.transposed_ring = Ring(self.cleaning.address + MBARRIER_BYTES, plan.tiling.stages)
        self.delivery_ring = Ring(self.transposed_ring.end, plan.consumers)  # Each consumer's Q is a stage.

    def initialize_rings(self) -> None:
        self.key_ring.initialize(self.plan.tiling.waves)
        self.value_ring.initialize(WARPGROUP_WAVES)
        self.transposed_ring.initialize(self.plan.tiling.waves, WARPGROUP_WAVES)
        self.delivery_ring.initialize(WARPGROUP_WAVES, WARPGROUP_WAVES)

    def slab(self, stage: Val | int, number: Val | int) -> Pointer:
        return self._transposed + (stage * self.plan.slabs + number) * self.plan.slab_bytes

    def transposed_operand(self, stage: Val, first_key: int, first_column: int) -> SlabOperand:
        offset = first_key // SLAB_KEYS * self.plan.slab_bytes + first_column * SLAB_KEYS
        return SlabOperand(self.slab(stage, 0).address(I32), self.plan.slab_bytes, offset=offset)


@dataclass(frozen=True)
class _State:
    slot: Slot  # In the rings that the consumers read.
    value_slot: Slot
    cleaning_parity: Val


def produce_transposed(
    shared: TransposingStorage, scheduler: TileScheduler, warp: Val, prepared: PreparedCache | None
) -> None:
    _fill_summing_columns(shared, warp)

    def query_tile(work: Work, carried: tuple[_State, Val]) -> tuple[_State, Val]:
        producer, (state, query_parity) = _Producer(shared, work, warp, prepared), carried

        def all_tiles() -> tuple[_State, Val]:
            started = producer.start(state)
            _deliver_queries(shared, work, warp, query_parity)
            return producer.finish(started), query_parity ^ 1

        return update_if(producer.walk.count > 0, carried, all_tiles)

    first = _State(Slot.first(), Slot.first(), constant(0))
    scheduler.led_by(warp.equals(0)).for_each((first, constant(0)), query_tile)


class _Producer:
    """One query tile's loads."""

    def __init__(self, shared: TransposingStorage, work: Work, warp: Val, prepared: PreparedCache | None) -> None:
        self._shared, self._work, self._warp, self._prepared = shared, work, warp, prepared
        self._stages, self._visibility = shared.plan.tiling.stages, work.visibility(shared.frame)
        self.walk = walk = self._visibility.walk(work.split, work.splits)
        self._is_prepared, self._shift = FALSE, constant(0)
        if prepared:
            span = prepared.span(shared.frame, work.batch)
            self._is_prepared, self._shift = walk.origin + walk.count * walk.tile_keys <= span.stop, span.shift

    def start(self, state: _State) -> _State:
        """What comes before Q."""
        return self._load(constant(0), state, loads_values=~self._is_prepared)

    def finish(self, state: _State) -> _State:
        state = update_if(~self._is_prepared, state, partial(loop, 0, self.walk.count, state, self._transposing_step))
        return update_if(self._is_prepared, state, partial(loop, 0, self.walk.count, state, self._prepared_step))

    def _load(self, step: Val, state: _State, loads_values: Val) -> _State:
        parity, streams = state.cleaning_parity, tma_streams(self._shared)
        for number, (slot, is_wanted) in enumerate(((state.slot, TRUE), (state.value_slot, loads_values))):
            tile = KeyTile(self._work, self._visibility, self.walk.first_key(step), slot)
            is_own = self._warp.equals(number) & (step < self.walk.count) & is_wanted
            parity = update_if(is_own, parity, partial(load_tile, self._shared, streams[number], tile, parity))
        sync_warp()  # No lane may fall a whole phase behind the first.
        return replace(state, cleaning_parity=parity)

    def _transposing_step(self, step: Val, state: _State) -> _State:
        """Loads a tile, and transposes the one before it."""
        slot = state.slot.next(self._stages)
        value_slot = state.value_slot.next(self._stages) if self._prepared else slot
        following = self._load(step + 1, _State(slot, value_slot, state.cleaning_parity), loads_values=TRUE)
        _transpose_tile(self._shared, self._warp, state)
        return following

    def _prepared_step(self, step: Val, state: _State) -> _State:
        """Two warps only count. They cannot get a phase ahead of the ring, as they wait to deliver the next Q."""
        assert self._prepared is not None
        shared, slot, lane = self._shared, state.slot, self._shared.frame.isa.lane
        following = self._load(step + 1, replace(state, slot=slot.next(self._stages)), loads_values=FALSE)
        with when(self._warp.equals(1)):
            copy, full = shared.frame.tensor(self._prepared.values), shared.transposed_ring.full(slot.stage)
            first = (self.walk.first_key(step) + self._shift) // SLAB_KEYS
            run = shared.slab(slot.stage, lane), copy.at(self._work.head_of(shared.values.operand), first + lane)
            shared.transposed_ring.empty(slot.stage).wait(slot.parity ^ 1)
            full.copy([run], shared.plan.tiling.block_dv * SLAB_KEYS, lane < shared.plan.slabs)
            sync_warp()
            full.arrive(lane < WARPGROUP_WAVES)
        return following


def _fill_summing_columns(shared: TransposingStorage, warp: Val) -> None:
    """They follow V's own in each slab, and are published with the first Q."""
    plan, isa = shared.plan, shared.frame.isa

    def fill(slab: Val) -> None:
        (shared.slab(0, slab) + (isa.lane * I32.size + plan.tiling.block_dv * SLAB_KEYS)).store(constant(_QUARTERS))

    if plan.summing_columns:
        isa.stride(warp, constant(plan.tiling.stages * plan.slabs), constant(WARPGROUP_WAVES), fill)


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

    if shared.plan.has_one_key_tile:
        prefetch_queries(shared, work, warp, WARPGROUP_WAVES)
    loop(0, shared.plan.consumers, None, deliver)


def _transpose_tile(shared: TransposingStorage, warp: Val, state: _State) -> None:
    lane, plan, slot, value_slot = shared.frame.isa.lane, shared.plan, state.slot, state.value_slot
    shared.transposed_ring.empty(slot.stage).wait(slot.parity ^ 1)
    shared.value_ring.full(value_slot.stage).wait(value_slot.parity)
    for part in plan.parts:
        source = shared.value_stage(value_slot.stage).address(I32) + part.start * PANEL_ROW_BYTES
        with when(TRUE if len(part) == PART_KEYS else warp * _WARP_KEYS < len(part)):
            destination = shared.slab(slot.stage, part.start // SLAB_KEYS).address(I32)
            shape = plan.tiling.block_n, plan.tiling.block_dv
            _transpose(source, destination, warp * _WARP_KEYS, lane, shape, plan.slab_bytes)
    publish_to_async_units()
    sync_warp()
    shared.transposed_ring.full(slot.stage).arrive(lane.equals(0))
    shared.value_ring.empty(value_slot.stage).arrive(lane.equals(0))


def _transpose(
    source: Val, destination: Val, first_key: Val, lane: Val, shape: tuple[int, int], slab_bytes: int
) -> None:
    """One warp's keys of a tile of (keys, columns). ldmatrix turns pairs of columns, and prmt parts them.

    That leaves each 16 keys in the order 0 1 8 9, 2 3 10 11 and so on, which is how the QK product deals them to the
    lanes. So the weights need no exchange.
    """
    keys, columns = shape
    # A stored matrix takes the even column of one pair and the odd one of the next, or the reverse. Its eight lines
    # then lie in different banks.
    picks = [select((lane & 4).equals(0), *both) for both in ((_EVEN_BYTES, _ODD_BYTES), (_ODD_BYTES, _EVEN_BYTES))]
    source += (first_key + lane) * PANEL_ROW_BYTES + lane % SWIZZLE_LINES * VECTOR_BYTES
    line = lane % 2 * 8 + (lane & 6) + (lane ^ lane // 8) % 2
    destination += (first_key + lane) // SLAB_KEYS * slab_bytes + line * SLAB_KEYS

    def read(column: int) -> Words:
        panel, within = divmod(column, PANEL_ROW_BYTES)
        load = f"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {operand_list(0, 4)}, [$4];"
        return ptx(load, (source ^ within) + panel * keys * PANEL_ROW_BYTES, results=[I32] * 4)

    # The panels share their swizzled addresses, so only one of those needs a register at a time.
    steps = sorted(range(0, columns, VECTOR_BYTES), key=lambda column: column % PANEL_ROW_BYTES)
    ahead = deque(map(read, steps[:_READS_AHEAD]))
    for number, column in enumerate(steps, _READS_AHEAD):
        words = ahead.popleft()
        parted = [call("nvvm.prmt", I32, words[at], words[at + 1], pick) for at in (0, 2) for pick in picks]
        if number < len(steps):
            ahead.append(read(steps[number]))
        store = f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {operand_list(1, 4)};"
        ptx(store, destination + column * SLAB_KEYS, *parted)
