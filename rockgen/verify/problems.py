"""Checks the program of a Problem against the float64 reference."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from rockgen.problem import Problem
from rockgen.verify.compare import Expected, Outcome, Thresholds, Verdict, compare
from rockgen.verify.data import DataOptions, problem_inputs
from rockgen.verify.edges import STEP, edge_inputs
from rockgen.verify.floats import epsilon, half_ulp
from rockgen.verify.reference import Reference, attend
from rockgen.verify.splits import Merged, check_partials, merge

# Runs the compiled code on one array per argument.
Run = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]

F32_EPSILON = 2.0**-23
ON_EDGE_DATA = " on the data that tests the masks' edges"


def check_problem(
    problem: Problem, run: Run, data: DataOptions | None = None, thresholds: Thresholds | None = None
) -> Outcome:
    """Runs twice: on the data asked for, and on data that shows a single wrong key. `thresholds` rule the first."""
    inputs = edge_inputs(problem)
    edges = check_results(problem, inputs, run(inputs), on_edge_data=True).verdicts
    inputs = problem_inputs(problem, data)
    outcome = check_results(problem, inputs, run(inputs), thresholds)
    return with_edge_verdicts(outcome, edges)


def with_edge_verdicts(outcome: Outcome, edges: Sequence[Verdict]) -> Outcome:
    """A result that passed on the data asked for gets its verdict on the edge data."""
    verdicts = [first if not first.passed else second for first, second in zip(outcome.verdicts, edges, strict=True)]
    return replace(outcome, verdicts=verdicts)


def check_results(
    problem: Problem,
    inputs: Sequence[np.ndarray],
    results: Sequence[np.ndarray],
    thresholds: Thresholds | None = None,
    on_edge_data: bool = False,
) -> Outcome:
    """One verdict per result, LSE's first as in the kernel's arguments. Partial results get one, for their merge."""
    reference = attend(problem, inputs)
    outputs, lses = logical_results(problem, results)
    merged = merge(outputs, lses, problem.float_type) if problem.splits > 1 else Merged(outputs[:, :, 0], lses[:, :, 0])
    output_allowance, lse_allowance = _allowances(problem, reference, on_edge_data)
    suffix = ON_EDGE_DATA if on_edge_data else ""

    magnitude = np.maximum(reference.magnitude, reference.largest_value[..., None] / 100)
    expected = Expected(reference.output, problem.float_type, magnitude, output_allowance + merged.output_error)
    verdicts = [compare(f"O[batch, head, row, column]{suffix}", merged.output, expected, thresholds)]
    if problem.return_lse:
        magnitude = np.maximum(np.abs(reference.lse), 1)
        expected = Expected(reference.lse, problem.float_type, magnitude, lse_allowance + merged.lse_error)
        verdicts.insert(0, compare(f"LSE[batch, head, row]{suffix}", merged.lse, expected, thresholds))
    if problem.splits > 1:
        verdicts = [_all_of(check_partials(outputs, lses, reference), *verdicts)]
    return Outcome(inputs, _as_stored(problem, merged), _as_stored(problem, reference), verdicts)


def logical_results(problem: Problem, results: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """O as [B,Hq,S,Sq,Dv] and LSE as [B,Hq,S,Sq], in float64. An LSE that is not returned is NaN."""
    leading = (problem.g, problem.num_heads_q, problem.splits)
    outputs = np.asarray(results[0]).astype(np.float64).reshape(*leading, *problem.results[0].shape[1:])
    rows = (*leading, problem.seq_len_q)
    lses = np.asarray(results[1]).astype(np.float64).reshape(rows) if problem.return_lse else np.full(rows, np.nan)
    return outputs.swapaxes(3, 4) if problem.trans_o else outputs, lses


def _allowances(problem: Problem, reference: Reference, on_edge_data: bool) -> tuple[np.ndarray, np.ndarray]:
    """Bounds on the error of a right kernel, in O and in LSE."""
    narrow = epsilon(problem.float_type)
    keys = np.maximum(reference.kept_keys, 1)
    # What a probability can lose in f32: in its score, in the exponential and in the sums over the keys.
    wide = F32_EPSILON * (4 * reference.score_bound + 16 + 2 * np.sqrt(keys))
    lse = narrow + wide + reference.underflow + half_ulp(reference.lse, problem.float_type)
    if on_edge_data:
        return (STEP / 4 / keys)[..., None] + 2 * narrow * np.abs(reference.output), lse
    # Probabilities and O may each be rounded toward zero.
    return (2 * narrow + wide)[..., None] * reference.magnitude + reference.underflow_error(problem.float_type), lse


def _all_of(partials: Verdict, lse: Verdict, output: Verdict) -> Verdict:
    return output & lse if partials.passed else partials


def _as_stored(problem: Problem, results: Merged | Reference) -> dict[str, np.ndarray]:
    output = results.output.swapaxes(2, 3) if problem.trans_o else results.output
    stored = {"lse": results.lse.reshape(-1, problem.seq_len_q)} if problem.return_lse and problem.splits == 1 else {}
    return stored | {"o": output.reshape(-1, *output.shape[2:])}
