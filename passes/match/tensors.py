"""The static tensors of a graph, and the contents of its constants."""

from __future__ import annotations

import re
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from torch_mlir import ir

from rockgen.core.dtypes import BF16, DTYPES, FLOAT_TYPES, FP8_TYPES, KERNEL_TYPES

KERNEL_FLOATS = tuple(dtype.name for dtype in FLOAT_TYPES)
_COMPUTED = {dtype.name for dtype in KERNEL_TYPES if dtype not in FP8_TYPES}
_CONTENT_ATTRIBUTE = {"tosa.const": "values", "tosa.const_shape": "values", "arith.constant": "value"}


class Tensor:
    """A value of the graph. Each value has one Tensor, so they compare by identity."""

    def __init__(self, value: ir.Value, graph: Graph) -> None:
        self.value, self.graph = value, graph
        self.shape: tuple[int, ...] = tuple(value.type.shape)
        self.size = prod(self.shape)
        self.type = str(value.type.element_type)
        self.dtype = DTYPES[self.type]
        self.op: Any = value.owner.operation if isinstance(value, ir.OpResult) else None
        self.producer: str = self.op.name if self.op is not None else ""

    def inputs(self, count: int | None = None) -> list[Tensor] | None:
        """The producer's first operands, or None if one is no static tensor of a type that we compute with."""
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
            if self.type != "bf16":
                return np.array(attribute).reshape(-1)
        return self._printed_content()

    def _printed_content(self) -> np.ndarray | None:
        """The bindings give no access to resources or to bf16 elements, so these are read from the op's text."""
        copy = self.op.clone(ip=False)
        text = copy.operation.get_asm(print_generic_op_form=True)
        is_resource = "dense_resource<" in text
        if blob := re.search(r'"0x([0-9A-Fa-f]*)"', text):
            data = bytes.fromhex(blob[1])[4 if is_resource else 0 :]  # A resource starts with its alignment.
            if len(data) != self.size * self.dtype.size:
                return None
            stored = np.frombuffer(data, self.dtype.numpy)
            return stored.astype(np.float32) if self.type == "bf16" else stored
        if listed := re.search(r"dense<(\[.*\])>", text):
            words = re.findall(r"[^\[\], ]+", listed[1])
            values = [_from_bf16_bits(np.array(int(word, 16))) if "x" in word else float(word) for word in words]
            return round_to_bf16(np.array(values))
        return None


def _from_bf16_bits(bits: np.ndarray) -> np.ndarray:
    return np.asarray(bits.astype(np.uint32) << 16).view(np.float32)


def round_to_bf16(values: np.ndarray) -> np.ndarray:
    return np.asarray(values, np.float32).astype(BF16.numpy).astype(np.float32)


class Graph:
    """Hands out the Tensor of each value."""

    def __init__(self) -> None:
        self._tensors: dict[ir.Value, Tensor | None] = {}

    def tensor(self, value: ir.Value) -> Tensor | None:
        if value not in self._tensors:
            self._tensors[value] = Tensor(value, self) if _is_usable(value.type) else None
        return self._tensors[value]


def _is_usable(type_: ir.Type) -> bool:
    if not isinstance(type_, ir.RankedTensorType) or type_.encoding is not None:
        return False
    return str(type_.element_type) in _COMPUTED and all(size > 0 for size in type_.shape)
