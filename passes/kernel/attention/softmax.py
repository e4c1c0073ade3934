"""The online softmax."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import or_
from typing import Any

from rockgen.core.dtypes import BF16, F16, F32, FP8_TYPES, I32, DType
from rockgen.passes.bits import powers
from rockgen.passes.kernel.attention.score_tile import deferred_scale
from rockgen.passes.kernel.ir.values import FALSE, Val, absolute, constant, float_maximum, fma, select, vector
from rockgen.passes.kernel.isa.base import Isa, Words
from rockgen.passes.kernel.isa.expressions import LN_2, LOG2_E
from rockgen.passes.kernel.tiles.register_tile import Columns, RegisterTile
from rockgen.passes.planning.kernel_plan import Plan

# row_max may trail the true maximum by this many powers of two before the accumulator is rescaled.
HEADROOM = 8
# What a lane's weights in one tile may add up to in the speculative softmax. Each must fit f16. bf16 has
# the range for peaked scores, whose maximum often leaps further than that.
_SPECULATIVE_SUM, _SPECULATIVE_BF16_SUM = 2.0**15, 2.0**24
_MOST_SHARES = 3  # A lane's weights in one tile stand out from so many times its share of the row's sum.
_FLAT_SUM = 4  # Times its largest weight.
# From here on, rounding row_max * factor could move an exponent by more than 1.
COARSE_EXPONENT = 2.0**24
_FARTHEST_SHIFT = 256  # Up to here, its rounding moves a weight by less than 2^-17.
# Under a strong sink, most of a row's weights are f16 denormals. Where those would be truncated or flushed, and not
# rounded, all weights are so many powers of two larger. Flushed ones are then those that rounding would make zero too.
_LIFT_IF_TRUNCATED, _LIFT_IF_FLUSHED = 6, 12
# What truncation takes off a number, relative and on average: half a last place, over a mantissa's mean of 2 ln 2.
_TRUNCATION_LOSS = {F16: 2.0**-11 / (2 * LN_2), BF16: 2.0**-8 / (2 * LN_2)}


@dataclass(frozen=True)
class RowState:
    """A key weighs exp2(score * factor + shift), which is exp(scale * (score - row_max))."""

    row_max: Val
    factor: Val
    shift: Val
    row_sum: Val  # This lane's part.
    excess: Val | None = None  # What `amend` would have added to it, where an LSE needs it exact.


@dataclass(frozen=True)
class RowResult:
    row_max: Val
    row_sum: Val
    values: list[Val]
    gain: Val = constant(1, F32)  # Left to the multiplication that normalises the values.


@dataclass(frozen=True)
class Slope:
    """What turns a row's scores into powers of two: numbers, or Vals where Q has a scale."""

    factor: Any
    inverse: Any
    power_below: Any

    @classmethod
    def of(cls, isa: Isa, factor: Val | float) -> Slope:
        if isinstance(factor, Val):
            return cls(factor, isa.reciprocal(factor), (factor.bitcast(I32) & 0x7F800000).bitcast(F32))
        return cls(factor, 1 / factor, 2.0 ** math.floor(math.log2(factor)))

    def is_coarse(self, score: Val) -> Val:
        if isinstance(self.factor, Val):  # A limit would take a register.
            return absolute(score * self.factor) > COARSE_EXPONENT
        return absolute(score) > COARSE_EXPONENT * self.inverse


def _octaves(dtype: DType, scales_values: bool) -> int:
    """The powers of two above 1 that lift and headroom share. A rounded shift takes half of one, and V's scale one."""
    return math.floor(math.log2(float(dtype.limits.max)) - 0.5) - scales_values


class OnlineSoftmax:
    def __init__(self, isa: Isa, plan: Plan, exact_sum: bool, row_factors: Sequence[Val] | None = None) -> None:
        """Unless `exact_sum`, the weights are summed as the PV product sees them, rounded.

        `row_factors` are positive, and the scores have yet to be multiplied by them.
        """
        assert not plan.attention.omits_softmax
        instruction, scale = plan.pv, deferred_scale(plan.attention)
        # This spends an operation per score to subtract row_max before anything is rounded.
        self._exact_differences = plan.attention.may_yield_fill
        self._isa, self._dtype, self._scale = isa, instruction.dtype, scale
        self._factor = scale * LOG2_E
        self._row_factors = row_factors or [constant(1, F32)] * plan.lane_rows
        factors = [factor * self._factor for factor in row_factors] if row_factors else [self._factor] * plan.lane_rows
        self._slopes = [Slope.of(isa, factor) for factor in factors]
        lanes = powers(isa.target.wave_size)
        self._row_mates = [lane for lane, column in zip(lanes, instruction.column_lanes, strict=True) if column]
        self._sums_rounded = not exact_sum and isa.sums_packed(instruction.dtype)
        converts = self._dtype in isa.target.packed_conversions
        # A speculating row may rest on one weight far above 1, and only a sum of what PV sees undoes its rounding.
        # Without a conversion, cutting a weight before it is summed costs no more than rounding it afterwards.
        self._cuts = plan.tiling.ping_pong and self._dtype == BF16 and not (exact_sum or self._sums_rounded or converts)
        self._truncates = truncates = self._cuts or (self._sums_rounded and not converts)
        self._lift, self._headroom = 0, HEADROOM
        if self._dtype == F16:
            self._lift = _LIFT_IF_FLUSHED if isa.target.flushes_denormals else _LIFT_IF_TRUNCATED * truncates
            self._headroom = min(HEADROOM, _octaves(F16, scales_values=True) - self._lift)
        elif self._dtype in FP8_TYPES:
            # Its range is too short for a row's small weights, so all of it goes to the lift.
            self._lift = _octaves(self._dtype, plan.attention.scales_each_key(plan.attention.value_scale))
            self._headroom = 0
        # Weights get beforehand what truncation will take. Else all would shrink but the largest, which is exact.
        self._boost = self._lift + (math.log2(1 + _TRUNCATION_LOSS[self._dtype]) if truncates else 0)
        self._together = 2 if isa.target.packed_f32 else 1
        self._sums_per_row = self._together << len(self._row_mates)
        self._sum_limit = _SPECULATIVE_BF16_SUM if self._dtype == BF16 else _SPECULATIVE_SUM
        # Times a factor of its own, no kernel's largest weight is exact.
        has_factors = plan.attention.weight_factor or plan.attention.scales_each_key(plan.attention.value_scale)
        self.amends = self._dtype in (F16, BF16) and not (self._sums_rounded or self._cuts or has_factors)
        self._returns_lse = plan.attention.lse is not None

    def start(self, rows: int) -> list[RowState]:
        row_sum = constant(0, F32, 1 if self._sums_rounded else self._together)
        zero = constant(0, F32)
        excess = zero if self.amends and self._returns_lse else None
        return [RowState(constant(-math.inf, F32), constant(self._factor, F32), zero, row_sum, excess)] * rows

    def needs_rescale(self, states: Sequence[RowState], tile_max: Sequence[Val], is_costly: bool = False) -> Val:
        """Whether any row of the wave has outgrown its headroom. bf16 has more where a rescale `is_costly`."""
        headroom = math.log2(self._sum_limit) if is_costly and self._dtype == BF16 else self._headroom
        limits = [state.row_max + own.inverse * headroom for state, own in zip(states, self._slopes, strict=True)]
        if self._exact_differences:
            tile_max = [own - state.row_max for own, state in zip(tile_max, states, strict=True)]
            limits = [own.like(headroom / self._factor) for own in tile_max]
        return self._isa.any(reduce(or_, (own > limit for own, limit in zip(tile_max, limits, strict=True))))

    def update_max(self, states: Sequence[RowState], tile_max: Sequence[Val]) -> tuple[list[RowState], list[Val]]:
        """Raises row_max to the true maximum. Also returns what the accumulator must be multiplied by."""
        pairs = zip(states, tile_max, strict=True)
        return self._move(states, (float_maximum(state.row_max, self._row_wide(own)) for state, own in pairs))

    def _row_wide(self, lane_max: Val) -> Val:
        return self._isa.reduce_lanes(lane_max, self._row_mates, float_maximum)

    def _move(self, states: Sequence[RowState], maxima: Iterable[Val]) -> tuple[list[RowState], list[Val]]:
        followed, corrections = [], []
        for state, row_max, slope in zip(states, maxima, self._slopes, strict=True):
            correction = self.weight(state.row_max, row_max, slope.factor)
            excess = None if state.excess is None else state.excess * correction
            factor, shift = self._exponent_terms(row_max, slope)
            followed.append(RowState(row_max, factor, shift, state.row_sum * correction, excess))
            corrections.append(correction)
        return followed, corrections

    def _exponent_terms(self, row_max: Val, slope: Slope) -> tuple[Val, Val]:
        """A RowState's factor and shift."""
        base = finite_or_zero(row_max)
        # A power of two multiplies exactly, and scores this large are too coarse for the difference to show.
        is_coarse = slope.is_coarse(base)
        factor = select(is_coarse, base.like(slope.power_below), slope.factor)
        shift = fma(-base, factor, select(is_coarse, base.like(0), self._boost)) if self._boost else -base * factor
        return factor, shift

    def weight(self, row_max: Val, greater: Val, factor: Val | float | None = None) -> Val:
        """What turns sums against one row_max into sums against a greater one."""
        return self._isa.exp2((row_max - finite_or_zero(greater)) * (self._factor if factor is None else factor))

    def exp2(self, states: Sequence[RowState], scores: RegisterTile) -> RegisterTile:
        """The weights."""
        return scores.map_rows(lambda row, state: map(self._isa.exp2, self.exponents(row, state)), states)

    def exponents(self, row: list[Val], state: RowState) -> Iterator[Val]:
        """Of a row's weights."""
        if self._exact_differences:
            base = finite_or_zero(state.row_max)
            groups = (fma(group - base, self._factor, self._boost) for group in self._groups(row))
        else:
            groups = (fma(group, state.factor, state.shift) for group in self._groups(row))
        return (exponent for group in groups for exponent in group.elements())

    def weigh_near_zero(self, states: Sequence[RowState], scores: RegisterTile) -> RegisterTile:
        """The weights with no exact differences, for `speculate`. Only for rows of which none `is_far`."""

        def weigh_row(row: list[Val], state: RowState) -> Iterable[Val]:
            return (self._isa.exp2(fma(score, state.factor, state.shift)) for score in row)

        return scores.map_rows(weigh_row, states)

    def is_far(self, states: Sequence[RowState]) -> Val:
        """Whether one of the lane's rows has met no key yet, or lies so far from zero as a fill puts it."""
        return reduce(or_, (absolute(state.row_max) > _FARTHEST_SHIFT / self._factor for state in states))

    def _groups(self, row: Sequence[Val]) -> list[Val]:
        return [vector(row[start : start + self._together]) for start in range(0, len(row), self._together)]

    def _terms(self, row: Sequence[Val]) -> list[Val]:
        """Of a row's sum."""
        if self._cuts:  # LLVM would gather the masks of an `and` into vectors, after the last exponential.
            row = [self._isa.pick_bytes(constant(0), weight.bitcast(I32), (0, 0, 6, 7)).bitcast(F32) for weight in row]
        return self._groups(row)

    def pack(self, weights: RegisterTile, keys: Columns) -> list[Words]:
        """They may be truncated where the total is of the packed weights, and so agrees with the PV product."""
        return [self._isa.pack_probabilities(keys.ascending(row), self._dtype, self._truncates) for row in weights.rows]

    def add_row_sum(
        self, states: Sequence[RowState], weights: RegisterTile, packed: Sequence[Words] = ()
    ) -> list[RowState]:
        if self._sums_rounded:
            add = partial(self._isa.add_packed, dtype=self._dtype)
            return [replace(state, row_sum=reduce(add, packed[at], state.row_sum)) for at, state in enumerate(states)]
        pairs = zip(states, weights.rows, strict=True)
        return [replace(state, row_sum=reduce(Val.__add__, self._terms(row), state.row_sum)) for state, row in pairs]

    def amend(self, states: Sequence[RowState], tile_max: Sequence[Val]) -> list[RowState]:
        """Makes the sums count each lane's largest weight of a tile as the PV product sees it, rounded.

        Above row_max it is no power of two. A row that rests on it gives V's own value only if O and the sum agree.
        """
        if not self.amends:
            return list(states)
        weights = self.exp2(states, RegisterTile.column(tile_max)).row_max()
        words = self._isa.pack_probabilities(weights + weights[: len(weights) % 2], self._dtype, may_truncate=False)
        # Else LLVM would round them one by one, which is slow on NVIDIA.
        halves = (half for word in words for half in self._isa.pinned(word).bitcast(self._dtype).elements())

        def amended(state: RowState, weight: Val, rounded: Val) -> RowState:
            excess, (first, *others) = rounded.to(F32) - weight, state.row_sum.elements()
            if state.excess is None:
                return replace(state, row_sum=vector([first + excess, *others]))
            return replace(state, excess=state.excess + excess)

        return list(map(amended, states, weights, halves))

    @property
    def can_speculate(self) -> bool:
        """Not where the lift is so high that a tile of equal scores would pass the limit on its sum."""
        return self._dtype not in FP8_TYPES and self._lift < _LIFT_IF_FLUSHED

    def spread_sums(self, states: Sequence[RowState]) -> list[RowState]:
        """Shares each row's sum evenly among its lanes, so that `speculate` can tell what stands out in the row."""
        if not self.amends:
            return list(states)
        shares = (self._row_total(state.row_sum) * (1 / self._sums_per_row) for state in states)
        return [
            replace(state, row_sum=vector([own] * self._together)) for state, own in zip(states, shares, strict=True)
        ]

    def is_peaked(self, states: Sequence[RowState]) -> Val:
        """Given spread sums against the true maxima: whether one key has a large share of one of the lane's rows."""
        if not self.amends:
            return FALSE
        shares = (share for state in states for share in state.row_sum.elements())
        return reduce(or_, (share < _FLAT_SUM * 2**self._lift / self._sums_per_row for share in shares))

    def speculate(
        self,
        states: Sequence[RowState],
        weights: RegisterTile,
        scaled: RegisterTile | None = None,
        packed: Sequence[Words] = (),
        has_maxima: bool = False,
    ) -> tuple[list[RowState], Val]:
        """add_row_sum for weights made with no look at their maxima. Also tells whether the lane must look after all.

        Its wave must then redo them, unless the softmax `amends` and `must_redo` says no.
        `scaled` are the weights as the PV product takes them. With `has_maxima`, all rows are known to have met a key.
        """
        if self._sums_rounded:
            sums = [state.row_sum for state in self.add_row_sum(self.start(len(states)), weights, packed)]
        else:
            sums = [reduce(Val.__add__, self._terms(row)) for row in weights.rows]
        sizes = sums if scaled is None or scaled is weights else scaled.map(absolute).row_sum()
        if self.amends:
            doubts = [doubt for pair in zip(states, sums, strict=True) for doubt in self._stands_out(*pair)]
        else:
            doubts = self._failures([] if has_maxima else states, sizes)
        summed = [replace(state, row_sum=state.row_sum + added) for state, added in zip(states, sums, strict=True)]
        return summed, reduce(or_, doubts)

    def _stands_out(self, state: RowState, added: Val) -> list[Val]:
        """Whether one of the lane's weights may be most of its row.

        All failures stand out too: the limit caps the bound, and a row with no key yet has the sum 0.
        """
        bounds = (state.row_sum * min(_MOST_SHARES, self._sums_per_row)).elements()
        capped = (-float_maximum(-bound, bound.like(-self._sum_limit)) for bound in bounds)
        return [~(own < bound) for own, bound in zip(added.elements(), capped, strict=True)]

    def must_redo(self, states: Sequence[RowState], summed: Sequence[RowState]) -> Val:
        """Given what `speculate` took and returned. If not, it is enough to amend the latter."""
        sizes = [after.row_sum - before.row_sum for before, after in zip(states, summed, strict=True)]
        return self._isa.any(reduce(or_, self._failures(states, sizes)))

    def _failures(self, states: Sequence[RowState], sizes: Sequence[Val]) -> list[Val]:
        """A NaN counts as too large. With no row_max yet, a weight may also have been too small."""
        are_large = [~(size <= self._sum_limit) for size in reduce(Val.__add__, sizes).elements()]
        return are_large + [state.row_max.equals(-math.inf) for state in states]

    def finish(self, states: Sequence[RowState], output: RegisterTile) -> list[RowResult]:
        """Sums over the lanes of each row, and takes the lift back."""
        results, unlift = [], 2.0**-self._lift
        for state, values, factor in zip(states, output.rows, self._row_factors, strict=True):
            row_sum, gain = self._row_total(state.row_sum), constant(unlift, F32)
            if state.excess is not None:  # O will be divided by row_sum alone.
                gain *= row_sum * inverse_or_zero(self._isa, row_sum + self._row_total(state.excess))
            results.append(RowResult(state.row_max * factor, row_sum * unlift, values, gain))
        return results

    def _row_total(self, lane_sum: Val) -> Val:
        # LLVM would add a pair's halves with the op_sel of Erratum.PACKED_F32_OP_SEL, and have to compile twice.
        low, *high = lane_sum.elements()
        return self._isa.reduce_lanes(sum(map(self._isa.opaque, high), low), self._row_mates, Val.__add__)

    def log_sum_exp(self, row_max: Val, row_sum: Val) -> Val:
        """-inf for a row with no key."""
        return fma(self._isa.log2(row_sum), LN_2, row_max * self._scale)


def finite_or_zero(row_max: Val) -> Val:
    """Until a row has met a key its row_max is -inf, which cannot be subtracted from itself."""
    return select(row_max.equals(-math.inf), 0.0, row_max)


def spoilt_if(are_wrong: Val, weights: RegisterTile) -> RegisterTile:
    """With a NaN among the lane's, for which `speculate` has the tile redone."""
    *others, (*firsts, last) = weights.rows
    return RegisterTile([*others, [*firsts, select(are_wrong, math.nan, last)]])


def inverse_or_zero(isa: Isa, row_sum: Val) -> Val:
    """What normalises a row. One with no key gives zeros."""
    return select(row_sum.equals(0), 0.0, isa.reciprocal(row_sum))


def lse_weight(isa: Isa, lse: Val, greatest: Val) -> Val:
    """A partial result's weight beside one whose LSE is `greatest`."""
    return isa.exp2((lse - finite_or_zero(greatest)) * LOG2_E)
