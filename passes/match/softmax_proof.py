"""Decides by algebra whether an expression is a softmax of the scores, its log-sum-exp, or the attention's output.

In a row that has a key, each part of a softmax is a sum of multiples of the score s, the row's maximum m and its
log-sum-exp z, or the exponential of such a sum. The probabilities are exp(s - z), however they are spelled. Guards
against empty rows have a known outcome there; what they give in an empty row, and in one with NaN or extreme scores,
is checked apart, with numbers.
A sink is one more score, whose value is not used, so a row that has one is never empty.

The scores are guessed first, and the algebra decides whether a guess is right.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from fractions import Fraction
from functools import cached_property

import numpy as np

from rockgen.core.polynomials import Size, highest
from rockgen.passes.match.arithmetic import as_type, compute
from rockgen.passes.match.ceilings import LOWEST
from rockgen.passes.match.constants import REDUCERS
from rockgen.passes.match.evaluate import Evaluator
from rockgen.passes.match.graph_ops import REDUCTIONS, Element, along_axis
from rockgen.passes.match.index import Axis, Index
from rockgen.passes.match.mask_conditions import Masks, conjuncts, fillings, find_masks, zeroings
from rockgen.passes.match.nodes import Node, const, postorder
from rockgen.passes.match.simplify import COMPARISONS, apply, negation, rebuild, select

# A softmax is a handful of ops deep once views and casts are gone, so no search needs to go further.
_MAX_DEPTH = 32
_MAX_CASES = 4096
_FINITE = (-1e308, 1e308)
_ANY_NUMBERS = (-3.25, 0.0, 7.5)
_NEGLIGIBLE = 1.1e-6
# Rows whose softmax is NaN, although they have a key.
_NAN_ROWS = ((math.nan, 0.5, -math.inf), (math.nan,), (math.inf, 0.5, -math.inf))
# Floats are so far apart from here down that the exponential of any difference is 0.
_COARSE = -(2.0**40)
_ZERO, _ONE = Fraction(0), Fraction(1)
# A softmax is a handful of ops deep once views and casts are gone, so no search needs to go further.
_MAX_NODES = 64


class Kind(Enum):
    SUM = auto()
    EXP = auto()
    OUTPUT = auto()  # The attention's output times the exponential.
    MAGNITUDE = auto()  # Some finite number that is not negative.
    HIDDEN = auto()  # True at hidden keys only.
    SHOWN = auto()  # False at hidden keys only.
    INDICATOR = auto()  # 1 at every key that is not hidden, else 0 or 1.


@dataclass(frozen=True)
class Form:
    kind: Kind
    s: Fraction = Fraction(0)
    m: Fraction = Fraction(0)
    z: Fraction = Fraction(0)

    def plus(self, other: Form, sign: int = 1) -> Form:
        return Form(self.kind, self.s + sign * other.s, self.m + sign * other.m, self.z + sign * other.z)

    def times(self, factor: Fraction | int) -> Form:
        return Form(self.kind, self.s * factor, self.m * factor, self.z * factor)


Meaning = Form | float | None


class Softmax:
    """The meaning of nodes, supposing that the candidate is right and that `product` sums `weights` times V."""

    def __init__(self, evaluate: Evaluator, candidate: Candidate, product: Node, weights: Node) -> None:
        self._evaluate, self._columns, self._product, self._weights = evaluate, candidate.columns, product, weights
        self.score = score = candidate.score
        self._sink = evaluate(*candidate.sink) if candidate.sink else None
        # The factor between `score` and the exponent, as in exp((s - m) * gain). A sink operand cannot take one.
        self.gain: Fraction | None = _ONE if candidate.sink else None
        self._meanings: dict[Node, Meaning] = {score: Form(Kind.SUM, s=_ONE)}
        self._empty: dict[Node, list[float]] = {score: [-math.inf]}
        self._exponential = candidate.exponential
        # What the graph clamps the row's maximum to.
        self._floor = -math.inf
        if candidate.exponential:
            self._meanings = {candidate.exponential: Form(Kind.EXP, s=_ONE)}
            self._empty = {candidate.exponential: [0.0]}

    @property
    def is_normalised(self) -> bool:
        """Whether some node looked at so far is the output in an ordinary row."""
        return Form(Kind.OUTPUT) in self._meanings.values()

    def is_output(self, node: Node) -> bool:
        if self.meaning(node) != Form(Kind.OUTPUT) or not self._in_empty_row_is(node, 0.0):
            return False
        found = [self._in_row(node, row) for row in _NAN_ROWS]
        if not all(map(math.isnan, found)) and any(found):
            return False
        return not self._drops_low_rows(node) or (-math.inf < self._floor <= _COARSE and self._keeps(node, self._floor))

    def zeroes_nan_rows(self, output: Node) -> bool:
        """Whether a guard, such as nan_to_num, makes the output 0 where the softmax is NaN."""
        return self._in_row(output, _NAN_ROWS[0]) == 0

    def counted_score(self, output: Node) -> Node:
        """With both the maximum and the sum clamped, a score below the maximum's floor has no weight in any row."""
        score = self.score
        if not self._drops_low_rows(output):
            return score
        return select(
            apply("greater", "i1", const(self._floor, score.type), score), const(-math.inf, score.type), score
        )

    def is_lse(self, node: Node) -> bool:
        wanted = Form(Kind.SUM, s=_ONE) if self._columns.count == 1 else Form(Kind.SUM, z=_ONE)
        if node is self.score or self.meaning(node) != wanted or not self._in_empty_row_is(node, -math.inf):
            return False
        return not any(math.isfinite(self._in_row(node, row)) for row in _NAN_ROWS)

    def meaning(self, node: Node, depth: int = 0) -> Meaning:
        if node not in self._meanings:
            self._meanings[node] = self._derive(node, depth + 1) if depth < _MAX_DEPTH else None
        return self._meanings[node]

    @cached_property
    def _masks(self) -> Masks:
        return find_masks(self.score)

    def _reduced_term(self, node: Node) -> Node | None:
        """What a reduction over the row holds at a key, if it holds the same function of the sink."""
        terms = [self._evaluate(*element) for element in self._columns.terms(node)]
        if terms and self._sink and rebuild(terms[0], {self.score: self._sink}.get) is not terms[1]:
            return None
        return terms[0] if terms else None

    def _derive(self, node: Node, depth: int) -> Meaning:
        if node.constant is not None:
            return float(node.constant)
        if node is self._product:
            total = self._reduce("tosa.reduce_sum", self.meaning(self._weights, depth))
            return replace(total, kind=Kind.OUTPUT) if isinstance(total, Form) else None
        if (term := self._reduced_term(node)) is not None:
            return self._reduce(node.tensor.producer, self.meaning(term, depth))
        if node.type == "i1" and self._masks.hide(node):
            return self._per_key(Kind.HIDDEN)
        if node.type == "i1" and self._masks.hide(negation(node)):
            return self._per_key(Kind.SHOWN)
        args: list[Form | float] = []
        for arg in node.args:
            if node.op == "select" and args and isinstance(args[0], float):
                return self.meaning(node.args[1 if args[0] else 2], depth)
            if (meaning := self.meaning(arg, depth)) is None:
                return None
            args.append(meaning)
        return self._combine(node, args) if args else None

    def _per_key(self, kind: Kind) -> Meaning:
        return Form(kind) if self._columns.count != 1 else float(kind is Kind.SHOWN)

    def _reduce(self, name: str, term: Meaning) -> Meaning:
        if not isinstance(term, Form):
            return None
        if (name, term.kind) in (("tosa.reduce_all", Kind.HIDDEN), ("tosa.reduce_any", Kind.SHOWN)):
            return float(term.kind is Kind.SHOWN)
        if (name, term.kind) == ("tosa.reduce_max", Kind.SUM) and term.s > 0:
            return replace(term, s=_ZERO, m=term.m + term.s)
        if (name, term.kind) == ("tosa.reduce_sum", Kind.EXP):
            if self._columns.count == 1:
                return term
            if term.s > 0 and self.gain in (None, term.s):
                self.gain = term.s
                return replace(term, s=_ZERO, z=term.z + 1)
        return None

    def _combine(self, node: Node, args: list[Form | float]) -> Meaning:
        if all(isinstance(arg, float) for arg in args):
            return _number(node, args)
        if node.op in COMPARISONS:
            return self._compare(node.op, *args)
        if node.op in ("add", "mul", "maximum", "and", "or"):
            return self._rule(node.op, args) or self._rule(node.op, args[::-1])
        return self._rule(node.op, args)

    def _rule(self, op: str, args: list[Form | float]) -> Form | None:
        match op, *args:
            case "add" | "sub", Form(Kind.SUM) as left, Form(Kind.SUM) as right:
                return left.plus(right, 1 if op == "add" else -1)
            case "negate", Form(Kind.SUM) as form:
                return form.times(-1)
            case "mul", Form(Kind.SUM) as form, float(factor) if math.isfinite(factor):
                return form.times(Fraction(factor))
            case "exp", Form(Kind.SUM) as form:
                return replace(form, kind=Kind.EXP)
            case "pow", float(base), Form(Kind.SUM) as form if 1 < base < math.inf:
                return replace(form.times(Fraction(math.log(base))), kind=Kind.EXP)
            case "log", Form(Kind.EXP) as form:
                return replace(form, kind=Kind.SUM)
            case ("reciprocal", Form(Kind.EXP) as form) | ("pow", Form(Kind.EXP) as form, -1.0):
                return form.times(-1)
            case "mul", Form(Kind.EXP | Kind.OUTPUT) as left, Form(Kind.EXP) as right:
                return left.plus(right)
            case "abs", Form() as form if self._span(form)[0] > -math.inf:
                return form if form.kind is Kind.EXP else Form(Kind.MAGNITUDE)
            case "maximum", Form() as form, float(floor) if floor <= self._span(form)[0]:
                return form
            case "minimum", Form(Kind.SUM | Kind.EXP) as form, float(ceiling) if ceiling >= -LOWEST["f16"]:
                return form if ceiling > 1e38 or self._span(form)[1] <= ceiling else None
            case "maximum", Form(Kind.SUM) as form, float(floor) if floor <= LOWEST["f16"] and self._is_maximum(form):
                self._floor = max(self._floor, floor)
                return form
            case "add", Form(Kind.EXP) as form, float(small) if 0 <= small <= _NEGLIGIBLE * self._span(form)[0]:
                return form
            case "not", Form(Kind.HIDDEN | Kind.SHOWN as kind):
                return Form(Kind.SHOWN if kind is Kind.HIDDEN else Kind.HIDDEN)
            case ("select", Form(Kind.HIDDEN), float(filler), kept) | ("select", Form(Kind.SHOWN), kept, float(filler)):
                if filler == 0 and kept == 1:
                    return Form(Kind.INDICATOR)
                if (
                    isinstance(kept, Form)
                    and kept.s > 0
                    and filler == {Kind.EXP: 0, Kind.SUM: -math.inf}.get(kept.kind)
                ):
                    return kept
            case "mul", Form(Kind.EXP) as form, Form(Kind.INDICATOR) if form.s > 0:
                return form
        return None

    def _is_maximum(self, form: Form) -> bool:
        return form == (Form(Kind.SUM, s=_ONE) if self._columns.count == 1 else Form(Kind.SUM, m=_ONE))

    def _span(self, value: Form | float) -> tuple[float, float]:
        """Inclusive limits in a row that has a key."""
        if isinstance(value, float):
            return value, value
        if value.kind is Kind.SUM and (value.s == 0 or self._columns.count == 1):
            return _FINITE
        if value.kind is Kind.MAGNITUDE:
            return 0.0, _FINITE[1]
        if value.kind is Kind.EXP:
            gain = self.gain or _ONE
            if value in (Form(Kind.EXP), Form(Kind.EXP, m=-gain, z=_ONE)):
                return 1.0, highest(self._columns.count)
            if value in (Form(Kind.EXP, s=gain, m=-gain), Form(Kind.EXP, s=gain, z=-_ONE)):
                return 0.0, 1.0
        return -math.inf, math.inf

    def _compare(self, op: str, left: Form | float, right: Form | float) -> Meaning:
        if op == "equal" and left == right and isinstance(left, Form) and left.kind in (Kind.SUM, Kind.EXP):
            return 1.0  # A test for NaN.
        (low, high), (other_low, other_high) = self._span(left), self._span(right)
        if high < other_low or (high == other_low and op == "greater"):
            return 0.0
        if low > other_high or (low == other_high and op == "greater_equal"):
            return float(op != "equal")
        score = Form(Kind.SUM, s=_ONE)
        if (op, left, right) == ("greater", score, -math.inf):
            return Form(Kind.SHOWN)
        if (op, left, right) == ("equal", score, -math.inf) or (
            op != "greater" and (left, right) == (-math.inf, score)
        ):
            return Form(Kind.HIDDEN)
        return None

    def _drops_low_rows(self, output: Node) -> bool:
        """Whether a row of the lowest scores gives 0: a guard takes a sum that has underflowed for an empty row's."""
        types = [node.type for node in postorder(self._weights) if node.op in ("exp", "pow")]
        type_ = types[-1] if types else self.score.type
        return not self._keeps(output, LOWEST[type_])

    def _keeps(self, output: Node, score: float) -> bool:
        return self._in_row(output, (score, -math.inf)) != 0

    def _in_row(self, root: Node, scores: tuple[float, ...]) -> float:
        """The value of a node that is one number per row, in a row with these scores where V is 1."""
        row = np.array(scores[: highest(self._columns.count)], np.float32)
        values = {self._exponential: np.exp(row)} if self._exponential else {self.score: row}

        def value_of(node: Node, depth: int) -> np.ndarray:
            if node not in values:
                values[node] = as_type(derive(node, depth + 1) if depth < _MAX_DEPTH else 1, node.type)
            return values[node]

        def derive(node: Node, depth: int) -> np.ndarray | float:
            if node.constant is not None:
                return node.constant
            if node is self._product:
                return np.sum(value_of(self._weights, depth))
            if (term := self._reduced_term(node)) is not None:
                return _reduced(node, np.broadcast_to(value_of(term, depth), row.shape))
            if node.type == "i1" and (self._masks.hide(node) or self._masks.hide(negation(node))):
                return (row == -math.inf) == self._masks.hide(node)
            if not node.args or not (node.is_computed or node.choices):
                return 1
            return compute(node.op, node.type, *(value_of(arg, depth) for arg in node.args))

        with np.errstate(all="ignore"):
            return float(value_of(root, 0).flat[0])

    def _in_empty_row_is(self, node: Node, wanted: float) -> bool:
        """A NaN may become the wanted value."""
        return bool(self._sink) or all(value == wanted or math.isnan(value) for value in self._in_empty_row(node))

    def _in_empty_row(self, node: Node, depth: int = 0) -> list[float]:
        """The values that a node may take in a row whose scores are all -inf."""
        if node in self._empty:
            return self._empty[node]
        term = self._weights if node is self._product else self._reduced_term(node)
        if node.constant is not None:
            values = [float(node.constant)]
        elif term is not None:
            values = self._in_empty_row(term, depth + 1)
            if node is self._product or node.tensor.producer == "tosa.reduce_sum":
                values = [value * factor for value in values for factor in (1, highest(self._columns.count))]
        elif node.type == "i1" and (self._masks.hide(node) or self._masks.hide(negation(node))):
            values = [0.0, 1.0]
        elif node.args and depth < _MAX_DEPTH and (node.is_computed or node.choices):
            choices = itertools.product(*(self._in_empty_row(arg, depth + 1) for arg in node.args))
            values = [_number(node, choice) for choice in itertools.islice(choices, _MAX_CASES)]
        else:
            values = [0.0, 1.0] if node.type == "i1" else list(_ANY_NUMBERS)
        self._empty[node] = list({repr(value): value for value in values}.values())
        return self._empty[node]


def _reduced(reduction: Node, terms: np.ndarray) -> np.ndarray:
    tensor = reduction.tensor
    if "IGNORE" in str(tensor.op.attributes.get("nan_mode")):
        return (np.fmax if tensor.producer == "tosa.reduce_max" else np.fmin).reduce(terms)
    return REDUCERS[tensor.producer](terms)


def _number(node: Node, values: list[Form | float] | tuple[float, ...]) -> float:
    arrays = (as_type(value, arg.type) for value, arg in zip(values, node.args, strict=True))
    return float(compute(node.op, node.type, *arrays))


@dataclass(frozen=True)
class Columns:
    """What a softmax runs over: the keys, and perhaps a sink, which is column `sink` and so the first or the last."""

    key: Axis
    sink: Size | None = None

    @property
    def count(self) -> Size:
        return self.key.extent + (self.sink is not None)

    def terms(self, node: Node) -> list[Element]:
        """What a reduction over the columns holds at `key`, and at the sink. Nothing for any other node."""
        if node.op != "load" or node.tensor.producer not in REDUCTIONS or self.key in node.axes:
            return []
        inputs = node.tensor.inputs()
        if not inputs or inputs[0].size != node.tensor.size * self.count:
            return []
        columns = [self.key.index] if self.sink is None else [self.key.index + (self.sink == 0), Index(self.sink)]
        return [(inputs[0], along_axis(node.tensor, inputs[0], node.index, column)) for column in columns]


@dataclass(frozen=True)
class Candidate:
    score: Node
    columns: Columns
    sink: Element | None = None
    # Where the mask comes after the exponential: the node that is exp(score), up to a factor per row.
    exponential: Node | None = None


def score_candidates(evaluate: Evaluator, weights: Node, key: Axis) -> Iterator[Candidate]:
    """What the scores may be: whatever has its maximum taken, else what is exponentiated."""
    for columns in (Columns(key), Columns(key, key.extent), Columns(key, 0)):
        maximised, exponents = _search(evaluate, weights, columns)
        # Some graphs subtract the maximum before a softmax that subtracts it again.
        yield from sorted(maximised, key=lambda candidate: _holds_maximum(candidate.score))
        for exponent in exponents[:2] if columns.sink is None else ():
            if key.extent == 1 and exponent.op == "sub":
                yield Candidate(exponent.args[0], columns)  # The maximum of one key is its score.
            # A maximum that is left here runs over another axis than the keys.
            if not _holds_maximum(exponent):
                yield Candidate(exponent, columns)
    yield from _masked_exponentials(weights, key)


def without_zeroing(weights: Node, score: Node) -> tuple[Node, Node | None]:
    """Some graphs set the probabilities to 0 under their finite masks, whose keys then count in the sum alone.

    Returns the probabilities before that, and where they are kept.
    """
    for kept, inner, filler in fillings(weights):
        masks, zeroed = find_masks(score), set(conjuncts(kept))
        finite = {condition for condition in masks.conditions if not masks.is_infinite(condition)}
        if filler == 0 and finite and finite <= zeroed <= set(masks.conditions) and not kept.is_computed:
            return inner, kept
    return weights, None


def _masked_exponentials(weights: Node, key: Axis) -> Iterator[Candidate]:
    """`exp(s - m) * mask` is the exponential of a masked score, whatever the row's m is."""
    for node in (weights, *weights.args):
        for kept, inner in zeroings(node):
            if inner.op == "exp" and not kept.is_computed:
                (score,) = inner.args
                if score.op == "sub" and key in score.axes and key not in score.args[1].axes:
                    score = score.args[0]
                if not _holds_maximum(score):
                    yield Candidate(select(kept, score, const(-math.inf, score.type)), Columns(key), exponential=node)


def _search(evaluate: Evaluator, weights: Node, columns: Columns) -> tuple[list[Candidate], list[Node]]:
    queue, seen, maximised, exponents = deque([weights]), {weights}, [], []
    while queue and len(seen) < _MAX_NODES:
        node = queue.popleft()
        terms = columns.terms(node)
        args = [evaluate(*terms[0])] if terms else node.args
        if terms and node.tensor.producer == "tosa.reduce_max":
            maximised.append(Candidate(args[0], columns, None if columns.sink is None else terms[1]))
        if node.op in ("exp", "pow"):
            exponents.append(args[-1])
        for arg in args:
            if arg.is_computed and arg not in seen:
                seen.add(arg)
                queue.append(arg)
    return maximised, exponents


def _holds_maximum(root: Node) -> bool:
    return any(node.op == "load" and node.tensor.producer == "tosa.reduce_max" for node in postorder(root))
