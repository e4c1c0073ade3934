"""The order in which the backward pipeline takes its tiles, and the steps of each. All of its warps follow it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from rockgen.core.extents import largest
from rockgen.core.spec import HEAD
from rockgen.core.views import View
from rockgen.passes.kernel.backward.owned_tile import OwnedTile, Walk, walks_follow_heads
from rockgen.passes.kernel.ir.control import loop
from rockgen.passes.kernel.ir.values import FALSE, TRUE, Val, constant, maximum, select
from rockgen.passes.kernel.isa.frame import Frame
from rockgen.passes.kernel.scheduler.tile_scheduler import DynamicScheduler, TileCounter, divide
from rockgen.passes.planning.warpgroup_backward_plan import CONSUMER_WARPS, Pipeline

State = TypeVar("State")
PRODUCER_WARPS = 3


@dataclass(frozen=True)
class Step:
    walk: Walk
    head: Val  # Of Q.
    first: Val  # The streamed tile's first row or key.
    is_edge: bool


@dataclass(frozen=True)
class Task:
    """One owned tile of one head."""

    frame: Frame
    pipeline: Pipeline
    tile: OwnedTile
    head: Val  # Of the owned side.
    split: Val
    is_reversed: Val  # It goes from its last streamed tile to its first.
    is_turned: Val  # It starts in the middle, so that a streamed tile's turn follows from that tile's number.

    @property
    def _group(self) -> int:
        return self.pipeline.attention.heads // self.pipeline.heads

    @property
    def first_head(self) -> Val:
        """Of Q."""
        return self.head * self._group

    def head_of(self, operand: View, query_head: Val) -> Val:
        return query_head // (self.pipeline.attention.heads // operand.shape[HEAD])

    def for_each_step(self, state: State, body: Callable[[Step, State], State]) -> State:
        """Tasks that keep in step take all heads of a streamed tile together. Packed ones do not keep in step."""
        if walks_follow_heads(self.pipeline.attention) or self.pipeline.is_packed:
            return loop(0, self._group, state, lambda head, own: self._walk(self.first_head + head, 1, own, body))
        return self._walk(self.first_head, self._group, state, body)

    def _walk(self, first_head: Val, heads: int, state: State, body: Callable[[Step, State], State]) -> State:
        frame, walk = self.frame, self.tile.walk(first_head)
        splits = self.pipeline.splits(frame.isa.target)

        def steps(start: Val, count: Val, turn: Val, state: State, is_edge: bool) -> State:
            def step(number: Val, state: State) -> State:
                place = number // heads
                if turn.known != 0:
                    place = place - turn + select(place < turn, count, 0)
                place = select(self.is_reversed, count - 1 - place, place)
                return body(Step(walk, first_head + number % heads, walk.first(start + place), is_edge), state)

            begin, end = (divide(frame, count * heads * part, splits)[1] for part in (self.split, self.split + 1))
            return loop(begin, end, state, step)

        turn = zero = constant(0)
        if self.is_turned.known is not False:
            turn = select(self.is_turned, divide(frame, walk.span[0], maximum(walk.interior, 1))[0], 0)
        state = steps(zero, walk.interior, turn, state, False)
        return steps(walk.interior, walk.count - walk.interior, zero, state, True)


class TaskScheduler(DynamicScheduler):
    """A workgroup on each multiprocessor draws one number after another. Each stands for a task, or for two.

    L2 holds what the chip streams in about three steps. So tasks of one head should start together, and want the same
    lines at the same time. Under a causal mask, a long tile is therefore paired with a short one, to the same length as
    all others. The long ones start at the side that they share, and the short ones end there. The last heads come
    unpaired and longest first, so that all workgroups end together.
    """

    def __init__(self, frame: Frame, pipeline: Pipeline, counter: TileCounter) -> None:
        self._pipeline, target = pipeline, frame.isa.target
        self._tiles, self._sloping = largest(pipeline.head_tiles, 1), pipeline.sloping_tiles
        self._last_groups = pipeline.last_groups(target)
        self._deal(frame, pipeline.numbers(target))
        self._share(counter, target.compute_units, CONSUMER_WARPS + PRODUCER_WARPS, pipeline.lds_bytes(target))

    def work(self, number: Val) -> Any:
        return number

    def for_each_task(self, state: State, body: Callable[[Task, State], State]) -> State:
        return self.for_each(state, partial(self._tasks, body))

    def _tasks(self, body: Callable[[Task, State], State], number: Any, state: State) -> State:
        frame, tiles, sloping = self._frame, self._tiles, self._sloping
        split, number = divide(frame, number, self._pipeline.splits(frame.isa.target))
        paired = tiles - sloping // 2
        rank, group = divide(frame, number, paired)
        early = self._pipeline.groups - self._last_groups
        is_last = FALSE
        if self._last_groups != 0:
            is_last = number >= early * paired
            last_group, last_rank = divide(frame, maximum(number - early * paired, 0), self._last_groups)
            rank, group = select(is_last, last_rank, rank), select(is_last, last_group + early, group)
        if sloping == 0:
            return body(self._task(group, rank, split), state)
        mate = constant(2 * tiles - sloping - 1) - rank
        count = select(~is_last & (mate > rank) & (mate < tiles), 2, 1)
        return loop(
            0, count, state, lambda turn, own: body(self._task(group, select(turn > 0, mate, rank), split), own)
        )

    def _task(self, group: Val, rank: Val, split: Val) -> Task:
        """`rank` counts a head's tiles from its longest."""
        pipeline, tiles, attention = self._pipeline, self._tiles, self._pipeline.attention
        number = rank if pipeline.owns_keys or not pipeline.is_uneven else tiles - 1 - rank
        number += 0 if pipeline.is_packed else group // pipeline.heads * tiles
        tile = OwnedTile.find(self._frame, attention, pipeline.score_tiles, number)
        is_turned, is_reversed = FALSE, FALSE
        if attention.masks.band is not None:
            is_turned = rank < tiles - self._sloping
        if pipeline.is_uneven:
            is_long = TRUE if self._sloping == 0 else rank < tiles - self._sloping // 2
            is_reversed = (is_long if pipeline.owns_keys else ~is_long) & ~is_turned
        return Task(self._frame, pipeline, tile, group % pipeline.heads, split, is_reversed, is_turned)
