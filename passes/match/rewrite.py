"""Builds the rock ops for a recognised attention, and hands its results to their users."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from functools import cmp_to_key, reduce

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import arith, tosa

from rockgen.core.dtypes import I32, INT32_MAX, INT32_MIN
from rockgen.core.expr import INDICES, product
from rockgen.core.extents import largest, smallest
from rockgen.core.masks import BOUNDS, RULES, attribute_name
from rockgen.core.polynomials import Size, as_extent, highest, lowest, maximum, minimum
from rockgen.core.views import Layout, View
from rockgen.dialect import AttentionOp, BoundOp, LinearAttentionOp, SizeOp
from rockgen.dialect.attributes import set_attributes
from rockgen.dialect.conversion import dtype_of, placed_value, read_view, region_inputs, view_value, write_region
from rockgen.dialect.signature import declare_shape, tensor_type
from rockgen.passes.graph_options import inherit_perf_config
from rockgen.passes.match.arithmetic import Ranges, constant_array, limits
from rockgen.passes.match.axes import Space
from rockgen.passes.match.index import Axis, Index
from rockgen.passes.match.inequalities import MAX_FACTORS, Linear
from rockgen.passes.match.linear import LinearAttention
from rockgen.passes.match.matcher import Attention, Strided
from rockgen.passes.match.nodes import Node, const, index_value, operation, postorder
from rockgen.passes.match.products import Operand
from rockgen.passes.match.regions import tensor_expr, view_of
from rockgen.passes.match.simplify import apply, fits, rebuild, without_row_trace

_HALF = 2**32


def rewrite(attention: Attention) -> None:
    anchor = attention.anchor.op
    # Listed before the new ops exist: they may read the original LSE too.
    uses = [(use.owner.operation, use.operand_number) for use in attention.lse[0].value.uses] if attention.lse else []
    with ir.InsertionPoint(anchor), anchor.location:
        op = _build_attention(attention)
        inherit_perf_config(op, anchor)
        attention.output[0].value.replace_all_uses_with(_place(op.output, attention.output))
        if attention.lse is not None:
            lse = _place(op.lse, attention.lse)
            for user, number in uses:
                if user not in attention.early_users.feeding:
                    user.operands[number] = lse
    for user in sorted(attention.early_users.moving, key=cmp_to_key(block_order)):
        user.move_before(anchor)


def rewrite_linear(attention: LinearAttention) -> None:
    """The op has one type, which is f32 where the graph's differ."""
    (result, layout), anchor = attention.output, attention.anchor.op
    types = {tensor.type for tensor, _ in (*attention.operands, attention.output)}
    with ir.InsertionPoint(anchor), anchor.location:
        common = ir.Type.parse(result.type if len(types) == 1 else "f32")
        operands = [_view(_cast(tensor.value, tensor.shape, common), own) for tensor, own in attention.operands]
        op = LinearAttentionOp(*operands, tensor_type(list(map(as_extent, layout.shape)), common))
        set_attributes(op, {"causal": attention.causal, "epsilon": attention.eps or None})
        output = _cast(op.output, layout.shape, result.value.type.element_type)
        result.value.replace_all_uses_with(_place(output, attention.output))


def _cast(value: ir.Value, shape: Sequence[Size], element_type: ir.Type) -> ir.Value:
    if value.type.element_type != element_type:
        value = tosa.cast(tensor_type(shape, element_type), value)
        declare_shape(value, list(map(as_extent, shape)))
    return value


def block_order(first: ir.Operation, second: ir.Operation) -> int:
    return -1 if first.is_before_in_block(second) else 1


def _build_attention(attention: Attention) -> AttentionOp:
    space, masks = attention.space, attention.masks
    widens_i8 = any(operand.zero_point for operand, _ in attention.operands)
    queries, keys, values = (
        _view(_less_zero_point(operand) if widens_i8 and operand.tensor.type == "i8" else operand.tensor.value, layout)
        for operand, layout in attention.operands
    )
    pages, blocks = attention.operands[1][0].pages, masks.blocks
    extras = {name: _view(tensor.value, layout) for name, (tensor, layout) in attention.extras.items()}
    if blocks:
        extras["block_mask"] = (
            _input(blocks.kept, blocks.axes) if isinstance(blocks.kept, Node) else _constant(blocks.kept)
        )
    if start := _bound(masks.window_start, "maximum", space):
        extras["window_start"] = start
    scale, region = _split_scale(list(map(_without_row_traces, masks.region)))
    scores = [tensor_expr(node, space.scores, INDICES) for node in region]
    inputs, tables = region_inputs(scores)
    score_inputs = list(map(view_value, inputs))
    is_split = space.split.extent > 1
    lse_type = attention.lse[0].type if attention.lse else "f32" if is_split else None
    rules = masks.rules(space)
    bounds = {name: rules[name] for name in BOUNDS if name in rules}
    widens = attention.multiplies_in_f32 and attention.operands[2][0].tensor.type != "f32"
    op = AttentionOp.build(
        queries,
        keys,
        values,
        output_type=attention.output[0].value.type.element_type,
        lse_type=ir.Type.parse(lse_type) if lse_type else None,
        **{name: _bound(parts, pick, space) for name, (parts, pick) in bounds.items()},
        score_inputs=score_inputs,
        tables=tables,
        **extras,
        attributes={
            "scale": None if scale == 1 else scale,
            **{attribute_name(name): rules.get(name) for name in RULES if name not in BOUNDS},
            "hiddenScore": masks.hidden and masks.hidden.ceiling,
            "zeroesNanRows": attention.scores.zeroes_nan_rows,
            "omitsSoftmax": attention.scores.omits_softmax,
            "splitKV": space.split.extent if is_split else None,
            "splitLength": masks.split_length,
            "probabilityType": ir.F32Type.get() if widens else None,
            "blockSize": blocks and ir.DenseI64ArrayAttr.get(blocks.size),
            "invertsBlockMask": blocks and blocks.is_inverted,
            "wrapsPages": pages and pages.wraps,
            "unfolded": masks.reasons or None,
        },
    )
    write_region(op.score, [product(dtype_of(op.score.blocks[0].arguments[0].type)), *INDICES], scores)
    return op


def _without_row_traces(root: Node) -> Node:
    return rebuild(root, lambda node: None if node.args else without_row_trace(node))


def _split_scale(region: list[Node]) -> tuple[float, list[Node]]:
    """Takes out the positive constants that multiply a visible key's product before anything else uses it."""
    nodes = list(postorder(region[0]))
    uses = Counter(arg for node in nodes for arg in node.args)
    score = scaled = operation("score", "f32")
    scales = {score: 1.0}
    for node in nodes:
        if node.op == "mul" and scaled in node.args and uses[scaled] == 1:
            factor = node.args[node.args[0] is scaled].constant
            if factor is not None and 1e-30 < scales[scaled] * factor < 1e30 and math.isfinite(factor):
                scales[node], scaled = scales[scaled] * factor, node
    # A fill may lie between two of the factors, and then the score of any key needs the product part of the way.
    parts = {node: apply("mul", "f32", score, const(own / scales[scaled], "f32")) for node, own in scales.items()}
    parts[scaled] = score
    return scales[scaled], [rebuild(root, parts.get) for root in region]


def _less_zero_point(operand: Operand) -> ir.Value:
    """The difference of two i8 does not fit in one, and f16 holds it exactly."""
    shape, half = operand.tensor.shape, ir.F16Type.get()
    wide = tosa.cast(tensor_type(shape, half), operand.tensor.value)
    if operand.zero_point:
        wide = tosa.sub(wide.type, wide, _constant(np.full([1] * len(shape), operand.zero_point, np.float16)))
    declare_shape(wide, list(map(as_extent, shape)))
    return wide


def _view(buffer: ir.Value, layout: Layout) -> ir.Value:
    return view_value(View(buffer, dtype_of(buffer.type.element_type), layout.mapped(as_extent)))


def _place(value: ir.Value, target: Strided) -> ir.Value:
    tensor, layout = target
    with tensor.op.location:
        return placed_value(value, layout.mapped(as_extent), tensor.value)


def _input(node: Node, axes: list[Axis]) -> ir.Value:
    return view_value(view_of(node, axes))


def _constant(values: np.ndarray) -> ir.Value:
    attribute = ir.DenseElementsAttr.get(np.ascontiguousarray(values))
    return arith.constant(attribute.type, attribute)


def _bound(values: list[Linear], extreme: str, space: Space) -> ir.Value | None:
    if not values:
        return None
    if any(value.index.sizes for value in values) and not any(value.terms or value.index.terms for value in values):
        size = reduce(minimum if extreme == "minimum" else maximum, (value.index.offset for value in values))
        return SizeOp.build(smallest(largest(as_extent(size), INT32_MIN), INT32_MAX), 2, I32).result
    node = _without_row_traces(reduce(lambda left, right: apply(extreme, "i32", left, right), map(_saturated, values)))
    axes = [space.batch, space.head]
    if node.is_array:
        return _constant(constant_array(node, axes))
    if node.op == "load":
        return _input(node, axes)
    arrays = [leaf for leaf in postorder(node) if leaf.op == "load" and leaf.is_array]
    literals = {leaf: read_view(_constant(constant_array(leaf, axes))) for leaf in arrays}
    bound = tensor_expr(node, axes, INDICES[:2], literals)
    shape = [as_extent(axis.extent) if axis in node.axes else 1 for axis in axes]
    op = BoundOp.build(list(map(view_value, bound.inputs)), shape)
    write_region(op.body, INDICES[:2], [bound])
    return op.result


def _saturated(value: Linear) -> Node:
    """The exact value, or the nearest i32: that hides and keeps the same keys."""
    ranges = Ranges()
    terms = [(apply("cast", "i64", node), factor) for node, factor in value.terms]
    if fits(value.span(ranges), "i32") and fits(value.index.limits, "i32"):
        total = _sum(value.index, [(apply("cast", "i32", node), factor) for node, factor in value.terms], "i32")
    elif fits(value.span(ranges), "i64") and fits(value.index.limits, "i64"):
        total = _sum(value.index, terms, "i64")
    elif len(terms) == 1 and fits(value.index.limits, "i32"):
        total = _sum(value.index, [(_clamped(terms[0][0], -_HALF, _HALF, ranges), terms[0][1])], "i64")
    else:
        total = _sum_of_halves(value.index, terms, ranges)
    return apply("cast", "i32", _clamped(total, *limits("i32"), ranges))


def _sum(index: Index, terms: list[tuple[Node, int]], type_: str) -> Node:
    total = index_value(index, type_) if index.terms or index.sizes else const(index.offset, type_)
    for node, factor in terms:
        total = apply("add", type_, apply("mul", type_, node, const(factor, type_)), total)
    return total


def _sum_of_halves(index: Index, terms: list[tuple[Node, int]], ranges: Ranges) -> Node:
    """Huge terms may cancel, or overflow i64. So their upper halves are summed apart, and only that sum is clamped."""
    if highest(index.offset) - lowest(index.offset) > 2 * _HALF:  # An integer argument may be huge too.
        index, terms = index - index.offset, [*terms, (index_value(Index(index.offset), "i64"), 1)]
    half, carried = const(_HALF, "i64"), lowest(index.offset) // _HALF
    uppers = [(apply("intdiv", "i64", node, half), factor) for node, factor in terms]
    lowers = [
        (apply("sub", "i64", node, apply("mul", "i64", upper, half)), factor)
        for (node, factor), (upper, _) in zip(terms, uppers, strict=True)
    ]
    upper = _clamped(_sum(Index(carried), uppers, "i64"), -2 * MAX_FACTORS, 2 * MAX_FACTORS, ranges)
    return _sum(index - carried * _HALF, [(upper, _HALF), *lowers], "i64")


def _clamped(node: Node, low: int, high: int, ranges: Ranges) -> Node:
    least, most = ranges.of(node)
    if least < low:
        node = apply("maximum", node.type, node, const(low, node.type))
    return apply("minimum", node.type, node, const(high, node.type)) if most > high else node
