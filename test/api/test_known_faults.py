"""Faults that attention kernels have shipped with, through rockgen.attention."""

import numpy as np
import pytest
from numpy import inf, log
from numpy.lib.stride_tricks import as_strided

import rockgen
from support.serving import call_of, check, ints, qkv, ramp

P, L, OFFSET, C = "last_valid_kv_index", "sliding_window_look_back", "prefix_offset", "causal_look_back"

RAMPS = {
    "P is an index": (1, 8, {P: ints(0)}, [0], [0]),
    "L is a look-back": (1, 8, {P: ints(4), L: 3}, [2.5], [log(4)]),
    "L reaches the first key": (1, 8, {P: ints(7), L: 7}, [3.5], [log(8)]),
    "L is longer than the cache": (1, 8, {P: ints(7), L: 2**40}, [3.5], [log(8)]),
    "row window": (4, 4, {C: 1}, [0, 0.5, 1.5, 2.5], log([1, 2, 2, 2])),
    "row window with a prefix": (2, 4, {OFFSET: 2, C: 1}, [1.5, 2.5], log([2, 2])),
    "row window without end": (2, 4, {OFFSET: 2**31 - 1, C: 2**40}, [1.5, 1.5], log([4, 4])),
    "cache window with a prefix": (2, 4, {OFFSET: 2, P: 3, L: 1}, [2, 2.5], log([1, 2])),
    "empty row": (4, 4, {P: 2, L: 1, "causal": True}, [0, 1, 1.5, 1.5], [-inf, 0, log(2), log(2)]),
    "P past the end": (1, 33, {P: ints(64)}, [16], [log(33)]),
    "P at the limit": (1, 33, {P: ints(2**31 - 1)}, [16], [log(33)]),
    "P past 32 bits": (1, 33, {P: np.array([2**32 + 1])}, [16], [log(33)]),
    "empty sequence": (1, 33, {P: ints(-1)}, [0], [-inf]),
    "padding": (1, 3, {}, [1], [log(3)]),
    "causal across tiles": (200, 200, {"causal": True}, np.arange(200) / 2, log(np.arange(200) + 1)),
    "prefix replaces causal": (1, 4, {"causal": True, OFFSET: 2}, [1], [log(3)]),
    "prefix before the first key": (1, 4, {OFFSET: -(2**31)}, [0], [-inf]),
    "bottom right": (2, 9, {"causal": "bottom_right", P: 4}, [1.5, 2], log([4, 5])),
    "left padding": (1, 8, {"first_valid_kv_index": 5}, [6], [log(3)]),
    "idle splits": (1, 300, {P: ints(0), "split_kv": 4}, [0], [0]),
}


@pytest.mark.parametrize("name", RAMPS)
def test_ramp(arch, name):
    rows, keys, options, means, lses = RAMPS[name]
    output, lse = rockgen.attention(*ramp(rows, keys), return_lse=True, arch=arch, **options)
    np.testing.assert_allclose(output[0, 0].T, np.broadcast_to(means, (32, rows)), rtol=1e-3)
    np.testing.assert_allclose(lse[0, 0], lses, atol=1e-5)


def test_window_borders_cross_tile_edges(arch):
    lasts = np.arange(0, 300, 7, dtype=np.int32)
    output, _ = check(*ramp(1, 300, len(lasts)), arch, last_valid_kv_index=lasts, sliding_window_look_back=65)
    assert output[:, 0, 0, 0].tolist() == [(max(last - 65, 0) + last) / 2 for last in lasts]


def test_nan_in_hidden_keys(arch):
    q, k, v = ramp(1, 8)
    bias = np.zeros(8, np.float32)
    for hidden in (0, *range(3, 8)):
        k[:, :, hidden] = v[:, :, hidden] = bias[hidden] = np.nan
    output = rockgen.attention(q, k, v, bias=bias, last_valid_kv_index=2, sliding_window_look_back=1, arch=arch)
    assert (output == 1.5).all()


@pytest.mark.parametrize(("lasts", "means"), [([1, 5], [0.5, 0.5, 2.5, 2.5]), ([[1, 2], [7, 5]], [0.5, 1, 3.5, 2.5])])
def test_p_per_sequence_and_per_head(arch, lasts, means):
    q, k, v = ramp(1, 8, batch=2, heads=2)
    output = rockgen.attention(q, k[:, :1], v[:, :1], last_valid_kv_index=lasts, arch=arch)
    assert output[..., 0].ravel().tolist() == means


def test_group_of_three_heads(arch):
    q, k, v = qkv(1, 6, 2, 1, 9)
    v[:, 0], v[:, 1] = 0, 1
    np.testing.assert_allclose(rockgen.attention(q, k, v, arch=arch)[0, :, 0, 0], [0, 0, 0, 1, 1, 1], atol=1e-3)


@pytest.mark.parametrize("depth", [1, 8, 31, 80, 96, 224])
def test_odd_head_dims_write_nothing_past_their_end(arch, depth):
    padded = np.full((1, 2, 5, depth + 8), 7, np.float16)
    output, _ = check(*qkv(1, 2, 1, 5, 71, depth), arch, out=padded[..., :depth])
    assert output.base is padded
    assert (padded[..., depth:] == 7).all()


def test_strides(arch):
    q, k, v = qkv(2, 2, 2, 20, 70)
    transposed = np.ascontiguousarray(q.swapaxes(2, 3)).swapaxes(2, 3)
    every_second = np.repeat(k, 2, axis=2)[:, :, ::2]
    assert np.array_equal(
        *(rockgen.attention(*arrays, v, arch=arch) for arrays in ((q, k), (transposed, every_second)))
    )


@pytest.mark.parametrize("axis", ["batch", "page", "key"])
def test_offsets_past_four_gigabytes(arch, axis):
    step = 2**30 + 64  # Elements: entries 1 and 2 lie past 2^31 and 2^32 bytes.
    memory = np.zeros(2 * step + 32, np.float16)
    shape, strides = ((1, 1, 3, 32), (0, 0, 2 * step, 2)) if axis == "key" else ((3, 1, 1, 32), (2 * step, 0, 0, 2))
    cache = as_strided(memory, shape, strides)
    cache[...] = np.arange(1, 4).reshape(*shape[:3], 1)
    q = np.zeros((3, 1, 1, 32), np.float16)
    if axis == "key":
        cache = np.broadcast_to(cache, (3, 1, 3, 32))
    options = {
        "page": {"block_table": ints(0, 1, 2)[:, None]},
        "key": {P: ints(0, 1, 2), "first_valid_kv_index": ints(0, 1, 2)},
    }.get(axis, {})
    assert rockgen.attention(q, cache, cache, arch=arch, **options)[:, 0, 0, 0].tolist() == [1, 2, 3]


@pytest.mark.parametrize("layout", ["fresh", "slice", "transposed"])
def test_growing_cache_needs_a_handful_of_programs(layout):
    calls = set()
    for length in range(1, 301):
        q, k, v = (np.empty((1 + length % 3, 2, rows, 32), np.float16) for rows in (1, length, length))
        if layout == "slice":
            k = np.empty((len(q), 300, 2, 32), np.float16).swapaxes(1, 2)[:, :, :length]
        if layout == "transposed":
            k = np.empty((len(q), 2, 32, length), np.float16).swapaxes(2, 3)
        calls.add(call_of(q, k, v, last_valid_kv_index=length - 1).spec)
    assert len(calls) == (3 if layout == "transposed" else 1)


def test_prompts_of_any_length_need_a_handful_of_programs():
    def programs(**options):
        prompts = (np.empty((3, 1, 2, length, 32), np.float16) for length in range(17, 600))
        return len({call_of(*prompt, **options).spec for prompt in prompts})

    assert (programs(), programs(split_kv=2)) == (6, 2)


def test_growing_cache(arch):
    q, k, v = ramp(1, 300)
    for length in (1, 2, 63, 64, 65, 129, 300):
        assert (rockgen.attention(q, k[:, :, :length], v[:, :, :length], arch=arch) == (length - 1) / 2).all()


@pytest.mark.parametrize(("rows", "split_kv"), [(1, 1), (1, 3), (40, 2)])
def test_a_sequence_gives_the_same_bits_in_any_batch(arch, rows, split_kv):
    q, k, v = qkv(5, 4, 2, rows, 400)
    lasts, options = ints(399, 17, 250, 3, 128), {"split_kv": split_kv, "return_lse": True, "arch": arch, L: 200}
    among = rockgen.attention(q, k, v, last_valid_kv_index=lasts, **options)
    alone = rockgen.attention(q[2:3], k[2:3, :, :251], v[2:3, :, :251], last_valid_kv_index=lasts[2:3], **options)
    for one, many in zip(alone, among, strict=True):
        assert one.tobytes() == many[2:3].tobytes()


@pytest.mark.parametrize("config", ["splits=3", "splits=3,balanced=1"])
def test_huge_scores_that_tie_weigh_alike_across_splits(arch, config):
    """Each split has another number of the tied keys, and all have the same LSE in f32."""
    ties = np.random.default_rng(0).random(700) > np.linspace(0, 1, 700)
    q = np.full((1, 1, 1, 16), 4096, np.float16)
    k, v = q * ties[:, None], np.ones_like(q) * np.linspace(-1, 1, 700, dtype=np.float16)[:, None]
    found = rockgen.attention(q, k, v, scale=1.0, last_valid_kv_index=np.int32([699]), arch=arch, perf_config=config)
    np.testing.assert_allclose(found, v[0, 0, ties].mean(dtype=np.float64), rtol=0, atol=1e-3)
