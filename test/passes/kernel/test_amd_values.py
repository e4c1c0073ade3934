"""The values that AMD's kernels compute, in every tiling that the planner accepts."""

import random

import numpy as np
import pytest

import rockgen
from rockgen.bench.amd_report import FAMILIES
from rockgen.emulator import targets as emulator_targets
from rockgen.frontends.flags import parse_problem
from rockgen.passes.targets import TARGETS, lookup
from rockgen.verify.harness import run_program
from rockgen.verify.problems import check_problem
from support.ramp import Compiled

NEWER = ("gfx908", "gfx1030", "gfx1250")  # Families that the benchmark does not count.


def each(usual, further):
    return pytest.mark.parametrize("name", [*usual, *(pytest.param(name, marks=pytest.mark.full) for name in further)])


USUAL = (*FAMILIES, *NEWER, "gfx1102", "gfx1151")
SIBLINGS = [name for name, target in TARGETS.items() if target.vendor == "amd" and name not in USUAL]
EVERY_MASK = (
    "-g 2 -num_heads_q 10 -num_heads_kv 2 -seq_len_q 37 -seq_len_k 211 -head_dim_qk 72 -head_dim_v 40 "
    "-last_valid_kv_index 200,63 -sliding_window_look_back 99 -prefix_offset 164,27"
)


def assert_verifies(name, flags, perf_config=None):
    problem = parse_problem(flags)
    program = rockgen.compile(problem, arch=name, perf_config=perf_config)
    outcome = check_problem(problem, lambda inputs: run_program(program, inputs))
    assert outcome.passed, (flags, perf_config, outcome.reasons)


@each(USUAL, SIBLINGS)
def test_every_mask_at_once(name):
    assert_verifies(name, f"{EVERY_MASK} -transK")


@each(FAMILIES, NEWER)
@pytest.mark.parametrize("dtype", ["bf16", "f32", "i8"])
def test_every_type(name, dtype):
    assert_verifies(name, f"{EVERY_MASK} -t {dtype} -with-attn-bias -return_lse")


def random_flags(draw):
    keys = draw.choice([96, 136, 211, 400])
    flags = [
        f"-t {draw.choice(['f16', 'f16', 'bf16', 'f32', 'i8'])} -g 2 -num_heads_q 4 -num_heads_kv 2",
        f"-seq_len_q {draw.choice([1, 5, 50])} -seq_len_k {keys}",
        f"-head_dim_qk {draw.choice([16, 40, 64, 67])} -head_dim_v {draw.choice([24, 48, 64])}",
        draw.choice(["", "-causal -prefix_offset 90,3 -causal_look_back 70", f"-last_valid_kv_index {keys - 2},40"]),
    ]
    chances = {"-transK": 0.7, "-transV": 0.2, "-transQ": 0.2, "-transO": 0.2, "-with-attn-bias": 0.3}
    return " ".join(flags + [flag for flag, chance in chances.items() if draw.random() < chance])


def random_config(draw, target):
    choices = {
        "blockM": [16, 32, 48, 64, 96, 192],
        "blockN": [16, 32, 48, 64, 80, 96, 160],
        "blockD": [16, 32, 48, 64, 80],
        "blockDv": [16, 32, 48, 64, 96],
        "waves": [1, 2, 4, 8, 16],
        "keyWaves": [1, 1, 2, 4],
        "matrix": [instruction.name for instruction in target.matrix_instructions],
        "stages": [1, 2, 2, 3, 4],
        "packedHeads": [1, 2],
        "splits": [1, 2, 3],
        "directToLds": [0, 1],
    }
    return ",".join(f"{name}={draw.choice(values)}" for name, values in choices.items() if draw.random() < 0.5)


@each(FAMILIES, NEWER)
def test_a_random_configuration_is_right_or_refused(name, full):
    draw, accepted = random.Random(name), 0
    while accepted < (60 if full else 3):
        try:
            assert_verifies(name, random_flags(draw), random_config(draw, lookup(name)))
            accepted += 1
        except rockgen.RockgenError as refusal:
            assert f"cannot be tiled for {name}" in str(refusal)


@pytest.mark.parametrize(
    "config",
    [
        "waves=8,blockM=256,blockN=128,stages=2",
        "waves=1,blockN=96,blockD=96,blockDv=48,stages=4",
        "waves=4,keyWaves=4,stages=3",
        "matrix=16x16x16,blockN=48,blockD=80,blockDv=48",
    ],
)
def test_loads_straight_to_lds(config):
    assert_verifies("gfx950", f"{EVERY_MASK} -transK", f"{config},directToLds=1")


@pytest.mark.parametrize(
    ("name", "dtype", "instruction"),
    [
        ("gfx908", "bf16", "v_mfma_f32_32x32x4bf16"),
        ("gfx1030", "i8", "v_dot4c_i32_i8_dpp"),
        pytest.param("gfx1030", "bf16", "v_fmac_f32_dpp", marks=pytest.mark.full),
        ("gfx1250", "bf16", "global_load_async_to_lds_b128"),
    ],
)
def test_a_familys_own_instructions(name, dtype, instruction):
    problem = parse_problem(f"{EVERY_MASK} -transK -t {dtype}")
    program = rockgen.compile(problem, arch=name, num_cu=1)
    assert instruction in program.kernels[0].assembly
    assert check_problem(problem, lambda inputs: run_program(program, inputs)).passed


@pytest.mark.parametrize("types", ["-t bf16", pytest.param("-t e4m3 -kv_type e4m3", marks=pytest.mark.full)])
def test_sparse_blocks_that_are_no_multiple_of_the_instructions_depth(types):
    sizes = "-seq_len_q 20 -seq_len_k 144 -head_dim_qk 32 -head_dim_v 32"
    assert_verifies("gfx1250", f"{types} {sizes} -block_density 0.6 -block_size 16,48")


def test_the_compiler_and_the_emulator_know_the_same_chips():
    assert {*USUAL, *SIBLINGS} == emulator_targets.TARGETS.keys()


@pytest.mark.parametrize("name", ["gfx950", "gfx1250"])
def test_hidden_values_land_in_lds_as_zeros(name):
    """The bias aligns the first tile, so that it starts before the window."""
    flags = "-transK -seq_len_q 1 -seq_len_k 256 -with-attn-bias -last_valid_kv_index 200 -sliding_window_look_back 61"
    compiled = Compiled(name, flags)
    assert compiled.program.report["attentions"][0]["tiling"]["directToLds"]
    arrays = compiled.ramp()
    arrays["bias"][:] = 0
    for name in "kv":
        cache = arrays[name].reshape(256, 32)
        cache[:139] = cache[201:] = np.nan
    compiled.assert_rows(arrays, [169.5])


@pytest.mark.parametrize("lse", ["", "-return_lse"])
def test_a_long_low_tail_counts_where_products_flush_denormals(lse):
    """Each key but the first weighs 3e-5, which in f16 is a denormal."""
    compiled = Compiled("gfx90a", f"-transK -seq_len_q 64 -seq_len_k 2048 -split_kv 1 {lse}")
    arrays = compiled.random()
    q, k, v = (arrays[name].reshape(-1, 32) for name in "qkv")
    q[:], k[:], v[:] = 0, 0, 1
    q[:, 0], k[0, 0], v[0] = 1, 10.375, 0
    tail = 2047 * np.exp(-10.375)
    compiled.assert_rows(arrays, [tail / (1 + tail)])
