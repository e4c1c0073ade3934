"""Integer functions of coordinates, closed under all that reshapes, transposes, slices and tiles do to an index.

Extents, strides, factors and offsets are sizes: integers, or polynomials in the scalars of a call.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

from rockgen.core.polynomials import (
    Polynomial,
    Size,
    common_divisor,
    divides,
    highest,
    lowest,
    magnitude,
    maximum,
    minimum,
    surely_at_most,
    whole_times,
)
from rockgen.core.views import Layout, Mode


@dataclass(frozen=True)
class Axis:
    """A coordinate that runs from 0 to `extent` - 1."""

    name: str
    extent: Size

    @property
    def index(self) -> Index:
        return _quotient(self, 1)


@dataclass(frozen=True)
class Digit:
    """`base // stride % size`, which counts `weight` times in an index."""

    base: Axis | Index
    stride: Size
    size: Size
    weight: Size = 1

    @property
    def index(self) -> Index:
        return _quotient(self.base, self.stride) - _quotient(self.base, self.stride * self.size) * self.size

    def overlaps(self, other: Digit) -> bool:
        return self.base == other.base and not (
            _fits_in(other.stride * other.size, self.stride) or _fits_in(self.stride * self.size, other.stride)
        )

    @property
    def is_top(self) -> bool:
        return _fits_in(self.base.extent, self.stride * self.size) or self.size == -(-self.base.extent // self.stride)


class Term(NamedTuple):
    base: Axis | Index
    stride: Size
    factor: Size


@dataclass(frozen=True)
class Index:
    """`offset` plus a sum of `factor * (base // stride)`.

    A remainder is a difference of two such terms, so digits that are taken apart and put together again cancel, and
    equal maps compare equal. A base is an axis, or a non-negative index whose quotient had no simpler form.
    """

    offset: Size = 0
    terms: tuple[Term, ...] = ()

    def __add__(self, other: Index | Size) -> Index:
        if not isinstance(other, Index):
            return Index(self.offset + other, self.terms)
        factors: dict[tuple[Axis | Index, Size], Size] = {}
        for base, stride, factor in self.terms + other.terms:
            factors[base, stride] = factors.get((base, stride), 0) + factor
        terms = [Term(base, stride, factor) for (base, stride), factor in factors.items() if factor]
        terms.sort(key=lambda term: (term.base.name, magnitude(term.stride)))
        return Index(self.offset + other.offset, tuple(terms))

    def __sub__(self, other: Index | Size) -> Index:
        return self + other * -1

    def __mul__(self, scale: Size) -> Index:
        terms = tuple(Term(base, stride, factor * scale) for base, stride, factor in self.terms) if scale else ()
        return Index(self.offset * scale, terms)

    def __floordiv__(self, divisor: Size) -> Index:
        if divisor == 1:
            return self
        if not self.terms:
            return Index(self.offset // divisor)
        whole = Index()
        for digit in self.digits or ():
            step = divisor // common_divisor(digit.weight, divisor)
            if not _fits_in(digit.size, step) and (divides(step, digit.size) or digit.is_top):
                upper = Digit(digit.base, digit.stride * step, -(-digit.size // step))
                whole += upper.index * (digit.weight * step // divisor)
        rest = self - whole * divisor
        if not rest.terms:
            return whole + rest.offset // divisor
        carried = whole_times(rest.range[0], divisor)
        return whole + carried + _quotient(rest - carried * divisor, divisor)

    def __mod__(self, divisor: Size) -> Index:
        return self - self // divisor * divisor

    @cached_property
    def name(self) -> str:
        return f"({self.offset}{''.join(f'{term.factor:+}*{term.base.name}/{term.stride}' for term in self.terms)})"

    @property
    def extent(self) -> Size:
        return self.range[1] + 1

    @cached_property
    def digits(self) -> tuple[Digit, ...] | None:
        """The index as weighted, disjoint digits. None if the strides of one base don't divide each other."""
        digits = []
        for base, group in groupby(self.terms, key=lambda term: term.base):
            terms = list(group)
            if not all(divides(lower.stride, upper.stride) for lower, upper in pairwise(terms)):
                return None
            carried = 0
            for term, end in zip(terms, [*(term.stride for term in terms[1:]), base.extent], strict=True):
                size, weight = -(-end // term.stride), carried + term.factor
                if weight:
                    digits.append(Digit(base, term.stride, size, weight))
                carried = weight * size
        return tuple(digits)

    @cached_property
    def range(self) -> tuple[Size, Size]:
        """Inclusive limits, which need not be reached."""
        if self.digits is None:
            spans = [(factor, (base.extent - 1) // stride) for base, stride, factor in self.terms]
        else:
            spans = [(digit.weight, digit.size - 1) for digit in self.digits]
        low, high = (sum(pick(weight, 0) * steps for weight, steps in spans) for pick in (minimum, maximum))
        return self.offset + low, self.offset + high

    @property
    def limits(self) -> tuple[int, int]:
        """Its range over all calls."""
        return lowest(self.range[0]), highest(self.range[1])

    @cached_property
    def sizes(self) -> tuple[Polynomial, ...]:
        """The numbers in it that only a call gives."""
        found = [self.offset]
        for base, stride, factor in self.terms:
            found += [stride, factor, *(base.sizes if isinstance(base, Index) else ())]
        return tuple(size for size in found if isinstance(size, Polynomial))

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
            and all(isinstance(base, Axis) and divides(stride, base.extent) for base, stride, _ in self.terms)
            and all(lowest(digit.weight) >= 0 for digit in self.digits)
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


def is_static(axes: Iterable[Axis]) -> bool:
    return all(isinstance(axis.extent, int) for axis in axes)


def _fits_in(size: Size, room: Size) -> bool:
    """Whether size <= room at every call. Both are positive wherever there is an element to index."""
    if type(size) is type(room) is int:
        return size <= room
    shared = common_divisor(size, room)
    return size == shared or surely_at_most(size, room) or surely_at_most(size // shared, room // shared)


def _quotient(base: Axis | Index, stride: Size) -> Index:
    return Index() if _fits_in(base.extent, stride) else Index(0, (Term(base, stride, 1),))


def unflatten(position: Index, shape: Sequence[Size]) -> list[Index]:
    """The coordinates of a row-major position."""
    coordinates = []
    for size in reversed(shape[1:]):
        upper = position // size
        coordinates.append(position - upper * size)
        position = upper
    if shape:
        coordinates.append(position if shape[0] != 1 else Index())
    return coordinates[::-1]


def flatten(coordinates: Iterable[Index], shape: Sequence[Size]) -> Index:
    """The row-major position of these coordinates. An axis of extent 1 broadcasts."""
    position = Index()
    for coordinate, size in zip(coordinates, shape, strict=True):
        if size != 1:
            position = position * size + coordinate
    return position
