"""Runs a program for a check, and refuses beforehand what could not finish."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from rockgen.core.spec import AttentionSpec
from rockgen.errors import RockgenError
from rockgen.frontends.problem import Problem
from rockgen.program import Program
from rockgen.runtime.launcher import RoundTrip
from rockgen.verify.data import backward_spec, empty_array, scalars_of, static_spec
from rockgen.verify.floats import numpy_type

MAX_BYTES = 2**31
MAX_RESULT_ELEMENTS = 2**24
MAX_MULTIPLY_ADDS = 2**38

_SLOW_MULTIPLY_ADDS = 2**34
_ADVICE = "check a smaller problem of the same kind, or leave out -pv and -ph to compile it only"


def run_program(
    program: Program, inputs: Sequence[np.ndarray], out: Any = None, on_gpu: bool = False, **scalars: Any
) -> list[np.ndarray]:
    """Results and workspaces start poisoned. AMD kernels run on the emulator, unless `on_gpu`."""
    if program.plan.vendor != "amd":
        results = program(*inputs, out=out, **scalars)
    elif on_gpu:
        return program.launcher.call(inputs, out, None, scalars, RoundTrip())
    else:
        results = program.emulate(*inputs, out=out, **scalars)[0]
    return list(results) if isinstance(results, tuple) else [results]


def run_problem(
    problem: Problem, program: Program, inputs: Sequence[np.ndarray], on_gpu: bool = False
) -> list[np.ndarray]:
    """A dynamic program gets the problem's sizes, and results that are laid out as its flags say."""
    if not problem.dynamic:
        return run_program(program, inputs, on_gpu=on_gpu)
    results = [empty_array(array) for array in problem.call.outputs]
    return run_program(program, inputs, results, on_gpu, **scalars_of(problem))


def require_same_results(run_once: Callable[[], Sequence[np.ndarray]], count: int) -> None:
    first = None
    for number in range(1, count + 1 if count > 1 else 0):
        results = [result.tobytes() for result in run_once()]
        if results != (first := first or results):
            raise RockgenError(f"run {number} of {count} gave other results than the first")


def require_small_buffers(arguments: Iterable[Any], results: Sequence[Any]) -> None:
    """Each buffer has a shape and a dtype."""
    size = sum(math.prod(buffer.shape) * numpy_type(str(buffer.dtype)).itemsize for buffer in (*arguments, *results))
    if size > MAX_BYTES:
        raise RockgenError(f"too large to run: the arrays take {size / 2**30:,.1f} GiB, over 2 GiB; {_ADVICE}")
    if (elements := sum(math.prod(buffer.shape) for buffer in results)) > MAX_RESULT_ELEMENTS:
        raise RockgenError(f"too large to run: the results have {elements:,} elements, over 2^24; {_ADVICE}")


def require_small_problem(problem: Problem) -> None:
    spec = backward_spec(problem) if problem.backward else static_spec(problem)
    read = {view.buffer for view in spec.inputs}
    inputs = (
        array for name, array in problem.arrays.items() if name in read and not (name == "v" and problem.latent_v)
    )
    require_small_buffers(inputs, spec.results)
    _require_little_work(spec.flops(problem.lengths) // 2)


def require_small_attentions(attentions: Iterable[AttentionSpec]) -> None:
    """Whatever their bounds."""
    work = 0
    for spec in attentions:
        keys = spec.masks.most_keys(spec.key_count, spec.rows)
        work += spec.batch * spec.heads * spec.rows * keys * (spec.head_dim + spec.head_dim_v)
    _require_little_work(work)


def _require_little_work(work: int) -> None:
    """`work` counts multiply-adds."""
    if work > MAX_MULTIPLY_ADDS:
        raise RockgenError(f"too large to run: it takes {work:.1e} multiply-adds, over 2^38; {_ADVICE}")
    if work > _SLOW_MULTIPLY_ADDS:
        logging.getLogger("rockgen").info("this run takes %.1e multiply-adds, which can be minutes on a CPU", work)
