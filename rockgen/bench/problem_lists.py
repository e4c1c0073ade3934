"""Runs the problems of a list: checked and timed on their GPU, or compiled and counted without it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from rockgen.bench.records import Record, config_of, name_of, problem_key
from rockgen.bench.trials import TIMEOUT
from rockgen.driver import cached_plan, lookup
from rockgen.driver.database import Chip
from rockgen.driver.options import Options
from rockgen.driver.source import read_source
from rockgen.errors import RockgenError
from rockgen.frontends.problem import Problem
from rockgen.frontends.problem_fields import DYNAMIC_FIELDS
from rockgen.program import Program
from rockgen.tuning import timing
from rockgen.workers import Failure, Workers, default_count


def run_list(
    problems: Sequence[Problem], options: Options, repeats: int | None, deadline: float = math.inf
) -> Iterator[tuple[int, Record]]:
    """Yields each problem's place in the list and its record, as it ends. Without `repeats` nothing is timed."""
    with closing(Workers(default_count(), TIMEOUT)) as workers, closing(Workers(1, TIMEOUT)) as gpu:
        if repeats and (failure := gpu.run_one(timing.require_torch)):
            raise RockgenError(failure.reason)
        records = [_blank(problem, options) for problem in problems]
        compiling = {place: partial(_counted, problem, options) for place, problem in enumerate(problems)}
        timings = {}
        for place, counted in workers.run(compiling, deadline):
            if isinstance(counted, Failure):
                yield place, replace(records[place], failure=counted.reason)
            elif repeats:
                timings[place] = partial(_timed, problems[place], options, counted, repeats)
            else:
                yield place, counted
        for place, timed in gpu.run(dict(sorted(timings.items())), deadline):
            yield place, replace(records[place], failure=timed.reason) if isinstance(timed, Failure) else timed


def _blank(problem: Problem, options: Options) -> Record:
    key, chip = problem_key(problem), Chip.named(options.arch, options.num_cu, options.num_chiplets)
    name = " ".join(
        [name_of(key), *["lengths"] * bool(problem.spec.masks.bounds), *filter(problem.given.get, DYNAMIC_FIELDS)]
    )
    return Record(
        key,
        *chip,
        name=name,
        flops=problem.spec.flops(problem.lengths),
        bytes_moved=problem.spec.bytes_moved(problem.lengths),
    )


def _compile(problem: Problem, options: Options) -> Program:
    return Program(lookup.tuned_plan(read_source(problem), options, cached_plan))


def _counted(problem: Problem, options: Options) -> Record:
    program, record = _compile(problem, options), _blank(problem, options)
    # The small kernels before and after the attention's have no LDS.
    kernel = max(program.report["kernels"], key=lambda kernel: kernel["lds_bytes"])
    record.config = config_of(program.report["attentions"][0]["tiling"])
    record.registers, record.spills, record.lds_bytes = kernel["registers"], kernel["spills"], kernel["lds_bytes"]
    if program.plan.vendor == "amd":
        from rockgen.emulator.census import census
        from rockgen.emulator.faults import EmulatorError

        with suppress(EmulatorError):  # It has no loop with a matrix instruction.
            record.census = census(program.kernels[0].assembly, kernel["name"]).per_mflop
    return record


def _timed(problem: Problem, options: Options, record: Record, repeats: int) -> Record:
    import torch

    timer = timing.timer()
    timer.repeats = repeats
    record.set_time(timer.microseconds(timing.checked_graph(problem, _compile(problem, options))))
    record.device = torch.cuda.get_device_name()
    record.read_terabytes, record.matmul_tflops = (ceiling / 1e12 for ceiling in timer.ceilings)
    return record
