"""A plan loaded on one GPU. It knows addresses and streams, and nothing of whose arrays they are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from operator import call
from struct import Struct
from typing import Any

import numpy as np

from rockgen.errors import RockgenError
from rockgen.runtime.binding import Binding
from rockgen.runtime.device import Device
from rockgen.runtime.emulated import HostSteps
from rockgen.runtime.host_arrays import aligned_empty
from rockgen.runtime.plan import Copy, HostStep, Launch, Plan, Step, TensorMap
from rockgen.runtime.script import Script, listed

# An engine passes a few tensors per layer, at addresses that its allocator hands out again and again.
_CACHED_ADDRESSES = 4096


class _TensorMaps(dict[tuple[int, bytes], bytes]):
    """One parameter's encodings, by the address and the packed sizes and strides."""

    def __init__(self, device: Device, spec: TensorMap) -> None:
        self._encode = device.tensor_map_encoder(spec)

    def __missing__(self, key: tuple[int, bytes]) -> bytes:
        if len(self) >= _CACHED_ADDRESSES:
            self.clear()
        self[key] = found = self._encode(*key)
        return found


class LoadedPlan:
    def __init__(self, plan: Plan, device: Device, host_steps: HostSteps) -> None:
        if plan.launches and not device.runs(plan.arch):
            raise RockgenError(
                f"{plan.name} was compiled for {plan.arch}, but GPU {device.index} ({device.name}) is {device.arch}"
            )
        self.plan, self.device, self._host_steps = plan, device, host_steps
        with device.current():
            self._steps = [self._load(step) for step in plan.steps]
            self._constants = {index: device.constant(data) for index, data in plan.constants}

    def numbers(self, binding: Binding, apply: Callable[..., Any] = call) -> tuple[Any, ...]:
        """The workspace's size and offsets, and then each step's numbers.

        Scalars and a tensor map's numbers are packed to bytes, which a repeated call then need not do again.
        """
        numbers: list[Any] = [binding.workspace_bytes, *binding.workspace_offsets]
        for step, launch in zip(self.plan.steps, binding.launches, strict=True):
            if launch is None or not isinstance(step, Launch):
                numbers.append(binding.nbytes[step.source] if isinstance(step, Copy) else binding.shapes)
                continue
            numbers += launch.grid, b"" if 0 in launch.grid else apply(step.scalar_layout.pack, *launch.scalars)
            for offset, sizes, strides in launch.tensor_maps:
                numbers += offset, apply(Struct(f"{len(sizes + strides)}q").pack, *sizes, *strides)
        return tuple(numbers)

    def run(self, binding: Binding, given: list[int], workspace: int, stream: int) -> None:
        """Queues the steps. `given` holds the addresses of the arguments and then of the results."""
        with self.device.current():
            self.queue(self.numbers(binding), given, workspace, stream)

    @cached_property
    def queue(self) -> Callable[[Sequence[Any], Sequence[int], int, int], None]:
        """As `run`, where this device is current. In place of a binding it takes its `numbers`."""
        script = Script("numbers", "given", "workspace", "stream")
        given = [f"a{place}" for place in range(len(self.plan.parameters))]
        script.add(f"{listed(given)} = given")
        script.add(*self.queueing(script, given))
        return script.function()

    def queueing(self, script: Script, given: Sequence[str]) -> list[str]:
        """The lines of `queue`, for a script that has `numbers`, `workspace`, `stream` and these addresses."""
        plan, lines, numbers = self.plan, [], ["_"]

        def number() -> str:
            numbers.append(f"m{len(numbers)}")
            return numbers[-1]

        addresses = dict(zip(plan.parameters, given, strict=True))
        addresses |= {index: f"workspace + {number()}" for index in plan.workspaces}
        addresses |= {index: script.constant(address) for index, address in self._constants.items()}
        for step, (run, tensor_maps) in zip(plan.steps, self._steps, strict=True):
            pointers = [addresses[index] for index in step.inputs + step.outputs]
            if not isinstance(step, Launch):
                lines.append(f"{script.constant(run)}({listed(pointers)}, {number()}, stream)")
                continue
            grid, parameters = number(), [*pointers, number()]
            for spec, encoded in zip(step.tensor_maps, map(script.constant, tensor_maps), strict=True):
                parameters.append(f"{encoded}[{addresses[spec.buffer]} + {number()}, {number()}]")
            packed = script.constant(step.parameter_layout.pack) + listed(parameters)
            lines.append(f"if 0 not in {grid}: {script.constant(run)}({grid}, stream, {packed})")
        return [f"{listed(numbers)} = numbers", *lines]

    def _load(self, step: Step) -> tuple[Callable[..., None], list[_TensorMaps]]:
        if isinstance(step, Copy):
            return self._copy, []
        if isinstance(step, HostStep):
            self._host_steps.compile(step)  # Without MLIR this fails, which must not be between two launches.
            return partial(self._run_on_host, step), []
        return self.device.load(step), [_TensorMaps(self.device, spec) for spec in step.tensor_maps]

    def _copy(self, addresses: Sequence[int], nbytes: int, stream: int) -> None:
        source, destination = addresses
        if destination != source:
            self.device.copy(destination, source, nbytes, stream)

    def _run_on_host(self, step: HostStep, addresses: Sequence[int], shapes: Sequence[Any], stream: int) -> None:
        inputs = [aligned_empty(shapes[index], self.plan.buffers[index].dtype) for index in step.inputs]
        for address, array in zip(addresses, inputs, strict=False):
            self.device.copy(array.ctypes.data, address, array.nbytes, stream)
        self.device.synchronize(stream)
        results = [np.ascontiguousarray(result) for result in self._host_steps.compile(step)(inputs)]
        for address, array in zip(addresses[len(inputs) :], results, strict=True):
            self.device.copy(address, array.ctypes.data, array.nbytes, stream)
        self.device.synchronize(stream)
