"""The planner's two entry points: choose a tiling, or take one as given."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

from rockgen.passes.attention import Attention
from rockgen.passes.constants import is_embedded
from rockgen.passes.diagnostics import Unsupported
from rockgen.passes.planning import defaults, fit
from rockgen.passes.planning.hopper import WarpgroupPlan, decode_choices, warpgroup_tilings, why_no_warpgroups
from rockgen.passes.planning.plan import Plan
from rockgen.passes.planning.splits import choose_splits
from rockgen.passes.planning.tiling import PerfConfig, Tiling
from rockgen.passes.targets import Target

WARPGROUP_MIN_ROWS = 33
SECOND_PASS_SPARE_REGISTERS = 32
_SPLIT_CHOICES = {"splits", "balanced"}


def choose_plan(attention: Attention, target: Target, config: PerfConfig, keeps_signature: bool = True) -> Plan:
    wanted = config.choices.get("warpgroups")
    is_tall = attention.rows * attention.shared_heads >= WARPGROUP_MIN_ROWS
    # TMA would need a constant K or V as a parameter, since the host encodes its address.
    has_constant = any(is_embedded(operand.buffer) for operand in (attention.keys, attention.values))
    suits = is_tall and not (keeps_signature and has_constant)
    if wanted or (wanted is None and target.warpgroups and suits and not why_no_warpgroups(attention)):
        try:
            return _choose_warpgroups(attention, target, config.choices)
        except Unsupported:
            if wanted:
                raise
    if target.warpgroups and config.choices.keys() <= _SPLIT_CHOICES and (choices := decode_choices(attention)):
        with suppress(Unsupported):
            return defaults.choose_plan(attention, target, PerfConfig(choices | config.choices))
    return defaults.choose_plan(attention, target, config)


def second_pass_plan(attention: Attention, target: Target) -> Plan:
    """Over all keys, for the few rows that need the hidden ones. It is never planned again, so it must not spill."""
    attention = attention.over_all_keys()
    config = PerfConfig({"splits": attention.split_count or 1}, spare_registers=SECOND_PASS_SPARE_REGISTERS)
    return replace(defaults.choose_plan(attention.typical(), target, config), attention=attention)


def _choose_warpgroups(attention: Attention, target: Target, choices: dict[str, Any]) -> Plan:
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


def checked_plan(attention: Attention, target: Target, tiling: Tiling) -> Plan:
    if not tiling.warpgroups:
        plan = Plan(attention, target, tiling)
        fit.check_fit(plan)
        return plan
    plan = WarpgroupPlan(attention, target, tiling)
    plan.check()
    fit.check_grid(plan)
    return plan
