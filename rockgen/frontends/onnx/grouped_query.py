"""ONNX Runtime's GroupQueryAttention: rotary embedding, the cache's update and the attention of one step.

`seqlens_k` is P, the index of each sequence's last key. The new keys end there, unless they are a right-padded prompt,
which starts at 0.
"""

from __future__ import annotations

import math

from rockgen.core.dtypes import I32
from rockgen.core.polynomials import Size, maximum
from rockgen.errors import require
from rockgen.frontends import tensor_ops as ops
from rockgen.frontends.onnx.attention_graph import AttentionGraph, per_batch
from rockgen.frontends.onnx.attention_nodes import over_keys, past_length
from rockgen.frontends.onnx.indexing_nodes import tensor_scatter
from rockgen.frontends.onnx.known_values import size_value
from rockgen.frontends.onnx.node_rules import CONTRIB, Node, require_integers, rule, static
from rockgen.frontends.onnx.norm_nodes import normalised
from rockgen.frontends.onnx.rotary_nodes import angles_at, joined_heads, positions_from, rotated, split_heads
from rockgen.frontends.onnx.shape_nodes import padded
from rockgen.frontends.quantisation import dequantize, quantize
from rockgen.frontends.tensor_ops import Value, elementwise


@rule(CONTRIB + "GroupQueryAttention")
def _grouped_query(
    node: Node,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 8,
    sliding_window_cache: int = 0,
) -> list[Value | None]:
    require(not sliding_window_cache, "sliding_window_cache is not supported")
    require(kv_cache_bit_width != 4, "a cache of 4 bits is not supported")
    require(local_window_size == -1 or (local_window_size > 0 and causal), "a window must be positive, and causal")
    queries, keys, values = _heads_of(node, query, key, value, num_heads, kv_num_heads)
    batch, _, rows, _ = queries.shape
    require_integers(total := node.single(total_sequence_length, "total_sequence_length"), "total_sequence_length")
    last = per_batch(node, seqlens_k, "seqlens_k", batch)
    count = per_batch(node, query_seqlens, "query_seqlens", batch) if query_seqlens else size_value(rows, I32)
    offset = elementwise("maximum", elementwise("sub", elementwise("add", last, 1), count), 0)
    starts = ops.reshape(offset, offset.shape[:1])

    if q_norm_weight:
        queries = normalised(node, queries, q_norm_weight, None, q_norm_epsilon or qk_norm_epsilon, False)[0]
    if k_norm_weight:
        keys = normalised(node, keys, k_norm_weight, None, k_norm_epsilon or qk_norm_epsilon, False)[0]
    if do_rotary:
        require(cos_cache and sin_cache, "do_rotary needs cos_cache and sin_cache")
        positions = _positions(node, position_ids, starts, rows, total)
        cos, sin = (angles_at(node, table, positions) for table in (cos_cache, sin_cache) if table)
        dim = 2 * static(cos.shape[-1], "the width of cos_cache")
        queries, keys = (rotated(node, item, cos, sin, rotary_interleaved, dim) for item in (queries, keys))

    room = _present_length(node, past_length(node, past_key, past_value), rows, total)
    key_cache, keys = _cached(node, past_key, keys, starts, room, k_scale, k_quant_type)
    value_cache, values = _cached(node, past_value, values, starts, room, v_scale, v_quant_type)
    graph = AttentionGraph(node, queries, keys, values)
    # The window counts the row's own key.
    is_decode, look_back = rows == 1 and not query_seqlens, local_window_size - 1
    graph.keep_up_to(last, look_back if is_decode else -1)
    if causal and not is_decode:
        graph.keep_band(offset, look_back)
    if attention_bias:
        ops.require_floats(attention_bias.type)
        graph.add_mask(
            over_keys(node, node.shaped(attention_bias, "attention_bias", [None] * 4), room, 0), "attention_bias"
        )
    sinks = head_sink or (ops.constant([0], queries.type) if smooth_softmax == 1 else None)
    stages = graph.build(scale or None, softcap, sinks)
    # A sequence that has outgrown the cache must not pass for a result.
    output = elementwise("select", elementwise("greater", size_value(room, I32), last), stages.output, math.nan)
    visible = elementwise("select", elementwise("equal", stages.masked, -math.inf), 0, stages.masked)
    scores = {1: visible, 2: stages.probabilities}.get(qk_output)
    return [joined_heads(output), key_cache, value_cache, scores]


def _heads_of(
    node: Node, query: Value, key: Value | None, value: Value | None, heads: int, kv_heads: int
) -> list[Value]:
    require(min(heads, kv_heads) > 0, "the numbers of heads must be positive")
    if key and value:
        queries = split_heads(node, query, "query", heads)
        batch, _, rows, dim = queries.shape
        others = (node.shaped(item, "key or value", [batch, rows, kv_heads * dim]) for item in (key, value))
        return [queries, *(split_heads(node, item, "key or value", kv_heads) for item in others)]
    require(not key and not value, "key and value must be given together")
    packed = split_heads(node, query, "a packed query", heads + 2 * kv_heads)
    return [ops.narrow(packed, 1, *part) for part in ((0, heads), (heads, kv_heads), (heads + kv_heads, kv_heads))]


def _positions(node: Node, given: Value | None, starts: Value, rows: Size, total: Value) -> Value:
    """Of the given ones, a prompt uses only the first, and counts on from it."""
    if given is None:
        return positions_from(starts, rows)
    require_integers(given, "position_ids")
    given = ops.cast(node.shaped(given, "position_ids", [None, rows]), I32)
    counted = positions_from(ops.reshape(ops.narrow(ops.narrow(given, 0, 0, 1), 1, 0, 1), [1]), rows)
    is_prompt = elementwise("equal", ops.cast(total, I32), size_value(rows, I32))
    return node.apply("select", is_prompt, counted, given)


def _present_length(node: Node, past: Size, rows: Size, total: Value) -> Size:
    """ONNX Runtime makes it the greater of the past's and the total length.

    Where the total is data, the model's declaration of the present tells a shared buffer from a growing one.
    """
    declared = node.outputs[1] if len(node.outputs) > 1 else None
    named = declared[2] if declared and len(declared) == 4 else None
    if past != 0 and named == past:
        return past
    if (known := node.known.of(total)) is not None:
        length = maximum(past, known.item())
    elif named is not None and not isinstance(named, str):
        length = maximum(past, named)
    else:
        length = past if named is None and isinstance(past, int) and past else past + rows
    if length != past:
        node.dimensions.allow_empty(past)
    return length


def _cached(
    node: Node, past: Value | None, new: Value, starts: Value, room: Size, scale: Value | None, mode: str
) -> tuple[Value, Value]:
    """The present, and the same in the type of the new rows."""
    require(mode in ("NONE", "PER_TENSOR", "PER_CHANNEL"), f"the quantisation {mode} is not supported")
    require(mode == "NONE" or (past and scale), "a quantised cache needs a past and its scales")
    batch, heads, rows, dim = new.shape
    if past is None and room == rows:
        return new, new
    old = node.shaped(past, "a past", [batch, heads, None, dim]) if past else ops.narrow(new, 2, 0, 0)
    old = padded(old, 2, 0, room - old.shape[2], ops.constant(0, old.type))
    if mode == "NONE" or scale is None:
        return (present := tensor_scatter(node, old, new, starts)), present
    scale = node.single(scale, "a scale") if mode == "PER_TENSOR" else node.reshaped(scale, "a scale", [heads, 1, dim])
    present = tensor_scatter(node, old, quantize(old.type, new, scale), starts)
    return present, dequantize(new.type, present, scale)
