"""rockgen-bench --serving: the goals of rockgen.attention."""

from __future__ import annotations

import argparse
import importlib.util
import sys
import time
from collections.abc import Sequence

from rockgen.bench import preparing
from rockgen.bench.results import Measurement
from rockgen.bench.serving_goals import GOALS, Goal, Trial
from rockgen.bench.serving_results import ServingResults
from rockgen.bench.shapes import select
from rockgen.errors import RockgenError
from rockgen.tools.bench_outputs import reporting

_OTHER_MODES = ("count", "show", "compare", "problems", "modules", "model")
_NOT_TAKEN = (*_OTHER_MODES, "perf_config", "perf_configs", "chart", "csv", "html")


def chosen_goals(options: argparse.Namespace) -> list[Goal]:
    for name in _NOT_TAKEN:
        if getattr(options, name):
            raise RockgenError(f"--serving cannot go with --{name.replace('_', '-')}")
    if importlib.util.find_spec("torch") is None:
        raise RockgenError("--serving needs torch")
    names = select([goal.name for goal in GOALS], options.shapes, "goal")
    has_flex = options.peers != "none" and bool(select(["flex"], options.peers, "peer"))
    return [goal for goal in GOALS if goal.name in names and (has_flex or not goal.name.endswith("-flex"))]


def trials_of(goals: Sequence[Goal]) -> list[Trial]:
    return list(dict.fromkeys(trial for goal in goals for trial in (goal.theirs, goal.ours) if trial))


def own_trials(goals: Sequence[Goal]) -> list[Trial]:
    return [trial for trial in trials_of(goals) if trial.way != "flex"]


def measure(options: argparse.Namespace, goals: Sequence[Goal]) -> int:
    """A missed goal is reported. Only a kernel of ours that fails makes the exit status 1."""
    import torch

    from rockgen.bench import serving_running
    from rockgen.bench.running import versions
    from rockgen.tuning.timer import Timer

    deadline, trials = options.budget and time.monotonic() + options.budget, trials_of(goals)
    for _ in preparing.warm_up(own_trials(goals), [], options.arch):
        if deadline and time.monotonic() > deadline:
            break
    timer, found = Timer(options.repeats), dict[Trial, Measurement]()
    device = torch.cuda.get_device_name()
    results = ServingResults(device, versions(), options.repeats, timer.read_bandwidth(), goals, found)
    with reporting(options, results.describe, {options.json: results.to_json}) as save:
        # FlexAttention compiles for many seconds, so a budget should cut it first.
        for number, trial in enumerate(sorted(trials, key=lambda trial: trial.way == "flex"), 1):
            if deadline and time.monotonic() > deadline:
                break
            item = found[trial] = serving_running.measure(trial, timer, options.arch)
            print(f"[{number}/{len(trials)}] {trial}: {item.failure or f'{item.microseconds:.1f}'}", file=sys.stderr)
            save()
    return int(not found or any(item.failure for trial, item in found.items() if trial.way != "flex"))
