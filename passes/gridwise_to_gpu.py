"""gridwise-to-gpu: emits each attention's kernels, and leaves launches in its place.

    %q = "rock.view"(%arg0) {...}
    %o = "rock.gridwise_attention"(%q, %k, %v) ({...}) {arch = "gfx942", tiling = {...}}

becomes

    %o = "rock.launch"(%arg0, %k, %v) {kernel = @rock_kernels::@f, grid = ..., block = ...}
    gpu.module @rock_kernels attributes {rock.arch = "gfx942"} { gpu.func @f(...) kernel {...} }

in a function @f. parameters.py has the names and the parameters' order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from torch_mlir import ir

from rockgen.core.dtypes import F32
from rockgen.core.extents import Symbolic, one_if_below
from rockgen.dialect import LaunchOp
from rockgen.dialect.attributes import to_attribute
from rockgen.dialect.bundles import is_bundle
from rockgen.dialect.conversion import read_spec, read_view, written_view
from rockgen.errors import Unsupported
from rockgen.passes.diagnostics import find_ops, rewrite_each
from rockgen.passes.kernel.attention import merge, sparse
from rockgen.passes.kernel.attention.epilogue import Destination
from rockgen.passes.kernel.ir.values import create
from rockgen.passes.kernel.isa.frame import Frame, Signature, kernel_frame
from rockgen.passes.kernel.scheduler.tile_scheduler import TileCounter
from rockgen.passes.kernel.schedules import schedule
from rockgen.passes.kernel.schedules.second_pass import SecondPass
from rockgen.passes.linear import LinearAttention
from rockgen.passes.parameters import KernelNames, arranged, whole_arguments
from rockgen.passes.planning.choose import checked_plan, second_pass_plan
from rockgen.passes.planning.kernel_plan import Plan
from rockgen.passes.planning.tiling import Tiling
from rockgen.passes.targets import Target, UnknownTarget, lookup
from rockgen.passes.workspaces import Workspace, block_table, partial_results, workspace

KERNEL_MODULE = "rock_kernels"
PLANNED_OPS = ("rock.gridwise_attention", "rock.merge_splits", "rock.linear_attention")
_ADDRESSING_OPS = ("rock.bound", "rock.view", "rock.place")


@dataclass(frozen=True)
class GridwiseToGpu:
    def __call__(self, module: Any, pass_: Any) -> None:
        lowering = _Lowering(module)
        if rewrite_each(
            [op for op in find_ops(module, *PLANNED_OPS) if "arch" in op.attributes], pass_, lowering.lower
        ):
            rewrite_each(list(reversed(find_ops(module, *_ADDRESSING_OPS))), pass_, _erase_folded)
            for unused in [constant for constant in lowering.constants if not list(constant.uses)]:
                unused.owner.erase()


def _erase_folded(op: Any) -> None:
    if not list(op.result.uses):
        _erase(op)
    elif not find_ops(op.operation.parent, "rock.attention"):
        raise Unsupported("must stand directly before or after an attention, whose kernel then does its work")


class _Lowering:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._kernel_modules: dict[str, ir.Operation] = {}
        self._names = KernelNames(module)
        self._arguments: dict[str, list[ir.Value]] = {}  # By the kernel that takes them all.
        self.constants: dict[ir.Value, bytes] = {}

    def lower(self, op: Any) -> None:
        name = self._names.stem(op, _target(op))
        self._arguments[name] = whole_arguments(op)
        lowerings = dict(zip(PLANNED_OPS, (self._lower_attention, self._lower_merge, self._lower_linear), strict=True))
        _replace(op, lowerings[op.operation.name](op, name))

    def _lower_linear(self, op: Any, name: str) -> dict[Any, ir.Value]:
        linear = LinearAttention.read_from(op, _target(op))
        values: dict[Any, ir.Value] = {}
        for suffix, step in linear.steps("causal" in op.attributes):
            if isinstance(step, Plan):
                values |= self._launch_plan(op, step, f"{name}_{suffix}", values)
            else:
                inputs, outputs = ([operand.buffer for operand in side] for side in step.buffers)
                signature = Signature(f"{name}_{suffix}", inputs, outputs, step.workgroups, merge.THREADS)
                values |= self._launch(op, linear.target, signature, step.emit, values)
        return {linear.output.buffer: values[linear.output.buffer]}

    def _lower_merge(self, op: Any, name: str) -> dict[Any, ir.Value]:
        parts = Destination(read_view(op.partial_output), read_view(op.partial_lse))
        lse = None if op.lse is None else written_view(op.lse).with_unit_axis(2)
        results = Destination(written_view(op.output).with_unit_axis(2), lse)
        merging = merge.Merge(parts, results, parts.output.shape[2])
        signature = Signature(f"{name}_merge", _buffers(parts), _buffers(results), merging.workgroups, merge.THREADS)
        return self._launch(op, _target(op), signature, merging.emit, {})

    def _lower_attention(self, op: Any, name: str) -> dict[Any, ir.Value]:
        plan = _read_plan(op)
        produced: dict[Any, ir.Value] = {}
        if plan.attention.blocks is not None:
            plan, produced = self._index_blocks(op, plan, name)
        if plan.attention.hidden is None:
            return self._launch_plan(op, plan, name, produced)
        return self._launch_both_passes(op, plan, name, produced)

    def _launch_both_passes(self, op: Any, plan: Plan, name: str, produced: dict[Any, ir.Value]) -> dict[Any, ir.Value]:
        """The usual kernels, and then one for the rows in which hidden keys count."""
        attention, target = plan.attention, plan.target
        assert attention.hidden is not None
        results = Destination(attention.output, attention.lse)
        visible_lse = workspace(F32, *attention.output.shape[:-1])
        produced = self._launch_plan(op, plan, name, produced, Destination(attention.output, visible_lse))
        plan = second_pass_plan(attention, target)
        signature = Signature(
            f"{name}_hidden",
            _in_argument_order(operand.buffer for operand in (*plan.attention.inputs, visible_lse)),
            [operand.buffer for operand in (results.lse, results.output) if operand],  # What it updates comes last.
            plan.workgroups,
            plan.threads,
            plan.lds_bytes,
            overlaps_previous=target.early_launch,
        )
        second_pass = SecondPass(plan, attention.hidden.highest_score, visible_lse, results)
        return self._launch(op, target, signature, second_pass.emit, produced)

    def _launch_plan(
        self, op: Any, plan: Plan, name: str, produced: dict[Any, ir.Value], results: Destination | None = None
    ) -> dict[Any, ir.Value]:
        attention = plan.attention
        results = results or Destination(attention.output, attention.lse)
        destination = partial_results(plan, results) if plan.merges else results
        inputs = _in_argument_order(operand.buffer for operand in attention.inputs)
        signature = Signature(name, inputs, _buffers(destination), plan.workgroups, plan.threads, plan.lds_bytes)
        # splitKV promises one kernel and no workspace.
        if counter := None if "splitKV" in op.attributes else TileCounter.of(plan):
            clearing = counter.clearing(f"{name}_counter")
            produced = produced | self._launch(op, plan.target, clearing, counter.emit_clearing, {})
        produced = self._launch(op, plan.target, *schedule(plan, destination, signature, counter), produced)
        if not plan.merges:
            return produced
        merging = merge.Merge(destination, results, plan.splits, attention.zeroes_nan_rows)
        signature = Signature(
            f"{name}_merge",
            _buffers(replace(destination, unsplit=None)),
            _buffers(results),
            merging.workgroups * one_if_below(1, plan.splits),
            merge.THREADS,
            overlaps_previous=True,
        )
        return self._launch(op, plan.target, signature, merging.emit, produced)

    def _index_blocks(self, op: Any, plan: Plan, name: str) -> tuple[Plan, dict[Any, ir.Value]]:
        """Launches the kernel that lists the present blocks, and returns the plan that reads its table."""
        assert plan.attention.blocks is not None
        table = block_table(plan.attention, plan.attention.blocks)
        blocks = replace(plan.attention.blocks, table=table)
        indexing = sparse.IndexBlocks(blocks)
        inputs = _in_argument_order(operand.buffer for operand in blocks.given)
        signature = Signature(f"{name}_blocks", inputs, [table.buffer], indexing.workgroups, plan.target.wave_size)
        produced = self._launch(op, plan.target, signature, indexing.emit, {})
        return replace(plan, attention=replace(plan.attention, blocks=blocks)), produced

    def _launch(
        self, op: Any, target: Target, signature: Signature, emit: Callable[[Frame], None], values: dict[Any, ir.Value]
    ) -> dict[Any, ir.Value]:
        """Emits a kernel and its launch. `values` holds what earlier launches wrote; returns what it writes."""
        module = self._kernel_module(target)
        signature = arranged(op, signature, self._arguments.pop(signature.name, []), values)
        signature = replace(signature, name=self._names.claim(op, signature.name))
        self.constants |= signature.constants
        with ir.InsertionPoint(module.regions[0].blocks[0]), kernel_frame(target, signature) as frame:
            emit(frame)
        grid = [signature.workgroups, 1, 1]
        updated = [values[buffer] for buffer in signature.outputs if buffer in values]
        sizes = [buffer.size for buffer in signature.outputs if isinstance(buffer, Workspace) and buffer.size]
        attributes = {
            "kernel": ir.SymbolRefAttr.get([module.attributes["sym_name"].value, signature.name]),
            "grid": grid if isinstance(signature.workgroups, Symbolic) else ir.DenseI64ArrayAttr.get(grid),
            "block": ir.DenseI64ArrayAttr.get([signature.threads, 1, 1]),
            "scalars": [(dtype.name, number) for number, dtype in frame.scalars] or None,
            "workspaceSizes": sizes or None,
            "updates": len(updated) or None,
            "dynamicLdsBytes": (target.dynamic_lds and signature.lds_bytes) or None,
            "tensorMaps": list(signature.tensor_maps) or None,
            "overlapsPrevious": signature.overlaps_previous and target.early_launch,
        }
        with ir.InsertionPoint(op):
            operands = [values.get(buffer, buffer) for buffer in signature.inputs]
            launch = LaunchOp.build(operands + updated, [buffer.type for buffer in signature.outputs], attributes)
        return dict(zip(signature.outputs, launch.results, strict=True))

    def _kernel_module(self, target: Target) -> ir.Operation:
        """One per target, so that all kernels are compiled and linked together."""
        if target.name not in self._kernel_modules:
            symbols = ir.SymbolTable(self._module)
            names = (KERNEL_MODULE + (f"_{number}" if number else "") for number in count())
            name = next(name for name in names if name not in symbols)
            attributes = {"sym_name": to_attribute(name), "rock.arch": to_attribute(target.name)}
            with ir.InsertionPoint(self._module.regions[0].blocks[0]):
                module = create("gpu.module", attributes=attributes, regions=1)
            module.regions[0].blocks.append()
            self._module.attributes["gpu.container_module"] = ir.UnitAttr.get()
            self._kernel_modules[target.name] = module
        return self._kernel_modules[target.name]


def _target(op: Any) -> Target:
    try:
        target = lookup(op.attributes["arch"].value)
    except UnknownTarget as unknown:
        raise Unsupported(str(unknown)) from None
    fields = {"chiplets": "numChiplets", "compute_units": "numCU"}
    return replace(
        target, **{field: op.attributes[name].value for field, name in fields.items() if name in op.attributes}
    )


def _read_plan(op: Any) -> Plan:
    choices = {
        choice.name: isinstance(choice.attr, ir.UnitAttr) or getattr(choice.attr, "value", choice.attr)
        for choice in op.attributes["tiling"]
    }
    target, attention = _target(op), read_spec(op)
    plan = checked_plan(attention.typical(), target, Tiling.from_choices(choices))
    if op.splits_at_launch is not None and not plan.merges:
        raise Unsupported("splitsAtLaunch needs a tiling with splits of the compiler's own")
    return replace(plan, attention=attention, splits_at_launch=op.splits_at_launch)


def _buffers(destination: Destination) -> list[Any]:
    own = [operand.buffer for operand in (destination.shares, destination.lse, destination.output) if operand]
    return list(dict.fromkeys(own)) + (_buffers(destination.unsplit) if destination.unsplit else [])


def _in_argument_order(buffers: Iterable[ir.Value]) -> list[ir.Value]:
    """Each buffer once: the function's arguments in their order, then the others."""

    def position(buffer: ir.Value) -> float:
        return buffer.arg_number if isinstance(buffer, ir.BlockArgument) else float("inf")

    return sorted(dict.fromkeys(buffers), key=position)


def _replace(op: Any, produced: dict[Any, ir.Value]) -> None:
    for buffer, value in produced.items():
        buffer.replace_all_uses_with(value)
        if buffer.owner != op:
            buffer.owner.erase()
    _erase(op)


def _erase(op: Any) -> None:
    bundles = [operand for operand in op.operands if is_bundle(operand)]
    op.erase()
    for value in bundles:
        if not list(value.uses):
            value.owner.erase()
