"""What the passes share: finding ops, running upstream passes, and refusing an op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from rockgen.errors import Unsupported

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
