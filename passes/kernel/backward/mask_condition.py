"""All that masks a backward pass beside its bounds, as one condition: sparse blocks, a tree and the score's mask.

So one kind of list skips their tiles in either direction, and a tile may have any size beside a sparse block.
"""

from __future__ import annotations

import math
from functools import reduce

from rockgen.core.conditions import highest_low_lse, mask_apart
from rockgen.core.dtypes import F32, I1, I32
from rockgen.core.expr import (
    BATCH_INDEX,
    HEAD_INDEX,
    IN_FULL_BLOCK,
    KEY_INDEX,
    ROW_INDEX,
    Expr,
    constant,
    load,
    lookup,
)
from rockgen.core.spec import BATCH, HEAD, KEY, AttentionSpec, Score, SparseBlocks
from rockgen.core.views import View
from rockgen.passes.kernel.attention.sparse import COUNTS, FULL
from rockgen.passes.planning.score_tiles import ScoreTiles

# The first row and key of the sequence. Some row and some key of the tile, counted from those. The tree's first key.
FIRST_ROW, FIRST_KEY, TILE_ROW, TILE_KEY, TREE_START = (
    Expr("index", I32, value=name) for name in ("first_row", "first_key", "tile_row", "tile_key", "tree_start")
)
ROW_BLOCKS = Expr("index", I32, value="row_blocks")  # Of the sparse pattern.


def tile_condition(attention: AttentionSpec, tiles: ScoreTiles, lse: View) -> Score | None:
    """It holds wherever a weight may be other than 0. `lse` is [B,Hq,Sq], and the blocks must have their table."""
    inputs, parts = list(attention.score_inputs), []

    def number(view: View) -> int:
        inputs.append(view)
        return len(inputs) - 1

    _, masked, ceiling = mask_apart(attention)
    if masked is not None and ceiling > -math.inf:  # A fill counts in a row that has nothing far above it.
        is_low = load(number(lse.with_unit_axis(KEY)), F32).compare("ole", highest_low_lse(ceiling))
        masked = masked.apply("arith.ori", is_low)
    if blocks := attention.blocks:
        assert blocks.table is not None
        table = _BlockTable(blocks, number(blocks.table), tiles)
        masked = masked and masked.replaced({IN_FULL_BLOCK: table.is_full})
        parts.append(table.is_present(is_packed=bool(attention.cu_seqlens_q or attention.cu_seqlens_k)))
    if masked is not None:
        parts.append(masked)
    if tree := attention.tree_mask:
        entry = BATCH_INDEX if tree.varies_along(BATCH) else constant(0, I32)
        is_ancestor = lookup(number(tree), I1, entry, ROW_INDEX - FIRST_ROW, KEY_INDEX - TREE_START)
        parts.append(KEY_INDEX.compare("slt", TREE_START).apply("arith.ori", is_ancestor))
    if not parts:
        return None
    return Score.among(reduce(lambda left, right: left.apply("arith.andi", right), parts), inputs)


def in_full_block(blocks: SparseBlocks, table: int, tiles: ScoreTiles) -> Expr:
    """IN_FULL_BLOCK, where the blocks' table is the input of this number."""
    return _BlockTable(blocks, table, tiles).is_full


class _BlockTable:
    """Look-ups in the table of attention/sparse.py. A tile that lies in one block needs only one of each."""

    def __init__(self, blocks: SparseBlocks, number: int, tiles: ScoreTiles) -> None:
        assert blocks.table is not None
        self._blocks, self._view, self._number = blocks, blocks.table, number
        row = ROW_INDEX - FIRST_ROW if blocks.rows % tiles.rows else TILE_ROW
        key = KEY_INDEX - FIRST_KEY if blocks.keys % tiles.keys else TILE_KEY
        self._row, self._key = row.apply("arith.divui", blocks.rows), key.apply("arith.divui", blocks.keys)

    def _read(self, kind: int, entry: Expr) -> Expr:
        leading = ((BATCH, BATCH_INDEX), (HEAD, HEAD_INDEX))
        place = [index if self._view.shape[axis] != 1 else constant(0, I32) for axis, index in leading]
        return lookup(self._number, I32, *place, self._row, constant(kind, I32), entry)

    @property
    def is_full(self) -> Expr:
        return self._read(FULL, self._key).compare("sgt", 0) if self._blocks.has_full_blocks else constant(0, I1)

    def is_present(self, is_packed: bool) -> Expr:
        """A packed sequence may be longer than the pattern. The last entry of the counts has no block."""
        is_present = self._read(COUNTS, self._key + 1).compare("sgt", self._read(COUNTS, self._key))
        return is_present.apply("arith.andi", self._row.compare("slt", ROW_BLOCKS)) if is_packed else is_present
