"""A matched spec as a call of torch.ops.rockgen.spec. Inductor traces it, and on the CPU it runs as it stands."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch

from rockgen.core.dtypes import INDEX_TYPES
from rockgen.core.expr import Expr
from rockgen.core.extents import plain
from rockgen.core.masks import Bound
from rockgen.core.spec import AttentionSpec, Formulas, HiddenKeys, Score
from rockgen.core.views import Layout, Mode, View
from rockgen.torch import custom_ops, descriptions
from rockgen.torch.capture import reshapes
from rockgen.torch.capture.sizes import computed
from rockgen.torch.fallback import Declined

# Sizes are too small to wrap around.
_ON_SIZES = {"arith.addi": "+", "arith.subi": "-", "arith.muli": "*", "arith.maxsi": "max", "arith.minsi": "min"}
_RESIZES = ("arith.extsi", "arith.trunci")


class SpecCall:
    """The spec's buffers are those of spec_reader. `floor` is that of a linear attention's denominator."""

    def __init__(self, spec: AttentionSpec, floor: float, dropout_p: float) -> None:
        self._spec, self._floor, self._drops = spec, floor, dropout_p > 0
        self._numbers: dict[str, Any] = {}  # By keyword, a plain extent.
        blocks, hidden = spec.blocks, spec.hidden
        named = {"block_table": spec.block_table, "sinks": spec.sinks, "block_mask": blocks and _own(blocks.given[0])}
        self._tensors: dict[str, View] = {name: view for name, view in named.items() if view}
        options = {"scale": spec.scale, "block_size": (blocks.rows, blocks.keys) if blocks else 128}
        bounds: dict[str, Any] = {name: self._bound(name, bound) for name, bound in spec.masks.bounds.items()}
        formulas = Formulas(
            self._score(spec.score),
            hidden and HiddenKeys(hidden.highest_score, self._score(hidden.score), self._score(hidden.weight_factor)),
            replace(spec.masks, **bounds),
            zeroes_nan_rows=spec.zeroes_nan_rows,
            wraps_pages=spec.wraps_pages,
            inverts_blocks=bool(blocks and blocks.is_inverted),
        )
        options |= {"dropout_p": dropout_p} if self._drops else {}
        names = [*self._tensors, *["dropout_seed"] * self._drops, *self._numbers]
        self._description = descriptions.description(names, options, formulas)
        views = spec.queries, spec.keys, spec.values, *self._tensors.values()
        self.inputs: list[int] = sorted({view.buffer["input"] for view in views if "input" in view.buffer})

    def __call__(
        self, inputs: Mapping[int, Any], sizes: Mapping[str, Any], result: Mapping[str, Any], narrow: Any
    ) -> Any:
        """`result` has the shape, the order of the axes in memory, the type and the device of what it returns.

        `narrow` is the 16-bit type of both of the graph's products, if they have one.
        """
        spec, device = self._spec, result["device"]

        def tensor(view: View) -> Any:
            source, dtype = view.buffer, getattr(torch, view.dtype.array_name)
            if "elements" in source:
                whole = torch.tensor(source["elements"], dtype=dtype, device=device)
            else:
                whole = inputs[source["input"]] if "input" in source else computed(source["size"], sizes)
            if not isinstance(whole, torch.Tensor):
                whole = torch.full((), whole, dtype=dtype, device=device)
            return reshapes.select(whole, _at(view.layout, sizes)).to(device, dtype)

        qkv = [tensor(view) for view in (spec.queries, spec.keys, spec.values)]
        common = narrow or reduce(torch.promote_types, (operand.dtype for operand in qkv), result["dtype"])
        if common == torch.float64:
            raise Declined("rockgen has no kernels for torch.float64")
        tensors = [*(operand.to(common) for operand in qkv), *map(tensor, self._tensors.values())]
        tensors += [custom_ops.drawn_seed(device)] if self._drops else []
        numbers = [computed(number, sizes) for number in self._numbers.values()]
        layout, order = _at(spec.output.layout, sizes), result["order"]
        placed = reshapes.digit_order(layout)
        rows_first = order == [0, 2, 1, 3] or (order == sorted(order) and placed != sorted(placed))
        if spec.linear_eps is None:
            output = torch.ops.rockgen.spec.default(self._description, tensors, numbers, rows_first)
        else:
            output = self._linear(*tensors)
        shape = [computed(extent, sizes) for extent in result["shape"]]
        return reshapes.in_order(reshapes.place(output, layout, shape).to(result["dtype"]), order)

    def _linear(self, q: Any, k: Any, v: Any) -> Any:
        attend = partial(torch.ops.rockgen.linear_attention.default, q, k, causal=self._spec.masks.causal)
        output = attend(v, eps=self._spec.linear_eps)
        if not self._floor:
            return output
        # With ones for V it gives Z / (Z + floor), and from that follows Z / max(Z, floor).
        share = attend(v.new_ones((*v.shape[:3], 1)), eps=self._floor).float().clamp(max=0.5)
        return output * (share / (1 - share))

    def _score(self, score: Score | None) -> Score | None:
        if score is None:
            return None
        views = [view if number in score.tables else _own(view) for number, view in enumerate(score.inputs)]
        return Score(score.value, self._named(views, "score"))

    def _bound(self, name: str, bound: Bound) -> Bound | None:
        """One that is made of sizes alone is a number of the launch."""
        number = _of_sizes(bound) if bound.constant is None else plain(bound.constant)
        if number is None:
            return Bound(bound.value, self._named(list(map(_own, bound.inputs)), name))
        self._numbers[name] = number
        return None

    def _named(self, views: Sequence[View], prefix: str) -> tuple[Any, ...]:
        """The keywords of an expression's inputs."""
        names = []
        for view in views:
            same = (name for name, other in self._tensors.items() if name.startswith(prefix) and other == view)
            names.append(next(same, f"{prefix}_input{len(self._tensors)}"))
            self._tensors[names[-1]] = view
        return tuple(names)


def _own(view: View) -> View:
    """An input that the op broadcasts need not be expanded."""
    axes = enumerate(view.layout.axes)
    return view.with_axes(*(modes if view.varies_along(axis) else (Mode(1, 0),) for axis, modes in axes))


def _at(layout: Layout, sizes: Mapping[str, Any]) -> Layout:
    def number(extent: Any) -> Any:
        return computed(plain(extent), sizes)

    axes = (tuple(Mode(number(mode.size), number(mode.stride)) for mode in axis) for axis in layout.axes)
    return Layout(tuple(axes), number(layout.offset))


def _of_sizes(bound: Bound) -> Any:
    """A bound as a plain extent, or None if it reads a tensor."""

    def extent(node: Expr, operands: list[Any]) -> Any:
        if node.dtype not in INDEX_TYPES or None in operands:
            return None
        if node.op in _ON_SIZES:
            return _ON_SIZES[node.op], *operands
        if node.op == "input":
            return bound.inputs[node.value].buffer.get("size")
        return operands[0] if node.op in _RESIZES else node.value if node.op == "arith.constant" else None

    return bound.value.fold({}, extent)
