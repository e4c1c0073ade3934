"""The tilings of the cooperative backward kernels: the defaults, and what a configuration is refused for."""

from dataclasses import replace
from itertools import product

import pytest

import rockgen
from rockgen.bench.amd_counts import count_loop
from rockgen.bench.cycle_report import resident_workgroups
from rockgen.emulator.assembly import parse_kernel
from rockgen.emulator.cycles import profile_loop
from rockgen.errors import Unsupported
from rockgen.frontends.flags import parse_problem
from rockgen.passes.planning.backward_plan import choose_backward
from rockgen.passes.targets import lookup
from rockgen.program.resources import find_ptxas
from rockgen.verify.data import empty_array, scalars_of
from rockgen.verify.problems import DataOptions, drawn_inputs
from support.compiling import with_full

TARGETS = ("gfx908", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201", "gfx1250", "sm_80", "sm_86", "sm_100")


def problem_of(dtype="bf16", dim=128, flags=""):
    sizes = f"-num_heads_q 32 -num_heads_kv 32 -seq_len_q 16 -seq_len_k 16 -head_dim_qk {dim} -head_dim_v {dim}"
    return parse_problem(f"-backward -t {dtype} {sizes} {flags}")


def plans_of(problem, arch, choices=""):
    spec, target = problem.call.spec, lookup(arch)
    return choose_backward(spec, target, f"warpgroups=0,{choices}", 0).plans(spec, target)


@pytest.mark.parametrize("arch", TARGETS)
def test_the_largest_calls_find_a_tiling(arch, full):
    for dtype, dim in product(("bf16", "f32"), (1, 129, 255, 256) if full else (255,)):
        for plan in plans_of(problem_of(dtype, dim, "-transQ -with-attn-bias -softcap 9 -dropout 0.1"), arch):
            assert plan.lds_bytes <= plan.target.lds_bytes


@pytest.mark.parametrize(
    ("choices", "reason"),
    [
        ("dqBlockM=24", "dqBlockM must be a multiple of 16"),
        ("dkvBlockM=32,dkvWaves=3", "dkvWaves must be a power of two"),
        ("dkvHeld=cache", "dkvHeld must be one of registers, half, lds, memory"),
        ("dqMatrix=16x8x16", "dqMatrix must be 32x32x8 or 16x16x16"),
        ("dqStages=3", "dqStages must be 1 or 2"),
        ("dqDirectToLds=1", "dqDirectToLds needs a chip that has it"),
        ("dqBlockN=256", "bytes of LDS, and gfx942 has 65536"),
    ],
)
def test_a_tiling_that_cannot_be_built_is_refused(choices, reason):
    with pytest.raises(Unsupported, match=reason):
        plans_of(problem_of(), "gfx942", choices)


def test_only_a_launch_that_leaves_the_chip_idle_is_split():
    small = problem_of(flags="-transK -num_heads_kv 1 -seq_len_q 1024 -seq_len_k 1024")
    for plan in plans_of(small, "gfx942"):
        few, many = (replace(plan, spec=plan.spec.at(scalars_of(own))) for own in (small, replace(small, g=128)))
        assert few.splits > 1 and many.splits == 1
        assert plan.target.compute_units / 2 < few.workgroups <= 2 * plan.target.compute_units


@pytest.mark.parametrize("arch", ["gfx942", *with_full("gfx90a", "gfx950", "gfx1100", "gfx1201")])
def test_the_main_loops_keep_the_matrix_unit_busy(arch):
    problem = problem_of(flags="-transK -causal")
    program = rockgen.compile(problem, arch=arch)
    loops = [kernel for kernel in program.kernels if kernel.name.endswith(("_dq", "_dkdv", "_dk", "_dv"))]
    assert len(loops) > 1
    for kernel in loops:
        counts, waves = (
            count_loop(lookup(arch), kernel.assembly, kernel.name, kernel.block[0]),
            kernel.block[0] // lookup(arch).wave_size,
        )
        assert counts.spills == 0 and counts.overlap > 0.85
        code = parse_kernel(kernel.assembly, kernel.name)
        assert profile_loop(code, waves, resident_workgroups(code, waves, 0)).busy > (0.8 if arch == "gfx942" else 0.65)


@pytest.mark.parametrize("arch", with_full("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "gfx1250"))
def test_no_access_meets_a_bank_conflict(arch):
    problem = problem_of(flags="-transK -num_heads_q 1 -num_heads_kv 1")
    inputs, results = drawn_inputs(problem, DataOptions()), list(map(empty_array, problem.call.outputs))
    counters = rockgen.compile(problem, arch=arch).emulate(*inputs, out=results, **scalars_of(problem))[1]
    assert counters.lds_bank_conflicts == 0


@pytest.mark.parametrize(
    ("arch", "dtype", "dim"), with_full(*product(("sm_80", "sm_120"), ("f16", "bf16"), (64, 128, 256)))
)
def test_ptxas_spills_nothing(arch, dtype, dim):
    if find_ptxas() is None:
        pytest.skip("needs ptxas")
    program = rockgen.compile(problem_of(dtype, dim, "-transK -causal"), arch=arch)
    assert [kernel["spills"] for kernel in program.report["kernels"]] == [0] * len(program.kernels)
