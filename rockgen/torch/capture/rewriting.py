"""Puts the planned calls into the graph, and erases what they make unnecessary."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from rockgen.torch.capture.graph_nodes import is_tensor, name_of, value_of, written_by
from rockgen.torch.capture.planning import Plan
from rockgen.torch.capture.sizes import Symbols, Tie, resolve, symbols_in


def rewrite(module: Any, plans: Sequence[Plan]) -> None:
    graph = module.graph
    replaced: dict[Node, Node] = {}
    members: set[Node] = set()
    for plan in plans:
        if plan.function is None:
            continue
        with graph.inserting_before(plan.result):
            arguments = torch.fx.map_arg(tuple(plan.arguments), lambda node: replaced.get(node, node))
            call = replaced[plan.result] = graph.call_function(plan.function, arguments)
        plan.result.replace_all_uses_with(call, propagate_meta=True)
        members.update(plan.members)
    symbols = Symbols(graph)
    # Only the attentions' own nodes are erased: elsewhere a node with no user may be there for its effect.
    for node in reversed(list(graph.nodes)):
        if node in members and all(_asks_for_sizes(user, symbols) or _is_unused(user) for user in node.users):
            for user in list(node.users):
                if user.users:
                    _answer_from_symbols(graph, user, symbols)
                graph.erase_node(user)
            graph.erase_node(node)
    module.recompile()


def _is_unused(node: Node) -> bool:
    return not node.users and is_tensor(node) and bool(name_of(node)) and not written_by(node)


def _asks_for_sizes(node: Node, symbols: Symbols) -> bool:
    return name_of(node) in ("size", "shape", "sym_size", "numel") and symbols_in(node) <= symbols.nodes.keys()


def _answer_from_symbols(graph: Any, node: Node, symbols: Symbols) -> None:
    """So that asking for the size of the scores does not keep them alive."""
    value, free = value_of(node), sorted(symbols_in(node), key=str)
    is_shape = isinstance(value, tuple)
    ties = [size if isinstance(size, int) else Tie(size.node.expr) for size in (value if is_shape else [value])]

    def rockgen_sizes(*sizes: Any) -> Any:
        found = resolve(ties, dict(zip(free, sizes, strict=True)))
        return torch.Size(found) if is_shape else found[0]

    with graph.inserting_before(node):
        answer = graph.call_function(rockgen_sizes, tuple(symbols.nodes[symbol] for symbol in free))
    node.replace_all_uses_with(answer, propagate_meta=True)
