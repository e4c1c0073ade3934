"""The ops of the rock dialect. docs/dialect.md describes their attributes and regions."""

# mypy cannot follow the class keywords of torch_mlir.dialects.ext.
# mypy: disable-error-code="call-arg, valid-type, misc, name-defined"

from collections.abc import Container, Mapping, Sequence
from functools import partialmethod
from operator import attrgetter, methodcaller
from types import new_class
from typing import Any, Self

from torch_mlir import ir
from torch_mlir.dialects.ext import Dialect, Operand, Pure, Region, Result

from rockgen.core.dtypes import DType
from rockgen.core.extents import Extent, Symbolic
from rockgen.core.masks import BOUNDS, attribute_name
from rockgen.core.views import Layout
from rockgen.dialect import append_rules, attention_rules, backward_rules, gemm_rules, map_rules, signature, verifiers
from rockgen.dialect.attention_rules import MASK_ATTRIBUTES, OPTIONAL_OPERANDS
from rockgen.dialect.attributes import layout_attributes, set_attributes
from rockgen.dialect.operations import bundle, bundled_types, unbundle, unbundle_last_result, unbundled_results
from rockgen.dialect.verifiers import run_verifier


class Rock(Dialect, name="rock"):
    pass


class RockOp(Rock.Operation):
    def option(self, name: str, default: Any = None) -> Any:
        """The Python value of an optional attribute."""
        return self.attributes[name].value if name in self.attributes else default

    def has(self, name: str) -> bool:
        return name in self.attributes


_ISOLATED = [Pure, ir.IsIsolatedFromAboveTrait]


def _i32() -> ir.Type:
    return ir.IntegerType.get_signless(32)


class YieldOp(RockOp, name="yield", traits=[Pure, ir.IsTerminatorTrait]):
    """Ends a score or bound region with its value. With hiddenScore, any key's score follows, and perhaps a factor.

    With weightFactor, that comes last. Read its values from `operands`.
    """

    value: Operand[Any]
    of_any_key: Sequence[Operand[Any]]


def _build_yield(op: YieldOp, *values: ir.Value) -> None:
    ir.OpView.__init__(op, ir.Operation.create(op.OPERATION_NAME, operands=list(values)).operation)


# The generated builder would add operandSegmentSizes, which one variadic operand does not need.
YieldOp.__init__ = _build_yield  # type: ignore[method-assign, assignment]


class LookupOp(RockOp, name="lookup", traits=[Pure]):
    """In a score region: the element of a table at integer indices, which are clamped to it. Read its `operands`."""

    table: Operand[Any]
    indices: Sequence[Operand[Any]]
    element: Result[Any]

    verify_invariants = partialmethod(run_verifier, verifiers.verify_lookup)


class IotaOp(RockOp, name="iota", traits=[Pure]):
    """0, 1, 2, ... up to its extent, which may be dynamic."""

    numbers: Result[Any]

    verify_invariants = partialmethod(run_verifier, verifiers.verify_iota)


class SizeOp(RockOp, name="size", traits=[Pure]):
    """An extent as a tensor of one integer. A kernel takes it as a scalar parameter."""

    number: Result[Any]

    @classmethod
    def build(cls, value: Extent, rank: int, dtype: DType) -> Self:
        op = cls(ir.RankedTensorType.get([1] * rank, ir.Type.parse(dtype.name)))
        set_attributes(op, {"value": value})
        return op

    verify_invariants = partialmethod(run_verifier, verifiers.verify_size)


class InFullBlockOp(RockOp, name="in_full_block", traits=[Pure]):
    """In a score region: whether the score lies in a sparse block that fullBlockIndices lists."""

    is_full: Result[Any]

    verify_invariants = partialmethod(run_verifier, verifiers.verify_in_full_block)


class ViewOp(RockOp, name="view", traits=[Pure]):
    """Reads a buffer through a layout. A kernel that uses the result addresses the buffer itself."""

    source: Operand[Any]
    viewed: Result[Any]

    @classmethod
    def build(cls, source: ir.Value, layout: Layout) -> Self:
        op = cls(source, signature.tensor_type(layout.shape, source.type.element_type))
        set_attributes(op, layout_attributes(layout))
        return op

    @property
    def layout(self) -> Layout:
        return signature.layout_of(self)

    verify_invariants = partialmethod(run_verifier, verifiers.verify_view)


class PlaceOp(RockOp, name="place", traits=[Pure]):
    """The inverse of a view: writes each element to its position in a new buffer, which it fills exactly."""

    source: Operand[Any]
    placed: Result[Any]

    @classmethod
    def build(cls, source: ir.Value, layout: Layout, shape: Sequence[int]) -> Self:
        op = cls(source, ir.RankedTensorType.get(shape, source.type.element_type))
        set_attributes(op, layout_attributes(layout))
        return op

    @property
    def layout(self) -> Layout:
        return signature.layout_of(self)

    verify_invariants = partialmethod(run_verifier, verifiers.verify_place)


class BoundOp(RockOp, name="bound", traits=_ISOLATED):
    """A key bound per batch entry and head, which the attention that uses it computes in its kernel's prologue."""

    bundled_inputs: Sequence[Operand[Any]]
    bound: Result[Any]
    body: Region

    @classmethod
    def build(cls, inputs: Sequence[ir.Value], shape: Sequence[Extent]) -> Self:
        """The caller fills the block, whose arguments are (batch, head, *inputs), and yields an i32."""
        op = cls(bundle(inputs), signature.tensor_type(shape, _i32()))
        if any(isinstance(size, Symbolic) for size in shape):
            signature.declare_shape(op.bound, shape)
        op.body.blocks.append(_i32(), _i32(), *(value.type.element_type for value in inputs))
        return op

    @property
    def inputs(self) -> list[ir.Value]:
        return unbundle(self.operands)

    verify_invariants = partialmethod(run_verifier, verifiers.verify_bound)


class ReduceOp(RockOp, name="reduce", traits=[Pure]):
    """In the region of a rock.map: combines a value over all the elements of the row."""

    element: Operand[Any]
    total: Result[Any]

    verify_invariants = partialmethod(run_verifier, map_rules.verify_reduce)


class MapOp(RockOp, name="map", traits=_ISOLATED):
    """A tensor whose elements a region computes, from their coordinates and the inputs."""

    bundled_inputs: Sequence[Operand[Any]]
    mapped: Result[Any]
    body: Region

    @property
    def inputs(self) -> list[ir.Value]:
        return unbundle(self.operands)

    verify_invariants = partialmethod(run_verifier, map_rules.verify_map)


class ScatterOp(RockOp, name="scatter", traits=_ISOLATED):
    """A tensor with some of its elements replaced. A region computes each new one, and its indices."""

    old: Operand[Any]
    bundled_inputs: Sequence[Operand[Any]]
    updated: Result[Any]
    body: Region

    @property
    def inputs(self) -> list[ir.Value]:
        return unbundle(self.bundled_inputs)

    verify_invariants = partialmethod(run_verifier, map_rules.verify_scatter)


def _declare_operands(members: dict[str, Any]) -> None:
    """Q, K, V and the optional operands. Each mask also gets a property under the name that the IR gives it."""
    members["__annotations__"] = dict.fromkeys(("queries", "keys", "values"), Operand[Any])
    members["__annotations__"] |= dict.fromkeys(OPTIONAL_OPERANDS, Operand[Any] | None)
    members |= {attribute_name(name): property(attrgetter(name)) for name in BOUNDS}
    for name, rule in MASK_ATTRIBUTES.items():
        members[name] = property(methodcaller("has" if rule.kind is bool else "option", name))


_AttentionOperands: Any = new_class("_AttentionOperands", (RockOp,), exec_body=_declare_operands)


class ScoredOp(_AttentionOperands):
    """What an attention shares with its backward pass: its operands, its attributes and its score region."""

    def _add_score_block(self, tables: Container[int]) -> None:
        score = _i32() if isinstance(self.queries.type.element_type, ir.IntegerType) else ir.F32Type.get()
        inputs = (value.type if at in tables else value.type.element_type for at, value in enumerate(self.score_inputs))
        self.score.blocks.append(score, *[_i32()] * (4 + ("takesDiagonal" in self.attributes)), *inputs)

    @property
    def optional_operands(self) -> dict[str, ir.Value]:
        """Those that it has, by the names that the IR gives them."""
        sizes = list(self.attributes["operandSegmentSizes"])[3 : 3 + len(OPTIONAL_OPERANDS)]
        names = [attribute_name(name) for name, size in zip(OPTIONAL_OPERANDS, sizes, strict=True) if size]
        return dict(zip(names, self.operands[3:], strict=False))

    @property
    def score_inputs(self) -> list[ir.Value]:
        return unbundle(self.bundled_score_inputs)

    @property
    def hiddenScore(self) -> float | None:
        return self.option("hiddenScore")

    @property
    def splitKV(self) -> int:
        return self.option("splitKV", 1)

    @property
    def unfolded(self) -> list[str]:
        """Why each mask in the score region stayed there."""
        return [reason.value for reason in self.attributes.get("unfolded", ())]


class AttentionBase(ScoredOp):
    """What rock.attention and rock.gridwise_attention share."""

    bundled_score_inputs: Sequence[Operand[Any]]
    output: Result[Any]
    lse: Result[Any] | None
    score: Region

    @classmethod
    def build(
        cls,
        queries: ir.Value,
        keys: ir.Value,
        values: ir.Value,
        *,
        output_type: ir.Type,
        lse_type: ir.Type | None = None,
        score_inputs: Sequence[ir.Value] = (),
        tables: Container[int] = (),
        attributes: Mapping[str, object] | None = None,
        **optional: ir.Value | None,
    ) -> Self:
        """The types are element types; `attributes` may hold plain Python values, where None and False mean absent.

        The score block, whose arguments are (score, batch, head, row, key, *score_inputs), is left empty: the caller
        fills it and yields an f32, or with hiddenScore two. `tables` numbers the inputs that it gets as whole tensors.
        """
        attributes = attributes or {}
        batch, heads, rows, _ = queries.type.shape
        splits = attributes.get("splitKV") or 1
        splits = getattr(splits, "value", splits)
        leading = [batch, heads, rows] if splits == 1 else [batch, heads, splits, rows]
        op = cls(
            queries,
            keys,
            values,
            **dict.fromkeys(OPTIONAL_OPERANDS) | optional,
            bundled_score_inputs=bundle(score_inputs),
            output=ir.RankedTensorType.get([*leading, attributes.get("headDimV") or values.type.shape[3]], output_type),
            lse=None if lse_type is None else ir.RankedTensorType.get(leading, lse_type),
        )
        set_attributes(op, attributes)
        op._add_score_block(tables)
        return op


class AttentionOp(AttentionBase, name="attention", traits=_ISOLATED):
    """softmax(mask(score(scale * Q K^T))) V: what to compute."""

    verify_invariants = partialmethod(run_verifier, attention_rules.verify_attention)


class GridwiseAttentionOp(AttentionBase, name="gridwise_attention", traits=_ISOLATED):
    """An attention with its target and tuning choices: how to compute it."""

    @property
    def splits_at_launch(self) -> Extent | None:
        """The number of splits, where it follows the run-time extents."""
        if "splitsAtLaunch" not in self.attributes:
            return None
        expression = signature.plain(self.attributes["splitsAtLaunch"])
        return signature.resolve(expression, signature.enclosing_function(self.output))

    verify_invariants = partialmethod(run_verifier, attention_rules.verify_gridwise_attention)


class BackwardOp(ScoredOp, name="attention_backward", traits=_ISOLATED):
    """The gradients of an attention, from its O and LSE and theirs. rock-to-gridwise adds its target and tiling."""

    output: Operand[Any]
    lse: Operand[Any]
    output_gradient: Operand[Any]
    lse_gradient: Operand[Any] | None
    share: Operand[Any] | None
    bundled_score_inputs: Sequence[Operand[Any]]
    query_gradient: Result[Any]
    key_gradient: Result[Any]
    value_gradient: Result[Any]
    sink_gradient: Result[Any] | None
    bundled_input_gradients: Sequence[Result[Any]]
    score: Region

    @classmethod
    def build(
        cls,
        *operands: ir.Value,
        results: Sequence[ir.Type | None],
        score_inputs: Sequence[ir.Value] = (),
        tables: Container[int] = (),
        attributes: Mapping[str, object],
        **named: ir.Value | None,
    ) -> Self:
        """As an attention's. `results` are the types of dQ, dK, dV, the sinks' gradient or None, and the others."""
        names, others = ("query_gradient", "key_gradient", "value_gradient", "sink_gradient"), results[4:]
        op = cls(
            *operands,
            **dict.fromkeys(OPTIONAL_OPERANDS) | named | dict(zip(names, results, strict=False)),
            bundled_score_inputs=bundle(score_inputs),
            bundled_input_gradients=bundled_types(others),
        )
        unbundle_last_result(op, others)
        set_attributes(op, attributes)
        op._add_score_block(tables)
        return op

    @property
    def input_gradients(self) -> list[ir.Value]:
        return unbundled_results(self.bundled_input_gradients)

    verify_invariants = partialmethod(run_verifier, backward_rules.verify_backward)


class LinearAttentionOp(RockOp, name="linear_attention", traits=[Pure]):
    """The mean of V under the weights (elu(q) + 1) . (elu(k) + 1). rock-to-gridwise adds its target."""

    queries: Operand[Any]
    keys: Operand[Any]
    values: Operand[Any]
    output: Result[Any]

    verify_invariants = partialmethod(run_verifier, verifiers.verify_linear_attention)


class GemmOp(RockOp, name="gemm", traits=_ISOLATED):
    """epilogue(the sum over k of left[b,m,k] * right[b,n,k]). rock-to-gridwise adds its target and its tilings."""

    left: Operand[Any]
    right: Operand[Any]
    bundled_inputs: Sequence[Operand[Any]]
    output: Result[Any]
    epilogue: Region

    @classmethod
    def build(
        cls, left: ir.Value, right: ir.Value, inputs: Sequence[ir.Value], shape: Sequence[Extent], dtype: DType
    ) -> Self:
        """The caller writes the epilogue, whose arguments are (sum, batch, row, column, *inputs)."""
        op = cls(left, right, bundle(inputs), signature.tensor_type(shape, ir.Type.parse(dtype.name)))
        signature.declare_shape(op.output, shape)
        return op

    @property
    def inputs(self) -> list[ir.Value]:
        return unbundle(list(self.operands)[2:])

    verify_invariants = partialmethod(run_verifier, gemm_rules.verify_gemm)


class MergeSplitsOp(RockOp, name="merge_splits", traits=[Pure]):
    """Combines partial results over disjoint key sets into the result over their union."""

    partial_output: Operand[Any]
    partial_lse: Operand[Any]
    output: Result[Any]
    lse: Result[Any] | None

    verify_invariants = partialmethod(run_verifier, verifiers.verify_merge_splits)


class AppendOp(RockOp, name="append_kv", traits=[Pure]):
    """Writes new keys and values to slots of its results, which are the caller's pools and keep all else."""

    slots: Operand[Any]
    keys: Operand[Any]
    key_scale: Operand[Any] | None
    values: Operand[Any] | None
    value_scale: Operand[Any] | None
    key_cache: Result[Any]
    value_cache: Result[Any] | None

    verify_invariants = partialmethod(run_verifier, append_rules.verify_append)


class KernelOp(RockOp):
    """One kernel on a grid, with any number of operands and results. Read those from `inputs` and `outputs`."""

    bundled_inputs: Sequence[Operand[Any]]
    first: Result[Any] | None
    second: Result[Any] | None
    bundled_others: Sequence[Result[Any]]

    @classmethod
    def build(cls, inputs: Sequence[ir.Value], results: Sequence[ir.Type], attributes: Mapping[str, object]) -> Self:
        first, second, others = *[*results, None, None][:2], list(results[2:])
        op = cls(bundle(inputs), first, second, bundled_types(others))
        unbundle_last_result(op, others)
        set_attributes(op, attributes)
        return op

    @property
    def inputs(self) -> list[ir.Value]:
        return unbundle(self.operands)

    @property
    def outputs(self) -> list[ir.Value]:
        return unbundled_results(self.results)


class StepOp(KernelOp, name="step", traits=[Pure]):
    """A launch whose kernel is described, and not yet emitted."""

    verify_invariants = partialmethod(run_verifier, verifiers.verify_step)


class LaunchOp(KernelOp, name="launch", traits=[Pure]):
    """Runs a kernel. Its parameters are the inputs, the outputs, the scalars and then the tensor maps."""

    verify_invariants = partialmethod(run_verifier, verifiers.verify_launch)
