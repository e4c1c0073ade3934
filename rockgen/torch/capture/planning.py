"""Decides, for each attention in a graph, what runs in its place."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from rockgen.core.json_form import from_data
from rockgen.core.spec import KEY, AttentionSpec
from rockgen.torch import fallback, sdpa
from rockgen.torch.capture import describing, fused, linear
from rockgen.torch.capture.graph_nodes import (
    Kind,
    example,
    is_tensor,
    name_of,
    named_arguments,
    remove_local_writes,
    source_of,
    storage_of,
    value_of,
)
from rockgen.torch.capture.matches import match_of
from rockgen.torch.capture.search import Site, Survey
from rockgen.torch.capture.sizes import Probing, Symbols, Tie, resolve, symbols_in
from rockgen.torch.capture.spec_call import SpecCall
from rockgen.torch.capture.stored import StoredTensor, is_stored
from rockgen.torch.capture.subgraph import SDPA_PARAMETERS, Subgraph, leaves_of
from rockgen.torch.fallback import Declined
from rockgen.torch.findings import Finding

_HINTS_OF_ATTENTION = ("softmax", "exp", "exp2", "exp_", "scaled_dot_product_attention", "elu")


@dataclass
class Plan:
    """`function(*arguments)` takes the place of `result`, and of those `members` that nothing else uses."""

    finding: Finding
    result: Node
    function: Callable[..., Any] | None = None
    arguments: Sequence[Any] = ()
    members: Sequence[Node] = ()
    stored: list[StoredTensor] = field(default_factory=list)


def plan_graph(module: Any, inputs: Sequence[Any], *, explaining: bool) -> list[Plan]:
    """When `explaining`, an attention that must stay with PyTorch is matched all the same."""
    graph, plans = module.graph, []
    if any(name_of(node) in _HINTS_OF_ATTENTION for node in graph.nodes):
        remove_local_writes(graph)
        module.recompile()
        planner = _Planner(graph, inputs, explaining)
        plans = [*map(planner.plan, planner.survey.sites()), *planner.linear_plans()]
    plans += [Plan(finding, node) for node in graph.nodes if (finding := describing.describe_own_op(node))]
    for node in graph.nodes:
        if found := fused.replacement(node):
            plans.append(Plan(found[0], node, None if found[0].reason else found[1], found[2], [node]))
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(inner := getattr(module, node.target, None), torch.fx.GraphModule):
            reason = "it is inside a checkpoint, a condition or another higher-order op"
            plans += [
                Plan(Finding(source_of(site.second), reason=reason), node) for site in Survey(inner.graph).sites()
            ]
    position = {node: number for number, node in enumerate(graph.nodes)}
    return sorted(plans, key=lambda plan: position[plan.result])


class _Planner:
    def __init__(self, graph: Any, inputs: Sequence[Any], explaining: bool) -> None:
        self.survey, self._symbols, self._explaining = Survey(graph), Symbols(graph), explaining
        placeholders = [node for node in graph.nodes if node.op == "placeholder"]
        self._stored = {
            node: (position, tensor)
            for position, (node, tensor) in enumerate(zip(placeholders, inputs, strict=False))
            if is_stored(node, tensor) and storage_of(node) not in self.survey.writes
        }

    def plan(self, site: Site) -> Plan:
        reason = _refusal(site.result) or next(filter(None, map(_dropout, site.core)), None)
        plan = Plan(Finding(source_of(site.second)), site.result)
        if reason is None or self._explaining:
            try:
                plan = self._best_plan(site)
            except Declined as refusal:
                reason = reason or str(refusal)
        plan.finding.reason = reason
        return plan if reason is None else Plan(plan.finding, site.result)

    def linear_plans(self) -> Iterator[Plan]:
        for found in linear.search(self.survey):
            finding = describing.describe_linear(found)
            finding.reason = found.reason or _refusal(found.result)
            yield Plan(finding, found.result, None if finding.reason else found.run, found.operands, found.members)

    def _best_plan(self, site: Site) -> Plan:
        """The more of the graph the matcher sees, the more it folds. What it cannot take is left outside the cut."""
        self._symbols.fix_heads(site)
        is_sdpa, reasons = self.survey.kind[site.first] is Kind.SDPA, []
        kept = frozenset(() if symbols_in(site.first) or symbols_in(site.result) else self._stored)
        tried: list[list[Node]] = []
        for masks, operands in ((True, True), (True, False), (False, True), (False, False)):
            members = self.survey.cut(site, masks=masks, operands=operands, kept=kept)
            if members in tried:
                continue
            tried.append(members)
            try:
                plan = self._matched(site, members)
            except Declined as refusal:
                reasons.append(str(refusal))
                continue
            if reasons:
                outside = "how Q, K and V are arranged" if masks else "how the mask is made"
                plan.finding.unfolded.append(f"{outside} is left to PyTorch, as with it {reasons[0]}")
            return plan
        if is_sdpa:
            return _plain_sdpa(site.result, reasons[0])
        raise Declined(reasons[-1])

    def _matched(self, site: Site, members: list[Node]) -> Plan:
        leaves = leaves_of(members)
        if not all(map(storage_of, leaves)):
            raise Declined("it reads a sparse tensor or a subclass of Tensor")
        probing = Probing(self._symbols, site, members, leaves)
        match, subgraph = _tied_match(probing, members, leaves)
        spec = from_data(match["spec"])
        stored, folded = ({}, None) if probing.free else self._with_stored_masks(subgraph, leaves, spec)
        value = value_of(site.result)
        shape = [size if isinstance(size, int) else Tie(self._symbols.expression(size)) for size in value.shape]
        function = _replacement(spec, folded and folded[0], stored, len(leaves), probing.free, shape, site)
        hints = {symbol: self._symbols.hint(symbol) for symbol in probing.free}
        described, unfolded = folded or (from_data(resolve(match["spec"], hints)), match["unfolded"])
        finding = describing.describe(site, described, unfolded, leaves, members)
        arguments = [*leaves, *(self._symbols.nodes[symbol] for symbol in probing.free)]
        return Plan(finding, site.result, function, arguments, members, list(stored.values()))

    def _with_stored_masks(self, subgraph: Subgraph, leaves: list[Node], spec: AttentionSpec) -> tuple[Any, Any]:
        """The stored tensors that are worth taking as constants; the spec with them, and what it leaves unfolded."""
        read = {view.buffer.get("input") for view in spec.score_inputs if view.shape[KEY] > 1}
        stored = {
            n: StoredTensor(*self._stored[leaf]) for n, leaf in enumerate(leaves) if n in read and leaf in self._stored
        }
        with suppress(Declined):
            if stored:
                match = match_of(replace(subgraph, constants={n: item.elements for n, item in stored.items()}))
                folded = _with_hidden_keys(from_data(match["spec"]), spec)
                if not any("elements" in view.buffer for view in folded.score_inputs):
                    return stored, (folded, match["unfolded"])
        return {}, None


def _with_hidden_keys(folded: AttentionSpec, spec: AttentionSpec) -> AttentionSpec:
    """The rows where a finite fill counts read the stored tensors, as `spec` does."""
    if folded.hidden is None:
        return folded
    whole = spec.over_all_keys() if spec.hidden else spec
    if (
        whole.masks.given
        or whole.blocks
        or (whole.queries, whole.keys, whole.scale) != (folded.queries, folded.keys, folded.scale)
    ):
        raise Declined("its stored mask is needed beside another")
    return replace(folded, hidden=replace(folded.hidden, score=whole.score, weight_factor=whole.weight_factor))


def _tied_match(probing: Probing, members: list[Node], leaves: list[Node]) -> tuple[dict[str, Any], Subgraph]:
    def at(multiple: int) -> tuple[dict[str, Any], Subgraph]:
        probes = probing.probes(multiple)
        subgraphs = [
            Subgraph.of(members, leaves, probing.sizer(probe), probing.formula, len(probing.free)) for probe in probes
        ]
        tied = probing.tie(list(map(match_of, subgraphs)), probes)
        probing.guard(multiple)
        return tied, subgraphs[0]

    try:
        return at(1)
    except Declined as refusal:
        # A graph that cuts its sequence into blocks works only for multiples of the block.
        if (multiple := probing.block_length()) > 1:
            with suppress(Declined):
                return at(multiple)
        raise refusal from None


def _replacement(
    spec: Any, folded: Any, stored: dict[int, StoredTensor], count: int, symbols: Any, shape: Any, site: Site
) -> Callable[..., Any]:
    dtype, order = value_of(site.result).dtype, _memory_order(value_of(site.result))
    first, second = value_of(site.first).dtype, value_of(site.second).dtype
    narrow = first if first == second and first.itemsize == 2 else None
    placed = spec.output.buffer["order"]
    rows_first = order == [0, 2, 1, 3] or (order == [0, 1, 2, 3] and placed != sorted(placed))
    general, as_stored = SpecCall(spec, count, symbols), SpecCall(folded or spec, count, symbols)

    def rockgen_attention(*arguments: Any) -> Any:
        inputs, sizes = arguments, dict(zip(symbols, arguments[count:], strict=True))
        # Under Inductor the tensors are fake, and the backend checks the real ones.
        is_as_stored = all(type(inputs[n]) is not torch.Tensor or item.is_in(inputs[n]) for n, item in stored.items())
        call = as_stored if is_as_stored else general
        return _in_order(call(inputs, resolve(shape, sizes), dtype, narrow, rows_first), order)

    return rockgen_attention


def _memory_order(tensor: Any) -> list[int]:
    strides = [example(stride) for stride in tensor.stride()]
    return sorted(range(tensor.dim()), key=lambda axis: -strides[axis])


def _in_order(tensor: Any, order: list[int]) -> Any:
    """With the strides that later views were traced for."""
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


def _plain_sdpa(node: Node, why: str) -> Plan:
    """SDPA says by itself what it computes, so it needs no matcher. Its mask is then a bias."""
    given = named_arguments(node, SDPA_PARAMETERS)
    arguments = [given.get(name) for name in ("query", "key", "value", "attn_mask", "is_causal", "scale", "enable_gqa")]
    if not all(storage_of(item) for item in arguments if is_tensor(item)):
        raise Declined(why)
    dtype, order = value_of(node).dtype, _memory_order(value_of(node))

    def rockgen_sdpa(query: Any, key: Any, value: Any, mask: Any, causal: Any, scale: Any, grouped: Any) -> Any:
        query, key, value = (tensor.to(dtype) for tensor in (query, key, value))
        return _in_order(sdpa.attend(query, key, value, mask, causal, scale and float(scale), grouped), order)

    finding = describing.describe_operands(
        node, given["query"], given["key"], given["value"], ["causal"] * bool(value_of(arguments[4]))
    )
    finding.unfolded.append(f"its operands are taken as they come, as {why}")
    return Plan(finding, node, rockgen_sdpa, arguments, [node])


def _refusal(result: Node) -> str | None:
    value = value_of(result)
    if value.requires_grad:
        return fallback.GRADIENTS
    return "it is empty" if example(value.numel()) == 0 else fallback.refusal(value)


def _dropout(node: Node) -> str | None:
    if name_of(node) == "dropout":
        given = named_arguments(node, ("input", "p", "training"))
        is_on = value_of(given.get("training", given.get("train", True))) and value_of(given.get("p", 0.5)) != 0
    else:
        given = named_arguments(node, SDPA_PARAMETERS)
        is_on = name_of(node) == "scaled_dot_product_attention" and value_of(given.get("dropout_p", 0)) != 0
    return fallback.DROPOUT if is_on else None
