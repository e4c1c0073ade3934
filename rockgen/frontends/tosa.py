"""A static Problem's spec as a graph: plain TOSA, with no hint for the matcher."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import func, tosa

from rockgen.core.dtypes import INT32_MAX
from rockgen.core.expr import Expr, load, product
from rockgen.core.extents import ceil_div
from rockgen.core.spec import SPLIT, AttentionSpec
from rockgen.core.views import View
from rockgen.dialect.conversion import dtype_of
from rockgen.frontends import tosa_ops as ops
from rockgen.frontends.problem import Problem

FUNCTION_NAME = "rock_attention"
_BINARY_OPS: dict[str, Any] = {"arith.addf": ops.add, "arith.subi": ops.sub, "arith.mulf": ops.mul}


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
            results = _attention(problem.spec, dict(zip(names, function.arguments, strict=True)))
            func.ReturnOp([ops.reshape(result, type_.shape) for result, type_ in zip(results, outputs, strict=True)])
    return module


def _attention(spec: AttentionSpec, arguments: Mapping[str, ir.Value]) -> list[ir.Value]:
    scores, splits, floats = _scores(spec, arguments), spec.output.shape[SPLIT], spec.output.dtype.name
    for hidden in _hidden_keys(spec, arguments):
        scores = _hide(hidden, scores)
    if splits > 1:
        scores = _split_keys(scores, splits)

    key_axis = scores.type.rank - 1
    row_max = tosa.reduce_max(scores, key_axis)
    weights = tosa.exp(scores.type, ops.sub(scores, row_max))
    row_sum = tosa.reduce_sum(weights, key_axis)
    probabilities = ops.cast(ops.mul(weights, tosa.reciprocal(row_sum.type, row_sum)), floats)

    count = spec.batch * spec.heads * splits
    values = _repeat(_matrices(spec.values, arguments), count)
    output = ops.cast(ops.matmul(ops.reshape(probabilities, [count, spec.rows, spec.key_count]), values), floats)
    results = [ops.swap_last_axes(output) if spec.output.stride(-1) != 1 else output]
    return results + ([ops.cast(ops.add(tosa.log(row_sum.type, row_sum), row_max), floats)] if spec.lse else [])


def _scores(spec: AttentionSpec, arguments: Mapping[str, ir.Value]) -> ir.Value:
    """In f32, of shape [B,Hq,Sq,Sk]."""
    keys = _repeat(_matrices(spec.keys, arguments, transposed=True), spec.batch * spec.heads)
    scores = ops.matmul(_matrices(spec.queries, arguments), keys)
    if spec.scale != 1:
        scores = ops.mul(scores, ops.like(spec.scale, scores))
    if spec.score is not None:
        leaves = {load(number, view.dtype): _matrices(view, arguments) for number, view in enumerate(spec.score_inputs)}
        scores = spec.score.value.fold({product(dtype_of(scores.type.element_type)): scores, **leaves}, _elementwise)
    return ops.reshape(scores, [spec.batch, spec.heads, spec.rows, spec.key_count])


def _elementwise(node: Expr, operands: list[ir.Value]) -> ir.Value:
    if node.op == "arith.constant":
        return ops.splat(node.value, node.dtype.name, rank=3)
    return _BINARY_OPS[node.op](*operands) if len(operands) == 2 else ops.cast(operands[0], node.dtype.name)


def _matrices(view: View, arguments: Mapping[str, ir.Value], transposed: bool = False) -> ir.Value:
    """The view, or its transpose, with the batch and the heads as one axis."""
    buffer, (*_, rows, columns) = arguments[view.buffer], view.shape
    if 1 in (rows, columns):
        return ops.reshape(buffer, [buffer.type.shape[0], *((columns, rows) if transposed else (rows, columns))])
    return buffer if (view.stride(-1) != 1) == transposed else ops.swap_last_axes(buffer)


def _repeat(matrices: ir.Value, count: int) -> ir.Value:
    """Repeats each matrix in place until there are `count` of them."""
    present, rows, columns = matrices.type.shape
    if present == count:
        return matrices
    tiled = ops.tile(ops.reshape(matrices, [present, 1, rows, columns]), [1, count // present, 1, 1])
    return ops.reshape(tiled, [count, rows, columns])


def _hidden_keys(spec: AttentionSpec, arguments: Mapping[str, ir.Value]) -> Iterator[ir.Value]:
    """One predicate per rule, true where it hides the key.

    Run-time bounds stand alone on their side of a comparison, so no value of theirs can overflow.
    """
    if not (masks := spec.masks).given:
        return
    key = _indices(spec.key_count, axis=3)
    if masks.last_valid_kv_index:
        last = ops.reshape(arguments["last_valid_kv_index"], [spec.batch, 1, 1, 1])
        yield ops.greater(key, last)
        if masks.sliding_window_look_back is not None:
            yield ops.greater(last, ops.add(key, ops.like(masks.sliding_window_look_back, key)))
    if not masks.causal:
        return
    row, look_back = _indices(spec.rows, axis=2), masks.causal_look_back
    if masks.prefix_offset is None:
        yield ops.greater(key, row)
        if look_back is not None:
            yield ops.greater(ops.sub(row, ops.like(look_back, row)), key)
        return
    offset = ops.reshape(arguments["prefix_offset"], [spec.batch, 1, 1, 1])
    ahead = ops.sub(key, row)
    yield ops.greater(ahead, offset)
    if look_back is not None:
        if look_back + spec.key_count > INT32_MAX:
            ahead, offset = ops.cast(ahead, "i64"), ops.cast(offset, "i64")
        yield ops.greater(offset, ops.add(ahead, ops.like(look_back, ahead)))


def _split_keys(scores: ir.Value, splits: int) -> ir.Value:
    """Gives scores of shape [B,Hq,S,Sq,Sk], where each split sees only its own run of keys."""
    batch, heads, rows, keys = scores.type.shape
    key = _indices(keys, axis=4, rank=5)
    length = ops.like(ceil_div(keys, splits), key)
    start = ops.mul(_indices(splits, axis=2, rank=5), length)
    scores = _hide(ops.greater(start, key), ops.reshape(scores, [batch, heads, 1, rows, keys]))
    return _hide(ops.greater_equal(key, ops.add(start, length)), scores)


def _indices(count: int, axis: int, rank: int = 4) -> ir.Value:
    return ops.reshape(ops.index_range(count), [count if other == axis else 1 for other in range(rank)])


def _hide(hidden: ir.Value, scores: ir.Value) -> ir.Value:
    return ops.select(hidden, ops.like(-math.inf, scores), scores)
