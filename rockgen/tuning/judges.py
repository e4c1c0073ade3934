"""The two ways to tell which candidate is best: by its time on a GPU, or by its modelled cycles without one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

from rockgen.driver.options import Options
from rockgen.errors import RockgenError
from rockgen.frontends.problem import Problem
from rockgen.tuning import timing
from rockgen.workers import Failure, Workers

FINALISTS = 3
LEAST_MEASURED_GAIN = 1.01
LEAST_ESTIMATED_GAIN = 1.1  # The model knows nothing of memory past L1, which the defaults allow for.


@dataclass(frozen=True)
class Choice:
    config: str
    cost: float
    default_cost: float | None
    """None if the default failed."""
    tflops: float | None = None


class Judge(ABC):
    name: str
    """Costs are comparable only under one name."""
    measures: bool

    def __init__(self, options: Options, workers: Workers) -> None:
        self.options, self.workers = options, workers

    @abstractmethod
    def trials(
        self, problem: Problem, configs: Sequence[str], deadline: float
    ) -> Iterator[tuple[str, float | Failure]]:
        """The cost of each candidate that gives right results."""

    @abstractmethod
    def choose(self, problem: Problem, costs: Mapping[str, float], default: str) -> Choice: ...

    def close(self) -> None:
        self.workers.close()

    def _with(self, config: str) -> Options:
        return replace(self.options, perf_config=config)


class Cycles(Judge):
    name, measures = "cycles", False

    def trials(
        self, problem: Problem, configs: Sequence[str], deadline: float
    ) -> Iterator[tuple[str, float | Failure]]:
        return self.workers.run(
            {config: partial(_estimate, problem, self._with(config)) for config in configs}, deadline
        )

    def choose(self, problem: Problem, costs: Mapping[str, float], default: str) -> Choice:
        best = min(costs, key=costs.__getitem__)
        if default in costs and costs[default] < costs[best] * LEAST_ESTIMATED_GAIN:
            best = default
        return Choice(best, costs[best], costs.get(default))


def _estimate(problem: Problem, options: Options) -> float:
    from rockgen.tuning.estimates import estimate  # It loads MLIR, which only the workers need.

    return estimate(problem, options)


class Times(Judge):
    """Costs are microseconds."""

    measures = True

    def __init__(self, options: Options, workers: Workers, gpu: Workers, device_name: str) -> None:
        super().__init__(options, workers)
        self.name, self._gpu = device_name, gpu

    def trials(
        self, problem: Problem, configs: Sequence[str], deadline: float
    ) -> Iterator[tuple[str, float | Failure]]:
        # Nothing is loaded while a kernel is timed. Batches keep a budget from going on compiling alone.
        size = 2 * self.workers.count
        for batch in (configs[start : start + size] for start in range(0, len(configs), size)):
            jobs = {config: partial(timing.prepare, problem, self._with(config), True) for config in batch}
            prepared = dict(self.workers.run(jobs, deadline))
            yield from ((config, failure) for config, failure in prepared.items() if failure)
            ready = [config for config in batch if config in prepared and not prepared[config]]
            timings = {config: partial(timing.microseconds, problem, self._with(config)) for config in ready}
            yield from self._gpu.run(timings, deadline)

    def choose(self, problem: Problem, costs: Mapping[str, float], default: str) -> Choice:
        """The least of many noisy times is too low, so the best few and the default are timed again."""
        rivals = list(dict.fromkeys([default] * (default in costs) + sorted(costs, key=costs.__getitem__)[:FINALISTS]))
        found = self._gpu.run_one(partial(timing.alternate, problem, list(map(self._with, rivals))))
        if isinstance(found, Failure):
            raise RockgenError(f"timing the best candidates again failed: {found.reason}")
        rounds = dict(zip(rivals, found, strict=True))
        clear = [config for config in rivals if default not in rounds or _is_faster(rounds[config], rounds[default])]
        best = min(clear, key=lambda config: median(rounds[config]), default=default)
        cost = median(rounds[best])
        return Choice(
            best,
            cost,
            median(rounds[default]) if default in rounds else None,
            problem.spec.flops(problem.lengths) / cost / 1e6,
        )

    def close(self) -> None:
        super().close()
        self._gpu.close()


def _is_faster(times: Sequence[float], default_times: Sequence[float]) -> bool:
    """Beyond noise: in every round, and by a margin overall."""
    wins_all = all(time < other for time, other in zip(times, default_times, strict=True))
    return wins_all and median(times) * LEAST_MEASURED_GAIN < median(default_times)
