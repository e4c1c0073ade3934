"""The counter from which a launch's workgroups draw their items.

It lies in the call's own workspace, and a kernel of one thread clears it first. So calls share nothing, and no
workgroup waits for another of its launch.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from rockgen.core.dtypes import I32, I64
from rockgen.core.extents import Extent, one_if_below
from rockgen.core.views import View
from rockgen.passes.kernel.control import update_if
from rockgen.passes.kernel.frame import Frame, Signature
from rockgen.passes.kernel.nvptx import ptx
from rockgen.passes.kernel.values import Val, constant
from rockgen.passes.planning.hopper import FIXED_ROUNDS, WarpgroupPlan
from rockgen.passes.planning.plan import Plan
from rockgen.passes.workspaces import workspace


@dataclass(frozen=True)
class TileCounter:
    count: View
    is_needed: Extent  # 0 in a call with so few items that none is drawn. It has no counter and clears none.

    @classmethod
    def of(cls, plan: Plan) -> TileCounter | None:
        if not (isinstance(plan, WarpgroupPlan) and plan.has_uneven_rounds):
            return None
        is_needed = one_if_below(FIXED_ROUNDS * plan.target.compute_units, plan.workgroups)
        return cls(workspace(I32, is_needed), is_needed)

    def clearing(self, name: str) -> Signature:
        return Signature(name, [], [self.count.buffer], self.is_needed, threads=1)

    def emit_clearing(self, frame: Frame) -> None:
        """This kernel starts in stream order. So the next may read all else at once, and waits only to draw."""
        frame.isa.let_next_kernel_start()
        frame.tensor(self.count).pointer.store(constant(0))

    def added_to(self, signature: Signature) -> Signature:
        return replace(signature, inputs=[*signature.inputs, self.count.buffer], overlaps_previous=True)

    def draw(self, frame: Frame, last: Val) -> Val:
        """The next number from 0 to `last`, for a whole warp. After the last, the counter is zero as it was found."""
        isa, address = frame.isa, frame.tensor(self.count).pointer.address(I64)

        def increment() -> Val:
            return ptx("atom.relaxed.gpu.global.inc.u32 $0, [$1], $2;", address, last, results=[I32])[0]

        return isa.read_lane(update_if(isa.lane.equals(0), constant(0), increment), constant(0))
