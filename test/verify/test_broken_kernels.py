"""Kernels broken on purpose must not get through -pv."""

import re
from dataclasses import replace
from functools import partial

import pytest

import rockgen
from rockgen import driver
from rockgen.emulator import SanitizerError, decode
from rockgen.frontends.flags import parse_problem
from rockgen.verify.harness import run_problem, run_program
from rockgen.verify.problems import check_problem

SIZES = "-seq_len_k 700 -head_dim_qk 64 -head_dim_v 64 -transK"
PREFILL = parse_problem(f"{SIZES} -seq_len_q 128 -seq_len_k 256 -split_kv 1")


def with_assembly(program, edit):
    steps = [
        replace(step, kernel=replace(step.kernel, assembly=edit(step.kernel.assembly))) for step in program.plan.steps
    ]
    assert steps != list(program.plan.steps)
    return rockgen.Program(replace(program.plan, steps=tuple(steps)))


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize(
    ("masks", "attribute"),
    [
        ("-last_valid_kv_index 650 -sliding_window_look_back 600", "slidingWindowLookBack"),
        ("-prefix_offset 650 -causal_look_back 600", "causalLookBack"),
    ],
)
def test_one_key_too_many(dtype, masks, attribute):
    problem = parse_problem(f"-t {dtype} {SIZES} -seq_len_q 1 {masks}")
    right = driver.emit(problem, "rock", arch="gfx942")
    wrong = right.replace(f"{attribute} = 600", f"{attribute} = 601")
    assert wrong != right
    outcome = check_problem(problem, partial(run_program, rockgen.compile(wrong, arch="gfx942")))
    assert not outcome.passed


@pytest.mark.parametrize(
    ("dropped", "finding"),
    [(r"s_barrier", "race|unwritten"), (r"s_waitcnt vmcnt\(\d+\)", "wait"), (r"s_waitcnt lgkmcnt\([1-9]\d*\)", "wait")],
)
def test_missing_synchronisation(dropped, finding):
    edit = partial(re.sub, rf"(?m)^\s*{dropped}$", "\ts_nop 0")
    broken = with_assembly(rockgen.compile(PREFILL, arch="gfx942"), edit)
    with pytest.raises(rockgen.RockgenError, match=finding):
        check_problem(PREFILL, partial(run_program, broken))


def test_a_missing_store():
    edit = partial(re.sub, r"(?m)^\s*(buffer|global)_store_.*$", "\ts_nop 0", count=1)
    outcome = check_problem(PREFILL, partial(run_program, with_assembly(rockgen.compile(PREFILL, arch="gfx942"), edit)))
    assert "NaN or never written" in outcome.reasons[0]


# In the MFMA's own block: an s_nop at the top of a loop may be needless.
NOP_AFTER_MFMA = r"(\tv_mfma.*\n(?:\t.*\n){0,6}?)\ts_nop [1-9]"


def without_first(wait):
    return partial(re.sub, wait + ".*", r"\1", count=1)


@pytest.mark.parametrize(
    ("arch", "wait"),
    [
        *[(arch, NOP_AFTER_MFMA) for arch in ("gfx90a", "gfx942", "gfx950")],
        ("gfx1100", r"()\ts_waitcnt_depctr"),
        ("gfx1201", r"()\ts_wait_alu"),
    ],
)
def test_one_missing_hazard_wait(arch, wait):
    broken = with_assembly(rockgen.compile(PREFILL, arch=arch), without_first(wait))
    with pytest.raises(SanitizerError, match=r"\(line \d+\): hazard: .* missing after `.*` \(line \d+\)"):
        check_problem(PREFILL, partial(run_program, broken))


def test_a_missing_s_nop_in_a_serving_kernel():
    problem = parse_problem("-dynamic -seq_len_q 2 -seq_len_k 96 -head_dim_qk 32 -head_dim_v 32")
    broken = with_assembly(driver.compile(problem, arch="gfx942"), without_first(NOP_AFTER_MFMA))
    with pytest.raises(SanitizerError, match="hazard"):
        check_problem(problem, partial(run_problem, problem, broken))


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950"])
@pytest.mark.parametrize(
    "problem", [PREFILL, parse_problem(f"-t bf16 {SIZES} -seq_len_q 1")], ids=["prefill", "decode"]
)
def test_every_s_nop_is_missed(problem, arch, monkeypatch, empty_cache):
    """But for those that LLVM puts after packed math and empty inline assembly, taking them for op_sel writes."""
    monkeypatch.setattr("rockgen.passes.codegen.pad_shorter_paths", str)  # It also pads where no wait is due.
    kernels = rockgen.compile(problem, arch=arch).kernels
    (assembly,) = {kernel.assembly for kernel in kernels}
    assert not any(decode(assembly, kernel.name).hazards for kernel in kernels)
    stripped = re.sub(r"\ts_nop .*", "", assembly)
    found = [message for kernel in kernels for message in decode(stripped, kernel.name).hazards]
    reported = {int(re.search(r"line (\d+)", message)[1]) for message in found}
    lines = [(number, line.strip()) for number, line in enumerate(assembly.split("\n"), 1)]
    code = [(number, line) for number, line in lines if re.match(r"[a-z]+_|;;#ASM", line)]
    needed = {
        number
        for (_, before), (_, line), (number, after) in zip(code, code[1:], code[2:], strict=False)
        if line.startswith("s_nop") and not after.startswith(("s_nop", ";;#ASM"))
        if not (line == "s_nop 0" and before.startswith(("v_pk_", "v_fma_mix", ";;#ASM")))
    }
    assert needed
    assert needed <= reported


@pytest.mark.parametrize(
    ("arch", "instruction"),
    [
        ("gfx1100", "v_dual_mul_f32 v10, v4, v5 :: v_dual_mul_f32 v11, v6, v8"),
        ("gfx950", "v_pk_fma_f32 v[10:11], v[2:3], v[4:5], v[6:7] op_sel:[0,1,0]"),
    ],
)
def test_an_erratum_put_in(arch, instruction):
    program = rockgen.compile(PREFILL, arch=arch)
    broken = with_assembly(program, partial(re.sub, r"(?m)^rock_attention:.*", rf"\g<0>\n\t{instruction}"))
    with pytest.raises(SanitizerError, match=rf"`{re.escape(instruction)}` \(line \d+\): erratum: {arch} can read"):
        check_problem(PREFILL, partial(run_program, broken))
    # A plain call runs it, as it must a program that an earlier release saved.
    assert check_problem(PREFILL, lambda inputs: [broken(*inputs)]).passed


def test_a_buffer_descriptor_with_a_stale_base():
    """LLVM can lose the base of a descriptor that it spills (ROCm/FlyDSL#1087)."""
    edit = partial(
        re.sub, r"(?m)^\s*buffer_load_.* s\[(\d+):\d+\].*", r"\tv_readlane_b32 s\1, v0, 63\n\ts_nop 4\n\g<0>"
    )
    program = with_assembly(rockgen.compile(PREFILL, arch="gfx942"), edit)
    with pytest.raises(SanitizerError, match="outside"):
        check_problem(PREFILL, partial(run_program, program))
