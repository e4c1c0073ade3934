"""The tuning choices that a sample wishes for. They follow a tiling's fields, so a new one is drawn with no entry."""

from __future__ import annotations

from dataclasses import fields
from random import Random

from rockgen.passes.planning.backward_plan import BackwardTiling
from rockgen.passes.planning.gradient_plan import PLACES
from rockgen.passes.planning.tiling import Tiling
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
    "held": tuple(PLACES),
}
_SMALL_COUNTS = (1, 2, 3, 4)
_MOST_BACKWARD_WISHES = 7  # The planner goes through hundreds of tilings for each.


def spell_choices(choices: Choices) -> str:
    return ",".join(f"{name}={value}" for name, value in choices.items())


def draw_wishes(dice: Random, target: Target, backward: bool) -> Choices:
    record = BackwardTiling if backward else Tiling
    names, switches = record.field_names(), {item.name for item in fields(record) if item.type == "bool"}
    wishes: Choices = {}
    for name in dice.sample(list(names), dice.randint(2, _MOST_BACKWARD_WISHES if backward else len(names) - 2)):
        kind = names[name].removeprefix("dq_").removeprefix("dkv_")
        if kind == "matrix":
            wishes[name] = dice.choice(target.matrix_instructions).name
        elif names[name] in switches:
            wishes[name] = int(dice.random() < 0.7)
        else:
            wishes[name] = dice.choice(_VALUES.get(kind, _SMALL_COUNTS))
    return wishes
