"""Checks a range of samples as `rockgen -pv` does. Each runs in a worker, since a fault may abort LLVM or hang."""

from __future__ import annotations

import enum
import re
import traceback
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rockgen import cache, driver
from rockgen.driver.options import Options
from rockgen.errors import MachineError, RockgenError, Unsupported
from rockgen.passes.planning.backward_plan import choose_backward
from rockgen.passes.planning.tiling import PerfConfig
from rockgen.passes.targets import Target, lookup
from rockgen.runtime.device import DeviceError
from rockgen.verify.sweep.drawing import Sample, draw
from rockgen.verify.sweep.shrinker import shrink
from rockgen.verify.sweep.wishes import Choices, spell_choices
from rockgen.workers import Failure, Workers

# One fault can fail hundreds of samples, and a shrink costs as much as dozens.
MAX_SHRINKS = 10


class Place(enum.Enum):
    """Where a sample runs, once it is compiled."""

    EMULATOR = enum.auto()
    GPU = enum.auto()
    NOWHERE = enum.auto()


@dataclass(frozen=True)
class Result:
    """`failure` is that of `smallest`, which is the sample itself unless it was shrunk."""

    number: int
    sample: Sample
    smallest: Sample
    failure: Failure | None


@dataclass
class Sweep:
    seed: int
    targets: Sequence[Target]
    place: Place
    jobs: int
    timeout: float
    shrinks_left: int = MAX_SHRINKS
    backward: bool = False

    def run(self, numbers: range) -> Generator[Result]:
        """In order."""
        samples = ((number, draw(self.seed, number, self.targets, self.backward)) for number in numbers)
        jobs = (((number, sample), partial(_trial, sample, self.place)) for number, sample in samples)
        ended, following = {}, numbers.start
        with closing(Workers(self.jobs, self.timeout)) as workers, closing(workers.run(jobs)) as outcomes:
            for (number, sample), outcome in outcomes:
                ended[number] = sample, outcome
                while following in ended:
                    yield self._result(workers, following, *_settled(workers, *ended.pop(following)))
                    following += 1

    def _result(self, workers: Workers, number: int, sample: Sample, failure: Failure | None) -> Result:
        if failure is None or failure.kind == "timeout" or not failure.is_lasting or self.shrinks_left <= 0:
            return Result(number, sample, sample, failure)
        self.shrinks_left -= 1
        failures = [failure]

        def still_fails(smaller: Sample) -> bool:
            try:
                _, found = _settled(workers, smaller, workers.run_one(partial(_trial, smaller, self.place)))
            except driver.CompilerMissing:
                return False
            if found is None or _likeness(found) != _likeness(failure):
                return False
            failures.append(found)
            return True

        return Result(number, sample, shrink(sample, still_fails), failures[-1])


def _likeness(failure: Failure) -> tuple[str, str]:
    """The compiler's errors must agree in words too, or shrinking would end at some invalid configuration."""
    return failure.kind, re.sub(r"\d+", "", failure.reason)[:120] if failure.kind == "compile" else ""


def _settled(workers: Workers, sample: Sample, outcome: Any) -> tuple[Sample, Failure | None]:
    """A worker that was lost has not said which wishes it took."""
    if isinstance(outcome, driver.CompilerMissing):
        raise outcome
    if not isinstance(outcome, Failure):
        return outcome
    settled = workers.run_one(partial(_settle, sample)) if sample.wishes else sample
    if isinstance(settled, Failure):
        settled = replace(sample, wishes={}, choices=sample.wishes)
    return settled, replace(outcome, kind="GPU") if outcome.kind == "error" else outcome


def _trial(sample: Sample, place: Place) -> tuple[Sample, Failure | None] | driver.CompilerMissing:
    """A DeviceError goes on to the pool, which replaces the worker."""
    try:
        sample = _settle(sample)
        return sample, check(sample, place)
    except driver.CompilerMissing as error:
        return error
    except (DeviceError, MachineError):
        raise
    except RockgenError as error:
        return sample, Failure(str(error), "compile")
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        reason = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {error}"
        return sample, Failure(reason, "compile", is_lasting=not isinstance(error, MemoryError))


def check(sample: Sample, place: Place) -> Failure | None:
    from rockgen.emulator import EmulatorError
    from rockgen.verify.data import DataOptions
    from rockgen.verify.harness import run_problem
    from rockgen.verify.problems import check_problem

    program = driver.compile(sample.problem, arch=sample.arch, **sample.options)
    if host_ops := program.plan.report["host_ops"]:
        return Failure(f"left outside the kernels: {', '.join(host_ops)}", "host ops")
    if place is Place.NOWHERE:
        return None
    run = partial(run_problem, sample.problem, program, on_gpu=place is Place.GPU)
    try:
        outcome = check_problem(sample.problem, run, DataOptions(**sample.data))
    except (DeviceError, MachineError):
        raise
    except RockgenError as error:
        return Failure(str(error), "sanitizer" if isinstance(error, EmulatorError) else "run")
    return None if outcome.passed else Failure(outcome.reasons[0], "mismatch")


def _settle(sample: Sample) -> Sample:
    """Keeps the wishes that the planner accepts, so that no sample is thrown away.

    The answer is cached, so a machine with no compiler gets the configurations that were compiled for it.
    """
    if not sample.wishes:
        return sample
    key = cache.key(repr(sample).encode(), {})
    if (granted := cache.fetch_note(key)) is None:
        granted = " ".join(_granted(sample))
        cache.store_note(key, granted)
    choices = {name: value for name, value in sample.wishes.items() if name in granted.split()}
    return replace(sample, wishes={}, choices=choices)


def _granted(sample: Sample) -> Choices:
    driver.require_compiler()
    from rockgen.driver.attentions import attentions_in
    from rockgen.passes.planning.choose import choose_plan

    if sample.problem.backward:
        spec, target = sample.problem.call.spec, lookup(sample.arch)
        return _fitting(sample.wishes, {}, lambda config: choose_backward(spec, target, config, 0))
    with attentions_in(driver.read_source(sample.problem), Options(sample.arch, **sample.chip)) as (attentions, target):
        if not attentions:
            return {}
        typical = attentions[0].typical()
        fixed: Choices = {"splits": typical.merged_splits} if typical.merged_splits else {}
        return _fitting(sample.wishes, fixed, lambda config: choose_plan(typical, target, PerfConfig.parse(config)))


def _fitting(wishes: Choices, fixed: Choices, plan: Callable[[str], object]) -> Choices:
    """Each wish that fits with those before it. A second round grants those that needed a later one."""
    granted: Choices = {}
    for name, value in [*wishes.items()] * 2:
        if name in granted or name in fixed:
            continue
        try:
            plan(spell_choices(fixed | granted | {name: value}))
        except Unsupported:
            continue
        except Exception:
            return granted | {name: value}  # A fault of the planner's, which the sample's command must show.
        granted[name] = value
    return granted
