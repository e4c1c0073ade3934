"""The folding rules, on ramp data: Q is 0 and V[j] is j, so O is the mean index of the kept keys."""

import math

import numpy as np
import pytest

import rockgen
from rockgen.driver import emit
from support.matching import check_values, match, only_attention
from support.ramp_graph import RampGraph
from support.tosa_text import Function

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


class Ramp(RampGraph):
    def folds(self, reason=None, **masks):
        found = only_attention(self.text)
        assert found.masks == masks
        assert any(reason in why for why in found.unfolded) if reason else not found.unfolded
        assert bool(found.region) == bool(reason)
        return self

    def gives(self, *means):
        (output,) = check_values(self.text, self.f.inputs)
        np.testing.assert_allclose(output[..., 0].reshape(-1), means, atol=1e-5)


def test_window_with_another_p():
    g = Ramp()
    g.hide(g.j > g.bound(6), g.j < g.bound(4) - 3).folds("not anchored", P=True).gives(3.5)


def test_window_with_no_upper_bound():
    g = Ramp()
    g.hide(g.j < g.bound(4) - 3).folds("not anchored").gives(4)


def test_clip_on_p():
    g = Ramp()
    last = g.bound(7).minimum(4)
    g.hide(g.j > last, g.j < last - 3).folds(P=True, L=3).gives(2.5)


def test_window_with_another_clip():
    g = Ramp()
    last = g.bound(7)
    g.hide(g.j > last.minimum(6), g.j < last.minimum(4) - 3).folds("not anchored", P=True).gives(3.5)


def test_narrowing_cast_on_p():
    g = Ramp()
    last = g.bound(256 + 5)
    g.hide(g.j > last.cast("i8").cast("i32"), g.j < last - 3).folds("not anchored", P=True).gives(0)


@pytest.mark.parametrize(("narrows_upper", "mean"), [(True, 0), (False, 4.5)])
def test_p_narrowed_to_i32_is_another_p(narrows_upper, mean):
    g = Ramp()
    last = g.bound(2**32 + 5, dtype="i64")
    wide, narrow = (g.j.cast("i64"), last), (g.j, last.cast("i32"))
    (key, upper), (same_key, lower) = (narrow, wide) if narrows_upper else (wide, narrow)
    g.hide(key > upper, same_key < lower - 3).folds("not anchored", P=True).gives(mean)


def test_p_bounds_the_keys_both_whole_and_narrowed():
    g = Ramp(rows=2)
    last = g.bound(2**32 + 2, dtype="i64")
    g.hide(g.j.cast("i64") > last, g.j > last.cast("i32")).folds(P=True).gives(1, 1)


def test_one_clip_spelled_twice():
    g = Ramp(heads=2)
    last = g.bound(7)
    again = last.like(5).minimum(last.times_ones(1, 2, 1, 1).maximum(g.f.const(0, "i32", (1, 2, 1, 1))))
    g.hide(g.j > last.maximum(0).minimum(5), g.j < again + -3).folds(P=True, L=3).gives(3.5, 3.5)


def test_a_run_time_window_that_hides_nothing_is_explained():
    g = Ramp()
    last = g.bound(7)
    g.hide(g.j > last.minimum(4), g.j < last.maximum(2).minimum(2) - 3).folds("not anchored", P=True)


def test_a_condition_that_always_holds():
    g = Ramp(rows=3)
    g.hide(~(g.i >= 0)).folds()


def test_a_flawed_key_range():
    g = Ramp(keys=4)
    g.hide(g.f.const([0, 1, 1, 3], "i32") > g.bound(1)).folds("does not compare").gives(1)


def test_any_function_of_the_diagonal():
    g = Ramp(rows=4, keys=5)
    g.hide(((g.j <= g.i + 1).cast("f32") - (g.j < g.i).cast("f32")).equals(0))
    g.folds(causal=True, offset=True, C=1).gives(0.5, 1.5, 2.5, 3.5)
    g = Ramp(rows=4, keys=5)
    g.hide((g.j > g.i).map("logical_xor", g.j.equals(g.i + 2))).folds("not a triangle").gives(1, 4 / 3, 1.75, 1.5)


def test_product_of_predicates():
    g = Ramp(rows=2)
    g.hide(~((g.j <= g.i) * (g.j <= g.bound(0)))).folds(P=True, causal=True)


def test_a_select_that_a_folded_mask_decides():
    g = Ramp(rows=3, keys=3)
    g.hide(~(g.i >= g.j), value=0).hide(g.j > g.i).folds(causal=True)
    g = Ramp(rows=2, keys=3)
    g.hide(g.j >= g.i, value=math.log(3)).hide(g.j > g.i).folds("is not -inf", causal=True).gives(0, 0.75)


def test_minimum_as_a_mask():
    g = Ramp(rows=3, keys=3)
    g.scores = g.scores.minimum((g.j > g.i).map("select", g.scores.like(-math.inf), g.scores.like(math.inf)))
    g.folds(causal=True)


def test_finite_value_beside_a_weighted_padding_mask():
    g = Ramp(rows=2, keys=3)
    g.hide(g.j > g.i, value=-1e4).scores += (1 - g.f.argument([0, 1, 1], "f32")) * -1e4
    g.folds("run-time data").gives(1, 1)


def test_finite_value_with_zeroed_probabilities():
    g = Ramp(batch=2)
    hidden = g.j >= g.bound(0, 3)
    text = g.f.text(g.hide(hidden, value=-1e9).scores.softmax().fill(hidden, 0) @ g.v)
    assert only_attention(text).masks == {"P": True}
    np.testing.assert_allclose(check_values(text, g.f.inputs)[0][..., 0].reshape(-1), [0, 1], atol=1e-6)
    assert not match(g.f.text(g.hide(g.j < 2, value=-1e9).scores.softmax().fill(hidden, 0) @ g.v)).attentions


@pytest.mark.parametrize("look_back", [0, 2])
@pytest.mark.parametrize("offset", [None, [0]])
@pytest.mark.parametrize(("rows", "keys"), [(1, 1), (1, 3), (3, 1)])
def test_problems_with_one_row_or_key(rows, keys, offset, look_back):
    masks = {"causal": True, "prefix_offset": offset, "causal_look_back": look_back}
    found = only_attention(
        emit(rockgen.Problem(seq_len_q=rows, seq_len_k=keys, head_dim_qk=8, head_dim_v=8, **masks), "tosa")
    )
    assert (found.masks, found.unfolded) == (
        {"causal": True, "C": look_back} | ({"offset": True} if offset else {}),
        [],
    )


def test_lengths_at_the_ends_of_their_type():
    g = Ramp(batch=3)
    g.hide(g.j >= g.bound(INT32_MIN, INT32_MAX, 3)).folds(P=True).gives(0, 3.5, 1)


def test_wide_p_saturates():
    g = Ramp(batch=3)
    g.hide(g.j.cast("i64") > g.bound(2**32 + 1, -(2**32) + 1, 1, dtype="i64")).folds(P=True).gives(3.5, 0, 0.5)


def test_index_arithmetic_that_wraps_around():
    g = Ramp()
    g.hide(g.j + (INT32_MAX - 3) > g.bound(0)).folds("does not compare").gives(5.5)


@pytest.mark.parametrize(
    ("shift", "reason"), [(0, "look-back 0"), (-8, "look-back 8"), (2, "look-back -2"), (INT32_MIN, "not anchored")]
)
def test_look_back_out_of_range(shift, reason):
    g = Ramp()
    last = g.bound(5)
    g.hide(g.j > last, g.j < last + shift).folds(reason, P=True)


@pytest.mark.parametrize("last", [8, -1, [3, 9]])
def test_constant_p_out_of_range(last):
    g = Ramp(rows=2, batch=2)
    g.hide((g.j > g.f.const(np.reshape(last, (-1, 1, 1, 1)), "i32")).cast("i8").cast("i1")).folds("outside 0 <= P")


def test_constant_p_per_batch():
    g = Ramp(batch=3)
    last = g.f.const(np.reshape([1, 7, 4], (3, 1, 1, 1)), "i32")
    g.hide(g.j > last, g.j < last - 2).folds(P=True, L=2).gives(0.5, 6, 3)


def test_p_per_head():
    g = Ramp(batch=2, heads=2)
    g.hide(g.j > g.bound(1, 2, 3, 4).reshape(2, 2, 1, 1)).folds(P=True).gives(0.5, 1, 1.5, 2)


def test_two_upper_bounds():
    g = Ramp(rows=2, batch=2)
    g.hide(g.j > g.bound(1, 6), g.j > g.bound(5, 4)).folds(P=True).gives(0.5, 0.5, 2, 2)


def test_nearly_causal_constant():
    g = Ramp(rows=4, keys=4)
    mask = np.where(np.tri(4), 0, -np.inf)
    mask[1, 2] = 0
    g.scores += g.f.const(mask, "f32")
    g.folds("not a triangle").gives(0, 1, 1, 1.5)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(("rows", "resource"), [(4, False), (4, True), (24, False)])
def test_constant_band(dtype, rows, resource):
    g = Ramp(rows=rows, keys=rows + 2)
    band = np.tri(rows, rows + 2, 2) - np.tri(rows, rows + 2, 0)
    g.scores += g.f.const(np.where(band, 0, -1e9), dtype, resource=resource).cast("f32")
    g.folds(causal=True, offset=True, C=1)


def test_constant_bias_with_a_triangle_in_it():
    g = Ramp(rows=3, keys=3)
    g.scores += g.f.const(np.where(np.tri(3), np.log([1, 3, 4]), -np.inf), "f32")
    assert only_attention(g.text).masks == {"causal": True}
    g.gives(0, 0.75, 1.375)


@pytest.mark.parametrize("rows", [4, 1024])
def test_concatenated_triangle(rows):
    g = Ramp(rows=rows, keys=rows + 3)
    parts = [g.f.const(0, "i1", (1, 1, rows, 3)), g.i.mT > g.i]
    g.hide(g.f.op("tosa.concat", parts, g.scores.shape, "i1", "axis = 3 : i32")).folds(causal=True, offset=True)


def test_the_two_windows():
    g = Ramp(rows=2, keys=4)
    edge = g.i + g.bound(2)
    g.hide(g.j > edge, g.j < edge - 1).folds(causal=True, offset=True, C=1).gives(1.5, 2.5)
    g = Ramp(rows=2, keys=4)
    last = g.bound(3)
    g.hide(g.j > g.i + g.bound(2), g.j > last, g.j < last - 1).folds(causal=True, offset=True, P=True, L=1).gives(
        2, 2.5
    )


def test_row_window_off_the_offset():
    g = Ramp(rows=4, keys=6)
    g.hide(g.j > g.i + g.bound(2), g.j < g.i - 1).folds("does not look back", causal=True, offset=True)


def test_one_row_is_told_from_p():
    g = Ramp(keys=4)
    g.hide(g.j > g.i).folds(causal=True)
    g = Ramp(keys=4)
    g.hide(g.j > g.i + g.bound(2)).folds(causal=True, offset=True).gives(1)


def test_one_key():
    g = Ramp(rows=2, keys=1, batch=2)
    g.hide(g.j > g.bound(0, -1), g.j > g.i).folds(P=True, causal=True)


def test_left_padding():
    g = Ramp(rows=3, keys=3)
    g.hide(g.j < g.bound(1), g.j > g.i).folds(F=True, causal=True).gives(0, 1, 1.5)


def test_finite_value_where_a_row_may_be_empty():
    g = Ramp(rows=4, keys=4)
    last = g.bound(2)
    g.hide(g.j > last, g.j < last - 1, g.j > g.i, value=-1e4).folds(P=True, L=1, causal=True).gives(1.5, 1, 1.5, 1.5)


def test_finite_value_over_an_infinite_one():
    g = Ramp(rows=2, keys=4)
    g.hide(g.j > g.bound(1)).hide(g.j > g.i + g.bound(-1), value=-1e4)
    g.folds(P=True, causal=True, offset=True).gives(1.5, 0)


@pytest.mark.parametrize(("value", "reason"), [(-1e4, None), (-9999, "-9999 is not"), (0, "value 0 is not")])
def test_masked_values(value, reason):
    g = Ramp(rows=4, keys=4)
    g.hide(g.j > g.i, value=value).folds(reason, **({} if reason else {"causal": True}))


def test_work_after_a_mask():
    g = Ramp(rows=2, keys=2)
    g.scores = g.hide(g.j > g.i).scores.map("tanh")
    g.folds("follows the mask").gives(1 / (1 + math.e), 0.5)
    g = Ramp(rows=2, keys=2)
    g.scores = g.hide(g.j > g.i, value=-1e4).scores * 1e-4
    g.folds("follows the mask")


def test_mask_that_reads_the_scores():
    g = Ramp()
    g.hide(g.j > (g.scores + 2.5).cast("i32")).folds("depends on the scores").gives(1)


def test_softmax_over_the_rows():
    f = Function()
    scores = f.argument([[[0, 0], [math.log(3), 0]]], "f32") @ f.argument([np.eye(2)], "f32")
    text = f.text(scores.softmax(axis=1) @ f.argument([[[1], [0]]], "f32"))
    assert not match(text).attentions
    np.testing.assert_allclose(rockgen.compile(text, arch="gfx942")(*f.inputs).reshape(-1), [0.25, 0.75], atol=1e-6)
