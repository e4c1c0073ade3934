"""AMD GPUs, through HIP. This has run against HIP's headers and a fake driver only, never on hardware."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence
from contextlib import suppress

from rockgen.runtime.device import Device, LoadedKernel
from rockgen.runtime.hip_library import DeviceProperties, HipError, call, fetch, library
from rockgen.runtime.hip_memory import MemoryPool, outside_capture
from rockgen.runtime.plan import Launch

# From hip_runtime_api.h. The first three are the markers in hipModuleLaunchKernel's `extra`.
LAUNCH_PARAM_BUFFER_POINTER, LAUNCH_PARAM_BUFFER_SIZE, LAUNCH_PARAM_END = 1, 2, 3
STREAM_NON_BLOCKING = 1
EVENT_DISABLE_TIMING = 2
MEMCPY_HOST_TO_DEVICE, MEMCPY_DEFAULT = 1, 4
ATTRIBUTE_NUMBER_OF_XCCS = 10018


def current_index() -> int:
    return fetch("hipGetDevice", kind=ctypes.c_int)


def open_device(index: int) -> HipDevice:
    return HipDevice(index)


class HipDevice(Device):
    vendor = "amd"

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index
        properties = DeviceProperties()
        call("hipGetDevicePropertiesR0600", ctypes.byref(properties), index)
        self.name = properties.name.decode()
        self.arch = properties.gcnArchName.decode().partition(":")[0]
        # On RDNA, HIP counts workgroup processors, which have two compute units each. gfx1250 has none.
        is_paired = properties.warpSize == 32 and not self.arch.startswith("gfx125")
        self.compute_units = properties.multiProcessorCount * (2 if is_paired else 1)
        self.clock_mhz = properties.clockRate // 1000
        with suppress(HipError):  # An older HIP lacks the attribute.
            self.chiplets = fetch("hipDeviceGetAttribute", ATTRIBUTE_NUMBER_OF_XCCS, index, kind=ctypes.c_int) or None
        self._modules: dict[bytes, int] = {}
        self._pool = MemoryPool(idle_limit=properties.totalGlobalMem // 8)

    def driver_version(self) -> str:
        major, minor = divmod(fetch("hipRuntimeGetVersion", kind=ctypes.c_int) // 100_000, 100)
        return f"HIP {major}.{minor}"

    def enter(self) -> int | None:
        if (current := current_index()) == self.index:
            return None
        call("hipSetDevice", self.index)
        return current

    def leave(self, previous: int) -> None:
        call("hipSetDevice", previous)

    @outside_capture()
    def load(self, launch: Launch) -> LoadedKernel:
        kernel = launch.kernel
        if kernel.binary not in self._modules:
            self._modules[kernel.binary] = fetch("hipModuleLoadData", kernel.binary)
        function = fetch("hipModuleGetFunction", self._modules[kernel.binary], kernel.name.encode())
        return _HipKernel(function, launch).launch

    def allocate(self, nbytes: int, stream: int) -> int:
        return self._pool.allocate(nbytes, stream)

    def free(self, address: int, stream: int) -> None:
        self._pool.free(address)

    def copy(self, destination: int, source: int, nbytes: int, stream: int) -> None:
        call("hipMemcpyAsync", destination, source, nbytes, MEMCPY_DEFAULT, stream)

    def synchronize(self, stream: int) -> None:
        call("hipStreamSynchronize", stream)

    def order(self, first: int, then: int) -> None:
        event = fetch("hipEventCreateWithFlags", EVENT_DISABLE_TIMING)
        try:
            call("hipEventRecord", event, first)
            call("hipStreamWaitEvent", then, event, 0)
        finally:
            call("hipEventDestroy", event)

    @outside_capture()
    def _upload(self, data: bytes) -> int:
        stream = fetch("hipStreamCreateWithFlags", STREAM_NON_BLOCKING)
        try:
            address = fetch("hipMalloc", len(data))
            call("hipMemcpyAsync", address, data, len(data), MEMCPY_HOST_TO_DEVICE, stream)
            call("hipStreamSynchronize", stream)
        finally:
            call("hipStreamDestroy", stream)
        return address


class _HipKernel:
    """Hands over the arguments as one packed buffer, which is the same bytes that the emulator gets."""

    def __init__(self, function: int, launch: Launch) -> None:
        self._function, self._name = function, launch.kernel.name
        self._shape = (*launch.kernel.block, launch.dynamic_lds_bytes)
        layout = launch.parameter_layout
        self._values, self._size = ctypes.create_string_buffer(layout.size), ctypes.c_size_t(layout.size)
        self._extra = (ctypes.c_void_p * 5)(
            LAUNCH_PARAM_BUFFER_POINTER,
            ctypes.addressof(self._values),
            LAUNCH_PARAM_BUFFER_SIZE,
            ctypes.addressof(self._size),
            LAUNCH_PARAM_END,
        )
        self._launch = library().hipModuleLaunchKernel
        # The driver reads the arguments without the GIL.
        self._lock = threading.Lock()

    def launch(self, grid: Sequence[int], stream: int, parameters: bytes) -> None:
        with self._lock:
            self._values.raw = parameters
            status = self._launch(self._function, *grid, *self._shape, stream, None, ctypes.addressof(self._extra))
        if status:
            raise HipError(f"launching {self._name}", status)
