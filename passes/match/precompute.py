"""Computes small constants whose ops have no symbolic form, such as the padded sums of a cumsum over positions."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any

import numpy as np
from torch_mlir import ir

from rockgen.passes.match.arithmetic import as_type, constant_array
from rockgen.passes.match.cleanup import is_pure
from rockgen.passes.match.index import Axis
from rockgen.passes.match.nodes import Node, recurse
from rockgen.passes.match.tensors import Tensor
from rockgen.passes.match.views import Element

# Enough for a position per token, and too little for a square mask of any length that matters.
_MAX_ELEMENTS = 2**18
REDUCERS: dict[str, Callable[..., Any]] = {
    "tosa.reduce_max": np.max,
    "tosa.reduce_min": np.min,
    "tosa.reduce_sum": np.sum,
    "tosa.reduce_product": np.prod,
    "tosa.reduce_all": np.all,
    "tosa.reduce_any": np.any,
}


class Precomputer:
    def __init__(self) -> None:
        self._is_static: dict[ir.Value, bool] = {}

    def content(self, tensor: Tensor) -> Generator[Element, Node, np.ndarray | None]:
        """The tensor's flat elements, or None. It yields the elements that it needs evaluated."""
        if tensor.producer not in (*REDUCERS, "tosa.concat", "tosa.pad", "tosa.gather"):
            return None
        inputs = tensor.inputs(1 if tensor.producer == "tosa.pad" else None)
        if not inputs or max(item.size for item in (tensor, *inputs)) > _MAX_ELEMENTS:
            return None
        if not recurse(_needs_no_argument, tensor.value, self._is_static):
            return None
        arrays = []
        for operand in inputs:
            position = Axis("position", operand.size)
            node = yield operand, position.index
            if node.is_runtime:
                return None
            arrays.append(np.broadcast_to(constant_array(node, [position]), operand.size).reshape(operand.shape))
        result = _compute(tensor, arrays)
        return None if result is None else as_type(result, tensor.type).reshape(-1)


def _needs_no_argument(value: ir.Value) -> Generator[ir.Value, bool, bool]:
    if not isinstance(value, ir.OpResult) or not is_pure(value.owner.operation):
        return False
    for operand in value.owner.operands:
        if not (yield operand):
            return False
    return True


def _compute(tensor: Tensor, arrays: list[np.ndarray]) -> np.ndarray | None:
    if tensor.producer == "tosa.pad":
        padding, filler = tensor.shape_operand(1), tensor.graph.tensor(tensor.op.operands[2])
        if not padding or min(padding) < 0 or filler is None or filler.content is None:
            return None
        return np.pad(arrays[0], np.reshape(padding, (-1, 2)), constant_values=filler.content[0])
    if tensor.producer == "tosa.gather":
        values, rows = arrays
        is_inside = rows.min() >= 0 and rows.max() < values.shape[1]
        return np.take_along_axis(values, rows[..., None], axis=1) if is_inside else None
    axis = tensor.op.attributes["axis"].value
    if tensor.producer == "tosa.concat":
        return np.concatenate(arrays, axis)
    return None if np.isnan(arrays[0]).any() else REDUCERS[tensor.producer](arrays[0], axis=axis)
