"""The planner's two entry points: choose a tiling, or take one as given.

The default is the first of a ranked list of candidates that fits without spilling.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

from rockgen.core.conditions import with_condition_apart
from rockgen.core.extents import ceil_div, round_up
from rockgen.core.listed_keys import with_rows_apart
from rockgen.core.spec import AttentionSpec
from rockgen.errors import Unsupported
from rockgen.passes.bits import power_at_least
from rockgen.passes.parameters import is_embedded
from rockgen.passes.planning.fit import check_fit, check_grid, register_estimate, register_limit
from rockgen.passes.planning.fp8_plan import Fp8Plan, fp8_tilings, has_fp8_products, why_no_fp8_warpgroups
from rockgen.passes.planning.hopper import (
    WarpgroupPlan,
    decode_choices,
    streams_by_tma,
    warpgroup_tilings,
    why_no_warpgroups,
)
from rockgen.passes.planning.kernel_plan import DECODE_ROWS, LONG_HEAD_DIM, Plan, matrix_pairs
from rockgen.passes.planning.latent_plan import (
    LatentPlan,
    is_latent_tiling,
    latent_warpgroup_tilings,
    wants_latent_schedule,
)
from rockgen.passes.planning.ping_pong_plan import wants_ping_pong
from rockgen.passes.planning.splits import choose_splits
from rockgen.passes.planning.tiling import FIELD_NAMES, PerfConfig, Tiling
from rockgen.passes.targets import MatrixInstruction, Target
from rockgen.passes.targets.target import SIMDS, WARPGROUP_MIN_ROWS, DirectCopy

Pair = tuple[MatrixInstruction, MatrixInstruction]
Pipeline = tuple[int, int, bool, bool]  # Keys per tile, stages, directToLds and pingPong.

USUAL_TILE_KEYS = 64
SHORTEST_PING_PONG = 32
# A longer tile wastes more at the edges, so it needs a range of this many tiles.
LONG_RANGE_TILES = 8
HEAD_DIM_WAVES = (4, 8)  # Eight where registers are short.
SHORTEST_LATENT, LATENT_PADDING = 256, 128

_log = logging.getLogger("rockgen")

REGISTER_MARGIN = 8  # The estimate's error that a default must survive.
SECOND_PASS_SPARE_REGISTERS = 32
_SPLIT_CHOICES = {"splits", "balanced"}


def choose_plan(attention: AttentionSpec, target: Target, config: PerfConfig, keeps_signature: bool = True) -> Plan:
    attention, wanted = with_condition_apart(with_rows_apart(attention)), config.choices.get("warpgroups")
    is_tall = attention.rows * attention.shared_heads >= WARPGROUP_MIN_ROWS or streams_by_tma(attention)
    # TMA would need a constant K or V as a parameter, since the host encodes its address.
    has_constant = any(is_embedded(operand.buffer) for operand in (attention.keys, attention.values))
    suits = is_tall and not (keeps_signature and has_constant)
    if wants_latent_schedule(attention, target, config.choices) and (wanted or not (keeps_signature and has_constant)):
        try:
            return _choose_latent(attention, target, config.choices)
        except Unsupported:
            if wanted:
                raise
    why_not = why_no_fp8_warpgroups if has_fp8_products(attention) else why_no_warpgroups
    if wanted or (wanted is None and target.warpgroups and suits and not why_not(attention)):
        try:
            return _choose_warpgroups(attention, target, config.choices)
        except Unsupported:
            if wanted:
                raise
    copies_by_lane = target.direct_copy is DirectCopy.BY_LANE
    if copies_by_lane and config.choices.keys() <= _SPLIT_CHOICES and (choices := decode_choices(attention)):
        with suppress(Unsupported):
            return _choose_cooperative(attention, target, PerfConfig(choices | config.choices))
    return _choose_cooperative(attention, target, config)


def second_pass_plan(attention: AttentionSpec, target: Target) -> Plan:
    """Over all keys, for the few rows that need the hidden ones."""
    return unsplit_plan(attention.over_all_keys(), target)


def unsplit_plan(attention: AttentionSpec, target: Target) -> Plan:
    """Cooperative, for a kernel that few rows need. It is never planned again, so it must not spill."""
    choices = {"splits": attention.split_count or 1, "ping_pong": False}
    config = PerfConfig(choices, spare_registers=SECOND_PASS_SPARE_REGISTERS)
    return replace(_choose_cooperative(attention.typical(), target, config), attention=attention)


def _choose_warpgroups(attention: AttentionSpec, target: Target, choices: dict[str, Any]) -> Plan:
    candidates = (fp8_tilings if has_fp8_products(attention) else warpgroup_tilings)(attention, target, choices)
    return _first_sound_plan(attention, target, choices, candidates, reported=0)


def _choose_latent(attention: AttentionSpec, target: Target, choices: dict[str, Any]) -> Plan:
    return _first_sound_plan(attention, target, choices, latent_warpgroup_tilings(attention), reported=-1)


def _first_sound_plan(
    attention: AttentionSpec, target: Target, choices: dict[str, Any], candidates: Iterable[Tiling], reported: int
) -> Plan:
    """If none does, the error is that of the candidate at `reported`."""
    refusals = []
    for candidate in candidates:
        tiling = replace(candidate, **choices)
        try:
            # Choosing the splits takes a sound tile.
            plan = checked_plan(attention, target, replace(tiling, splits=attention.split_count or 1, balanced=False))
            return checked_plan(attention, target, choose_splits(replace(plan, tiling=tiling), choices).tiling)
        except Unsupported as refusal:
            refusals.append(refusal)
    raise refusals[reported]


def checked_plan(attention: AttentionSpec, target: Target, tiling: Tiling) -> Plan:
    if not tiling.warpgroups:
        plan = Plan(attention, target, tiling)
        check_fit(plan)
        return plan
    kind = LatentPlan if is_latent_tiling(tiling) else Fp8Plan if has_fp8_products(attention) else WarpgroupPlan
    plan = kind(attention, target, tiling)
    plan.check()
    check_grid(plan)
    return plan


def _choose_cooperative(attention: AttentionSpec, target: Target, config: PerfConfig) -> Plan:
    if not config.is_hint:
        return _first_that_fits(attention, target, config.choices, REGISTER_MARGIN + config.spare_registers)
    try:
        plan = _first_that_fits(attention, target, config.choices)
        if _shortfall(plan):
            raise Unsupported("they would spill registers")
    except Unsupported as refusal:
        _log.warning("the rocMLIR perf_config is not followed, as its tile sizes do not fit: %s", refusal)
        return _first_that_fits(attention, target, {})
    _log.warning("of the rocMLIR perf_config, only the tile sizes are followed: %s", plan.tiling.to_perf_config())
    return plan


def _first_that_fits(
    attention: AttentionSpec, target: Target, choices: dict[str, Any], margin: int = REGISTER_MARGIN
) -> Plan:
    refusals: list[tuple[Plan, Unsupported]] = []
    fitting: list[Plan] = []
    # Prefill wants two waves on a SIMD. Decode would rather have one than read its keys twice, but LLVM
    # cannot use all the registers of a lone wave.
    wanted_registers = (
        max(target.registers, target.max_registers * 7 // 8) if streams_keys(attention, target) else target.registers
    )
    for candidate in dict.fromkeys(candidates(attention, target, choices)):
        plan = Plan(attention, target, candidate)
        try:
            # Choosing the splits takes a sound tile.
            check_fit(replace(plan, tiling=replace(candidate, splits=attention.split_count or 1, balanced=False)))
            plan = choose_splits(plan, choices)
            check_fit(plan)
        except Unsupported as reason:
            refusals.append((plan, reason))
            continue
        if register_estimate(plan) <= min(wanted_registers, register_limit(plan)) - margin:
            return plan
        fitting.append(plan)
    if not fitting:
        _, nearest = min(refusals, key=lambda refusal: _distance(refusal[0], refusal[1], choices))
        raise Unsupported(f"cannot be tiled for {target.name}: {nearest}")
    return min(fitting, key=lambda plan: _shortfall(plan, margin))


def _shortfall(plan: Plan, margin: int = REGISTER_MARGIN) -> int:
    return max(register_estimate(plan) + margin - register_limit(plan), 0)


def _distance(plan: Plan, reason: Unsupported, choices: dict[str, Any]) -> tuple[float, ...]:
    """How far a refused candidate is from fitting. The nearest one's reason is what no free choice could mend.

    A reason that names no choice is about the chip's resources, which are checked last.
    """
    named = [FIELD_NAMES[word] for word in re.findall(r"\w+", str(reason)) if word in FIELD_NAMES]
    if named:
        return 1 if named[0] in choices else 2, plan.tiling.waves, plan.tiling.block_m, plan.tiling.block_n
    try:
        return 0, max(plan.lds_bytes / plan.target.lds_bytes, register_estimate(plan) / register_limit(plan))
    except Unsupported:
        return 0, 0


def streams_keys(attention: AttentionSpec, target: Target) -> bool:
    """Whether this is decode, where splits fill the chip and the tile must see to it that each key is read once."""
    return target.streams_decode and attention.rows <= DECODE_ROWS


def candidates(attention: AttentionSpec, target: Target, choices: dict[str, Any]) -> Iterator[Tiling]:
    """Each has the user's `choices`, and the rest made to suit them."""
    yield from (replace(tiling, **choices) for tiling in latent_tilings(attention, target))
    if choices.keys() <= {*_SPLIT_CHOICES, "ping_pong"} and choices.get("ping_pong", True):
        yield from (replace(tiling, **choices) for tiling in _paired_wave_tilings(attention, target, choices))
    if choices.keys() <= _SPLIT_CHOICES:
        yield from (replace(tiling, **choices) for tiling in _tall_wave_tilings(attention, target, choices))
    packed = choices.get("packed_heads", attention.shared_heads)
    pairs = matrix_pairs(attention, target)
    pairs = [pair for pair in pairs if pair[1].name == choices.get("matrix")] or pairs
    layouts = dict.fromkeys(
        (
            pair,
            choices.get("waves", max(waves, choices.get("key_waves", 1))),
            choices.get("key_waves", min(key_waves, choices.get("waves", waves))),
        )
        for pair, waves, key_waves in _wave_layouts(attention, target, pairs, packed, choices)
    )
    # A given height is best reached with one instruction's rows per wave.
    ordered = sorted(layouts, key=lambda layout: _height(*layout) != choices.get("block_m"))
    suits_any_tile = target.ping_pong is not None and not target.ping_pong.wave_rows
    for value_parts, head_dim_parts in _head_dim_cuts(attention, target):
        for (qk, pv), waves, key_waves in ordered:
            key_unit = key_waves * max(16, pv.columns, pv.inner)
            ping_pong = choices.get("ping_pong", suits_any_tile and wants_ping_pong(attention, target, pv))
            for block_n, stages, direct, turns in _pipelines(attention, target, pv, key_unit, waves, ping_pong):
                tiling = Tiling(
                    block_m=_height((qk, pv), waves, key_waves),
                    block_n=block_n,
                    block_d=round_up(ceil_div(attention.head_dim, head_dim_parts), max(32, qk.inner)),
                    block_dv=round_up(ceil_div(attention.head_dim_v, value_parts), 32),
                    waves=waves,
                    key_waves=key_waves,
                    matrix=pv.name,
                    stages=stages,
                    packed_heads=packed,
                    direct_to_lds=direct,
                    ping_pong=turns,
                )
                chosen = replace(tiling, **choices)
                # Who asks for the schedule gets it, even with other choices that do not suit it.
                judged = Plan(attention, target, tiling if "ping_pong" in choices else chosen)
                if not turns or (key_waves == 1 and _suits_ping_pong(judged)):
                    yield chosen


def _suits_ping_pong(plan: Plan) -> bool:
    """Whether copies have the time to arrive, and LDS leaves room for a second wave on each SIMD."""
    tiling = plan.tiling
    # With two stages a copy has less than one phase to arrive in, so the phase must be long.
    if tiling.direct_to_lds and tiling.stages == 2 and tiling.block_n <= USUAL_TILE_KEYS:
        return False
    if tiling.matrix not in (pv.name for _, pv in matrix_pairs(plan.attention, plan.target)):
        return False
    tiles = tiling.stages * (plan.key_tile_bytes + plan.value_tile_bytes)
    return tiling.waves > SIMDS or 2 * tiles <= plan.target.lds_pools * plan.target.lds_bytes


def _tall_wave_tilings(attention: AttentionSpec, target: Target, choices: dict[str, Any]) -> Iterator[Tiling]:
    """Prefill in workgroups of which two share a unit. A wave has two instructions' rows, where registers allow."""
    (_, pv), *_ = matrix_pairs(attention, target)
    head_dims = round_up(attention.head_dim, 32), round_up(attention.head_dim_v, 32)
    for block_m in (2 * SIMDS * pv.rows, SIMDS * pv.rows) if target.tall_waves else ():
        if _fills_chip(attention, target, choices, block_m):
            for block_n, stages in ((64, 3), (64, 2), (32, 2)):
                tiling = Tiling(block_m, block_n, *head_dims, SIMDS, 1, pv.name, stages, attention.shared_heads)
                if 2 * Plan(attention, target, tiling).lds_bytes < target.lds_bytes:
                    yield replace(tiling, direct_to_lds=True)


def _paired_wave_tilings(attention: AttentionSpec, target: Target, choices: dict[str, Any]) -> Iterator[Tiling]:
    """The ping-pong schedule, on a target whose record gives a wave's rows."""
    if target.ping_pong is None or not (rows := target.ping_pong.wave_rows):
        return
    waves, head_dims = 2 * SIMDS, (round_up(attention.head_dim, 32), round_up(attention.head_dim_v, 32))
    pv = next((pv for _, pv in matrix_pairs(attention, target) if pv.rows <= rows), None)
    if pv and wants_ping_pong(attention, target, pv) and _fills_chip(attention, target, choices, waves * rows):
        for keys in (USUAL_TILE_KEYS, SHORTEST_PING_PONG):
            yield Tiling(waves * rows, keys, *head_dims, waves, 1, pv.name, 2, attention.shared_heads, ping_pong=True)


def _fills_chip(attention: AttentionSpec, target: Target, choices: dict[str, Any], block_m: int) -> bool:
    rows, groups = attention.rows * attention.shared_heads, attention.heads // attention.shared_heads * attention.batch
    any_batch = attention.split_count is not None or "splits" in choices
    return 2 * rows > block_m and (any_batch or groups * ceil_div(rows, block_m) >= target.compute_units)


def _height(pair: Pair, waves: int, key_waves: int) -> int:
    return max(waves // key_waves, 1) * pair[1].rows


def _head_dim_cuts(attention: AttentionSpec, target: Target) -> list[tuple[int, int]]:
    """Into how many parts V's and K's head dims are cut. V's repeats the QK product, and K's reloads Q."""
    sizes = [(512, 576), (256, 576), (256, 256), (128, 256), (256, 128), (128, 128), (128, 64), (64, 64), (32, 32)]
    if streams_keys(attention, target):
        sizes = [(values, keys) for values in (512, 256, 128, 64, 32) for keys in (576, 256, 128, 64, 32)]
    cuts = [(ceil_div(attention.head_dim_v, values), ceil_div(attention.head_dim, keys)) for values, keys in sizes]
    return list(dict.fromkeys(cuts))


def _wave_layouts(
    attention: AttentionSpec, target: Target, pairs: list[Pair], packed: int, choices: dict[str, Any]
) -> Iterator[tuple[Pair, int, int]]:
    """Instructions, waves and key waves. Tall tiles come first, unless rows or workgroups would run short."""
    rows = attention.rows * packed
    # With the split count fixed, a sequence gives the same bits in any batch, so the batch must not pick the tile.
    any_batch = attention.split_count is not None or "splits" in choices
    groups = attention.heads // packed * (1 if any_batch else attention.batch)
    narrowest = min(pv.rows for _, pv in pairs)
    late = []
    for pair in pairs:
        for waves in target.wave_counts:
            block_m = waves * pair[1].rows
            is_smallest = waves == SIMDS and pair[1].rows == narrowest
            fills_chip = groups * ceil_div(rows, block_m) >= target.compute_units or (any_batch and waves == SIMDS)
            if 2 * rows > block_m and (fills_chip or is_smallest or streams_keys(attention, target)):
                yield pair, waves, 1
            else:
                late.append((pair, waves, 1))
        if pair[1].rows == narrowest:
            for key_waves in (4, 2):
                if rows <= SIMDS // key_waves * narrowest:
                    yield pair, SIMDS, key_waves
    yield from reversed(late)
    for pair in reversed(pairs):
        yield from ((pair, waves, 1) for waves in (2, 1))


def _pipelines(
    attention: AttentionSpec, target: Target, pv: MatrixInstruction, key_unit: int, waves: int, ping_pong: bool
) -> Iterator[Pipeline]:
    # A workgroup of four waves shares its unit with another, which fills its waits but needs half of the LDS.
    is_alone = waves > SIMDS
    span = min([attention.key_count, *attention.masks.look_backs.values()])
    longest = max(USUAL_TILE_KEYS, span // LONG_RANGE_TILES * is_alone)
    sizes = [size for size in target.tile_keys if size <= longest]
    if ping_pong:
        preferred = (*(target.ping_pong.long_tiles if target.ping_pong else ()), *sizes)
        lengths = [max(key_unit, size) for size in preferred if SHORTEST_PING_PONG <= size <= longest]
        if target.direct_copy is DirectCopy.BY_WAVE:
            yield from ((keys, stages, True, True) for keys, stages in product(lengths, (3, 2)))
        yield from ((keys, 2, False, True) for keys in lengths)
    # Vector code has an instruction per element, so a short tile keeps it small.
    for block_n in dict.fromkeys(max(key_unit, size) for size in ((16,) if pv.inner == 1 else sizes)):
        if target.direct_copy is DirectCopy.BY_WAVE:
            yield from ((block_n, stages, True, False) for stages in ((3, 2) if is_alone else (2,)))
        elif target.direct_copy is DirectCopy.BY_LANE:
            yield from ((max(block_n, 2 * key_unit), stages, True, False) for stages in (3, 2))
        if is_alone:
            yield block_n, 2, False, False
        yield block_n, 1, False, False


def latent_tilings(attention: AttentionSpec, target: Target) -> Iterator[Tiling]:
    """Best first. Several waves share each row, and each takes its part of both head dims."""
    is_latent = attention.values_in_keys and attention.head_dim_v >= SHORTEST_LATENT
    # With a V of its own, a tile is too large for the other targets' LDS.
    is_decode = target.direct_copy is DirectCopy.BY_LANE and attention.rows * attention.shared_heads <= 32
    if not (is_latent or (is_decode and attention.head_dim_v > LONG_HEAD_DIM)):
        return
    pairs = matrix_pairs(attention, target)
    rows = min(pv.rows for _, pv in pairs)
    block_dv = power_at_least(attention.head_dim_v)
    is_tall = attention.rows * attention.shared_heads > rows
    # A byte takes half the LDS, so a tile of the same size holds twice the keys.
    longest = 64 if attention.keys.dtype.size == 1 else 32
    # Latent tiles are small enough for two workgroups on a unit. One alone needs a third stage to keep memory busy.
    stagings = [(2, True), (1, False)] if is_latent else [(3, True), (2, True), (1, False)]
    pipelines = list(product((longest, longest // 2, 16), stagings))
    head_dim = max(attention.head_dim, block_dv)
    # Several query tiles wait for LDS rather than memory. A little padding then lets all waves load, and widens reads.
    padded, has_several = round_up(head_dim, LATENT_PADDING), attention.rows * attention.shared_heads > 2 * rows
    if target.wave_size == 64 and has_several and 8 * padded <= 9 * head_dim:
        head_dim = padded
    # They also wait less in two workgroups to a unit, of waves that each take half of the head dim.
    halves = (2,) if target.wave_size == 64 and has_several else ()
    for head_dim_waves in (*halves, *HEAD_DIM_WAVES):
        shapes = [
            (round_up(head_dim, head_dim_waves * max(16, qk.inner)), pv.name) for qk, pv in pairs if pv.rows == rows
        ]
        shapes.sort(key=lambda shape: shape[0])
        for (block_d, matrix), row_waves, pipeline in product(shapes, (2, 1) if is_tall else (1,), pipelines):
            block_n, (stages, direct) = pipeline
            tiling = Tiling(
                block_m=row_waves * rows,
                block_n=block_n,
                block_d=block_d,
                block_dv=block_dv,
                waves=row_waves * head_dim_waves,
                key_waves=1,
                matrix=matrix,
                stages=stages,
                packed_heads=attention.shared_heads,
                direct_to_lds=direct,
            )
            if head_dim_waves not in halves or _fits_twice(Plan(attention, target, tiling)):
                yield tiling


def _fits_twice(plan: Plan) -> bool:
    try:
        check_fit(replace(plan, tiling=replace(plan.tiling, splits=plan.attention.split_count or 1)))
    except Unsupported:
        return False
    registers = register_estimate(plan)
    return plan.tiling.waves == SIMDS and plan.target.waves_per_simd(SIMDS, registers, plan.lds_bytes) >= 2
