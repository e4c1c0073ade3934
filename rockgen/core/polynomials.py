"""Sizes in a normal form, so that equal sizes compare equal however a graph spells them.

A size is an int, or a polynomial in the scalars and in the quotients, minima and maxima that have no simpler form.
`==` holds for the same polynomial. An order comparison that the ranges and the facts do not settle raises Undecided.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from itertools import compress, product
from typing import Any, NamedTuple, TypeAlias

from rockgen.core import extents
from rockgen.core.extents import Extent, Symbolic

Size: TypeAlias = Any  # An int or a Polynomial.


class Undecided(Exception):
    """The answer depends on the sizes of a call."""


class Atom(NamedTuple):
    name: str
    extent: Symbolic


Monomial = tuple[Atom, ...]
Terms = tuple[tuple[Monomial, int], ...]


@dataclass(frozen=True, repr=False)
class Polynomial:
    """Never a constant: that is an int."""

    terms: Terms  # Of the highest degree first.
    facts: tuple[Terms, ...] = ()  # Polynomials that are known not to be negative.

    @cached_property
    def _hash(self) -> int:
        return hash(self.terms)

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, int | Polynomial):
            return NotImplemented
        return _collected(self.terms + _terms(other), _facts(self, other)) if other else self

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, int | Polynomial):
            return NotImplemented
        return self if other == 1 else _product(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + other * -1

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __floordiv__(self, divisor: Size) -> Size:
        return _floor_quotient(self, divisor)

    def __rfloordiv__(self, dividend: int) -> Size:
        return _floor_quotient(dividend, self)

    def __mod__(self, divisor: Size) -> Size:
        return self - self // divisor * divisor

    def __rmod__(self, dividend: int) -> Size:
        return dividend - dividend // self * self

    def __le__(self, other: Size) -> bool:
        return _is_at_most(self, other)

    def __lt__(self, other: Size) -> bool:
        return _is_at_most(self + 1, other)

    def __ge__(self, other: Size) -> bool:
        return _is_at_most(other, self)

    def __gt__(self, other: Size) -> bool:
        return _is_at_most(other + 1, self)

    def __repr__(self) -> str:
        return repr(as_extent(self))

    def __format__(self, spec: str) -> str:
        return f"{spec}{self!r}"


@lru_cache(maxsize=1 << 12)
def _of_symbolic(extent: Symbolic, facts: tuple[Terms, ...]) -> Size:
    if extent.op == "symbol":
        return _atom(extent // extent.factor, facts) * extent.factor
    left, right = (as_size(arg, facts) for arg in extent.args)
    if extent.op == "ceildiv":
        return (left + right - 1) // right
    return {"min": minimum, "max": maximum}.get(extent.op, extents.OPERATORS[extent.op])(left, right)


def as_size(extent: Extent, facts: tuple[Terms, ...] = ()) -> Size:
    return _of_symbolic(extent, facts) if isinstance(extent, Symbolic) else extent


@lru_cache(maxsize=1 << 12)
def as_extent(size: Size) -> Extent:
    """Equal sizes give the same expression."""
    total: Extent = 0
    for monomial, factor in sorted(_terms(size), key=lambda term: (not term[0], term[1] < 0)):
        value: Extent = 1
        for _, atom in monomial:
            whole = atom.args[0] if atom.op == "floordiv" else None
            if isinstance(whole, Symbolic) and whole.factor == atom.args[1] and factor % whole.factor == 0:
                atom, factor = whole, factor // whole.factor  # A scalar that is a known multiple.
            value *= atom
        total = total + value * factor if factor > 0 else total - value * -factor
    return total


def normalised(extent: Extent) -> Extent:
    return as_extent(as_size(extent))


def as_facts(sizes: Iterable[Size]) -> tuple[Terms, ...]:
    """Of sizes that are never negative, those whose ranges do not say so."""
    unknown = (size for size in sizes if isinstance(size, Polynomial) and lowest(size) < 0)
    return tuple(dict.fromkeys((size // _content(size)[1]).terms for size in unknown))


def lowest(size: Size) -> int:
    return size if isinstance(size, int) else _lowest(size)


def highest(size: Size) -> int:
    return size if isinstance(size, int) else -_lowest(-size)


def surely_at_most(left: Size, right: Size) -> bool:
    return lowest(right - left) >= 0


def minimum(left: Size, right: Size) -> Size:
    if surely_at_most(left, right) or surely_at_most(right, left):
        return left if surely_at_most(left, right) else right
    return _atom(extents.smallest(*sorted(map(as_extent, (left, right)), key=repr)), _facts(left, right))


def maximum(left: Size, right: Size) -> Size:
    if surely_at_most(left, right) or surely_at_most(right, left):
        return right if surely_at_most(left, right) else left
    return _atom(extents.largest(*sorted(map(as_extent, (left, right)), key=repr)), _facts(left, right))


def divides(divisor: Size, size: Size) -> bool:
    """Whether it does so as a polynomial, and so for all sizes."""
    return not (size % divisor if type(size) is type(divisor) is int else _divided(size, divisor)[1])


def common_divisor(left: Size, right: Size) -> Size:
    """The greatest, unless both are products of several sums and neither divides the other. `right` is positive."""
    if type(left) is type(right) is int:
        return math.gcd(left, right)
    if not left or not right:
        return left or right
    (own, number), (other, other_number) = _content(left), _content(right)
    facts = _facts(left, right)
    shared = _collected([(tuple((Counter(own) & Counter(other)).elements()), math.gcd(number, other_number))], facts)
    left, right = left // _collected([(own, number)], facts), right // _collected([(other, other_number)], facts)
    common = left if divides(left, right) else right if divides(right, left) else 1
    # A length such as n - min(n, 3) is positive, though neither its range nor its first term shows that.
    is_negative = highest(common) <= 0 or (lowest(common) < 0 and highest(right // common) < 0)
    return shared * (-common if is_negative else common)


def magnitude(size: Size) -> int:
    """An order in which a positive size comes before its multiples."""
    return size if isinstance(size, int) else sum(factor << 64 * len(monomial) for monomial, factor in size.terms)


def _terms(size: Size) -> Terms:
    return size.terms if isinstance(size, Polynomial) else (((), size),) if size else ()


def _facts(*sizes: Size) -> tuple[Terms, ...]:
    return next((size.facts for size in sizes if isinstance(size, Polynomial) and size.facts), ())


def _atom(extent: Extent, facts: tuple[Terms, ...]) -> Size:
    if not isinstance(extent, Symbolic) or extent.low == extent.high:
        return extents.lowest(extent)
    return Polynomial((((Atom(repr(extent), extent),), 1),), facts)


def _collected(terms: Iterable[tuple[Monomial, int]], facts: tuple[Terms, ...]) -> Size:
    factors: dict[Monomial, int] = {}
    for monomial, factor in terms:
        factors[monomial] = factors.get(monomial, 0) + factor
    found = sorted((term for term in factors.items() if term[1]), key=lambda term: (-len(term[0]), term[0]))
    return Polynomial(tuple(found), facts) if found and found[0][0] else factors.get((), 0)


@lru_cache(maxsize=1 << 12)
def _product(left: Polynomial, right: Size) -> Size:
    pairs = product(left.terms, _terms(right))
    return _collected(((tuple(sorted(a + b)), m * n) for (a, m), (b, n) in pairs), _facts(left, right))


def _content(size: Size) -> tuple[Monomial, int]:
    """The greatest monomial and number that divide each term."""
    shared = reduce(Counter.__and__, (Counter(monomial) for monomial, _ in _terms(size)))
    return tuple(shared.elements()), math.gcd(*(factor for _, factor in _terms(size)))


@lru_cache(maxsize=1 << 12)
def _divided(size: Size, divisor: Size) -> tuple[Size, Size]:
    """Long division: a quotient, and what is left."""
    facts, (leading, number) = _facts(size, divisor), _terms(divisor)[0]
    quotient, remainder = 0, 0
    while size:
        monomial, factor = _terms(size)[0]
        if Counter(leading) <= Counter(monomial) and (factor % number == 0 or not monomial):
            part = _collected([(tuple((Counter(monomial) - Counter(leading)).elements()), factor // number)], facts)
            quotient, size, factor = quotient + part, size - part * divisor, factor % number
        left = _collected([(monomial, factor)], facts)
        remainder, size = remainder + left, size - left
    return quotient, remainder


def whole_times(size: Size, divisor: Size) -> Size:
    """How often a positive divisor surely goes into a size: its floor, or less where that is simpler."""
    if type(size) is type(divisor) is int:
        return size // divisor
    quotient, remainder = _divided(size, divisor)
    if lowest(remainder + divisor) >= 0:
        return quotient - (lowest(remainder) < 0)
    return size // divisor


def _floor_quotient(size: Size, divisor: Size) -> Size:
    """The divisor is positive, unless it divides the size."""
    quotient, remainder = _divided(size, divisor)
    if not remainder:
        return quotient
    for borrowed in (0, 1):
        if surely_at_most(0, left := remainder + divisor * borrowed) and surely_at_most(left + 1, divisor):
            return quotient - borrowed
    if isinstance(divisor, int):
        shared = math.gcd(divisor, *(factor for monomial, factor in remainder.terms if monomial))
        if shared > 1:
            return quotient + _divided(remainder, shared)[0] // (divisor // shared)
    else:
        quotient, remainder = 0, size
    positive = extents.largest(as_extent(divisor), 1)
    return quotient + _atom(as_extent(remainder) // positive, _facts(size, divisor))


def _is_at_most(left: Size, right: Size) -> bool:
    if surely_at_most(left, right) or surely_at_most(right + 1, left):
        return surely_at_most(left, right)
    raise Undecided(f"whether {left} <= {right} is known only at a call")


@lru_cache(maxsize=1 << 12)
def _lowest(size: Polynomial) -> int:
    """A size that is a multiple of a fact, plus a rest, is at least that rest."""
    found = _lowest_by_ranges(size)
    for terms in size.facts:
        fact = Polynomial(terms, size.facts)
        for times in {1, _content(size)[1], _divided(size, fact)[0]}:
            if times and _lowest_by_ranges(times) >= 0:
                found = max(found, _lowest_by_ranges(size - fact * times))
    return found


def _lowest_by_ranges(size: Size) -> int:
    """Each atom counts from its least value, so that terms may outweigh each other, as in S * S - S."""
    if isinstance(size, int):
        return size
    shifted: Counter[Monomial] = Counter()
    for monomial, factor in size.terms:
        for kept in product((True, False), repeat=len(monomial)):
            lows = (atom.extent.low for atom, keeps in zip(monomial, kept, strict=True) if not keeps)
            shifted[tuple(compress(monomial, kept))] += factor * math.prod(lows)
    return max(
        extents.lowest(as_extent(size)),
        sum(
            factor * math.prod(atom.extent.high - atom.extent.low for atom in monomial)
            for monomial, factor in shifted.items()
            if factor < 0 or not monomial
        ),
    )
