"""The rules of rock.append_kv."""

from __future__ import annotations

from typing import Any

from torch_mlir import ir

from rockgen.core.dtypes import DTYPES, FLOAT_TYPES, INDEX_TYPES, QUANTISED_TYPES
from rockgen.dialect import signature
from rockgen.dialect.attributes import require
from rockgen.dialect.verifiers import check_attributes, check_broadcast, check_segments, element_name, shape_of


def verify_append(op: Any) -> None:
    check_attributes(op, {"arch": ir.StringAttr}, required=["arch"])
    check_segments(op, "operandSegmentSizes", op._ODS_OPERAND_SEGMENTS, len(op.operands))
    check_segments(op, "resultSegmentSizes", op._ODS_RESULT_SEGMENTS, len(op.results))
    (tokens,) = shape_of(op.slots, "the slots", [1])
    require(DTYPES.get(element_name(op.slots)) in INDEX_TYPES, "the slots must be i32 or i64")
    has_values = op.values is not None
    require(has_values == (op.value_cache is not None), "takes V exactly if it gives V's cache")
    require(has_values or op.value_scale is None, "takes V's scale only with V")
    parts = [("K", op.keys, op.key_cache, op.key_scale), ("V", op.values, op.value_cache, op.value_scale)]
    for name, new, cache, scale in parts[: 1 + has_values]:
        pool, heads, page, columns = shape_of(cache, f"{name}'s cache", [4])
        require(isinstance(page, int) and isinstance(columns, int), f"{name}'s page size and head dim must be static")
        require("updated" in signature.description(cache), f"{name}'s cache must be returned, as rock.updated")
        require(shape_of(new, name) == (tokens, heads, columns), f"{name} must have shape {[tokens, heads, columns]}")
        stored, given = (DTYPES.get(element_name(value)) for value in (cache, new))
        require(stored in (*FLOAT_TYPES, *QUANTISED_TYPES), f"{name}'s cache must hold floats or i8")
        is_copy = given == stored and scale is None
        require(is_copy or given in FLOAT_TYPES, f"{name} must be f16, bf16 or f32, or be stored as it is")
        if scale is not None and not isinstance(scale.type, ir.F32Type):
            sizes = shape_of(scale, f"{name}'s scale", [3, 4])
            check_broadcast(sizes[:3], (pool, heads, page), f"{name}'s scale")
            require(all(columns % groups == 0 for groups in sizes[3:]), f"{name}'s scale needs equal groups of columns")
