"""The ping-pong schedule: its values, with the sanitizer on, and how busy the model finds it."""

from dataclasses import replace

import numpy as np
import pytest

import rockgen
from rockgen import driver
from rockgen.bench.amd_counts import PREFILL, tiling_of
from rockgen.bench.cycle_report import resident_workgroups
from rockgen.emulator.assembly import parse_kernel
from rockgen.emulator.census import census
from rockgen.emulator.cycles import profile_loop
from rockgen.emulator.cycles.chip_timings import TIMINGS
from rockgen.frontends.flags import parse_problem
from rockgen.passes.targets import TARGETS
from rockgen.verify.harness import run_problem
from rockgen.verify.problems import check_problem

WINDOW = "-causal -prefix_offset 300,20 -causal_look_back 250"
SIZES = "-g 2 -num_heads_q 2 -num_heads_kv 1 -seq_len_q 70 -seq_len_k 384"


@pytest.mark.parametrize(
    ("arch", "head_dim", "flags", "config"),
    [
        ("gfx90a", 64, f"-transV {WINDOW}", "waves=8"),  # Staging beside the softmax.
        ("gfx942", 96, "-t bf16 -transK -dynamic -page_size 16 -last_valid_kv_index 350,31", "waves=4"),
        ("gfx942", 32, f"-return_lse {WINDOW}", "waves=8"),  # Between the products.
        ("gfx950", 64, f"-t bf16 -transK {WINDOW}", "waves=8,stages=2,directToLds=1"),
        ("gfx950", 32, "-transK -last_valid_kv_index 383,5 -split_kv 3 -return_lse", "waves=4,stages=3,directToLds=1"),
        ("gfx1100", 32, f"-transK -with-attn-bias {WINDOW}", "waves=16"),
        ("gfx1201", 32, "-t i8", "waves=8"),
        ("gfx908", 32, f"-transK {WINDOW}", "waves=8,matrix=16x16x16"),
        ("gfx1250", 32, f"-t bf16 -transK {WINDOW}", "waves=8,blockM=256,directToLds=0"),
        ("gfx1250", 32, "-transK -last_valid_kv_index 383,5", "waves=8,stages=3,directToLds=1"),
    ],
)
def test_values(arch, head_dim, flags, config):
    problem = parse_problem(f"{SIZES} -head_dim_qk {head_dim} -head_dim_v {head_dim} {flags}")
    program = rockgen.compile(problem, arch=arch, perf_config=f"pingPong=1,blockN=32,{config}")
    assert check_problem(problem, lambda inputs: run_problem(problem, program, inputs)).reasons == []


# gfx90a looks for the maxima of f16 scores. The others find that a tile's weights are too large, and start it again.
@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", pytest.param("gfx1250", marks=pytest.mark.full)])
def test_a_wave_leaves_the_plain_steps_alone_when_one_of_its_rows_outgrows_its_maximum(arch):
    problem = parse_problem("-seq_len_q 256 -seq_len_k 320 -head_dim_qk 32 -head_dim_v 32 -transK")
    program = rockgen.compile(problem, arch=arch, perf_config="pingPong=1,waves=8,blockM=256,blockN=32")
    random = np.random.default_rng(0)
    q, k, v = (random.normal(0, 0.3, (1, rows, 32)).astype(np.float16) for rows in (256, 320, 320))
    for column, (row, key) in enumerate([(3, 100), (200, 170), (40, 319)]):
        q[0, row, column], k[0, key, column] = 8, 8
    scores = q[0].astype(float) @ k[0].T.astype(float)
    weights = np.exp(scores - scores.max(1, keepdims=True))
    assert program(q, k, v)[0] == pytest.approx(weights / weights.sum(1, keepdims=True) @ v[0], abs=2e-3)


def test_a_row_whose_first_keys_come_late_and_score_far_below_zero_keeps_its_weights():
    flags = "-seq_len_q 256 -seq_len_k 256 -head_dim_qk 32 -head_dim_v 32 -transK -causal -causal_look_back 40"
    program = rockgen.compile(parse_problem(flags), arch="gfx942", perf_config="pingPong=1,waves=8,blockN=32,splits=1")
    q, v = np.full((1, 256, 32), 4, np.float16), np.random.default_rng(0).normal(0, 1, (1, 256, 32)).astype(np.float16)
    means = [v[0, max(row - 40, 0) : row + 1].astype(float).mean(0) for row in range(256)]
    assert program(q, -q, v)[0] == pytest.approx(np.array(means), abs=3e-3)


# In bf16 at head dim 128, AITER reaches 96.2% on gfx942 and 89.1% on gfx950, and Triton 81% on gfx908.
@pytest.mark.parametrize(
    ("arch", "head_dim", "look_back", "least"),
    [
        ("gfx908", 128, None, 0.972),
        ("gfx90a", 128, None, 0.98),
        ("gfx942", 128, None, 0.98),
        ("gfx942", 64, 2047, 0.86),
        ("gfx950", 128, None, 0.97),
        ("gfx950", 128, 1023, 0.92),
        ("gfx950", 256, 2047, 0.93),
        ("gfx1100", 128, 1023, 0.88),
        ("gfx1201", 128, 1023, 0.88),
        ("gfx1250", 128, None, 0.79),
    ],
)
def test_the_default_keeps_the_matrix_unit_busy(arch, head_dim, look_back, least):
    sizes = {"head_dim_qk": head_dim, "head_dim_v": head_dim}
    problem = replace(PREFILL, dtype="bf16", causal=bool(look_back), causal_look_back=look_back, **sizes)
    program = rockgen.compile(problem, arch=arch)
    assembly, tiling = program.kernels[0].assembly, tiling_of(program)
    kernel = parse_kernel(assembly, None)
    profile = profile_loop(kernel, tiling.waves, resident_workgroups(kernel, tiling.waves))
    assert (tiling.ping_pong, profile.groups, program.report["kernels"][0]["spills"]) == (True, 2, 0)
    assert profile.busy >= least
    if arch.startswith("gfx9"):
        assert not [name for name in census(assembly).by_mnemonic if name.startswith(("v_pk_", "v_dot"))]


RELEASED = (
    "rock:v1:blockM=256,blockN=64,blockD=128,blockDv=128,waves=8,keyWaves=1,matrix=32x32x8,stages=2,packedHeads=1,"
    "splits=1,balanced=0,directToLds=0,warpgroups=0"
)


@pytest.mark.parametrize(
    ("arch", "config", "is_taken"),
    [
        ("gfx942", RELEASED, False),  # A row of an older tuning database.
        ("gfx942", f"{RELEASED},pingPong=1", True),
        ("gfx942", "blockN=32", True),
        ("gfx942", "stages=1", False),
        ("gfx942", "pingPong=1,waves=4,blockN=64", True),  # Though LDS leaves its waves no partners.
        ("gfx950", "blockN=64,stages=3", True),
        ("gfx950", "blockN=64,stages=2,directToLds=1", False),  # Its copies would have no time to arrive.
    ],
)
def test_which_choices_take_it(arch, config, is_taken):
    planned = driver.emit(PREFILL, "gridwise", arch=arch, perf_config=config)
    assert ("pingPong" in planned) == is_taken


def test_only_chips_that_the_model_knows_have_it():
    assert [name for name, target in TARGETS.items() if target.ping_pong and name not in TIMINGS] == []


@pytest.mark.parametrize(
    ("arch", "config", "message"),
    [
        ("sm_90a", "warpgroups=0", "sm_90a has no pingPong"),
        ("sm_90a", "warpgroups=1", "pingPong"),
        ("gfx942", "stages=1", "pingPong needs two or more stages"),
        ("gfx942", "keyWaves=2,stages=2", "pingPong needs waves that each hold whole rows of scores"),
    ],
)
def test_what_cannot_take_it(arch, config, message):
    with pytest.raises(rockgen.RockgenError, match=message):
        rockgen.compile(PREFILL, arch=arch, perf_config=f"pingPong=1,{config}")
