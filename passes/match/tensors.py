"""The tensors of a graph, their sizes, and the contents of its constants."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from torch_mlir import ir

from rockgen.core.dtypes import BF16, DTYPES, FLOAT_TYPES, FP8_TYPES, KERNEL_TYPES
from rockgen.core.extents import Extent, evaluate, is_plain
from rockgen.core.polynomials import Size, Terms, as_facts, as_size, highest
from rockgen.dialect import signature
from rockgen.dialect.attributes import InvalidOp

KERNEL_FLOATS = tuple(dtype.name for dtype in FLOAT_TYPES)
_PRINTED = (BF16, *FP8_TYPES)
_CONTENT_ATTRIBUTE = {"tosa.const": "values", "tosa.const_shape": "values", "arith.constant": "value"}


class Tensor:
    """A value of the graph. Each value has one Tensor, so they compare by identity."""

    def __init__(self, value: ir.Value, shape: tuple[Size, ...], graph: Graph) -> None:
        self.value, self.shape, self.graph = value, shape, graph
        self.size = prod(self.shape)
        self.type = str(value.type.element_type)
        self.dtype = DTYPES[self.type]
        self.op: Any = value.owner.operation if isinstance(value, ir.OpResult) else None
        self.producer: str = self.op.name if self.op is not None else ""

    def inputs(self, count: int | None = None) -> list[Tensor] | None:
        """The producer's first operands, or None if one has no known shape, or no type that we compute with."""
        found = [self.graph.tensor(value) for value in list(self.op.operands)[:count]]
        tensors = [tensor for tensor in found if tensor is not None]
        return tensors if len(tensors) == len(found) else None

    def has_zero_operands(self, first: int) -> bool:
        """Whether the operands from `first` on, which are zero points and shifts, are constant zeros."""
        tensors = [self.graph.tensor(value) for value in list(self.op.operands)[first:]]
        return all(tensor is not None and tensor.content is not None and not tensor.content.any() for tensor in tensors)

    def shape_operand(self, number: int) -> list[int] | None:
        value = self.op.operands[number]
        if isinstance(value, ir.OpResult) and value.owner.operation.name == "tosa.const_shape":
            return list(value.owner.attributes["values"])
        return None

    @property
    def starts(self) -> Sequence[Size] | None:
        """Of a tosa.slice."""
        return self.graph.sizes(self.op, "rock.start") if "rock.start" in self.op.attributes else self.shape_operand(1)

    @property
    def steps(self) -> Sequence[int]:
        """Likewise."""
        return (
            (self.graph.sizes(self.op, "rock.steps") or ())
            if "rock.steps" in self.op.attributes
            else [1] * len(self.shape)
        )

    def margins(self, source: Tensor) -> list[Size]:
        """What a tosa.slice leaves out, before and after it along each axis."""
        starts = self.starts or []
        sides = zip(starts, self.steps, self.shape, source.shape, strict=False)
        return [*starts, *(whole - start - (size - 1) * step - 1 for start, step, size, whole in sides)]

    @property
    def is_constant(self) -> bool:
        return self.producer in _CONTENT_ATTRIBUTE

    @cached_property
    def content(self) -> np.ndarray | None:
        """A constant's flat elements, or one element for a splat. Set for a small tensor that was precomputed."""
        if not self.is_constant:
            return None
        attribute = self.op.attributes[_CONTENT_ATTRIBUTE[self.producer]]
        if isinstance(attribute, ir.DenseElementsAttr):
            if attribute.is_splat:
                return np.array([attribute.get_splat_value().value])
            if self.dtype not in _PRINTED:
                return np.array(attribute).reshape(-1)
        return self._printed_content()

    def _printed_content(self) -> np.ndarray | None:
        """The bindings give no access to resources, bf16 or fp8, so these are read from the op's text."""
        copy = self.op.clone(ip=False)
        text = copy.operation.get_asm(print_generic_op_form=True)
        is_resource = "dense_resource<" in text
        if blob := re.search(r'"0x([0-9A-Fa-f]*)"', text):
            data = bytes.fromhex(blob[1])[4 if is_resource else 0 :]  # A resource starts with its alignment.
            if len(data) != self.size * self.dtype.size:
                return None
            stored = np.frombuffer(data, self.dtype.numpy)
            return stored.astype(np.float32) if self.dtype in _PRINTED else stored
        if listed := re.search(r"dense<(\[.*\])>", text):
            words = re.findall(r"[^\[\], ]+", listed[1])
            bits, own = f"u{self.dtype.size}", self.dtype.numpy
            values = [np.array(int(word, 16), bits).view(own) if "x" in word else word for word in words]
            return np.array(list(map(float, values)), np.float32).astype(own).astype(np.float32)
        return None


def round_to_bf16(values: np.ndarray) -> np.ndarray:
    return np.asarray(values, np.float32).astype(BF16.numpy).astype(np.float32)


class Graph:
    """Hands out the Tensor of each value."""

    def __init__(self, block: ir.Block | None = None, with_fp8: bool = False) -> None:
        """With a block, its dynamic tensors count too. That its shapes and slices are valid tells of their sizes."""
        self._types = {dtype.name for dtype in KERNEL_TYPES if with_fp8 or dtype not in FP8_TYPES}
        self._tensors: dict[ir.Value, Tensor | None] = {}
        self._facts: tuple[Terms, ...] = ()
        self._symbols: dict[str, Extent] = {}
        if block is not None and block.owner.operation.name == "func.func":
            with suppress(InvalidOp):
                self._symbols = signature.symbols(block.owner.operation)
        if block is not None and self._symbols:
            self._facts = as_facts(size for op in block.operations for size in self._not_negative(op))
            self._tensors.clear()

    def _not_negative(self, op: Any) -> Iterator[Size]:
        for tensor in filter(None, map(self.tensor, op.results)):
            yield from tensor.shape
            if tensor.producer == "tosa.slice" and (inputs := tensor.inputs(1)):
                yield from tensor.margins(inputs[0])

    def size(self, expression: Any) -> Size | None:
        """Of a plain extent, if it is one."""
        if not is_plain(expression, self._symbols):
            return None
        try:
            return as_size(evaluate(expression, self._symbols), self._facts)
        except ZeroDivisionError:
            return None

    def sizes(self, op: Any, attribute: str) -> tuple[Size, ...] | None:
        return self._listed(signature.plain(op.attributes[attribute]))

    def _listed(self, expressions: Any) -> tuple[Size, ...] | None:
        found = tuple(map(self.size, expressions)) if isinstance(expressions, tuple) else (None,)
        return None if None in found else found

    def _shape(self, value: ir.Value) -> tuple[Size, ...] | None:
        if value.type.has_static_shape:
            return tuple(value.type.shape)
        if "strides" in signature.description(value):
            return None
        shape = self._listed(signature.declared_shape(value))
        if shape is None or len(shape) != value.type.rank:
            return None
        return shape if all(own < 0 or own == size for own, size in zip(value.type.shape, shape, strict=True)) else None

    def tensor(self, value: ir.Value) -> Tensor | None:
        if value not in self._tensors:
            shape = self._shape(value) if _is_usable(value.type, self._types) else None
            is_usable = shape is not None and all(highest(size) > 0 for size in shape)
            self._tensors[value] = Tensor(value, shape or (), self) if is_usable else None
        return self._tensors[value]


def _is_usable(type_: ir.Type, element_types: set[str]) -> bool:
    if not isinstance(type_, ir.RankedTensorType) or type_.encoding is not None:
        return False
    return str(type_.element_type) in element_types
