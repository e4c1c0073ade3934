"""Integer functions of coordinates, closed under all that reshapes, transposes, slices and tiles do to an index."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from math import gcd
from typing import NamedTuple

from rockgen.core.views import Layout, Mode


@dataclass(frozen=True)
class Axis:
    """A coordinate that runs from 0 to `extent` - 1."""

    name: str
    extent: int

    @property
    def index(self) -> Index:
        return _quotient(self, 1)


@dataclass(frozen=True)
class Digit:
    """`base // stride % size`, which counts `weight` times in an index."""

    base: Axis | Index
    stride: int
    size: int
    weight: int = 1

    @property
    def index(self) -> Index:
        return _quotient(self.base, self.stride) - _quotient(self.base, self.stride * self.size) * self.size

    def overlaps(self, other: Digit) -> bool:
        below, above = self.stride < other.stride * other.size, other.stride < self.stride * self.size
        return self.base == other.base and below and above


class Term(NamedTuple):
    base: Axis | Index
    stride: int
    factor: int


@dataclass(frozen=True)
class Index:
    """`offset` plus a sum of `factor * (base // stride)`.

    A remainder is a difference of two such terms, so digits that are taken apart and put together again cancel, and
    equal maps compare equal. A base is an axis, or a non-negative index whose quotient had no simpler form.
    """

    offset: int = 0
    terms: tuple[Term, ...] = ()

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.offset + other, self.terms)
        factors: dict[tuple[Axis | Index, int], int] = {}
        for base, stride, factor in self.terms + other.terms:
            factors[base, stride] = factors.get((base, stride), 0) + factor
        terms = [Term(base, stride, factor) for (base, stride), factor in factors.items() if factor]
        return Index(self.offset + other.offset, tuple(sorted(terms, key=lambda term: (term.base.name, term.stride))))

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, scale: int) -> Index:
        terms = tuple(Term(base, stride, factor * scale) for base, stride, factor in self.terms) if scale else ()
        return Index(self.offset * scale, terms)

    def __floordiv__(self, divisor: int) -> Index:
        if divisor == 1:
            return self
        whole = Index()
        for digit in self.digits or ():
            step = divisor // gcd(digit.weight, divisor)
            is_top = digit.stride * digit.size >= digit.base.extent
            if digit.size > step and (is_top or digit.size % step == 0):
                upper = Digit(digit.base, digit.stride * step, -(-digit.size // step))
                whole += upper.index * (digit.weight * step // divisor)
        rest = self - whole * divisor
        carried = rest.range[0] // divisor
        return whole + carried + _quotient(rest - carried * divisor, divisor)

    def __mod__(self, divisor: int) -> Index:
        return self - self // divisor * divisor

    @cached_property
    def name(self) -> str:
        return f"({self.offset}{''.join(f'{term.factor:+}*{term.base.name}/{term.stride}' for term in self.terms)})"

    @property
    def extent(self) -> int:
        return self.range[1] + 1

    @cached_property
    def digits(self) -> tuple[Digit, ...] | None:
        """The index as weighted, disjoint digits. None if the strides of one base don't divide each other."""
        digits = []
        for base, group in groupby(self.terms, key=lambda term: term.base):
            terms = list(group)
            if any(upper.stride % lower.stride for lower, upper in pairwise(terms)):
                return None
            carried = 0
            for term, end in zip(terms, [*(term.stride for term in terms[1:]), base.extent], strict=True):
                size, weight = -(-end // term.stride), carried + term.factor
                if weight:
                    digits.append(Digit(base, term.stride, size, weight))
                carried = weight * size
        return tuple(digits)

    @cached_property
    def range(self) -> tuple[int, int]:
        """Inclusive limits, which need not be reached."""
        if self.digits is None:
            spans = [factor * ((base.extent - 1) // stride) for base, stride, factor in self.terms]
        else:
            spans = [digit.weight * (digit.size - 1) for digit in self.digits]
        return self.offset + sum(min(span, 0) for span in spans), self.offset + sum(max(span, 0) for span in spans)

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset(
            axis for base, _, _ in self.terms for axis in ([base] if isinstance(base, Axis) else base.axes)
        )

    @cached_property
    def nesting(self) -> int:
        return max((base.nesting + 1 for base, _, _ in self.terms if isinstance(base, Index)), default=0)

    @cached_property
    def is_strided(self) -> bool:
        """Whether a layout can express it."""
        return (
            self.digits is not None
            and all(isinstance(base, Axis) and base.extent % stride == 0 for base, stride, _ in self.terms)
            and all(digit.weight > 0 for digit in self.digits)
        )

    def uses(self, digit: Digit) -> bool:
        if self.digits is None or self.nesting:
            return digit.base in self.axes
        return any(digit.overlaps(own) for own in self.digits)

    def substitute(self, indices: Mapping[Axis, Index]) -> Index:
        total = Index(self.offset)
        for base, stride, factor in self.terms:
            inner = indices.get(base, base.index) if isinstance(base, Axis) else base.substitute(indices)
            total += inner // stride * factor
        return total

    def layout(self, axes: Sequence[Axis], *, broadcast: bool = False) -> Layout:
        """The layout of a strided index. With `broadcast`, the axes that it does not use get extent 1."""
        assert self.is_strided and self.axes <= set(axes)
        modes = []
        for axis in axes:
            found, covered = [], 1
            for digit in self.digits or ():
                if digit.base == axis:
                    found += [Mode(digit.stride // covered, 0), Mode(digit.size, digit.weight)]
                    covered = digit.stride * digit.size
            if found or not broadcast:
                found.append(Mode(axis.extent // covered, 0))
            modes.append(tuple(reversed(found)))
        return Layout(tuple(modes), self.offset).simplified()


def _quotient(base: Axis | Index, stride: int) -> Index:
    return Index(0, (Term(base, stride, 1),)) if stride < base.extent else Index()


def unflatten(position: Index, shape: Sequence[int]) -> list[Index]:
    """The coordinates of a row-major position."""
    coordinates = []
    for size in reversed(shape[1:]):
        upper = position // size
        coordinates.append(position - upper * size)
        position = upper
    if shape:
        coordinates.append(position if shape[0] > 1 else Index())
    return coordinates[::-1]


def flatten(coordinates: Iterable[Index], shape: Sequence[int]) -> Index:
    """The row-major position of these coordinates. An axis of extent 1 broadcasts."""
    position = Index()
    for coordinate, size in zip(coordinates, shape, strict=True):
        if size > 1:
            position = position * size + coordinate
    return position
