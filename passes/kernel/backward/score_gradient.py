"""From a tile of QK and of dP to the weights and the gradient of the scores, whichever way the tile lies."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rockgen.core.backward_spec import BackwardSpec
from rockgen.core.conditions import mask_apart
from rockgen.core.derivatives import constant_apart, derivative
from rockgen.core.dtypes import F32, DType
from rockgen.core.expr import IN_FULL_BLOCK, LOOKUPS, READS, Expr, product
from rockgen.core.spec import AttentionSpec, Score
from rockgen.core.views import View
from rockgen.passes.kernel.attention.score_tile import before_softmax, deferred_scale, weight_gain
from rockgen.passes.kernel.backward.input_gradient import InputGradients
from rockgen.passes.kernel.backward.mask_condition import in_full_block
from rockgen.passes.kernel.backward.row_terms import RowTerms
from rockgen.passes.kernel.backward.score_place import ScorePlace
from rockgen.passes.kernel.ir.values import FALSE, TRUE, Val, call, constant, fma, select
from rockgen.passes.kernel.isa.base import Words
from rockgen.passes.kernel.isa.expressions import LOG2_E
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.tiles.register_tile import RegisterTile
from rockgen.passes.planning.score_tiles import ScoreTiles

__all__ = ["ScoreGradients", "ScorePlace", "Weights", "finite_words", "hides_anywhere"]

_UNBOUNDED = ("math.log", "math.exp", "math.powf", "math.rsqrt", "arith.bitcast", *LOOKUPS)


def hides_anywhere(attention: AttentionSpec) -> bool:
    """Whether anything but the bounds may hide a key or leave a row empty."""
    if attention.blocks or attention.tree_mask or attention.may_yield_fill:
        return True

    def may_hide(node: Expr) -> bool:
        if node.op == "arith.divf":
            return node.args[1].op != "arith.constant"
        return node.op in _UNBOUNDED or (node.op == "arith.constant" and not math.isfinite(node.value))

    return attention.score is not None and any(
        may_hide(node) for node in attention.score.value.nodes() if node.dtype.is_float
    )


def finite_words(words: Words, dtype: DType) -> Words:
    """With 0 for each NaN and infinity."""
    last = 1 << int(dtype.limits.nmant)
    exponent = (1 << dtype.bits - 1) - last
    if dtype.size == 4:
        return [select((word & exponent).equals(exponent), 0, word) for word in words]
    # Only an exponent of all ones carries into the sign's place.
    carries = (((word & exponent * 0x10001) + last * 0x10001) >> 15 & 0x10001 for word in words)
    return [word & ~(carry * 0xFFFF) for word, carry in zip(words, carries, strict=True)]


@dataclass(frozen=True)
class _Formulas:
    """Expressions in the raw product, over one list of inputs. The score's come first."""

    inputs: tuple[View, ...]
    score: Expr
    score_scale: float  # What the score has yet to be multiplied by,
    slope: Expr | None  # and likewise for its derivative by the product, which is None where it is constant.
    slope_scale: float
    factor: Expr | None
    factor_scale: float
    condition: Expr | None
    may_hide: bool  # Whether the score hides keys itself, where the condition holds.
    held: dict[Expr, View]  # Leaves that stand for the factor's inputs of one element, such as dropout's seed.

    @classmethod
    def of(cls, attention: AttentionSpec, tiles: ScoreTiles) -> _Formulas:
        inputs = list(attention.score_inputs)

        def joined(other: Score) -> Expr:
            inputs.extend(other.inputs)
            return other.value.renumbered(dict(enumerate(range(len(inputs) - len(other.inputs), len(inputs)))))

        kept, _, ceiling = mask_apart(attention)
        numbers = list(range(len(inputs)))
        if attention.score and attention.condition and ceiling == -math.inf:
            attention = replace(attention, score=None if kept == product() else Score.among(kept, inputs))
            numbers = sorted({node.value for node in kept.nodes() if node.op in READS})
        may_hide = hides_anywhere(replace(attention, blocks=None, tree_mask=None))
        score, score_scale = product(), attention.scale
        if attention.score is not None:
            score, score_scale = before_softmax(attention, attention.score).value, deferred_scale(attention)
            score = score.renumbered(dict(enumerate(numbers)))
        rest, factor_scale = weight_gain(attention)
        factor = joined(rest) if rest else None
        held = {
            node: Expr("index", node.dtype, value=f"input{node.value}")
            for node in (factor.nodes() if factor else ())
            if node.op == "input" and not any(mode.stride for mode in inputs[node.value].layout.modes)
        }
        factor = factor and factor.replaced(held)
        if (blocks := attention.blocks) and blocks.table:
            inputs.append(blocks.table)
            is_full = {IN_FULL_BLOCK: in_full_block(blocks, len(inputs) - 1, tiles)}
            score, factor = score.replaced(is_full), factor and factor.replaced(is_full)
        slope, number = constant_apart(derivative(score, product()) or Expr("arith.constant", F32, value=0.0))
        varying = None if slope.op == "arith.constant" else slope
        condition = joined(attention.condition) if attention.condition else None
        slope_scale = number * score_scale
        parts = score, score_scale, varying, slope_scale, factor, factor_scale, condition
        return cls(tuple(inputs), *parts, may_hide, {leaf: inputs[node.value] for node, leaf in held.items()})


class ScoreGradients:
    """All lanes of a wave use it together."""

    def __init__(self, frame: Frame, spec: BackwardSpec, terms: RowTerms, adds_input_gradients: bool) -> None:
        """Only one kernel may add the gradients of the score's inputs, and it must take each score once."""
        self._frame, self._spec, self._terms, self._adds = frame, spec, terms, adds_input_gradients
        formulas = _Formulas.of(spec.attention, ScoreTiles(1, 1, False))
        self.scale = formulas.slope_scale  # dQ and dK have yet to be multiplied by this,
        self.value_scale = formulas.factor_scale  # and dV by this.
        # LLVM would leave a load inside the loop, with all that follows from it.
        self._held = {leaf: frame.tensor(view).read() for leaf, view in formulas.held.items()}

    def weights(
        self,
        place: ScorePlace,
        qk: RegisterTile,
        lse: Sequence[Val] | None = None,
        log_sum: Sequence[Val] | None = None,
    ) -> Weights:
        """The last two are those of RowTerms, for each of the place's rows. Without them, they are read from memory."""
        frame, attention, isa = self._frame, self._spec.attention, self._frame.isa
        formulas, qk = _Formulas.of(attention, place.walk.own.tiles), place.by_rows(qk)
        named = {
            "slope": formulas.slope,
            "factor": formulas.factor,
            "kept": formulas.condition if place.is_edge else None,
        }
        others = {name: value for name, value in named.items() if value is not None}
        whole = Score(formulas.score, formulas.inputs)
        # An input's gradient is in f32, so it would show the error of the chip's own tanh.
        is_rounded = attention.probability_dtype.size <= 2 and not self._spec.input_gradients
        expression = place.expression(whole, [*others.values()], formulas.score_scale, self._held, is_rounded)
        lses = place.per_row(self._terms.lse, lse)
        log_sums = place.per_row(self._terms.log_sum, log_sum) if self._terms.log_sum else None
        is_guarded = place.is_edge or formulas.may_hide

        found: list[list[_Weight]] = []
        for number, row in enumerate(expression.rows_with_others(place.keys, place.is_edge, qk)):
            found.append([])
            # A NaN that has not reached the row's LSE is at a hidden key, or in an empty row.
            floor = select(lses[number].equals(lses[number]), lses[number].like(-math.inf), math.nan)
            for is_within, (score, *values) in zip(place.within_bounds(number), row, strict=True):
                own = dict(zip(others, values, strict=True))
                if log_sums is None:
                    exponent = fma(score, formulas.score_scale * LOG2_E, -lses[number])
                else:
                    exponent = fma(score * formulas.score_scale - lses[number], LOG2_E, log_sums[number] * -LOG2_E)
                if formulas.may_hide:
                    exponent = call("maxnum", F32, exponent, floor)
                weight = select(is_within & own.get("kept", TRUE), isa.exp2(exponent), 0.0)
                found[-1].append(_Weight(weight, own.get("factor"), own.get("slope"), is_guarded))
                if is_guarded and sum(map(len, found)) % 8 == 0:
                    isa.fence_schedule()  # Bounds how many lane masks are live.
        gradients = self._spec.input_gradients if self._adds else ()
        inputs = InputGradients(frame, gradients, attention, whole, formulas.score_scale, place, qk, is_guarded)
        return Weights(place, found, self._terms.delta, formulas.factor_scale, inputs)


@dataclass(frozen=True)
class _Weight:
    probability: Val
    factor: Val | None
    slope: Val | None
    may_be_hidden: bool

    def times(self, value: Val) -> Val:
        """A weight of 0 gives 0, whatever the value."""
        is_hidden = self.probability.equals(0) if self.may_be_hidden else FALSE
        return select(is_hidden, constant(0, F32), self.probability * value)


@dataclass(frozen=True)
class Weights:
    """Of one tile."""

    place: ScorePlace
    weights: list[list[_Weight]]  # By ascending rows.
    delta: View
    factor_scale: float
    inputs: InputGradients

    @property
    def tile(self) -> RegisterTile:
        """With their factors, as they weigh dO."""
        rows = [
            [own.probability if own.factor is None else own.times(own.factor) for own in row] for row in self.weights
        ]
        return self.place.as_held(RegisterTile(rows))

    def score_gradient(self, dp: RegisterTile, delta: Sequence[Val] | None = None) -> RegisterTile:
        """By the product, less ScoreGradients.scale. `dp` is dO V^T, and `delta` is given as the LSE was."""
        place, by_score, by_product = self.place, [], []
        for pairs in self._differences(dp, delta):
            by_product.append([own.times(value if own.slope is None else value * own.slope) for own, value in pairs])
            if self.inputs.are_wanted:
                by_score.append([own.times(value) for own, value in pairs])
        self.inputs.add(RegisterTile(by_score))
        return place.as_held(RegisterTile(by_product))

    def softmax_terms(self, dp: RegisterTile, delta: Sequence[Val]) -> tuple[RegisterTile, RegisterTile]:
        """The softmax's own weights and the gradient of its own scores, with no factor and no slope."""
        weights = [[own.probability for own in row] for row in self.weights]
        by_score = [[own.times(value) for own, value in pairs] for pairs in self._differences(dp, delta)]
        return self.place.as_held(RegisterTile(weights)), self.place.as_held(RegisterTile(by_score))

    def _differences(self, dp: RegisterTile, delta: Sequence[Val] | None) -> Iterator[list[tuple[_Weight, Val]]]:
        """For each row, its weights with their gradients less delta."""
        place = self.place

        def difference(own: _Weight, dp: Val, delta: Val) -> Val:
            return dp - delta if own.factor is None else fma(dp, own.factor * self.factor_scale, -delta)

        for row, dps, term in zip(self.weights, place.by_rows(dp).rows, place.per_row(self.delta, delta), strict=True):
            yield [(own, difference(own, value, term)) for own, value in zip(row, dps, strict=True)]
