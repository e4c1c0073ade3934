"""Collects MLIR's diagnostics, prints them as compilers do, and matches them with `expected-error` comments."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from torch_mlir import ir

from rockgen.dialect.operations import NOT_TAKEN, all_ops
from rockgen.errors import RockgenError

# What MLIR calls a source that it was given as a string.
_STRING_SOURCE = "-"
_LONGEST_QUOTED_LINE = 400
_COMMENT = re.compile(
    r"expected-(?P<severity>error|warning|remark|note)(?P<regex>-re)? *"
    r"(?:@(?P<where>[-+][0-9]{1,9}|above|below|unknown))? *\{\{(?P<text>.*)\}\}\s*$"
)


@dataclass(frozen=True)
class Diagnostic:
    """`file` is None for the input itself, and `line` is 0 where there is no position."""

    severity: str
    message: str
    line: int = 0
    column: int = 0
    file: str | None = None


@contextmanager
def capture(context: ir.Context) -> Iterator[list[Diagnostic]]:
    """The list grows by every diagnostic, each followed by its notes."""
    found: list[Diagnostic] = []

    def record(diagnostic: ir.Diagnostic) -> bool:
        found.extend(with_notes(diagnostic))
        return True

    context.emit_error_diagnostics = True
    with context.attach_diagnostic_handler(record):
        yield found


def with_notes(diagnostic: ir.Diagnostic | ir.DiagnosticInfo) -> Iterator[Diagnostic]:
    for item in (diagnostic, *diagnostic.notes):
        if not item.message.startswith(("see current operation", "in bytecode version")):
            yield Diagnostic(item.severity.name.lower(), item.message, *_position(item.location))


def remarks_on_masks(module: ir.Operation) -> list[Diagnostic]:
    """Why each mask stayed explicit, and each softmax unfolded.

    A pass written in Python can emit only errors, so the ops carry the reasons.
    """
    remarks: list[Diagnostic] = []
    for op in all_ops(module):
        if op.name == "rock.attention":
            remarks.extend(Diagnostic("remark", reason, *_position(op.location)) for reason in op.opview.unfolded)
        elif NOT_TAKEN in op.attributes:
            remarks.append(Diagnostic("remark", op.attributes[NOT_TAKEN].value, *_position(op.location)))
    return remarks


def render(diagnostic: Diagnostic, name: str, lines: Sequence[str]) -> str:
    """`name` and `lines` are the input's."""
    position = f":{diagnostic.line}:{diagnostic.column}" if diagnostic.line else ""
    text = f"{diagnostic.file or name}{position}: {diagnostic.severity}: {diagnostic.message}"
    if diagnostic.file is None and 0 < diagnostic.line <= len(lines):
        quoted = lines[diagnostic.line - 1].replace("\t", " ")
        if len(quoted) <= _LONGEST_QUOTED_LINE:
            text += f"\n{quoted}\n{'^':>{diagnostic.column}}"
    return text


def _position(location: ir.Location) -> tuple[int, int, str | None]:
    match location:
        case ir.FileLineColLoc():
            file = None if location.filename == _STRING_SOURCE else location.filename
            return location.start_line, location.start_col, file
        case ir.NameLoc():
            inner = [location.child_loc]
        case ir.CallSiteLoc():
            inner = [location.callee]
        case ir.FusedLoc():
            inner = location.locations
        case _:
            inner = []
    return next((position for position in map(_position, inner) if position[0]), (0, 0, None))


@dataclass(frozen=True)
class _Expectation:
    written: Diagnostic  # The comment's own position and text.
    line: int
    pattern: re.Pattern[str]

    def is_met_by(self, diagnostic: Diagnostic) -> bool:
        same_place = diagnostic.line == self.line and diagnostic.file is None
        same_kind = diagnostic.severity == self.written.severity
        return same_place and same_kind and self.pattern.search(diagnostic.message) is not None


def unmet_expectations(text: str, diagnostics: Sequence[Diagnostic]) -> list[Diagnostic]:
    """An error for each diagnostic that no comment expects, and for each comment that none meets."""
    expectations = list(_expectations(text.split("\n")))
    unexpected = [
        replace(diagnostic, severity="error", message=f"unexpected {diagnostic.severity}: {diagnostic.message}")
        for diagnostic in diagnostics
        if not any(expectation.is_met_by(diagnostic) for expectation in expectations)
    ]
    missing = [
        replace(comment, severity="error", message=f'expected {comment.severity} "{comment.message}" was not produced')
        for expectation in expectations
        if not any(map(expectation.is_met_by, diagnostics)) and (comment := expectation.written)
    ]
    return unexpected + missing


def _expectations(lines: Sequence[str]) -> Iterator[_Expectation]:
    comments = {number: found for number, line in enumerate(lines, 1) if (found := _COMMENT.search(line))}
    for number, found in comments.items():
        if found["where"] in ("above", "below"):
            line = number
            while line in comments:
                line += 1 if found["where"] == "below" else -1
        else:
            line = 0 if found["where"] == "unknown" else number + int(found["where"] or 0)
        written = Diagnostic(found["severity"], found["text"], number, found.start() + 1)
        yield _Expectation(written, line, _pattern(found["text"], bool(found["regex"]), number))


def _pattern(text: str, has_regex: bool, line: int) -> re.Pattern[str]:
    """With -re, the parts in inner double braces are regular expressions."""
    parts = re.split(r"\{\{(.*?)\}\}", text) if has_regex else [text]
    try:
        return re.compile("".join(f"(?:{part})" if index % 2 else re.escape(part) for index, part in enumerate(parts)))
    except re.error as error:
        raise RockgenError(f"line {line} expects a diagnostic by an invalid regular expression: {error}") from None
