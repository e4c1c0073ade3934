"""Problem lists in rocMLIR's format: one string of flags a line. Imports neither MLIR nor NumPy."""

from __future__ import annotations

import re
from itertools import dropwhile, takewhile

from rockgen.errors import RockgenError
from rockgen.frontends.flags import problem_from_values
from rockgen.frontends.problem import TYPES, Problem
from rockgen.tuning.keys import parse_vector
from rockgen.tuning.sheets import is_comment, numbered_lines, plain_cell, split_cells

_PERF_CONFIG = re.compile(r"(rock|attn|v[0-9]+):")
_COMMENT = re.compile(r"(?<=[\s;,])#(?!NAME\?)")


def read_problems(text: str, name: str) -> list[Problem]:
    """Each problem once, the highest -perf_priority first. A line without -t stands for every type.

    A tuning key or a database's row counts as its problem, so a database is a list too.
    """
    priorities: dict[Problem, int] = {}
    for number, line in numbered_lines(text):
        if is_comment(line):
            continue
        try:
            flags = _flags(_COMMENT.split(line, maxsplit=1)[0])
            values = parse_vector(flags).values
            for dtype in [values["dtype"]] if "dtype" in values else TYPES:
                problem, priority = problem_from_values(values | {"dtype": dtype}, []), values.get("perf_priority", 0)
                priorities[problem] = max(priority, priorities.get(problem, priority))
        except RockgenError as error:
            raise RockgenError(f"{name}:{number}: {error}") from None
    if not priorities:
        raise RockgenError(f"{name}:1: the list holds no problem")
    return sorted(priorities, key=lambda problem: -priorities[problem])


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
