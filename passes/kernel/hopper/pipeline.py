"""What the producers and the consumers agree on: the layout of shared memory, and the order of the work."""

from __future__ import annotations

from rockgen.core.dtypes import I32
from rockgen.passes.kernel.frame import Frame
from rockgen.passes.kernel.hopper.barriers import MBarrier, Ring
from rockgen.passes.kernel.hopper.dealing import DealOnDemand, deal_without_counter
from rockgen.passes.kernel.hopper.tile_counter import TileCounter
from rockgen.passes.kernel.hopper.tiles import TmaTile
from rockgen.passes.kernel.memory import Pointer
from rockgen.passes.kernel.values import Val, constant
from rockgen.passes.kernel.work import Work, locate_work
from rockgen.passes.planning.hopper import WarpgroupPlan, page_group

_DEAL_BYTES = 32
_STRAY_FLAGS_START = 384  # Past the barriers of eight stages, and before the deal's space.


def tma_tiles(plan: WarpgroupPlan) -> tuple[TmaTile, TmaTile]:
    attention, tiling = plan.attention, plan.tiling
    return (
        TmaTile(attention.keys, tiling.block_n, tiling.block_d, page_group(attention)),
        TmaTile(attention.values, tiling.block_n, tiling.block_dv, page_group(attention)),
    )


class Pipeline:
    """Workgroups stay for the whole launch, so one item's loads start while the one before is being finished."""

    def __init__(self, frame: Frame, plan: WarpgroupPlan, counter: TileCounter | None) -> None:
        self.frame, self.plan = frame, plan
        self.keys, self.values = tma_tiles(plan)
        stages = plan.tiling.stages
        self._values_start = stages * self.keys.size
        self._slabs_start = self._values_start + stages * self.values.size
        self.key_ring = Ring(self.slab(constant(plan.consumers)).address(I32), stages)
        self.value_ring = Ring(self.key_ring.end, stages)
        self.cleaning = MBarrier(self.value_ring.end)  # Tells V's producer that a V tile has arrived.
        space = self.frame.lds + (plan.lds_bytes - _DEAL_BYTES)
        self.deal = DealOnDemand(frame, plan, counter, space) if counter else deal_without_counter(plan)(frame, plan)

    def stray_flag(self, stage: Val) -> Pointer:
        """An i32 that comes with a K tile: whether one of its pages lies outside the pool."""
        return self.slab(constant(self.plan.consumers)) + (stage * 4 + _STRAY_FLAGS_START)

    def key_stage(self, stage: Val) -> Pointer:
        return self.frame.lds + stage * self.keys.size

    def value_stage(self, stage: Val) -> Pointer:
        return self.frame.lds + (stage * self.values.size + self._values_start)

    def slab(self, consumer: Val) -> Pointer:
        return self.frame.lds + (consumer * self.plan.slab_bytes + self._slabs_start)

    def work(self, number: Val) -> Work:
        return locate_work(self.frame, self.plan, number)
