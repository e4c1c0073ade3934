"""The kinds of kernel that a rock.step may stand for, and their records as its `work` attribute.

A record is a dictionary of the fields that differ from their defaults. A view in it numbers its buffer among the
step's parameters, and an expression lists its nodes as [op, type, earlier nodes, value].
"""

from __future__ import annotations

from dataclasses import MISSING, dataclass, fields, is_dataclass, replace
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

from torch_mlir import ir

from rockgen.core.dtypes import DTYPES, DType
from rockgen.core.expr import Expr
from rockgen.core.extents import Extent, Symbolic, evaluate, plain
from rockgen.core.masks import attribute_name
from rockgen.core.spec import AttentionSpec
from rockgen.core.views import VECTOR_BYTES, Layout, Mode, View
from rockgen.dialect import signature
from rockgen.dialect.attributes import InvalidOp, to_attribute
from rockgen.errors import Unsupported
from rockgen.passes.kernel.attention import merge, slot_listing, sparse
from rockgen.passes.kernel.attention.chunk_scan import ChunkScan, FeatureMap, SpreadNans
from rockgen.passes.kernel.attention.epilogue import Destination
from rockgen.passes.kernel.backward.cooperative_loop import GradientKernel
from rockgen.passes.kernel.backward.exact_sums import RoundSums
from rockgen.passes.kernel.backward.lost_sums import LostSums
from rockgen.passes.kernel.backward.query_sums import RoundQuerySums
from rockgen.passes.kernel.backward.row_balance import RowBalance
from rockgen.passes.kernel.backward.row_terms import RowTermsKernel
from rockgen.passes.kernel.backward.walk_listing import ListWalks
from rockgen.passes.kernel.backward.warpgroup_kernels import WarpgroupGradients
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.matmul.gemm_kernel import GemmKernel
from rockgen.passes.kernel.scheduler.slot_merge import MergeSlots
from rockgen.passes.kernel.scheduler.tile_scheduler import TileCounter
from rockgen.passes.kernel.scheduler.work_list import WorkList
from rockgen.passes.kernel.scheduler.work_listing import ListWork
from rockgen.passes.kernel.schedules import emit_attention
from rockgen.passes.kernel.schedules.append_kernel import AppendKernel
from rockgen.passes.kernel.schedules.cooperative import SecondPass
from rockgen.passes.kernel.schedules.map_kernel import MapKernel
from rockgen.passes.kernel.schedules.prepared_cache import PrepareCache, PreparedCache
from rockgen.passes.kernel.schedules.tile_listing import ListTiles
from rockgen.passes.planning.choose import checked_plan
from rockgen.passes.planning.kernel_plan import Plan
from rockgen.passes.planning.tiling import Choices, Tiling
from rockgen.passes.targets import Target


@dataclass(frozen=True)
class AttentionKernel:
    plan: Plan
    destination: Destination
    counter: TileCounter | None = None
    work_list: WorkList | None = None
    prepared: PreparedCache | None = None
    follows_slots: bool = False  # It starts while the kernel that finds the listed keys still runs.

    def emit(self, frame: Frame) -> None:
        if self.follows_slots:
            frame.isa.wait_for_previous_kernel()
        emit_attention(frame, self.plan, self.destination, self.work_list or self.counter, self.prepared)


@dataclass(frozen=True)
class ClearCounter:
    counter: TileCounter

    def emit(self, frame: Frame) -> None:
        self.counter.emit_clearing(frame)


KINDS: dict[str, type] = {
    "block_index": sparse.IndexBlocks,
    "slot_list": slot_listing.ListSlots,
    "counter": ClearCounter,
    "prepare": PrepareCache,
    "attention": AttentionKernel,
    "merge": merge.Merge,
    "work_list": ListWork,
    "slot_merge": MergeSlots,
    "hidden_keys": SecondPass,
    "tile_list": ListTiles,
    "feature_map": FeatureMap,
    "chunk_scan": ChunkScan,
    "spread_nans": SpreadNans,
    "gradient": GradientKernel,
    "append": AppendKernel,
    "map": MapKernel,
    "gemm": GemmKernel,
    "row_terms": RowTermsKernel,
    "lost_sums": LostSums,
    "row_balance": RowBalance,
    "warpgroup_gradients": WarpgroupGradients,
    "query_sums": RoundQuerySums,
    "walk_list": ListWalks,
    "round_sums": RoundSums,
}
_field_types = cache(get_type_hints)


def work_attributes(work: Any, parameters: list[Any]) -> dict[str, Any]:
    (kind,) = (kind for kind, record in KINDS.items() if type(work) is record)
    return {"kind": kind, "work": _written(work, {buffer: number for number, buffer in enumerate(parameters)})}


def _written(value: Any, numbers: dict[Any, int]) -> ir.Attribute:
    match value:
        case View(buffer=buffer, layout=layout):
            sizes, strides = (
                [[getattr(mode, name) for mode in axis] for axis in layout.axes] for name in ("size", "stride")
            )
            unusual = {"offset": layout.offset or None, "alignment": value.alignment % VECTOR_BYTES or None}
            value = {"buffer": numbers.get(buffer), "type": value.dtype, "sizes": sizes, "strides": strides, **unusual}
        case Plan():
            value = {
                "attention": value.attention,
                "tiling": value.tiling.to_choices(),
                "splitsAtLaunch": value.splits_at_launch,
            }
        case Choices():
            return to_attribute(value.to_choices())
        case Symbolic():
            value = plain(value)
        case Expr():
            nodes = list(value.nodes())
            places = {id(node): place for place, node in enumerate(nodes)}
            value = {
                "nodes": [[node.op, node.dtype, [places[id(arg)] for arg in node.args], node.value] for node in nodes]
            }
        case DType():
            value = ir.Type.parse(value.name)
        case _ if is_dataclass(value):
            given = ((field, getattr(value, field.name)) for field in fields(value))
            value = {attribute_name(field.name): item for field, item in given if item != field.default}
    match value:
        case dict():
            return to_attribute({name: _written(item, numbers) for name, item in value.items() if item is not None})
        case list() | tuple():
            return to_attribute([_written(item, numbers) for item in value if item is not None])
        case bool():
            return ir.BoolAttr.get(value)
        case int():
            return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    return to_attribute(value)


def read_work(step: Any, parameters: list[ir.Value], target: Target) -> Any:
    """The record, whose `emit` writes the kernel's body."""
    if (kind := step.attributes["kind"].value) not in KINDS:
        raise Unsupported(f"has the unknown kind '{kind}'; the kinds are {', '.join(KINDS)}")
    try:
        return _Reader(step, parameters, target).read(step.attributes["work"], KINDS[kind])
    except (InvalidOp, LookupError, TypeError, ValueError, AttributeError) as error:
        raise Unsupported(f"has work that does not describe a kernel of kind '{kind}': {error}") from None


class _Reader:
    def __init__(self, step: Any, parameters: list[ir.Value], target: Target) -> None:
        self._parameters, self._target = parameters, target
        self._symbols = signature.symbols(signature.enclosing_function(step.results[0]))

    def read(self, attribute: ir.Attribute, hint: Any = Any) -> Any:
        if isinstance(attribute, ir.TypeAttr):
            return DTYPES[str(attribute.value)]
        if isinstance(hint, type) and issubclass(hint, Choices):
            return hint.from_choices(read_choices(attribute))
        if get_origin(hint) is tuple:
            return tuple(self.read(item, get_args(hint)[0]) for item in attribute)
        if hint is str:
            return attribute.value
        if not isinstance(attribute, ir.DictAttr):
            return evaluate(signature.plain(attribute), self._symbols)
        given = {item.name: item.attr for item in attribute}
        if "nodes" in given:
            return _expression(given["nodes"])
        if "sizes" in given:
            return self._view(given)
        (record,) = filter(is_dataclass, get_args(hint) or [hint])
        return self._plan(given) if record is Plan else self._record(record, given)

    def _record(self, record: Any, given: dict[str, ir.Attribute]) -> Any:
        values = {}
        for field in fields(record):
            hint = _field_types(record)[field.name]
            if (name := attribute_name(field.name)) in given:
                values[field.name] = self.read(given.pop(name), hint)
            elif field.default is MISSING and type(None) in get_args(hint):
                values[field.name] = None
        return record(**values, **given)  # Refuses a field that is missing or unknown.

    def _view(self, given: dict[str, ir.Attribute]) -> View:
        sizes, strides = ([list(map(self.read, axis)) for axis in given.pop(name)] for name in ("sizes", "strides"))
        axes = tuple(tuple(map(Mode, *pair)) for pair in zip(sizes, strides, strict=True))
        rest = {name: self.read(attribute) for name, attribute in given.items()}
        # A view that the kernel needs only for its shape has no buffer.
        buffer = self._parameters[rest["buffer"]] if "buffer" in rest else None
        return View(buffer, rest["type"], Layout(axes, rest.get("offset", 0)), rest.get("alignment", VECTOR_BYTES))

    def _plan(self, given: dict[str, ir.Attribute]) -> Plan:
        splits = self.read(given["splitsAtLaunch"]) if "splitsAtLaunch" in given else None
        return read_plan(self.read(given["attention"], AttentionSpec), self._target, given["tiling"], splits)


def _expression(listed: ir.Attribute) -> Expr:
    nodes: list[Expr] = []
    for op, type_, args, *value in signature.plain(listed):
        nodes.append(Expr(op, DTYPES[str(type_)], *(nodes[place] for place in args), value=next(iter(value), None)))
    return nodes[-1]


def read_choices(tiling: ir.Attribute) -> dict[str, Any]:
    return {choice.name: isinstance(choice.attr, ir.UnitAttr) or signature.plain(choice.attr) for choice in tiling}


def read_plan(attention: AttentionSpec, target: Target, tiling: ir.Attribute, splits_at_launch: Extent | None) -> Plan:
    plan = checked_plan(attention.typical(), target, Tiling.from_choices(read_choices(tiling)))
    return replace(plan, attention=attention, splits_at_launch=splits_at_launch)
