"""Finds the masks in a score expression, each as conditions that a key must meet to be kept."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from rockgen.passes.match.ceilings import LOWEST, Interval, interval_of
from rockgen.passes.match.constants import MASKED
from rockgen.passes.match.nodes import Node, const, postorder
from rockgen.passes.match.simplify import apply, negation

# A type's lowest value still hides a key after the usual scale, though that lifts f16's above MASKED. Above this, so
# many rows would need their hidden keys that skipping them first would not pay.
HIGHEST_HIDDEN = -1000.0
# An added constant above this is taken for a bias, which needs no excuse for staying.
_SURELY_A_BIAS = -100.0


class Condition(NamedTuple):
    """A key is kept only where `predicate` has the value `truth`."""

    predicate: Node
    truth: bool

    @property
    def kept(self) -> Node:
        return self.predicate if self.truth else negation(self.predicate)

    @property
    def opposite(self) -> Condition:
        return Condition(self.predicate, not self.truth)


def conjuncts(predicate: Node, truth: bool = True) -> Iterator[Condition]:
    stack, seen = [Condition(predicate, truth)], set()
    while stack:
        condition = stack.pop()
        if condition in seen:
            continue
        seen.add(condition)
        node, wanted = condition
        if node.op == "not":
            stack.append(Condition(node.args[0], not wanted))
        elif node.op == ("and" if wanted else "or"):
            stack.extend(Condition(arg, wanted) for arg in reversed(node.args))
        elif node.constant != wanted:
            yield condition


@dataclass
class Masks:
    # What the score can be at a key that fails each condition.
    conditions: dict[Condition, Interval] = field(default_factory=dict)
    # Why the other selects are no masks that could fold.
    rejected: list[str] = field(default_factory=list)

    def hide(self, predicate: Node) -> bool:
        """Whether the score is -inf wherever the predicate holds."""
        return all(map(self.is_infinite, conjuncts(predicate, False)))

    def is_infinite(self, condition: Condition) -> bool:
        return condition in self.conditions and self.conditions[condition].high == -math.inf


def zeroings(node: Node) -> list[tuple[Node, Node]]:
    """Each way to read the node as another where a predicate holds, and 0 elsewhere: the predicate, and that other."""
    found = [(kept, inner) for kept, inner, filler in fillings(node) if filler == 0]
    for inner, factor in (node.args, node.args[::-1]) if node.op == "mul" else ():
        found += [(kept, inner) for kept, one, zero in fillings(factor) if (one.constant, zero) == (1, 0)]
    return found


def facts(condition: Condition) -> dict[Node, bool]:
    """The predicates that have a known value where the condition holds."""
    return dict([condition, *conjuncts(*condition)])


def find_masks(score: Node) -> Masks:
    """Follows sums and constant factors down from the score to what may be a mask. Its interval tells if it is one."""
    kept_by: list[Node] = []
    rejected: list[str] = []
    explained: set[Node] = set()
    seen: set[Node] = set()
    # `gain` multiplies the node on its way to the score.
    stack = [(score, 1.0)]
    while stack:
        node, gain = stack.pop()
        if node in seen:
            continue
        seen.add(node)
        args = node.args
        if node.op == "select" and node.choices:
            explained.update(postorder(node))
            values = _choices(node)
            kept_by += _kept_by_choices(node, [value for value in values if _hides(value, gain)], gain)
            mild = [value * gain for value in values if not _hides(value, gain)]
            rejected += [_too_high(value) for value in mild if value <= _SURELY_A_BIAS]
        elif node.op == "select":
            for kept, inner, filler in fillings(node):
                if _hides(filler, gain):
                    explained.add(node)
                    kept_by.append(kept)
                    stack.append((inner, gain))
        elif node.op in ("add", "sub"):
            stack += [(args[0], gain), (args[1], gain if node.op == "add" else -gain)]
        elif node.op == "minimum" and gain > 0:
            stack += [(arg, gain) for arg in args]
        elif node.op == "negate":
            stack.append((args[0], -gain))
        elif node.op in ("cast", "round") and args[0].is_float:
            stack.append((args[0], gain))
        elif node.op in ("mul", "maximum"):
            for inner, other in (args, args[::-1]):
                if not other.constant:
                    continue
                if node.op == "mul" and math.isfinite(other.constant):
                    stack.append((inner, gain * other.constant))
                    kept_by += _kept_by_weight(inner, gain * other.constant)
                elif node.op == "maximum" and gain > 0 and _hides(other.constant, gain):
                    stack.append((inner, gain))
    rejected += [why for node in postorder(score) if node not in explained and (why := _why_no_mask(node))]
    kept_by += _kept_by_weights_values(score)
    conditions = dict.fromkeys(condition for kept in kept_by for condition in conjuncts(kept))
    return Masks({condition: interval_of(score, facts(condition.opposite)) for condition in conditions}, rejected)


def fillings(node: Node) -> Iterator[tuple[Node, Node, float]]:
    """Each way to read a select as a value that is kept where a predicate holds, and is a constant elsewhere."""
    if node.op == "select":
        predicate, then, otherwise = node.args
        for kept, inner, filler in ((predicate, then, otherwise), (negation(predicate), otherwise, then)):
            if filler.constant is not None:
                yield kept, inner, filler.constant


def _hides(value: float, gain: float) -> bool:
    return value * gain <= (HIGHEST_HIDDEN if value <= LOWEST["f16"] else MASKED)


def _kept_by_weight(weight: Node, gain: float) -> Iterator[Node]:
    """A mask such as `(1 - data) * -1e4`."""
    if weight.is_runtime and not weight.is_computed and -abs(gain) <= MASKED:
        sides = (weight, const(0, weight.type))
        yield negation(apply("greater", "i1", *(sides if gain < 0 else sides[::-1])))


def _kept_by_weights_values(score: Node) -> Iterator[Node]:
    """A mask such as `s * m - 1e4 * (1 - m)`, where selects spell out the values that the data m is likely to hold."""
    for node in postorder(score):
        if node.is_float and not node.is_computed and not node.choices:
            for kept, _, filler in fillings(node):
                if filler in (0, 1) and interval_of(score, facts(Condition(kept, False))).high <= HIGHEST_HIDDEN:
                    yield kept


def _choices(node: Node) -> list[float]:
    values, stack = [], [node]
    while stack:
        choice = stack.pop()
        stack += choice.args[1:]
        values += [] if choice.args else [choice.constant]
    return values


def _kept_by_choices(node: Node, hiding: list[float], gain: float) -> Iterator[Node]:
    for limit in {pick(hiding, key=lambda value: value * gain) for pick in (min, max)} if hiding else ():
        sides = (node, const(limit, node.type))
        yield apply("greater", "i1", *(sides if gain > 0 else sides[::-1]))


def _why_no_mask(node: Node) -> str | None:
    if node.op != "select" or not node.is_float or node.args[0].has_score:
        return None
    fillers = [arg.constant for arg in node.args[1:] if arg.constant is not None]
    if any(filler <= MASKED for filler in fillers):
        return "more work on the scores follows the mask and may change its masked value"
    if not node.has_score:
        return None
    return _too_high(fillers[0]) if fillers else "a mask replaces scores with values that are not one constant"


def _too_high(value: float) -> str:
    return f"the masked value {value:g} is not -inf, the type's lowest value, or at most {MASKED:g}"
