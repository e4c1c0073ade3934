"""Where several workgroups share the steps of one tile: their partial gradients, and the kernels that add those."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod

from rockgen.core.dtypes import F32
from rockgen.core.expr import Expr, load
from rockgen.core.extents import Extent, highest, one_if_below
from rockgen.core.map_spec import REDUCE, MapSpec
from rockgen.core.tensor_expr import TensorExpr
from rockgen.core.views import Layout, View
from rockgen.passes.kernel.backward.kernel_launch import KernelLaunch
from rockgen.passes.kernel.schedules.map_kernel import MapKernel
from rockgen.passes.planning.map_plan import plan_map
from rockgen.passes.targets import Target


@dataclass(frozen=True)
class SplitSums:
    """A launch that does not split has no partial sums, and gives no workgroups to the kernels that add them up."""

    results: dict[str, View]  # By their letters.
    is_split: Extent
    buffers: list[View]
    partials: tuple[View, ...]  # In f32, with an axis for the splits before those of the result.

    @classmethod
    def of(cls, results: dict[str, View], splits: Extent, workspace: Callable[..., View]) -> SplitSums:
        is_split = one_if_below(1, splits)
        shapes = [(splits, *result.shape) for result in results.values() if highest(is_split)]
        buffers = [workspace(F32, prod(shape) * is_split) for shape in shapes]
        layouts = (Layout.row_major(shape).simplified() for shape in shapes)
        partials = tuple(replace(buffer, layout=layout) for buffer, layout in zip(buffers, layouts, strict=True))
        return cls(results, is_split, buffers, partials)

    @property
    def writes(self) -> list[View]:
        """Of the kernel that may be split."""
        return [*self.partials, *(self.results.values() if self.is_split != 1 else ())]

    def cleared(self, starts: View | None) -> Sequence[View]:
        """No workgroup writes the padding around packed sequences."""
        return self.buffers if starts else []

    def launches(self, target: Target) -> Iterator[KernelLaunch]:
        for (letter, result), partial in zip(self.results.items(), self.partials, strict=False):
            total = TensorExpr(Expr(REDUCE, F32, load(0, F32), value="addf").to(result.dtype), (partial,))
            spec = MapSpec(partial.shape, total, columns=(0,), has_row_result=True)
            adding = plan_map(spec, result.with_unit_axis(0), target)
            grid = adding.workgroups * self.is_split, adding.threads, adding.lds_bytes(target)
            yield KernelLaunch(f"d{letter}_sum", MapKernel(adding), [result], *grid)
