"""An fp8 Q, scales per group of columns, and an fp8 result. The wanted values come from arrays dequantised here."""

import re
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import rockgen
from support.gpu import ARCH, arch_param, require
from support.serving import BF16, E5M2, FNUZ, OCP, ints, paged, qkv, random, reference

NATIVE = {"gfx942": FNUZ, "gfx950": OCP, "gfx1201": OCP, ARCH: OCP}
native_targets = pytest.mark.parametrize("arch", list(map(arch_param, NATIVE)))
two_targets = pytest.mark.parametrize("arch", list(map(arch_param, ["gfx942", ARCH])))


def dequantised(array, scale=1.0):
    return (array.astype(np.float32) * scale).astype(np.float32)


def assert_within(output, wanted, bound):
    excess = np.abs(output.astype(np.float64) - wanted) - bound
    assert (excess <= 0).all(), f"off by {excess.max()} too much, first at {np.argwhere(~(excess <= 0))[0]}"


@pytest.mark.parametrize(
    ("arch", "dtype", "wanted"),
    [
        ("gfx942", FNUZ, r"v_mfma_f32_\w+_fp8_fp8"),
        ("gfx950", OCP, r"v_mfma_f32_\w+_(f8f6f4|fp8_fp8)"),
        ("gfx1201", OCP, "v_wmma_f32_16x16x16_fp8_fp8"),
        (ARCH, OCP, r"wgmma.mma_async\S+e4m3.e4m3"),
        ("gfx942", OCP, r"v_mfma_f32_\w+_f16"),
    ],
)
def test_both_products_take_the_chips_own_format_and_widen_any_other(arch, dtype, wanted):
    program = rockgen.compile_attention(*qkv(1, 1, 1, 100, 200, 64, dtype=dtype), arch=arch, split_kv=1)
    products = set(re.findall(r"v_mfma\w+|v_wmma\w+|\w*mma\.(?:mma_async\.)?sync\S+", program.kernels[0].assembly))
    assert products and all(re.fullmatch(wanted, name) for name in products), products


@native_targets
def test_scales_of_any_sign_with_the_heads_of_k(arch):
    q, k, v = qkv(2, 4, 2, 70, 300, 64, dtype=NATIVE[arch])
    q_scale, k_scale = np.float32([[1.5, -0.7], [0, 2e-14]]), np.float32([[0.9, 1.1], [3, 1e14]])
    options = {"causal": "bottom_right", "return_lse": True}
    output, lse = rockgen.attention(q, k, v, q_scale=q_scale, k_scale=k_scale, v_scale=3.0, arch=arch, **options)
    scaled = dequantised(q, q_scale.repeat(2, 1)[..., None, None]), dequantised(k, k_scale[..., None, None])
    wanted, wanted_lse, magnitude = reference(*scaled, dequantised(v, 3), **options)
    assert output.dtype == BF16
    assert_within(output, wanted, (2**-4 + 2**-7) * magnitude)
    # Each weight is rounded to four bits, and by itself, so the errors do not add up.
    assert np.sqrt(np.mean((output.astype(np.float64) - wanted) ** 2) / np.mean(wanted**2)) < 2**-4 / np.sqrt(3)
    np.testing.assert_allclose(lse, wanted_lse, atol=2**-7 if arch == ARCH else 2e-5)


@native_targets
@pytest.mark.parametrize("sink", [0, 12])
def test_thousands_of_small_weights_all_count(arch, sink):
    """All keys but the first hold 1, and weigh 2^-sink of it. They need both the lift and sums in f32."""
    keys, dtype = 4097, NATIVE[arch]
    q, k, v = np.zeros((1, 1, 40, 32), dtype), np.zeros((1, 1, keys, 32), dtype), np.ones((1, 1, keys, 32), dtype)
    q[..., 0], k[:, :, 0, 0], v[:, :, 0] = 1, sink, 0
    output = rockgen.attention(q, k, v, scale=np.log(2), split_kv=1, out_dtype=np.float32, arch=arch)
    np.testing.assert_allclose(output, (keys - 1) / (keys - 1 + 2**sink), rtol=1e-4)


@two_targets
@pytest.mark.parametrize("dtype", [OCP, FNUZ, E5M2])
def test_an_fp8_result_rounds_to_nearest_even_and_saturates(arch, dtype):
    """With one key, O is V: each number of the type, the points between two of them, and their neighbours."""
    numbers = np.unique(np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32))
    numbers = numbers[np.isfinite(numbers)]
    ties = (numbers[1:] + numbers[:-1]) / 2
    values = np.concatenate([numbers, ties, ties * 1.001, ties * 0.999, [1e9, -1e9, 1e-30, -1e-30, np.nan]])
    v = np.resize(values.astype(np.float32), (33, 1, 1, 32))
    q = np.zeros_like(v)
    output = rockgen.attention(q, q, v * 4, out=np.empty(v.shape, dtype), out_scale=4.0, split_kv=1, arch=arch)
    largest = float(ml_dtypes.finfo(dtype).max)
    wanted = v.clip(-largest, largest).astype(dtype)
    np.testing.assert_array_equal(output.astype(np.float32), wanted.astype(np.float32))


@two_targets
def test_scales_per_group_of_columns_in_pages(arch):
    q, k, v = qkv(2, 4, 2, 3, 96, 64, dtype=BF16)
    k, v = k.astype(OCP), v.astype(OCP)
    k_scale, v_scale = (np.exp(scale / 2) for scale in random(3, (2, 2, 96, 2), (2, 2, 96, 8), dtype=np.float32))
    lasts = {"last_valid_kv_index": ints(95, 37)}
    scaled = dequantised(k, k_scale.repeat(32, 3)).astype(BF16), dequantised(v, v_scale.repeat(8, 3)).astype(BF16)
    wanted, _, magnitude = reference(q, *scaled, **lasts)
    k_scale[1, :, 38:] = v_scale[1, :, 38:] = np.nan
    k, v, k_scale, v_scale, table = paged((k, v, k_scale, v_scale), 16)
    output = rockgen.attention(q, k, v, k_scale=k_scale, v_scale=v_scale, block_table=table, arch=arch, **lasts)
    assert_within(output, wanted, 2**-6 * magnitude)


@pytest.mark.gpu
@pytest.mark.parametrize(("page", "depth", "value_depth"), [(16, 128, 128), (64, 256, 256), (8, 80, 176)])
def test_wgmma_on_pages(page, depth, value_depth):
    q, k, v = qkv(3, 4, 2, 150, 576, depth, value_depth, dtype=OCP)
    masks = {"last_valid_kv_index": ints(575, 160, 301), "sliding_window_look_back": 270, "causal": "bottom_right"}
    wanted, _, magnitude = reference(*map(dequantised, (q, k, v)), **masks)
    k[1, :, 161:] = v[1, :, 161:] = v[0, :, :305] = np.nan
    k, v, table = paged((k, v), page)
    assert_within(
        rockgen.attention(q, k, v, block_table=table, arch=ARCH, **masks), wanted, (2**-4 + 2**-7) * magnitude
    )
    program = rockgen.compile_attention(q, k, v, block_table=table, arch=ARCH, **masks)
    assert program.report["attentions"][0]["tiling"]["warpgroups"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("queries", "cache", "result", "depth"),
    [(BF16, E5M2, OCP, 128), (np.float16, np.int8, E5M2, 64), (OCP, OCP, OCP, 128), (BF16, BF16, FNUZ, 576)],
)
def test_each_wgmma_schedule_stores_an_fp8_result(queries, cache, result, depth):
    """Part of it saturates."""
    q, k, v = qkv(2, 4, 2, 150, 300, depth)
    q, k = q.astype(queries), k.astype(cache)
    v = k[..., :512] if depth > 512 else v.astype(cache)
    limits, options = ml_dtypes.finfo(result), {"causal": True, "split_kv": 1}
    wanted, _, magnitude = reference(*map(dequantised, (q, k, v)), **options)
    options |= {"out_dtype": result, "out_scale": 0.5 / float(limits.max), "arch": ARCH}
    assert rockgen.compile_attention(q, k, v, **options).report["attentions"][0]["tiling"]["warpgroups"]
    output, wanted = dequantised(rockgen.attention(q, k, v, **options), options["out_scale"]), wanted.clip(-0.5, 0.5)
    of_weights = 2**-4 + 2**-7 if queries is OCP else 2**-6
    assert_within(output, wanted, float(limits.eps) / 2 * np.abs(wanted) + of_weights * magnitude)


def hopper_case(q, k, v, tiling, copies=1, **options):
    """Each head is there `copies` times. O is in f32, so the error that comes back is that of the weights alone."""
    copied = partial(np.tile, reps=(1, copies, 1, 1))
    arrays, keywords = list(map(copied, (q, k, v))), {"out_dtype": np.float32, "perf_config": tiling, "arch": ARCH}
    assert rockgen.compile_attention(*arrays, **keywords, **options).report["attentions"][0]["tiling"]["warpgroups"]
    require()
    result = rockgen.attention(*arrays, **keywords, **options)
    wanted, wanted_lse, magnitude = reference(*map(dequantised, (q, k, v)), **options)
    wanted, wanted_lse, magnitude = copied(wanted), np.tile(wanted_lse, (1, copies, 1)), copied(magnitude)
    output, lse = result if options.get("return_lse") else (result, wanted_lse)
    assert_within(output, wanted, (2**-4 + 2**-7) * magnitude)
    np.testing.assert_allclose(lse, wanted_lse, atol=2**-7, rtol=2**-10)
    return np.linalg.norm(output - wanted) / np.linalg.norm(wanted)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("depths", "tiling", "options"),
    [
        ((128, 128), "blockN=256,stages=2", {"causal": "bottom_right"}),
        ((128, 128), "blockN=224,stages=2", {"return_lse": True, "split_kv": 3}),
        ((128, 128), "blockN=96,stages=4", {"last_valid_kv_index": ints(-1, 1099, 0), "softcap": 4.0}),
        ((64, 64), "blockN=160,waves=12", {"causal": True, "return_lse": True}),
        ((96, 80), "waves=4", {"causal_look_back": 100, "causal": "bottom_right"}),
        ((192, 128), "warpgroups=1", {}),
        ((128, 128), "blockN=256,stages=2", {"causal": "bottom_right", "return_lse": True}),
        ((256, 256), "warpgroups=1", {"causal": "bottom_right", "return_lse": True}),
    ],
)
def test_wgmma_tiles(depths, tiling, options):
    """There are more query tiles than multiprocessors."""
    assert hopper_case(*qkv(3, 2, 1, 150, 1100, *depths, dtype=OCP), tiling, copies=32, **options) < 0.026


@pytest.mark.gpu
@pytest.mark.parametrize(("depth", "start"), [(128, -96), (256, 0)])
@pytest.mark.parametrize("slope", [-60, -8, 8, 60])
def test_wgmma_on_scores_that_rise_or_fall_along_the_keys(slope, depth, start):
    """Q and K are whole numbers, of which the QK product's short sums lose nothing."""
    q, k, v = qkv(1, 1, 1, 130, 2048, depth, dtype=OCP)
    q[..., :2], k[..., 0], k[..., 1] = 8, start, np.linspace(-slope, slope, 2048)
    q, k = (dequantised(array).round().astype(OCP) for array in (q, k))
    assert hopper_case(q, k, v, "warpgroups=1,splits=1") < 0.03


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [64, 128, 256])
@pytest.mark.parametrize("scale", [3e4, 3e6])
def test_wgmma_on_huge_scores_takes_the_best_keys(depth, scale):
    """Under the larger scale, the rounding of a row's shift would be many powers of two."""
    q, k, v = qkv(1, 1, 1, 130, 2048, depth, dtype=OCP)
    q, k = (dequantised(array).round().astype(OCP) for array in (q, k))
    assert hopper_case(q, k, v, "warpgroups=1,splits=1", scale=scale, causal="bottom_right") < 0.03


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [128, 256])
def test_wgmma_keeps_the_mean_of_many_values(depth):
    q, k, v = qkv(1, 1, 1, 70, 16384, depth, dtype=OCP)
    assert hopper_case(q, k, (dequantised(v) + 20).astype(OCP), "warpgroups=1,splits=1") < 2**-8


@pytest.mark.parametrize(
    ("keys", "depth", "options", "tile"),
    [
        (4096, 128, {"causal": True}, (128, 256)),
        (4096, 128, {"causal": True, "causal_look_back": 512}, (128, 128)),
        (4096, 128, {}, (128, 256)),
        (4096, 256, {}, (128, 128)),
        (3072, 64, {}, (192, 128)),
        (77, 128, {}, (128, 128)),
    ],
)
def test_the_wgmma_tile_follows_the_head_dim_and_the_range(keys, depth, options, tile):
    arrays = [np.zeros((1, 66, length, depth), OCP) for length in (max(keys, 3072), keys, keys)]
    report = rockgen.compile_attention(*arrays, arch=ARCH, **options).report
    tiling = report["attentions"][0]["tiling"]
    assert all((kernel["spills"] or 0) <= 16 for kernel in report["kernels"])
    assert (tiling["blockM"], tiling["blockN"], tiling["blockDv"]) == (*tile, depth)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("k must have q's type, float8_e4m3fn, or be fp8 or int8", {"k": np.zeros((1, 2, 8, 32), np.float16)}),
        (r"q_scale \[3\], read as an array of shape \[1, 3, 1\] does not broadcast", {"q_scale": [1.0, 2.0, 3.0]}),
        ("out_scale must not be 0", {"out_scale": 0}),
        ("q_scale cannot vary along the head dim", {"q_scale": np.ones((1, 4, 2, 32), np.float32)}),
        ("v_scale's last axis, 3, must divide", {"v_scale": np.ones((1, 2, 8, 3), np.float32)}),
        ("out_dtype must be one of float16", {"out_dtype": np.int8}),
        ("out must be float16", {"out_dtype": "float16", "out": np.empty((1, 4, 2, 32), OCP)}),
    ],
)
def test_refusals(message, changes):
    arrays = dict(zip("qkv", qkv(1, 4, 2, 2, 8, dtype=OCP), strict=True))
    with pytest.raises(rockgen.RockgenError, match=message):
        rockgen.attention(**arrays | changes)
