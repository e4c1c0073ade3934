"""Decides, for each attention in an ATen graph, what runs in its place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.fx import Node

from rockgen.core.derivatives import derivative
from rockgen.core.expr import READS
from rockgen.core.json_form import from_data
from rockgen.core.spec import AttentionSpec
from rockgen.frontends.backward_call import MAX_HEAD_DIM
from rockgen.torch import fallback, sdpa
from rockgen.torch.capture import describing, distances, reshapes
from rockgen.torch.capture.aten_op import settled
from rockgen.torch.capture.grafts import Graft
from rockgen.torch.capture.graph_nodes import (
    Kind,
    arguments_of,
    caller_of,
    data_inputs,
    example,
    is_tensor,
    kind_of,
    name_of,
    source_of,
    storage_of,
    tensor_inputs,
    value_of,
)
from rockgen.torch.capture.matches import match_of
from rockgen.torch.capture.search import Site, Survey
from rockgen.torch.capture.sizes import Symbols
from rockgen.torch.capture.spec_call import SpecCall
from rockgen.torch.capture.translation import Translation
from rockgen.torch.capture.twins import Twins
from rockgen.torch.fallback import Declined
from rockgen.torch.findings import Finding
from rockgen.torch.gradient_rules import missing_gradient

_LAYERS = ("MultiheadAttention", "multi_head_attention_forward", "_native_multi_head_attention")
_CUT = (
    "a graph break cuts it in two: move the code that breaks the graph out of the attention "
    "(torch.compile(fullgraph=True) names it)"
)
_NESTED = "it is inside torch.cond or another higher-order op: call rockgen.torch.scaled_dot_product_attention there"


@dataclass
class Plan:
    """`function(*arguments)` takes the place of `result`. It is traced again, so it may use any PyTorch op."""

    finding: Finding
    result: Node
    function: Callable[..., Any] | None = None
    arguments: Sequence[Any] = ()
    dropout: Node | None = None  # The function does its work.
    graft: Graft | None = None  # In a graph with gradients.


def plan_graph(module: Any, twins: Twins | None, *, ends_in_break: bool, explaining: bool) -> list[Plan]:
    """When `explaining`, an attention that must stay with PyTorch is matched all the same."""
    graph = module.graph
    distances.tabulate(graph)
    planner = _Planner(graph, twins, explaining)
    plans = list(map(planner.plan, [*planner.survey.sites(), *planner.survey.linear_sites()]))
    for node, has_first in planner.survey.halves():
        if ends_in_break if has_first else "torch_dynamo_resume_in" in (node.meta.get("stack_trace") or ""):
            plans.append(_left(node, _CUT))
    for node, other in planner.survey.interruptions():
        plans.append(_left(node, f"no kernel computes its `{name_of(other) or other.name}`"))
    for node in graph.nodes:
        if finding := describing.describe_own_op(node):
            plans.append(Plan(finding, node))
        elif name_of(node).startswith("_scaled_dot_product") or name_of(node).endswith("_attention_forward"):
            plans.append(_left(node, "it calls one of SDPA's back ends: call scaled_dot_product_attention itself"))
        elif node.op == "get_attr" and isinstance(inner := getattr(module, node.target, None), torch.fx.GraphModule):
            plans += [
                Plan(Finding(source_of(site.second), reason=_NESTED), node) for site in Survey(inner.graph).sites()
            ]
    return sorted(plans, key=lambda plan: plan.result)


def _left(node: Node, reason: str) -> Plan:
    return Plan(Finding(source_of(node), reason=reason), node)


class _Planner:
    def __init__(self, graph: Any, twins: Twins | None, explaining: bool) -> None:
        self.survey, self._symbols, self._twins, self._explaining = Survey(graph), Symbols(graph), twins, explaining

    def plan(self, site: Site) -> Plan:
        reason, graft, dropout, rate = _refusal(site), None, None, 0.0
        if site.is_shared and caller_of(site.second) in _LAYERS:
            reason = reason or "its attention weights are used, which our kernels never store (pass need_weights=False)"
        try:
            dropout, rate = self._dropout(site)
            graft = Graft(self._twins, site) if self._twins else None
        except Declined as refusal:
            reason = reason or str(refusal)
        plan = Plan(Finding(source_of(site.second)), site.result)
        if reason is None or self._explaining:
            try:
                plan = self._best_plan(site, rate, bool(graft and graft.trains))
            except Declined as refusal:
                reason = reason or str(refusal)
        plan.finding.reason, plan.dropout, plan.graft = reason, dropout, graft
        plan.finding.folded += [f"dropout_p={rate:g}"] * bool(rate)
        return plan if reason is None else Plan(plan.finding, site.result)

    def _dropout(self, site: Site) -> tuple[Node | None, float]:
        """The node that drops weights, and its rate."""
        sources = {
            source for node in site.core for item in data_inputs(node) for source in (item, *item.all_input_nodes)
        }
        if "bernoulli" in map(name_of, sources):
            raise Declined("it multiplies by noise of its own, as a dropout in place does")
        found = [node for node in site.core if name_of(node) == "native_dropout" and not is_tensor(node)]
        if kind_of(site.second) is Kind.SDPA:
            node, rate = site.second, settled(arguments_of(site.second)["dropout_p"])
        elif not found:
            return None, 0.0
        else:
            node, given = found[0], arguments_of(found[0])
            rate = 0.0 if given["train"] is False else settled(given["p"])
            dropped, *others = (user for user in node.users if user.users)
            if site.is_shared or others:
                raise Declined("it has dropout, and the graph uses its scores or weights elsewhere too")
            if len(found) > 1 or not self.survey.leads_to(dropped, site.second):
                raise Declined("its dropout is not the last op on the weights before their product with V")
        if not isinstance(rate, int | float):
            raise Declined("the rate of its dropout changes from call to call")
        return node, rate

    def _best_plan(self, site: Site, rate: float, trains: bool) -> Plan:
        """The more of the graph the matcher sees, the more it folds. What it cannot take is left outside the cut."""
        reasons: list[str] = []
        tried: list[list[Node]] = []
        for masks, operands in ((True, True), (True, False), (False, True), (False, False)):
            members = self.survey.cut(site, masks=masks, operands=operands)
            if members in tried:
                continue
            tried.append(members)
            try:
                self._symbols.fix_heads(site)
                plan = self._matched(site, members, rate, trains)
            except Declined as refusal:
                reasons.append(str(refusal))
                continue
            if reasons:
                outside = "how Q, K and V are arranged" if masks else "how the mask is made"
                plan.finding.unfolded.append(f"{outside} is left to PyTorch, as with it {reasons[0]}")
            return plan
        if self.survey.kind[site.first] is Kind.SDPA:
            return _plain_sdpa(site.result, rate, trains, reasons[0])
        raise Declined(reasons[-1])

    def _matched(self, site: Site, members: list[Node], rate: float, trains: bool) -> Plan:
        translation = Translation(members, site.core, self._symbols)
        function, nodes = translation.function, translation.nodes
        match = match_of(function.text, bool(site.feature_maps))
        spec = from_data(match["spec"])
        if trains and (missing := _missing_gradient(spec)):
            raise Declined(fallback.GRADIENTS.format(missing))
        call = SpecCall(spec, match.get("floor", 0.0), rate)
        if not nodes.keys() >= {*call.inputs}:
            raise Declined("the matcher leaves a part of it outside the kernel")
        if not all(storage_of(nodes[n]) for n in call.inputs if isinstance(value_of(nodes[n]), torch.Tensor)):
            raise Declined("it reads a sparse or a nested tensor")
        value, first, second = (value_of(node) for node in (site.result, site.first, site.second))
        narrow = first.dtype if first.dtype == second.dtype and first.itemsize == 2 else None
        shape = function.plain(tuple(translation.shape(site.result)))
        result = {"shape": shape, "order": reshapes.memory_order(value), "dtype": value.dtype, "device": value.device}
        names, count = list(function.names.values()), len(call.inputs)

        def rockgen_attention(*given: Any) -> Any:
            sizes = dict(zip(names, given[count:], strict=True))
            return call(dict(zip(call.inputs, given, strict=False)), sizes, result, narrow)

        arguments = [*(nodes[n] for n in call.inputs), *(self._symbols.nodes[symbol] for symbol in function.symbols)]
        # This adds the guards that its views need, and may still decline.
        with detect_fake_mode([value]):
            rockgen_attention(*map(value_of, arguments))
        hints = {name: example(self._symbols.size(symbol)) for symbol, name in function.names.items()}
        finding = describing.describe(site, spec.at(hints), match["unfolded"], nodes)
        return Plan(finding, site.result, rockgen_attention, arguments)


def _missing_gradient(spec: AttentionSpec) -> str | None:
    if spec.linear_eps is not None:
        return "linear attention has no backward pass"
    if spec.block_table is not None:
        return "an attention over pages has no backward pass"
    if max(spec.head_dim, spec.head_dim_v) > MAX_HEAD_DIM:
        return f"the backward pass takes head dims to {MAX_HEAD_DIM}"
    if factor := spec.hidden and spec.hidden.weight_factor:
        read = [node for node in factor.value.nodes() if node.dtype.is_float and node.op in ("product", *READS)]
        if any(derivative(factor.value, node) is not None for node in read):
            return "a factor of the weights has no gradient"
    return None


def _plain_sdpa(node: Node, rate: float, trains: bool, why: str) -> Plan:
    """SDPA says by itself what it computes, so it needs no matcher. Its mask is then a bias."""
    given = arguments_of(node)
    arguments = [given[name] for name in ("query", "key", "value", "attn_mask", "is_causal", "scale", "enable_gqa")]
    tensors = list(map(value_of, arguments[:4]))
    if not all(map(storage_of, tensor_inputs(node))):
        raise Declined(why)
    if reason := sdpa.refusal(tensors[0], tensors[1], tensors[2], tensors[3], rate, given["enable_gqa"]):
        raise Declined(reason)
    if trains and (missing := missing_gradient(tensors[0], tensors[1], tensors[2], {})):
        raise Declined(fallback.GRADIENTS.format(missing))
    order = reshapes.memory_order(value_of(node))

    def rockgen_sdpa(*values: Any) -> Any:
        return reshapes.in_order(sdpa.attend(*values), order)

    folded = ["causal"] * given["is_causal"]
    finding = describing.describe_operands(node, given["query"], given["key"], given["value"], folded)
    finding.unfolded.append(f"its operands are taken as they come, as {why}")
    return Plan(finding, node, rockgen_sdpa, [*arguments, rate])


def _refusal(site: Site) -> str | None:
    if any(example(value_of(node).numel()) == 0 for node in (site.result, *tensor_inputs(site.first))):
        return "it is empty"
    return fallback.refusal(value_of(site.result))
