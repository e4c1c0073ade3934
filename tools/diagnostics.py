"""Collects MLIR's diagnostics and prints them as compilers do."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch_mlir import ir

from rockgen.passes.diagnostics import NOT_TAKEN

# What MLIR calls a source that it was given as a string.
_STRING_SOURCE = "-"
_LONGEST_QUOTED_LINE = 400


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
        for item in (diagnostic, *diagnostic.notes):
            if not item.message.startswith("see current operation"):
                found.append(Diagnostic(item.severity.name.lower(), item.message, *_position(item.location)))
        return True

    context.emit_error_diagnostics = True
    with context.attach_diagnostic_handler(record):
        yield found


def remarks_on_masks(module: ir.Operation) -> list[Diagnostic]:
    """Why each mask stayed explicit, and each softmax on the host.

    A pass written in Python can emit only errors, so the ops carry the reasons.
    """
    remarks: list[Diagnostic] = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name == "rock.attention":
            remarks.extend(Diagnostic("remark", reason, *_position(op.location)) for reason in op.opview.unfolded)
        elif NOT_TAKEN in op.attributes:
            remarks.append(Diagnostic("remark", op.attributes[NOT_TAKEN].value, *_position(op.location)))
        return ir.WalkResult.ADVANCE

    module.walk(visit)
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
