"""The reference for a graph: upstream MLIR's lowering of it, in float64."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from math import prod

import ml_dtypes
import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import tosa

from rockgen.driver import Source, modules
from rockgen.errors import RockgenError
from rockgen.passes.diagnostics import all_ops
from rockgen.passes.host_lowering import to_linalg
from rockgen.runtime.host_function import HostFunction
from rockgen.verify.floats import epsilon, numpy_type

MAX_TENSOR_ELEMENTS = 2**26


class GraphReference:
    """Where the graph as written gives NaN for a row with no key, this gives O = 0 and LSE = -inf."""

    def __init__(self, source: Source, function: str) -> None:
        self._source, self._function = source, function
        with modules.opened(source) as module:
            modules.keep_only(module, function)
            ops = all_ops(module)
            if any(op.name.startswith("rock.") for op in ops):
                raise RockgenError("the reference is computed from TOSA, but this is rock IR; use --emit=tosa for it")
            types = {value.type for op in ops for value in _tensors(op)}
            if (largest := max((prod(type_.shape) for type_ in types), default=0)) > MAX_TENSOR_ELEMENTS:
                raise RockgenError(
                    f"too large to check: the reference builds each tensor of the graph, and one has {largest:,} "
                    "elements, over 2^26; check a smaller graph of the same kind, or run this one with -ph"
                )
            elements = {type_.element_type for type_ in types}
            floats = [str(element) for element in elements if isinstance(element, ir.FloatType)]
            self.epsilon = max(map(epsilon, floats), default=0.0)  # Of the graph's narrowest float.

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        results = [result.astype(np.float64) for result in self._as_written(inputs)]
        if not any(np.isnan(result).any() for result in results):
            return results
        pairs = zip(results, self._guarded(inputs), strict=True)
        return [np.where(np.isnan(plain), guarded, plain) for plain, guarded in pairs]

    @cached_property
    def _as_written(self) -> HostFunction:
        return self._compile(guarded=False)

    @cached_property
    def _guarded(self) -> HostFunction:
        return self._compile(guarded=True)

    def _compile(self, guarded: bool) -> HostFunction:
        with modules.opened(self._source) as module:
            modules.keep_only(module, self._function)
            if guarded:
                _guard_softmaxes(module)
            to_linalg(module)
            return HostFunction(module, in_float64=True)


def _tensors(op: ir.Operation) -> list[ir.Value]:
    return [value for value in (*op.operands, *op.results) if isinstance(value.type, ir.RankedTensorType)]


def _guard_softmaxes(module: ir.Module) -> None:
    """Keeps each maximum finite and makes 1 / 0 zero. The probabilities of an empty row are then zero."""
    for op in all_ops(module):
        if op.name not in ("tosa.reduce_max", "tosa.reciprocal"):
            continue
        value = op.result
        if not isinstance(value.type.element_type, ir.FloatType):
            continue
        with op.location, ir.InsertionPoint.after(op):
            if op.name == "tosa.reduce_max":
                lowest = float(ml_dtypes.finfo(numpy_type(str(value.type.element_type))).min)
                guarded = tosa.maximum(value.type, value, _filled(value.type, lowest))
            else:
                zero = _filled(value.type, 0.0)
                guarded = tosa.select(value.type, tosa.equal(op.operands[0], zero), zero, value)
        value.replace_all_uses_except(guarded, guarded.owner.operation)


def _filled(tensor: ir.Type, value: float) -> ir.Value:
    return tosa.const(ir.DenseElementsAttr.get_splat(tensor, ir.FloatAttr.get(tensor.element_type, value)))
