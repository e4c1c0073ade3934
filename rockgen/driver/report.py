"""The report: what folded, what each kernel needs, and what stayed on the host."""

from __future__ import annotations

from typing import Any

from torch_mlir import ir

from rockgen.driver.modules import all_ops, describe_location
from rockgen.passes.diagnostics import NOT_TAKEN
from rockgen.passes.planning.tuned import describe_tuning
from rockgen.program.plan import Launch, Plan
from rockgen.program.resources import amd_resources


def describe_attention(op: Any) -> dict[str, Any]:
    """A dynamic extent is None."""
    batch, heads, rows, depth = (None if size < 0 else size for size in op.queries.type.shape)
    _, key_heads, positions, _ = op.keys.type.shape
    value_heads, value_depth, extras = op.values.type.shape[1], op.output.type.shape[-1], op.extras
    keys = None if positions < 0 or "blockTable" in extras else positions
    body = {inner.operation.name for inner in op.score.blocks[0].operations}
    return {
        "lastValidKVIndex": op.last_valid_kv_index is not None,
        "slidingWindowLookBack": op.slidingWindowLookBack,
        "causal": op.causal,
        "prefixOffset": op.prefix_offset is not None,
        "causalLookBack": op.causalLookBack,
        "firstValidKVIndex": op.first_valid_kv_index is not None,
        "batch": None if "cuSeqlensQ" in extras else batch,
        "numHeadsQ": heads,
        "numHeadsKV": max(key_heads, value_heads),
        "seqLenQ": rows,
        "seqLenK": keys,
        "headDimQK": depth,
        "headDimV": value_depth,
        "type": str(op.queries.type.element_type),
        "lse": op.lse is not None,
        "splitKV": op.splitKV,
        "scoreInputs": len(op.score_inputs),
        "bottomRight": "bottomRight" in op.attributes,
        "pageSize": positions if "blockTable" in extras else None,
        "linear": False,
        "latent": "headDimV" in op.attributes,
        "typeK": str(op.keys.type.element_type),
        "typeV": str(op.values.type.element_type),
        "softcap": "math.tanh" in body,
        "alibi": "alignedRows" in op.attributes,
        "blockSize": list(op.attributes["blockSize"]) if "blockSize" in op.attributes else None,
        **{name: name in extras for name in ("cuSeqlensQ", "cuSeqlensK", "sinks", "keyScale", "valueScale")},
        "unfolded": op.unfolded,
        "tiling": plain_value(op.attributes["tiling"]) if "tiling" in op.attributes else {},
        **{name: op.attributes[name].value for name in ("numCU", "numChiplets") if name in op.attributes},
        **describe_tuning(op),
    }


def describe_linear_attention(op: Any) -> dict[str, Any]:
    """A dynamic extent is None."""
    batch, heads, rows, depth = (None if size < 0 else size for size in op.queries.type.shape)
    _, kv_heads, keys, value_depth = (None if size < 0 else size for size in op.values.type.shape)
    return {
        "linear": True,
        "lastValidKVIndex": False,
        "slidingWindowLookBack": None,
        "causal": "causal" in op.attributes,
        "prefixOffset": False,
        "causalLookBack": None,
        "batch": batch,
        "numHeadsQ": heads,
        "numHeadsKV": kv_heads,
        "seqLenQ": rows,
        "seqLenK": keys,
        "headDimQK": depth,
        "headDimV": value_depth,
        "type": str(op.queries.type.element_type),
        "unfolded": [],
        "tiling": {},
    }


def not_taken(module: ir.Module) -> list[str]:
    """Where a softmax between two products is in no kernel, and why."""
    refused = [op for op in all_ops(module) if NOT_TAKEN in op.attributes]
    return [describe_location(op.location) + op.attributes[NOT_TAKEN].value for op in refused]


def plain_value(attribute: ir.Attribute) -> Any:
    """An attribute as JSON can hold it."""
    if isinstance(attribute, ir.DictAttr):
        return {item.name: plain_value(item.attr) for item in attribute}
    if isinstance(attribute, ir.ArrayAttr):
        return [plain_value(item) for item in attribute]
    if isinstance(attribute, ir.DenseI32ArrayAttr | ir.DenseI64ArrayAttr):
        return list(attribute)
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.StringAttr):
        return attribute.value
    return True if isinstance(attribute, ir.UnitAttr) else str(attribute)


def describe(plan: Plan, attentions: list[dict[str, Any]], host_ops: list[str], notes: list[str]) -> dict[str, Any]:
    return {
        "arch": plan.arch,
        "attentions": [{"function": plan.name, **attention} for attention in attentions],
        "kernels": [_describe_kernel(plan, launch) for launch in plan.launches],
        "host_ops": host_ops,
        "notes": notes,
    }


def _describe_kernel(plan: Plan, launch: Launch) -> dict[str, Any]:
    kernel = launch.kernel
    buffers = [plan.buffers[index] for index in launch.inputs + launch.outputs]
    return {
        "name": kernel.name,
        "grid": list(kernel.grid),
        "block": list(kernel.block),
        "arguments": [{"name": item.name, "shape": list(item.shape), "dtype": item.dtype} for item in buffers],
        "registers": None,
        "spills": None,
        **(amd_resources(kernel.assembly, kernel.name) if plan.vendor == "amd" else {}),
        "lds_bytes": kernel.lds_bytes,
    }


def combine(reports: list[dict[str, Any]]) -> dict[str, Any]:
    """One report for several functions."""
    return {
        name: [item for report in reports for item in report[name]] if isinstance(value, list) else value
        for name, value in reports[0].items()
    }
