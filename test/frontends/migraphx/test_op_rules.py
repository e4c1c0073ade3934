"""Each op computes what NumPy does. -pv cannot show that, since its reference comes from the same TOSA."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

import rockgen
from rockgen.frontends.migraphx.op_rules import RULES
from support.migraphx_text import function, shaped

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.uniform(-3, 3, (2, 2, 3, 4)).astype("f4")
POSITIVE, ROW = np.abs(X) + 0.1, Y[0, :1]
S8, T8 = np.array([-128, -7, -1, 0, 5, 127], "i1"), np.array([3, 2, -1, 9, -2, 127], "i1")
U8, V8 = np.array([0, 1, 127, 128, 200, 255], "u1"), np.array([9, 1, 128, 127, 3, 254], "u1")
U32, V32 = np.array([1, 2**31, 2**32 - 1], "u4"), np.array([2**31, 7, 2**31 + 1], "u4")
FRACTIONS = np.array([-300.7, -2.5, -0.9, 0.5, 1.5, 2.5, 126.9, 300.2], "f4")
A8, B8 = RANDOM.integers(-128, 128, (2, 2, 4, 4)).astype("i1")
HALF, THREE = np.array([0.5], "f4"), np.array([3], "i1")


def halves(packed, axis):
    low, high = packed.astype("i4") & 15, packed.astype("i4") >> 4
    low = np.where(low > 7, low - 16, low) if packed.dtype.kind == "i" else low
    shape = [2 * size if number == axis else size for number, size in enumerate(packed.shape)]
    return np.stack([low, high], axis + 1).reshape(shape).astype(packed.dtype)


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


# The op with its attributes, its operands, its result, and any strides of that.
FLOATS = [
    ("abs", [X], np.abs(X)),
    ("ceil", [X], np.ceil(X)),
    ("floor", [X], np.floor(X)),
    ("erf", [X], np.vectorize(math.erf, "f")(X)),
    ("exp", [X], np.exp(X)),
    ("log", [POSITIVE], np.log(POSITIVE)),
    ("neg", [X], -X),
    ("recip", [X], 1 / X),
    ("relu", [X], np.maximum(X, 0)),
    ("leaky_relu {alpha = 0.25 : f32}", [X], np.where(X > 0, X, X / 4)),
    ("rsqrt", [POSITIVE], POSITIVE**-0.5),
    ("sqrt", [np.array([0, 2, np.inf], "f4")], np.array([0, 2**0.5, np.inf], "f4")),
    ("sigmoid", [X], 1 / (1 + np.exp(-X))),
    ("tanh", [X], np.tanh(X)),
    ("add", [X, ROW], X + ROW),
    ("sub", [ROW, X], ROW - X),
    ("mul", [X, Y], X * Y),
    ("div", [X, Y], X / Y),
    ("pow", [POSITIVE, Y], POSITIVE**Y),
    ("max", [X, Y], np.maximum(X, Y)),
    ("min", [X, Y], np.minimum(X, Y)),
    ("greater", [X, Y], (X > Y).astype("f4")),
    ("less", [X, Y], (X < Y).astype("f4")),
    ("clip", [X, -POSITIVE / 2, Y], np.minimum(np.maximum(X, -POSITIVE / 2), Y)),
    ("softmax {axis = 1 : i64}", [X], softmax(X, 1)),
    ("softmax {axis = -1}", [X], softmax(X, 2)),
    ("reduce_sum {axes = [0, 2]}", [X], X.sum((0, 2), keepdims=True)),
    ("reduce_max {axes = [1 : i64]}", [X], X.max(1, keepdims=True)),
    ("reduce_min {axes = [-1]}", [X], X.min(2, keepdims=True)),
    ("reduce_mean {axes = [1, 2]}", [X], X.mean((1, 2), keepdims=True)),
    ("reduce_mean {axes = [0]}", [np.full(8, 6e4, "f2")], np.full(1, 6e4, "f2")),
]
INTEGERS = [
    ("add", [U8, V8], U8 + V8),
    ("mul", [S8, T8], S8 * T8),
    ("neg", [T8], -T8),
    ("abs", [U8], U8),
    ("relu", [S8], np.maximum(S8, 0)),
    ("relu", [U8], U8),
    ("div", [S8, T8], np.trunc(S8 / T8).astype("i1")),
    ("div", [U8, V8], U8 // V8),
    ("div", [U32, V32], U32 // V32),
    ("equal", [S8, T8], (S8 == T8).astype("i1")),
    ("greater", [U8, V8], (U8 > V8).astype("u1")),
    ("greater", [U32, V32], (U32 > V32).astype("u4")),
    ("greater_or_equal", [S8, T8], (S8 >= T8).astype("i1")),
    ("clip", [U8, V8 // 2, V8], np.clip(U8, V8 // 2, V8)),
    ("reduce_max {axes = [0]}", [U8], U8[-1:]),
    ("reduce_mean {axes = [0]}", [U8], np.array([118], "u1")),
    ("where", [S8 * 2, U8, V8], np.where(S8 * 2, U8, V8)),
]
CONVERSIONS = [
    ("convert", [X], X.astype("f2")),
    ("convert", [X], X.astype(bfloat16)),
    ("convert", [FRACTIONS], np.array([-128, -2, 0, 0, 1, 2, 126, 127], "i1")),
    ("convert", [FRACTIONS], np.array([0, 0, 0, 0, 1, 2, 126, 255], "u1")),
    *(("convert", [given], given.astype(to)) for given in (S8, U8, U32) for to in ("f4", "i4", "u4", "i1", "u2")),
    ("dequantizelinear", [U8, HALF, V8], (U8.astype("f4") - V8) / 2),
    ("dequantizelinear", [S8, HALF.astype("f2")], S8.astype("f2") / 2),
    ("dequantizelinear", [np.array([100_000], "i4"), HALF.astype("f2")], np.array([50_000], "f2")),
    ("quantizelinear", [FRACTIONS, HALF * 2], np.array([-128, -2, -1, 0, 2, 2, 127, 127], "i1")),
    ("quantizelinear", [FRACTIONS / 2, HALF, THREE], np.array([-128, 1, 2, 3, 5, 5, 127, 127], "i1")),
    ("quantizelinear", [FRACTIONS * 1e10, HALF, V8[-1:]], np.array([0, 0, 0, 255, 255, 255, 255, 255], "u1")),
    ("quantizelinear", [FRACTIONS * 1e10, HALF], np.array([-(2**31)] * 3 + [2**31 - 1] * 5, "i4")),
    ("quantizelinear", [FRACTIONS * 200, HALF * 2], np.clip(FRACTIONS * 200, -65504, 65504).astype("f2")),
    *((f"unpack {{axis = {axis}}}", [a], halves(a, axis)) for a in (A8, A8.view("u1")) for axis in (1, 2)),
    ("unpack {axis = 2, isUnsigned = true}", [A8], halves(A8.view("u1"), 2).astype("i1")),
]
SHAPES_AND_PRODUCTS = [
    ("reshape {dims = [4, -1]}", [X], X.reshape(4, 6)),
    ("flatten {axis = 1}", [X], X.reshape(2, 12)),
    ("transpose {permutation = [2, 0, 1]}", [X], X.transpose(2, 0, 1)),
    ("slice {axes = [2, 1], starts = [1, -2], ends = [3, 99]}", [X], X[:, 1:, 1:3]),
    ("broadcast {axis = 1, out_lens = [4, 4, 4]}", [ROW[0]], np.broadcast_to(ROW[0, :, None], (4, 4, 4))),
    ("multibroadcast {out_lens = [4, 4]}", [ROW[0]], np.broadcast_to(ROW, (4, 4)), [0, 1]),
    ("multibroadcast {out_lens = [4, 4]}", [ROW[0]], np.broadcast_to(ROW.T, (4, 4)), [1, 0]),
    ("multibroadcast {out_lens = [2, 3, 4]}", [X[:, :1]], np.broadcast_to(X[:, :1], X.shape), [4, 0, 1]),
    ("dot", [X, Y.mT], X @ Y.mT),
    ("dot", [X, Y[0].T], X @ Y[0].T),
    ("quant_dot", [A8, B8], A8.astype("i4") @ B8),
    ("quant_dot", [A8, A8[0] * HALF / 64, B8, HALF], (A8 * (A8[0] * HALF / 64)) @ (B8 * HALF)),
]
GROUPS = {"floats": FLOATS, "integers": INTEGERS, "conversions": CONVERSIONS, "shapes": SHAPES_AND_PRODUCTS}


def test_every_op_has_a_case():
    assert {case[0].split()[0] for cases in GROUPS.values() for case in cases} == RULES.keys() - {"literal"}


@pytest.mark.parametrize("cases", GROUPS.values(), ids=GROUPS)
def test_ops_agree_with_numpy(cases):
    inputs, lines = [], []
    for number, (op, operands, result, *strides) in enumerate(cases):
        name, _, attributes = op.partition(" ")
        form = "{} scaled by {}, {} scaled by {}" if len(operands) == 4 else ", ".join(["{}"] * len(operands))
        uses = form.format(*(f"%a{len(inputs) + at}" for at in range(len(operands))))
        types = (
            f"{form.format(*map(shaped, operands))} {'to' if name == 'convert' else '->'} {shaped(result, *strides)}"
        )
        lines.append(f"%r{number} = migraphx.{name} {uses} {attributes} : {types}")
        inputs += map(np.ascontiguousarray, operands)
    text = function(map(shaped, inputs), lines, {f"%r{at}": shaped(case[2]) for at, case in enumerate(cases)})
    for line, got, (_, _, wanted, *_) in zip(lines, rockgen.compile(text, arch="gfx942")(*inputs), cases, strict=True):
        assert got.dtype == wanted.dtype, line
        tolerance = 1e-5 if wanted.dtype == np.float32 else 0
        np.testing.assert_allclose(got.astype("f8"), wanted.astype("f8"), tolerance, tolerance, err_msg=line)


def test_literals_in_each_spelling():
    literals = {
        "[[1, -2], [3, 4]]": np.array([[1, -2], [3, 4]], "i4"),
        "[255, 0x80]": np.array([255, 128], "u1"),
        "[true, false]": np.array([1, 0], "i1"),
        "0xFC00": np.full((2, 3), -np.inf, "f2"),
        "[-1.5e+00, 0xC61C]": np.array([-1.5, -9984], bfloat16),
        '"0x0000803F000000C0"': np.array([1, -2], "f4"),
        '"0x0700"': np.full(3, 7, "i2"),
        "2.5": np.array(2.5, "f4"),
    }
    lines = [
        f"%r{at} = migraphx.literal(dense<{text}> : tensor{shaped(array).split(',')[0].rstrip('>')}>) : {shaped(array)}"
        for at, (text, array) in enumerate(literals.items())
    ]
    text = function([shaped(HALF)], lines, {f"%r{at}": shaped(array) for at, array in enumerate(literals.values())})
    for got, wanted in zip(rockgen.compile(text, arch="gfx942")(HALF), literals.values(), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)
