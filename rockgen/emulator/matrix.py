"""MFMA and WMMA: D = A @ B + C across the lanes of a wave.

Lane l holds part of row l % size of A and of column l % size of B. Both spread the depth over lanes and registers in
the same way, so its order does not matter here. In C and D, lane l holds column l % size; which row depends on the
register and on the lane's run, l // size, as `_result_row` says.
"""

import re
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from rockgen.emulator.faults import EmulatorError, Fault, first_lane
from rockgen.emulator.machine import Machine, Reader, Step
from rockgen.emulator.numerics import F32, I32, U32, Array, value_table
from rockgen.emulator.operands import Decoder, Operand, constant_bits
from rockgen.emulator.targets import Target

_NAME = re.compile(r"v_(mfma|wmma)_(f32|i32)_(16x16|32x32)x([0-9]{1,3})_?(\w+?)(_1k)?")
_SHAPE = re.compile(r"v_(?:mfma|smfmac|wmma|swmmac)_\w*?([0-9]{1,2})x([0-9]{1,2})x([0-9]{1,3})(?:_([0-9]{1,2})b)?")
_ELEMENT_BYTES = {"f32": 4, "xf32": 4, "f16": 2, "bf16": 2, "i8": 1, "u8": 1, "fp8": 1, "bf8": 1}


def is_matrix(mnemonic: str) -> bool:
    return mnemonic.startswith(("v_mfma", "v_smfmac", "v_wmma", "v_swmmac"))


def matrix_flops(mnemonic: str) -> int:
    """Of one wave's instruction; 0 for any other kind."""
    found = _SHAPE.match(mnemonic)
    return 2 * int(found[1]) * int(found[2]) * int(found[3]) * int(found[4] or 1) if found else 0


def _result_row(generation: int, size: int, register: Array, run: Array) -> Array:
    if generation == 11:
        return 2 * register + run
    if generation == 12:
        return register + 8 * run
    return 4 * (64 // size) * (register // 4) + 4 * run + register % 4


@dataclass(frozen=True)
class _Factor:
    element: str
    size: int
    depth: int
    lanes: int  # that hold distinct values

    @property
    def per_register(self) -> int:
        return 4 // _ELEMENT_BYTES[self.element]

    @property
    def registers(self) -> int:
        return self.size * self.depth // (self.lanes * self.per_register)


@cache
def _row_order(generation: int, size: int, lanes: int) -> Array:
    """The rows of A, ordered so that the product comes out as [register, lane]."""
    runs = lanes // size
    place = np.arange(size)
    return _result_row(generation, size, place // runs, place % runs)


def _factor(d: Decoder, operand: Operand, factor: _Factor, order: Array | None) -> Reader:
    """Reads f32 [wave, depth, size], with the last axis in `order`."""
    first, target, element = d.register(operand, factor.registers, "v"), d.target, factor.element
    span, size, packed = slice(first, first + factor.registers), factor.size, factor.per_register
    table = _values(target, element)

    def read(m: Machine) -> Array:
        words = m.v[span, m.rows]
        if factor.lanes < m.lanes:
            words = _one_copy(words, m.bus.sanitize)
        words = words.reshape(factor.registers, m.count, -1, size)
        words = (words if order is None else words.take(order, axis=3)).transpose(1, 0, 2, 3)
        values = np.empty((m.count, packed, *words.shape[1:]), U32)
        for place in range(packed):
            _unpack(words, element, place, values[:, place])
        values = values.reshape(m.count, -1, size)
        return values.view(F32) if table is None else table.take(values)

    return read


def _values(target: Target, element: str) -> Array | None:
    if element in ("fp8", "bf8"):
        return value_table(f"{element}_fnuz" if target.fp8_is_fnuz else element)
    if element in ("f16", "bf16"):
        return value_table(element, target.matrix_flushes_denormals)
    return value_table(element) if element in ("i8", "u8") else None


def _unpack(words: Array, element: str, place: int, out: Array) -> None:
    width = 8 * _ELEMENT_BYTES[element]
    if place:
        words = np.right_shift(words, width * place, out=out)
    if width * (place + 1) < 32 or not place:
        np.bitwise_and(words, 0xFFFFE000 if element == "xf32" else 2**width - 1, out=out)


def _one_copy(words: Array, sanitize: bool) -> Array:
    """RDNA 3 wants each operand in both halves of the wave."""
    lower, upper = words[:, :, :16], words[:, :, 16:]
    if sanitize and not np.array_equal(lower, upper):
        row, lane = first_lane((lower != upper).any(axis=0))
        raise Fault("lanes 16 to 31 of a WMMA operand do not repeat lanes 0 to 15", row=row, lane=lane + 16)
    return lower


def _elements(d: Decoder, suffix: str) -> list[str]:
    if suffix == "iu8":
        return ["i8" if signed else "u8" for signed in d.integers("neg_lo", 3)[:2]]
    if suffix == "f8f6f4":
        return [{0: "fp8", 1: "bf8"}.get(d.integer(modifier), "") for modifier in ("cbsz", "blgp")]
    return suffix.split("_") if "_" in suffix else [suffix, suffix]


def build_matrix(d: Decoder) -> Step | None:
    found, target = _NAME.fullmatch(d.name), d.target
    if not found or (found[1] == "mfma") != target.is_cdna:
        return None
    size, depth, elements = int(found[3][:2]), int(found[4]), _elements(d, found[5])
    widths = {_ELEMENT_BYTES.get(element) for element in elements}
    if len(elements) != 2 or len(widths) != 1 or None in widths or size > target.lanes // 2:
        return None
    result, a, b, addend = d.expect(4)
    if any(operand.is_modified for operand in d.operands):
        raise EmulatorError("a matrix operand cannot have a modifier")
    factor = _Factor(elements[0], size, depth, 16 if target.generation == 11 else target.lanes)
    read_a = _factor(d, a, factor, _row_order(target.generation, size, target.lanes))
    read_b = _factor(d, b, replace(factor, element=elements[1]), None)
    count = size * size // target.lanes
    first, is_integer = d.register(result, count, "v", write=True), found[2] == "i32"
    slot = 1 if is_integer else 2
    constant = constant_bits(addend, "f32").view(I32 if is_integer else F32) if addend.file == "constant" else None
    start = 0 if constant is not None else d.register(addend, count, "v")

    def step(m: Machine) -> None:
        # Sums of up to 64 products of bytes are exact in f32.
        product = np.matmul(read_a(m).transpose(0, 2, 1), read_b(m))
        product = (product.astype(I32) if is_integer else product).reshape(m.count, count, -1).transpose(1, 0, 2)
        file = m.files[slot]
        total = file[start : start + count, m.rows] if constant is None else constant
        if isinstance(m.rows, slice):
            np.add(product, total, out=file[first : first + count, m.rows])
        else:
            file[first : first + count, m.rows] = product + total

    return step
