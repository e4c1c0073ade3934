"""NumPy arrays, torch tensors and lists, read as Arrays."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from rockgen.core.arrays import HOST, Array
from rockgen.core.dtypes import BY_ARRAY_NAME, DTYPES, I1, I32, INT32_MAX, INT32_MIN, DType
from rockgen.errors import RockgenError
from rockgen.runtime import host_arrays


def read_array(name: str, value: Any, dtypes: Sequence[DType], takes_list: bool = False) -> Array:
    if takes_list and isinstance(value, list | tuple | range):
        array = _from_numpy(name, _from_list(name, value, dtypes), None)
    elif host_arrays.is_torch(value):
        array = _from_torch(name, value)
    elif isinstance(value, np.ndarray | np.generic):
        array = _from_numpy(name, np.asarray(value), HOST)
    else:
        raise RockgenError(f"{name} must be a NumPy array or a torch tensor, got {type(value).__name__}")
    if DTYPES.get(array.dtype) not in dtypes:
        found = DTYPES[array.dtype].array_name if array.dtype in DTYPES else array.dtype
        raise RockgenError(f"{name} must be {' or '.join(dtype.array_name for dtype in dtypes)}, got {found}")
    return array


def _from_list(name: str, values: Sequence[Any], dtypes: Sequence[DType]) -> np.ndarray:
    items = np.array(values, dtype=object)
    if I32 in dtypes:
        # Past the range of int32, no index hides or shows another key.
        if all(isinstance(item, int | np.integer) and not isinstance(item, bool) for item in items.flat):
            return np.clip(items, INT32_MIN, INT32_MAX).astype(np.int32)
    elif I1 in dtypes:
        if all(isinstance(item, bool | np.bool_) for item in items.flat):
            return items.astype(bool)
    elif all(isinstance(item, int | float | np.number) for item in items.flat):
        try:
            return items.astype(np.float32)
        except OverflowError:
            raise RockgenError(f"{name} must hold numbers in the range of float32") from None
    kind = "integers" if I32 in dtypes else "booleans" if I1 in dtypes else "numbers"
    raise RockgenError(f"{name} must be an array, or a rectangular list of {kind}")


def _from_numpy(name: str, array: np.ndarray, device: str | None) -> Array:
    dtype, size = host_arrays.dtype_name(array), max(array.itemsize, 1)
    # Only NumPy can make strides that are negative or split an element.
    if dtype in DTYPES and (array.ctypes.data % size or any(step < 0 or step % size for step in array.strides)):
        if name == "out":
            raise RockgenError("out must have positive strides that are multiples of its element size")
        array = array.copy()
    strides = tuple(step // size for step in array.strides)
    return Array(name, array.shape, strides, dtype, array.ctypes.data, device, array)


def _from_torch(name: str, tensor: Any) -> Array:
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise RockgenError(f"{name} requires a gradient, and there is no backward pass: use torch.no_grad()")
    kind = tensor.device.type
    if str(tensor.layout) != "torch.strided" or tensor.is_nested or kind not in (HOST, "cuda", "meta"):
        raise RockgenError(f"{name} must be a dense tensor on the CPU or a GPU, got {tensor.layout} on {tensor.device}")
    dtype = str(tensor.dtype).removeprefix("torch.")
    if kind == HOST and dtype in BY_ARRAY_NAME:
        return _from_numpy(name, host_arrays.to_numpy(tensor), HOST)
    if kind == "meta":  # Views of one tensor get addresses in one imagined allocation.
        owner = tensor if tensor._base is None else tensor._base
        address = (id(owner) << 48) + tensor.storage_offset() * tensor.element_size()
    else:
        address = tensor.data_ptr()
    dtype = str(BY_ARRAY_NAME.get(dtype, dtype))
    return Array(name, tuple(tensor.shape), tensor.stride(), dtype, address, str(tensor.device), tensor)
