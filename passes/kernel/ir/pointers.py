"""Pointers, and tensors in global memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir

from rockgen.core.dtypes import FP8_TYPES, I1, I8, I32, I64, INTEGER_OF_SIZE, DType
from rockgen.core.extents import Extent, Symbolic
from rockgen.core.views import View
from rockgen.passes.kernel.ir.values import Val, constant, create, emit, index, int_attribute, ir_type

GLOBAL, SHARED = 1, 3
_DYNAMIC_INDEX = -(2**31)
_ADD, _FLOAT_ADD, _MONOTONIC = 1, 11, 2  # The LLVM dialect's numbers.


def pointer_type(space: int) -> ir.Type:
    return ir.Type.parse(f"!llvm.ptr<{space}>")


@dataclass(frozen=True)
class Pointer:
    value: ir.Value

    def __add__(self, byte_offset: Val | int) -> Pointer:
        byte_offset = index(byte_offset)
        if byte_offset.known == 0:
            return self
        attributes = {
            "rawConstantIndices": ir.DenseI32ArrayAttr.get([_DYNAMIC_INDEX]),
            "elem_type": ir.TypeAttr.get(ir_type(I8)),
        }
        return Pointer(create("llvm.getelementptr", [self.value.type], [self.value, byte_offset], attributes).result)

    def address(self, dtype: DType) -> Val:
        return emit("llvm.ptrtoint", dtype, self.value)

    def load(self, dtype: DType, length: int = 1) -> Val:
        """The pointer must be aligned to the whole access."""
        return emit("llvm.load", dtype, self.value, length=length, alignment=int_attribute(dtype.size * length, I64))

    def load_bits(self, size: int) -> Val:
        return self.load(*bits_type(size))

    def store(self, value: Val) -> None:
        alignment = int_attribute(value.dtype.size * value.length, I64)
        create("llvm.store", operands=[value, self.value], attributes={"alignment": alignment})

    def add_atomically(self, value: Val, scope: str, *promises: str) -> None:
        """With no order among other accesses. `promises` are unit attributes."""
        attributes = {
            "bin_op": int_attribute(_FLOAT_ADD if value.dtype.is_float else _ADD, I64),
            "ordering": int_attribute(_MONOTONIC, I64),
            "syncscope": ir.StringAttr.get(scope),
            "alignment": int_attribute(value.dtype.size, I64),
        }
        attributes |= dict.fromkeys(promises, ir.UnitAttr.get())
        create("llvm.atomicrmw", [ir_type(value.dtype)], [self.value, value], attributes)


def bits_type(size: int) -> tuple[DType, int]:
    """The type and length that carry `size` raw bytes: words, or one narrower integer."""
    return (I32, size // 4) if size >= 4 else (INTEGER_OF_SIZE[size], 1)


@dataclass(frozen=True)
class Tensor:
    """An operand bound to a kernel's pointer. Offsets are 64-bit."""

    operand: View
    pointer: Pointer

    @property
    def dtype(self) -> DType:
        return self.operand.dtype

    def byte_offset(self, axis: int, position: Val | int, dtype: DType = I64) -> Val:
        """An axis of extent 1 ignores its index, which is how operands broadcast."""
        total, rest = constant(0, dtype), index(position)
        outermost, *inner = self.operand.layout.axes[axis]
        for mode in reversed(inner):
            total += self._scaled(rest % mode.size, mode.stride, dtype)
            rest //= mode.size
        return total + self._scaled(rest, outermost.stride, dtype)

    def _scaled(self, position: Val, stride: Extent, dtype: DType) -> Val:
        if position.known == 0:
            return constant(0, dtype)
        step = stride * self.dtype.size
        # A stride that is known to be short takes half the registers, and a narrower multiplication.
        if isinstance(step, Symbolic) and step.high < 2**31:
            return position.to(dtype, signed=False) * constant(step).to(dtype, signed=False)
        return position.to(dtype, signed=False) * step

    def split_offset(self, axis: int, *parts: Val | int, dtype: DType = I64) -> Val:
        """The offset of the parts' sum. On a plain axis they stay apart, so that the unchanging ones are hoisted."""
        if self.operand.stride(axis) is None:
            return self.byte_offset(axis, sum(parts), dtype)
        return sum((self.byte_offset(axis, part, dtype) for part in parts), constant(0, dtype))

    def at(self, *leading: Val | int) -> Pointer:
        """The element with these leading indices, and 0 for the rest."""
        offset = constant(self.operand.layout.offset * self.dtype.size, I64)
        for axis, position in enumerate(leading):
            offset += self.byte_offset(axis, position)
        return self.pointer + offset

    def load_from(self, pointer: Pointer, length: int = 1) -> Sequence[Val]:
        if self.dtype == I1:
            return [~byte.equals(0) for byte in pointer.load(I8, length).elements()]
        return pointer.load(I8 if self.dtype in FP8_TYPES else self.dtype, length).elements()

    def read(self, *indices: Val | int) -> Val:
        return self.load_from(self.at(*indices))[0]


@dataclass(frozen=True)
class SizeTensor(Tensor):
    """Its one element is an extent, and lies in no memory."""

    extent: Extent

    def load_from(self, pointer: Pointer, length: int = 1) -> Sequence[Val]:
        return [constant(self.extent, I64).to(self.dtype)] * length
