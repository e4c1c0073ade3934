"""Puts a spec, or a call of one of our ops, into the words of a Finding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch.fx import Node

from rockgen.core.expr import product
from rockgen.core.masks import RULES
from rockgen.core.spec import HEAD, HEAD_DIM, AttentionSpec, Score
from rockgen.torch.capture.graph_nodes import (
    Kind,
    arguments_of,
    example,
    is_tensor,
    kind_of,
    name_of,
    source_of,
    storage_of,
    tensor_inputs,
    value_of,
)
from rockgen.torch.capture.search import Site, operands_of
from rockgen.torch.findings import Finding, variant_of

# The causal switch comes first, then the masks that need it, and then the others.
_MASKS = sorted(RULES, key=lambda name: (name != "causal", RULES[name].needs != "causal"))
_OPTIONS = (*_MASKS, "block_table", "block_mask", "sinks", "softcap")
_CONVERSIONS = ("arith.extf", "arith.truncf")
_OF_SOFT_CAP = ("product", "arith.constant", "arith.mulf", "math.tanh", *_CONVERSIONS)
_READS_BIAS = "the kernel reads a bias or an explicit mask"


def describe(site: Site, spec: AttentionSpec, unfolded: list[str], leaves: Mapping[int, Node]) -> Finding:
    options = {"block_table": spec.block_table, "block_mask": spec.blocks, "sinks": spec.sinks}
    folded = _folded(spec.masks.given | options | {"softcap": spec.score and _soft_cap(spec.score)})
    if site.feature_maps:
        shapes = spec.queries.shape, spec.keys.shape, spec.values.shape
        return replace(_finding(site.second, *shapes, folded, False), variant="linear")
    k, v = spec.keys.buffer, spec.values.buffer
    is_latent = "input" in k and "input" in v and spec.head_dim_v < spec.keys.shape[HEAD_DIM]
    is_latent = is_latent and _is_part_of(leaves[v["input"]], leaves[k["input"]])
    is_latent = is_latent and (k["input"] != v["input"] or spec.values.layout.offset == spec.keys.layout.offset)
    read = [view.buffer.get("input") for view in spec.score_inputs]
    if not is_latent and "input" in v and spec.values.shape[HEAD] == 1:
        is_latent = _is_half_of_keys(leaves[v["input"]], site, [leaves[n] for n in read if n is not None])
    finding = _finding(site.second, spec.queries.shape, spec.keys.shape, spec.values.shape, folded, is_latent)
    finding.shape["Sk"] = spec.key_count
    finding.unfolded += unfolded
    if any(view.varies_along(axis) for view in spec.broadcast_inputs for axis in range(4)):
        finding.unfolded.append(_READS_BIAS)
    elif spec.score and any(node.op not in _OF_SOFT_CAP for node in spec.score.value.nodes()):
        finding.unfolded.append("the kernel does other work on each score")
    if site.is_shared:
        finding.unfolded.append(
            "the graph uses the scores or the weights elsewhere too, so PyTorch still computes them"
        )
    return finding


def describe_operands(node: Node, q: Node, k: Node, v: Node, folded: list[str]) -> Finding:
    shapes = [[1, 1, *map(example, value_of(item).shape)][-4:] for item in (q, k, v)]
    return _finding(node, shapes[0], shapes[1], shapes[2], folded, shapes[2][3] < shapes[1][3] and _is_part_of(v, k))


def describe_own_op(node: Node) -> Finding | None:
    op = getattr(node.target, "overloadpacket", None)
    if op not in (torch.ops.rockgen.attention, torch.ops.rockgen.attention_lse, torch.ops.rockgen.linear_attention):
        return None
    given = arguments_of(node)
    if given.get("diagonal") is not None:
        given["prefix_offset"] = given["diagonal"]
    given["causal"] = given.get("causal") or given.get("prefix_offset") is not None
    finding = describe_operands(node, given["q"], given["k"], given["v"], _folded(given))
    finding.unfolded += [_READS_BIAS] * (given.get("bias") is not None)
    if op is torch.ops.rockgen.linear_attention:
        finding.variant = "linear"
    elif given.get("block_table") is not None:
        finding.shape["Sk"] *= example(value_of(given["block_table"]).shape[1])
    return finding


def _soft_cap(score: Score) -> float | None:
    """The c of a c * tanh(...) of the product."""
    caps: dict[int, float] = {}
    for node in score.value.nodes():
        inner = next((caps[id(arg)] for arg in node.args if id(arg) in caps), None)
        factors = [arg.value for arg in node.args if arg.op == "arith.constant"]
        if node.op == "math.tanh" and node.uses(product()):
            caps[id(node)] = 1.0
        elif inner is not None and (node.op in _CONVERSIONS or (node.op == "arith.mulf" and factors)):
            caps[id(node)] = inner * prod(factors)
    return next(reversed(caps.values()), None)


def _folded(options: dict[str, Any]) -> list[str]:
    present = [name for name in _OPTIONS if options.get(name) is not None and options[name] is not False]
    return [f"{name}={options[name]:g}" if type(options[name]) in (int, float) else name for name in present]


def _finding(
    node: Node, q: Sequence[int], k: Sequence[int], v: Sequence[int], folded: list[str], is_latent: bool
) -> Finding:
    kv_heads = max(k[1], v[1])
    variant = variant_of(
        q[1], kv_heads, is_latent=is_latent, is_paged="block_table" in folded, is_sparse="block_mask" in folded
    )
    shape = {"B": q[0], "Hq": q[1], "Hkv": kv_heads, "Sq": q[2], "Sk": k[2], "D": q[3], "Dv": v[3]}
    return Finding(source_of(node), variant, shape, folded)


def _is_part_of(values: Node, keys: Node) -> bool:
    """Whether V starts where K does, or K is V with more columns joined to it."""
    while kind_of(keys) is Kind.VIEW and is_tensor(keys.args[0]) and storage_of(keys) != storage_of(values):
        keys = keys.args[0]
    if name_of(keys) == "cat" and storage_of(keys) != storage_of(values):
        keys = keys.args[0][0]
    starts = [example(value_of(node).storage_offset()) for node in (keys, values)]
    return storage_of(keys) == storage_of(values) and starts[0] == starts[1]


def _is_half_of_keys(values: Node, site: Site, added: list[Node]) -> bool:
    """Whether the scores are the sum of two products, one of which takes V for its keys."""
    sources = [_source(node, (Kind.VIEW, Kind.CAST, Kind.POINTWISE)) for node in added]
    products = [node for node in sources if kind_of(node) is Kind.PRODUCT]
    operands = [item for node in (site.first, *products) for item in operands_of(node)[:2]]
    return bool(products) and _source(values) in map(_source, operands)


def _source(node: Node, through: tuple[Kind, ...] = (Kind.VIEW, Kind.CAST)) -> Node:
    while kind_of(node) in through and (inputs := tensor_inputs(node)):
        node = inputs[0]
    return node
