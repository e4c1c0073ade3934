"""Runs the matcher on a subgraph, and reads the rock op that it makes into a spec."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import Any

from torch_mlir import ir

from rockgen.core.json_form import to_data
from rockgen.core.spec import AttentionSpec, HiddenKeys
from rockgen.core.views import Layout, Mode, View
from rockgen.dialect.conversion import read_spec
from rockgen.dialect.operations import find_ops, producer
from rockgen.driver import modules
from rockgen.errors import Unsupported
from rockgen.passes.match.tensors import Graph
from rockgen.passes.tosa_to_rock import TosaToRock
from rockgen.torch.capture import reshapes
from rockgen.torch.capture.exporting import export
from rockgen.torch.capture.subgraph import Subgraph
from rockgen.torch.fallback import Declined

_MAX_CONSTANT_ELEMENTS = 1 << 16
_RESHAPES = ("tosa.reshape", "tosa.identity", "tensor.cast")


def match(subgraph: Subgraph) -> dict[str, Any]:
    """The spec as data, and why masks did not fold. Each buffer is the steps of `reshapes` that make its tensor."""
    module = export(subgraph)
    with module.context, ir.Location.unknown():
        try:
            modules.run_pass(module, TosaToRock())
        except ir.MLIRError as error:
            raise Declined(f"the matcher failed on it: {' '.join(str(error).split())[:200]}") from error
        found = find_ops(module.operation, "rock.attention")
        if len(found) != 1:
            raise Declined("it is not a softmax over the keys between two products")
        try:
            spec = _spec_of(found[0], modules.functions(module)[0], subgraph)
        except Unsupported as refusal:
            raise Declined(str(refusal)) from None
        return {"spec": to_data(spec), "unfolded": found[0].unfolded}


def _spec_of(op: Any, function: Any, subgraph: Subgraph) -> AttentionSpec:
    spec = read_spec(op)
    if op.splitKV != 1 or (spec.lse is not None and list(op.lse.uses)):
        raise Declined("it computes partial results or uses the softmax's sum")
    if spec.output.buffer != _before_reshapes(modules.body_ops(function)[-1].operands[0]):
        raise Declined("its result is not the attention's alone")
    if spec.key_scale or spec.value_scale or spec.queries.dtype.size < 2:
        raise Declined("it is quantised")
    if spec.blocks is not None and len(spec.blocks.given) != 1:
        raise Declined("it lists its blocks")
    # It is torch-mlir that narrows P, and not PyTorch.
    spec = replace(spec, lse=None, masks=replace(spec.masks, window_start=None))
    if spec.hidden and subgraph.constants:  # The caller has these scores from the tensors that hold the constants.
        spec = replace(spec, hidden=HiddenKeys(spec.hidden.highest_score, None))
    numbers = [number for number in range(len(subgraph.inputs)) if number not in subgraph.constants]
    arguments = dict(zip(function.arguments, numbers, strict=True))
    whole = spec.queries, spec.keys, spec.values, spec.block_table, spec.sinks

    def with_steps(view: View) -> View:
        if view is spec.output:
            return View(reshapes.placement(view.layout), view.dtype, Layout.row_major(view.shape))
        if not any(view is operand for operand in whole):  # The others broadcast, so they need not be expanded.
            axes = enumerate(view.layout.axes)
            view = view.with_axes(*(modes if view.varies_along(axis) else (Mode(1, 0),) for axis, modes in axes))
        return View(_steps(view, arguments), view.dtype, Layout.row_major(view.shape))

    return spec.with_views(with_steps)


def _steps(view: View, arguments: dict[ir.Value, int]) -> dict[str, Any]:
    buffer, layout = _before_reshapes(view.buffer), view.layout
    if buffer in arguments:
        return {"input": arguments[buffer], **reshapes.selection(list(buffer.type.shape), layout)}
    tensor = Graph().tensor(buffer)
    if tensor is None or tensor.content is None:
        raise Declined(f"the matcher leaves a {buffer.owner.operation.name} outside the kernel")
    if prod(layout.shape) > _MAX_CONSTANT_ELEMENTS:
        raise Declined("it reads a large constant that is no bound or block mask")
    if tensor.content.size == 1:
        layout = Layout.strided(layout.shape, [0] * len(layout.shape))
    return {"elements": layout.read(tensor.content.copy()).tolist()}


def _before_reshapes(value: ir.Value) -> ir.Value:
    while producer(value, *_RESHAPES):
        value = value.owner.operands[0]
    return value
