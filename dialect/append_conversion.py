"""From a rock.append_kv to its spec, and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch_mlir import ir

from rockgen.core.append_spec import AppendSpec, CacheWrite
from rockgen.core.views import View
from rockgen.dialect import signature
from rockgen.dialect.conversion import read_view, written_view
from rockgen.dialect.ops import AppendOp


def build_append(spec: AppendSpec, values: Mapping[str, ir.Value], results: Sequence[ir.Type]) -> Any:
    """As conversion.build_op."""
    given: list[Any] = [spec.slots, *(part for write in spec.writes for part in (write.new, write.scale))]
    given += [None] * (5 - len(given))
    operands = [
        values[item.buffer if isinstance(item, View) else item.value.name] for item in given if item is not None
    ]
    segments = {"operand": [int(item is not None) for item in given], "result": [1, len(results) - 1]}
    attributes = {f"{kind}SegmentSizes": ir.DenseI32ArrayAttr.get(sizes) for kind, sizes in segments.items()}
    return ir.Operation.create(AppendOp.OPERATION_NAME, list(results), operands, attributes)


def read_append(op: Any) -> AppendSpec:
    def write(new: ir.Value, cache: ir.Value, scale: ir.Value | None) -> CacheWrite:
        read = signature.scalar if scale is not None and isinstance(scale.type, ir.F32Type) else read_view
        return CacheWrite(read_view(new), written_view(cache), None if scale is None else read(scale))

    parts = (op.keys, op.key_cache, op.key_scale), (op.values, op.value_cache, op.value_scale)
    return AppendSpec(read_view(op.slots), tuple(write(*part) for part in parts if part[0] is not None))
