"""Specs, expressions and extents as the data that JSON holds. Reading it builds only the records listed here."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from rockgen.core import fused_work, masks, spec, tensor_expr, views
from rockgen.core.dtypes import DTYPES, DType
from rockgen.core.expr import Expr
from rockgen.core.extents import Symbol, Symbolic

_RECORDS = {
    record.__name__: record
    for record in (
        *(views.Mode, views.Layout, views.View, masks.Bound, masks.Masks, tensor_expr.TensorExpr, fused_work.FusedWork),
        *(spec.Score, spec.HiddenKeys, spec.SparseBlocks, spec.Formulas, spec.AttentionSpec, spec.MergeSpec),
    )
}


def to_data(value: Any) -> Any:
    """A record is a dict that names its class, less the fields at their defaults. Other leaves stay as they are."""
    if isinstance(value, tuple):
        return list(map(to_data, value))
    if isinstance(value, DType):
        return {"record": "DType", "name": value.name}
    if isinstance(value, Symbolic):
        return {"record": "Symbolic", "node": [value.op, value.dtype.name, *to_data((value.value, *value.args))]}
    if isinstance(value, Expr):
        return {"record": "Expr", "nodes": _nodes_of(value)}
    if type(value) not in _RECORDS.values():
        return value
    given = (item.name for item in fields(value) if getattr(value, item.name) != item.default)
    return {"record": type(value).__name__, **{name: to_data(getattr(value, name)) for name in given}}


def from_data(data: Any) -> Any:
    match data:
        case list():
            return tuple(map(from_data, data))
        case {"record": "DType", "name": name}:
            return DTYPES[name]
        case {"record": "Symbolic", "node": [op, dtype, symbol, *args]}:
            return Symbolic(op, DTYPES[dtype], *map(from_data, args), value=symbol and Symbol(*symbol))
        case {"record": "Expr", "nodes": nodes}:
            built: list[Expr] = []
            for op, dtype, value, *args in nodes:
                built.append(Expr(op, DTYPES[dtype], *(built[int(arg[1:])] for arg in args), value=value))
            return built[-1]
        case {"record": name, **given}:
            return _RECORDS[name](**{str(field): from_data(item) for field, item in given.items()})
    return data


def _nodes_of(expression: Expr) -> list[list[Any]]:
    """A flat list, as an expression may be deep and share its parts. "t3" is the fourth node."""
    nodes: list[list[Any]] = []

    def listed(node: Expr, args: list[str]) -> str:
        nodes.append([node.op, node.dtype.name, node.value, *args])
        return f"t{len(nodes) - 1}"

    expression.fold({}, listed)
    return nodes
