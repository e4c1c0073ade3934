"""Recognises normalised linear attention, in whatever order the graph takes its sums.

An element is multiplied out into one sum of products, which must be

    sum over j and d of  phi(q[i, d]) * phi(k[j, d]) * v[j, e] / (Z + eps)

where Z is the same sum without V, and both sums run over all j or over j <= i.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import count, islice
from typing import Any

from torch_mlir import ir

from rockgen.core.extents import MAX_EXTENT
from rockgen.core.polynomials import Undecided, common_divisor, lowest
from rockgen.core.spec import MAX_LINEAR_HEAD_DIM
from rockgen.passes.match.axes import Frame, Readings, Space
from rockgen.passes.match.evaluate import ELEMENTWISE, MAX_NESTING, Evaluator, elementwise_inputs
from rockgen.passes.match.feature_maps import feature_argument
from rockgen.passes.match.folding import Folded, Scores, fold_masks
from rockgen.passes.match.graph_ops import (
    VIEWS,
    Element,
    along_axis,
    broadcast_position,
    dead_ops,
    position_in_user,
)
from rockgen.passes.match.index import Axis, Index, is_static
from rockgen.passes.match.mask_conditions import fillings
from rockgen.passes.match.matcher import Strided, layout_along, placed, split_by_use
from rockgen.passes.match.nodes import Node, const, operation
from rockgen.passes.match.products import PRODUCTS, Operand, Product, trace_operand
from rockgen.passes.match.simplify import apply, negation, select, substitute
from rockgen.passes.match.tensors import KERNEL_FLOATS, Graph, Tensor

# These bound the work on graphs that are something else.
_MAX_STEPS = 200
_MAX_NEIGHBOURS = 40


@dataclass(frozen=True)
class LinearAttention:
    anchor: Tensor  # The first tensor that holds the result.
    operands: list[Strided]
    output: Strided
    causal: bool
    eps: float
    floor: float  # Of Z, where the graph divides by max(Z, floor).


@dataclass(frozen=True)
class _Sum:
    """The product of all its factors, summed over `axes`."""

    axes: tuple[Axis, ...] = ()
    features: tuple[tuple[Node, Element], ...] = ()  # Each feature map's argument, and its result.
    masks: tuple[Node, ...] = ()
    divisors: tuple[Element, ...] = ()
    others: tuple[Element, ...] = ()
    number: float = 1.0

    def __mul__(self, other: _Sum) -> _Sum:
        lists = (own + getattr(other, name) for name, own in vars(self).items() if name != "number")
        return replace(_Sum(*lists), number=self.number * other.number)


@dataclass(frozen=True)
class _Weights:
    """A sum over two feature maps, with its parts named."""

    queries: tuple[Node, Element]
    keys: tuple[Node, Element]
    depth: Axis
    key: Axis
    kept: Node

    @classmethod
    def of(cls, found: _Sum) -> _Weights | None:
        if len(found.features) != 2 or len(found.axes) != 2:
            return None
        queries, keys = sorted(found.features, key=lambda feature: len(feature[0].axes & {*found.axes}))
        depth, key = sorted(found.axes, key=lambda axis: axis not in queries[0].axes)
        if depth not in queries[0].axes or key in queries[0].axes or not {depth, key} <= keys[0].axes:
            return None
        return cls(queries, keys, depth, key, reduce(partial(apply, "and", "i1"), found.masks, const(True, "i1")))


def linear_attentions(block: ir.Block) -> Iterator[LinearAttention]:
    """In the block's order. The caller may replace each before it asks for the next."""
    products = _products_of_features(block)
    if products:
        matcher, graph = _Matcher(set(dead_ops(block))), Graph(block)
        for op in products:
            tensor = graph.tensor(op.result)
            if (product := tensor and Product.of(tensor)) and (found := matcher.match(product)):
                yield found


def _products_of_features(block: ir.Block) -> list[Any]:
    """Those that follow an exponential to which something is added, or which a select picks, as in elu."""
    exponentials: set[ir.Value] = set()
    features: set[ir.Value] = set()
    found = []
    for op in (view.operation for view in block.operations):
        name = op.name
        if name == "tosa.exp":
            exponentials.add(op.result)
        elif name in ELEMENTWISE or name in VIEWS or name in PRODUCTS:
            follows = not exponentials.isdisjoint(op.operands)
            if not features.isdisjoint(op.operands) or (follows and name in ("tosa.add", "tosa.sub", "tosa.select")):
                features.add(op.result)
                found += [op] if name in PRODUCTS else []
            elif follows and name in ("tosa.cast", "tosa.mul"):
                exponentials.add(op.result)
    return found


@dataclass
class _Matcher:
    dead: set[Any]
    evaluate: Evaluator = field(default_factory=Evaluator)
    names: Iterator[int] = field(default_factory=count)
    steps: int = 0

    def match(self, product: Product) -> LinearAttention | None:
        """The attention whose columns this product makes."""
        for side in (0, 1):
            position, axes = product.result_axes(side)
            with suppress(Undecided):
                for element in islice(self._followers((product.result, position)), _MAX_NEIGHBOURS):
                    if element[0].producer in (*PRODUCTS, "tosa.mul") and (found := self._read(element, axes)):
                        return found
        return None

    def _followers(self, element: Element, through: tuple[str, ...] = ("tosa.cast", "tosa.mul")) -> Iterator[Element]:
        """The element, and what it becomes along its tensor's only use."""
        while True:
            yield element
            tensor, position = element
            users = {use.owner.operation for use in tensor.value.uses} - self.dead
            op = users.pop() if len(users) == 1 else None
            user = op and len(op.results) == 1 and op.block == tensor.op.block and tensor.graph.tensor(op.result)
            if not user or user.size != tensor.size or user.type not in KERNEL_FLOATS:
                return
            moved = position if user.producer in through else position_in_user(user, tensor, position)
            if moved is None or not moved.is_strided:
                return
            element = user, moved

    def _read(self, element: Element, axes: list[Axis]) -> LinearAttention | None:
        above = self._multiplied_out(element)
        weights = _Weights.of(above)
        if weights is None or len(above.divisors) != 1 or len(above.others) != 1:
            return None
        total, eps, floor = self._without_guard(above.divisors[0])
        below = self._multiplied_out(total)
        summed = _Weights.of(below)
        if summed is None or below.divisors or below.others or not 0 < below.number == above.number < math.inf:
            return None
        renamed = {summed.depth: weights.depth, summed.key: weights.key}
        indices = {old: new.index for old, new in renamed.items()}
        if total[1].axes & {*above.axes} or any(old.extent != new.extent for old, new in renamed.items()):
            return None
        if [substitute(x, indices) for x, _ in (summed.queries, summed.keys)] != [weights.queries[0], weights.keys[0]]:
            return None
        traced = [self._argument(*weights.queries), self._argument(*weights.keys)]
        operands = [operand for operand in (*traced, trace_operand(self.evaluate, above.others[0])) if operand]
        outer, inner, column = axes
        if len(operands) != 3 or not is_static([weights.depth, column]) or weights.depth.extent > MAX_LINEAR_HEAD_DIM:
            return None
        masks = [weights.kept, substitute(summed.kept, indices)]
        *_, output = self._followers(element, ("tosa.cast",))
        readings = Readings([outer, inner, weights.key, weights.depth], operands, masks[0], None, Index())
        for frame in (usual := readings.usual(), *readings.with_other_rows(usual)):
            causal = {_is_causal(substitute(mask, frame.indices()), frame.space) for mask in masks}
            layouts = _layouts(operands, frame, weights.depth, column)
            result = placed(output, frame, [*frame.space.rows, column])
            if layouts and result and causal in ({True}, {False}) and lowest(result[0].size) <= MAX_EXTENT:
                guards = eps / below.number, floor / below.number
                return LinearAttention(element[0], layouts, result, causal == {True}, *guards)
        return None

    def _multiplied_out(self, element: Element) -> _Sum:
        self.steps = 0
        return self._sum_of(element)

    def _sum_of(self, element: Element) -> _Sum:
        """What holds neither a feature map nor a division stays whole, however the graph makes it."""
        self.steps += 1
        tensor, position = element
        whole = _Sum(others=(element,))
        if self.steps > _MAX_STEPS or position.nesting > MAX_NESTING or not tensor.dtype.is_float:
            return whole
        node = self.evaluate(*element)
        if node.constant is not None:
            return _Sum(number=node.constant)
        for kept, inner, filler in fillings(node):
            if filler == 0 and inner.constant is not None:
                return _Sum(masks=(kept,), number=inner.constant)
        if (argument := feature_argument(node)) is not None:
            return _Sum(features=((argument, element),))
        parts, found = self._factors(element)
        found = reduce(_Sum.__mul__, map(self._sum_of, parts), found)
        return found if found.features or found.divisors else whole

    def _factors(self, element: Element) -> tuple[list[Element], _Sum]:
        """The elements that its op multiplies, and what else the op does."""
        tensor, position = element
        inputs = self._inputs(element)
        if tensor.producer in ("tosa.mul", "tosa.cast") or self.evaluate.source_of(*element):
            return inputs, _Sum()
        if tensor.producer == "tosa.reciprocal":
            return [], _Sum(divisors=tuple(inputs))
        if tensor.producer == "tosa.select" and inputs:
            test = self.evaluate(*inputs[0])
            for kept, inner, other in ((test, inputs[1], inputs[2]), (negation(test), inputs[2], inputs[1])):
                if self.evaluate(*other).constant == 0:
                    return [inner], _Sum(masks=(kept,))
        if tensor.producer == "tosa.reduce_sum" and (summed := tensor.inputs()):
            axis = Axis(f"summed {next(self.names)}", summed[0].size // tensor.size)
            return [(summed[0], along_axis(tensor, summed[0], position, axis.index))], _Sum((axis,))
        if product := Product.of(tensor):
            axis = Axis(f"summed {next(self.names)}", product.length)
            return product.elements(position, axis.index), _Sum((axis,) * (axis.extent != 1))
        return [], _Sum()

    def _inputs(self, element: Element) -> list[Element]:
        """Of a view or an elementwise op."""
        tensor, position = element
        if source := self.evaluate.source_of(*element):
            return [source]
        return [(item, broadcast_position(item, tensor, position)) for item in elementwise_inputs(tensor) or ()]

    def _neighbours(self, element: Element) -> Iterator[Element]:
        """The element and those that it is computed from, nearest first."""
        queue, seen = deque([element]), {element}
        while queue and len(seen) < _MAX_STEPS:
            yield queue[0]
            fresh = [item for item in dict.fromkeys(self._inputs(queue.popleft())) if item not in seen]
            seen.update(fresh)
            queue += fresh

    def _holder(self, node: Node, user: Element) -> Element | None:
        return next((element for element in self._neighbours(user) if self.evaluate(*element) is node), None)

    def _argument(self, node: Node, feature: Element) -> Operand | None:
        element = self._holder(node, feature)
        return element and trace_operand(self.evaluate, element)

    def _without_guard(self, divisor: Element) -> tuple[Element, float, float]:
        """Z, what is added to it, and the floor that it is raised to."""
        node = self.evaluate(*divisor)
        for total, guard in (node.args, node.args[::-1]) if node.op in ("add", "maximum") else ():
            if guard.constant is not None and 0 <= guard.constant < math.inf and (own := self._holder(total, divisor)):
                return (own, guard.constant, 0.0) if node.op == "add" else (own, 0.0, guard.constant)
        return divisor, 0.0, 0.0


def _is_causal(kept: Node, space: Space) -> bool | None:
    """None for a mask that hides other keys than those after the row."""
    if kept.constant:
        return False
    score = operation("score", "f32")
    if not kept.is_strided or not kept.axes <= {*space.scores} or space.row.extent != space.key.extent:
        return None
    folded = fold_masks(Scores(select(kept, score, const(-math.inf, "f32"))), space)
    is_top_left = folded.offsets and not folded.rules(space)["prefix_offset"][0]
    return True if is_top_left and folded == Folded(score, offsets=folded.offsets) else None


def _layouts(operands: list[Operand], frame: Frame, depth: Axis, column: Axis) -> list[Strided] | None:
    """K and V get the same heads."""
    space = frame.space
    queries, keys, values = (operand.position.substitute(frame.indices()) for operand in operands)
    group = common_divisor(*(split_by_use(space.head, position)[0].extent for position in (keys, values)))
    head = Axis("KV head", space.head.extent // group)
    layouts = [layout_along(queries, [space.batch, space.head, space.row, depth])]
    for position, last in ((keys, depth), (values, column)):
        shared = position.substitute({space.head: head.index * group})
        layouts.append(layout_along(shared, [space.batch, head, space.key, last]))
    found = [(operand.tensor, layout) for operand, layout in zip(operands, layouts, strict=True) if layout]
    is_small = all(lowest(math.prod(layout.shape)) <= MAX_EXTENT for _, layout in found)
    return found if len(found) == 3 and is_small else None
