"""Cases from the ISA manuals that Triton's kernels do not reach."""

import numpy as np
import pytest

from rockgen.emulator import SanitizerError, decode
from support.handwritten import kernel_text, run

LANE = np.arange(64)
AB = "v_mov_b32 v3, 0x11228384\nv_mov_b32 v4, 0x55667788\n"
HALVES = "v_mov_b32 v3, 0x40003c00\nv_mov_b32 v4, 0x44004200\n"  # (1, 2) and (3, 4)
STAGGERED = "v_and_b32 v3, 16, v0\nv_lshlrev_b32 v3, 2, v3\nv_lshl_add_u32 v3, v0, 4, v3"
WATERFALL = """
    v_lshrrev_b32 v3, 3, v0
    s_mov_b32 s9, exec_lo
.Lnext:
    v_readfirstlane_b32 s8, v3
    v_cmpx_eq_u32_e32 s8, v3
    v_mov_b32 v2, s8
    s_and_not1_wrexec_b32 s9, s9
    s_cbranch_execnz .Lnext
    s_mov_b32 exec_lo, -1"""
OLD = "v_mov_b32 v2, 99\n"


def f32(value):
    return np.float32(value).view(np.uint32)


@pytest.mark.parametrize(
    ("arch", "body", "expected"),
    [
        ("gfx942", "s_nop 0", 0x7FFF7FFF),
        (
            "gfx942",
            "s_load_dwordx2 s[8:9], s[0:1], 0x10\ns_waitcnt lgkmcnt(0)\nv_mov_b32 v2, s8\nv_add_u32 v2, s9, v2",
            65,
        ),
        ("gfx942", AB + "v_perm_b32 v2, v3, v4, 0x0d0c0a01", 0xFF00FF77),
        ("gfx942", AB + "v_alignbit_b32 v2, v3, v4, 0", 0x55667788),
        (
            "gfx942",
            AB + "v_add_u32_sdwa v2, sext(v3), v4 dst_sel:WORD_1 dst_unused:UNUSED_PAD src0_sel:BYTE_0",
            0x770C0000,
        ),
        ("gfx942", AB + "v_sad_u8 v2, v3, v4, 1", 1 + 0x44 + 0x44 + 0xC + 4),
        ("gfx942", AB + "v_sub_u32_e64 v2, v3, v4 clamp", 0),
        ("gfx942", AB + "v_dot4_i32_i8 v2, v3, v4, 1\ns_nop 2", 1 + 17 * 85 + 34 * 102 - 125 * 119 + 124 * 120),
        ("gfx950", AB + "v_bitop3_b32 v2, v3, v4, v0 bitop3:0x30", 0x11228384 & ~0x55667788),
        ("gfx942", HALVES + "v_dot2_f32_f16 v2, v3, v4, 0.5\ns_nop 2", f32(11.5)),
        ("gfx942", HALVES + "v_pk_add_f16 v2, v3, v4 op_sel:[1,0] op_sel_hi:[0,1] neg_hi:[1,0]", 0x42004500),
        ("gfx942", HALVES + "v_fma_mix_f32 v2, v3, -v4, 1.0 op_sel:[1,0,0] op_sel_hi:[1,1,0]", f32(-5)),
        ("gfx1250", "v_fma_mix_f32_bf16 v2, 2.0, 4.0, 1.0 op_sel:[0,1,0] op_sel_hi:[0,1,0]", f32(9)),
        ("gfx1250", "v_fma_mix_f32_bf16 v2, 2.0, 4.0, 1.0 op_sel_hi:[0,1,0]", f32(1)),
        ("gfx942", HALVES + "v_add_f16_e32 v2, v3, v4", 0x4400),
        ("gfx1100", HALVES + OLD + "v_add_f16_e32 v2.h, v3.h, v4.l", 0x45000063),
        ("gfx942", "v_mul_f32_e64 v2, -4.0, -0.5 div:2", f32(1)),
        ("gfx942", "v_add_f32_e64 v2, 4.0, 1.0 clamp", f32(1)),
        ("gfx942", "v_exp_f32_e32 v2, 0xc2fe0000", 0),
        ("gfx942", "v_mbcnt_lo_u32_b32 v2, -1, 0\nv_mbcnt_hi_u32_b32 v2, -1, v2", LANE),
        (
            "gfx942",
            OLD + "s_nop 1\nv_mov_b32_dpp v2, v0 row_shr:2 row_mask:0xf bank_mask:0xf",
            np.where(LANE % 16 < 2, 99, LANE - 2),
        ),
        (
            "gfx942",
            OLD + "s_nop 1\nv_mov_b32_dpp v2, v0 row_shl:1 row_mask:0x1 bank_mask:0xf bound_ctrl:1",
            [*range(1, 16), 0, *[99] * 48],
        ),
        ("gfx942", "ds_swizzle_b32 v2, v0 offset:swizzle(SWAP,16)\ns_waitcnt lgkmcnt(0)", LANE ^ 16),
        (
            "gfx942",
            'ds_swizzle_b32 v2, v0 offset:swizzle(BITMASK_PERM,"01pip")\ns_waitcnt lgkmcnt(0)',
            (LANE & 39 | 8) ^ 2,
        ),
        ("gfx942", "ds_permute_b32 v2, v1, v0 offset:4\ns_waitcnt lgkmcnt(0)", (LANE - 1) % 64),
        (
            "gfx950",
            "v_add_u32 v3, 64, v0\nv_mov_b32 v2, v0\ns_nop 1\nv_permlane16_swap_b32 v2, v3",
            np.where(LANE & 16, LANE + 48, LANE),
        ),
        (
            "gfx942",
            "v_writelane_b32 v3, 7, 40\ns_nop 0\nv_readlane_b32 s8, v3, 40\ns_nop 1\nv_accvgpr_write_b32 a1, s8\n"
            "v_accvgpr_read_b32 v2, a1",
            7,
        ),
        ("gfx1100", HALVES + "v_mov_b32 v2, 0\nv_dual_mov_b32 v3, 0 :: v_dual_dot2acc_f32_f16 v2, v3, v4", f32(11)),
        ("gfx1100", WATERFALL, LANE[:32] // 8),
        ("gfx1201", OLD + "v_dual_mov_b32 v0, v2 :: v_dual_mov_b32 v2, v0", LANE[:32]),
        ("gfx1100", OLD + "v_cmpx_gt_u32_e32 5, v0\nv_mov_b32 v2, 1\ns_mov_b32 exec_lo, -1", [1] * 5 + [99] * 27),
        (
            "gfx942",
            "s_getpc_b64 s[8:9]\n.Lpost_getpc0:\ns_add_u32 s8, s8, (.Lfar-.Lpost_getpc0)&4294967295\n"
            "s_addc_u32 s9, s9, (.Lfar-.Lpost_getpc0)>>32\ns_setpc_b64 s[8:9]\ns_trap 2\n.Lfar:\n" + OLD,
            99,
        ),
    ],
)
def test_value(arch, body, expected):
    np.testing.assert_array_equal(run(body, arch)[0], expected)


@pytest.mark.parametrize(("arch", "expected"), [("gfx90a", 0), ("gfx942", f32(4 * 2.0**-24))])
def test_only_gfx90a_flushes_denormal_matrix_operands(arch, expected):
    name = "v_mfma_f32_16x16x16" + ("f16" if arch == "gfx90a" else "_f16")
    body = "v_mov_b32 v8, 1\nv_mov_b32 v9, 0\nv_mov_b32 v10, 0x3c00\nv_mov_b32 v11, 0\ns_nop 1\n"
    body += f"{name} v[2:5], v[8:9], v[10:11], 0\ns_nop 10"
    np.testing.assert_array_equal(run(body, arch)[0], expected)


def buffer_load(records, soffset, flags=0x27000):
    """Adds the two dwords at 8 * lane + 4."""
    return run(f"""
        s_mov_b64 s[8:9], s[4:5]
        s_mov_b32 s10, {records}
        s_mov_b32 s11, {flags}
        v_lshlrev_b32 v3, 3, v0
        buffer_load_dwordx2 v[2:3], v3, s[8:11], {soffset} offen offset:4
        s_waitcnt vmcnt(0)
        v_add_u32 v2, v2, v3""")


@pytest.mark.parametrize(("records", "soffset"), [(0, 0), (24, 0), (27, 0), (28, 0), (24, 8), (24, 64), (4096, 8)])
def test_buffer_range_is_checked_per_dword(records, soffset):
    out, counters = buffer_load(records, soffset)
    words = 2 * LANE[:, None] + [1, 2] + soffset // 4
    inside = 4 * words + 4 <= records
    np.testing.assert_array_equal(out, (words * inside).sum(axis=1))
    assert counters.bytes_read == counters.load_widths.get("in", {8: 0})[8] == 4 * inside.sum()


def test_a_descriptor_with_no_format_is_refused():
    with pytest.raises(SanitizerError, match="not that of a raw buffer"):
        buffer_load(64, 0, flags=0)


@pytest.mark.parametrize(
    ("arch", "instruction", "address", "extra_cycles"),
    [
        ("gfx942", "ds_read_b32 v4, v3", "v_mov_b32 v3, 0", 0),
        ("gfx942", "ds_read_b32 v4, v3", "v_lshlrev_b32 v3, 2, v0", 0),
        ("gfx942", "ds_read_b32 v4, v3", "v_lshlrev_b32 v3, 7, v0", 2 * 31),
        ("gfx950", "ds_read_b32 v4, v3", "v_lshlrev_b32 v3, 7, v0", 31),
        ("gfx942", "ds_read_b64 v[4:5], v3", "v_lshlrev_b32 v3, 4, v0", 4),
        ("gfx942", "ds_write_b128 v3, v[4:7]", "v_lshlrev_b32 v3, 4, v0", 0),
        ("gfx950", "ds_read_b128 v[4:7], v3", "v_lshlrev_b32 v3, 4, v0", 0),
        # Odd runs of 16 lanes are shifted by half the banks, so only phases that mix two runs collide.
        ("gfx942", "ds_read_b128 v[4:7], v3", STAGGERED, 8),
        ("gfx942", "ds_write_b128 v3, v[4:7]", STAGGERED, 0),
        ("gfx1100", "ds_load_b128 v[4:7], v3", STAGGERED, 4),
        ("gfx1201", "ds_load_b128 v[4:7], v3", STAGGERED, 0),
    ],
)
def test_bank_conflicts(arch, instruction, address, extra_cycles):
    _, counters = run(f"{address}\n{instruction}", arch, groups=3, lds=8192, sanitize=False)
    assert (
        counters.lds_bank_conflicts == counters.lds_bank_conflicts_by_line[7 + address.count("\n")] == 3 * extra_cycles
    )


def test_a_paired_read_may_fill_the_last_accumulators():
    text = kernel_text("ds_read2_b64 a[252:255], v1 offset1:1\ns_waitcnt lgkmcnt(0)\nv_accvgpr_read_b32 v2, a255")
    assert decode(text.replace("free_vgpr 64", "free_vgpr 512").replace("accum_offset 48", "accum_offset 256")).name
