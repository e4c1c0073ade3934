"""Reads the listing that `llvm-objdump -d` makes of a code object. It has the instructions, and no descriptor."""

import re

from rockgen.emulator.assembly import Instruction, KernelText
from rockgen.emulator.control_flow import is_branch
from rockgen.emulator.faults import EmulatorError
from rockgen.emulator.targets import Target

_SYMBOL = re.compile(r"[0-9a-f]{16} <(.+)>:$")
_INSTRUCTION = re.compile(r"\s+(\S+) ?(.*?)\s*// ([0-9A-F]{12}): ([0-9A-F]{8})")


def is_disassembly(text: str) -> bool:
    return "Disassembly of section .text:" in text


def parse_disassembly(listing: str, target: Target) -> list[KernelText]:
    kernels: list[KernelText] = []
    symbol, furthest, has_ended = None, 0, True
    for number, line in enumerate(listing.splitlines(), 1):
        if found := _SYMBOL.match(line):
            symbol = found[1]
        elif found := _INSTRUCTION.match(line):
            mnemonic, operands, address = found[1], found[2], int(found[3], 16)
            # Hand-written kernels keep their labels as symbols too.
            if symbol and has_ended and address > furthest:
                kernels.append(KernelText(symbol, target))
                has_ended = False
            if not kernels:
                continue
            if is_branch(mnemonic):
                words = (int(found[4], 16) & 0xFFFF ^ 0x8000) - 0x8000
                furthest, operands = max(furthest, address + 4 + 4 * words), hex(address + 4 + 4 * words)
            kernel, symbol, has_ended = kernels[-1], None, has_ended or mnemonic == "s_endpgm"
            kernel.labels[hex(address)] = len(kernel.instructions)
            kernel.instructions.append(Instruction(number, mnemonic, operands))
    if not kernels:
        raise EmulatorError("the listing has no instructions")
    return kernels
