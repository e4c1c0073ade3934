"""NVIDIA GPUs, through the CUDA driver API. Each is used in its primary context, which PyTorch, CuPy and JAX share."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

from cuda.bindings import driver

from rockgen.passes.targets.chips import NVIDIA_SIBLINGS
from rockgen.runtime.device import Device, DeviceError, LoadedKernel
from rockgen.runtime.plan import TENSOR_MAP_BYTES, Launch, TensorMap

_LOG_BYTES = 4096
_TENSOR_MAP_ALIGNMENT = 64


def _call(name: str, *arguments: Any) -> Any:
    status, *values = getattr(driver, name)(*arguments)
    if status:
        raise DeviceError(f"{name} failed with {status.name}")
    return values[0] if values else None


@contextmanager
def _outside_capture() -> Iterator[None]:
    """A program's first call may be inside a capture, which forbids allocating unless the thread relaxes it."""
    mode = _call("cuThreadExchangeStreamCaptureMode", driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", mode)


@cache
def _initialise() -> None:
    try:
        _call("cuInit", 0)
    except (RuntimeError, OSError) as error:
        raise DeviceError(f"there is no CUDA driver: {error}") from None


def current_index() -> int:
    _initialise()
    return int(_call("cuCtxGetDevice")) if int(_call("cuCtxGetCurrent")) else 0


def open_device(index: int) -> CudaDevice:
    _initialise()
    return CudaDevice(index)


class CudaDevice(Device):
    vendor = "nvidia"

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index
        self._handle = _call("cuDeviceGet", index)
        self.name = _call("cuDeviceGetName", 256, self._handle).partition(b"\0")[0].decode()
        capability = f"{self._attribute('COMPUTE_CAPABILITY_MAJOR')}{self._attribute('COMPUTE_CAPABILITY_MINOR')}"
        self._capability, self.arch = int(capability), NVIDIA_SIBLINGS.get(f"sm_{capability}", f"sm_{capability}")
        self.compute_units = self._attribute("MULTIPROCESSOR_COUNT")
        self.clock_mhz = self._attribute("CLOCK_RATE") // 1000
        self._modules: dict[bytes, Any] = {}

    def runs(self, arch: str) -> bool:
        """Also the PTX of an older chip, unless that has a suffix, which stands for instructions of its own."""
        number = arch.removeprefix("sm_")
        return arch == self.arch or (number.isdecimal() and int(number) <= self._capability)

    def driver_version(self) -> str:
        major, minor = divmod(_call("cuDriverGetVersion") // 10, 100)
        return f"CUDA {major}.{minor}"

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return _call("cuDeviceGetAttribute", attribute, self._handle)

    @cached_property
    def _context(self) -> int:
        # A context takes GPU memory, so merely finding the device makes none.
        return int(_call("cuDevicePrimaryCtxRetain", self._handle))

    def enter(self) -> int | None:
        current = int(driver.cuCtxGetCurrent()[1] or 0)
        if current == self._context:
            return None
        _call("cuCtxSetCurrent", self._context)
        return current

    def leave(self, previous: int) -> None:
        _call("cuCtxSetCurrent", previous)

    @_outside_capture()
    def load(self, launch: Launch) -> LoadedKernel:
        kernel = launch.kernel
        if kernel.binary not in self._modules:
            self._modules[kernel.binary] = _load_module(kernel.binary)
        function = _call("cuModuleGetFunction", self._modules[kernel.binary], kernel.name.encode())
        if launch.dynamic_lds_bytes:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            if launch.dynamic_lds_bytes > _call("cuFuncGetAttribute", limit, function):
                if launch.dynamic_lds_bytes > (most := self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")):
                    raise DeviceError(
                        f"{kernel.name} needs {launch.dynamic_lds_bytes} bytes of shared memory, and {self.name} has "
                        f"{most}: compile it for {self.arch}"
                    )
                _call("cuFuncSetAttribute", function, limit, launch.dynamic_lds_bytes)
        return _loaded_kernel(function, launch)

    def allocate(self, nbytes: int, stream: int) -> int:
        return int(_call("cuMemAllocAsync", nbytes, stream))

    def free(self, address: int, stream: int) -> None:
        _call("cuMemFreeAsync", address, stream)

    def copy(self, destination: int, source: int, nbytes: int, stream: int) -> None:
        _call("cuMemcpyAsync", destination, source, nbytes, stream)

    def synchronize(self, stream: int) -> None:
        _call("cuStreamSynchronize", stream)

    def order(self, first: int, then: int) -> None:
        event = _call("cuEventCreate", int(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        try:
            _call("cuEventRecord", event, first)
            _call("cuStreamWaitEvent", then, event, 0)
        finally:
            _call("cuEventDestroy", event)

    @_outside_capture()
    def _upload(self, data: bytes) -> int:
        stream = int(_call("cuStreamCreate", int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        try:
            address = int(_call("cuMemAlloc", len(data)))
            self.copy(address, ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0, len(data), stream)
            self.synchronize(stream)
        finally:
            _call("cuStreamDestroy", stream)
        return address

    def tensor_map_encoder(self, spec: TensorMap) -> Callable[[int, bytes], bytes]:
        encode, rank = _library().cuTensorMapEncodeTiled, len(spec.sizes)
        dtype = int(getattr(driver.CUtensorMapDataType, spec.cuda_type))
        box, steps = (struct.pack(f"{rank}I", *items) for items in (spec.box, [1] * rank))
        choices = (
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, spec.cuda_swizzle),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            # Elements out of bounds read as zero.
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        interleave, swizzle, promotion, fill = map(int, choices)
        idle, pointer, split = [_tensor_map_room()], ctypes.c_void_p, 8 * rank

        def encoded(address: int, numbers: bytes) -> bytes:
            try:
                room = idle.pop()
            except IndexError:  # Another thread has it.
                room = _tensor_map_room()
            strides = numbers[split:] or bytes(8)
            status = encode(
                room, dtype, rank, pointer(address), numbers, strides, box, steps, interleave, swizzle, promotion, fill
            )
            result = room.raw
            idle.append(room)
            if status:
                raise DeviceError(f"cuTensorMapEncodeTiled failed with {driver.CUresult(status).name}")
            return result

        return encoded


def _tensor_map_room() -> ctypes.Array[ctypes.c_char]:
    memory = ctypes.create_string_buffer(TENSOR_MAP_BYTES + _TENSOR_MAP_ALIGNMENT)
    return (ctypes.c_char * TENSOR_MAP_BYTES).from_buffer(memory, -ctypes.addressof(memory) % _TENSOR_MAP_ALIGNMENT)


def _load_module(ptx: bytes) -> Any:
    log = bytearray(_LOG_BYTES)
    options = [driver.CUjit_option.CU_JIT_ERROR_LOG_BUFFER, driver.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
    try:
        return _call("cuModuleLoadDataEx", ptx + b"\0", len(options), options, [log, _LOG_BYTES])
    except DeviceError as error:
        details = log.partition(b"\0")[0].decode(errors="replace")
        raise DeviceError(f"{error}\n{details}".strip()) from None


class _LaunchState:
    """The parameters and the configuration stay in place, so that a launch only overwrites them."""

    def __init__(self, function: Any, launch: Launch) -> None:
        formats = launch.parameter_formats
        ends = [struct.calcsize("".join(formats[: count + 1])) for count in range(len(formats))]
        starts = [end - struct.calcsize(item) for end, item in zip(ends, formats, strict=True)]
        values = ctypes.create_string_buffer(launch.parameter_layout.size)
        self.values = memoryview(values).cast("B")
        self._pointers = (ctypes.c_void_p * len(starts))(*(ctypes.addressof(values) + at for at in starts))
        self.config = config = driver.CUlaunchConfig()
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.kernel.block
        config.sharedMemBytes = launch.dynamic_lds_bytes
        if launch.overlaps_previous:
            attribute = driver.CUlaunchAttribute()
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        self.grid: Sequence[int] = ()
        self.stream = 0
        addresses = config.getPtr(), int(function), ctypes.addressof(self._pointers), None
        self.arguments = tuple(map(ctypes.c_void_p.from_param, addresses))


@cache
def _library() -> ctypes.CDLL:
    """The one that the bindings have loaded. They would convert each argument and the status at each call."""
    return ctypes.CDLL("libcuda.so.1")


def _loaded_kernel(function: Any, launch: Launch) -> LoadedKernel:
    launch_kernel = _library().cuLaunchKernelEx
    # The driver reads a state without the GIL, so each launch takes one for itself. That costs less than a lock.
    idle = [_LaunchState(function, launch)]

    def run(grid: Sequence[int], stream: int, parameters: bytes) -> None:
        try:
            state = idle.pop()
        except IndexError:
            state = _LaunchState(function, launch)
        if grid != state.grid:
            config = state.config
            config.gridDimX, config.gridDimY, config.gridDimZ = state.grid = grid
        if stream != state.stream:
            state.config.hStream = state.stream = stream
        state.values[:] = parameters
        status = launch_kernel(*state.arguments)
        idle.append(state)
        if status:
            raise DeviceError(f"launching {launch.kernel.name} failed with {driver.CUresult(status).name}")

    return run
