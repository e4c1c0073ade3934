"""How many workgroups share one row's keys."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from rockgen.core.extents import Extent, Symbolic, ceil_div, largest, one_if_below, smallest, typical
from rockgen.core.row_classes import FEW_SEQUENCES
from rockgen.passes.planning.hopper import WARPGROUP_ROWS, WarpgroupPlan, is_thin
from rockgen.passes.planning.kernel_plan import DECODE_ROWS, Plan
from rockgen.passes.planning.latent_plan import LatentPlan

MAX_SPLITS = 512
# A prefill split writes a tile of partial results, which takes several key tiles to pay for.
PREFILL_TILES_PER_SPLIT = 16
# Sequences shorter than this many tiles cannot differ enough to be worth balancing.
RAGGED_TILES = 8
UNEVEN_TILES = 32  # In a batch of any size, one sequence of more could outlast all the others.
# Once every unit has work, a split of fewer tiles costs more to start than it saves.
STREAMING_TILES_PER_SPLIT = 8
# Only a cache of many tiles makes the merge provide for uneven shares, and only so far.
TILES_PER_LONG_SPLIT, MAX_LONG_SPLITS = 64, 16
START_TILES = 2  # What it costs the latent schedule to load Q and to store O.
PARTIAL_RESULT_KEYS = 4  # A row of f32, written and read again, moves as many bytes as so many keys.


def choose_splits(plan: Plan, choices: dict[str, Any]) -> Plan:
    """Fills in `splits` and `balanced`, unless the op or the user has."""
    if "splits" in choices:
        return plan
    splits = plan.attention.split_count or _fill_chip(plan)
    # With a split for every tile, there is nothing left to deal out.
    balanced = not plan.attention.split_count and 1 < splits < plan.most_tiles and _wants_balance(plan) == 1
    balanced = choices.get("balanced", balanced and plan.can_balance)
    return replace(plan, tiling=replace(plan.tiling, splits=splits, balanced=balanced))


def splits_at_launch(plan: Plan, choices: dict[str, Any]) -> Plan:
    """For dynamic extents: the same rule, left for the launch to evaluate."""
    attention, tiling = plan.attention, plan.tiling
    # A long prefill fills the chip by itself, and its kernel is spared the second way to store.
    may_be_few = _is_decode(plan) or is_light(plan) or (plan.target.warpgroups and is_thin(attention))
    if attention.split_count or (tiling.splits == 1 and not may_be_few):
        return plan
    if not isinstance(splits := _fill_chip(plan), Symbolic):
        return plan
    balanced = choices.get("balanced", is_ragged(plan) and plan.can_balance)
    tiling = replace(tiling, splits=max(typical(splits), 2), balanced=balanced)
    return replace(plan, tiling=tiling, splits_at_launch=splits)


def long_splits(plan: Plan) -> Extent:
    """A balanced sequence may get most of the batch's splits, which one lane would take many rounds to merge."""
    return smallest(plan.most_tiles // TILES_PER_LONG_SPLIT, MAX_LONG_SPLITS) if plan.tiling.balanced else 0


def streams(plan: Plan) -> bool:
    """Whether balancing would cut the whole batch's keys into equal stretches, rather than each sequence's."""
    if isinstance(plan, WarpgroupPlan):
        # More rows have so many partial results that a list of whole sequences is quicker.
        is_low = isinstance(plan, LatentPlan) or typical(plan.packed_rows) < 2 * WARPGROUP_ROWS
        is_decode = plan.attention.is_dynamic and plan.attention.most_rows <= DECODE_ROWS
        return is_low and is_decode and plan.can_balance and is_ragged(plan)
    return plan.target.splits_in_rounds and plan.direct


class StretchCosts(NamedTuple):
    """As measured on an H200, in the time of a key tile."""

    start: int  # To start on a sequence and to store its result.
    merge: int  # What a launch spares if it cuts no sequence.
    shortest: int  # The least that is worth a workgroup.


def stretch_costs(plan: Plan) -> StretchCosts:
    if isinstance(plan, LatentPlan):
        return StretchCosts(3, 2 + min(typical(plan.packed_rows), plan.tiling.block_m) // 16, 2)
    return StretchCosts(1, 3, 2) if isinstance(plan, WarpgroupPlan) else StretchCosts(4, 0, 1)


def workgroups_per_stretch(plan: Plan) -> Extent:
    return largest(plan.row_tiles, 1) * (plan.head_groups * plan.value_tiles)


def stretches(plan: Plan) -> Extent:
    """The most of them, for each query tile. They all run at once, and each needs a slot beside the sequences'."""
    at_once = largest(resident_workgroups(plan) // workgroups_per_stretch(plan), 1)
    return smallest(plan.attention.batch * (plan.splits - 1), at_once)


def is_light(plan: Plan) -> bool:
    """Whether it is for the class of batches in which a list of the work costs more than it gains."""
    batch = plan.attention.batch
    is_few = isinstance(batch, Symbolic) and batch.high <= FEW_SEQUENCES
    return is_few and plan.target.warpgroups and plan.attention.cu_seqlens_q is not None


def _is_decode(plan: Plan) -> bool:
    return typical(plan.row_tiles) == 1 or typical(plan.attention.rows) <= DECODE_ROWS


def is_ragged(plan: Plan) -> bool:
    """Packed queries are not balanced, but many short splits even them out too."""
    return lengths_differ(plan) and (plan.can_balance or plan.attention.cu_seqlens_q is not None)


def lengths_differ(plan: Plan) -> bool:
    attention = plan.attention
    return attention.cu_seqlens_k is not None or any(bound.per_batch for bound in attention.masks.bounds.values())


def resident_workgroups(plan: Plan) -> int:
    if isinstance(plan, WarpgroupPlan):
        return plan.seats
    return plan.target.compute_units * max(1, min(plan.target.lds_bytes // plan.lds_bytes, 4))


def _wants_balance(plan: Plan) -> Extent:
    """1 or 0."""
    if not is_ragged(plan):
        return 0
    workgroups = plan.unsplit_workgroups
    is_long = one_if_below(RAGGED_TILES - 1, plan.most_tiles) * one_if_below(workgroups, 4 * resident_workgroups(plan))
    if streams(plan) and plan.attention.is_dynamic:
        is_long = largest(is_long, one_if_below(UNEVEN_TILES, plan.most_tiles))
    if (look_back := plan.attention.masks.sliding_window_look_back) is not None:
        # Most sequences fill a window that is short beside the cache, and so are equally long.
        is_long *= one_if_below(plan.attention.key_count, 4 * (look_back + 1))
    return largest(one_if_below(workgroups, plan.target.compute_units), is_long)


def _quickest_splits(plan: Plan) -> Extent:
    """For one workgroup on a unit: the count at which the rounds of equal splits take least time, in key tiles."""
    units = plan.target.compute_units
    # Past these, more would not change the choice. They keep the products below in 32 bits.
    workgroups, tiles = largest(smallest(plan.unsplit_workgroups, 8 * units), 1), smallest(plan.most_tiles, 4096)
    rows = min(typical(plan.packed_rows), plan.tiling.block_m)
    partial_tiles = ceil_div(rows * PARTIAL_RESULT_KEYS, plan.tiling.block_n)

    def time(splits: Extent, extra_tiles: int) -> Extent:
        return ceil_div(workgroups * splits, units) * (ceil_div(tiles, splits) + START_TILES + extra_tiles)

    one_round = largest(smallest(units // workgroups, tiles // ceil_div(partial_tiles, 2), MAX_SPLITS), 1)
    # With the count in the low bits, the least time brings it along.
    scale = 2 * MAX_SPLITS
    best = smallest(time(1, 0) * scale + 1, *(time(count, partial_tiles) * scale + count for count in (2, 3, 4)))
    return largest(smallest(best % scale, 4), one_round)


def prefill_tiles_per_split(plan: Plan) -> int:
    """The fewest, for a query tile that sees PREFILL_TILES_PER_SPLIT key tiles or more."""
    return 4 if plan.tiling.warpgroups else PREFILL_TILES_PER_SPLIT


def _fill_chip(plan: Plan) -> Extent:
    if isinstance(plan, WarpgroupPlan) and streams(plan):
        dealt = 1 + ceil_div(plan.seats, largest(plan.unsplit_workgroups, 1))
        return largest(1, smallest(dealt, plan.most_tiles // stretch_costs(plan).shortest + 1, MAX_SPLITS))
    if isinstance(plan, LatentPlan) and _is_decode(plan):
        return _quickest_splits(plan)
    units, tiles = plan.target.compute_units, plan.most_tiles
    workgroups = largest(plan.busy_query_tiles * (plan.head_groups * plan.value_tiles), 1)
    if not _is_decode(plan):
        most = tiles // prefill_tiles_per_split(plan) * one_if_below(PREFILL_TILES_PER_SPLIT - 1, tiles)
        return largest(1, smallest(units // workgroups, most))
    resident = resident_workgroups(plan)
    if isinstance(plan, WarpgroupPlan) and is_light(plan):
        # One round of splits. Where whole tiles overrun that, a few short splits each even out the rounds.
        one_round = smallest(resident // workgroups, tiles // 2)
        return largest(1, one_round, one_if_below(resident, workgroups) * smallest(3, tiles // 2))
    even = largest(resident // workgroups, ceil_div(units, workgroups))
    if plan.target.splits_in_rounds and plan.direct:
        # Measured: a grid just past one resident wave leaves the chip idle, so take one wave or at least four.
        even = largest(resident // workgroups, one_if_below(resident, workgroups) * ceil_div(4 * resident, workgroups))
        even = smallest(even, largest(tiles // STREAMING_TILES_PER_SPLIT, units // workgroups))
        if plan.row_waves > 1 and not plan.keeps_bytes:
            # Its partial results are tall, so one workgroup on nearly every unit is quicker than two.
            fills = one_if_below(units - units // workgroups * workgroups, units // 20)
            even = smallest(even, units // workgroups + (1 - fills) * even)
    # Each sequence keeps one split of its own, and the rest are dealt out.
    dealt = _wants_balance(plan) * (1 + ceil_div(resident * (1 if streams(plan) else 2), workgroups))
    return largest(1, smallest(largest(even, dealt), tiles, MAX_SPLITS))
