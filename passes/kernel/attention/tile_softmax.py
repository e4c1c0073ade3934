"""The softmax of fp8 products on Hopper, in which each key tile has a scale of its own.

row_max is the tile's own maximum, so its largest weight is exact, unless the tile lies far below the row's peak.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from rockgen.core.dtypes import F32, I32
from rockgen.passes.kernel.attention.softmax import COARSE_EXPONENT, OnlineSoftmax, RowState, Slope
from rockgen.passes.kernel.ir.control import update_if
from rockgen.passes.kernel.ir.values import Val, constant, float_maximum, fma, maximum, minimum, select
from rockgen.passes.kernel.isa.nvptx import ptx
from rockgen.passes.kernel.isa.warpgroups import fenced
from rockgen.passes.kernel.tiles.register_tile import RegisterTile

_COARSE_BITS = (127 + int(math.log2(COARSE_EXPONENT))) << 23
# Less the bits of a float, these are about 16 over it. A row_max lies at most so many powers of two below an earlier
# one, lest O overflow.
_DEPTH_BITS = ((2 * 127 + 4) << 23) - (1 << 32)


class TileSoftmax(OnlineSoftmax):
    def start_tile(self, scores: RegisterTile, floors: Sequence[Val]) -> list[RowState]:
        """The states of the tile alone. No row_max is below its floor, which starts as -inf.

        The products wait for this, so the usual tile takes a short way. Only integers have a maximum of three, and
        they keep the order of floats unless all are negative.
        """
        rows = [[own.bitcast(I32) for own in (floor, *row)] for floor, row in zip(floors, scores.rows, strict=True)]
        greatest = [maximum(maximum(*row[: len(row) // 2]), maximum(*row[len(row) // 2 :])) for row in rows]
        factors = [constant(0, F32).like(slope.factor) for slope in self._slopes]
        usual, exponents = [], []
        for own, factor in zip(greatest, factors, strict=True):
            row_max = maximum(own, *(self._isa.swap_lanes(own, mate)[1] for mate in (1, 2, 3))).bitcast(F32)
            usual.append((row_max, factor, fma(-row_max, factor, self._boost)))
            exponents.append((own.bitcast(F32) * factor).bitcast(I32))

        def mended() -> list[tuple[Val, Val, Val]]:
            found = []
            for own, row, factor in zip(greatest, rows, factors, strict=True):
                row_max = self._row_wide(select(own < 0, minimum(*row), own).bitcast(F32))
                found.append((row_max, *self._exponent_terms(row_max, Slope.of(self._isa, self._isa.pinned(factor)))))
            return found

        [widest] = ptx("max.u32 $0, $1, $2;", *exponents, results=[I32], pure=True)
        terms = update_if(self._isa.any((widest < 0) | (widest > _COARSE_BITS)), usual, mended)
        return [RowState(*own, row_sum=constant(-0.0, F32)) for own in terms]

    def join(
        self, earlier: Sequence[RowState], tile: Sequence[RowState], floors: Sequence[Val]
    ) -> tuple[list[RowState], list[Val], list[Val]]:
        """The states and floors after a tile, and what the sums before it must be multiplied by."""
        joined, raised, corrections = [], [], []
        for old, new, floor, slope in zip(earlier, tile, floors, self._slopes, strict=True):
            # Else what follows from these would be hoisted, and need registers throughout the loop.
            row_max, factor = self._isa.pinned(new.row_max), self._isa.pinned(floor.like(slope.factor))
            corrections.append(self.weight(old.row_max, row_max, factor))
            joined.append(replace(new, row_max=row_max, row_sum=fma(old.row_sum, corrections[-1], new.row_sum)))
            raised.append(float_maximum(floor, row_max - (constant(_DEPTH_BITS) - factor.bitcast(I32)).bitcast(F32)))
        fenced([*corrections, *raised])  # Else the wait for a product comes before them.
        return joined, raised, corrections
