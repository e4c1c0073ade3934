"""Computes the values that depend on no argument."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch_mlir import ir

from rockgen.dialect.bundles import BUNDLE
from rockgen.driver import modules
from rockgen.driver.outlining import outline, used_values
from rockgen.passes.constants import LITERALS, fits_code_object


def evaluate(ops: Sequence[ir.Operation], values: Sequence[ir.Value]) -> list[np.ndarray]:
    """`ops`, in their order, compute `values` from nothing."""
    from rockgen.host import HostFunction, to_linalg

    module = outline(ops, [], values)
    to_linalg(module)
    return HostFunction(module)([])


def fold_kernel_operands(function: Any) -> None:
    """Makes a literal of each computed constant that an attention reads, so that it can go into the code object."""
    ops = [op.operation for op in modules.body_ops(function)]
    varying = set(function.arguments)
    wanted: dict[ir.Value, None] = {}
    for op in ops:
        is_ours = op.name.startswith("rock.") or op.name == BUNDLE
        for value in op.operands if is_ours and op.name != "rock.launch" else ():
            if value not in varying and value.owner.operation.name not in LITERALS and fits_code_object(value):
                wanted[value] = None
        if is_ours or any(value in varying for value in used_values(op)):
            varying.update(op.results)
    if not wanted:
        return
    needed, sources = set(wanted), []
    for op in reversed(ops):
        if not needed.isdisjoint(op.results):
            sources.append(op)
            needed.update(used_values(op))
    for value, array in zip(wanted, evaluate(sources[::-1], list(wanted)), strict=True):
        bits = array if array.dtype == bool else array.view(f"u{array.itemsize}")
        content = ir.DenseElementsAttr.get(bits, type=None if array.dtype == bool else value.type)
        place = ir.InsertionPoint(value.owner.operation)
        literal = ir.Operation.create("arith.constant", [value.type], attributes={"value": content}, ip=place)
        value.replace_all_uses_with(literal.result)
    for op in sources:
        if not any(list(result.uses) for result in op.results):
            op.erase()
