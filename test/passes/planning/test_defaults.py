"""The tiling that the planner picks, and what it says when it cannot."""

import random

import numpy as np
import pytest

import rockgen
from rockgen import driver
from rockgen.bench.amd_report import FAMILIES
from rockgen.frontends.flags import parse_problem
from rockgen.program.resources import find_ptxas

PREFILL = "-g 4 -num_heads_q 32 -num_heads_kv 8 -seq_len_q 4096 -seq_len_k 4096"
D128 = f"{PREFILL} -transK -head_dim_qk 128 -head_dim_v 128"


def report(name, flags, perf_config=None):
    return rockgen.compile(parse_problem(flags), arch=name, perf_config=perf_config).report


def random_flags(draw):
    dim = draw.choice([16, 40, 64, 64, 72, 96, 128, 128, 128, 160, 192, 256, 320, 512, 576, draw.randint(1, 300)])
    rows, keys = draw.choice([1, 1, 4, 131, 4096, 4096]), draw.choice([4096, 4096, 4098, 4133])
    flags = [
        f"-t {draw.choice(['f16', 'bf16', 'f32', 'i8'])} -g 2 -num_heads_q {draw.choice([8, 32, 128])}",
        f"-num_heads_kv 8 -seq_len_q {rows} -seq_len_k {keys} -head_dim_qk {dim} -head_dim_v {min(dim, 512)}",
        draw.choice(["", "-causal", "-causal -prefix_offset 5,7 -causal_look_back 1200"]),
        draw.choice(["", "-last_valid_kv_index 4000,7", "-last_valid_kv_index 4000,7 -sliding_window_look_back 1500"]),
    ]
    options = ["-transK", "-transK", "-transV", "-transQ", "-transO", "-return_lse", "-with-attn-scale"]
    return " ".join(flags + sorted(set(draw.sample([*options, "-with-attn-bias"], draw.randint(0, 4)))))


@pytest.mark.parametrize("name", FAMILIES)
def test_no_default_spills(name, full):
    draw = random.Random(name)
    usual = [D128 + " -causal -t bf16 -return_lse", f"{PREFILL} -head_dim_qk 64 -head_dim_v 64 -causal_look_back 2000"]
    for flags in usual + [random_flags(draw) for _ in range(60 if full else 2)]:
        for kernel in report(name, flags)["kernels"]:
            assert (kernel["spills"], kernel["scratch_bytes"]) == (0, 0), flags


@pytest.mark.parametrize(
    ("name", "shape", "flags"),
    [
        ("gfx1100", (2, 16, 1, 333, 8192, 128), "-t bf16 -transK -transQ -transO -with-attn-scale"),
        ("gfx1100", (1, 16, 1, 1, 8191, 128), "-return_lse -prefix_offset 5 -causal_look_back 2730"),
        ("gfx1100", (1, 12, 4, 16, 8191, 128), "-t i8 -transQ -transV -with-attn-scale"),
        ("gfx1100", (1, 32, 8, 1, 4096, 64), "-t f32 -transK -with-attn-bias -last_valid_kv_index 9"),
        (
            "gfx90a",
            (4, 32, 8, 1024, 211, 128),
            "-t f32 -with-attn-scale -with-attn-bias -causal -sliding_window_look_back 70",
        ),
    ],
)
def test_defaults_near_the_register_limit_do_not_spill(name, shape, flags):
    sizes = "-g {} -num_heads_q {} -num_heads_kv {} -seq_len_q {} -seq_len_k {} -head_dim_qk {}".format(*shape)
    assert not any(kernel["spills"] for kernel in report(name, f"{sizes} -head_dim_v 128 {flags}")["kernels"])


@pytest.mark.parametrize("name", [*FAMILIES, "gfx908", "gfx1030", "gfx1250", "sm_80", "sm_90a"])
@pytest.mark.parametrize(
    "flags",
    [
        # No tile is small enough for the registers.
        "-t e5m2 -head_dim_qk 48 -head_dim_v 257 -with-attn-bias -kv_scale token -kv_scale_group 1",
        # No fp8 instruction has few enough keys for these blocks.
        *(f"-t {dtype} -head_dim_qk 64 -head_dim_v 64" for dtype in ("e4m3", "e4m3fnuz")),
    ],
)
def test_every_call_has_a_default(name, flags):
    sizes = "-num_heads_q 8 -seq_len_q 40 -seq_len_k 288 -transK -dynamic -block_density 0.5 -block_size 16,48"
    assert "blockN = 16" in driver.emit(parse_problem(f"{sizes} {flags}"), "gridwise", arch=name)


@pytest.mark.skipif(find_ptxas() is None, reason="needs ptxas")
def test_multi_query_decode_does_not_spill_on_hopper_with_keys_innermost():
    flags = "-t bf16 -g 64 -num_heads_q 32 -seq_len_q 1 -seq_len_k 8192 -head_dim_qk 128 -head_dim_v 128"
    assert report("sm_90a", flags)["kernels"][0]["spills"] == 0


@pytest.mark.parametrize("layout", ["", "-transK"])
def test_decode_on_rdna3_holds_a_head_dim_of_256_and_so_reads_k_once(layout):
    flags = "-num_heads_q 4 -seq_len_q 1 -seq_len_k 1024 -head_dim_qk 256 -head_dim_v 256 -last_valid_kv_index 700"
    found = report("gfx1100", f"{flags} {layout}")
    assert (found["attentions"][0]["tiling"]["blockDv"], found["kernels"][0]["spills"]) == (256, 0)


@pytest.mark.parametrize(
    ("name", "config", "expected"),
    [
        ("gfx942", "waves=2", {"blockM": 64, "blockD": 128, "blockDv": 128}),
        ("gfx942", "blockM=32", {"keyWaves": 1, "blockD": 128}),
        ("gfx950", "blockM=128", {"waves": 4, "matrix": "32x32x16"}),
        ("gfx950", "stages=3", {"directToLds": True, "blockN": 64}),
        ("gfx1201", "keyWaves=8", {"blockN": 128}),
    ],
)
def test_the_other_choices_suit_the_given_ones(name, config, expected):
    tiling = report(name, D128, config)["attentions"][0]["tiling"]
    assert {choice: tiling[choice] for choice in expected} == expected


@pytest.mark.parametrize(
    ("name", "config", "reason"),
    [
        ("gfx942", "blockM=24", "blockM must be a multiple of 16 "),
        ("gfx950", "blockN=24", "blockN must be a multiple of 16 "),
        ("gfx950", "blockN=1024,blockD=128,blockDv=128", "needs 524288 bytes of LDS"),
        ("gfx950", "stages=8,blockN=128,blockD=128,blockDv=128", "needs 524288 bytes of LDS"),
        ("gfx942", "blockM=1024,waves=1", "registers per lane"),
        ("gfx942", "waves=4,keyWaves=8,blockM=16", "keyWaves must divide waves"),
        ("gfx942", "directToLds=1", "gfx942 has no directToLds"),
        ("gfx942", "stages=3", "more than two stages need directToLds"),
        ("gfx1100", "matrix=32x32x8", "has no 32x32x8 instruction for these types, only 16x16x16"),
    ],
)
def test_a_refusal_is_about_the_given_choices(name, config, reason):
    with pytest.raises(rockgen.RockgenError, match=reason):
        report(name, D128, config)


@pytest.mark.parametrize(
    ("batch", "rows", "depth", "more", "tile_rows"),
    [
        (64, 2048, 64, "", 192),
        (64, 2048, 96, "", 192),
        (64, 2048, 128, "", 128),
        (64, 197, 64, "", 128),  # Two tiles either way.
        (1, 1024, 64, "", 128),  # One round either way.
        (1, 1024, 64, "-split_kv 1", 192),
    ],
)
def test_a_third_consumer_only_where_its_tile_pays(batch, rows, depth, more, tile_rows):
    flags = f"-g {batch} -num_heads_q 12 -num_heads_kv 12 -seq_len_q {rows} -seq_len_k 1024 -transK {more}"
    program = rockgen.compile(parse_problem(f"{flags} -head_dim_qk {depth} -head_dim_v {depth}"), arch="sm_90a")
    assert program.plan.report["attentions"][0]["tiling"]["blockM"] == tile_rows


@pytest.mark.parametrize(
    ("length", "depth", "tile", "residents"),
    [
        (60, 64, (64, 64), 3),
        (60, 128, (64, 64), 2),
        (77, 64, (128, 80), 1),
        (150, 64, (192, 96), 1),
        (197, 64, (128, 112), 1),
        (197, 128, (128, 112), 1),
    ],
)
def test_short_sequences_get_tiles_that_fit(length, depth, tile, residents):
    q = np.empty((128, 12, length, depth), np.float16)
    program = rockgen.compile_attention(q, q.copy(), q.copy(), arch="sm_90a")
    tiling, (kernel,) = program.plan.report["attentions"][0]["tiling"], program.kernels
    assert (tiling["blockM"], tiling["blockN"]) == tile
    assert f".minnctapersm {residents}" in kernel.assembly


@pytest.mark.parametrize("heads", [8, 12])
@pytest.mark.parametrize(("depth", "tile_rows"), [(64, 192), (96, 192), (128, 128)])
def test_a_dynamic_kernel_is_not_fitted_to_its_typical_sizes(heads, depth, tile_rows):
    q = np.empty((4096, heads, depth), np.float16)
    program = rockgen.compile_attention(q, q, q, cu_seqlens=np.int32([0, 4096]), arch="sm_90a")
    assert program.plan.report["attentions"][0]["tiling"]["blockM"] == tile_rows


def planned(batch, heads, rows, depth, keys=None, **options):
    """On Hopper: the tile's rows and keys, and the kernels' names."""
    q, k = (np.empty((batch, heads, length, depth), np.float16) for length in (rows, keys or rows))
    program = rockgen.compile_attention(q, k, k.copy(), arch="sm_90a", **options)
    tiling = program.plan.report["attentions"][0]["tiling"]
    return (tiling["blockM"], tiling["blockN"]), [kernel.name for kernel in program.kernels]


@pytest.mark.parametrize(
    ("batch", "heads", "rows", "is_thin"),
    [(1, 12, 512, True), (4, 11, 512, False), (1, 20, 1500, True), (8, 16, 1370, False)],
)
def test_a_thin_prefill_has_shorter_tiles_and_may_split_its_keys(batch, heads, rows, is_thin):
    (tile_rows, _), kernels = planned(batch, heads, rows, 64)
    assert (tile_rows, len(kernels)) == ((128, 2) if is_thin else (192, 1))


@pytest.mark.parametrize(
    ("options", "depth"), [({"causal": True}, 64), ({"softcap": 50}, 128)], ids=["causal", "capped"]
)
def test_only_long_sequences_take_a_third_consumer(options, depth):
    assert [planned(16, 12, rows, depth, **options)[0][0] for rows in (1024, 1025)] == [128, 192]


def test_short_causal_prompts_need_no_counter():
    assert planned(64, 8, 128, 128, causal=True) == ((64, 64), ["rock_attention"])


def test_a_tile_leaves_room_for_its_bias():
    assert planned(8, 8, 1024, 160, bias=np.empty((1, 8, 1024, 1024), np.float32))[0] == (128, 80)
