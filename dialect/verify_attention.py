"""The rules of rock.attention and rock.gridwise_attention."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch_mlir import ir

from rockgen.core.extents import Extent, highest, lowest
from rockgen.dialect import signature, verify_extras
from rockgen.dialect.checks import (
    check_attributes,
    check_broadcast,
    check_scalar_region,
    check_segments,
    element_name,
    shape_of,
)
from rockgen.dialect.errors import InvalidOp, require

FLOAT_TYPES = ("f16", "bf16", "f32")
CACHE_TYPES = (*FLOAT_TYPES, "f8E4M3FN", "f8E4M3FNUZ")
INT32_MAX = 2**31 - 1

_ATTRIBUTES = {
    "scale": ir.FloatAttr,
    "causal": ir.UnitAttr,
    "causalLookBack": ir.IntegerAttr,
    "slidingWindowLookBack": ir.IntegerAttr,
    "hiddenScore": ir.FloatAttr,
    "zeroesNanRows": ir.UnitAttr,
    "splitKV": ir.IntegerAttr,
    "splitLength": ir.IntegerAttr,
    "probabilityType": ir.TypeAttr,
    "unfolded": ir.ArrayAttr,
    "perfConfig": ir.StringAttr,
    "extras": ir.ArrayAttr,
    "bottomRight": ir.UnitAttr,
    "alignedRows": ir.UnitAttr,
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
}


def verify_attention(op: Any) -> None:
    check_attributes(op, _ATTRIBUTES)
    _verify_semantics(op)


def verify_gridwise_attention(op: Any) -> None:
    check_attributes(op, _ATTRIBUTES | _GRIDWISE_ATTRIBUTES, required=["arch", "tiling"])
    for name in ("numChiplets", "numCU"):
        require(op.option(name, 1) > 0, f"{name} must be positive")
    if "splitsAtLaunch" in op.attributes:
        require(lowest(op.splits_at_launch) > 0, "splitsAtLaunch must be positive")
    _verify_semantics(op)
    for choice in op.attributes["tiling"]:
        if isinstance(choice.attr, ir.IntegerAttr):
            require(choice.attr.value > 0, f"the tiling's {choice.name} must be positive, got {choice.attr.value}")


def _verify_semantics(op: Any) -> None:
    check_segments(op, "operandSegmentSizes", op._ODS_OPERAND_SEGMENTS, len(op.operands))
    check_segments(op, "resultSegmentSizes", op._ODS_RESULT_SEGMENTS, len(op.results))
    verify_extras.verify_names(op)
    batch, scores = _verify_extents(op)
    _verify_types(op)
    _verify_results(op, scores)
    _verify_masks(op, (batch, *scores[1:]))
    _verify_score_region(op, (batch, *scores[1:]))
    verify_extras.verify_extras(op, batch, scores)


def _verify_extents(op: Any) -> tuple[Extent, tuple[Extent, ...]]:
    """Returns the number of sequences, and the shape of the scores."""
    entries, heads, rows, depth = shape_of(op.queries, "Q", [4])
    keys, values = shape_of(op.keys, "K", [4]), shape_of(op.values, "V", [4])
    batch, table = verify_extras.sequence_count(op, "Q", op.queries, "cuSeqlensQ"), op.extras.get("blockTable")
    fixed = heads, depth, keys[1], keys[3], values[1], values[3], 1 if table is None else keys[2]
    require(all(isinstance(size, int) for size in fixed), "head counts, head dims and the page size must be static")
    for name, operand, shape in (("K", op.keys, keys), ("V", op.values, values)):
        if table is None:
            found = verify_extras.sequence_count(op, name, operand, "cuSeqlensK")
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
        queries == keys == "i8" or (queries in FLOAT_TYPES and keys in CACHE_TYPES),
        f"Q and K must both be i8 or both be one of {', '.join(FLOAT_TYPES)}, got {queries} and {keys}",
    )
    require(queries != "i8" or "scale" not in op.attributes, "an i8 product is scaled in the score region")
    require(np.isfinite(op.option("scale", 1.0)), "scale must be finite")
    floats = {"V": element_name(op.values), "probabilityType": str(op.option("probabilityType", "f32"))}
    if floats["V"] in CACHE_TYPES:
        require(floats.pop("V") in FLOAT_TYPES or "probabilityType" in op.attributes, "an fp8 V needs probabilityType")
    for name, value in (("O", op.output), ("LSE", op.lse)):
        if value is not None:
            shape_of(value, name)
            floats[name] = element_name(value)
    for name, found in floats.items():
        require(found in FLOAT_TYPES, f"{name} must be one of {', '.join(FLOAT_TYPES)}, got {found}")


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
    for name in ("lastValidKVIndex", "prefixOffset", "firstValidKVIndex"):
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
    if (look_back := op.slidingWindowLookBack) is not None:
        require(op.lastValidKVIndex is not None, "slidingWindowLookBack requires lastValidKVIndex")
        require(
            1 <= look_back < (keys if isinstance(keys, int) else INT32_MAX + 1),
            f"slidingWindowLookBack must satisfy 1 <= L < seq_len_k ({keys}), got {look_back}",
        )
    if "windowStart" in op.extras:
        require(op.slidingWindowLookBack is not None, "windowStart requires slidingWindowLookBack")
        check_broadcast(shape_of(op.extras["windowStart"], "windowStart"), scores[:2], "windowStart")
    require(op.prefixOffset is None or op.causal, "prefixOffset requires causal")
    if "bottomRight" in op.attributes:
        require(op.causal and op.prefixOffset is None, "bottomRight requires causal, and excludes prefixOffset")
    if (look_back := op.causalLookBack) is not None:
        require(op.causal, "causalLookBack requires causal")
        require(0 <= look_back <= INT32_MAX, f"causalLookBack must be a non-negative i32, got {look_back}")


def _verify_score_region(op: Any, scores: tuple[int, ...]) -> None:
    for index, value in enumerate(op.score_inputs):
        check_broadcast(shape_of(value, f"score input {index}", [4]), scores, f"score input {index}")
    score = "i32" if element_name(op.queries) == "i8" else "f32"
    arguments = [score, *["i32"] * 4, *map(element_name, op.score_inputs)]
    ends = [step for block in op.score for step in block if step.operation.name == "rock.yield"]
    count = 1 if op.hiddenScore is None else 3 if ends and len(ends[-1].operands) > 2 else 2
    check_scalar_region(op.score, "score", arguments, "f32", count)
    if op.hiddenScore is not None:
        require(np.isfinite(op.hiddenScore), "hiddenScore must be finite; without it, hidden keys score -inf")
        require("alignedRows" not in op.attributes, "hiddenScore excludes alignedRows")
    reasons = op.attributes.get("unfolded", ())
    require(all(isinstance(reason, ir.StringAttr) for reason in reasons), "unfolded must hold strings")


def _constant_values(value: ir.Value) -> list[int]:
    """The distinct values of a constant, seen directly or through a view. Empty for run-time data."""
    array = _constant_array(value)
    return [] if array is None else np.unique(array).tolist()


def _constant_array(value: ir.Value) -> np.ndarray | None:
    if not isinstance(value, ir.OpResult):
        return None
    producer = value.owner.opview
    name = producer.operation.name
    if name in ("arith.constant", "tosa.const"):
        content = producer.attributes.get("value" if name == "arith.constant" else "values")
        if not isinstance(content, ir.DenseIntElementsAttr):
            return None
        return np.broadcast_to(content[0], value.type.shape) if content.is_splat else np.array(content)
    if name == "rock.view" and (source := _constant_array(producer.source)) is not None:
        try:
            layout = producer.layout
        except (InvalidOp, KeyError):
            return None  # The view's own verifier reports it.
        return layout.read(np.ascontiguousarray(source)) if layout.span <= source.size else None
    return None
