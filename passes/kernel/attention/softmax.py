"""The online softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

from rockgen.core.dtypes import BF16, F16, F32
from rockgen.passes.bits import powers
from rockgen.passes.kernel.attention.scores import Scores
from rockgen.passes.kernel.ir.values import Val, absolute, constant, float_maximum, fma, select, vector
from rockgen.passes.kernel.isa.base import Isa, Words
from rockgen.passes.kernel.isa.expressions import LN_2, LOG2_E
from rockgen.passes.kernel.tiles.register_tile import Columns
from rockgen.passes.targets import MatrixInstruction

# A row's reference may trail its maximum by this many powers of two before the accumulator is rescaled.
HEADROOM = 8
# What a lane's weights in one tile may add up to on trust. Each must fit f16.
_TRUSTED_SUM = 2.0**15
# From here on, rounding reference * factor could move an exponent by more than 1.
_COARSE_EXPONENT = 2.0**24
# Under a strong sink, most of a row's weights are f16 denormals. Where those would be truncated or flushed, and not
# rounded, all weights are so many powers of two larger. Flushed ones are then those that rounding would make zero too.
_LIFT_IF_TRUNCATED, _LIFT_IF_FLUSHED = 6, 12
# Lift and headroom share f16's range, less a power of two each for a rounded shift and for a scale of V.
_F16_OCTAVES = 14
# What truncation takes off a number, relative and on average: half a last place, over a mantissa's mean of 2 ln 2.
_TRUNCATION_LOSS = {F16: 2.0**-11 / (2 * LN_2), BF16: 2.0**-8 / (2 * LN_2)}


@dataclass(frozen=True)
class RowState:
    """A key weighs exp2(score * factor + shift), which is exp(scale * (score - reference))."""

    reference: Val
    factor: Val
    shift: Val
    total: Val  # Of this lane's weights only.


class OnlineSoftmax:
    def __init__(
        self, isa: Isa, instruction: MatrixInstruction, scale: float, exact_total: bool, exact_differences: bool
    ) -> None:
        """`instruction` takes the weights. Unless `exact_total`, they are summed as it sees them, rounded.

        `exact_differences` spends an operation per score to subtract the reference before anything is rounded.
        """
        self._exact_differences = exact_differences
        self._isa, self._dtype, self._scale = isa, instruction.dtype, scale
        self._factor = scale * LOG2_E
        lanes = powers(isa.target.wave_size)
        self._row_mates = [lane for lane, column in zip(lanes, instruction.column_lanes, strict=True) if column]
        self._sums_rounded = not exact_total and isa.sums_packed(instruction.dtype)
        truncates = self._sums_rounded and self._dtype not in isa.target.packed_conversions
        self._lift, self._headroom = 0, HEADROOM
        if self._dtype == F16:
            self._lift = _LIFT_IF_FLUSHED if isa.target.flushes_denormals else _LIFT_IF_TRUNCATED * truncates
            self._headroom = min(HEADROOM, _F16_OCTAVES - self._lift)
        # Weights get beforehand what truncation will take. Else all would shrink but the largest, which is exact.
        self._boost = self._lift + (math.log2(1 + _TRUNCATION_LOSS[self._dtype]) if truncates else 0)
        self._together = 2 if isa.target.packed_f32 else 1

    def start(self, rows: int) -> list[RowState]:
        total = constant(0, F32, 1 if self._sums_rounded else self._together)
        return [RowState(constant(-math.inf, F32), constant(self._factor, F32), constant(0, F32), total)] * rows

    def peaks(self, scores: Scores) -> list[Val]:
        return [reduce(float_maximum, row) for row in scores]

    def outgrown(self, states: Sequence[RowState], peaks: Sequence[Val]) -> Val:
        """Whether any row of the wave needs a new reference."""
        limits = [state.reference + self._headroom / self._factor for state in states]
        if self._exact_differences:
            peaks = [peak - state.reference for peak, state in zip(peaks, states, strict=True)]
            limits = [peak.like(self._headroom / self._factor) for peak in peaks]
        return self._isa.any(reduce(or_, (peak > limit for peak, limit in zip(peaks, limits, strict=True))))

    def follow(self, states: Sequence[RowState], peaks: Sequence[Val]) -> tuple[list[RowState], list[Val]]:
        """Raises each reference to its row's maximum. Also returns what the accumulator must be multiplied by."""
        followed, corrections = [], []
        for state, peak in zip(states, peaks, strict=True):
            reference = float_maximum(state.reference, self._isa.reduce_lanes(peak, self._row_mates, float_maximum))
            correction, base = self.weight(state.reference, reference), finite_or_zero(reference)
            # A power of two multiplies exactly, and scores this large are too coarse for the difference to show.
            is_coarse = absolute(base) > _COARSE_EXPONENT / self._factor
            factor = select(is_coarse, base.like(2.0 ** math.floor(math.log2(self._factor))), self._factor)
            shift = fma(-base, factor, select(is_coarse, base.like(0), self._boost)) if self._boost else -base * factor
            followed.append(RowState(reference, factor, shift, state.total * correction))
            corrections.append(correction)
        return followed, corrections

    def weight(self, reference: Val, greater: Val) -> Val:
        """What turns sums against one reference into sums against a greater one."""
        return self._isa.exp2((reference - finite_or_zero(greater)) * self._factor)

    def exponentiate(self, states: Sequence[RowState], scores: Scores) -> Scores:
        weights = []
        for state, row in zip(states, scores, strict=True):
            if self._exact_differences:
                base = finite_or_zero(state.reference)
                exponents = (fma(group - base, self._factor, self._boost) for group in self._groups(row))
            else:
                exponents = (fma(group, state.factor, state.shift) for group in self._groups(row))
            weights.append([self._isa.exp2(exponent) for group in exponents for exponent in group.elements()])
        return weights

    def _groups(self, row: Sequence[Val]) -> list[Val]:
        return [vector(row[start : start + self._together]) for start in range(0, len(row), self._together)]

    def pack(self, weights: Scores, keys: Columns) -> list[Words]:
        """They may be truncated where the total is of the packed weights, and so agrees with the second product."""
        return [self._isa.pack_probabilities(keys.ascending(row), self._dtype, self._sums_rounded) for row in weights]

    def add_up(self, states: Sequence[RowState], weights: Scores, packed: Sequence[Words] = ()) -> list[RowState]:
        summed = []
        for number, state in enumerate(states):
            if self._sums_rounded:
                total = reduce(
                    lambda so_far, word: self._isa.add_packed(so_far, word, self._dtype), packed[number], state.total
                )
            else:
                total = reduce(Val.__add__, self._groups(weights[number]), state.total)
            summed.append(replace(state, total=total))
        return summed

    def add_up_on_trust(self, states: Sequence[RowState], weights: Scores) -> tuple[list[RowState], Val]:
        """For weights made with no look at the peaks. Also tells whether any row of the wave needed a new reference."""
        sums = [reduce(Val.__add__, row) for row in weights]
        # With no reference yet, a weight may also have been too small. A NaN counts as too large.
        doubts = [~(reduce(Val.__add__, sums) <= _TRUSTED_SUM)]
        doubts += [state.reference.equals(-math.inf) for state in states]
        summed = [replace(state, total=state.total + added) for state, added in zip(states, sums, strict=True)]
        return summed, self._isa.any(reduce(or_, doubts))

    def row_total(self, state: RowState) -> Val:
        # LLVM would add a pair's halves with the op_sel of Erratum.PACKED_F32_OP_SEL, which costs a second compilation.
        low, *high = state.total.elements()
        total = self._isa.reduce_lanes(sum(map(self._isa.opaque, high), low), self._row_mates, Val.__add__)
        return total * 2.0**-self._lift

    def row_values(self, accumulated: Sequence[Val]) -> list[Val]:
        """A row of the second product, on the scale of row_total."""
        return [value * 2.0**-self._lift for value in accumulated]

    def log_sum_exp(self, reference: Val, total: Val) -> Val:
        """-inf for a row with no key."""
        return fma(self._isa.log2(total), LN_2, reference * self._scale)


def finite_or_zero(reference: Val) -> Val:
    """Until a row has met a key its reference is -inf, which cannot be subtracted from itself."""
    return select(reference.equals(-math.inf), 0.0, reference)


def inverse_or_zero(isa: Isa, total: Val) -> Val:
    """What normalises a row. One with no key gives zeros."""
    return select(total.equals(0), 0.0, isa.reciprocal(total))


def lse_weight(isa: Isa, lse: Val, peak: Val) -> Val:
    """A partial result's weight beside one whose LSE is `peak`."""
    return isa.exp2((lse - finite_or_zero(peak)) * LOG2_E)
