"""Lists of operands, or of results, whose types differ.

A dialect defined in Python can only have variadic operands of one type. So a mixed list is passed as one tuple, made
or taken apart by builtin.unrealized_conversion_cast.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch_mlir import ir

BUNDLE = "builtin.unrealized_conversion_cast"


def bundle(values: Sequence[ir.Value]) -> list[ir.Value]:
    types = [value.type for value in values]
    if all(type_ == types[0] for type_ in types):
        return list(values)
    return [ir.Operation.create(BUNDLE, [ir.TupleType.get_tuple(types)], list(values)).result]


def is_bundle(value: ir.Value) -> bool:
    return (
        isinstance(value, ir.OpResult) and isinstance(value.type, ir.TupleType) and value.owner.operation.name == BUNDLE
    )


def unbundle(values: Sequence[ir.Value]) -> list[ir.Value]:
    return [item for value in values for item in (value.owner.operands if is_bundle(value) else [value])]


def unbundled_results(results: Sequence[ir.Value]) -> list[ir.Value]:
    found: list[ir.Value] = []
    for result in results:
        users = [use.owner.operation for use in result.uses] if isinstance(result.type, ir.TupleType) else []
        found += users[0].results if [user.name for user in users] == [BUNDLE] else [result]
    return found


def erase_with_bundles(op: ir.OpView) -> None:
    bundles = {operand for operand in op.operands if is_bundle(operand)}
    for user in [use.owner for result in op.results for use in result.uses]:  # Only bundles may still use it.
        user.erase()
    op.erase()
    for value in bundles:
        if not list(value.uses):
            value.owner.erase()
