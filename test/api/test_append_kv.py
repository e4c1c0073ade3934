"""rockgen.append_kv writes the reference's bits to the named slots, and nothing else."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import rockgen
from rockgen.runtime.launcher import copy_back
from rockgen.verify.appends import appended
from support.serving import BF16, E5M2, FNUZ, OCP, ints, random

SLOTS = [5, -1, 0, 23, 24, 2**31 - 1, 11, -(2**31), 12]  # The pools have 24.


def pools(dtype, *shape):
    return np.random.default_rng(1).integers(1, 9, shape).astype(dtype)


def check(arch, k_cache, v_cache, k, v, slots, **scales):
    parts = [(k_cache, k, scales.get("k_scale")), (v_cache, v, scales.get("v_scale"))][: 1 + (v is not None)]
    wanted = [appended(cache, new, slots, scale) for cache, new, scale in parts]
    assert rockgen.append_kv(k_cache, v_cache, k, v, slots, **scales, arch=arch) is None
    for (cache, _, _), own in zip(parts, wanted, strict=True):
        np.testing.assert_array_equal(cache.astype(np.float32), own.astype(np.float32))


@pytest.mark.parametrize("dtype", [np.float16, OCP, FNUZ, E5M2, np.int8])
def test_rounding_and_saturation(chip, dtype):
    k, v = random(0, (9, 2, 32), (9, 2, 16), dtype=np.float32)
    k[0, 0, :8] = np.inf, -np.inf, np.nan, 1e30, -1e6, 0, 0.75, 1e-7
    caches = pools(dtype, 4, 2, 6, 32), pools(dtype, 4, 2, 6, 16)
    check(chip, *caches, k, v, ints(*SLOTS), k_scale=0.3, v_scale=np.float32([0.01, 7]))


@pytest.mark.parametrize("order", [(1, 0, 3, 2, 4), (1, 2, 0, 4, 3), (1, 3, 2, 0, 4)])
def test_pools_that_lie_between_each_other(arch, order):
    both = pools(BF16, *(np.array([2, 4, 3, 6, 24])[list(order)])).transpose(np.argsort(order))
    (projected,) = random(0, (9, 7, 24), dtype=BF16)
    check(arch, *both, projected[:, 1:4], projected[:, 4:], np.array([*SLOTS[:-1], 2**32 + 1]))


@pytest.mark.parametrize("shape", [(4, 2), (4, 2, 6), (4, 2, 6, 3)])
def test_a_latent_cache_with_scales_by_place(arch, shape):
    (k,), (scale,) = random(0, (9, 2, 36)), random(1, shape, dtype=np.float32)
    check(arch, pools(OCP, 4, 2, 6, 36), None, k, None, SLOTS, k_scale=np.exp(scale))


def test_bytes_are_stored_as_they_are(arch):
    check(arch, pools(OCP, 24, 1, 1, 7), None, random(0, (9, 1, 7), dtype=OCP)[0], None, SLOTS)


def test_attention_reads_what_was_appended(arch):
    q, k, v = random(0, (1, 2, 1, 32), (40, 2, 32), (40, 2, 32))
    caches, table, scales = np.zeros((2, 3, 2, 16, 32), np.int8), ints([2, 0, 1]), {"k_scale": 0.03, "v_scale": 0.04}
    rockgen.append_kv(*caches, k, v, [table[0, at // 16] * 16 + at % 16 for at in range(40)], **scales, arch=arch)
    found = rockgen.attention(q, *caches, block_table=table, last_valid_kv_index=39, **scales, arch=arch)
    weights = np.exp(np.einsum("hd,khd->hk", q[0, :, 0], k, dtype=float) / 32**0.5)
    np.testing.assert_allclose(found[0, :, 0], np.einsum("hk,khd->hd", weights, v) / weights.sum(1)[:, None], atol=0.02)


def test_a_round_trip_to_a_gpu_keeps_the_writes_to_both_of_two_interleaved_pools():
    memory = np.int8([1, 2, 3, 4, 5, 6])
    copies = [
        SimpleNamespace(copy_to=partial(np.copyto, src=np.int8(own))) for own in ([1, 2, 9, 4, 5], [2, 3, 8, 5, 7])
    ]
    copy_back(copies, [memory[:5], memory[1:]], may_interleave=True)
    assert memory.tolist() == [1, 2, 9, 8, 5, 7]


def test_no_tokens():
    check(None, pools(BF16, 4, 2, 6, 8), None, np.zeros((0, 2, 8), BF16), None, [])


POOL, NEW = np.zeros((4, 2, 6, 8), np.float16), np.zeros((1, 2, 8), np.float16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((POOL, None, NEW, NEW, [0]), "both v_cache and v"),
        ((POOL, POOL, NEW, NEW, [0]), "for a latent cache, pass None"),
        ((POOL, POOL[1:].copy(), NEW, NEW, [0]), "k_cache has 4 pages, but v_cache has 3"),
        ((POOL, None, NEW, None, [0, 1]), r"k must have shape \[n,Hkv,D\] = \[2, 2, 8\]"),
        ((POOL, None, NEW, None, [[0]]), "slots must have shape"),
        ((POOL[0], None, NEW, None, [0]), "k_cache must have shape"),
        ((POOL[::-1], None, NEW, None, [0]), "k_cache must have positive strides"),
        ((np.broadcast_to(POOL[:1], POOL.shape), None, NEW, None, [0]), "k_cache must be writable"),
        ((POOL, None, NEW.astype(OCP), None, [0]), "stored as it is"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(rockgen.RockgenError, match=message):
        rockgen.append_kv(*arguments)
