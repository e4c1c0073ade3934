"""The default tiling: the first of a ranked list of candidates that fits without spilling."""

from __future__ import annotations

import logging
import re
from dataclasses import replace
from typing import Any

from rockgen.core.spec import AttentionSpec
from rockgen.errors import Unsupported
from rockgen.passes.planning.fit import check_fit
from rockgen.passes.planning.kernel_plan import Plan
from rockgen.passes.planning.registers import register_estimate, register_limit
from rockgen.passes.planning.splits import choose_splits
from rockgen.passes.planning.tiling import FIELD_NAMES, PerfConfig
from rockgen.passes.planning.tilings import candidates, streams_keys
from rockgen.passes.targets import Target

_log = logging.getLogger("rockgen")

REGISTER_MARGIN = 8  # The estimate's error that a default must survive.


def choose_plan(attention: AttentionSpec, target: Target, config: PerfConfig) -> Plan:
    if not config.is_hint:
        return _choose(attention, target, config.choices, REGISTER_MARGIN + config.spare_registers)
    try:
        plan = _choose(attention, target, config.choices)
        if _shortfall(plan):
            raise Unsupported("they would spill registers")
    except Unsupported as refusal:
        _log.warning("the rocMLIR perf_config is not followed, as its tile sizes do not fit: %s", refusal)
        return _choose(attention, target, {})
    _log.warning("of the rocMLIR perf_config, only the tile sizes are followed: %s", plan.tiling.to_perf_config())
    return plan


def _choose(attention: AttentionSpec, target: Target, choices: dict[str, Any], margin: int = REGISTER_MARGIN) -> Plan:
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
