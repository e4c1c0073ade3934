"""An 8-bit cache that many rows read is widened once on Hopper, by a kernel of its own."""

import numpy as np
import pytest

import rockgen
from rockgen import calls
from rockgen.runtime.binding import measure
from support.gpu import ARCH
from support.serving import BF16, E5M2, OCP, call_of, check, ints, paged, random


def cache(batch, heads, keys, depth, dtype=OCP):
    return random(keys, *[(batch, heads, keys, depth)] * 2, dtype=dtype)


def test_only_many_rows_get_a_workspace_and_their_number_bounds_it():
    """The block table is as wide as an engine's, with room for 2^25 keys in all."""
    k, v = cache(4, 8, 16, 128)
    options = {"block_table": np.zeros((256, 8192), np.int32), "cu_seqlens_q": np.zeros(257, np.int32)}

    def widened_bytes(rows):
        q = np.empty((rows, 32, 128), BF16)
        call = call_of(q, k, v, **options)
        plan = calls.compile_call(call, ARCH).plan
        binding = measure(plan, call.scalars)
        steps = [step for step, _ in binding.launched(plan) if step.kernel.name.endswith("_widen")]
        return sum(binding.nbytes[index] for step in steps for index in step.outputs) / q.nbytes

    assert widened_bytes(767) == 0
    assert 16 <= widened_bytes(768) < 16.1
    assert 2 <= widened_bytes(16384) < 2.1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "depth", "masks"),
    [
        (BF16, OCP, 128, {"causal": "bottom_right"}),
        (np.float16, E5M2, 80, {"sliding_window_look_back": 2150}),
        (BF16, np.int8, 256, {}),
    ],
)
def test_a_dense_cache(dtype, cache_dtype, depth, masks):
    """The second sequence is too short to be widened."""
    kv_heads = 2 if depth == 128 else 1
    (q,), (k, v) = random(0, (3, 16 * kv_heads, 210, depth), dtype=dtype), cache(3, kv_heads, 2400, depth, cache_dtype)
    last = ints(2399, 500, 2200)
    if cache_dtype != np.int8:
        k[1, :, 501:] = v[1, :, 501:] = k[2, :, 2201:] = v[2, :, 2201:] = np.nan
    if "sliding_window_look_back" in masks:
        k[0, :, :249] = v[0, :, :249] = np.nan
    check(q, k, v, ARCH, last_valid_kv_index=last, k_scale=0.75, v_scale=np.float32([2, -0.5])[:kv_heads], **masks)


@pytest.mark.gpu
@pytest.mark.parametrize(("page", "scales_each_key"), [(16, False), (1, True)])
def test_a_packed_batch_with_stray_pages(page, scales_each_key):
    """The prefills lie on both sides of a warp's 32 sequences."""
    rows, keys = np.int32([(1, 90)] * 31 + [(210, 2300), (0, 70), (205, 2101), (20, 2200), (3, 0)]).T
    (q,), (k, v) = random(0, (rows.sum(), 16, 128), dtype=BF16), cache(1, 1, 2304, 128)
    scales = [np.exp(scale / 4) for scale in random(1, *[k.shape[:3]] * 2, dtype=np.float32)] * scales_each_key
    k, v, *scales, table = paged([k, v, *scales], page)
    table = np.int32([np.roll(table[0], number) for number in range(len(rows))])
    table[31, 700 // page], table[33, 2100 // page] = -1, len(k)
    options = dict(zip(("k_scale", "v_scale"), scales, strict=False))
    options |= {"cu_seqlens_q": ints(0, *np.cumsum(rows)), "last_valid_kv_index": keys - 1, "block_table": table}
    check(q, k, v, ARCH, causal="bottom_right", may_be_nan=True, **options)


@pytest.mark.gpu
def test_keys_past_the_room_give_the_same_bits():
    """3,072 rows have room for 24,576 keys, and split_kv has none."""
    (q,), (k, v) = random(0, (1, 8, 384, 64), dtype=BF16), cache(1, 1, 30000, 64)
    partly_widened = rockgen.attention(q, k, v, arch=ARCH, perf_config="splits=1,waves=8")
    np.testing.assert_array_equal(
        partly_widened, rockgen.attention(q, k, v, arch=ARCH, split_kv=1, perf_config="waves=8")
    )
