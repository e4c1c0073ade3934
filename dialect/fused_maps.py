"""The rock.map ops directly before and after an attention, which its own kernels can compute."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch_mlir import ir

from rockgen.core.dtypes import FLOAT_TYPES, I8
from rockgen.core.expr import LOOKUPS, load, product
from rockgen.core.fused_work import OPERANDS, FusedWork, row_lse
from rockgen.core.polynomials import normalised
from rockgen.core.spec import HEAD_DIM, POSITION, SPLIT, AttentionSpec
from rockgen.core.tensor_expr import TensorExpr, coordinate
from rockgen.core.views import Layout, View
from rockgen.dialect import signature
from rockgen.dialect.conversion import read_spec, read_view, written_view
from rockgen.dialect.map_conversion import read_map
from rockgen.dialect.operations import BUNDLE, producer
from rockgen.errors import Unsupported


def read_fused_spec(op: Any, names: Iterable[str] | None = None) -> AttentionSpec:
    """With the maps at these operands and results in it. By default, those of `fused_maps`."""
    spec, found = read_spec(op), _fusable(op)
    work = {name: found[name] for name in (_names(op, found) if names is None else names)}
    views: dict[str, Any] = {}
    for name, (fused, expression) in work.items():
        if name not in OPERANDS:
            views[name] = written_view(fused.result).with_unit_axis(SPLIT)
        elif name != "queries" and _reads_along_keys(expression):
            batch, heads, columns, keys = Layout.row_major([getattr(spec, name).shape[at] for at in (0, 1, 3, 2)]).axes
            views[name] = replace(getattr(spec, name), layout=Layout((batch, heads, keys, columns)).simplified())
    return replace(spec, **views, fused=FusedWork(**{name: expression for name, (_, expression) in work.items()}))


def fusable_names(op: Any) -> list[str]:
    return list(_fusable(op))


def fused_maps(op: Any) -> list[Any]:
    """Those that a planned attention names in `fused`. Before that, all that it could."""
    found = _fusable(op)
    return [found[name][0] for name in _names(op, found)]


def _names(op: Any, fusable: Iterable[str]) -> list[str]:
    if op.operation.name != "rock.gridwise_attention":
        return list(fusable)
    names = list(signature.plain(op.attributes["fused"])) if op.has("fused") else []
    for name in names:
        if name not in fusable:
            raise Unsupported(f"cannot fuse {name}: that takes a rock.map over its own shape, with no other user")
    return names


def _fusable(op: Any) -> dict[str, tuple[Any, TensorExpr]]:
    if op.operation.name in ("rock.linear_attention", "rock.attention_backward"):
        return {}
    found = {}
    is_plain_cache = not (op.block_table or op.key_scale or op.value_scale or op.has("headDimV"))
    for name in OPERANDS if is_plain_cache else OPERANDS[:1]:
        value = getattr(op, name)
        fused = producer(value, "rock.map")
        is_taken = _is_float(value) or str(op.queries.type.element_type) == str(value.type.element_type) == I8.name
        if fused and len(list(value.uses)) == 1 and is_taken and (expression := _expression(fused, value)):
            found[name] = fused, expression
    for name in ("output", "lse") if op.splitKV == 1 else ():
        value = getattr(op, name)
        fused = None if value is None else _only_user(value)
        is_map = fused and fused.operation.name == "rock.map" and _is_float(value)
        if is_map and (expression := _on_result(op, value, _expression(fused, value))):
            found[name] = fused, expression
    return found


def _is_float(value: ir.Value) -> bool:
    return any(str(value.type.element_type) == dtype.name for dtype in FLOAT_TYPES)


def _only_user(value: ir.Value) -> Any:
    """Behind any view and bundle."""
    users = [use.owner.opview for use in value.uses]
    if len(users) != 1:
        return None
    return _only_user(users[0].result) if users[0].operation.name in (BUNDLE, "rock.view") else users[0]


def _expression(fused: Any, like: ir.Value) -> TensorExpr | None:
    """Of a map whose domain and result both have the shape of `like`."""
    spec = read_map(fused)[0]
    shapes = {tuple(map(normalised, shape)) for shape in (spec.shape, *map(signature.extents_of, (like, fused.result)))}
    return spec.value if len(shapes) == 1 and not spec.columns else None


def _on_result(op: Any, result: ir.Value, expression: TensorExpr | None) -> TensorExpr | None:
    """With leaves for the attention's results. Whatever else it reads must be there before the attention starts."""
    if expression is None:
        return None
    lse = None if op.lse is None else written_view(op.lse).with_unit_axis(HEAD_DIM)
    leaves = {}
    for number, view in enumerate(expression.inputs):
        is_table = number in expression.tables
        if _is_same(view, read_view(result)) and not is_table:
            leaves[load(number, view.dtype)] = (product if result == op.output else row_lse)(view.dtype)
        elif lse and _is_same(view, lse) and not is_table:
            leaves[load(number, view.dtype)] = row_lse(view.dtype)
        elif isinstance(view.buffer, ir.OpResult) and not _is_before(view.buffer.owner.operation, op.operation):
            return None
    return TensorExpr.among(expression.value.replaced(leaves), expression.inputs)


def _is_same(view: View, other: View) -> bool:
    return view.buffer == other.buffer and view.layout.mapped(normalised) == other.layout.mapped(normalised)


def _is_before(first: ir.Operation, second: ir.Operation) -> bool:
    return first.block != second.block or first.is_before_in_block(second)


def _reads_along_keys(expression: TensorExpr) -> bool:
    """Whether it reads a transposed K or V, so that wide loads must take neighbouring keys."""
    for node in expression.value.nodes():
        if node.op in LOOKUPS or node.op == "input":
            view = expression.inputs[node.value]
            indices = node.args or list(map(coordinate, range(len(view.shape))))
            inner_strides = [axis[-1].stride for axis in view.layout.axes]
            keys, columns = (
                {stride for index, stride in zip(indices, inner_strides, strict=True) if index.uses(coordinate(axis))}
                for axis in (POSITION, HEAD_DIM)
            )
            if 1 in keys and columns - {0} and 1 not in columns:
                return True
    return False
