"""The rules of rock.attention_backward."""

from __future__ import annotations

from typing import Any

from torch_mlir import ir

from rockgen.core.dtypes import DTYPES
from rockgen.core.masks import attribute_name
from rockgen.core.polynomials import normalised
from rockgen.core.views import VECTOR_BYTES, row_major_strides
from rockgen.dialect import signature
from rockgen.dialect.attention_rules import ATTRIBUTES, SEGMENTS, verify_semantics
from rockgen.dialect.attributes import require
from rockgen.dialect.verifiers import FLOAT_TYPES, check_attributes, check_broadcast, element_name, shape_of

BACKWARD_SEGMENTS = (*SEGMENTS[:-1], "output", "lse", "outputGradient", "lseGradient", "share", SEGMENTS[-1])
_OWN_ATTRIBUTES = {
    "gradientsOf": ir.DenseI64ArrayAttr,
    "deterministic": ir.UnitAttr,
    "arch": ir.StringAttr,
    "tiling": ir.DictAttr,
    "numChiplets": ir.IntegerAttr,
    "numCU": ir.IntegerAttr,
}
_NO_GRADIENT = (
    *("block_table", "key_indices", "key_scale", "value_scale", "query_scale", "output_scale"),
    *("hidden_score", "zeroes_nan_rows", "omits_softmax", "splitKV", "split_length", "merged_splits"),
    "probability_type",
)


def verify_backward(op: Any) -> None:
    check_attributes(op, ATTRIBUTES | _OWN_ATTRIBUTES)
    require(op.has("arch") == op.has("tiling"), "arch and tiling need each other")
    for name in ("numChiplets", "numCU"):
        require(op.option(name, 1) > 0, f"{name} must be positive")
    scores = verify_semantics(op)
    given = {*op.attributes, *op.optional_operands}
    for name in map(attribute_name, _NO_GRADIENT):
        require(name not in given, f"cannot have {name}")
    dtype = element_name(op.queries)
    is_plain = dtype == element_name(op.keys) == element_name(op.values) and dtype in FLOAT_TYPES
    require(is_plain, f"Q, K and V must have the same type, one of {', '.join(FLOAT_TYPES)}")
    require(element_name(op.output) in FLOAT_TYPES, f"O must be one of {', '.join(FLOAT_TYPES)}")
    require(op.sink_gradient is None or op.sinks is not None, "the sinks' gradient requires sinks")
    output, rows = shape_of(op.output, "O"), shape_of(op.lse, "LSE")
    for name, value, shape, wanted in (
        ("LSE", op.lse, rows, "f32"),
        ("dO", op.output_gradient, output, dtype),
        ("dLSE", op.lse_gradient, rows, "f32"),
        ("the share", op.share, rows, "f32"),
        ("dQ", op.query_gradient, shape_of(op.queries, "Q"), dtype),
        ("dK", op.key_gradient, shape_of(op.keys, "K"), dtype),
        ("dV", op.value_gradient, (*shape_of(op.values, "V")[:3], output[3]), dtype),
        ("the sinks' gradient", op.sink_gradient, rows[1:2], "f32"),
    ):
        if value is not None:
            fits = shape_of(value, name) == shape and element_name(value) == wanted
            require(fits, f"{name} must be {wanted} of shape {list(shape)}, got {value.type}")
    _verify_input_gradients(op, scores)


def _verify_input_gradients(op: Any, scores: tuple[Any, ...]) -> None:
    numbers, inputs = list(op.attributes.get("gradientsOf", ())), op.score_inputs
    require(
        len(set(numbers)) == len(numbers) == len(op.input_gradients) and set(numbers) <= set(range(len(inputs))),
        "gradientsOf must number another score input for each further result",
    )
    for number, gradient in zip(numbers, op.input_gradients, strict=True):
        name, dtype = f"the gradient of score input {number}", DTYPES.get(element_name(inputs[number]))
        require(dtype and dtype.is_float, f"score input {number} has no gradient, as it holds no floats")
        is_table = isinstance(op.score.blocks[0].arguments[number - len(inputs)].type, ir.RankedTensorType)
        shape = shape_of(gradient, name, None if is_table else [4])
        require(element_name(gradient) == "f32", f"{name} must be f32, got {gradient.type}")
        if is_table:
            require(shape == shape_of(inputs[number], name), f"{name} must have that table's shape")
        else:
            check_broadcast(shape, scores, name)
        dense = row_major_strides(shape)
        axes = zip(shape, signature.described(gradient, "strides") or dense, dense, strict=True)
        is_dense = all(size == 1 or normalised(stride) == normalised(wanted) for size, stride, wanted in axes)
        is_aligned = signature.description(gradient).get("alignment", VECTOR_BYTES) == VECTOR_BYTES
        require(is_dense and is_aligned, f"{name} must be row-major, and aligned to {VECTOR_BYTES} bytes")
