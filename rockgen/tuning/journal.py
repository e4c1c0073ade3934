"""What the tuner keeps beside the compiled programs: each problem's space, and the candidates that it has tried."""

from __future__ import annotations

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rockgen import cache
from rockgen.driver import CompilerMissing
from rockgen.driver.options import Options
from rockgen.driver.source import read_source
from rockgen.errors import MachineError
from rockgen.files import write_atomically
from rockgen.frontends.problem import Problem


def space_of(problem: Problem, options: Options, kind: str) -> list[str]:
    """The default comes first. A machine without a compiler reads what one with a compiler left in the cache."""
    source = read_source(problem)
    path = _path(source.identity, options, f"{kind} space")
    configs = _load(path)
    if isinstance(configs, list) and configs and all(isinstance(config, str) for config in configs):
        return configs
    try:
        from rockgen.tuning.attentions import spaces
    except ImportError:
        raise CompilerMissing(
            f"its {kind} space is not in the cache ({cache.directory()}), and listing it needs torch-mlir: "
            "fill the cache with --compile-only and the same flags on another machine"
        ) from None
    (configs,) = spaces(source, options, kind).values()
    _store(path, configs)
    return configs


class Journal:
    """Each candidate's cost, or why it failed. Its name holds the compiler's digest, so it needs no format version."""

    def __init__(self, problem: Problem, options: Options, judge: str) -> None:
        self._path = _path(repr(problem).encode(), options, judge)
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


def _path(identity: bytes, options: Options, what: str) -> Path:
    return cache.directory() / "tuning" / f"{cache.key(identity, {**asdict(options), 'what': what})}.json"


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
