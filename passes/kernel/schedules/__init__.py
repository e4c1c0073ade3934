"""Picks the kernel that a plan asks for."""

from __future__ import annotations

from collections.abc import Callable

from rockgen.passes.kernel.attention.epilogue import Destination
from rockgen.passes.kernel.isa.frame import Frame, Signature
from rockgen.passes.kernel.scheduler.grid import locate_work
from rockgen.passes.kernel.scheduler.tile_scheduler import TileCounter
from rockgen.passes.kernel.schedules.cooperative import FlashKernel
from rockgen.passes.kernel.schedules.warp_specialized import emit_warpgroup_kernel, persistent_signature
from rockgen.passes.planning.hopper import WarpgroupPlan
from rockgen.passes.planning.kernel_plan import Plan


def schedule(
    plan: Plan, destination: Destination, signature: Signature, counter: TileCounter | None
) -> tuple[Signature, Callable[[Frame], None]]:
    """The signature with what the schedule adds to it, and the function that emits the kernel's body."""
    if isinstance(plan, WarpgroupPlan):
        signature = persistent_signature(plan, signature, counter)
        return signature, lambda frame: emit_warpgroup_kernel(frame, plan, destination, counter)

    def emit(frame: Frame) -> None:
        FlashKernel(frame, locate_work(frame, plan, frame.isa.workgroup_id()), destination).emit()

    return signature, emit
