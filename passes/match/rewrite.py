"""Builds the rock ops for a recognised attention, and hands its results to their users."""

from __future__ import annotations

import math
from collections import Counter
from functools import cmp_to_key, reduce

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import arith, tosa

from rockgen.dialect import AttentionOp, BoundOp, Layout, PlaceOp, ViewOp, YieldOp
from rockgen.passes.graph_options import inherit_perf_config
from rockgen.passes.match.arithmetic import constant_array, limits
from rockgen.passes.match.axes import Space
from rockgen.passes.match.index import Axis
from rockgen.passes.match.linear import Linear
from rockgen.passes.match.matcher import Attention, Strided
from rockgen.passes.match.nodes import Node, const, index_value, operation, postorder
from rockgen.passes.match.products import Operand
from rockgen.passes.match.ranges import Ranges
from rockgen.passes.match.regions import emit_expression
from rockgen.passes.match.simplify import apply, fits, rebuild, without_row_trace

# Far outside i32, and far enough inside i64 that a bound's sum cannot wrap around.
_WIDE = 2**40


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
    for user in sorted(attention.early_users.moving, key=cmp_to_key(_block_order)):
        user.move_before(anchor)


def _block_order(first: ir.Operation, second: ir.Operation) -> int:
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
        extras["blockMask"] = (
            _input(blocks.kept, blocks.axes) if isinstance(blocks.kept, Node) else _constant(blocks.kept)
        )
    scale, score = _split_scale(_without_row_traces(masks.score))
    loads = [node for node in postorder(score) if node.op == "load"]
    is_split = space.split.extent > 1
    lse_type = attention.lse[0].type if attention.lse else "f32" if is_split else None
    is_top_left = all(not offset.is_runtime and not offset.values(space).any() for offset in masks.offsets)
    widens = attention.multiplies_in_f32 and attention.operands[2][0].tensor.type != "f32"
    op = AttentionOp.build(
        queries,
        keys,
        values,
        output_type=attention.output[0].value.type.element_type,
        lse_type=ir.Type.parse(lse_type) if lse_type else None,
        last_valid_kv_index=_bound(masks.last_valid, "minimum", space),
        prefix_offset=None if is_top_left else _bound(masks.offsets, "minimum", space),
        first_valid_kv_index=_bound(masks.first_valid, "maximum", space),
        score_inputs=[_input(node, space.scores) for node in loads],
        extras=extras,
        attributes={
            "scale": None if scale == 1 else scale,
            "slidingWindowLookBack": masks.look_back,
            "causal": bool(masks.offsets),
            "causalLookBack": masks.causal_look_back,
            "splitKV": space.split.extent if is_split else None,
            "splitLength": masks.split_length,
            "probabilityType": ir.F32Type.get() if widens else None,
            "blockSize": blocks and ir.DenseI64ArrayAttr.get(blocks.size),
            "invertsBlockMask": blocks and blocks.is_inverted,
            "wrapsPages": pages and pages.wraps,
            "unfolded": masks.reasons or None,
        },
    )
    block = op.score.blocks[0]
    product, *arguments = block.arguments
    leaves = {operation("score", str(product.type)): product, **dict(zip(loads, arguments[4:], strict=True))}
    with ir.InsertionPoint(block):
        YieldOp(emit_expression(score, dict(zip(space.scores, arguments, strict=False)), leaves))
    return op


def _without_row_traces(root: Node) -> Node:
    return rebuild(root, lambda node: None if node.args else without_row_trace(node))


def _split_scale(score: Node) -> tuple[float, Node]:
    """Takes out the positive constants that multiply the product before anything else uses it."""
    nodes = list(postorder(score))
    uses = Counter(arg for node in nodes for arg in node.args)
    product = scaled = operation("score", "f32")
    scale = 1.0
    for node in nodes:
        if node.op == "mul" and scaled in node.args and uses[scaled] == 1:
            factor = node.args[node.args[0] is scaled].constant
            if factor is not None and 1e-30 < scale * factor < 1e30 and math.isfinite(factor):
                scale, scaled = scale * factor, node
    return scale, rebuild(score, {scaled: product}.get)


def _less_zero_point(operand: Operand) -> ir.Value:
    """The difference of two i8 does not fit in one, and f16 holds it exactly."""
    shape, half = operand.tensor.shape, ir.F16Type.get()
    wide = tosa.cast(ir.RankedTensorType.get(shape, half), operand.tensor.value)
    if not operand.zero_point:
        return wide
    return tosa.sub(wide.type, wide, _constant(np.full([1] * len(shape), operand.zero_point, np.float16)))


def _view(buffer: ir.Value, layout: Layout) -> ir.Value:
    if layout == Layout.row_major(buffer.type.shape).simplified():
        return buffer
    return ViewOp.build(buffer, layout).result


def _place(value: ir.Value, target: Strided) -> ir.Value:
    tensor, layout = target
    if layout == Layout.row_major(tensor.shape).simplified():
        return value
    with tensor.op.location:
        return PlaceOp.build(value, layout, tensor.shape).result


def _input(node: Node, axes: list[Axis]) -> ir.Value:
    return _view(node.tensor.value, node.index.layout(axes, broadcast=True))


def _constant(values: np.ndarray) -> ir.Value:
    attribute = ir.DenseElementsAttr.get(np.ascontiguousarray(values))
    return arith.constant(attribute.type, attribute)


def _bound(values: list[Linear], extreme: str, space: Space) -> ir.Value | None:
    if not values:
        return None
    node = _without_row_traces(reduce(lambda left, right: apply(extreme, "i32", left, right), map(_saturated, values)))
    axes = [space.batch, space.head]
    if not node.is_runtime:
        return _constant(constant_array(node, axes))
    if node.op == "load":
        return _input(node, axes)
    loads = [leaf for leaf in postorder(node) if leaf.op == "load"]
    inputs = [_input(leaf, axes) if leaf.is_runtime else _constant(constant_array(leaf, axes)) for leaf in loads]
    op = BoundOp.build(inputs, [axis.extent if axis in node.axes else 1 for axis in axes])
    arguments = list(op.body.blocks[0].arguments)
    with ir.InsertionPoint(op.body.blocks[0]):
        YieldOp(
            emit_expression(
                node, dict(zip(axes, arguments, strict=False)), dict(zip(loads, arguments[2:], strict=True))
            )
        )
    return op.result


def _saturated(value: Linear) -> Node:
    """The exact value, or the nearest i32: that hides and keeps the same keys."""
    ranges = Ranges()
    is_narrow = fits(value.span(ranges), "i32")
    type_ = "i32" if is_narrow else "i64"
    total = index_value(value.index, type_) if value.index.terms else const(value.index.offset, type_)
    is_single = len(value.terms) == 1 and value.terms[0][1] == 1 and total.constant == 0
    for node, factor in value.terms:
        term = apply("cast", type_, node)
        if not is_single and not is_narrow:
            term = _clamped(term, -_WIDE, _WIDE, ranges)
        total = apply("add", type_, apply("mul", type_, term, const(factor, type_)), total)
    return apply("cast", "i32", _clamped(total, *limits("i32"), ranges))


def _clamped(node: Node, low: int, high: int, ranges: Ranges) -> Node:
    least, most = ranges.of(node)
    if least < low:
        node = apply("maximum", node.type, node, const(low, node.type))
    return apply("minimum", node.type, node, const(high, node.type)) if most > high else node
