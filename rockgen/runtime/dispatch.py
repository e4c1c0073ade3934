"""Sends a call where its arrays live: torch's GPU tensors, another library's, or the host."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rockgen.core.dtypes import BY_ARRAY_NAME, DTYPES
from rockgen.core.views import row_major_strides
from rockgen.errors import RockgenError
from rockgen.runtime import dlpack, emulated, host_arrays
from rockgen.runtime.binding import ArrayInfo, Binding, bind, check_addresses, check_counts
from rockgen.runtime.device import find_device, get_device
from rockgen.runtime.loaded import LoadedPlan
from rockgen.runtime.plan import Buffer, Plan
from rockgen.runtime.torch_calls import torch_calls

_CACHED_SIGNATURES = 256
# What array libraries raise when they will not show an array.
_REFUSALS = (BufferError, RuntimeError, TypeError, ValueError)


class Dispatcher:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._given = [plan.buffers[index] for index in plan.arguments + plan.results]
        self._alignments = [buffer.alignment for buffer in self._given]
        self._host_steps = emulated.HostSteps()
        self._loaded: dict[tuple[str, int], LoadedPlan] = {}
        self._checked: dict[tuple[Any, ...], _TorchCall] = {}

    def call(self, inputs: Sequence[Any], out: Any, stream: Any, scalars: Mapping[str, Any]) -> list[Any]:
        outputs = check_counts(self.plan, inputs, out)
        arrays = inputs if outputs is None else [*inputs, *outputs]
        signature = None
        if arrays and getattr(arrays[0], "is_cuda", False):
            # Tensors that look like those of an earlier call need no second check.
            try:
                signature = (
                    *[(t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in arrays],
                    *scalars.items(),
                )
                checked = self._checked.get(signature)
            except (AttributeError, TypeError, RuntimeError):
                signature = checked = None
            if checked is not None:
                return self._call_torch(checked, arrays, outputs, stream)
        vendor, index = self._place(arrays)
        if vendor is None:
            return self._call_host(inputs, outputs, scalars, None, stream)[0]
        loaded = self.load(vendor, index)
        if not all(map(host_arrays.is_torch, arrays)):
            return self._call_dlpack(loaded, arrays, outputs, stream, scalars)
        checked = _TorchCall(self.plan, loaded, arrays, scalars)
        # Whether requires_grad matters depends on the mode of each call.
        if signature is not None and not any(tensor.requires_grad for tensor in arrays):
            if len(self._checked) >= _CACHED_SIGNATURES:
                self._checked.clear()
            self._checked[signature] = checked
        return self._call_torch(checked, arrays, outputs, stream)

    def emulate(self, inputs: Sequence[Any], out: Any, scalars: Mapping[str, Any], sanitize: bool) -> tuple[Any, Any]:
        outputs = check_counts(self.plan, inputs, out)
        if self.plan.vendor != "amd" and self.plan.launches:
            raise RockgenError(f"the emulator runs AMD kernels only, and this program is for {self.plan.arch}")
        if self._place([*inputs, *(outputs or ())])[0] is not None:
            raise RockgenError("the emulator takes host arrays, but these are on a GPU")
        return self._call_host(inputs, outputs, scalars, sanitize, None)

    def _place(self, arrays: Sequence[Any]) -> tuple[str | None, int]:
        """The vendor and the index of the GPU that all the arrays are on. The vendor of the host is None."""
        places = [_place_of(array, buffer.name) for array, buffer in zip(arrays, self._given, strict=False)]
        for place, buffer in zip(places, self._given, strict=False):
            if place != places[0]:
                first = f"{self._given[0].name} is on {_describe(places[0])}"
                raise RockgenError(f"all arrays must be on one device: {first}, {buffer.name} on {_describe(place)}")
        return places[0] if places else (None, 0)

    def load(self, vendor: str, index: int) -> LoadedPlan:
        if (vendor, index) not in self._loaded:
            self._loaded[vendor, index] = LoadedPlan(self.plan, get_device(vendor, index), self._host_steps)
        return self._loaded[vendor, index]

    def _call_torch(self, call: _TorchCall, arrays: Sequence[Any], outputs: list[Any] | None, stream: Any) -> list[Any]:
        if stream is not None:
            # torch's allocator must know the stream that its memory is used on.
            with call.torch.cuda.stream(call.as_torch_stream(stream)):
                return self._call_torch(call, arrays, outputs, None)
        if (calls := call.calls).current_device() != call.index:
            with calls.on_device(call.index):
                return self._call_torch(call, arrays, outputs, None)
        addresses = [tensor.data_ptr() for tensor in arrays]
        if outputs is not None or any(map(int.__mod__, addresses, self._alignments)):
            check_addresses(self.plan, call.binding, addresses)
        if outputs is None:
            outputs = [calls.empty(*layout) for layout in call.results]
            addresses += [tensor.data_ptr() for tensor in outputs]
        # The workspace goes back on return. torch hands it out again on this stream only, so after these kernels.
        nbytes, handle = call.binding.workspace_bytes, calls.current_stream(call.index)
        workspace = calls.allocate(nbytes, handle) if nbytes else 0
        try:
            call.loaded.run(call.binding, addresses, workspace, handle)
        finally:
            if workspace:
                calls.release(workspace)
        return outputs

    def _call_dlpack(
        self, loaded: LoadedPlan, arrays: Sequence[Any], outputs: list[Any] | None, stream: Any, scalars: Any
    ) -> list[Any]:
        library = sys.modules.get(type(arrays[0]).__module__.partition(".")[0])
        stream = _current_stream(library, loaded.device.index) if stream is None else stream
        handle = _stream_handle(stream)
        named = zip(arrays, self._given, strict=False)
        borrowed = [dlpack.borrow(array, buffer.name, loaded.device.vendor, handle) for array, buffer in named]
        binding = bind(self.plan, [item.info for item in borrowed], scalars)
        addresses = [item.address for item in borrowed]
        check_addresses(self.plan, binding, addresses)
        made = self._run_with_own_memory(loaded, binding, addresses, handle)
        for array in made:
            array.keep_alive(stream)
        if outputs is not None:
            return outputs
        namespace = arrays[0].__array_namespace__() if hasattr(arrays[0], "__array_namespace__") else library
        return [getattr(namespace, "from_dlpack", lambda same: same)(array) for array in made]

    def _run_with_own_memory(
        self, loaded: LoadedPlan, binding: Binding, addresses: list[int], stream: int
    ) -> list[dlpack.DeviceArray]:
        """Allocates the workspace, and the results that `addresses` lacks."""
        plan, device = self.plan, loaded.device
        missing = (plan.arguments + plan.results)[len(addresses) :]
        made = [dlpack.DeviceArray(device, binding.shapes[at], plan.buffers[at].dtype, stream) for at in missing]
        nbytes = binding.workspace_bytes
        workspace = dlpack.DeviceArray(device, (nbytes,), "i8", stream) if nbytes else None
        loaded.run(
            binding, addresses + [array.address for array in made], workspace.address if workspace else 0, stream
        )
        return made

    def _call_host(
        self, inputs: Sequence[Any], outputs: list[Any] | None, scalars: Any, sanitize: bool | None, stream: Any
    ) -> tuple[list[Any], Any]:
        plan, count = self.plan, len(inputs)
        _refuse_gradients([*inputs, *(outputs or ())], self._given)
        arrays = [_host_input(value, buffer) for value, buffer in zip(inputs, self._given, strict=False)]
        arrays += [
            _host_output(value, buffer) for value, buffer in zip(outputs or (), self._given[count:], strict=False)
        ]
        binding = bind(plan, [_host_info(array) for array in arrays], scalars)
        check_addresses(plan, binding, [array.ctypes.data for array in arrays])
        if plan.vendor == "amd":
            emulated.require_little_work(plan, binding, arrays, scalars)
        if outputs is None:
            arrays += [host_arrays.aligned_empty(binding.shapes[at], plan.buffers[at].dtype) for at in plan.results]
        counters = None
        if plan.vendor == "amd" or not plan.launches:
            given = dict(zip(plan.arguments + plan.results, arrays, strict=True))
            # Hazards cannot change an emulated result, so a plain call still runs a program saved with some.
            checks = {"sanitize": sanitize is not False, "hazards": bool(sanitize)}
            counters = emulated.run(plan, binding, given, self._host_steps, **checks)
        else:
            self._round_trip(binding, arrays, 0 if stream is None else _stream_handle(stream))
        if outputs is None:
            outputs = arrays[count:]
            if any(map(host_arrays.is_torch, inputs)):
                outputs = [host_arrays.to_torch(array) for array in outputs]
        return outputs, counters

    def _round_trip(self, binding: Binding, arrays: list[np.ndarray], stream: int) -> None:
        """Host arrays for a target with no emulator go to the GPU and back, the results poisoned as on the emulator."""
        plan = self.plan
        if (device := find_device(plan.vendor)) is None:
            raise RockgenError(
                f"a program for {plan.arch} needs its GPU and cuda-bindings, and this machine lacks one of them; "
                "the emulator runs AMD targets, such as gfx942"
            )
        loaded, count = self.load(device.vendor, device.index), len(plan.arguments)
        for array in arrays[count:]:
            emulated.poison(array)
        spans = [
            _span(array, binding.nbytes[at]) for array, at in zip(arrays, plan.arguments + plan.results, strict=True)
        ]
        copies = [dlpack.DeviceArray.from_numpy(device, span, "i8", stream) for span in spans]
        workspace = dlpack.DeviceArray.from_numpy(device, np.full(binding.workspace_bytes, -1, np.int8), "i8", stream)
        loaded.run(binding, [copy.address for copy in copies], workspace.address, stream)
        for copy, span in zip(copies[count:], spans[count:], strict=True):
            copy.copy_to(span)


class _TorchCall:
    """What all calls with tensors of the same shapes, strides, types and device have in common."""

    def __init__(self, plan: Plan, loaded: LoadedPlan, tensors: Sequence[Any], scalars: Mapping[str, Any]) -> None:
        self.torch, self.calls = sys.modules["torch"], torch_calls()
        _refuse_gradients(tensors, [plan.buffers[index] for index in plan.arguments + plan.results])
        names = [str(tensor.dtype).removeprefix("torch.") for tensor in tensors]
        infos = [
            ArrayInfo(tuple(tensor.shape), tensor.stride(), str(BY_ARRAY_NAME.get(name, name)))
            for tensor, name in zip(tensors, names, strict=True)
        ]
        self.loaded, self.binding = loaded, bind(plan, infos, scalars)
        self.device, self.index = tensors[0].device, loaded.device.index
        shapes = [self.binding.shapes[index] for index in plan.results]
        dtypes = [self.calls.dtype(DTYPES[plan.buffers[index].dtype].array_name) for index in plan.results]
        self.results = list(zip(shapes, map(row_major_strides, shapes), dtypes, strict=True))

    def as_torch_stream(self, stream: Any) -> Any:
        if isinstance(stream, self.torch.cuda.Stream):
            # torch would make it current on its own GPU, and leave ours on another stream.
            if stream.device != self.device:
                raise RockgenError(f"stream is on GPU {stream.device.index}, but the arrays are on GPU {self.index}")
            return stream
        handle = _stream_handle(stream)
        cuda = self.torch.cuda
        return cuda.ExternalStream(handle, self.device) if handle else cuda.default_stream(self.device)


def _place_of(array: Any, name: str) -> tuple[str | None, int]:
    if host_arrays.is_torch(array):
        if str(array.layout) != "torch.strided" or array.is_nested or array.device.type not in ("cpu", "cuda"):
            raise RockgenError(
                f"{name} must be a dense tensor on the CPU or a GPU, got {array.layout} on {array.device}"
            )
        if array.is_cuda:
            return "amd" if sys.modules["torch"].version.hip else "nvidia", array.device.index
    elif hasattr(array, "__dlpack_device__") and not isinstance(array, np.ndarray):
        try:
            kind, index = array.__dlpack_device__()
        except _REFUSALS as error:
            raise RockgenError(f"{name} cannot be shared through DLPack: {error}") from None
        if kind in dlpack.VENDORS:
            return dlpack.VENDORS[kind], index
        if kind != dlpack.CPU:
            raise RockgenError(f"{name} is on a device that is neither the CPU nor a CUDA or ROCm GPU")
    return None, 0


def _describe(place: tuple[str | None, int]) -> str:
    return "the host" if place[0] is None else f"GPU {place[1]}"


def _refuse_gradients(arrays: Sequence[Any], buffers: Sequence[Buffer]) -> None:
    for array, buffer in zip(arrays, buffers, strict=False):
        if host_arrays.is_torch(array) and array.requires_grad and sys.modules["torch"].is_grad_enabled():
            raise RockgenError(f"{buffer.name} requires a gradient, and there is no backward pass: use torch.no_grad()")


def _stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return stream.__cuda_stream__()[1]
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    # The streams of AMD's bindings convert to their handle.
    if (isinstance(handle, numbers.Integral) and type(handle) is not bool) or hasattr(handle, "as_c_void_p"):
        handle = int(handle)
    if type(handle) is not int or not 0 <= handle < 2**64:
        raise RockgenError(f"stream must be a stream object or its handle, got {stream!r}")
    return handle


def _current_stream(library: Any, index: int) -> Any:
    """DLPack has no notion of a current stream, but CuPy and torch have one for each GPU."""
    cuda = getattr(library, "cuda", None)
    getter = getattr(cuda, "get_current_stream", None) or getattr(cuda, "current_stream", None)
    return getter(index) if getter else 0


def _as_numpy(value: Any, buffer: Buffer) -> np.ndarray:
    try:
        array = host_arrays.to_numpy(value)
    except _REFUSALS as error:
        raise RockgenError(f"{buffer.name} cannot be read as an array of {buffer.dtype}: {error}") from None
    if host_arrays.dtype_name(array) != buffer.dtype:
        raise RockgenError(f"{buffer.name} must have type {buffer.dtype}, got {host_arrays.dtype_name(array)}")
    return array


def _host_input(value: Any, buffer: Buffer) -> np.ndarray:
    """Copies only what a kernel cannot address as it is."""
    if not hasattr(value, "__array__") and not hasattr(value, "__dlpack__"):
        value = host_arrays.from_integers(value, buffer.dtype, buffer.name)
    array = _as_numpy(value, buffer)
    strided = buffer.strides is not None and all(step >= 0 and step % array.itemsize == 0 for step in array.strides)
    if (strided or array.flags.c_contiguous) and array.ctypes.data % buffer.alignment == 0:
        return array
    copy = host_arrays.aligned_empty(array.shape, buffer.dtype)
    copy[...] = array
    return copy


def _host_output(value: Any, buffer: Buffer) -> np.ndarray:
    array = _as_numpy(value, buffer) if isinstance(value, np.ndarray) or host_arrays.is_torch(value) else None
    if array is None or not array.flags.writeable:
        raise RockgenError(f"out for {buffer.name} must be a writable array")
    return array


def _host_info(array: np.ndarray) -> ArrayInfo:
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return ArrayInfo(array.shape, strides, host_arrays.dtype_name(array))


def _span(array: np.ndarray, nbytes: int) -> np.ndarray:
    """The bytes from the array's first element to its last."""
    first = np.atleast_1d(array)[(slice(1),) * max(array.ndim, 1)].reshape(-1).view(np.int8)
    return np.lib.stride_tricks.as_strided(first, (nbytes,), (1,))
