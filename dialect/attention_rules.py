"""The operands, attributes and rules of rock.attention and rock.gridwise_attention."""

from __future__ import annotations

from dataclasses import fields
from math import prod
from typing import Any

import numpy as np
from torch_mlir import ir

from rockgen.core.dtypes import E4M3_TYPES, F64, FP8_TYPES, I1, I8, I32, INDEX_TYPES, INT32_MAX
from rockgen.core.extents import Extent, highest, lowest
from rockgen.core.fused_work import FusedWork
from rockgen.core.masks import BOUNDS, RULES, attribute_name
from rockgen.core.polynomials import normalised
from rockgen.core.spec import BLOCK_FORMS, SPARSE_UNIT
from rockgen.core.views import Layout
from rockgen.dialect import signature
from rockgen.dialect.attributes import InvalidOp, require
from rockgen.dialect.operations import integer_literal, producer
from rockgen.dialect.verifiers import (
    FLOAT_TYPES,
    check_attributes,
    check_broadcast,
    check_scalar_region,
    check_segments,
    element_name,
    shape_of,
)

_FP8, _E4M3 = (tuple(dtype.name for dtype in types) for types in (FP8_TYPES, E4M3_TYPES))
CACHE_TYPES = (*FLOAT_TYPES, *_FP8, I8.name)
_INDICES, _FLOATS = tuple(dtype.name for dtype in INDEX_TYPES), (*FLOAT_TYPES, F64.name)
# The optional operands that follow the bounds, with the rank and the element types of each.
_TENSORS = {
    "window_start": (2, (I32.name,)),
    "block_table": (2, _INDICES),
    "cu_seqlens_q": (1, _INDICES),
    "cu_seqlens_k": (1, _INDICES),
    "sinks": (1, _FLOATS),
    "key_scale": (3, _FLOATS),
    "value_scale": (3, _FLOATS),
    "block_mask": (4, (I1.name, I8.name, *_INDICES, *_FLOATS)),
    "block_counts": (3, _INDICES),
    "block_indices": (4, _INDICES),
    "full_block_counts": (3, _INDICES),
    "full_block_indices": (4, _INDICES),
    "query_scale": (3, _FLOATS),
    "output_scale": (3, _FLOATS),
    "tree_mask": (3, (I1.name,)),
    "key_indices": (3, _INDICES),
}
TENSOR_OPERANDS = {attribute_name(name): rule for name, rule in _TENSORS.items()}
OPTIONAL_OPERANDS = (*BOUNDS, *_TENSORS)
SEGMENTS = ("queries", "keys", "values", *map(attribute_name, OPTIONAL_OPERANDS), "scoreInputs")
FORMAT_1_SEGMENTS = 7
MASK_ATTRIBUTES = {attribute_name(name): rule for name, rule in RULES.items() if name not in BOUNDS}
_CACHE_SCALES = ("keyScale", "valueScale")
_BOUNDS = tuple(map(attribute_name, BOUNDS))

ATTRIBUTES = {
    **{name: ir.UnitAttr if rule.kind is bool else ir.IntegerAttr for name, rule in MASK_ATTRIBUTES.items()},
    "scale": ir.FloatAttr,
    "hiddenScore": ir.FloatAttr,
    "weightFactor": ir.UnitAttr,
    "zeroesNanRows": ir.UnitAttr,
    "omitsSoftmax": ir.UnitAttr,
    "splitKV": ir.IntegerAttr,
    "splitLength": ir.IntegerAttr,
    "probabilityType": ir.TypeAttr,
    "unfolded": ir.ArrayAttr,
    "perfConfig": ir.StringAttr,
    "alignedRows": ir.UnitAttr,
    "takesDiagonal": ir.UnitAttr,
    "wrapsPages": ir.UnitAttr,
    "checksPages": ir.UnitAttr,
    "invertsBlockMask": ir.UnitAttr,
    "headDimV": ir.IntegerAttr,
    "mergedSplits": ir.IntegerAttr,
    "blockSize": ir.DenseI64ArrayAttr,
}
_GRIDWISE_ATTRIBUTES = {
    "arch": ir.StringAttr,
    "tiling": ir.DictAttr,
    "numChiplets": ir.IntegerAttr,
    "numCU": ir.IntegerAttr,
    "splitsAtLaunch": ir.StringAttr,
    "fused": ir.ArrayAttr,
    "tileKinds": ir.ArrayAttr,
    "kindRows": ir.ArrayAttr,
}


def verify_attention(op: Any) -> None:
    _verify_format(op)
    check_attributes(op, ATTRIBUTES)
    verify_semantics(op)


def verify_gridwise_attention(op: Any) -> None:
    _verify_format(op)
    check_attributes(op, ATTRIBUTES | _GRIDWISE_ATTRIBUTES, required=["arch", "tiling"])
    for name in ("numChiplets", "numCU"):
        require(op.option(name, 1) > 0, f"{name} must be positive")
    names = [field.name for field in fields(FusedWork)]
    is_known = all(signature.plain(name) in names for name in op.attributes.get("fused", ()))
    require(is_known, f"fused may name only {', '.join(names)}")
    if "splitsAtLaunch" in op.attributes:
        require(lowest(op.splits_at_launch) > 0, "splitsAtLaunch must be positive")
    if "tileKinds" in op.attributes or "kindRows" in op.attributes:
        _verify_kinds(op)
    verify_semantics(op)
    for choice in op.attributes["tiling"]:
        if isinstance(choice.attr, ir.IntegerAttr):
            require(choice.attr.value > 0, f"the tiling's {choice.name} must be positive, got {choice.attr.value}")


def _verify_kinds(op: Any) -> None:
    kinds, limits = (list(op.attributes.get(name, ())) for name in ("tileKinds", "kindRows"))
    require(
        all(isinstance(kind, ir.DictAttr) for kind in kinds) and op.attributes["tiling"] in kinds,
        "tileKinds must list tilings, the op's own among them",
    )
    rows = [limit.value if isinstance(limit, ir.IntegerAttr) else 0 for limit in limits]
    require(
        len(rows) == len(kinds) - 1 and [0, *rows] == sorted({0, *rows}),
        "kindRows must hold the most rows of each of the tileKinds but the last, and rise",
    )


def is_format_1(op: Any) -> bool:
    sizes = op.attributes.get("operandSegmentSizes")
    return isinstance(sizes, ir.DenseI32ArrayAttr) and len(sizes) == FORMAT_1_SEGMENTS


def _verify_format(op: Any) -> None:
    require(
        not is_format_1(op),
        "is in rock IR format 1; open it with rockgen.dialect.parse, or convert the file with rockgen-opt",
    )
    require(
        "extras" not in op.attributes,
        f"extras may name each of {', '.join(TENSOR_OPERANDS)} once, for an operand that it has in rock IR format 1",
    )


def verify_semantics(op: Any) -> tuple[Extent, ...]:
    """Returns the shape that the score's inputs broadcast to. Packed sequences each have an entry in it."""
    check_segments(op, "operandSegmentSizes", op._ODS_OPERAND_SEGMENTS, len(op.operands))
    check_segments(op, "resultSegmentSizes", op._ODS_RESULT_SEGMENTS, len(op.results))
    _verify_operand_types(op)
    batch, scores = _verify_extents(op)
    _verify_types(op)
    _verify_results(op, scores)
    _verify_masks(op, (batch, *scores[1:]))
    _verify_score_region(op, (batch, *scores[1:]))
    _verify_operand_shapes(op, batch, scores)
    if "omitsSoftmax" in op.attributes:
        _verify_plain_weights(op)
    return (batch, *scores[1:])


def _verify_plain_weights(op: Any) -> None:
    given = {*op.attributes, *op.optional_operands}
    for name in ("hiddenScore", "zeroesNanRows", "checksPages", "sinks", "queryScale", *_CACHE_SCALES):
        require(name not in given, f"omitsSoftmax excludes {name}")
    require(op.lse is None, "omitsSoftmax excludes the LSE result")
    require(element_name(op.queries) not in _FP8, "omitsSoftmax excludes an fp8 Q")


def _verify_extents(op: Any) -> tuple[Extent, tuple[Extent, ...]]:
    """Returns the number of sequences, and the shape of the scores."""
    entries, heads, rows, depth = shape_of(op.queries, "Q", [4])
    keys, values = shape_of(op.keys, "K", [4]), shape_of(op.values, "V", [4])
    batch, table = _sequence_count(op, "Q", op.queries, "cuSeqlensQ"), op.block_table
    fixed = heads, depth, keys[1], keys[3], values[1], values[3], 1 if table is None else keys[2]
    require(all(isinstance(size, int) for size in fixed), "head counts, head dims and the page size must be static")
    for name, operand, shape in (("K", op.keys, keys), ("V", op.values, values)):
        if table is None:
            found = _sequence_count(op, name, operand, "cuSeqlensK")
            require(found == batch, f"Q has batch size {batch}, but {name} has {found}")
        require(heads % shape[1] == 0, f"Q's {heads} heads are not divisible by {name}'s {shape[1]}")
    require(keys[3] == depth, f"Q has head dim {depth}, but K has {keys[3]}")
    require(values[2] == keys[2], f"K has {keys[2]} keys, but V has {values[2]}")
    require(0 < op.option("headDimV", 1) <= values[3], f"headDimV must be from 1 to V's {values[3]}")
    if table is None:
        return batch, (entries, heads, rows, keys[2])
    found, pages = shape_of(table, "blockTable")
    require(found == batch, f"Q has batch size {batch}, but blockTable has {found}")
    require(keys[0] == values[0], f"K has {keys[0]} pages, but V has {values[0]}")
    return batch, (entries, heads, rows, pages * keys[2])


def _verify_types(op: Any) -> None:
    queries, keys = element_name(op.queries), element_name(op.keys)
    require(
        queries == keys == "i8" or (queries in (*FLOAT_TYPES, *_FP8) and keys in CACHE_TYPES),
        f"Q and K must both be i8 or both be one of {', '.join(FLOAT_TYPES)}, got {queries} and {keys}",
    )
    require(queries != "i8" or "scale" not in op.attributes, "an i8 product is scaled in the score region")
    scales_operands = op.query_scale is not None or _has_groups(op, "keyScale")
    require(queries != "i8" or not scales_operands, "an i8 product is scaled in the score region")
    require(np.isfinite(op.option("scale", 1.0)), "scale must be finite")
    floats = {"V": element_name(op.values), "probabilityType": str(op.option("probabilityType", "f32"))}
    if floats["V"] in CACHE_TYPES:
        values = floats.pop("V")
        is_known = values in FLOAT_TYPES or "probabilityType" in op.attributes
        require(is_known, f"an {'fp8' if values in _FP8 else values} V needs probabilityType")
        require(queries not in _FP8 or not {keys, values} & {*FLOAT_TYPES}, "an fp8 Q needs a K and a V of 8 bits")
        if (weights := floats["probabilityType"]) in _E4M3:
            del floats["probabilityType"]
            require(queries == keys == values == weights, f"probabilityType {weights} needs Q, K and V of that type")
            has_groups = any(_has_groups(op, name) for name in _CACHE_SCALES)
            require(not has_groups, f"probabilityType {weights} excludes scales per group of columns")
    for name, value in (("O", op.output), ("LSE", op.lse)):
        if value is not None:
            shape_of(value, name)
            floats[name] = element_name(value)
    for name, found in floats.items():
        types = (*FLOAT_TYPES, *_FP8) if name == "O" else FLOAT_TYPES
        require(found in types, f"{name} must be one of {', '.join(types)}, got {found}")


def _has_groups(op: Any, name: str) -> bool:
    scale = op.optional_operands.get(name)
    return scale is not None and isinstance(scale.type, ir.RankedTensorType) and scale.type.rank == 4


def _verify_results(op: Any, scores: tuple[int, ...]) -> None:
    batch, heads, rows, keys = scores
    splits = op.splitKV
    require(splits > 0, f"splitKV must be positive, got {splits}")
    require(splits == 1 or op.lse is not None, "splitKV > 1 requires the LSE result")
    if (length := op.option("splitLength")) is not None:
        require(length * splits >= highest(keys), f"{splits} splits of splitLength {length} do not cover {keys} keys")
    if (merged := op.option("mergedSplits")) is not None:
        require(merged > 0 and "splitKV" not in op.attributes, "mergedSplits must be positive, and excludes splitKV")
    leading = [batch, heads, rows] if splits == 1 else [batch, heads, splits, rows]
    wanted, found = [*leading, op.option("headDimV", op.values.type.shape[3])], list(shape_of(op.output, "O"))
    require(found == wanted, f"O must have shape {wanted}, got {found}")
    if op.lse is not None:
        found = list(shape_of(op.lse, "LSE"))
        require(found == leading, f"LSE must have shape {leading} to fit O, got {found}")


def _verify_masks(op: Any, scores: tuple[int, ...]) -> None:
    keys = scores[3]
    for name in _BOUNDS:
        if (bound := getattr(op, name)) is not None:
            if str(bound.type) == "i32":
                signature.scalar(bound)
                continue
            shape = shape_of(bound, name, [1, 2])
            require(element_name(bound) == "i32", f"{name} must be i32, got {element_name(bound)}")
            check_broadcast(shape, scores[: len(shape)], name)
    if op.lastValidKVIndex is not None:
        for last in _constant_values(op.lastValidKVIndex):
            require(0 <= last < highest(keys), f"lastValidKVIndex must satisfy 0 <= P < seq_len_k ({keys}), got {last}")
    if op.bottomRight:
        require(op.causal and op.prefixOffset is None, "bottomRight requires causal, and excludes prefixOffset")
    given = {*op.attributes, *op.optional_operands}
    for name, rule in RULES.items():
        if rule.needs and attribute_name(name) in given:
            needed = attribute_name(rule.needs)
            require(needed in given, f"{attribute_name(name)} requires {needed}")
    if (look_back := op.slidingWindowLookBack) is not None:
        require(
            1 <= look_back < (keys if isinstance(keys, int) else INT32_MAX + 1),
            f"slidingWindowLookBack must satisfy 1 <= L < seq_len_k ({keys}), got {look_back}",
        )
    for name, rule in MASK_ATTRIBUTES.items():
        if rule.kind is int and (number := op.option(name)) is not None:
            wanted = f"an i32 of at least {rule.least}" if rule.least else "a non-negative i32"
            require(rule.least <= number <= INT32_MAX, f"{name} must be {wanted}, got {number}")
    if op.window_start is not None:
        require(op.slidingWindowLookBack is not None, "windowStart requires slidingWindowLookBack")
        check_broadcast(shape_of(op.window_start, "windowStart"), scores[:2], "windowStart")


def _verify_operand_types(op: Any) -> None:
    for name, value in op.optional_operands.items():
        if name in _BOUNDS:
            continue
        if name.endswith("Scale") and isinstance(value.type, ir.F32Type):
            signature.scalar(value)
            continue
        rank, types = TENSOR_OPERANDS[name]
        shape_of(value, name, [rank, rank + 1] if name in _CACHE_SCALES else [rank])
        require(element_name(value) in types, f"{name} must be one of {', '.join(types)}, got {element_name(value)}")


def _sequence_count(op: Any, name: str, operand: ir.Value, starts: str) -> Extent:
    """The batch size that Q, K or V stands for."""
    leading = shape_of(operand, name, [4])[0]
    if starts not in op.optional_operands:
        return leading
    require(leading == 1, f"with {starts}, {name} holds all sequences in one batch entry, got {leading}")
    return shape_of(op.optional_operands[starts], starts)[0] - 1


def _verify_operand_shapes(op: Any, batch: Extent, scores: tuple[Extent, ...]) -> None:
    operands, heads = op.optional_operands, scores[1]
    require(not {"blockTable", "cuSeqlensK"} <= operands.keys(), "cannot have both blockTable and cuSeqlensK")
    require(op.splitKV == 1 or "cuSeqlensQ" not in operands, "cannot have both splitKV and cuSeqlensQ")
    for flag, name in (("wrapsPages", "blockTable"), ("checksPages", "blockTable"), ("invertsBlockMask", "blockMask")):
        require(flag not in op.attributes or name in operands, f"{flag} requires {name}")
    has_both = "wrapsPages" in op.attributes and "checksPages" in op.attributes
    require(not has_both, "cannot have both wrapsPages and checksPages")
    if "sinks" in operands:
        require(shape_of(operands["sinks"], "sinks") == (heads,), f"sinks must have shape [{heads}]")
    scaled = {"keyScale": op.keys, "valueScale": op.values, "queryScale": op.queries, "outputScale": op.queries}
    for name, tensor in scaled.items():
        if name not in operands or not isinstance(operands[name].type, ir.RankedTensorType):
            continue
        own, (*leading, columns) = shape_of(operands[name], name), shape_of(tensor, name)
        if name not in _CACHE_SCALES and isinstance(own[1], int) and heads % own[1] == 0:
            leading[1] = own[1]  # Neighbouring heads may share a scale.
        check_broadcast(own[:3], tuple(leading), name)
        if _has_groups(op, name):
            columns = op.option("headDimV", columns) if name == "valueScale" else columns
            require(element_name(tensor) not in FLOAT_TYPES, f"{name} may have groups of columns only for 8 bits")
            require(isinstance(own[3], int) and columns % own[3] == 0, f"{name}'s groups must divide {columns} columns")
    _verify_blocks(op, batch, scores)
    if op.tree_mask is not None:
        shape = shape_of(op.tree_mask, "treeMask")
        side = shape[2] if "cuSeqlensQ" in operands else scores[2]
        require(shape[1:] == (side, side), f"treeMask must end in two axes of {side}, got {list(shape)}")
        check_broadcast(shape[:1], (batch,), "treeMask")
        require(op.hiddenScore is None, "hiddenScore excludes treeMask")
    if op.key_indices is not None:
        _verify_listed_keys(op, scores)


def _verify_listed_keys(op: Any, scores: tuple[Extent, ...]) -> None:
    check_broadcast(shape_of(op.key_indices, "keyIndices")[:2], (scores[0], scores[2]), "keyIndices")
    given = {*op.attributes, *op.optional_operands}
    for name in ("treeMask", "blockSize", "hiddenScore", "splitKV", "splitLength", "fused"):
        require(name not in given, f"keyIndices excludes {name}")
    indices = [argument for block in op.score for argument in list(block.arguments)[1:5]]
    uses_indices = any(list(argument.uses) for argument in indices[:1] + indices[2:])
    require(not (op.score_inputs or uses_indices), "with keyIndices, a score reads only the product and the head")
    for name in _BOUNDS:
        bound = getattr(op, name)
        is_shared = bound is None or str(bound.type) == "i32" or shape_of(bound, name)[1:] in ((), (1,))
        require(is_shared, f"with keyIndices, {name} must be the same for all heads")


def _verify_blocks(op: Any, batch: Extent, scores: tuple[Extent, ...]) -> None:
    operands = op.optional_operands
    forms = [list(map(attribute_name, names)) for names in BLOCK_FORMS.values()]
    given = [name for name in (*forms[0], *forms[-1]) if name in operands]
    asks = any(step.operation.name == "rock.in_full_block" for block in op.score for step in block)
    require(not asks or given == forms[-1], "rock.in_full_block requires fullBlockCounts and fullBlockIndices")
    require(not asks or op.hiddenScore is None, "hiddenScore excludes rock.in_full_block")
    require(bool(given) == ("blockSize" in op.attributes), "blockSize and the sparse blocks need each other")
    if not given:
        return
    require(given in forms, "takes blockMask, or blockCounts and blockIndices, and with those perhaps both full ones")
    is_packed = bool(operands.keys() & {"cuSeqlensQ", "cuSeqlensK"})
    require(not is_packed or given != forms[-1], "full blocks cannot be used with packed sequences")
    size = list(op.attributes["blockSize"])
    require(
        len(size) == 2 and all(side > 0 and side % SPARSE_UNIT == 0 for side in size),
        f"blockSize must be rows and keys, both multiples of {SPARSE_UNIT}, got {size}",
    )
    grid = (batch, scores[1], *(-(-extent // side) for extent, side in zip(scores[2:], size, strict=True)))
    if is_packed:  # The first operand says how many blocks a sequence may have.
        grid = (*grid[:2], *shape_of(operands[given[0]], given[0])[2:])
    for name in given:
        shape = shape_of(operands[name], name)[: 4 if name == "blockMask" else 3]
        check_broadcast(tuple(map(normalised, shape)), tuple(map(normalised, grid[: len(shape)])), name)


def _verify_score_region(op: Any, scores: tuple[int, ...]) -> None:
    arguments = [
        "i32" if element_name(op.queries) == "i8" else "f32",
        *["i32"] * (4 + ("takesDiagonal" in op.attributes)),
    ]
    require(
        not ("takesDiagonal" in op.attributes and "alignedRows" in op.attributes), "takesDiagonal excludes alignedRows"
    )
    taken = [argument.type for block in op.score for argument in block.arguments][len(arguments) :]
    for index, value in enumerate(op.score_inputs):
        if index < len(taken) and isinstance(taken[index], ir.RankedTensorType):
            sizes = shape_of(value, f"score input {index}")
            require(all(lowest(size) > 0 for size in sizes), f"score input {index} is a table, so it must not be empty")
            arguments.append(str(value.type))
        else:
            check_broadcast(shape_of(value, f"score input {index}", [4]), scores, f"score input {index}")
            arguments.append(element_name(value))
    ends = [step for block in op.score for step in block if step.operation.name == "rock.yield"]
    has_factor = "weightFactor" in op.attributes
    count = 1 if op.hiddenScore is None else 3 if ends and len(ends[-1].operands) > 2 + has_factor else 2
    check_scalar_region(op.score, "score", arguments, "f32", count + has_factor)
    if has_factor:
        _verify_weight_factor(op, ends[-1].operands[-1])
    if op.hiddenScore is not None:
        require(np.isfinite(op.hiddenScore), "hiddenScore must be finite; without it, hidden keys score -inf")
        for name in ("alignedRows", "takesDiagonal"):
            require(name not in op.attributes, f"hiddenScore excludes {name}")
    reasons = op.attributes.get("unfolded", ())
    require(all(isinstance(reason, ir.StringAttr) for reason in reasons), "unfolded must hold strings")


def _verify_weight_factor(op: Any, factor: ir.Value) -> None:
    for name in ("omitsSoftmax", "keyIndices"):
        require(name not in {*op.attributes, *op.optional_operands}, f"weightFactor excludes {name}")
    require(element_name(op.queries) in FLOAT_TYPES, "weightFactor excludes a Q of 8 bits")
    following = {op.score.blocks[0].arguments[0]}
    for step in op.score.blocks[0]:
        if following.intersection(step.operands):
            following.update(step.results)
    require(factor not in following, "the weight factor must not follow the product")


def _constant_values(value: ir.Value) -> list[int]:
    """The distinct values of a constant, seen directly or through a view. Empty for run-time data."""
    array = _constant_array(value)
    return [] if array is None else np.unique(array).tolist()


def _constant_array(value: ir.Value) -> np.ndarray | None:
    if (content := integer_literal(value)) is not None:
        return np.broadcast_to(content[0], value.type.shape) if content.is_splat else np.array(content)
    if (view := producer(value, "rock.view")) and (source := _constant_array(view.source)) is not None:
        try:
            layout = view.layout
        except (InvalidOp, KeyError):
            return None  # The view's own verifier reports it.
        return layout.read(np.ascontiguousarray(source)) if _is_inside(layout, source.size) else None
    return None


def _is_inside(layout: Layout, elements: int) -> bool:
    return isinstance(layout.span, int) and isinstance(prod(layout.shape), int) and layout.span <= elements
