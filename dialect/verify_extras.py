"""The rules of an attention's extra operands: pages, packed sequences, sinks, scales and sparse blocks."""

from __future__ import annotations

from typing import Any

from torch_mlir import ir

from rockgen.core.extents import Extent
from rockgen.dialect import signature
from rockgen.dialect.checks import check_broadcast, element_name, shape_of
from rockgen.dialect.errors import require

INDEX_TYPES = ("i32", "i64")
_FLOAT_TYPES = ("f16", "bf16", "f32", "f64")
# The rank and the element types of each.
EXTRAS = {
    "blockTable": (2, INDEX_TYPES),
    "cuSeqlensQ": (1, INDEX_TYPES),
    "cuSeqlensK": (1, INDEX_TYPES),
    "windowStart": (2, ("i32",)),
    "sinks": (1, _FLOAT_TYPES),
    "keyScale": (3, _FLOAT_TYPES),
    "valueScale": (3, _FLOAT_TYPES),
    "blockMask": (4, ("i1", "i8", *INDEX_TYPES, *_FLOAT_TYPES)),
    "blockCounts": (3, INDEX_TYPES),
    "blockIndices": (4, INDEX_TYPES),
}
SPARSE_UNIT = 16


def verify_names(op: Any) -> None:
    names = signature.plain(op.attributes["extras"]) if "extras" in op.attributes else ()
    for name in names:
        require(name in EXTRAS and names.count(name) == 1, f"extras may name each of {', '.join(EXTRAS)} once")
    require(len(names) <= len(op.variadic_inputs), f"extras names {len(names)} operands, and there are fewer")
    for name, value in op.extras.items():
        if name.endswith("Scale") and isinstance(value.type, ir.F32Type):
            signature.scalar(value)
            continue
        rank, types = EXTRAS[name]
        shape_of(value, name, [rank])
        require(element_name(value) in types, f"{name} must be one of {', '.join(types)}, got {element_name(value)}")


def sequence_count(op: Any, name: str, operand: ir.Value, starts: str) -> Extent:
    """The batch size that Q, K or V stands for."""
    leading = shape_of(operand, name, [4])[0]
    if starts not in op.extras:
        return leading
    require(leading == 1, f"with {starts}, {name} holds all sequences in one batch entry, got {leading}")
    return shape_of(op.extras[starts], starts)[0] - 1


def verify_extras(op: Any, batch: Extent, scores: tuple[Extent, ...]) -> None:
    extras, heads = op.extras, scores[1]
    require(not {"blockTable", "cuSeqlensK"} <= extras.keys(), "cannot have both blockTable and cuSeqlensK")
    require(op.splitKV == 1 or "cuSeqlensQ" not in extras, "cannot have both splitKV and cuSeqlensQ")
    for flag, name in (("wrapsPages", "blockTable"), ("checksPages", "blockTable"), ("invertsBlockMask", "blockMask")):
        require(flag not in op.attributes or name in extras, f"{flag} requires {name}")
    has_both = "wrapsPages" in op.attributes and "checksPages" in op.attributes
    require(not has_both, "cannot have both wrapsPages and checksPages")
    if "sinks" in extras:
        require(shape_of(extras["sinks"], "sinks") == (heads,), f"sinks must have shape [{heads}]")
    for name, scaled in (("keyScale", op.keys), ("valueScale", op.values)):
        if name in extras and isinstance(extras[name].type, ir.RankedTensorType):
            check_broadcast(shape_of(extras[name], name), shape_of(scaled, name)[:3], name)
    _verify_blocks(op, batch, scores)


def _verify_blocks(op: Any, batch: Extent, scores: tuple[Extent, ...]) -> None:
    extras = op.extras
    given = [name for name in ("blockMask", "blockCounts", "blockIndices") if name in extras]
    require(bool(given) == ("blockSize" in op.attributes), "blockSize and the sparse blocks need each other")
    if not given:
        return
    require(
        given in (["blockMask"], ["blockCounts", "blockIndices"]), "takes blockMask, or blockCounts and blockIndices"
    )
    require(not extras.keys() & {"cuSeqlensQ", "cuSeqlensK"}, "sparse blocks cannot be used with packed sequences")
    size = list(op.attributes["blockSize"])
    require(
        len(size) == 2 and all(side > 0 and side % SPARSE_UNIT == 0 for side in size),
        f"blockSize must be rows and keys, both multiples of {SPARSE_UNIT}, got {size}",
    )
    grid = (batch, scores[1], *(-(-extent // side) for extent, side in zip(scores[2:], size, strict=True)))
    for name in given:
        shape = shape_of(extras[name], name)[: 4 if name == "blockMask" else 3]
        check_broadcast(shape, grid[: len(shape)], name)
