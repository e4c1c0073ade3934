"""The scales of a quantised cache. K's multiply the scores, and V's the weights or, per head, the result."""

from __future__ import annotations

import math

from rockgen.core.dtypes import F32, I32
from rockgen.core.extents import Symbolic
from rockgen.core.spec import POSITION
from rockgen.core.views import View
from rockgen.passes.kernel.columns import Columns
from rockgen.passes.kernel.frame import Frame
from rockgen.passes.kernel.pages import PageTable
from rockgen.passes.kernel.values import Val, clamp, constant, select
from rockgen.passes.kernel.work import Work

_WIDEST_EXPONENT = 60


class Scale:
    def __init__(self, frame: Frame, work: Work, scale: View | Symbolic) -> None:
        attention = work.plan.attention
        self._per_key = attention.scales_each_key(scale)
        if isinstance(scale, Symbolic):
            self.of_head = constant(scale, F32)
            return
        self._tensor, self._table = frame.tensor(scale), PageTable.of(frame, work)
        self._head = self._tensor.at(0 if self._table else work.batch, work.head_of(scale))
        if self._per_key:
            self._visibility = work.visibility(frame)
        else:
            self.of_head = self._head.load(scale.dtype).to(F32)

    def of_keys(self, keys: Columns, is_edge: bool) -> list[Val]:
        """A hidden key's scale may be NaN, and its page may not exist. It takes the nearest visible key's.

        A stray page, which only an edge tile can have, has scales of 1.
        """
        if not self._per_key:
            return [self.of_head] * len(keys.offsets)
        tensor, table, visibility = self._tensor, self._table, self._visibility
        nearest = [clamp(keys.first + offset, visibility.begin, visibility.end - 1) for offset in keys.offsets]

        def load(offset: Val) -> Val:
            return (self._head + offset).load(tensor.dtype).to(F32)

        if table is None:
            return [load(tensor.byte_offset(POSITION, key)) for key in nearest]
        scales = []
        for key in nearest:
            entry = table.entry(key)
            scale = load(table.offset(tensor, entry, key))
            scales.append(select(table.is_stray(entry), 1.0, scale) if is_edge else scale)
        return scales


class ValueScales:
    """V's scales for one tile, where each key has its own.

    The second product takes weight times scale, in 16 bits. So the softmax's reference follows the largest such
    product rather than the largest weight, and no size of scale underflows or overflows.
    """

    def __init__(self, scale: Scale | None, keys: Columns, score_scale: float, is_edge: bool) -> None:
        self._factors = scale.of_keys(keys, is_edge) if scale else None
        self._score_per_octave = math.log(2) / score_scale

    def raised(self, scores: list[list[Val]]) -> list[list[Val]]:
        """About the scores that the scaled weights would have."""
        if self._factors is None:
            return scores
        exponents = ((factor.bitcast(I32) >> 23 & 0xFF) - 127 for factor in self._factors)
        octaves = [clamp(exponent, -_WIDEST_EXPONENT, _WIDEST_EXPONENT).to(F32) for exponent in exponents]
        shifts = [octave * self._score_per_octave for octave in octaves]
        return [[score + shift for score, shift in zip(row, shifts, strict=True)] for row in scores]

    def applied(self, weights: list[list[Val]]) -> list[list[Val]]:
        if self._factors is None:
            return weights
        return [[weight * factor for weight, factor in zip(row, self._factors, strict=True)] for row in weights]
