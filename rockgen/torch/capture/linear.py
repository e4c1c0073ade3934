"""Recognises normalised linear attention with the feature map elu + 1.

It has no softmax and no bounds, so it is not the MLIR matcher's. What follows the feature maps is a ratio of
polynomials, and two of those that agree on random numbers in f64 are the same. So the nodes are run at small sizes.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch.fx import Node

from rockgen.torch import custom_ops
from rockgen.torch.capture.graph_nodes import Kind, example, is_tensor, name_of, value_of
from rockgen.torch.capture.replay import replay
from rockgen.torch.capture.search import Survey
from rockgen.torch.capture.subgraph import Subgraph, leaves_of
from rockgen.torch.fallback import Declined

_RATIONAL = ("add", "mul", "truediv", "div", "reciprocal", "sum", "cumsum", "tril", "masked_fill", "clamp", "clamp_min")
_DIVISIONS = ("truediv", "div", "reciprocal")
_SMALL = 8  # A number up to this may be an axis, and stays as it is.
_GROWTH = 1 << 20
_NEGLIGIBLE_FLOOR = 1e-5
_LAYOUTS = {4: ((0, 1, 2, 3), (0, 2, 1, 3)), 3: ((0, 1, 2, 3),)}


@dataclass(frozen=True)
class LinearAttention:
    result: Node
    operands: tuple[Node, ...] = ()
    members: tuple[Node, ...] = ()
    layout: tuple[int, ...] = ()  # Each is its own inverse.
    result_layout: tuple[int, ...] = ()
    causal: bool = False
    eps: float = 0.0
    reason: str | None = None

    @property
    def shapes(self) -> list[list[int]]:
        shapes = [[*map(example, value_of(node).shape)] for node in self.operands]
        return [
            [(shape if len(shape) == 4 else [shape[0], 1, *shape[1:]])[axis] for axis in self.layout]
            for shape in shapes
        ]

    def arranged(self, function: Any, *tensors: Any) -> Any:
        has_heads = tensors[0].dim() == 4
        operands = ((tensor if has_heads else tensor[:, None]).permute(self.layout) for tensor in tensors)
        output = function(*operands, causal=self.causal, eps=self.eps).permute(self.result_layout)
        return output if has_heads else output[:, 0]

    @property
    def run(self) -> Any:
        dtype = value_of(self.result).dtype
        common = torch.float32 if len({dtype, *(value_of(node).dtype for node in self.operands)}) > 1 else dtype

        def rockgen_linear_attention(*tensors: Any) -> Any:
            return (
                self.arranged(custom_ops.linear_attention, *(tensor.to(common) for tensor in tensors))
                .to(dtype)
                .contiguous()
            )

        return rockgen_linear_attention


def search(survey: Survey) -> Iterator[LinearAttention]:
    features: dict[Node, frozenset[Node]] = {}
    divided: set[Node] = set()
    unexplained: dict[frozenset[Node], Node | None] = {}
    for node, kind in survey.kind.items():
        inputs = survey.inputs[node]
        if name_of(node) == "elu" and kind is Kind.OTHER and is_tensor(node) and node.args and _is_plain_elu(node):
            features[node] = frozenset([node])
        elif kind in (Kind.PRODUCT, Kind.VIEW, Kind.CAST) or (kind is not Kind.OTHER and name_of(node) in _RATIONAL):
            maps = frozenset().union(*(features.get(item, ()) for item in inputs))
            if not 0 < len(maps) <= 2 or unexplained.get(maps, node) is None:
                continue
            features[node] = maps
            if name_of(node) in _DIVISIONS or divided & {*inputs}:
                divided.add(node)
            if len(maps) == 2 and node in divided:
                found = _identify(survey, node, maps, features)
                unexplained[maps] = None if found else node
                yield from [found] if found else []
    reason = "it has the feature maps of linear attention, but does not compute its normalised form"
    yield from (LinearAttention(node, reason=reason) for node in unexplained.values() if node is not None)


def _is_plain_elu(node: Node) -> bool:
    return all(value_of(item) in (1, False) and item is not True for item in (*node.args[1:], *node.kwargs.values()))


def _identify(survey: Survey, result: Node, maps: frozenset[Node], features: dict[Node, Any]) -> LinearAttention | None:
    members: set[Node] = set()
    pending = [result]
    while pending:
        node = pending.pop()
        adds_axis = survey.kind[node] is Kind.VIEW and value_of(node).dim() > value_of(result).dim()
        if node not in members and (
            features.get(node, maps | {result}) <= maps or node in survey.constants or adds_axis
        ):
            members.add(node)
            pending += [] if node in maps else survey.inputs[node]
    ordered = sorted(members, key=survey.position.__getitem__)
    leaves, first, second = (
        leaves_of(ordered),
        *(node.args[0] for node in sorted(maps, key=survey.position.__getitem__)),
    )
    others = [leaf for leaf in leaves if leaf not in (first, second)]
    rank = value_of(result).dim()
    if len(others) != 1 or any(
        value_of(leaf).dim() != rank or not value_of(leaf).is_floating_point() for leaf in leaves
    ):
        return None
    if not all(survey.can_wait(node, result) for node in ordered):
        return None
    # A graph refuses sizes that do not fit it with any kind of exception.
    with suppress(Declined, RuntimeError, IndexError, ValueError), torch._guards.tracing(None), torch.no_grad():
        subgraph = _shrunk(Subgraph.of(ordered, leaves, _grown))
        generator = torch.Generator().manual_seed(0)
        data = [torch.randn(blank.shape, dtype=torch.float64, generator=generator) for blank in subgraph.inputs]
        wanted, by_node = replay(subgraph, data, exact=False), dict(zip(leaves, data, strict=True))
        numbers = [item for step in subgraph.steps if step.name == "add" for item in step.args if type(item) is float]
        layouts = _LAYOUTS.get(rank, ())
        for pair, layout, result_layout, causal, eps in product(
            [(first, second), (second, first)], layouts, layouts, (False, True), (0.0, *numbers)
        ):
            found = LinearAttention(result, (*pair, others[0]), tuple(ordered), layout, result_layout, causal, eps)
            if _agrees(found, [by_node[node] for node in found.operands], wanted):
                return found
    return None


def _agrees(found: LinearAttention, data: list[Any], wanted: Any) -> bool:
    q, k, v = found.shapes
    if not (q[:2] == k[:2] == v[:2] and q[3] == k[3] and k[2] == v[2]) or (found.causal and q[2] != k[2]):
        return False
    output = found.arranged(_reference, *data)
    return output.shape == wanted.shape and torch.allclose(output, wanted, rtol=1e-11, atol=1e-13)


def _reference(q: Any, k: Any, v: Any, *, causal: bool, eps: float) -> Any:
    weights = (torch.nn.functional.elu(q) + 1) @ (torch.nn.functional.elu(k) + 1).mT
    weights = weights.tril() if causal else weights
    return weights @ v / (weights.sum(-1, keepdim=True) + eps)


def _grown(size: Any) -> int:
    """A dynamic size may come to exceed every number in the graph, however small the example's is."""
    is_dynamic = not isinstance(size, int) and size.node.expr.free_symbols
    return example(size) + (_GROWTH if is_dynamic else 0)


def _shrunk(subgraph: Subgraph) -> Subgraph:
    """With small sizes in the same order. Any other large integer could hide its effect at such sizes."""
    large = sorted({size for blank in subgraph.inputs for size in blank.shape if size > _SMALL})
    # Two positions can then be more than _SMALL apart, so a window of that length shows.
    smaller = {size: _SMALL + 2 + rank for rank, size in enumerate(large)}

    def shrink(value: Any) -> Any:
        if isinstance(value, slice):
            return slice(*shrink((value.start, value.stop, value.step)))
        if isinstance(value, list | tuple):
            return type(value)(map(shrink, value))
        if type(value) is int and abs(value) > _SMALL:
            if value not in smaller:
                raise Declined("it holds a number that is no size")
            return smaller[value]
        return value

    steps = []
    for step in subgraph.steps:
        numbers = [item for item in (*step.args, *step.kwargs.values()) if type(item) in (int, float)]
        if step.name.startswith("clamp") and (
            "max" in step.kwargs or not all(abs(n) <= _NEGLIGIBLE_FLOOR for n in numbers)
        ):
            raise Declined("it clips")
        is_sized = step.kind in (Kind.VIEW, Kind.FACTORY)
        if not is_sized and any(abs(number) > _SMALL for number in numbers):
            raise Declined("it holds a number that is no size")
        steps.append(
            replace(step, args=shrink(step.args), kwargs={name: shrink(item) for name, item in step.kwargs.items()})
        )
    return Subgraph(tuple(replace(blank, shape=shrink(blank.shape)) for blank in subgraph.inputs), tuple(steps))
