"""Operand syntax, and the closures that read and write operands as typed arrays.

Types are named as in mnemonics: u32, i32, f32, u64, i64, f64, u16, i16, f16, bf16, and `mask` for a bit per lane.
16-bit integers are held in 32 bits, and 16-bit floats in f32.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rockgen.emulator import numerics
from rockgen.emulator.assembly import Instruction, KernelText
from rockgen.emulator.faults import EmulatorError
from rockgen.emulator.machine import (
    EXEC,
    FLAT_SCRATCH,
    M0,
    SCALAR_REGISTERS,
    SCC,
    TTMP,
    VCC,
    Machine,
    Reader,
    Writer,
    join_words,
)
from rockgen.emulator.numerics import F32, F64, I32, I64, U32, U64, Array
from rockgen.emulator.waits import Queue

_TOKEN = re.compile(r"((?:[^\s,\[\]()]|\[[^\[\]]*\]|\([^()]*\))+)\s*(,?)\s*")
_REGISTER = re.compile(r"(v|a|s|ttmp)(?:([0-9]{1,4})|\[([0-9]{1,4}):([0-9]{1,4})\])(?:\.([lh]))?")
_INTEGER = re.compile(r"-?(0x[0-9a-fA-F]{1,16}|0|[1-9][0-9]{0,19})")
_FLOAT = re.compile(r"-?[0-9]\.[0-9]{1,20}")
_NAMED = {"m0": (M0, 1), "scc": (SCC, 1), "src_scc": (SCC, 1)}
for _name, _first in (("vcc", VCC), ("exec", EXEC), ("flat_scratch", FLAT_SCRATCH)):
    _NAMED |= {_name: (_first, 2), f"{_name}_lo": (_first, 1), f"{_name}_hi": (_first + 1, 1)}

DTYPES = {"u32": U32, "i32": I32, "f32": F32, "u64": U64, "i64": I64, "f64": F64}
_FILE_SLOTS = {"u32": 0, "i32": 1, "f32": 2}
_FROM_BITS: dict[str, Callable[[Array], Array]] = {
    "u16": lambda bits: bits,
    "i16": lambda bits: numerics.sign_extend(bits, 16),
    "f16": numerics.from_f16,
    "bf16": numerics.from_bf16,
}


@dataclass(frozen=True)
class Operand:
    file: str  # "v", "a", "s", "constant" or "none" (off and null)
    index: int = 0
    count: int = 1
    value: int | float = 0
    half: int | None = None
    negate: bool = False
    absolute: bool = False
    extend: bool = False

    @property
    def is_modified(self) -> bool:
        return self.negate or self.absolute or self.extend


class Syntax(NamedTuple):
    """An instruction, or half of a VOPD pair, as it is written."""

    name: str
    operands: tuple[Operand, ...]
    modifiers: dict[str, str]


def register_bits(kernel: KernelText, operand: Operand) -> int:
    """The registers that an operand names: a bit per scalar register, then two per vector register."""
    if operand.file == "s":
        return (2**operand.count - 1) << operand.index
    if operand.file not in ("v", "a"):
        return 0
    index = operand.index + (kernel.first_accumulator if operand.file == "a" else 0)
    return (4**operand.count - 1) << (SCALAR_REGISTERS + 2 * index)


def parse_integer(text: str) -> int:
    if not _INTEGER.fullmatch(text):
        raise EmulatorError(f"'{text}' is not an integer")
    return int(text, 0)


@lru_cache(maxsize=8192)
def parse_operand(text: str) -> Operand:
    if _INTEGER.fullmatch(text):
        return Operand("constant", value=int(text, 0))
    if _FLOAT.fullmatch(text):
        return Operand("constant", value=float(text))
    if found := re.fullmatch(r"lit(?:64)?\((\w+)\)", text):
        return Operand("constant", value=parse_integer(found[1]))
    if text in ("off", "null"):
        return Operand("none")
    if text in _NAMED:
        return Operand("s", *_NAMED[text])
    if found := _REGISTER.fullmatch(text):
        first = int(found[2] or found[3])
        count = int(found[4] or first) - first + 1
        if count < 1 or first + count > {"s": VCC, "ttmp": 16, "v": 1024}.get(found[1], 256):
            raise EmulatorError(f"there is no register {text}")
        if found[1] == "ttmp":
            return Operand("s", TTMP + first, count)
        return Operand(found[1], first, count, half="lh".index(found[5]) if found[5] else None)
    if found := re.fullmatch(r"-([^-]+)|neg\((.+)\)", text):
        return replace(parse_operand(found[1] or found[2]), negate=True)
    if found := re.fullmatch(r"\|([^|]+)\||abs\((.+)\)", text):
        return replace(parse_operand(found[1] or found[2]), absolute=True)
    if found := re.fullmatch(r"sext\((.+)\)", text):
        return replace(parse_operand(found[1]), extend=True)
    raise EmulatorError(f"unknown operand '{text}'")


def from_bits(bits: Array, kind: str) -> Array:
    return _FROM_BITS[kind](bits) if kind in _FROM_BITS else bits.view(DTYPES[kind])


def to_bits(values: Array, kind: str) -> Array:
    """As u32, or as u64 for the 64-bit types."""
    if kind == "f16":
        return numerics.to_f16(values)
    if kind == "bf16":
        return numerics.to_bf16(values)
    if kind in ("u16", "i16"):
        return values.astype(U32, copy=False) & 0xFFFF
    return values.astype(DTYPES[kind], copy=False).view(U64 if kind.endswith("64") else U32)


def constant_bits(operand: Operand, kind: str) -> Array:
    value, wide = operand.value, kind.endswith("64")
    if isinstance(value, float):
        narrow = kind if kind in ("f16", "bf16") else "f32"
        return to_bits(np.full((1, 1), value), "f64" if wide else narrow)
    if kind == "f64" and 64 < value < 2**32:
        value <<= 32
    elif kind == "i64" and 2**31 <= value < 2**32:
        value -= 2**32
    return np.full((1, 1), value % 2**64, U64) if wide else np.full((1, 1), value % 2**32, U32)


def then(read: Reader, convert: Callable[[Array], Array]) -> Reader:
    return lambda m: convert(read(m))


def saturated(read: Reader, largest: float) -> Reader:
    return lambda m: m.saturate(read(m), largest)


def with_signs(read: Reader, operand: Operand) -> Reader:
    if operand.absolute:
        read = then(read, np.abs)
    return then(read, np.negative) if operand.negate else read


class Decoder:
    """One instruction's operands and modifiers. Notes the registers that its closures touch.

    Builders take the modifiers that they implement; any that are left over make the instruction an error.
    """

    def __init__(self, kernel: KernelText, instruction: Instruction, name: str, operands: str) -> None:
        self.kernel, self.target, self.instruction, self.name = kernel, kernel.target, instruction, name
        self.reads = self.writes = 0  # a bit per scalar register, then two per vector register
        self._next_free = kernel.vector_registers >> kernel.target.has_own_accumulators
        self.queue: Queue | None = None
        self.operands: list[Operand] = []
        self.modifiers: dict[str, str] = {}
        position, is_operand = 0, True
        while position < len(operands):
            found = _TOKEN.match(operands, position)
            if not found:
                raise EmulatorError(f"cannot read '{operands[position:]}'")
            if is_operand:
                self.operands.append(parse_operand(found[1]))
            else:
                key, _, value = found[1].partition(":")
                self.modifiers[key] = value
            position, is_operand = found.end(), is_operand and bool(found[2])
        self.syntax = Syntax(name, tuple(self.operands), self.modifiers.copy())

    def expect(self, count: int) -> list[Operand]:
        if len(self.operands) != count:
            raise EmulatorError(f"expected {count} operands, found {len(self.operands)}")
        return self.operands

    def flag(self, name: str) -> bool:
        return self.modifiers.pop(name, None) is not None

    def integer(self, name: str, default: int = 0) -> int:
        value = parse_integer(self.modifiers.pop(name)) if name in self.modifiers else default
        if abs(value) >= 2**24:
            raise EmulatorError(f"{name} is out of range")
        return value

    def integers(self, name: str, count: int, default: int = 0, limit: int = 2) -> list[int]:
        """A modifier such as op_sel:[0,1], padded to `count` entries."""
        text = self.modifiers.pop(name, None)
        values = [] if text is None else [parse_integer(item.strip()) for item in text.strip("[]").split(",")]
        if len(values) > count or not all(0 <= value < limit for value in values):
            raise EmulatorError(f"{name} is out of range")
        return values + [default] * (count - len(values))

    def finish(self) -> None:
        if self.modifiers:
            raise EmulatorError(f"unknown modifier '{next(iter(self.modifiers))}'")

    def register(self, operand: Operand, count: int, file: str, *, write: bool = False, half: int | None = None) -> int:
        """The index of `count` registers in the machine's file "v" or "s"."""
        if operand.file.replace("a", "v") != file or operand.count != count:
            raise EmulatorError(f"expected {count} {'vector' if file == 'v' else 'scalar'} register(s) in an operand")
        index = operand.index + (self.kernel.first_accumulator if operand.file == "a" else 0)
        if file == "s":
            touched = (2**count - 1) << index
        elif operand.index + count > self.target.addressable_registers:
            raise EmulatorError(f"there is no register {operand.file}{operand.index + count - 1}")
        elif index + count > (self.kernel.vector_registers if operand.file == "a" else self._next_free):
            raise EmulatorError("it uses a register past .amdhsa_next_free_vgpr")
        else:
            touched = (4**count - 1 if half is None else 1 << half) << (SCALAR_REGISTERS + 2 * index)
        if write:
            self.writes |= touched
        else:
            self.reads |= touched
        return index

    def bits(self, operand: Operand, kind: str = "u32", half: int | None = None) -> Reader:
        """Reads the operand's raw 32 or 64 bits. `kind` says how a constant is encoded."""
        if operand.file in ("constant", "none"):
            constant = constant_bits(operand, kind)
            return lambda m: constant
        wide, slot = kind.endswith("64"), 3 * (operand.file == "s")
        index = self.register(operand, 1 + wide, "s" if slot else "v", half=half)
        if wide:
            return lambda m: join_words(m.files[slot][index, m.rows], m.files[slot][index + 1, m.rows])
        return lambda m: m.files[slot][index, m.rows]

    def source(self, operand: Operand, kind: str, high: int = 0) -> Reader:
        """Reads typed values, with |x| and -x applied. `high` picks the upper half for a 16-bit type."""
        if kind == "mask":
            return self._mask(operand)
        if operand.extend or (operand.is_modified and "f" not in kind):
            raise EmulatorError("an integer operand cannot have this modifier")
        if kind in _FROM_BITS:
            high = high or operand.half or 0
            # gfx1250 has no bf16 constants: it takes a half of the f32 one (llvm/llvm-project#183487).
            as_f32 = kind == "bf16" and isinstance(operand.value, float) and self.target.family == "gfx125"
            bits, convert = self.bits(operand, "f32" if as_f32 else kind, high), _FROM_BITS[kind]
            read = then(bits, (lambda x: convert(x >> 16)) if high else lambda x: convert(x & 0xFFFF))
        elif operand.half is not None or high:
            raise EmulatorError("a 32-bit operand cannot be half a register")
        elif kind in _FILE_SLOTS and operand.file not in ("constant", "none"):
            slot = _FILE_SLOTS[kind] + 3 * (operand.file == "s")
            index = self.register(operand, 1, "s" if operand.file == "s" else "v")
            return with_signs(lambda m: m.files[slot][index, m.rows], operand)
        else:
            read = then(self.bits(operand, kind), lambda x: x.view(DTYPES[kind]))
        return with_signs(read, operand)

    def _mask(self, operand: Operand) -> Reader:
        lanes = self.target.lanes
        if operand.file in ("constant", "none"):
            flags = np.array([[int(operand.value) >> lane & 1 for lane in range(lanes)]], bool)
            return lambda m: flags
        index = self.register(operand, lanes // 32, "s")
        return lambda m: m.read_mask(index)

    def lane_mask(self, register: int) -> Operand:
        """VCC or EXEC, where an instruction implies it."""
        return Operand("s", register, self.target.lanes // 32)

    def destination(self, operand: Operand, kind: str, high: int = 0, keep_half: bool = True) -> Writer:
        """Writes typed values to the active lanes. A 16-bit result keeps or zeroes the register's other half."""
        if kind == "f16":
            write = self.destination(operand, "u16", high, keep_half)
            return lambda m, values: write(m, numerics.to_f16(m.saturate(values, numerics.LARGEST_F16)))
        if operand.is_modified or (operand.half is not None and kind not in _FROM_BITS):
            raise EmulatorError("this destination cannot have a modifier")
        if operand.file == "none":
            return lambda m, values: None
        if kind == "mask":
            index = self.register(operand, self.target.lanes // 32, "s", write=True)
            return lambda m, flags: m.write_mask(index, flags)
        if kind in _FROM_BITS and operand.file != "s" and keep_half:
            high = high or operand.half or 0
            index = self.register(operand, 1, "v", write=True, half=high)
            kept, shift = (0xFFFF, 16) if high else (0xFFFF0000, 0)
            return lambda m, x: m.write(index, (m.v[index, m.rows] & kept) | (to_bits(x, kind) << shift))
        if kind.endswith("64"):
            if operand.count != 2:
                raise EmulatorError("expected a pair of registers in the destination")
            low, upper = (self.destination(replace(operand, index=operand.index + n, count=1), "u32") for n in (0, 1))

            def write_pair(m: Machine, values: Array) -> None:
                bits = to_bits(values, kind).copy()
                low(m, bits)
                upper(m, bits >> 32)

            return write_pair
        if kind in _FROM_BITS:
            whole = self.destination(operand, "u32")
            return lambda m, values: whole(m, to_bits(values, kind))
        return self._word(operand, kind)

    def _word(self, operand: Operand, kind: str) -> Writer:
        is_scalar = operand.file == "s"
        index = self.register(operand, 1, "s" if is_scalar else "v", write=True)
        slot = _FILE_SLOTS[kind] + 3 * is_scalar

        def write(m: Machine, values: Array) -> None:
            if is_scalar or m.active is None:
                m.files[slot][index, m.rows] = values
            else:
                m.write(index, to_bits(values, kind))

        return write
