"""A quotient or a root that is whole stays so when its fraction is dropped."""

import numpy as np
from onnx import TensorProto

import rockgen
from support.migraphx_text import function, shaped
from support.onnx_models import agreeing, model, node

N = np.arange(1, 257, dtype="f4")


def test_onnx_gives_onnx_runtimes_numbers():
    nodes = [
        node("Div", "triple n", "three"),
        node("Floor", "three", "y0"),
        node("Cast", "three", "y1", to=TensorProto.INT64),
        node("Neg", "three", "negated"),
        node("Ceil", "negated", "y2"),
        node("Sqrt", "square", "root"),
        node("Cast", "root", "y3", to=TensorProto.INT32),
        node("Div", "triple odd", "few"),
        node("Floor", "few", "y4"),
        node("Div", "n quadruple", "quarter"),
        node("Mul", "quarter eight", "two"),
        node("Floor", "two", "y5"),
        node("Div", "triple double", "tie"),
        node("Round", "tie", "y6"),
        node("Sub", "n odd", "signed"),
        node("Sign", "signed", "y7"),
    ]
    inputs = {"n": N, "double": 2 * N, "triple": 3 * N, "quadruple": 4 * N, "square": N * N}
    source = model(nodes, inputs, " ".join(f"y{at}" for at in range(8)), {"odd": N[40], "eight": N[7]})
    agreeing(source, inputs, tolerance=0)


def test_migraphx():
    floats, integers = shaped(N), shaped(N.astype("i4"))
    lines = [
        f"%0 = migraphx.div %a0, %a1 : {floats}, {floats} -> {floats}",
        f"%1 = migraphx.floor %0 : {floats} -> {floats}",
        f"%2 = migraphx.convert %0 : {floats} to {integers}",
    ]
    program = rockgen.compile(function([floats] * 2, lines, {"%1": floats, "%2": integers}), arch="gfx942")
    np.testing.assert_array_equal(program(N * N[::-1] + N % 2 * (N > 1), N), [N[::-1]] * 2)
