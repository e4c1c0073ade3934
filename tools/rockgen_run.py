"""The part of the rockgen command that runs a program: -pv, -ph, -pr, -pvr and -pi."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np

from rockgen import driver
from rockgen.errors import RockgenError
from rockgen.frontends.problem import Problem
from rockgen.program import Program
from rockgen.tools.console import note, write_output
from rockgen.verify.compare import Outcome, Thresholds
from rockgen.verify.data import DataOptions, problem_inputs
from rockgen.verify.floats import is_float
from rockgen.verify.problems import check_problem
from rockgen.verify.running import (
    require_little_work,
    require_small_buffers,
    require_small_problem,
    run_problem,
    run_program,
)

_PRINTED_AT_ONCE = 2**16

_Subject = Problem | driver.Source


class _NoKernel(RockgenError):
    """It fails the run, but the file's other functions are still checked."""


def run(source: _Subject, options: Mapping[str, Any], values: Mapping[str, Any]) -> bool:
    """Compiles, runs and prints as the flags in `values` say. Returns False on a mismatch."""
    if not isinstance(source, driver.Source) or options["function"] is not None:
        return _run_function(source, options, values)
    from rockgen.verify.graph_roles import entry_points

    names, passed = entry_points(source), True
    for name in names:
        if len(names) > 1:
            write_output(f"@{name}:\n")
        try:
            passed &= _run_function(source, {**options, "function": name}, values)
        except _NoKernel as error:
            print(f"rockgen: error: {error}", file=sys.stderr)
            passed = False
    return passed


def _run_function(source: _Subject, options: Mapping[str, Any], values: Mapping[str, Any]) -> bool:
    data, thresholds = _from_flags(DataOptions, values), _from_flags(Thresholds, values)
    checks = values.get("pv") or values.get("pvr")
    repeats = values.get("kernel_repeats", 1)
    if isinstance(source, Problem):
        program, outcome = _run_problem(source, options, data, thresholds if checks else None)
        _repeat(partial(run_problem, source, program, outcome.inputs), repeats)
    else:
        program, outcome = _run_graph(source, options, data, thresholds if checks else None, values)
        _repeat(partial(run_program, program, outcome.inputs), repeats)

    if values.get("pi"):
        _print_arrays("input ", {b.name: array for b, array in zip(program.arguments, outcome.inputs, strict=True)})
    write_output("".join(f"{verdict}\n" for verdict in outcome.verdicts))
    if values.get("pr"):
        _print_arrays("", outcome.results)
    if values.get("pvr"):
        _print_arrays("reference for ", outcome.references)
    for reason in outcome.reasons:
        print(f"rockgen: mismatch: {reason}", file=sys.stderr)
    if not any(map(values.get, ("pv", "pvr", "pr", "pi"))) and program.kernels:
        note(f"{program.name} ran for {program.arch}; -pv checks the results and -pr prints them")
    return outcome.passed or not checks


def _from_flags(record: type, values: Mapping[str, Any]) -> Any:
    return record(**{field.name: values[field.name] for field in fields(record) if field.name in values})


def _run_problem(
    problem: Problem, options: Mapping[str, Any], data: DataOptions, thresholds: Thresholds | None
) -> tuple[Program, Outcome]:
    """Without thresholds nothing is compared."""
    require_small_problem(problem)
    program = driver.compile(problem, **options)
    if thresholds is not None:
        return program, check_problem(problem, partial(run_problem, problem, program), data, thresholds)
    inputs = problem_inputs(problem, data)
    named = zip(("o", "lse"), run_problem(problem, program, inputs), strict=False)
    return program, Outcome(inputs, dict(reversed(list(named))))  # LSE first, as in the kernel's arguments.


def _run_graph(
    source: driver.Source,
    options: Mapping[str, Any],
    data: DataOptions,
    thresholds: Thresholds | None,
    values: Mapping[str, Any],
) -> tuple[Program, Outcome]:
    # These load MLIR, which a cached Problem does without.
    from rockgen.verify.graph_data import graph_inputs
    from rockgen.verify.graph_reference import GraphReference
    from rockgen.verify.graph_roles import BOUNDS, attentions_of
    from rockgen.verify.graphs import check_graph

    program = driver.compile(source, **options)
    for remark in program.plan.report.get("not_taken", ()):
        print(f"rockgen: remark: {remark}", file=sys.stderr)
    if not program.kernels:
        problem = f"no kernel was made for @{program.name}"
        if thresholds is not None:
            raise _NoKernel(f"{problem}, so there is nothing to check: rockgen found no attention that it can take")
        note(f"{problem}: all of it runs on the host")
    require_small_buffers(program.arguments, program.results)
    attentions = attentions_of(source, program.name)
    reference = None if thresholds is None else GraphReference(source, program.name)
    require_little_work(sum(attention.multiply_adds for attention in attentions))
    bounds = {key: values[key] for key in BOUNDS if key in values}
    inputs = graph_inputs(
        program.arguments, attentions, data, bounds, "rand_min_int" in values or "rand_max_int" in values
    )
    if reference is not None:
        return program, check_graph(program, reference, attentions, inputs, thresholds)
    results = run_program(program, inputs)
    return program, Outcome(inputs, {f"result {index}": result for index, result in enumerate(results)})


def _repeat(run_once: Callable[[], Sequence[np.ndarray]], count: int) -> None:
    first = None
    for number in range(1, count + 1 if count > 1 else 0):
        results = [result.tobytes() for result in run_once()]
        if results != (first := first or results):
            raise RockgenError(f"run {number} of {count} gave other results than the first")


def _print_arrays(prefix: str, arrays: Mapping[str, np.ndarray]) -> None:
    """A heading, then all elements on one line, spaced as rocMLIR's scripts expect them."""
    for name, array in arrays.items():
        write_output(f"{prefix}{name}, shape {'x'.join(map(str, array.shape))}:\n[")
        flat, spelling = array.reshape(-1), "g" if is_float(array.dtype) else "d"
        for start in range(0, flat.size, _PRINTED_AT_ONCE):
            chunk = flat[start : start + _PRINTED_AT_ONCE].tolist()
            write_output(",  " * bool(start) + ",  ".join(format(value + 0, spelling) for value in chunk))
        write_output("]\n")
