"""Tunes one problem after another. Every outcome is on disk before the next is looked at."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rockgen import cache
from rockgen.driver import CompilerMissing
from rockgen.driver.database import Chip, Database, add_row
from rockgen.driver.options import Options
from rockgen.driver.source import read_source
from rockgen.errors import MachineError, RockgenError
from rockgen.files import write_atomically
from rockgen.frontends.problem import Problem
from rockgen.frontends.tuning_keys import stated_key
from rockgen.passes.planning.key import tuned_for, tuning_key
from rockgen.tuning.judges import Choice, Judge
from rockgen.workers import Failure, Workers

# Takes how many candidates are done, how many there are, and the one that has just failed, if any, with the reason.
Progress = Callable[[int, int, tuple[str, str] | None], None]


@dataclass(frozen=True)
class Result:
    choice: Choice | None
    """None if the time ran out before the default had been tried."""
    tried: int
    total: int


def list_space(workers: Workers, problem: Problem, options: Options, kind: str) -> list[str]:
    configs = workers.run_one(partial(_space_of, problem, options, kind))
    if isinstance(configs, Failure):
        raise RockgenError(configs.reason)
    return configs


class Tuner:
    def __init__(self, judge: Judge, database: str, space: str) -> None:
        self.judge, self.database, self.space = judge, database, space
        options = judge.options
        self.chip = Chip.named(options.arch, options.num_cu, options.num_chiplets)

    def forget(self, problem: Problem) -> None:
        """Its row stays until a new one replaces it."""
        self._journal(problem).clear()

    def tune(self, problem: Problem, deadline: float, progress: Progress) -> Result | None:
        """None if the database has the problem's row already."""
        journal, has_row = self._journal(problem), self._has_row(problem)
        if has_row and not journal.exists:
            return None
        configs = list_space(self.judge.workers, problem, self.judge.options, self.space)
        untried = [config for config in configs if config not in journal.outcomes]
        if has_row and journal.is_decided and not untried:
            return None

        done, reasons = len(configs) - len(untried), {}
        progress(done, len(configs), None)
        for config, outcome in self.judge.trials(problem, untried, deadline):
            if not isinstance(outcome, Failure):
                journal.record(config, float(outcome))
            elif outcome.is_lasting:
                journal.record(config, outcome.reason)
            else:
                reasons[config] = outcome.reason
            done += 1
            progress(done, len(configs), (config, outcome.reason) if isinstance(outcome, Failure) else None)

        default, done = configs[0], done - len(reasons)
        if default in reasons:
            raise RockgenError(f"the default could not be tried: {reasons[default]}")
        costs = {config: cost for config, cost in journal.outcomes.items() if not isinstance(cost, str)}
        if not costs and done == len(configs):
            raise RockgenError(f"no candidate passed; the default failed with: {journal.outcomes[default]}")
        if not costs or default not in journal.outcomes:
            return Result(None, done, len(configs))
        choice = self.judge.choose(problem, costs, default)
        add_row(self.database, self.chip, stated_key(problem), tuned_for(problem.spec), choice.config, choice.tflops)
        journal.save(is_decided=True)
        return Result(choice, done, len(configs))

    def _journal(self, problem: Problem) -> Journal:
        return Journal(problem, self.judge.options, self.judge.name)

    def _has_row(self, problem: Problem) -> bool:
        """One of rocMLIR's is only a hint, and an estimate does not keep a GPU from measuring."""
        return any(
            row.variant == tuned_for(problem.spec) and not (row.is_estimate and self.judge.measures)
            for _, row in Database.read(self.database).matching(self.chip, tuning_key(problem.spec, problem.scalars))
        )


def _space_of(problem: Problem, options: Options, kind: str) -> list[str]:
    """The default comes first. A machine without a compiler reads what one with a compiler left in the cache."""
    path = _path(problem, options, f"{kind} space")
    configs = _load(path)
    if isinstance(configs, list) and configs and all(isinstance(config, str) for config in configs):
        return configs
    try:
        from rockgen.driver.attentions import spaces
    except ImportError:
        raise CompilerMissing(
            f"its {kind} space is not in the cache ({cache.directory()}), and listing it needs torch-mlir: "
            "fill the cache with --compile-only and the same flags on another machine"
        ) from None
    (configs,) = spaces(read_source(problem), options, kind).values()
    _store(path, configs)
    return configs


class Journal:
    """Each candidate's cost, or why it failed. Its name holds the compiler's digest, so it needs no format version."""

    def __init__(self, problem: Problem, options: Options, judge: str) -> None:
        self._path = _path(problem, options, judge)
        self.outcomes: dict[str, float | str] = {}
        self.is_decided = False
        """Whether the database has the winner of these outcomes."""
        match _load(self._path):
            case {"outcomes": dict(outcomes), "decided": bool(decided)} if all(map(_is_outcome, outcomes.values())):
                self.outcomes, self.is_decided, self.exists = outcomes, decided, True
            case _:
                self.exists = False

    def record(self, config: str, outcome: float | str) -> None:
        self.outcomes[config] = outcome
        self.save(is_decided=False)

    def clear(self) -> None:
        self.outcomes = {}
        self.save(is_decided=False)

    def save(self, is_decided: bool) -> None:
        self.is_decided = is_decided
        _store(self._path, {"outcomes": self.outcomes, "decided": is_decided})


def _is_outcome(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, float) and 0 < value < math.inf)


def _path(problem: Problem, options: Options, what: str) -> Path:
    name = cache.key(repr(problem).encode(), {**asdict(options), "what": what})
    return cache.directory() / "tuning" / f"{name}.json"


def _load(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None


def _store(path: Path, content: Any) -> None:
    try:
        cache.directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(exist_ok=True)
    except OSError as error:
        raise MachineError(f"cannot write {path.parent}: {error.strerror}; ROCKGEN_CACHE_DIR moves it") from None
    write_atomically(path, json.dumps(content))
