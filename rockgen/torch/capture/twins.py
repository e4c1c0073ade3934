"""Which node of the ATen graph holds each tensor of Dynamo's graph.

Only Dynamo's graph knows all that decides a gradient: no_grad blocks, autograd functions and checkpoints. So an
attention that trains is found in the ATen graph, and replaced in Dynamo's.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.utils._pytree import tree_leaves

from rockgen.torch.capture.graph_nodes import BARRIER, storage_of

_NUMBERS = "rockgen_twins"  # In an ATen node's meta.
# Their functions have the gradients of the ATen ops that they run.
_PLAIN_MODULES = {None, "_operator", "builtins", "einops.einops", "torch", "torch._tensor", "torch.functional"}
_PLAIN_MODULES |= {"torch.nn.functional", "torch._C._nn", "torch._C._linalg", "torch._C._special"}


class Twin(NamedTuple):
    node: Node  # Of Dynamo's graph.
    reader: (
        Node | None
    )  # Where the tensor is written to, it has this value just before that node. Else just after its own.


class Twins:
    """`module` is a copy of `source` with no gradients, which marks the ATen nodes as AOTAutograd traces it."""

    def __init__(self, source: Any) -> None:
        self._twins: list[Twin] = []
        self._graph = source.graph
        self._barred: set[int | None] = set()  # The storages that have had a barrier.
        self._written = {
            storage_of(tensor)
            for graph in graphs_of(source)
            for node in graph.nodes
            for tensor in tensors_of(node)
            if not tensor.is_inference() and tensor._version
        }
        self._is_grad_enabled = torch.is_grad_enabled()
        self.module = copied(source, self._marking)

    def of(self, node: Node) -> list[Twin]:
        """Those of an ATen node, in the order of Dynamo's graph."""
        return [self._twins[number] for number in node.meta.get(_NUMBERS, ())]

    def is_written(self, node: Node) -> bool:
        return any(storage_of(tensor) in self._written for tensor in tensors_of(node))

    def _marking(self, graph: Any, node: Node, copies: dict[Node, Node]) -> None:
        def mark(copy: Node, twin: Twin, is_barrier: bool) -> None:
            self._twins.append(twin)
            graph.call_function(_marked, (copy, len(self._twins) - 1, is_barrier))

        if node.target is torch._C._set_grad_enabled:
            self._is_grad_enabled = node.args[0]
            return
        # After a write, the tracer takes each view from its base again, past any marks. A copy keeps its own.
        clones = {}
        for item in filter(self.is_written, filter(_is_tensor, node.all_input_nodes)):
            storage = storage_of(example_of(item))
            if is_foreign(node):
                self._barred.add(storage)
            elif _only_reads(node, item):
                clones[item] = graph.call_function(torch.clone, (copies[item],))
                mark(clones[item], Twin(item, node), storage in self._barred)
        copies[node] = graph.node_copy(node, lambda item: clones.get(item) or copies[item])
        if _is_tensor(node) and node.op != "output":
            is_inner = node.op == "placeholder" and node.graph is not self._graph
            is_barrier = is_inner or is_foreign(node) or self._stops_gradient(node)
            if is_barrier and (storage := storage_of(example_of(node))):  # It needs an ATen node of its own.
                copies[node] = graph.call_function(torch.ops.aten.alias.default, (copies[node],))
                self._barred.add(storage)
            mark(copies[node], Twin(node, None), is_barrier)
        elif node.target is operator.setitem and not self._is_grad_enabled:
            self._barred.add(storage_of(example_of(node.args[0])))

    def _stops_gradient(self, node: Node) -> bool:
        if not example_of(node).is_floating_point() or node.op in ("placeholder", "get_attr"):
            return False
        producer = _producer(node)
        name, read = getattr(producer.target, "__name__", str(producer.target)), producer.all_input_nodes
        if name.endswith("_like") or name.startswith("new_"):
            return False
        read = read[:1] if name == "to" or name.endswith("_as") else read
        is_cut = name == "detach" or not (self._is_grad_enabled and has_gradient(node))
        return is_cut and any(map(has_gradient, read))


def _only_reads(node: Node, item: Node) -> bool:
    """Whether it neither writes to the tensor nor takes a view of it."""
    if node.target is operator.setitem:
        return item is not node.args[0]
    made = {storage_of(tensor) for tensor in tensors_of(node)}
    return bool(made) and node.op != "output" and storage_of(example_of(item)) not in made


def _marked(tensor: Any, number: int, is_barrier: bool) -> None:
    if type(tensor) is FunctionalTensor:
        mode = get_proxy_mode()
        if mode is not None and (slot := get_proxy_slot(tensor.from_functional(), mode.tracer, None)):
            meta = slot.proxy.node.meta
            meta[_NUMBERS] = (*meta.get(_NUMBERS, ()), number)
            meta.update({BARRIER: True} if is_barrier else {})


def copied(module: Any, copy: Callable[[Any, Node, dict[Node, Node]], None] | None = None) -> Any:
    """With copies of the graphs that its checkpoints hold. `copy` puts one node into the new graph."""
    graph, copies, inner = torch.fx.Graph(), dict[Node, Node](), {}
    for node in module.graph.nodes:
        if node.target is torch.ops.higher_order.tag_activation_checkpoint:
            inner[node.args[0].target] = copied(module.get_submodule(node.args[0].target), copy)
        if copy is None:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        else:
            copy(graph, node, copies)
    made = GraphModule(module, graph)
    for name, body in inner.items():
        body.meta = module.get_submodule(name).meta
        made.set_submodule(name, body)
    return made


def graphs_of(module: Any) -> Iterator[Any]:
    return (inner.graph for inner in module.modules() if isinstance(inner, GraphModule))


def example_of(node: Node) -> Any:
    return node.meta.get("example_value")


def tensors_of(node: Node) -> list[Any]:
    return [leaf for leaf in tree_leaves(example_of(node)) if isinstance(leaf, torch.Tensor)]


def _is_tensor(node: Node) -> bool:
    return isinstance(example_of(node), torch.Tensor)


def has_gradient(node: Node) -> bool:
    """A view that is taken under no_grad claims to require one."""
    is_given = node.op in ("placeholder", "get_attr")
    return any(
        tensor.grad_fn is not None or (tensor.requires_grad and (is_given or not tensor._is_view()))
        for tensor in tensors_of(node)
    )


def _producer(node: Node) -> Node:
    while node.target is operator.getitem and isinstance(node.args[0], Node) and not _is_tensor(node.args[0]):
        node = node.args[0]
    return node


def is_foreign(node: Node) -> bool:
    """Whether its gradient may be other than that of the ATen ops that it runs."""
    node = _producer(node)
    if node.op != "call_function":
        return node.op == "call_module"
    if isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return not str(node.target).startswith("aten.")
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return True
    return getattr(node.target, "__module__", "torch") not in _PLAIN_MODULES
