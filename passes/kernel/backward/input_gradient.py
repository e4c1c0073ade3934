"""The gradients of a score's inputs and tables. Each tile adds its share to them in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add, or_

from rockgen.core.backward_spec import InputGradient
from rockgen.core.derivatives import constant_apart, derivative
from rockgen.core.dtypes import F32, I32
from rockgen.core.expr import INDICES, LOOKUPS, READS, Expr
from rockgen.core.expr import constant as literal
from rockgen.core.extents import lowest, smallest
from rockgen.core.spec import KEY, AttentionSpec, Score
from rockgen.passes.bits import log2
from rockgen.passes.kernel.attention.tile_expression import Follows
from rockgen.passes.kernel.backward.exact_sums import add_exactly
from rockgen.passes.kernel.backward.score_place import ScorePlace
from rockgen.passes.kernel.ir.control import when
from rockgen.passes.kernel.ir.values import FALSE, TRUE, Val, constant, minimum, select
from rockgen.passes.kernel.isa.base import Isa
from rockgen.passes.kernel.isa.expressions import table_place
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.tiles.register_tile import RegisterTile

_Share = tuple[list[Val], Val]  # An element's indices, and what is added to it.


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
    may_hide: bool

    @property
    def are_wanted(self) -> bool:
        return bool(self.gradients)

    def add(self, by_score: RegisterTile) -> None:
        """`by_score` is the gradient of the scores, which is 0 at each that is hidden or does not exist."""
        reads = [node for node in dict.fromkeys(self.score.value.nodes()) if node.op in READS]
        for gradient in self.gradients:
            for read in (node for node in reads if node.value == gradient.number):
                if (slope := derivative(self.score.value, read)) is not None:
                    self._add_read(gradient, read, slope, by_score)

    def _add_read(self, gradient: InputGradient, read: Expr, slope: Expr, by_score: RegisterTile) -> None:
        place, view, indices = self.place, gradient.view, read.args
        if read.op not in LOOKUPS:
            indices = tuple(own if view.varies_along(axis) else literal(0, I32) for axis, own in enumerate(INDICES))
        expression = place.expression(self.score, [slope * self.scale, *indices], self.scale)
        # An index that several of the lane's scores share is computed once, so those meet here.
        is_guarded = self.may_hide and constant_apart(slope)[0].op != "arith.constant"
        shares: dict[tuple[int, ...], _Share] = {}
        rows = expression.rows_with_others(place.keys, place.is_edge, self.products)
        for row, values in zip(rows, by_score.rows, strict=True):
            for (_, factor, *at), value in zip(row, values, strict=True):
                share, key = value * factor, tuple(map(id, at))
                if is_guarded:  # At a hidden score the slope may be NaN.
                    share = select(value.equals(0), 0.0, share)
                shares[key] = at, shares[key][1] + share if key in shares else share
        follows = reduce(or_, (expression.follows[node] for node in expression.others[1:]), Follows.NOTHING)
        if read.op not in LOOKUPS:
            last_key = constant(self.attention.key_count) - 1
            inside = [
                ([*at[:KEY], minimum(at[KEY], last_key) if place.is_edge else at[KEY]], own)
                for at, own in shares.values()
            ]
            self._add_shares(gradient, inside, follows)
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

    def _add_shares(self, gradient: InputGradient, shares: list[_Share], follows: Follows) -> None:
        """The lanes that have the same elements sum first. A branch for each share would cost more than to add 0."""
        frame, isa, place = self.frame, self.frame.isa, self.place
        assert place.rows.lanes is not None and place.keys.lanes is not None
        sides = [side for side, own in ((place.rows, Follows.ROW), (place.keys, Follows.KEY)) if follows & own]
        apart = {bit for side in sides for bit, step in enumerate(side.lanes or ()) if step}
        copies = 0
        for distance in (1 << bit for bit in range(log2(isa.target.wave_size)) if bit not in apart):
            if len(shares) % 2:
                shares, copies = [(at, isa.reduce_lanes(own, [distance], add)) for at, own in shares], copies | distance
            else:
                shares = [_halved(isa, distance, *pair) for pair in zip(shares[::2], shares[1::2], strict=True)]
        tensor = frame.tensor(gradient.view)
        with when((isa.lane & copies).equals(0)):
            if gradient.sums is not None:
                add_exactly(isa, tensor, frame.tensor(gradient.sums), shares)
            elif place.is_edge or is_shared(self.attention, gradient):  # Scores past an end add 0 to the last one's.
                for at, own in shares:
                    isa.atomic_add(tensor.at(*at), own)
            else:
                for at, own in shares:
                    tensor.at(*at).store(own)


def _halved(isa: Isa, distance: int, first: _Share, second: _Share) -> _Share:
    """Of two lanes, the lower sums both their first shares, and the upper their second."""
    is_upper = (isa.lane & distance) > 0
    taken = isa.read_lane(select(is_upper, first[1], second[1]).bitcast(I32), isa.lane ^ distance).bitcast(F32)
    at = [low if low is high else select(is_upper, high, low) for low, high in zip(first[0], second[0], strict=True)]
    return at, select(is_upper, second[1], first[1]) + taken
