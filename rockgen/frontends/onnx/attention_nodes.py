"""ONNX's Attention, and ONNX Runtime's MultiHeadAttention and Attention."""

from __future__ import annotations

import math
from itertools import accumulate

from rockgen.core.dtypes import F32, I1, I32
from rockgen.core.polynomials import Size, surely_at_most
from rockgen.errors import require
from rockgen.frontends import tensor_ops as ops
from rockgen.frontends.onnx.attention_graph import AttentionGraph, per_batch
from rockgen.frontends.onnx.indexing_nodes import clamped, take, tensor_scatter
from rockgen.frontends.onnx.known_values import size_value
from rockgen.frontends.onnx.math_nodes import gemm
from rockgen.frontends.onnx.node_rules import CONTRIB, Node, indices, require_integers, rule, static, swapped
from rockgen.frontends.onnx.rotary_nodes import joined_heads, split_heads
from rockgen.frontends.onnx.shape_nodes import concat
from rockgen.frontends.tensor_ops import Value, elementwise

_HIDING = -10000.0


def past_length(node: Node, past_key: Value | None, past_value: Value | None) -> Size:
    require((past_key is None) == (past_value is None), "past_key and past_value must be given together")
    return node.shaped(past_key, "past_key", [None] * 4).shape[2] if past_key else 0


def _appended(node: Node, past: Value | None, new: Value) -> Value:
    return concat(node, node.shaped(past, "a past", [None] * 4), new, axis=2) if past else new


def over_keys(node: Node, mask: Value, count: Size, filler: float) -> Value:
    """A mask whose last axis may be shorter than the keys, which the filler then makes up for."""
    length = mask.shape[-1]
    if length == count:
        return mask
    require(length != 0, "its mask is empty")
    node.dimensions.require(count - length, 0, None, "its mask is longer than the keys")
    key = indices(count)
    is_given = elementwise("greater", size_value(length, I32), key)
    return elementwise("select", is_given, take(mask, mask.rank - 1, clamped(key, length - 1)), filler)


@rule("Attention")
def _attention(
    node: Node,
    q: Value,
    k: Value,
    v: Value,
    attn_mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    nonpad_kv_seqlen: Value | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Value]:
    require(qk_matmul_output_mode in range(4), "qk_matmul_output_mode must be from 0 to 3")
    require(min(left_window_size, right_window_size) >= -1, "a window's size must be -1 or more")
    require(not (past_key and nonpad_kv_seqlen), "nonpad_kv_seqlen cannot go with a past")
    queries, keys, values = (
        item if q.rank == 4 else split_heads(node, item, what, heads)
        for item, what, heads in ((q, "Q", q_num_heads), (k, "K", kv_num_heads), (v, "V", kv_num_heads))
    )
    offset = size_value(past_length(node, past_key, past_value), I32)
    keys, values = _appended(node, past_key, keys), _appended(node, past_value, values)
    graph = AttentionGraph(node, queries, keys, values)
    batch, _, rows, count = graph.shape
    if attn_mask:
        # Without lengths, a dynamic mask is taken to cover the keys, which lets the kernel read it in runs.
        length = attn_mask.shape[-1] if attn_mask.rank else count
        may_be_short = nonpad_kv_seqlen or surely_at_most(length + 1, count) or isinstance(length, int)
        if length != count and may_be_short and (length != 1 or node.opset > 23):
            attn_mask = attn_mask if attn_mask.type == I1 or attn_mask.type.is_float else ops.cast(attn_mask, F32)
            attn_mask = over_keys(node, attn_mask, count, 0 if attn_mask.type == I1 else -math.inf)
        graph.add_mask(attn_mask, "attn_mask")
        if attn_mask.type.is_float:  # A row that the mask leaves empty is 0, even if its scores are NaN.
            graph.add_mask(elementwise("logical_not", elementwise("equal", attn_mask, -math.inf)), "attn_mask")
    ahead = 0 if is_causal else right_window_size
    if nonpad_kv_seqlen:
        lengths = per_batch(node, nonpad_kv_seqlen, "nonpad_kv_seqlen", batch)
        offset = elementwise("sub", lengths, size_value(rows, I32))
        graph.keep_up_to(elementwise("sub", lengths, 1), left_window_size if rows == 1 else -1)
    if rows != 1 or not nonpad_kv_seqlen:
        graph.keep_band(offset, left_window_size, ahead)
    stages = graph.build(scale, softcap)
    return [stages.output if q.rank == 4 else joined_heads(stages.output), keys, values, stages[qk_matmul_output_mode]]


def _add_padding(node: Node, graph: AttentionGraph, mask: Value, filler: float) -> None:
    """ONNX Runtime adds the filler to the scores of hidden keys. So a sequence with no key has all of them."""
    require_integers(mask, "the padding mask")
    batch, _, _, count = graph.shape
    if mask.rank in (2, 3):
        kept = elementwise("greater", ops.reshape(mask, [mask.shape[0], *[1] * (4 - mask.rank), *mask.shape[1:]]), 0)
    else:
        (size,) = node.shaped(mask, "the padding mask", [None]).shape
        mask = mask if size in (2 * batch, 3 * batch + 2) else node.shaped(mask, "the padding mask", [batch])
        lengths = per_batch(node, ops.narrow(mask, 0, 0, batch), "the padding mask", batch)
        if size != 2 * batch and filler <= _HIDING:
            lengths = elementwise("select", elementwise("greater", lengths, 0), lengths, size_value(count, I32))
            graph.keep_up_to(elementwise("sub", lengths, 1))
            return
        kept = elementwise("greater", lengths, key := indices(count, 3, 4))
        if size == 2 * batch:
            starts = per_batch(node, ops.narrow(mask, 0, batch, batch), "the padding mask", batch)
            kept = elementwise("logical_and", kept, elementwise("greater_equal", key, starts))
    graph.add_mask(elementwise("select", kept, ops.constant(0, F32), filler), "the padding mask")


def _heads_of(node: Node, query: Value, key: Value | None, value: Value | None, heads: int) -> list[Value]:
    """Q, K and V, from any of MultiHeadAttention's layouts."""

    def unpacked(packed: Value, what: str, count: int) -> list[Value]:
        batch, rows, _, _, dim = node.shaped(packed, what, [None, None, heads, count, None]).shape
        parts = (ops.narrow(packed, 3, number, 1) for number in range(count))
        return [swapped(ops.reshape(part, [batch, rows, heads, dim]), 1, 2) for part in parts]

    if key is None:
        require(value is None, "value needs key")
        return unpacked(query, "a packed query", 3)
    queries = split_heads(node, query, "query", heads)
    if value is None:
        return [queries, *unpacked(key, "a packed key", 2)]
    if key.rank == 4:
        return [queries, key, node.shaped(value, "value", [None] * 4)]
    return [queries, split_heads(node, key, "key", heads), split_heads(node, value, "value", heads)]


@rule(CONTRIB + "MultiHeadAttention")
def _multi_head(
    node: Node,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = _HIDING,
) -> list[Value]:
    require(cache_indirection is None, "cache_indirection is not supported")
    parts = _heads_of(node, query, key, value, num_heads)
    if bias:
        widths = [num_heads * static(part.shape[3], "a head size") for part in parts]
        bias = node.shaped(bias, "bias", [sum(widths)])
        for number, end in enumerate(accumulate(widths[: 1 if key and key.rank == 4 else 3])):  # A cache has its bias.
            own = ops.reshape(
                ops.narrow(bias, 0, end - widths[number], widths[number]), [num_heads, 1, parts[number].shape[3]]
            )
            parts[number] = node.apply("add", parts[number], own)
    queries, keys, values = parts
    if is_causal := unidirectional and queries.shape[2] != 1:
        keys = node.shaped(keys, "the key of a unidirectional attention", [None, None, queries.shape[2], None])
    offset, last = size_value(past_length(node, past_key, past_value), I32), None
    if past_sequence_length and past_key and past_value:
        start = node.single(past_sequence_length, "past_sequence_length")
        offset = per_batch(node, start, "past_sequence_length", 1)
        last = elementwise("add", offset, size_value(keys.shape[2] - 1, I32))
        keys, values = tensor_scatter(node, past_key, keys, start), tensor_scatter(node, past_value, values, start)
    else:
        keys, values = _appended(node, past_key, keys), _appended(node, past_value, values)
    graph = AttentionGraph(node, queries, keys, values)
    if last:
        graph.keep_up_to(last)
        key_padding_mask, attention_bias = (
            over_keys(node, mask, graph.shape[3], 0) if mask and mask.rank > 1 else mask
            for mask in (key_padding_mask, attention_bias)
        )
    if key_padding_mask:
        _add_padding(node, graph, key_padding_mask, mask_filter_value)
    if attention_bias:
        ops.require_floats(attention_bias.type)
        graph.add_mask(attention_bias, "attention_bias")
    if is_causal:
        graph.keep_band(offset)
    stages = graph.build(scale or None)
    return [joined_heads(stages.output), keys, values, stages.masked]


@rule(CONTRIB + "Attention")
def _projected(
    node: Node,
    data: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = _HIDING,
    qkv_hidden_sizes: list[int] | None = None,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Value | None]:
    """With its projections, as ONNX Runtime's optimiser writes an encoder's. K and V of a past are stacked."""
    require(not do_rotary and not past_present_share_buffer, "do_rotary and a shared buffer are not supported")
    projected = node.shaped(gemm(node, data, weights, bias), "the projection", [None] * 3)
    widths = qkv_hidden_sizes or [static(projected.shape[2], "the projection's width") // 3] * 3
    require(
        len(widths) == 3 and min(widths) > 0 and sum(widths) == projected.shape[2], "the weights do not hold Q, K and V"
    )
    q, k, v = (ops.narrow(projected, 2, end - size, size) for size, end in zip(widths, accumulate(widths), strict=True))
    pasts: list[Value | None] = [None, None]
    if past:
        past = node.shaped(past, "past", [2, *[None] * 4])
        node.dimensions.allow_empty(past.shape[3])
        pasts = [ops.reshape(ops.narrow(past, 0, number, 1), past.shape[1:]) for number in range(2)]
    output, keys, values, _ = _multi_head(
        node, q, k, v, None, mask_index, attention_bias, *pasts,
        num_heads=num_heads, scale=scale, unidirectional=unidirectional, mask_filter_value=mask_filter_value,
    )  # fmt: skip
    stacked = [ops.with_rank(item, 5) for item in (keys, values)]
    return [output, ops.concat(stacked, 0) if keys.shape == values.shape else None]
