"""The element types, and their names in MLIR, NumPy, torch and DLPack."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rockgen.errors import RockgenError

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
# A graph's 16-bit sum is rounded from here down, where that erases the scores under a mask. Elsewhere it stays in f32.
ROUNDED_FROM = -512.0


@dataclass(frozen=True, repr=False)
class DType:
    name: str  # As MLIR spells it.
    bits: int
    array_name: str  # In NumPy (with ml_dtypes) and in torch.
    dlpack_code: int

    @cached_property
    def is_float(self) -> bool:
        return "float" in self.array_name

    @cached_property
    def is_unsigned(self) -> bool:
        return self.array_name.startswith("uint")

    @cached_property
    def size(self) -> int:
        """Bytes in memory."""
        return -(-self.bits // 8)

    @cached_property
    def numpy(self) -> Any:
        import ml_dtypes
        import numpy as np

        return np.dtype(getattr(ml_dtypes, self.array_name, self.array_name))

    @cached_property
    def limits(self) -> Any:
        """Of a float type, as NumPy's finfo."""
        import ml_dtypes

        return ml_dtypes.finfo(self.numpy)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        """Without what is cached: `limits` cannot be unpickled."""
        return DType, (self.name, self.bits, self.array_name, self.dlpack_code)


I1 = DType("i1", 1, "bool", 6)
I8, I16, I32, I64 = (DType(f"i{bits}", bits, f"int{bits}", 0) for bits in (8, 16, 32, 64))
F16, F32, F64 = (DType(f"f{bits}", bits, f"float{bits}", 2) for bits in (16, 32, 64))
BF16 = DType("bf16", 16, "bfloat16", 4)
F8_OCP = DType("f8E4M3FN", 8, "float8_e4m3fn", 10)
F8_FNUZ = DType("f8E4M3FNUZ", 8, "float8_e4m3fnuz", 11)
F8_E5M2 = DType("f8E5M2", 8, "float8_e5m2", 12)

FLOAT_TYPES = (F16, BF16, F32)
E4M3_TYPES = (F8_OCP, F8_FNUZ)  # The fp8 types that are fine enough for softmax weights.
FP8_TYPES = (*E4M3_TYPES, F8_E5M2)
QUANTISED_TYPES = (*FP8_TYPES, I8)  # Of a cache that is widened for the products. f16 holds all their values.
FLAG_NAMES = {F8_OCP: "e4m3", F8_FNUZ: "e4m3fnuz", F8_E5M2: "e5m2"}  # Where the flags do not spell as MLIR does.
INDEX_TYPES = (I32, I64)
KERNEL_TYPES = (I1, I8, I16, *INDEX_TYPES, *FLOAT_TYPES, F64, *FP8_TYPES)
# A program may take these too, for its host ops.
_HOST_TYPES = (
    DType("f8E5M2FNUZ", 8, "float8_e5m2fnuz", 13),
    *(DType(f"ui{bits}", bits, f"uint{bits}", 1) for bits in (8, 16, 32, 64)),
)

DTYPES = {dtype.name: dtype for dtype in (*KERNEL_TYPES, *_HOST_TYPES)}
BY_ARRAY_NAME = {dtype.array_name: dtype for dtype in DTYPES.values()}
INTEGER_OF_SIZE = {dtype.size: dtype for dtype in (I8, I16, I32, I64)}


def find_dtype(name: str) -> DType | None:
    """By any of MLIR's spellings: `si32` is i32, and `index` is i64."""
    return I64 if name == "index" else DTYPES.get(name.removeprefix("s"))


def dtype_named(name: str) -> DType:
    if (dtype := find_dtype(name)) is None:
        raise RockgenError(f"the element type {name} is not supported")
    return dtype
