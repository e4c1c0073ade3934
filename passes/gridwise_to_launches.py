"""gridwise-to-launches: splits each planned op into steps of one kernel each, with workspaces between them.

    %q = "rock.view"(%arg0) {...}
    %o = "rock.gridwise_attention"(%q, %k, %v) ({...}) {arch = "gfx942", tiling = {splits = 4, ...}}

becomes

    %lses, %parts = "rock.step"(%arg0, %k, %v) {kind = "attention", name = "f", grid = ..., work = {...}}
    %o = "rock.step"(%lses, %parts) {kind = "merge", name = "f_merge", grid = ..., work = {...}}

in a function @f. parameters.py has the names and the parameters' order.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from torch_mlir import ir

from rockgen.core.conditions import with_condition_apart
from rockgen.core.dtypes import F32
from rockgen.core.extents import Extent, Symbolic, largest, one_if_below, smallest, typical
from rockgen.core.listed_keys import slot_views, with_rows_apart
from rockgen.core.spec import AttentionSpec
from rockgen.dialect import StepOp
from rockgen.dialect.append_conversion import read_append
from rockgen.dialect.attributes import to_attribute
from rockgen.dialect.conversion import read_view, written_view
from rockgen.dialect.fused_maps import fused_maps, read_fused_spec
from rockgen.dialect.map_conversion import read_map
from rockgen.dialect.operations import BUNDLE, MAP_OPS, erase_with_bundles, find_ops, producer, rewrite_each
from rockgen.dialect.signature import derive, description, enclosing_function, extents_of, resolve
from rockgen.errors import Unsupported
from rockgen.passes.backward_launches import backward_steps
from rockgen.passes.gemm_launches import gemm_steps
from rockgen.passes.graph_options import planned_target, target_attributes
from rockgen.passes.kernel.attention import merge, slot_listing, sparse
from rockgen.passes.kernel.attention.epilogue import Destination
from rockgen.passes.kernel.isa.frame import Signature
from rockgen.passes.kernel.scheduler import work_listing
from rockgen.passes.kernel.scheduler.slot_merge import MergeSlots
from rockgen.passes.kernel.scheduler.work_list import WorkList
from rockgen.passes.kernel.schedules import append_kernel, scheduled_signature, tile_listing
from rockgen.passes.kernel.schedules.cooperative import SecondPass
from rockgen.passes.kernel.schedules.map_kernel import MapKernel
from rockgen.passes.kernel.schedules.prepared_cache import PrepareCache, PreparedCache
from rockgen.passes.linear_attention import LinearAttention
from rockgen.passes.parameters import KernelNames, arranged, whole_arguments
from rockgen.passes.planning.choose import second_pass_plan
from rockgen.passes.planning.kernel_plan import Plan
from rockgen.passes.planning.map_plan import in_two_passes, plan_map
from rockgen.passes.planning.preparation import prepared_keys
from rockgen.passes.planning.splits import long_splits, stretches
from rockgen.passes.planning.tile_kinds import TileKind, can_deal, tile_kinds
from rockgen.passes.steps import AttentionKernel, ClearCounter, read_plan, work_attributes
from rockgen.passes.targets import Target
from rockgen.passes.workspaces import (
    Workspace,
    block_table,
    partial_results,
    partial_tiles,
    prepared_cache,
    tile_counter,
    tile_lists,
    work_list,
    workspace,
)

PLANNED_OPS = (
    "rock.gridwise_attention",
    "rock.merge_splits",
    "rock.linear_attention",
    "rock.gemm",
    "rock.append_kv",
    "rock.attention_backward",
)
_ADDRESSING_OPS = ("rock.bound", "rock.view", "rock.place")


@dataclass(frozen=True)
class GridwiseToLaunches:
    def __call__(self, module: Any, pass_: Any) -> bool:
        """Returns whether it succeeded."""
        splitter = _Splitter(module)
        for names, lower in ((PLANNED_OPS, splitter.lower), (MAP_OPS, splitter.lower_map)):
            if not rewrite_each([op for op in find_ops(module, *names) if "arch" in op.attributes], pass_, lower):
                return False
        return rewrite_each(list(reversed(find_ops(module, *_ADDRESSING_OPS, "rock.size"))), pass_, _erase_folded)


def _erase_folded(op: Any) -> None:
    if not list(op.result.uses):
        erase_with_bundles(op)
    elif op.operation.name in _ADDRESSING_OPS and not find_ops(op.operation.parent, "rock.attention"):
        raise Unsupported("must stand directly before or after an attention, whose kernel then does its work")


class _Splitter:
    def __init__(self, module: Any) -> None:
        self._names = KernelNames(module)
        self._arguments: dict[str, list[ir.Value]] = {}  # By the kernel that takes them all.

    def lower(self, op: Any) -> None:
        name = self._names.stem(op, planned_target(op))
        maps = fused_maps(op) if op.has("fused") else []
        self._arguments[name] = whole_arguments(op, maps)
        kinds = self._lower_attention, self._lower_merge, self._lower_linear, self._lower_gemm, self._lower_append
        lowerings = dict(zip(PLANNED_OPS, (*kinds, self._lower_backward), strict=True))
        _replace(op, lowerings[op.operation.name](op, name), maps)

    def lower_map(self, op: Any) -> None:
        if not list(op.result.uses):  # A GEMM has taken over its work.
            erase_with_bundles(op)
            return
        target, (spec, output, old) = planned_target(op), read_map(op)
        name, values = self._names.stem(op, target, "_fused"), {output.buffer: old.buffer} if old else {}
        self._arguments[name] = [] if old else whole_arguments(op)
        for plan in in_two_passes(plan_map(spec, output, target), target, workspace):
            inputs = _in_argument_order(view.buffer for own in plan.spec.expressions for view in own.inputs)
            signature = Signature(
                name, inputs, [plan.output.buffer], plan.workgroups, plan.threads, plan.lds_bytes(target)
            )
            signature = replace(signature, overlaps_previous=target.early_launch)
            values = self._launch(op, target, signature, MapKernel(plan), values)
        _replace(op, values)

    def _lower_linear(self, op: Any, name: str) -> dict[Any, ir.Value]:
        linear = LinearAttention.read_from(op, planned_target(op))
        values: dict[Any, ir.Value] = {}
        for suffix, step in linear.steps("causal" in op.attributes):
            if isinstance(step, Plan):
                values |= self._launch_plan(op, step, f"{name}_{suffix}", values)
            else:
                inputs, outputs = ([operand.buffer for operand in side] for side in step.buffers)
                signature = Signature(f"{name}_{suffix}", inputs, outputs, step.workgroups, merge.THREADS)
                values |= self._launch(op, linear.target, signature, step, values)
        return {linear.output.buffer: values[linear.output.buffer]}

    def _lower_gemm(self, op: Any, name: str) -> dict[Any, ir.Value]:
        values: dict[Any, ir.Value] = {}
        for signature, work in gemm_steps(op, name):
            values |= self._launch(op, planned_target(op), signature, work, values)
        return {(output := written_view(op.output).buffer): values[output]}

    def _lower_backward(self, op: Any, name: str) -> dict[Any, ir.Value]:
        values: dict[Any, ir.Value] = {}
        for signature, work in backward_steps(op, name):
            values |= self._launch(op, planned_target(op), signature, work, values)
        return {buffer: value for buffer, value in values.items() if not isinstance(buffer, Workspace)}

    def _lower_append(self, op: Any, name: str) -> dict[Any, ir.Value]:
        target, kernel = planned_target(op), append_kernel.AppendKernel(spec := read_append(op))
        inputs, outputs = _in_argument_order(view.buffer for view in spec.inputs), list(op.results)
        signature = Signature(name, inputs, outputs, kernel.workgroups, append_kernel.THREADS)
        return self._launch(op, target, replace(signature, overlaps_previous=target.early_launch), kernel, {})

    def _lower_merge(self, op: Any, name: str) -> dict[Any, ir.Value]:
        parts = Destination(read_view(op.partial_output), read_view(op.partial_lse))
        lse = None if op.lse is None else written_view(op.lse).with_unit_axis(2)
        results = Destination(written_view(op.output).with_unit_axis(2), lse)
        merging = merge.Merge(parts, results, parts.output.shape[2])
        signature = Signature(f"{name}_merge", _buffers(parts), _buffers(results), merging.workgroups, merge.THREADS)
        return self._launch(op, planned_target(op), signature, merging, {})

    def _lower_attention(self, op: Any, name: str) -> dict[Any, ir.Value]:
        attention, produced = self._list_slots(op, read_fused_spec(op), name)
        attention = with_condition_apart(attention)
        plan = read_plan(attention, planned_target(op), op.attributes["tiling"], op.splits_at_launch)
        if plan.splits_at_launch is not None and not plan.merges:
            raise Unsupported("splitsAtLaunch needs a tiling with splits of the compiler's own")
        if "tileKinds" in op.attributes:
            return self._launch_kinds(op, plan, name, produced)
        if plan.attention.blocks is not None:
            plan, produced = self._index_blocks(op, plan, name)
        if plan.attention.condition is not None:
            plan, produced = self._list_tiles(op, plan, name, produced)
        if plan.attention.hidden is None:
            return self._launch_plan(op, plan, name, produced)
        return self._launch_both_passes(op, plan, name, produced)

    def _launch_kinds(self, op: Any, own: Plan, name: str, produced: dict[Any, ir.Value]) -> dict[Any, ir.Value]:
        """One kernel lists the work, one for each kind of tile does it, and one merges."""
        attention, target, kinds = own.attention, own.target, _read_kinds(op, own)
        results = Destination.of(attention)
        sizes = [(_named(op, "items", kind.items), _named(op, "slots", kind.slots)) for kind in kinds]
        lists: list[WorkList] = []
        for at, room in enumerate(sizes):
            others = (sum(items for items, _ in side) for side in (sizes[:at], sizes[at + 1 :]))
            lists.append(work_list(*room, *(one_if_below(items, 1) for items in others)))
        inputs = _in_argument_order(operand.buffer for operand in attention.inputs)
        tables = [listed.table.buffer for listed in lists]
        signature = Signature(f"{name}_work", inputs, tables, len(kinds), work_listing.THREADS, work_listing.LDS_BYTES)
        listing = work_listing.ListWork(tuple(kinds), tuple(lists), follows_slots=op.key_indices is not None)
        signature = replace(signature, overlaps_previous=listing.follows_slots and target.early_launch)
        produced |= self._launch(op, target, signature, listing, produced)
        partials = {}
        prepared = self._prepare(op, kinds[0].plan, name, produced, follows_list=not listing.follows_slots)
        for plan, listed in zip((kind.plan for kind in kinds), lists, strict=True):
            destination = results
            if listed.slots != 0:  # A short window leaves nothing to split.
                destination = partial_tiles(plan, listed.slots, results)
                partials[listed] = replace(destination, unsplit=None)
            stem = name if plan.tiling == own.tiling else f"{name}_rows{plan.tiling.block_m}"
            copy = prepared if listed is lists[0] else None
            signature = Signature(stem, inputs + _copy_of(copy), _buffers(destination), 0, plan.threads, plan.lds_bytes)
            kernel = AttentionKernel(plan, destination, work_list=listed, prepared=copy)
            produced |= self._launch(op, target, scheduled_signature(plan, signature, listed), kernel, produced)
        if partials:
            units, zeroes = target.compute_units, attention.zeroes_nan_rows
            merging = MergeSlots(tuple(partials), tuple(partials.values()), results, units, zeroes)
            inputs = [view.buffer for listed, partial in partials.items() for view in (listed.table, partial.output)]
            inputs += _in_argument_order(view.buffer for view in results.work_inputs)
            signature = Signature(f"{name}_merge", inputs, _buffers(results), merging.workgroups, merge.THREADS)
            produced |= self._launch(
                op, target, replace(signature, overlaps_previous=target.early_launch), merging, produced
            )
        return {view.buffer: produced[view.buffer] for view in attention.results}

    def _launch_both_passes(self, op: Any, plan: Plan, name: str, produced: dict[Any, ir.Value]) -> dict[Any, ir.Value]:
        """The usual kernels, and then one for the rows in which hidden keys count."""
        attention, target = plan.attention, plan.target
        assert attention.hidden is not None
        results = Destination.of(attention)
        visible_lse = workspace(F32, *attention.output.shape[:-1])
        produced = produced | self._launch_plan(
            op, plan, name, produced, replace(results, lse=visible_lse, lse_work=None)
        )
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
        return self._launch(op, target, signature, second_pass, produced)

    def _launch_plan(
        self, op: Any, plan: Plan, name: str, produced: dict[Any, ir.Value], results: Destination | None = None
    ) -> dict[Any, ir.Value]:
        attention = plan.attention
        results = results or Destination.of(attention)
        destination = partial_results(plan, results) if plan.merges else results
        inputs = _in_argument_order(operand.buffer for operand in replace(attention, hidden=None).inputs)
        produced = dict(produced)
        prepared = self._prepare(op, plan, name, produced)
        inputs += _copy_of(prepared)
        signature = Signature(name, inputs, _buffers(destination), plan.workgroups, plan.threads, plan.lds_bytes)
        # splitKV promises one kernel and no workspace.
        if counter := None if "splitKV" in op.attributes else tile_counter(plan):
            clearing = counter.clearing(f"{name}_counter")
            produced = produced | self._launch(op, plan.target, clearing, ClearCounter(counter), {})
        lists_keys = getattr(op, "key_indices", None) is not None  # A linear attention has no such operand.
        follows_slots = lists_keys and plan.target.early_launch and not (counter or prepared)
        kernel = AttentionKernel(plan, destination, counter, prepared=prepared, follows_slots=follows_slots)
        signature = replace(signature, overlaps_previous=follows_slots)
        produced = self._launch(op, plan.target, scheduled_signature(plan, signature, counter), kernel, produced)
        if not plan.merges:
            return produced
        merging = merge.Merge(
            destination, results, plan.splits, attention.zeroes_nan_rows, long_splits(plan), attention.omits_softmax
        )
        if destination.firsts:
            most, resident = largest(stretches(plan), 1), merge.WORKGROUPS_PER_UNIT * plan.target.compute_units
            large = plan.tiling.warpgroups and typical(plan.packed_rows) >= merge.LARGE_ROWS
            splits = smallest(plan.splits, most)
            merging = replace(merging, splits=splits, stretches=most, resident=resident, is_large=large)
        signature = Signature(
            f"{name}_merge",
            _buffers(replace(destination, unsplit=None))
            + _in_argument_order(view.buffer for view in results.work_inputs),
            _buffers(results),
            merging.workgroups * one_if_below(1, plan.splits),
            merge.THREADS,
            overlaps_previous=True,
        )
        return self._launch(op, plan.target, signature, merging, produced)

    def _prepare(
        self, op: Any, plan: Plan, name: str, produced: dict[Any, ir.Value], follows_list: bool = False
    ) -> PreparedCache | None:
        """Launches the kernel that copies a cache of bytes, where that may pay, and adds its result to `produced`."""
        if (room := prepared_keys(plan)) == 0:
            return None
        preparing = PrepareCache(plan, prepared_cache(plan, _named(op, "prepared_keys", room)))
        inputs = _in_argument_order(operand.buffer for operand in replace(plan.attention, hidden=None).inputs)
        signature = Signature(
            f"{name}_prepare", inputs, _copy_of(preparing.copy), preparing.workgroups, preparing.threads
        )
        produced |= self._launch(
            op, plan.target, replace(signature, overlaps_previous=follows_list), preparing, produced
        )
        return preparing.copy

    def _list_slots(self, op: Any, attention: AttentionSpec, name: str) -> tuple[AttentionSpec, dict[Any, ir.Value]]:
        """Launches the kernel that finds each row's listed keys, and returns the attention that reads its tables."""
        if attention.key_indices is None:
            return attention, {}
        slots, lasts = (Workspace.of(view.dtype, *view.shape) for view in slot_views(attention))
        listing = slot_listing.ListSlots(attention, *slot_views(attention, (slots, lasts)))
        inputs = _in_argument_order(operand.buffer for operand in attention.inputs)
        sizes = listing.workgroups, slot_listing.THREADS, slot_listing.LDS_BYTES
        produced = self._launch(
            op, planned_target(op), Signature(f"{name}_slots", inputs, [slots, lasts], *sizes), listing, {}
        )
        return with_rows_apart(attention, (slots, lasts)), produced

    def _index_blocks(self, op: Any, plan: Plan, name: str) -> tuple[Plan, dict[Any, ir.Value]]:
        """Launches the kernel that lists the present blocks, and returns the plan that reads its table."""
        assert plan.attention.blocks is not None
        table = block_table(plan.attention, plan.attention.blocks)
        blocks = replace(plan.attention.blocks, table=table)
        indexing = sparse.IndexBlocks(blocks)
        inputs = _in_argument_order(operand.buffer for operand in blocks.given)
        signature = Signature(f"{name}_blocks", inputs, [table.buffer], indexing.workgroups, plan.target.wave_size)
        produced = self._launch(op, plan.target, signature, indexing, {})
        return replace(plan, attention=replace(plan.attention, blocks=blocks)), produced

    def _list_tiles(
        self, op: Any, plan: Plan, name: str, produced: dict[Any, ir.Value]
    ) -> tuple[Plan, dict[Any, ir.Value]]:
        """Likewise for the key tiles that the condition leaves."""
        inputs = _in_argument_order(operand.buffer for operand in replace(plan.attention, hidden=None).inputs)
        plan = replace(plan, attention=replace(plan.attention, tile_lists=tile_lists(plan)))
        listing = tile_listing.ListTiles(plan)
        outputs, threads = [listing.table.buffer], tile_listing.THREADS
        signature = Signature(f"{name}_tiles", inputs, outputs, listing.workgroups, threads, listing.lds_bytes)
        return plan, produced | self._launch(op, plan.target, signature, listing, produced)

    def _launch(
        self, op: Any, target: Target, signature: Signature, work: Any, values: dict[Any, ir.Value]
    ) -> dict[Any, ir.Value]:
        """Adds a step. `values` holds what earlier steps wrote; returns what this one writes."""
        signature = arranged(op, signature, self._arguments.pop(signature.name, []), values)
        grid = [signature.workgroups, 1, 1]
        updated = [values[buffer] for buffer in signature.outputs if buffer in values]
        fresh = [buffer for buffer in signature.outputs if buffer not in values]
        sizes = [buffer.size for buffer in fresh if isinstance(buffer, Workspace) and buffer.size]
        if any(map(_is_dynamic_intermediate, signature.outputs)):
            sizes = [_element_count(buffer) for buffer in fresh]
        attributes = {
            "name": self._names.claim(op, signature.name),
            "grid": grid if isinstance(signature.workgroups, Symbolic) else ir.DenseI64ArrayAttr.get(grid),
            "block": ir.DenseI64ArrayAttr.get([signature.threads, 1, 1]),
            "workspaceSizes": sizes or None,
            "updates": len(updated) or None,
            "ldsBytes": signature.lds_bytes or None,
            "tensorMaps": list(signature.tensor_maps) or None,
            "overlapsPrevious": signature.overlaps_previous,
            **target_attributes(target),
            **work_attributes(work, [*signature.inputs, *signature.outputs]),
        }
        with ir.InsertionPoint(op):
            operands = [values.get(buffer, buffer) for buffer in signature.inputs]
            step = StepOp.build(operands + updated, [buffer.type for buffer in signature.outputs], attributes)
        return dict(zip(signature.outputs, step.outputs, strict=True))


def _read_kinds(op: Any, own: Plan) -> list[TileKind]:
    tilings = list(op.attributes["tileKinds"])
    plans = [read_plan(own.attention, own.target, tiling, None) for tiling in tilings]
    if not can_deal(own.attention) or any(plan.tiling.splits > 1 for plan in plans):
        raise Unsupported("tileKinds needs dynamic packed rows or batch size, no fixed splits and no mask in the score")
    limits = [limit.value for limit in op.attributes.get("kindRows", ())]
    return tile_kinds(plans, limits, tilings.index(op.attributes["tiling"]))


def _named(op: Any, stem: str, extent: Extent) -> Extent:
    """A launch evaluates it once, however many sizes follow from it."""
    if not isinstance(extent, Symbolic):
        return extent
    function = enclosing_function(op.output)
    return resolve(derive(function, stem, to_attribute(extent)), function)


def _is_dynamic_intermediate(buffer: Any) -> bool:
    """Such as one attention's result that the next reads. No signature has its size."""
    return isinstance(buffer, ir.Value) and not buffer.type.has_static_shape and "shape" not in description(buffer)


def _element_count(buffer: Any) -> Extent:
    if isinstance(buffer, Workspace):
        return buffer.size or prod(buffer.type.shape)
    return prod(extents_of(buffer))


def _buffers(destination: Destination) -> list[Any]:
    own = [operand.buffer for operand in (destination.shares, destination.lse, destination.output) if operand]
    return list(dict.fromkeys(own)) + (_buffers(destination.unsplit) if destination.unsplit else [])


def _copy_of(prepared: PreparedCache | None) -> list[Any]:
    return [prepared.values.buffer] if prepared else []


def _in_argument_order(buffers: Iterable[ir.Value]) -> list[ir.Value]:
    """Each buffer once: the function's arguments in their order, then the others."""

    def position(buffer: ir.Value) -> float:
        return buffer.arg_number if isinstance(buffer, ir.BlockArgument) else float("inf")

    return sorted(dict.fromkeys(buffers), key=position)


def _replace(op: Any, produced: dict[Any, ir.Value], maps: Sequence[Any] = ()) -> None:
    """`maps` are those before and after it whose work its kernels do."""
    before = [fused for fused in maps if fused.operation.is_before_in_block(op)]
    after = [fused for fused in maps if fused not in before]
    for buffer, value in produced.items():
        buffer.replace_all_uses_with(value)
        if buffer.owner not in (op, *after) and not producer(buffer, BUNDLE):
            buffer.owner.erase()
    for replaced in (*after, op, *before):
        erase_with_bundles(replaced)
