"""The producers: one warp keeps the ring of K tiles full, and another that of V tiles."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from rockgen.core.dtypes import I32
from rockgen.core.spec import POSITION
from rockgen.passes.kernel.attention.visibility import Visibility
from rockgen.passes.kernel.attention.work import Work
from rockgen.passes.kernel.ir.control import loop, update_if, when
from rockgen.passes.kernel.ir.values import FALSE, Val, constant, select
from rockgen.passes.kernel.isa.warpgroups import MBarrier, Slot, publish_to_async_units, sync_warp
from rockgen.passes.kernel.scheduler.tile_scheduler import TileScheduler
from rockgen.passes.kernel.schedules.shared_storage import SharedStorage
from rockgen.passes.kernel.tiles.tma import Piece


@dataclass(frozen=True)
class _Tile:
    work: Work
    visibility: Visibility
    first_key: Val
    slot: Slot


def produce(shared: SharedStorage, scheduler: TileScheduler, warp: Val) -> None:
    """A query tile's loads start while the consumers still finish the one before."""
    for number, load in enumerate((_load_keys, _load_values)):
        with when(warp.equals(number)):
            _each_tile(shared, scheduler, partial(load, shared))


def _each_tile(shared: SharedStorage, scheduler: TileScheduler, load: Callable[[_Tile, Val], Val]) -> None:
    """`load` takes and returns the parity of the cleaning barrier."""

    def query_tile(work: Work, state: tuple[Slot, Val]) -> tuple[Slot, Val]:
        visibility = work.visibility(shared.frame)
        walk = visibility.walk(work.split, work.splits)

        def key_tile(step: Val, state: tuple[Slot, Val]) -> tuple[Slot, Val]:
            slot, parity = state
            parity = load(_Tile(work, visibility, walk.first_key(step), slot), parity)
            # No lane may fall a whole phase behind the first.
            sync_warp()
            return slot.next(shared.plan.tiling.stages), parity

        return loop(0, walk.count, state, key_tile)

    scheduler.for_each((Slot.first(), constant(0)), query_tile)


def _piece(shared: SharedStorage, tile: _Tile) -> tuple[Piece, Val]:
    """Also tells whether the piece is in a stray page."""
    plan, lane, table = shared.plan, shared.frame.isa.lane, tile.work.page_table(shared.frame)
    if table is None:
        return Piece(lane, tile.work.batch, tile.first_key), FALSE
    page_size, key = plan.attention.keys.shape[POSITION], tile.first_key + lane * table.group
    is_visible = (lane < plan.tiling.block_n // table.group) & (key < tile.visibility.end)
    is_visible &= key + table.group > tile.visibility.begin
    entry = update_if(is_visible, constant(0, table.table.dtype), lambda: table.entry(key))
    is_stray = table.is_stray(entry)
    # Hidden keys and strays are taken from past the end of a page, which gives zeros and reads nothing.
    return Piece(lane, table.page(entry), select(is_visible & ~is_stray, key % page_size, page_size)), is_stray


def _load_keys(shared: SharedStorage, tile: _Tile, cleaning_parity: Val) -> Val:
    (piece, is_stray), stage = _piece(shared, tile), tile.slot.stage
    shared.key_ring.empty(stage).wait(tile.slot.parity ^ 1)
    if shared.plan.attention.checks_pages:
        has_strays = shared.frame.isa.any(is_stray).to(I32, signed=False)
        with when(piece.lane.equals(0)):  # The lane whose arrival then publishes it.
            shared.stray_flag(stage).store(has_strays)
    address, full = shared.key_stage(stage).address(I32), shared.key_ring.full(stage)
    head = tile.work.head_of(shared.keys.operand)
    shared.keys.load(shared.frame.tensor_maps[0], head, piece, constant(0), address, full)
    return cleaning_parity


def _load_values(shared: SharedStorage, tile: _Tile, cleaning_parity: Val) -> Val:
    """TMA brings hidden keys too, whose NaN would survive a weight of zero. So it is cleared first."""
    plan, work, (piece, _) = shared.plan, tile.work, _piece(shared, tile)
    stage, full = shared.value_stage(tile.slot.stage), shared.value_ring.full(tile.slot.stage)
    begin, end = tile.visibility.allowed
    is_cut = (end < plan.attention.key_count) & (end - tile.first_key < plan.tiling.block_n)
    has_hidden = is_cut if begin.known == 0 else is_cut | (tile.first_key < begin)

    def load(barrier: MBarrier) -> None:
        address, head = stage.address(I32), work.head_of(shared.values.operand)
        shared.values.load(shared.frame.tensor_maps[1], head, piece, work.first_value, address, barrier)

    def load_and_clean() -> Val:
        load(shared.cleaning)
        shared.cleaning.wait(cleaning_parity)
        shared.values.clear_outside(stage, begin - tile.first_key, end - tile.first_key, piece.lane)
        publish_to_async_units()
        sync_warp()
        full.arrive(piece.lane.equals(0))
        return cleaning_parity ^ 1

    shared.value_ring.empty(tile.slot.stage).wait(tile.slot.parity ^ 1)
    with when(~has_hidden):
        load(full)
    return update_if(has_hidden, cleaning_parity, load_and_clean)
