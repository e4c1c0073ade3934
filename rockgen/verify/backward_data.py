"""Seeded inputs for a problem's backward pass. O and the LSE are the reference's, so no forward kernel is needed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from rockgen.core.views import Layout
from rockgen.frontends.problem import Problem
from rockgen.verify.data import DataOptions, DataSource, backward_spec, empty_array, logical, problem_inputs
from rockgen.verify.edges import KEY, SCORE
from rockgen.verify.floats import smallest_normal
from rockgen.verify.gradient_reference import Gradient, differentiate
from rockgen.verify.reference import attend

Buffers = dict[str, np.ndarray]  # By name, each starting where its buffer does.

_FLATTENING = 8  # Takes the scores' deviation from 2 to 1/4.
_LARGEST_QUERY = 2**10


def backward_inputs(problem: Problem, options: DataOptions) -> list[np.ndarray]:
    """One array per argument."""
    buffers = _drawn(problem, options)
    _add_forward_results(problem, buffers)
    return _arguments(problem, buffers)


def poisoned_inputs(problem: Problem) -> list[np.ndarray]:
    """Data whose terms are all of about one size, so that one too many or too few shows. What no score reads is NaN."""
    buffers = _drawn(problem, DataOptions(rand=0))
    arrays = logical(problem, buffers)
    for name in ("k", "d_out", *["v"] * (not problem.latent_v)):
        values = arrays[name].astype(np.float32)
        arrays[name][...] = (values + np.copysign(1, values)) / 2
    arrays["q"][...] = arrays["q"].astype(np.float32) / _FLATTENING
    query = SCORE / KEY / (problem.scale or 1)
    # As in the forward pass, a key of zero padding then outweighs all others. A cap would have no slope left.
    if not problem.softcap and not problem.with_attn_scale and abs(query) <= _LARGEST_QUERY:
        arrays["q"][..., -1], arrays["k"][..., -1] = query, arrays["k"][..., -1].astype(np.float32) / 16 + KEY
        if problem.sinks:
            arrays["sinks"] += SCORE
    _add_forward_results(problem, buffers)

    floats = [name for name in ("bias", "scale") if name in arrays and arrays[name].dtype != bool]
    counted = replace(problem, gradients_of=floats or None)
    gradients = zip(("q", "k", "v", *floats), gradients_of(counted, _arguments(counted, buffers)), strict=True)
    unread = {name: gradient.terms.reshape(arrays[name].shape) == 0 for name, gradient in gradients}
    unread["d_out"] = unread["q"][..., 0]
    if problem.d_lse and not problem.sinks:
        unread["d_lse"] = unread["d_out"]
    for name, marks in unread.items():
        arrays[name][marks] = np.nan
    return _arguments(problem, buffers)


def gradients_of(problem: Problem, inputs: Sequence[np.ndarray]) -> list[Gradient]:
    """The reference for each of the program's results."""
    buffers = dict(zip((array.name for array in problem.call.inputs), inputs, strict=True))
    return differentiate(backward_spec(problem), lambda view: view.layout.read(buffers[view.buffer]))


def _drawn(problem: Problem, options: DataOptions) -> Buffers:
    """All but O and the LSE."""
    names = dict.fromkeys(view.buffer for view in problem.spec.inputs)
    buffers = dict(zip(names, problem_inputs(problem, options), strict=True))
    # With the same seed, dO would start as Q does.
    source = DataSource(replace(options, rand=options.rand + 1) if isinstance(options.rand, int) else options)
    for name in ("d_out", *["d_lse"] * problem.d_lse):
        buffers[name] = empty_array(problem.arrays[name])
        buffers[name][...] = source.array(buffers[name].shape, buffers[name].dtype)
    if problem.d_lse and problem.cu_seqlens_q:  # It would reach the sinks, or not, from rows that are no sequence's.
        buffers["d_lse"][..., problem.cu_seqlens_q[-1] :] = 0
    return buffers


def _add_forward_results(problem: Problem, buffers: Buffers) -> None:
    arrays = logical(problem, buffers)
    for name in ("q", "k", "v", "d_out"):  # gfx90a reads a denormal as zero, and one term may be all of a gradient.
        arrays[name][np.abs(arrays[name].astype(np.float32)) < smallest_normal(arrays[name].dtype)] = 0
    reference = attend(backward_spec(problem).attention, buffers)
    for name, values in (("out", reference.output), ("lse", reference.lse)):
        buffers[name] = empty_array(problem.arrays[name])
        buffers[name][...] = values


def _arguments(problem: Problem, buffers: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    return [Layout.strided(array.shape, array.strides).read(buffers[array.name]) for array in problem.call.inputs]
