"""On NVIDIA, a ragged decode cuts the keys of its whole batch into equal stretches."""

from dataclasses import replace

import numpy as np
import pytest

import rockgen
from rockgen import calls
from rockgen.core.extents import evaluate, plain
from rockgen.passes.targets import lookup
from support.gpu import ARCH
from support.serving import BF16, OCP, call_of, check, paged, qkv, random, reference

# Sequences that span many stretches, many in one stretch, empty ones at both ends, and more than a wave has lanes.
LENGTHS = [[0, 1500, 1, 64, 65, 0, 0, 700, 0], [*range(0, 140, 2), 900], [1536], [0, 0]]
# Those that are cut alike, with idle stretches after the short one, and those that are dealt out whole.
LENGTHS += [[700, 690, 300], [130] * 47]


def ragged(lengths, heads, kv_heads, rows, depth, dtype=np.float16):
    """The sequences share one cache, to stay small."""
    (q,), (_, k, v) = random(0, (len(lengths), heads, rows, depth), dtype=dtype), qkv(1, 1, kv_heads, 1, 1536, depth)
    k, v, table = paged([k.astype(dtype), v.astype(dtype)], 16)
    table = np.int32([np.roll(table[0], number) for number in range(len(lengths))])
    return q, k, v, {"block_table": table, "last_valid_kv_index": np.int32(lengths) - 1}


@pytest.fixture(params=[False, True], ids=["small", "large"])
def streaming_emulator(monkeypatch, tmp_path, request):
    """Only NVIDIA chips stream by themselves, so here the emulator's kernels are made to."""
    from rockgen.passes import workspaces
    from rockgen.passes.kernel import schedules
    from rockgen.passes.kernel.attention.merge import Merge
    from rockgen.passes.planning import splits

    monkeypatch.setenv("ROCKGEN_CACHE_DIR", str(tmp_path))
    for module in (schedules, workspaces, splits):
        monkeypatch.setattr(module, "streams", lambda plan: True)
    monkeypatch.setattr(splits, "resident_workgroups", lambda plan: 24)
    monkeypatch.setattr(Merge, "is_large", property(lambda _: request.param, lambda *_: None))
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
        (16, 2, 7, 128, {"causal": "bottom_right", "causal_look_back": 300}),
        (14, 2, 3, 72, {"causal": "bottom_right", "sinks": np.linspace(-2, 2, 14, dtype=np.float32)}),
    ],
)
def test_stretches(heads, kv_heads, rows, depth, options):
    for lengths in LENGTHS:
        q, k, v, pages = ragged(lengths, heads, kv_heads, rows, depth, BF16)
        check(q, k, v, ARCH, **pages, **options)


@pytest.mark.gpu
def test_long_sequences_among_more_empty_ones_than_there_are_stretches():
    q, k, v, pages = ragged([1536, *[0, 0, 1] * 140, 1500], 16, 2, 4, 128)
    check(q, k, v, ARCH, causal="bottom_right", **pages)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "rows"), [(16, 1), (48, 3)])
def test_latent_stretches(heads, rows):
    for lengths in LENGTHS:
        q, k, _, pages = ragged(lengths, heads, 1, rows, 576, BF16)
        check(q, k, k[..., :512], ARCH, causal="bottom_right", **pages)


@pytest.mark.parametrize(("heads", "depth"), [(32, 128), (16, 256), (128, 576)])
def test_a_long_sequence_is_cut_in_a_batch_of_any_size(heads, depth):
    from rockgen.passes.planning.choose import choose_plan
    from rockgen.passes.planning.splits import splits_at_launch, streams
    from rockgen.passes.planning.tiling import PerfConfig

    q, k = np.empty((600, heads, 1, depth), BF16), np.empty((4, 1 if depth > 256 else 8, 64, depth), BF16)
    pages = {"block_table": np.zeros((600, 512), np.int32), "last_valid_kv_index": np.zeros(600, np.int32)}
    call = call_of(q, k, k[..., :512] if depth > 256 else k.copy(), **pages)
    plan = replace(choose_plan(call.spec.typical(), lookup(ARCH), PerfConfig({})), attention=call.spec)
    plan = splits_at_launch(plan, {})
    assert plan.tiling.balanced and streams(plan) and plan.value_tiles == 1
    assert evaluate(plain(plan.splits), call.scalars) > 1


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "page", "dtype"), [(4, 16, OCP), (7, 1, BF16), (7, 16, BF16), (4, 16, None)])
def test_warpgroup_stretches_with_each_producer(heads, page, dtype):
    """With no `dtype`, Q is fp8 too."""
    (q,), (k, v) = random(0, (5, heads, 9, 128), dtype=BF16 if dtype else OCP), random(1, *[(1, 1, 1536, 128)] * 2)
    k, v, table = paged([k.astype(dtype or OCP), v.astype(dtype or OCP)], page)
    for lengths in ([1500, 9, 130, 700, 0], [512] * 5):
        options = {"block_table": table.repeat(5, 0), "last_valid_kv_index": np.int32(lengths) - 1}
        if dtype:
            check(q, k, v, ARCH, causal="bottom_right", **options)
            continue
        wanted, _, magnitude = reference(q, k, v, q_scale=0.5, **options)
        output = rockgen.attention(q, k, v, q_scale=0.5, arch=ARCH, **options)
        assert (np.abs(output.astype(np.float64) - wanted) <= (2**-4 + 2**-7) * magnitude).all()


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
