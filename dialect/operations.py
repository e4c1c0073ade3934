"""Finding, replacing and erasing ops, and the bundles that hold their mixed lists of values.

A dialect defined in Python can only have variadic operands of one type. So a list whose types differ is passed as one
tuple, made or taken apart by builtin.unrealized_conversion_cast.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from rockgen.errors import Unsupported

BUNDLE = "builtin.unrealized_conversion_cast"
MAP_OPS = ("rock.map", "rock.scatter")
LITERALS = {"tosa.const": "values", "arith.constant": "value"}  # With the attribute that holds the elements.
# The attribute in which a second product says why its softmax was not taken into a kernel.
NOT_TAKEN = "rock.not_taken"


def find_ops(root: Any, *names: str) -> list[Any]:
    """The ops with these names under `root`, in program order. Kernels are not searched."""
    found = []
    for region in root.regions:
        for block in region.blocks:
            for op in block.operations:
                if op.operation.name in names:
                    found.append(op)
                elif op.operation.name != "gpu.module":
                    found += find_ops(op, *names)
    return found


def all_ops(root: Any) -> list[ir.Operation]:
    """Every op in `root`, and `root` itself, children first."""
    found: list[ir.Operation] = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        found.append(op)
        return ir.WalkResult.ADVANCE

    root.operation.walk(visit)
    return found


def producer(value: object, *names: str) -> Any:
    """The op whose result it is, if that has one of these names."""
    return value.owner.opview if isinstance(value, ir.OpResult) and value.owner.operation.name in names else None


def integer_literal(value: ir.Value) -> ir.DenseIntElementsAttr | None:
    """The elements of a constant tensor of integers."""
    literal = producer(value, *LITERALS)
    content = literal and literal.attributes.get(LITERALS[literal.operation.name])
    return content if isinstance(content, ir.DenseIntElementsAttr) else None


def shape_constant(sizes: Sequence[int]) -> ir.Value:
    values = ir.Attribute.parse(f"dense<{list(sizes) or ''}> : tensor<{len(sizes)}xindex>")
    type_ = ir.Type.parse(f"!tosa.shape<{len(sizes)}>")
    return ir.Operation.create("tosa.const_shape", [type_], attributes={"values": values}).result


def bundle(values: Sequence[ir.Value]) -> list[ir.Value]:
    types = [value.type for value in values]
    if all(type_ == types[0] for type_ in types):
        return list(values)
    return [ir.Operation.create(BUNDLE, [ir.TupleType.get_tuple(types)], list(values)).result]


def bundled_types(types: Sequence[ir.Type]) -> list[ir.Type]:
    """Of an op's variadic results."""
    return [ir.TupleType.get_tuple(list(types))] if len(set(types)) > 1 else list(types)


def unbundle_last_result(op: ir.OpView, types: Sequence[ir.Type]) -> None:
    """At the insertion point, if these types needed a bundle."""
    if len(set(types)) > 1:
        ir.Operation.create(BUNDLE, list(types), [op.results[-1]])


def is_bundle(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TupleType) and producer(value, BUNDLE) is not None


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


def replace_op(op: Any, name: str, operands: list[ir.Value]) -> ir.Operation:
    """Puts an op of this name in its place, which takes over its attributes, regions and uses."""
    attributes = {key: op.attributes[key] for key in op.attributes}
    types, place = list(op.results.types), ir.InsertionPoint(op)
    new = ir.Operation.create(name, types, operands, attributes, regions=len(op.regions), ip=place)
    for source, target in zip(op.regions, new.regions, strict=True):
        for block in list(source.blocks):
            block.append_to(target)
    for old, result in zip(op.results, new.results, strict=True):
        old.replace_all_uses_with(result)
    erase_with_bundles(op)
    return new


def run_pipeline(module: ir.Module, passes: str) -> None:
    PassManager.parse(f"builtin.module({passes})").run(module.operation)


def rewrite_each(ops: list[Any], pass_: Any, rewrite: Callable[[Any], None]) -> bool:
    """Rewrites each op at its location. A refusal becomes a diagnostic there and fails the pass."""
    for op in ops:
        location, name = op.location, op.operation.name
        try:
            with location:
                rewrite(op)
        except Unsupported as refusal:
            location.emit_error(f"'{name}' op {refusal}")
            pass_.signal_pass_failure()
            return False
    return True
