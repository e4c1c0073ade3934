"""Finds two products with nothing but elementwise work and views between them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch_mlir import ir

from rockgen.passes.match.evaluate import ELEMENTWISE
from rockgen.passes.match.graph_ops import REDUCTIONS, VIEWS
from rockgen.passes.match.products import MATMULS

# A kernel computes the first product again for each part of V's head dim, and loads Q again for each part of its own.
# Past this, two GEMMs are faster.
LONGEST_HEAD_DIM = 512
_BETWEEN = frozenset([*ELEMENTWISE, *VIEWS]) - frozenset(REDUCTIONS)


@dataclass(frozen=True)
class Chain:
    first: ir.Operation
    second: ir.Operation
    weights: int  # The operand of the second that comes from the first.
    between: frozenset[ir.Value]  # The first's result, and what is made of it.


def chains(block: ir.Block) -> Iterator[Chain]:
    """Those whose first product has no other use, so that a kernel of both saves all of it."""
    for op in [view.operation for view in block.operations if view.operation.name in MATMULS]:
        if chain := _chain_from(op):
            yield chain


def _chain_from(first: Any) -> Chain | None:
    between, pending, ends = {first.result}, [first.result], set()
    while pending:
        for use in pending.pop().uses:
            user = use.owner.operation
            if user.block != first.block or user.name not in _BETWEEN | {*MATMULS}:
                return None
            if user.name in MATMULS:
                ends.add((user, use.operand_number))
            elif user.result not in between:
                between.add(user.result)
                pending.append(user.result)
    if len(ends) != 1:
        return None
    ((second, weights),) = ends
    return Chain(first, second, weights, frozenset(between)) if weights < 2 else None
