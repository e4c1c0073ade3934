"""The roles that an instruction plays in hazards, each with the registers that it concerns."""

import re
from typing import NamedTuple

from rockgen.emulator.assembly import Instruction, KernelText
from rockgen.emulator.instructions import Decoded, kind_of
from rockgen.emulator.machine import EXEC, M0, SCALAR_REGISTERS, VCC
from rockgen.emulator.matrix import is_matrix
from rockgen.emulator.operands import Syntax, parse_integer, register_bits

Roles = dict[str, int]  # registers as in `register_bits`; a role with none is not played

ANY = -1  # for a role that does not depend on registers
_SCALARS = 2**SCALAR_REGISTERS - 1
_SGPRS, _VCC, _EXEC = 2**VCC - 1, 3 << VCC, 3 << EXEC
_EVEN_BITS = (4**1024 - 1) // 3
_VMEM = ("buffer_", "global_", "flat_", "scratch_")  # cache control too
TRANSCENDENTAL = re.compile(r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_")
_F32_MFMA = re.compile(r"x[0-9]+_?f32$")
_WMMA_CYCLES = {"fp8": 4, "bf8": 4, "f16": 8, "bf16": 8, "iu8": 16}  # on gfx1250; f32 runs on the vector ALU
_COUNTER_BITS = {"sa_sdst": 0x1, "va_vcc": 0x2, "va_sdst": 0xE00, "va_vdst": 0xF000}  # in s_wait_alu's immediate


class Actor(NamedTuple):
    instruction: Instruction
    roles: Roles
    wait_states: int


def _whole_pairs(bits: int) -> int:
    """Widens halves of vector registers to whole ones, and scalar registers to aligned pairs."""
    return ((bits | bits >> 1) & _EVEN_BITS) * 3


def pairs_read_by_valu(step: Decoded) -> int:
    return _whole_pairs(step.reads & (_SGPRS | _VCC)) if step.instruction.mnemonic.startswith("v_") else 0


def cast(kernel: KernelText, step: Decoded, valu_has_read: int) -> Actor:
    """`valu_has_read` holds the pairs of SGPRs that the VALU may have read so far."""
    instruction = step.instruction
    kind = "vmem" if instruction.mnemonic.startswith(_VMEM) else kind_of(instruction.mnemonic)
    roles = {"non-SMEM instruction": ANY * (kind != "smem"), "non-VMEM instruction": ANY * (kind != "vmem")}
    roles["any instruction but s_nop"] = ANY * (instruction.mnemonic != "s_nop")
    wait_states = 1
    if kind in ("valu", "matrix"):
        roles["VALU instruction"] = ANY
        if step.parts:
            roles |= _vector_roles(kernel, step)
    elif kind in ("vmem", "smem", "lds"):
        roles[f"{kind.upper()} instruction"] = ANY
        roles["buffer instruction"] = ANY * instruction.mnemonic.startswith("buffer_")
        if step.parts:
            roles |= _memory_roles(kernel, step, kind.upper())
    elif instruction.mnemonic == "s_nop":
        wait_states += parse_integer(instruction.operands) & 15
    elif instruction.mnemonic in ("s_wait_alu", "s_waitcnt_depctr"):
        roles |= {f"depctr_{counter}(0)": ANY for counter in _drained(instruction.operands)}
    elif instruction.mnemonic.startswith("s_setreg"):
        roles["s_setreg"] = ANY  # The emulator sets only MODE.
    elif "MSG_DEALLOC_VGPRS" in instruction.operands:
        roles["release of the VGPRs"] = ANY
    else:
        roles["SALU write"] = step.writes
    if valu_has_read and kind in ("salu", "branch", "valu"):
        roles |= _sgpr_roles(step, "VALU" if kind == "valu" else "SALU", valu_has_read)
    return Actor(instruction, roles, wait_states)


def _drained(operands: str) -> list[str]:
    if "(" in operands:
        return re.findall(r"depctr_(\w+)\(0\)", operands)
    return [counter for counter, bits in _COUNTER_BITS.items() if not parse_integer(operands) & bits]


def _passes(kernel: KernelText, name: str) -> int:
    """Of four cycles each, for the single-block MFMAs that the emulator runs."""
    is_slow = kernel.target.name in ("gfx908", "gfx90a") or name.endswith("f8f6f4") or _F32_MFMA.search(name)
    return (8 if "32x32" in name else 4) * (2 if is_slow else 1)


def _touched(kernel: KernelText, step: Decoded) -> tuple[int, int]:
    """What it reads and writes. CDNA tracks whole operands, even where op_sel picks a part."""
    reads, writes = step.reads, step.writes
    if not kernel.target.is_cdna:
        return reads, writes
    if step.parts[0].name.startswith("v_pk_"):
        for operand in step.parts[0].operands[1:]:
            reads |= register_bits(kernel, operand)
    return reads | _whole_pairs(reads & ~_SCALARS), writes | _whole_pairs(writes & ~_SCALARS)


def _vector_roles(kernel: KernelText, step: Decoded) -> Roles:
    reads, writes = _touched(kernel, step)
    name, operands, modifiers = step.parts[0]
    vgprs_read, vgprs_written = reads & ~_SCALARS, writes & ~_SCALARS
    roles = {"VALU read": reads, "VALU write": vgprs_written, "non-v_nop VALU instruction": ANY}
    if is_matrix(name):
        return roles | _matrix_roles(kernel, step.parts[0])
    roles["non-matrix VALU write"] = roles["write by VALU or load"] = vgprs_written
    roles["VALU or memory access"] = vgprs_read | vgprs_written
    if writes & _SCALARS:
        roles |= {"VALU write of an SGPR": writes & _SCALARS, "VALU write of EXEC": writes & _EXEC}
    if TRANSCENDENTAL.match(name):
        roles |= {"transcendental": ANY, "transcendental's write": vgprs_written, "transcendental's read": vgprs_read}
    else:
        roles["non-transcendental VALU read"] = vgprs_read
        roles |= {"co-executing VALU access": vgprs_read | vgprs_written, "co-executing VALU write": vgprs_written}
    if step.instruction.mnemonic.endswith("_dpp"):
        roles |= {"DPP instruction": ANY, "DPP operand": vgprs_read | vgprs_written}
    writes_high_half = "op_sel" in modifiers and "_mix" not in name and not step.writes & _EVEN_BITS
    if writes_high_half or modifiers.get("dst_sel", "DWORD") != "DWORD":
        roles["write shifted by op_sel or SDWA"] = vgprs_written
    if name.startswith("v_dot"):
        factors = register_bits(kernel, operands[1]) | register_bits(kernel, operands[2])
        roles |= {"dot product's write": vgprs_written, "dot product's read of SrcA or SrcB": factors}
    elif name.startswith(("v_accvgpr_read", "v_accvgpr_write")):
        move = name.removesuffix("_b32")
        roles |= {move: ANY, f"{move}'s source": vgprs_read, f"{move}'s result": vgprs_written}
    elif name.startswith("v_permlane"):
        roles |= {"permlane": ANY, "permlane operand": vgprs_read}
    elif name.startswith("v_div_fmas"):
        roles["v_div_fmas"] = _VCC
    elif name.endswith("lane_b32"):
        select = register_bits(kernel, operands[2]) if len(operands) == 3 else 0
        roles |= {"lane access": ANY, "v_readlane's source": vgprs_read, "lane select": select}
    return roles


def _matrix_roles(kernel: KernelText, syntax: Syntax) -> Roles:
    result, a, b, addend = (register_bits(kernel, operand) for operand in syntax.operands)
    if not kernel.target.is_cdna:
        roles = {"WMMA write": result, "WMMA read of A or B": a | b}
        if cycles := _WMMA_CYCLES.get(syntax.name.rpartition("_")[2]):
            roles |= {f"{cycles}-cycle WMMA's write": result, f"{cycles}-cycle WMMA's read of A or B": a | b}
        return roles
    unit, passes = "SGEMM" if _F32_MFMA.search(syntax.name) else "XDL", _passes(kernel, syntax.name)
    return {
        "MFMA": ANY,
        "MFMA write": result,
        "non-transcendental VALU read": a | b | addend,
        "MFMA read of SrcA or SrcB": a | b,
        "MFMA read of SrcC": addend,
        f"{unit} read of SrcC": addend,
        f"{passes}-pass MFMA's write": result,
        f"{passes}-pass MFMA's read of SrcC": addend,
        f"{passes}-pass {unit} MFMA's write": result,
        f"{passes}-pass {unit} MFMA's read of SrcC": addend,
    }


def _memory_roles(kernel: KernelText, step: Decoded, kind: str) -> Roles:
    reads, writes = _touched(kernel, step)
    name, operands, modifiers = step.parts[0]
    roles = {f"{kind} read": reads}
    roles |= {"VALU or memory access": (reads | writes) & ~_SCALARS, "write by VALU or load": writes & ~_SCALARS}
    if writes:
        roles |= {f"{kind} load": ANY, f"{kind} load's address": reads, f"{kind} load's write": writes}
        roles[f"{kind} load over its own address"] = ANY if reads & writes else 0
    if "_load_lds" in name or "lds" in modifiers:
        roles["read of M0 by a load to LDS"] = 1 << M0
    elif kind == "VMEM" and "_store_" in name:
        is_buffer = name.startswith("buffer_")
        data = operands[0 if is_buffer else 1]
        has_sgpr_offset = is_buffer and operands[3].file == "s"
        if data.count > 2:
            roles["wide store's data" + " (SGPR offset)" * has_sgpr_offset] = register_bits(kernel, data)
    return roles


def _sgpr_roles(step: Decoded, unit: str, valu_has_read: int) -> Roles:
    reads, writes = step.reads & valu_has_read, step.writes & valu_has_read
    return {
        "SALU or VALU read": reads,
        "write of VCC": writes & _VCC,
        f"{unit} read of an SGPR": reads & _SGPRS,
        f"{unit} read of VCC": reads & _VCC,
        f"{unit} write of an SGPR that the VALU has read": writes & _SGPRS,
        f"{unit} write of a VCC that the VALU has read": writes & _VCC,
    }
