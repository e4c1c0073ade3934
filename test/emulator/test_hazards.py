"""Each hazard is found at one less than its distance and not at that distance, on whichever path it lies."""

import pytest

from rockgen.emulator import EmulatorError, SanitizerError, decode
from rockgen.emulator.hazard_rules import rules_of
from rockgen.emulator.targets import TARGETS
from support.handwritten import kernel_text, run

CDNA = ("gfx90a", "gfx942", "gfx950")
EXP, USE = "v_exp_f32_e32 v2, v3", "v_add_f32_e32 v4, v2, v3"
MOVE, TO_SGPR = "v_mov_b32_e32 v2, 0", "v_readfirstlane_b32 s8, v3"
CMP, CMPX = "v_cmp_eq_u32_e32 vcc, 0, v3", "v_cmpx_eq_u32_e32 vcc, 0, v3"
DPP = "v_mov_b32_dpp v4, v2 row_shr:1 row_mask:0xf bank_mask:0xf"
DOT = "v_dot2_f32_f16 v2, v3, v4, v2"
SDWA = "v_add_u32_sdwa v2, v3, v4 dst_sel:WORD_1 dst_unused:UNUSED_PAD"
LOAD, LOAD_OVER_ADDRESS = "global_load_dword v2, v3, s[4:5]", "global_load_dwordx2 v[4:5], v[4:5], off"
S_LOAD, S_LOAD_OVER_ADDRESS = "s_load_dword s8, s[4:5], 0", "s_load_dwordx2 s[6:7], s[6:7], 0"
SET_MODE = "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, 1), 1"


def mfma(shape="16x16x16_f16", d=8, a=2, c="0"):
    results = 4 if shape.startswith("16") else 16
    factors = 1 if shape.endswith("f32") else 8 if shape.endswith("f8f6f4") else 2

    def registers(first, count):
        return f"v[{first}:{first + count - 1}]" if count > 1 else f"v{first}"

    addend = c if isinstance(c, str) else registers(c, results)
    return f"v_mfma_f32_{shape} {registers(d, results)}, {registers(a, factors)}, {registers(a, factors)}, {addend}"


def on_cdna(first, second, *waits):
    return [(arch, first, second, count) for arch, count in zip(CDNA, waits, strict=True) if count is not None]


def after_mfma(shape, xdl_addend, sgemm_addend, result, overwrite):
    first = mfma(shape, d=8, a=0, c=24)
    return [
        *on_cdna(first, mfma(d=40, c=10), *xdl_addend),
        *on_cdna(first, mfma("16x16x4_f32", d=40, c=10), *sgemm_addend),
        *on_cdna(first, mfma(d=40, a=10), *result),
        *on_cdna(first, "v_mov_b32_e32 v2, v11", *result),
        *on_cdna(first, "v_mov_b32_e32 v11, 0", *result),
        *on_cdna(first, "ds_write_b32 v2, v11", *result),
        *on_cdna(first, "v_mov_b32_e32 v25, 0", *overwrite),
    ]


def to_agprs(shape="16x16x16f16", d=0, a="v[2:3]", c=None):
    last = 3 if shape.startswith("16") else 15
    return f"v_mfma_f32_{shape} a[{d}:{d + last}], {a}, v[4:5], " + ("0" if c is None else f"a[{c}:{c + last}]")


TO_A1, FROM_A1 = "v_accvgpr_write_b32 a1, v2", "v_accvgpr_read_b32 v2, a1"
GFX908 = [
    (SET_MODE, SET_MODE, 2),
    ("s_mov_b32 m0, 0", "buffer_load_dword v3, s[8:11], 0 offen lds", 1),
    (TO_SGPR, "global_load_dword v2, v3, s[8:9]", 5),
    (TO_SGPR, "v_readlane_b32 s9, v3, s8", 4),
    (CMP, "v_div_fmas_f32 v2, v3, v4, v5", 4),
    (CMPX, DPP, 5),
    (CMPX, to_agprs(), 4),
    (CMPX, TO_A1, 4),
    (MOVE, DPP, 2),
    (MOVE, to_agprs(), 2),
    (MOVE, TO_A1, 2),
    (DOT, USE, 0),
    ("global_store_dwordx4 v6, v[2:5], s[6:7]", MOVE, 1),
    (TO_A1, to_agprs(d=8, c=0), 1),
    (TO_A1, to_agprs(d=8, a="a[0:1]"), 3),
    (TO_A1, FROM_A1, 3),
    (FROM_A1, "global_store_dword v6, v2, s[6:7]", 2),
    (FROM_A1, "ds_write_b32 v6, v2", 2),
    (to_agprs(), to_agprs(d=8, a="a[0:1]"), 4),
    (to_agprs(), to_agprs(d=8, c=2), 2),
    (to_agprs(), to_agprs(d=8, c=0), 0),
    (to_agprs(), "v_mov_b32_e32 v2, v1", 0),
    (to_agprs(), FROM_A1, 10),
    (to_agprs(), TO_A1, 7),
    (to_agprs(d=16, c=0), TO_A1, 5),
    (to_agprs("32x32x8f16"), FROM_A1, 18),
    (to_agprs("32x32x8f16"), TO_A1, 15),
    (to_agprs("32x32x8f16", d=16, c=0), TO_A1, 13),
    (LOAD, "global_load_dword v3, v6, s[4:5]", 1),
    (LOAD, LOAD_OVER_ADDRESS, 1),
    (LOAD_OVER_ADDRESS, LOAD, 1),
    (S_LOAD, "s_load_dword s4, s[0:1], 0", 1),
    (S_LOAD, S_LOAD_OVER_ADDRESS, 1),
    (S_LOAD_OVER_ADDRESS, S_LOAD, 1),
]
WAIT_STATES = [
    *[("gfx908", *case) for case in GFX908],
    *on_cdna(SET_MODE, SET_MODE, 2, 2, 2),
    *on_cdna("s_mov_b32 m0, 0", "global_load_lds_dword v3, s[4:5]", 1, 1, 1),
    *on_cdna("s_mov_b32 m0, 0", "buffer_load_dword v3, s[8:11], 0 offen lds", 1, 1, 1),
    *on_cdna(TO_SGPR, "global_load_dword v2, v3, s[8:9]", 5, 5, 5),
    *on_cdna(TO_SGPR, "v_readlane_b32 s9, v3, s8", 4, 4, 4),
    *on_cdna(TO_SGPR, "v_mov_b32_e32 v2, s8", 0, 2, 2),
    *on_cdna(TO_SGPR, "s_mov_b32 s9, s8", 0, 0, 0),
    *on_cdna(CMP, "v_div_fmas_f32 v2, v3, v4, v5", 4, 4, 4),
    *on_cdna(CMP, "v_cndmask_b32_e32 v2, v3, v4, vcc", 0, 2, 2),
    *on_cdna(CMPX, DPP, 5, 5, 5),
    *on_cdna(CMPX, mfma(), 4, 4, 4),
    *on_cdna(CMPX, TO_SGPR, 0, 4, 4),
    *on_cdna(CMPX, "v_permlane32_swap_b32 v2, v3", None, None, 4),
    *on_cdna(MOVE, "v_permlane32_swap_b32 v2, v3", None, None, 2),
    *on_cdna(MOVE, DPP, 2, 2, 2),
    *on_cdna(MOVE, "v_readlane_b32 s8, v2, 1", 0, 1, 1),
    *on_cdna(MOVE, mfma(), 2, 2, 2),
    *on_cdna("v_accvgpr_write_b32 a1, 0", mfma(c="a[0:3]"), 2, 2, 2),
    *on_cdna("v_mov_b32_e32 v1, 0", mfma(c="a[0:3]"), 0, 0, 0),
    *on_cdna(DOT, DOT, 0, 0, 0),
    *on_cdna(DOT, "v_dot2_f32_f16 v5, v2, v4, v5", 3, 3, 3),
    *on_cdna(DOT, USE, 3, 3, 3),
    *on_cdna(DOT, mfma(), 3, 3, 3),
    *on_cdna(DOT, mfma(a=6, c=2), 3, 3, 3),
    *on_cdna("global_store_dwordx4 v6, v[2:5], s[6:7]", MOVE, 1, 2, 2),
    *on_cdna("global_store_dwordx2 v6, v[2:3], s[6:7]", MOVE, 0, 0, 0),
    *on_cdna("buffer_store_dwordx3 v[2:4], v6, s[8:11], 0 offen", MOVE, 1, 2, 2),
    *on_cdna("buffer_store_dwordx4 v[2:5], v6, s[8:11], s12 offen", MOVE, 0, 1, 1),
    *on_cdna(EXP, USE, 0, 1, 1),
    *on_cdna(EXP, "v_log_f32_e32 v4, v2", 0, 0, 0),
    *on_cdna(SDWA, USE, 0, 1, 1),
    *on_cdna(SDWA, MOVE, 0, 1, 1),
    *on_cdna("v_fma_f16 v2, v3, v4, v5 op_sel:[0,0,0,1]", "v_add_f16_e32 v4, v2, v3", 0, 1, 1),
    *on_cdna("v_fma_f16 v2, v3, v4, v5 op_sel:[1,0,0,0]", USE, 0, 0, 0),
    *on_cdna(LOAD, "global_load_dword v3, v6, s[4:5]", 1, 1, 1),
    *on_cdna(LOAD, LOAD_OVER_ADDRESS, 1, 1, 1),
    *on_cdna(LOAD_OVER_ADDRESS, LOAD, 1, 1, 1),
    *on_cdna(S_LOAD, "s_load_dword s4, s[0:1], 0", 1, 1, 1),
    *on_cdna(S_LOAD, S_LOAD_OVER_ADDRESS, 1, 1, 1),
    *on_cdna(S_LOAD_OVER_ADDRESS, S_LOAD, 1, 1, 1),
    *on_cdna(mfma(c=8), mfma(c=8), 0, 0, 0),
    *on_cdna(mfma(c=8), mfma("16x16x16_bf16", c=8), 8, 5, 6),
    *after_mfma("16x16x16_f16", (8, 5, 6), (8, 5, 6), (11, 7, 8), (7, 3, 3)),
    *after_mfma("32x32x8_f16", (16, 9, 10), (16, 9, 10), (19, 11, 12), (15, 7, 7)),
    *after_mfma("16x16x4_f32", (8, 0, 0), (8, 8, 8), (11, 10, 10), (7, 0, 0)),
    *after_mfma("32x32x2_f32", (16, 0, 0), (16, 16, 16), (19, 18, 18), (15, 0, 0)),
    *after_mfma("32x32x64_f8f6f4", *[(None, None, count) for count in (18, 18, 20, 15)]),
]

WMMA_11 = (
    "v_wmma_f32_16x16x16_f16 v[16:23], v[0:7], v[8:15], 0",
    "v_wmma_f32_16x16x16_f16 v[24:31], v[0:7], v[16:23], 0",
)
WMMA_12 = (
    "v_wmma_f32_16x16x16_f16 v[16:23], v[0:3], v[4:7], 0",
    "v_wmma_f32_16x16x16_f16 v[24:31], v[20:23], v[4:7], 0",
)
PERMUTE = ("v_cmpx_eq_u32_e32 0, v3", "v_permlanex16_b32 v2, v3, s8, s9")
RELEASE = (MOVE, "s_sendmsg sendmsg(MSG_DEALLOC_VGPRS)")
OTHER, OTHER_EXP = "v_mov_b32_e32 v40, 0\n", "v_exp_f32_e32 v40, v41\n"
PAIR_IS_READ, VCC_IS_READ = "v_mov_b32_e32 v40, s9\n", "v_cndmask_b32_e32 v40, v3, v4, vcc_lo\n"
SALU_WAIT = "s_wait_alu depctr_sa_sdst(0)"
# The first and second instructions, what is too little between them, and what is enough.
RDNA = [
    *[
        (
            "gfx1250",
            f"v_wmma_{form} v[16:23], v[0:7], v[8:15], 0",
            second,
            OTHER * (count - 1) + "s_nop 7",
            OTHER * count,
        )
        for form, slots in (("f32_16x16x64_fp8_fp8", 1), ("f32_16x16x32_bf16", 4), ("i32_16x16x64_iu8", 8))
        for second, count in (
            ("v_wmma_f32_16x16x32_f16 v[24:31], v[16:23], v[8:15], 0", slots + 1),
            ("v_mov_b32_e32 v41, v17", slots),
            (MOVE, slots),
        )
    ],
    ("gfx1250", EXP, USE, "s_nop 7", "v_nop"),
    ("gfx1250", EXP, "v_dual_mov_b32 v4, v6 :: v_dual_mov_b32 v3, v7", "", "v_nop"),
    *[
        (arch, *case)
        for arch, wmma in (("gfx1100", WMMA_11), ("gfx1151", WMMA_11), ("gfx1201", WMMA_12))
        for case in ((*wmma, "s_nop 7", "v_nop"), (*PERMUTE, "v_nop", OTHER), (*RELEASE, "", "s_nop 0"))
    ],
    ("gfx1100", EXP, USE, OTHER * 5 + "s_nop 7", OTHER * 6),
    ("gfx1100", EXP, USE, OTHER_EXP, OTHER_EXP * 2),
    ("gfx1100", EXP, USE, "s_waitcnt_depctr depctr_va_vdst(1)", "s_waitcnt_depctr depctr_va_vdst(0)"),
    ("gfx1100", EXP, USE, "s_waitcnt_depctr 0xffe3", "s_waitcnt_depctr 0xfff"),
    ("gfx1100", EXP, USE, "s_delay_alu instid0(TRANS32_DEP_1)", "buffer_gl0_inv"),
    ("gfx1100", EXP, USE, "", "ds_store_b32 v5, v6"),
    ("gfx1201", PAIR_IS_READ + "s_mov_b32 s8, 0", "s_mov_b32 s10, s8", "s_wait_alu depctr_va_sdst(0)", SALU_WAIT),
    ("gfx1201", PAIR_IS_READ + "s_mov_b32 s8, 0", "v_mov_b32_e32 v2, s8", OTHER * 9, "s_load_b32 s12, s[0:1], 0"),
    ("gfx1201", PAIR_IS_READ + TO_SGPR, "v_mov_b32_e32 v2, s8", SALU_WAIT, "s_wait_alu 0xf1ff"),
    ("gfx1201", PAIR_IS_READ + TO_SGPR, "v_mov_b32_e32 v2, s8", "", "s_mov_b32 s10, s9"),
    ("gfx1201", VCC_IS_READ + "s_mov_b32 vcc_lo, 0", VCC_IS_READ, "s_wait_alu depctr_va_vcc(0)", SALU_WAIT),
    ("gfx1201", VCC_IS_READ + "v_cmp_eq_u32_e32 vcc_lo, 0, v3", VCC_IS_READ, SALU_WAIT, "s_wait_alu depctr_va_vcc(0)"),
]


def hazards(arch, *lines):
    return decode(kernel_text("\n".join(["s_nop 15", *lines]), arch)).hazards


def nops(count):
    return "s_nop 15\n" * (count // 16) + (f"s_nop {count % 16 - 1}" if count % 16 else "")


@pytest.mark.parametrize(("arch", "first", "second", "count"), WAIT_STATES)
def test_wait_states(arch, first, second, count):
    assert hazards(arch, first, nops(count), second) == []
    if count:
        (found,) = hazards(arch, first, nops(count - 1), second)
        assert found.startswith(f"`{second}`")
        assert f": 1 wait state missing after `{first}`" in found or "MEM instruction missing" in found


@pytest.mark.parametrize(("arch", "first", "second", "too_little", "enough"), RDNA)
def test_rdna(arch, first, second, too_little, enough):
    assert hazards(arch, first, enough, second) == []
    (found,) = hazards(arch, first, too_little, second)
    assert found.startswith(f"`{second.strip()}`")


@pytest.mark.parametrize("arch", ["gfx908", *CDNA, "gfx1100", "gfx1151", "gfx1201", "gfx1250"])
def test_every_rule_has_a_case_above(arch):
    bodies = [(first, second) for chip, first, second, *_ in WAIT_STATES + RDNA if chip == arch]
    found = {message.partition(" must lie between ")[2] for body in bodies for message in hazards(arch, *body)}
    assert found == {f"{rule.first} and {rule.second}" for rule in rules_of(TARGETS[arch])}


def test_every_target_but_rdna2_has_rules():
    assert {target.family for target in TARGETS.values() if not rules_of(target)} == {"gfx103"}


def test_the_message_names_both_instructions_and_what_is_missing():
    body = f"{mfma(d=2, a=8)}\ns_nop 1\ns_mov_b32 s8, 0"
    with pytest.raises(SanitizerError) as error:
        run(body)
    assert str(error.value) == (
        "sample: `global_store_dword v1, v2, s[6:7]` (line 9): hazard: 4 wait states missing after "
        "`v_mfma_f32_16x16x16_f16 v[2:5], v[8:9], v[8:9], 0` (line 6); "
        "7 must lie between 4-pass XDL MFMA's write and VALU or memory access"
    )
    run(body, sanitize=False)


READ_RESULT = "v_mov_b32_e32 v2, v8"


@pytest.mark.parametrize(
    ("lines", "missing"),
    [
        ((mfma(), "s_cbranch_scc1 .Ljoin", "s_nop 15", ".Ljoin:", READ_RESULT), 6),
        ((mfma(), "s_cbranch_scc1 .Lend", "s_nop 1", READ_RESULT, ".Lend:"), 4),
        ((mfma(), "s_cbranch_scc1 .La", "s_nop 2", "s_branch .Lb", ".La:", "s_nop 0", ".Lb:", READ_RESULT), 5),
        ((".Lloop:", READ_RESULT, "s_nop 15", mfma(), "s_nop 2", "s_cbranch_scc1 .Lloop"), 3),
        ((mfma(), "s_branch .Lend", READ_RESULT, ".Lend:"), 0),
        ((mfma(), "s_nop 0", "s_endpgm", READ_RESULT), 0),
        ((mfma(), mfma(d=10), mfma(d=10, c=10)), 0),
    ],
    ids=["taken", "not taken", "shorter arm", "back edge", "jumped over", "unreachable", "overwritten by an MFMA"],
)
def test_paths(lines, missing):
    found = hazards("gfx942", *lines)
    assert len(found) == bool(missing)
    assert all(f": {missing} wait states missing" in message for message in found)


def test_an_sgpr_needs_a_wait_only_once_the_valu_has_read_its_pair():
    body = ("s_mov_b32 s8, 0", "s_mov_b32 s10, s8", PAIR_IS_READ)
    assert hazards("gfx1201", *body) == []
    assert len(hazards("gfx1201", ".Lloop:", *body, "s_cbranch_scc1 .Lloop")) == 1


def test_a_far_branch_keeps_its_wait():
    jump = ("s_getpc_b64 s[10:11]", SALU_WAIT, ".Lpost_getpc0:", "s_add_co_u32 s10, s10, (.Lfar-.Lpost_getpc0)&1")
    lines = (PAIR_IS_READ, "s_mov_b32 s8, 0", *jump, "s_setpc_b64 s[10:11]", ".Lfar:", "s_mov_b32 s12, s8")
    assert hazards("gfx1201", *lines) == []


def test_a_clause_may_overwrite_its_addresses_where_nothing_is_replayed():
    text = kernel_text(f"{LOAD}\n{LOAD_OVER_ADDRESS}")
    assert decode(text).hazards
    assert not decode(text.replace("gfx942", "gfx942:sramecc+:xnack-")).hazards


def test_a_malformed_count_is_an_error():
    with pytest.raises(EmulatorError, match=r"`s_nop x` \(line 6\): 'x' is not an integer"):
        run("s_nop x")


@pytest.mark.parametrize(
    ("instruction", "affected", "others"),
    [
        ("v_dual_mul_f32 v2, v4, v5 :: v_dual_add_f32 v3, v6, v8", "gfx1100 gfx1101 gfx1151", "gfx1201"),
        ("v_dual_mul_f32 v2, v4, v5 :: v_dual_add_f32 v3, v9, v7", "gfx1100", "gfx1200"),
        ("v_dual_mov_b32 v2, v5 :: v_dual_mov_b32 v3, v7", "gfx1100", ""),
        ("v_dual_fmamk_f32 v2, v4, 0x40400000, v5 :: v_dual_mul_f32 v3, v5, v7", "gfx1100", ""),
        ("v_dual_fmaak_f32 v2, v4, v5, 0x40400000 :: v_dual_mul_f32 v3, v5, v7", "gfx1100", ""),
        ("v_dual_mul_f32 v2, v4, v5 :: v_dual_add_f32 v3, v7, v6", "", "gfx1100"),
        ("v_dual_mov_b32 v2, s4 :: v_dual_add_f32 v3, v6, v8", "", "gfx1100"),
        ("v_pk_fma_f32 v[2:3], v[4:5], v[6:7], v[8:9] op_sel:[0,1,0]", "gfx950", "gfx90a gfx942"),
        ("v_pk_mul_f32 v[2:3], v[4:5], v[6:7] op_sel:[0,1]", "gfx950", "gfx942"),
        ("v_pk_fma_f32 v[2:3], v[4:5], v[6:7], v[8:9] op_sel:[1,0,0] op_sel_hi:[0,1,0]", "", "gfx950"),
        ("v_pk_fma_f16 v2, v4, v6, v8 op_sel:[0,1,0]", "", "gfx950"),
        ("v_lshlrev_b64 v[2:3], v63, v[4:5]", "gfx90a", "gfx942"),
        ("v_lshlrev_b64 v[2:3], v7, v[4:5]", "", "gfx90a"),
        ("v_mad_u64_u32 v[2:3], null, v3, v4, 0", "gfx1100 gfx1101", "gfx1151 gfx1201"),
        ("v_mad_u64_u32 v[2:3], null, v5, v4, 0", "", "gfx1100"),
    ],
)
def test_errata(instruction, affected, others):
    for arch in affected.split():
        with pytest.raises(SanitizerError, match=rf"\(line 6\): erratum: {arch} "):
            run(instruction, arch)
        run(instruction, arch, hazards=False)
    for arch in others.split():
        run(instruction, arch)
