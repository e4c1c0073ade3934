"""Keeps the weights of a sum within f16's normal range, whatever their size.

dS is P times dO's size, and so mostly lies among f16's denormals or below them. Each row of a product therefore has a
power of two that its weights are multiplied by. Like the online softmax's maximum, it follows the largest so far.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from operator import or_

from rockgen.core.dtypes import F16, F32, I32
from rockgen.passes.bits import powers
from rockgen.passes.kernel.ir.control import update_if
from rockgen.passes.kernel.ir.values import Val, absolute, constant, float_maximum, minimum
from rockgen.passes.kernel.isa.base import Isa
from rockgen.passes.kernel.tiles.register_tile import Accumulator, RegisterTile

_BIAS, _MANTISSA_BITS = 127, 23
_FIRST_EXPONENT = 64
_LIMIT = 2.0**15
_PEAK_EXPONENT = 9  # Of a new largest weight. Later ones may be 32 times as large before the sums are scaled again.
_LIFT = 2.0**12  # For weights that are at most 1.


@dataclass(frozen=True)
class ScaledSum:
    """Each row of `total` is its factor times too large."""

    total: Accumulator
    factors: list[Val]  # Where they change.
    lift: float = 1.0

    @classmethod
    def of(cls, zeros: Accumulator, lane_rows: int, is_at_most_one: bool) -> ScaledSum:
        if zeros.instruction.dtype != F16:
            return cls(zeros, [])
        return (
            cls(zeros, [], _LIFT) if is_at_most_one else cls(zeros, [constant(2.0**_FIRST_EXPONENT, F32)] * lane_rows)
        )

    def fitted(self, isa: Isa, weights: RegisterTile) -> tuple[ScaledSum, RegisterTile]:
        """The sum as it must be to take these weights, and the weights as it takes them."""
        if not self.factors:
            return self, weights * self.lift
        peaks = weights.map(absolute).row_max()
        overflows = reduce(or_, (peak * factor > _LIMIT for peak, factor in zip(peaks, self.factors, strict=True)))
        fitting = update_if(isa.any(overflows), self, lambda: self._lowered(isa, peaks))
        return fitting, weights.scale_rows(fitting.factors)

    def _lowered(self, isa: Isa, peaks: list[Val]) -> ScaledSum:
        lanes = zip(powers(isa.target.wave_size), self.total.instruction.column_lanes, strict=True)
        mates, factors = [lane for lane, column in lanes if column], []
        for peak, factor in zip(peaks, self.factors, strict=True):
            exponent = isa.reduce_lanes(peak, mates, float_maximum).bitcast(I32) >> _MANTISSA_BITS & 0xFF
            lower = minimum(factor.bitcast(I32) >> _MANTISSA_BITS, 2 * _BIAS + _PEAK_EXPONENT - exponent)
            factors.append((lower << _MANTISSA_BITS).bitcast(F32))
        corrections = [new * _inverse(old) for new, old in zip(factors, self.factors, strict=True)]
        return ScaledSum(self.total.scale_rows(isa, corrections), factors)

    def result(self, scale: float) -> RegisterTile:
        if not self.factors:
            return self.total.tile() * (scale / self.lift)
        return self.total.tile().scale_rows([_inverse(factor) * scale for factor in self.factors])


def _inverse(power: Val) -> Val:
    return ((2 * _BIAS << _MANTISSA_BITS) - power.bitcast(I32)).bitcast(F32)
