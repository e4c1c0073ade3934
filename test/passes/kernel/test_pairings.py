"""The list of a batch's work, with each of Hopper's schedules and with the scales of Q and O."""

import numpy as np
import pytest

import rockgen
from support.gpu import ARCH, arch_param
from support.serving import BF16, OCP, check, emulate, ints, random, reference

# Rows and keys. The first two are split, and the last ones have so many tiles that some are drawn.
MIXED = [(20, 4200), (1, 4000), (0, 50), (3, 0), (16, 300), *[(120, 130)] * 9]


def packed(sequences, heads, kv_heads, depth, page, dtype=BF16, cache_dtype=BF16):
    """Sequences share pages, to stay small."""
    rows, keys = np.int32(sequences).T
    pages = -(-int(keys.max()) // page)
    (q,) = random(0, (rows.sum(), heads, depth), dtype=dtype)
    k, v = random(1, *[(pages, kv_heads, page, depth)] * 2, dtype=cache_dtype)
    table = np.int32([np.roll(np.arange(pages), number) for number in range(len(rows))])
    lengths = {"cu_seqlens_q": ints(0, *np.cumsum(rows)), "last_valid_kv_index": keys - 1}
    return q, k, v, {"block_table": table, "causal": "bottom_right", **lengths}


def ragged(keys, heads, rows, depth, page):
    q, k, v, options = packed([(rows, count) for count in keys], heads, 1, depth, page)
    del options["cu_seqlens_q"]
    return q.reshape(len(keys), rows, heads, depth).swapaxes(1, 2), k, v, options


def kinds_of(*arrays, **options):
    return rockgen.compile_attention(*arrays, arch=ARCH, **options).report["attentions"][0].get("tileKinds", [])


@pytest.mark.gpu
@pytest.mark.parametrize(("page", "cache_dtype", "scales"), [(1, BF16, None), (16, OCP, "head"), (16, OCP, "token")])
def test_a_packed_batch_with_the_copying_producer(page, cache_dtype, scales):
    q, k, v, options = packed(MIXED, 32, 4, 128, page, cache_dtype=cache_dtype)
    if scales == "head":
        options |= {"k_scale": np.float32([0.5, -1.25, 0, 2]), "v_scale": 3.0}
    elif scales == "token":
        k_scale, v_scale = (np.exp(scale / 4) for scale in random(2, *[k.shape[:3]] * 2, dtype=np.float32))
        options |= {"k_scale": k_scale, "v_scale": v_scale}
    assert kinds_of(q, k, v, return_lse=True, **options)[-1]["warpgroups"]
    check(q, k, v, ARCH, **options)


@pytest.mark.gpu
def test_a_packed_batch_with_fp8_products():
    q, k, v, options = packed(MIXED, 32, 4, 128, 16, OCP, OCP)
    options |= {"q_scale": 0.5, "k_scale": 1.5, "v_scale": 2.0}
    assert kinds_of(q, k, v, **options)[-1]["matrix"] == "16x8x32"
    wanted, _, magnitude = reference(q, k, v, **options)
    output = rockgen.attention(q, k, v, arch=ARCH, **options)
    assert (np.abs(output.astype(np.float64) - wanted) <= (2**-4 + 2**-7) * magnitude).all()


@pytest.mark.parametrize("arch", list(map(arch_param, ["gfx942", ARCH])))
def test_split_and_unsplit_tiles_give_a_scaled_fp8_result(arch):
    q, k, v, options = packed([(1, 2000), (1, 20), (40, 2200), (9, 9)], 4, 1, 32, 16)
    wanted, _, magnitude = reference(q, k, v, **options)
    output = rockgen.attention(q, k, v, out_dtype=OCP, out_scale=2.0**-6, arch=arch, **options)
    error = np.abs(output.astype(np.float64) * 2.0**-6 - wanted)
    assert (error <= 2**-4 * np.abs(wanted) + 2**-6 * magnitude).all()


def test_no_schedule_with_warpgroups_takes_scales_per_group():
    for dtype in (BF16, OCP):
        q, k, v, options = packed([(200, 256)] * 2, 4, 1, 64, 16, dtype, OCP)
        scale = np.ones((*k.shape[:3], 2), np.float32)
        with pytest.raises(rockgen.RockgenError, match="scales per group"):
            kinds_of(q, k, v, k_scale=scale, perf_config="warpgroups=1", **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "sequences"),
    [(128, [(1, 3000), (1, 0), (0, 9), (2, 333), (150, 170)]), (16, [(1, 3000), (5, 700), (30, 64), *[(1, 1)] * 14])],
)
def test_a_packed_latent_batch(heads, sequences):
    q, k, _, options = packed(sequences, heads, 1, 576, 16)
    options |= {"q_scale": 0.75, "k_scale": 0.5, "v_scale": 0.5, "out_scale": 4.0}
    (kind,) = kinds_of(q, k, k[..., :512], return_lse=True, **options)
    assert (kind["waves"], kind["blockM"]) == (8, 64)
    check(q, k, k[..., :512], ARCH, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "rows", "keys"),
    [(8, 16, [700, 0, *range(1, 300, 2)]), (128, 1, [512] * 4), (8, 16, [1100] * 69), (48, 3, [1500, 3, 700])],
    ids=["drawn", "one round", "a round and a rest", "cut tiles"],
)
def test_a_ragged_latent_decode(heads, rows, keys):
    q, k, _, options = ragged(keys, heads, rows, 576, 64)
    check(q, k, k[..., :512], ARCH, **options)


def test_the_list_of_a_batch_that_is_not_packed(monkeypatch, tmp_path):
    """Only Hopper's tall tiles take it by themselves, so here the emulator's kernels are made to."""
    from rockgen.passes.planning import tile_kinds

    monkeypatch.setenv("ROCKGEN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tile_kinds, "_gains_from_a_list", lambda *_: True)
    monkeypatch.setattr(tile_kinds.TileKind, "has_costly_splits", True)

    def busy_workgroups(keys):
        q, k, v, options = ragged(keys, 5, 3, 48, 16)
        check(q, k, v, "gfx942", **options)
        program = rockgen.compile_attention(q, k, v, arch="gfx942", return_lse=True, **options)
        assert program.report["attentions"][0]["tileKinds"]
        return emulate(q, k, v, "gfx942", return_lse=True, **options)[1].busy_workgroups

    assert busy_workgroups([3000, 0, 40, 700]) > busy_workgroups([100, 0, 40, 70])


def test_heads_that_fill_whole_tiles_leave_none_idle():
    q, k, v, options = packed([(1, 40), (0, 9), (0, 0), (2, 33), (1, 5), (0, 3)], 128, 1, 32, 16)
    q, options = np.concatenate([q, q[:1]]), options | {"split_kv": 1, "return_lse": True}
    output, _ = check(q, k, v, "gfx942", **options)
    assert not output[-1].any()
    tiling = rockgen.compile_attention(q, k, v, arch="gfx942", **options).report["attentions"][0]["tiling"]
    assert emulate(q, k, v, "gfx942", **options)[1].workgroups * tiling["blockM"] == len(q) * 128
