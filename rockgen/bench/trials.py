"""A trial is one contender on one shape. Trials compile on all cores before the timing starts, into caches on disk."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import rockgen
from rockgen.bench.results import OURS
from rockgen.bench.shapes import Shape
from rockgen.runtime.device import current_device
from rockgen.workers import Job, Workers, default_count

TIMEOUT = 600
# Each worker holds a GPU context, and for a peer a shape's data.
_MAX_WORKERS = 12


@dataclass(frozen=True)
class Trial:
    shape: Shape
    contender: str = OURS
    perf_config: str | None = None  # None is the default configuration.

    @property
    def is_ours(self) -> bool:
        return self.contender == OURS

    def compile(self, arch: str | None) -> rockgen.Program:
        from rockgen.calls import compile_call

        problem = self.shape.problem
        if not problem.dynamic:
            return rockgen.compile(problem, arch=arch, perf_config=self.perf_config)
        if problem.backward:
            compile_call(self.shape.forward.call, arch)
        return compile_call(self.shape.call, arch, self.perf_config)

    def __str__(self) -> str:
        return f"{self.shape.name} {(self.perf_config or '') if self.is_ours else self.contender}".strip()


def in_parallel(jobs: Mapping[Any, Job], deadline: float = math.inf) -> Iterator[tuple[Any, Any]]:
    with closing(Workers(min(default_count(), _MAX_WORKERS), TIMEOUT)) as workers:
        yield from workers.run(jobs, deadline)


def compile_all(trials: Sequence[Trial], arch: str) -> Iterator[tuple[Trial, Any]]:
    """Yields each of our trials as it ends, with a Failure if it cannot be compiled."""
    return in_parallel({trial: partial(_compile, trial, arch, load=False) for trial in trials})


def warm_up_jobs(trials: Sequence[Trial], arch: str | None) -> dict[Trial, Job]:
    """The slowest come first. The run itself does all of this again from the caches, and reports what fails."""
    jobs: dict[Trial, Job] = {trial: partial(_compile_flex, trial) for trial in trials if trial.contender == "flex"}
    return jobs | {trial: partial(_compile, trial, arch, load=True) for trial in trials if trial.is_ours}


def _compile(trial: Trial, arch: str | None, load: bool) -> None:
    """NVIDIA's driver compiles PTX as it loads it."""
    plan = trial.compile(arch).plan
    if load:
        device = current_device(plan.vendor)
        with device.current():
            for launch in plan.launches:
                device.load(launch)


def _compile_flex(trial: Trial) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    import torch

    from rockgen.bench.backward_case import case_of
    from rockgen.bench.peers import set_up

    with torch.no_grad():
        set_up(trial.contender, case_of(trial.shape)).call()
    torch.cuda.empty_cache()
