"""Polynomial sizes, and the index algebra on them, against Python's integers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rockgen.core.extents import evaluate, plain, symbol
from rockgen.core.polynomials import Undecided, as_extent, as_facts, as_size, highest, lowest, maximum, minimum
from rockgen.passes.match.index import Axis, Index

S, T = as_size(symbol("S", low=1, high=9)), as_size(symbol("T", low=2, high=8, factor=2))
CALLS = [{"S": s, "T": t} for s in (1, 2, 5, 9) for t in (2, 6, 8)]
POSITIVE = st.sampled_from([1, 2, 3, 4, S, T, S + 1, 2 * S, S * T, T // 2, (S + 1) // 2])
SEEDED = settings(max_examples=150, derandomize=True, deadline=None, database=None)
STEPS = {
    "+": lambda x, y: x + y,
    "-": lambda x, y: x - y,
    "*": lambda x, y: x * y,
    "//": lambda x, y: x // y,
    "%": lambda x, y: x % y,
}


def at(size, call):
    return evaluate(plain(as_extent(size)), call)


@SEEDED
@given(st.lists(st.tuples(st.sampled_from([*STEPS.values(), minimum, maximum]), POSITIVE), max_size=5))
def test_arithmetic(steps):
    size, wanted = S, [call["S"] for call in CALLS]
    for step, other in steps:
        size = step(size, other)
        wanted = [step(value, at(other, call)) for value, call in zip(wanted, CALLS, strict=True)]
    assert [at(size, call) for call in CALLS] == wanted
    assert lowest(size) <= min(wanted) <= max(wanted) <= highest(size)


def index_at(index, call, coordinates):
    total = at(index.offset, call)
    for base, stride, factor in index.terms:
        inner = coordinates[base.name] if isinstance(base, Axis) else index_at(base, call, coordinates)
        total = total + inner // at(stride, call) * at(factor, call)
    return total


@SEEDED
@given(st.lists(st.tuples(st.sampled_from(list(STEPS.values())), POSITIVE), max_size=4))
def test_indices(steps):
    index = Axis("a", 2 * S).index * T + Axis("b", T).index
    for step, other in steps:
        index = step(index, other)
    for call in CALLS[::2]:
        a, b = np.indices((2 * call["S"], call["T"]))
        wanted = a * call["T"] + b
        for step, other in steps:
            wanted = step(wanted, at(other, call))
        assert (index_at(index, call, {"a": a, "b": b}) == wanted).all()
        assert at(index.range[0], call) <= wanted.min() <= wanted.max() <= at(index.range[1], call)


def test_spellings_agree():
    assert (S + 1) * T == T + T * S
    assert (S * T + T) // (S + 1) == T
    assert T // 2 * 2 == T
    assert S // 2 * 2 != S
    assert (Index(S - 1) // S) == Index()


def test_only_ranges_and_facts_decide():
    assert S * S >= S
    with pytest.raises(Undecided):
        S <= T  # noqa: B015
    facts = as_facts([T - S])
    assert 3 * as_size(as_extent(S), facts) <= 3 * as_size(as_extent(T), facts)
