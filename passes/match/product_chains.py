"""Finds two products with nothing but elementwise work and views between them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch_mlir import ir

from rockgen.core.extents import ceil_div, typical
from rockgen.core.polynomials import Size, as_extent
from rockgen.passes.match.evaluate import ELEMENTWISE
from rockgen.passes.match.graph_ops import REDUCTIONS, VIEWS
from rockgen.passes.match.products import MATMULS

# A kernel computes the first product again for each part of V's head dim, and loads Q again for each part of its own.
# Past this, two GEMMs are faster.
LONGEST_HEAD_DIM = 512
_LONGEST_WHOLE_HEAD_DIM = 256  # Up to this, neither is done again.
_FEW_WEIGHTS = 2**17  # One workgroup reads them in about the time of a launch.
_DECODE_ROWS, _TILE_ROWS, _BUSY_TILES = 16, 128, 64
_LONG_KEYS = 16  # In head dims. The first product then outweighs all operands.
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


def one_kernel_pays(batch: Size, rows: Size, keys: Size, head_dims: tuple[int, int]) -> bool:
    """A workgroup takes a tile of rows through all the weights, where a GEMM would share them out over the chip.

    `rows` are those that share their weights.
    """
    count, lines, length = (typical(as_extent(size)) for size in (batch, rows, keys))
    if length * sum(head_dims) <= _FEW_WEIGHTS or (isinstance(rows, int) and rows <= _DECODE_ROWS):
        return True  # A decode's keys are split until the chip is full.
    is_busy = count * ceil_div(lines, _TILE_ROWS) >= _BUSY_TILES
    is_long = not isinstance(keys, int) or keys >= _LONG_KEYS * max(head_dims)
    return max(head_dims) <= _LONGEST_WHOLE_HEAD_DIM and (is_busy or is_long)


def _chain_from(first: Any) -> Chain | None:
    between, pending, ends = {first.result}, [first.result], set()
    while pending:
        for use in pending.pop().uses:
            user = use.owner.operation
            if user.block != first.block or user.name not in _BETWEEN | {*MATMULS}:
                return None
            if user.name in MATMULS:
                ends.add((user, use.operand_number))
            elif isinstance(user.result.type.element_type, ir.F64Type):  # A score has no more than f32.
                return None
            elif user.result not in between:
                between.add(user.result)
                pending.append(user.result)
    if len(ends) != 1:
        return None
    ((second, weights),) = ends
    return Chain(first, second, weights, frozenset(between)) if weights < 2 else None
