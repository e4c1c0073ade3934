"""Keeps a graph's 16-bit rounding of the sum of a score and a mask.

Scores stay in f32, which is the graph's result up to rounding. But beside -65504 an f16 has steps of 32, which erase
the scores, so a row with every key masked has equal weights.
"""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence

from rockgen.core.dtypes import DTYPES
from rockgen.passes.match.ceilings import LOWEST
from rockgen.passes.match.graph_ops import Element
from rockgen.passes.match.nodes import Node, operation, recurse
from rockgen.passes.match.simplify import apply, summands


def with_roundings(score: Node, origins: Mapping[Node, Sequence[Element]]) -> Node:
    """`origins` has the tensors that each node stands for, and so the casts that evaluation dropped."""

    def is_f16_score(node: Node) -> bool:
        return any(own.type == "f16" for own, _ in origins.get(node, ()))

    def step(node: Node) -> Generator[Node, Node, Node]:
        followed, args = summands(node), []
        for arg in node.args:
            args.append((yield arg) if arg in followed else arg)
        built = node if tuple(args) == node.args else apply(node.op, node.type, *args)
        is_sum = node.op in ("add", "sub") and (node.is_computed or all(arg.constant is None for arg in args))
        types = [node.type] * is_sum + [own.type for own, _ in origins.get(node, ()) if own.type != node.type]
        narrow = next((name for name in types if DTYPES[name].is_float and DTYPES[name].bits == 16), None)
        if narrow is None and node.op == "add" and any(map(is_f16_score, node.args)) and any(map(_is_f16_mask, args)):
            return operation("add", "f16", *args)  # It is not rounded, but its mask is judged by the scores' type.
        return apply("round", narrow, built) if narrow and node.is_float else built

    return recurse(step, score, {})


def _is_f16_mask(node: Node) -> bool:
    return node.op == "select" and {arg.constant for arg in node.args[1:]} == {0, LOWEST["f16"]}
