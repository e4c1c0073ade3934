"""The small kernels that causal linear attention needs besides the attention kernel.

A weight of 0 times a NaN or an infinity is NaN, which would reach earlier rows. So the attentions get values in which
those are 0, and the last kernel puts them back into the rows that sum over them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod

from rockgen.core.dtypes import F32
from rockgen.core.extents import Extent, ceil_div
from rockgen.core.spec import HEAD, HEAD_DIM, POSITION
from rockgen.core.views import View
from rockgen.passes.kernel.attention.epilogue import VALUE_AXIS, Destination
from rockgen.passes.kernel.attention.merge import THREADS
from rockgen.passes.kernel.attention.softmax import inverse_or_zero, lse_weight
from rockgen.passes.kernel.ir.control import loop, when
from rockgen.passes.kernel.ir.values import (
    Val,
    absolute,
    constant,
    float_maximum,
    fma,
    minimum,
    select,
    unravel,
    vector,
)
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


def _finite(values: Val) -> Val:
    return vector([select(absolute(value) < math.inf, value, 0.0) for value in values.elements()])


@dataclass(frozen=True)
class FeatureMap:
    """elu + 1 of every element. Of V, the finite elements."""

    source: View
    mapped: View
    of_values: bool = False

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
            values = frame.tensor(self.source).at(*indices).load(self.source.dtype, self._width).to(F32)
            features = (select(value > 0, value + 1, frame.isa.exp2(value * LOG2_E)) for value in values.elements())
            mapped = _finite(values) if self.of_values else vector(list(features))
            frame.tensor(self.mapped).at(*indices).store(mapped.to(self.mapped.dtype))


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
                mean = _finite(sums * inverse_or_zero(isa, row_sum))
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


@dataclass(frozen=True)
class SpreadNans:
    """Makes a column of O NaN from the first row on whose V is not finite there. Only such a chunk's V is read."""

    chunk_means: View
    values: View
    output: View

    @property
    def buffers(self) -> tuple[list[View], list[View]]:
        return [self.chunk_means, self.values], [self.output]

    @property
    def _shape(self) -> tuple[Extent, ...]:
        """Each feature has its own means, and one that weighs nothing in a chunk does not show what V holds."""
        return *self.output.shape[:2], *self.chunk_means.shape[3:]

    @property
    def workgroups(self) -> Extent:
        return ceil_div(prod(self._shape), THREADS)

    def emit(self, frame: Frame) -> None:
        means, values, output = map(frame.tensor, (self.chunk_means, self.values, self.output))
        _, kv_heads, chunks, length, _ = self.chunk_means.shape
        with _each_piece(frame, self._shape, 1) as (batch, head, feature, column):
            kv_head = head // (self.output.shape[HEAD] // kv_heads)

            def add_row(row: Val, nan: Val) -> Val:
                nan += values.read(batch, kv_head, row, column).to(F32) * 0.0
                with when(~nan.equals(0)):
                    output.at(batch, head, 0, row, column).store(nan.to(output.dtype))
                return nan

            def add_chunk(chunk: Val, nan: Val) -> Val:
                later = nan + means.read(batch, kv_head, chunk, feature, column) * 0.0
                with when(~later.equals(0)):
                    loop(chunk * length, minimum((chunk + 1) * length, self.values.shape[POSITION]), nan, add_row)
                return later

            loop(0, chunks, constant(0, F32), add_chunk, unroll=_CHUNKS_IN_FLIGHT)
