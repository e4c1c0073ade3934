"""Draft trees, listed keys and the sparse blocks of packed sequences."""

import numpy as np
import pytest

import rockgen
from support import gpu
from support.serving import BF16, OCP, check, ints, paged, qkv, ramp, random

TREE = np.array([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [0, 0, 1, 1]], bool)


def coins(*shape):
    return np.random.default_rng(0).random(shape) < 0.5


def lists(*shape, keys):
    return np.random.default_rng(0).integers(-keys // 8, keys + 5, shape, np.int32)


def assert_kept(results, wanted):
    """Of a ramp: each row's keys."""
    output, lse = (array.reshape(len(wanted), -1)[:, 0] for array in results)
    np.testing.assert_allclose(np.exp(lse), list(map(len, wanted)), rtol=1e-4)
    np.testing.assert_allclose(output, [sum(keys) / max(len(keys), 1) for keys in wanted], rtol=2e-3)


def test_a_tree_lies_over_the_last_keys_that_p_keeps(arch):
    found = check(*ramp(4, 200, batch=2), arch, tree_mask=TREE, last_valid_kv_index=ints(129, 2))
    nodes = [np.nonzero(row)[0] for row in TREE]
    assert_kept(found, [[*range(126), *(126 + own)] for own in nodes] + [[], [0], [1], [1, 2]])


def test_a_tree_of_several_tiles_in_pages_and_splits(chip):
    q, k, v = qkv(2, 4, 2, 70, 256, 64)
    k, v, table = paged([k, v], 16)
    check(q, k, v, chip, tree_mask=coins(2, 70, 70), block_table=table, last_valid_kv_index=ints(250, 71), split_kv=3)


def test_a_packed_sequence_longer_than_the_mask_has_no_tree(arch):
    _, k, v = ramp(1, 40, batch=3)
    options = {"cu_seqlens_q": ints(0, 3, 8, 9), "causal": "bottom_right", "split_kv": 1}
    found = check(np.zeros((10, 1, 32), np.float16), k, v, arch, tree_mask=TREE, **options)
    tree = [[*range(38)], [*range(39)], [*range(38), 39]]
    assert_kept(found, [*tree, *(range(last) for last in range(36, 41)), range(40), []])


def test_listed_keys_come_in_any_order_and_pass_the_masks(arch):
    listed = np.array([[[7, -1, 2, 2, 50, 2**32 + 3], [29, 28, 0, -(2**40), 30, 49], [-1] * 6]])
    found = check(*ramp(3, 50), arch, key_indices=listed, last_valid_kv_index=30, causal="bottom_right")
    assert_kept(found, [[7, 2, 2], [29, 28, 0], []])


def test_listed_keys_in_a_packed_batch_with_stray_pages(chip):
    (q,), (_, k, v) = random(0, (7, 4, 32)), qkv(3, 4, 2, 1, 96)
    k, v, table = paged([k, v], 12)
    table[0, 2], table[2, 7] = -1, 1000
    options = {"cu_seqlens_q": ints(0, 4, 4, 6), "block_table": table, "sinks": np.float32([0, 1, 2, 3])}
    listed = lists(7, 40, keys=80)
    listed[5, 0] = 90
    output, _ = check(q, k, v, chip, key_indices=listed, softcap=5.0, may_be_nan=True, **options)
    assert np.isnan(output[5]).all() and not np.isnan(output[:4]).any()


@pytest.mark.full
def test_more_listed_keys_than_one_round_takes(arch):
    q, k, v = qkv(2, 2, 1, 1, 3000)
    scales = {"k_scale": np.float32([[0.5], [2]]), "v_scale": np.exp(random(1, (2, 1, 3000), dtype=np.float32)[0])}
    check(q, k.astype(OCP), v.astype(OCP), arch, key_indices=lists(2, 1, 2100, keys=3000), **scales)


@pytest.mark.parametrize("dtype", [BF16, pytest.param(OCP, marks=pytest.mark.full)])
def test_top_k_of_a_latent_cache(arch, dtype):
    q, k = random(0, (2, 16, 2, 576), (2, 1, 256, 576), dtype=BF16)
    k, table = paged([k.astype(dtype)], 64)
    check(q, k, k[..., :512], arch, block_table=table, key_indices=lists(2, 2, 150, keys=256))


def test_blocks_count_from_each_sequence_s_start(arch):
    q, k, v = (array[0].swapaxes(0, 1) for array in ramp(38, 75))
    blocks = np.array([[[[0, 1], [1, 0]]], [[[1, 0], [0, 1]]]], bool)
    starts = {"cu_seqlens_q": ints(0, 3, 38), "cu_seqlens_k": ints(0, 21, 75)}
    found = check(q, k, v, arch, block_mask=blocks, block_size=16, **starts)
    assert_kept(found, [range(16, 21)] * 3 + [range(21, 37)] * 16 + [range(37, 53)] * 16 + [[]] * 3)


@pytest.mark.full
def test_listed_blocks_of_a_mixed_batch_in_pages(arch):
    (q,), (_, k, v) = random(0, (140, 2, 64)), qkv(3, 2, 1, 1, 256, 64)
    k, v, table = paged([k, v], 16)
    blocks = {
        "block_counts": np.abs(lists(3, 1, 3, keys=0)),
        "block_indices": lists(3, 1, 3, 3, keys=0),
        "block_size": 64,
    }
    check(q, k, v, arch, cu_seqlens_q=ints(0, 1, 135, 139), block_table=table, causal="bottom_right", **blocks)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tree_mask": TREE[:3]}, "tree_mask must end in two axes of 4"),
        ({"tree_mask": TREE[:1, :1]}, "tree_mask must end in two axes of 4"),
        ({"tree_mask": np.stack([TREE] * 3)}, "does not broadcast"),
        ({"tree_mask": TREE.astype(np.int32)}, "tree_mask must be bool"),
        ({"key_indices": [[[0]] * 3]}, "does not broadcast"),
        ({"key_indices": np.zeros((2, 4, 0), np.int32)}, "with n > 0"),
        ({"key_indices": [0], "tree_mask": TREE}, "key_indices cannot be combined with tree_mask"),
        ({"key_indices": [0], "prefix_offset": [[0, 1]] * 2}, "prefix_offset cannot vary by head"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(rockgen.RockgenError, match=message):
        rockgen.attention(*qkv(2, 2, 1, 4, 16), **options)


@pytest.mark.gpu
def test_a_latent_prefill_in_which_a_workgroup_takes_many_rows():
    q, k = random(0, (300, 16, 576), (1, 1, 200, 576), dtype=BF16)
    options = {"cu_seqlens_q": ints(0, 290), "causal": "bottom_right", "split_kv": 1}
    check(q, k, k[..., :512], gpu.ARCH, key_indices=lists(300, 140, keys=200), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [3, 150])
def test_short_lists_whether_or_not_the_work_waits_for_their_lengths(batch):
    q, k = random(0, (batch, 16, 1, 576), (1, 1, 640, 576), dtype=BF16)
    k, table = paged([k], 64)
    listed = np.where(np.arange(600) < np.linspace(0, 600, batch)[:, None, None], lists(batch, 1, 600, keys=640), -1)
    check(q, k, k[..., :512], gpu.ARCH, block_table=table.repeat(batch, 0), key_indices=listed)


@pytest.mark.gpu
def test_trees_among_prompts_in_every_kind_of_tile():
    (q,), (_, k, v) = random(0, (400, 8, 128)), qkv(18, 8, 2, 1, 512, 128)
    k, v, table = paged([k, v], 16)
    options = {"cu_seqlens_q": ints(0, 40, 41, *range(50, 190, 10), 200, 398), "causal": "bottom_right"}
    check(q, k, v, gpu.ARCH, block_table=table, tree_mask=coins(18, 48, 48), **options)
