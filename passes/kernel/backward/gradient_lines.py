"""Stores a warp's 16 lines of dQ, dK or dV, which it holds in the layout of a wgmma's result."""

from __future__ import annotations

from collections.abc import Sequence

from rockgen.core.dtypes import F32, I32
from rockgen.core.spec import HEAD_DIM
from rockgen.core.views import View
from rockgen.passes.kernel.ir.values import TRUE, Val, vector
from rockgen.passes.kernel.isa.base import Words
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.isa.warpgroups import store_line_if
from rockgen.passes.kernel.tiles.register_tile import Columns, RegisterTile, with_longer_runs

WARP_LINES = 16


def store_lines(frame: Frame, view: View, place: Sequence[Val], end: Val, words: list[Words]) -> None:
    """Of pairs of 16-bit elements. `place` ends with the first line, and those from `end` on do not exist."""
    isa, tensor, (*leading, first) = frame.isa, frame.tensor(view), place
    columns = Columns(isa.lane % 4, tuple(range(0, 4 * len(words[0]), 4)), (1, 2, 0, 0, 0))
    widest, count = view.vector_width(HEAD_DIM) // 2, view.shape[HEAD_DIM] // 2
    tile, columns = with_longer_runs(isa, RegisterTile(words), columns, widest)
    length, runs = columns.runs(widest)
    for number, row in enumerate(tile.rows):
        line = first + isa.lane // 4 + 8 * number
        start, ascending = tensor.at(*leading, line) + columns.first * I32.size, columns.ascending(row)
        for at, offset in enumerate(runs):
            exists = (line < end) & (TRUE if count == 4 * len(row) else columns.first + offset < count)
            store_line_if(exists, start + offset * I32.size, vector(ascending[at * length :][:length]))


def store_partial_lines(frame: Frame, view: View, place: Sequence[Val], end: Val, tile: RegisterTile) -> None:
    """Likewise in f32, to a dense workspace."""
    lane, (*leading, first) = frame.isa.lane, place
    for number, row in enumerate(tile.rows):
        line = first + lane // 4 + 8 * number
        start = frame.tensor(view).at(*leading, line, lane % 4 * 2)
        for column in range(0, view.shape[-1], 8):
            pair = vector([value.bitcast(I32) for value in row[column // 4 :][:2]])
            store_line_if(line < end, start + column * F32.size, pair)
