"""A planned GEMM as kernels: a pass for each operand that needs one, the products, and the sum of their splits.

A dynamic number of rows has these for each of its classes. A launch gives the others no workgroups and no workspace.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from torch_mlir import ir

from rockgen.core.dtypes import DType
from rockgen.core.expr import Expr, load, product
from rockgen.core.extents import Extent, highest, one_if_below
from rockgen.core.gemm_spec import GemmSpec
from rockgen.core.map_spec import MapSpec
from rockgen.core.tensor_expr import TensorExpr
from rockgen.core.views import Layout, Mode, View
from rockgen.dialect.gemm_conversion import read_gemm
from rockgen.passes.graph_options import planned_target
from rockgen.passes.kernel.isa.frame import Signature
from rockgen.passes.kernel.matmul.gemm_kernel import GemmKernel
from rockgen.passes.kernel.matmul.warpgroup_gemm import operand_tiles
from rockgen.passes.kernel.schedules.map_kernel import MapKernel
from rockgen.passes.planning.gemm_operands import with_stored_operands
from rockgen.passes.planning.gemm_plan import GemmPlan
from rockgen.passes.planning.map_plan import plan_map
from rockgen.passes.planning.tiling import GemmTiling
from rockgen.passes.steps import read_choices
from rockgen.passes.targets import Target
from rockgen.passes.workspaces import Workspace

Step = tuple[Signature, Any]  # With the record of its work.


def gemm_steps(op: Any, name: str) -> Iterator[Step]:
    gemm, target = read_gemm(op), planned_target(op)
    tilings = [GemmTiling.from_choices(read_choices(tiling)) for tiling in op.attributes["tilings"]]
    limits = [0, *(limit.value for limit in op.attributes.get("rowLimits", ())), highest(gemm.rows)]
    for tiling, fewer, most in zip(tilings, limits, limits[1:], strict=False):
        is_used = one_if_below(fewer, gemm.rows) * one_if_below(gemm.rows, most + 1) if len(tilings) > 1 else 1
        stem = name if most == limits[-1] else f"{name}_rows{most}"
        for signature, work in _class_steps(gemm, target, tiling, most, is_used, stem):
            yield replace(signature, workgroups=signature.workgroups * is_used), work


def _class_steps(
    gemm: GemmSpec, target: Target, tiling: GemmTiling, most_rows: int, is_used: Extent, name: str
) -> Iterator[Step]:
    def buffer_for(dtype: DType, size: Extent) -> Workspace:
        return Workspace.of(dtype, size * is_used)

    gemm, copies = with_stored_operands(gemm, target, most_rows, buffer_for)
    for operand, view in copies:
        copy = view if view.varies_along(0) else view.with_axes((Mode(1, 0),), *view.layout.axes[1:])
        yield _map_step(f"{name}_operand", operand.expression, copy, target)
    plan = GemmPlan(gemm, target, tiling, most_rows)
    plan.check()
    if tiling.splits == 1:
        yield _product_step(name, plan, gemm.inputs, None)
        return
    layout = Layout.row_major((tiling.splits * gemm.batch, gemm.rows, gemm.columns)).simplified()
    size = gemm.batch * gemm.rows * gemm.columns
    partials = View(buffer_for(gemm.sum_dtype, tiling.splits * size), gemm.sum_dtype, layout)
    yield _product_step(name, plan, [*gemm.left.inputs, *gemm.right.inputs], partials)
    one = Layout.row_major(gemm.output.shape).simplified()
    splits = [replace(partials, layout=replace(one, offset=split * size)) for split in range(tiling.splits)]
    yield _map_step(f"{name}_sum", _on_sum_of(gemm.epilogue, splits), gemm.output, target)


def _product_step(name: str, plan: GemmPlan, read: Sequence[View], partials: View | None) -> Step:
    inputs, output = _buffers(read), partials or plan.gemm.output
    tiles = operand_tiles(plan) if plan.tiling.warpgroups else []
    maps = [tile.tensor_map(inputs.index(tile.operand.buffer)) for tile in tiles]
    overlaps = plan.target.early_launch
    signature = Signature(name, inputs, [output.buffer], plan.workgroups, plan.threads, plan.lds_bytes, maps, overlaps)
    return signature, GemmKernel(plan.gemm, plan.tiling, plan.most_rows, partials)


def _on_sum_of(epilogue: TensorExpr, splits: Sequence[View]) -> TensorExpr:
    """They are added in their order, so every run gives the same bits."""
    dtype = splits[0].dtype
    total = reduce(Expr.__add__, (load(len(epilogue.inputs) + at, dtype) for at in range(len(splits))))
    return TensorExpr.among(epilogue.value.replaced({product(dtype): total}), [*epilogue.inputs, *splits])


def _map_step(name: str, expression: TensorExpr, output: View, target: Target) -> Step:
    plan = plan_map(MapSpec(output.shape, expression), output, target)
    signature = Signature(name, _buffers(expression.inputs), [output.buffer], plan.workgroups, plan.threads)
    return replace(signature, overlaps_previous=target.early_launch), MapKernel(plan)


def _buffers(views: Sequence[View]) -> list[ir.Value]:
    return list(dict.fromkeys(view.buffer for view in views))
