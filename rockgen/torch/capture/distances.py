"""Turns a function of the distance from row to key into a table, where a kernel could not compute it exactly.

T5's buckets round a logarithm down. PyTorch then does that once for each distance, and not for each score.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rockgen.torch.capture.graph_nodes import (
    OPAQUE,
    arguments_of,
    example,
    is_random,
    is_tensor,
    name_of,
    tensor_inputs,
    value_of,
)
from rockgen.torch.capture.translation import MAX_CONSTANT_ELEMENTS, is_inexact, jumps

aten = torch.ops.aten
_KEEPS_ORDER = ("unsqueeze", "squeeze", "view", "_unsafe_view", "alias", "clone", "_to_copy", "slice", "add", "sub")
_UNTAGGED = ("_to_copy", "masked_fill", "floor_divide", "rsub", "zeros_like", "ones_like", "full_like")


def tabulate(graph: Any) -> None:
    for node in list(graph.nodes):
        if _is_distance(node):
            chain = _chain(node)
            inexact: set[Node] = set()
            stepped: set[Node] = set()
            for item in chain:
                inputs = {*item.all_input_nodes}
                if inputs & stepped or (inputs & inexact and jumps(item)):
                    stepped.add(item)
                elif inputs & inexact or is_inexact(item):
                    inexact.add(item)
            if results := [item for item in chain if item in stepped and item.users.keys() - chain]:
                _look_up(graph, chain, results)


def _is_distance(node: Node) -> bool:
    if name_of(node) != "sub" or arguments_of(node)["alpha"] != 1 or not all(map(_counts_up, node.args[:2])):
        return False
    sizes = [value_of(item).numel() for item in (node, *node.args[:2])]
    # A small one is computed ahead, and may then fold.
    is_small = statically_known_true(sizes[0] <= MAX_CONSTANT_ELEMENTS)
    return not is_small and example(sizes[0]) > max(map(example, sizes[1:]))


def _counts_up(node: Any) -> bool:
    """Whether it holds consecutive integers along one axis."""
    if not is_tensor(node) or value_of(node).dtype not in (torch.int32, torch.int64) or not name_of(node):
        return False
    if sum(not statically_known_true(size == 1) for size in value_of(node).shape) != 1:
        return False
    if arguments_of(node).get("step", 1) != 1 or any(map(is_tensor, node.args[1:])):
        return False
    return name_of(node) == "arange" or (name_of(node) in _KEEPS_ORDER and _counts_up(node.args[0]))


def _chain(distance: Node) -> list[Node]:
    """It, and in order the nodes whose every element follows from just its own."""
    chain = {distance: None}
    for node in distance.graph.nodes:
        inputs = tensor_inputs(node)
        if not (chain.keys() & inputs and name_of(node) and is_tensor(node)) or is_random(node):
            continue
        is_pointwise = torch.Tag.pointwise in node.target.tags or name_of(node) in _UNTAGGED
        is_closed = all(item in chain or value_of(item).dim() == 0 for item in inputs)
        if is_pointwise and is_closed and value_of(node).device == value_of(distance).device:
            chain[node] = None
    return list(chain)


def _look_up(graph: Any, chain: list[Node], results: list[Node]) -> None:
    def call(target: Any, *args: Any, **kwargs: Any) -> Node:
        node = graph.call_function(target, args, kwargs)
        args, kwargs = torch.fx.map_arg((args, kwargs), value_of)
        with detect_fake_mode([value_of(distance)]):
            node.meta["val"] = target(*args, **kwargs)
        return node

    distance = chain[0]
    with graph.inserting_before(distance.next):
        left, right = (call(aten.view.default, item, [-1]) for item in distance.args[:2])
        first_left, first_right = (call(aten.slice.Tensor, item, 0, 0, 1) for item in (left, right))
        lower = call(aten.sub.Tensor, first_left, call(aten.flip.default, right, [0]))
        upper = call(aten.sub.Tensor, call(aten.slice.Tensor, left, 0, 1), first_right)
        tables = {distance: call(aten.cat.default, [lower, upper])}
        least = call(aten.select.int, lower, 0, 0)
        least.meta[OPAQUE] = True
        place = call(aten.sub.Tensor, distance, least)
    for node in chain[1:]:
        with graph.inserting_before(node):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda item: tables.get(item, item))
            kwargs = {name: item for name, item in kwargs.items() if name != "memory_format"}
            tables[node] = call(node.target, *args, **kwargs)
    for node in results:
        tables[node].meta[OPAQUE] = True
        with graph.inserting_before(node):
            node.replace_all_uses_with(call(aten.index.Tensor, tables[node], [place]))
