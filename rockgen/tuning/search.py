"""Tunes one problem after another. Every outcome is on disk before the next is looked at."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from rockgen.driver.options import Options
from rockgen.errors import RockgenError
from rockgen.frontends.problem import Problem
from rockgen.tuning.database import Database, add_row
from rockgen.tuning.journal import Journal, space_of
from rockgen.tuning.judges import Choice, Judge
from rockgen.tuning.keys import Chip, problem_key, problem_variant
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
    configs = workers.run_one(partial(space_of, problem, options, kind))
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
        add_row(self.database, self.chip, problem_key(problem), problem_variant(problem), choice.config, choice.tflops)
        journal.save(is_decided=True)
        return Result(choice, done, len(configs))

    def _journal(self, problem: Problem) -> Journal:
        return Journal(problem, self.judge.options, self.judge.name)

    def _has_row(self, problem: Problem) -> bool:
        """One of rocMLIR's is only a hint, and an estimate does not keep a GPU from measuring."""
        return any(
            row.variant == problem_variant(problem) and not (row.is_estimate and self.judge.measures)
            for _, row in Database.read(self.database).matching(self.chip, problem_key(problem))
        )
