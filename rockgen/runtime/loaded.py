"""A plan loaded on one GPU. It knows addresses and streams, and nothing of whose arrays they are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import call
from struct import Struct
from typing import Any

import numpy as np

from rockgen.errors import RockgenError
from rockgen.runtime.binding import Binding
from rockgen.runtime.device import Device
from rockgen.runtime.emulated import HostSteps
from rockgen.runtime.host_arrays import aligned_empty
from rockgen.runtime.plan import Copy, HostStep, Launch, Plan, TensorMap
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
    queue: Callable[[Sequence[Any], Sequence[int], int, int], None]
    """As `run`, where this device is current. In place of a binding it takes its `numbers`."""

    def __init__(self, plan: Plan, device: Device, host_steps: HostSteps) -> None:
        if plan.launches and not device.runs(plan.arch):
            raise RockgenError(
                f"{plan.name} was compiled for {plan.arch}, but GPU {device.index} ({device.name}) is {device.arch}"
            )
        self.plan, self.device, self._host_steps = plan, device, host_steps
        with device.current():
            self.queue = self._load()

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

    def _load(self) -> Callable[..., None]:
        plan, script = self.plan, Script("numbers", "given", "workspace", "stream")
        numbers, lines = ["_"], []

        def number() -> str:
            numbers.append(f"n{len(numbers)}")
            return numbers[-1]

        addresses = {index: f"a{place}" for place, index in enumerate(plan.parameters)}
        script.add(f"{listed(f'a{place}' for place in range(len(plan.parameters)))} = given")
        addresses |= {index: f"workspace + {number()}" for index in plan.workspaces}
        addresses |= {index: script.constant(self.device.constant(data)) for index, data in plan.constants}
        for step in plan.steps:
            pointers = [addresses[index] for index in step.inputs + step.outputs]
            if isinstance(step, Launch):
                run, pack = script.constant(self.device.load(step)), script.constant(step.parameter_layout.pack)
                grid, parameters = number(), [*pointers, number()]
                for spec in step.tensor_maps:
                    encoded = script.constant(_TensorMaps(self.device, spec))
                    parameters.append(f"{encoded}[{addresses[spec.buffer]} + {number()}, {number()}]")
                lines.append(f"if 0 not in {grid}: {run}({grid}, stream, {pack}{listed(parameters)})")
                continue
            if isinstance(step, HostStep):
                self._host_steps.compile(step)  # Without MLIR this fails, which must not be between two launches.
            run = script.constant(self._copy if isinstance(step, Copy) else partial(self._run_on_host, step))
            lines.append(f"{run}({listed(pointers)}, {number()}, stream)")
        script.add(f"{listed(numbers)} = numbers", *lines)
        return script.function()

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
