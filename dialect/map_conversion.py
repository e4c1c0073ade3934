"""From a rock.map or a rock.scatter to its spec, and back."""

from __future__ import annotations

from typing import Any

from torch_mlir import ir

from rockgen.core.map_spec import MapSpec
from rockgen.core.tensor_expr import coordinate
from rockgen.core.views import Layout, View
from rockgen.dialect.attributes import set_attributes
from rockgen.dialect.conversion import (
    dtype_of,
    read_region,
    read_view,
    region_inputs,
    view_value,
    write_region,
    written_view,
)
from rockgen.dialect.map_rules import domain_of
from rockgen.dialect.operations import bundle
from rockgen.dialect.ops import MapOp, ScatterOp
from rockgen.errors import Unsupported


def build_map(spec: MapSpec, result: ir.Type, old: View | None = None) -> ir.Value:
    """At the insertion point. With `old`, a scatter into a copy of that."""
    inputs = bundle(list(map(view_value, region_inputs(spec.expressions)[0])))
    op = MapOp(inputs, result) if old is None else ScatterOp(view_value(old), inputs, result)
    set_attributes(op, {"shape": spec.shape, "columns": spec.columns or None, "rowResult": spec.has_row_result})
    write_region(op.body, list(map(coordinate, range(len(spec.shape)))), spec.expressions)
    return op.result


def read_map(op: Any) -> tuple[MapSpec, View, View | None]:
    """Also the result as the kernel writes it, and what a scatter updates."""
    shape, columns = domain_of(op)
    value, *indices = read_region(op.body, list(map(coordinate, range(len(shape)))), op.inputs)
    spec = MapSpec(shape, value, columns, op.has("rowResult"), tuple(indices))
    old = read_view(op.old) if isinstance(op, ScatterOp) else None
    written = written_view(op.result)
    if old is None and written.buffer != op.result:
        if written.shape != tuple(spec.result_shape):
            raise Unsupported("needs a result of its own shape before a rock.place")
        return spec, written, None
    layout = Layout.row_major(spec.result_shape if old is None else old.shape).simplified()
    return spec, View(op.result, dtype_of(op.result.type.element_type), layout, written.alignment), old
