"""Packed batches whose sequences take different kinds of tile, and their own shares of the splits."""

import numpy as np
import pytest

import rockgen
from support.gpu import ARCH
from support.serving import check, emulate, ints, random

PAGE = 16


def batch(sequences, heads=4, kv_heads=1, depth=32, padding=0):
    """Q, the pools and the keywords for these pairs of rows and keys. Sequences share pages, to stay small."""
    rows, keys = np.int32(sequences).T
    pages = -(-int(keys.max()) // PAGE)
    q, k, v = random(0, (rows.sum() + padding, heads, depth), *[(pages, kv_heads, PAGE, depth)] * 2)
    table = np.int32([np.roll(np.arange(pages), number) for number in range(len(rows))])
    lengths = {"cu_seqlens_q": ints(0, *np.cumsum(rows)), "last_valid_kv_index": keys - 1}
    return (q, k, v), {"block_table": table, "causal": "bottom_right", **lengths}


def work_of(sequences, arch, **sizes):
    arrays, options = batch(sequences, **sizes)
    counters = emulate(*arrays, arch, **options)[1]
    return np.array([counters.bytes_read, counters.matrix_flops])


DECODES = [(1, 300 + 37 * number) for number in range(20)]


@pytest.mark.parametrize(
    ("decodes", "prefill"), [(DECODES, (40, 600)), (DECODES, (256, 1500)), (DECODES[:6], (640, 640))]
)
def test_a_mixed_batch_works_no_more_than_its_halves(arch, decodes, prefill):
    halves = work_of(decodes, arch, depth=64) + work_of([prefill], arch, depth=64)
    assert (work_of([*decodes[:3], prefill, *decodes[3:]], arch, depth=64) <= 1.1 * halves).all()


EVERY_KIND = [(1, 4500), (70, 2200), (0, 50), (3, 700), (1, 0), (140, 140), (16, 900), (5, 2), *[(1, 33)] * 30]


def test_every_kind_of_tile_split_or_not(arch):
    arrays, options = batch(EVERY_KIND, heads=6, kv_heads=2, padding=3)
    output, _ = check(*arrays, arch, sinks=random(1, (6,))[0], **options)
    assert not output[-3:].any()
