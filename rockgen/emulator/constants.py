"""The read-only data of a code object, and the pc-relative addresses by which its kernels reach it."""

import codecs
import re

import numpy as np

from rockgen.emulator.assembly import Instruction
from rockgen.emulator.errors import EmulatorError
from rockgen.emulator.memory import Region
from rockgen.emulator.numerics import U8

# Above every host array, and within the 48 bits of a buffer descriptor.
_FIRST_ADDRESS, _SPACING = 2**47, 2**32
_MAX_BYTES = 2**30
_WIDTHS = {".byte": 1, ".short": 2, ".long": 4, ".quad": 8}
_RELOCATION = re.compile(r'("[^"]+"|[\w.$]+)@rel32@(lo|hi)((?:[+-]\d+)*)')


def link_constants(assembly: str, code: list[Instruction]) -> list[Region]:
    """Does the loader's work on `code`, in place, and returns the data that it refers to.

    Instructions have no addresses here. So s_getpc gives 0, and each distance from it becomes an absolute address.
    """
    regions: dict[str, Region] = {}
    pc_index, bytes_since_pc = None, 0
    for index, instruction in enumerate(code):
        if instruction.mnemonic == "s_getpc_b64":
            pc_index, pc, bytes_since_pc = index, instruction, 0
            continue
        bytes_since_pc += 4
        if (found := _RELOCATION.search(instruction.operands)) is None:
            continue
        if pc_index is None:
            raise EmulatorError(f"{instruction}: no s_getpc_b64 comes before this relative address")
        symbol, half, addends = found.groups()
        if symbol not in regions:
            data = np.frombuffer(_read_data(assembly, symbol), U8)
            regions[symbol] = Region(symbol, _FIRST_ADDRESS + len(regions) * _SPACING, data, False)
        # A relocation counts from its own literal, which lies that far past the pc.
        address = regions[symbol].start + sum(map(int, re.findall(r"[+-]\d+", addends))) - bytes_since_pc
        literal = hex(address >> 32 * (half == "hi") & 0xFFFFFFFF)
        code[pc_index] = Instruction(pc.line, "s_mov_b64", f"{pc.operands}, 0")
        code[index] = Instruction(
            instruction.line, instruction.mnemonic, instruction.operands.replace(found[0], literal)
        )
        bytes_since_pc += 4
    return list(regions.values())


def _read_data(assembly: str, symbol: str) -> bytes:
    _, label, rest = assembly.partition(f"\n{symbol}:")
    body, end, _ = rest.partition(".size\t" + symbol)
    if not label or not end:
        raise EmulatorError(f"the assembly has no data named {symbol}")
    try:
        return b"".join(_directive_bytes(*line.split(None, 1)) for line in body.split("\n")[1:] if line.strip())
    except (ValueError, TypeError, OverflowError) as error:
        raise EmulatorError(f"the data of {symbol} cannot be read: {error}") from None


def _directive_bytes(name: str, operands: str) -> bytes:
    if name in (".ascii", ".asciz"):
        text = operands[operands.index('"') + 1 : operands.rindex('"')]
        return codecs.decode(text, "unicode_escape").encode("latin-1") + b"\0" * (name == ".asciz")
    numbers = [int(word, 0) for word in operands.partition(";")[0].split(",")]
    if name in _WIDTHS:
        return b"".join((number % 256 ** _WIDTHS[name]).to_bytes(_WIDTHS[name], "little") for number in numbers)
    if name == ".zero" and numbers[0] <= _MAX_BYTES:
        return bytes(numbers[1:2] or [0]) * numbers[0]
    raise ValueError(f"unknown directive {name} {operands[:40]}")
