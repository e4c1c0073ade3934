"""The tilings that a tuner tries. Each has passed the planner's own checks, and the default comes first."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

from rockgen.core.extents import ceil_div, round_up
from rockgen.core.spec import AttentionSpec
from rockgen.errors import Unsupported
from rockgen.passes.planning.choose import checked_plan, choose_plan
from rockgen.passes.planning.fit import register_estimate, register_limit
from rockgen.passes.planning.kernel_plan import Plan, matrix_pairs
from rockgen.passes.planning.splits import MAX_SPLITS, choose_splits
from rockgen.passes.planning.tiling import PerfConfig, Tiling
from rockgen.passes.targets import Target

QUICK_SIZE = 16

_TILE_KEYS = (16, 32, 64, 128, 256)
_WARPGROUP_TILE_KEYS = (64, 80, 96, 112, 128, 144, 160, 176, 192, 256)
_PIPELINES = ((1, False), (2, False), (2, True), (3, True), (4, True))  # Stages, and loads straight to LDS.
# With this many workgroups for each compute unit, splitting the keys has nothing to even out.
_PLENTY = 8


def tuning_space(attention: AttentionSpec, target: Target, kind: str) -> list[Tiling]:
    """`quick` changes one choice of the default at a time. `full` adds all tile shapes and pipelines that should
    not spill. `exhaustive` adds those that may, and gives each other splits, no head packing or half of V's width."""
    default = choose_plan(attention, target, PerfConfig({}))
    kernels = [default, *_chosen(default, [{"warpgroups": not default.tiling.warpgroups}] * target.warpgroups)]
    near = _unique([*kernels, *_resplit(default), *filter(_is_sensible, _neighbours(default))])
    if kind == "quick":
        return near[:QUICK_SIZE]
    shapes = [plan for kernel in kernels for plan in _tile_shapes(kernel)]
    full = _unique(filter(_is_sensible, shapes), near)
    if kind == "full":
        return full
    usable = [plan for plan in shapes if not _is_oversized(plan)]
    others = (other for plan in filter(_is_sensible, usable) for other in (*_resplit(plan), *_cuts(plan)))
    return _unique([*usable, *others], full)


def _unique(plans: Iterable[Plan], first: Iterable[Tiling] = ()) -> list[Tiling]:
    return list(dict.fromkeys([*first, *(plan.tiling for plan in plans)]))


def _chosen(plan: Plan, choices: Iterable[dict[str, Any]]) -> Iterator[Plan]:
    """The planner fills in the rest of each set of choices."""
    for some in choices:
        with suppress(Unsupported):
            yield choose_plan(plan.attention, plan.target, PerfConfig(some))


def _changed(plan: Plan, changes: Iterable[dict[str, Any]]) -> Iterator[Plan]:
    """The rest stays, but for the splits: unless a change names them, they follow the new grid."""
    for change in changes:
        with suppress(Unsupported):
            unsplit: dict[str, Any] = {"splits": plan.attention.split_count or 1, "balanced": False}
            changed = checked_plan(plan.attention, plan.target, replace(plan.tiling, **unsplit | change))
            yield checked_plan(plan.attention, plan.target, choose_splits(changed, change).tiling)


def _neighbours(plan: Plan) -> Iterator[Plan]:
    attention, tiling = plan.attention, plan.tiling
    if tiling.warpgroups:
        keys = sorted(_WARPGROUP_TILE_KEYS, key=lambda size: abs(size - tiling.block_n - 8))[:7]
        yield from _changed(plan, [{"stages": tiling.stages + step} for step in (1, -1)])
        yield from _chosen(plan, [{"warpgroups": True, "waves": waves} for waves in (8, 12, 4)])
        yield from _changed(plan, [{"block_n": size} for size in keys])
        return
    tile_keys = [{"block_n": tiling.block_n * 2}, {"block_n": max(tiling.block_n // 2, 1)}]
    choices: list[dict[str, Any]] = [*tile_keys, {"waves": tiling.waves * 2}, {"waves": max(tiling.waves // 2, 4)}]
    choices += [{"ping_pong": not tiling.ping_pong}] * (plan.target.ping_pong is not None)
    choices += [{"block_dv": tiling.block_dv * factor} for factor in (2, 4) if factor <= plan.value_tiles]
    choices += [{"matrix": pv.name} for _, pv in matrix_pairs(attention, plan.target)]
    choices += [{"key_waves": count} for count in (1, 2, 4) if plan.row_tiles == 1]
    # Where loads can go straight to LDS, a pipeline through registers is left to the full space.
    pipelines = [(stages, direct) for stages, direct in _PIPELINES if direct or not tiling.direct_to_lds]
    yield from _changed(plan, [_pipeline(plan, stages, direct) for stages, direct in pipelines])
    yield from _changed(plan, tile_keys)
    yield from _chosen(plan, [{"warpgroups": False, **choice} for choice in choices])


def _pipeline(plan: Plan, stages: int, direct: bool, key_waves: int = 1) -> dict[str, Any]:
    """It keeps the plan's schedule where it can."""
    ping_pong = plan.tiling.ping_pong and stages > 1 and key_waves == 1
    return {"stages": stages, "direct_to_lds": direct, "ping_pong": ping_pong}


def _resplit(plan: Plan) -> Iterator[Plan]:
    if plan.attention.split_count or plan.unsplit_workgroups >= _PLENTY * plan.target.compute_units:
        return
    splits, balanced = plan.tiling.splits, plan.tiling.balanced
    counts = (splits * 2, splits // 2, splits * 3 // 2, splits * 3 // 4, splits * 4)
    usable = [count for count in counts if 1 <= count <= min(plan.most_tiles, MAX_SPLITS)]
    changes = [{"splits": count, "balanced": balanced and count > 1} for count in usable]
    if any(bound.per_batch for bound in plan.attention.masks.bounds.values()):
        changes.append({"splits": splits, "balanced": not balanced})
    yield from _changed(plan, changes)


def _tile_shapes(plan: Plan) -> Iterator[Plan]:
    changes: list[dict[str, Any]]
    if plan.tiling.warpgroups:
        changes = [
            {"waves": waves, "block_m": 16 * waves, "block_n": keys, "stages": stages}
            for waves, keys, stages in product((8, 12, 4), _WARPGROUP_TILE_KEYS, (2, 3, 4))
        ]
    else:
        instructions = [pv for _, pv in matrix_pairs(plan.attention, plan.target)]
        counts = dict.fromkeys((plan.tiling.waves, 8, 4, 16))
        layouts = [(waves, key_waves) for waves in counts for key_waves in (1, 2, 4) if key_waves <= waves]
        changes = [
            {
                "matrix": instruction.name,
                "waves": waves,
                "key_waves": key_waves,
                "block_m": waves // key_waves * blocks * instruction.rows,
                "block_n": keys,
                **_pipeline(plan, stages, direct, key_waves),
            }
            for instruction, (waves, key_waves), blocks, keys, (stages, direct) in product(
                instructions, layouts, (1, 2), _TILE_KEYS, _PIPELINES
            )
        ]
    return _changed(plan, changes)


def _cuts(plan: Plan) -> Iterator[Plan]:
    tiling = plan.tiling
    halved = round_up(ceil_div(tiling.block_dv, 2), 32)
    return _changed(
        plan, [{"packed_heads": 1}, {"ping_pong": not tiling.ping_pong}, {"block_dv": min(halved, tiling.block_dv)}]
    )


def _is_oversized(plan: Plan) -> bool:
    """Whether half of the tile could never hold anything, though a smaller one exists."""
    tiling = plan.tiling
    is_smallest = plan.wave_rows == plan.pv.rows and plan.row_waves <= 4
    too_tall = tiling.block_m >= 2 * plan.packed_rows and not is_smallest
    return too_tall or tiling.block_n >= 2 * max(plan.attention.key_count, 64)


def _is_sensible(plan: Plan) -> bool:
    if _is_oversized(plan):
        return False
    if plan.tiling.warpgroups:
        return True
    # Waves share a tile's keys only where the rows cannot keep them busy.
    return register_estimate(plan) <= register_limit(plan) and (plan.tiling.key_waves == 1 or plan.row_tiles == 1)
