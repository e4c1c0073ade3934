"""Waves that split long head dims between them, with a V of its own."""

import pytest

import rockgen
from rockgen.frontends.flags import parse_problem
from rockgen.verify.harness import run_program
from rockgen.verify.problems import check_problem
from support import gpu


@pytest.mark.parametrize(("arch", "layout"), [("gfx950", "-transK"), ("gfx942", "-transV"), ("gfx1201", "")])
def test_values(arch, layout):
    problem = parse_problem(
        f"{layout} -g 2 -num_heads_q 4 -seq_len_q 2 -seq_len_k 304 -head_dim_qk 320 -head_dim_v 300 -return_lse "
        "-last_valid_kv_index 299,70 -sliding_window_look_back 100"
    )
    tiling = "blockM=16,waves=4,keyWaves=1,blockN=16,blockD=320,blockDv=512,matrix=16x16x16,splits=2"
    program = rockgen.compile(problem, arch=arch, perf_config=tiling)
    outcome = check_problem(problem, lambda inputs: run_program(program, inputs))
    assert outcome.passed, outcome.reasons


@pytest.mark.parametrize("arch", ["gfx942", gpu.arch_param(gpu.ARCH)])
def test_i8_scores_are_added_as_integers(arch):
    problem = parse_problem("-t i8 -transK -num_heads_q 2 -seq_len_q 2 -seq_len_k 70 -head_dim_qk 320 -head_dim_v 320")
    program = rockgen.compile(problem, arch=arch, perf_config="blockM=16,waves=4,keyWaves=1,blockD=512,blockDv=512")
    if arch == gpu.ARCH:
        gpu.require()
    outcome = check_problem(problem, lambda inputs: run_program(program, inputs))
    assert outcome.passed, outcome.reasons
