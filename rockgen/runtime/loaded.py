"""A plan loaded on one GPU. It knows addresses and streams, and nothing of whose arrays they are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from operator import itemgetter

import numpy as np

from rockgen.errors import RockgenError
from rockgen.runtime.binding import Binding
from rockgen.runtime.device import Device, LoadedKernel
from rockgen.runtime.emulated import HostSteps
from rockgen.runtime.host_arrays import aligned_empty
from rockgen.runtime.plan import Copy, HostStep, Launch, Plan, Step

# An engine passes a few tensors per layer, at addresses that its allocator hands out again and again.
_CACHED_TENSOR_MAPS = 4096


_LoadedStep = Callable[[Binding, list[int], int], None]
"""Takes the binding, the addresses and the stream."""


class LoadedPlan:
    """A call's addresses are one list: the arguments, the results, the constants and the workspaces."""

    def __init__(self, plan: Plan, device: Device, host_steps: HostSteps) -> None:
        if plan.launches and device.arch != plan.arch:
            raise RockgenError(
                f"{plan.name} was compiled for {plan.arch}, but GPU {device.index} ({device.name}) is {device.arch}"
            )
        self.plan, self.device, self._host_steps = plan, device, host_steps
        order = [*plan.arguments, *plan.results, *(index for index, _ in plan.constants), *plan.workspaces]
        self.slots = {index: slot for slot, index in enumerate(order)}
        # By the position of its step: a kernel, and what gives its tensor maps.
        self.kernels: dict[int, tuple[LoadedKernel, Callable[..., bytes]]] = {}
        with device.current():
            self._steps = [self._load(position, step) for position, step in enumerate(plan.steps)]
            self.constants = [device.constant(data) for _, data in plan.constants]

    def run(self, binding: Binding, given: list[int], workspace: int, stream: int) -> None:
        """Queues the steps. `given` holds the addresses of the arguments and then of the results."""
        addresses = given + self.constants
        for offset in binding.workspace_offsets:
            addresses.append(workspace + offset)
        previous = self.device.enter()
        try:
            for step in self._steps:
                step(binding, addresses, stream)
        finally:
            if previous is not None:
                self.device.leave(previous)

    def _load(self, position: int, step: Step) -> _LoadedStep:
        if isinstance(step, Launch):
            return self._load_launch(position, step)
        if isinstance(step, Copy):
            return partial(self._copy, step)
        self._host_steps.compile(step)  # Without MLIR this fails, which must not be between two launches.
        return partial(self._run_on_host, step)

    def _load_launch(self, position: int, step: Launch) -> _LoadedStep:
        kernel, slots = self.device.load(step), [self.slots[index] for index in step.inputs + step.outputs]
        pointers = itemgetter(*slots) if len(slots) > 1 else lambda addresses: (addresses[slots[0]],)
        map_slots = [self.slots[spec.buffer] for spec in step.tensor_maps]

        @lru_cache(_CACHED_TENSOR_MAPS)
        def tensor_map(which: int, address: int, geometry: tuple[int, Sequence[int], Sequence[int]]) -> bytes:
            offset, sizes, strides = geometry
            return self.device.encode_tensor_map(step.tensor_maps[which], address + offset, sizes, strides)

        self.kernels[position] = kernel, tensor_map

        def launch(binding: Binding, addresses: list[int], stream: int) -> None:
            if (numbers := binding.launches[position]) is None:
                return
            grid, scalars, geometries = numbers
            parameters = pointers(addresses) + scalars
            for which, geometry in enumerate(geometries):
                parameters += (tensor_map(which, addresses[map_slots[which]], geometry),)
            kernel(grid, stream, parameters)

        return launch

    def _copy(self, step: Copy, binding: Binding, addresses: list[int], stream: int) -> None:
        destination, source = addresses[self.slots[step.destination]], addresses[self.slots[step.source]]
        self.device.copy(destination, source, binding.nbytes[step.source], stream)

    def _run_on_host(self, step: HostStep, binding: Binding, addresses: list[int], stream: int) -> None:
        inputs = [aligned_empty(binding.shapes[index], self.plan.buffers[index].dtype) for index in step.inputs]
        for index, array in zip(step.inputs, inputs, strict=True):
            self.device.copy(array.ctypes.data, addresses[self.slots[index]], array.nbytes, stream)
        self.device.synchronize(stream)
        results = [np.ascontiguousarray(result) for result in self._host_steps.compile(step)(inputs)]
        for index, array in zip(step.outputs, results, strict=True):
            self.device.copy(addresses[self.slots[index]], array.ctypes.data, array.nbytes, stream)
        self.device.synchronize(stream)
