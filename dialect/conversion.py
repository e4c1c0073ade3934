"""From a rock op to its spec, with the views, bounds and places around it folded in, and back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import arith

from rockgen.core.dtypes import DTYPES, KERNEL_TYPES, QUANTISED_TYPES, DType
from rockgen.core.expr import DIAGONAL, INDICES, LOOKUPS, READS, ROW_INDEX, Expr, load, lookup, product
from rockgen.core.map_spec import REDUCE
from rockgen.core.masks import RULES, Bound, Masks, attribute_name
from rockgen.core.spec import (
    BLOCK_FORMS,
    BLOCK_OPERANDS,
    HEAD,
    SPLIT,
    AttentionSpec,
    HiddenKeys,
    MergeSpec,
    Score,
    SparseBlocks,
    Spec,
)
from rockgen.core.tensor_expr import TensorExpr
from rockgen.core.views import VECTOR_BYTES, Layout, View
from rockgen.dialect import signature
from rockgen.dialect.attributes import set_attributes
from rockgen.dialect.operations import integer_literal, producer
from rockgen.dialect.ops import (
    AttentionOp,
    BackwardOp,
    BoundOp,
    LinearAttentionOp,
    MergeSplitsOp,
    PlaceOp,
    SizeOp,
    ViewOp,
    YieldOp,
)
from rockgen.errors import Unsupported

_SCALES = ("key_scale", "value_scale", "query_scale", "output_scale")
# The spec's fields that are an operand, or an attribute, of the same name.
_OPERANDS = ("block_table", "cu_seqlens_q", "cu_seqlens_k", "sinks", *_SCALES, "tree_mask", "key_indices")
_SWITCHES = ("wraps_pages", "checks_pages", "zeroes_nan_rows", "omits_softmax")
_NUMBERS = ("split_length", "merged_splits")
_PREDICATES = {"arith.cmpi": arith.CmpIPredicate, "arith.cmpf": arith.CmpFPredicate}


def read_spec(op: Any) -> AttentionSpec:
    """Of an attention op of any stage, a linear one or a backward pass. Its buffers are ir.Values."""
    queries, keys, values = map(read_view, (op.queries, op.keys, op.values))
    if op.operation.name == LinearAttentionOp.OPERATION_NAME:
        epsilon = op.option("epsilon", 0.0)
        output, masks = written_view(op.output).with_unit_axis(SPLIT), Masks(causal="causal" in op.attributes)
        return AttentionSpec(queries, keys, values, output, None, values.dtype, masks=masks, linear_eps=epsilon)

    def result(value: ir.Value) -> View:
        view = read_view(value) if isinstance(op, BackwardOp) else written_view(value)
        return view.with_unit_axis(SPLIT) if op.splitKV == 1 else view

    operands: dict[str, Any] = {
        name: signature.scalar(value) if isinstance(value.type, ir.F32Type) else read_view(value)
        for name in (*_OPERANDS, *BLOCK_OPERANDS)
        if (value := getattr(op, name)) is not None
    }
    if (head_dim_v := op.option("headDimV")) and values.stride(-1) is None:
        raise Unsupported("headDimV needs a V whose head dim has one stride")
    score, *of_any_key = _read_scores(op)
    factor = of_any_key.pop() if "weightFactor" in op.attributes else None
    hidden = None
    if of_any_key:
        hidden = HiddenKeys(op.option("hiddenScore"), of_any_key[0], of_any_key[1] if len(of_any_key) > 1 else None)
    blocks = None
    if given := tuple(operands[name] for name in BLOCK_OPERANDS if name in operands):
        rows, columns = op.attributes["blockSize"]
        blocks = SparseBlocks(rows, columns, given, is_inverted="invertsBlockMask" in op.attributes)
    named: dict[str, Any] = {name: operands.get(name) for name in _OPERANDS}
    named |= {name: attribute_name(name) in op.attributes for name in _SWITCHES}
    named |= {name: op.option(attribute_name(name)) for name in _NUMBERS}
    return AttentionSpec(
        queries,
        keys,
        values.narrowed(head_dim_v) if head_dim_v else values,
        result(op.output),
        None if op.lse is None else result(op.lse),
        dtype_of(op.option("probabilityType", op.values.type.element_type)),
        scale=op.option("scale", 1.0),
        score=score,
        masks=Masks(**{name: _read_rule(op, name) for name in RULES}, window_start=_read_bound(op.window_start)),
        hidden=hidden,
        weight_factor=factor,
        blocks=blocks,
        split_count=op.option("splitKV"),
        **named,
    )


def read_view(value: ir.Value) -> View:
    if view := producer(value, "rock.view"):
        return View(view.source, dtype_of(value.type.element_type), view.layout.simplified(), _alignment(view.source))
    return _whole(value)


def written_view(value: ir.Value) -> View:
    users = [use.owner.operation for use in value.uses]
    if len(users) == 1 and users[0].name == "rock.place":
        place = users[0].opview
        return View(
            place.placed, dtype_of(value.type.element_type), place.layout.simplified(), _alignment(place.placed)
        )
    return _whole(value)


def dtype_of(element_type: ir.Type) -> DType:
    if DTYPES.get(name := str(element_type)) not in KERNEL_TYPES:
        raise Unsupported(f"a kernel cannot hold values of type {name}")
    return DTYPES[name]


def _whole(value: ir.Value) -> View:
    """Row-major, unless the function's signature gives strides."""
    shape, strides = signature.extents_of(value), signature.described(value, "strides")
    layout = Layout.row_major(shape) if strides is None else Layout.strided(shape, strides)
    return View(value, dtype_of(value.type.element_type), layout.simplified(), _alignment(value))


def _alignment(buffer: ir.Value) -> int:
    return signature.description(buffer).get("alignment", VECTOR_BYTES)


def _read_rule(op: Any, name: str) -> Any:
    if RULES[name].kind is not Bound:
        return attribute_name(name) in op.attributes if RULES[name].kind is bool else op.option(attribute_name(name))
    return _read_bound(getattr(op, name))


def _read_bound(value: ir.Value | None) -> Bound | None:
    if value is None:
        return None
    if isinstance(value.type, ir.IntegerType):
        return Bound(signature.scalar(value))
    if (size := signature.size_of(value)) is not None:
        return Bound(size)
    if computed := producer(value, "rock.bound"):
        (found,) = read_region(computed.body, INDICES[:2], computed.inputs)
        return Bound(found.value, found.inputs)
    view = read_view(value)
    if (content := integer_literal(view.buffer)) is not None and content.is_splat:
        return Bound(int(content[0]))
    return Bound.stored_in(view.with_unit_axis(HEAD) if len(view.shape) == 1 else view)


def _score_indices(op: Any) -> list[Expr]:
    """What the score region's arguments after the first stand for."""
    indices = [DIAGONAL if index == ROW_INDEX and "alignedRows" in op.attributes else index for index in INDICES]
    return [*indices, DIAGONAL] if "takesDiagonal" in op.attributes else indices


def _read_scores(op: Any) -> list[Score | None]:
    first = product(dtype_of(op.score.blocks[0].arguments[0].type))
    found = read_region(op.score, [first, *_score_indices(op)], op.score_inputs, Score)
    # The third is no score but a factor, so it counts even where it is the product.
    return [None if score.value == first and at < 2 else score for at, score in enumerate(found)]


def read_region(
    region: ir.Region, leading: Sequence[Expr], inputs: Sequence[ir.Value], kind: Any = TensorExpr
) -> list[Any]:
    """Each yielded value as a `kind`, with the inputs that it uses. `leading` stand for the first arguments."""
    block, views = region.blocks[0], list(map(read_view, inputs))
    loads = [load(number, view.dtype) for number, view in enumerate(views)]
    values = dict(zip(block.arguments, [*leading, *loads], strict=True))
    *body, end = (op.operation for op in block.operations)
    for op in body:
        if "roundingmode" in op.attributes:
            raise Unsupported(f"a kernel cannot choose the rounding mode of {op.name}")
        if op.name == "rock.lookup":
            table, *indices = (values[operand] for operand in op.operands)
            values[op.result] = lookup(table.value, table.dtype, *indices, wraps="wraps" in op.attributes)
            continue
        value = op.attributes["value"].value if op.name == "arith.constant" else None
        if op.name == REDUCE:
            value = op.attributes["kind"].value
        if op.name in _PREDICATES:
            value = _PREDICATES[op.name](op.attributes["predicate"].value).name.lower()
        values[op.result] = Expr(op.name, dtype_of(op.result.type), *map(values.get, op.operands), value=value)
    return [kind.among(values[operand], views) for operand in end.operands]


def build_op(spec: Spec, values: Mapping[str, ir.Value], results: Sequence[ir.Type]) -> Any:
    """At the insertion point. Each view is the whole of its buffer; `values` has those, and the symbols, by name."""
    value_of = partial(_value_in, values)
    if isinstance(spec, MergeSpec):
        return MergeSplitsOp(*map(value_of, spec.inputs), *results)
    assert isinstance(spec, AttentionSpec)
    if spec.linear_eps is not None:
        op = LinearAttentionOp(*map(value_of, (spec.queries, spec.keys, spec.values)), *results)
        set_attributes(op, {"causal": spec.masks.causal, "epsilon": spec.linear_eps or None})
        return op
    types = {"output_type": results[0].element_type, "lse_type": results[1].element_type if spec.lse else None}
    return build_attention(spec, values, partial(AttentionOp.build, **types))


def _value_in(values: Mapping[str, ir.Value], operand: Any) -> ir.Value:
    return values[operand.buffer if isinstance(operand, View) else operand.value.name]


def build_attention(spec: AttentionSpec, values: Mapping[str, ir.Value], create: Callable[..., Any]) -> Any:
    """`create` makes the op from the spec's operands and attributes, which it takes as AttentionOp.build does."""
    value_of, masks = partial(_value_in, values), spec.masks

    def bound_value(bound: Bound) -> ir.Value:
        inputs = list(map(value_of, bound.inputs))
        if bound.constant is not None or bound.value.op == "input":
            return inputs[0] if inputs else value_of(bound.constant)
        computed = BoundOp.build(inputs, (inputs[0] if inputs else value_of(spec.queries)).type.shape[:2])
        write_region(computed.body, INDICES[:2], [TensorExpr(bound.value, bound.inputs)])
        return computed.bound

    operands = {name: getattr(spec, name) for name in _OPERANDS if getattr(spec, name) is not None}
    if blocks := spec.blocks:
        operands |= zip(BLOCK_FORMS[len(blocks.given)], blocks.given, strict=True)
    first = product() if spec.queries.dtype.is_float else product(DTYPES["i32"])
    scores = [spec.score or Score(first), *([spec.hidden.score or Score(first)] if spec.hidden else [])]
    scores += [spec.hidden.weight_factor] if spec.hidden and spec.hidden.weight_factor else []
    scores += [spec.weight_factor] if spec.weight_factor else []
    inputs, tables = region_inputs(scores)
    uses_diagonal, uses_row = (any(score.value.uses(index) for score in scores) for index in (DIAGONAL, ROW_INDEX))
    op = create(
        *map(value_of, (spec.queries, spec.keys, spec.values)),
        score_inputs=list(map(value_of, inputs)),
        tables=tables,
        attributes={
            "scale": spec.scale if spec.queries.dtype.is_float else None,
            **{attribute_name(name): value for name, value in masks.given.items() if name not in masks.bounds},
            **{attribute_name(name): getattr(spec, name) for name in (*_SWITCHES, *_NUMBERS)},
            "alignedRows": uses_diagonal and not uses_row,
            "takesDiagonal": uses_diagonal and uses_row,
            "hiddenScore": spec.hidden and spec.hidden.highest_score,
            "weightFactor": spec.weight_factor is not None,
            "headDimV": spec.values.buffer == spec.keys.buffer and spec.head_dim_v,
            "probabilityType": spec.values.dtype in QUANTISED_TYPES and ir.Type.parse(spec.probability_dtype.name),
            "blockSize": blocks and ir.DenseI64ArrayAttr.get([blocks.rows, blocks.keys]),
            "invertsBlockMask": blocks and blocks.is_inverted,
        },
        **{name: value_of(operand) for name, operand in operands.items()},
        **{name: bound_value(bound) for name, bound in masks.bounds.items()},
    )
    write_region(op.score, [first, *_score_indices(op)], scores)
    return op


def region_inputs(expressions: Sequence[TensorExpr]) -> tuple[list[View], list[int]]:
    """What an op whose region yields these must take, and which of those are tables."""
    reads = _numbered_reads(expressions)
    return [view for view, _ in reads], [number for (_, is_table), number in reads.items() if is_table]


def _numbered_reads(expressions: Sequence[TensorExpr]) -> dict[tuple[View, bool], int]:
    reads = ((view, at in own.tables) for own in expressions for at, view in enumerate(own.inputs))
    return {read: number for number, read in enumerate(dict.fromkeys(reads))}


def write_region(region: ir.Region, leading: Sequence[Expr], expressions: Sequence[TensorExpr]) -> None:
    """The block's arguments are `leading` and then the region_inputs. It is made here, if there is none yet."""
    numbers = _numbered_reads(expressions)
    if not len(region.blocks):
        types = [ir.Type.parse(leaf.dtype.name) for leaf in leading]
        for view, is_table in numbers:
            element = ir.Type.parse(view.dtype.name)
            types.append(signature.tensor_type(view.shape, element) if is_table else element)
        region.blocks.append(*types)
    block = region.blocks[0]
    inputs = list(block.arguments)[len(leading) :]
    leaves = dict(zip(leading, block.arguments, strict=False))
    written: dict[tuple[Any, ...], ir.Value] = {}

    def write(own: TensorExpr, node: Expr, operands: list[ir.Value]) -> ir.Value:
        if node.op in READS:
            operands = [inputs[numbers[own.inputs[node.value], node.op in LOOKUPS]], *operands]
        if node.op == "input":
            return operands[0]
        key = node.op, node.dtype, None if node.op in LOOKUPS else repr(node.value), *operands
        if key not in written:
            written[key] = _lookup_op(node, operands) if node.op in LOOKUPS else scalar_op(node, operands)
        return written[key]

    with ir.InsertionPoint(block):
        YieldOp(*(own.value.fold(leaves, partial(write, own)) for own in expressions))


def _lookup_op(node: Expr, operands: list[ir.Value]) -> ir.Value:
    attributes = {"wraps": ir.UnitAttr.get()} if node.op == "wrapping_lookup" else {}
    return ir.Operation.create("rock.lookup", [operands[0].type.element_type], operands, attributes).result


def view_value(view: View) -> ir.Value:
    """At the insertion point. A view whose buffer is an extent holds that number."""
    if not isinstance(view.buffer, ir.Value):
        return SizeOp.build(view.buffer, len(view.shape), view.dtype).result
    return view.buffer if _is_whole(view.layout, view.buffer) else ViewOp.build(view.buffer, view.layout).result


def placed_value(value: ir.Value, layout: Layout, like: ir.Value) -> ir.Value:
    """At the insertion point: a tensor with the shape of `like`, in which the value's elements lie by the layout."""
    if _is_whole(layout, like):
        return value
    placed = PlaceOp.build(value, layout, like.type.shape).result
    signature.declare_shape(placed, signature.extents_of(like))
    return placed


def _is_whole(layout: Layout, buffer: ir.Value) -> bool:
    return buffer.type.has_static_shape and layout == Layout.row_major(buffer.type.shape).simplified()


def scalar_op(node: Expr, operands: Sequence[ir.Value]) -> ir.Value:
    """One node as MLIR's op, at the insertion point."""
    type_, attributes = ir.Type.parse(node.dtype.name), {}
    if node.op == "arith.constant":
        attributes["value"] = (ir.FloatAttr if node.dtype.is_float else ir.IntegerAttr).get(type_, node.value)
    elif node.op == REDUCE:
        attributes["kind"] = ir.StringAttr.get(node.value)
    elif node.op in _PREDICATES:
        number = next(item.value for item in _PREDICATES[node.op] if item.name.lower() == node.value)
        attributes["predicate"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), number)
    return ir.Operation.create(node.op, [type_], list(operands), attributes).result
