"""A dynamic program's sizes in C: their struct, and the code that checks them and works out a launch's numbers."""

from __future__ import annotations

import re
from collections.abc import Iterator

from rockgen.aot import c_syntax
from rockgen.core.dtypes import DTYPES
from rockgen.core.extents import Extent, Symbolic, highest, lowest, symbol
from rockgen.errors import RockgenError
from rockgen.frontends.call import Call
from rockgen.runtime.binding import limits, measure
from rockgen.runtime.plan import Plan

_LARGEST = 2**63 - 1
_SPELLINGS = {
    "+": "{0} + {1}",
    "-": "{0} - {1}",
    "*": "{0} * {1}",
    "floordiv": "{0} / {1} - ({0} % {1} < 0)",
    "ceildiv": "{0} / {1} + ({0} % {1} > 0)",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} < {1} ? {1} : {0}",
}


class Sizes:
    """The generated `measure` fills an array `n` with every number that `spell` has been asked for."""

    def __init__(self, plan: Plan) -> None:
        self.scalars = [scalar for scalar in plan.scalars if scalar.value is None]
        if any(scalar.limits is None and scalar.dtype != "f32" for scalar in self.scalars):
            raise RockgenError(f"{plan.name} was saved without the limits of its sizes: compile it again")
        names = [scalar.name for scalar in self.scalars]
        fields = [re.sub(r"\W", "_", name[:1].lower() + name[1:], flags=re.ASCII) for name in names]
        if not c_syntax.are_identifiers(fields):
            fields = [f"size{place}" for place in range(len(names))]
        self.fields = dict(zip(names, fields, strict=True))
        self._statements: list[str] = []
        self._places: dict[Extent, int] = {}
        symbols = {}
        for scalar in self.scalars:
            field, dtype = self.fields[scalar.name], DTYPES[scalar.dtype]
            low, high, factor = scalar.limits or (None, None, 1)
            symbols[scalar.name] = symbol(field, dtype, low, high, factor=factor)
            if scalar.limits:
                # The struct's own type is wider than the kernels' may be.
                self._check(symbol(field, DTYPES["i64"]), *scalar.limits[:2], f"{field} must be from {low} to {high}")
            if factor > 1:
                self._refuse(f"sizes->{field} % {factor}", f"{field} must be a multiple of {factor}")
        self.binding = measure(plan, symbols)
        for nbytes in self.binding.nbytes:
            self.spell(nbytes)  # So an array past 64 bits is refused.
        for number, low, high, complaint in limits(plan, self.binding):
            self._check(number, low, high, re.sub(r"(, got|, but is|:) \{\}.*", "", complaint).replace("{}", "some"))

    @property
    def count(self) -> int:
        return max(len(self._places), 1)

    def spell(self, number: Extent) -> str:
        if not isinstance(number, Symbolic):
            return str(number) if abs(number) < 2**31 else f"INT64_C({max(-_LARGEST, min(number, _LARGEST))})"
        if number.op == "symbol":
            return f"sizes->{number.value.name}"
        if number not in self._places:
            left, right = map(self.spell, number.args)
            if max(-number.low, number.high) > _LARGEST and number.op in "+-*":
                # A double is near enough to tell, and cannot overflow.
                estimate = f"(double){left} {number.op} (double){right}"
                self._refuse(f"{estimate} > 4e18 || {estimate} < -4e18", "the sizes are too large for 64 bits")
            self._statements.append(f"n[{len(self._places)}] = {_SPELLINGS[number.op].format(left, right)};")
            self._places[number] = len(self._places)
        return f"n[{self._places[number]}]"

    def _check(self, number: Extent, low: int, high: int, complaint: str) -> None:
        ends = [("<", low)] * (max(lowest(number), -_LARGEST) < low)
        ends += [(">", high)] * (min(highest(number), _LARGEST) > high)
        if ends:
            self._refuse(" || ".join(f"{self.spell(number)} {sign} {self.spell(end)}" for sign, end in ends), complaint)

    def _refuse(self, condition: str, complaint: str) -> None:
        if (statement := f"if ({condition}) return {c_syntax.string(complaint)};") not in self._statements:
            self._statements.append(statement)

    def measuring(self) -> list[str]:
        """The body of `measure`, which returns a complaint or null."""
        return ['if (!sizes) return "sizes is null";', "(void)n;", *self._statements, "return NULL;"]

    def members(self) -> Iterator[str]:
        for scalar in self.scalars:
            field = self.fields[scalar.name]
            if scalar.limits is None:
                yield f"float {field};"
            else:
                low, high, factor = scalar.limits
                yield f"int64_t {field}; /* {low} to {high}{f', a multiple of {factor}' * (factor > 1)} */"

    def dense_strides(self, call: Call) -> Iterator[str]:
        """Statements that lay each array out with no gaps, with its axes in the order that they have in `call`."""
        dense: dict[Extent, str] = {}
        for array, shape, strides in call.seen:
            origins, inner = array.origin or range(len(shape)), ["UINT64_C(1)"]
            order = [(array.strides[at], array.shape[at] > 1, -(origins[at] or 0), at) for at in range(len(shape))]
            for stride, is_long, _, axis in sorted(order):
                is_broadcast = origins[axis] is None or (is_long and stride == 0)
                dense.setdefault(strides[axis], "0" if is_broadcast else f"(int64_t)({' * '.join(inner)})")
                if not is_broadcast:
                    inner.append(self._unchecked(shape[axis]))
        for stride, value in dense.items():
            if isinstance(stride, Symbolic) and stride.value.name in self.fields:
                yield f"sizes->{self.fields[stride.value.name]} = {value};"

    def _unchecked(self, size: Extent) -> str:
        """Unsigned, so that sizes which `measure` will refuse do no harm here."""
        if not isinstance(size, Symbolic):
            return str(size)
        if size.op == "symbol":
            return f"(uint64_t)sizes->{self.fields[size.value.name]}"
        return f"({_SPELLINGS[size.op].format(*map(self._unchecked, size.args))})"
