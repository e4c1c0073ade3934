"""Puts the planned calls into Dynamo's graph, where autograd then meets our ops in the place of the attentions."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

import torch
from torch.fx import Node

from rockgen.torch.capture.graph_nodes import BARRIER, Kind, is_tensor, kind_of, name_of, storage_of, value_of
from rockgen.torch.capture.search import Site
from rockgen.torch.capture.twins import Twin, Twins, example_of, has_gradient, is_foreign, tensors_of
from rockgen.torch.fallback import Declined

_HIDDEN = "it is inside an autograd function, a transform or a tensor subclass: call rockgen.torch.attention there"
_DETACHED = "a part of it is detached, or has an autograd function or a checkpoint of its own"
_IN_PLACE = "its result is written in place to a tensor that has other views"


class Graft:
    """The first node of Dynamo's graph that holds an attention's result, and what is to compute that node instead.

    The node may do more, as a MultiheadAttention does. So the graft also has the ATen ops around the planned call, back
    to tensors that Dynamo's graph has.
    """

    def __init__(self, twins: Twins, site: Site) -> None:
        self._twins, self._result = twins, site.result
        self._end = self._first_twinned(site.result)
        self.node, reader = twins.of(self._end)[0]
        if reader is not None or is_foreign(self.node):
            raise Declined(_HIDDEN)
        self.trains = has_gradient(self.node)
        if self.trains and any(BARRIER in node.meta and not _is_maximum(node) for node in site.core):
            raise Declined(_DETACHED)
        own = example_of(self.node)
        self._overwritten = [node for node in self._earlier() if storage_of(example_of(node)) == storage_of(own)]
        if any(node.op == "placeholder" or example_of(node) is not own for node in self._overwritten):
            raise Declined(_IN_PLACE)

    def _earlier(self) -> Iterator[Node]:
        return takewhile(lambda node: node is not self.node, self.node.graph.nodes)

    def _first_twinned(self, result: Node) -> Node:
        found, pending = set(), [result]
        while pending:
            if self._twins.of(node := pending.pop()):
                found.add(node)
            else:
                pending += [user for user in node.users if not isinstance(value_of(user), torch.SymInt)]
        if not found:
            raise Declined(_HIDDEN)
        return min(found)  # Any others are views that are taken again after a write.

    def prepare(self, function: Any, arguments: Sequence[Any]) -> None:
        """`function(*arguments)` gives the attention's result."""
        graph = torch.fx.Graph()
        needed: dict[Node, Twin | None] = {}
        pending = [self._end]
        while pending:
            if (node := pending.pop()) not in needed:
                needed[node] = twin = None if node is self._end else self._at_hand(node)
                if node is self._result:
                    pending += [item for item in arguments if isinstance(item, Node)]
                elif twin is None:
                    if node.op == "placeholder" or name_of(node) == "copy":
                        raise Declined(_HIDDEN)
                    pending += node.all_input_nodes
        copies = {node: graph.placeholder(node.name) for node, twin in needed.items() if twin}
        self._read = [twin for twin in needed.values() if twin]
        for node in sorted(needed.keys() - copies.keys()):
            if node is self._result:
                copies[node] = graph.call_function(function, torch.fx.map_arg(tuple(arguments), copies.__getitem__))
            else:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(copies[self._end])
        self._module = torch.fx.GraphModule(self._end.graph.owning_module, graph)

    def _at_hand(self, node: Node) -> Twin | None:
        if isinstance(size := value_of(node), torch.SymInt):
            sizes = (item for item in self._earlier() if isinstance(example_of(item), torch.SymInt))
            return next((Twin(item, None) for item in sizes if example_of(item).node.expr == size.node.expr), None)
        own = [twin for twin in self._twins.of(node) if twin.node.graph is self.node.graph and twin.node < self.node]
        return next((twin for twin in own if twin.reader is None or not self.node < twin.reader), None)

    def insert(self) -> list[Node]:
        """Returns what the node read before."""
        module, node = self._module, self.node
        # Our backward pass reads O, which a product's does not, so nobody may write to it.
        returned = (storage_of(example_of(item)) for item in node.graph.output_node().all_input_nodes)
        is_copied = self.trains and (self._twins.is_written(node) or storage_of(example_of(node)) in returned)

        def rockgen_attention(*given: Any) -> Any:
            with torch._C._DisableAutocast():  # The ATen ops have its conversions among them.
                result = module.forward(*given)
            return result.clone() if is_copied else result

        before, given = node.all_input_nodes, tuple(map(self._kept, self._read))
        node.op, node.target, node.args, node.kwargs = "call_function", rockgen_attention, given, {}
        return before

    def _kept(self, twin: Twin) -> Node:
        """A tensor that the graph writes to is copied while it has the value that the attention reads."""
        if not self._twins.is_written(twin.node):
            return twin.node
        place = twin.reader or twin.node.next
        while place.op == "placeholder":
            place = place.next
        with place.graph.inserting_before(place):
            return place.graph.call_function(_copy, (twin.node,))

    def redirect(self) -> None:
        for node in self._overwritten:
            node.replace_all_uses_with(self.node, lambda user: self.node < user)


def _copy(tensor: Any) -> Any:
    """It may be made in a no_grad block."""
    with torch.enable_grad():
        return tensor.clone()


def _is_maximum(node: Node) -> bool:
    """Or is read by one alone. The shift of the scores has no gradient in any case."""
    readers = list(node.users)
    while len(readers) == 1 and name_of(readers[0]) in ("alias", "detach"):
        readers = list(readers[0].users)
    while name_of(node) in ("alias", "detach", "unsqueeze", "view", "expand") and is_tensor(node.args[0]):
        node = node.args[0]
    return any(_is_reduced(item) for item in (node, *readers[: len(readers) == 1]))


def _is_reduced(node: Node) -> bool:
    return name_of(node) in ("amax", "max") and kind_of(node) is Kind.COMBINING


def insert_grafts(twins: Twins, grafts: Sequence[Graft]) -> None:
    replaced = [node for graft in grafts for node in graft.insert()]
    for graft in grafts:
        graft.redirect()
    for graph in {graft.node.graph for graft in grafts}:
        _erase_unused(twins, graph, [node for node in replaced if node.graph is graph])
        graph.owning_module.recompile()


def _erase_unused(twins: Twins, graph: Any, replaced: list[Node]) -> None:
    """PyTorch would keep a dropout, and with it the scores. Only what led to the replaced nodes may go."""
    sources = set()
    while replaced:
        if (node := replaced.pop()) not in sources:
            sources.add(node)
            replaced += node.all_input_nodes

    def storages(nodes: Any) -> set[Any]:
        return {storage_of(tensor) for node in nodes for tensor in tensors_of(node)}

    own, read = storages(sources), storages(node for node in graph.nodes if node.op in ("placeholder", "get_attr"))
    for node in reversed(graph.nodes):
        written = storages(item for item in node.all_input_nodes if twins.is_written(item))
        is_part = node in sources or node.target == "size" or (node.target is operator.getitem and not node.users)
        if node.target is operator.setitem or (tensors_of(node) and not is_foreign(node)):
            written &= storages([node.args[0]] if node.target is operator.setitem else [node])
            is_part = is_part or bool(written and written <= own)
        if is_part and node.op.startswith("call") and not node.users and not written & read:
            sources.update(node.all_input_nodes)
            graph.erase_node(node)
        else:
            read |= storages(node.all_input_nodes)
