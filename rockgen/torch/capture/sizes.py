"""A graph's size symbols, and their expressions as the plain extents of rock IR."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.functions import FloorDiv

from rockgen.core.extents import MAX_EXTENT, Plain
from rockgen.core.spec import SPARSE_UNIT
from rockgen.torch.capture.graph_nodes import (
    Kind,
    arguments_of,
    data_inputs,
    example,
    is_tensor,
    kind_of,
    name_of,
    value_of,
)
from rockgen.torch.capture.search import Site, operands_of
from rockgen.torch.fallback import Declined

_OPERATORS = {"Add": "+", "Mul": "*", "FloorDiv": "floordiv", "CleanDiv": "floordiv", "Max": "max", "Min": "min"}
_REMAINDERS = ("Mod", "PythonMod")
ON_SIZES = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "floordiv": operator.floordiv,
    "ceildiv": lambda left, right: (left + right - 1) // right,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


def symbols_in(value: Any) -> set[sympy.Symbol]:
    value = value_of(value)
    if isinstance(value, torch.Tensor):
        return symbols_in(tuple(value.shape))
    if isinstance(value, list | tuple):
        return {symbol for item in value for symbol in symbols_in(item)}
    return value.node.expr.free_symbols if isinstance(value, torch.SymInt) else set()


class Symbols:
    """The integer inputs of one graph, in which all its sizes are written."""

    def __init__(self, graph: Any) -> None:
        sizes = [node for node in graph.find_nodes(op="placeholder") if isinstance(value_of(node), torch.SymInt)]
        self.nodes = {value_of(node).node._expr: node for node in sizes if value_of(node).node.has_hint()}
        self.nodes |= {value_of(node).node.expr: node for node in self.nodes.values()}
        self.factors: dict[sympy.Symbol, int] = {}  # What a symbol is guarded to be a multiple of.
        self._extents = symbols_in(list(filter(is_tensor, graph.nodes)))

    def size(self, symbol: sympy.Symbol) -> Any:
        if symbol not in self.nodes:
            raise Declined("its sizes depend on the data in a tensor")
        return value_of(self.nodes[symbol])

    def limits(self, symbol: sympy.Symbol) -> tuple[int, int]:
        """What PyTorch guards, and for a symbol that sizes a tensor, the kernels' limit too."""
        known = self.size(symbol).node.shape_env.var_to_range[symbol]
        limit = MAX_EXTENT if symbol in self._extents else 2**63 - 1
        return int(max(known.lower, -limit - 1)), int(min(known.upper, limit))

    def fix(self, symbols: Iterable[sympy.Symbol]) -> None:
        """The graph is compiled again when one of these changes."""
        for symbol in sorted(symbols, key=str):
            int(self.size(symbol))

    def fix_heads(self, site: Site) -> None:
        """Kernels are compiled for their head counts, head dims and page size."""
        if site.feature_maps:
            self._fix_linear_heads(site)
            return
        operands = operands_of(site.first)
        q, k = (value_of(node).shape for node in operands[:2])
        scores = (*q[:-1], k[-2]) if kind_of(site.first) is Kind.SDPA else site.scores.shape
        heads = [size for size in scores[1:-2] if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol]
        self.fix(symbols_in([q[-1], *heads]))
        free = symbols_in([scores[:1], scores[-2:]])
        self.fix(symbols_in([scores, site.second, *operands]) - free)
        if kind_of(site.first) is Kind.SDPA:
            self.fix(symbols_in([k[1:-2], value_of(site.second).shape[-1]]))
        for node in operands:
            while kind_of(node) in (Kind.VIEW, Kind.CAST, Kind.POINTWISE) and is_tensor(node) and data_inputs(node):
                node = data_inputs(node)[0]
            if kind_of(node) is Kind.GATHER:
                # The keys are a number of pages times their size. Any other axis of the source may grow.
                pool = value_of(node.args[0]).shape[1:]
                if not any(statically_known_true(size == scores[-1]) for size in pool):
                    self.fix(symbols_in(pool) & symbols_in(scores[-1:]) - symbols_in(scores[:1]))

    def _fix_linear_heads(self, site: Site) -> None:
        """The heads are the axis that Q and K share, and that nothing sums."""
        q, k = (value_of(node).shape for node in site.feature_maps)
        # Each comparison becomes a guard. A causal mask needs as many keys as rows.
        if list(map(example, q)) == list(map(example, k)):
            all(own == other for own, other in zip(q, k, strict=True))
        summed = []
        for node in site.core:
            if kind_of(node) is Kind.PRODUCT or name_of(node) in ("sum", "cumsum"):
                axes = arguments_of(node).get("dim", -1)
                source = operands_of(node)[0] if kind_of(node) is Kind.PRODUCT else node.args[0]
                summed += [value_of(source).shape[axis] for axis in ([axes] if isinstance(axes, int) else axes or ())]
        self.fix(symbols_in([q[-1:], k[-1:], value_of(site.result).shape[-1:]]))
        self.fix((symbols_in(q[1:]) & symbols_in(k[1:])) - symbols_in(summed))

    def expression(self, size: Any) -> sympy.Expr:
        """A maximum or minimum is guarded to stay on the example's side, so that equal extents look equal."""
        if not isinstance(size, torch.SymInt):
            return sympy.Integer(size)
        for symbol in size.node.expr.free_symbols:
            self.size(symbol)
        # A graph that cuts its sequence into blocks often works only for multiples of the block.
        for symbol, block in (part.args for part in size.node.expr.atoms(FloorDiv)):
            if symbol.is_Symbol and block.is_Integer and block >= SPARSE_UNIT and self.size(symbol) % int(block) == 0:
                self.factors[symbol] = math.lcm(self.factors.get(symbol, 1), int(block))

        def chosen(extreme: Any) -> Any:
            compare = sympy.Ge if type(extreme).__name__ == "Max" else sympy.Le
            return reduce(lambda a, b: a if size.node.shape_env.evaluate_expr(compare(a, b)) else b, extreme.args)

        return sympy.expand(size.node.expr.replace(lambda part: type(part).__name__ in ("Max", "Min"), chosen))

    def is_plain(self, size: Any) -> bool:
        """Whether a number is a plain extent in the graph's inputs."""
        if not isinstance(size, torch.SymInt) or not size.node.expr.free_symbols <= self.nodes.keys():
            return False
        for part in sympy.preorder_traversal(size.node.expr):
            name = type(part).__name__
            if part.is_Pow and part.exp.is_Integer and part.exp > 0:
                continue
            if not (part.is_Integer or part.is_Symbol or name in (*_OPERATORS, *_REMAINDERS)):
                return False
            if name in ("FloorDiv", *_REMAINDERS) and not part.args[1].is_positive:
                return False
        return True


def plain_extent(expression: sympy.Expr, names: Mapping[sympy.Symbol, str]) -> Plain:
    """The order of a sum's terms does not depend on what PyTorch calls the symbols."""
    if isinstance(expression, int) or expression.is_Integer:
        return int(expression)
    if expression.is_Symbol:
        return names[expression]
    name, parts = type(expression).__name__, [plain_extent(part, names) for part in expression.args]
    if name in _REMAINDERS:
        return "-", parts[0], ("*", ("floordiv", parts[0], parts[1]), parts[1])
    if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
        name, parts = "Mul", parts[:1] * int(expression.exp)
    if name not in _OPERATORS:
        raise Declined(f"it has a size that is computed with {name}")
    if _OPERATORS[name] != "floordiv":
        parts.sort(key=lambda part: (type(part) is int, repr(part)))
    return reduce(lambda left, right: (_OPERATORS[name], left, right), parts)


def computed(extent: Any, sizes: Mapping[str, Any]) -> Any:
    """A plain extent at these sizes, which are ints, or symbolic again under Inductor."""
    if isinstance(extent, tuple | list):
        return ON_SIZES[extent[0]](computed(extent[1], sizes), computed(extent[2], sizes))
    return sizes[extent] if isinstance(extent, str) else extent
