"""A gather that the scores use becomes a look-up in its table, so that its result is never stored."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from rockgen.core.extents import lowest
from rockgen.core.polynomials import as_extent
from rockgen.passes.match.axes import Space
from rockgen.passes.match.evaluate import Evaluator
from rockgen.passes.match.folding import Folded
from rockgen.passes.match.index import Axis, flatten, unflatten
from rockgen.passes.match.nodes import Node, index_value, load, operation, postorder
from rockgen.passes.match.simplify import rebuild

_MAX_CHAIN = 8  # Of gathers whose indices come from gathers.


def with_lookups(masks: Folded, space: Space, evaluate: Evaluator) -> Folded:
    """A `lookup` node has a load over its table's own axes, and then an index for each of `table_axes`."""

    def expanded(root: Node, depth: int = 0) -> Node:
        return rebuild(root, partial(looked_up, depth=depth)) if depth < _MAX_CHAIN else root

    def looked_up(node: Node, depth: int) -> Node | None:
        is_gather = node.op == "load" and node.value is None and node.tensor.producer == "tosa.gather"
        if not is_gather or not node.axes & {space.row, space.key} or not (inputs := node.tensor.inputs()):
            return None
        values, rows = inputs
        if values.size == 1 or min(lowest(as_extent(size)) for size in values.shape) <= 0:
            return None
        row = evaluate(rows, node.index // values.shape[2])
        if not row.is_strided or row.is_computed or row.type not in ("i32", "i64"):
            return None
        batch, _, column = unflatten(node.index, node.tensor.shape)
        axes = [Axis(f"table {number}", size) for number, size in enumerate(values.shape)]
        chosen = [index_value(batch, "i64"), expanded(row, depth + 1), index_value(column, "i64")]
        indices = dict(zip(axes, chosen, strict=True))
        position = flatten([axis.index for axis in axes], values.shape)
        # The views, casts and arithmetic that make the table apply to the element instead.
        element = evaluate(values, position)
        if any(inner.op == "index" and inner.axes for inner in postorder(element)):
            element = load(values, position)

        def read(leaf: Node) -> Node | None:
            if leaf.op != "load" or not leaf.axes:
                return None
            return operation("lookup", leaf.type, leaf, *(indices[axis] for axis in table_axes(leaf)))

        return rebuild(element, read)

    hidden = masks.hidden
    if hidden:
        hidden = replace(hidden, score=expanded(hidden.score), factor=hidden.factor and expanded(hidden.factor))
    return replace(masks, score=expanded(masks.score), hidden=hidden)


def table_axes(table: Node) -> list[Axis]:
    return sorted(table.axes, key=lambda axis: axis.name)
