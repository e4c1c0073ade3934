"""Finds where a graph may hold an attention, and which nodes belong to it. What they mean is the matcher's to say."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rockgen.torch.capture.graph_nodes import (
    BARRIER,
    STORED,
    Kind,
    arguments_of,
    data_inputs,
    example,
    is_tensor,
    kind_of,
    name_of,
    short_axis,
    value_of,
)

SOFTMAXES = ("_softmax", "_safe_softmax")
_EXPONENTIALS = (*SOFTMAXES, "exp", "exp2")
_RATIONAL = ("add", "mul", "div", "reciprocal", "sum", "cumsum", "tril", "masked_fill", "where", "clamp", "clamp_min")
_MAX_LINEAR_NODES = 200
_MAX_UNKNOWN_OPS = 4
_SEE_THROUGH = (Kind.VIEW, Kind.CAST, Kind.POINTWISE, Kind.COMBINING)


@dataclass(frozen=True)
class Site:
    result: Node
    first: Node  # The product of Q and K, or the SDPA.
    second: Node  # The product with V, or the SDPA.
    core: frozenset[Node]  # All that lies on a path from the first product to the result.
    # Of a linear attention. The first is then `first`, `second` is the division or what follows it, and the core
    # starts at both.
    feature_maps: tuple[Node, ...] = ()

    @property
    def scores(self) -> Any:
        """The exponential's value, whose shape tells batch from heads."""
        found = [value_of(node) for node in sorted(self.core) if name_of(node) in _EXPONENTIALS]
        return found[0]

    @property
    def is_shared(self) -> bool:
        """Whether the graph uses the scores or the weights elsewhere too."""
        users = {user for node in self.core - {self.result} for user in node.users} - self.core
        return any(user.op == "output" or (data_inputs(user) and is_tensor(user) and user.users) for user in users)


class Survey:
    """What is known of each node of a graph."""

    def __init__(self, graph: Any) -> None:
        self.kind = {node: kind_of(node) for node in graph.nodes}
        self.inputs = {node: data_inputs(node) for node in graph.nodes}
        self.constants: set[Node] = set()
        self._positional: set[Node] = set()  # Made from indices, lengths or small tensors, as masks are.
        self._scores: set[Node] = set()
        self._weights: set[Node] = set()
        for node, kind in self.kind.items():
            inputs = self.inputs[node]
            if kind not in (Kind.OTHER, Kind.PRODUCT, Kind.SDPA) and all(item in self.constants for item in inputs):
                self.constants.add(node)
            is_index = STORED in node.meta or (is_tensor(node) and not value_of(node).is_floating_point())
            follows = kind in (*_SEE_THROUGH, Kind.GATHER) and self._positional & {*inputs}
            if is_index or follows or node in self.constants or (kind is Kind.POINTWISE and self._is_outer(node)):
                self._positional.add(node)
            if kind is Kind.PRODUCT or (kind in _SEE_THROUGH and self._scores & {*inputs}):
                self._scores.add(node)
                is_exponential = name_of(node) in _EXPONENTIALS or self._weights & {*inputs}
                if kind is not Kind.PRODUCT and is_exponential:
                    self._weights.add(node)

    def _is_outer(self, node: Node) -> bool:
        """Whether it has more elements than any operand, as the difference of a row and a column has."""
        tensors = [node, *self.inputs[node]]
        sizes = [example(value_of(item).numel()) for item in tensors if is_tensor(item)]
        return len(sizes) > 2 and sizes[0] > max(sizes[1:])

    def sites(self) -> Iterator[Site]:
        for node, kind in self.kind.items():
            if kind is Kind.SDPA:
                yield Site(node, node, node, frozenset([node]))
            elif kind is Kind.PRODUCT and (weights := [item for item in operands_of(node) if item in self._weights]):
                yield self._site(node, weights[0])

    def linear_sites(self) -> Iterator[Site]:
        """Each ends at the first node that has two feature maps, a division and a third tensor behind it."""
        behind: dict[Node, set[Node]] = {}
        for node, kind in self.kind.items():
            if name_of(node) == "elu":
                behind[node] = {node}
            elif (kind in (Kind.PRODUCT, Kind.VIEW, Kind.CAST) or name_of(node) in _RATIONAL) and (
                known := [behind[item] for item in self.inputs[node] if item in behind]
            ):
                core = {node}.union(*known)
                maps = tuple(sorted(item for item in core if name_of(item) == "elu"))
                given = {item for inner in core - {*maps} for item in self.inputs[inner]} - core - self._positional
                if len(maps) == 2 and given and any(name_of(item) in ("div", "reciprocal") for item in core):
                    result = self._narrowed(node) or node
                    core.update(item for item in self._only_users(node) if not result < item)
                    yield Site(result, maps[0], node, frozenset(core), maps)
                elif len(maps) <= 2 and len(core) < _MAX_LINEAR_NODES:
                    behind[node] = core

    def halves(self) -> Iterator[tuple[Node, bool]]:
        """Each softmax that lacks one of its two products, and whether it is the first that it has."""
        for node in self.kind:
            if self._is_softmax(node):
                ends, has_first = self._ends(node), node in self._scores
                has_second = any(self.kind[end] is Kind.PRODUCT for end in ends)
                is_given = any(item.op == "placeholder" for item in self._starts(node))
                if not has_second if has_first else has_second and is_given:
                    yield from [(node, has_first)] if has_second or any(end.op == "output" for end in ends) else []

    def interruptions(self) -> Iterator[tuple[Node, Node]]:
        """Each softmax that unknown ops part from one or both of its products, and one of those ops."""
        for node in self.kind:
            if not self._is_softmax(node):
                continue
            *rows, columns = map(example, value_of(node).shape)
            counts, unknown = {prod(rows) * columns, prod(rows) * (columns - 1)}, []  # One column may be a sink.
            for step in (self._starts, self._ends):
                if Kind.PRODUCT in map(self.kind.get, nearest := step(node)):
                    continue
                if not (others := [item for item in sorted(nearest) if self._leads_to_product(item, step, counts)]):
                    break
                unknown += others
            else:
                yield from ((node, item) for item in unknown[:1])

    def _is_softmax(self, node: Node) -> bool:
        """An exponential is taken for one if it is summed, or if it undoes the log of a sum."""
        if name_of(node) not in _EXPONENTIALS or value_of(node).dim() <= 2:
            return False
        if name_of(node) in SOFTMAXES:
            return True
        after, before = self._reach(node, lambda item: item.users), self._reach(node, self.inputs.__getitem__)
        return "sum" in map(name_of, after) or any(name_of(item) in ("_log_softmax", "logsumexp") for item in before)

    def _leads_to_product(self, node: Node, step: Callable[[Node], set[Node]], counts: set[int]) -> bool:
        """Through unknown ops that keep the number of elements, of which the node is the first."""
        pending = {node}
        for _ in range(_MAX_UNKNOWN_OPS):
            alike = [item for item in pending if is_tensor(item) and example(value_of(item).numel()) in counts]
            pending = {found for item in alike for found in step(item)}
            if Kind.PRODUCT in map(self.kind.get, pending):
                return True
        return False

    def _ends(self, node: Node) -> set[Node]:
        return self._opaque(self._reach(node, lambda item: item.users))

    def _starts(self, node: Node) -> set[Node]:
        return self._opaque(self._reach(node, self.inputs.__getitem__))

    def _opaque(self, nodes: set[Node]) -> set[Node]:
        return {item for item in nodes if self.kind[item] not in _SEE_THROUGH}

    def _reach(self, node: Node, neighbours: Any) -> set[Node]:
        seen: set[Node] = set()
        pending = [node]
        while pending:
            fresh = set(neighbours(pending.pop())) - seen
            seen |= fresh
            pending += [item for item in fresh if self.kind[item] in _SEE_THROUGH]
        return seen

    def _site(self, second: Node, weights: Node) -> Site:
        region = self._ancestors([weights])
        exponents = self._ancestors([node for node in region if name_of(node) in _EXPONENTIALS])
        first = next(node for node in exponents if self.kind[node] is Kind.PRODUCT)
        result = second
        if not any(name_of(node) in SOFTMAXES for node in region):
            result = self._division_after(second) or second
        result = self._narrowed(result) or result
        core = {first}
        for node in sorted(self._ancestors([weights, result])):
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

    def _only_users(self, node: Node) -> Iterator[Node]:
        """The chain of a node's only users, as far as views and casts lead."""
        while len(users := [user for user in node.users if is_tensor(user) or user.op == "output"]) == 1:
            node = users[0]
            yield node
            if self.kind[node] not in (Kind.VIEW, Kind.CAST):
                break

    def leads_to(self, node: Node, product: Node) -> bool:
        """Whether only that product reads these weights, through views and casts."""
        return node in self._weights and product in self._only_users(node)

    def _division_after(self, node: Node) -> Node | None:
        users = (user for user in self._only_users(node) if name_of(user) in ("div", "mul"))
        return next((user for user in users if self._weights & {*self.inputs[user]}), None)

    def _narrowed(self, node: Node) -> Node | None:
        for user in self._only_users(node):
            before, after = value_of(node), value_of(user)
            if self.kind[user] is Kind.CAST:
                is_narrower = after.is_floating_point() and 1 < after.itemsize < before.itemsize
                return user if is_narrower and after.device == before.device else None
            if name_of(user) not in ("view", "_unsafe_view"):
                break
        return None

    def cut(self, site: Site, *, masks: bool, operands: bool) -> list[Node]:
        """The site's nodes in order, with those that make its masks and those that arrange Q, K and V, if asked."""
        pending = []
        for node in site.core:
            for item in self.inputs[node]:
                if site.feature_maps:
                    is_operand = item not in self._positional
                else:
                    is_operand = node in (site.first, site.second) and item in operands_of(node)
                if item not in site.core and (operands if is_operand else masks):
                    pending.append((item, is_operand))
        members, seen = set(site.core), set()
        while pending:
            node, is_operand = entry = pending.pop()
            is_open = entry not in seen and BARRIER not in node.meta
            if is_open and (self._arranges(node) if is_operand else self._makes_mask(node)):
                seen.add(entry)
                members.add(node)
                is_scaling = self.kind[node] is Kind.POINTWISE
                pending += [
                    (item, is_operand and (item not in self.constants if is_scaling else number == 0))
                    for number, item in enumerate(self.inputs[node])
                ]
        return self._without_leading_slices(sorted(members))

    def _arranges(self, node: Node) -> bool:
        kind = self.kind[node]
        if kind is Kind.CAST:
            source = value_of(node.args[0])
            return source.is_floating_point() and 1 < source.itemsize <= value_of(node).itemsize
        if name_of(node) in ("mul", "div"):
            data = [item for item in self.inputs[node] if item not in self.constants or value_of(item).dim()]
            return len(data) == 1 and (name_of(node) == "mul" or data[0] is node.args[0])
        return kind in (Kind.VIEW, Kind.GATHER)

    def _makes_mask(self, node: Node) -> bool:
        if node in self.constants or self.kind[node] is Kind.VIEW:
            return True
        is_local = self.kind[node] in (Kind.CAST, Kind.POINTWISE, Kind.GATHER) or short_axis(node) is not None
        return (is_local or name_of(node) in ("slice_scatter", "select_scatter")) and node in self._positional

    def _without_leading_slices(self, members: list[Node]) -> list[Node]:
        """A slice of an input costs nothing, and outside the cut the size of its buffer does not matter."""
        inside = set(members)
        for node in members:
            if name_of(node) in ("slice", "select") and node.args[0] not in inside:
                value, whole = value_of(node), value_of(node.args[0])
                is_lengths = not value.is_floating_point() and value.itemsize > 1
                if not is_lengths and not statically_known_true(value.numel() == whole.numel()):
                    inside.remove(node)
        return [node for node in members if node in inside]


def operands_of(node: Node) -> list[Node]:
    """Of a product or an SDPA, less the tensor that it adds to the scores."""
    given = arguments_of(node)
    names = ("query", "key", "value") if "query" in given else ("batch1", "batch2") if "batch1" in given else ()
    return [given[name] for name in names] or list(node.args[:2])
