"""From the operands and results of a rock.attention back to elements of the graph's tensors."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from math import prod
from typing import Any

from torch_mlir import ir

from rockgen.core.extents import plain
from rockgen.core.polynomials import common_divisor
from rockgen.core.spec import HEAD
from rockgen.core.views import View
from rockgen.passes.match.graph_ops import Element
from rockgen.passes.match.index import Axis, Index, unflatten
from rockgen.passes.match.matcher import split_by_use
from rockgen.passes.match.nodes import Node, postorder
from rockgen.passes.match.simplify import substitute
from rockgen.passes.match.tensors import Graph

_AXES = ("batch", "head", "position", "column")


def attentions_of(block: ir.Block) -> list[Any]:
    return [op for op in block.operations if op.operation.name == "rock.attention"]


def element_of(view: View, graph: Graph) -> tuple[Element, list[Axis]] | None:
    """What the view has at its own axes, and those. None if the graph cannot describe its buffer."""
    tensor, layout = graph.tensor(view.buffer), view.layout.mapped(lambda extent: graph.size(plain(extent)))
    if (
        tensor is None
        or layout.offset is None
        or any(mode.size is None or mode.stride is None for mode in layout.modes)
    ):
        return None
    axes, position = [], Index(layout.offset)
    for name, modes in zip(_AXES, layout.axes, strict=False):
        axes.append(Axis(name, prod(mode.size for mode in modes)))
        for digit, mode in zip(unflatten(axes[-1].index, [mode.size for mode in modes]), modes, strict=True):
            position += digit * mode.stride
    return (tensor, position), axes


def distinct_heads(head: Axis, indices: Iterable[Index]) -> tuple[Axis, Index]:
    """Where a graph repeats K or V before its work on them: the heads that differ, and the first copy of each."""
    copies = reduce(common_divisor, (split_by_use(head, index)[0].extent for index in indices), head.extent)
    distinct = Axis("distinct head", head.extent // copies)
    return distinct, distinct.index * copies


def with_shared_heads(node: Node, axes: list[Axis]) -> tuple[Node, list[Axis]]:
    indices = [inner.index for inner in postorder(node)]
    if any(index.nesting for index in indices):
        return node, axes
    head, first_copy = distinct_heads(axes[HEAD], indices)
    return substitute(node, {axes[HEAD]: first_copy}), [head if axis == axes[HEAD] else axis for axis in axes]
