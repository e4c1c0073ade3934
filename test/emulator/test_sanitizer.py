"""Each kind of fault is found and named, in Triton's kernels broken on purpose and in small ones."""

import re

import numpy as np
import pytest

from rockgen.emulator import SanitizerError
from support.handwritten import run
from support.triton_runs import run_attention

pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
ARCHS = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]
PLACE = r"`.+` \(line \d+\), workgroup \(\d, \d, 0\), wave \d, lane \d+: "


def broken(arch, pattern, replacement="", **options):
    def edit(assembly):
        changed, count = re.subn(pattern, replacement, assembly)
        assert count
        return changed

    return run_attention(arch, "f16", edit=edit, warps=2, stages=2, **options)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    ("pattern", "replacement", "finding"),
    [
        (r"\ts_barrier.*", "", "LDS race"),
        (
            r"vmcnt\(\d+\)|(?<=s_wait_loadcnt )\w+",
            lambda m: "vmcnt(63)" if "(" in m[0] else "63",
            "before its load `buffer",
        ),
        (r"\t(s_waitcnt lgkmcnt\([1-9]\d*\)|s_wait_dscnt 0x[1-9a-f].*)", "", "before its load `ds_"),
        (r"\tds_(write|store).*", "", "which nothing has written"),
        (r"(\tds_(read|load)_b\d+ [^ ]+ v\d+).*", r"\1 offset:65000", "outside the workgroup's"),
        (r"(\tbuffer_load_\w+ v\[.* offen).*", r"\1 offset:8000000", "outside every argument"),
    ],
    ids=["barrier", "load wait", "LDS wait", "LDS write", "LDS address", "global address"],
)
def test_broken_attention(arch, pattern, replacement, finding):
    with pytest.raises(SanitizerError, match=PLACE + ".*" + finding):
        broken(arch, pattern, replacement)


def test_without_the_sanitizer_races_pass_but_wild_addresses_do_not():
    run("ds_write_b32 v0, v0\nds_read_b32 v2, v1", waves=2, sanitize=False)
    with pytest.raises(SanitizerError, match="outside every argument"):
        run("v_mov_b32 v2, 0\nv_mov_b32 v3, 0\nglobal_load_dword v2, v[2:3], off", sanitize=False)


WRITE, READ = "ds_write_b32 v1, v0\n", "v_xor_b32 v3, 0x100, v1\nds_read_b32 v2, v3\n"
WAIT, BARRIER = "s_waitcnt lgkmcnt(0)\n", "s_barrier\n"
SECOND_WAVE_SKIPS = "v_readfirstlane_b32 s8, v0\ns_cmp_lg_u32 s8, 0\ns_cbranch_scc1 .Lskip\n"
DIRECT = "s_nop 0\nv_readfirstlane_b32 s8, v1\ns_mov_b32 m0, s8\ns_nop 0\nglobal_load_lds_dword v1, s[4:5]\n"
LOAD = "global_load_dword v2, v1, s[4:5]\n"


@pytest.mark.parametrize(
    ("body", "finding"),
    [
        (WRITE + WAIT + READ, "wave 0, lane 0: LDS race: reads byte 256, which wave 1 writes in `ds_write_b32 v1, v0`"),
        (WRITE + BARRIER + WAIT + READ, "LDS race: reads"),
        (WRITE + SECOND_WAVE_SKIPS + WAIT + ".Lskip:\n" + BARRIER + READ, "wave 0, lane 0: LDS race: reads"),
        (WRITE + WAIT + BARRIER + READ + WAIT + WRITE, "LDS race: writes byte 0, which wave 1 reads"),
        (WRITE + WAIT + BARRIER + READ + BARRIER + WRITE, "LDS race: writes byte 0, which wave 1 reads"),
        (WRITE + "v_xor_b32 v3, 0x100, v1\nds_write_b8 v3, v0 offset:3", "writes byte 259, which wave 1 writes"),
        ("v_and_b32 v3, 0xff, v1\nds_write_b32 v3, v0", "another wave writes a different value"),
        ("ds_write_b16 v1, v0\nds_read_b32 v2, v1", "reads LDS byte 2, which nothing has written"),
        ("ds_write_b32 v1, v0 offset:3588", "wave 1, lane 63: writes 4 bytes at LDS address 4096"),
        (DIRECT + "ds_read_b32 v2, v1", "touches LDS byte 0 before its load `global_load_lds"),
        (DIRECT + BARRIER + "s_waitcnt vmcnt(0)\n" + READ, "LDS race: reads"),
        (LOAD + "v_mov_b32 v2, 0", "overwrites a register before its load"),
        (LOAD + "global_load_dword v3, v1, s[4:5]\ns_waitcnt vmcnt(2)", "reads a register before its load"),
        (LOAD + WAIT, "reads a register before its load"),
        (LOAD + WRITE + "ds_read_b32 v2, v1", "overwrites a register"),
        (
            "s_load_dword s8, s[4:5], 0\ns_load_dword s9, s[4:5], 4\ns_waitcnt lgkmcnt(1)\nv_mov_b32 v2, s8",
            "reads a reg",
        ),
        ("global_store_dword v1, v0, s[4:5] offset:8", "writes 4 bytes at byte 8 of read-only argument in"),
        ("global_store_dword v1, v0, s[6:7] offset:4", "wave 1, lane 63: writes 4 bytes .* byte 512 of out, which has"),
        ("scratch_load_dword v2, off, off", "outside the lane's scratch"),
        (SECOND_WAVE_SKIPS + BARRIER + ".Lskip:", "wave 0: barrier divergence"),
        (SECOND_WAVE_SKIPS + ".Lspin:\ns_branch .Lspin\n.Lskip:", "endless loop: no path"),
        ("s_cmp_eq_u32 0, 0\n.Lspin:\ns_cbranch_scc1 .Lspin", "more than 1000 instructions"),
        ("s_trap 2", "traps"),
    ],
)
def test_finding(body, finding):
    with pytest.raises(SanitizerError, match=finding):
        run(body, waves=2, max_instructions=1000)


def test_a_fault_names_the_one_workgroup_that_has_it():
    body = WRITE + WAIT + "s_cmp_eq_u32 s2, 200\ns_cbranch_scc1 .Lskip\n" + BARRIER + ".Lskip:\n" + READ + WAIT
    with pytest.raises(SanitizerError, match=r"workgroup \(200, 0, 0\), wave 0, lane 0: LDS race"):
        run(body, waves=2, groups=300)


@pytest.mark.parametrize(
    ("body", "flip"),
    [
        (WRITE + WAIT + BARRIER + READ + WAIT, 64),
        (WRITE + "ds_read_b32 v2, v1\n" + WRITE + "s_waitcnt lgkmcnt(1)", 0),
        (DIRECT + "s_waitcnt vmcnt(0)\n" + BARRIER + READ + WAIT, 64),
        (LOAD + LOAD + "global_store_dword v1, v0, s[6:7]\ns_waitcnt vmcnt(1)", 0),
        (
            WRITE + WAIT + SECOND_WAVE_SKIPS + BARRIER + "s_branch .Lon\n.Lskip:\n" + BARRIER + ".Lon:\n" + READ + WAIT,
            64,
        ),
    ],
    ids=["barrier", "own wave in order", "direct load", "counted store", "two barrier instructions"],
)
def test_sound_code_passes(body, flip):
    np.testing.assert_array_equal(run(body, waves=2)[0], np.arange(128) ^ flip)


@pytest.mark.parametrize("access", [BARRIER + READ, "ds_read_b32 v2, v1\n"], ids=["other wave", "own wave"])
def test_workgroups_that_rejoin_keep_their_own_waits(access):
    waits_early = "s_cmp_lg_u32 s2, 0\ns_cbranch_scc1 .Ljoin\ns_waitcnt vmcnt(0)\n.Ljoin:\n"
    reads_if = DIRECT + waits_early + "s_cmp_lg_u32 s2, {}\ns_cbranch_scc1 .Lend\n" + access + WAIT + ".Lend:"
    assert run(reads_if.format(0), waves=2, groups=2)[1].instructions["lds"] == 2
    with pytest.raises(SanitizerError, match=r"workgroup \(1, 0, 0\)"):
        run(reads_if.format(1), waves=2, groups=2)


def test_a_full_counter_waits_for_the_oldest_load():
    first, younger = "global_load_dword v2, v1, s[4:5]\n", "global_load_dword v3, v1, s[4:5]\n"
    np.testing.assert_array_equal(run(first + younger * 63)[0], np.arange(64))
    with pytest.raises(SanitizerError, match="reads a register before its load"):
        run(first + younger * 62)


def test_stores_do_not_count_as_loads_on_rdna():
    body = "global_load_b32 v2, v1, s[4:5]\nglobal_store_b32 v1, v0, s[6:7]\ns_waitcnt vmcnt(1)"
    with pytest.raises(SanitizerError, match="reads a register before its load"):
        run(body, "gfx1100")


def test_the_halves_of_a_split_barrier():
    write, read = "ds_store_b32 v1, v0\n", "v_xor_b32 v3, 0x80, v1\nds_load_b32 v2, v3\ns_wait_dscnt 0x0\n"
    wait, signal, barrier = "s_wait_dscnt 0x0\n", "s_barrier_signal -1\n", "s_barrier_wait -1\n"
    np.testing.assert_array_equal(
        run(write + wait + signal + barrier + read, "gfx1201", waves=2)[0], np.arange(64) ^ 32
    )
    for body, finding in (
        (write + signal + wait + barrier + read, "LDS race"),
        (signal + write + wait + barrier + read, "LDS race"),
        (write + wait + signal + read + barrier, "LDS race"),
        (barrier, "deadlock"),
    ):
        with pytest.raises(SanitizerError, match=finding):
            run(body, "gfx1201", waves=2)


def test_wmma_operands_must_be_repeated_on_rdna3():
    with pytest.raises(SanitizerError, match="lane 16: lanes 16 to 31 of a WMMA operand"):
        run("v_wmma_f32_16x16x16_f16 v[16:23], v[0:7], v[8:15], 0", "gfx1100")
