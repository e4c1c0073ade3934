"""The warp-specialized schedule's producer for what TMA cannot bring: all four warps copy K and V with cp.async.

Each thread finds one key of a tile, and hands its address to the lanes that copy it. Copies of 16-bit elements
go in place, and complete their stage's barrier themselves. A cache of bytes lands in a space of its own first, from
which each thread widens what it has copied itself. Hidden keys and stray pages are not read: they and their scales
arrive as zeros. A tile that an earlier kernel has widened is fetched whole instead.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from rockgen.core.dtypes import F32, I32, I64, DType
from rockgen.core.spec import HEAD_DIM
from rockgen.core.views import VECTOR_BYTES, View
from rockgen.passes.kernel.attention.work import Work, locate_key
from rockgen.passes.kernel.ir.control import loop, update_if, when
from rockgen.passes.kernel.ir.pointers import Pointer, Tensor
from rockgen.passes.kernel.ir.values import FALSE, TRUE, Val, constant, select, vector
from rockgen.passes.kernel.isa.nvptx import ptx, read_neighbour, start_copy
from rockgen.passes.kernel.isa.warpgroups import WARPGROUP_THREADS, Slot, publish_to_async_units, store_if, sync_warp
from rockgen.passes.kernel.scheduler.tile_scheduler import TileScheduler
from rockgen.passes.kernel.schedules.prepared_cache import PreparedCache
from rockgen.passes.kernel.schedules.tma_staging import SharedStorage, end_queries, start_queries
from rockgen.passes.kernel.tiles.register_tile import Columns
from rockgen.passes.planning.hopper import (
    PANEL_ELEMENTS,
    PANEL_ROW_BYTES,
    SWIZZLE_LINES,
    WARPGROUP_WAVES,
    panels,
    per_key_scales,
)

_READS_AHEAD = 2  # Pieces that a thread has read from the landing space and not yet widened.
_SCALES_PER_READ = 4


def produce_by_copies(
    shared: SharedStorage, scheduler: TileScheduler, warp: Val, widened: PreparedCache | None
) -> None:
    def query_tile(work: Work, state: tuple[Slot, Val]) -> tuple[Slot, Val]:
        slot, parity = state
        if shared.plan.prefetches_queries:
            parity = start_queries(shared, warp, work, parity)
        return _Producer(shared, work, warp, widened).run(slot), parity

    _, parity = scheduler.led_by(warp.equals(0)).for_each((Slot.first(), constant(0)), query_tile)
    if shared.plan.prefetches_queries:
        end_queries(shared, parity)
    elif shared.plan.copies_in_place:
        ptx("cp.async.wait_all;")


def produce_latent_by_copies(shared: SharedStorage, scheduler: TileScheduler, warp: Val) -> None:
    """K's tile serves as V's too."""
    scheduler.led_by(warp.equals(0)).for_each(
        Slot.first(), lambda work, slot: _Producer(shared, work, warp, None).run_for_keys(slot)
    )
    ptx("cp.async.wait_all;")


def _lane() -> Val:
    """Read at each use. Else all that follows from it would be computed ahead, and the producer has few registers."""
    return ptx("mov.u32 $0, %laneid;", results=[I32])[0]


@dataclass(frozen=True)
class _Key:
    """The key of a tile that a thread finds."""

    number: Val  # Negative where it is hidden.
    entry: Val  # Of the block table.


@dataclass(frozen=True)
class _State:
    earlier: _Key
    key: _Key
    key_slot: Slot
    value_slot: Slot


class _Producer:
    """One query tile's loads."""

    def __init__(self, shared: SharedStorage, work: Work, warp: Val, widened: PreparedCache | None) -> None:
        self._shared, self._work, self._warp, self._widened = shared, work, warp, widened
        self._frame, self._plan = frame, plan = shared.frame, shared.plan
        self._table, self._visibility = work.page_table(frame), work.visibility(frame)
        self._walk = self._visibility.walk(work.split, work.splits)
        self._warp_keys = plan.tiling.block_n // WARPGROUP_WAVES
        policy = work.eviction_policy(frame.isa, self._walk)
        self._keys = _Stream(shared, work, warp, policy, is_keys=True)
        self._values = _Stream(shared, work, warp, policy, is_keys=False) if plan.value_tile_bytes else self._keys
        is_full = self._warp_keys == plan.target.wave_size
        self._has_key = TRUE if is_full else self._keys.key_found_by(frame.isa.lane) < self._warp_keys
        self._span = widened and widened.span(frame, work.batch)
        self._scales = [frame.tensor(scale) for scale in per_key_scales(plan.attention)]

    def _own_key(self) -> Val:
        return self._warp * self._warp_keys + self._keys.key_found_by(_lane())

    def run(self, slot: Slot) -> Slot:
        first = self._find(constant(0))
        if self._plan.copies_in_place:
            return loop(0, self._walk.count + 1, _State(first, first, slot, slot), self._step_in_place).key_slot
        return loop(0, self._walk.count + 2, _State(first, first, slot, slot), self._step).key_slot

    def run_for_keys(self, slot: Slot) -> Slot:
        """With one stream, in place. The next tile's pages are looked up before the wait for this tile's stage."""

        def key_tile(step: Val, state: tuple[_Key, Slot]) -> tuple[_Key, Slot]:
            key, slot = state
            return self._find(step + 1), self._copy_keys(slot, key)

        return loop(0, self._walk.count, (self._find(constant(0)), slot), key_tile)[1]

    def _copy_keys(self, slot: Slot, key: _Key) -> Slot:
        self._keys.start(slot, *self._locate(self._keys.tensor, key))
        self._start_scales(slot, key)
        self._flag_strays(slot, key)
        return self._keys.publish(slot)

    def _copy_values(self, slot: Slot, key: _Key) -> Slot:
        self._values.start(slot, *self._locate(self._values.tensor, key))
        return self._values.publish(slot)

    def _step_in_place(self, step: Val, state: _State) -> _State:
        """K runs a tile ahead of V, as the consumers use them."""
        key_slot = update_if(
            step < self._walk.count, state.key_slot, partial(self._copy_keys, state.key_slot, state.key)
        )
        later = self._find(step + 1)
        value_slot = update_if(step > 0, state.value_slot, partial(self._copy_values, state.value_slot, state.earlier))
        return _State(state.key, later, key_slot, value_slot)

    def _step(self, step: Val, state: _State) -> _State:
        """K runs a tile ahead of V, as the consumers use them. Each always closes a group, so the waits can count."""
        isa, keys, values = self._frame.isa, self._keys, self._values

        def has_tile(behind: int) -> Val:
            return (step >= behind) & (step < self._walk.count + behind)

        key_slot = update_if(has_tile(1), state.key_slot, partial(self._finish_keys, step - 1, state))
        with when(has_tile(0)):
            self._start(keys, step, key_slot, state.key)
            self._start_scales(key_slot, state.key)
        isa.close_copy_group()
        later = self._find(step + 1)

        value_slot = update_if(has_tile(2), state.value_slot, partial(self._finish_values, step - 2, state))
        with when(has_tile(1)):
            self._start(values, step - 1, value_slot, state.earlier)
        isa.close_copy_group()
        return _State(state.key, later, key_slot, value_slot)

    def _is_widened(self, step: Val) -> Val:
        return self._walk.first_key(step) + self._plan.tiling.block_n <= self._span.stop if self._span else FALSE

    def _start(self, stream: _Stream, step: Val, slot: Slot, key: _Key) -> None:
        with when(~self._is_widened(step)):
            stream.start(slot, *self._locate(stream.tensor, key))

    def _finish(self, stream: _Stream, step: Val, slot: Slot) -> None:
        """After this the warp's part of the tile is in its stage, or holds the stage's barrier open."""
        is_widened = self._is_widened(step)
        # Q's copies are among the first, and a tile that needs none of its own must not wait for them.
        with when(TRUE if self._scales else ~is_widened):
            self._frame.isa.wait_for_copies(1)  # Only the other stream's are newer.
        if self._widened and self._span:
            with when(is_widened):
                copy = self._widened.keys if stream is self._keys else self._widened.values
                assert copy is not None
                line = self._walk.first_key(step) + self._span.shift
                stream.load_widened(slot, self._frame.tensor(copy), self._work.head_of(stream.tensor.operand), line)
        with when(~is_widened):
            stream.finish(slot)

    def _find(self, step: Val) -> _Key:
        table, visibility = self._table, self._visibility
        number = self._walk.first_key(step) + self._own_key()
        is_visible = (
            (step < self._walk.count) & self._has_key & (number >= visibility.begin) & (number < visibility.end)
        )
        entry = constant(0, table.table.dtype if table else I32)
        if table is not None:
            entry = update_if(is_visible, entry, partial(table.entry, number))
        return _Key(select(is_visible, number, -1), entry)

    def _is_stray(self, key: _Key) -> Val:
        return self._table.is_stray(key.entry) if self._table else FALSE

    def _locate(self, tensor: Tensor, key: _Key) -> tuple[Pointer, Val]:
        """Where the key starts in K, V or a scale, and whether it may be read."""
        batch, head = self._work.batch, self._work.head_of(tensor.operand)
        return locate_key(tensor, self._table, batch, head, key.number, key.entry), (key.number >= 0) & ~self._is_stray(
            key
        )

    def _start_scales(self, slot: Slot, key: _Key) -> None:
        for number, scale in enumerate(self._scales):
            source, is_read = self._locate(scale, key)
            place = SharedScales(self._shared.scales(slot, number)).at(self._own_key())
            if scale.dtype == F32:
                with when(self._has_key):
                    start_copy(place, source, F32.size, is_read)
            else:
                value = update_if(is_read, constant(0, scale.dtype), partial(source.load, scale.dtype))
                store_if(self._has_key, place.address(I32), value.to(F32).bitcast(I32))

    def _finish_keys(self, step: Val, state: _State) -> Slot:
        self._finish(self._keys, step, state.key_slot)
        self._flag_strays(state.key_slot, state.earlier)
        return self._keys.publish(state.key_slot)

    def _flag_strays(self, slot: Slot, key: _Key) -> None:
        """Each warp has a byte of the flag."""
        if self._plan.attention.checks_pages:
            isa, flag = self._frame.isa, self._shared.stray_flag(slot.stage).address(I32) + self._warp
            store_if(isa.lane.equals(0), flag, isa.any(self._is_stray(key)).to(I32, signed=False), bits=8)

    def _finish_values(self, step: Val, state: _State) -> Slot:
        self._finish(self._values, step, state.value_slot)
        return self._values.publish(state.value_slot)


class _Stream:
    """K's or V's tiles. A warp takes a quarter of the keys, and neighbouring lanes one key's part of a panel."""

    def __init__(self, shared: SharedStorage, work: Work, warp: Val, policy: Val | None, is_keys: bool) -> None:
        self._policy = policy
        self._isa, self._plan = isa, plan = shared.frame.isa, shared.plan
        tile = shared.keys if is_keys else shared.values
        operand: View = tile.operand
        self.tensor, self._block = shared.frame.tensor(operand), tile.head_dim
        self._dtype: DType = (plan.qk if is_keys else plan.pv).dtype
        self._ring = shared.key_ring if is_keys else shared.value_ring
        self._stage = shared.key_stage if is_keys else shared.value_stage
        self._widens = operand.dtype != self._dtype
        if self._widens:
            self._landing = self._for_copies(shared.landing(is_keys) + isa.thread * VECTOR_BYTES)
        self._unit = VECTOR_BYTES // operand.dtype.size
        self._lanes_per_key = lanes_per_key = PANEL_ELEMENTS // self._unit
        self._finders = PANEL_ELEMENTS * plan.attention.keys.dtype.size // VECTOR_BYTES  # K's lanes per key.
        self._lane_unit, self._first_element = isa.lane % lanes_per_key, constant(0) if is_keys else work.first_value
        warp_keys = tile.keys // WARPGROUP_WAVES
        self._first_row = warp * warp_keys
        self._row = self._first_row + isa.lane // lanes_per_key
        self._rounds = range(0, warp_keys, plan.target.wave_size // lanes_per_key)  # The first key of each.

    def key_found_by(self, lane: Val) -> Val:
        """Among the warp's. The lanes that copy a key together find their own keys, one for each round."""
        return lane % self._lanes_per_key * self._rounds.step + lane // self._lanes_per_key

    def _for_copies(self, place: Pointer) -> Pointer:
        return place if self._policy is None else self._isa.in_lanes(place)

    def _place(self, slot: Slot, key: int, panel: int, half: int = 0) -> Pointer:
        """In the stage. `key` counts from the thread's own row, and a widened piece has two halves."""
        unit = (self._lane_unit * (1 + self._widens) ^ self._row % SWIZZLE_LINES) ^ (key % SWIZZLE_LINES | half)
        own = self._stage(slot.stage) + (self._row * PANEL_ROW_BYTES + unit * VECTOR_BYTES)
        return self._for_copies(own) + (panel * self._plan.tiling.block_n + key) * PANEL_ROW_BYTES

    def _pieces(self) -> list[tuple[int, int]]:
        return [(key, panel) for key in self._rounds for panel in range(panels(self._block))]

    def _landed(self, key: int, panel: int) -> Pointer:
        return self._landing + self._pieces().index((key, panel)) * (WARPGROUP_THREADS * VECTOR_BYTES)

    def start(self, slot: Slot, own_key: Pointer, is_read: Val) -> None:
        if not self._widens:
            self._ring.empty(slot.stage).wait(slot.parity ^ 1)
        # No address has its top bit set, so that can tell the other lanes not to read.
        low, high = own_key.address(I64).bitcast(I32).elements()
        high = select(is_read, high, -1)
        first_element = self._first_element + _lane() % self._lanes_per_key * self._unit
        for key in self._rounds:
            words = [self._read(word, key) for word in (low, high)]
            source = vector(words).bitcast(I64)
            for panel in range(panels(self._block)):
                place = self._landed(key, panel) if self._widens else self._place(slot, key, panel)
                for byte, offset, size, is_inside in self._copies(first_element, panel):
                    start_copy(place + byte, source + offset, size, (words[1] >= 0) & is_inside, self._policy)

    def _read(self, word: Val, key: int) -> Val:
        """From the lane that has found the key, which counts from the thread's own row."""
        if self._lanes_per_key == self._finders:
            return read_neighbour(word, key // self._rounds.step, self._lanes_per_key)
        row, step = _lane() // self._lanes_per_key + key, self._plan.target.wave_size // self._finders
        return self._isa.read_lane(word, row % step * self._finders + row // step)

    def _copies(self, first_element: Val, panel: int) -> Iterator[tuple[int, Val, int, Val]]:
        """A thread's 16 bytes, as wide as their alignment allows: each copy's start here and in the key, its size,
        and whether it lies inside the head dim."""
        operand = self.tensor.operand
        width, size, head_dim = operand.vector_width(HEAD_DIM), operand.dtype.size, operand.shape[HEAD_DIM]
        is_whole = (panel + 1) * PANEL_ELEMENTS <= (head_dim - 1) % self._block + 1
        for within in range(0, self._unit, width):
            element = panel * PANEL_ELEMENTS + within
            is_inside = TRUE if is_whole else first_element + element < head_dim
            yield within * size, self.tensor.split_offset(HEAD_DIM, first_element, element), width * size, is_inside

    def finish(self, slot: Slot) -> None:
        """Once the thread's copies have arrived."""
        if self._widens:
            self._widen(slot)
        publish_to_async_units()

    def _widen(self, slot: Slot) -> None:
        self._ring.empty(slot.stage).wait(slot.parity ^ 1)
        pieces = self._pieces()
        read = [self._landed(*piece).load(I32, 4) for piece in pieces[:_READS_AHEAD]]
        for number, piece in enumerate(pieces):
            words = self._isa.convert(read[number].elements(), self.tensor.dtype, self._dtype)
            read += [self._landed(*later).load(I32, 4) for later in pieces[number + _READS_AHEAD :][:1]]
            for half in range(2):
                self._place(slot, *piece, half).store(vector(words[4 * half :][:4]))

    def load_widened(self, slot: Slot, copy: Tensor, head: Val, first_line: Val) -> None:
        """In place of `start` and `finish`."""
        lines, own = self._plan.tiling.block_n, self._stage(slot.stage) + self._first_row * PANEL_ROW_BYTES
        runs = [
            (own + panel * lines * PANEL_ROW_BYTES, copy.at(head, panel, first_line + self._first_row))
            for panel in range(copy.operand.shape[1])
        ]
        self._ring.empty(slot.stage).wait(slot.parity ^ 1)
        self._ring.full(slot.stage).copy(runs, lines // WARPGROUP_WAVES * PANEL_ROW_BYTES, self._isa.lane.equals(0))

    def publish(self, slot: Slot) -> Slot:
        if self._plan.copies_in_place:
            self._ring.full(slot.stage).arrive_after_copies()
        sync_warp()
        self._ring.full(slot.stage).arrive(self._isa.lane.equals(0))
        return slot.next(self._plan.tiling.stages)


@dataclass(frozen=True)
class SharedScales:
    """A tile's scales, one f32 for each key. In every 16 keys, the four that a consumer's lane holds lie together."""

    start: Pointer

    def at(self, key: Val) -> Pointer:
        return self.start + (key & ~0b1110 | (key & 0b110) << 1 | (key & 0b1000) >> 2) * F32.size

    def of_keys(self, keys: Columns) -> list[Val]:
        """`keys` count from the tile's start."""
        own = self.start + keys.first * (2 * F32.size)
        reads = ((own + first * F32.size).load(F32, _SCALES_PER_READ) for first in keys.offsets[::_SCALES_PER_READ])
        return [scale for read in reads for scale in read.elements()]
