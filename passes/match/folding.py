"""The folding rules: which masks become operands and attributes of the attention, and why the others stay."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cache, partial, reduce
from itertools import product
from typing import Any

import numpy as np

from rockgen.core.conditions import FEWEST_KEYS, FEWEST_ROWS, MANY_KEYS, MANY_SCORES
from rockgen.core.dtypes import INT32_MAX
from rockgen.core.polynomials import highest, lowest
from rockgen.passes.match.axes import Space
from rockgen.passes.match.bounds import Blocks, Bound, blocks_of, bounds_of, from_indices, stored_blocks, why_no_bounds
from rockgen.passes.match.ceilings import LOWEST, Interval, interval_of
from rockgen.passes.match.index import Index
from rockgen.passes.match.inequalities import Linear, Lineariser
from rockgen.passes.match.mask_conditions import HIGHEST_HIDDEN, Condition, conjuncts, facts, find_masks, zeroings
from rockgen.passes.match.nodes import Node, const, operation, postorder
from rockgen.passes.match.simplify import COMPARISONS, apply, fits, negation, rebuild, select

_OUTWEIGHED = (
    "a score can outweigh the mask: an added constant hides a key from -10000 down in f16 and bf16, "
    "and from -2^24 down in f32"
)
_PASSES_NAN = "a NaN at a hidden key passes through the mask, and the graph then sets the whole row to 0"


@dataclass(frozen=True)
class Scores:
    """What the graph takes the softmax of, and what it does to the probabilities."""

    score: Node
    # Where the probabilities are kept, if the others are set to 0.
    kept: Node | None = None
    zeroes_nan_rows: bool = False
    omits_softmax: bool = False  # The score is the weight itself.


@dataclass(frozen=True)
class Hidden:
    """For the rows in which hidden keys count: those that are empty, or whose own scores are as low as `ceiling`."""

    ceiling: float
    score: Node  # Of any key.
    factor: Node | None  # Of its probability.


@dataclass
class Folded:
    """P and the offset are the least of their lists, and F and the window's start are the greatest of theirs."""

    score: Node  # Of a key that the bounds and blocks keep.
    hidden: Hidden | None = None
    last_valid: list[Linear] = field(default_factory=list)
    look_back: int | None = None
    # Where the graph computes P - L from a narrowed P, or P itself is narrowed.
    window_start: list[Linear] = field(default_factory=list)
    offsets: list[Linear] = field(default_factory=list)
    causal_look_back: int | None = None
    first_valid: list[Linear] = field(default_factory=list)
    split_length: int | None = None
    blocks: Blocks | None = None
    reasons: list[str] = field(default_factory=list)

    @property
    def skips_tiles(self) -> bool:
        return bool(self.last_valid or self.offsets or self.first_valid or self.blocks)

    @property
    def region(self) -> list[Node]:
        """The values of the score region."""
        hidden = self.hidden
        return [node for node in (self.score, hidden and hidden.score, hidden and hidden.factor) if node]

    def rules(self, space: Space) -> dict[str, Any]:
        """By their names in RULES. A bound is a list of values, and the op that picks one of them."""
        is_top_left = all(not offset.is_runtime and not offset.values(space).any() for offset in self.offsets)
        return {
            "last_valid_kv_index": (self.last_valid, "minimum"),
            "prefix_offset": ([] if is_top_left else self.offsets, "minimum"),
            "first_valid_kv_index": (self.first_valid, "maximum"),
            "sliding_window_look_back": self.look_back,
            "causal": bool(self.offsets),
            "causal_look_back": self.causal_look_back,
        }


def fold_masks(scores: Scores, space: Space) -> Folded:
    if scores.omits_softmax:
        return _fold_zeros(scores.score, space)
    folder = _Folder(scores, space)
    if scores.kept and folder.zeroed_keys_weigh_nothing():
        masked = select(scores.kept, scores.score, const(-math.inf, scores.score.type))
        folder = _Folder(replace(scores, score=masked, kept=None), space)
    return folder.fold()


def _fold_zeros(weight: Node, space: Space) -> Folded:
    """With no softmax, a mask sets the weight to 0. It folds if all of it would, were that -inf."""
    score = operation("score", "f32")
    for kept, inner in zeroings(weight):
        if not kept.has_score:
            folded = fold_masks(Scores(select(kept, score, const(-math.inf, "f32"))), space)
            if folded.score is score and folded.hidden is None:
                return replace(folded, score=inner)
    return Folded(weight)


def _obscures_mask(node: Node) -> bool:
    factors = [arg for arg in node.args if node.op == "mul" and not arg.has_score]
    return node.op == "round" or any(inner.op == "select" for inner in postorder(*factors))


class _Folder:
    def __init__(self, scores: Scores, space: Space) -> None:
        self._scores, self._space = scores, space
        self._linear, self._masks = Lineariser(space), find_masks(scores.score)
        self._conditions = self._masks.conditions
        self._bounds_of = cache(partial(bounds_of, space=space, lineariser=self._linear))
        self._where_hidden = cache(self._interval_where_hidden)
        self._keys = highest(space.key.extent)
        self._folded = Folded(scores.score)
        self._staying: dict[Condition, str] = {}
        self._unused: set[Bound] = set()

    def fold(self) -> Folded:
        folded, borders = self._folded, self._split_borders()
        bounds: list[Bound] = []
        others = []
        for condition in self._conditions:
            found = [] if condition in borders else self._bounds_of(condition)
            if found is None:
                others.append(condition)
            elif found and (why := self._why_keys_count(condition)):
                self._staying[condition] = why
            else:
                bounds += found
        in_blocks = self._take_blocks([other for other in others if not self._why_keys_count(other)], bounds)
        for other in others:
            if other not in in_blocks:
                why = self._why_keys_count(other)
                self._staying[other] = why if why and self._is_blocks(other) else why_no_bounds(other, self._space)
        self._assign(bounds)
        held = [condition for condition in self._conditions if condition not in self._staying]
        visible = self._without(held)
        folded.reasons = list(dict.fromkeys([*self._staying.values(), *find_masks(visible).rejected]))
        folded.score = visible
        if lifted := self._to_lift(visible):
            keeps = reduce(partial(apply, "and", "i1"), (condition.kept for condition in lifted))
            folded.score = select(keeps, self._without(held + lifted), const(-math.inf, visible.type))
        folded.score = self._without_tables(folded.score)

        bounds = [bound for bound in bounds if bound not in self._unused]
        hiding = [*in_blocks, *lifted, *(bound.condition for bound in bounds)]
        kept = self._scores.kept
        hiding += conjuncts(kept) if kept else ()
        ceiling = self._ceiling(hiding)
        if kept or (
            ceiling > -math.inf and (lifted or self._may_leave_empty_row(bounds) or self._may_sink(visible, hiding))
        ):
            known = {node: const(truth, "i1") for node, truth in borders}
            exact = self._without_tables(rebuild(self._scores.score, known.get))
            ceiling = min(max(ceiling, LOWEST["f32"]), -LOWEST["f32"])
            factor = kept and apply("cast", "f32", self._without_tables(rebuild(kept, known.get)))
            folded.hidden = Hidden(ceiling, exact, factor)
        return folded

    def zeroed_keys_weigh_nothing(self) -> bool:
        """Whether they leave the softmax's sum as it is in every row that has another key."""
        zeroed = list(conjuncts(self._scores.kept)) if self._scores.kept else []
        return not any(map(self._why_keys_count, zeroed)) and not self._may_sink(self._without(zeroed), zeroed)

    def _to_lift(self, visible: Node) -> list[Condition]:
        """The explicit masks to put in one select around the score, by which a long call's kernel skips tiles.

        A kernel finds by itself those that only sums and constant factors follow.
        """
        space, keys = self._space, self._keys
        scores = math.prod(highest(axis.extent) for axis in space.scores)
        is_long = keys >= MANY_KEYS or (keys >= FEWEST_KEYS and scores >= MANY_SCORES)
        if not is_long or highest(space.row.extent) < FEWEST_ROWS or space.split.extent > 1:
            return []
        if not any(map(_obscures_mask, postorder(visible))):
            return []
        return [item for item in self._staying if not item.predicate.has_score and not self._why_keys_count(item)]

    def _interval_where_hidden(self, condition: Condition) -> Interval:
        found = self._conditions.get(condition)
        if found is None or found.high > -math.inf or found.reads_data:
            # The graph may spell the one comparison in two ways.
            known = self._implied([condition.opposite], self._scores.score, ()) | facts(condition.opposite)
            found = interval_of(self._scores.score, known)
        return found

    def _why_keys_count(self, condition: Condition) -> str | None:
        """Why a kernel must look at the keys that fail the condition, in every row."""
        found = self._where_hidden(condition)
        if found.high > HIGHEST_HIDDEN:
            return _OUTWEIGHED
        return _PASSES_NAN if found.reads_data and self._scores.zeroes_nan_rows else None

    def _ceiling(self, hiding: list[Condition]) -> float:
        """Halved, to leave room for the scores that a constant is added to."""
        top = max((self._where_hidden(condition).high for condition in hiding), default=-math.inf)
        return top / 2 if top <= HIGHEST_HIDDEN else math.inf

    def _may_sink(self, visible: Node, hiding: list[Condition]) -> bool:
        """Whether a visible key's score may be near the hidden ones', through its product, a bias or another mask."""
        found = map(self._where_hidden, hiding)
        if all(item.is_beyond_products for item in found):
            return interval_of(visible, {}, Interval(0, 0)).low <= self._ceiling(hiding)
        return interval_of(visible, {}).low <= self._ceiling(hiding)

    def _is_blocks(self, condition: Condition) -> bool:
        return bool(blocks_of(condition.kept, self._space) or stored_blocks(condition, self._space))

    def _take_blocks(self, conditions: list[Condition], bounds: list[Bound]) -> list[Condition]:
        """Makes one block mask of some of the conditions, and returns those. It may add a bound."""
        space, folded = self._space, self._folded
        if space.split.extent > 1:
            return []
        found = {condition: blocks for condition in conditions if (blocks := blocks_of(condition.kept, space))}
        if constant := [condition for condition in found if condition.predicate.is_array]:
            folded.blocks = blocks_of(reduce(partial(apply, "and", "i1"), (item.kept for item in constant)), space)
            return constant if folded.blocks else []
        for condition in conditions:
            if condition in found:
                folded.blocks = found[condition]
                return [condition]
            if stored := stored_blocks(condition, space):
                folded.blocks = stored[0]
                bounds += stored[1]
                return [condition]
        return []

    def _without(self, held: list[Condition]) -> Node:
        """The score where these conditions hold, and so every comparison that follows from one of them."""
        known = {node: const(truth, "i1") for node, truth in held}
        score = rebuild(self._scores.score, known.get)
        implied = self._implied(held, score, {node for node, _ in self._conditions})
        return rebuild(score, (known | {node: const(truth, "i1") for node, truth in implied.items()}).get)

    def _implied(self, held: list[Condition], score: Node, ignored: Collection[Node]) -> dict[Node, bool]:
        """The score's comparisons whose value follows from one of these conditions."""
        forms = [form for condition in held for form in self._linear.inequalities(condition) or ()]

        def is_implied(wanted: Linear) -> bool:
            return any((wanted - form).span(self._linear.any_input)[0] >= 0 for form in forms)

        implied = {}
        for node, truth in product(postorder(score), (True, False)) if forms else ():
            if node.op in COMPARISONS and node not in ignored:
                wanted = self._linear.inequalities(Condition(node, truth))
                if wanted and all(map(is_implied, wanted)):
                    implied[node] = truth
        return implied

    def _without_tables(self, root: Node) -> Node:
        """A stored triangle, band or range of keys becomes comparisons of the indices."""

        def computed(node: Node) -> Node | None:
            if node.type != "i1" or node.is_runtime or all(part.op != "load" for part in (node, *node.args)):
                return None
            for truth in (True, False):
                bounds = self._bounds_of(Condition(node, truth))
                if bounds is not None and (kept := from_indices(bounds, self._space)):
                    return kept if truth else negation(kept)
            return None

        return rebuild(root, computed)

    def _split_borders(self) -> list[Condition]:
        """The two conditions `key >= split * length` and `key < (split + 1) * length`."""
        split, key = self._space.split, self._space.key.index
        found: dict[Index, Condition] = {}
        for condition in self._conditions:
            if split in condition.predicate.axes and self._masks.is_infinite(condition):
                forms = self._linear.inequalities(condition)
                if forms and len(forms) == 1 and not forms[0].terms and not forms[0].index.sizes:
                    found[forms[0].index] = condition
        for upper in found:
            length = upper.offset + 1
            lower = key - split.index * length
            if (
                lower in found
                and upper + lower == Index(length - 1)
                and self._keys <= length * split.extent <= INT32_MAX
            ):
                self._folded.split_length = length
                return [found[lower], found[upper]]
        return []

    def _assign(self, bounds: list[Bound]) -> None:
        folded, has_one_row = self._folded, self._space.row.extent == 1
        if has_one_row:
            bounds = [replace(bound, follows_row=self._means_row(bound)) for bound in bounds]
        uppers = [bound for bound in bounds if bound.is_upper and self._is_in_range(bound)]
        lasts = self._tightest([bound for bound in uppers if not bound.follows_row])
        offsets = self._tightest([bound for bound in uppers if bound.follows_row])
        lowers = [bound for bound in bounds if not bound.is_upper]

        fixed = [bound for bound in lowers if not bound.follows_row]
        anchor, distances = self._anchor(lasts, fixed, 1, self._keys - 1)
        if anchor is not None:
            folded.look_back = min(distances.values())
            if any(lower.is_narrowed != anchor.is_narrowed for lower in distances):
                folded.window_start = [lower.value for lower in distances]
            others, lasts = [bound for bound in lasts if bound is not anchor], [anchor]
            if has_one_row:
                offsets += others
            else:
                self._stay(others, "a second upper bound on the keys cannot join the one that anchors the window")
        lowers = [bound for bound in lowers if bound not in distances]

        moving = [bound for bound in lowers if bound.follows_row or has_one_row]
        moving = [bound for bound in moving if all(bound.is_narrowed == upper.is_narrowed for upper in offsets)]
        anchor, distances = self._anchor(offsets, moving, 0, INT32_MAX) if len(offsets) == 1 else (None, {})
        if anchor is not None:
            folded.causal_look_back = min(distances.values())
        folded.last_valid, folded.offsets = [bound.value for bound in lasts], [bound.value for bound in offsets]
        for bound in lowers:
            if bound not in distances:
                self._assign_lone_lower(bound, [bound for bound in bounds if bound.is_upper])

    def _means_row(self, bound: Bound) -> bool:
        """With one row, P and the offset mask alike, so the graph's spelling decides."""
        value = self._linear.expand(bound.value)
        return value.adds_row or (bound.is_upper and not value.terms and value.index == Index())

    def _is_in_range(self, bound: Bound) -> bool:
        if bound.value.is_runtime:
            return True
        values = bound.value.values(self._space)
        low, high = values.min(), values.max()
        if bound.follows_row and not fits((low, high), "i32"):
            self._stay([bound], "the constant causal offset does not fit in 32 bits")
        elif not bound.follows_row and not 0 <= low <= high < self._keys:
            found = low if low < 0 else high
            self._stay([bound], f"the constant last valid key {found} is outside 0 <= P < seq_len_k ({self._keys})")
        else:
            return True
        return False

    def _tightest(self, uppers: list[Bound]) -> list[Bound]:
        """Drops each upper bound that another implies."""
        kept: list[Bound] = []
        for bound in uppers:
            for number, other in enumerate(kept):
                gap = (
                    self._linear.difference(bound.value, other.value)
                    if bound.is_narrowed == other.is_narrowed
                    else None
                )
                # Two sums that differ by a constant need not wrap around together.
                if gap is not None and (gap == 0 or not (bound.value - other.value).is_runtime):
                    kept[number] = bound if gap < 0 else other
                    break
            else:
                kept.append(bound)
        return kept

    def _anchor(
        self, uppers: list[Bound], lowers: list[Bound], least: int, most: int
    ) -> tuple[Bound | None, dict[Bound, int]]:
        """The first upper bound that lower bounds follow at an allowed distance, and those distances."""
        for upper in uppers:
            distances = {lower: self._distance(upper, lower) for lower in lowers}
            allowed = {lower: gap for lower, gap in distances.items() if gap is not None and least <= gap <= most}
            if allowed:
                return upper, allowed
        return None, {}

    def _distance(self, upper: Bound, lower: Bound) -> int | None:
        # A narrowed P is another P, except as torch-mlir spells every i64 sum: it narrows, adds and widens again.
        # The distance then holds while P fits in 32 bits, and `window_start` sees to the others.
        if upper.is_narrowed != lower.is_narrowed and not (upper.is_compared_in_i64 and lower.is_compared_in_i64):
            return None
        gap = self._linear.difference(upper.value, lower.value)
        return gap if gap is not None else self._linear.difference(upper.value, self._without_floor(lower))

    def _without_floor(self, lower: Bound) -> Linear:
        """No key is negative, so `key >= max(a, 0)` is `key >= a`."""
        value = self._linear.expand(lower.value)
        if len(value.terms) == 1 and not value.index.terms and (not lower.follows_row or self._space.row.extent == 1):
            node, factor = value.terms[0]
            if node.op == "minimum" and node.args[1].constant is not None and node.args[1].constant >= INT32_MAX:
                node = node.args[0]  # A clamp has both ends.
            floor = node.args[1].constant if (node.op, factor) == ("maximum", 1) else None
            if floor is not None and floor + highest(value.index.offset) <= 0:
                return self._linear.form(node.args[0]) + value.index.offset
        return lower.value

    def _assign_lone_lower(self, lower: Bound, uppers: list[Bound]) -> None:
        follows_row = lower.follows_row and self._space.row.extent != 1
        lasts = [upper for upper in uppers if not upper.follows_row and not follows_row]
        gap = next((gap for upper in lasts if (gap := self._distance(upper, lower)) is not None), None)
        start = lower.value + Linear(self._space.row.index * follows_row)
        if gap is not None and not 1 <= gap < self._keys:
            why = f"the look-back {gap} is outside 1 <= L < seq_len_k ({self._keys})"
        elif not (start.is_runtime and start.terms) and start.span(self._linear.any_input)[1] <= 0:
            self._unused.add(lower)  # It hides no key.
            return
        elif lower.follows_row:
            why = "the row's window does not look back from the causal bound"
        elif self._is_own_tensor(lower, uppers):
            self._folded.first_valid.append(lower.value)
            return
        else:
            why = "the window's start is not anchored at the P of a mask that bounds the keys from above"
        self._stay([lower], why)

    def _is_own_tensor(self, lower: Bound, uppers: list[Bound]) -> bool:
        """Left padding, as opposed to a window that looks back from some tensor."""
        value = self._linear.expand(lower.value)
        nodes = set(postorder(*(node for node, _ in value.terms)))
        if value.index.sizes and not value.terms:
            return True
        if not value.is_runtime or lowest(value.index.offset) < 0 or any(node.op in ("add", "sub") for node in nodes):
            return False
        taken = postorder(*(node for upper in uppers for node, _ in upper.value.terms))
        return not any(node.op == "load" and node.is_runtime and node in nodes for node in taken)

    def _stay(self, bounds: list[Bound], why: str) -> None:
        self._unused.update(bounds)
        for bound in bounds:
            self._staying.setdefault(bound.condition, why)

    def _may_leave_empty_row(self, bounds: list[Bound]) -> bool:
        """Whether a lower bound may pass an upper one, for some input."""
        if self._space.split.extent > 1:
            return True
        row = self._space.row.index
        lowers, uppers = [Linear()], [Linear(Index(self._space.key.extent - 1))]
        for bound in bounds:
            (uppers if bound.is_upper else lowers).append(bound.value + Linear(row * bound.follows_row))
        if blocks := self._folded.blocks:
            if (first := blocks.first_keys) is None or len(lowers) > 1:
                return True
            # The blocks' lower edge is at most a constant, and at most the row plus a constant. One must do.
            ahead = first - np.arange(first.shape[2]) * blocks.size[0]
            edges = [Linear(Index(int(first.max()))), Linear(row + int(ahead.max()))]
            return any(all(self._least(upper - edge) < 0 for edge in edges) for upper in uppers)
        return any(self._least(upper - lower) < 0 for upper in uppers for lower in lowers)

    def _least(self, gap: Linear) -> int:
        if gap.is_runtime:
            return gap.span(self._linear.any_input)[0]
        row = self._space.row
        ends = [replace(gap, index=gap.index.substitute({row: Index(end)})) for end in (0, row.extent - 1)]
        return min(end.values(self._space).min() for end in ends)
