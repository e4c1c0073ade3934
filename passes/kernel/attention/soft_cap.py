"""A soft cap's tanh as a polynomial, for tiles whose scores are well below the cap.

The chip's own tanh shares its unit with exp2, and the two would take longer than the products.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_

from numpy.polynomial import Polynomial

from rockgen.core.dtypes import I32
from rockgen.passes.kernel.attention.softmax import RowState, spoilt_if
from rockgen.passes.kernel.ir.values import Val, fma
from rockgen.passes.kernel.isa.base import Isa
from rockgen.passes.kernel.isa.expressions import LOG2_E
from rockgen.passes.kernel.tiles.register_tile import RegisterTile

REACH, _SAFE_REACH = 0.5, 0.3
# tanh(x) / x as a function of x^2, to 15 bits within that reach. The chip's own is about as good.
TANH_RATIO = Polynomial([1, -0.33206892, 0.11643910])


@dataclass(frozen=True)
class CapSeries:
    """For scores of cap * tanh(slope * product). Every other key takes the series, which loads both units alike."""

    isa: Isa
    cap: float
    slope: float

    def _excess(self, product: Val, reach: float = REACH) -> Val:
        """Negative within reach, which a NaN is not."""
        return fma(product, product, -((reach / self.slope) ** 2))

    def may_miss_later(self, products: RegisterTile) -> Val:
        """Whether one of the lane's comes so near that another tile would probably have to be redone."""
        return self._misses(products, _SAFE_REACH)

    def _misses(self, products: RegisterTile, reach: float = REACH) -> Val:
        signs = (self._excess(product, reach).bitcast(I32) for row in products.rows for product in row[::2])
        return reduce(and_, signs) >= 0

    def weigh(self, states: Sequence[RowState], products: RegisterTile) -> RegisterTile:
        """The weights, for `speculate`. It has the tile redone if the series misses."""
        gain, square = self.cap * LOG2_E, Polynomial([REACH**2, self.slope**2])  # Of x, by the excess.
        low, middle, high = (float(term) * gain * self.slope for term in TANH_RATIO(square).coef)

        def weigh_row(row: list[Val], state: RowState) -> Iterator[Val]:
            for number, product in enumerate(row):
                if number % 2:
                    yield self.isa.exp2(fma(self.isa.approximate("tanh", product * self.slope), gain, state.shift))
                else:
                    excess = self._excess(product)
                    yield self.isa.exp2(fma(product, fma(fma(excess, high, middle), excess, low), state.shift))

        return spoilt_if(self._misses(products), products.map_rows(weigh_row, states))
