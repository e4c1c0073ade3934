"""A graph's reductions, as the nodes that a fused kernel computes along its columns."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from rockgen.core.dtypes import INT32_MAX
from rockgen.core.polynomials import Size
from rockgen.passes.match.graph_ops import REDUCTIONS
from rockgen.passes.match.index import Index, flatten, unflatten
from rockgen.passes.match.nodes import REDUCE_NODE, Node, const, index_value, operation
from rockgen.passes.match.simplify import apply, select
from rockgen.passes.match.tensors import Tensor

_COMBINERS = {"max": "maximum", "min": "minimum", "sum": "add", "product": "mul", "all": "and", "any": "or"}


@dataclass(frozen=True)
class Reduction:
    """Ops of one kind in a row, as a mean over two axes has, count as one."""

    result: Tensor
    source: Tensor
    axes: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> Reduction | None:
        if tensor.producer not in (*REDUCTIONS, "tosa.argmax") or not (inputs := tensor.inputs()):
            return None
        source, axis = inputs[0], tensor.op.attributes["axis"].value
        is_same = source.producer == tensor.producer != "tosa.argmax" and _ignores_nan(source) == _ignores_nan(tensor)
        if is_same and len(list(source.value.uses)) == 1 and (inner := cls.of(source)):
            return cls(tensor, inner.source, tuple(sorted({axis, *inner.axes})))
        return cls(tensor, source, (axis,))

    @property
    def sizes(self) -> list[Size]:
        return [self.source.shape[axis] for axis in self.axes]

    @property
    def count(self) -> Size:
        return prod(self.sizes)

    def source_position(self, position: Index, column: Index) -> Index:
        shape = self.source.shape
        coordinates = unflatten(position, [1 if axis in self.axes else size for axis, size in enumerate(shape)])
        for axis, coordinate in zip(self.axes, unflatten(column, self.sizes), strict=True):
            coordinates[axis] = coordinate
        return flatten(coordinates, shape)

    def node(self, element: Node, column: Index) -> Node:
        """`element` is the source's, in that column."""
        name, type_ = self.result.producer.removeprefix("tosa.reduce_"), self.result.type
        if name != "tosa.argmax":
            return operation(REDUCE_NODE + self._combiner(name), type_, element)
        if element.is_float and self.source.dtype.bits < 32 and element.op != "load":  # Rounding makes ties.
            element = operation("cast", self.source.type, element)
        is_found = apply("equal", "i1", element, operation(REDUCE_NODE + self._combiner("max"), element.type, element))
        if element.is_float and not _ignores_nan(self.result):
            is_found = apply("or", "i1", is_found, apply("not", "i1", apply("equal", "i1", element, element)))
        none = const(INT32_MAX, "i32")
        first = operation(REDUCE_NODE + "minimum", "i32", select(is_found, index_value(column, "i32"), none))
        return apply("cast", type_, select(apply("equal", "i1", first, none), const(0, "i32"), first))

    def _combiner(self, name: str) -> str:
        return f"{name}num" if self.source.dtype.is_float and _ignores_nan(self.result) else _COMBINERS[name]


def _ignores_nan(tensor: Tensor) -> bool:
    return "IGNORE" in str(tensor.op.attributes.get("nan_mode"))
