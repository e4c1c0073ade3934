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
from rockgen.passes.kernel.schedules.shared_storage import Pipeline
from rockgen.passes.kernel.tiles.page_table import PageTable
from rockgen.passes.kernel.tiles.tma import Piece


@dataclass(frozen=True)
class _Tile:
    work: Work
    visibility: Visibility
    first_key: Val
    slot: Slot


def produce_keys(pipeline: Pipeline) -> None:
    _each_tile(pipeline, partial(_load_keys, pipeline))


def produce_values(pipeline: Pipeline) -> None:
    _each_tile(pipeline, partial(_load_values, pipeline))


def _each_tile(pipeline: Pipeline, load: Callable[[_Tile, Val], Val]) -> None:
    """`load` takes and returns the parity of the cleaning barrier."""

    def item(number: Val, state: tuple[Slot, Val]) -> tuple[Slot, Val]:
        work = pipeline.work(number)
        visibility = work.visibility(pipeline.frame)
        walk = visibility.walk(work.split, work.splits)

        def tile(step: Val, state: tuple[Slot, Val]) -> tuple[Slot, Val]:
            slot, parity = state
            parity = load(_Tile(work, visibility, walk.first_key(step), slot), parity)
            # No lane may fall a whole phase behind the first.
            sync_warp()
            return slot.next(pipeline.plan.tiling.stages), parity

        return loop(0, walk.count, state, tile)

    pipeline.deal.each((Slot.first(), constant(0)), item)


def _piece(pipeline: Pipeline, tile: _Tile) -> tuple[Piece, Val]:
    """Also tells whether the piece is in a stray page."""
    plan, lane, table = pipeline.plan, pipeline.frame.isa.lane, PageTable.of(pipeline.frame, tile.work)
    if table is None:
        return Piece(lane, tile.work.batch, tile.first_key), FALSE
    page_size, key = plan.attention.keys.shape[POSITION], tile.first_key + lane * table.group
    is_visible = (lane < plan.tiling.block_n // table.group) & (key < tile.visibility.end)
    is_visible &= key + table.group > tile.visibility.begin
    entry = update_if(is_visible, constant(0, table.table.dtype), lambda: table.entry(key))
    is_stray = table.is_stray(entry)
    # Hidden keys and strays are taken from past the end of a page, which gives zeros and reads nothing.
    return Piece(lane, table.page(entry), select(is_visible & ~is_stray, key % page_size, page_size)), is_stray


def _load_keys(pipeline: Pipeline, tile: _Tile, cleaning_parity: Val) -> Val:
    (piece, is_stray), stage = _piece(pipeline, tile), tile.slot.stage
    pipeline.key_ring.empty(stage).wait(tile.slot.parity ^ 1)
    if pipeline.plan.attention.checks_pages:
        has_strays = pipeline.frame.isa.any(is_stray).to(I32, signed=False)
        with when(piece.lane.equals(0)):  # The lane whose arrival then publishes it.
            pipeline.stray_flag(stage).store(has_strays)
    address, full = pipeline.key_stage(stage).address(I32), pipeline.key_ring.full(stage)
    pipeline.keys.load(pipeline.frame.tensor_maps[0], tile.work, piece, constant(0), address, full)
    return cleaning_parity


def _load_values(pipeline: Pipeline, tile: _Tile, cleaning_parity: Val) -> Val:
    """TMA brings hidden keys too, whose NaN would survive a weight of zero. So it is cleared first."""
    plan, work, (piece, _) = pipeline.plan, tile.work, _piece(pipeline, tile)
    stage, full = pipeline.value_stage(tile.slot.stage), pipeline.value_ring.full(tile.slot.stage)
    begin, end = tile.visibility.allowed
    is_cut = (end < plan.attention.key_count) & (end - tile.first_key < plan.tiling.block_n)
    has_hidden = is_cut if begin.known == 0 else is_cut | (tile.first_key < begin)

    def load(barrier: MBarrier) -> None:
        pipeline.values.load(pipeline.frame.tensor_maps[1], work, piece, work.first_value, stage.address(I32), barrier)

    def load_and_clean() -> Val:
        load(pipeline.cleaning)
        pipeline.cleaning.wait(cleaning_parity)
        pipeline.values.clear_outside(stage, begin - tile.first_key, end - tile.first_key, piece.lane)
        publish_to_async_units()
        sync_warp()
        full.arrive(piece.lane.equals(0))
        return cleaning_parity ^ 1

    pipeline.value_ring.empty(tile.slot.stage).wait(tile.slot.parity ^ 1)
    with when(~has_hidden):
        load(full)
    return update_if(has_hidden, cleaning_parity, load_and_clean)
