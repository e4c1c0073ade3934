"""A plan loaded on one GPU. It knows addresses and streams, and nothing of whose arrays they are."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import count, islice
from operator import itemgetter
from struct import Struct
from typing import Any

import numpy as np

from rockgen.errors import RockgenError
from rockgen.runtime.binding import Binding
from rockgen.runtime.device import Device
from rockgen.runtime.emulated import HostSteps
from rockgen.runtime.host_arrays import aligned_empty
from rockgen.runtime.plan import Copy, HostStep, Launch, Plan, Step, TensorMap

# An engine passes a few tensors per layer, at addresses that its allocator hands out again and again.
_CACHED_ADDRESSES = 4096

Picker = Callable[[Sequence[Any]], tuple[Any, ...]]
_Run = Callable[[Sequence[int], int, Any], None]  # As a LoadedKernel.
_LoadedStep = tuple[_Run, Picker, Picker, list[tuple["_TensorMaps", Picker]], Callable[..., Any]]
"""What to call; what picks its grid, its parameters and the numbers of each tensor map; and what packs those."""
_Call = tuple[_Run, tuple[Any, ...], Any]  # With its grid and its packed parameters.
_NO_CALLS: tuple[None, list[_Call]] = None, []


def picker(places: Iterable[int]) -> Picker:
    """As itemgetter, but it always gives a tuple."""
    chosen = list(places)
    if len(chosen) > 1:
        return itemgetter(*chosen)
    return (lambda items: (items[chosen[0]],)) if chosen else lambda items: ()


def _unpacked(*parameters: Any) -> tuple[Any, ...]:
    return parameters


class _TensorMaps(dict[tuple[int, bytes], tuple[bytes]]):
    """One parameter's encodings, by the buffer's address and the packed offset, sizes and strides."""

    def __init__(self, device: Device, spec: TensorMap) -> None:
        self._device, self._spec = device, spec

    def __missing__(self, key: tuple[int, bytes]) -> tuple[bytes]:
        if len(self) >= _CACHED_ADDRESSES:
            self.clear()
        (offset, *numbers), rank = memoryview(key[1]).cast("q"), len(self._spec.sizes)
        encoded = self._device.encode_tensor_map(self._spec, key[0] + offset, numbers[:rank], numbers[rank:])
        self[key] = found = (encoded,)
        return found


class LoadedPlan:
    """Each step picks what it needs from one list, the frame: the buffers' addresses, and then the call's numbers."""

    def __init__(self, plan: Plan, device: Device, host_steps: HostSteps) -> None:
        if plan.launches and not device.runs(plan.arch):
            raise RockgenError(
                f"{plan.name} was compiled for {plan.arch}, but GPU {device.index} ({device.name}) is {device.arch}"
            )
        self.plan, self.device, self._host_steps = plan, device, host_steps
        # The numbers end with the constants' addresses, so those are counted from the end.
        order = [*plan.parameters, *plan.workspaces]
        self._slots = {index: slot for slot, index in enumerate(order)}
        self._slots |= {index: slot for slot, (index, _) in enumerate(plan.constants, -len(plan.constants))}
        self._offsets = tuple(range(1, 1 + len(plan.workspaces)))
        self._unused = count(len(order) + 1 + len(self._offsets))
        # By the addresses: the numbers of the last call on them, and what it called.
        self._calls: dict[tuple[int, ...], tuple[Sequence[Any], list[_Call]]] = {}
        with device.current():
            self._steps = [self._load(step) for step in plan.steps]
            self._constants = [device.constant(data) for _, data in plan.constants]

    def numbers(
        self, binding: Binding, pack: Callable[..., Any] = lambda layout, *items: layout.pack(*items)
    ) -> list[Any]:
        """The workspace's size and offsets, and then each step's numbers, in the order in which it picks them.

        Scalars and a tensor map's numbers are packed to bytes, which a repeated call then need not do again.
        """
        numbers: list[Any] = [binding.workspace_bytes, *binding.workspace_offsets]
        for step, launch in zip(self.plan.steps, binding.launches, strict=True):
            if launch is None or not isinstance(step, Launch):
                numbers.append(binding.nbytes[step.source] if isinstance(step, Copy) else binding.shapes)
                continue
            numbers += *launch.grid, b"" if 0 in launch.grid else pack(step.scalar_layout, *launch.scalars)
            for offset, sizes, strides in launch.tensor_maps:
                numbers.append(pack(Struct(f"{1 + len(sizes + strides)}q"), offset, *sizes, *strides))
        return numbers + self._constants

    def run(self, binding: Binding, given: list[int], workspace: int, stream: int) -> None:
        """Queues the steps. `given` holds the addresses of the arguments and then of the results."""
        with self.device.current():
            self.queue(self.numbers(binding), given, workspace, stream)

    def queue(self, numbers: Sequence[Any], given: list[int], workspace: int, stream: int) -> None:
        """As `run`, where this device is current. `numbers` must never change."""
        last_numbers, calls = self._calls.get(key := (workspace, *given), _NO_CALLS)
        if numbers is not last_numbers:
            if len(self._calls) >= _CACHED_ADDRESSES:
                self._calls.clear()
            _, calls = self._calls[key] = numbers, self._calls_for(numbers, given, workspace)
        for run, grid, parameters in calls:
            run(grid, stream, parameters)

    def _calls_for(self, numbers: Sequence[Any], given: list[int], workspace: int) -> list[_Call]:
        frame, calls = given.copy(), []
        for place in self._offsets:
            frame.append(workspace + numbers[place])
        frame += numbers
        for run, grid_of, parameters_of, tensor_maps, pack in self._steps:
            if 0 not in (grid := grid_of(frame)):
                parameters = parameters_of(frame)
                for encoded, numbers_of in tensor_maps:
                    parameters += encoded[numbers_of(frame)]
                calls.append((run, grid, pack(*parameters)))
        return calls

    def _load(self, step: Step) -> _LoadedStep:
        def picks(buffers: Iterable[int], numbers: int) -> Picker:
            return picker([*(self._slots[index] for index in buffers), *islice(self._unused, numbers)])

        if isinstance(step, Copy):
            return self._copy, picks((), 0), picks((step.destination, step.source), 1), [], _unpacked
        if isinstance(step, HostStep):
            self._host_steps.compile(step)  # Without MLIR this fails, which must not be between two launches.
            return partial(self._run_on_host, step), picks((), 0), picks(step.inputs + step.outputs, 1), [], _unpacked
        grid_of, parameters_of = picks((), 3), picks(step.inputs + step.outputs, 1)
        tensor_maps = [(_TensorMaps(self.device, spec), picks([spec.buffer], 1)) for spec in step.tensor_maps]
        return self.device.load(step), grid_of, parameters_of, tensor_maps, step.parameter_layout.pack

    def _copy(self, _grid: Sequence[int], stream: int, parameters: Sequence[Any]) -> None:
        destination, source, nbytes = parameters
        if destination != source:
            self.device.copy(destination, source, nbytes, stream)

    def _run_on_host(self, step: HostStep, _grid: Sequence[int], stream: int, parameters: Sequence[Any]) -> None:
        *addresses, shapes = parameters
        inputs = [aligned_empty(shapes[index], self.plan.buffers[index].dtype) for index in step.inputs]
        for address, array in zip(addresses, inputs, strict=False):
            self.device.copy(array.ctypes.data, address, array.nbytes, stream)
        self.device.synchronize(stream)
        results = [np.ascontiguousarray(result) for result in self._host_steps.compile(step)(inputs)]
        for address, array in zip(addresses[len(inputs) :], results, strict=True):
            self.device.copy(address, array.ctypes.data, array.nbytes, stream)
        self.device.synchronize(stream)
