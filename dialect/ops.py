"""The ops of the rock dialect. docs/dialect.md describes their attributes and regions."""

# mypy cannot follow the class keywords of torch_mlir.dialects.ext.
# mypy: disable-error-code="call-arg, valid-type, misc"

from collections.abc import Mapping, Sequence
from typing import Any, Self

from torch_mlir import ir
from torch_mlir.dialects.ext import Dialect, Operand, Pure, Region, Result

from rockgen.core.extents import Extent, Symbolic, plain
from rockgen.core.views import Layout
from rockgen.dialect import signature, verify_attention, verify_support
from rockgen.dialect.bundles import bundle, unbundle
from rockgen.dialect.checks import run_verifier
from rockgen.dialect.layouts import layout_attributes, read_layout


class Rock(Dialect, name="rock"):
    pass


RockOp = Rock.Operation
_ISOLATED = [Pure, ir.IsIsolatedFromAboveTrait]


def _i32() -> ir.Type:
    return ir.IntegerType.get_signless(32)


class YieldOp(RockOp, name="yield", traits=[Pure, ir.IsTerminatorTrait]):
    """Ends a score or bound region with its value. With hiddenScore, any key's score follows, and perhaps a factor.

    Read its values from `operands`.
    """

    value: Operand[Any]
    of_any_key: Sequence[Operand[Any]]


def _build_yield(op: YieldOp, *values: ir.Value) -> None:
    ir.OpView.__init__(op, ir.Operation.create(op.OPERATION_NAME, operands=list(values)).operation)


# The generated builder would add operandSegmentSizes, which one variadic operand does not need.
YieldOp.__init__ = _build_yield  # type: ignore[method-assign, assignment]


class ViewOp(RockOp, name="view", traits=[Pure]):
    """Reads a buffer through a layout. A kernel that uses the result addresses the buffer itself."""

    source: Operand[Any]
    viewed: Result[Any]

    @classmethod
    def build(cls, source: ir.Value, layout: Layout) -> Self:
        op = cls(source, ir.RankedTensorType.get(layout.shape, source.type.element_type))
        _set_attributes(op, layout_attributes(layout))
        return op

    @property
    def layout(self) -> Layout:
        return read_layout(self.attributes)

    def verify_invariants(self) -> bool:
        return run_verifier(self, verify_support.verify_view)


class PlaceOp(RockOp, name="place", traits=[Pure]):
    """The inverse of a view: writes each element to its position in a new buffer, which it fills exactly."""

    source: Operand[Any]
    placed: Result[Any]

    @classmethod
    def build(cls, source: ir.Value, layout: Layout, shape: Sequence[int]) -> Self:
        op = cls(source, ir.RankedTensorType.get(shape, source.type.element_type))
        _set_attributes(op, layout_attributes(layout))
        return op

    @property
    def layout(self) -> Layout:
        return read_layout(self.attributes)

    def verify_invariants(self) -> bool:
        return run_verifier(self, verify_support.verify_place)


class BoundOp(RockOp, name="bound", traits=_ISOLATED):
    """A key bound per batch entry and head, which the attention that uses it computes in its kernel's prologue."""

    bundled_inputs: Sequence[Operand[Any]]
    bound: Result[Any]
    body: Region

    @classmethod
    def build(cls, inputs: Sequence[ir.Value], shape: Sequence[int]) -> Self:
        """The caller fills the block, whose arguments are (batch, head, *inputs), and yields an i32."""
        op = cls(bundle(inputs), ir.RankedTensorType.get(shape, _i32()))
        op.body.blocks.append(_i32(), _i32(), *(value.type.element_type for value in inputs))
        return op

    @property
    def inputs(self) -> list[ir.Value]:
        return unbundle(self.operands)

    def verify_invariants(self) -> bool:
        return run_verifier(self, verify_support.verify_bound)


class AttentionBase(RockOp):
    """What rock.attention and rock.gridwise_attention share."""

    queries: Operand[Any]
    keys: Operand[Any]
    values: Operand[Any]
    last_valid_kv_index: Operand[Any] | None
    prefix_offset: Operand[Any] | None
    first_valid_kv_index: Operand[Any] | None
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
        last_valid_kv_index: ir.Value | None = None,
        prefix_offset: ir.Value | None = None,
        first_valid_kv_index: ir.Value | None = None,
        score_inputs: Sequence[ir.Value] = (),
        extras: Mapping[str, ir.Value] | None = None,
        attributes: Mapping[str, object] | None = None,
    ) -> Self:
        """The types are element types; `attributes` may hold plain Python values, where None and False mean absent.

        The score block, whose arguments are (score, batch, head, row, key, *score_inputs), is left empty: the caller
        fills it and yields an f32, or with hiddenScore two.
        """
        extras = extras or {}
        attributes = {**(attributes or {}), "extras": list(extras) or None}
        batch, heads, rows, _ = queries.type.shape
        splits = attributes.get("splitKV") or 1
        splits = getattr(splits, "value", splits)
        leading = [batch, heads, rows] if splits == 1 else [batch, heads, splits, rows]
        op = cls(
            queries,
            keys,
            values,
            last_valid_kv_index,
            prefix_offset,
            first_valid_kv_index,
            bundle([*score_inputs, *extras.values()]),
            ir.RankedTensorType.get([*leading, attributes.get("headDimV") or values.type.shape[3]], output_type),
            None if lse_type is None else ir.RankedTensorType.get(leading, lse_type),
        )
        _set_attributes(op, attributes)
        score = _i32() if isinstance(queries.type.element_type, ir.IntegerType) else ir.F32Type.get()
        op.score.blocks.append(score, *[_i32()] * 4, *(value.type.element_type for value in score_inputs))
        return op

    def option(self, name: str, default: Any = None) -> Any:
        """The Python value of an optional attribute."""
        return self.attributes[name].value if name in self.attributes else default

    @property
    def variadic_inputs(self) -> list[ir.Value]:
        """The score inputs, and then the extras."""
        return unbundle(self.bundled_score_inputs)

    @property
    def score_inputs(self) -> list[ir.Value]:
        inputs = self.variadic_inputs
        return inputs[: len(inputs) - len(self.attributes.get("extras", ()))]

    @property
    def extras(self) -> dict[str, ir.Value]:
        """The operands that only some attentions have, by the names in the `extras` attribute."""
        names = [name.value for name in self.attributes.get("extras", ())]
        return dict(zip(names, self.variadic_inputs[-len(names) :], strict=False))

    @property
    def lastValidKVIndex(self) -> ir.Value | None:
        return self.last_valid_kv_index

    @property
    def prefixOffset(self) -> ir.Value | None:
        return self.prefix_offset

    @property
    def firstValidKVIndex(self) -> ir.Value | None:
        return self.first_valid_kv_index

    @property
    def slidingWindowLookBack(self) -> int | None:
        return self.option("slidingWindowLookBack")

    @property
    def causal(self) -> bool:
        return "causal" in self.attributes

    @property
    def causalLookBack(self) -> int | None:
        return self.option("causalLookBack")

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


class AttentionOp(AttentionBase, name="attention", traits=_ISOLATED):
    """softmax(mask(score(scale * Q K^T))) V: what to compute."""

    def verify_invariants(self) -> bool:
        return run_verifier(self, verify_attention.verify_attention)


class GridwiseAttentionOp(AttentionBase, name="gridwise_attention", traits=_ISOLATED):
    """An attention with its target and tuning choices: how to compute it."""

    @property
    def splits_at_launch(self) -> Extent | None:
        """The number of splits, where it follows the run-time extents."""
        if "splitsAtLaunch" not in self.attributes:
            return None
        expression = signature.plain(self.attributes["splitsAtLaunch"])
        return signature.resolve(expression, signature.enclosing_function(self.output))

    def verify_invariants(self) -> bool:
        return run_verifier(self, verify_attention.verify_gridwise_attention)


class LinearAttentionOp(RockOp, name="linear_attention", traits=[Pure]):
    """The mean of V under the weights (elu(q) + 1) . (elu(k) + 1). rock-to-gridwise adds its target."""

    queries: Operand[Any]
    keys: Operand[Any]
    values: Operand[Any]
    output: Result[Any]

    def verify_invariants(self) -> bool:
        return run_verifier(self, verify_support.verify_linear_attention)


class MergeSplitsOp(RockOp, name="merge_splits", traits=[Pure]):
    """Combines partial results over disjoint key sets into the result over their union."""

    partial_output: Operand[Any]
    partial_lse: Operand[Any]
    output: Result[Any]
    lse: Result[Any] | None

    def verify_invariants(self) -> bool:
        return run_verifier(self, verify_support.verify_merge_splits)


class LaunchOp(RockOp, name="launch", traits=[Pure]):
    """Runs a kernel. Its parameters are the operands, the results, the scalars and then the tensor maps."""

    bundled_inputs: Sequence[Operand[Any]]
    first: Result[Any]
    second: Result[Any] | None
    third: Result[Any] | None

    @classmethod
    def build(
        cls, inputs: Sequence[ir.Value], result_types: Sequence[ir.Type], attributes: Mapping[str, object]
    ) -> Self:
        op = cls(bundle(inputs), *result_types, *[None] * (3 - len(result_types)))
        _set_attributes(op, attributes)
        return op

    @property
    def inputs(self) -> list[ir.Value]:
        return unbundle(self.operands)

    def verify_invariants(self) -> bool:
        return run_verifier(self, verify_support.verify_launch)


def to_attribute(value: object) -> ir.Attribute:
    """The attribute for a plain Python value."""
    match value:
        case ir.Attribute():
            return value
        case ir.Type():
            return ir.TypeAttr.get(value)
        case Symbolic():
            return to_attribute(plain(value))
        case True:
            return ir.UnitAttr.get()
        case int():
            return ir.IntegerAttr.get(_i32() if -(2**31) <= value < 2**31 else ir.IntegerType.get_signless(64), value)
        case float():
            return ir.FloatAttr.get(ir.F64Type.get(), value)
        case str():
            return ir.StringAttr.get(value)
        case Mapping():
            return ir.DictAttr.get({name: to_attribute(item) for name, item in value.items() if _is_set(item)})
        case Sequence():
            return ir.ArrayAttr.get([to_attribute(item) for item in value])
    raise TypeError(f"no attribute for {value!r}")


def _is_set(value: object) -> bool:
    return value is not None and value is not False


def _set_attributes(op: ir.OpView, attributes: Mapping[str, object]) -> None:
    for name, value in attributes.items():
        if _is_set(value):
            op.attributes[name] = to_attribute(value)
