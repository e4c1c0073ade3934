"""Lets workspaces whose lifetimes do not overlap share memory, so that more layers need no more of it."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from rockgen.core.dtypes import DTYPES
from rockgen.runtime.plan import Buffer, Launch, Plan

# A kernel that starts early may write before it waits, but only beside the kernels of its own attention.
_MAX_OVERLAPPING = 4


def with_shared_workspaces(plan: Plan) -> Plan:
    firsts: dict[int, int] = {}
    lasts: dict[int, int] = {}
    overlapping = 0
    for number, step in enumerate(plan.steps):
        overlapping = (
            min(overlapping + 1, _MAX_OVERLAPPING) if isinstance(step, Launch) and step.overlaps_previous else 0
        )
        for index in step.inputs + step.outputs:
            firsts.setdefault(index, number - overlapping)
            lasts[index] = number
    buffers = list(plan.buffers)
    ends: dict[int, int] = {}  # Of each place's latest use, by the first buffer that lies there.
    for index in sorted(set(plan.workspaces) & set(firsts), key=lambda index: (firsts[index], index)):
        free = [place for place, end in ends.items() if end < firsts[index] and _fits(buffers[index], buffers[place])]
        if free:
            buffers[index] = replace(buffers[index], lies_in=min(free, key=lambda place: _bytes(buffers[place])))
        ends[index if (place := buffers[index].lies_in) is None else place] = lasts[index]
    return replace(plan, buffers=tuple(buffers))


def _fits(buffer: Buffer, place: Buffer) -> bool:
    """At every call."""
    sizes = [[size for size in own.shape if not isinstance(size, int)] for own in (buffer, place)]
    return sizes[0] == sizes[1] and buffer.strides is place.strides is None and _bytes(buffer) <= _bytes(place)


def _bytes(buffer: Buffer) -> int:
    """Without its dynamic sizes."""
    return prod(size for size in buffer.shape if isinstance(size, int)) * DTYPES[buffer.dtype].size
