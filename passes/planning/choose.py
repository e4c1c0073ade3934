"""The planner's two entry points: choose a tiling, or take one as given.

The default is the first of a ranked list of candidates that fits without spilling.
"""

from __future__ import annotations

import logging
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rockgen.core.spec import AttentionSpec
from rockgen.errors import Unsupported
from rockgen.passes.parameters import is_embedded
from rockgen.passes.planning.fit import check_fit, check_grid, register_estimate, register_limit
from rockgen.passes.planning.hopper import WarpgroupPlan, decode_choices, warpgroup_tilings, why_no_warpgroups
from rockgen.passes.planning.kernel_plan import Plan
from rockgen.passes.planning.splits import choose_splits
from rockgen.passes.planning.tiling import FIELD_NAMES, PerfConfig, Tiling
from rockgen.passes.planning.tilings import candidates, streams_keys
from rockgen.passes.targets import Target

_log = logging.getLogger("rockgen")

REGISTER_MARGIN = 8  # The estimate's error that a default must survive.
WARPGROUP_MIN_ROWS = 33
SECOND_PASS_SPARE_REGISTERS = 32
_SPLIT_CHOICES = {"splits", "balanced"}


def choose_plan(attention: AttentionSpec, target: Target, config: PerfConfig) -> Plan:
    wanted = config.choices.get("warpgroups")
    is_tall = attention.rows * attention.shared_heads >= WARPGROUP_MIN_ROWS
    # TMA would need a constant K or V as a parameter, since the host encodes its address.
    suits = is_tall and not any(is_embedded(operand.buffer) for operand in (attention.keys, attention.values))
    if wanted or (wanted is None and target.warpgroups and suits and not why_no_warpgroups(attention)):
        try:
            return _choose_warpgroups(attention, target, config.choices)
        except Unsupported:
            if wanted:
                raise
    if target.warpgroups and config.choices.keys() <= _SPLIT_CHOICES and (choices := decode_choices(attention)):
        with suppress(Unsupported):
            return _choose_cooperative(attention, target, PerfConfig(choices | config.choices))
    return _choose_cooperative(attention, target, config)


def second_pass_plan(attention: AttentionSpec, target: Target) -> Plan:
    """Over all keys, for the few rows that need the hidden ones. It is never planned again, so it must not spill."""
    attention = attention.over_all_keys()
    config = PerfConfig({"splits": attention.split_count or 1}, spare_registers=SECOND_PASS_SPARE_REGISTERS)
    return replace(_choose_cooperative(attention.typical(), target, config), attention=attention)


def _choose_warpgroups(attention: AttentionSpec, target: Target, choices: dict[str, Any]) -> Plan:
    refusals = []
    for candidate in warpgroup_tilings(attention, target, choices):
        tiling = replace(candidate, **choices)
        try:
            # Choosing the splits takes a sound tile.
            checked_plan(attention, target, replace(tiling, splits=attention.split_count or 1))
            plan = choose_splits(WarpgroupPlan(attention, target, tiling), choices)
            return checked_plan(attention, target, replace(plan.tiling, balanced=choices.get("balanced", False)))
        except Unsupported as refusal:
            refusals.append(refusal)
    raise refusals[0]


def checked_plan(attention: AttentionSpec, target: Target, tiling: Tiling) -> Plan:
    if not tiling.warpgroups:
        plan = Plan(attention, target, tiling)
        check_fit(plan)
        return plan
    plan = WarpgroupPlan(attention, target, tiling)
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
