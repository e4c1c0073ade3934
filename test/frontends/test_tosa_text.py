"""The tensor ops take extents that are known only at a call."""

import numpy as np

import rockgen
from rockgen.core.dtypes import F32, I64
from rockgen.core.extents import symbol
from rockgen.core.polynomials import as_size
from rockgen.frontends import tensor_ops as ops
from rockgen.frontends.tosa_text import Function, place


def test_one_program_for_all_lengths():
    length = as_size(symbol("length", I64, 1, 4096, 512))
    q, k, v = (ops.argument([2, rows, 16], F32) for rows in (3, length, length))
    out = ops.matmul(ops.softmax(ops.matmul(q, ops.transpose(k, [0, 2, 1])), 2), v)
    scalars = {"length": "rock.range = [1, 4096], rock.typical = 512"}
    text = Function([q, k, v], [out]).text("@main", lambda value: place(1, 1), ["q", "k", "v", "out"], scalars)
    program, random = rockgen.compile(text, arch="gfx942"), np.random.default_rng(0)
    for keys in (5, 40):
        arrays = [random.random((2, rows, 16), np.float32) for rows in (3, keys, keys)]
        weights = np.exp(arrays[0] @ arrays[1].mT)
        np.testing.assert_allclose(program(*arrays), weights / weights.sum(2, keepdims=True) @ arrays[2], rtol=1e-4)
