"""Rotary embeddings, and the layouts of heads that they share with the attentions."""

from __future__ import annotations

from rockgen.core.dtypes import I32
from rockgen.errors import require
from rockgen.frontends import tensor_ops as ops
from rockgen.frontends.onnx.indexing_nodes import clamped
from rockgen.frontends.onnx.math_nodes import widened
from rockgen.frontends.onnx.node_rules import CONTRIB, Node, indices, require_integers, rule, static, swapped
from rockgen.frontends.tensor_ops import Value, elementwise


def split_heads(node: Node, value: Value, what: str, heads: int) -> Value:
    """[batch, rows, heads * dim] as [batch, heads, rows, dim]."""
    batch, rows, width = node.shaped(value, what, [None] * 3).shape
    require(heads > 0 and static(width, f"the width of {what}") % heads == 0, f"{what} does not hold {heads} heads")
    return swapped(ops.reshape(value, [batch, rows, heads, width // heads]), 1, 2)


def joined_heads(value: Value) -> Value:
    batch, heads, rows, dim = value.shape
    return ops.reshape(swapped(value, 1, 2), [batch, rows, heads * dim])


def angles_at(node: Node, table: Value, positions: Value) -> Value:
    """The rows of a table of cosines or sines."""
    require_integers(positions, "position_ids")
    return ops.gather(table, clamped(positions, node.shaped(table, "a rotary cache", [None, None]).shape[0] - 1))


def positions_from(start: Value, rows: object) -> Value:
    """[batch, rows], from each sequence's first."""
    return elementwise("add", ops.reshape(ops.cast(start, I32), [*(start.shape or [1]), 1]), indices(rows, 1, 2))


def rotated(node: Node, heads: Value, cos: Value, sin: Value, interleaved: int, dim: int = 0) -> Value:
    """`cos` and `sin` are [batch, rows, dim / 2]. A head's elements from `dim` on stay as they are."""
    ops.require_floats(heads.type, cos.type, sin.type)
    *leading, size = heads.shape
    dim = dim or size
    require(0 < dim <= static(size, "the head size") and dim % 2 == 0, f"it cannot rotate {dim} elements of {size}")
    pair, pair_axis = ([dim // 2, 2], 4) if interleaved else ([2, dim // 2], 3)
    pairs = ops.reshape(widened(ops.narrow(heads, 3, 0, dim)), [*leading, *pair])

    def factor(table: Value) -> Value:
        table = node.fitted(table, "a rotary cache", [leading[0], leading[2], dim // 2])
        batch, rows, _ = node.shaped(table, "a rotary cache", [None, None, dim // 2]).shape
        shape = [batch, 1, rows, dim // 2]
        return ops.cast(ops.reshape(table, [*shape[:pair_axis], 1, *shape[pair_axis:]]), pairs.type)

    first, second = (ops.narrow(pairs, pair_axis, number, 1) for number in range(2))
    turned = ops.concat([elementwise("negate", second), first], pair_axis)
    total = elementwise("add", elementwise("mul", pairs, factor(cos)), elementwise("mul", turned, factor(sin)))
    result = ops.cast(ops.reshape(total, [*leading, dim]), heads.type)
    return ops.concat([result, ops.narrow(heads, 3, dim, size - dim)], 3)


@rule("RotaryEmbedding")
def _rotary(
    node: Node,
    data: Value,
    cos: Value,
    sin: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    rotary_embedding_dim: int = 0,
    num_heads: int = 0,
) -> Value:
    heads = data if data.rank == 4 else split_heads(node, data, "the input", num_heads)
    if position_ids:
        cos, sin = (angles_at(node, table, position_ids) for table in (cos, sin))
    result = rotated(node, heads, cos, sin, interleaved, rotary_embedding_dim)
    return result if data.rank == 4 else joined_heads(result)


@rule(CONTRIB + "RotaryEmbedding")
def _contrib_rotary(
    node: Node,
    data: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    rotary_embedding_dim: int = 0,
    num_heads: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Value:
    require(scale == 1, "a scale is not supported")
    require(data.rank in (3, 4), f"the input must have 3 or 4 axes, got the shape {list(data.shape)}")
    width = 2 * static(node.shaped(cos, "cos_cache", [None, None]).shape[1], "the width of cos_cache")
    if position_ids.shape in ((), (1,)):
        require_integers(position_ids, "position_ids")
        position_ids = positions_from(position_ids, data.shape[-2])
    heads = num_heads or static(data.shape[-1], "the input's width") // max(width, 1)
    dim = rotary_embedding_dim or width
    cos, sin = (
        ops.narrow(node.shaped(table, "a rotary cache", cos.shape), 1, 0, min(dim, width) // 2) for table in (cos, sin)
    )
    return _rotary(
        node, data, cos, sin, position_ids, interleaved=interleaved, rotary_embedding_dim=dim, num_heads=heads
    )
