"""Dynamic sizes. TOSA has none, so a cut is matched at three sets of sizes, and its extents are tied to the symbols.

The sets are not the example's: a window longer than the example hides nothing there, and would be dropped. They exceed
every number in the cut, and what holds for all rows and keys there holds for fewer. Two sets decide each tie, and the
third checks it. A size that a mask uses as a number has no such order, so the matcher gets it as a run-time input.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations, combinations_with_replacement, product
from math import lcm, prod
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx import Node
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from rockgen.torch.capture.graph_nodes import Kind, is_tensor, kind_of, tensor_inputs, value_of
from rockgen.torch.capture.search import Site
from rockgen.torch.capture.subgraph import Formula
from rockgen.torch.fallback import Declined

Probe = dict[sympy.Symbol, int]

_BATCH_SIZES = (3, 5, 13)
_LEAST_LENGTH = 128
_LARGEST_LITERAL = 1 << 21  # A larger number is a limit of a type, not a position.


@dataclass(frozen=True)
class Tie:
    """A number in a match that follows the graph's sizes."""

    expression: sympy.Expr


def symbols_in(value: Any) -> set[sympy.Symbol]:
    return {symbol for size in _sizes_in(value) for symbol in size.node.expr.free_symbols}


def _sizes_in(value: Any) -> list[Any]:
    value = value_of(value)
    if isinstance(value, torch.Tensor):
        return _sizes_in(tuple(value.shape))
    if isinstance(value, slice):
        return _sizes_in((value.start, value.stop, value.step))
    if isinstance(value, list | tuple):
        return [size for item in value for size in _sizes_in(item)]
    return [value] if isinstance(value, torch.SymInt) else []


def _arguments(node: Node) -> list[Any]:
    """Those that are no tensors."""
    found = torch.utils._pytree.tree_leaves((node.args, node.kwargs))
    return [value_of(item) for item in found if not is_tensor(item)]


class Symbols:
    """The size symbols of one graph."""

    def __init__(self, graph: Any) -> None:
        sizes = [node for node in graph.nodes if node.op == "placeholder" and isinstance(value_of(node), torch.SymInt)]
        self.nodes = {value_of(node).node.expr: node for node in sizes if value_of(node).node.has_hint()}

    def size(self, symbol: sympy.Symbol) -> Any:
        if symbol not in self.nodes:
            raise Declined("its sizes depend on the data in a tensor")
        return value_of(self.nodes[symbol])

    def hint(self, symbol: sympy.Symbol) -> int:
        return self.size(symbol).node.hint

    def fix(self, symbols: Iterable[sympy.Symbol]) -> None:
        """The graph is compiled again when one of these changes."""
        for symbol in sorted(symbols, key=str):
            int(self.size(symbol))

    def fix_heads(self, site: Site) -> None:
        """Kernels are compiled for their head counts and head dims."""
        if kind_of(site.first) is Kind.SDPA:
            shapes = [value_of(node).shape for node in tensor_inputs(site.first)[:3]]
            self.fix(symbols_in([(shape[1:-2], shape[-1]) for shape in shapes]))
            return
        scores = value_of(site.first).shape
        self.fix(symbols_in(tensor_inputs(site.first)) - symbols_in(site.first))
        self.fix(symbols_in(site.second) - symbols_in(site.first))
        self.fix(symbols_in(scores[1:-2]) - symbols_in((scores[:1], scores[-2:])))

    def expression(self, size: Any) -> sympy.Expr:
        """A maximum or minimum is guarded to stay on the example's side, so that the probes cannot change sides."""
        expression = size.node.expr
        for symbol in expression.free_symbols:
            self.size(symbol)

        def chosen(extreme: Any) -> Any:
            compare = sympy.Ge if type(extreme).__name__ == "Max" else sympy.Le
            return reduce(lambda a, b: a if size.node.shape_env.evaluate_expr(compare(a, b)) else b, extreme.args)

        return expression.replace(lambda part: type(part).__name__ in ("Max", "Min"), chosen)


class Probing:
    """The sets of sizes for one cut."""

    def __init__(self, symbols: Symbols, site: Site, members: Sequence[Node], leaves: Sequence[Node]) -> None:
        self._symbols = symbols
        sizes = _sizes_in([*leaves, *members, *map(_arguments, members)])
        self._terms = sorted({term for term in map(symbols.expression, sizes) if term.free_symbols}, key=_plainest)
        self.free = list(
            dict.fromkeys(s for size in sizes for s in sorted(size.node.expr.free_symbols, key=symbols.hint))
        )
        self._terms = list(dict.fromkeys([*self.free, *self._terms]))
        computed = [item for node in members if kind_of(node) is not Kind.VIEW for item in _arguments(node)]
        arranging = [_arguments(node) for node in members if kind_of(node) not in (Kind.POINTWISE, Kind.FACTORY)]
        self._extents = symbols_in([*leaves, *members, *arranging])
        numbers = [abs(item) for item in computed if isinstance(item, int | float)]
        numbers += [abs(part) for term in self._terms for part in term.atoms(sympy.Integer)]
        self._length = max([_LEAST_LENGTH, *(2 * int(n) for n in numbers if n <= _LARGEST_LITERAL)])

        is_sdpa = kind_of(site.first) is Kind.SDPA
        shapes = [value_of(node).shape for node in (tensor_inputs(site.first)[:2] if is_sdpa else [site.first])]
        positions = symbols_in([shape[-2:] for shape in shapes])
        self._batch = symbols_in([shape[:-2] for shape in shapes]) - positions

    def probes(self, multiple: int) -> list[Probe]:
        if not self.free:
            return [{}]
        found: list[Probe] = [{}, {}, {}]
        lengths = [symbol for symbol in sorted(self.free, key=self._symbols.hint) if symbol not in self._batch]
        for number, symbol in enumerate(self.free):
            if symbol in self._batch:
                values = [size + 2 * number * probe for probe, size in enumerate(_BATCH_SIZES)]
            else:
                rank = lengths.index(symbol)
                values = [self._length * 3**rank + step for step in (3 + 2 * rank, 11 + 6 * rank, 29 + 4 * rank**2)]
                values = [(value - self._length + self._length // multiple) * multiple for value in values]
            limits = self._limits(symbol)
            if symbol not in self._extents:
                values = [self._symbols.hint(symbol)] * 3
            elif max(values) > limits.upper:
                values = [(int(limits.upper) // multiple - step) * multiple for step in (0, 1, 3 + number)]
            elif min(values) < limits.lower:
                values = [value + int(limits.lower) * multiple for value in values]
            if symbol in self._extents and min(values) < max(limits.lower, 2):
                raise Declined("a size has too narrow a range")
            for probe, value in zip(found, values, strict=True):
                probe[symbol] = value
        return found

    def block_length(self) -> int:
        """What the sizes may have to be multiples of."""
        divisions = [part for term in self._terms for part in term.atoms(FloorDiv) if part.args[1].is_Integer]
        return lcm(*(int(part.args[1]) for part in divisions))

    def guard(self, multiple: int) -> None:
        """Makes torch.compile keep to sizes like the probes."""
        for symbol in self.free if multiple > 1 else ():
            if symbol in self._extents - self._batch and not self._symbols.size(symbol) % multiple == 0:
                raise Declined(f"its sizes are not all multiples of {multiple}")

    def sizer(self, probe: Probe) -> Callable[[Any], int]:
        return lambda size: size if isinstance(size, int) else int(self._symbols.expression(size).subs(probe))

    def formula(self, size: Any) -> Formula:
        def spelt(part: sympy.Expr) -> Any:
            if part.is_Integer:
                return int(part)
            if part.is_Symbol:
                return "size" if self._limits(part).lower >= 0 else "number", self.free.index(part)
            if (name := type(part).__name__) not in ("Add", "Mul", "FloorDiv", "Mod", "PythonMod"):
                raise Declined("its mask computes with the sizes in an unusual way")
            operands = list(map(spelt, part.args))
            return name, *(sorted(operands, key=repr) if name in ("Add", "Mul") else operands)

        return Formula(spelt(self._symbols.expression(size)))

    def _limits(self, symbol: sympy.Symbol) -> Any:
        return self._symbols.size(symbol).node.shape_env.var_to_range[symbol]

    def tie(self, matches: Sequence[Any], probes: Sequence[Probe]) -> Any:
        """One match for all sizes, from the match at each probe."""
        terms = {term: [int(term.subs(probe)) for probe in probes] for term in self._terms}
        known: dict[tuple[int, ...], Tie] = {}

        def joined(*values: Any) -> Any:
            first = values[0]
            if all(value == first for value in values):
                return first
            if all(type(value) is int for value in values):
                return known[values] if values in known else known.setdefault(values, _fit(values, terms))
            if all(isinstance(value, list) and len(value) == len(first) for value in values):
                return list(map(joined, *values))
            if all(isinstance(value, dict) for value in values) and all(
                value.keys() == first.keys() for value in values
            ):
                return {
                    name: first[name] if name == "unfolded" else joined(*(value[name] for value in values))
                    for name in first
                }
            raise Declined("what it computes changes with the sizes")

        return joined(*matches)


def _plainest(term: sympy.Expr) -> tuple[int, str]:
    return sympy.count_ops(term), str(term)


def _fit(values: Sequence[int], terms: dict[sympy.Expr, list[int]]) -> Tie:
    """A multiple of a product of sizes, or of a sum or difference of sizes, plus a constant."""
    shapes: list[tuple[Any, list[int]]] = []
    for count in (1, 2, 3):
        for chosen in combinations_with_replacement(terms, count):
            shapes.append(((sympy.Mul, chosen), [prod(column) for column in zip(*map(terms.get, chosen), strict=True)]))
        for chosen, signs in product(combinations(terms, count), product((1, -1), repeat=count)) if count > 1 else ():
            columns = zip(*(terms[term] for term in chosen), strict=True)
            sums = [sum(sign * item for sign, item in zip(signs, column, strict=True)) for column in columns]
            shapes.append(((sympy.Add, [sign * term for sign, term in zip(signs, chosen, strict=True)]), sums))
    fits = []
    for (combine, parts), (a, b, c) in shapes:
        factor = (values[1] - values[0]) // (b - a) if b != a else 0
        constant = values[0] - factor * a
        if [factor * b + constant, factor * c + constant] == list(values[1:]):
            fits.append((constant != 0, factor * combine(*parts) + constant))
    if not fits:
        raise Declined("one of its numbers follows the sizes by no simple rule")
    return Tie(min(fits, key=lambda fit: fit[0])[1])


def resolve(value: Any, sizes: dict[sympy.Symbol, Any]) -> Any:
    """The data at these sizes, which are ints, or symbolic again under Inductor."""
    if isinstance(value, Tie):
        return sympy_interp(PythonReferenceAnalysis, sizes, value.expression)
    if isinstance(value, dict):
        return value if "elements" in value else {name: resolve(item, sizes) for name, item in value.items()}
    return [resolve(item, sizes) for item in value] if isinstance(value, list) else value
