"""Graphs around a tosa.matmul. Each takes an Exact, and returns its result and the values that NumPy gives it."""

import numpy as np

from support.tosa_text import Inputs


class Exact(Inputs):
    """Its arguments are small integers, so that every type holds them and no sum is rounded."""

    def pair(self, *shape, dtype="f16", low=-2, high=3):
        values = self.random.integers(low, high, shape).astype(np.float64)
        return self.argument(values, dtype), values


def product(f, batch, rows, columns, inner, dtype="f16", turned=""):
    """`turned` names the operands, of l and r, whose inner dim is not contiguous."""
    a, x = f.pair(*((batch, inner, rows) if "l" in turned else (batch, rows, inner)), dtype=dtype)
    b, y = f.pair(*((batch, inner, columns) if "r" in turned else (batch, columns, inner)), dtype=dtype)
    a, x = (a.mT, x.swapaxes(1, 2)) if "l" in turned else (a, x)
    b, y = (b, y) if "r" in turned else (b.mT, y.swapaxes(1, 2))
    return sums(a, b), x @ y


def sums(a, b, zero_points=None):
    """Of rank 3, with no rounding after it."""
    zero_points = zero_points or [a.function.const([0], own.dtype) for own in (a, b)]
    shape, dtype = (*a.shape[:2], b.shape[2]), "i32" if a.dtype == "i8" else "f32"
    return a.function.op("tosa.matmul", [a, b, *zero_points], shape, dtype)


def linear(f, x, values, columns, dtype="f16"):
    w, weights = f.pair(columns, x.shape[-1], dtype=dtype, low=-1, high=2)
    return (x.reshape(-1, x.shape[-1]) @ w.mT).reshape(*x.shape[:-1], columns), values @ weights.T


def bias_relu_residual(f, rows=24, columns=72, inner=96):
    y, wanted = linear(f, *f.pair(rows, inner), columns)
    (bias, biases), (residual, residuals) = f.pair(columns), f.pair(rows, columns)
    return (y + bias).maximum(0) + residual, np.maximum(wanted + biases, 0) + residuals


def gated(f):
    x = f.pair(2, 9, 64, dtype="bf16")
    (gate, gates), (up, ups) = (linear(f, *x, 40, "bf16") for _ in range(2))
    return gate * gate.map("sigmoid") * up, gates / (1 + np.exp(-gates)) * ups


def two_layers(f):
    y, wanted = linear(f, *f.pair(9, 16), 24)
    z, second = linear(f, y, wanted, 24)
    return y + z, wanted + second


def into_heads(f):
    y, wanted = linear(f, *f.pair(2, 5, 32), 48)
    return y.reshape(2, 5, 3, 16).permute(0, 2, 1, 3) * 0.25, wanted.reshape(2, 5, 3, 16).swapaxes(1, 2) / 4


def from_heads(f):
    x, values = f.pair(2, 4, 5, 16)
    return linear(f, x.permute(0, 2, 1, 3).reshape(2, 5, 64), values.swapaxes(1, 2).reshape(2, 5, 64), 24)


def turned_result(f):
    y, wanted = product(f, 2, 24, 40, 32)
    return y.mT, wanted.swapaxes(1, 2)


def shared_weights(f):
    (x, values), (w, weights) = f.pair(6, 3, 40), f.pair(1, 40, 24)
    return x @ w.tile(6, 1, 1), values @ weights


def gram_matrix(f):
    x, values = f.pair(2, 20, 24)
    return x @ x.mT, values @ values.swapaxes(1, 2)


def summed_in_f16(f):
    (x, values), (w, weights), zero = f.pair(1, 6, 40), f.pair(1, 16, 40), f.const([0], "f16")
    return f.op("tosa.matmul", [x, w.mT, zero, zero], (1, 6, 16), "f16"), values @ weights.swapaxes(1, 2)


def masked_by_position(f):
    y, wanted = product(f, 1, 12, 20, 16)
    return y.fill(f.arange(20) > f.arange(12).reshape(12, 1), 7), np.where(np.tri(12, 20), wanted, 7)


def by_ones(f):
    x, values = f.pair(3, 5, 24)
    return x @ f.const(1, "f16", (3, 24, 8)), values @ np.ones((24, 8))


def gathered_rows(f):
    (table, values), (indices, numbers) = f.pair(30, 32), f.pair(11, dtype="i32", low=0, high=30)
    return linear(f, table.take(indices), values[numbers.astype(int)], 16)


def slices(f):
    (x, values), (w, weights) = f.pair(1, 20, 70), f.pair(1, 60, 50)
    return x.slice(2, 3, 41) @ w.slice(1, 8, 41).slice(2, 1, 33), values[..., 3:44] @ weights[:, 8:49, 1:34]


def widened(f):
    (x, values), (w, weights) = f.pair(1, 20, 64, dtype="bf16"), f.pair(1, 64, 32, dtype="bf16")
    return x.cast("f32") @ w.cast("f32"), values @ weights


def narrowed(f):
    (x, values), (w, weights) = f.pair(1, 20, 72, dtype="f32"), f.pair(1, 72, 32, dtype="i8")
    return x.cast("f16") @ w.cast("f16"), values @ weights


def int8_weights(f, rows=4, columns=48, inner=128, stored="i8"):
    (x, values), (w, weights) = f.pair(rows, inner), f.pair(columns, inner, dtype=stored)
    scale, scales = f.pair(columns, 1)
    return x @ (w.cast("f16") * scale).mT, values @ (weights * scales).T


def fp8_weights(f):
    return int8_weights(f, stored="f8E4M3FN")


def turned_int8_weights(f):
    (x, values), (w, weights), (scale, scales) = f.pair(7, 72), f.pair(72, 48, dtype="i8"), f.pair(48)
    return x @ ((w.cast("f16") - 1) * scale), values @ ((weights - 1) * scales)


def int4_weights(f, rows=3, columns=32, inner=128):
    """Two in a byte, the low one first, with a scale for each 32."""
    (x, values), (w, packed) = f.pair(rows, inner), f.pair(columns, inner // 2, 1, dtype="i8", low=-128, high=128)
    scale, scales = f.pair(columns, inner // 32, 1)
    raised = w.map("logical_left_shift", f.const([4, 0], "i8"))
    nibbles = raised.map("arithmetic_right_shift", 4, attributes="round = false").reshape(columns, -1, 32)
    numbers = ((packed.astype(np.int8) << np.int8([4, 0])) >> 4).reshape(columns, -1, 32)
    return x @ (nibbles.cast("f16") * scale).reshape(columns, inner).mT, values @ (numbers * scales).reshape(
        -1, inner
    ).T


def both_quantised(f, stored="i8"):
    """With a scale for each row, and one for each column."""
    (x, values), (w, weights) = f.pair(9, 80, dtype=stored), f.pair(24, 80, dtype=stored)
    (row_scale, rows), (column_scale, columns) = f.pair(9, 1, dtype="f32"), f.pair(24, 1, dtype="f32")
    y = (x.cast("f32") * row_scale).cast("f16") @ (column_scale * w.cast("f32")).cast("f16").mT
    return y, (values * rows) @ (weights * columns).T


def scaled_along_the_sum(f):
    (x, values), (w, weights), (scale, scales) = f.pair(5, 64), f.pair(24, 64, dtype="i8"), f.pair(64)
    return x @ (w.cast("f16") * scale).mT, values @ (weights * scales).T


def requantised(f):
    (y, wanted), (scale, scales) = product(f, 1, 20, 48, 64, "i8"), f.pair(48, dtype="f32", low=1, high=30)
    return (y.cast("f32") * scale * 0.25).cast("i8"), np.clip(np.rint(wanted * scales / 4), -128, 127)


def zero_points(f):
    (a, x), (b, y) = (f.pair(2, *shape, dtype="i8", low=-128, high=128) for shape in ((5, 1500), (1500, 24)))
    zero, zeros = f.pair(1, dtype="i8", low=100, high=128)
    return sums(a, b, [f.const([-128], "i8"), zero]), (x + 128) @ (y - zeros)


def constant_weights(f, columns=40, inner=50):
    (x, values), weights = f.pair(5, inner), f.random.integers(-2, 3, (inner, columns))
    return x @ f.const(weights, "f16"), values @ weights


# With the number of its kernels, where none is split.
FUSED = {
    bias_relu_residual: 1,
    gated: 2,
    two_layers: 2,
    into_heads: 1,
    from_heads: 1,
    turned_result: 1,
    shared_weights: 1,
    gram_matrix: 1,
    summed_in_f16: 1,
    masked_by_position: 1,
    by_ones: 2,
    gathered_rows: 2,
    slices: 1,
    widened: 1,
    narrowed: 1,
    int8_weights: 1,
    fp8_weights: 1,
    turned_int8_weights: 1,
    int4_weights: 1,
    scaled_along_the_sum: 1,
    requantised: 1,
    constant_weights: 1,
}
