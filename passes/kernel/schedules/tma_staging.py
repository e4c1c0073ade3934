"""The warp-specialized schedule's staging: the layout of shared memory, and the producers that fill it by TMA.

One warp keeps the ring of K tiles full, and another that of V tiles. copy_staging.py has the other producer.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import gcd

from rockgen.core.dtypes import F32, I32, I64
from rockgen.core.fused_work import leaf_of
from rockgen.core.spec import HEAD_DIM, POSITION
from rockgen.core.views import VECTOR_BYTES
from rockgen.passes.kernel.attention.epilogue import VALUE_AXIS, Destination, Epilogue
from rockgen.passes.kernel.attention.softmax import OnlineSoftmax, RowResult
from rockgen.passes.kernel.attention.visibility import Visibility
from rockgen.passes.kernel.attention.work import Row, Work, computed_queries
from rockgen.passes.kernel.ir.control import loop, update_if, when
from rockgen.passes.kernel.ir.pointers import Pointer
from rockgen.passes.kernel.ir.values import FALSE, TRUE, Val, constant, int_attribute, minimum, select
from rockgen.passes.kernel.isa.base import Words
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.isa.nvptx import operand_list, ptx
from rockgen.passes.kernel.isa.warpgroups import (
    MBARRIER_BYTES,
    STEP,
    MBarrier,
    Ring,
    SharedOperand,
    Slot,
    publish_to_async_units,
    store_line_if,
    sync_warp,
)
from rockgen.passes.kernel.scheduler.tile_scheduler import TileScheduler
from rockgen.passes.kernel.tiles.register_tile import ColumnOrder, Columns
from rockgen.passes.kernel.tiles.tma import Piece, TmaTile
from rockgen.passes.planning.hopper import (
    BARRIER_BYTES,
    PANEL_ELEMENTS,
    PANEL_ROW_BYTES,
    WARPGROUP_ROWS,
    WARPGROUP_WAVES,
    WarpgroupPlan,
)
from rockgen.passes.planning.kernel_plan import page_group
from rockgen.passes.planning.staged_inputs import WARP_ROWS

_STRAY_FLAGS_START = 384  # Past the barriers of eight stages, and before the tile scheduler's space.
_PANEL_BYTES = WARPGROUP_ROWS * PANEL_ROW_BYTES
_UNIT = VECTOR_BYTES // 2


def tma_tiles(plan: WarpgroupPlan) -> tuple[TmaTile, TmaTile]:
    attention, tiling = plan.attention, plan.tiling
    return (
        TmaTile(attention.keys, plan.qk.dtype, tiling.block_n, tiling.block_d, page_group(attention)),
        TmaTile(attention.values, plan.pv.dtype, tiling.block_n, tiling.block_dv, page_group(attention)),
    )


def landing_tiles(plan: WarpgroupPlan) -> tuple[TmaTile, ...]:
    """A producer warp's quarter of each, in bytes."""
    keys = plan.tiling.block_n // WARPGROUP_WAVES
    group = page_group(plan.attention) and gcd(page_group(plan.attention), keys)
    return tuple(replace(tile, dtype=tile.operand.dtype, keys=keys, page_group=group) for tile in tma_tiles(plan))


class RingStorage(ABC):
    """What a producer finds in shared memory beside its rings."""

    frame: Frame
    plan: WarpgroupPlan
    barriers: Pointer
    query_ring: Ring
    cleaning: MBarrier  # Tells the producer that a tile with hidden keys has arrived.

    @abstractmethod
    def initialize_rings(self) -> None: ...

    def set_up(self, scheduler: TileScheduler) -> Val:
        """What all threads do before they take their roles. Returns the number of the thread's warp."""
        isa = self.frame.isa
        # Without this promise, ptxas does not know how many registers there are to hand over.
        self.frame.function.attributes["nvvm.minctasm"] = int_attribute(self.plan.residents)
        with when(isa.thread.equals(0)):
            self.initialize_rings()
            if self.plan.query_warps:
                self.query_ring.initialize(self.plan.tiling.waves, self.plan.query_warps * self.plan.target.wave_size)
            self.cleaning.initialize(1)
            scheduler.initialize()
            publish_to_async_units()
        isa.barrier()
        scheduler.wait_for_inputs()
        # Read from one lane, the number is known to be uniform, and so is all that follows from it.
        return isa.read_lane(isa.thread // self.plan.target.wave_size, constant(0))

    def stray_flag(self, stage: Val) -> Pointer:
        """An i32 that comes with a K tile: whether one of its pages lies outside the pool."""
        return self.barriers + (stage * 4 + _STRAY_FLAGS_START)


class SharedStorage(RingStorage):
    def __init__(self, frame: Frame, plan: WarpgroupPlan) -> None:
        self.frame, self.plan = frame, plan
        self.keys, self.values = tma_tiles(plan)
        stages = plan.tiling.stages
        self._values_start = stages * self.keys.size
        self._buffers_start = self._values_start + stages * self.values.size
        self._landing_start = self._buffers_start + plan.consumers * plan.qo_buffer_bytes
        self._inputs_start = self._landing_start + sum(plan.landing_bytes)
        # The barriers' block comes last, since the tile scheduler has the end of shared memory.
        self._barriers_start = plan.lds_bytes - BARRIER_BYTES
        assert (self.keys.size, self.values.size) == (plan.key_tile_bytes, plan.value_tile_bytes)
        self.barriers = frame.lds + self._barriers_start
        self.key_ring = Ring(self.barriers.address(I32), stages)
        self.value_ring = Ring(self.key_ring.end, stages)
        self.query_ring = Ring(self.value_ring.end, 1)  # The consumers' buffers, while they hold Q.
        self.cleaning = MBarrier(self.query_ring.end)

    def initialize_rings(self) -> None:
        for ring, is_keys in ((self.key_ring, True), (self.value_ring, False)):
            ring.initialize(self.plan.tiling.waves, self.plan.tile_arrivals(is_keys))
            for quarter in range(WARPGROUP_WAVES * self.plan.lands_by_tma):
                self.landed(is_keys, constant(quarter)).initialize(1)

    def wait_for_keys(self, slot: Slot) -> Val:
        """For a consumer. Returns whether the tile has a stray page."""
        self.key_ring.full(slot.stage).wait(slot.parity)
        if not self.plan.attention.checks_pages:
            return FALSE
        # After the vote all lanes have read the flag, so their leader may free the stage.
        return self.frame.isa.any(self.stray_flag(slot.stage).load(I32) > 0)

    def landing(self, is_keys: bool) -> Pointer:
        """Where a tile of bytes waits to be widened."""
        return self.frame.lds + (self._landing_start + (0 if is_keys else self.plan.landing_bytes[0]))

    def landed(self, is_keys: bool, quarter: Val) -> MBarrier:
        """Tells a producer warp that TMA has brought that quarter of the tile there."""
        return MBarrier(self.cleaning.address + (2 * quarter + (1 + is_keys)) * MBARRIER_BYTES)

    def scales(self, slot: Slot, number: int) -> Pointer:
        """Of `per_key_scales`. They come with a K tile but are read after it is freed, so each stage has two."""
        tiling, start = self.plan.tiling, self._barriers_start - self.plan.scale_bytes
        place = (slot.parity + 2 * number) * tiling.stages + slot.stage
        return self.frame.lds + (place * (tiling.block_n * F32.size) + start)

    def staged_inputs(self, warp: Val) -> Pointer:
        """Of a consumer warp."""
        plan = self.plan
        assert self._inputs_start + plan.tiling.waves * plan.staged_bytes <= plan.lds_bytes - BARRIER_BYTES
        return self.frame.lds + (warp * plan.staged_bytes + self._inputs_start)

    def key_stage(self, stage: Val) -> Pointer:
        return self.frame.lds + stage * self.keys.size

    def value_stage(self, stage: Val) -> Pointer:
        return self.frame.lds + (stage * self.values.size + self._values_start)

    def qo_buffer(self, consumer: Val) -> Pointer:
        return self.frame.lds + (consumer * self.plan.qo_buffer_bytes + self._buffers_start)


def as_row_operand(rows: Sequence[Words]) -> Words:
    return [word for pair in zip(*rows, strict=True) for word in pair]


class QoBuffer:
    """A consumer's own shared memory, where Q and O change between whole lines and the products' layout.

    Each warp touches only its own 16 rows, so it waits for no other. An element here has 16 bits, or is two of fp8.
    """

    def __init__(self, frame: Frame, plan: WarpgroupPlan, buffer_of: Callable[[Val], Pointer], warp: Val) -> None:
        """`warp` counts along the tile's rows, and `buffer_of` takes the number of its 64."""
        self._frame, self._plan, self._isa = frame, plan, frame.isa
        self._first_row = warp * WARP_ROWS
        start = buffer_of(warp // WARPGROUP_WAVES)
        self._own = start + warp % WARPGROUP_WAVES * (WARP_ROWS * PANEL_ROW_BYTES)
        self.as_operand = SharedOperand(start.address(I32), _PANEL_BYTES)

    def _at(self, row: Val, unit: Val, element: int) -> Pointer:
        """`unit` counts 16-byte pieces from `element`."""
        panel, within = divmod(element, PANEL_ELEMENTS)
        swizzled = (unit + within // _UNIT) ^ row % 8
        return self._own + (row * PANEL_ROW_BYTES + swizzled * VECTOR_BYTES) + panel * _PANEL_BYTES

    def _pieces(self, work: Work, panels: Sequence[int]) -> Iterator[tuple[Row, Val, int, Pointer]]:
        """Eight lanes take a line. Yields the row, the lane's first element as two parts, and its place here."""
        lane = self._isa.lane
        for first in range(0, WARP_ROWS, 4):
            row = work.row(self._first_row + lane // 8 + first)
            for element in panels:
                yield row, lane % 8 * _UNIT, element, self._at(lane // 8 + first, lane % 8, element)

    def _fragment(self, element: int) -> Val:
        return self._at(self._isa.lane % WARP_ROWS, self._isa.lane // WARP_ROWS, element).address(I32)

    def fetch_queries(self, work: Work, panels: Sequence[int] | None = None) -> None:
        """All of Q's tile, or the panels that start at these elements."""
        sync_warp()
        if not self._plan.attention.fused.queries:
            self.start_queries(work, panels)
            self._isa.close_copy_group()
            return
        pieces = list(self._pieces(work, self._query_panels if panels is None else panels))
        places = [(row, lane_element + element) for row, lane_element, element, _ in pieces]
        computed = computed_queries(self._frame, work, places, _UNIT, PANEL_ELEMENTS)
        for (*_, place), bits in zip(pieces, computed, strict=True):
            place.store(bits)

    @property
    def _query_panels(self) -> range:
        return range(0, self._plan.tiling.block_d * self._plan.attention.queries.dtype.size // 2, PANEL_ELEMENTS)

    def start_queries(self, work: Work, panels: Sequence[int] | None = None) -> None:
        """Only the copies, which any warp may start for the buffer's own."""
        queries, head_dim = self._frame.tensor(self._plan.attention.queries), self._plan.attention.head_dim
        packed = 2 // queries.dtype.size
        head_dim //= packed
        for row, lane_element, element, place in self._pieces(work, self._query_panels if panels is None else panels):
            source = queries.at(work.batch, row.head, row.position) + queries.split_offset(
                HEAD_DIM, lane_element * packed, element * packed
            )
            is_whole = element + PANEL_ELEMENTS <= head_dim
            self._isa.copy_to_shared(place, source, TRUE if is_whole else lane_element + element < head_dim)

    def wait_for_queries(self) -> None:
        self._isa.wait_for_copies(0)
        sync_warp()

    def read_queries(self) -> Words:
        load = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {operand_list(0, 4)}, [$4];"
        steps = range(0, self._plan.tiling.block_d * self._plan.qk.dtype.size // 2, STEP)
        return [word for element in steps for word in ptx(load, self._fragment(element), results=[I32] * 4)]

    def write_fragments(self, words: Sequence[Val], first_column: int = 0) -> None:
        """A row operand: four words per step."""
        store = f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {operand_list(1, 4)};"
        for step in range(len(words) // 4):
            ptx(store, self._fragment(first_column + step * STEP), *words[4 * step : 4 * step + 4])

    def store_results(
        self,
        work: Work,
        softmax: OnlineSoftmax,
        rows: Sequence[Row],
        results: Sequence[RowResult],
        destination: Destination,
        first_column: int = 0,
    ) -> None:
        """`results` hold the tile's columns from `first_column` on. O passes through here where it has 16 bits."""
        frame = self._frame
        epilogue, output = Epilogue(frame, work, softmax, destination), frame.tensor(destination.output)
        columns = Columns.of(self._plan.pv, 4 * len(results[0].values), ColumnOrder(), frame.isa.thread)
        columns = columns.shifted(work.first_value + first_column)
        is_wide = output.operand.vector_width(VALUE_AXIS) >= min(_UNIT, VECTOR_BYTES // output.dtype.size)
        is_wide &= self._plan.attention.head_dim_v % _UNIT == 0
        if destination.rounded_dtype.size != 2 or not is_wide or leaf_of(destination.output_work, "lse"):
            epilogue.store(rows, results, columns)
            return
        results = epilogue.finished(rows, results)
        words = [frame.isa.pack(epilogue.normalized(result), destination.rounded_dtype) for result in results]
        self._store_output(work, destination, as_row_operand(words), first_column)
        for row, result in zip(rows, results, strict=True):
            with when(row.exists):
                epilogue.store_lse(row, result, columns)

    def _store_output(self, work: Work, destination: Destination, words: Sequence[Val], first_column: int) -> None:
        """`words` are O as a row operand: four per step. They pass through in parts that fit the buffer."""
        most = self._plan.qo_buffer_bytes // _PANEL_BYTES * PANEL_ELEMENTS
        for first in range(0, 4 * len(words), most):
            part = replace(work, first_value=work.first_value + first)
            self._store_part(part, destination, words[first // 4 :][: most // 4], first_column)

    def _fetch_for_output(
        self, work: Work, destination: Destination, panels: Sequence[int]
    ) -> Sequence[tuple[Sequence[Val], list[Val] | None]]:
        """For each piece, its place in O and what the work on it reads. One past the head dim repeats the last."""
        found, last = [], self._plan.attention.head_dim_v - _UNIT
        for row, lane_element, element, _ in self._pieces(work, panels) if destination.output_work else ():
            place = (
                work.batch,
                row.head,
                work.slot,
                row.position,
                minimum(work.first_value + lane_element + element, last),
            )
            found.append((place, destination.fetch_for_output(self._frame, place, _UNIT)))
        return found

    def _store_part(self, work: Work, destination: Destination, words: Sequence[Val], first_column: int) -> None:
        output = self._frame.tensor(destination.output)
        end, head_dim = first_column + 4 * len(words), self._plan.attention.head_dim_v
        fetched = self._fetch_for_output(work, destination, range(first_column, end, PANEL_ELEMENTS))
        sync_warp()
        self.write_fragments(words, first_column)
        sync_warp()
        pieces = list(self._pieces(work, range(first_column, end, PANEL_ELEMENTS)))
        lines = [place.load(I32, 4) for *_, place in pieces]
        for number, ((row, lane_element, element, _), bits) in enumerate(zip(pieces, lines, strict=True)):
            wanted = row.exists
            if element + PANEL_ELEMENTS > end:
                wanted &= lane_element + element < end
            if head_dim % self._plan.tiling.block_dv:
                wanted &= work.first_value + lane_element + element < head_dim
            if destination.output_work:
                with when(wanted):
                    place, own = fetched[number]
                    destination.store_output(self._frame, place, bits.bitcast(destination.rounded_dtype), None, own)
                continue
            start = output.at(work.batch, row.head, work.slot, row.position)
            start += output.split_offset(VALUE_AXIS, work.first_value + lane_element, element)
            store_line_if(wanted, start, bits)


@dataclass(frozen=True)
class TmaStream:
    """The tiles that fill one ring. Those of a latent cache hold both keys and values."""

    tile: TmaTile
    tensor_map: Pointer
    ring: Ring
    stage: Callable[[Val], Pointer]
    has_keys: bool = False
    has_values: bool = False


@dataclass(frozen=True)
class KeyTile:
    work: Work
    visibility: Visibility
    first_key: Val
    slot: Slot
    policy: Val | None = None  # Of eviction.


def tma_streams(shared: SharedStorage) -> tuple[TmaStream, TmaStream]:
    key_map, value_map = shared.frame.tensor_maps
    return (
        TmaStream(shared.keys, key_map, shared.key_ring, shared.key_stage, has_keys=True),
        TmaStream(shared.values, value_map, shared.value_ring, shared.value_stage, has_values=True),
    )


def produce_by_tma(shared: SharedStorage, scheduler: TileScheduler, warp: Val) -> None:
    for number, stream in enumerate(tma_streams(shared)):
        with when(warp.equals(number)):
            fill_rings(shared, scheduler if number else scheduler.led_by(), [stream])
    if shared.plan.prefetches_queries:
        with when(warp >= 2):
            deliver_queries(shared, scheduler, warp - 2)


def deliver_queries(shared: SharedStorage, scheduler: TileScheduler, rank: Val) -> None:
    """For the warps that do nothing else."""
    end_queries(shared, scheduler.for_each(constant(0), partial(start_queries, shared, rank)))


def start_queries(shared: SharedStorage, rank: Val, work: Work, parity: Val) -> Val:
    """Copies Q to the consumers' buffers, once the O of two tiles before has left them. Returns the next parity.

    `rank` counts among the plan's `query_warps`.
    """
    plan = shared.plan

    def fetch(round_: Val, _: None) -> None:
        QoBuffer(shared.frame, plan, shared.qo_buffer, round_ * plan.query_warps + rank).start_queries(work)

    prefetch_queries(shared, work, rank, plan.query_warps)
    shared.query_ring.empty(0).wait(parity ^ 1)
    loop(0, plan.tiling.waves // plan.query_warps, None, fetch)
    shared.query_ring.full(0).arrive_after_copies()
    return parity ^ 1


def prefetch_queries(shared: SharedStorage, work: Work, rank: Val, warps: int) -> None:
    """As far as L2. In a short tile, the copies have too little time to reach memory."""
    plan, lanes = shared.plan, shared.plan.target.wave_size
    queries = shared.frame.tensor(plan.attention.queries)
    for first in range(0, plan.tiling.block_m, warps * lanes):
        row = work.row(minimum(rank * lanes + shared.frame.isa.lane + first, plan.tiling.block_m - 1))
        for byte in range(0, plan.attention.head_dim * queries.dtype.size, PANEL_ROW_BYTES):
            ptx("prefetch.global.L2 [$0];", (queries.at(work.batch, row.head, row.position) + byte).address(I64))


def end_queries(shared: SharedStorage, parity: Val) -> None:
    """The consumers read the next Q before they store O, and before they learn that there is no next tile."""
    shared.query_ring.empty(0).wait(parity ^ 1)
    shared.query_ring.full(0).arrive_after_copies()
    ptx("cp.async.wait_all;")


def fill_rings(shared: RingStorage, scheduler: TileScheduler, streams: Sequence[TmaStream]) -> None:
    """For one warp. A query tile's loads start while the consumers still finish the one before."""

    def query_tile(work: Work, state: tuple[Slot, Val]) -> tuple[Slot, Val]:
        visibility = work.visibility(shared.frame)
        walk = visibility.walk(work.split, work.splits)
        policy = work.eviction_policy(shared.frame.isa, walk)

        def key_tile(step: Val, state: tuple[Slot, Val]) -> tuple[Slot, Val]:
            slot, cleaning_parity = state
            tile = KeyTile(work, visibility, walk.first_key(step), slot, policy)
            for stream in streams:
                cleaning_parity = load_tile(shared, stream, tile, cleaning_parity)
            # No lane may fall a whole phase behind the first.
            sync_warp()
            return slot.next(shared.plan.tiling.stages), cleaning_parity

        return loop(0, walk.count, state, key_tile)

    scheduler.for_each((Slot.first(), constant(0)), query_tile)


def _piece(shared: RingStorage, tile: KeyTile, keys: int) -> tuple[Piece, Val]:
    """In a paged cache, a lane's piece has so many keys. Also tells whether it is in a stray page."""
    plan, lane, table = shared.plan, shared.frame.isa.lane, tile.work.page_table(shared.frame)
    if table is None:
        return Piece(lane, tile.work.batch, tile.first_key), FALSE
    page_size, key = plan.attention.keys.shape[POSITION], tile.first_key + lane * keys
    is_visible = (lane < plan.tiling.block_n // keys) & (key < tile.visibility.end)
    is_visible &= key + keys > tile.visibility.begin
    entry = update_if(is_visible, constant(0, table.table.dtype), lambda: table.entry(key))
    is_stray = table.is_stray(entry)
    # Hidden keys and strays are taken from past the end of a page, which gives zeros and reads nothing.
    return Piece(lane, table.page(entry), select(is_visible & ~is_stray, key % page_size, page_size)), is_stray


def load_tile(shared: RingStorage, stream: TmaStream, tile: KeyTile, cleaning_parity: Val) -> Val:
    """TMA brings hidden keys too, whose NaN in V would survive a weight of zero. So it is cleared first.

    Returns the next parity of the cleaning barrier.
    """
    plan, work, (piece, is_stray) = shared.plan, tile.work, _piece(shared, tile, stream.tile.page_group)
    stage, full = stream.stage(tile.slot.stage), stream.ring.full(tile.slot.stage)
    begin, end = tile.visibility.allowed
    is_cut = (end < plan.attention.key_count) & (end - tile.first_key < plan.tiling.block_n)
    has_hidden = is_cut if begin.known == 0 else is_cut | (tile.first_key < begin)

    def load(barrier: MBarrier) -> None:
        address, head = stage.address(I32), work.head_of(stream.tile.operand)
        first_element = constant(0) if stream.has_keys else work.first_value
        stream.tile.load(stream.tensor_map, head, piece, first_element, address, barrier, tile.policy)

    def load_and_clean() -> Val:
        load(shared.cleaning)
        shared.cleaning.wait(cleaning_parity)
        stream.tile.clear_outside(stage, begin - tile.first_key, end - tile.first_key, piece.lane)
        publish_to_async_units()
        sync_warp()
        full.arrive(piece.lane.equals(0))
        return cleaning_parity ^ 1

    stream.ring.empty(tile.slot.stage).wait(tile.slot.parity ^ 1)
    if stream.has_keys and plan.attention.checks_pages:
        has_strays = shared.frame.isa.any(is_stray).to(I32, signed=False)
        with when(piece.lane.equals(0)):  # The lane whose arrival then publishes it.
            shared.stray_flag(tile.slot.stage).store(has_strays)
    if not stream.has_values:
        load(full)
        return cleaning_parity
    with when(~has_hidden):
        load(full)
    return update_if(has_hidden, cleaning_parity, load_and_clean)
