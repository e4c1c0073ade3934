"""Runs a plan on host memory: kernels on the emulator, host steps through MLIR."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from rockgen.errors import RockgenError
from rockgen.runtime.binding import Binding, LaunchNumbers
from rockgen.runtime.host_arrays import aligned_empty, numpy_dtype
from rockgen.runtime.plan import Copy, HostStep, Launch, Plan


class HostSteps:
    """Compiles each host step at its first use."""

    def __init__(self) -> None:
        self._compiled: dict[str, Any] = {}

    def compile(self, step: HostStep) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
        if step.source not in self._compiled:
            try:
                from rockgen.runtime.host_function import HostFunction
            except ModuleNotFoundError as error:
                raise RockgenError(f"this program has host ops, which need {error.name}: it is not installed") from None
            self._compiled[step.source] = HostFunction.from_text(step.source)
        return self._compiled[step.source]


def poison(array: np.ndarray) -> None:
    """All ones is a NaN in every float type that a kernel writes, so an element that it skips shows."""
    array.view(f"int{8 * array.itemsize}")[...] = -1


def run(plan: Plan, binding: Binding, given: Sequence[np.ndarray], host_steps: HostSteps, **checks: bool) -> Any:
    """`given` holds the arguments and the results. Returns the summed counters, or None if no kernel ran.

    `checks` are the sanitizer's switches of a launch.
    """
    arrays = dict(zip(plan.parameters, given, strict=True))
    workspace, unwritten = aligned_empty((binding.workspace_bytes,), "i8"), set(plan.workspaces)
    for index, offset in zip(plan.workspaces, binding.workspace_offsets, strict=True):
        own = workspace[offset:][: binding.nbytes[index]]
        arrays[index] = own.view(numpy_dtype(plan.buffers[index].dtype)).reshape(binding.shapes[index])
    for index, data in plan.constants:
        arrays[index] = aligned_empty(binding.shapes[index], plan.buffers[index].dtype)
        arrays[index].reshape(-1)[:] = np.frombuffer(data, numpy_dtype(plan.buffers[index].dtype))
    total = None
    for step, numbers in zip(plan.steps, binding.launches, strict=True):
        for index in unwritten.intersection(step.outputs):
            poison(arrays[index])
        unwritten.difference_update(step.outputs)
        if isinstance(step, Copy):
            arrays[step.destination][...] = arrays[step.source].reshape(arrays[step.destination].shape)
        elif isinstance(step, HostStep):
            results = host_steps.compile(step)([arrays[index] for index in step.inputs])
            for index, result in zip(step.outputs, results, strict=True):
                arrays[index][...] = result.reshape(arrays[index].shape)
        elif numbers is not None and 0 not in numbers.grid:
            counters = _launch(plan, binding, step, numbers, arrays, **checks)
            total = counters if total is None else total + counters
    return total


def _launch(
    plan: Plan, binding: Binding, launch: Launch, numbers: LaunchNumbers, arrays: dict[int, np.ndarray], **checks: bool
) -> Any:
    from rockgen.emulator import Memory

    memory, parameters = Memory(), launch.inputs + launch.outputs
    for index in dict.fromkeys(parameters):
        address = arrays[index].ctypes.data
        memory.map_range(plan.buffers[index].name, address, binding.nbytes[index], index in launch.outputs)
    pointers = [arrays[index].ctypes.data for index in parameters]
    packed = struct.pack("".join(launch.parameter_formats), *pointers, *numbers.scalars)
    kernel = _decoded(launch.kernel.assembly, launch.kernel.name)
    return kernel.launch(
        memory, packed, numbers.grid, launch.kernel.block, dynamic_lds=launch.dynamic_lds_bytes, **checks
    )


@lru_cache(maxsize=32)
def _decoded(assembly: str, name: str) -> Any:
    from rockgen.emulator import decode

    return decode(assembly, name)
