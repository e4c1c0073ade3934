"""The gradients of a score's inputs and tables. Each tile adds its share to them in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add, or_

from rockgen.core.backward_spec import InputGradient
from rockgen.core.derivatives import derivative
from rockgen.core.dtypes import I32
from rockgen.core.expr import INDICES, LOOKUPS, READS, Expr
from rockgen.core.expr import constant as literal
from rockgen.core.extents import lowest, smallest
from rockgen.core.spec import KEY, AttentionSpec, Score
from rockgen.passes.bits import powers
from rockgen.passes.kernel.attention.tile_expression import Follows
from rockgen.passes.kernel.backward.exact_sums import add_exactly
from rockgen.passes.kernel.backward.score_place import ScorePlace
from rockgen.passes.kernel.ir.control import when
from rockgen.passes.kernel.ir.values import FALSE, TRUE, Val, constant, select
from rockgen.passes.kernel.isa.expressions import table_place
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.tiles.register_tile import RegisterTile

_Share = tuple[Sequence[Val], Val]  # An element's indices, and what is added to it.


def is_shared(attention: AttentionSpec, gradient: InputGradient) -> bool:
    """Whether several scores may add to one of its elements."""
    assert attention.score is not None
    if gradient.number in attention.score.tables:
        return True
    extents = *attention.queries.shape[:KEY], attention.key_count
    axes = zip(gradient.view.layout.axes, extents, strict=True)
    return any(extent != 1 and any(mode.stride == 0 for mode in axis) for axis, extent in axes)


@dataclass(frozen=True)
class InputGradients:
    """For one tile. Its registers come by rows."""

    frame: Frame
    gradients: Sequence[InputGradient]
    attention: AttentionSpec
    score: Score
    scale: float  # What the score has yet to be multiplied by.
    place: ScorePlace
    products: RegisterTile

    @property
    def are_wanted(self) -> bool:
        return bool(self.gradients)

    def add(self, by_score: RegisterTile) -> None:
        """`by_score` is the gradient of the scores, which is 0 at each that is hidden or does not exist."""
        reads = [node for node in dict.fromkeys(self.score.value.nodes()) if node.op in READS]
        for gradient in self.gradients:
            for read in (node for node in reads if node.value == gradient.number):
                if (slope := derivative(self.score.value, read)) is not None:
                    self._add_read(gradient, read, slope * self.scale, by_score)

    def _add_read(self, gradient: InputGradient, read: Expr, slope: Expr, by_score: RegisterTile) -> None:
        place, view, indices = self.place, gradient.view, read.args
        if read.op not in LOOKUPS:
            indices = tuple(own if view.varies_along(axis) else literal(0, I32) for axis, own in enumerate(INDICES))
        expression = place.expression(self.score, [slope, *indices], self.scale)
        # An index that several of the lane's scores share is computed once, so those meet here.
        shares: dict[tuple[int, ...], _Share] = {}
        rows = expression.rows_with_others(place.keys, place.is_edge, self.products)
        for row, values in zip(rows, by_score.rows, strict=True):
            for (_, factor, *at), value in zip(row, values, strict=True):
                share, key = select(value.equals(0), 0.0, value * factor), tuple(map(id, at))
                shares[key] = at, shares[key][1] + share if key in shares else share
        follows = reduce(or_, (expression.follows[node] for node in expression.others[1:]), Follows.NOTHING)
        if read.op not in LOOKUPS:
            self._add_shares(gradient, list(shares.values()), follows, is_inside=not place.is_edge)
            return
        table, wraps = self.frame.tensor(view), read.op == "wrapping_lookup"
        sizes = [size for size in view.shape if lowest(size) <= 0]
        with when(constant(smallest(*sizes)) > 0 if sizes else TRUE):
            self._add_to_table(gradient, [(table_place(table, at, wraps), own) for at, own in shares.values()], follows)

    def _add_to_table(self, gradient: InputGradient, shares: list[_Share], follows: Follows) -> None:
        """Far from the diagonal, a table of distances often has one element for the whole tile."""
        isa, differs = self.frame.isa, TRUE
        if follows == Follows.BOTH:
            first = [isa.read_lane(index, constant(0)) for index in shares[0][0]]
            others = (~own.equals(index) for at, _ in shares for own, index in zip(at, first, strict=True))
            differs = isa.any(reduce(or_, others, FALSE))
            with when(~differs):
                self._add_shares(gradient, [(first, reduce(add, (own for _, own in shares)))], Follows.NOTHING)
        with when(differs):
            self._add_shares(gradient, shares, follows)

    def _add_shares(
        self, gradient: InputGradient, shares: list[_Share], follows: Follows, is_inside: bool = False
    ) -> None:
        """Unless all elements are known to lie inside the tensor, a share of 0 is left out."""
        frame, isa, place = self.frame, self.frame.isa, self.place
        sides = [side for side, own in ((place.rows, Follows.ROW), (place.keys, Follows.KEY)) if follows & own]
        assert place.rows.lanes is not None and place.keys.lanes is not None
        apart = {bit for side in sides for bit, step in enumerate(side.lanes or ()) if step}
        mates = [distance for bit, distance in enumerate(powers(isa.target.wave_size)) if bit not in apart]
        is_first = (isa.lane & sum(mates)).equals(0) if mates else TRUE
        tensor = frame.tensor(gradient.view)
        for at, own in shares:
            total = isa.reduce_lanes(own, mates, add)
            with when(is_first if is_inside else is_first & ~total.equals(0)):
                if gradient.sums is not None:
                    add_exactly(frame, tensor, frame.tensor(gradient.sums), at, total)
                elif is_shared(self.attention, gradient):
                    isa.atomic_add(tensor.at(*at), total)
                else:
                    tensor.at(*at).store(total)
