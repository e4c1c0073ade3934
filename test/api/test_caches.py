"""Paged, fp8 and latent caches, and any strides."""

from itertools import product

import numpy as np
import pytest

import rockgen
from support.serving import BF16, E5M2, FNUZ, OCP, check, emulate, ints, paged, qkv, random

AMD = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]


def stored_as(array, *order):
    """The same values, with their axes in this order in memory."""
    return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))


LAYOUTS = {
    "positions outermost": lambda array: stored_as(array, 2, 0, 1, 3),
    "keys innermost": lambda array: stored_as(array, 0, 1, 3, 2),
    "heads innermost": lambda array: stored_as(array, 0, 2, 3, 1),
    "one element into its buffer": lambda array: np.append(array[0, 0, 0, :1], array)[1:].reshape(array.shape),
    "one batch entry and head": lambda array: np.broadcast_to(array[:1, :1], array.shape),
    "one position": lambda array: np.broadcast_to(array[:, :, :1], array.shape),
    "reversed": lambda array: array[:, :, ::-1],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(arch, layout):
    q, k, v = map(LAYOUTS[layout], qkv(2, 4, 2, 40, 136))
    out = stored_as(np.empty(q.shape, q.dtype), 0, 2, 1, 3)
    check(q, k, v, arch, out=out, first_valid_kv_index=ints(3, 70), last_valid_kv_index=ints(132, 100))


@pytest.mark.parametrize(
    ("page", "order", "rows"),
    [(1, (0, 1, 2, 3), 1), (16, (0, 2, 1, 3), 1), (48, (0, 1, 2, 3), 50), (7, (0, 2, 1, 3), 3), (16, (0, 1, 3, 2), 1)],
)
def test_pages_outside_the_visible_range_are_not_followed(arch, page, order, rows):
    q, k, v = qkv(4, 4, 2, rows, 336, 64)
    lasts = ints(335, 0, 171, -1)
    hidden = (np.arange(336) > lasts[:, None]) | (np.arange(336) < lasts[:, None] - 150)
    k.swapaxes(1, 2)[hidden] = v.swapaxes(1, 2)[hidden] = np.nan
    k, v, table = paged([k, v], page)
    unused = hidden.reshape(4, -1, page).all(axis=2)
    table[unused] = np.resize([-1, 2**31 - 1, table[0, 0], -(2**31)], unused.sum())
    options = {"block_table": table, "last_valid_kv_index": lasts, "sliding_window_look_back": 150}
    check(q, stored_as(k, *order), stored_as(v, *order), arch, **options)


@pytest.mark.parametrize("arch", AMD)
def test_paged_decode_reads_each_visible_key_once_in_wide_loads(arch):
    q, k, v = qkv(2, 8, 2, 1, 1024, 64)
    k, v, table = paged([k, v], 16)
    options = {"block_table": table, "last_valid_kv_index": ints(1023, 700), "sliding_window_look_back": 255}
    _, counters = emulate(q, k, v, arch, **options)
    row_bytes = 2 * 2 * 64 * 2
    for name in "kv":
        assert 256 * row_bytes <= counters.bytes_read_by_argument[name] <= (256 + 128) * row_bytes
        assert set(counters.load_widths[name]) == {16}


def every_fp8_value(dtype):
    return np.arange(256, dtype=np.uint8).view(dtype)


@pytest.mark.parametrize(
    ("dtype", "query_type"),
    [*product([OCP, FNUZ], [np.float16, BF16, np.float32]), (E5M2, np.float16), (np.int8, BF16)],
)
def test_every_fp8_value_is_read_exactly(arch, dtype, query_type):
    """One key per sequence: O is its V, and LSE one element of its K."""
    values = every_fp8_value(dtype)
    values[np.isinf(values)] = 0  # An infinite score has no softmax.
    q, k = np.zeros((256, 1, 1, 64), query_type), np.zeros((256, 1, 1, 64), dtype)
    column = np.arange(256) % 64
    q[range(256), 0, 0, column], k[range(256), 0, 0, column] = 1, values
    v = np.resize(values, (256, 1, 1, 64))
    output, lse = rockgen.attention(q, k, v, scale=1, split_kv=1, return_lse=True, arch=arch)
    is_number = ~np.isnan(values)
    if dtype == E5M2:  # Beside scores this large, the one weight is not exactly 1.
        output, _ = rockgen.attention(q * 0, k, v, scale=1, split_kv=1, return_lse=True, arch=arch)
    np.testing.assert_allclose(lse.ravel(), values.astype(np.float32), rtol=1e-6, atol=3e-7)
    np.testing.assert_allclose(
        output[is_number].astype(np.float32), v[is_number].astype(np.float32), rtol=1e-6 * (query_type == np.float32)
    )


@pytest.mark.parametrize(
    ("shape", "size"), [((), 0.02), ((2,), 30.0), ((3, 2, 144), 1e-6), ((3, 2, 144, 1), 1e4), ((3, 1), 1.0)]
)
def test_fp8_scales(arch, shape, size):
    q, k, v = qkv(3, 4, 2, 2, 144, 64, dtype=BF16)
    k_scale, v_scale = (np.exp(scale) for scale in random(1, shape, shape, dtype=np.float32))
    lasts = ints(143, 20, 77)
    if len(shape) > 2:
        v_scale[0, 0, :5], v_scale[0, 1, 5] = 0, -2
        k_scale[1, :, 21:] = v_scale[1, :, 21:] = np.nan
    scales = {"k_scale": k_scale, "v_scale": v_scale * size} if shape else {"k_scale": 0.3, "v_scale": size}
    check(q, k.astype(OCP), v.astype(OCP), arch, last_valid_kv_index=lasts, **scales)


def test_fp8_prefill_from_pages_with_a_scale_per_token(arch):
    q, k, v = qkv(2, 2, 1, 140, 192, 64)
    (scale,) = random(2, (2, 1, 192), dtype=np.float32)
    k, v, scale, table = paged([k.astype(FNUZ), v.astype(FNUZ), np.exp(scale / 4)], 16)
    check(q, k, v, arch, block_table=table, k_scale=scale, v_scale=scale, causal="bottom_right")


@pytest.mark.parametrize(
    ("heads", "page", "dtype"), [(16, None, BF16), (40, 16, np.float16), (16, 16, OCP), (2, None, np.float32)]
)
def test_latent_decode(arch, heads, page, dtype):
    q, k, _ = qkv(2, heads, 1, 1, 112, 576, dtype=BF16 if dtype == OCP else dtype)
    k[1, :, 41:] = np.nan
    options = {"last_valid_kv_index": ints(111, 40)}
    if page:
        k, options["block_table"] = paged([k.astype(dtype)], page)
    check(q, k, k[..., :512], arch, **options)


@pytest.mark.parametrize("arch", AMD)
def test_latent_cache_is_read_once(arch):
    q, k, _ = qkv(1, 16, 1, 1, 128, 576)
    output, counters = emulate(q, k, k[..., :512], arch)
    assert counters.bytes_read_by_argument["k"] == k.nbytes and "v" not in counters.bytes_read_by_argument
    assert np.array_equal(output, check(q, k, k[..., :512], arch, return_lse=False)[0])


def test_latent_prefill(arch):
    check(*qkv(1, 2, 2, 140, 140, 192, 128, dtype=BF16), arch, causal=True)


@pytest.mark.parametrize("columns", [slice(64), slice(8, 72), slice(72)])
def test_v_is_another_slice_of_k(arch, columns):
    q, k, _ = qkv(2, 4, 2, 1, 90, 72)
    check(q, k, k[..., columns], arch)
