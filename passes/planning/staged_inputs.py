"""Which inputs of a score or a condition the wgmma pipeline brings through shared memory."""

from __future__ import annotations

from dataclasses import dataclass

from rockgen.core.extents import round_up
from rockgen.core.spec import HEAD, KEY, ROW, AttentionSpec
from rockgen.core.views import VECTOR_BYTES, View
from rockgen.passes.planning.tiling import Tiling

WARP_ROWS = 16
LINE_BYTES = 64  # What a row's four lanes copy at once.
NARROWEST_COPY = 4  # Bytes, of cp.async.


@dataclass(frozen=True)
class StagedInput:
    view: View
    follows_rows: bool  # Else a tile's rows share it.
    is_of_score: bool  # Else only the condition reads it.
    row_bytes: int
    is_skewed: bool = False  # Its rows start anywhere within the aligned units that are copied.

    @property
    def warp_bytes(self) -> int:
        return self.row_bytes * (WARP_ROWS if self.follows_rows else 1)


def is_skewed(view: View) -> bool:
    """Whether its keys are neighbours, but lie in no aligned runs that cp.async could take."""
    return (
        view.varies_along(KEY) and view.stride(KEY) == 1 and view.vector_width(KEY) * view.dtype.size < NARROWEST_COPY
    )


def choose_staged_inputs(attention: AttentionSpec, tiling: Tiling, free_bytes: int) -> list[StagedInput]:
    """Those that follow the keys, smallest first, while they fit. The others are read where they are used."""
    candidates = []
    for view in dict.fromkeys((*attention.broadcast_inputs, *attention.condition_inputs)):
        follows_rows = view.varies_along(ROW) or (view.varies_along(HEAD) and tiling.packed_heads > 1)
        if not view.varies_along(KEY) or (follows_rows and view.stride(KEY) != 1):
            continue
        size = view.dtype.size
        skewed = follows_rows and is_skewed(view)
        row_bytes = round_up(round_up(tiling.block_n, 32) * size, LINE_BYTES)
        row_bytes = tiling.block_n * size + VECTOR_BYTES if skewed else row_bytes
        candidates.append(StagedInput(view, follows_rows, view in attention.broadcast_inputs, row_bytes, skewed))
    chosen = []
    for staged in sorted(candidates, key=lambda staged: staged.warp_bytes):
        free_bytes -= staged.warp_bytes * tiling.waves
        if free_bytes >= 0:
            chosen.append(staged)
    return chosen
