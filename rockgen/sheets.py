"""Lines of a table as a spreadsheet may have saved them."""

from __future__ import annotations

import csv
import math
import re
from collections.abc import Iterator

from rockgen.errors import RockgenError

MAX_LINE = 2**23

_FORMULA_ERRORS = re.compile(r"#(NAME\?|ERROR!|VALUE!)|Err:5\d\d", re.IGNORECASE)
_SEPARATOR_HINT = re.compile(r'"?sep=.?"?[\t;,]*', re.IGNORECASE)
_PADDING = " \t;,|\"'\xa0\ufeff\x1a"


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Without blank rows, and without Excel's `sep=` line."""
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip(_PADDING) and not _SEPARATOR_HINT.fullmatch(line):
            yield number, line.replace("\ufeff", "")


def is_comment(line: str) -> bool:
    start = line.lstrip(_PADDING)
    return start.startswith("#") and not _FORMULA_ERRORS.match(start)


def separator_of(line: str) -> str:
    outside_quotes = re.sub(r'"[^"]*"', "", line) if '"' in line else line
    return next((mark for mark in "\t;|" if mark in outside_quotes), ",")


def split_cells(line: str, separator: str | None = None, keep_empty: bool = False) -> list[str]:
    """Empty cells at the end are dropped, unless they are to be kept."""
    if len(line) > MAX_LINE:
        raise RockgenError(f"the line has over {MAX_LINE} characters")
    separator = separator or separator_of(line)
    if line.count('"') % 2:
        raise RockgenError("a quote is not closed; is the file cut short?")
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if '"' in line else None
    except csv.Error as error:
        raise RockgenError(f"cannot split the line into cells: {error}") from None
    cells = [plain_cell(cell) for cell in cells or line.split(separator)]
    while cells and not cells[-1] and not keep_empty:
        cells.pop()
    return cells


def plain_cell(cell: str) -> str:
    """Without the marks that keep a spreadsheet from reading `-t f16` as a formula."""
    cell = cell.replace("\xa0", " ").strip().lstrip("'=").strip("\"' ")
    if cell[:1] in "#E" and _FORMULA_ERRORS.fullmatch(cell):
        raise RockgenError(f"a spreadsheet took the flags for a formula and left {cell}; import that column as text")
    return cell


def read_number(cell: str, comma_groups: bool = False) -> float | None:
    """None for text. The later of a point and a comma marks the decimals, but with `comma_groups` 1,234 is 1234."""
    if comma_groups and re.fullmatch(r"[1-9][0-9]{0,2}(,[0-9]{3})+", cell):
        return float(cell.replace(",", ""))
    digits = re.sub(r"[\s'\u2019]", "", cell)
    grouping = "." if digits.rfind(",") > digits.rfind(".") else ","
    if digits.count(",") > 1 or digits.count(".") > 1:
        grouping = max(",.", key=digits.count)
    try:
        number = float(digits.replace(grouping, "").replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def read_count(cell: str, name: str) -> int:
    """A whole number, which may have gained an exponent, zero decimals or marks between its thousands."""
    if cell.isascii() and cell.isdecimal() and len(cell) < 20:
        return int(cell)
    cell = cell.replace("\u2212", "-")
    if re.fullmatch(r"-?[0-9]([.,][0-9]{1,15})?[eE]\+?[01]?[0-9]", cell):
        return round(float(cell.replace(",", ".")))
    whole = re.fullmatch(r"([-+]?[0-9]{1,3}(?:[.,' \xa0\u202f][0-9]{3}){1,6}|[-+]?[0-9]{1,19})(?:[.,]0{1,2})?", cell)
    if whole is None:
        raise RockgenError(f"{name} must be a whole number, got {cell[:80]!r}")
    return int(re.sub(r"[^-0-9]", "", whole[1]))
