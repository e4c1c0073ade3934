"""What all commands share: some flags, their input and output streams, notes, and endings without a traceback."""

from __future__ import annotations

import logging
import os
import re
import signal
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rockgen.errors import RockgenError, require
from rockgen.files import decode_ir, read_ir, read_stream, write_atomically
from rockgen.frontends.flag_syntax import CommandLine, Flag, positive_integer
from rockgen.version import __version__

if TYPE_CHECKING:
    from rockgen.driver.source import Source


def _dims(text: str) -> dict[str, int | tuple[int, int]]:
    items = [re.fullmatch(r"(.+)=([0-9]{1,18})(?:\.\.([0-9]{1,18}))?", item) for item in text.split(",")]
    if not all(items):
        raise ValueError("a list such as batch_size=1,sequence_length=1..512")
    return {item[1]: (int(item[2]), int(item[3])) if item[3] else int(item[2]) for item in items if item}


STDIN_NAME = "<stdin>"
DIMS_FLAG = Flag("dims", "a size, or a range N..M, for named dimensions of an ONNX model", _dims, "NAME=N,...")
HELP_FLAGS = (Flag("version", "print the version"), Flag("help", "print this help", aliases=("h",)))
COMPILE_FLAGS = (
    Flag("arch", "a chip, such as gfx950, gfx1100, sm_80 or sm_90a; else the GPU's, FILE's or gfx942", str, "NAME"),
    Flag("fut", "the function to take from FILE", str, "NAME", key="function", aliases=("func-under-test",)),
    Flag("perf_config", "a tuning configuration; rocMLIR's attn:vN: strings are taken as hints", str, "CONFIG"),
    Flag("num_cu", "plan for this many compute units", positive_integer, "N"),
    Flag("num_chiplets", "plan for this many chiplets", positive_integer, "N"),
    DIMS_FLAG,
)

_log = logging.getLogger("rockgen")


class _FirstTimeOnly(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in self._seen
        self._seen.add(record.getMessage())
        return is_new


def run_command(name: str, body: Callable[[Sequence[str]], int], arguments: Sequence[str] | None) -> int:
    """Returns the exit status. While `body` runs, the package's log goes to stderr as notes."""
    notes = logging.StreamHandler(sys.stderr)
    notes.setFormatter(logging.Formatter(f"{name}: note: %(message)s"))
    notes.addFilter(_FirstTimeOnly())
    level = _log.level
    _log.addHandler(notes)
    _log.setLevel(logging.INFO)
    try:
        return body(sys.argv[1:] if arguments is None else arguments)
    except RockgenError as error:
        print(f"{name}: error: {error}", file=sys.stderr)
    except MemoryError:
        print(f"{name}: error: out of memory", file=sys.stderr)
    except BrokenPipeError:
        return 128 + 13  # What a shell reports for SIGPIPE, a name that Windows lacks.
    except OSError as error:
        where = f": {error.filename}" if error.filename else ""
        print(f"{name}: error: {error.strerror or error}{where}", file=sys.stderr)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        _log.removeHandler(notes)
        _log.setLevel(level)
    return 1


def print_help_or_version(name: str, values: Mapping[str, object], help_text: Callable[[], str]) -> bool:
    """Whether the flags asked for either."""
    if is_asked := bool(values.get("help") or values.get("version")):
        write_output(help_text() if values.get("help") else f"{name} {__version__}\n")
    return is_asked


def note(message: str) -> None:
    _log.info("%s", message)


def compile_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """The options of rockgen.compile. rocMLIR's scripts pass an empty -perf_config to mean none."""
    return {flag.key: values.get(flag.key) or None for flag in COMPILE_FLAGS if flag is not DIMS_FLAG}


def input_file(line: CommandLine, problem_flags: Iterable[Flag]) -> str | None:
    """The one file that was named, if any. It takes the place of these flags."""
    if not line.positional:
        require(
            DIMS_FLAG.key not in line.values, "-dims fixes the named dimensions of an ONNX model, but no file is given"
        )
        return None
    name, *others = line.positional
    if others:
        raise RockgenError(f"takes one input file, got {name!r} and {others[0]!r}")
    for flag in problem_flags:
        if flag.key in line.values and flag.key != "operation":
            raise RockgenError(f"-{flag.name} describes a problem, so it cannot go with the input file {name!r}")
    return name


def read_input(name: str, values: Mapping[str, Any]) -> Source:
    """A file, or stdin for `-`, with the -dims among the flags' `values`."""
    from rockgen.driver.source import file_source, read_source

    label, path = (STDIN_NAME, None) if name == "-" else (name, Path(name))
    return read_source(file_source(_content(name), label, path), values.get(DIMS_FLAG.key))


def _content(name: str) -> str | bytes:
    if name != "-":
        return read_ir(name)
    if sys.stdin is None:
        raise RockgenError("cannot read stdin: it is closed")
    try:
        return decode_ir(read_stream(sys.stdin.buffer, STDIN_NAME), STDIN_NAME)
    except OSError as error:
        raise RockgenError(f"cannot read stdin: {error.strerror}") from None


def is_terminal(destination: str) -> bool:
    return destination == "-" and sys.stdout is not None and sys.stdout.isatty()


def write_output(content: str | bytes, destination: str = "-") -> None:
    """Writes to a file, whole or not at all, or to stdout for `-`."""
    if destination != "-":
        write_atomically(destination, content)
        return
    if sys.stdout is None:
        raise RockgenError("cannot write to stdout: it is closed")
    try:
        sys.stdout.buffer.write(content.encode() if isinstance(content, str) else content)
        sys.stdout.buffer.flush()
    except OSError as error:
        # Python flushes stdout again as it exits, and would complain.
        with suppress(OSError, ValueError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise
        raise RockgenError(f"cannot write to stdout: {error.strerror}") from None
