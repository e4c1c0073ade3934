"""The tuning choices of a backward pass, and the default: the cheapest tiling by an estimate that does not spill."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from itertools import product
from typing import Any, ClassVar

from rockgen.core.backward_spec import BackwardSpec
from rockgen.core.spec import HEAD
from rockgen.errors import Unsupported
from rockgen.passes.planning.gradient_cycles import launch_cycles
from rockgen.passes.planning.gradient_plan import (
    PLACES,
    GradientPlan,
    LoopTiling,
    can_copy_directly,
    instructions_for,
    needs_balance,
    shortest_step,
)
from rockgen.passes.planning.tiling import Choices, PerfConfig
from rockgen.passes.planning.warpgroup_backward_plan import choose_warpgroup_backward
from rockgen.passes.targets import Target

_MOST_SPLITS = 32
_LONGEST_TILE, _LONGEST_WAVE = 256, 32  # Longer ones gain little, and waste more on short sequences.


@dataclass(frozen=True)
class BackwardTiling(Choices):
    """A LoopTiling for the kernel of dQ, and one for that of dK and dV."""

    dq_block_m: int
    dq_block_n: int
    dq_waves: int
    dq_matrix: str
    dq_stages: int
    dq_held: str
    dq_splits: int
    dkv_block_m: int
    dkv_block_n: int
    dkv_waves: int
    dkv_matrix: str
    dkv_stages: int
    dkv_held: str
    dkv_splits: int
    dq_direct_to_lds: bool = False
    dkv_direct_to_lds: bool = False
    dkv_apart: bool = False  # dK and dV have a kernel each, and both compute the scores.
    warpgroups: bool = False

    prefix: ClassVar[str] = "rock:backward:"

    def plans(self, spec: BackwardSpec, target: Target) -> list[GradientPlan]:
        dq, dkv = (LoopTiling(**_of_loop(asdict(self), loop)) for loop in ("dq", "dkv"))
        return [*_key_plans(spec, target, dkv, self.dkv_apart), GradientPlan(spec, target, dq, "q")]


@dataclass(frozen=True)
class _AnyTiling(BackwardTiling):
    """The choices of both schedules, which a perf_config may name."""

    dq_apart_keys: int = 1


def choose_backward(spec: BackwardSpec, target: Target, perf_config: str | None, spare_registers: int) -> Choices:
    config = PerfConfig.parse(perf_config, _AnyTiling)
    choices = {} if config.is_hint else config.choices
    if config.is_hint:
        logging.getLogger("rockgen").warning("a rocMLIR perf_config describes no backward pass, so it is not followed")
    spec = replace(spec, attention=spec.attention.typical())
    try:
        return choose_warpgroup_backward(spec, target, choices)
    except Unsupported:
        if choices.get("warpgroups") or "dq_apart_keys" in choices:
            raise
    alike = []
    if needs_balance(spec) and not {"dq_matrix", "dkv_matrix"} & choices.keys():
        # The balance holds for dK and dV only if their kernel rounds the products as that of dQ does.
        for instruction in instructions_for(spec, target):
            with suppress(Unsupported):
                both = dict.fromkeys(("dq_matrix", "dkv_matrix"), instruction.name)
                alike.append(_cooperative_plans(spec, target, choices | both, spare_registers))
    *keys, queries = _cheapest(alike or [_cooperative_plans(spec, target, choices, spare_registers)], spare_registers)
    chosen = {f"dq_{name}": value for name, value in asdict(queries.tiling).items()}
    chosen |= {f"dkv_{name}": value for name, value in asdict(keys[0].tiling).items()}
    return BackwardTiling(**chosen, dkv_apart=len(keys) > 1)


def _cooperative_plans(
    spec: BackwardSpec, target: Target, choices: dict[str, Any], spare_registers: int
) -> list[GradientPlan]:
    """That of dQ comes last."""
    queries = choose_query_tiling(spec, target, _of_loop(choices, "dq"), spare_registers)
    is_even = spec.key_gradient.shape[HEAD] == spec.value_gradient.shape[HEAD]
    forms = [choices["dkv_apart"]] if "dkv_apart" in choices else [False, True] if is_even else [True]
    tilings = _candidates(spec, target, True, _of_loop(choices, "dkv"))
    keys = _cheapest([_key_plans(spec, target, *pair) for pair in product(tilings, forms)], spare_registers)
    return [*keys, GradientPlan(spec, target, queries, "q")]


def choose_query_tiling(
    spec: BackwardSpec, target: Target, choices: dict[str, Any], spare_registers: int
) -> LoopTiling:
    plans = [[GradientPlan(spec, target, tiling, "q")] for tiling in _candidates(spec, target, False, choices)]
    return _cheapest(plans, spare_registers)[0].tiling


def _of_loop(choices: dict[str, Any], loop: str) -> dict[str, Any]:
    return {own.name: choices[name] for own in fields(LoopTiling) if (name := f"{loop}_{own.name}") in choices}


def _key_plans(spec: BackwardSpec, target: Target, tiling: LoopTiling, is_apart: bool) -> list[GradientPlan]:
    if not is_apart and spec.key_gradient.shape[HEAD] != spec.value_gradient.shape[HEAD]:
        raise Unsupported("dkvApart must be 1 where K and V differ in their heads")
    return [GradientPlan(spec, target, tiling, gradients) for gradients in (("k", "v") if is_apart else ("kv",))]


def _candidates(spec: BackwardSpec, target: Target, owns_keys: bool, choices: dict[str, Any]) -> list[LoopTiling]:
    """Each has the user's `choices`. The smallest come last."""

    def tilings() -> Iterator[LoopTiling]:
        wave_counts = [choices["waves"]] if "waves" in choices else [*target.wave_counts, 2, 1]
        for instruction, waves, blocks in product(instructions_for(spec, target), wave_counts, (2, 1)):
            unit = shortest_step(instruction)
            # Vector code has an instruction for each element, so a short tile keeps it small.
            steps = (16,) if instruction.inner == 1 else [size for size in (64, 32, 16) if size >= unit]
            direct = can_copy_directly(spec, target, owns_keys) and choices.get("stages") != 1
            own = waves * blocks * instruction.rows
            if blocks > 1 and (own > _LONGEST_TILE or own > waves * _LONGEST_WAVE):
                continue
            for step, stages, held in product(steps, (2, 1), PLACES):
                rows, keys = (step, own) if owns_keys else (own, step)
                yield LoopTiling(rows, keys, waves, instruction.name, stages, direct and stages > 1, held, _MOST_SPLITS)

    return list(dict.fromkeys(replace(tiling, **choices) for tiling in tilings()))


def _cheapest(candidates: list[list[GradientPlan]], spare_registers: int) -> list[GradientPlan]:
    """A candidate is up to three kernels. If all would spill, this takes the one that spills least."""
    fitting, refusal = [], None
    for plans in candidates:
        try:
            for plan in plans:
                plan.check()
            fitting.append(plans)
        except Unsupported as reason:
            refusal = reason
    if not fitting:
        raise Unsupported(f"cannot be tiled for {candidates[0][0].target.name}: {refusal}")

    def shortfall(plans: list[GradientPlan]) -> int:
        return max(0, *(plan.registers + spare_registers - plan.register_limit for plan in plans))

    least = min(map(shortfall, fitting))
    best = (plans for plans in fitting if shortfall(plans) == least)
    return min(best, key=lambda plans: sum(map(launch_cycles, plans)))
