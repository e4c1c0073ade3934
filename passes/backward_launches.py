"""A planned backward pass as kernels: the terms of each row, the sinks' gradient, and its schedule's own kernels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch_mlir import ir

from rockgen.core.backward_spec import BackwardSpec
from rockgen.core.dtypes import F32
from rockgen.core.expr import Expr, load
from rockgen.core.extents import round_up
from rockgen.core.map_spec import REDUCE, MapSpec
from rockgen.core.spec import BATCH, ROW, parts_of
from rockgen.core.tensor_expr import TensorExpr
from rockgen.core.views import View
from rockgen.dialect.backward_conversion import read_backward
from rockgen.passes.graph_options import planned_target
from rockgen.passes.kernel.attention.sparse import IndexBlocks
from rockgen.passes.kernel.backward.clearing import THREADS, Clearing
from rockgen.passes.kernel.backward.kernel_launch import KernelLaunch
from rockgen.passes.kernel.backward.lost_sums import LostSums
from rockgen.passes.kernel.backward.main_kernels import main_kernels
from rockgen.passes.kernel.backward.row_terms import ROW_PADDING, RowTerms, RowTermsKernel
from rockgen.passes.kernel.isa.frame import Signature
from rockgen.passes.kernel.schedules.map_kernel import MapKernel
from rockgen.passes.planning.choose import unsplit_plan
from rockgen.passes.planning.gradient_plan import needs_balance
from rockgen.passes.planning.map_plan import in_two_passes, plan_map
from rockgen.passes.steps import read_choices
from rockgen.passes.targets import Target
from rockgen.passes.workspaces import Workspace, block_table, workspace


def backward_steps(op: Any, name: str) -> Iterator[tuple[Signature, Any]]:
    """Each with the record of its work."""
    spec = read_backward(op)
    operands, written = {view.buffer for view in spec.inputs}, set[Any]()
    for launch in _launches(spec, planned_target(op), read_choices(op.attributes["tiling"])):
        own = dict.fromkeys(view.buffer for view in (*launch.writes, *launch.adds_to))
        # A step lists first the workspaces that it sizes, and last what it updates.
        outputs = sorted(own, key=lambda buffer: (buffer in written, isinstance(buffer, ir.Value) or not buffer.size))
        readable = operands | {buffer for buffer in written if isinstance(buffer, Workspace)}
        used = dict.fromkeys(view.buffer for view in parts_of(launch.work, View))
        inputs = [buffer for buffer in used if buffer in readable and buffer not in own]
        maps = [tile.tensor_map([*inputs, *outputs].index(tile.operand.buffer)) for tile in launch.tma_tiles]
        grid = launch.workgroups, launch.threads, launch.lds_bytes
        yield Signature(f"{name}_{launch.suffix}", inputs, outputs, *grid, maps, launch.overlaps_previous), launch.work
        written.update(own)


def _launches(spec: BackwardSpec, target: Target, choices: dict[str, Any]) -> Iterator[KernelLaunch]:
    attention, is_balanced = spec.attention, needs_balance(spec)

    def per_row() -> View:
        return workspace(F32, *attention.queries.shape[:ROW], round_up(attention.rows, ROW_PADDING))

    terms = RowTerms(per_row(), per_row(), per_row() if attention.may_yield_fill or is_balanced else None)
    shares = spec.sink_gradient and per_row()
    main = list(main_kernels(spec, target, choices, terms, shares, workspace))
    sums = {gradient.view.buffer: gradient.view for gradient in spec.input_gradients}
    sums |= {view.buffer: view for launch in main for view in launch.adds_to}
    row_starts, key_starts = attention.cu_seqlens_q, attention.cu_seqlens_k
    packed = (spec.query_gradient, row_starts), (spec.key_gradient, key_starts), (spec.value_gradient, key_starts)
    clearings = (*map(Clearing, sums.values()), *(Clearing(view, starts) for view, starts in packed if starts))
    first = RowTermsKernel(spec, terms, shares, clearings)
    writes = [*parts_of((terms, shares), View), *(clearing.view for clearing in clearings)]
    yield KernelLaunch("rows", first, writes, first.workgroups, THREADS)
    if attention.may_yield_fill:
        yield from _lost_sums(spec, terms, shares, target)
    sinks = list(_sink_sums(shares, spec.sink_gradient, target)) if spec.sink_gradient and shares else []
    yield from main + sinks if is_balanced else sinks + main  # The balance corrects the shares.


def _sink_sums(shares: View, gradient: View, target: Target) -> Iterator[KernelLaunch]:
    """In a fixed order."""
    total = TensorExpr(Expr(REDUCE, F32, load(0, F32), value="addf"), (shares,))
    spec = MapSpec(shares.shape, total, columns=(BATCH, ROW), has_row_result=True)
    output = gradient.with_unit_axis(BATCH).with_unit_axis(ROW)
    for plan in in_two_passes(plan_map(spec, output, target), target, workspace):
        suffix = "sinks" if plan.output is output else "sink_parts"
        yield KernelLaunch(
            suffix, MapKernel(plan), [plan.output], plan.workgroups, plan.threads, plan.lds_bytes(target)
        )


def _lost_sums(spec: BackwardSpec, terms: RowTerms, shares: View | None, target: Target) -> Iterator[KernelLaunch]:
    assert terms.log_sum is not None
    attention = spec.attention
    plan = unsplit_plan(replace(attention, weight_factor=None), target)
    if (blocks := attention.blocks) is not None:
        indexing = IndexBlocks(blocks := replace(blocks, table=(table := block_table(attention, blocks))))
        yield KernelLaunch("sum_blocks", indexing, [table], indexing.workgroups, target.wave_size)
        plan = replace(plan, attention=replace(plan.attention, blocks=blocks))
    writes = [view for view in (terms.lse, terms.log_sum, shares) if view]
    kernel = LostSums(plan, terms, shares, spec.share)
    yield KernelLaunch("sums", kernel, writes, plan.workgroups, plan.threads, plan.lds_bytes)
