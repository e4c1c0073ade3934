"""The record of a GEMM's kernel, as a rock.step holds it."""

from __future__ import annotations

from dataclasses import dataclass

from rockgen.core.gemm_spec import GemmSpec
from rockgen.core.views import View
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.matmul.cooperative_gemm import CooperativeGemm
from rockgen.passes.kernel.matmul.gemm_epilogue import Results
from rockgen.passes.kernel.matmul.warpgroup_gemm import WarpgroupGemm
from rockgen.passes.planning.gemm_plan import GemmPlan
from rockgen.passes.planning.tiling import GemmTiling


@dataclass(frozen=True)
class GemmKernel:
    gemm: GemmSpec
    tiling: GemmTiling
    most_rows: int
    partials: View | None = None

    def emit(self, frame: Frame) -> None:
        plan = GemmPlan(self.gemm, frame.isa.target, self.tiling, self.most_rows)
        plan.check()
        schedule = WarpgroupGemm if self.tiling.warpgroups else CooperativeGemm
        schedule(frame, plan, Results(frame, plan, self.partials)).emit()
