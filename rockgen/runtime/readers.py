"""NumPy arrays, torch tensors and lists, read as Arrays: the keywords of a call, or the arguments of a program."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from rockgen.core.arrays import HOST, Array
from rockgen.core.dtypes import BY_ARRAY_NAME, DTYPES, I1, I32, INT32_MAX, INT32_MIN, DType
from rockgen.errors import RockgenError
from rockgen.runtime import dlpack, host_arrays
from rockgen.runtime.plan import Buffer

# What array libraries raise when they will not show an array.
_REFUSALS = (BufferError, RuntimeError, TypeError, ValueError)
_WRITTEN = ("out", "dq", "dk", "dv", "k_cache", "v_cache")  # A copy of one of these would not do.


def read_array(name: str, value: Any, dtypes: Sequence[DType], takes_list: bool = False) -> Array:
    if takes_list and isinstance(value, list | tuple | range):
        array = _from_numpy(name, _from_list(name, value, dtypes), None)
    elif host_arrays.is_torch(value):
        array = from_torch(name, value)
    elif isinstance(value, np.ndarray | np.generic):
        array = _from_numpy(name, np.asarray(value), HOST)
    else:
        raise RockgenError(f"{name} must be a NumPy array or a torch tensor, got {type(value).__name__}")
    if DTYPES.get(array.dtype) not in dtypes:
        found = DTYPES[array.dtype].array_name if array.dtype in DTYPES else array.dtype
        raise RockgenError(f"{name} must be {' or '.join(dtype.array_name for dtype in dtypes)}, got {found}")
    return array._replace(origin=tuple(range(len(array.shape))))


def place_of(name: str, value: Any) -> tuple[str, int] | None:
    """The vendor and the index of an array's GPU, or None for the host."""
    if host_arrays.is_torch(value):
        _check_tensor(name, value, (HOST, "cuda"))
        if value.device.type != HOST:
            return "amd" if sys.modules["torch"].version.hip else "nvidia", value.device.index
    elif hasattr(value, "__dlpack_device__") and not isinstance(value, np.ndarray):
        try:
            kind, index = value.__dlpack_device__()
        except _REFUSALS as error:
            raise RockgenError(f"{name} cannot be shared through DLPack: {error}") from None
        if kind in dlpack.VENDORS:
            return dlpack.VENDORS[kind], index
        if kind != dlpack.CPU:
            raise RockgenError(f"{name} is on a device that is neither the CPU nor a CUDA or ROCm GPU")
    return None


def from_host(value: Any, buffer: Buffer, is_result: bool) -> Array:
    """Copies only an input that a kernel cannot address as it is."""
    name, dtype = buffer.name, buffer.dtype
    if is_result and not (value.flags.writeable if isinstance(value, np.ndarray) else host_arrays.is_torch(value)):
        raise RockgenError(f"out for {name} must be a writable array")
    if not hasattr(value, "__array__") and not hasattr(value, "__dlpack__"):
        value = host_arrays.from_integers(value, dtype, name)
    try:
        array = host_arrays.to_numpy(value)
    except _REFUSALS as error:
        raise RockgenError(f"{name} cannot be read as an array of {dtype}: {error}") from None
    if host_arrays.dtype_name(array) != dtype:
        raise RockgenError(f"{name} must have type {dtype}, got {host_arrays.dtype_name(array)}")
    fits = array.flags.c_contiguous if buffer.strides is None else _has_plain_strides(array)
    if not is_result and (not fits or array.ctypes.data % buffer.alignment):
        array, original = host_arrays.aligned_empty(array.shape, dtype), array
        array[...] = original
    return _described(name, array, HOST)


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
    if host_arrays.dtype_name(array) in DTYPES and (
        array.ctypes.data % array.itemsize or not _has_plain_strides(array)
    ):
        if name in _WRITTEN:
            raise RockgenError(f"{name} must have positive strides that are multiples of its element size")
        array = array.copy()
    return _described(name, array, device)


def _has_plain_strides(array: np.ndarray) -> bool:
    """Only NumPy can make strides that are negative or split an element."""
    return all(step >= 0 and step % array.itemsize == 0 for step in array.strides)


def _described(name: str, array: np.ndarray, device: str | None) -> Array:
    strides = tuple(step // max(array.itemsize, 1) for step in array.strides)
    return Array(name, array.shape, strides, host_arrays.dtype_name(array), array.ctypes.data, device, array)


def _check_tensor(name: str, tensor: Any, kinds: Sequence[str]) -> None:
    if str(tensor.layout) != "torch.strided" or tensor.is_nested or tensor.device.type not in kinds:
        raise RockgenError(f"{name} must be a dense tensor on the CPU or a GPU, got {tensor.layout} on {tensor.device}")
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise RockgenError(f"{name} requires a gradient, which this call cannot give: use torch.no_grad()")
    forward_ad = torch.autograd.forward_ad
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise RockgenError(f"{name} has a tangent, and there is no forward-mode derivative: use PyTorch's attention")
    if torch._C._are_functorch_transforms_active() and torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise RockgenError(f"{name} is under a transform of torch.func, which a program cannot follow")


def from_torch(name: str, tensor: Any) -> Array:
    _check_tensor(name, tensor, (HOST, "cuda", "meta"))
    kind = tensor.device.type
    dtype = str(tensor.dtype).removeprefix("torch.")
    if kind == HOST and dtype in BY_ARRAY_NAME:
        return _from_numpy(name, host_arrays.to_numpy(tensor), HOST)
    if kind == "meta":  # Views of one tensor get addresses in one imagined allocation.
        address = (tensor.untyped_storage()._cdata << 48) + tensor.storage_offset() * tensor.element_size()
    else:
        address = tensor.data_ptr()
    dtype = str(BY_ARRAY_NAME.get(dtype, dtype))
    return Array(name, tuple(tensor.shape), tensor.stride(), dtype, address, str(tensor.device), tensor)
