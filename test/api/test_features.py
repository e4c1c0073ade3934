"""Score options, packed sequences, sparse blocks, splits and the merge."""

from itertools import pairwise

import numpy as np
import pytest

import rockgen
from rockgen.passes.targets import lookup
from support.serving import BF16, check, emulate, ints, paged, qkv, ramp, random, reference


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 4, 20, 72), np.float16), ((20, 72), np.float32), ((2, 1, 1, 72), bool), ((4, 20, 1), np.float64)],
)
def test_bias_broadcasts(arch, shape, dtype):
    (bias,) = random(0, shape, dtype=np.float32)
    bias[..., -1, :] = -np.inf if shape[-2] > 1 else bias[..., -1, :]
    check(*qkv(2, 4, 2, 20, 72), arch, bias=bias > 0 if dtype is bool else bias.astype(dtype))


def test_a_row_of_the_lowest_bias_is_a_plain_mean(arch):
    bias = np.full(100, np.finfo(np.float32).min)
    assert (rockgen.attention(*ramp(3, 100), bias=bias, split_kv=1, arch=arch) == 49.5).all()


@pytest.mark.parametrize("cause", ["mask", pytest.param("capped mask", marks=pytest.mark.full), "absent page", "tree"])
def test_an_empty_row_is_zero_beside_rows_that_see_an_infinite_value(arch, cause):
    rows = 144 if "mask" in cause else 32  # From 129 rows on, a mask is taken out of the score.
    (q, k, v), keeps = qkv(1, 1, 1, rows, rows), np.tri(rows, dtype=bool)
    v[:, :, 20], keeps[5] = np.inf, False
    options = {"tree_mask": keeps[None]} if cause == "tree" else {"bias": keeps}
    if cause == "absent page":
        k, v, table = paged([k, v], 16)
        table[0, 0], options = -1, {"block_table": table, "causal": True}
    output = rockgen.attention(q, k, v, softcap=30 if "capped" in cause else None, arch=arch, **options)[0, 0]
    assert not output[5].any() and np.isposinf(output[20:]).all()


def test_an_empty_row_with_a_sink_is_zero_under_any_scale(arch):
    q, k, v = qkv(1, 1, 1, 4, 20)
    k, v = (own.astype(np.int8) for own in (k, v))
    scales = {"k_scale": 1.0, "v_scale": np.float32([np.inf])}
    output = rockgen.attention(q, k, v, sinks=np.float32([1]), last_valid_kv_index=ints(-1), arch=arch, **scales)
    assert not output.any()


def test_softcap_comes_before_the_bias(arch):
    check(*qkv(1, 2, 2, 9, 75), arch, scale=1.5, softcap=2.0, bias=random(1, (9, 75))[0] * 4)


@pytest.mark.parametrize("options", [{"prefix_offset": ints(5, 60)}, {"last_valid_kv_index": ints(89, 30)}])
def test_alibi_counts_from_the_rows_own_key(arch, options):
    check(*qkv(2, 4, 2, 3, 90), arch, alibi_slopes=np.float32([0.5, 0.25, 0.01, 0]), **options)


@pytest.mark.parametrize("offset", [2**30 + 5, 2**31 - 1])
def test_alibi_follows_any_offset(arch, offset):
    options = {"alibi_slopes": np.float32([0.5]), "prefix_offset": ints(offset), "return_lse": True}
    _, lse = rockgen.attention(*qkv(1, 1, 1, 3, 40), arch=arch, **options)
    np.testing.assert_allclose(lse, -0.5 * offset, rtol=1e-6)


@pytest.mark.parametrize(("rows", "split_kv"), [(1, None), (1, 5), (150, None)])
def test_sinks_count_once(arch, rows, split_kv):
    sinks = np.float32([-np.inf, 0, 3, 40])
    options = {"sinks": sinks, "last_valid_kv_index": ints(299, -1), "split_kv": split_kv}
    output, lse = check(*qkv(2, 4, 2, rows, 300), arch, **options)
    assert not output[1].any()
    np.testing.assert_allclose(lse[1, :, 0], sinks, rtol=1e-6)


def test_packed_prefill_with_empty_sequences_and_padding(arch):
    q, k, v = random(0, (300, 4, 32), (300, 2, 32), (300, 2, 32))
    k[290:] = v[290:] = np.nan
    output, _ = check(q, k, v, arch, cu_seqlens=ints(0, 1, 1, 150, 151, 290), causal=True)
    assert not output[290:].any()


def test_packed_sequences_do_not_see_each_others_nan(arch):
    q, k, v = random(0, (1, 2, 9, 32), (1, 2, 200, 32), (1, 2, 200, 32))
    k[:, :, 70:130] = v[:, :, 70:130] = np.nan
    starts = {"cu_seqlens_q": [0, 4, 4, 9], "cu_seqlens_k": np.array([0, 70, 130, 200])}
    check(q, k, v, arch, causal="bottom_right", causal_look_back=30, bias=random(1, (9, 200))[0], **starts)


def test_mixed_prefill_and_decode_from_pages(arch):
    _, k, v = qkv(5, 4, 2, 1, 208)
    k, v, table = paged([k, v], 16)
    options = {"cu_seqlens_q": ints(0, 1, 101, 102, 105, 106), "last_valid_kv_index": ints(207, 150, 0, 64, 33)}
    check(random(0, (106, 4, 32))[0], k, v, arch, block_table=table, causal="bottom_right", **options)


def test_more_packed_sequences_than_lanes(arch):
    starts = np.cumsum([0, *np.arange(300) % 3]).astype(np.int32)
    check(*random(0, *[(300, 1, 32)] * 3), arch, cu_seqlens=starts)


def test_wild_starts_stay_in_bounds():
    arrays = random(0, *[(40, 1, 32)] * 3)
    for starts in (ints(0, 2**31 - 1, -5, 20), ints(30, 20, 10, 0), ints(-(2**31), 10, 50, 2**31 - 1)):
        _, counters = emulate(*arrays, "gfx942", cu_seqlens=starts, split_kv=1)
        assert counters.workgroups > 0


def test_a_packed_sequence_gives_the_same_bits_alone(arch):
    q, k, v = random(0, *[(170, 2, 32)] * 3)
    options = {"causal": True, "split_kv": 2, "arch": arch}
    among = rockgen.attention(q, k, v, cu_seqlens=ints(0, 1, 3, 101, 170), **options)
    alone = rockgen.attention(q[3:101], k[3:101], v[3:101], cu_seqlens=ints(0, 98), **options)
    assert alone.tobytes() == among[3:101].tobytes()


@pytest.mark.parametrize(
    ("rows", "size", "leading", "options"),
    [
        (300, (128, 128), (), {}),
        (100, (32, 48), (2, 4), {"prefix_offset": ints(200, 7), "causal_look_back": 90}),
        (2, (16, 16), (2, 1), {"first_valid_kv_index": ints(21, 0), "last_valid_kv_index": ints(1100, 30)}),
    ],
)
def test_block_mask(arch, rows, size, leading, options):
    keys = 1111 if rows == 2 else 333
    mask = np.random.default_rng(1).random((*leading, -(-rows // size[0]), -(-keys // size[1]))) < 0.5
    check(*qkv(2, 4, 2, rows, keys), arch, block_mask=mask, block_size=size, **options)


def test_block_lists_may_be_unordered_repeat_and_overrun(arch):
    indices = np.array([[3, 0, 1, 2], [1, 1, 1, 1], [2, 9, -1, 2], [0, 1, 2, 3]])
    check(*qkv(1, 2, 2, 120, 100), arch, block_counts=ints(2, 0, 4, 99), block_indices=indices, block_size=32)


def test_absent_blocks_are_never_loaded():
    q, k, v = qkv(1, 1, 1, 1, 1024, 64)
    mask = np.arange(8) % 4 == 1
    k[0, 0, ~mask.repeat(128)] = v[0, 0, ~mask.repeat(128)] = np.nan
    output, counters = emulate(q, k, v, "gfx942", block_mask=mask)
    assert np.isfinite(output).all()
    assert counters.bytes_read_by_argument["k"] == counters.bytes_read_by_argument["v"] == k.nbytes // 4


def test_one_program_splits_a_long_cache_and_not_a_short_one():
    q, k, v = qkv(2, 4, 2, 1, 6400)
    lasts = ints(6399, 640)
    _, long = emulate(q, k, v, "gfx1201", last_valid_kv_index=lasts)
    _, short = emulate(q, k[:, :, :9], v[:, :, :9], "gfx1201", last_valid_kv_index=lasts)
    assert long.busy_workgroups >= lookup("gfx1201").compute_units
    assert short.workgroups == 4 and set(short.bytes_written_by_argument) == {"out"}


def test_ragged_batch_of_more_sequences_than_lanes(arch):
    lasts = np.arange(70, dtype=np.int32) ** 2 // 8 - 1
    check(*qkv(70, 2, 1, 1, 600), arch, last_valid_kv_index=lasts)


@pytest.mark.parametrize(("borders", "as_list"), [([0, 90, 200], True), ([0, 0, *range(5, 201, 5)], False)])
def test_merge_gives_the_result_over_all_keys(arch, borders, as_list):
    q, k, v = qkv(2, 3, 3, 2, 200, 36, dtype=BF16)
    parts = [reference(q, k[:, :, a:b], v[:, :, a:b]) for a, b in pairwise(borders)]
    outputs, lses = ([part[at].astype(np.float32) for part in parts] for at in (0, 1))
    if not as_list:
        outputs, lses = np.stack(outputs), np.stack(lses)
        outputs[0] = np.nan  # An empty part's O does not matter.
    merged = rockgen.merge_attention(outputs, lses, arch=arch)
    for found, wanted in zip(merged, reference(q, k, v), strict=False):
        np.testing.assert_allclose(found, wanted, atol=3e-6, rtol=1e-6)


def test_merge_of_empty_parts_is_empty(arch):
    output, lse = rockgen.merge_attention(np.ones((2, 5, 7), BF16), np.full((2, 5), -np.inf, np.float32), arch=arch)
    assert output.dtype == BF16 and not output.any() and (lse == -np.inf).all()
