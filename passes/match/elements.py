"""Evaluates a tensor down to those that lie in memory, through any op that a fused kernel can hold."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from math import prod

from rockgen.core.dtypes import F64
from rockgen.core.polynomials import Size, divides, highest, lowest, surely_at_most
from rockgen.passes.match.constants import Marked, Pattern, Splat, recognise
from rockgen.passes.match.evaluate import (
    ELEMENTWISE,
    MAX_NESTING,
    elementwise_inputs,
    elementwise_node,
    gather_index,
    gathered,
    of_sizes,
    short_sum,
)
from rockgen.passes.match.graph_ops import SIZE_OPS, Element, broadcast_position, is_within, source_of
from rockgen.passes.match.index import Axis, Index, flatten, unflatten
from rockgen.passes.match.lookups import table_axes
from rockgen.passes.match.nodes import Node, const, index_value, load, operation, postorder, recurse
from rockgen.passes.match.quantised import quantised_element
from rockgen.passes.match.reductions import Reduction
from rockgen.passes.match.regions import is_narrow
from rockgen.passes.match.simplify import apply, as_index, rebuild, select
from rockgen.passes.match.tensors import Tensor

_MAX_READS = 16  # A tensor that is read at more positions is stored.
_MAX_RECOGNISED = 2**22  # A larger constant holds weights.
Steps = Generator[Element, Node, Node]


class Elements:
    """`reductions` are those that are computed along `columns`. Any other is read from memory."""

    def __init__(
        self,
        is_stored: Callable[[Tensor], bool],
        reductions: Mapping[Tensor, Reduction] | None = None,
        columns: Sequence[Axis] = (),
    ) -> None:
        self._is_stored, self._reductions, self._columns = is_stored, reductions or {}, columns
        self._nodes: dict[Element, Node] = {}
        self._reads: Counter[Tensor] = Counter()
        self._patterns: dict[Tensor, Pattern | None] = {}
        self._axes = 0
        self.tangled: set[Tensor] = set()  # Read from memory after all, for where or how often they are read.
        # In a softmax, a mask erases the scores that it is added to, as it does in a 16-bit graph.
        self._rounds = any(tensor.producer == "tosa.reduce_max" for tensor in self._reductions)

    def __call__(self, tensor: Tensor, position: Index) -> Node:
        return recurse(self._read, (tensor, position), self._nodes)

    def own(self, tensor: Tensor, position: Index) -> Node:
        """With the tensor's own op expanded, whether it is stored or not."""
        steps, node = self._expand((tensor, position)), None
        try:
            while True:
                node = self(*steps.send(node))  # type: ignore[arg-type]
        except StopIteration as done:
            return done.value

    def _read(self, element: Element) -> Steps:
        tensor, position = element
        self._reads[tensor] += 1
        if tensor.is_constant:
            return self._constant(tensor, position)
        if tensor.producer not in SIZE_OPS and tensor not in self._reductions:
            if self._is_stored(tensor):
                return load(tensor, position)
            if self._reads[tensor] > _MAX_READS or position.nesting > MAX_NESTING:
                self.tangled.add(tensor)
                return load(tensor, position)
        return (yield from self._expand(element))

    def _constant(self, tensor: Tensor, position: Index) -> Node:
        content = tensor.content
        if content is None or len(content) > _MAX_RECOGNISED:
            return load(tensor, position)
        if tensor.dtype == F64:  # The patterns would round it.
            return const(content[0], "f64") if len(content) == 1 else load(tensor, position)
        if not position.terms and not position.sizes:
            return Splat(content[position.offset % len(content)].item()).at(tensor, position)
        if tensor not in self._patterns:
            self._patterns[tensor] = recognise(content, tensor.type)
        pattern = self._patterns[tensor]
        return (
            load(tensor, position) if pattern is None or isinstance(pattern, Marked) else pattern.at(tensor, position)
        )

    def _expand(self, element: Element) -> Steps:
        tensor, position = element
        node: Node | None = None
        if tensor.producer in SIZE_OPS:
            node = of_sizes(tensor, position)
        elif tensor in self._reductions:
            node = yield from self._reduced(self._reductions[tensor], position)
        elif inputs := elementwise_inputs(tensor):
            args = []
            for operand in inputs:
                args.append((yield operand, broadcast_position(operand, tensor, position)))
            node = self._elementwise(tensor, args)
        elif source := source_of(tensor, position):
            node = yield source
        elif (wanted := gather_index(tensor, position)) is not None:
            node = yield from self._gather(tensor, position, (yield wanted))
        elif tensor.producer == "tosa.concat":
            node = yield from self._concat(tensor, position)
        elif tensor.producer == "tosa.pad":
            node = yield from self._pad(tensor, position)
        elif tensor.producer == "tosa.reduce_sum":
            node = yield from short_sum(tensor, position)
        else:
            node = yield from quantised_element(tensor, position, self._at)
        return node or load(tensor, position)

    def _elementwise(self, tensor: Tensor, args: list[Node]) -> Node:
        first, type_ = args[0], tensor.type
        if tensor.producer == "tosa.cast" and first.type == "i8" and type_ in ("f16", "bf16"):
            return apply("cast", "f32", first)  # Nothing to round.
        if tensor.dtype == F64:
            return operation(ELEMENTWISE[tensor.producer], type_, *args)
        is_narrowing = tensor.dtype.is_float and (tensor.dtype.bits < 32 or first.type == "f64")
        if tensor.producer == "tosa.cast" and first.is_float and is_narrowing:
            is_rounded = first.choices or (first.op in ("load", "lookup", "cast") and first.type == type_)
            return apply("cast", type_, first) if is_rounded else operation("cast", type_, first)
        if tensor.producer == "tosa.pow" and args[1].constant in (1, 2, 3):
            square = first if args[1].constant == 1 else apply("mul", type_, first, first)
            return apply("mul", type_, square, first) if args[1].constant == 3 else square
        node = elementwise_node(tensor, args)
        is_sum = node.op in ("add", "sub") and type_ in ("f16", "bf16")
        return apply("round", type_, node) if self._rounds and is_sum else node

    def _reduced(self, reduction: Reduction, position: Index) -> Steps:
        column = row_major_position(self._columns)
        return reduction.node((yield reduction.source, reduction.source_position(position, column)), column)

    def _gather(self, tensor: Tensor, position: Index, row: Node) -> Steps:
        if source := gathered(tensor, position, as_index(row)):
            return (yield source)
        batch, _, column = unflatten(position, tensor.shape)
        return (yield from self._at((tensor.inputs() or [])[0], [batch, row, column]))

    def _concat(self, tensor: Tensor, position: Index) -> Steps:
        axis, coordinates = tensor.op.attributes["axis"].value, unflatten(position, tensor.shape)
        along, whole = coordinates[axis], tensor.shape[axis]
        start: Size = 0
        node = None
        for part in tensor.inputs() or ():
            size, own = part.shape[axis], along - start
            if highest(own.range[1]) >= 0 and not surely_at_most(size, own.range[0]):
                # Halves, as in a rotary embedding, can be read through views.
                is_tile = isinstance(size, int) and divides(size, start) and divides(size, whole)
                inside = along % size if is_tile else index_value(own, "i32")
                found = yield from self._at(part, [*coordinates[:axis], inside, *coordinates[axis + 1 :]])
                node = found if node is None else select(_is_at_least(own, 0), found, node)
            start += size
        return node or load(tensor, position)

    def _pad(self, tensor: Tensor, position: Index) -> Steps:
        source, filler = (tensor.inputs(1) or [])[0], tensor.graph.tensor(tensor.op.operands[2])
        assert filler is not None
        is_inside, coordinates = const(True, "i1"), []
        for coordinate, low, size in zip(
            unflatten(position, tensor.shape), (tensor.shape_operand(1) or [])[::2], source.shape, strict=True
        ):
            own = coordinate - low
            coordinates.append(own if is_within(own, size) else index_value(own, "i32"))
            if not is_within(own, size):
                is_before_end = apply("not", "i1", _is_at_least(own, size))
                is_inside = apply("and", "i1", is_inside, apply("and", "i1", _is_at_least(own, 0), is_before_end))
        return select(is_inside, (yield from self._at(source, coordinates)), (yield filler, Index()))

    def _at(self, tensor: Tensor, coordinates: Sequence[Index | Node]) -> Steps:
        """Where a coordinate is a node, which may lie outside its axis, what the element reads is looked up."""
        chosen: dict[Axis, Node] = {}
        indices = []
        for coordinate, size in zip(coordinates, tensor.shape, strict=True):
            if isinstance(coordinate, Node):
                chosen[axis := self._new_axis(size)] = coordinate
            indices.append(axis.index if isinstance(coordinate, Node) else coordinate)
        element = yield tensor, flatten(indices, tensor.shape)
        tables = {node.args[0] for node in postorder(element) if node.op == "lookup"}

        def looked_up(node: Node) -> Node | None:
            if node in tables or node.index.axes.isdisjoint(chosen):
                return None
            if node.op == "index":
                return apply("cast", node.type, _computed(node.index, chosen))
            own = {axis: axis.index for axis in node.axes}
            if not node.index.is_strided:
                axes = list(map(self._new_axis, node.tensor.shape))
                own = dict(zip(axes, unflatten(node.index, node.tensor.shape), strict=True))
                node = load(node.tensor, row_major_position(axes))
            return operation("lookup", node.type, node, *(_computed(own[axis], chosen) for axis in table_axes(node)))

        return rebuild(element, looked_up, keeps_casts=True) if chosen else element

    def _new_axis(self, size: Size) -> Axis:
        self._axes += 1
        return Axis(f"table {self._axes:03}", size)


def _is_at_least(index: Index, bound: Size) -> Node:
    if lowest((index - bound).range[0]) >= 0:
        return const(True, "i1")
    return apply("greater_equal", "i1", index_value(index - bound, "i32"), const(0, "i32"))


def _computed(index: Index, chosen: Mapping[Axis, Node], type_: str | None = None) -> Node:
    """The value of an index, some of whose axes are nodes."""
    type_ = type_ or ("i32" if is_narrow(index) else "i64")

    def number(size: Size) -> Node:
        return const(size, type_) if isinstance(size, int) else index_value(Index(size), type_)

    plain = tuple(term for term in index.terms if Index(0, (term,)).axes.isdisjoint(chosen))
    total = index_value(Index(index.offset, plain), type_) if plain else number(index.offset)
    for base, stride, factor in (term for term in index.terms if term not in plain):
        term = apply("cast", type_, chosen[base]) if isinstance(base, Axis) else _computed(base, chosen, type_)
        term = term if stride == 1 else apply("quotient", type_, term, number(stride))
        total = apply("add", type_, total, apply("mul", type_, term, number(factor)))
    return total


def row_major_position(axes: Sequence[Axis]) -> Index:
    return flatten([axis.index for axis in axes], [axis.extent for axis in axes])


def element_count(axes: Sequence[Axis]) -> Size:
    return prod(axis.extent for axis in axes)
