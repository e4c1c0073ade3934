"""gfx1250's vector registers above v255. An operand holds a number's low 8 bits, and the wave's mode the other two.

LLVM prints the number that it means in a comment. The mode is followed here, and must give that number. The operands'
fields and the faults of `s_setreg` are those of LLVM's AMDGPULowerVGPREncoding.cpp.
"""

import re
from collections.abc import Iterable, Iterator

from rockgen.emulator.faults import EmulatorError

_REGISTER = re.compile(r"\bv(?:[0-9]+\b|\[[0-9]+:[0-9]+\])(?:\.[lh])?(?: /\*(v[^*]+)\*/)?")
_NUMBER = r"(0x[0-9a-fA-F]{1,8}|0|[1-9][0-9]{0,9})"
_SET_HIGH_BITS = re.compile(rf"s_set_vgpr_msb\s+{_NUMBER}")
_SET_MODE = re.compile(rf"s_setreg_imm32_b32 hwreg\(HW_REG_WAVE_MODE\b[^)]*\), {_NUMBER}")
_BRANCH = re.compile(r"s_c?branch\w*\s+(\S+)")
_ENDS_PATH = ("s_branch", "s_endpgm", "s_set_pc", "s_add_pc")
_HAS_RESULT = re.compile(r"v_(?!cmpx)|buffer_|\w+_(load|b?permute|swizzle|rtn)_|.*TH_ATOMIC_RETURN")
_HAS_CARRY_OUT = re.compile(r"v_\w*(_co_|div_scale)")
_SOURCE_FIELDS, _RESULT_FIELD = (0, 1, 2), 3


def with_whole_numbers(lines: Iterable[str]) -> Iterator[str]:
    """`lines` have no other comments. Raises where the hardware would take another register than LLVM means."""
    mode, previous = 0, ""
    at_labels: dict[str, int] = {}
    for number, line in enumerate(lines, 1):
        branch = _BRANCH.fullmatch(line)
        if branch or line.endswith(":"):
            label = branch[1] if branch else line[:-1]
            if not branch and previous.startswith(_ENDS_PATH):
                mode = at_labels.get(label, 0)
            if at_labels.setdefault(label, mode) != mode:
                raise EmulatorError(f"line {number}: the ways to {label} differ in their s_set_vgpr_msb")
        elif found := _SET_HIGH_BITS.fullmatch(line):
            if not _SET_MODE.fullmatch(previous):  # Else the hardware drops it.
                mode = int(found[1], 0) & 255
        elif found := _SET_MODE.fullmatch(line):  # It writes these bits whichever it names, the result's first.
            bits = int(found[1], 0) >> 12 & 255
            mode = bits >> 2 | (bits & 3) << 6
        elif line.startswith(("v_", "ds_", "buffer_", "global_", "flat_", "scratch_")) and (mode or "/*" in line):
            if not all(_agrees(half, mode) for half in line.split(" :: ")):
                raise EmulatorError(f"`{line}` (line {number}): s_set_vgpr_msb {mode:#x} selects other registers")
            line = _REGISTER.sub(lambda register: register[1] or register[0], line)
        if line and not line.startswith(".") and not line.endswith(":"):
            previous = line
        yield line


def _agrees(instruction: str, mode: int) -> bool:
    operands = instruction.partition(" ")[2].split(",")
    if _HAS_CARRY_OUT.match(instruction):
        del operands[1:2]
    fields = (_RESULT_FIELD, *_SOURCE_FIELDS) if _HAS_RESULT.match(instruction) else _SOURCE_FIELDS
    for field, operand in zip(fields, operands, strict=False):
        if register := _REGISTER.search(operand):
            meant = int(re.findall("[0-9]+", register[1] or register[0])[0])
            if meant >> 8 != mode >> 2 * field & 3:
                return False
    return True
