"""The arguments of rockgen.attention_backward, and the programs that they ask for."""

import numpy as np
import pytest

import rockgen
from rockgen import calls
from rockgen.core.dtypes import F32
from rockgen.core.expr import KEY_INDEX, lookup, product
from rockgen.core.spec import Formulas, Score
from rockgen.frontends.backward_call import backward_call
from rockgen.runtime.readers import read_array
from support.serving import OCP, ints, qkv


def arguments(batch=2, rows=5, keys=8, depth=32, **changes):
    q, k, v = qkv(batch, 4, 2, rows, keys, depth)
    return {"d_out": q, "q": q, "k": k, "v": v, "out": q, "lse": np.zeros(q.shape[:3], np.float32)} | changes


def floats(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block_table": ints([0], [1])}, "with block_table has no backward pass"),
        ({"key_indices": ints([[0]])}, "with key_indices has no backward pass"),
        ({"k_scale": 0.5}, "with k_scale has no backward pass"),
        ({"k": np.zeros((2, 2, 8, 32), OCP)}, "k is float8_e4m3fn, which has no gradient"),
        ({"split_kv": 2}, "split_kv is for the forward pass alone"),
        ({"depth": 264}, "head dims to 256, got 264 in q"),
        ({"d_out": floats(2, 4, 5, 32)}, "d_out must be float16, got float32"),
        ({"out": floats(2, 4, 6, 32)}, r"out must have shape \[2, 4, 5, 32\]"),
        ({"lse": None}, "lse must be a NumPy array"),
        ({"d_lse": floats(2, 4)}, r"d_lse must have shape \[2, 4, 5\]"),
        ({"share": floats(3, 2, 4, 5)}, r"share must have shape \[2, 4, 5\]"),
        ({"dk": np.zeros((2, 4, 8, 32), np.float16)}, r"dk must have shape \[2, 2, 8, 32\]"),
        ({"dq": np.zeros((2, 4, 5, 32), np.float16)[::-1]}, "dq must have positive strides"),
        ({"dv": np.broadcast_to(np.float16(0), (2, 2, 8, 32))}, "dv must be writable"),
        ({"gradients_of": "bias"}, "must be a tuple of names"),
        ({"gradients_of": ("scale",)}, "may name bias, alibi_slopes, sinks, got 'scale'"),
        ({"gradients_of": ("bias",)}, "names bias, which is not given"),
        ({"gradients_of": ("sinks", "sinks"), "sinks": floats(4)}, "names sinks twice"),
        ({"gradients_of": ("bias",), "bias": np.ones((5, 8), bool)}, "bias is bool, which has no gradient"),
        ({"deterministic": 1}, "deterministic must be True or False"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(rockgen.RockgenError, match=message):
        rockgen.attention_backward(**arguments(**changes))


def test_a_misspelt_keyword():
    with pytest.raises(TypeError, match="unexpected keyword argument 'casual'"):
        rockgen.attention_backward(**arguments(casual=True))


def test_one_program_serves_every_batch_and_length():
    with calls.recording("gfx942") as requests:
        for batch, rows, keys in [(1, 1, 1), (3, 1, 900), (2, 17, 17), (20, 190, 200), (1, 3000, 31)]:
            rockgen.attention_backward(*arguments(batch, rows, keys).values(), causal=True)
    assert len(requests) == 1


def test_further_gradients_have_the_order_asked_for_and_the_shapes_given():
    further = {"bias": floats(4, 1, 8), "sinks": floats(4), "alibi_slopes": [1.0] * 4}
    call = backward_call(arguments(**further, gradients_of=tuple(further)), read_array)
    assert [(array.name, array.shape) for array in call.results[3:]] == [
        ("d_bias", (4, 1, 8)),
        ("d_sinks", (4,)),
        ("d_alibi_slopes", (4,)),
    ]
    assert [view.shape for view in call.spec.at(call.scalars).results[3:]] == [(1, 4, 1, 8), (4,), (1, 4, 1, 1)]


def test_a_table_of_a_formula_has_a_gradient_of_its_own_shape():
    formulas = Formulas(Score(product() + lookup(0, F32, KEY_INDEX), ("table",)))
    call = backward_call(arguments(table=floats(11), gradients_of=("table",)), read_array, formulas)
    (gradient,) = call.spec.at(call.scalars).input_gradients
    assert (gradient.number, gradient.view.shape, call.results[3].shape) == (0, (11,), (11,))


def test_with_no_rows_the_gradients_are_zeros():
    dk = np.ones((2, 2, 8, 32), np.float16)
    found = rockgen.attention_backward(*arguments(rows=0).values(), sinks=floats(4), gradients_of=["sinks"], dk=dk)
    assert [array.shape for array in found] == [(2, 4, 0, 32), dk.shape, dk.shape, (4,)]
    assert found[1] is dk and not any(array.any() for array in found)
