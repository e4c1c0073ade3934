"""The cooperative schedule with the waves of a SIMD out of phase: one multiplies while the other does its softmax.

A step has two phases. One has a tile's PV product and the next tile's QK product, at a high priority. The other has
that next tile's softmax. A barrier ends each phase, and half of the waves start one barrier late:

    early waves   | PV 0, QK 1 | softmax 1  | PV 1, QK 2 | softmax 2  |
    late waves    | softmax 0  | PV 0, QK 1 | softmax 1  | PV 1, QK 2 |

So V is staged a tile behind K, in the phase that has time to spare. A workgroup with one wave on each SIMD keeps only
the barrier after that phase, and the priorities put it out of phase with another workgroup.

The softmax speculates where it can: it looks for no maximum, and starts again if the weights turn out too large.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from rockgen.passes.kernel.attention.epilogue import Destination
from rockgen.passes.kernel.attention.softmax import RowState
from rockgen.passes.kernel.attention.work import Work
from rockgen.passes.kernel.ir.control import loop_while, update_if, when
from rockgen.passes.kernel.ir.reordering import recorded
from rockgen.passes.kernel.ir.values import FALSE, TRUE, Val, constant, select
from rockgen.passes.kernel.isa.base import Words
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.schedules.cooperative import CooperativeMainloop, Sums
from rockgen.passes.kernel.schedules.staging import InFlight
from rockgen.passes.kernel.schedules.weaving import paced, weave_products
from rockgen.passes.kernel.tiles.register_tile import Accumulator, RegisterTile
from rockgen.passes.planning.ping_pong_plan import Phases
from rockgen.passes.targets.target import SIMDS

# The last products of a phase overlap the first of the other wave's, and must not wait for all of them.
_SOFTMAX, _PRODUCTS, _LAST_PRODUCTS = range(3)


@dataclass(frozen=True)
class _Weighed:
    """A tile's packed weights, and the rows with their sums added."""

    rows: list[RowState]
    weights: list[Words]


@dataclass(frozen=True)
class _State:
    step: Val  # The next to take. The scores are those of the tile before it.
    scores: RegisterTile
    guess: _Weighed | None  # Against the old maxima.
    tile_max: list[Val]  # Of the scores, where there is no guess.
    must_rescale: Val
    sums: Sums
    in_flight: InFlight


class PingPongMainloop(CooperativeMainloop):
    def __init__(self, frame: Frame, work: Work, destination: Destination) -> None:
        frame.isa.leave_matrix_unit_to_products()
        super().__init__(frame, work, destination)
        plan = work.plan
        assert plan.target.ping_pong is not None
        self._phases, self._pace = Phases.of(plan), plan.target.ping_pong.pace
        # ALiBi, or a bias that hides the first keys, would make it start most tiles again.
        self._speculates = self._softmax.can_speculate and not plan.attention.scores_follow_keys
        is_staggered = plan.tiling.waves > SIMDS
        self._is_late = self._isa.uniform(self._wave) >= plan.tiling.waves // 2 if is_staggered else FALSE
        self._barrier_after_softmax = is_staggered or self._phases.stages_beside_softmax
        self._barrier_after_products = is_staggered or not self._phases.stages_beside_softmax

    def _key_tiles(self, sums: Sums, in_flight: InFlight) -> Sums:
        return update_if(self._staging.walk.count > 0, sums, partial(self._some_key_tiles, sums, in_flight))

    def _some_key_tiles(self, sums: Sums, in_flight: InFlight) -> Sums:
        walk, in_flight = self._staging.walk, self._staging.publish_first(in_flight)
        in_flight = update_if(self._is_late, in_flight, partial(self._phase_with_no_step, constant(0), in_flight))
        state = self._products_and_scores(constant(0), None, sums, in_flight, is_edge=True)

        def is_plain(state: _State) -> Val:
            return (state.step < walk.interior) & ~state.must_rescale

        def some_steps(state: _State) -> _State:
            """One that may rescale and mask, then all that need neither, which so have no branch."""
            return loop_while(is_plain, self._step(state, is_edge=True), partial(self._step, is_edge=False))

        state = loop_while(lambda state: state.step < walk.count, state, some_steps)
        last, output = self._settled(state, state.must_rescale)
        with when(~self._is_late):
            self._phase_with_no_step(state.step - 1, state.in_flight)
        return Sums(last.rows, self._pv(state.step - 1, last.weights, output))

    def _phase_with_no_step(self, step: Val, in_flight: InFlight) -> InFlight:
        """The late waves' first and the early ones' last. They still have their share of a tile to stage."""
        if self._phases.stages_beside_softmax:
            in_flight = self._staging.stage_next(step, in_flight, is_edge=True)
        if self._barrier_after_softmax:
            self._isa.barrier()
        return in_flight

    def _weighed(
        self, rows: list[RowState], scores: RegisterTile, is_guess: bool = False, has_maxima: bool = False
    ) -> tuple[_Weighed, Val]:
        """Also tells whether a guess has failed."""
        isa, softmax = self._isa, self._softmax

        def emit() -> tuple[list[Words], list[RowState], Val]:
            weights = softmax.exp2(rows, scores)
            packed = softmax.pack(weights, self._keys)
            if is_guess:
                summed, fails = softmax.speculate(rows, weights, packed=packed, has_maxima=has_maxima)
                return packed, summed, isa.any(fails)
            return packed, softmax.add_row_sum(rows, weights, packed), FALSE

        packed, summed, has_failed = paced(isa, self._pace, emit)
        # Past any branch, LLVM would move these to their first use. On gfx1250 it would spill a pinned pair of sums.
        summed = [replace(row, row_sum=isa.pinned(row.row_sum)) if row.row_sum.length == 1 else row for row in summed]
        return _Weighed(summed, [list(map(isa.pinned, words)) for words in packed]), has_failed

    def _settled(self, state: _State, must_rescale: Val) -> tuple[_Weighed, Accumulator]:
        """The weights of the state's scores, and the O that they are to be added to."""
        softmax = self._softmax

        def rescaled() -> Sums:
            return self._rescaled(state.sums, state.scores.row_max())

        def weigh(sums: Sums) -> tuple[_Weighed, Accumulator]:
            return self._weighed(sums.rows, state.scores)[0], sums.output

        def redo() -> tuple[_Weighed, Accumulator]:
            tile, output = weigh(rescaled())
            return replace(tile, rows=softmax.spread_sums(tile.rows)), output

        if (guess := state.guess) is None:
            tile, output = weigh(update_if(must_rescale, state.sums, rescaled))
            return replace(tile, rows=softmax.amend(tile.rows, state.tile_max)), output

        def amend_or_redo() -> tuple[_Weighed, Accumulator]:
            amended = replace(guess, rows=softmax.amend(softmax.spread_sums(guess.rows), state.scores.row_max()))
            return update_if(softmax.must_redo(state.sums.rows, guess.rows), (amended, state.sums.output), redo)

        return update_if(must_rescale, (guess, state.sums.output), amend_or_redo if softmax.amends else redo)

    def _step(self, state: _State, is_edge: bool) -> _State:
        in_flight, (tile, output) = state.in_flight, self._settled(state, state.must_rescale if is_edge else FALSE)
        self._isa.fence_schedule()
        if self._phases.stages_beside_softmax:
            # The late waves are here while the early ones multiply this step's tiles, so they stage the next step's.
            in_flight = self._staging.stage_next(state.step - select(self._is_late, 0, 1), in_flight, is_edge)
        return self._products_and_scores(state.step, tile.weights, Sums(tile.rows, output), in_flight, is_edge)

    def _products_and_scores(
        self, step: Val, weights: list[Words] | None, sums: Sums, in_flight: InFlight, is_edge: bool
    ) -> _State:
        isa, staging, walk = self._isa, self._staging, self._staging.walk

        def stage() -> InFlight:
            return in_flight if self._phases.stages_beside_softmax else staging.stage_next(step, in_flight, is_edge)

        def multiply() -> tuple[Accumulator, Accumulator]:
            return sums.output if weights is None else self._pv(step - 1, weights, sums.output), self._qk(step)

        def take_over() -> None:
            if self._barrier_after_softmax and weights is not None:
                isa.barrier()
            self._set_priority(_PRODUCTS)

        def hand_over() -> None:
            self._set_priority(_LAST_PRODUCTS)
            if self._barrier_after_products:
                staging.publish_next()

        (later, staged), ((output, qk), products) = recorded(stage), recorded(multiply)
        weave_products(isa, self._phases, products, staged, take_over, hand_over)
        self._set_priority(_SOFTMAX)
        isa.fence_schedule()

        first_key, may_be_edge = walk.first_key(step), is_edge and walk.interior is not walk.count
        scores = paced(isa, self._pace, partial(self._score_mod, qk.tile(), first_key, may_be_edge))
        if may_be_edge:
            mask = partial(self._mask, scores, self._keys.shifted(first_key), staging.has_strays)
            scores = update_if(step >= walk.interior, scores, mask)
        guess: _Weighed | None
        tile_max = [] if self._speculates else scores.row_max()
        if not self._speculates:
            guess, must_rescale = None, self._softmax.needs_rescale(sums.rows, tile_max)
        elif weights is None:  # There is no maximum yet, so zeros hold the guess's place.
            zeros = self._softmax.pack(scores.map(lambda score: score.like(0)), self._keys)
            guess, must_rescale = _Weighed(sums.rows, zeros), TRUE
        else:
            guess, must_rescale = self._weighed(sums.rows, scores, is_guess=True, has_maxima=not is_edge)
        return _State(step + 1, scores, guess, tile_max, must_rescale, Sums(sums.rows, output), later)

    def _set_priority(self, level: int) -> None:
        """Where a product leaves the vector unit no cycles, its priority would keep every softmax from starting."""
        if self._pace:
            self._isa.set_priority(level)
