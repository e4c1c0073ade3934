"""Finds where a graph may hold an attention, and which nodes belong to it. What they mean is the matcher's to say."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols, statically_known_true

from rockgen.torch.capture.graph_nodes import (
    Kind,
    data_inputs,
    is_tensor,
    kind_of,
    name_of,
    storage_of,
    value_of,
    written_by,
)
from rockgen.torch.fallback import Declined

_EXPONENTIALS = ("softmax", "exp", "exp2")
_DIVISIONS = ("truediv", "div", "divide", "true_divide")
_SEE_THROUGH = (Kind.VIEW, Kind.CAST, Kind.POINTWISE, Kind.COMBINING)


@dataclass(frozen=True)
class Site:
    result: Node
    first: Node  # The product of Q and K, or the SDPA.
    second: Node  # The product with V, or the SDPA.
    core: frozenset[Node]  # All that lies on a path from the first product to the result.


class Survey:
    """What is known of each node of a graph."""

    def __init__(self, graph: Any) -> None:
        self.position = {node: number for number, node in enumerate(graph.nodes)}
        self.kind = {node: kind_of(node) for node in self.position}
        self.inputs = {node: data_inputs(node) for node in self.position}
        self.writes: dict[int | None, list[int]] = defaultdict(list)
        self.constants: set[Node] = set()
        self._positional: set[Node] = set()  # Made from indices, lengths or constants, as masks are.
        self._scores: set[Node] = set()
        self._weights: set[Node] = set()
        for node, kind in self.kind.items():
            for written in written_by(node):
                self.writes[storage_of(written)].append(self.position[node])
            inputs = self.inputs[node]
            if kind not in (Kind.OTHER, Kind.PRODUCT, Kind.SDPA) and all(item in self.constants for item in inputs):
                self.constants.add(node)
            is_index = is_tensor(node) and not value_of(node).is_floating_point()
            if is_index or node in self.constants or (kind in _SEE_THROUGH and self._positional & {*inputs}):
                self._positional.add(node)
            if kind is Kind.PRODUCT or (kind in _SEE_THROUGH and self._scores & {*inputs}):
                self._scores.add(node)
                is_exponential = name_of(node) in _EXPONENTIALS or self._weights & {*inputs}
                if kind is not Kind.PRODUCT and is_exponential:
                    self._weights.add(node)

    def sites(self) -> Iterator[Site]:
        for node, kind in self.kind.items():
            if kind is Kind.SDPA:
                yield Site(node, node, node, frozenset([node]))
            elif kind is Kind.PRODUCT and (weights := [item for item in self.inputs[node] if item in self._weights]):
                yield self._site(node, weights[0])

    def _site(self, second: Node, weights: Node) -> Site:
        region = self._ancestors([weights])
        exponents = self._ancestors([node for node in region if name_of(node) in _EXPONENTIALS])
        first = next(node for node in exponents if self.kind[node] is Kind.PRODUCT)
        result = second
        if not any(name_of(node) == "softmax" for node in region):
            result = self._division_after(second) or second
        if len(result.users) == 1 and self._narrows(user := next(iter(result.users))):
            result = user
        core = {first}
        for node in sorted(self._ancestors([weights, result]), key=self.position.__getitem__):
            if core & {*self.inputs[node]} and (self.kind[node] is not Kind.PRODUCT or node is second):
                core.add(node)
        return Site(result, first, second, frozenset(core))

    def _ancestors(self, roots: list[Node]) -> list[Node]:
        """Back to the nearest products, the first operand's before the second's."""
        found: dict[Node, None] = {}
        pending = roots[::-1]
        while pending:
            node = pending.pop()
            if node not in found and node in self._scores:
                found[node] = None
                pending += self.inputs[node][::-1] if self.kind[node] is not Kind.PRODUCT else []
        return list(found)

    def _division_after(self, node: Node) -> Node | None:
        while len(node.users) == 1 and self.kind[user := next(iter(node.users))] in _SEE_THROUGH:
            if name_of(user) in (*_DIVISIONS, "mul") and self._weights & {*self.inputs[user]}:
                return user
            if self.kind[user] not in (Kind.VIEW, Kind.CAST):
                break
            node = user
        return None

    def _narrows(self, node: Node) -> bool:
        if self.kind[node] is not Kind.CAST or not value_of(node).is_floating_point():
            return False
        return value_of(node).element_size() < value_of(node.args[0]).element_size()

    def cut(self, site: Site, *, masks: bool, operands: bool, kept: frozenset[Node] = frozenset()) -> list[Node]:
        """The site's nodes in order, with those that make its masks and those that arrange Q, K and V, if asked.

        Slices of the `kept` tensors are never left outside.
        """
        if not all(self.can_wait(node, site.result) for node in site.core):
            raise Declined("a tensor is changed in place while the attention is computed")
        pending = []
        for node in site.core:
            for item in self.inputs[node]:
                is_operand = node in (site.first, site.second) and item not in _added_inputs(node)
                if item not in site.core and (operands if is_operand else masks):
                    pending.append((item, is_operand))
        members, seen = set(site.core), set()
        while pending:
            node, is_operand = entry = pending.pop()
            belongs = self._arranges(node) if is_operand else self._makes_mask(node)
            if entry not in seen and belongs and self.can_wait(node, site.result):
                seen.add(entry)
                members.add(node)
                pending += [(item, is_operand and number == 0) for number, item in enumerate(self.inputs[node])]
        return self._without_leading_slices(sorted(members, key=self.position.__getitem__), kept)

    def _arranges(self, node: Node) -> bool:
        kind = self.kind[node]
        if kind is Kind.CAST:
            source = value_of(node.args[0])
            return source.is_floating_point() and 1 < source.element_size() <= value_of(node).element_size()
        if kind is Kind.POINTWISE:
            return name_of(node) in ("mul", *_DIVISIONS) and len(self.inputs[node]) == 1 and _scales(node)
        return kind in (Kind.VIEW, Kind.GATHER)

    def _makes_mask(self, node: Node) -> bool:
        kind = self.kind[node]
        if node in self.constants and _depends_on_extents(node):
            return False
        if node in self.constants or kind is Kind.VIEW:
            return True
        if kind is Kind.GATHER:
            return all(item in self.constants for item in self.inputs[node][1:])
        return (
            kind in (Kind.CAST, Kind.POINTWISE) and node in self._positional and all(map(is_tensor, self.inputs[node]))
        )

    def can_wait(self, node: Node, until: Node) -> bool:
        """Whether the node gives the same when it is computed as late as `until`."""
        storages = {storage_of(item) for item in (node, *self.inputs[node]) if is_tensor(item)}
        if self.kind[node] in (Kind.VIEW, Kind.CAST) and len(storages) == 1:
            return True
        start, end = self.position[node], self.position[until]
        return not any(start < write < end for storage in storages for write in self.writes.get(storage, ()))

    def _without_leading_slices(self, members: list[Node], kept: frozenset[Node]) -> list[Node]:
        """A slice of an input costs nothing, and outside the cut the size of its buffer does not matter."""
        inside = set(members)
        for node in members:
            inputs = self.inputs[node]
            if self.kind[node] is Kind.VIEW and name_of(node) in ("getitem", "narrow", "select") and inputs:
                value, whole = value_of(node), value_of(inputs[0])
                is_lengths = not value.is_floating_point() and value.element_size() > 1
                if (
                    not {inputs[0]} & (inside | kept)
                    and not is_lengths
                    and not statically_known_true(value.numel() == whole.numel())
                ):
                    inside.remove(node)
        return [node for node in members if node in inside]


def _depends_on_extents(node: Node) -> bool:
    """Whether a dynamic size decides the values of a constant, and not only how many it has."""
    is_dynamic = any(has_free_symbols(value_of(item)) for item in node.all_input_nodes if _has_sizes(item))
    if not is_dynamic or kind_of(node) in (Kind.COMBINING, Kind.GATHER):
        return is_dynamic
    name = name_of(node)
    if name not in ("getitem", "narrow", "select"):
        return False
    index = node.args[1] if name == "getitem" else node.args[2:3] or tuple(node.kwargs.values())
    starts = [
        item.start if isinstance(item, slice) else item for item in (index if isinstance(index, tuple) else [index])
    ]
    return any(isinstance(start, Node) or (isinstance(start, int) and start < 0) for start in starts)


def _has_sizes(node: Node) -> bool:
    return isinstance(value_of(node), torch.Tensor | torch.SymInt)


def _added_inputs(node: Node) -> list[Any]:
    if name_of(node) == "baddbmm":
        return [node.args[0] if node.args else node.kwargs["input"]]
    return [*node.args[3:4], node.kwargs.get("attn_mask")] if kind_of(node) is Kind.SDPA else []


def _scales(node: Node) -> bool:
    is_product = name_of(node) == "mul" and len(node.all_input_nodes) == sum(isinstance(x, Node) for x in node.args)
    return not node.kwargs and (is_product or is_tensor(node.args[0]))
