"""Puts a rock.map or a rock.scatter in the place of each tensor that is needed in memory, and that no op has taken."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch_mlir import ir

from rockgen.core.dtypes import DType
from rockgen.core.map_spec import MapSpec
from rockgen.core.polynomials import as_extent
from rockgen.core.tensor_expr import TensorExpr
from rockgen.core.views import Layout, View
from rockgen.dialect import signature
from rockgen.dialect.map_conversion import build_map
from rockgen.dialect.operations import shape_constant
from rockgen.passes.match.constants import MAX_FOLDED_ELEMENTS
from rockgen.passes.match.elements import Elements
from rockgen.passes.match.graph_ops import RESHAPES, is_pure
from rockgen.passes.match.index import Axis
from rockgen.passes.match.nodes import Node
from rockgen.passes.match.partition import Partition, can_fuse, op_identity
from rockgen.passes.match.regions import tensor_expr
from rockgen.passes.match.tensors import Tensor
from rockgen.passes.match.updates import Update, update_of


def fuse_the_rest(block: ir.Block) -> None:
    partition = Partition(block)
    # What the partition knows refers to the ops, so the dead ones are only noted here.
    dead = {op_identity(view.operation) for view in block.operations} - set(map(op_identity, partition.ops))

    def users(value: ir.Value) -> list[Any]:
        return [use.owner.operation for use in value.uses if op_identity(use.owner.operation) not in dead]

    for op in reversed(partition.ops):
        tensor = partition.graph.tensor(op.result) if len(op.results) == 1 else None
        if is_pure(op) and not any(map(users, op.results)):
            dead.add(op_identity(op))
        elif tensor is not None and _needs_kernel(tensor, partition):
            with ir.InsertionPoint(op), op.location:
                value = _replacement(tensor, partition)
            if value is not None:
                op.result.replace_all_uses_with(value)
                dead.add(op_identity(op))
                _write_last(value, users)


def _needs_kernel(tensor: Tensor, partition: Partition) -> bool:
    """A reshape shares its operand's memory, a kernel takes a size as a number, and constants are computed ahead."""
    users = (use.owner.operation.name for use in tensor.value.uses)
    is_number = tensor.producer == "rock.size" and any(name.startswith(("rock.", "builtin.")) for name in users)
    return not (tensor.producer in RESHAPES or is_number) and (
        partition.is_varying(tensor) or tensor.size > MAX_FOLDED_ELEMENTS
    )


def _replacement(tensor: Tensor, partition: Partition) -> ir.Value | None:
    if update := update_of(tensor):
        return _scatter(update, partition)
    if not can_fuse(tensor) or (found := partition.kernel_of(tensor)) is None:
        return None
    domain, node = found
    is_copy = node.op == "load" and node.index == domain.position and node.type == tensor.type and not domain.columns
    if is_copy and node.tensor.size == tensor.size and isinstance(tensor.size, int):
        operands = [node.tensor.value, shape_constant(tensor.shape)]
        return ir.Operation.create("tosa.reshape", [tensor.value.type], operands).result
    spec = MapSpec(
        tuple(as_extent(axis.extent) for axis in domain.axes),
        stored_expr(node, domain.axes, tensor.dtype),
        tuple(number for number, axis in enumerate(domain.axes) if axis in domain.columns),
        domain.has_row_result,
    )
    return _built(spec, tensor)


def _scatter(update: Update, partition: Partition) -> ir.Value:
    tensor = update.result
    axes, value, indices = update.writes(Elements(partition.is_stored))
    spec = MapSpec(
        tuple(as_extent(axis.extent) for axis in axes),
        stored_expr(value, axes, tensor.dtype),
        indices=tuple(tensor_expr(index, axes) for index in indices),
    )
    layout = Layout.row_major(tensor.shape).simplified().mapped(as_extent)
    return _built(spec, tensor, View(update.old.value, tensor.dtype, layout))


def stored_expr(node: Node, axes: Sequence[Axis], dtype: DType, views: Mapping[Node, View] | None = None) -> TensorExpr:
    """In the result's type. What is only moved keeps its bits."""
    found = tensor_expr(node, axes, views=views)
    is_widened = found.value.op == "arith.extf" and found.value.args[0].dtype == dtype
    return TensorExpr(found.value.args[0] if is_widened else found.value.to(dtype), found.inputs)


def _built(spec: MapSpec, tensor: Tensor, old: View | None = None) -> ir.Value:
    value = build_map(spec, tensor.value.type if old is None else old.buffer.type, old)
    signature.declare_shape(value, list(map(as_extent, tensor.shape)))
    return value


def _write_last(value: ir.Value, users: Callable[[ir.Value], list[Any]]) -> None:
    """An update that is only returned waits for all who read the old contents, so that it can be in place."""
    if value.owner.operation.name != "rock.scatter":
        return
    moved, end = [value.owner.operation], None
    for op in moved:
        for user in users(op.result):
            if user.name == "func.return":
                end = user
            elif user.name in RESHAPES:
                moved.append(user)
            else:
                return
    for op in moved if end is not None else ():
        op.move_before(end)
