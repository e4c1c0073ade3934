"""Linear attention in TOSA graphs: which spellings fold, and which graphs only look like it."""

import numpy as np
import pytest

import rockgen
from support.matching import check_values, match
from support.oracle import run_oracle
from support.tosa_text import Dynamic

SIZES = {"B": 2, "S": 11}


def picked(x):
    return (x > 0).map("select", x + 1, x.map("exp"))


def clipped(x):
    return x.maximum(0) + x.minimum(0).map("exp")


def triangle(f, shift=0):
    """True at the keys after the row."""
    length = f.length("S")
    return f.arange(length).reshape(1, length) > f.arange(length).reshape(length, 1) + shift


def state_first(f, q, k, v):
    return q @ (k.mT @ v) / (q @ k.reduce("sum", 2).mT + 0.5)


def weights_first(f, q, k, v):
    weights = q @ k.mT * 2
    return weights / weights.reduce("sum") @ v


def causal(f, q, k, v, shift=0, summed_shift=0):
    weights = q @ k.mT
    return weights.fill(triangle(f, shift), 0) @ v / weights.fill(triangle(f, summed_shift), 0).reduce("sum")


def graph(body, feature=picked, at=SIZES, kv_heads=2):
    f = Dynamic(at=at)
    q, k, v = (f.data(f.length("B"), heads, f.length("S"), 8) for heads in (4, kv_heads, kv_heads))
    k, v = (x.repeat(4 // kv_heads, 1) for x in (feature(k), v))
    return f.text(body(f, feature(q), k, v)), f


@pytest.mark.parametrize("at", [SIZES, None])
@pytest.mark.parametrize("feature", [picked, clipped])
@pytest.mark.parametrize("body", [state_first, weights_first, causal])
def test_it_folds_whole(body, feature, at):
    found = match(graph(body, feature, at)[0])
    assert found.text.count("rock.linear_attention") == 1 and not found.host_ops
    assert ("causal" in found.text, "epsilon = 5.0" in found.text) == (body is causal, body is state_first)


@pytest.mark.parametrize("body", [state_first, causal])
def test_a_dynamic_graph_has_the_static_ones_values(body):
    text, f = graph(body)
    found = rockgen.compile(graph(body, at=None)[0], arch="gfx942")(*f.inputs)
    np.testing.assert_allclose(found, run_oracle(text, f.inputs), atol=2e-5)


def test_a_static_graph_with_mixed_types():
    text, f = graph(lambda f, q, k, v: state_first(f, q, k, v).cast("f16"))
    assert "rock.linear_attention" in match(text).text
    check_values(text, f.inputs)


OTHERS = {
    "a later diagonal": (lambda *given: causal(*given, 1, 1), picked),
    "another mask below": (lambda *given: causal(*given, 0, 1), picked),
    "no mask below": (lambda f, q, k, v: (q @ k.mT).fill(triangle(f), 0) @ v / (q @ k.mT).reduce("sum"), picked),
    "a factor above": (lambda f, q, k, v: (q @ k.mT * 2) @ v / (q @ k.mT).reduce("sum"), picked),
    "the sum of a column": (lambda f, q, k, v: q @ k.mT @ v / (q @ k.mT).reduce("sum", 2).mT, picked),
    "fewer keys below": (lambda f, q, k, v: q @ k.mT @ v / (q @ k.slice(2, 0, 9).mT).reduce("sum"), picked),
    "a clamp below": (lambda f, q, k, v: q @ k.mT @ v / (q @ k.mT).reduce("sum").maximum(90), picked),
    "a negative eps": (lambda f, q, k, v: q @ k.mT @ v / ((q @ k.mT).reduce("sum") + -1), picked),
    "another border": (state_first, lambda x: (x > 0.5).map("select", x + 1, x.map("exp"))),
    "another slope": (state_first, lambda x: (x > 0).map("select", x * 2 + 1, x.map("exp"))),
    "another value at 0": (state_first, lambda x: (x >= 0).map("select", picked(x).fill(x <= 0, 5), x.map("exp"))),
}


@pytest.mark.parametrize("name", OTHERS)
def test_what_only_looks_like_it_stays(name):
    assert "rock.linear_attention" not in match(graph(*OTHERS[name])[0]).text
