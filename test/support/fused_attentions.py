"""Graphs of an attention with work around it, and of two products. Each takes a Layer and returns its results."""

import numpy as np

from support.fused_work import integers, rotated
from support.tosa_text import Inputs


class Layer:
    def __init__(self, f=None, rows=1, keys=200, dim=64, batch=2, heads=4, kv_heads=2, dtype="f16"):
        self.f, self.rows, self.keys, self.dim, self.dtype = f or Inputs(), rows, keys, dim, dtype
        self.batch, self.heads, self.kv_heads = batch, heads, kv_heads

    def data(self, *shape):
        return self.f.data(*shape, dtype=self.dtype)

    def rows_like(self):
        """As a projection leaves it."""
        return self.data(self.batch, self.rows, self.heads, self.dim).permute(0, 2, 1, 3)

    def cache(self, keys=None):
        return self.data(self.batch, self.kv_heads, keys or self.keys, self.dim)

    def bytes(self, dtype, *shape):
        return self.f.argument(self.f.random.integers(-127, 128, shape) / (1 if dtype == "i8" else 4), dtype)

    def scales(self, *shape, dtype=None):
        return self.f.argument(self.f.random.uniform(0.005, 0.02, shape), dtype or self.dtype)

    def repeated(self, x):
        return x.repeat(self.heads // x.shape[1], 1) if x.shape[1] != self.heads else x

    def scores(self, q=None, k=None):
        return ((q or self.rows_like()) @ self.repeated(k or self.cache()).mT).cast("f32") * 0.5

    def weigh(self, scores, v=None):
        return scores.softmax().cast(self.dtype) @ self.repeated(v or self.cache())

    def attend(self, q=None, k=None, v=None):
        return self.weigh(self.scores(q, k), v)

    def rope(self, x):
        return rotated(x, self.data(x.shape[2], self.dim), self.data(x.shape[2], self.dim))

    def is_future(self):
        return self.f.arange(self.keys) > self.f.arange(self.rows).reshape(self.rows, 1)


def rope_on_q(n):
    return [n.attend(n.rope(n.rows_like()))]


def interleaved_rope_on_q(n):
    q = n.rows_like()
    pairs, (cos, sin) = q.reshape(*q.shape[:3], n.dim // 2, 2), (n.data(n.rows, n.dim // 2, 1) for _ in "cs")
    even, odd = pairs.slice(4, 0, 1), pairs.slice(4, 1, 1)
    return [n.attend((even * cos - odd * sin).concat(odd * cos + even * sin).reshape(*q.shape))]


def narrowed_operands(n):
    q = n.f.data(n.batch, n.heads, n.rows, n.dim)
    k, v = (n.f.data(n.batch, n.kv_heads, n.keys, n.dim) for _ in "kv")
    return [n.attend(*(x.cast(n.dtype) for x in (q, k, v)))]


def quantised_q_and_k(n):
    q, k = ((x * 3).cast("i8") for x in (n.rows_like(), n.cache()))
    return [n.weigh((q @ n.repeated(k).mT).cast("f32") * 0.05)]


def latent(n):
    cache = n.cache()
    return [n.attend(n.rope(n.rows_like()) * 0.25, cache, cache.slice(3, 0, n.dim * 8 // 9 // 8 * 8)) * 2]


def biases(n):
    q, k, v = (x + n.data(x.shape[1], 1, n.dim) for x in (n.rows_like(), n.cache(), n.cache()))
    return [n.attend(q, k, v)]


def rope_on_repeated_k(n):
    return [n.attend(k=n.rope(n.repeated(n.cache())))]


def bias_on_transposed_k(n):
    return [n.attend(k=(n.data(n.batch, n.kv_heads, n.dim, n.keys) + n.data(n.dim, 1)).mT)]


def past_and_new(n):
    k, v = (n.cache(n.keys - 3).concat(n.cache(3), axis=2) for _ in "kv")
    return [n.attend(k=k, v=v)]


def past_and_rotated_new(n):
    return [n.attend(k=n.cache(n.keys - 2).concat(n.rope(n.cache(2)), axis=2))]


def int4_cache(n):
    def unpacked(is_signed):
        packed = integers(n.f, -128, 128, n.batch, n.kv_heads, n.keys, n.dim // 2, 1, dtype="i8")
        if is_signed:
            high = packed.map("logical_left_shift", n.f.const([4, 0], "i8"))
            nibbles = high.map("arithmetic_right_shift", 4, attributes="round = false")
        else:
            nibbles = packed.map("bitwise_and", 15).concat(packed.map("logical_right_shift", 4)) - 8
        return nibbles.cast(n.dtype).reshape(*packed.shape[:3], n.dim) * (n.scales(*packed.shape[:3], 1) * 8)

    return [n.attend(k=unpacked(True), v=unpacked(False))]


def zero_points(n):
    shape = n.batch, n.kv_heads, n.keys
    k, v = ((n.bytes("i8", *shape, n.dim).cast(n.dtype) - n.data(*shape, 1) * 9) * n.scales(*shape, 1) for _ in "kv")
    return [n.attend(k=k, v=v)]


def _dequantised(n, dtype, *scale_shape):
    def operand():
        stored = n.bytes(dtype, n.batch, n.kv_heads, n.keys, n.dim)
        return (stored.cast("f32") * n.scales(*scale_shape, dtype="f32")).cast(n.dtype)

    return [n.attend(k=operand(), v=operand())]


def int8_per_key(n):
    return _dequantised(n, "i8", n.batch, n.kv_heads, n.keys, 1)


def fp8_per_head(n):
    return _dequantised(n, "f8E4M3FN", n.kv_heads, 1, 1)


def int8_v_with_a_constant_scale(n):
    return [n.attend(v=n.repeated(n.bytes("i8", n.batch, n.kv_heads, n.keys, n.dim)).cast(n.dtype) * 0.01)]


def int8_in_groups(n):
    def operand():
        shape = n.batch, n.kv_heads, n.keys
        return (n.bytes("i8", *shape, 2, n.dim // 2).cast(n.dtype) * n.scales(*shape, 2, 1)).reshape(*shape, n.dim)

    return [n.attend(k=operand(), v=operand())]


def paged_int8(n):
    table = integers(n.f, 0, 20, n.batch, n.keys // 8)

    def operand():
        stored, scales = n.bytes("i8", 20, 8, n.kv_heads, n.dim), n.scales(20, 8, n.kv_heads, 1)
        pages = stored.take(table).cast(n.dtype) * scales.take(table)
        return pages.reshape(n.batch, n.keys, n.kv_heads, n.dim).permute(0, 2, 1, 3)

    return [n.attend(k=operand(), v=operand())]


def gated(n):
    output = n.attend().permute(0, 2, 1, 3).reshape(n.batch, n.rows, n.heads * n.dim)
    return [output * n.data(*output.shape).map("sigmoid")]


def scaled_with_a_residual(n):
    return [(n.attend() * 0.5).cast("f32") + n.rows_like().cast("f32")]


def quantised_output(n):
    return [(n.attend().cast("f32") * 700).cast("i8")]


def fp8_output(n):
    return [(n.attend().cast("f32") * n.scales(n.heads, 1, 1, dtype="f32").map("reciprocal")).cast("f8E4M3FN")]


def lse_in_base_2(n):
    scores = n.scores()
    return [n.weigh(scores) * 3, scores.logsumexp() * 1.442695 - n.f.data(n.heads, 1, 1)]


def gated_by_lse(n):
    scores = n.scores()
    output = n.weigh(scores)
    return [output * (scores.logsumexp() - n.f.data(n.heads, 1, 1) * 9).map("sigmoid").cast(n.dtype)]


def finite_fill(n):
    """The first sequence is empty, so its rows come from the second pass."""
    lengths = n.f.argument(np.arange(n.batch) * 77, "i32").reshape(n.batch, 1, 1, 1)
    scores = n.scores(n.rope(n.rows_like()), n.cache() + n.data(n.dim)).fill(n.f.arange(n.keys) >= lengths, -1e4)
    return [n.weigh(scores) * 4 + n.rows_like(), (scores.logsumexp() * 0.01).map("tanh")]


def everything(n):
    k, v = (n.cache(n.keys - 1).concat(n.cache(1), axis=2) for _ in "kv")
    scores = n.scores(n.rope(n.rows_like()), k)
    return [n.weigh(scores, v * 2) * n.rows_like().map("sigmoid"), scores.logsumexp() * 2]


def two_products(n):
    return [(n.rows_like() @ n.repeated(n.cache()).mT) @ n.repeated(n.cache())]


def perceptron(n):
    hidden = n.data(n.rows, n.dim) @ n.data(n.dim, n.keys) + n.data(n.keys)
    return [(hidden * hidden.map("sigmoid")) @ n.data(n.keys, n.dim) + n.data(n.dim)]


def causal_sigmoid(n):
    weights = (n.scores(n.rope(n.rows_like())) - 1).map("sigmoid").fill(n.is_future(), 0)
    return [weights.cast(n.dtype) @ n.repeated(n.cache())]


QKV = ["queries", "keys", "values"]
# What each graph's attention fuses, in a decode.
FUSED = {
    rope_on_q: ["queries"],
    interleaved_rope_on_q: ["queries"],
    narrowed_operands: QKV,
    quantised_q_and_k: ["queries", "keys"],
    latent: ["queries", "output"],
    biases: QKV,
    rope_on_repeated_k: ["keys"],
    bias_on_transposed_k: ["keys"],
    past_and_new: ["keys", "values"],
    past_and_rotated_new: ["keys"],
    int4_cache: ["keys", "values"],
    zero_points: ["keys", "values"],
    int8_per_key: [],
    fp8_per_head: [],
    int8_v_with_a_constant_scale: [],
    int8_in_groups: [],
    paged_int8: [],
    gated: ["output"],
    scaled_with_a_residual: ["output"],
    quantised_output: ["output"],
    fp8_output: ["output"],
    lse_in_base_2: ["output", "lse"],
    gated_by_lse: ["output"],
    finite_fill: ["queries", "keys", "output", "lse"],
    everything: [*QKV, "output", "lse"],
    two_products: [],
    perceptron: ["output"],
    causal_sigmoid: ["queries"],
}
