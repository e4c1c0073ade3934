"""A matched spec as a call of torch.ops.rockgen.spec. Inductor traces it, and on the CPU it runs as it stands."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.utils._sympy.functions import Max, Min

from rockgen.core.dtypes import INDEX_TYPES, DType
from rockgen.core.expr import Expr, load
from rockgen.core.masks import Bound
from rockgen.core.spec import AttentionSpec, Formulas, HiddenKeys, Score
from rockgen.torch import custom_ops
from rockgen.torch.capture import reshapes
from rockgen.torch.capture.sizes import Tie, resolve
from rockgen.torch.fallback import Declined

# Sizes are too small to wrap around.
_ON_SIZES: dict[str, Any] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.maxsi": Max,
    "arith.minsi": Min,
    "arith.extsi": operator.pos,
    "arith.trunci": operator.pos,
}


class SpecCall:
    """The spec's integers may be Ties. Its inputs are `count` tensors, and then the values of `symbols`."""

    def __init__(self, spec: AttentionSpec, count: int, symbols: Sequence[sympy.Symbol]) -> None:
        self._spec, self._symbols = spec, dict(enumerate(symbols, count))
        self._tensors: dict[str, tuple[Any, DType]] = {}  # By keyword: the steps that make it, or a Tie.
        self._numbers: dict[str, Any] = {}
        blocks, hidden = spec.blocks, spec.hidden
        named = {"block_table": spec.block_table, "sinks": spec.sinks, "block_mask": blocks and blocks.given[0]}
        self._tensors |= {name: (view.buffer, view.dtype) for name, view in named.items() if view}
        options = {"scale": spec.scale, "block_size": (blocks.rows, blocks.keys) if blocks else 128}
        if any(isinstance(number, Tie) for number in spec.masks.given.values()) or (
            blocks and Tie in (type(blocks.rows), type(blocks.keys))
        ):
            raise Declined("its window or its blocks grow with the sizes")
        bounds: dict[str, Any] = {name: self._bound(name, bound) for name, bound in spec.masks.bounds.items()}
        formulas = Formulas(
            self._score(spec.score),
            hidden and HiddenKeys(hidden.highest_score, self._score(hidden.score), self._score(hidden.weight_factor)),
            replace(spec.masks, **bounds),
            zeroes_nan_rows=spec.zeroes_nan_rows,
            wraps_pages=spec.wraps_pages,
            inverts_blocks=bool(blocks and blocks.is_inverted),
        )
        self._description = custom_ops.description([*self._tensors, *self._numbers], options, formulas)

    def __call__(self, inputs: Sequence[Any], shape: list[Any], dtype: Any, narrow: Any, rows_first: bool) -> Any:
        """`narrow` is the 16-bit type of both of the graph's products, if they have one."""
        spec, sizes = self._spec, {symbol: inputs[number] for number, symbol in self._symbols.items()}
        device = inputs[spec.queries.buffer["input"]].device

        def tensor(source: Any, element: DType) -> Any:
            found, wanted = resolve(source, sizes), getattr(torch, element.array_name)
            if isinstance(source, Tie):
                return torch.full((), found, dtype=wanted, device=device)
            if "elements" in found:
                return torch.tensor(found["elements"], dtype=wanted, device=device)
            return reshapes.select(inputs[found["input"]], found).to(device, wanted)

        qkv = [tensor(view.buffer, view.dtype) for view in (spec.queries, spec.keys, spec.values)]
        common = narrow or reduce(torch.promote_types, (operand.dtype for operand in qkv), dtype)
        tensors = [*(operand.to(common) for operand in qkv), *(tensor(*item) for item in self._tensors.values())]
        numbers = resolve(list(self._numbers.values()), sizes)
        output = torch.ops.rockgen.spec.default(self._description, tensors, numbers, rows_first)
        return reshapes.place(output, resolve(spec.output.buffer, sizes), shape).to(dtype)

    def _sources(self, views: Sequence[Any]) -> list[tuple[Any, DType]]:
        symbols = (self._symbols.get(view.buffer.get("input")) for view in views)
        return [(view.buffer if s is None else Tie(s), view.dtype) for view, s in zip(views, symbols, strict=True)]

    def _score(self, score: Score | None) -> Score | None:
        return score and Score(*self._named(score.value, score.inputs, "score"))

    def _bound(self, name: str, bound: Bound) -> Bound | None:
        """One that is made of sizes alone is a number of the launch."""
        number = self._of_sizes(bound) if bound.constant is None else bound.constant
        if number is None:
            return Bound(*self._named(bound.value, bound.inputs, name))
        self._numbers[name] = number
        return None

    def _of_sizes(self, bound: Bound) -> Tie | None:
        sources = [source for source, _ in self._sources(bound.inputs)]

        def computed(node: Expr, operands: list[Any]) -> Any:
            if node.dtype not in INDEX_TYPES or any(operand is None for operand in operands):
                return None
            if node.op in _ON_SIZES:
                return _ON_SIZES[node.op](*operands)
            leaf = sources[node.value] if node.op == "input" else node.value
            return leaf.expression if isinstance(leaf, Tie) else sympy.Integer(leaf) if type(leaf) is int else None

        found = bound.value.fold({}, computed)
        return None if found is None else Tie(found)

    def _named(self, expression: Expr, views: Sequence[Any], prefix: str) -> tuple[Expr, tuple[Any, ...]]:
        """With keywords for its inputs. A constant that follows the sizes becomes an input, to keep one kernel."""
        sources = self._sources(views)
        tied = list(dict.fromkeys(node for node in expression.nodes() if isinstance(node.value, Tie)))
        loads = {node: load(number, node.dtype) for number, node in enumerate(tied, len(sources))}
        names = []
        for source in [*sources, *((node.value, node.dtype) for node in tied)]:
            same = (name for name, other in self._tensors.items() if name.startswith(prefix) and other == source)
            names.append(next(same, f"{prefix}_input{len(self._tensors)}"))
            self._tensors[names[-1]] = source
        return expression.replaced(loads), tuple(names)
