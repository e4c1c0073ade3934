"""Writes a function as straight-line Python, which runs several times as fast as loops over the same steps."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from rockgen.core.dtypes import I64
from rockgen.core.extents import Extent, Symbolic, common_factor, highest, lowest, symbol

_MOST_REMEMBERED = 512
_VARIABLE = re.compile(r"\b[nx]\d+\b")
_SPELLINGS = {
    "+": "{0} + {1}",
    "-": "{0} - {1}",
    "*": "{0} * {1}",
    "floordiv": "{0} // {1}",
    "ceildiv": "-(-{0} // {1})",
    "min": "{0} if {0} < {1} else {1}",
    "max": "{0} if {0} > {1} else {1}",
}


def listed(names: Iterable[str]) -> str:
    """A tuple of any length, or the arguments of a call."""
    return f"({''.join(f'{name}, ' for name in names)})"


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines] or ["    pass"]


class Script:
    """The text holds only names that are made here or by the caller, and integers. All else is a constant."""

    def __init__(self, *parameters: str) -> None:
        self.call = f"script{listed(parameters)}"  # With this the function calls itself.
        self._lines: list[str] = []
        self._constants: dict[str, Any] = {"__name__": __name__, "__builtins__": __builtins__}  # Tracers read these.
        self._variables: dict[Hashable, str] = {}  # By extent, and by the text that they were given.
        self._conditions: set[str] = set()

    def add(self, *lines: str) -> None:
        self._lines += lines

    def constant(self, value: Any) -> str:
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def variable(self, text: str) -> str:
        """Its value is computed here, unless it has been."""
        if text not in self._variables:
            self._variables[text] = f"x{len(self._variables)}"
            self.add(f"{self._variables[text]} = {text}")
        return self._variables[text]

    def give_up_if(self, condition: str) -> None:
        """The function then returns None."""
        if condition not in self._conditions:
            self._conditions.add(condition)
            self.add(f"if {condition}: return")

    def remember(self, key: str, results: str, lines: Iterable[str]) -> None:
        """Adds lines that compute `results` from `key`. They are skipped for a key that has come lately."""
        known = self.constant({})
        keep = f"if len({known}) >= {_MOST_REMEMBERED}: {known}.clear()", f"{known}[key] = {results}"
        self.add(f"if (found := {known}.get(key := {key})) is not None: {results} = found", "else:")
        self.add(*indented([*lines, *keep]))

    def remember_quotients(self, results: str) -> None:
        """Most of what follows from a length follows from its number of tiles, which seldom changes.

        So the lines that read only such quotients are remembered. All lines must be those of variables and conditions,
        and `results` is all that later ones will read.
        """
        early, middle, late, quotients = list[str](), list[str](), list[str](), []
        blocks: dict[str, list[str]] = {}
        for line in self._lines:
            target, _, text = line.rpartition(" = ")
            read = [blocks.get(name, early) for name in _VARIABLE.findall(text)]
            is_early, is_middle = (all(item is block for item in read) for block in (early, middle))
            blocks[target] = early if is_early else middle if is_middle else late
            blocks[target].append(line)
            if is_early and target and "//" in text:
                blocks[target] = middle
                quotients.append(target)
        if middle:
            wanted = dict.fromkeys(_VARIABLE.findall(" ".join([*late, results])))
            self._lines = early
            self.remember(listed(quotients), listed(name for name in wanted if blocks.get(name) is middle), middle)
            self.add(*late)

    def function(self) -> Callable[..., Any]:
        code = _compiled("\n".join([f"def {self.call}:", *indented(self._lines)]))
        # Python fits code to the globals that it has seen, so each function gets a copy.
        function = self._constants["script"] = FunctionType(code.replace(), self._constants)
        return function

    def value(self, value: Any) -> str:
        """Takes a constant, an extent, or tuples and lists of those."""
        if not _varies(value):
            return self.constant(value)
        return self._extent(value) if isinstance(value, Symbolic) else listed(map(self.value, value))

    def applied(self, function: Callable[..., Any], *arguments: Extent) -> Any:
        """The function's result, or where that varies a symbol for it."""
        if not _varies(arguments):
            return function(*arguments)
        return symbol(self.variable(self.constant(function) + listed(map(self.value, arguments))))

    def _extent(self, extent: Extent) -> str:
        """A symbol's name is that of its variable."""
        if not isinstance(extent, Symbolic):
            return f"{extent:d}"
        if extent.op == "symbol":
            return extent.value.name
        if extent not in self._variables:
            self._variables[extent] = self.variable(_SPELLINGS[extent.op].format(*map(self._extent, extent.args)))
        return self._variables[extent]

    def require(self, extent: Extent, low: int | None, high: int | None, factor: int = 1) -> None:
        """None is no limit. What the extent's own range settles is left out."""
        if low is not None and lowest(extent) < low:
            self.give_up_if(f"{self._extent(extent)} < {low:d}")
        if high is not None and highest(extent) > high:
            self.give_up_if(f"{self._extent(extent)} > {high:d}")
        if common_factor(extent) % factor:
            self.give_up_if(f"{self._extent(extent)} % {factor:d}")

    def require_equal(self, left: Extent, right: Extent) -> None:
        if (first := self._extent(left)) != (second := self._extent(right)):
            self.give_up_if(f"{first} != {second}")

    def narrowed(self, extent: Extent, low: int, high: int, factor: int = 1) -> Extent:
        """Requires this range, and gives an extent that is known to lie in it."""
        self.require(extent, low, high, factor)
        if not isinstance(extent, Symbolic):
            return extent
        return symbol(self._extent(extent), I64, max(low, extent.low), min(high, extent.high), factor=factor)


def _varies(value: Any) -> bool:
    return isinstance(value, Symbolic) or (isinstance(value, tuple | list) and any(map(_varies, value)))


@lru_cache(256)
def _compiled(text: str) -> CodeType:
    return next(item for item in compile(text, "<rockgen>", "exec").co_consts if isinstance(item, CodeType))
