"""What surrounds the masks: operands, results, other users, splits, and graphs of any size."""

import math
import sys
import tracemalloc

import numpy as np
import pytest

import rockgen
from rockgen.driver import emit
from support.matching import check_values, match, only_attention
from support.tosa_text import Function, Inputs


def test_probabilities_with_another_user():
    f = Inputs()
    q, k, v = f.qkv()
    probabilities = (q @ k.mT).softmax()
    text = f.text(probabilities @ v, probabilities)
    found = match(text)
    assert len(found.attentions) == found.host_ops.count("tosa.matmul") == 1
    check_values(text, f.inputs)


def test_lse_used_before_the_second_product():
    f = Inputs()
    q, k, v = f.qkv()
    scores = q @ k.mT
    lse = scores.logsumexp()
    shifted = lse + 2.0
    text = f.text((scores - lse).map("exp") @ v, shifted)
    assert match(text).host_ops == ["tosa.add"]
    check_values(text, f.inputs)


def test_values_made_from_the_lse():
    f = Inputs()
    q, k, _ = f.qkv()
    scores = q @ k.mT
    lse = scores.logsumexp()
    text = f.text(scores.softmax() @ lse.tile(1, 2, 8), lse)
    assert len(match(text).attentions) == 1
    check_values(text, f.inputs)


def test_attention_on_an_attention():
    f = Inputs()
    q, k, v = f.qkv()
    first = ((q @ k.mT).softmax() @ v).mT.mT
    text = f.text((first @ first.mT).softmax() @ first)
    found = match(text)
    assert (len(found.attentions), found.host_ops) == (2, [])
    check_values(text, f.inputs)


@pytest.mark.parametrize(("filler", "count"), [(0.0, 1), (1 / 6, 0)])
def test_empty_rows_must_give_zero(filler, count):
    f = Inputs()
    q, k, v = f.qkv()
    scores = q @ k.mT + f.data(2, 3, 6)
    assert (
        len(match(f.text(scores.softmax().fill(scores.equals(-math.inf).reduce("all"), filler) @ v)).attentions)
        == count
    )


@pytest.mark.parametrize("spelling", ["product", "select", "with epsilon"])
def test_mask_after_the_exponential(spelling):
    f = Inputs()
    q, k, v = f.qkv()
    scores, kept = q @ k.mT, f.arange(6) <= f.argument([-1, 3], "i32").reshape(2, 1, 1)
    weights = (scores - scores.reduce("max")).map("exp")
    weights = weights.fill(~kept, 0) if spelling == "select" else weights * kept.cast("f32")
    total = weights.reduce("sum")
    # The kept keys' sum may be as small as any epsilon.
    text = f.text((weights / (total + 1e-9 if spelling == "with epsilon" else total)) @ v)
    if spelling == "with epsilon":
        assert not match(text).attentions
    else:
        assert only_attention(text).masks == {"P": True}
        check_values(text, f.inputs)


def test_integer_products():
    f = Inputs()
    q, k = (f.argument(f.random.integers(-9, 9, shape), "i8") for shape in ((1, 3, 16), (1, 16, 6)))
    scores = (q @ k - f.argument([[[3]]], "i8").cast("i32")).cast("f16") * f.argument([[[1 / 64]]], "f16")
    text = f.text(scores.softmax() @ f.data(1, 6, 8, dtype="f16"))
    only_attention(text)
    check_values(text, f.inputs)


@pytest.mark.parametrize("zero_points", [(-128, 5), (0, -3)])
def test_integer_products_with_zero_points(zero_points):
    f = Inputs()
    k, q = (f.argument(f.random.integers(-128, 128, shape), "i8") for shape in ((1, 6, 16), (1, 16, 3)))
    scores = f.op("tosa.matmul", [k, q, *(f.const([point], "i8") for point in zero_points)], (1, 6, 3), "i32").mT
    text = f.text((scores.cast("f32") * 2e-5).softmax() @ f.data(1, 6, 8))
    assert set(match(text).host_ops) == {"tosa.cast", "tosa.sub"}
    check_values(text, f.inputs)


def test_scores_that_pass_through_integers_are_not_rounded():
    f = Inputs()
    q, k, v = f.qkv()
    text = f.text((((q @ k.mT) * 3.0).cast("i16") + 30000).cast("f16").cast("f32").softmax() @ v)
    only_attention(text)
    check_values(text, f.inputs)


def test_products_that_broadcast_their_batch():
    f = Inputs()
    zero, scores = f.const([0], "f32"), (4, 3, 6)
    weights = f.op("tosa.matmul_t", [f.data(4, 3, 8), f.data(1, 6, 8), zero, zero], scores, "f32").softmax()
    text = f.text(f.op("tosa.matmul_t", [weights, f.data(1, 8, 6), zero, zero], (4, 3, 8), "f32"))
    assert only_attention(text).heads == (4, 1, 1)
    q, k, v = f.inputs
    wanted = np.exp(q @ k[0].T)
    wanted = wanted / wanted.sum(-1, keepdims=True) @ v[0].T
    np.testing.assert_allclose(rockgen.compile(text, arch="gfx942")(q, k, v), wanted, atol=1e-5)


def test_one_key_with_its_reductions_folded_away():
    f = Inputs()
    scores = f.data(2, 4, 1, 8) @ f.data(2, 2, 1, 8, 1).times_ones(2, 2, 2, 8, 1).reshape(2, 4, 8, 1)
    shifted = scores - scores
    weights = shifted.map("exp")
    found = only_attention(f.text((weights / weights) @ f.data(2, 4, 1, 8), shifted + scores))
    assert (found.heads, found.has_lse) == ((4, 2, 4), True)


@pytest.mark.parametrize(("result", "wanted"), [("f32", "f32"), ("f16", "")])
def test_widened_operands(result, wanted):
    f = Inputs()
    q, k, v = (x.cast("f32") for x in f.qkv("f16"))
    found = only_attention(f.text((((q * 0.5) @ (k * 0.25).mT).softmax() @ v).cast(result)))
    assert (found.probability_type, found.scale, found.region) == (wanted, 0.125, [])


def test_narrowed_operands_are_rounded_first():
    f = Inputs()
    q, k, v = (x.cast("f16") for x in f.qkv())
    assert match(f.text((q @ k.mT).softmax() @ v)).host_ops == ["tosa.cast"] * 3


def test_elementwise_work_runs_in_the_kernel():
    f = Inputs()
    q, k, v = f.qkv()
    scores = (q * f.data(2, 1, 1)) @ k.mT
    steps = (f.data(1, 3, 6) * 4.0).cast("i32")
    scores = scores.map("sigmoid") * steps.map("abs").cast("f32") + scores.map("erf").maximum(f.data(2, 1, 6))
    text = f.text(scores.softmax() @ v)
    only_attention(text)
    check_values(text, f.inputs)


def test_layouts_that_no_view_can_hold():
    f = Inputs()
    q, k = f.data(6, 4, 8), f.data(2, 3, 5, 8).permute(1, 0, 2, 3).reshape(6, 5, 8)
    v = f.op("tosa.reverse", [f.data(6, 5, 8)], (6, 5, 8), "f32", "axis = 1 : i32")
    bias = f.data(3, 2, 4, 5).permute(1, 0, 2, 3).reshape(6, 4, 5) + f.data(7, 19).mT.reshape(-1).slice(
        0, 5, 120
    ).reshape(6, 4, 5)
    text = f.text((q @ k.mT + bias).softmax() @ v)
    assert len(match(text).attentions) == 1
    check_values(text, f.inputs)


def test_heads_folded_into_the_rows():
    f = Inputs()
    q, k, v = f.data(1, 12, 8), f.data(1, 4, 8), f.data(1, 4, 8)
    text = f.text(
        (q @ k.mT + f.const(np.tile(np.where(np.tri(4), 0, -np.inf), (3, 1)), "f32", resource=True)).softmax() @ v
    )
    only_attention(text)
    rows = f.const(np.tile(np.arange(4), 3)[:, None], "i32")
    text = f.text((q @ k.mT).fill(f.arange(4) > rows).softmax() @ v)
    found = only_attention(text)
    assert (found.heads, found.rows, found.masks) == ((3, 1, 1), 4, {"causal": True})
    check_values(text, f.inputs)


def test_flash_decoding():
    f = Inputs()
    q, k, v = f.data(2, 2, 1, 2, 8), f.data(2, 2, 3, 5, 8), f.data(2, 2, 3, 5, 8)
    key, last = f.arange(15).reshape(3, 1, 5), f.argument([13, 4], "i32").reshape(2, 1, 1, 1, 1)
    scores = (q.tile(1, 1, 3, 1, 1) @ k.mT).fill((key > last) | (key < last - 6))
    text = f.text((scores.softmax() @ v).permute(2, 0, 1, 3, 4), scores.logsumexp())
    found = only_attention(text)
    assert (found.splits, found.keys, found.masks) == ((3, 5), 15, {"P": True, "L": 6})
    check_values(text, f.inputs)


def test_a_shared_query_is_no_split():
    f = Inputs()
    scores = f.data(1, 2, 3, 8).tile(4, 1, 1, 1) @ f.data(4, 2, 8, 6)
    found = only_attention(f.text(scores.softmax() @ f.data(4, 2, 6, 8), scores.logsumexp()))
    assert (found.batch, found.splits) == (4, (1, None))


@pytest.mark.parametrize("dtype", ["bf16", "i8"])
@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize(("rows", "keys"), [(1, 7), (5, 4099), (2**20, 2**20)])
def test_problems_fold_in_little_memory(dtype, splits, rows, keys):
    masks = {
        "last_valid_kv_index": [0, 0],
        "sliding_window_look_back": 3,
        "prefix_offset": [0, 0],
        "causal_look_back": 2,
    }
    options = {"with_attn_bias": True, "trans_o": True, "return_lse": True, "split_kv": splits, "causal": True}
    extents = {"g": 2, "num_heads_q": 6, "num_heads_kv": 2, "head_dim_qk": 8, "head_dim_v": 1}
    text = emit(rockgen.Problem(seq_len_q=rows, seq_len_k=keys, dtype=dtype, **masks, **options, **extents), "tosa")
    tracemalloc.start()
    try:
        found = only_attention(text)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
    assert (found.masks, found.unfolded) == ({"P": True, "L": 3, "causal": True, "offset": True, "C": 2}, [])
    assert (found.batch, found.heads, found.rows, found.keys) == (2, (6, 2, 2), rows, keys)
    assert found.splits == ((3, -(-keys // 3)) if splits == 3 else (1, None))


def test_deep_graphs():
    f = Inputs()
    q, k, v = f.qkv()
    scores, last = q @ k.mT, f.argument([1, 2], "i32").reshape(2, 1, 1)
    for _ in range(sys.getrecursionlimit() + 1):
        scores, last, v = scores.map("abs").mT, last.map("abs"), v.mT
    assert only_attention(f.text(scores.mT.fill(f.arange(6) > last).softmax() @ v.mT)).masks == {"P": True}


def layers(count):
    """A residual stack whose layers share one mask."""
    f = Function()
    x, weights = f.argument(None, "f16", (1, 4096, 512)), f.argument(None, "f16", (1, 512, 512))
    key = f.arange(4096)
    hidden = (key > key.reshape(-1, 1)) | (key > f.argument(None, "i32", (1,)))
    for _ in range(count):
        q, k, v = ((x @ weights).reshape(1, 4096, 8, 64).permute(0, 2, 1, 3) for _ in range(3))
        output = (q @ k.mT * 0.125).fill(hidden).cast("f32").softmax().cast("f16") @ v
        x = x + output.permute(0, 2, 1, 3).reshape(x.shape[0], 4096, 512)
    return f.text(x)


def test_work_grows_linearly():
    def calls(count):
        text, total = layers(count), 0

        def count_call(*_):
            nonlocal total
            total += 1

        sys.setprofile(count_call)
        try:
            found = match(text)
        finally:
            sys.setprofile(None)
        assert [attention.masks for attention in found.attentions] == [{"P": True, "causal": True}] * count
        return total

    assert calls(40) < 10.5 * calls(4)
