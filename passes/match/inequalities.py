"""Reduces a condition to inequalities that are linear in the key, the row and per-batch or per-head scalars."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass, field

import numpy as np

from rockgen.core.polynomials import Size, highest
from rockgen.passes.match.arithmetic import Ranges, Span, constant_array, index_array
from rockgen.passes.match.axes import Space
from rockgen.passes.match.index import Index, is_static
from rockgen.passes.match.mask_conditions import Condition, conjuncts
from rockgen.passes.match.nodes import Node, recurse
from rockgen.passes.match.simplify import COMPARISONS, apply

_MAX_TERMS = 16
_LONG = 2**24  # Stands for a dynamic length, whose range may leave an i32 no room for any sum.
# While the factors of a bound's terms add up to no more, it can be summed exactly in two halves of an i64.
MAX_FACTORS = 2**28


@dataclass(frozen=True)
class Linear:
    """`index` plus multiples of other nodes, in exact arithmetic."""

    index: Index = field(default_factory=Index)
    terms: tuple[tuple[Node, int], ...] = ()
    # With one row the row index is the constant 0. This tells that such a constant was added.
    adds_row: bool = False

    def __add__(self, other: Linear | Size) -> Linear:
        if not isinstance(other, Linear):
            return Linear(self.index + other, self.terms, self.adds_row)
        factors = dict(self.terms)
        for node, factor in other.terms:
            factors[node] = factors.get(node, 0) + factor
        terms = tuple((node, factor) for node, factor in factors.items() if factor)
        return Linear(self.index + other.index, terms, self.adds_row or other.adds_row)

    def __sub__(self, other: Linear | Size) -> Linear:
        return self + other * -1

    def __mul__(self, scale: int) -> Linear:
        terms = tuple((node, factor * scale) for node, factor in self.terms if scale)
        return Linear(self.index * scale, terms, self.adds_row)

    @property
    def is_runtime(self) -> bool:
        return (
            bool(self.index.sizes) or not is_static(self.index.axes) or not all(node.is_array for node, _ in self.terms)
        )

    def span(self, ranges: Ranges) -> Span:
        low, high = self.index.limits
        for node, factor in self.terms:
            ends = [end * factor for end in ranges.of(node)]
            low, high = low + min(ends), high + max(ends)
        return low, high

    def values(self, space: Space) -> np.ndarray:
        """Of a per-batch and per-head constant, as Python integers."""
        axes = [space.batch, space.head]
        total = index_array(self.index - self.index.offset, axes).astype(object) + self.index.offset
        for node, factor in self.terms:
            total = total + constant_array(node, axes).astype(object) * factor
        return total


def _usual_length(size: Size) -> int:
    return size if isinstance(size, int) else min(highest(size), _LONG)


class Lineariser:
    """A sum in i32 or i64 counts as exact if it holds bounds as large as the sequences: TOSA defines no overflow."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._varying = {space.row, space.key, space.split}
        self._usual = Ranges(reach=sum(map(_usual_length, (space.row.extent, space.key.extent))))
        self.any_input = Ranges()
        self._forms: dict[tuple[Node, bool], Linear] = {}

    def expand(self, linear: Linear) -> Linear:
        """Opens up the scalars' own sums, to compare two bounds. A bound itself keeps the graph's arithmetic."""
        total = Linear(linear.index, adds_row=linear.adds_row)
        for node, factor in linear.terms:
            total += self.form(node, deep=True) * factor
        return total

    def form(self, node: Node, *, deep: bool = False) -> Linear:
        return recurse(self._step, (node, deep), self._forms)

    def difference(self, left: Linear, right: Linear) -> int | None:
        """`left - right`, if that is one number for all inputs, batch entries and heads."""
        gap = self.expand(left - right)
        if gap.is_runtime:
            return None
        values = set(gap.values(self._space).flat)
        return values.pop() if len(values) == 1 else None

    def inequalities(self, condition: Condition) -> list[Linear] | None:
        """Forms that are all non-negative just where the condition holds."""
        node, truth = condition
        if node.op in ("and", "or"):
            return self._weakest(condition)
        if node.op not in COMPARISONS or node.args[0].type == "i1":
            return None
        gap = self.form(node.args[0]) - self.form(node.args[1])
        if node.op == "greater":
            forms = [gap - 1] if truth else [gap * -1]
        elif node.op == "greater_equal":
            forms = [gap] if truth else [gap * -1 - 1]
        elif truth:
            forms = [gap, gap * -1]
        else:
            low, high = gap.span(self.any_input)
            if low < 0 < high:
                return None
            forms = [gap - 1] if low >= 0 else [gap * -1 - 1]
        return self._without_extremes(forms)

    def _weakest(self, condition: Condition) -> list[Linear] | None:
        """A disjunction of inequalities is the one that all the others imply, if there is one."""
        forms = []
        for node, truth in conjuncts(condition.predicate, not condition.truth):
            found = self.inequalities(Condition(node, not truth)) if node.op in COMPARISONS else None
            if found is None or len(found) != 1:
                return None
            if found[0].span(self.any_input)[1] >= 0:
                forms += found
        if len(forms) > _MAX_TERMS:
            return None
        weakest = (form for form in forms if all((form - other).span(self.any_input)[0] >= 0 for other in forms))
        return next(([form] for form in weakest), None)

    def _without_extremes(self, forms: list[Linear]) -> list[Linear] | None:
        """`j <= min(a, b)`, `j >= max(a, b)` and `abs(a) <= b` are two inequalities each."""
        done: list[Linear] = []
        for _ in range(_MAX_TERMS):
            if not forms:
                return done
            form = forms.pop(0)
            if any(node.is_float or node.has_score for node, _ in form.terms):
                return None
            varying = [(node, factor) for node, factor in form.terms if node.axes & self._varying]
            if not varying:
                done.append(form)
                continue
            node, factor = varying[0]
            if node.op not in (("minimum",) if factor > 0 else ("maximum", "abs")) or not self._usual.is_exact(node):
                return None
            parts = [self.form(arg) for arg in node.args]
            parts += [parts[0] * -1] if node.op == "abs" else []
            forms += [form + (part - Linear(terms=((node, 1),))) * factor for part in parts]
        return None

    def _step(self, key: tuple[Node, bool]) -> Generator[tuple[Node, bool], Linear, Linear]:
        node, deep = key
        if node.op == "index":
            return Linear(node.index, adds_row=node.value)
        if node.constant is not None and float(node.constant).is_integer():
            return Linear(Index(int(node.constant)))
        itself = Linear(terms=((node, 1),))
        if node.op not in ("add", "sub", "mul", "negate", "cast"):
            return itself
        is_open = deep or node.is_float or node.axes & self._varying
        is_wide = node.type not in ("i8", "i16")
        if not (self._usual if is_open and is_wide else self.any_input).is_exact(node):
            return itself
        parts = []
        for arg in node.args:
            parts.append((yield arg, deep))
        if node.op in ("add", "sub"):
            adds_row = any(arg.is_unit_range for arg in node.args)
            total = parts[0] + parts[1] * (1 if node.op == "add" else -1) + Linear(adds_row=adds_row)
            return total if len(total.terms) <= _MAX_TERMS else itself
        is_narrowing = node.type == "i32" and node.args[0].type == "i64" and not self.any_input.is_exact(node)
        if is_narrowing and node.axes & self._varying:
            # A cast does wrap around, and so each term of its sum is narrowed.
            narrowed = (Linear(terms=((apply("cast", "i32", term), factor),)) for term, factor in parts[0].terms)
            return sum(narrowed, Linear(parts[0].index, adds_row=parts[0].adds_row))
        if node.op != "mul":
            return parts[0] * (-1 if node.op == "negate" else 1)
        for factor, other in (parts, parts[::-1]):
            if not factor.terms and not factor.index.terms and not factor.index.sizes:
                return other * factor.index.offset
        return itself
