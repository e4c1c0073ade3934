"""The report: what folded, what each kernel needs, and what stayed on the host."""

from __future__ import annotations

import json
from math import prod
from typing import Any

from torch_mlir import ir

from rockgen.core.expr import DIAGONAL
from rockgen.core.extents import plain
from rockgen.core.masks import BOUNDS, RULES, attribute_name
from rockgen.core.spec import POSITION
from rockgen.dialect.fused_maps import fusable_names, fused_maps, read_fused_spec
from rockgen.dialect.gemm_conversion import read_gemm
from rockgen.dialect.map_conversion import read_map
from rockgen.dialect.operations import MAP_OPS, NOT_TAKEN, all_ops
from rockgen.dialect.parsing import describe_location
from rockgen.dialect.signature import enclosing_function
from rockgen.passes.planning.key import tuned_for, tuning_key
from rockgen.program.resources import amd_resources
from rockgen.runtime.plan import ATTENTION_LISTS, Launch, Plan


def describe_ops(ops: list[Any]) -> dict[str, list[dict[str, Any]]]:
    """The report's lists of a function's planned ops."""

    def named(*names: str) -> list[Any]:
        return [op for op in ops if op.operation.name in names]

    planned = named("rock.gridwise_attention")
    pairs = [op for op in planned if op.has("omitsSoftmax")]
    attentions = [op for op in planned if not op.has("omitsSoftmax")] + named("rock.linear_attention")
    attentions += named("rock.attention_backward")
    taken = {fused.result for op in planned for fused in fused_maps(op)}
    return {
        "attentions": list(map(describe_attention, attentions)),
        "gemm_pairs": list(map(describe_attention, pairs)),
        "gemms": list(map(describe_gemm, named("rock.gemm"))),
        "fused": [describe_fused(op) for op in named(*MAP_OPS) if op.result not in taken],
    }


def describe_attention(op: Any) -> dict[str, Any]:
    """A dynamic extent is None."""
    is_backward = op.operation.name == "rock.attention_backward"
    spec, nodes = read_fused_spec(op), []
    tuned = read_fused_spec(op, fusable_names(op))  # What is fused may follow the tuned row.
    if spec.score is not None:
        nodes = list(spec.score.value.nodes())
    masks = {name: getattr(spec.masks, name) for name in RULES}
    sizes = {"batch": spec.batch, "seqLenQ": spec.rows, "seqLenK": spec.key_count}
    features: tuple[str, ...] = (
        "cu_seqlens_q",
        "cu_seqlens_k",
        "sinks",
        "key_scale",
        "value_scale",
        "query_scale",
        "output_scale",
    )
    features += "tree_mask", "key_indices"
    is_linear = spec.linear_eps is not None
    is_tunable = not (is_linear or is_backward or spec.is_dynamic)
    return {
        **{attribute_name(name): value is not None if name in BOUNDS else value for name, value in masks.items()},
        **{name: size if isinstance(size, int) else None for name, size in sizes.items()},
        "numHeadsQ": spec.heads,
        "numHeadsKV": spec.kv_heads,
        "headDimQK": spec.head_dim,
        "headDimV": spec.head_dim_v,
        "type": spec.queries.dtype.name,
        "lse": spec.lse is not None,
        "splitKV": spec.split_count or 1,
        "scoreInputs": len(spec.score_inputs),
        "pageSize": spec.keys.shape[POSITION] if spec.block_table else None,
        "linear": is_linear,
        "latent": spec.values_in_keys,
        "typeK": spec.keys.dtype.name,
        "typeV": spec.values.dtype.name,
        "softcap": any(node.op == "math.tanh" for node in nodes),
        "alibi": DIAGONAL in nodes,
        "blockSize": spec.blocks and [spec.blocks.rows, spec.blocks.keys],
        **{attribute_name(name): getattr(spec, name) is not None for name in features},
        "fused": list(spec.fused.given),
        "hiddenScore": spec.hidden and spec.hidden.highest_score,
        "unfolded": [] if is_linear else op.unfolded,
        **({"backward": True} if is_backward else {}),
        "tiling": plain_value(op.attributes["tiling"]) if "tiling" in op.attributes else {},
        **{name: plain_value(op.attributes[name]) for name in ("tileKinds", "kindRows") if name in op.attributes},
        **{name: op.attributes[name].value for name in ("numCU", "numChiplets") if name in op.attributes},
        # From these, a cached graph's rows in the tuning database are found without MLIR.
        **({"tuningKey": tuning_key(tuned), "tuningVariant": tuned_for(tuned)} if is_tunable else {}),
    }


def describe_fused(op: Any) -> dict[str, Any]:
    """Of a rock.map or a rock.scatter. A dynamic extent is an expression."""
    spec = read_map(op)[0]
    reductions = [node.value for stage in spec.reductions for node in stage]
    return {"shape": plain_value(op.attributes["shape"]), "reductions": reductions, "scatter": bool(spec.indices)}


def describe_gemm(op: Any) -> dict[str, Any]:
    """A dynamic extent is None, and makes an expression of the multiply-adds."""
    spec = read_gemm(op)
    sizes = {"batch": spec.batch, "rows": spec.rows, "columns": spec.columns, "inner": spec.inner}
    parts = {"left": spec.left, "right": spec.right, "epilogue": spec.epilogue}
    return {
        "function": enclosing_function(op.output).attributes["sym_name"].value,
        **{name: size if isinstance(size, int) else None for name, size in sizes.items()},
        "multiplyAdds": json.loads(json.dumps(plain(prod(sizes.values())))),
        "type": spec.dtype.name,
        "fused": [name for name, part in parts.items() if part.value.args],
        **{name: plain_value(op.attributes[name]) for name in ("tilings", "rowLimits") if op.has(name)},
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


def describe(plan: Plan, described: dict[str, Any], host_ops: list[str], notes: list[str]) -> dict[str, Any]:
    return {
        "arch": plan.arch,
        **described,
        **{name: [{"function": plan.name, **item} for item in described[name]] for name in ATTENTION_LISTS},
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
