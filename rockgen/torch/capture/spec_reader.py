"""Runs the matcher on a subgraph's TOSA, and reads the rock op that it makes into a spec."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import Any

from torch_mlir import ir

from rockgen import dialect
from rockgen.core.json_form import to_data
from rockgen.core.masks import Masks
from rockgen.core.polynomials import as_extent
from rockgen.core.spec import SPLIT, AttentionSpec
from rockgen.core.views import Layout, View
from rockgen.dialect import signature
from rockgen.dialect.conversion import read_spec
from rockgen.dialect.operations import NOT_TAKEN, find_ops, producer
from rockgen.driver import modules
from rockgen.errors import Unsupported
from rockgen.passes.match.linear import linear_attentions
from rockgen.passes.match.tensors import Graph, Tensor
from rockgen.passes.tosa_to_rock import TosaToRock
from rockgen.torch.fallback import Declined

_MAX_CONSTANT_ELEMENTS = 1 << 16


def match(text: str) -> dict[str, Any]:
    """The spec as data, and why masks did not fold.

    A buffer is {"input": the number of a value}, {"size": a plain extent} or {"elements": those of a constant}.
    """
    with dialect.create_context(), ir.Location.unknown():
        try:
            module = ir.Module.parse(text)
            modules.run_pass(module, TosaToRock())
        except ir.MLIRError as error:
            raise Declined(f"the matcher failed on it: {' '.join(str(error).split())[:300]}") from error
        function, found = modules.functions(module)[0], find_ops(module.operation, "rock.attention")
        if len(found) != 1:
            reasons = [
                op.attributes[NOT_TAKEN].value for op in modules.body_ops(function) if NOT_TAKEN in op.attributes
            ]
            detail = f" ({reasons[0].partition(': ')[2]})" if reasons else ""
            raise Declined(f"it is not a softmax over the keys between two products{detail}")
        try:
            spec = _spec_of(found[0], function)
        except Unsupported as refusal:
            raise Declined(str(refusal)) from None
        return {"spec": to_data(spec), "unfolded": found[0].unfolded}


def match_linear(text: str) -> dict[str, Any]:
    """Likewise for a linear attention, with the floor of its denominator, for which no rock op has a place."""

    def view(tensor: Tensor, layout: Layout) -> View:
        return View(tensor.value, tensor.dtype, layout.mapped(as_extent))

    with dialect.create_context(), ir.Location.unknown():
        module = ir.Module.parse(text)
        end = modules.body_ops(modules.functions(module)[0])[-1]
        for found in linear_attentions(end.operation.block):
            if _before_reshapes(found.output[0].value) == _before_reshapes(end.operands[0]):
                q, k, v = (_described(view(*operand)) for operand in found.operands)
                output = replace(view(*found.output).with_unit_axis(SPLIT), buffer={})
                masks = Masks(causal=found.causal)
                spec = AttentionSpec(q, k, v, output, None, v.dtype, masks=masks, linear_eps=found.eps)
                return {"spec": to_data(spec), "unfolded": [], "floor": found.floor}
    raise Declined("it has the feature maps of linear attention, but does not compute its normalised form")


def _spec_of(op: Any, function: Any) -> AttentionSpec:
    spec = read_spec(op)
    if op.splitKV != 1 or (spec.lse is not None and list(op.lse.uses)):
        raise Declined("it computes partial results or uses the softmax's sum")
    if spec.output.buffer != _before_reshapes(modules.body_ops(function)[-1].operands[0]):
        raise Declined("its result is not the attention's alone")
    if spec.key_scale or spec.value_scale or spec.queries.dtype.size < 2:
        raise Declined("it is quantised")
    if spec.blocks is not None and len(spec.blocks.given) != 1:
        raise Declined("it lists its blocks")
    if spec.masks.window_start:
        raise Declined("its window starts at an index that may wrap around")
    spec = replace(spec, lse=None)
    return spec.with_views(lambda view: replace(view, buffer={}) if view is spec.output else _described(view))


def _described(view: View) -> View:
    buffer, layout = _before_reshapes(view.buffer), view.layout
    if size := producer(buffer, "rock.size"):
        return replace(view, buffer={"size": to_data(signature.plain(size.attributes["value"]))})
    tensor = Graph().tensor(buffer)
    if tensor is None or tensor.content is None:
        name = getattr(buffer.location, "name_str", "")
        if not name.isdigit():
            raise Declined(f"the matcher leaves a {buffer.owner.operation.name} outside the kernel")
        return replace(view, buffer={"input": int(name)})
    if tensor.content.size == 1:
        return replace(view, buffer={"elements": tensor.content.tolist()}, layout=_repeated(layout))
    if prod(tensor.shape) > _MAX_CONSTANT_ELEMENTS:
        raise Declined("it reads a large constant that is no bound or block mask")
    return replace(view, buffer={"elements": tensor.content.tolist()})


def _repeated(layout: Layout) -> Layout:
    return Layout.strided(layout.shape, [0] * len(layout.shape))


def _before_reshapes(value: ir.Value) -> ir.Value:
    while producer(value, "tosa.reshape"):
        value = value.owner.operands[0]
    return value
