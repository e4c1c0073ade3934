"""The samples of a sweep: a target, a problem, its data and the tuning choices that it wishes for."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rockgen.frontends.flags import flags_of
from rockgen.frontends.problem import Problem
from rockgen.passes.targets import Target
from rockgen.verify.sweep.features import (
    BACKWARD_FEATURES,
    FEATURES,
    HOPPER_PATHS,
    LAST_FEATURES,
    MIXED_BATCH,
    PREPARED_CACHE,
    Dice,
    Draft,
    Features,
    backward_sizes,
    forward_sizes,
)
from rockgen.verify.sweep.wishes import Choices, backward_wishes, forward_wishes, spell_choices

# In multiply-adds. The emulator sets the first, and the float64 reference the second.
_WORK = {"amd": 2**27, "nvidia": 2**29}
_BACKWARD_WORK = {"amd": 2**25, "nvidia": 2**28}  # Of its forward pass.


@dataclass(frozen=True)
class Sample:
    """`wishes` are tuning choices that the planner has not seen yet. Those that it takes become `choices`."""

    arch: str
    problem: Problem
    chip: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    wishes: Choices = field(default_factory=dict)
    choices: Choices = field(default_factory=dict)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of rockgen.compile, but for the arch."""
        return self.chip | ({"perf_config": spell_choices(self.choices)} if self.choices else {})

    @property
    def command(self) -> str:
        others = (word for name, value in (self.options | self.data).items() for word in (f"-{name}", str(value)))
        return shlex.join(["rockgen", "-arch", self.arch, *flags_of(self.problem), *others, "-pv"])


def draw(seed: int, number: int, targets: Sequence[Target], backward: bool = False) -> Sample:
    """It depends on nothing else, so that any range of a sweep can be run by itself."""
    dice = Dice(f"{seed} {number}" + " backward" * backward)
    target = _target(dice, number, targets)
    if backward:
        flags, features = backward_sizes(dice, _BACKWARD_WORK[target.vendor]), BACKWARD_FEATURES
    else:
        flags = forward_sizes(dice, _WORK[target.vendor])
        features = PREPARED_CACHE if target.warpgroups and dice.chance(0.03) else FEATURES
        if target.warpgroups and features is FEATURES:
            features = Dice(f"{seed} {number} path").choices(*zip(*HOPPER_PATHS, strict=True))[0]
    _add(dice, flags, features)
    # On a small chip, a small problem gets the tiles, and the rounds of work per unit, that a large one would.
    chip = {"num_cu": dice.choice((1, 2, 3, 8, 20))} if dice.chance(0.5) else {}
    if features is PREPARED_CACHE and "kv_type" not in flags:  # V is copied only if the chip is kept busy.
        chip["num_cu"] = dice.choice((1, 2, 3))
    if dice.chance(0.1):
        chip["num_chiplets"] = dice.choice((1, 2, 3, 8))
    data = {"rand": dice.randrange(2, 1000)}
    if dice.chance(0.1):
        data |= {"rand_min": -3, "rand_max": 3}  # Scores far apart, so that the running maximum matters.
    wishes = (backward_wishes if backward else forward_wishes)(dice, target)
    if features is MIXED_BATCH:  # A chosen tile would take all sequences, and so would one under key ranges.
        return Sample(target.name, Problem(**flags), chip, data)
    _add(dice, flags, LAST_FEATURES)
    return Sample(target.name, Problem(**flags), chip, data, wishes)


def _add(dice: Dice, flags: Draft, features: Features) -> None:
    for share, feature, needed in features:
        if (needed is None or needed in flags) and dice.chance(share):
            feature(dice, flags)


def _target(dice: Dice, number: int, targets: Sequence[Target]) -> Target:
    """Families take turns, so that one with many chips gets no more samples."""
    families: dict[object, list[Target]] = {}
    for target in targets:
        families.setdefault(target.matrix_instructions, []).append(target)
    return dice.choice(list(families.values())[number % len(families)])
