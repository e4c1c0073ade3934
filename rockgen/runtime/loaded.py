"""A plan loaded on one GPU. It knows addresses and streams, and nothing of whose arrays they are."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from itertools import count, islice
from operator import itemgetter
from typing import Any

import numpy as np

from rockgen.errors import RockgenError
from rockgen.runtime.binding import Binding
from rockgen.runtime.device import Device
from rockgen.runtime.emulated import HostSteps
from rockgen.runtime.host_arrays import aligned_empty
from rockgen.runtime.plan import Copy, HostStep, Launch, Plan, Step, TensorMap

# An engine passes a few tensors per layer, at addresses that its allocator hands out again and again.
_CACHED_TENSOR_MAPS = 4096

_LoadedStep = Callable[[list[Any], int], None]
"""Takes the frame and the stream."""


def picker(places: Iterable[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """As itemgetter, but it always gives a tuple."""
    chosen = list(places)
    if len(chosen) > 1:
        return itemgetter(*chosen)
    return (lambda items: (items[chosen[0]],)) if chosen else lambda items: ()


class LoadedPlan:
    """Each step picks what it needs from one list, the frame: the buffers' addresses, and then the call's numbers."""

    def __init__(self, plan: Plan, device: Device, host_steps: HostSteps) -> None:
        if plan.launches and device.arch != plan.arch:
            raise RockgenError(
                f"{plan.name} was compiled for {plan.arch}, but GPU {device.index} ({device.name}) is {device.arch}"
            )
        self.plan, self.device, self._host_steps = plan, device, host_steps
        order = [*plan.parameters, *(index for index, _ in plan.constants), *plan.workspaces]
        self._slots = {index: slot for slot, index in enumerate(order)}
        self._offsets = slice(1, 1 + len(plan.workspaces))
        self._unused = count(len(order) + self._offsets.stop)
        with device.current():
            self._steps = [self._load(step) for step in plan.steps]
            self._constants = [device.constant(data) for _, data in plan.constants]

    def numbers(self, binding: Binding) -> list[Any]:
        """The workspace's size and offsets, and then each step's numbers, in the order in which it picks them."""
        numbers: list[Any] = [binding.workspace_bytes, *binding.workspace_offsets]
        for step, launch in zip(self.plan.steps, binding.launches, strict=True):
            if launch is None:
                numbers.append(binding.nbytes[step.source] if isinstance(step, Copy) else binding.shapes)
                continue
            numbers += launch.grid + launch.scalars
            for offset, sizes, strides in launch.tensor_maps:
                numbers += offset, *sizes, *strides
        return numbers

    def run(self, binding: Binding, given: list[int], workspace: int, stream: int) -> None:
        """Queues the steps. `given` holds the addresses of the arguments and then of the results."""
        with self.device.current():
            self.queue(self.numbers(binding), given, workspace, stream)

    def queue(self, numbers: Sequence[Any], given: list[int], workspace: int, stream: int) -> None:
        """As `run`, for a caller that has the numbers, and whose current device this is."""
        frame = given + self._constants
        for offset in numbers[self._offsets]:
            frame.append(workspace + offset)
        frame += numbers
        for step in self._steps:
            step(frame, stream)

    def _load(self, step: Step) -> _LoadedStep:
        if isinstance(step, Launch):
            return self._load_launch(step)
        if isinstance(step, Copy):
            sides = picker([self._slots[step.destination], self._slots[step.source], next(self._unused)])
            return lambda frame, stream: self.device.copy(*sides(frame), stream)  # type: ignore[call-arg]
        self._host_steps.compile(step)  # Without MLIR this fails, which must not be between two launches.
        return partial(self._run_on_host, step, next(self._unused))

    def _load_launch(self, step: Launch) -> _LoadedStep:
        kernel, grid_of = self.device.load(step), picker(islice(self._unused, 3))
        pointers = [self._slots[index] for index in step.inputs + step.outputs]
        parameters_of = picker([*pointers, *islice(self._unused, len(step.scalars))])
        tensor_maps = [self._load_tensor_map(spec) for spec in step.tensor_maps]

        def launch(frame: list[Any], stream: int) -> None:
            if 0 not in (grid := grid_of(frame)):
                parameters = parameters_of(frame)
                for encoded, geometry_of in tensor_maps:
                    parameters += encoded(*geometry_of(frame))
                kernel(grid, stream, parameters)

        return launch

    def _load_tensor_map(self, spec: TensorMap) -> tuple[Callable[..., tuple[bytes]], Callable[..., tuple[int, ...]]]:
        @lru_cache(_CACHED_TENSOR_MAPS)
        def encoded(address: int, offset: int, *numbers: int) -> tuple[bytes]:
            rank = len(spec.sizes)
            return (self.device.encode_tensor_map(spec, address + offset, numbers[:rank], numbers[rank:]),)

        return encoded, picker([self._slots[spec.buffer], *islice(self._unused, 1 + len(spec.sizes + spec.strides))])

    def _run_on_host(self, step: HostStep, shapes: int, frame: list[Any], stream: int) -> None:
        inputs = [aligned_empty(frame[shapes][index], self.plan.buffers[index].dtype) for index in step.inputs]
        for index, array in zip(step.inputs, inputs, strict=True):
            self.device.copy(array.ctypes.data, frame[self._slots[index]], array.nbytes, stream)
        self.device.synchronize(stream)
        results = [np.ascontiguousarray(result) for result in self._host_steps.compile(step)(inputs)]
        for index, array in zip(step.outputs, results, strict=True):
            self.device.copy(frame[self._slots[index]], array.ctypes.data, array.nbytes, stream)
        self.device.synchronize(stream)
