"""Checks and times one of the benchmark's shapes through the GPU's driver alone, with no torch."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import ceil
from typing import Any, cast

import numpy as np

from rockgen.bench.cycle_report import resident_workgroups
from rockgen.bench.shapes import Shape
from rockgen.core.dtypes import BF16
from rockgen.driver import cached_plan
from rockgen.driver.options import Options
from rockgen.driver.source import read_source
from rockgen.emulator import EmulatorError
from rockgen.emulator.assembly import parse_kernel
from rockgen.emulator.cycles import profile_loop
from rockgen.errors import RockgenError
from rockgen.frontends.problem import Problem
from rockgen.passes.targets import Target, lookup
from rockgen.passes.targets.target import SIMDS
from rockgen.program import Buffer, Program
from rockgen.runtime.binding import bind
from rockgen.runtime.device import Device, current_device
from rockgen.runtime.dlpack import DeviceArray, borrow
from rockgen.runtime.host_arrays import numpy_dtype
from rockgen.verify.data import problem_inputs, scalars_of
from rockgen.verify.problems import check_results

ROUNDS, ROUND_SECONDS, MOST_CALLS = 5, 0.05, 200


@dataclass(frozen=True)
class DeviceTime:
    microseconds: float
    host_microseconds: float
    """To launch a call. Where it is as long as the call, the GPU was waiting for the host."""
    modelled_cycles: float | None
    """That the main loop would need for all the shape's work, on all the SIMDs."""


def in_native_type(shape: Shape, target: Target) -> Shape:
    """In f16, on a chip that would have to widen bf16."""
    has_bf16 = any(instruction.dtype == BF16 for instruction in target.matrix_instructions)
    return shape if has_bf16 else replace(shape, problem=replace(shape.problem, dtype="f16"))


def compile_shape(shape: Shape, options: Options) -> Program:
    """The default kernel, whatever a tuning database says."""
    return Program(cached_plan(read_source(shape.problem), options))


def time_shape(shape: Shape, options: Options) -> DeviceTime:
    """Raises if the results are wrong. All heads hold the same data, so one head's reference serves the last."""
    program, problem = compile_shape(shape, options), shape.problem
    device, head = current_device(program.plan.vendor), _last_head(problem)
    own = problem_inputs(head)
    inputs = []
    for argument, values in zip(program.arguments, own, strict=True):
        if argument.name == "last_valid_kv_index":
            values = np.array(problem.last_valid_kv_index, np.int32)
        inputs.append(_repeated(device, values, _shape_of(argument, problem), str(argument.dtype)))
    (result,) = program.results
    dtype, one_head = str(result.dtype), (1,) * (len(result.shape) - 2) + (head.seq_len_q, head.head_dim_v)
    found = np.full(one_head, np.nan, numpy_dtype(dtype))
    out = _repeated(device, found, _shape_of(result, problem), dtype)
    scalars = scalars_of(problem) if problem.dynamic else {}
    with device.current():
        times = _times(device, _bound_call(program, [*inputs, out], scalars))
        device.copy(found.ctypes.data, out.address + out.nbytes - found.nbytes, found.nbytes, 0)
        device.synchronize(0)
    if not (outcome := check_results(head, own, [found])).passed:
        raise RockgenError(f"wrong results: {outcome.reasons[0]}")
    return DeviceTime(*times, _modelled_cycles(shape, program, device.compute_units))


def _last_head(problem: Problem) -> Problem:
    last = problem.last_valid_kv_index and problem.last_valid_kv_index[-1:]
    return replace(problem, g=1, num_heads_q=1, num_heads_kv=1, last_valid_kv_index=last)


def _shape_of(buffer: Buffer, problem: Problem) -> tuple[int, ...]:
    return cast(tuple[int, ...], problem.arrays[buffer.name].shape if problem.dynamic else buffer.shape)


def _repeated(device: Device, values: np.ndarray, shape: tuple[int, ...], dtype: str) -> DeviceArray:
    """The device doubles what it has, so the host never holds more than `values`."""
    array, values = DeviceArray(device, shape, dtype), np.ascontiguousarray(values)
    with device.current():
        device.copy(array.address, values.ctypes.data, filled := values.nbytes, 0)
        while filled < array.nbytes:
            device.copy(array.address + filled, array.address, min(filled, array.nbytes - filled), 0)
            filled *= 2
        device.synchronize(0)
    return array


def _bound_call(program: Program, given: list[DeviceArray], scalars: Mapping[str, Any]) -> Callable[[], None]:
    """Checked once: through DLPack, a call would take the host longer than a decode takes the GPU."""
    device, buffers = given[0].device, (*program.arguments, *program.results)
    arrays = [borrow(buffer.name, array, device.vendor, 0) for buffer, array in zip(buffers, given, strict=True)]
    loaded, binding = program.launcher.load(device.vendor, device.index), bind(program.plan, arrays, scalars)
    numbers, workspace = loaded.numbers(binding), DeviceArray(device, (binding.workspace_bytes,), "i8")
    return lambda: loaded.queue(numbers, [array.address for array in given], workspace.address, 0)


def _times(device: Device, call: Callable[[], object]) -> tuple[float, float]:
    """The median microseconds of a call among others in a row, and those of its launch."""

    def run(count: int) -> tuple[float, float]:
        start = time.perf_counter()
        for _ in range(count):
            call()
        launched = time.perf_counter()
        device.synchronize(0)
        return (time.perf_counter() - start) / count, (launched - start) / count

    run(1)
    count = min(ceil(ROUND_SECONDS / run(1)[0]), MOST_CALLS)
    whole, host = zip(*(run(count) for _ in range(ROUNDS)), strict=True)
    return statistics.median(whole) * 1e6, statistics.median(host) * 1e6


def _modelled_cycles(shape: Shape, program: Program, compute_units: int) -> float | None:
    """Only for prefill on an AMD matrix unit: the model has no memory to bound a decode."""
    target = lookup(program.arch)
    if shape.is_decode or target.vendor != "amd":
        return None
    kernel = max(program.kernels, key=lambda kernel: len(kernel.assembly))
    text, waves = parse_kernel(kernel.assembly, kernel.name), kernel.block[0] // target.wave_size
    try:
        loop = profile_loop(text, waves, resident_workgroups(text, waves))
    except EmulatorError:  # The model has no figures for this chip.
        return None
    simds = compute_units * SIMDS // target.lds_pools
    return shape.flops / (simds * loop.waves * loop.flops) * loop.cycles
