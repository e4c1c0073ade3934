"""The two small kernels that causal linear attention needs besides the attention kernel."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod

from rockgen.core.dtypes import F32
from rockgen.core.extents import Extent, ceil_div
from rockgen.core.spec import HEAD_DIM
from rockgen.core.views import View
from rockgen.passes.kernel.attention.epilogue import VALUE_AXIS, Destination
from rockgen.passes.kernel.attention.merge import THREADS
from rockgen.passes.kernel.attention.softmax import inverse_or_zero, lse_weight
from rockgen.passes.kernel.ir.control import loop, when
from rockgen.passes.kernel.ir.values import Val, constant, float_maximum, fma, select, unravel, vector
from rockgen.passes.kernel.isa.expressions import LN_2, LOG2_E
from rockgen.passes.kernel.isa.frame import Frame

_CHUNKS_IN_FLIGHT = 4


@contextmanager
def _each_piece(frame: Frame, shape: Sequence[Extent], width: int) -> Iterator[list[Val]]:
    """Gives each thread `width` neighbours along the last axis, and yields their indices."""
    extents = [*shape[:-1], shape[-1] // width]
    number = frame.isa.workgroup_id() * THREADS + frame.isa.thread
    with when(number < prod(extents)):
        digits = unravel(number, extents[::-1])
        yield [*reversed(digits[1:]), digits[0] * width]


@dataclass(frozen=True)
class FeatureMap:
    """elu + 1 of every element."""

    source: View
    mapped: View

    @property
    def buffers(self) -> tuple[list[View], list[View]]:
        return [self.source], [self.mapped]

    @property
    def _width(self) -> int:
        return min(self.source.vector_width(HEAD_DIM), self.mapped.vector_width(HEAD_DIM))

    @property
    def workgroups(self) -> Extent:
        return ceil_div(prod(self.source.shape), THREADS * self._width)

    def emit(self, frame: Frame) -> None:
        with _each_piece(frame, self.source.shape, self._width) as indices:
            values = frame.tensor(self.source).at(*indices).load(self.source.dtype, self._width).to(F32).elements()
            features = [select(value > 0, value + 1, frame.isa.exp2(value * LOG2_E)) for value in values]
            frame.tensor(self.mapped).at(*indices).store(vector(features).to(self.mapped.dtype))


@dataclass(frozen=True)
class ChunkScan:
    """From each chunk's own mean and LSE, those of all the chunks before it."""

    own: Destination
    before: Destination

    @property
    def buffers(self) -> tuple[list[View], list[View]]:
        assert self.own.lse and self.before.lse
        return [self.own.lse, self.own.output], [self.before.lse, self.before.output]

    @property
    def _shape(self) -> tuple[Extent, ...]:
        batch, heads, _, rows, head_dim = self.own.output.shape
        return batch, heads, rows, head_dim

    @property
    def _width(self) -> int:
        return self.own.output.vector_width(VALUE_AXIS)

    @property
    def workgroups(self) -> Extent:
        return ceil_div(prod(self._shape), THREADS * self._width)

    def emit(self, frame: Frame) -> None:
        isa = frame.isa
        (lses, means), (lses_before, means_before) = (list(map(frame.tensor, side)) for side in self.buffers)
        with _each_piece(frame, self._shape, self._width) as (batch, head, row, column):

            def add_chunk(chunk: Val, state: tuple[Val, Val, Val]) -> tuple[Val, Val, Val]:
                row_max, row_sum, sums = state
                # A NaN travels in the LSE alone. In the mean, it would also reach earlier rows, through a weight of 0.
                mean = select(row_sum.equals(row_sum), sums * inverse_or_zero(isa, row_sum), 0.0)
                means_before.at(batch, head, chunk, row, column).store(mean.to(means_before.dtype))
                with when(column.equals(0)):
                    lses_before.at(batch, head, chunk, row).store(fma(isa.log2(row_sum), LN_2, row_max))
                lse = lses.read(batch, head, chunk, row)
                new_max = float_maximum(row_max, lse)
                kept, added = (lse_weight(isa, value, new_max) for value in (row_max, lse))
                own = means.at(batch, head, chunk, row, column).load(F32, self._width)
                return new_max, fma(row_sum, kept, added), fma(own, added, sums * kept)

            start = constant(-math.inf, F32), constant(0, F32), constant(0, F32, self._width)
            loop(0, self.own.output.shape[2], start, add_chunk, unroll=_CHUNKS_IN_FLIGHT)
