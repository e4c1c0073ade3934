"""Graphs of the work around attentions and products. Each takes a Function and returns its results."""

import numpy as np


def rms_norm(x, weight):
    wide = x.cast("f32")
    return (wide * ((wide * wide).reduce("sum") * (1 / x.shape[-1]) + 1e-5).map("rsqrt")).cast(x.dtype) * weight


def rotated(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + (x.slice(x.rank - 1, half, half) * -1).concat(x.slice(x.rank - 1, 0, half)) * sin


def integers(f, low, high, *shape, dtype="i32"):
    return f.argument(f.random.integers(low, high, shape), dtype)


def gated(f):
    x = f.data(3, 5, 64, dtype="f16")
    return [x * x.map("sigmoid") * f.data(3, 5, 64, dtype="f16") + f.data(64, dtype="f16")]


def gelu(f):
    x = f.data(7, 3, dtype="bf16")
    return [x * ((x * 0.7071).map("erf") + 1) * 0.5]


def odd_lines(f):
    return [f.data(16, 3, dtype="f16") + f.data(3, dtype="f16") * f.data(16, 1, dtype="f16")]


def rope(f):
    x = f.data(2, 5, 3, 32, dtype="f16").permute(0, 2, 1, 3)
    return [rotated(x, f.data(5, 32, dtype="f16"), f.data(5, 32, dtype="f16"))]


def interleaved_rope(f):
    x, cos, sin = f.data(6, 16, 2, dtype="f16"), f.data(16, 1, dtype="f16"), f.data(16, 1, dtype="f16")
    even, odd = x.slice(2, 0, 1), x.slice(2, 1, 1)
    return [(even * cos - odd * sin).concat(odd * cos + even * sin)]


def rearranged(f):
    x = f.data(3, 5, 8).concat(f.data(3, 2, 8) * 2, f.data(3, 1, 8), axis=1)
    return [x.pad(0, 1, 2, 0, 3, 5, value=7).reverse(2).slice(1, 1, 8).tile(1, 2, 1).reverse(0)]


def transposed(f):
    return [f.data(2, 48, 64, dtype="f16").mT + f.data(2, 64, 48, dtype="f16")]


def embedding(f):
    words = f.data(50, 64, dtype="f16").take(integers(f, 0, 50, 2, 7, dtype="i64"))
    x = (words + f.data(9, 64, dtype="f16").take(f.arange(7))).cast("f32")
    centred = x - x.reduce("sum") * (1 / 64)
    return [(centred * ((centred * centred).reduce("sum") * (1 / 64) + 1e-5).map("rsqrt")).cast("f16")]


def gather_of_a_concatenation(f):
    table = f.data(5, 6).reverse(0).concat(f.arange(18).cast("f32").reshape(3, 6), axis=0)
    return [table.take(integers(f, 0, 8, 5).take(integers(f, 0, 5, 11)))]


def int4(f):
    packed = integers(f, -128, 128, 4, 32, 1, dtype="i8")
    shifts = f.const([4, 0], "i8")
    nibbles = packed.map("logical_left_shift", shifts).map("arithmetic_right_shift", 4, attributes="round = false")
    return [nibbles.reshape(4, 2, 32).cast("f16") * f.data(4, 2, 1, dtype="f16")]


def norm(f):
    return [rms_norm(f.data(5, 1000, dtype="f16"), f.data(1000, dtype="f16"))]


def norm_then_rope(f):
    x = rms_norm(f.data(5, 3, 64, dtype="bf16"), f.data(64, dtype="bf16")).permute(1, 0, 2)
    return [rotated(x, f.data(5, 64, dtype="bf16"), f.data(5, 64, dtype="bf16"))]


def softmax(f):
    return [(f.data(3, 77) * 20).softmax()]


def long_softmax(f):
    return [(f.data(2, 16411) * 20).softmax() * 1000]


def softmax_down_columns(f):
    return [f.data(2, 37, 24, dtype="f16").softmax(1)]


def group_norm(f):
    x = f.data(2, 12, 5, 4).reshape(2, 3, 4, 20)
    mean = x.reduce("sum", 3).reduce("sum", 2) * (1 / 80)
    return [(x - mean).reshape(2, 12, 5, 4) * f.data(12, 1, 1)]


def variance_in_f64(f):
    """f32 would lose all of it."""
    x = f.argument(4096 + f.random.integers(-9, 9, (3, 300)) / 8, "f32").cast("f64")
    mean = x.reduce("sum") * (1 / 300)
    return [((x * x).reduce("sum") * (1 / 300) - mean * mean).cast("f32")]


def column_sums(f):
    return [f.data(300, 16).reduce("sum", 0).map("tanh")]


def log_sum(f):
    return [f.data(9, 130).logsumexp()]


def argmax(f):
    return [f.argument(np.round(f.random.uniform(0, 9, (3, 600))), "f16").argmax(1)]


def wide_sum(f):
    return [integers(f, -(2**40), 2**40, 3, 200, dtype="i64").reduce("sum")]


def all_and_any(f):
    return [(f.data(6, 5, 70) > -0.98).reduce("all").reduce("any", 0)]


def scatter(f):
    slots = f.argument([[4, 0, 2], [1, 5, 3]], "i32")
    return [f.data(2, 6, 16, dtype="f16").scatter(slots, f.data(2, 3, 16, dtype="f16") * 2)]


def flat_scatter(f):
    """As torch-mlir writes cache[:, position] = new."""
    cache, new = f.data(3, 10, 16, dtype="f16"), f.data(3, 1, 16, dtype="f16")
    places = f.arange(3).reshape(3, 1) * 160 + f.argument([7], "i64").cast("i32") * 16 + f.arange(16)
    return [cache.reshape(1, 480, 1).scatter(places.reshape(1, 48), new.reshape(1, 48, 1)).reshape(3, 10, 16)]


def replaced_slice(f):
    cache = f.data(3, 10, 16)
    return [cache.slice(1, 0, 4).concat(f.data(3, 2, 16).map("abs"), cache.slice(1, 6, 4), axis=1)]


def selected_row(f):
    cache, is_new = f.data(3, 10, 16), f.arange(10).equals(f.argument([6], "i32")).reshape(10, 1)
    return [is_new.map("select", f.data(3, 1, 16), cache)]


UPDATES = [scatter, flat_scatter, replaced_slice, selected_row]
ONE_KERNEL = [
    *(gated, gelu, odd_lines, rope, interleaved_rope, rearranged, transposed, embedding, gather_of_a_concatenation),
    *(int4, norm, norm_then_rope, softmax, long_softmax, softmax_down_columns, group_norm, column_sums, log_sum),
    *(argmax, wide_sum, variance_in_f64, *UPDATES),
]
