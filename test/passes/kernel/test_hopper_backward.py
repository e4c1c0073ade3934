"""The backward pass on the wgmma pipeline: its values on the GPU, and what it takes and leaves."""

import shutil
import subprocess
from functools import partial

import pytest

import rockgen
from rockgen.frontends.flags import parse_problem
from rockgen.runtime.binding import measure
from rockgen.verify.harness import require_same_results, run_problem, scalars_of
from rockgen.verify.problems import check_problem
from support import gpu

PACKED = "-cu_seqlens_q 0,5,5,270,334,400 -cu_seqlens_k 0,130,140,140,390,520"


def problem(flags, depth=128, value_depth=None, rows=400, keys=520):
    sizes = "" if "cu_seqlens" in flags else f"-seq_len_q {rows} -seq_len_k {keys}"
    dims = f"-head_dim_qk {depth} -head_dim_v {value_depth or depth}"
    return parse_problem(f"-backward -transK -num_heads_q 4 -num_heads_kv 2 {sizes} {dims} {flags}")


def takes_warpgroups(program):
    return program.report["attentions"][0]["tiling"].get("warpgroups", False)


def verify(problem, **options):
    program = rockgen.compile(problem, arch=gpu.ARCH, **options)
    assert takes_warpgroups(program)
    gpu.require()

    def run(inputs):
        require_same_results(partial(run_problem, problem, program, inputs), 3 * problem.deterministic)
        return run_problem(problem, program, inputs)

    outcome = check_problem(problem, run)
    assert outcome.passed, outcome.reasons


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["adding", "deterministic"])
@pytest.mark.parametrize(
    ("depths", "flags"),
    [
        ((128, 128), "-t bf16 -g 2 -causal_look_back 260 -prefix_offset=-150,120 -sinks -d_lse -gradients_of sinks"),
        ((64, 64), f"-t bf16 {PACKED} -bottom_right -dropout 0.2"),
        ((72, 40), "-g 3 -last_valid_kv_index 500,0,129 -sliding_window_look_back 203 -softcap 5"),
        ((8, 136), "-with-attn-bias -alibi -causal -gradients_of bias,alibi_slopes"),
        ((128, 192), "-t bf16 -block_density 0.5 -block_size 32,48"),
    ],
)
def test_features_on_few_multiprocessors(depths, flags, form):
    """Each workgroup takes several tiles, so all rings wrap."""
    flags += " -deterministic" * (form == "deterministic")
    verify(problem(flags, *depths), num_cu=2, perf_config="rock:backward:dqApartKeys=1")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("depths", "flags"),
    [((192, 128), "-t bf16 -g 2 -causal"), ((256, 256), f"{PACKED} -causal"), ((136, 208), "-t bf16 -key_ranges")],
)
def test_long_head_dims(depths, flags):
    verify(problem(flags, *depths), num_cu=2)


@pytest.mark.gpu
@pytest.mark.parametrize(("depth", "keys"), [(64, 703), (64, 704), (256, 100)])
def test_few_keys_are_shared_by_workgroups_in_either_form(depth, keys):
    verify(problem("", depth, rows=2100, keys=keys))


def test_a_launch_takes_one_form_by_its_keys():
    program = rockgen.compile(problem("", 64), arch=gpu.ARCH)

    def launched(keys):
        launches = measure(program.plan, scalars_of(problem("", 64, keys=keys))).launches
        steps = zip(program.plan.steps, launches, strict=True)
        return [step.kernel.name.rpartition("backward_")[2] for step, launch in steps if all(launch.grid)]

    assert launched(703) == ["rows", "dkdv", "dq"]
    assert launched(704) == ["rows", "dqdkdv", "dq_round"]


@pytest.mark.parametrize(
    ("flags", "depth", "config", "reason"),
    [
        ("-t f32", 64, "", "must all be f16, or all bf16"),
        ("", 36, "", "multiple of 16 bytes"),
        ("-transV", 64, "", "contiguous"),
        ("", 128, "dkvBlockM=256", "do not fit"),
        ("", 64, "dkvWaves=4", "dkvWaves cannot be chosen"),
    ],
)
def test_a_refusal_has_its_reason(flags, depth, config, reason):
    with pytest.raises(rockgen.RockgenError, match=reason):
        rockgen.compile(problem(flags, depth), arch=gpu.ARCH, perf_config=f"rock:backward:warpgroups=1,{config}")


def test_what_the_pipeline_cannot_take_goes_to_the_cooperative_kernels():
    assert not takes_warpgroups(rockgen.compile(problem("", 12), arch=gpu.ARCH))


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs NVIDIA's ptxas")
@pytest.mark.parametrize(
    "depth", [128, pytest.param(64, marks=pytest.mark.full), pytest.param(256, marks=pytest.mark.full)]
)
def test_ptxas_neither_spills_nor_serialises(depth, tmp_path):
    program = rockgen.compile(problem("-t bf16 -causal", depth), arch=gpu.ARCH)
    assert takes_warpgroups(program)
    (tmp_path / "a.ptx").write_text(program.kernels[0].assembly)
    command = ["ptxas", "-v", "-arch", gpu.ARCH, "a.ptx"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert log.count(" 0 bytes spill stores") == log.count("bytes spill stores") > 0
    assert "Performance Loss" not in log
