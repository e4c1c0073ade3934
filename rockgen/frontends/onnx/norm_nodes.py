"""Layer, instance and RMS norms, and ONNX Runtime's fusions of them. All compute in at least f32."""

from __future__ import annotations

from functools import partial, reduce

from rockgen.core.dtypes import I1, I32
from rockgen.frontends import tensor_ops as ops
from rockgen.frontends.onnx.indexing_nodes import gather
from rockgen.frontends.onnx.math_nodes import mean, widened
from rockgen.frontends.onnx.node_rules import CONTRIB, Node, indices, rule
from rockgen.frontends.tensor_ops import Value, elementwise


def normalised(
    node: Node, data: Value, scale: Value, shift: Value | None, epsilon: float, is_centred: bool, axis: int = -1
) -> list[Value]:
    """The result, the mean and the inverse deviation."""
    ops.require_floats(data.type, scale.type)
    axes, wide = range(ops.checked_axis(axis, data.rank), data.rank), widened(data)
    centre = mean(wide, axes)
    wide = elementwise("sub", wide, centre) if is_centred else wide
    inverse = elementwise("rsqrt", elementwise("add", mean(elementwise("mul", wide, wide), axes), epsilon))
    result = elementwise("mul", wide, inverse)
    for name, what, operand in (("mul", "the scale", scale), ("add", "the bias", shift)):
        if operand:
            result = elementwise(name, result, ops.cast(node.fitted(operand, what, data.shape), wide.type))
    return [ops.cast(result, scale.type), centre, inverse]


@rule("LayerNormalization")
def _layer_norm(
    node: Node,
    data: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    return normalised(node, data, scale, bias, epsilon, True, axis)


@rule("RMSNormalization", "SimplifiedLayerNormalization")
def _rms_norm(
    node: Node, data: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    return normalised(node, data, scale, None, epsilon, False, axis)[::2]


@rule("InstanceNormalization")
def _instance_norm(node: Node, data: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    channels = [data.shape[ops.checked_axis(2, data.rank) - 1], *[1] * (data.rank - 2)]
    scale, bias = (node.reshaped(item, "the scale or the bias", channels) for item in (scale, bias))
    return normalised(node, data, scale, bias, epsilon, True, 2)[0]


def _sum(node: Node, first: Value, *others: Value | None) -> Value:
    return reduce(
        partial(node.apply, "add"), (node.fitted(item, "a term", first.shape) for item in others if item), first
    )


@rule(CONTRIB + "SkipLayerNormalization")
def _skip_layer_norm(
    node: Node,
    data: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = _sum(node, data, skip, bias)
    return [*normalised(node, total, gamma, beta, epsilon, True), total]


@rule(CONTRIB + "SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    node: Node, data: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value | None]:
    total = _sum(node, data, skip, bias)
    result, _, inverse = normalised(node, total, gamma, None, epsilon, False)
    return [result, None, inverse, total]


@rule(CONTRIB + "EmbedLayerNormalization")
def _embed_layer_norm(
    node: Node,
    tokens: Value,
    segments: Value | None,
    words: Value,
    places: Value,
    kinds: Value | None,
    gamma: Value,
    beta: Value | None = None,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    batch, length = node.shaped(tokens, "input_ids", [None, None]).shape
    if positions is None:
        room = node.shaped(places, "position_embedding", [None, None]).shape[0]
        node.dimensions.require(room - length, 0, None, "the input is longer than the table of positions")
    placed = gather(node, places, positions or indices(length))
    total = _sum(node, gather(node, words, tokens), placed, segments and kinds and gather(node, kinds, segments))
    counted = ops.cast(node.shaped(mask, "the mask", tokens.shape), I1) if mask else ops.constant([[False]], I1)
    lengths = ops.expand(ops.reduce_axis("sum", ops.cast(counted, I32), 1), [batch, 1])
    return [normalised(node, total, gamma, beta, epsilon, True)[0], ops.reshape(lengths, [batch]), total]
