"""Block-table entries outside the pool: a negative one is an absent page, and one past the end gives NaN."""

import numpy as np
import pytest

import rockgen
from support.serving import BF16, OCP, check, ints, paged, qkv, ramp, random


def strayed(arrays, page):
    """Like `paged`, with NaN in the pool's first and last pages, where a clamped entry would lead."""
    *pools, table = paged(arrays, page, spare=0)
    borders = [np.full_like(pool[:1], np.nan) for pool in pools]
    return *(np.concatenate([border, pool, border]) for border, pool in zip(borders, pools, strict=True)), table + 1


def test_an_absent_page_between_two_others(arch):
    q, k, v = np.zeros((1, 1, 1, 32), np.float16), *np.full((2, 4, 1, 1, 32), 100, np.float16)
    v[1:3] = 1
    output, lse = rockgen.attention(q, k, v, block_table=ints([1, -1, 2]), return_lse=True, arch=arch)
    assert (output == 1).all() and lse.item() == pytest.approx(np.log(2))


@pytest.mark.parametrize(("page", "rows"), [(16, 192), (3, 192), (16, 4)])
def test_exactly_the_rows_that_see_a_page_past_the_pool_are_nan(arch, page, rows):
    q, k, v = ramp(rows, 192, batch=3)
    k, v, table = strayed([k, v], page)
    table[0, 0], table[1, -1], table[2] = -1, len(k), -1
    offset = 192 - page - rows // 2
    output, lse = rockgen.attention(q, k, v, block_table=table, prefix_offset=offset, return_lse=True, arch=arch)
    last = np.minimum(np.arange(rows) + offset, 191)
    means = [
        np.where(last < page, 0, (page + last) / 2),
        np.where(last < 192 - page, last.clip(0) / 2, np.nan),
        0 * last,
    ]
    counts = [(last + 1 - page).clip(0), np.where(last < 192 - page, (last + 1).clip(0), np.nan), 0 * last]
    np.testing.assert_allclose(output, np.broadcast_to(np.array(means)[:, None, :, None], output.shape), rtol=2**-10)
    with np.errstate(divide="ignore"):
        np.testing.assert_allclose(lse[:, 0], np.log(counts), atol=1e-5)


@pytest.mark.parametrize(
    ("page", "rows", "split_kv"), [(1, 1, 1), (16, 1, 4), (48, 3, None), (8, 140, None), (16, 140, 3), (7, 70, None)]
)
def test_strays_anywhere_in_the_visible_range(arch, page, rows, split_kv):
    q, k, v = qkv(5, 2, 1, rows, 672, 64)
    k, v, table = strayed([k, v], page)
    table = table.astype(np.int64)
    table[0, 600 // page] = -(2**32) + table[1, 0]
    table[1, 300 // page] = 2**32 + table[0, 0]
    table[2, : 400 // page : 2], table[2, 400 // page : 630 // page] = -1, -(2**63)
    table[3, : 40 // page], table[3, 650 // page + 1 :] = len(k), len(k)
    bounds = {"first_valid_kv_index": ints(0, 0, 5, 40, 0), "last_valid_kv_index": ints(671, 660, 671, 650, 671)}
    output, _ = check(q, k, v, arch, block_table=table, split_kv=split_kv, may_be_nan=True, **bounds)
    assert np.isnan(output).any(axis=(1, 2, 3)).tolist() == [False, True, False, False, False]


@pytest.mark.parametrize("hidden", [False, -np.inf])
@pytest.mark.parametrize("rows", [2, 130])
def test_a_row_whose_bias_hides_a_page_does_not_see_it(arch, rows, hidden):
    q, k, v = qkv(1, 1, 1, rows, 160)
    k, v, table = strayed([k, v], 16)
    table[0, 2], table[0, 5] = 2**31 - 1, -1
    bias = np.ones((rows, 160), np.float16 if hidden else bool)
    bias[::2, 32:48] = hidden
    output, _ = check(q, k, v, arch, block_table=table, bias=bias, softcap=5, sinks=np.float32([1]), may_be_nan=True)
    assert np.isnan(output[0, 0, :, 0]).tolist() == [row % 2 == 1 for row in range(rows)]


@pytest.mark.parametrize(("rows", "dtype", "scaled"), [(1, OCP, "kv"), (70, OCP, "kv"), (130, BF16, "k")])
def test_no_scale_of_another_page_counts(arch, rows, dtype, scaled):
    q, k, v = qkv(2, 2, 1, rows, 256, 64, dtype=BF16)
    (scale,) = random(2, (2, 1, 256), dtype=np.float32)
    k, v, scale, table = strayed([k.astype(dtype), v.astype(dtype), np.exp(scale / 4)], 16)
    table[0, [0, 7, 15]], table[1, 15] = -1, len(k)
    scales = {f"{name}_scale": scale for name in scaled}
    check(q, k, v, arch, block_table=table, causal="bottom_right", may_be_nan=True, **scales)


@pytest.mark.parametrize("dtype", [BF16, OCP])
def test_strays_in_a_latent_cache(arch, dtype):
    q, k, _ = qkv(2, 16, 1, 1, 112, 576, dtype=BF16)
    k, table = strayed([k.astype(dtype)], 16)
    table[0, 1:3], table[1, 4] = -1, len(k)
    check(q, k, k[..., :512], arch, block_table=table, may_be_nan=True)


def test_strays_among_sparse_blocks(arch):
    q, k, v = qkv(1, 1, 1, 128, 512)
    k, v, table = strayed([k, v], 16)
    table[0, 3], table[0, 9], table[0, 30] = -1, len(k), len(k)
    blocks = np.array([[1, 0, 1, 0], [1, 0, 0, 1]], bool)
    output, _ = check(q, k, v, arch, block_table=table, block_mask=blocks, block_size=(64, 128), may_be_nan=True)
    assert np.isnan(output[0, 0, :, 0]).tolist() == [False] * 64 + [True] * 64
