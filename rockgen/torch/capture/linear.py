"""Recognises normalised linear attention with the feature map elu + 1.

What follows the feature maps is a ratio of polynomials, and two of those that agree on random numbers in f64 are the
same. So the nodes are run with a small prime in the place of each size.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations, product
from math import prod
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rockgen.torch import custom_ops
from rockgen.torch.capture import reshapes
from rockgen.torch.capture.graph_nodes import Kind, arguments_of, example, is_tensor, name_of, value_of
from rockgen.torch.capture.search import Survey
from rockgen.torch.fallback import Declined

_RATIONAL = ("add", "mul", "div", "reciprocal", "sum", "cumsum", "tril", "masked_fill", "where")
_DIVISIONS = ("div", "reciprocal")
# With these alone, a mask has no feature that small sizes would hide.
_OF_MASKS = ("tril", "triu", "lt", "le", "gt", "ge", "eq", "ne", "logical_not", "bitwise_not")
_RESHAPES = ("view", "_unsafe_view", "squeeze", "unsqueeze", "alias", "detach", "clone", "slice")
_PRIMES = (3, 5, 7, 11, 13, 17)
_LAYOUTS = {4: ((0, 1, 2, 3), (0, 2, 1, 3)), 3: ((0, 1, 2, 3),)}


@dataclass(frozen=True)
class LinearAttention:
    result: Node
    operands: tuple[Node, ...] = ()
    layout: tuple[int, ...] = ()  # Each is its own inverse.
    result_layout: tuple[int, ...] = ()
    causal: bool = False
    eps: float = 0.0
    reason: str | None = None

    @property
    def shapes(self) -> list[list[int]]:
        return [self.arranged_shape([*map(example, value_of(node).shape)]) for node in self.operands]

    def arranged_shape(self, shape: Sequence[int]) -> list[int]:
        return [(shape if len(shape) == 4 else [shape[0], 1, *shape[1:]])[axis] for axis in self.layout]

    def arranged(self, function: Any, *tensors: Any) -> Any:
        has_heads = tensors[0].dim() == 4
        operands = ((tensor if has_heads else tensor[:, None]).permute(self.layout) for tensor in tensors)
        output = function(*operands, causal=self.causal, eps=self.eps).permute(self.result_layout)
        return output if has_heads else output[:, 0]

    @property
    def run(self) -> Any:
        value = value_of(self.result)
        dtype, order = value.dtype, reshapes.memory_order(value)
        common = torch.float32 if len({dtype, *(value_of(node).dtype for node in self.operands)}) > 1 else dtype

        def rockgen_linear_attention(*tensors: Any) -> Any:
            output = self.arranged(custom_ops.linear_attention, *(tensor.to(common) for tensor in tensors))
            return reshapes.in_order(output.to(dtype), order)

        return rockgen_linear_attention


def search(survey: Survey) -> Iterator[LinearAttention]:
    features: dict[Node, frozenset[Node]] = {}
    divided: set[Node] = set()
    unexplained: dict[frozenset[Node], Node | None] = {}
    for node, kind in survey.kind.items():
        inputs = survey.inputs[node]
        if name_of(node) == "elu" and all(item == 1 for item in node.args[1:]):
            features[node] = frozenset([node])
        elif kind in (Kind.PRODUCT, Kind.VIEW, Kind.CAST) or name_of(node) in (*_RATIONAL, "clamp", "clamp_min"):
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


def _identify(survey: Survey, result: Node, maps: frozenset[Node], features: dict[Node, Any]) -> LinearAttention | None:
    members: set[Node] = set()
    pending = [result]
    while pending:
        node = pending.pop()
        is_inner = features.get(node, maps | {result}) <= maps or node in survey.constants
        if node not in members and (is_inner or _is_made_for_product(survey, node, value_of(result).dim())):
            members.add(node)
            pending += [] if node in maps else survey.inputs[node]
    first, second = (node.args[0] for node in sorted(maps))
    others = {item for node in members - maps for item in survey.inputs[node]} - members
    leaves, rank = list(dict.fromkeys([first, second, *others])), value_of(result).dim()
    if len(others) != 1 or any(value_of(leaf).dim() != rank for leaf in leaves):
        return None
    with suppress(Declined), unset_fake_temporarily(), torch.no_grad():
        small = _SmallGraph(leaves, survey)
        wanted = [small.run(node) for node in sorted(members)][-1]
        numbers = [item for node in members if name_of(node) == "add" for item in node.args if type(item) is float]
        layouts = _LAYOUTS.get(rank, ())
        for pair, layout, result_layout, causal, eps in product(
            [(first, second), (second, first)], layouts, layouts, (False, True), (0.0, *numbers)
        ):
            found = LinearAttention(result, (*pair, *others), layout, result_layout, causal, eps)
            if eps >= 0 and _agrees(found, [small.values[node] for node in found.operands], wanted):
                return found
    return None


def _is_made_for_product(survey: Survey, node: Node, rank: int) -> bool:
    """Whether it is one of the views that matmul and einsum make of V."""
    if survey.kind[node] is not Kind.VIEW:
        return False
    return value_of(node).dim() != rank or value_of(node.args[0]).dim() > rank or name_of(node) in ("expand", "clone")


def _agrees(found: LinearAttention, data: list[Any], wanted: Any) -> bool:
    q, k, v = (found.arranged_shape(tensor.shape) for tensor in data)
    if not (q[:2] == k[:2] == v[:2] and q[3] == k[3] and k[2] == v[2]) or (found.causal and q[2] != k[2]):
        return False
    output = found.arranged(_reference, *data)
    return output.shape == wanted.shape and torch.allclose(output, wanted, rtol=1e-11, atol=1e-13)


def _reference(q: Any, k: Any, v: Any, *, causal: bool, eps: float) -> Any:
    weights = (torch.nn.functional.elu(q) + 1) @ (torch.nn.functional.elu(k) + 1).mT
    weights = weights.tril() if causal else weights
    return weights @ v / (weights.sum(-1, keepdim=True) + eps)


class _SmallGraph:
    def __init__(self, leaves: Sequence[Node], survey: Survey) -> None:
        self._survey = survey
        sizes = {str(size): size for leaf in leaves for size in value_of(leaf).shape if str(size) != "1"}
        self._sizes = dict(zip(_PRIMES, sizes.values(), strict=False))
        generator = torch.Generator().manual_seed(0)
        self.values = {
            leaf: torch.randn([*map(self._small, value_of(leaf).shape)], dtype=torch.float64, generator=generator)
            for leaf in leaves
        }

    def run(self, node: Node) -> Any:
        self.values[node] = self._result(node, name_of(node), self._survey.kind[node], value_of(node))
        return self.values[node]

    def _result(self, node: Node, name: str, kind: Kind, known: Any) -> Any:
        given = arguments_of(node)
        dtype = torch.float64 if known.is_floating_point() else known.dtype
        if name == "arange" and "start" not in given:
            return torch.arange(self._small(known.shape[0]))
        if kind is Kind.FACTORY and (fill := {"ones": 1, "zeros": 0}.get(name.removesuffix("_like"))) is not None:
            return torch.full([*map(self._small, known.shape)], fill, dtype=dtype)
        if name == "scalar_tensor" and given["s"] == 0:
            return torch.zeros((), dtype=dtype)
        source = self.values.get(node.args[0]) if node.args and is_tensor(node.args[0]) else None
        if source is None:
            raise Declined("it has an unusual constant")
        if kind is Kind.CAST and (known.is_floating_point() or node in self._survey.constants):
            return source.to(dtype)
        if name in _RESHAPES and statically_known_true(known.numel() == value_of(node.args[0]).numel()):
            return source.reshape(self._regrouped(source.shape, known.shape))
        if name == "expand":
            padded = [*[1] * (known.dim() - source.dim()), *source.shape]
            return source.expand(
                [self._small(n) if own == 1 else own for own, n in zip(padded, known.shape, strict=True)]
            )
        numbers = [item for key, item in given.items() if not is_tensor(item) and key not in ("dim", "dims", "dtype")]
        is_plain = all(type(item) in (bool, int, float) and abs(item) <= 1 for item in numbers)
        allowed = _OF_MASKS if node in self._survey.constants else (*_RATIONAL, "elu", "bmm", "mm")
        if name not in ("permute", "transpose", "t") and not (name in allowed and is_plain):
            raise Declined("it does more than linear attention does")
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self.values.__getitem__)
        return node.target(*args, **{key: item for key, item in kwargs.items() if key != "dtype"})

    def _small(self, size: Any) -> int:
        found = [prime for prime, own in {1: 1, **self._sizes}.items() if statically_known_true(own == size)]
        if not found:
            raise Declined("it holds a number that is no size")
        return found[0]

    def _regrouped(self, shape: Sequence[int], wanted: Sequence[Any]) -> list[int]:
        """Each new axis takes the next whole axes, and perhaps some factors of one more."""
        axes = [[p for p in self._sizes for power in range(1, 5) if size % p**power == 0] for size in shape if size > 1]
        found = []
        for size in wanted:
            taken: list[int] = []
            while not statically_known_true(self._large(taken) == size):
                if not axes:
                    raise Declined("it cuts an axis")
                parts = (part for count in range(1, len(axes[0])) for part in combinations(axes[0], count))
                last = next((part for part in parts if statically_known_true(self._large([*taken, *part]) == size)), ())
                for prime in last or list(axes[0]):
                    taken.append(prime)
                    axes[0].remove(prime)
                axes = [axis for axis in axes if axis]
            found.append(prod(taken))
        return found

    def _large(self, primes: Sequence[int]) -> Any:
        return prod(self._sizes[prime] for prime in primes)
