"""Checks and times one trial."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch

import rockgen
from rockgen.bench import peers
from rockgen.bench.cases import MAX_ROW_ERROR
from rockgen.bench.results import Measurement
from rockgen.bench.running import WRONG_OUTPUT, failure_recorded, require_working_gpu
from rockgen.bench.serving_cases import ServingCase
from rockgen.bench.serving_goals import Trial
from rockgen.tuning.timer import Timer

_HOST_WARM_UPS, _HOST_CALLS = 20, 200


def measure(trial: Trial, timer: Timer, arch: str | None) -> Measurement:
    """For a trial on the host, `microseconds` is the CPU's time."""
    measurement = Measurement(str(trial))
    with failure_recorded(measurement), torch.no_grad():
        case = ServingCase(trial)
        take_time: Callable[[], float]
        if trial.on_host:
            times, output = _host_times(trial, case, arch)
            take_time = partial(median, times)
        else:
            graph, output = timer.capture(_call(trial, case, arch))
            take_time = partial(timer.microseconds, graph)
        if (error := case.error(output)) <= MAX_ROW_ERROR:
            measurement.error, measurement.microseconds = error, take_time()
        else:
            measurement.failure = f"{WRONG_OUTPUT}: a row is off by {error:.3g} of its norm"
    require_working_gpu(trial.shape, measurement)
    return measurement


def _call(trial: Trial, case: ServingCase, arch: str | None) -> peers.Call:
    if trial.way == "flex":
        return peers.flex_attention(case)
    if trial.way == "static":
        return partial(trial.compile(arch), case.q, case.k, case.v, *[case.last_valid] * trial.shape.ragged)
    return _attention(arch, **case.keywords)


def _attention(arch: str | None, q: Any, k: Any, v: Any, **options: Any) -> peers.Call:
    return partial(rockgen.attention, q, k, v, **options, arch=arch)


def _host_times(trial: Trial, case: ServingCase, arch: str | None) -> tuple[list[float], Any]:
    """The microseconds of each call after the warm-up, and the last output."""
    count, times = _HOST_WARM_UPS + _HOST_CALLS, []
    keywords = case.growing(count) if trial.grows else [case.keywords] * count
    for call in [_attention(arch, **item) for item in keywords]:
        start = time.perf_counter()
        output = call()
        times.append((time.perf_counter() - start) * 1e6)
    torch.cuda.synchronize()
    return times[_HOST_WARM_UPS:], output
