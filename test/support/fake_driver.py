"""The Python half of test/runtime/fake_hip.c and fake_cuda.c. Device memory is host memory."""

import ctypes
import re
import traceback
from collections import namedtuple

import numpy as np

from rockgen import emulator
from rockgen.runtime.dlpack import DeviceArray
from rockgen.runtime.host_arrays import aligned_empty, dtype_name, numpy_dtype

Call = namedtuple("Call", "name arguments")
CudaLaunch = namedtuple("CudaLaunch", "grid block shared early stream parameters")
_Hook = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64), ctypes.c_int)
_OUT_OF_MEMORY, _UNKNOWN_ERROR = 2, 999


def upload(device, array):
    return DeviceArray.from_numpy(device, array, dtype_name(array))


def download(array):
    return array.copy_to(np.empty(array.shape, numpy_dtype(array.dtype)))


class FakeDriver:
    def __init__(self, library):
        self.library = ctypes.CDLL(library)
        self.calls, self.launches, self.memory, self.handles, self.kernels = [], [], {}, [None], []
        self.parameter_sizes = [8, 8, 8]
        self._hook = _Hook(self._handle)
        ctypes.c_void_p.in_dll(self.library, "hook").value = ctypes.cast(self._hook, ctypes.c_void_p).value

    def know(self, program):
        """HIP gets only the code object, and the emulator needs the assembly that it was made from."""
        self.kernels += program.kernels
        return program

    def names(self):
        return [call.name for call in self.calls]

    def _handle(self, name, arguments, count):
        name = re.sub(r"^(hip|cu)|_v2$", "", name.decode())
        self.calls.append(Call(name, arguments[:count]))
        try:
            getattr(self, f"_{name}", lambda *_: None)(*arguments[:count])
        except MemoryError:
            return _OUT_OF_MEMORY
        except Exception:
            traceback.print_exc()
            return _UNKNOWN_ERROR
        return 0

    def _give(self, result, value):
        self.handles.append(value)
        ctypes.c_uint64.from_address(result).value = len(self.handles) - 1

    def _create(self, result):
        self._give(result, None)

    def _allocate(self, result, size, stream=None):
        block = aligned_empty((size,), "i8")
        block[:] = -1
        self.memory[block.ctypes.data] = block
        ctypes.c_uint64.from_address(result).value = block.ctypes.data

    def _free(self, address, stream=None):
        del self.memory[address]

    _StreamCreate = _StreamCreateWithFlags = _EventCreate = _EventCreateWithFlags = _create
    _Malloc = _MemAlloc = _MemAllocAsync = _allocate
    _Free = _MemFreeAsync = _free

    def _MemcpyAsync(self, destination, source, size, stream):
        ctypes.memmove(destination, source, size)

    def _ModuleLoadData(self, result, image):
        # An ELF file ends with its section headers.
        header = ctypes.string_at(image, 64)
        size = int.from_bytes(header[40:48], "little") + 64 * int.from_bytes(header[60:62], "little")
        self._give(result, next(k.assembly for k in self.kernels if k.binary == ctypes.string_at(image, size)))

    def _ModuleLoadDataEx(self, result, image):
        self._give(result, ctypes.string_at(image).decode())

    def _ModuleGetFunction(self, result, module, name):
        self._give(result, (self.handles[module], ctypes.string_at(name).decode()))

    def _ModuleLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared, packed, size, device, stream):
        memory = emulator.Memory()
        for address, block in self.memory.items():
            memory.map(f"{address:#x}", block, True)
        kernel = emulator.decode(*self.handles[function])
        kernel.launch(memory, ctypes.string_at(packed, size), (gx, gy, gz), (bx, by, bz), dynamic_lds=shared)

    def _LaunchKernelEx(self, function, gx, gy, gz, bx, by, bz, shared, parameters, early, stream):
        pointers = (ctypes.c_void_p * len(self.parameter_sizes)).from_address(parameters)
        values = [ctypes.string_at(*pair) for pair in zip(pointers, self.parameter_sizes, strict=True)]
        self.launches.append(CudaLaunch((gx, gy, gz), (bx, by, bz), shared, bool(early), stream, values))
