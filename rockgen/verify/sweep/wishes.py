"""The tuning choices that a sample wishes for. They follow a tiling's fields, so a new one is drawn with no entry."""

from __future__ import annotations

from dataclasses import fields
from random import Random

from rockgen.passes.planning import tiling
from rockgen.passes.planning.backward_plan import BackwardTiling
from rockgen.passes.planning.gradient_plan import PLACES
from rockgen.passes.planning.warpgroup_backward_plan import WarpgroupBackwardTiling
from rockgen.passes.targets import Target

Choices = dict[str, int | str]  # Those of a perf_config.

_VALUES = {
    "block_m": (16, 32, 64, 128, 192, 256),
    "block_n": (16, 32, 48, 64, 80, 96, 128, 256),
    "block_d": (16, 32, 64, 128, 256),
    "block_dv": (16, 32, 64, 128, 256),
    "waves": (1, 2, 4, 8, 12, 16),
    "splits": (1, 2, 3, 5, 8, 40),
    "packed_heads": (1, 2, 3, 4, 8),
    "apart_keys": (1, 100, 300),
    "held": tuple(PLACES),
}
_SMALL_COUNTS = (1, 2, 3, 4)
_MOST_BACKWARD_WISHES = 7  # The planner goes through hundreds of tilings for each.


def spell_choices(choices: Choices) -> str:
    return ",".join(f"{name}={value}" for name, value in choices.items())


def forward_wishes(dice: Random, target: Target) -> Choices:
    return _some_of(tiling.Tiling, dice, target)


def backward_wishes(dice: Random, target: Target) -> Choices:
    if not target.warpgroups or dice.random() < 0.2:
        return _some_of(BackwardTiling, dice, target, _MOST_BACKWARD_WISHES)
    # By default, only a launch with more keys than most samples have adds dQ in the main kernel.
    adding: Choices = {"dqApartKeys": 1} if dice.random() < 0.65 else {}
    return _some_of(WarpgroupBackwardTiling, dice, target) | adding


def _some_of(record: type[tiling.Choices], dice: Random, target: Target, most: int | None = None) -> Choices:
    if dice.random() >= 0.6:
        return {}
    names, switches = record.field_names(), {item.name for item in fields(record) if item.type == "bool"}
    wishes: Choices = {}
    for name in dice.sample(list(names), dice.randint(2, most or len(names) - 2)):
        kind = names[name].removeprefix("dq_").removeprefix("dkv_")
        if kind == "matrix":
            wishes[name] = dice.choice(target.matrix_instructions).name
        elif names[name] in switches:
            wishes[name] = int(dice.random() < 0.7)
        else:
            wishes[name] = dice.choice(_VALUES.get(kind, _SMALL_COUNTS))
    return wishes
