"""Checks and times candidates on a GPU. These jobs run in one worker, which keeps a problem's data between them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from rockgen.driver import cached_plan
from rockgen.driver.options import Options
from rockgen.driver.source import read_source
from rockgen.errors import RockgenError
from rockgen.frontends.problem import Problem
from rockgen.program import Program
from rockgen.runtime.device import current_device

if TYPE_CHECKING:
    from rockgen.tuning.checker import Checker
    from rockgen.tuning.timer import Timer

REPLAYS = 25
ROUNDS = 5

_checkers: dict[Problem, Checker] = {}


def prepare(problem: Problem, options: Options, load: bool) -> None:
    """Compiles. NVIDIA's driver compiles again as it loads, into a cache of its own."""
    plan = cached_plan(read_source(problem), options)
    if load and plan.vendor == "nvidia":
        device = current_device(plan.vendor)
        with device.current():
            for launch in plan.launches:
                device.load(launch)


def microseconds(problem: Problem, options: Options) -> float:
    """Raises if the results are wrong."""
    return timer().microseconds(checked_graph(problem, Program(cached_plan(read_source(problem), options))))


def alternate(problem: Problem, rivals: Sequence[Options]) -> list[list[float]]:
    """Each rival's time in each round. They take turns, so that a card that warms up or slows down favours none."""
    graphs = [checked_graph(problem, Program(cached_plan(read_source(problem), options))) for options in rivals]
    rounds = [[timer().microseconds(graph) for graph in graphs] for _ in range(ROUNDS)]
    return [list(times) for times in zip(*rounds, strict=True)]


def require_torch() -> None:
    try:
        import torch
    except ImportError:
        raise RockgenError("timing needs torch") from None
    if not torch.cuda.is_available():
        raise RockgenError("timing needs a torch that can use the GPU")


@cache
def timer() -> Timer:
    from rockgen.tuning.timer import Timer

    return Timer(REPLAYS)


def checked_graph(problem: Problem, program: Program) -> Any:
    """A captured call of the program. It is valid until another problem's is made."""
    from rockgen.tuning.checker import Checker

    if problem not in _checkers:
        _checkers.clear()
        _checkers[problem] = Checker(problem, "cuda")
    checker = _checkers[problem]
    graph, _ = timer().capture(partial(checker.run, program))
    checker.poison()
    graph.replay()
    checker.check()
    return graph
