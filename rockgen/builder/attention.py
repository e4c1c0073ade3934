"""The attention graph: plain TOSA, with no hint for the matcher."""

from __future__ import annotations

from collections.abc import Mapping

from torch_mlir import ir
from torch_mlir.dialects import func

from rockgen.builder import tosa_ops as ops
from rockgen.builder.masks import apply_masks, split_keys
from rockgen.problem import Problem

FUNCTION_NAME = "rock_attention"


def build(problem: Problem, context: ir.Context, arch: str | None = None) -> ir.Module:
    """A module with one function, whose arguments and results are the problem's."""
    with context, ir.Location.name(FUNCTION_NAME):
        module = ir.Module.create()
        inputs, outputs = (
            [ops.tensor_type(buffer.shape, buffer.dtype) for buffer in buffers]
            for buffers in (problem.arguments, problem.results)
        )
        function = func.FuncOp(FUNCTION_NAME, (inputs, outputs), ip=ir.InsertionPoint(module.body))
        if arch is not None:
            function.attributes["rock.arch"] = ir.StringAttr.get(arch)
        with ir.InsertionPoint(function.add_entry_block()):
            names = (buffer.name for buffer in problem.arguments)
            func.ReturnOp(_attention(problem, dict(zip(names, function.arguments, strict=True))))
    return module


def _attention(problem: Problem, arguments: Mapping[str, ir.Value]) -> list[ir.Value]:
    scores = apply_masks(problem, arguments, _scores(problem, arguments))
    if problem.splits > 1:
        scores = split_keys(problem, scores)

    largest = ops.row_max(scores)
    weights = ops.exp(ops.sub(scores, largest))
    total = ops.row_sum(weights)
    probabilities = ops.cast(ops.mul(weights, ops.reciprocal(total)), problem.float_type)

    count = problem.g * problem.num_heads_q * problem.splits
    values = _repeat(_transposed(arguments["v"], problem.trans_v), count)
    output = ops.matmul(ops.reshape(probabilities, [count, problem.seq_len_q, problem.seq_len_k]), values)
    results = [_transposed(ops.cast(output, problem.float_type), problem.trans_o)]
    if problem.return_lse:
        lse = ops.cast(ops.add(ops.log(total), largest), problem.float_type)
        results.append(ops.reshape(lse, [count, problem.seq_len_q]))
    return results


def _scores(problem: Problem, arguments: Mapping[str, ir.Value]) -> ir.Value:
    """The scaled and biased product in f32, of shape [B,Hq,Sq,Sk]."""
    keys = _repeat(_transposed(arguments["k"], problem.trans_k), problem.g * problem.num_heads_q)
    scores = ops.matmul(_transposed(arguments["q"], problem.trans_q), keys)
    if problem.dtype == "i8":
        shifted = ops.sub(scores, ops.cast(arguments["quant_bias"], "i32"))
        scores = ops.mul(ops.cast(shifted, "f32"), ops.cast(arguments["quant_scale"], "f32"))
    if problem.scale is not None:
        scores = ops.mul(scores, ops.like(problem.scale, scores))
    if problem.with_attn_scale:
        scores = ops.mul(scores, ops.cast(arguments["scale"], "f32"))
    if problem.with_attn_bias:
        scores = ops.add(scores, ops.cast(_transposed(arguments["bias"], problem.trans_bias), "f32"))
    return ops.reshape(scores, [problem.g, problem.num_heads_q, problem.seq_len_q, problem.seq_len_k])


def _transposed(matrices: ir.Value, wanted: bool) -> ir.Value:
    return ops.swap_last_axes(matrices) if wanted else matrices


def _repeat(matrices: ir.Value, count: int) -> ir.Value:
    """Repeats each matrix in place until there are `count` of them."""
    present, rows, columns = matrices.type.shape
    if present == count:
        return matrices
    tiled = ops.tile(ops.reshape(matrices, [present, 1, rows, columns]), [1, count // present, 1, 1])
    return ops.reshape(tiled, [count, rows, columns])
