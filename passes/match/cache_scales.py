"""Gives an attention the bytes and the scales of a K or V that the graph dequantises, through any block table."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import arith

from rockgen.core.dtypes import DTYPES, F32, FLOAT_TYPES, QUANTISED_TYPES, DType
from rockgen.core.extents import typical
from rockgen.core.polynomials import Undecided, as_extent
from rockgen.core.spec import HEAD_DIM, AttentionSpec
from rockgen.core.views import View
from rockgen.dialect.attributes import set_attributes
from rockgen.dialect.conversion import read_spec, view_value
from rockgen.dialect.formats import with_operands
from rockgen.passes.match.evaluate import MAX_NESTING, Evaluator, elementwise_inputs
from rockgen.passes.match.graph_ops import Element, broadcast_position
from rockgen.passes.match.index import Axis, Index, is_static
from rockgen.passes.match.matcher import layout_along, split_by_use
from rockgen.passes.match.operand_views import attentions_of, distinct_heads, element_of
from rockgen.passes.match.pages import Pages
from rockgen.passes.match.partition import Partition
from rockgen.passes.match.products import Operand, trace_operand
from rockgen.passes.targets.target import WARPGROUP_MIN_ROWS

_SCALES = {"keys": "key_scale", "values": "value_scale"}


@dataclass(frozen=True)
class _Cache:
    """K or V as it is stored, times its scale."""

    stored: Operand
    scale: Operand | float | None = None
    types: frozenset[DType] = frozenset()  # Of the floats that hold it on its way to the product.


def take_cache_scales(block: ir.Block) -> None:
    casts = (op for op in block.operations if op.operation.name == "tosa.cast")
    if not any(DTYPES.get(str(op.operands[0].type.element_type)) in QUANTISED_TYPES for op in casts):
        return
    partition, evaluate = Partition(block), Evaluator()
    for op in attentions_of(block):
        has_own = op.key_scale or op.value_scale or op.has("headDimV") or op.has("omitsSoftmax")
        if not has_own and isinstance(op.queries.type.element_type, ir.FloatType):
            may_page = op.block_table is None and op.cu_seqlens_k is None
            with op.location, suppress(Undecided):
                any(_take(op, partition, evaluate, paged) for paged in ((True, False) if may_page else (False,)))


def _take(op: Any, partition: Partition, evaluate: Evaluator, paged: bool) -> bool:
    spec, caches = read_spec(op), {}
    for name in _SCALES:
        if (found := element_of(getattr(spec, name), partition.graph)) is None:
            return False
        plain = trace_operand(evaluate, found[0], paged=paged)
        if (cache := _dequantised(evaluate, found[0], paged) or (_Cache(plain) if plain else None)) is None:
            return False
        # What is computed on the way, as four bits are unpacked, would take a kernel. A map takes none.
        if not all(map(partial(_is_there, partition), (cache.stored, cache.scale))) and cache.types:
            return False
        caches[name] = cache, found[1]
    (keys, (batch, _, key, _)), (values, _) = caches.values()
    pages = keys.stored.pages
    if not (keys.types or values.types) or values.stored.pages != pages or paged != bool(pages):
        return False
    views: dict[str, View | float | None] = {}
    leading, in_pages = batch, {}
    if pages:
        leading, (slot, page) = pages.pool, split_by_use(key, pages.entry.index)
        in_pages, key = {key: page.index * slot.extent + slot.index}, slot
        views["block_table"] = _view(Operand(pages.entry.tensor, pages.entry.index), in_pages, [batch, page])
    for name, (cache, (_, head, _, column)) in caches.items():
        views |= _views_of(name, cache, in_pages, [leading, head, key, column])
    if None in views.values() or (pages and not is_static([key])) or not _suits(spec, views, keys):
        return False
    with ir.InsertionPoint(op):
        operands = {name: _value(view) for name, view in views.items()}
    weights = _weight_type(spec, views) if values.types else None
    set_attributes(
        op, {"wrapsPages": pages and pages.wraps, "probabilityType": weights and ir.Type.parse(weights.name)}
    )
    with_operands(op, operands)
    return True


def _is_there(partition: Partition, operand: Operand | float | None) -> bool:
    return (
        not isinstance(operand, Operand)
        or partition.is_stored(operand.tensor)
        or not partition.is_varying(operand.tensor)
    )


def _dequantised(
    evaluate: Evaluator, element: Element, paged: bool, pages: Pages | None = None, may_scale: bool = True
) -> _Cache | None:
    """Back through views, casts, one factor and one block table, to a tensor of 8 bits."""
    best = None
    types: set[DType] = set()
    step: Element | None = element
    while step is not None and step[1].nesting <= MAX_NESTING:
        tensor, position = step
        if tensor.dtype in QUANTISED_TYPES and position.is_strided:
            best = _Cache(Operand(tensor, position, pages=pages), None, frozenset(types))
        types |= {tensor.dtype} & {*FLOAT_TYPES}
        inputs = elementwise_inputs(tensor) if tensor.dtype.bits > 8 else None
        if inputs and tensor.producer == "tosa.cast":
            step = (inputs[0], position) if tensor.dtype.is_float or not inputs[0].dtype.is_float else None
        elif inputs and tensor.producer == "tosa.mul" and tensor.dtype.is_float:
            elements = [(operand, broadcast_position(operand, tensor, position)) for operand in inputs]
            for data, factor in (elements, elements[::-1]):
                is_one = factor[0].is_constant and evaluate(*factor).constant == 1  # A broadcast.
                if (is_one or may_scale) and (
                    inner := _dequantised(evaluate, data, paged, pages, is_one and may_scale)
                ):
                    scale = inner.scale if is_one else _scale(evaluate, factor, inner.stored.pages, pages)
                    return _Cache(inner.stored, scale, inner.types | types) if is_one or scale is not None else None
            return None
        elif (step := evaluate.source_of(tensor, position)) is None and paged and pages is None:
            step, pages = evaluate.paged_source_of(tensor, position)
    return best


def _scale(evaluate: Evaluator, factor: Element, of_data: Pages | None, passed: Pages | None) -> Operand | float | None:
    if (number := evaluate(*factor).constant) is not None:
        return float(number)
    scale = trace_operand(evaluate, factor, paged=of_data != passed)
    return scale if scale and scale.pages in (None, of_data) else None


def _views_of(
    name: str, cache: _Cache, in_pages: dict[Axis, Index], axes: list[Axis]
) -> dict[str, View | float | None]:
    """The operand and its scale. None stands for one that no view can express."""
    leading, head, key, column = axes
    scale = cache.scale if isinstance(cache.scale, Operand) else None
    positions = [own.position for own in (cache.stored, scale) if own]
    distinct, first_copy = distinct_heads(head, positions)
    indices = in_pages | {head: first_copy}
    views: dict[str, View | float | None] = {name: _view(cache.stored, indices, [leading, distinct, key, column])}
    if scale is not None:
        members, group = split_by_use(column, scale.position)
        indices |= {column: group.index * members.extent}
        groups = [group] * (group.extent > 1)
        views[_SCALES[name]] = _view(scale, indices, [leading, distinct, key, *groups], broadcast=True)
    elif isinstance(cache.scale, float):
        views[_SCALES[name]] = cache.scale
    return views


def _view(operand: Operand, indices: dict[Axis, Index], axes: list[Axis], broadcast: bool = False) -> View | None:
    position = operand.position.substitute(indices)
    if layout_along(position, axes) is None:
        return None
    layout = position.layout(axes, broadcast=broadcast).mapped(as_extent)
    return View(operand.tensor.value, operand.tensor.dtype, layout)


def _has_groups(scale: View | float | None) -> bool:
    return isinstance(scale, View) and len(scale.shape) > HEAD_DIM


def _suits(spec: AttentionSpec, views: dict[str, Any], keys: _Cache) -> bool:
    """Scales per group of columns apply before the product, so the graph must round there as the kernel will.

    They also cost Hopper its pipeline, so with many rows they are left to a map, about which the planner decides.
    """
    if _has_groups(views.get("key_scale")) and spec.queries.dtype not in {*keys.types, F32}:
        return False
    has_groups = any(_has_groups(views.get(name)) for name in _SCALES.values())
    return not has_groups or typical(spec.rows) * spec.heads // views["keys"].shape[1] < WARPGROUP_MIN_ROWS


def _weight_type(spec: AttentionSpec, views: dict[str, Any]) -> DType:
    """As for a V of floats: f32 where the graph multiplies in f32 and keeps the result so."""
    if spec.probability_dtype != F32 or spec.output.dtype == F32:
        return spec.probability_dtype
    return F32 if _has_groups(views.get("value_scale")) else spec.output.dtype


def _value(view: View | float | None) -> ir.Value:
    if isinstance(view, View):
        return view_value(view)
    attribute = ir.DenseElementsAttr.get(np.full([1] * 3, view, np.float32))
    return arith.constant(attribute.type, attribute)
