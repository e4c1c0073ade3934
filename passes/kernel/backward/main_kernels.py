"""The kernels of a backward pass that come after its row terms."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import prod
from typing import Any

from rockgen.core.backward_spec import BackwardSpec
from rockgen.core.dtypes import F32
from rockgen.core.expr import Expr, load
from rockgen.core.extents import highest, one_if_below
from rockgen.core.map_spec import REDUCE, MapSpec
from rockgen.core.tensor_expr import TensorExpr
from rockgen.core.views import Layout, View
from rockgen.passes.kernel.backward.cooperative_loop import GradientKernel
from rockgen.passes.kernel.backward.kernel_launch import KernelLaunch
from rockgen.passes.kernel.backward.part_launches import finishing_launches, input_sums, mask_launches
from rockgen.passes.kernel.backward.row_terms import RowTerms
from rockgen.passes.kernel.schedules.map_kernel import MapKernel
from rockgen.passes.planning.backward_plan import BackwardTiling
from rockgen.passes.planning.gradient_plan import GradientPlan
from rockgen.passes.planning.map_plan import plan_map
from rockgen.passes.targets import Target


def main_kernels(
    spec: BackwardSpec, target: Target, choices: dict[str, Any], terms: RowTerms, workspace: Callable[..., View]
) -> Iterator[KernelLaunch]:
    *of_keys, of_queries = BackwardTiling.from_choices(choices).plans(spec, target)
    tiles = [of_keys[0].score_tiles, of_queries.score_tiles]
    key_spec, query_spec = yield from mask_launches(spec, target, terms, workspace, tiles)
    for plan in (*(replace(plan, spec=key_spec) for plan in of_keys), replace(of_queries, spec=query_spec)):
        yield from cooperative_launches(plan, terms, workspace)
    yield from finishing_launches(query_spec, target)


def cooperative_launches(plan: GradientPlan, terms: RowTerms, workspace: Callable[..., View]) -> Iterator[KernelLaunch]:
    """A launch that does not split has no partial sums, and gives no workgroups to the kernels that add them up."""
    plan.check()
    results, is_split = list(plan.results.values()), one_if_below(1, plan.splits)
    shapes = [(plan.splits, *result.shape) for result in results if highest(is_split)]
    buffers = [workspace(F32, prod(shape) * is_split) for shape in shapes]
    partials = [
        replace(own, layout=Layout.row_major(shape).simplified()) for own, shape in zip(buffers, shapes, strict=True)
    ]
    kernel = GradientKernel(plan.spec, terms, plan.tiling, plan.gradients, tuple(partials))
    writes = [*partials, *(results if is_split != 1 else ())]
    # No workgroup writes the padding around packed sequences.
    sums = buffers if plan.score_tiles.starts(plan.spec.attention) else []
    sums = sums if plan.owns_keys else [*sums, *input_sums(plan.spec)]
    name = "".join(f"d{gradient}" for gradient in plan.gradients)
    yield KernelLaunch(name, kernel, writes, plan.workgroups, plan.threads, plan.lds_bytes, sums)
    for gradient, result, partial in zip(plan.gradients, results, partials, strict=False):
        total = TensorExpr(Expr(REDUCE, F32, load(0, F32), value="addf").to(result.dtype), (partial,))
        spec = MapSpec(partial.shape, total, columns=(0,), has_row_result=True)
        adding = plan_map(spec, result.with_unit_axis(0), plan.target)
        grid = adding.workgroups * is_split, adding.threads, adding.lds_bytes(plan.target)
        yield KernelLaunch(f"d{gradient}_sum", MapKernel(adding), [result], *grid)
