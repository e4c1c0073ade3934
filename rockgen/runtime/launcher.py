"""Runs a plan on Arrays. An adapter stands for where they live: torch's GPU, another library's, or the host."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cache, partial
from itertools import combinations
from typing import Any, Protocol

import numpy as np

from rockgen.core.arrays import Array
from rockgen.errors import RockgenError
from rockgen.runtime import dlpack, emulated, host_arrays, readers, workload
from rockgen.runtime.binding import Binding, bind, check_addresses, check_counts, missing_results
from rockgen.runtime.device import find_device, get_device
from rockgen.runtime.loaded import LoadedPlan
from rockgen.runtime.plan import Buffer, Plan
from rockgen.runtime.plan_guards import replay_of
from rockgen.runtime.replays import Arguments, Replays
from rockgen.runtime.torch_calls import launch_function, result_layouts


class Adapter(Protocol):
    def read(self, value: Any, buffer: Buffer, is_result: bool) -> Array: ...

    def run(self, launcher: Launcher, binding: Binding, arrays: list[Array]) -> list[Any]:
        """Makes the workspace and the results that `arrays` lacks, runs the plan, and returns what it made."""


class Launcher:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.host_steps = plan, emulated.HostSteps()
        self._given = [plan.buffers[index] for index in plan.parameters]
        self._loaded: dict[tuple[str, int], LoadedPlan] = {}
        self.replays, self.torch_launch = Replays(), cache(launch_function)

    def load(self, vendor: str, index: int) -> LoadedPlan:
        if (vendor, index) not in self._loaded:
            self._loaded[vendor, index] = LoadedPlan(self.plan, get_device(vendor, index), self.host_steps)
        return self._loaded[vendor, index]

    def run(self, adapter: Adapter, arrays: list[Array], scalars: Mapping[str, Any]) -> list[Any]:
        """`arrays` are the inputs, and then the results unless the adapter is to make them."""
        binding = bind(self.plan, arrays, scalars)
        check_addresses(self.plan, binding, [array.address for array in arrays])
        return adapter.run(self, binding, arrays)

    def call(
        self, inputs: Sequence[Any], out: Any, stream: Any, scalars: Mapping[str, Any], host: OnHost | None = None
    ) -> list[Any]:
        """Takes the caller's own arrays. With `host`, they must be on the host."""
        outputs = check_counts(self.plan, inputs, out)
        values = inputs if outputs is None else [*inputs, *outputs]
        replays, may_replay = self.replays, stream is None and host is None
        if may_replay and (results := replays.last(values, scalars) or replays.search(values, scalars)):
            return results
        adapter = self._adapter(values, stream, host)
        named = enumerate(zip(values, self._given, strict=False))
        arrays = [adapter.read(*pair, place >= len(inputs)) for place, pair in named]
        made = self.run(adapter, arrays, scalars)
        # With no results, a replay could not tell that it has run.
        if may_replay and isinstance(adapter, OnTorch) and self.plan.results:
            arguments, loaded = Arguments({**dict(enumerate(values)), **scalars}, len(values)), adapter.loaded
            replays.learn(arguments, loaded, partial(replay_of, arguments, arrays, loaded, adapter.binding))
        if outputs is None and isinstance(adapter, OnHost) and any(map(host_arrays.is_torch, inputs)):
            return [host_arrays.to_torch(array) for array in made]
        return outputs or made

    def _adapter(self, values: Sequence[Any], stream: Any, host: OnHost | None) -> Adapter:
        places = [readers.place_of(buffer.name, value) for value, buffer in zip(values, self._given, strict=False)]
        for place, buffer in zip(places, self._given, strict=False):
            if place != places[0]:
                first, other = ("the host" if gpu is None else f"GPU {gpu[1]}" for gpu in (places[0], place))
                raise RockgenError(
                    f"all arrays must be on one device: {self._given[0].name} is on {first}, {buffer.name} on {other}"
                )
        if not places or places[0] is None:
            # Hazards cannot change an emulated result, so a plain call still runs a program saved with some.
            return host or (OnEmulator(hazards=False) if self.plan.can_emulate else RoundTrip(stream))
        if host is not None:
            raise RockgenError("the emulator takes host arrays, but these are on a GPU")
        if all(map(host_arrays.is_torch, values)):
            return OnTorch(self.load(*places[0]), stream)
        return OnDlpack(self.load(*places[0]), stream, values[0])


class OnTorch:
    """GPU tensors, with torch's allocator and stream."""

    def __init__(self, loaded: LoadedPlan, stream: Any = None) -> None:
        self.loaded, self._stream = loaded, stream

    def read(self, value: Any, buffer: Buffer, is_result: bool) -> Array:
        return readers.from_torch(buffer.name, value)

    def run(self, launcher: Launcher, binding: Binding, arrays: list[Array]) -> list[Any]:
        layouts, self.binding = result_layouts(missing_results(launcher.plan, binding, len(arrays))), binding
        launch = launcher.torch_launch(self.loaded, len(arrays))
        # torch's allocator must know the stream that its memory is used on.
        with nullcontext() if self._stream is None else self._on_stream(arrays[0].source.device):
            return launch(self.loaded.numbers(binding), layouts, *(array.address for array in arrays))

    def _on_stream(self, device: Any) -> Any:
        cuda, stream = sys.modules["torch"].cuda, self._stream
        if not isinstance(stream, cuda.Stream):
            handle = _stream_handle(stream)
            stream = cuda.ExternalStream(handle, device) if handle else cuda.default_stream(device)
        elif stream.device != device:  # torch would make it current on its own GPU, and leave ours on another stream.
            raise RockgenError(f"stream is on GPU {stream.device.index}, but the arrays are on GPU {device.index}")
        return cuda.stream(stream)


class OnDlpack:
    """GPU arrays of any other library. The results are of the same library as `first`, where it can import them."""

    def __init__(self, loaded: LoadedPlan, stream: Any, first: Any) -> None:
        library = sys.modules.get(type(first).__module__.partition(".")[0])
        if stream is None:  # DLPack has no notion of a current stream, but CuPy and torch have one for each GPU.
            cuda = getattr(library, "cuda", None)
            getter = getattr(cuda, "get_current_stream", None) or getattr(cuda, "current_stream", None)
            stream = getter(loaded.device.index) if getter else 0
        self._loaded, self._stream, self._handle = loaded, stream, _stream_handle(stream)
        self._namespace = first.__array_namespace__() if hasattr(first, "__array_namespace__") else library

    def read(self, value: Any, buffer: Buffer, is_result: bool) -> Array:
        return dlpack.borrow(buffer.name, value, self._loaded.device.vendor, self._handle)

    def run(self, launcher: Launcher, binding: Binding, arrays: list[Array]) -> list[Any]:
        device, stream = self._loaded.device, self._handle
        missing = missing_results(launcher.plan, binding, len(arrays))
        made = [dlpack.DeviceArray(device, *result, stream) for result in missing]
        workspace = dlpack.DeviceArray(device, (size,), "i8", stream) if (size := binding.workspace_bytes) else None
        addresses = [array.address for array in arrays] + [array.address for array in made]
        self._loaded.run(binding, addresses, workspace.address if workspace else 0, stream)
        for array in made:
            array.keep_alive(self._stream)
        return [getattr(self._namespace, "from_dlpack", lambda same: same)(array) for array in made]


class OnHost:
    """Host memory. The results and the workspace start poisoned, so that an element that no kernel writes shows."""

    def read(self, value: Any, buffer: Buffer, is_result: bool) -> Array:
        return readers.from_host(value, buffer, is_result)

    def run(self, launcher: Launcher, binding: Binding, arrays: list[Array]) -> list[Any]:
        made = [host_arrays.aligned_empty(*result) for result in missing_results(launcher.plan, binding, len(arrays))]
        memory = [array.source for array in arrays] + made
        count = len(launcher.plan.arguments)
        updated = {array.address for array in arrays[:count]}
        for index, result in zip(launcher.plan.results, memory[count:], strict=True):
            if result.ctypes.data not in updated and not launcher.plan.buffers[index].is_updated:
                emulated.poison(result)
        self._execute(launcher, binding, memory)
        return made

    def _execute(self, launcher: Launcher, binding: Binding, memory: list[np.ndarray]) -> None:
        raise NotImplementedError


class OnEmulator(OnHost):
    def __init__(self, **checks: bool) -> None:
        """`checks` are the sanitizer's switches."""
        self._checks = {"sanitize": True, **checks}

    def run(self, launcher: Launcher, binding: Binding, arrays: list[Array]) -> list[Any]:
        workload.require_little_work(launcher.plan, binding, {array.name: array.source for array in arrays})
        return super().run(launcher, binding, arrays)

    def _execute(self, launcher: Launcher, binding: Binding, memory: list[np.ndarray]) -> None:
        self.counters = emulated.run(launcher.plan, binding, memory, launcher.host_steps, **self._checks)


class RoundTrip(OnHost):
    """Host arrays go to the GPU and back."""

    def __init__(self, stream: Any = None) -> None:
        self._stream = 0 if stream is None else _stream_handle(stream)

    def _execute(self, launcher: Launcher, binding: Binding, memory: list[np.ndarray]) -> None:
        plan, stream, count = launcher.plan, self._stream, len(launcher.plan.arguments)
        if (device := find_device(plan.vendor)) is None:
            raise RockgenError(
                f"a program for {plan.arch} needs its GPU and cuda-bindings, and this machine lacks one of them; "
                "the emulator runs AMD targets, such as gfx942"
            )
        loaded, sizes = launcher.load(device.vendor, device.index), [binding.nbytes[at] for at in plan.parameters]
        spans = [*map(_span, memory, sizes), np.full(binding.workspace_bytes, -1, np.int8)]
        *copies, workspace = (dlpack.DeviceArray.from_numpy(device, span, "i8", stream) for span in spans)
        loaded.run(binding, [copy.address for copy in copies], workspace.address, stream)
        may_interleave = any(np.may_share_memory(*pair) for pair in combinations(spans[count:-1], 2))
        copy_back(copies[count:], spans[count:-1], may_interleave)


def copy_back(copies: Sequence[Any], spans: Sequence[np.ndarray], may_interleave: bool) -> None:
    """Where results lie between each other, each one's copy holds the others' old bytes. So only changes go back."""
    targets = [np.empty_like(span) for span in spans] if may_interleave else spans
    for copy, target in zip(copies, targets, strict=True):
        copy.copy_to(target)
    if may_interleave:
        for span, new, changed in zip(spans, targets, list(map(np.not_equal, spans, targets)), strict=True):
            np.copyto(span, new, where=changed)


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


def _span(array: np.ndarray, nbytes: int) -> np.ndarray:
    """The bytes from the array's first element to its last."""
    first = np.atleast_1d(array)[(slice(1),) * max(array.ndim, 1)].reshape(-1).view(np.int8)
    return np.lib.stride_tricks.as_strided(first, (nbytes,), (1,))
