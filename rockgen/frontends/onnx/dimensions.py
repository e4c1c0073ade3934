"""The named dimensions of a model's inputs, and what its nodes demand of them.

Where a node needs two sizes to be equal, one name is replaced and the translation starts again. So equal sizes are
spelled alike, as the matcher needs. Any other demand is checked at each call.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import count
from typing import Any

from rockgen.core.dtypes import I64
from rockgen.core.extents import Symbolic, evaluate, plain, symbol, symbols_in
from rockgen.core.polynomials import Polynomial, Size, as_extent, as_size, highest, lowest
from rockgen.errors import RockgenError, require
from rockgen.frontends.onnx.model_file import Dims, shown
from rockgen.passes.shape_inference import MAX_LENGTH, typical_extent

_ANY = 2**62
_MAX_DEGREE, _MAX_SPELLING = 12, 1000


class Learnt(Exception):
    """A dimension has changed, so the model is translated anew."""


def is_manageable(size: Size) -> bool:
    """A few nodes can square or nest a size until comparing it takes hours."""
    if not isinstance(size, Polynomial):
        return True
    return len(size.terms[0][0]) <= _MAX_DEGREE and len(size.terms) <= 32 and len(repr(size)) <= _MAX_SPELLING


class Dimensions:
    def __init__(self, fixed: Dims) -> None:
        self._fixed = fixed
        self._fixed_inputs: set[str] = set()
        self._sizes: dict[str, Size] = {}  # By the model's names.
        self._scalar_names: dict[str, str] = {}  # Likewise.
        self.scalars: dict[str, Symbolic] = {}  # Those that have not been replaced.
        self.conditions: dict[tuple[Any, int, int], str] = {}
        self.place = ""  # Starts the complaint of a condition.

    def of_input(self, dims: Sequence[Any], tensor: str) -> list[Size]:
        """An axis with no name and no size is named after its tensor."""
        sizes = []
        for axis, dim in enumerate(dims):
            name = shown(dim.dim_param) or f"{tensor}_dim{axis}"
            is_static = dim.HasField("dim_value") and dim.dim_value >= 0
            if not is_static and name not in self._sizes:
                self._declare(name, typical_extent(axis, len(dims) + 1))  # Token ids have no axis of features.
            sizes.append(dim.dim_value if is_static else self._sizes[name])
        return sizes

    def fixed_input(self, name: str) -> int | None:
        """The value that the user gives an input of one integer, such as a model's switch between two branches."""
        if not isinstance(number := self._fixed.get(name), int):
            return None
        self._fixed_inputs.add(name)
        return number

    def named(self, name: str) -> Size | None:
        return self._sizes.get(name)

    def _declare(self, name: str, typical: int) -> None:
        stem = re.sub(r"\W+", "_", name, flags=re.ASCII)
        stem = f"dim_{stem}" if re.match(r"\d|v\d+$", stem) else stem  # The values of the text are %v0 and so on.
        own = next(own for number in count() if (own := stem + f"_{number}" * (number > 0)) not in self.scalars)
        given = self._fixed.get(name, self._fixed.get(own, (1, MAX_LENGTH)))
        low, high = (given, given) if isinstance(given, int) else given
        self._scalar_names[name], self._sizes[name] = own, low
        if low < high:
            self.scalars[own] = symbol(own, I64, low, high, min(max(typical, low), high))
            self._sizes[name] = as_size(self.scalars[own])

    def check_fixed_names(self) -> None:
        for name in sorted(
            self._fixed.keys() - {*self._scalar_names, *self._scalar_names.values(), *self._fixed_inputs}
        ):
            listed = ", ".join(map(repr, self._sizes)) or "none"
            raise RockgenError(f"no input has a dimension {name!r} to fix; the inputs have {listed}")

    def equate(self, left: Size, right: Size, what: str) -> None:
        if left == right:
            return
        gap = left - right
        require(lowest(gap) <= 0 <= highest(gap), f"{what} must be equal, but they are {left} and {right}")
        # The later of two inputs takes its size from the earlier.
        for name, scalar in reversed(self.scalars.items()):
            for value in (as_size(scalar) - gap, as_size(scalar) + gap):
                if scalar not in symbols_in(as_extent(value)) and lowest(value) >= scalar.low and is_manageable(value):
                    del self.scalars[name]
                    self._replace(name, value)
        self.require(gap, 0, 0, f"{what} must be equal, but they differ by {{}}")

    def allow_empty(self, size: Size) -> None:
        """For the length of a past, which is 0 at the prompt. Other dimensions start at 1."""
        for name, scalar in self.scalars.items():
            is_fixed = any(own == name and {model, own} & {*self._fixed} for model, own in self._scalar_names.items())
            if as_size(scalar) == size and scalar.low > 0 and not is_fixed:
                self.scalars[name] = symbol(name, I64, 0, scalar.high, scalar.typical)
                self._replace(name, as_size(self.scalars[name]))

    def require(self, size: Size, low: int, high: int | None, complaint: str) -> None:
        """`{}` in the complaint stands for the size."""
        high = _ANY if high is None else high
        require(highest(size) >= low and lowest(size) <= high, complaint.replace("{}", str(size)))
        if lowest(size) < low or (high != _ANY and highest(size) > high):
            self.conditions.setdefault((plain(as_extent(size)), low, high), self.place + complaint)

    def _replace(self, name: str, value: Size) -> None:
        scalars = {**self.scalars, name: as_extent(value)}
        self._sizes = {own: as_size(evaluate(plain(as_extent(size)), scalars)) for own, size in self._sizes.items()}
        self.conditions.clear()
        raise Learnt
