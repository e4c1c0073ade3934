"""A cut of an ATen graph as TOSA, with its symbolic sizes and its true integer widths.

A node that has no exact translation becomes an argument, which PyTorch computes.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rockgen.core.conditions import FEWEST_ROWS
from rockgen.core.dtypes import F32, I1, I64, DType
from rockgen.frontends import tensor_ops as tosa
from rockgen.frontends.tensor_ops import Value, elementwise
from rockgen.torch.capture.aten_op import (
    AtenOp,
    NoTranslation,
    converted,
    kernel_dtype,
    need,
    settled,
)
from rockgen.torch.capture.aten_rules import RULES, TRANSCENDENTAL, unrolled
from rockgen.torch.capture.graph_nodes import (
    STORED,
    Kind,
    data_inputs,
    example,
    is_tensor,
    kind_of,
    name_of,
    short_axis,
    value_of,
)
from rockgen.torch.capture.sizes import Symbols, symbols_in
from rockgen.torch.capture.tosa_function import SymbolicFunction
from rockgen.torch.fallback import Declined

MAX_CONSTANT_ELEMENTS = 1 << 16
_HIDING = -(2.0**25)
# A kernel computes these to within rounding, which an op that jumps can turn into a whole step.
_INEXACT = (*TRANSCENDENTAL, "div", "pow", "sqrt", "exp2", "log2", "log1p", "silu", "elu", "softplus")
_JUMPING = ("floor", "ceil", "trunc", "eq", "ne", "lt", "le", "gt", "ge")


class Translation:
    """`members` are in the graph's order, and end with the result. Those in `core` must all have a translation."""

    def __init__(self, members: Sequence[Node], core: Collection[Node], symbols: Symbols) -> None:
        self.symbols, self.core = symbols, core
        self._values: dict[Node, Value] = {}
        self._sources: dict[Value, Node] = {}
        self._elements: dict[Node, Any] = {}
        self._inexact: set[Node] = set()
        # What an op that jumps reads. Here a 16-bit sum or product must be rounded, though a kernel's floats are f32.
        self.rounded: set[Node] = set()
        for node in reversed(list(filter(is_tensor, members))):
            if node not in core and (node in self.rounded or jumps(node)):
                self.rounded.update(data_inputs(node))
        for node in filter(is_tensor, members):
            try:
                need(node not in core or not _needs_f64(node, core))
                self._values[node] = self._translated(node, node in core)
            except NoTranslation:
                if node in core:
                    raise Declined(f"no kernel computes its `{name_of(node)}` of {value_of(node).dtype}") from None
                if (value := self._precomputed(node, members)) is not None:
                    self._values[node] = value
            if node in self._values and node not in core:
                self._sources.setdefault(self._values[node].root, node)
        self.function = SymbolicFunction(self._values[members[-1]], symbols)
        numbers = self.function.numbers
        # By a value's number, the node whose tensor has the same elements in the same order.
        self.nodes = {numbers[value]: node for value, node in reversed(self._sources.items()) if value in numbers}

    def shape(self, node: Node) -> list[Any]:
        return list(map(self.symbols.expression, value_of(node).shape))

    def value(self, node: Node) -> Value:
        """Of a tensor, or of a number that PyTorch computes."""
        if node not in self._values:
            known = value_of(node)
            if is_tensor(node):
                value = tosa.argument(self.shape(node), kernel_dtype(known.dtype))
            else:
                value = tosa.argument([], {torch.SymFloat: F32, torch.SymBool: I1}.get(type(known), I64))
            self._values[node], self._sources[value] = value, node
        return self._values[node]

    def operand(self, given: Any, dtype: DType) -> Value:
        """A tensor or a number, in this type."""
        known = settled(given)
        if isinstance(known, bool | int | float):
            limit = 1 << dtype.bits - 1
            need(dtype.is_float or dtype == I1 or (math.isfinite(known) and -limit <= known < limit))
            return tosa.constant(known, dtype)
        if self.symbols.is_plain(known):
            return converted(tosa.reshape(tosa.size(known.node.expr), []), dtype)
        need(isinstance(given, Node))
        return converted(self.value(given), dtype)

    def added(self, given: Any, dtype: DType) -> Value:
        """A term or a factor of the scores. A stored mask's values are spelled out as selects, to skip tiles by.

        The selects change no value, so the tensor may come to hold anything.
        """
        value, node = self.operand(given, dtype), given
        if value.rank < 2 or not dtype.is_float or example(value_of(node).shape[-2]) < FEWEST_ROWS:
            return value
        while kind_of(node) in (Kind.VIEW, Kind.CAST):
            node = node.args[0]
        spelled = value
        for number in node.meta.get(STORED, ()):
            if number >= 0 or number <= _HIDING or dtype.bits == 16:
                spelled = elementwise("select", elementwise("equal", value, number), number, spelled)
        return spelled

    def _translated(self, node: Node, is_core: bool) -> Value:
        name, inputs = name_of(node), data_inputs(node)
        need(name in RULES and not statically_known_true(value_of(node).numel() == 0))
        need(is_core or name not in ("cumsum", "native_dropout"))
        if not is_core and kind_of(node) not in (Kind.VIEW, Kind.GATHER, Kind.FACTORY):
            # A kernel's floats are f32, so it cannot stand in for a mask's f64 arithmetic.
            tensors = [item for item in (node, *inputs) if is_tensor(item) and name != "where"]
            need(all(value_of(item).dtype != torch.float64 or self._is_number(item) for item in tensors))
        is_rounded = any(item in self._inexact for item in inputs) or is_inexact(node)
        need(is_core or not (is_rounded and jumps(node)))
        op = AtenOp(self, node.args[0] if node.target is operator.getitem else node, node)
        axis = None if is_core else short_axis(node)
        found = RULES[name](op) if axis is None else unrolled(op, axis)
        value = tosa.expand(converted(found, op.dtype), op.shape)
        if is_rounded and op.dtype.is_float:
            self._inexact.add(node)
        return tosa.reshape(value, op.shape)

    def _is_number(self, node: Node) -> bool:
        return kind_of(node) is Kind.FACTORY and value_of(node).dim() == 0

    def _precomputed(self, node: Node, members: Sequence[Node]) -> Value | None:
        """A small tensor that depends on no input, such as the cumulative sum of a range."""
        try:
            dtype = kernel_dtype(value_of(node).dtype)
            with unset_fake_temporarily():
                elements = self._computed(node, set(members))
                elements = elements.double() if dtype.is_float else elements
                return tosa.constant(elements.numpy(), dtype)
        except NoTranslation:
            return None

    def _computed(self, node: Node, members: set[Node]) -> Any:
        known = settled(node)
        if isinstance(known, bool | int | float):
            return known
        if node not in self._elements:
            need(node in members and is_tensor(node) and not symbols_in(node))
            need(0 < known.numel() <= MAX_CONSTANT_ELEMENTS)
            if name_of(node) == "lift_fresh_copy":
                found = operator.attrgetter(node.args[0].target)(node.graph.owning_module)
                need(type(found) is torch.Tensor and not found.is_meta)
            else:
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda item: self._computed(item, members))
                found = node.target(*args, **{name: item for name, item in kwargs.items() if name != "device"})
            self._elements[node] = found.cpu()
        return self._elements[node]


def is_inexact(node: Node) -> bool:
    return name_of(node) in _INEXACT and not _halves(node)


def jumps(node: Node) -> bool:
    return name_of(node) in _JUMPING or not value_of(node).is_floating_point()


def _needs_f64(node: Node, core: Collection[Node]) -> bool:
    """Whether it brings to f64 scores a value beside which f32 may lose them."""
    if value_of(node).dtype != torch.float64 or name_of(node) not in ("add", "sub", "rsub", "where", "masked_fill"):
        return False
    given = [
        settled(item) for item in node.args if item not in core and getattr(value_of(item), "dtype", 0) != torch.bool
    ]
    return not all(isinstance(item, int | float) and (abs(item) <= 16 or item == -math.inf) for item in given)


def _halves(node: Node) -> bool:
    """Whether a division is exact: of integers, or by a power of two."""
    divisor = settled(node.args[1]) if name_of(node) == "div" else None
    is_power = isinstance(divisor, int | float) and abs(math.frexp(divisor)[0]) == 0.5
    return name_of(node) == "div" and (is_power or not value_of(node).is_floating_point())
