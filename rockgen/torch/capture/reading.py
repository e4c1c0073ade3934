"""Runs the matcher on a subgraph, and reads the rock op that it makes into a recipe: plain data, for JSON."""

from __future__ import annotations

from math import prod
from typing import Any

from torch_mlir import ir

from rockgen.core.expr import INDICES, Expr
from rockgen.core.masks import Bound
from rockgen.core.spec import AttentionSpec
from rockgen.core.views import Layout, View
from rockgen.dialect.conversion import read_spec
from rockgen.dialect.operations import find_ops, producer
from rockgen.driver import modules
from rockgen.errors import Unsupported
from rockgen.passes.match.tensors import Graph
from rockgen.passes.tosa_to_rock import TosaToRock
from rockgen.torch.capture import scores
from rockgen.torch.capture.exporting import export
from rockgen.torch.capture.subgraph import Subgraph
from rockgen.torch.capture.views import placement, view
from rockgen.torch.fallback import Declined

_MAX_CONSTANT_ELEMENTS = 1 << 16
_RESHAPES = ("tosa.reshape", "tosa.identity", "tensor.cast")


def match(subgraph: Subgraph) -> dict[str, Any]:
    module = export(subgraph)
    with module.context, ir.Location.unknown():
        tosa = module.operation.get_asm(enable_debug_info=False)
        try:
            modules.run_pass(module, TosaToRock(scores.LOWEST_PRODUCT))
        except ir.MLIRError as error:
            raise Declined(f"the matcher failed on it: {' '.join(str(error).split())[:200]}") from error
        found = find_ops(module.operation, "rock.attention")
        if len(found) != 1:
            raise Declined("it is not a softmax over the keys between two products")
        numbers = [number for number in range(len(subgraph.inputs)) if number not in subgraph.constants]
        try:
            reader, attention = _Reader(modules.functions(module)[0], numbers), read_spec(found[0])
            # The dynamic kernels never look at a key that their bounds hide, so its mask must be in the score.
            recipe = reader.recipe(found[0], attention.over_all_keys() if attention.hidden else attention)
            # Where they would read a bias only for that, a kernel of its own skips the hidden tiles instead.
            skips_tiles = attention.hidden and not attention.score_inputs
            if subgraph.constants or not (skips_tiles or scores.prefers_own_kernel(recipe)):
                return recipe
            return recipe | {"tosa": tosa, "own_bounds": reader.bounds(attention)}
        except Unsupported as refusal:
            raise Declined(str(refusal)) from None


class _Reader:
    def __init__(self, function: Any, numbers: list[int]) -> None:
        self._arguments = dict(zip(function.arguments, numbers, strict=True))
        self._returned = modules.body_ops(function)[-1].operands[0]

    def recipe(self, op: Any, attention: AttentionSpec) -> dict[str, Any]:
        if op.splitKV != 1 or (attention.lse is not None and list(op.lse.uses)):
            raise Declined("it computes partial results or uses the softmax's sum")
        if attention.output.buffer != _before_reshapes(self._returned):
            raise Declined("its result is not the attention's alone")
        if attention.key_scale or attention.value_scale or attention.queries.dtype.size < 2:
            raise Declined("it is quantised")
        inputs = [self._view(operand) for operand in attention.score_inputs]
        score = attention.score and _expression(attention.score.value, 4, inputs)
        if attention.weight_factor:
            score = ["partly zeroed", "f32", score or ["score"]]  # Only a kernel of its own computes this.
        if attention.blocks is not None and len(attention.blocks.given) != 1:
            raise Declined("it lists its blocks")
        output = attention.output.layout
        return {
            "sizes": [attention.batch, attention.heads, attention.rows, attention.key_count],
            "q": self._view(attention.queries),
            "k": self._view(attention.keys),
            "v": self._view(attention.values),
            "o": placement([[(mode.size, mode.stride) for mode in axis] for axis in output.axes]),
            "scale": attention.scale,
            "score": score,
            **self.bounds(attention),
            "sinks": attention.sinks and self._view(attention.sinks),
            "block_table": attention.block_table and self._view(attention.block_table),
            "wraps_pages": "wrapsPages" in op.attributes,
            "inverts_blocks": "invertsBlockMask" in op.attributes,
            "zeroes_nan_rows": attention.zeroes_nan_rows,
            "unfolded": op.unfolded,
        }

    def bounds(self, attention: AttentionSpec) -> dict[str, Any]:
        """The op's windowStart is left out: it is torch-mlir that narrows P, and not PyTorch."""
        blocks = attention.blocks
        return {
            "causal": attention.masks.causal,
            "sliding_window_look_back": attention.masks.sliding_window_look_back,
            "causal_look_back": attention.masks.causal_look_back,
            "last_valid_kv_index": self._bound(attention.masks.last_valid_kv_index),
            "prefix_offset": self._bound(attention.masks.prefix_offset),
            "first_valid_kv_index": self._bound(attention.masks.first_valid_kv_index),
            "block_mask": blocks and self._view(blocks.given[0]),
            "block_size": blocks and [blocks.rows, blocks.keys],
        }

    def _bound(self, bound: Bound | None) -> Any:
        if bound is None:
            return None
        if bound.constant is not None:
            return ["constant", "i32", bound.constant]
        return _expression(bound.value, 2, [self._view(operand) for operand in bound.inputs])

    def _view(self, operand: View) -> dict[str, Any]:
        buffer, layout = _before_reshapes(operand.buffer), operand.layout
        if buffer in self._arguments:
            axes = [[(mode.size, mode.stride) for mode in axis] for axis in layout.axes]
            return {"input": self._arguments[buffer], **view(list(buffer.type.shape), axes, layout.offset)}
        tensor = Graph().tensor(buffer)
        if tensor is None or tensor.content is None:
            raise Declined(f"the matcher leaves a {buffer.owner.operation.name} outside the kernel")
        if prod(layout.shape) > _MAX_CONSTANT_ELEMENTS:
            raise Declined("it reads a large constant that is no bound or block mask")
        if tensor.content.size == 1:
            layout = Layout.strided(layout.shape, [0] * len(layout.shape))
        return {"values": layout.read(tensor.content.copy()).tolist(), "type": tensor.type, "shape": list(layout.shape)}


def _before_reshapes(value: ir.Value) -> ir.Value:
    while producer(value, *_RESHAPES):
        value = value.owner.operands[0]
    return value


def _expression(expression: Expr, rank: int, views: list[dict[str, Any]]) -> Any:
    """As nested lists: an op's name, its type, and its operands."""

    def spell(node: Expr, operands: list[Any]) -> Any:
        if node.op in ("product", "input"):
            return ["score"] if node.op == "product" else ["load", views[node.value]]
        name = node.op.partition(".")[2]
        if name == "constant":
            return [name, node.dtype.name, node.value]
        return [node.value or name, node.dtype.name, *operands]

    return expression.fold({index: ["index", axis, rank] for axis, index in enumerate(INDICES)}, spell)
