"""The f32 sums of dQ, to which the workgroups of all key tiles add, and the kernel that scales and rounds them.

They lie as the product leaves them: transposed, in blocks of 8 rows by 16 columns of which each lane has four numbers.
So a warp's share of a step is one stretch of memory.
"""

from __future__ import annotations

from dataclasses import dataclass

from rockgen.core.backward_spec import BackwardSpec
from rockgen.core.dtypes import F32, I32
from rockgen.core.extents import Extent, ceil_div, largest
from rockgen.core.spec import BATCH, AttentionSpec
from rockgen.core.views import VECTOR_BYTES, View
from rockgen.passes.kernel.backward.gradient_lines import WARP_LINES, store_lines
from rockgen.passes.kernel.backward.owned_tile import OwnedTile
from rockgen.passes.kernel.backward.row_terms import RowTerms
from rockgen.passes.kernel.backward.score_gradient import ScoreGradients
from rockgen.passes.kernel.ir.control import when
from rockgen.passes.kernel.ir.pointers import Pointer
from rockgen.passes.kernel.ir.values import Val, clamp
from rockgen.passes.kernel.isa.base import Words
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.isa.nvptx import ptx
from rockgen.passes.kernel.scheduler.tile_scheduler import divide
from rockgen.passes.planning.score_tiles import ScoreTiles
from rockgen.passes.planning.warpgroup_backward_plan import BLOCK_ROWS, STRIP_COLUMNS

BLOCK_BYTES = BLOCK_ROWS * STRIP_COLUMNS * F32.size
_TILES = ScoreTiles(rows=64, keys=64, owns_keys=False)


@dataclass(frozen=True)
class QuerySums:
    view: View  # By batch entry, head, strip of columns and block of rows.

    @staticmethod
    def shape(attention: AttentionSpec) -> tuple[Extent, ...]:
        """Each packed sequence starts a block of its own."""
        blocks = ceil_div(attention.rows, BLOCK_ROWS) + (attention.batch if attention.cu_seqlens_q else 0)
        strips = ceil_div(attention.head_dim, STRIP_COLUMNS)
        return attention.queries.shape[BATCH], attention.heads, strips, blocks, BLOCK_ROWS * STRIP_COLUMNS

    @property
    def strips(self) -> int:
        return int(self.view.shape[2])

    def stretch(self, tile: OwnedTile, head: Val, strip: Val | int, row: Val, rows: int) -> tuple[Pointer, Val]:
        """Of so many rows from a multiple of 8 in the tile's sequence: its start, and its bytes in that sequence."""
        block = row // BLOCK_ROWS + (tile.batch if tile.attention.cu_seqlens_q else 0)
        blocks = clamp(tile.rows[1] - row + (BLOCK_ROWS - 1), 0, rows) // BLOCK_ROWS
        return tile.frame.tensor(self.view).at(tile.batch, head, strip, block), blocks * BLOCK_BYTES


@dataclass(frozen=True)
class RoundQuerySums:
    """A warp takes 16 rows."""

    spec: BackwardSpec
    sums: QuerySums
    terms: RowTerms

    threads = 2 * _TILES.rows

    @property
    def workgroups(self) -> Extent:
        return _TILES.count(self.spec.attention) * self.spec.attention.heads

    def emit(self, frame: Frame) -> None:
        isa, attention = frame.isa, self.spec.attention
        isa.wait_for_previous_kernel()
        per_entry = largest(_TILES.per_entry(attention), 1)
        # Backwards, as the sums of the last heads may still be in L2.
        number, group = divide(frame, self.workgroups - 1 - isa.workgroup_id(), per_entry)
        head = group % attention.heads
        tile = OwnedTile.find(frame, attention, _TILES, group // attention.heads * per_entry + number)
        first = tile.first + isa.thread // isa.target.wave_size * WARP_LINES
        with when(first < tile.end):
            words = self._rounded(frame, *self.sums.stretch(tile, head, 0, first, WARP_LINES))
            store_lines(frame, self.spec.query_gradient, (tile.batch, head, first), tile.end, words)

    def _rounded(self, frame: Frame, start: Pointer, size: Val) -> list[Words]:
        """Two blocks of each strip, which are turned back."""
        isa, dtype, start = frame.isa, self.spec.query_gradient.dtype, start + frame.isa.lane * VECTOR_BYTES
        scale = ScoreGradients(frame, self.spec, self.terms, adds_input_gradients=False).scale
        strips = [frame.tensor(self.sums.view).byte_offset(2, strip) for strip in range(self.sums.strips)]
        loads = [[(block + strip).load(F32, 4) for strip in strips] for block in (start, start + (size - BLOCK_BYTES))]
        packed = (isa.pack([value * scale for four in block for value in four.elements()], dtype) for block in loads)
        transpose = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
        return [[ptx(transpose, word, results=[I32])[0] for word in block] for block in packed]
