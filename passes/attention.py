"""A rock attention op read into plain records, with the views, bounds and places around it folded in."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import gcd, inf
from typing import Any

from torch_mlir import ir

from rockgen.dialect import Layout, Mode, YieldOp, signature
from rockgen.dialect.symbols import Extent, Symbolic, common_factor, highest, typical
from rockgen.passes.bits import power_factor
from rockgen.passes.diagnostics import Unsupported
from rockgen.passes.dtypes import DTYPES, F8_FNUZ, F8_OCP, F32, I32, I64, DType

# Axes of Q, K, V and the scores. Along KEY the scores have keys, and the others their head dim.
BATCH, HEAD, ROW, KEY = range(4)
POSITION, DEPTH = ROW, KEY

FIRST_SCORE_INPUT = 5  # The score region's arguments start with the score and its four indices.
VECTOR_BYTES = 16  # The widest access, and the usual alignment of a buffer.
LARGE_SCORE = 256  # From here on, rounding a score times log2(e) moves its weight by more than 1e-5.
FP8_TYPES = (F8_OCP, F8_FNUZ)


@dataclass(frozen=True)
class Operand:
    """A logical tensor in a buffer."""

    buffer: Any  # The ir.Value that holds it.
    dtype: DType
    layout: Layout
    alignment: int = VECTOR_BYTES

    @classmethod
    def read_from(cls, value: ir.Value) -> Operand:
        if view := _producer(value, "rock.view"):
            return cls(view.source, dtype_of(value.type.element_type), view.layout.simplified())
        return cls._whole(value)

    @classmethod
    def written_to(cls, value: ir.Value) -> Operand:
        users = [use.owner.operation for use in value.uses]
        if len(users) == 1 and users[0].name == "rock.place":
            place = users[0].opview
            return cls(place.placed, dtype_of(value.type.element_type), place.layout.simplified())
        return cls._whole(value)

    @classmethod
    def _whole(cls, value: ir.Value) -> Operand:
        """Row-major, unless the function's signature gives strides."""
        shape, strides = signature.extents_of(value), signature.described(value, "strides")
        layout = Layout.row_major(shape) if strides is None else Layout.strided(shape, strides)
        alignment = signature.description(value).get("alignment", VECTOR_BYTES)
        return cls(value, dtype_of(value.type.element_type), layout.simplified(), alignment)

    @property
    def shape(self) -> tuple[Extent, ...]:
        return self.layout.shape

    def with_unit_axis(self, axis: int) -> Operand:
        axes = self.layout.axes
        return replace(self, layout=Layout((*axes[:axis], (Mode(1, 0),), *axes[axis:]), self.layout.offset))

    def narrowed(self, depth: int) -> Operand:
        """The first `depth` elements along the last axis."""
        *leading, last = self.layout.axes
        if len(last) > 1:
            raise Unsupported("headDimV needs a V whose head dim has one stride")
        return replace(self, layout=Layout((*leading, (Mode(depth, last[0].stride),)), self.layout.offset))

    def typical(self) -> Operand:
        axes = tuple(tuple(Mode(typical(mode.size), mode.stride) for mode in axis) for axis in self.layout.axes)
        return replace(self, layout=Layout(axes, self.layout.offset))

    def stride(self, axis: int) -> Extent | None:
        """None where the axis has several modes."""
        modes = self.layout.axes[axis]
        return modes[0].stride if len(modes) == 1 else None

    def varies_along(self, axis: int) -> bool:
        return any(mode.stride for mode in self.layout.axes[axis])

    def vector_width(self, axis: int) -> int:
        """How many neighbours along `axis` one aligned access can take, starting at any multiple of that number."""
        inner = self.layout.axes[axis][-1]
        # Indices need only their natural alignment, so that they may be a slice.
        if inner.stride != 1 or self.dtype in (I32, I64):
            return 1
        others = [mode.stride for mode in self.layout.modes if mode is not inner]
        widest = max(min(self.alignment, VECTOR_BYTES) // self.dtype.size, 1)
        return power_factor(common_factor(inner.size, self.layout.offset, *others), widest)


@dataclass(frozen=True)
class Bound:
    """A key bound per batch entry and head: one number, a tensor, or scalar code on tensors."""

    inputs: tuple[Operand, ...] = ()
    body: ir.Block | None = None
    constant: Extent | None = None
    per_batch: bool = False
    per_head: bool = False

    @classmethod
    def read_from(cls, value: ir.Value | None) -> Bound | None:
        if value is None:
            return None
        if isinstance(value.type, ir.IntegerType):
            return cls(constant=signature.scalar(value))
        if computed := _producer(value, "rock.bound"):
            batch, heads = value.type.shape
            inputs = tuple(map(Operand.read_from, computed.inputs))
            return cls(inputs, computed.body.blocks[0], per_batch=batch != 1, per_head=heads != 1)
        operand = Operand.read_from(value)
        if (constant := _splat(operand.buffer)) is not None:
            return cls(constant=constant)
        if len(operand.shape) == 1:
            operand = operand.with_unit_axis(HEAD)
        return cls((operand,), per_batch=operand.varies_along(BATCH), per_head=operand.varies_along(HEAD))


@dataclass(frozen=True)
class SparseBlocks:
    """Which blocks of `rows` by `keys` scores exist: a mask, or a count and a list per block of rows."""

    rows: int
    keys: int
    given: tuple[Operand, ...]
    is_inverted: bool = False  # The mask marks the blocks that are absent.
    table: Operand | None = None  # What the kernel reads instead; see kernel/sparse.py.

    @classmethod
    def read_from(cls, op: Any, extras: dict[str, Operand]) -> SparseBlocks | None:
        given = tuple(extras[name] for name in ("blockMask", "blockCounts", "blockIndices") if name in extras)
        if not given:
            return None
        rows, keys = op.attributes["blockSize"]
        return cls(rows, keys, given, is_inverted="invertsBlockMask" in op.attributes)

    @property
    def per_batch(self) -> bool:
        return any(operand.varies_along(BATCH) for operand in self.given)

    @property
    def per_head(self) -> bool:
        return any(operand.varies_along(HEAD) for operand in self.given)


@dataclass(frozen=True)
class HiddenKeys:
    """What a finite fill leaves of the keys that the bounds and blocks hide."""

    highest_score: float
    score_body: ir.Block | None  # The score of any key, hidden or not.
    score_inputs: tuple[Operand, ...]
    factor: tuple[ir.Block | None, tuple[Operand, ...]] | None  # The code and the inputs of the region's third value.

    @classmethod
    def read_from(cls, op: Any) -> HiddenKeys | None:
        if op.hiddenScore is None:
            return None
        has_factor = len(op.score.blocks[0].operations[-1].operands) > 2
        return cls(op.hiddenScore, *_read_score(op, 1), _read_score(op, 2) if has_factor else None)


@dataclass(frozen=True)
class Attention:
    """An extent or a stride is an int, or a Symbolic. The planner sees `typical()`, whose extents are ints."""

    queries: Operand
    keys: Operand
    values: Operand
    output: Operand  # [B,Hq,S,Sq,Dv]; S is 1 unless the op returns partial results.
    lse: Operand | None  # [B,Hq,S,Sq]
    scale: float
    score_body: ir.Block | None  # None when the region returns the score as it is.
    score_inputs: tuple[Operand, ...]
    probability_dtype: DType
    last_key: Bound | None
    first_key: Bound | None
    offset: Bound | None
    window_look_back: int | None
    causal: bool
    causal_look_back: int | None
    split_count: int | None  # None leaves splitting to the planner.
    split_length: int | None
    bottom_right: bool = False  # The causal diagonal ends at the last key that P keeps.
    aligned_rows: bool = False  # The score region's row counts from the diagonal.
    pages: Operand | None = None  # [B,pages]. K and V are then [pool,heads,page,D].
    wraps_pages: bool = False  # A negative entry counts from the pool's end.
    checks_pages: bool = False  # A negative entry is an absent page, and one past the pool's end gives NaN.
    row_starts: Operand | None = None  # [B+1]. Q, O and the score inputs then hold all sequences in one batch entry,
    key_starts: Operand | None = None  # and likewise K and V. Rows and keys count from the start of the tensor.
    sinks: Operand | None = None
    key_scale: Operand | Symbolic | None = None
    value_scale: Operand | Symbolic | None = None
    blocks: SparseBlocks | None = None
    hidden: HiddenKeys | None = None  # None when hidden keys score -inf.
    # Where Q or K is an identity, the other as [B,Hq,Sq,Sk]. It stands in for a product that 0 * inf has made NaN.
    known_product: Operand | None = None
    # Like score_body and score_inputs, for what multiplies a key's probability.
    weight_factor: tuple[ir.Block | None, tuple[Operand, ...]] | None = None
    window_start: Bound | None = None  # Takes the place of P - L.
    zeroes_nan_rows: bool = False
    row_limit: int | None = None  # The most rows at run time, where `rows` is only typical.
    is_typical: bool = False  # The extents stand for those that a launch will give.

    @classmethod
    def read_from(cls, op: Any) -> Attention:
        def result(value: ir.Value) -> Operand:
            operand = Operand.written_to(value)
            return operand.with_unit_axis(2) if op.splitKV == 1 else operand

        extras: dict[str, Any] = {
            name: signature.scalar(value) if isinstance(value.type, ir.F32Type) else Operand.read_from(value)
            for name, value in op.extras.items()
            if name != "windowStart"
        }
        values = Operand.read_from(op.values)
        score_body, score_inputs = _read_score(op, 0)
        return cls(
            queries=Operand.read_from(op.queries),
            keys=Operand.read_from(op.keys),
            values=values.narrowed(op.option("headDimV")) if op.option("headDimV") else values,
            output=result(op.output),
            lse=None if op.lse is None else result(op.lse),
            scale=op.option("scale", 1.0),
            score_body=score_body,
            score_inputs=score_inputs,
            probability_dtype=dtype_of(op.option("probabilityType", op.values.type.element_type)),
            last_key=Bound.read_from(op.lastValidKVIndex),
            first_key=Bound.read_from(op.firstValidKVIndex),
            offset=Bound.read_from(op.prefixOffset),
            window_look_back=op.slidingWindowLookBack,
            causal=op.causal,
            causal_look_back=op.causalLookBack,
            split_count=op.option("splitKV"),
            split_length=op.option("splitLength"),
            bottom_right="bottomRight" in op.attributes,
            aligned_rows="alignedRows" in op.attributes,
            pages=extras.get("blockTable"),
            wraps_pages="wrapsPages" in op.attributes,
            checks_pages="checksPages" in op.attributes,
            row_starts=extras.get("cuSeqlensQ"),
            key_starts=extras.get("cuSeqlensK"),
            sinks=extras.get("sinks"),
            key_scale=extras.get("keyScale"),
            value_scale=extras.get("valueScale"),
            blocks=SparseBlocks.read_from(op, extras),
            hidden=HiddenKeys.read_from(op),
            window_start=Bound.read_from(op.extras.get("windowStart")),
            zeroes_nan_rows="zeroesNanRows" in op.attributes,
        )

    def over_all_keys(self) -> Attention:
        """The same attention with no bounds and no blocks: its score region does all the masking."""
        assert self.hidden is not None
        return replace(
            self,
            score_body=self.hidden.score_body,
            score_inputs=self.hidden.score_inputs,
            weight_factor=self.hidden.factor,
            last_key=None,
            window_start=None,
            first_key=None,
            offset=None,
            window_look_back=None,
            causal=False,
            causal_look_back=None,
            bottom_right=False,
            blocks=None,
            hidden=None,
        )

    def typical(self) -> Attention:
        operands: dict[str, Any] = {
            name: value.typical() for name, value in vars(self).items() if isinstance(value, Operand)
        }
        score_inputs = tuple(operand.typical() for operand in self.score_inputs)
        is_typical = self.is_typical or self.is_dynamic
        return replace(self, **operands, score_inputs=score_inputs, row_limit=self.most_rows, is_typical=is_typical)

    @property
    def is_dynamic(self) -> bool:
        return any(isinstance(extent, Symbolic) for extent in (self.batch, self.rows, self.key_count))

    @property
    def scores_follow_keys(self) -> bool:
        """Whether the score region reads the key's index, or an input that has a value per key."""
        uses_index = self.score_body is not None and any(True for _ in self.score_body.arguments[1 + KEY].uses)
        return uses_index or any(operand.varies_along(KEY) for operand in self.score_inputs)

    @property
    def may_yield_fill(self) -> bool:
        """Whether the score region has a large constant, or a bias, that may put a whole row far from zero."""
        if self.score_body is None:
            return False
        constants = (step.attributes["value"] for step in self.score_body if step.operation.name == "arith.constant")
        return any(
            isinstance(number, ir.FloatAttr) and LARGE_SCORE <= abs(number.value) < inf for number in constants
        ) or any(
            operand.dtype.is_float and (operand.varies_along(ROW) or operand.varies_along(KEY))
            for operand in self.score_inputs
        )

    @property
    def has_plain_cache(self) -> bool:
        """Whether K and V are dense tensors of plain floats: in no pages, no fp8, and with no scale per key."""
        is_fp8 = self.keys.dtype in FP8_TYPES or self.values.dtype in FP8_TYPES
        return not (self.pages or is_fp8 or self.scales_each_key(self.value_scale))

    def scales_each_key(self, scale: Operand | Symbolic | None) -> bool:
        if not isinstance(scale, Operand):
            return False
        return scale.varies_along(POSITION) or (self.pages is not None and scale.varies_along(BATCH))

    @property
    def values_in_keys(self) -> bool:
        """Whether each key's V is the start of its K."""
        keys, values = self.keys, self.values
        return (
            values.buffer == keys.buffer
            and (values.layout.offset, values.layout.axes[:DEPTH]) == (keys.layout.offset, keys.layout.axes[:DEPTH])
            and values.stride(DEPTH) == keys.stride(DEPTH) == 1
            and self.value_depth <= self.depth
        )

    @property
    def batch(self) -> Extent:
        return self.queries.shape[BATCH] if self.row_starts is None else self.row_starts.shape[0] - 1

    @property
    def heads(self) -> int:
        return self.queries.shape[HEAD]

    @property
    def rows(self) -> Extent:
        return self.queries.shape[POSITION]

    @property
    def most_rows(self) -> int:
        return self.row_limit or highest(self.rows)

    @property
    def key_bytes(self) -> int:
        """Of one key's K and V."""
        return self.depth * self.keys.dtype.size + self.value_depth * self.values.dtype.size

    @property
    def key_count(self) -> Extent:
        return self.keys.shape[POSITION] * (1 if self.pages is None else self.pages.shape[1])

    @property
    def depth(self) -> int:
        return self.queries.shape[DEPTH]

    @property
    def value_depth(self) -> int:
        return self.values.shape[DEPTH]

    @property
    def bounds(self) -> list[Bound]:
        return [bound for bound in (self.last_key, self.first_key, self.offset, self.window_start) if bound]

    @property
    def inputs(self) -> list[Operand]:
        bound_inputs = [operand for bound in self.bounds for operand in bound.inputs]
        extras = [self.pages, self.row_starts, self.key_starts, self.sinks, self.key_scale, self.value_scale]
        tensors = [extra for extra in (*extras, self.blocks and self.blocks.table) if isinstance(extra, Operand)]
        tensors += self.weight_factor[1] if self.weight_factor else ()
        return [self.queries, self.keys, self.values, *self.score_inputs, *bound_inputs, *tensors]

    @property
    def shared_heads(self) -> int:
        """How many neighbouring query heads see the same keys and values."""
        if any(bound.per_head for bound in self.bounds) or (self.blocks and self.blocks.per_head):
            return 1
        return gcd(self.heads // self.keys.shape[HEAD], self.heads // self.values.shape[HEAD])

    @property
    def product_dtypes(self) -> tuple[DType, DType]:
        """The operand types of the two products."""
        first = self.queries.dtype if self.keys.dtype in (self.queries.dtype, *FP8_TYPES) else F32
        return first, self.probability_dtype


def dtype_of(element_type: ir.Type) -> DType:
    if (name := str(element_type)) not in DTYPES:
        raise Unsupported(f"a kernel cannot hold values of type {name}")
    return DTYPES[name]


def _read_score(op: Any, number: int) -> tuple[ir.Block | None, tuple[Operand, ...]]:
    """The code and the inputs of one of the score region's values. Of two, each gets a copy of the part it needs."""
    body = op.score.blocks[0]
    *steps, end = (step.operation for step in body.operations)
    result, arguments = end.operands[number], list(body.arguments)
    if result == arguments[0]:
        return None, ()
    if len(end.operands) == 1:
        return body, tuple(map(Operand.read_from, op.score_inputs))

    needed = {result, *arguments[:FIRST_SCORE_INPUT]}
    for step in reversed(steps):
        if step.result in needed:
            needed.update(step.operands)
    inputs = zip(arguments[FIRST_SCORE_INPUT:], op.score_inputs, strict=True)
    kept = [argument for argument in arguments if argument in needed]
    with op.location:
        holder = ir.Operation.create("scf.execute_region", regions=1, ip=False)
        part = holder.regions[0].blocks.append(*(argument.type for argument in kept))
        copies = dict(zip(kept, part.arguments, strict=True))
        with ir.InsertionPoint(part):
            for step in (step for step in steps if step.result in needed):
                operands = [copies[operand] for operand in step.operands]
                attributes = {name: step.attributes[name] for name in step.attributes}
                copies[step.result] = ir.Operation.create(step.name, [step.result.type], operands, attributes).result
            YieldOp(copies[result])
    return part, tuple(Operand.read_from(value) for argument, value in inputs if argument in needed)


def _producer(value: ir.Value, name: str) -> Any:
    return value.owner.opview if isinstance(value, ir.OpResult) and value.owner.operation.name == name else None


def _splat(value: ir.Value) -> int | None:
    for name, attribute in (("arith.constant", "value"), ("tosa.const", "values")):
        if constant := _producer(value, name):
            content = constant.attributes[attribute]
            if isinstance(content, ir.DenseIntElementsAttr) and content.is_splat:
                return int(content[0])
    return None
