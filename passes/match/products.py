"""Matrix products, and the buffers behind their operands."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import prod

from rockgen.core.polynomials import Size, magnitude
from rockgen.passes.match.evaluate import MAX_NESTING, Evaluator, elementwise_inputs
from rockgen.passes.match.graph_ops import Element, along_axis, broadcast_position
from rockgen.passes.match.index import Axis, Index, flatten, unflatten
from rockgen.passes.match.nodes import Node
from rockgen.passes.match.pages import Pages
from rockgen.passes.match.tensors import KERNEL_FLOATS, Tensor

MATMULS = ("tosa.matmul", "tosa.matmul_t")
PRODUCTS = (*MATMULS, "tosa.reduce_sum")


@dataclass(frozen=True)
class Product:
    """A matmul, or a sum over one axis of an elementwise product."""

    result: Tensor
    operands: tuple[Tensor, Tensor]
    length: Size
    summed: Tensor | None = None
    zero_points: tuple[int, ...] = (0, 0)

    @classmethod
    def of(cls, tensor: Tensor) -> Product | None:
        if tensor.producer == "tosa.reduce_sum" and (inputs := tensor.inputs()):
            summed = inputs[0]
            while summed.producer == "tosa.cast" and (inner := summed.inputs()) and inner[0].dtype.is_float:
                summed = inner[0]
            factors = elementwise_inputs(summed) if summed.producer == "tosa.mul" else None
            if factors and tensor.dtype.is_float and all(len(factor.shape) == len(tensor.shape) for factor in factors):
                return cls(tensor, (factors[0], factors[1]), summed.size // tensor.size, summed)
        elif tensor.producer in MATMULS and (inputs := tensor.inputs()) and len(tensor.shape) == 3:
            left, right, *rest = inputs
            zero_points = tuple(int(item.content[0]) for item in rest if item.content is not None)
            if len(zero_points) == 2 and (left.type == right.type == "i8" or tensor.has_zero_operands(2)):
                return cls(tensor, (left, right), left.shape[2], zero_points=zero_points)
        return None

    def elements(self, position: Index, along: Index) -> list[Element]:
        """The two factors of one term of the sum at `position`."""
        left, right = self.operands
        if self.summed is not None:
            inner = along_axis(self.result, self.summed, position, along)
            return [(operand, broadcast_position(operand, self.summed, inner)) for operand in self.operands]
        batch, row, column = unflatten(position, self.result.shape)
        second = [batch, column, along] if self.result.producer == "tosa.matmul_t" else [batch, along, column]
        return [(left, flatten([batch, row, along], left.shape)), (right, flatten(second, right.shape))]

    def result_axes(self, weights: int) -> tuple[Index, list[Axis]]:
        """The result's position in terms of three axes: those shared, those of operand `weights`, and the other's."""
        shape = self.result.shape
        if self.summed is None:
            roles = [0, 1 + weights, 2 - weights]
        else:
            sizes = zip(self.operands[weights].shape, self.operands[1 - weights].shape, strict=True)
            roles = [0 if own == other else 1 if other == 1 else 2 for own, other in sizes]
        axes = []
        coordinates: dict[int, Index] = {}
        for role, name in enumerate(("outer", "inner", "column")):
            members = [number for number, found in enumerate(roles) if found == role]
            axes.append(Axis(name, prod(shape[number] for number in members)))
            coordinates.update(zip(members, unflatten(axes[-1].index, [shape[n] for n in members]), strict=True))
        return flatten([coordinates[number] for number in range(len(shape))], shape), axes


@dataclass(frozen=True)
class Operand:
    """An element of Q, K or V: `tensor` at `position`, times `factors`."""

    tensor: Tensor
    position: Index
    factors: tuple[Node, ...] = ()
    pages: Pages | None = None
    zero_point: int = 0
    # The tensors on the way, whose shapes tell batch from heads.
    trail: list[Element] = field(default_factory=list, compare=False)

    @property
    def address(self) -> Index:
        """Varies wherever the element does, even through a block table."""
        return self.position + (self.pages.entry.index * self.tensor.size if self.pages else 0)


def trace_operand(
    evaluate: Evaluator, element: Element, fixed: frozenset[Axis] | None = None, *, paged: bool = False
) -> Operand | None:
    """The earliest buffer that a kernel can read in place of `element`.

    It looks through views, casts that lose nothing, and factors that are the same along the `fixed` axes. With None
    it takes no factor. If `paged`, it also looks through one block table.
    """
    allowed = ("i8",) if element[0].type == "i8" else KERNEL_FLOATS
    best, pages, trail, passed = None, None, [], set()
    factors: tuple[Node, ...] = ()
    step: Element | None = element
    while step is not None and step[1].nesting <= MAX_NESTING:
        tensor, position = step
        trail.append(step)
        passed.add(tensor.type)
        if tensor.type in allowed and position.is_strided and passed <= {tensor.type, "f32", "f64"}:
            best = Operand(tensor, position, factors, pages, trail=trail)
        if tensor.producer == "tosa.cast":
            inputs = tensor.inputs()
            is_float = inputs and inputs[0].dtype.is_float and tensor.dtype.is_float
            step = (inputs[0], position) if inputs and is_float else None
        elif tensor.producer in ("tosa.mul", "tosa.add"):
            step, found = _without_factor(evaluate, tensor, position, fixed if tensor.dtype.is_float else None)
            factors += found
        elif (step := evaluate.source_of(tensor, position)) is None and paged and pages is None:
            step, pages = evaluate.paged_source_of(tensor, position)
            fixed = fixed | {pages.pool} if fixed and pages else fixed
    return best


def _without_factor(
    evaluate: Evaluator, tensor: Tensor, position: Index, fixed: frozenset[Axis] | None
) -> tuple[Element | None, tuple[Node, ...]]:
    inputs = elementwise_inputs(tensor) or []
    if any(operand.type != tensor.type for operand in inputs):
        return None, ()
    elements = [(operand, broadcast_position(operand, tensor, position)) for operand in inputs]
    # The likelier factor goes first, which spares evaluating the data.
    elements.sort(key=lambda element: (not element[0].is_constant, magnitude(element[0].size)))
    is_product = tensor.producer == "tosa.mul"
    for number, element in enumerate(elements):
        factor = evaluate(*element)
        if factor.constant == int(is_product):
            return elements[1 - number], ()
        if (
            is_product
            and fixed is not None
            and not factor.axes & fixed
            and factor.is_strided
            and not factor.is_computed
        ):
            return elements[1 - number], (factor,)
    return None, ()
