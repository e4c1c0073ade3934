"""Writes zeros to what later kernels add to, and to the gradients of packed rows and keys that no sequence owns."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from rockgen.core.dtypes import I32, I64
from rockgen.core.extents import Extent, ceil_div, common_factor, power_factor, smallest
from rockgen.core.spec import HEAD, HEAD_DIM, POSITION
from rockgen.core.views import VECTOR_BYTES, View
from rockgen.passes.kernel.ir.control import loop, when
from rockgen.passes.kernel.ir.values import Val, clamp, constant, divide_up, select, unravel
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.tiles.element_run import store_run

THREADS = 256
_STORES = 4  # Of each thread.
_MOST_WORKGROUPS = 64  # For each head's unowned positions, of which there are usually none.


@dataclass(frozen=True)
class Clearing:
    view: View  # Row-major, in a buffer that starts at a multiple of 16 bytes. With `starts`, any [1,H,positions,D].
    starts: View | None = None  # Of packed sequences. Only the positions outside them are cleared.

    @property
    def workgroups(self) -> Extent:
        if self.starts is None:
            return ceil_div(prod(self.view.shape) * self.view.dtype.size, VECTOR_BYTES * THREADS * _STORES)
        return self.view.shape[HEAD] * self._sharers

    @property
    def _sharers(self) -> Extent:
        return smallest(ceil_div(self.view.shape[POSITION], THREADS), _MOST_WORKGROUPS // self.view.shape[HEAD] + 1)

    def emit(self, frame: Frame, workgroup: Val) -> None:
        (self._emit_whole if self.starts is None else self._emit_unowned)(frame, workgroup)

    def _emit_whole(self, frame: Frame, workgroup: Val) -> None:
        dtype, start, thread = self.view.dtype, frame.tensor(self.view).at(), frame.isa.thread.to(I64)
        count, width = constant(prod(self.view.shape), I64), VECTOR_BYTES // dtype.size
        for store in range(_STORES):
            first = ((workgroup.to(I64) * _STORES + store) * THREADS + thread) * width
            with when(first + width <= count):
                (start + first * dtype.size).store(constant(0, dtype, width))
        if common_factor(prod(self.view.shape)) % width:
            with when(workgroup.equals(0) & (thread < count % width)):
                (start + (count - 1 - thread) * dtype.size).store(constant(0, dtype))

    def _emit_unowned(self, frame: Frame, workgroup: Val) -> None:
        _, heads, positions, columns = self.view.shape
        width = power_factor(columns, VECTOR_BYTES // self.view.dtype.size)
        start, end = owned_range(frame, self.starts, positions)
        head, sharer = unravel(workgroup, [heads, self._sharers])
        count = (start + (constant(positions) - end)).to(I64) * (columns // width)
        step = constant(self._sharers * THREADS, I64)

        def clear(turn: Val, _: None) -> None:
            run = turn.to(I64) * step + (sharer * THREADS + frame.isa.thread).to(I64)
            unowned, column = (run // (columns // width)).to(I32), (run % (columns // width)).to(I32) * width
            place = [constant(0), head, select(unowned < start, unowned, unowned + (end - start)), column]
            with when(run < count):
                store_run(frame.tensor(self.view), place, HEAD_DIM, [constant(0, self.view.dtype)] * width)

        loop(0, frame.isa.uniform(divide_up(count, step).to(I32)), None, clear)


def owned_range(frame: Frame, starts: View | None, positions: Extent) -> tuple[Val, Val]:
    """From the first sequence's start to the last one's end."""
    if starts is None:
        return constant(0), constant(positions)
    first, last = (frame.tensor(starts).read(constant(at)) for at in (0, starts.shape[0] - 1))
    first = clamp(first, 0, constant(positions, first.dtype))
    return first.to(I32), clamp(last, first, constant(positions, last.dtype)).to(I32)
