"""An ATen node's arguments as TOSA values, for the rule that translates it."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, Protocol

import torch
from torch.fx import Node

from rockgen.core.dtypes import BY_ARRAY_NAME, F32, F64, FP8_TYPES, I1, KERNEL_TYPES, DType
from rockgen.frontends import tensor_ops as tosa
from rockgen.frontends.tensor_ops import Value, elementwise
from rockgen.torch.capture.graph_nodes import (
    arguments_of,
    name_of,
    value_of,
)
from rockgen.torch.capture.sizes import Symbols


class Translated(Protocol):
    """What a rule may ask of the graph so far."""

    symbols: Symbols
    core: Collection[Node]
    rounded: set[Node]

    def shape(self, node: Node) -> list[Any]: ...

    def value(self, node: Node) -> Value: ...

    def operand(self, given: Any, dtype: DType) -> Value: ...

    def added(self, given: Any, dtype: DType) -> Value: ...


class NoTranslation(Exception):
    pass


def need(condition: Any) -> None:
    if not condition:
        raise NoTranslation


def kernel_dtype(dtype: Any) -> DType:
    found = BY_ARRAY_NAME.get(str(dtype).removeprefix("torch."))
    if found not in KERNEL_TYPES or found in FP8_TYPES:
        raise NoTranslation
    return found


def settled(given: Any) -> Any:
    """A symbolic number that is the same in every call, as a plain one."""
    known = value_of(given)
    kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}.get(type(known))
    return kind(known) if kind and not known.node.expr.free_symbols else known


def converted(value: Value, dtype: DType) -> Value:
    """As PyTorch converts. TOSA would round a float to the nearest integer."""
    if dtype == I1 and value.dtype != I1:
        return elementwise("logical_not", elementwise("equal", value, 0))
    return tosa.cast(truncated(value) if value.type.is_float and not dtype.is_float else value, dtype)


def truncated(value: Value) -> Value:
    return elementwise(
        "select", elementwise("greater", 0, value), elementwise("ceil", value), elementwise("floor", value)
    )


class AtenOp:
    """One node, as its rule sees it."""

    def __init__(self, translation: Translated, node: Node, result: Node) -> None:
        self.translation, self.node, self.name, self.given = translation, node, name_of(node), arguments_of(node)
        self.dtype, self.shape = kernel_dtype(value_of(result).dtype), translation.shape(result)

    def __getitem__(self, name: str) -> Value:
        """An argument in the result's type."""
        return self.translation.operand(self.given[name], self.dtype)

    def at(self, position: int, dtype: DType | None = None) -> Value:
        return self.translation.operand(list(self.given.values())[position], dtype or self.dtype)

    @property
    def input(self) -> Value:
        return self.translation.value(self.node.args[0])

    def widened(self, value: Value) -> Value:
        """An operand of arithmetic whose result is then rounded to the node's type."""
        is_rounded = self.node in self.translation.rounded and self.dtype.is_float
        return tosa.cast(value, wide_dtype(self)) if is_rounded else value

    def axis(self, name: str = "dim") -> int:
        need(self.input.rank)
        return self.given[name] % self.input.rank

    def number(self, name: str) -> Any:
        known = settled(self.given[name])
        need(known is None or isinstance(known, bool | int | float))
        return known

    def extent(self, size: Any) -> Any:
        size = settled(size)
        need(isinstance(size, int) or self.translation.symbols.is_plain(size))
        return self.translation.symbols.expression(size)

    def start(self, name: str) -> Any:
        """Of a slice. The comparisons become guards."""
        start, whole = settled(self.given[name]) or 0, value_of(self.node.args[0]).shape[self.axis()]
        self.extent(start)
        return self.extent(start if start >= 0 else start + whole if start + whole >= 0 else 0)


def wide_dtype(op: AtenOp) -> DType:
    """PyTorch does not round a number to a 16-bit type before it multiplies by it."""
    return F32 if op.dtype.is_float and op.dtype != F64 else op.dtype
