"""Builds the rock IR of a call."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import arith, func
from torch_mlir.dialects import math as math_ops

from rockgen.dialect import AttentionOp, BoundOp, LinearAttentionOp, MergeSplitsOp, YieldOp
from rockgen.dialect.ops import to_attribute
from rockgen.dialect.signature import tensor_type
from rockgen.passes.targets import DEFAULT_TARGET
from rockgen.program.plan import Buffer
from rockgen.serving.arrays import FP8, INT32_MAX, INT32_MIN
from rockgen.serving.call import Call, Symbol

_EXTRAS = {
    "blockTable": "block_table",
    "sinks": "sinks",
    "keyScale": "k_scale",
    "valueScale": "v_scale",
    "blockMask": "block_mask",
    "blockCounts": "block_counts",
    "blockIndices": "block_indices",
}
_BOUNDS = ("last_valid_kv_index", "prefix_offset", "first_valid_kv_index")


def build(call: Call, arch: str | None) -> ir.Module:
    """In the current context."""
    module = ir.Module.create()
    inputs = [*map(_type_of, call.tensors), *(ir.Type.parse(symbol.dtype) for symbol in call.symbols)]
    results = list(map(_type_of, call.results))
    with ir.InsertionPoint(module.body):
        function = func.FuncOp(f"rock_{call.operation}", (inputs, results))
    function.attributes["arg_attrs"] = to_attribute([*map(_tensor_entry, call.tensors), *map(_entry, call.symbols)])
    function.attributes["res_attrs"] = to_attribute(list(map(_tensor_entry, call.results)))
    with ir.InsertionPoint(function.add_entry_block()):
        names = [tensor.name for tensor in call.tensors] + [symbol.name for symbol in call.symbols]
        values = dict(zip(names, function.arguments, strict=True))
        if call.operation == "merge":
            op = MergeSplitsOp(values["outputs"], values["lses"], *results)
            op.attributes["arch"] = to_attribute(arch or DEFAULT_TARGET.name)
        elif call.operation == "linear_attention":
            op = LinearAttentionOp(values["q"], values["k"], values["v"], *results)
            for name, value in call.options:
                op.attributes[name] = to_attribute(value)
        else:
            op = _attention(values, dict(call.options), results)
        func.ReturnOp(list(op.results))
    return module


def _type_of(buffer: Buffer) -> ir.Type:
    return tensor_type(buffer.shape, ir.Type.parse(buffer.dtype))


def _tensor_entry(buffer: Buffer) -> dict[str, Any]:
    return {f"rock.{field}": getattr(buffer, field) for field in ("name", "shape", "strides", "alignment")}


def _entry(symbol: Symbol) -> dict[str, Any]:
    return {
        "rock.name": symbol.name,
        "rock.range": None if symbol.low is None else [symbol.low, symbol.high],
        "rock.typical": symbol.typical,
        "rock.multiple_of": symbol.multiple_of if symbol.multiple_of > 1 else None,
    }


def _attention(values: Mapping[str, ir.Value], options: Mapping[str, Any], results: list[ir.Type]) -> Any:
    q, k, v = values["q"], values["k"], values.get("v", values["k"])
    extras = _EXTRAS | {"cuSeqlensQ": options.get("cu_seqlens_q", ""), "cuSeqlensK": options.get("cu_seqlens_k", "")}
    score_inputs = {name: values[name] for name in ("bias", "alibi_slopes") if name in values}
    # f16 holds every fp8 value, weighs more finely than bf16, and is what the chips widen fp8 to.
    weights = "f32" if str(q.type.element_type) == "f32" else "f16"
    op = AttentionOp.build(
        q,
        k,
        v,
        output_type=results[0].element_type,
        lse_type=results[1].element_type if results[1:] else None,
        score_inputs=list(score_inputs.values()),
        extras={role: values[name] for role, name in extras.items() if name in values},
        attributes={
            "scale": options["scale"],
            "causal": options.get("causal"),
            "bottomRight": options.get("bottom_right"),
            "slidingWindowLookBack": options.get("sliding_window_look_back"),
            "causalLookBack": options.get("causal_look_back"),
            "alignedRows": "alibi_slopes" in values,
            "checksPages": "block_table" in values,
            "headDimV": options.get("head_dim_v"),
            "mergedSplits": options.get("split_kv"),
            "probabilityType": ir.Type.parse(weights) if str(v.type.element_type) in FP8 else None,
            "blockSize": ir.DenseI64ArrayAttr.get(options["block_size"]) if "block_size" in options else None,
        },
        **{name: _as_i32(values[name]) for name in _BOUNDS if name in values},
    )
    block = op.score.blocks[0]
    with ir.InsertionPoint(block):
        score, _, _, row, key, *inputs = block.arguments
        YieldOp(_score(score, row, key, dict(zip(score_inputs, inputs, strict=True)), options.get("softcap")))
    return op


def _as_i32(bound: ir.Value) -> ir.Value:
    """An i64 past the range of i32 stands for the nearest value in it."""
    if str(getattr(bound.type, "element_type", "")) != "i64":
        return bound
    op = BoundOp.build([bound], bound.type.shape)
    with ir.InsertionPoint(op.body.blocks[0]):
        value = op.body.blocks[0].arguments[2]
        low, high = (arith.constant(value.type, limit) for limit in (INT32_MIN, INT32_MAX))
        YieldOp(arith.trunci(op.bound.type.element_type, arith.minsi(arith.maxsi(value, low), high)))
    return op.bound


def _score(
    score: ir.Value, row: ir.Value, key: ir.Value, inputs: Mapping[str, ir.Value], softcap: float | None
) -> ir.Value:
    f32 = score.type

    def as_f32(value: ir.Value) -> ir.Value:
        return value if value.type == f32 else (arith.extf if value.type.width < 32 else arith.truncf)(f32, value)

    if softcap is not None:
        capped = math_ops.tanh(arith.mulf(score, arith.constant(f32, 1 / softcap)))
        score = arith.mulf(capped, arith.constant(f32, softcap))
    if (slope := inputs.get("alibi_slopes")) is not None:
        distance = math_ops.absf(arith.sitofp(f32, arith.subi(row, key)))
        score = arith.subf(score, arith.mulf(as_f32(slope), distance))
    if (bias := inputs.get("bias")) is None:
        return score
    if isinstance(bias.type, ir.IntegerType):
        return arith.select(bias, score, arith.constant(f32, -math.inf))
    return arith.addf(score, as_f32(bias))
