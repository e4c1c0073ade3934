"""The rock dialect: attention as one op, before and after it is mapped to a grid."""

from torch_mlir import ir

from rockgen.core.expr import SCALAR_OPS
from rockgen.dialect.formats import migrated, to_text
from rockgen.dialect.ops import (
    AttentionOp,
    BoundOp,
    GemmOp,
    GridwiseAttentionOp,
    IotaOp,
    LaunchOp,
    LinearAttentionOp,
    MergeSplitsOp,
    PlaceOp,
    Rock,
    SizeOp,
    StepOp,
    ViewOp,
    YieldOp,
)

__all__ = [
    "SCALAR_OPS",
    "AttentionOp",
    "BoundOp",
    "GemmOp",
    "GridwiseAttentionOp",
    "IotaOp",
    "LaunchOp",
    "LinearAttentionOp",
    "MergeSplitsOp",
    "PlaceOp",
    "SizeOp",
    "StepOp",
    "ViewOp",
    "YieldOp",
    "create_context",
    "load",
    "parse",
    "to_text",
]


def load(context: ir.Context) -> None:
    """Registers the dialect in `context`, once, and turns its threads off: they would hang a Python verifier."""
    context.enable_multithreading(False)
    if not context.is_dialect_loaded(Rock.DIALECT_NAMESPACE):
        with context, ir.Location.unknown():
            Rock.load()


def create_context() -> ir.Context:
    """A new context with the rock dialect loaded."""
    context = ir.Context()
    load(context)
    return context


def parse(source: str | bytes, context: ir.Context) -> ir.Module:
    """Text or bytecode as a verified module in `context`. Rock IR of an earlier format is migrated."""
    load(context)
    return ir.Module.parse(migrated(source), context)
