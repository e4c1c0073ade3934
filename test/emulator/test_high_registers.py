"""gfx1250's mode for the high bits of register numbers."""

import pytest

from rockgen.emulator import EmulatorError
from rockgen.emulator.assembly import parse_kernel
from support.handwritten import kernel_text

HIGH = "v3 /*v259*/"
SET_MODE = "s_setreg_imm32_b32 hwreg(HW_REG_WAVE_MODE, 23, 1), {}\n"


def last_instruction(body):
    return parse_kernel(kernel_text(body, "gfx1250"), None).instructions[-2].text


@pytest.mark.parametrize(
    ("mode", "instruction"),
    [
        (0x40, f"v_add_f32_e32 {HIGH}, v1, v2"),
        (0x04, f"v_add_f32_e32 v1, s0, {HIGH}"),
        (0x10, f"v_fma_f32 v1, v2, v2, -{HIGH}"),
        (0x10, f"v_fmamk_f32 v1, v2, 0x3fb8aa3b, {HIGH}"),
        (0x01, f"v_add_co_u32 v1, vcc_lo, {HIGH}, v2"),
        (0x01, f"v_cmpx_gt_f32_e32 {HIGH}, v2"),
        (0x01, f"v_dual_mov_b32 v1, {HIGH} :: v_dual_mov_b32 v2, 0"),
        (0x80, "ds_load_b64 v[2:3] /*v[514:515]*/, v1 offset:8"),
        (0x04, f"ds_store_b32 v1, {HIGH}"),
        (0x04, f"global_store_b32 v1, {HIGH}, s[6:7]"),
        (0x40, f"buffer_store_b32 {HIGH}, v1, s[4:7], null offen"),
    ],
)
def test_each_operand_takes_its_own_bits(mode, instruction):
    text = last_instruction(f"s_set_vgpr_msb {mode:#x}\n{instruction}")
    assert "/*" not in text and ("v259" in text or "v[514:515]" in text)
    for wrong in {0, 0x01, 0x04, 0x10, 0x40} - {mode}:
        with pytest.raises(EmulatorError, match="selects other registers"):
            last_instruction(f"s_set_vgpr_msb {wrong:#x}\n{instruction}")


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("s_set_vgpr_msb 0x41\n", "s_set_vgpr_msb 0x4140\n"),  # The high byte only recalls the mode before.
        ("s_set_vgpr_msb 0x40\n" + SET_MODE.format(1), "s_set_vgpr_msb 0x40\n" + SET_MODE.format(0x1001)),
        (SET_MODE.format(1) + "s_set_vgpr_msb 0x40\n", SET_MODE.format(1) + "s_nop 0\ns_set_vgpr_msb 0x40\n"),
        ("s_cbranch_scc1 on\ns_set_vgpr_msb 0x40\non:\n", "s_cbranch_scc1 on\non:\ns_set_vgpr_msb 0x40\n"),
    ],
    ids=["stale", "overwritten", "dropped", "skipped"],
)
def test_the_mode_is_followed(wrong, right):
    move = f"v_mov_b32_e32 {HIGH}, v1"
    assert last_instruction(right + move) == "v_mov_b32_e32 v259, v1"
    with pytest.raises(EmulatorError, match="s_set_vgpr_msb"):
        last_instruction(wrong + move)
