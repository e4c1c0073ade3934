"""The warp-specialized schedule's producer for what TMA cannot put in a stage: small pages, bytes and scales per key.

Widening is a long chain of instructions for a warp, so there two warps take K and two take V, and neither pair waits
for the other. The tiles that an earlier kernel has widened are fetched whole. Hidden keys and stray pages arrive as
zeros in V, and so do their scales.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product
from operator import or_

from rockgen.core.dtypes import F32, I32
from rockgen.passes.kernel.attention.work import Work
from rockgen.passes.kernel.ir.control import loop, update_if, when
from rockgen.passes.kernel.ir.pointers import Pointer
from rockgen.passes.kernel.ir.values import TRUE, Val, clamp, constant, maximum, select
from rockgen.passes.kernel.isa.nvptx import ptx, start_copy
from rockgen.passes.kernel.isa.warpgroups import Slot, publish_to_async_units, store_if, sync_warp
from rockgen.passes.kernel.scheduler.tile_scheduler import State, TileScheduler
from rockgen.passes.kernel.schedules.prepared_cache import PreparedCache, Span
from rockgen.passes.kernel.schedules.tile_streams import CopyStream, FoundKey, KeyFinder, TmaLanding, current_lane
from rockgen.passes.kernel.schedules.tma_staging import SharedStorage, end_queries, start_queries
from rockgen.passes.kernel.tiles.register_tile import Columns
from rockgen.passes.planning.hopper import PANEL_ROW_BYTES, WARPGROUP_WAVES, per_key_scales

_SCALES_PER_READ = 4
Keys = list[FoundKey]  # A thread's, of one tile.


@dataclass(frozen=True)
class _Position:
    """What a warp carries from one query tile to the next."""

    slot: Slot
    landing_parity: Val


def produce_by_copies(
    shared: SharedStorage, scheduler: TileScheduler, warp: Val, prepared: PreparedCache | None
) -> None:
    plan, leading = shared.plan, scheduler.led_by(warp.equals(0))
    if plan.stream_warps == WARPGROUP_WAVES:
        _follow_tiles(shared, leading, warp, Slot.first(), partial(_copy_both, shared, warp), plan.prefetches_queries)
        return

    def load(is_keys: bool, work: Work, position: _Position) -> _Position:
        return _Producer(shared, work, warp % plan.stream_warps, is_keys).run(position, prepared)

    # Each role has a loop of its own, since the few registers would not hold what both keep.
    first = _Position(Slot.first(), constant(0))
    with when(warp < plan.stream_warps):
        _follow_tiles(shared, leading, warp, first, partial(load, True), plan.prefetches_queries)
        ptx("exit;")
    _follow_tiles(shared, scheduler, warp, first, partial(load, False), brings_queries=False)


def produce_latent_by_copies(shared: SharedStorage, scheduler: TileScheduler, warp: Val) -> None:
    """K's tile serves as V's too."""

    def load(work: Work, slot: Slot) -> Slot:
        return _Producer(shared, work, warp, is_keys=True).copy_all(slot)

    _follow_tiles(shared, scheduler.led_by(warp.equals(0)), warp, Slot.first(), load, brings_queries=False)


def _follow_tiles(
    shared: SharedStorage,
    scheduler: TileScheduler,
    warp: Val,
    first: State,
    load: Callable[[Work, State], State],
    brings_queries: bool,
) -> None:
    def query_tile(work: Work, carried: tuple[State, Val]) -> tuple[State, Val]:
        state, parity = carried
        if brings_queries:
            parity = start_queries(shared, warp, work, parity)
        return load(work, state), parity

    _, parity = scheduler.for_each((first, constant(0)), query_tile)
    if brings_queries:
        end_queries(shared, parity)
    else:
        ptx("cp.async.wait_all;")


def _copy_both(shared: SharedStorage, warp: Val, work: Work, slot: Slot) -> Slot:
    """In place, with one look-up for both. K runs a tile ahead of V, as the consumers use them."""
    finder = KeyFinder(shared.frame, work)
    keys, values = (_Producer(shared, work, warp, is_keys, finder) for is_keys in (True, False))

    def key_tile(step: Val, state: tuple[Keys, Keys, Slot, Slot]) -> tuple[Keys, Keys, Slot, Slot]:
        earlier, found, key_slot, value_slot = state
        key_slot = update_if(step < finder.walk.count, key_slot, partial(keys.copy, step, key_slot, found))
        later = keys.stream.find(step + 1)
        value_slot = update_if(step > 0, value_slot, partial(values.copy, step - 1, value_slot, earlier))
        return found, later, key_slot, value_slot

    first = keys.stream.find(constant(0))
    return loop(0, finder.walk.count + 1, (first, first, slot, slot), key_tile)[2]


class _Producer:
    """One warp's loads of K or of V, for one query tile. `rank` counts among the warps that share its tiles."""

    def __init__(
        self, shared: SharedStorage, work: Work, rank: Val, is_keys: bool, finder: KeyFinder | None = None
    ) -> None:
        self._shared, self._work, self._rank, self._is_keys = shared, work, rank, is_keys
        self._frame, self._plan = frame, plan = shared.frame, shared.plan
        self._finder = finder or KeyFinder(frame, work)
        self._walk = self._finder.walk
        self.stream = (TmaLanding if plan.lands_by_tma else CopyStream)(shared, work, self._finder, rank, is_keys)
        self._ring = shared.key_ring if is_keys else shared.value_ring
        self._scales = [frame.tensor(scale) for scale in per_key_scales(plan.attention) if is_keys]

    def run(self, position: _Position, prepared: PreparedCache | None) -> _Position:
        slot, first = position.slot, constant(0)
        if not self.stream.widens:
            return _Position(self.copy_all(slot), position.landing_parity)
        if prepared:
            span = prepared.span(self._frame, self._work.batch)
            first = self._steps_within(span)
            slot = self._fetch_prepared(slot, prepared, span, first)
        position = _Position(slot, position.landing_parity)
        return update_if(first < self._walk.count, position, partial(self._widen_from, first, position))

    def copy_all(self, slot: Slot) -> Slot:
        def key_tile(step: Val, state: tuple[Keys, Slot]) -> tuple[Keys, Slot]:
            found, slot = state
            return self.stream.find(step + 1), self.copy(step, slot, found)

        return loop(0, self._walk.count, (self.stream.find(constant(0)), slot), key_tile)[1]

    def copy(self, step: Val, slot: Slot, found: Keys) -> Slot:
        """In place. The copies complete their stage's barrier themselves."""
        self._ring.empty(slot.stage).wait(slot.parity ^ 1)
        for quarter in self.stream.quarters:
            self.stream.start(quarter, found, slot)
        self._add_to_keys(step, slot, found)
        self._ring.full(slot.stage).arrive_after_copies()
        return self._publish(slot)

    def _steps_within(self, span: Span) -> Val:
        """From the first. The walk takes its leading edges last."""
        walk = self._walk
        tiles = maximum(span.stop - walk.origin, 0) // walk.tile_keys
        return select(tiles >= walk.count, walk.count, clamp(tiles - walk.leading_edges, 0, walk.count))

    def _fetch_prepared(self, slot: Slot, prepared: PreparedCache, span: Span, steps: Val) -> Slot:
        view, lines = prepared.keys if self._is_keys else prepared.values, self._plan.tiling.block_n
        assert view is not None
        copy, head, own_lines = (
            self._frame.tensor(view),
            self._work.head_of(self._plan.attention.keys),
            lines // self._plan.stream_warps,
        )

        def key_tile(step: Val, state: tuple[Keys, Slot]) -> tuple[Keys, Slot]:
            (found, slot), later = state, self.stream.find(step + 1)
            place = self.stream.stage(slot.stage) + self._rank * (own_lines * PANEL_ROW_BYTES)
            line = self._walk.first_key(step) + span.shift + self._rank * own_lines
            runs = [(place + at * lines * PANEL_ROW_BYTES, copy.at(head, at, line)) for at in range(view.shape[1])]
            self._ring.empty(slot.stage).wait(slot.parity ^ 1)
            self._add_to_keys(step, slot, found)
            self._ring.full(slot.stage).copy(runs, own_lines * PANEL_ROW_BYTES, self._frame.isa.lane.equals(0))
            return later, self._publish(slot)

        return loop(0, steps, (self.stream.find(constant(0)), slot), key_tile)[1]

    def _widen_from(self, first: Val, position: _Position) -> _Position:
        """As soon as a quarter is widened, the next tile's may land in its place."""
        stream, found = self.stream, self.stream.find(first)
        for quarter in stream.quarters:
            stream.start(quarter, found)
            stream.close_group()

        def key_tile(step: Val, state: tuple[Keys, _Position]) -> tuple[Keys, _Position]:
            (found, position), later = state, stream.find(step + 1)
            slot = position.slot
            self._ring.empty(slot.stage).wait(slot.parity ^ 1)
            self._add_to_keys(step, slot, found)
            for quarter in stream.quarters:
                stream.wait(quarter, position.landing_parity, self._walk.first_key(step))
                stream.widen(quarter, slot)
                if quarter == stream.quarters[-1]:
                    publish_to_async_units()
                    slot = self._publish(slot)
                with when(step + 1 < self._walk.count):
                    stream.start(quarter, later)
                stream.close_group()
            return later, _Position(slot, position.landing_parity ^ 1)

        return loop(first, self._walk.count, (found, position), key_tile)[1]

    def _add_to_keys(self, step: Val, slot: Slot, found: Keys) -> None:
        """What comes with a tile of K: the scales, and whether it has a stray page."""
        isa, plan = self._frame.isa, self._plan
        if self._scales:
            self._start_scales(step, slot)
        if self._is_keys and plan.attention.checks_pages:
            size = I32.size // plan.stream_warps  # Each warp has a part of the flag.
            flag = self._shared.stray_flag(slot.stage).address(I32) + self._rank * size
            has_strays = isa.any(reduce(or_, map(self._finder.is_stray, found)))
            store_if(isa.lane.equals(0), flag, has_strays.to(I32, signed=False), bits=8 * size)

    def _start_scales(self, step: Val, slot: Slot) -> None:
        """A lane takes a key of each quarter. Their pages have just been looked up, so the entries are in L1."""
        stream, lane = self.stream, current_lane()
        rows, has_key = [stream.first_row(quarter) + lane for quarter in stream.quarters], lane < stream.quarter_keys
        keys = [self._finder.find(step, row, has_key) for row in rows]
        for (row, key), (number, scale) in product(zip(rows, keys, strict=True), enumerate(self._scales)):
            source, is_read = self._finder.locate(scale, key)
            place = SharedScales(self._shared.scales(slot, number)).at(row)
            if scale.dtype == F32:
                with when(TRUE if stream.quarter_keys == self._plan.target.wave_size else has_key):
                    start_copy(place, source, F32.size, is_read)
            else:
                value = update_if(is_read, constant(0, scale.dtype), partial(source.load, scale.dtype))
                store_if(has_key, place.address(I32), value.to(F32).bitcast(I32))
        if stream.widens:
            self._shared.key_ring.full(slot.stage).arrive_after_copies()

    def _publish(self, slot: Slot) -> Slot:
        sync_warp()
        self._ring.full(slot.stage).arrive(self._frame.isa.lane.equals(0))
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
