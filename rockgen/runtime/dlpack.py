"""GPU arrays of any library, through DLPack, and the array that holds results for callers other than torch."""

from __future__ import annotations

import ctypes
import weakref
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from rockgen.core.arrays import Array
from rockgen.core.dtypes import DTYPES
from rockgen.core.views import row_major_strides
from rockgen.errors import RockgenError
from rockgen.runtime.device import Device, DeviceError

CPU, CUDA, ROCM, CUDA_MANAGED = 1, 2, 10, 13
VENDORS = {CUDA: "nvidia", CUDA_MANAGED: "nvidia", ROCM: "amd"}
_BY_CODE = {(dtype.dlpack_code, 8 * dtype.size): name for name, dtype in DTYPES.items()}


class _DLTensor(ctypes.Structure):
    """The start of dlpack.h's DLManagedTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _stream_number(vendor: str, stream: int) -> int:
    """DLPack calls CUDA's default stream 1, and HIP's 0."""
    return 1 if stream == 0 and vendor == "nvidia" else stream


def borrow(name: str, array: Any, vendor: str, stream: int) -> Array:
    """The producer makes `stream` wait for whatever still writes the array. Dropping the result gives it back."""
    try:
        capsule = array.__dlpack__(stream=_stream_number(vendor, stream))
        tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise RockgenError(f"{name} cannot be shared through DLPack: {error}") from None
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else row_major_strides(shape)
    dtype = _BY_CODE.get((tensor.code, tensor.bits * tensor.lanes), f"DLPack type {tensor.code}:{tensor.bits}")
    return Array(name, shape, strides, dtype, (tensor.data or 0) + tensor.byte_offset, vendor, capsule)


class DeviceArray:
    """Row-major GPU memory, freed in the order of the stream that it was made on. Any `from_dlpack` takes it."""

    def __init__(self, device: Device, shape: tuple[int, ...], dtype: str, stream: int = 0) -> None:
        self.device, self.shape, self.dtype, self.stream = device, shape, dtype, stream
        self.nbytes = prod(shape) * DTYPES[dtype].size
        with device.current():
            self.address = device.allocate(max(self.nbytes, 1), stream)
        self._owners: list[object] = []
        weakref.finalize(self, _free, device, self.address, stream, self._owners).atexit = False

    def keep_alive(self, stream_owner: object) -> None:
        """A stream object destroys its stream, and the driver crashes when memory is then freed on it."""
        self._owners.append(stream_owner)

    @classmethod
    def from_numpy(cls, device: Device, array: np.ndarray, dtype: str, stream: int = 0) -> DeviceArray:
        result, source = cls(device, array.shape, dtype, stream), np.ascontiguousarray(array)
        with device.current():
            device.copy(result.address, source.ctypes.data, result.nbytes, stream)
            device.synchronize(stream)
        return result

    def copy_to(self, array: np.ndarray) -> np.ndarray:
        """Fills a contiguous host array of the same size, and waits for that."""
        with self.device.current():
            self.device.copy(array.ctypes.data, self.address, self.nbytes, self.stream)
            self.device.synchronize(self.stream)
        return array

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA if self.device.vendor == "nvidia" else ROCM, self.device.index

    def __dlpack__(self, *, stream: int | None = None, **_: object) -> object:
        vendor = self.device.vendor
        if stream != -1 and _stream_number(vendor, stream or 0) != _stream_number(vendor, self.stream):
            with self.device.current():
                self.device.order(self.stream, stream or 0)
        # NumPy builds the capsule and its deleter around the address, which it never reads. Only the labels change.
        capsule = np.asarray(_Disguised(self)).__dlpack__()
        tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        tensor.code = DTYPES[self.dtype].dlpack_code
        return capsule


class _Disguised:
    """Shows NumPy a device array as host integers, and keeps it alive."""

    def __init__(self, array: DeviceArray) -> None:
        self.array = array
        typestr = f"<i{DTYPES[array.dtype].size}"
        self.__array_interface__ = {
            "version": 3,
            "shape": array.shape,
            "typestr": typestr,
            "data": (array.address, False),
        }


def _free(device: Device, address: int, stream: int, _owners: list[object]) -> None:
    # A finaliser has nobody to tell.
    with suppress(DeviceError), device.current():
        device.free(address, stream)
