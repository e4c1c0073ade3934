"""The classes of a long prefill that is not packed. The planner knows each by the most rows of its kernel."""

from __future__ import annotations

from dataclasses import dataclass

from rockgen.core.extents import Extent, ceil_div
from rockgen.core.spec import Score

_UNITS, _TILE_ROWS = 132, (128, 192)  # An H100's, and those of two and of three consumers.
# A thin prefill takes one round of the shorter tiles, or two where the taller ones would too. It may split its keys.
THIN_ROWS = 2 * _UNITS * _TILE_ROWS[0]
# Only longer sequences gain from the taller tile: with a soft cap, and under a causal mask with no group of heads.
MEDIUM_ROWS = 1024
TALLEST_HEAD_DIM = 96  # Without a cap, larger heads never take it.


def has_tanh(score: Score | None) -> bool:
    return score is not None and any(node.op == "math.tanh" for node in score.value.nodes())


@dataclass(frozen=True)
class PrefillClasses:
    heads: int
    kv_heads: int
    head_dim: int
    score: Score | None
    is_causal: bool

    @property
    def _medium_rows(self) -> range:
        if has_tanh(self.score):
            return range(MEDIUM_ROWS + 1)
        has_class = self.is_causal and self.heads == self.kv_heads and self.head_dim <= TALLEST_HEAD_DIM
        return range(_TILE_ROWS[1] + 1, MEDIUM_ROWS + 1) if has_class else range(0)

    def _tiles(self, batch: Extent, rows: Extent) -> list[Extent]:
        return [batch * self.kv_heads * ceil_div(rows * (self.heads // self.kv_heads), size) for size in _TILE_ROWS]

    def most_rows(self, batch: int, rows: int) -> int | None:
        """Of the class that takes this call, or None for the one that takes any."""
        short, tall = (ceil_div(tiles, _UNITS) for tiles in self._tiles(batch, rows))
        if short == tall and short in (1, 2):
            return THIN_ROWS
        return self._medium_rows[-1] if rows in self._medium_rows else None

    def borders(self, batch: Extent, rows: Extent) -> list[tuple[Extent, tuple[int, ...]]]:
        """The extents that decide the class, each with the numbers at which it changes."""
        rounds: list[tuple[Extent, tuple[int, ...]]]
        rounds = [(tiles, (_UNITS + 1, 2 * _UNITS + 1)) for tiles in self._tiles(batch, rows)]
        medium = self._medium_rows
        return [*rounds, (rows, (medium.start, medium.stop))] if medium else rounds
