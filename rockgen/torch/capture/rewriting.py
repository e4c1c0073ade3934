"""Puts the planned calls into the graph, and erases what they make unnecessary."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from rockgen.torch.capture.graph_nodes import name_of, value_of
from rockgen.torch.capture.planning import Plan
from rockgen.torch.capture.sizes import Symbols, computed, plain_extent, symbols_in
from rockgen.torch.fallback import Declined

_SIZES = ("sym_size", "sym_numel", "sym_stride")


def rewrite(module: Any, plans: Sequence[Plan]) -> None:
    graph = module.graph
    replaced: dict[Node, Node] = {}
    for plan in plans:
        if plan.function is None:
            continue
        with graph.inserting_before(plan.result):
            arguments = torch.fx.map_arg(tuple(plan.arguments), lambda node: replaced.get(node, node))
            call = replaced[plan.result] = graph.call_function(plan.function, arguments)
        plan.result.replace_all_uses_with(call, propagate_meta=True)
        graph.erase_node(plan.result)
    _forget_sizes(graph)
    dropouts = {plan.dropout for plan in plans if plan.function}
    graph.eliminate_dead_code(lambda node: node not in dropouts and node.is_impure())
    module.recompile()


def prepare_grafts(module: Any, plans: Sequence[Plan]) -> None:
    """For a graph with gradients. A plan whose graft cannot be made is dropped."""
    _forget_sizes(module.graph)
    taken = set()
    for plan in plans:
        if plan.function and plan.graft:
            try:
                if plan.graft.node in taken:
                    raise Declined("one op holds it and another attention")
                plan.graft.prepare(plan.function, plan.arguments)
                taken.add(plan.graft.node)
            except Declined as reason:
                plan.finding.reason, plan.function, plan.graft = str(reason), None, None


def _forget_sizes(graph: Any) -> None:
    """Asking for the size or the type of the scores must not keep them alive."""
    symbols = Symbols(graph)
    for node in list(graph.nodes):
        if name_of(node) == "_assert_tensor_metadata":
            graph.erase_node(node)
        elif name_of(node) in _SIZES and node.args[0].op != "placeholder":
            _answer_from_symbols(graph, node, symbols)


def _answer_from_symbols(graph: Any, node: Node, symbols: Symbols) -> None:
    if not symbols.is_plain(value_of(node)):
        return
    names = {symbol: str(symbol) for symbol in sorted(symbols_in(node), key=str)}
    extent = plain_extent(value_of(node).node.expr, names)

    def rockgen_size(*sizes: Any) -> Any:
        return computed(extent, dict(zip(names.values(), sizes, strict=True)))

    with graph.inserting_before(node):
        answer = graph.call_function(rockgen_size, tuple(symbols.nodes[symbol] for symbol in names))
    node.replace_all_uses_with(answer, propagate_meta=True)
