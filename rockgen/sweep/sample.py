"""One sample: the flags of a `rockgen -pv` command."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from rockgen.frontends.flags import parse_problem
from rockgen.frontends.problem import Problem

# By the flag's name on the command line. True stands for a bare flag.
Flags: TypeAlias = dict[str, bool | int | float | str | list[int]]
Choices: TypeAlias = dict[str, int | str]


@dataclass(frozen=True)
class Sample:
    """`wishes` are tuning choices that the planner has not seen yet. Those that it takes become `choices`."""

    arch: str
    flags: Flags
    chip: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    wishes: Choices = field(default_factory=dict)
    choices: Choices = field(default_factory=dict)

    @property
    def problem(self) -> Problem:
        return parse_problem(spell(self.flags))

    @property
    def perf_config(self) -> str | None:
        return spell_choices(self.choices) or None

    @property
    def command(self) -> str:
        tuning = {"perf_config": self.perf_config} if self.perf_config else {}
        return "rockgen " + spell({"arch": self.arch, **self.flags, **self.chip, **tuning, **self.data, "pv": True})


def spell(flags: Flags) -> str:
    words = []
    for name, value in flags.items():
        words.append(f"-{name}")
        if value is not True:
            words.append(",".join(map(str, value)) if isinstance(value, list) else str(value))
    return shlex.join(words)


def spell_choices(choices: Choices) -> str:
    return ",".join(f"{name}={value}" for name, value in choices.items())
