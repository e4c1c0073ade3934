"""Checks the program of a Problem against the float64 reference."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from rockgen.core.dtypes import FP8_TYPES
from rockgen.core.spec import by_column_group
from rockgen.frontends.problem import Problem
from rockgen.verify.backward_data import backward_inputs, gradients_of, poisoned_inputs
from rockgen.verify.compare import Expected, Outcome, Thresholds, Verdict, compare
from rockgen.verify.data import DataOptions, problem_inputs, scalars_of, static_spec
from rockgen.verify.edges import edge_inputs, edge_step, with_stray_pages
from rockgen.verify.floats import epsilon, half_ulp
from rockgen.verify.partials import Merged, check_partials, merge
from rockgen.verify.reference import Reference, attend

# Runs the compiled code on one array per argument.
Run = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]

F32_EPSILON = 2.0**-23
FP8_SUM_EPSILON = 2.0**-13  # Hopper's fp8 products keep so many bits of their sums.
ON_EDGE_DATA = " on the data that tests the masks' edges"
_WITH_STRAY_PAGES = " with entries outside the pool in the block table"
_GRADIENT_AXES = {"dq": "[batch, head, row, column]", **dict.fromkeys(("dk", "dv"), "[batch, head, key, column]")}


def check_problem(
    problem: Problem, run: Run, data: DataOptions | None = None, thresholds: Thresholds | None = None
) -> Outcome:
    """Runs on the data asked for, which `thresholds` rule, and on data that shows a single wrong key or page.

    A paged problem runs a third time, with entries outside the pool in its table.
    """
    data = data or DataOptions()
    edges = {ON_EDGE_DATA: poisoned_inputs(problem) if problem.backward else edge_inputs(problem)}
    if problem.page_size:
        edges[_WITH_STRAY_PAGES] = with_stray_pages(problem, edges[ON_EDGE_DATA])
    check = check_gradients if problem.backward else check_results
    others = [check(problem, inputs, run(inputs), edge_data=name).verdicts for name, inputs in edges.items()]
    check = partial(check_gradients, is_random=data.is_default_range) if problem.backward else check_results
    inputs = drawn_inputs(problem, data)
    outcome = check(problem, inputs, run(inputs), thresholds)
    by_result = zip(outcome.verdicts, *others, strict=True)
    return replace(outcome, verdicts=[next((one for one in all_ if not one.passed), all_[0]) for all_ in by_result])


def drawn_inputs(problem: Problem, data: DataOptions) -> list[np.ndarray]:
    """One array per argument of the problem's program."""
    return backward_inputs(problem, data) if problem.backward else problem_inputs(problem, data)


def check_gradients(
    problem: Problem,
    inputs: Sequence[np.ndarray],
    results: Sequence[np.ndarray],
    thresholds: Thresholds | None = None,
    edge_data: str = "",
    is_random: bool = True,
) -> Outcome:
    """One verdict per result. Data that are not random get a wider allowance, as their rounding errors may agree."""
    names, verdicts, references = [array.name for array in problem.call.outputs], [], {}
    for name, result, gradient in zip(names, results, gradients_of(problem, inputs), strict=True):
        magnitude = np.maximum(gradient.magnitude, gradient.magnitude.max(initial=0) / 100)
        expected = Expected(gradient.values, gradient.dtype, magnitude, gradient.allowance(is_random))
        verdicts.append(compare(f"{name}{_GRADIENT_AXES.get(name, '')}{edge_data}", result, expected, thresholds))
        references[name] = gradient.values.reshape(result.shape)
    return Outcome(inputs, dict(zip(names, results, strict=True)), references, verdicts)


def reference_of(problem: Problem, inputs: Sequence[np.ndarray]) -> Reference:
    """The bounds are read from `inputs`, as a program reads them."""
    names = dict.fromkeys(view.buffer for view in problem.spec.inputs)
    return attend(static_spec(problem), dict(zip(names, inputs, strict=True)))


def check_results(
    problem: Problem,
    inputs: Sequence[np.ndarray],
    results: Sequence[np.ndarray],
    thresholds: Thresholds | None = None,
    edge_data: str = "",
) -> Outcome:
    """One verdict per result, LSE's first as in the kernel's arguments. Partial results get one, for their merge."""
    reference, lse = reference_of(problem, inputs), problem.spec.lse
    outputs, lses = logical_results(problem, results)
    merged = merge(outputs, lses, problem.float_type) if problem.splits > 1 else Merged(outputs[:, :, 0], lses[:, :, 0])
    output_allowance, lse_allowance = _allowances(problem, reference, bool(edge_data))

    magnitude, is_nan = (
        np.maximum(reference.magnitude, reference.largest_value[..., None] / 100),
        reference.sees_past_pool,
    )
    allowance = output_allowance + merged.output_error
    expected = Expected(reference.output, problem.spec.output.dtype.name, magnitude, allowance, is_nan[..., None])
    verdicts = [compare(f"O[batch, head, row, column]{edge_data}", merged.output, expected, thresholds)]
    if lse is not None:
        allowance = lse_allowance + half_ulp(reference.lse, lse.dtype.name) + merged.lse_error
        expected = Expected(reference.lse, lse.dtype.name, np.maximum(np.abs(reference.lse), 1), allowance, is_nan)
        verdicts.insert(0, compare(f"LSE[batch, head, row]{edge_data}", merged.lse, expected, thresholds))
    if problem.splits > 1:
        verdicts = [_all_of(check_partials(outputs, lses, reference), *verdicts)]
    return Outcome(inputs, _as_stored(problem, merged), _as_stored(problem, reference), verdicts)


def logical_results(problem: Problem, results: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """O as [B,Hq,S,Sq,Dv] and LSE as [B,Hq,S,Sq], in float64. An LSE that is not returned is NaN."""
    views = static_spec(problem).results
    if problem.dynamic:
        arrays = [np.expand_dims(result, 2) for result in results]
    else:
        arrays = [view.layout.read(np.ascontiguousarray(result)) for view, result in zip(views, results, strict=True)]
    outputs, *lses = (array.astype(np.float64) for array in arrays)
    return outputs, lses[0] if lses else np.full(outputs.shape[:-1], np.nan)


def _allowances(problem: Problem, reference: Reference, on_edge_data: bool) -> tuple[np.ndarray, np.ndarray]:
    """Bounds on the error of a right kernel, in O and in LSE."""
    narrow, keys = epsilon(problem.float_type), np.maximum(reference.kept_keys, 1)
    # What a probability can lose in f32: in its score, in the exponential and in the sums over the keys.
    wide = F32_EPSILON * (4 * reference.score_bound + 16 + 2 * np.sqrt(keys))
    spec, weights = problem.spec, 0.0
    if spec.probability_dtype in FP8_TYPES:
        weights = epsilon(spec.probability_dtype.name) / 2
        wide = wide + 4 * FP8_SUM_EPSILON * reference.score_bound
    # A cache with scales per group of columns is rounded to the product's type once they are applied.
    if by_column_group(spec.key_scale) and not on_edge_data:
        wide = wide + narrow / 2 * reference.score_bound
    weights += narrow / 2 if by_column_group(spec.value_scale) else 0
    lse = narrow + wide + reference.underflow + (F32_EPSILON * np.abs(reference.lse) if problem.sinks else 0)
    if on_edge_data:
        shared_by = keys + (problem.linear_eps or 0) / problem.head_dim_qk
        step = edge_step(problem) / scalars_of(problem).get("out_scale", 1)
        return (step / 4 / shared_by)[..., None] + 2 * narrow * np.abs(reference.output), lse
    # Probabilities and O may each be rounded toward zero. Linear attention rounds both features and the state.
    rounding = (4 if problem.linear else 2) * narrow + weights + wide
    return rounding[..., None] * reference.magnitude + reference.underflow_error(problem.float_type), lse


def _all_of(partials: Verdict, lse: Verdict, output: Verdict) -> Verdict:
    return output & lse if partials.passed else partials


def _as_stored(problem: Problem, results: Merged | Reference) -> dict[str, np.ndarray]:
    output, lse = results.output, results.lse
    if not problem.dynamic:
        output, lse = (array.reshape(-1, *array.shape[2:]) for array in (output, lse))
        output = output.swapaxes(1, 2) if problem.trans_o else output
    return {"lse": lse, "o": output} if problem.return_lse and problem.splits == 1 else {"o": output}
