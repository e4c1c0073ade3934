"""Guesses the scores behind an expression that may be a softmax. `softmax` decides whether a guess is right."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from rockgen.passes.match.evaluate import Evaluator
from rockgen.passes.match.index import Axis, Index
from rockgen.passes.match.masks import conjuncts, fillings, find_masks
from rockgen.passes.match.nodes import Node, const, postorder
from rockgen.passes.match.simplify import select
from rockgen.passes.match.views import REDUCTIONS, Element, along_axis

# A softmax is a handful of ops deep once views and casts are gone, so no search needs to go further.
_MAX_NODES = 64


@dataclass(frozen=True)
class Columns:
    """What a softmax runs over: the keys, and perhaps a sink, which is column `sink` and so the first or the last."""

    key: Axis
    sink: int | None = None

    @property
    def count(self) -> int:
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
        found = [(kept, inner) for kept, inner, filler in fillings(node) if filler == 0]
        for inner, factor in (node.args, node.args[::-1]) if node.op == "mul" else ():
            found += [(kept, inner) for kept, one, zero in fillings(factor) if (one.constant, zero) == (1, 0)]
        for kept, inner in found:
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
