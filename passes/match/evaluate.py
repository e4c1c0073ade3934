"""Evaluates a tensor symbolically: the expression for its element at a position."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Generator

from rockgen.dialect import signature
from rockgen.passes.match.arithmetic import FUNCTIONS
from rockgen.passes.match.constants import Pattern, Precomputer, Splat, recognise
from rockgen.passes.match.graph_ops import SIZE_OPS, Element, along_axis, broadcast_position, is_within, source_of
from rockgen.passes.match.index import Axis, Index, flatten, unflatten
from rockgen.passes.match.nodes import Node, const, index_value, load, postorder, recurse
from rockgen.passes.match.pages import Pages, read_through_table
from rockgen.passes.match.simplify import apply, as_index, select, substitute
from rockgen.passes.match.tensors import Tensor

ELEMENTWISE = {f"tosa.{name}": name for name in (*FUNCTIONS, "cast", "clamp")} | {
    f"tosa.{kind}_{name}": name for kind in ("logical", "bitwise") for name in ("and", "or", "xor", "not")
}
# The operands after these are zero points and shifts.
_DATA_OPERANDS = {"mul": 2, "negate": 1}
# These bound the work on graphs that read a tensor at ever more, or ever more tangled, positions.
_MAX_READS = 64
MAX_UNROLLED = 8
MAX_NESTING = 2


class Evaluator:
    """Results are shared between attentions, so a mask that many layers use is evaluated once."""

    def __init__(self) -> None:
        self._nodes: dict[Element, Node] = {}
        self._patterns: dict[Tensor, Pattern | None] = {}
        self._reads: Counter[Tensor] = Counter()
        self._precomputer = Precomputer()
        self.origins: defaultdict[Node, list[Element]] = defaultdict(list)

    def __call__(self, tensor: Tensor, position: Index) -> Node:
        self._reads.clear()
        return recurse(self._element, (tensor, position), self._nodes)

    def source_of(self, tensor: Tensor, position: Index) -> Element | None:
        """The element that a view reads, where a gather of regular indices counts as a view."""
        if (wanted := gather_index(tensor, position)) is not None:
            return gathered(tensor, position, as_index(self(*wanted)))
        return source_of(tensor, position)

    def paged_source_of(self, tensor: Tensor, position: Index) -> tuple[Element | None, Pages | None]:
        """The element that a gather reads through a block table, and that table."""
        wanted = gather_index(tensor, position)
        found = wanted and read_through_table(self(*wanted), (tensor.inputs() or [tensor])[0].shape[1])
        return (gathered(tensor, position, found[1]), found[0]) if found else (None, None)

    def _element(self, element: Element) -> Generator[Element, Node, Node]:
        tensor, position = element
        self._reads[tensor] += 1
        node = None
        if tensor.is_constant:
            node = self._constant(tensor, position)
        elif tensor.producer in SIZE_OPS:
            node = of_sizes(tensor, position)
        elif self._reads[tensor] > _MAX_READS or position.nesting > MAX_NESTING:
            pass
        elif inputs := elementwise_inputs(tensor):
            args = []
            for operand in inputs:
                args.append((yield operand, broadcast_position(operand, tensor, position)))
            node = elementwise_node(tensor, args)
        elif (wanted := gather_index(tensor, position)) is not None:
            if source := gathered(tensor, position, as_index((yield wanted))):
                node = yield source
        elif source := source_of(tensor, position):
            node = yield source
        elif tensor.producer == "tosa.reduce_sum" and not tensor.dtype.is_float:
            node = yield from short_sum(tensor, position)
        if node is None and not tensor.is_constant:
            if tensor.content is None:
                tensor.content = yield from self._precomputer.content(tensor)
            node = self._constant(tensor, position)
        if node is None and tensor.producer == "tosa.concat":
            node = yield from _concatenated(tensor, position)
        if node is None or (not node.is_strided and position.is_strided):
            node = load(tensor, position)
        if node.is_computed:
            self.origins[node].append(element)
        return node

    def _constant(self, tensor: Tensor, position: Index) -> Node | None:
        if tensor.content is None:
            return None
        if len(tensor.content) > 1 and not position.terms and not position.sizes:
            return Splat(tensor.content[position.offset].item()).at(tensor, position)
        if tensor not in self._patterns:
            self._patterns[tensor] = recognise(tensor.content, tensor.type)
        pattern = self._patterns[tensor]
        return pattern.at(tensor, position) if pattern else None


def elementwise_inputs(tensor: Tensor) -> list[Tensor] | None:
    """The operands of an elementwise op that a region can hold."""
    name = ELEMENTWISE.get(tensor.producer)
    if name is None or (name in _DATA_OPERANDS and not tensor.has_zero_operands(_DATA_OPERANDS[name])):
        return None
    if name == "arithmetic_right_shift" and tensor.op.attributes["round"].value:
        return None
    inputs = tensor.inputs(_DATA_OPERANDS.get(name))
    if inputs is None or any(operand.size != 1 and len(operand.shape) != len(tensor.shape) for operand in inputs):
        return None
    return inputs


def of_sizes(tensor: Tensor, position: Index) -> Node | None:
    if tensor.producer == "rock.size":
        if (size := tensor.graph.size(signature.plain(tensor.op.attributes["value"]))) is None:
            return None
        position = Index(size)
    wide = const(position.offset, "i64") if tensor.producer == "rock.size" and not position.sizes else None
    return apply("cast", tensor.type, wide or index_value(position, "i64"))


def elementwise_node(tensor: Tensor, args: list[Node]) -> Node:
    name, type_, attributes = ELEMENTWISE[tensor.producer], tensor.type, tensor.op.attributes
    ignores_nan = "nan_mode" in attributes and "IGNORE" in str(attributes["nan_mode"]) and args[0].is_float
    extremes = {"maximum": "maxnum", "minimum": "minnum"} if ignores_nan else {}
    if name == "clamp":
        raised = apply(extremes.get("maximum", "maximum"), type_, args[0], const(attributes["min_val"].value, type_))
        return apply("minimum", type_, raised, const(attributes["max_val"].value, type_))
    if name == "mul":  # The only op whose result may be wider than its operands.
        args = [arg if arg.is_float else apply("cast", type_, arg) for arg in args]
    return apply(extremes.get(name, name), type_, *args)


def _concatenated(tensor: Tensor, position: Index) -> Generator[Element, Node, Node | None]:
    """Parts that are functions of their indices alone can be evaluated beyond their ends, and chosen by selects."""
    axis, coordinates = tensor.op.attributes["axis"].value, unflatten(position, tensor.shape)
    node = None
    for part in tensor.inputs() or ():
        axes = [Axis(f"part {number}", size) for number, size in enumerate(part.shape)]
        found = yield part, flatten([own.index for own in axes], part.shape)
        if any(inner.op == "load" for inner in postorder(found)):
            return None
        found = substitute(found, dict(zip(axes, coordinates, strict=True)))
        has_begun = apply("greater_equal", "i1", index_value(coordinates[axis], "i64"), const(0, "i64"))
        node = found if node is None else select(has_begun, found, node)
        coordinates[axis] -= part.shape[axis]
    return node


def short_sum(tensor: Tensor, position: Index) -> Generator[Element, Node, Node | None]:
    """torch-mlir flattens the coordinates of an indexing op with a sum."""
    inputs = tensor.inputs()
    if not inputs or not isinstance(count := inputs[0].size // tensor.size, int) or count > MAX_UNROLLED:
        return None
    total = const(0, tensor.type)
    for number in range(count):
        total = apply(
            "add", tensor.type, total, (yield inputs[0], along_axis(tensor, inputs[0], position, Index(number)))
        )
    return total


def gather_index(tensor: Tensor, position: Index) -> Element | None:
    if tensor.producer != "tosa.gather" or not (inputs := tensor.inputs()):
        return None
    return inputs[1], position // tensor.shape[2]


def gathered(tensor: Tensor, position: Index, row: Index | None) -> Element | None:
    values = (tensor.inputs() or [tensor])[0]
    if row is None or not is_within(row, values.shape[1]):
        return None
    batch, _, column = unflatten(position, tensor.shape)
    return values, flatten([batch, row, column], values.shape)
