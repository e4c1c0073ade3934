"""The NVIDIA chips with no warpgroups: what ptxas makes of their kernels, and their values where Hopper runs them."""

import re

import pytest

import rockgen
from rockgen.frontends.flags import parse_problem
from rockgen.passes.targets import lookup
from rockgen.program.resources import find_ptxas
from rockgen.verify.harness import run_problem
from rockgen.verify.problems import check_problem
from support import gpu

TARGETS = ("sm_80", "sm_86", "sm_89", "sm_100", "sm_120")
PAGED = "-page_size 16 -dynamic -causal -bottom_right"
# Rows, head dim and flags.
CALLS = {
    "prefill": (2048, 128, "-causal"),
    "paged prefill": (2048, 128, PAGED),
    "fp8 decode": (1, 128, f"{PAGED} -kv_type e4m3 -kv_scale head"),
    "head dim 64": (2048, 64, "-causal -causal_look_back 500 -return_lse"),
    "head dim 256": (2048, 256, "-causal -softcap 50 -dynamic"),
    "decode": (1, 128, "-last_valid_kv_index 2000,40"),
    "packed": (2048, 128, f"{PAGED} -cu_seqlens_q 0,1,2048"),
    "fp8 prefill": (2048, 128, f"{PAGED} -kv_type e4m3"),
    "soft cap": (2048, 128, "-causal -softcap 30 -dynamic"),
    "bias": (2048, 128, "-with-attn-bias"),
    "latent": (1, 576, "-head_dim_v 512 -latent_v -num_heads_kv 1 -page_size 64"),
    "f32": (2048, 64, "-t f32"),
    "paged f32 decode": (1, 128, "-t f32 -page_size 16"),
    "dynamic f32": (2048, 128, "-t f32 -dynamic"),
    "packed keys": (2048, 128, "-causal -cu_seqlens 0,100,2048"),
    "alibi": (2048, 128, "-causal -alibi"),
    "sparse": (2048, 128, "-block_density 0.3"),
}


def problem_of(name, keys=2048):
    rows, depth, flags = CALLS[name]
    sizes = f"-seq_len_q {min(rows, keys)} -seq_len_k {keys} -head_dim_qk {depth} -head_dim_v {depth}"
    return parse_problem(f"-t bf16 -g 2 -num_heads_q 16 -num_heads_kv 4 -transK {sizes} {flags}")


def cases():
    """Each target has one of the first calls in a usual run."""
    for number, arch in enumerate(TARGETS):
        for place, name in enumerate(CALLS):
            yield pytest.param(arch, name, marks=() if place == (2, 0, 1, 3, 5)[number] else pytest.mark.full)


@pytest.mark.parametrize(("arch", "name"), list(cases()))
def test_it_assembles_with_no_spills_and_fits_shared_memory(arch, name):
    if find_ptxas() is None:
        pytest.skip("needs ptxas")
    program, target = rockgen.compile(problem_of(name), arch=arch), lookup(arch)
    for kernel, used in zip(program.kernels, program.report["kernels"], strict=True):
        assert re.search(rf"^\.target {arch}$", kernel.assembly, re.MULTILINE)
        assert (used["spills"], used["scratch_bytes"]) == (0, 0), kernel.name
        assert used["lds_bytes"] <= target.lds_bytes
    assert target.early_launch or not any(launch.overlaps_previous for launch in program.plan.launches)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("arch", "name"),
    [("sm_80", "paged prefill"), ("sm_86", "fp8 decode"), ("sm_89", "fp8 prefill"), ("sm_86", "dynamic f32")],
)
def test_hopper_runs_the_older_chips_ptx(arch, name):
    problem = problem_of(name, keys=304)
    program = rockgen.compile(problem, arch=arch, num_cu=2)
    gpu.require()
    assert check_problem(problem, lambda inputs: run_problem(problem, program, inputs, on_gpu=True)).passed


def test_siblings_take_an_older_chips_code():
    assert [lookup(name).name for name in ("sm_87", "sm_90", "sm_103", "sm_121")] == [
        "sm_80",
        "sm_90a",
        "sm_100",
        "sm_120",
    ]
