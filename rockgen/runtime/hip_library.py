"""Finds the HIP runtime and declares its functions.

A stream belongs to the copy of the runtime that made it, and PyTorch's wheel brings its own. AMD's bindings choose
their copy themselves, so the calls go through ctypes.
"""

from __future__ import annotations

import ctypes
import importlib.util
import os
import re
from ctypes import c_char, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from rockgen.runtime.device import DeviceError

_MAPPED = re.compile(rb" (/.*/libamdhip64[^/\n]*\.so[.\w-]*)$", re.MULTILINE)


class DeviceProperties(ctypes.Structure):
    """What is read of hipDeviceProp_tR0600, whose layout is fixed since ROCm 6.0."""

    _fields_ = (
        ("name", c_char * 256),
        ("_identity", c_char * 32),
        ("totalGlobalMem", c_size_t),
        ("_block_limits", c_char * 12),
        ("warpSize", c_int),
        ("_grid_limits", c_char * 36),
        ("clockRate", c_int),
        ("_constant_memory", c_char * 36),
        ("multiProcessorCount", c_int),
        ("_abilities", c_char * 768),
        ("gcnArchName", c_char * 256),
        ("_rest", c_char * 56),
    )


_PARAMETERS: dict[str, tuple[Any, ...]] = {
    "hipDeviceGetAttribute": (c_void_p, c_int, c_int),
    "hipEventCreateWithFlags": (c_void_p, c_uint),
    "hipEventDestroy": (c_void_p,),
    "hipEventRecord": (c_void_p, c_void_p),
    "hipFree": (c_void_p,),
    "hipGetDevice": (c_void_p,),
    "hipGetDevicePropertiesR0600": (c_void_p, c_int),
    "hipGetErrorName": (c_int,),
    "hipGetLastError": (),
    "hipMalloc": (c_void_p, c_size_t),
    "hipMemcpyAsync": (c_void_p, c_void_p, c_size_t, c_int, c_void_p),
    "hipModuleGetFunction": (c_void_p, c_void_p, c_char_p),
    "hipModuleLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
    "hipModuleLoadData": (c_void_p, c_char_p),
    "hipRuntimeGetVersion": (c_void_p,),
    "hipSetDevice": (c_int,),
    "hipStreamCreateWithFlags": (c_void_p, c_uint),
    "hipStreamDestroy": (c_void_p,),
    "hipStreamGetCaptureInfo": (c_void_p, c_void_p, c_void_p),
    "hipStreamSynchronize": (c_void_p,),
    "hipStreamWaitEvent": (c_void_p, c_void_p, c_uint),
    "hipThreadExchangeStreamCaptureMode": (c_void_p,),
}


class HipError(DeviceError):
    def __init__(self, what: str, status: int) -> None:
        # HIP keeps the error, and PyTorch would take it for that of its own next launch.
        library().hipGetLastError()
        super().__init__(f"{what} failed with {library().hipGetErrorName(status).decode()}")
        self.status = status


def call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise HipError(name, status)


def fetch(name: str, *arguments: Any, kind: Any = c_void_p) -> int:
    """For a function whose first parameter takes its result."""
    result = kind()
    call(name, ctypes.byref(result), *arguments)
    return result.value or 0


@cache
def library() -> ctypes.CDLL:
    path = _library_path()
    try:
        loaded = ctypes.CDLL(path)
        for name, parameters in _PARAMETERS.items():
            getattr(loaded, name).argtypes = parameters
    except OSError as error:
        raise DeviceError(f"there is no HIP runtime: {error}") from None
    except AttributeError as error:
        raise DeviceError(f"the HIP runtime must be of ROCm 6.0 or later: {error}") from None
    loaded.hipGetErrorName.restype = c_char_p
    return loaded


def _library_path() -> str:
    """The copy in the process, else PyTorch's, else the system's.

    PyTorch's goes before the system's because a later `import torch` loads it whatever is there already.
    """
    mapped, bundled = _mapped_copies(), _torch_copy()
    if bundled and (bundled in mapped or not mapped):
        return bundled
    if mapped:
        return mapped[0]
    try:
        from rocm.bindings.util.paths import get_library_path
    except ImportError:
        raise DeviceError("no HIP runtime is loaded, and finding the system's needs rocm-bindings-hip") from None
    return os.fsdecode(get_library_path("amdhip64"))


def _mapped_copies() -> list[str]:
    try:
        return [os.fsdecode(path) for path in _MAPPED.findall(Path("/proc/self/maps").read_bytes())]
    except OSError:
        return []


def _torch_copy() -> str | None:
    """Found without importing torch."""
    try:
        spec = importlib.util.find_spec("torch")
    except ValueError:  # A module that was put into sys.modules by hand.
        return None
    folders = (spec and spec.submodule_search_locations) or ()
    copies = (path for folder in folders for path in sorted(Path(folder, "lib").glob("libamdhip64*.so*")))
    return next((os.path.realpath(path) for path in copies), None)
