"""A compiled graph gives the graph's result: finite masks, guards against NaN, and 64-bit bounds."""

import math

import numpy as np
import pytest

import rockgen
from support.matching import match, only_attention
from support.oracle import run_oracle
from support.tosa_text import Function

LOWEST = float(np.finfo(np.float32).min)
TRIL = np.tri(8, dtype=bool)


class Graph:
    """Q, K and V are random `[1,2,rows or keys,16]`. Q and K are whole multiples of `size`, so products are exact."""

    def __init__(self, size=0.25, dtype="f32", rows=8, keys=8):
        self.f = f = Function()
        random = np.random.default_rng(0)
        q, k = (f.argument(random.integers(-3, 4, (1, 2, count, 16)) * size, dtype) for count in (rows, keys))
        self.v, self.scores = f.argument(random.normal(size=(1, 2, keys, 16)), dtype), q @ k.mT
        self.i, self.j = f.arange(rows).reshape(1, 1, -1, 1), f.arange(keys).reshape(1, 1, 1, -1)

    def number(self, value, dtype="i32"):
        return self.f.argument([value], dtype).reshape(1, 1, 1, 1)

    def check(self, arch, weights, output=None, **masks):
        """Just these masks fold, and the kernels give upstream's values. Returns the attention and its result."""
        text = self.f.text(output or weights @ self.v)
        attention = only_attention(text)
        assert attention.masks == masks
        found = rockgen.compile(text, arch=arch)(*self.f.inputs)
        tolerance = 2e-5 if self.v.dtype == "f32" else 5e-3
        np.testing.assert_allclose(found, run_oracle(text, self.f.inputs), atol=tolerance)
        return attention, found


def test_an_empty_sequence_under_a_fill_gives_the_mean(arch):
    g = Graph()
    attention, found = g.check(arch, g.scores.fill(g.j >= g.number(0), -1e9).softmax(), P=True)
    assert not attention.region
    np.testing.assert_allclose(found, g.f.inputs[2].mean(2, keepdims=True).repeat(8, 2), atol=1e-6)


@pytest.mark.parametrize("fill", [-65504, -1e4])
def test_an_f16_sum_erases_the_scores_of_an_empty_sequence(arch, fill):
    g = Graph(size=0.125, dtype="f16")
    attention, found = g.check(arch, (g.scores + (g.j >= g.number(0)).cast("f16") * fill).softmax(), P=True)
    assert not attention.region
    np.testing.assert_allclose(found, g.f.inputs[2].mean(2, keepdims=True).repeat(8, 2), atol=2e-3)


@pytest.mark.parametrize(
    ("dtype", "fill", "folds"), [("f16", -65504, True), ("f16", -1e4, False), ("f32", -65504, False)]
)
def test_f16s_lowest_value_hides_scores_that_were_widened_and_rounds_none(dtype, fill, folds):
    g = Graph(dtype=dtype)
    weights = (g.scores.cast("f32") + (g.j >= g.number(0)).cast("f32") * fill).softmax()
    if folds:
        g.check("gfx942", weights.cast(dtype), P=True)
    else:
        assert not only_attention(g.f.text(weights.cast(dtype) @ g.v)).masks


def test_large_scores_outweigh_an_added_constant(arch):
    g = Graph(size=32)
    attention, found = g.check(arch, (g.scores + g.f.const(~TRIL, "i1").cast("f32") * -1e4).softmax())
    assert attention.score_inputs == 0 and "outweigh" in attention.unfolded[0]
    q, k, v = g.f.inputs
    assert np.abs(found - np.take_along_axis(v, np.where(TRIL, q @ k.mT, -np.inf).argmax(3)[..., None], 2)).max() > 1


@pytest.mark.parametrize("flaw", ["nan query", "nan key", "infinite query"])
def test_nan_to_num_is_computed(arch, flaw):
    g = Graph()
    g.f.inputs[flaw == "nan key"][0, 1, 3, 0] = math.inf if flaw == "infinite query" else math.nan
    weights = g.scores.fill(g.j > g.i).softmax()
    _, found = g.check(arch, weights.fill(~weights.equals(weights), 0), causal=True)
    assert not found[0, 1, 3].any() and found[0, 1, 2].all()


def test_nan_to_num_sees_a_nan_under_an_added_mask_in_a_long_call():
    g = Graph(rows=130, keys=1024)
    g.f.inputs[1][0, 1, 1000] = math.nan
    weights = (g.scores + (g.j > g.i).cast("f32") * -1e9).softmax()
    found = rockgen.compile(g.f.text(weights.fill(~weights.equals(weights), 0) @ g.v), arch="gfx942")(*g.f.inputs)
    assert found[0, 0].all() and not found[0, 1].any()


def test_nan_to_num_through_a_merge_of_splits(arch):
    g = Graph(rows=2, keys=300)
    g.f.inputs[1][0, 1, 290] = math.nan
    weights = g.scores.softmax()
    text = g.f.text(weights.fill(~weights.equals(weights), 0) @ g.v)
    program = rockgen.compile(text, arch=arch, perf_config="splits=2")
    assert len(program.report["kernels"]) == 2
    np.testing.assert_allclose(program(*g.f.inputs), run_oracle(text, g.f.inputs), atol=2e-5)


def test_a_nan_that_an_added_mask_lets_through_zeroes_its_rows():
    g = Graph()
    g.f.inputs[1][0, 1, 7] = math.nan
    weights = (g.scores + g.f.const(np.where(TRIL, 0, -np.inf), "f32")).softmax()
    _, found = g.check("gfx942", weights.fill(~weights.equals(weights), 0))
    assert not found[0, 1].any()


@pytest.mark.parametrize(("guard", "is_nan"), [("clamp", True), ("all hidden", True), ("positive sum", False)])
def test_guards_keep_or_drop_a_nan(guard, is_nan):
    g = Graph()
    g.f.inputs[0][0, 1, 3, 0] = math.nan
    weights = (g.scores - g.scores.reduce("max")).map("exp")
    total = weights.reduce("sum")
    guarded = {
        "clamp": lambda: weights / total.maximum(1e-20),
        "all hidden": lambda: (weights / total).fill(g.scores.equals(-math.inf).reduce("all"), 0),
        "positive sum": lambda: (weights / total).fill(~(total > 0), 0),
    }
    assert np.isnan(g.check("gfx942", guarded[guard]())[1]).any() == is_nan


@pytest.mark.parametrize(("floor", "is_taken"), [(LOWEST, True), (-1e30, True), (-1e5, False)])
def test_clamps_on_the_maximum_and_the_denominator(floor, is_taken):
    g = Graph()
    scores = g.scores.fill(g.j >= g.number(0), -1e35)
    weights = (scores - scores.reduce("max").maximum(floor)).map("exp")
    weights /= weights.reduce("sum").maximum(1e-20)
    if is_taken:
        assert g.check("gfx942", weights, P=True)[1].any() == (floor == LOWEST)
    else:
        assert "a guard gives a row" in match(g.f.text(weights @ g.v)).text


def test_a_select_drops_the_nan_that_it_does_not_pick():
    g = Graph()
    g.f.inputs[1][:, :, ::3] = math.nan
    hidden = g.f.argument(np.arange(8) % 3 == 0, "i1")
    assert np.isfinite(g.check("gfx942", (g.scores + g.f.argument(np.eye(8), "f32")).fill(hidden).softmax())[1]).all()


def test_scores_as_low_as_the_fill():
    g = Graph(size=32)
    attention, _ = g.check("gfx942", g.scores.fill(g.j > g.i, -1e4).softmax(), causal=True)
    assert attention.has_second_pass and not attention.region


@pytest.mark.parametrize(("fill", "factor", "folds"), [(-1e4, 1 / 2048, False), (-1e9, 1 / 8, True)])
def test_what_follows_a_mask_applies_to_hidden_scores(fill, factor, folds):
    g = Graph()
    scores = (g.scores * 0.5).fill(g.j > g.i + g.number(-2), fill) * factor
    attention, _ = g.check("gfx942", scores.softmax(), **({"causal": True, "offset": True} if folds else {}))
    assert not folds or (attention.scale, attention.region) == (factor / 2, [])


def test_two_fills():
    g = Graph()
    _, found = g.check(
        "gfx942", g.scores.fill(g.j > g.i, -1e4).fill(g.j < g.number(3), -1e9).softmax(), causal=True, F=True
    )
    np.testing.assert_allclose(found[:, :, 0], g.f.inputs[2][:, :, 3:].mean(2), atol=1e-6)


@pytest.mark.parametrize("mask", ["causal", "data"])
def test_zeroed_keys_still_count_in_the_sum(arch, mask):
    g = Graph(size=32)
    hidden = g.j > g.i if mask == "causal" else g.f.argument(~TRIL, "i1")
    weights = g.scores.fill(hidden, -1e4).softmax().fill(hidden, 0)
    _, found = g.check(arch, weights, **({"causal": True} if mask == "causal" else {}))
    assert not found.any(axis=3).all()


@pytest.mark.parametrize(
    ("dtype", "constant", "folds"),
    [
        ("f16", -1e4, True),
        ("bf16", -10048, True),
        ("bf16", -9984, False),
        ("f32", -(2**24), True),
        ("f32", -1e7, False),
    ],
)
@pytest.mark.parametrize("form", ["triangle", "band"])
def test_added_constants(dtype, constant, folds, form):
    g = Graph(dtype=dtype)
    kept = TRIL & ~np.tri(8, k=-3, dtype=bool) if form == "band" else TRIL
    found = only_attention(g.f.text((g.scores + g.f.const(~kept * constant, dtype)).softmax() @ g.v))
    assert (bool(found.masks), bool(found.region), bool(found.unfolded)) == (folds, not folds, not folds)
    assert (found.score_inputs, found.has_second_pass) == (0, False)


def test_a_mild_stored_band_is_computed_from_the_indices():
    g = Graph()
    attention, _ = g.check(
        "gfx942", (g.scores + g.f.const((TRIL & ~np.tri(8, k=-3, dtype=bool)) * 2.0, "f32")).softmax()
    )
    assert attention.score_inputs == 0


def test_a_bias_may_hide_what_a_constant_keeps():
    g = Graph()
    padding = g.f.argument(np.where(np.arange(8) < 3, -np.inf, 0), "f32")
    g.check("gfx942", (g.scores + padding).fill(g.j > g.i, LOWEST).softmax(), causal=True)


@pytest.mark.parametrize(
    ("now", "then"), [(1_700_000_000_005, 1_700_000_000_000), (-(2**63) + 5, -(2**63)), (2**63 - 1, -(2**63))]
)
def test_bounds_from_huge_int64_terms(now, then):
    g = Graph()
    g.check("gfx942", g.scores.fill(g.j.cast("i64") + g.number(then, "i64") > g.number(now, "i64")).softmax(), P=True)


@pytest.mark.parametrize("spelling", ["difference", "start", "absolute", "length"])
def test_a_window_as_long_as_int64_allows(spelling):
    g = Graph()
    i, j, longest = g.i.cast("i64"), g.j.cast("i64"), 2**63 - 1
    hidden = {
        "difference": lambda: i - j >= longest,
        "start": lambda: j <= i - longest,
        "absolute": lambda: (i - j).map("abs") > longest,
        "length": lambda: j - longest > g.number(-longest + 9, "i64"),
    }[spelling]()
    text = g.f.text(g.scores.fill(hidden | (j > i)).softmax() @ g.v)
    assert only_attention(text).masks["causal"]
    np.testing.assert_allclose(
        rockgen.compile(text, arch="gfx942")(*g.f.inputs), run_oracle(text, g.f.inputs), atol=2e-5
    )


@pytest.mark.parametrize("last", [70, 2**32 + 5])
def test_a_window_from_a_narrowed_p(arch, last):
    """As torch-mlir writes `j < P - 3`."""
    g = Graph(rows=1, keys=300)
    j, last = g.j.cast("i64"), g.number(last, "i64")
    g.check(arch, g.scores.fill((j > last) | (j < (last.cast("i32") - 3).cast("i64"))).softmax(), P=True, L=3)


def test_a_narrowed_sum_wraps_around():
    g = Graph()
    edge = (g.i.cast("i64") + g.number(2**32 + 1, "i64")).cast("i32")
    g.check("gfx942", g.scores.fill(g.j > edge).softmax(), causal=True, offset=True)
