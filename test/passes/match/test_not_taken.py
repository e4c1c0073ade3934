"""A softmax between two products that no kernel takes says why."""

import re

import pytest

import rockgen
from support.tosa_text import Inputs


def not_taken(f, result):
    return rockgen.compile(f.text(result), arch="gfx942").report["not_taken"]


@pytest.mark.parametrize(
    ("dtype", "attend", "reason"),
    [
        ("f32", lambda q, k, v: (q @ k.mT).softmax(axis=1) @ v, "over the axis that the second product sums"),
        ("f32", lambda q, k, v: (q @ k.mT).map("sub", 1.0).reduce("max", 0).tile(2, 1, 1).softmax() @ v, "one product"),
        ("f64", lambda q, k, v: (q.cast("f32") @ k.cast("f32").mT).softmax().cast("f64") @ v, "V is no"),
    ],
)
def test_the_report_has_the_place_and_the_reason(dtype, attend, reason):
    f = Inputs()
    result = attend(*f.qkv(dtype))
    (line,) = not_taken(f, result)
    number = int(re.match(r".*?:(\d+):\d+: this softmax is in no attention kernel: ", line)[1])
    assert "tosa.matmul" in f.text(result).splitlines()[number - 1] and reason in line


def test_an_attention_and_other_exponentials_need_no_excuse():
    f = Inputs()
    q, k, v = f.qkv()
    hidden = (q @ k.mT).softmax() @ v
    assert not_taken(f, (hidden / ((0.0 - hidden).map("exp") + 1.0)) @ k.mT) == []
