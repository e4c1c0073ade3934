"""Checks the program of a TOSA graph against the graph as written: upstream MLIR's lowering of it, in float64."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from math import prod

import ml_dtypes
import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import tosa

from rockgen.core.spec import AttentionSpec
from rockgen.dialect.operations import all_ops
from rockgen.driver import Source, modules
from rockgen.errors import RockgenError
from rockgen.passes.host_lowering import to_linalg
from rockgen.passes.parameters import RESHAPES
from rockgen.passes.shape_inference import infer_shapes
from rockgen.passes.tosa_to_rock import TosaToRock
from rockgen.program import Program
from rockgen.runtime.host_function import HostFunction
from rockgen.verify.compare import Expected, Outcome, Thresholds, Verdict, compare
from rockgen.verify.floats import epsilon, is_float, numpy_type
from rockgen.verify.graph_data import graph_edge_inputs
from rockgen.verify.harness import run_program

# Sums of many f32 terms lose more than one rounding's worth.
_SMALLEST_EPSILON = 2.0**-19
MAX_TENSOR_ELEMENTS = 2**26


class GraphReference:
    """Where the graph as written gives NaN for a row with no key, this gives O = 0 and LSE = -inf."""

    def __init__(self, source: Source, function: str) -> None:
        self._source, self._function = source, function
        with modules.opened(source) as module:
            infer_shapes(modules.keep_only(module, function))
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
    def has_other_work(self) -> bool:
        """Whether it computes more from its arguments than attentions."""
        with modules.opened(self._source) as module:
            infer_shapes(function := modules.keep_only(module, self._function))
            modules.run_pass(module, TosaToRock())
            varying = set(function.arguments)
            for op in (view.operation for view in modules.body_ops(function)):
                if not varying.isdisjoint(op.operands):
                    if not op.name.startswith(("rock.", "builtin.", "func.return", *RESHAPES)):
                        return True
                    varying.update(op.results)
        return False

    @cached_property
    def _as_written(self) -> HostFunction:
        return self._compile(guarded=False)

    @cached_property
    def _guarded(self) -> HostFunction:
        return self._compile(guarded=True)

    def _compile(self, guarded: bool) -> HostFunction:
        with modules.opened(self._source) as module:
            infer_shapes(modules.keep_only(module, self._function))
            if guarded:
                _guard_softmaxes(module)
            quantises = _only_quantises_to_fp8(module)
            to_linalg(module)
            return HostFunction(module, in_float64=True, quantises=quantises)


def _only_quantises_to_fp8(module: ir.Module) -> bool:
    """Whether kernels round to fp8 just as the graph does: each such cast saturates, and none is of probabilities."""
    ops = all_ops(module)
    casts = [op for op in ops if op.name == "tosa.cast" and str(op.result.type.element_type).startswith("f8")]
    sources = {getattr(op.operands[0].owner, "name", None) for op in casts}
    return sources <= {"tosa.minimum", "tosa.maximum", "tosa.clamp"} and all(op.name != "tosa.exp" for op in ops)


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


def check_graph(
    program: Program,
    reference: GraphReference,
    attentions: Sequence[AttentionSpec],
    inputs: Sequence[np.ndarray],
    thresholds: Thresholds | None = None,
) -> Outcome:
    """One verdict per result. Where the graph allows it, a second run tests the masks' edges."""
    names = [f"result {index}" for index in range(len(program.results))]
    wanted, results = reference(inputs), run_program(program, inputs)
    # TOSA's integers are signless, and so are the reference's.
    wanted = [
        values % 2.0 ** (8 * result.itemsize) if result.dtype.kind == "u" else values
        for values, result in zip(wanted, results, strict=True)
    ]
    rounding = 4 * max(reference.epsilon, _SMALLEST_EPSILON)
    verdicts = []
    for index, spread in enumerate(_sensitivities(reference, inputs, wanted)):
        dtype, magnitude = program.results[index].dtype, _magnitude(wanted[index], inputs)
        expected = Expected(wanted[index], dtype, magnitude, rounding * magnitude + spread if is_float(dtype) else 0)
        verdicts.append(compare(names[index], results[index], expected, thresholds))
    edge_inputs = None if reference.has_other_work else graph_edge_inputs(inputs, attentions)
    if edge_inputs is not None and all(verdict.passed for verdict in verdicts):
        verdicts = _check_edges(program, reference(edge_inputs), run_program(program, edge_inputs), rounding)
    return Outcome(inputs, dict(zip(names, results, strict=True)), dict(zip(names, wanted, strict=True)), verdicts)


def _check_edges(
    program: Program, wanted: Sequence[np.ndarray], results: Sequence[np.ndarray], rounding: float
) -> list[Verdict]:
    verdicts = []
    for index, (buffer, values, result) in enumerate(zip(program.results, wanted, results, strict=True)):
        sizes = np.abs(np.where(np.isfinite(values), values, 0))
        # The smallest true value that is not zero is one key's share of the longest row.
        shares = sizes[sizes > 1e-9]
        allowance = rounding * sizes + (shares.min() / 4 if shares.size else rounding)
        name = f"result {index} on the data that tests the masks' edges"
        verdicts.append(compare(name, result, Expected(values, buffer.dtype, sizes, allowance)))
    return verdicts


def _largest(values: np.ndarray) -> float:
    sizes = np.abs(values.astype(np.float32))
    return float(sizes.max(where=np.isfinite(sizes), initial=0))


def _magnitude(values: np.ndarray, inputs: Sequence[np.ndarray]) -> float:
    """The size of a result's elements. A handful of them may all be small by chance, so the inputs set a floor."""
    largest_input = max((_largest(array) for array in inputs if is_float(array.dtype)), default=0)
    return max(_largest(values), largest_input / max(values.size, 1))


def _sensitivities(
    reference: GraphReference, inputs: Sequence[np.ndarray], wanted: Sequence[np.ndarray]
) -> list[float]:
    """How far each result can move because values on the way to the softmax are rounded.

    A 16-bit kernel on the function's own arguments rounds none. Otherwise, move each input by one unit in its last
    place and see what the graph makes of it.
    """
    is_wide = reference.epsilon < _SMALLEST_EPSILON
    if not (is_wide or reference.has_other_work or any(array.dtype == np.int8 for array in inputs)):
        return [0.0] * len(wanted)
    random = np.random.default_rng(0)
    step = max(reference.epsilon, 2.0**-22)
    moved = [
        array.astype(np.float64) * (1 + step * random.choice([-1, 1], array.shape)) if is_float(array.dtype) else array
        for array in inputs
    ]
    with np.errstate(invalid="ignore"):
        return [4 * _largest(after - before) for before, after in zip(wanted, reference(moved), strict=True)]
