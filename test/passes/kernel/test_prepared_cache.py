"""An 8-bit cache that many rows read is widened or transposed once on Hopper, by a kernel of its own."""

import numpy as np
import pytest

import rockgen
from rockgen import calls
from rockgen.runtime.binding import measure
from support.gpu import ARCH, require
from support.serving import BF16, E5M2, OCP, call_of, check, ints, paged, random, reference


def cache(batch, heads, keys, depth, dtype=OCP):
    return random(keys, *[(batch, heads, keys, depth)] * 2, dtype=dtype)


def prepared_bytes(q, k, v, perf_config=None, **options):
    call = call_of(q, k, v, **options)
    plan = calls.compile_call(call, ARCH, perf_config).plan
    binding = measure(plan, call.scalars)
    steps = [step for step, _ in binding.launched(plan) if step.kernel.name.endswith("_prepare")]
    return sum(binding.nbytes[index] for step in steps for index in step.outputs)


def test_only_many_rows_get_a_workspace_and_their_number_bounds_it():
    """The block table is as wide as an engine's, with room for 2^25 keys in all."""
    k, v = cache(4, 8, 16, 128)
    options = {"block_table": np.zeros((256, 8192), np.int32), "cu_seqlens_q": np.zeros(257, np.int32)}

    def in_sizes_of_q(rows):
        q = np.empty((rows, 32, 128), BF16)
        return prepared_bytes(q, k, v, **options) / q.nbytes

    assert in_sizes_of_q(1535) == 0
    assert 16 <= in_sizes_of_q(1536) < 16.1
    assert 2 <= in_sizes_of_q(16384) < 2.1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "depth", "masks"),
    [
        (BF16, OCP, 128, {"causal": "bottom_right"}),
        (np.float16, E5M2, 80, {"sliding_window_look_back": 2150}),
        (BF16, np.int8, 256, {}),
        (BF16, OCP, 64, {"causal": "bottom_right", "causal_look_back": 2070}),
    ],
)
def test_a_dense_cache(dtype, cache_dtype, depth, masks):
    """The second sequence is too short to get a copy."""
    kv_heads = 2 if depth == 128 else 1
    heads = 8 if depth == 256 else 32 * kv_heads
    (q,), (k, v) = random(0, (3, heads, 210, depth), dtype=dtype), cache(3, kv_heads, 2400, depth, cache_dtype)
    last = ints(2399, 500, 2200)
    if cache_dtype != np.int8:
        k[1, :, 501:] = v[1, :, 501:] = k[2, :, 2201:] = v[2, :, 2201:] = np.nan
    if "sliding_window_look_back" in masks:
        k[0, :, :249] = v[0, :, :249] = np.nan
    options = {"last_valid_kv_index": last, "k_scale": 0.75, "v_scale": np.float32([2, -0.5])[:kv_heads]}
    assert prepared_bytes(q, k, v, return_lse=True, **options, **masks)
    check(q, k, v, ARCH, **options, **masks)


@pytest.mark.gpu
@pytest.mark.parametrize(("page", "scales_each_key"), [(16, False), (1, True)])
def test_a_packed_batch_with_stray_pages(page, scales_each_key):
    """The prefills lie on both sides of a warp's 32 sequences."""
    rows, keys = np.int32([(1, 90)] * 31 + [(210, 2300), (0, 70), (205, 2101), (20, 2200), (3, 0)]).T
    (q,), (k, v) = random(0, (rows.sum(), 32, 128), dtype=BF16), cache(1, 1, 2304, 128)
    scales = [np.exp(scale / 4) for scale in random(1, *[k.shape[:3]] * 2, dtype=np.float32)] * scales_each_key
    k, v, *scales, table = paged([k, v, *scales], page)
    table = np.int32([np.roll(table[0], number) for number in range(len(rows))])
    table[31, 700 // page], table[33, 2100 // page] = -1, len(k)
    options = dict(zip(("k_scale", "v_scale"), scales, strict=False))
    options |= {"cu_seqlens_q": ints(0, *np.cumsum(rows)), "last_valid_kv_index": keys - 1, "block_table": table}
    check(q, k, v, ARCH, causal="bottom_right", may_be_nan=True, **options)


def assert_same_bits_with_no_copy(q, k, v, tile, **options):
    both = {"perf_config": f"splits=1,{tile}"}, {"perf_config": tile, "split_kv": 1}
    assert [prepared_bytes(q, k, v, **call, **options) > 0 for call in both] == [True, False]
    require()
    np.testing.assert_array_equal(*(rockgen.attention(q, k, v, arch=ARCH, **call, **options) for call in both))


@pytest.mark.gpu
def test_keys_past_the_room_give_the_same_bits():
    """6,144 rows have room for 49,152 keys."""
    (q,), (k, v) = random(0, (1, 8, 768, 64), dtype=BF16), cache(1, 1, 55000, 64)
    assert_same_bits_with_no_copy(q, k, v, "waves=8")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("depth", "tile"), [(176, "waves=8,blockN=96,stages=2"), (128, "blockN=256"), (64, "waves=12,blockN=128")]
)
def test_a_transposed_copy_gives_the_same_bits(depth, tile):
    """A workgroup takes several query tiles, of sequences with and without a copy."""
    (q,), (k, v) = random(0, (1, 32, 800, depth), dtype=OCP), cache(12, 2, 2500, depth)
    lasts, firsts = ints(*[2499, 200, 2110, 0] * 3), ints(0, 3, 21).repeat(4)
    assert_same_bits_with_no_copy(q.repeat(12, 0), k, v, tile, last_valid_kv_index=lasts, first_valid_kv_index=firsts)


@pytest.mark.gpu
def test_a_transposed_copy_of_pages_under_a_window():
    """A prefill, with a decode on either side. The heads repeat, to make the copy worth its launch."""
    rows, keys = np.int32([(1, 90), (600, 2900), (1, 700)]).T
    (q,), (k, v) = random(0, (rows.sum(), 1, 256), dtype=OCP), cache(3, 1, 2904, 256)
    k[1, :, 2900:] = v[1, :, 2900:] = v[1, :, :230] = np.nan
    k, v, table = paged([k, v], 8)
    table[1, 100] = -1
    options = {"cu_seqlens_q": ints(0, *np.cumsum(rows)), "last_valid_kv_index": keys - 1, "block_table": table}
    options |= {"causal": "bottom_right", "causal_look_back": 2070}
    arrays = q.repeat(128, 1), k.repeat(8, 1), v.repeat(8, 1)
    assert prepared_bytes(*arrays, **options)
    output, (wanted, _, magnitude) = rockgen.attention(*arrays, arch=ARCH, **options), reference(q, k, v, **options)
    assert (np.abs(output.astype(np.float64) - wanted) <= (2**-4 + 2**-7) * magnitude).all()


@pytest.mark.parametrize(
    ("rows", "causal", "has_copy"),
    [(8192, False, True), (6200, False, True), (6100, False, False), (8192, True, False)],
)
def test_v_is_transposed_once_only_where_many_rows_read_it_in_a_large_call(rows, causal, has_copy):
    arrays = [np.empty((2, 8, rows, 256), OCP) for _ in "qkv"]
    assert prepared_bytes(*arrays, causal=causal) // arrays[2].nbytes == has_copy
    assert not prepared_bytes(*(array[:1] for array in arrays), causal=causal)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, OCP])
def test_with_fixed_splits_a_packed_sequence_gives_the_same_bits_wherever_it_starts(dtype):
    (q,), (k, v) = random(0, (100, 4, 64), dtype=dtype), random(1, *[(500, 1, 64)] * 2, dtype=OCP)

    def after(keys):
        cache = (np.concatenate([array[:keys], array]) for array in (k, v))
        starts = {"cu_seqlens_q": ints(0, 0, 100), "cu_seqlens_k": ints(0, keys, keys + 500)}
        return rockgen.attention(
            q, *cache, causal="bottom_right", causal_look_back=300, split_kv=1, arch=ARCH, **starts
        )

    np.testing.assert_array_equal(after(0), after(13))
