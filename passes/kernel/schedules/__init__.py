"""A schedule only orders the kernel's parts: cooperative on every target, or Hopper's two with warpgroups."""

from __future__ import annotations

from dataclasses import replace

from rockgen.passes.kernel.attention.epilogue import Destination
from rockgen.passes.kernel.isa.frame import Frame, Signature
from rockgen.passes.kernel.scheduler.key_stream import StreamScheduler
from rockgen.passes.kernel.scheduler.tile_scheduler import (
    DynamicListScheduler,
    DynamicScheduler,
    HalvingScheduler,
    ListScheduler,
    PersistentScheduler,
    TileScheduler,
    TileSource,
)
from rockgen.passes.kernel.scheduler.work_list import WorkList
from rockgen.passes.kernel.schedules.cooperative import CooperativeMainloop
from rockgen.passes.kernel.schedules.latent import emit_latent, latent_tile
from rockgen.passes.kernel.schedules.ping_pong import PingPongMainloop
from rockgen.passes.kernel.schedules.prepared_cache import PreparedCache
from rockgen.passes.kernel.schedules.tma_staging import landing_tiles, tma_tiles
from rockgen.passes.kernel.schedules.warp_specialized import emit_warp_specialized
from rockgen.passes.planning.hopper import WarpgroupPlan
from rockgen.passes.planning.kernel_plan import Plan
from rockgen.passes.planning.latent_plan import LatentPlan
from rockgen.passes.planning.splits import streams


def scheduler_for(plan: Plan, source: TileSource) -> type[TileScheduler]:
    if isinstance(source, WorkList):
        return DynamicListScheduler if isinstance(plan, WarpgroupPlan) else ListScheduler
    if plan.tiling.balanced and streams(plan):
        return StreamScheduler
    if not isinstance(plan, WarpgroupPlan):
        return TileScheduler
    return DynamicScheduler if source else HalvingScheduler if plan.has_uneven_rounds else PersistentScheduler


def scheduled_signature(plan: Plan, signature: Signature, source: TileSource) -> Signature:
    """With what the schedule adds to it."""
    signature = replace(signature, workgroups=scheduler_for(plan, source).workgroups(plan, source))
    if source:
        buffer = (source.table if isinstance(source, WorkList) else source.count).buffer
        signature = replace(signature, inputs=[*signature.inputs, buffer], overlaps_previous=plan.target.early_launch)
    if isinstance(plan, WarpgroupPlan) and (plan.uses_tma or plan.lands_by_tma):
        tiles_of = landing_tiles if plan.lands_by_tma else tma_tiles
        tiles = [latent_tile(plan)] if isinstance(plan, LatentPlan) else tiles_of(plan)
        maps = [tile.tensor_map(list(signature.inputs).index(tile.operand.buffer)) for tile in tiles]
        signature = replace(signature, tensor_maps=maps)
    return signature


def emit_attention(
    frame: Frame, plan: Plan, destination: Destination, source: TileSource, prepared: PreparedCache | None
) -> None:
    tiles: TileScheduler
    if (scheduler := scheduler_for(plan, source)) is StreamScheduler:
        tiles, destination = StreamScheduler(frame, plan, destination), replace(destination, shares=None)
    else:
        tiles = scheduler(frame, plan, source)
    with tiles.if_any():
        if isinstance(plan, LatentPlan):
            emit_latent(frame, plan, tiles, destination)
        elif isinstance(plan, WarpgroupPlan):
            emit_warp_specialized(frame, plan, tiles, destination, prepared)
        else:
            mainloop = PingPongMainloop if plan.tiling.ping_pong else CooperativeMainloop
            tiles.for_each(None, lambda work, _: mainloop(frame, work, destination).emit())
