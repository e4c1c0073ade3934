"""On NVIDIA, a ragged decode cuts the keys of its whole batch into equal stretches."""

import numpy as np
import pytest

import rockgen
from rockgen import calls
from support.gpu import ARCH
from support.serving import BF16, OCP, check, paged, qkv, random

# Sequences that span many stretches, many in one stretch, empty ones at both ends, and more than a wave has lanes.
LENGTHS = [[0, 1500, 1, 64, 65, 0, 0, 700, 0], [*range(0, 140, 2), 900], [1536], [0, 0]]


def ragged(lengths, heads, kv_heads, rows, depth, dtype=np.float16):
    """The sequences share one cache, to stay small."""
    (q,), (_, k, v) = random(0, (len(lengths), heads, rows, depth), dtype=dtype), qkv(1, 1, kv_heads, 1, 1536, depth)
    k, v, table = paged([k.astype(dtype), v.astype(dtype)], 16)
    table = np.int32([np.roll(table[0], number) for number in range(len(lengths))])
    return q, k, v, {"block_table": table, "last_valid_kv_index": np.int32(lengths) - 1}


@pytest.fixture
def streaming_emulator(monkeypatch, tmp_path):
    """Only NVIDIA chips stream by themselves, so here the emulator's kernels are made to."""
    from rockgen.passes.kernel import schedules

    monkeypatch.setenv("ROCKGEN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(schedules, "streams", lambda plan: True)
    calls.kept_program.cache_clear()
    yield
    calls.kept_program.cache_clear()


def test_stretches_on_the_emulator(streaming_emulator):
    options = {"sinks": np.float32([1, -2, 0.5])}
    for lengths in LENGTHS:
        q, k, v, pages = ragged(lengths, 3, 1, 1, 16)
        check(q, k, v, "gfx942", **pages, **options)
    program = rockgen.compile_attention(q, k, v, arch="gfx942", return_lse=True, **pages, **options)
    assert program.report["attentions"][0]["tiling"]["balanced"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "kv_heads", "rows", "depth", "options"),
    [
        (8, 2, 1, 128, {}),
        (8, 8, 3, 64, {"causal": "bottom_right", "sinks": np.linspace(-2, 2, 8, dtype=np.float32)}),
        (4, 1, 1, 256, {"sliding_window_look_back": 600}),
        (8, 2, 2, 128, {"perf_config": "splits=2,balanced=1"}),
    ],
)
def test_stretches(heads, kv_heads, rows, depth, options):
    for lengths in LENGTHS:
        q, k, v, pages = ragged(lengths, heads, kv_heads, rows, depth, BF16)
        check(q, k, v, ARCH, **pages, **options)


@pytest.mark.gpu
def test_stray_pages_of_one_key_in_an_fp8_cache():
    (q,), (k, v) = random(0, (3, 4, 1, 128), dtype=BF16), random(1, *[(3, 1, 3000, 128)] * 2, dtype=OCP)
    k, v, table = paged([k, v], 1)
    table[0, 1234], table[2, 77] = -1, len(k)
    check(q, k, v, ARCH, block_table=table, last_valid_kv_index=np.int32([2999, 40, 1500]), may_be_nan=True)


@pytest.mark.gpu
def test_a_batch_so_large_that_it_is_not_split():
    q, k, v, pages = ragged(list(range(140)), 8, 8, 1, 64, BF16)
    check(q, k, v, ARCH, **pages | {"block_table": pages["block_table"][:, :9]})
