"""What every verifier needs: a way to fail with a message, and checks on attributes, types and regions."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch_mlir import ir

from rockgen.core.expr import SCALAR_OPS
from rockgen.core.extents import Extent, highest
from rockgen.dialect.errors import InvalidOp, require
from rockgen.dialect.signature import described, description, extents_of


def run_verifier(op: ir.OpView, verifier: Callable[[Any], None]) -> bool:
    """Turns a broken rule into a diagnostic at the op's location, as MLIR wants it."""
    try:
        verifier(op)
    except InvalidOp as broken:
        op.location.emit_error(f"'{op.operation.name}' op {broken}")
        return False
    return True


_KIND_NAMES = {
    ir.ArrayAttr: "an array",
    ir.DenseI32ArrayAttr: "an array<i32>",
    ir.DenseI64ArrayAttr: "an array<i64>",
    ir.DictAttr: "a dictionary",
    ir.FlatSymbolRefAttr: "a symbol",
    ir.FloatAttr: "a float",
    ir.IntegerAttr: "an integer",
    ir.StringAttr: "a string",
    ir.SymbolRefAttr: "a nested symbol",
    ir.TypeAttr: "a type",
    ir.UnitAttr: "a unit attribute",
}


def check_attributes(op: ir.OpView, known: Mapping[str, type], required: Sequence[str] = ()) -> None:
    """Rejects missing, mistyped and misspelt attributes. Those with a dialect prefix belong to someone else."""
    for name in op.attributes:
        if "." in name or name in ("operandSegmentSizes", "resultSegmentSizes"):
            continue
        if name not in known:
            close = difflib.get_close_matches(name, list(known), n=1)
            raise InvalidOp(f"has no attribute '{name}'" + (f"; did you mean '{close[0]}'?" if close else ""))
        require(isinstance(op.attributes[name], known[name]), f"{name} must be {_KIND_NAMES[known[name]]}")
    for name in required:
        require(name in op.attributes, f"requires the attribute '{name}'")


def check_segments(op: ir.OpView, attribute: str, kinds: Sequence[int], total: int) -> None:
    """`kinds` has 1 for a required group, 0 for an optional one and -1 for one of any length."""
    sizes = op.attributes.get(attribute)
    require(
        isinstance(sizes, ir.DenseI32ArrayAttr) and len(sizes) == len(kinds),
        f"requires {attribute} with {len(kinds)} entries",
    )
    fits = all(size >= 0 if kind < 0 else kind <= size <= 1 for size, kind in zip(sizes, kinds, strict=True))
    require(fits and sum(sizes) == total, f"{attribute} does not describe the op's {total} values")


def shape_of(value: ir.Value, name: str, ranks: Sequence[int] | None = None) -> tuple[Extent, ...]:
    """The shape of a tensor of one of the given ranks. Each extent is positive, or described by the signature."""
    require(isinstance(value.type, ir.RankedTensorType), f"{name} must be a ranked tensor, got {value.type}")
    shape = extents_of(value)
    if ranks is not None:
        require(len(shape) in ranks, f"{name} must have rank {' or '.join(map(str, ranks))}, got {value.type}")
    require(
        all(highest(size) > 0 for size in shape),
        f"{name} must have positive, static extents, or a rock.shape in the function's signature, got {value.type}",
    )
    described(value, "strides")
    require(description(value).get("alignment", 1) in (1, 2, 4, 8, 16), "rock.alignment must be 1, 2, 4, 8 or 16")
    return shape


def element_name(value: ir.Value) -> str:
    return str(value.type.element_type)


def check_broadcast(shape: Sequence[int], full: Sequence[int], name: str) -> None:
    fits = all(size in (1, wanted) for size, wanted in zip(shape, full, strict=True))
    require(fits, f"{name} of shape {list(shape)} does not broadcast to {list(full)}")


def check_scalar_region(region: ir.Region, name: str, arguments: Sequence[str], result: str, count: int = 1) -> None:
    """One block of scalar ops that a kernel can run, with these argument types and `count` yielded values."""
    require(len(region.blocks) == 1, f"the {name} region must have one block")
    block = region.blocks[0]
    found = [str(argument.type) for argument in block.arguments]
    require(found == list(arguments), f"the {name} region must take ({', '.join(arguments)}), got ({', '.join(found)})")
    body = list(block.operations)
    require(body and body[-1].operation.name == "rock.yield", f"the {name} region must end in rock.yield")
    require(
        [str(value.type) for value in body[-1].operands] == [result] * count,
        f"the {name} region must yield {'one' if count == 1 else count} {result}",
    )
    for op in body[:-1]:
        scalar = all(isinstance(value.type, ir.IntegerType | ir.FloatType) for value in op.results)
        require(op.operation.name in SCALAR_OPS and scalar, f"the {name} region cannot hold this {op.operation.name}")
