"""The cycle model on loops whose cycles can be counted by hand."""

import pytest

from rockgen.emulator import EmulatorError
from rockgen.emulator.assembly import parse_kernel
from rockgen.emulator.cycles import profile_loop
from rockgen.emulator.cycles.chip_timings import TIMINGS
from rockgen.emulator.cycles.issue_costs import Activity
from rockgen.passes.targets import TARGETS
from rockgen.tools.bench_main import main
from support.handwritten import kernel_text

MFMA = "v_mfma_f32_32x32x8_f16 v[0:15], v[16:17], v[18:19], v[0:15]\n"
DEEP_MFMA = "v_mfma_f32_32x32x16_f16 v[0:15], v[16:19], v[20:23], v[0:15]\n"
WMMA = "v_wmma_f32_16x16x16_f16 v[0:7], v[8:15], v[16:23], v[0:7]\n"
ADD, EXP = "v_add_f32_e32 v30, v31, v32\n", "v_exp_f32_e32 v33, v34\n"
PACKED = "v_pk_mul_f32 v[30:31], v[32:33], v[34:35]\n"
READ, LOAD = "ds_read_b128 v[40:43], v1\n", "global_load_dwordx4 v[44:47], v1, s[4:5]\n"
BARRIER, BRANCH = "s_barrier\n", 32


def looped(body, label="top"):
    return f"{label}:\n{body}s_cbranch_scc1 {label}\n"


def profile(text, arch="gfx942", waves=4, **options):
    return profile_loop(parse_kernel(kernel_text(text, arch), None), waves, **options)


@pytest.mark.parametrize(
    ("arch", "step", "cycles"),
    [
        ("gfx942", MFMA + ADD * 7, 32),
        ("gfx942", MFMA + ADD * 9, 40),
        ("gfx942", MFMA + EXP * 2, 36),
        ("gfx942", MFMA + PACKED, 36),
        ("gfx942", MFMA + "s_nop 9\n", 44),
        ("gfx90a", MFMA + ADD * 15, 64),
        ("gfx950", DEEP_MFMA + EXP * 3, 32),
        ("gfx950", DEEP_MFMA + ADD * 7, 36),
        ("gfx950", DEEP_MFMA + READ * 2, 32),
        ("gfx950", DEEP_MFMA + READ * 3, 48),  # Four SIMDs, at 256 bytes a cycle.
        ("gfx942", MFMA + READ * 2, 64),
        ("gfx942", MFMA + LOAD, 64),
        ("gfx942", READ + "s_waitcnt lgkmcnt(0)\n" + MFMA, 92),  # 32 + 50 up to the next turn, and two turns.
        ("gfx942", LOAD + "s_waitcnt vmcnt(0)\n" + MFMA, 392),
    ],
)
def test_what_one_more_step_costs(arch, step, cycles):
    short, long = (profile(looped(step * count), arch) for count in (16, 32))
    assert (long.cycles - short.cycles) / 16 == cycles


def test_a_wmma_hides_nothing_and_a_result_takes_five_cycles():
    chain = "v_add_f32_e32 v30, v30, v32\n" * 100
    assert profile(looped(WMMA + chain), "gfx1100").cycles == pytest.approx(32 + 500 + BRANCH, abs=5)
    crowded = profile(looped(WMMA * 4 + ADD.replace("v30", "v{}").format(40) + chain), "gfx1100", 16, workgroups=2)
    assert crowded.busy == pytest.approx(128 / 229, abs=0.03)


def test_conflicts_slow_the_banks():
    text = looped((MFMA + READ) * 32)
    lines = [step.line for step in parse_kernel(kernel_text(text), None).instructions if "ds_" in step.mnemonic]
    assert profile(text).busy > 0.97
    assert profile(text, conflicts=dict.fromkeys(lines, 8)).busy == pytest.approx(0.5, abs=0.01)


PRODUCTS, REST = MFMA * 16 + BARRIER, "s_nop 15\n" * 7 + BARRIER


def test_waves_in_phase_leave_a_gap_that_a_barrier_for_half_of_them_closes():
    together = profile(looped(PRODUCTS + REST), waves=8)
    assert (together.groups, together.busy) == (1, pytest.approx(0.68, abs=0.02))
    assert next(iter(together.stalls_by_activity)) is Activity.SCALAR
    assert sum(together.stalls.values()) == pytest.approx(together.cycles * (1 - together.busy))
    apart = profile(f"s_cbranch_scc0 top\n{BARRIER}" + looped(PRODUCTS + REST), waves=8)
    assert (apart.groups, apart.busy) == (2, pytest.approx(1, abs=0.02))


def test_loops_with_priorities_of_their_own_belong_to_two_halves():
    def two_loops(priority):
        first, second = looped(PRODUCTS + REST, "one"), looped(REST + PRODUCTS, "two")
        return f"s_cbranch_scc0 other\ns_setprio 0\n{first}s_endpgm\nother:\ns_setprio {priority}\n{second}"

    assert profile(two_loops(1), waves=8).busy > 0.97
    assert profile(two_loops(0), waves=8).groups == 1


def test_a_priority_lets_products_pass_an_older_waves_vector_work():
    def busy(raised):
        return profile(looped(f"s_setprio {raised}\n{MFMA * 16}s_setprio 0\n{ADD * 100}{BARRIER}"), waves=8).busy

    assert busy(0) < 0.6 < 0.68 < busy(1)


def test_a_pass_skips_what_has_no_product_and_no_load():
    def cycles(optional):
        return profile(looped(f"{MFMA}s_cbranch_vccz past\n{optional}past:\n")).cycles

    assert cycles(ADD * 50) == 4 + 2 * BRANCH
    assert cycles(ADD * 50 + LOAD) > 200


def test_the_timeline_shows_one_pass():
    assert profile(looped(MFMA + ADD * 3 + EXP * 2)).timeline(4) == ["M" * 8 + " " * 12, "Mvvv" + "e" * 8 + "s" * 8]


@pytest.mark.parametrize("name", [name for name in TIMINGS if name in TARGETS])
def test_every_matrix_instruction_of_a_chip_has_its_cycles(name):
    for instruction in TARGETS[name].matrix_instructions:
        if instruction.op != "fma":
            mnemonic = "v_" + instruction.op.partition(".")[2].replace(".", "_")
            assert TIMINGS[name].matrix_cycles(mnemonic).busy in (4, 8, 16, 32, 64)


def test_what_it_has_no_figure_for_is_refused():
    with pytest.raises(EmulatorError, match="no figure for v_mfma_f64_16x16x4_f64 on CDNA 3"):
        profile(looped("v_mfma_f64_16x16x4_f64 v[0:7], v[8:9], v[10:11], v[0:7]\n"))


LISTING = f"""
k.co:	file format elf64-amdgpu

Disassembly of section .text:

0000000000001000 <k>:
	s_mov_b32 s0, 0                                            // 000000001000: BE800080

0000000000001004 <again>:
	{MFMA.strip()}// 000000001004: D3CC0000 04022510
	s_cbranch_scc1 again                                       // 00000000100C: BF85FFFD
	s_endpgm                                                   // 000000001010: BF810000
"""


def test_the_command_takes_a_listing(tmp_path, capfd):
    (tmp_path / "k.s").write_text(LISTING)
    assert main(["--cycles", str(tmp_path / "k.s"), "--arch", "gfx942", "--waves", "4"]) == 0
    output = capfd.readouterr().out
    assert "k on gfx942: the loop in lines 10 to 11" in output
    assert "takes 36 cycles. The matrix unit is busy in 88.9% of them." in output


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (LISTING, [], "give --arch and --waves"),
        (LISTING, ["--arch", "sm_90a", "--waves", "4"], "no figures for sm_90a"),
        (LISTING, ["--arch", "gfx942", "--waves", "400"], "a SIMD holds 1 to 16 waves"),
        (LISTING, ["--count"], "--cycles cannot go with --count"),
        (kernel_text(looped(ADD)), [], "no loop with a matrix instruction"),
        (kernel_text(looped(MFMA)), ["--arch", "gfx950"], "is for gfx942, not gfx950"),
        (kernel_text(looped(MFMA)), [], ".max_flat_workgroup_size of kernel sample is missing"),
        (kernel_text(looped(MFMA + "mul r1\n")), ["--waves", "4", "--workgroups", "1"], "no AMDGPU instruction"),
        ("int main() {}", [], "no .amdgcn_target"),
        (
            kernel_text(looped(MFMA)).replace("    .name", "    .max_flat_workgroup_size: 0\n    .name"),
            [],
            "no threads",
        ),
        (LISTING, ["--cycles", ""], "--cycles got an empty value"),
    ],
    ids=range(11),
)
def test_the_command_names_what_is_wrong(tmp_path, capfd, text, options, message):
    (tmp_path / "k.s").write_text(text)
    assert main(["--cycles", str(tmp_path / "k.s"), *options]) == 1
    assert message in capfd.readouterr().err
