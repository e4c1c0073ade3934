"""Compiles and runs the call that serving flags describe, and checks it against the float64 reference."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from rockgen import driver
from rockgen.flags.serving_problem import ServingProblem
from rockgen.program import Program
from rockgen.serving import programs, running
from rockgen.verify import linear_reference, serving_reference
from rockgen.verify.compare import Expected, Outcome, Thresholds, compare
from rockgen.verify.data import DataOptions
from rockgen.verify.floats import epsilon
from rockgen.verify.problems import F32_EPSILON, ON_EDGE_DATA, with_edge_verdicts
from rockgen.verify.reference import Reference
from rockgen.verify.running import require_little_work, require_small_buffers
from rockgen.verify.serving_arrays import describe_call, layouts
from rockgen.verify.serving_data import EDGE_STEP, edge_arguments, random_arguments, with_stray_pages

# Takes the call's keywords. Returns the program's inputs, and its results by name.
Run = Callable[[Mapping[str, Any]], Outcome]

_WITH_STRAY_PAGES = " with entries outside the pool in the block table"


def source_of(problem: ServingProblem) -> driver.Source:
    return programs.source_of(describe_call(problem).call)


def require_small_call(problem: ServingProblem) -> None:
    attention, arrays = problem.attention, layouts(problem)
    output = arrays.pop("out", arrays["q"]._replace(shape=(*arrays["q"].shape[:3], attention.head_dim_v)))
    require_small_buffers(arrays.values(), [output])
    pairs = sum(len(problem.rows_of(entry)) * len(problem.visible_keys(entry)) for entry in range(attention.g))
    require_little_work(pairs * attention.num_heads_q * (attention.head_dim_qk + attention.head_dim_v))


def run_call(problem: ServingProblem, program: Callable[..., Any], arguments: Mapping[str, Any]) -> Outcome:
    """AMD kernels run on the emulator, and NVIDIA's on a GPU. Both start with poisoned results. LSE comes first."""
    request = describe_call(problem, arguments)
    results = running.host_results(request)
    inputs, outputs = running.host_views(request, results)
    if isinstance(program, Program) and program.plan.vendor == "amd":
        program = program.emulate  # A plain call would not report hazards.
    program(*inputs, out=outputs, **request.scalars)
    named = zip(("o", "lse"), (result.copy() for result in results), strict=False)
    return Outcome(inputs, dict(reversed(list(named))))


def check_serving(
    problem: ServingProblem, program: Program, data: DataOptions | None = None, thresholds: Thresholds | None = None
) -> Outcome:
    """`program` is that of `source_of(problem)`."""
    return check_call(problem, partial(run_call, problem, program), data, thresholds)


def check_call(
    problem: ServingProblem, run: Run, data: DataOptions | None = None, thresholds: Thresholds | None = None
) -> Outcome:
    """Runs twice: on the data asked for, and on data that shows one wrong key or page. `thresholds` rule the first.

    A paged call runs a third time, with entries outside the pool in its table.
    """
    arguments = edge_arguments(problem)
    edges = [_checked(problem, run, arguments, None, ON_EDGE_DATA)]
    if problem.page_size:
        edges.append(_checked(problem, run, with_stray_pages(problem, arguments), None, _WITH_STRAY_PAGES))
    outcome = _checked(problem, run, random_arguments(problem, data or DataOptions()), thresholds)
    return reduce(with_edge_verdicts, (edge.verdicts for edge in edges), outcome)


def _checked(
    problem: ServingProblem, run: Run, arguments: Mapping[str, Any], thresholds: Thresholds | None, suffix: str = ""
) -> Outcome:
    """`suffix` names a set of edge data."""
    outcome = run(arguments)
    reference = linear_reference.attend(**arguments) if problem.linear else serving_reference.attend(**arguments)
    output_allowance, lse_allowance = _allowances(problem, reference, on_edge_data=bool(suffix))
    magnitude = np.maximum(reference.magnitude, reference.largest_value[..., None] / 100)
    must_be_nan = reference.sees_past_pool
    expected = {
        "lse": Expected(reference.lse, "f32", np.maximum(np.abs(reference.lse), 1), lse_allowance, must_be_nan),
        "o": Expected(reference.output, problem.attention.dtype, magnitude, output_allowance, must_be_nan[..., None]),
    }
    labels = {"lse": "LSE[batch, head, row]", "o": "O[batch, head, row, column]"}
    return replace(
        outcome,
        references={name: expected[name].values for name in outcome.results},
        verdicts=[
            compare(labels[name] + suffix, result, expected[name], thresholds)
            for name, result in outcome.results.items()
        ],
    )


def _allowances(problem: ServingProblem, reference: Reference, on_edge_data: bool) -> Sequence[np.ndarray]:
    """Bounds on the error of a right kernel, in O and in LSE."""
    dtype, keys = problem.attention.dtype, np.maximum(reference.kept_keys, 1)
    narrow = epsilon(dtype)
    # What a weight can lose in f32: in its score, in the cap, in the exponential and in the sums over the keys.
    wide = F32_EPSILON * (4 * (reference.score_bound + (problem.softcap or 0)) + 16 + 2 * np.sqrt(keys))
    lse = narrow + wide + reference.underflow + 2 * F32_EPSILON * np.abs(reference.lse)
    if on_edge_data:
        shared_by = keys + (problem.linear_eps or 0) / problem.attention.head_dim_qk
        return (EDGE_STEP / 4 / shared_by)[..., None] + 2 * narrow * np.abs(reference.output), lse
    # The weights and O may each be rounded toward zero. Linear attention rounds both features and the state.
    roundings = 4 if problem.linear else 2
    return (roundings * narrow + wide)[..., None] * reference.magnitude + reference.underflow_error(dtype), lse
