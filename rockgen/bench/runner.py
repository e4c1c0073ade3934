"""Checks and times one contender after another."""

from __future__ import annotations

import importlib.metadata
import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from statistics import median
from typing import Any

import torch
from torch.utils._pytree import tree_map

from rockgen.bench import peers
from rockgen.bench.backward_case import case_of, norm_difference
from rockgen.bench.case import MAX_ROW_ERROR, Call, Case
from rockgen.bench.results import DISAGREES, OUT_OF_TIME, WRONG_OUTPUT, Measurement, Results, Row
from rockgen.bench.trials import Trial
from rockgen.driver.database import Chip
from rockgen.driver.options import resolve
from rockgen.errors import RockgenError, require
from rockgen.tuning.timer import Timer
from rockgen.version import __version__

_HOST_WARM_UPS, _HOST_CALLS = 20, 200
_PEER_PACKAGES = ("triton", "nvidia-cudnn-frontend", "fa3-fwd", "flash-attn-3", "flashinfer-python")


class Runner:
    def __init__(self, arch: str | None, repeats: int, deadline: float = math.inf) -> None:
        """After `deadline`, on the monotonic clock, no further measurement starts."""
        self.arch, self.deadline, self.timer = arch, deadline, Timer(repeats)
        self.results = Results(torch.cuda.get_device_name(), _versions(), repeats, self.timer.read_bandwidth())
        options = resolve(arch, None, None, None, None)
        chip = Chip.named(options.arch, options.num_cu, options.num_chiplets)
        self.results.arch, self.results.compute_units, self.results.chiplets = chip
        self.results.matmul_rate = self.timer.matmul_rate()
        self._ours: Any = None  # Our output on the current case, once it has passed its check.

    def run(self, trials: Sequence[Trial]) -> Iterator[Measurement]:
        """Yields each trial's measurement as it ends, and adds it to its shape's row of the results."""
        rows = {}
        for shape, neighbours in groupby(trials, lambda trial: trial.shape):
            if shape not in rows:
                rows[shape] = Row(shape.name, shape.is_decode, shape.flops, shape.cache_bytes)
                rows[shape].baseline = shape.baseline and shape.baseline.name
                self.results.rows.append(rows[shape])
            case = None
            for trial in neighbours:
                with self.measuring(Measurement(trial.contender, trial.perf_config), str(trial)) as measurement:
                    if time.monotonic() > self.deadline:
                        raise RockgenError(OUT_OF_TIME)
                    case = case or case_of(shape)
                    self._measure(case, trial, measurement)
                rows[shape].measurements.append(measurement)
                yield measurement
            case = self._ours = None
            torch.cuda.empty_cache()

    @contextmanager
    def measuring(self, measurement: Measurement, name: str) -> Iterator[Measurement]:
        """Peers refuse shapes with every kind of exception. Only a fault of the GPU ends the run."""
        try:
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                yield measurement
        except Exception as error:
            measurement.failure = (str(error).strip() or type(error).__name__).splitlines()[0][:300]
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            raise RockgenError(f"{name} faulted the GPU: {str(error).splitlines()[0]}") from None

    def check_and_time(
        self, measurement: Measurement, call: Call, error_of: Callable[[Any], float], limit: float = MAX_ROW_ERROR
    ) -> Any:
        """Returns the call's output."""
        graph, output = self.timer.capture(call)
        if not (error := error_of(output)) <= limit:
            raise RockgenError(f"{WRONG_OUTPUT}: a row is off by {error:.3g} of its norm")
        measurement.error, measurement.microseconds = error, self.timer.microseconds(graph)
        return output

    def _measure_peer(self, case: Case, measurement: Measurement) -> None:
        def error_of(output: Any) -> float:
            if case.problem.dropout:
                require(self._ours is not None, "its dropout can be checked only against a result of ours")
                measurement.note = "drops other weights, so only the norms of its results are compared with ours"
                return norm_difference(output, self._ours)
            error = max(case.error(output), case.further_error(call))
            # Each of the two may be off by the limit.
            if error <= case.limit and self._ours is not None:
                difference = case.difference(output, self._ours)
                require(difference <= 2 * case.limit, f"{DISAGREES}: a row is off by {difference:.3g} of its norm")
            return error

        call, measurement.note = peers.set_up(measurement.contender, case)
        self.check_and_time(measurement, call, error_of, case.limit)

    def _measure(self, case: Case, trial: Trial, measurement: Measurement) -> None:
        if not trial.is_ours:
            self._measure_peer(case, measurement)
            return
        program = trial.compile(self.arch)
        measurement.tiling = next((item["tiling"] for item in program.plan.attention_entries), None)
        if host_ops := program.plan.report["host_ops"]:
            raise RockgenError(f"ops were left on the host: {', '.join(host_ops)}")
        calls = case.our_calls(program, _HOST_WARM_UPS + _HOST_CALLS, arch=self.arch, perf_config=trial.perf_config)

        def error_of(output: Any) -> float:
            return max(case.error(output), case.further_error(calls[-1]))

        output = self.check_and_time(measurement, lambda: case.output_of(calls[-1]()), error_of, case.limit)
        self._ours = tree_map(torch.clone, output)
        measurement.host_microseconds = median(list(map(_host_microseconds, calls))[_HOST_WARM_UPS:])


def _host_microseconds(call: Call) -> float:
    """How long the CPU takes to queue the call."""
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e6


def _versions() -> dict[str, str]:
    found = {"rockgen": __version__, "torch": torch.__version__}
    if number := torch.version.cuda and torch.backends.cudnn.version():
        found["cuDNN"] = f"{number // 10000}.{number // 100 % 100}.{number % 100}"
    for package in _PEER_PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found
