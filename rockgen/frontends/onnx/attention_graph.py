"""One attention in plain TOSA, spelled so that its masks fold. Each of ONNX's attention ops fills one in."""

from __future__ import annotations

import math
from typing import NamedTuple

from rockgen.core.dtypes import I1, I32
from rockgen.core.polynomials import highest
from rockgen.errors import require
from rockgen.frontends import tensor_ops as ops
from rockgen.frontends.onnx.math_nodes import widened
from rockgen.frontends.onnx.node_rules import Node, indices, require_integers, static, swapped
from rockgen.frontends.tensor_ops import Value, elementwise


class Stages(NamedTuple):
    """In the order of Attention's qk_matmul_output_mode, and then the result."""

    scaled: Value
    capped: Value
    masked: Value
    probabilities: Value
    output: Value


def per_batch(node: Node, value: Value, what: str, batch: object) -> Value:
    """Integers, one for each sequence or one for all, as i32 of [batch, 1, 1, 1]."""
    require_integers(value, what)
    line = node.fitted(ops.reshape(value, [math.prod(value.shape)]), what, [batch])
    return ops.reshape(ops.cast(line, I32), [*line.shape, 1, 1, 1])


class AttentionGraph:
    """Q, K and V are [batch, heads, rows or keys, dim]."""

    def __init__(self, node: Node, queries: Value, keys: Value, values: Value) -> None:
        ops.require_floats(queries.type, values.type)
        ops.require_alike(queries, keys)
        batch, heads, rows, dim = node.shaped(queries, "Q", [None] * 4).shape
        keys = node.shaped(keys, "K", [batch, None, None, static(dim, "the head size")])
        values = node.shaped(values, "V", [*keys.shape[:3], None])
        kv_heads, count = keys.shape[1:3]
        require(0 not in (kv_heads, dim) and heads % kv_heads == 0, f"{kv_heads} KV heads cannot serve {heads} of Q")
        self._node, self._queries, self._keys, self._values = node, queries, keys, values
        self.shape = batch, heads, rows, count
        self._row, self._key = indices(rows, 2, 4), indices(count, 3, 4)
        self._kept: list[Value] = []
        self._biases: list[Value] = []

    def add_mask(self, mask: Value, what: str) -> None:
        """Bools say which keys are kept, and numbers are added to the scores."""
        (self._kept if mask.type == I1 else self._biases).append(self._node.fitted(mask, what, self.shape))

    def keep_up_to(self, last: Value, look_back: int = -1) -> None:
        """A negative `look_back` is no window."""
        self._kept.append(elementwise("greater_equal", last, self._key))
        if 0 <= look_back < highest(self.shape[3]):
            self._kept.append(elementwise("greater_equal", self._key, elementwise("sub", last, look_back)))

    def keep_band(self, offset: Value, behind: int = -1, ahead: int = 0) -> None:
        """Around the diagonal `key = row + offset`. A negative side has no limit."""
        distance, reach = elementwise("sub", self._key, self._row), highest(self.shape[2]) + highest(self.shape[3])
        if 0 <= ahead < reach:
            self._kept.append(elementwise("greater_equal", offset, elementwise("sub", distance, ahead)))
        if 0 <= behind < reach:
            self._kept.append(elementwise("greater_equal", elementwise("add", distance, behind), offset))

    def build(self, scale: float | None, softcap: float = 0.0, sinks: Value | None = None) -> Stages:
        """`sinks` has a score for each head. A row with no key gives 0."""
        queries, (batch, heads, rows, count) = self._queries, self.shape
        product = ops.matmul(queries, swapped(self._repeated(self._keys)), widened(queries).type)
        scaled = elementwise("mul", product, queries.shape[3] ** -0.5 if scale is None else scale)
        scores = capped = scaled
        if softcap > 0:
            scores = capped = elementwise("mul", elementwise("tanh", elementwise("mul", scaled, 1 / softcap)), softcap)
        for bias in self._biases:
            scores = elementwise("add", scores, ops.cast(bias, scores.type))
        for kept in self._kept:
            scores = elementwise("select", kept, scores, -math.inf)
        if sinks:
            column = ops.reshape(self._node.fitted(sinks, "head_sink", [heads]), [math.prod(sinks.shape), 1, 1])
            column = ops.expand(ops.cast(column, scores.type), [batch, heads, rows, 1])
            weights = ops.narrow(ops.softmax(ops.concat([scores, column], 3), 3), 3, 0, count)
        else:
            weights = ops.softmax(scores, 3)
            if self._kept or self._biases:
                is_empty = elementwise("equal", ops.reduce_axis("max", scores, 3), -math.inf)
                weights = elementwise("select", is_empty, 0, weights)
        output = ops.matmul(ops.cast(weights, self._values.type), self._repeated(self._values), queries.type)
        return Stages._make(ops.cast(stage, queries.type) for stage in (scaled, capped, scores, weights, output))

    def _repeated(self, matrices: Value) -> Value:
        (batch, kv_heads, *rest), heads = matrices.shape, self.shape[1]
        groups = ops.expand(
            ops.reshape(matrices, [batch, kv_heads, 1, *rest]), [batch, kv_heads, heads // kv_heads, *rest]
        )
        return ops.reshape(groups, [batch, heads, *rest])
