"""rockgen.attention's features in the wgmma pipeline."""

import numpy as np
import pytest

import rockgen
from support.gpu import ARCH
from support.serving import BF16, FNUZ, OCP, check, ints, paged, qkv, random

pytestmark = pytest.mark.gpu


def check_on_warpgroups(q, k, v, may_be_nan=False, **options):
    check(q, k, v, ARCH, may_be_nan=may_be_nan, **options)
    program = rockgen.compile_attention(q, k, v, arch=ARCH, return_lse=True, **options)
    assert program.report["attentions"][0]["tiling"]["warpgroups"]


@pytest.mark.parametrize(
    ("page", "depth"), [(8, 128), (16, 128), (48, 64), (96, 80), (1, 128), (3, 64), (12, 256), (16, 100), (2, 34)]
)
def test_pages(page, depth):
    q, k, v = qkv(3, 4, 2, 150, 576, depth)
    last, look_back = ints(575, 160, 301), 270
    for array in (k, v):
        for sequence, end in enumerate(last):
            array[sequence, :, end + 1 :] = array[sequence, :, : max(end - look_back, 0)] = np.nan
    k, v, table = paged((k, v), page)
    table[1, 160 // page + 1 :] = table[0, : (575 - look_back) // page] = -1
    masks = {"last_valid_kv_index": last, "sliding_window_look_back": look_back, "causal": "bottom_right"}
    check_on_warpgroups(q, k, v, block_table=table, **masks)


def test_packed_rows_on_pages_with_sinks():
    _, k, v = qkv(3, 4, 2, 1, 512, 128)
    q, sinks = random(0, (700, 4, 128), (4,))
    k, v, table = paged((k, v), 16)
    lengths = {"cu_seqlens_q": ints(0, 400, 401, 700), "last_valid_kv_index": ints(511, 77, 298)}
    check_on_warpgroups(q, k, v, block_table=table, causal="bottom_right", sinks=sinks, softcap=30.0, **lengths)


@pytest.mark.parametrize(
    ("dtype", "stored", "depths"),
    [(BF16, OCP, (128, 128)), (np.float16, FNUZ, (64, 64)), (BF16, OCP, (200, 72)), (np.float16, OCP, (64, 520))],
)
def test_fp8_is_widened(dtype, stored, depths):
    q, k, v = qkv(2, 4, 2, 150, 420, *depths, dtype=dtype)
    k[1, :, 301:] = v[1, :, 301:] = np.nan
    options = {"k_scale": np.float32([0.5, 2]), "v_scale": 0.25, "last_valid_kv_index": ints(419, 300)}
    check_on_warpgroups(q, k.astype(stored), v.astype(stored), causal="bottom_right", **options)


@pytest.mark.parametrize(
    ("page", "depth", "tile"),
    [(8, 128, "waves=4,blockN=32,stages=3"), (48, 64, None), (64, 192, None), (16, 128, "splits=3"), (3, 80, None)],
)
def test_pages_of_bytes(page, depth, tile):
    """The window starts and ends inside a page, whose other keys TMA brings too."""
    q, k, v = qkv(3, 4, 2, 150, 576, depth, dtype=BF16)
    last, look_back = ints(575, 160, 301), 270
    for array in (k, v):
        for sequence, end in enumerate(last):
            array[sequence, :, end + 1 :] = array[sequence, :, : max(end - look_back, 0)] = np.nan
    k, v, table = paged((k.astype(OCP), v.astype(OCP)), page)
    table[0, 400 // page], table[2, 290 // page] = -1, len(k)
    masks = {"last_valid_kv_index": last, "sliding_window_look_back": look_back, "causal": "bottom_right"}
    check_on_warpgroups(q, k, v, block_table=table, perf_config=tile, may_be_nan=True, **masks)


def test_packed_keys_of_bytes():
    """A sequence's neighbours lie in its last tile."""
    (q,), (k, v) = random(0, (400, 4, 128), dtype=BF16), random(1, *[(700, 2, 128)] * 2, dtype=OCP)
    k[333:350] = v[333:350] = np.nan
    starts = {"cu_seqlens_q": ints(0, 190, 190, 400), "cu_seqlens_k": ints(0, 333, 350, 700)}
    check_on_warpgroups(q, k, v, causal="bottom_right", **starts)


@pytest.mark.parametrize(("page", "dtype", "alibi"), [(1, np.float32, False), (16, BF16, False), (5, np.float32, True)])
def test_scales_per_key_of_any_size(page, dtype, alibi):
    q, k, v = qkv(2, 4, 2, 150, 720, 128, dtype=BF16)
    k_power, v_power = random(1, (2, 2, 720), (2, 2, 720), dtype=np.float32)
    # V's scales outgrow f16's range along the keys, so the row's maximum must follow them.
    scales = np.exp(k_power / 4), np.exp(v_power + np.linspace(-20, 20, 720)) * np.sign(k_power)
    arrays = [k.astype(OCP), v.astype(OCP), *(scale.astype(dtype) for scale in scales)]
    for array in arrays:
        array[1, :, 402:] = np.nan
    k, v, k_scale, v_scale, table = paged(arrays, page)
    options = {"alibi_slopes": np.float32([0.01] * 4)} if alibi else {}
    options |= {"k_scale": k_scale, "v_scale": v_scale, "last_valid_kv_index": ints(719, 401)}
    check_on_warpgroups(q, k, v, block_table=table, causal="bottom_right", **options)


@pytest.mark.parametrize("stored", [(BF16, OCP), (OCP, BF16)])
def test_only_one_of_k_and_v_is_widened(stored):
    q, k, v = qkv(2, 4, 2, 150, 420, 128, dtype=BF16)
    k, v, table = paged((k.astype(stored[0]), v.astype(stored[1])), 3)
    check_on_warpgroups(q, k, v, block_table=table, last_valid_kv_index=ints(419, 300), causal="bottom_right")


@pytest.mark.parametrize(("depth", "options"), [(128, {}), (256, {}), (68, {"softcap": 20.0})])
def test_a_bf16_q_keeps_its_range_beside_keys_of_8_bits(depth, options):
    """The product is in f16. Each head has its own size of Q, and K's scale makes up for it."""
    q, k, v = qkv(1, 5, 5, 150, 300, depth, dtype=np.float32)
    k[..., 3] = 0
    q[:, :, ::7, 3], q[:, :, 1::7] = -(2.0**24), q[:, :, 1::7] * 2.0**-20
    q[:, :, 9], q[:, :, 11, 5] = 0, np.nan
    sizes = np.float32(2.0 ** np.array([-100, -20, 0, 20, 90]))
    q = (q * sizes[:, None, None]).astype(BF16)
    check_on_warpgroups(q, k.astype(OCP), v.astype(OCP), k_scale=1 / sizes, may_be_nan=True, **options)
