"""NumPy arrays and CPU tensors, seen as NumPy arrays with no copy."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from rockgen.core.dtypes import BY_ARRAY_NAME, DTYPES
from rockgen.errors import RockgenError


def numpy_dtype(dtype: str) -> np.dtype:
    return DTYPES[dtype].numpy


def dtype_name(array: np.ndarray) -> str:
    """As MLIR spells it, where it has a spelling."""
    return str(BY_ARRAY_NAME.get(array.dtype.name, array.dtype.name)) if array.dtype.isnative else array.dtype.str


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def to_numpy(value: Any) -> np.ndarray:
    if is_torch(value):
        torch = sys.modules["torch"]
        tensor = value.detach().resolve_neg()
        if (dtype := BY_ARRAY_NAME.get(str(tensor.dtype).removeprefix("torch."))) is None:
            return tensor.resolve_conj().numpy()
        # NumPy itself has no bf16 and no fp8, so the bits cross as integers.
        return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}")).numpy().view(dtype.numpy)
    return (
        np.asarray(value) if hasattr(value, "__array__") or not hasattr(value, "__dlpack__") else np.from_dlpack(value)
    )


def to_torch(array: np.ndarray) -> Any:
    torch = sys.modules["torch"]
    return torch.from_numpy(array.view(f"int{8 * array.itemsize}")).view(getattr(torch, array.dtype.name))


def from_integers(values: Any, dtype: str, name: str) -> np.ndarray:
    """Lengths and offsets may be given as Python integers."""
    try:
        array = np.array(values)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "iu" or numpy_dtype(dtype).kind not in "iu":
        raise RockgenError(f"{name} must be an array of {dtype}, got {type(values).__name__}")
    if not np.array_equal(converted := array.astype(numpy_dtype(dtype)), array):
        raise RockgenError(f"the values of {name} do not fit in {dtype}")
    return converted


def aligned_empty(shape: tuple[int, ...], dtype: str, alignment: int = 256) -> np.ndarray:
    nbytes = int(np.prod(shape, dtype=object)) * DTYPES[dtype].size
    try:
        raw = np.empty(nbytes + alignment, np.uint8)
    except (MemoryError, ValueError):
        raise RockgenError(f"there is not enough host memory for a buffer of {nbytes} bytes") from None
    start = -raw.ctypes.data % alignment
    return raw[start : start + nbytes].view(numpy_dtype(dtype)).reshape(shape)
