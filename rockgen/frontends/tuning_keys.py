"""Tuning keys to problems and back, and rocMLIR's lists of problems. Imports neither MLIR nor NumPy."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import lru_cache
from itertools import dropwhile, takewhile
from typing import Any

from rockgen.errors import RockgenError, require
from rockgen.frontends.flag_syntax import Flag, integer, parse_only_flags
from rockgen.frontends.flags import PROBLEM_FLAGS, problem_from_values
from rockgen.frontends.problem import Problem
from rockgen.frontends.problem_fields import FLAGS, TYPES
from rockgen.passes.planning.key import key_flags, spell, tuning_key
from rockgen.sheets import is_comment, numbered_lines, plain_cell, split_cells

_VECTOR_FLAGS = (*PROBLEM_FLAGS, Flag("perf_priority", "", integer), Flag("supportsSplitK", ""))
_PERF_CONFIG = re.compile(r"(rock|attn|v[0-9]+):")
_COMMENT = re.compile(r"(?<=[\s;,])#(?!NAME\?)")


def stated_key(problem: Problem) -> str:
    """The key that is printed and written. As in rocMLIR's, a static one has even the switches that change nothing."""
    switches = {flag.name: getattr(problem, name) for name, flag in FLAGS.items() if flag.is_boolean}
    flags = key_flags(problem.spec, problem.scalars)
    return spell(flags if problem.dynamic else {name: switches.get(name, value) for name, value in flags.items()})


@lru_cache(maxsize=1024)
def parse_key(text: str) -> str:
    """The key of a test vector, whose flags may come in any order, under an old name, or not at all where off."""
    problem = keyed_problem(text)
    return tuning_key(problem.spec, problem.scalars)


def keyed_problem(key: str, variant: str = "fixed-split") -> Problem:
    """With a full cache, where the variant has lengths."""
    values = _values(key)
    values.pop("last_valid_kv_index", None)
    if values.get("sliding_window_look_back") == 0:  # Under its old name, 0 was off.
        del values["sliding_window_look_back"]
    if "fixed-split" not in variant:
        values.pop("split_kv", None)
    problem = problem_from_values(values, [])
    if "lengths" in variant:
        return replace(problem, last_valid_kv_index=[problem.seq_len_k - 1] * problem.g)
    return problem


def read_problems(text: str, name: str) -> list[Problem]:
    """Each problem once, the highest -perf_priority first. A line without -t stands for every type.

    A tuning key or a database's row counts as its problem, so a database is a list too.
    """
    priorities: dict[Problem, int] = {}
    for number, line in numbered_lines(text):
        if is_comment(line):
            continue
        try:
            values = _values(_flags(_COMMENT.split(line, maxsplit=1)[0]))
            require(not values.get("backward"), "a list holds forward passes only, so it takes no -backward")
            for dtype in [values["dtype"]] if "dtype" in values else TYPES:
                problem, priority = problem_from_values(values | {"dtype": dtype}, []), values.get("perf_priority", 0)
                priorities[problem] = max(priority, priorities.get(problem, priority))
        except RockgenError as error:
            raise RockgenError(f"{name}:{number}: {error}") from None
    if not priorities:
        raise RockgenError(f"{name}:1: the list holds no problem")
    return sorted(priorities, key=lambda problem: -priorities[problem])


def _values(flags: str) -> dict[str, Any]:
    return parse_only_flags(flags.split(), _VECTOR_FLAGS).values


def _flags(line: str) -> str:
    """A spreadsheet holds a line's flags in one cell, or a word in each."""
    line = line.strip().strip(",")
    # Between words, a comma outside quotes belongs to a list of values.
    is_bare = plain_cell(line).startswith("-") and " " in line and not re.search(r'[\t;|"]', line)
    cells = [plain_cell(line)] if is_bare else split_cells(line)
    from_flags = list(dropwhile(lambda cell: not cell.startswith("-"), cells))
    if not from_flags:
        raise RockgenError(f"expected flags such as -seq_len_q 128, got {line[:80]!r}")
    return " ".join(takewhile(lambda cell: not _PERF_CONFIG.match(cell), from_flags))
