"""Compiles one sample and checks it as `rockgen -pv` does."""

from __future__ import annotations

from functools import partial

from rockgen import driver
from rockgen.emulator import EmulatorError
from rockgen.errors import RockgenError
from rockgen.runtime.device import DeviceError
from rockgen.sweep.sample import Sample
from rockgen.sweep.workers import Failure, Place
from rockgen.verify.data import DataOptions
from rockgen.verify.harness import run_problem
from rockgen.verify.problems import check_problem


def check(sample: Sample, place: Place) -> Failure | None:
    program = driver.compile(sample.problem, arch=sample.arch, perf_config=sample.perf_config, **sample.chip)
    if host_ops := program.plan.report["host_ops"]:
        return Failure("host ops", f"left outside the kernels: {', '.join(host_ops)}")
    if place is Place.NOWHERE:
        return None
    problem, data = sample.problem, DataOptions(**sample.data)
    try:
        outcome = check_problem(problem, partial(run_problem, problem, program, on_gpu=place is Place.GPU), data)
    except RockgenError as error:
        kind = "sanitizer" if isinstance(error, EmulatorError) else "GPU" if isinstance(error, DeviceError) else "run"
        return Failure(kind, str(error))
    return None if outcome.passed else Failure("mismatch", outcome.reasons[0])
