"""The rockgen command. MLIR and NumPy are imported only once the flags are known to be right."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rockgen.errors import RockgenError
from rockgen.frontends.flag_syntax import CommandLine, parse
from rockgen.frontends.flags import DYNAMIC_FLAGS, STATIC_FLAGS, problem_from_values
from rockgen.frontends.problem import Problem
from rockgen.passes import targets
from rockgen.tools.console import (
    STDIN_NAME,
    is_terminal,
    note,
    print_help_or_version,
    read_input,
    run_command,
    write_output,
)
from rockgen.tools.rockgen_flags import ALL_FLAGS, COMPILE_FLAGS, IGNORED_FLAGS, RUN_FLAGS, help_text

if TYPE_CHECKING:
    from rockgen.driver import Source

# Problem flags that make sense beside a file: the last two give run-time data.
_ALLOWED_WITH_FILE = ("operation", "last_valid_kv_index", "prefix_offset")
_STATIC_ONLY = {
    "tosa": "--emit=tosa needs a TOSA graph, but a dynamic kernel starts at --emit=rock",
    "tiles": "--emit=tiles draws a static kernel",
    "tuning-key": "--emit-tuning-key names a static kernel",
    "tuning-space": "--emit-tuning-space lists the choices for a static kernel",
}


@dataclass(frozen=True)
class _Output:
    stage: str
    destination: str


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command("rockgen", _run, arguments)


def _run(arguments: Sequence[str]) -> int:
    line = parse(arguments, ALL_FLAGS)
    values = line.values
    if print_help_or_version("rockgen", values, help_text):
        return 0
    if not arguments:
        raise RockgenError("Value for: seq_len_q not specified; give the sizes or a file (--help says how)")
    runs = any(values.get(flag.key) for flag in RUN_FLAGS)
    options, output = _compile_options(values), _output(values, runs)
    takes_data = runs or values.get("emit") == "tiles"
    source = _file_source(line, takes_data) if line.positional else problem_from_values(values, line.notes)
    if isinstance(source, Problem) and source.dynamic and output is not None and output.stage in _STATIC_ONLY:
        raise RockgenError(f"{_STATIC_ONLY[output.stage]}, so it cannot go with the serving flags")
    ignored = [f"-{flag.name} has no effect in rockgen" for flag in IGNORED_FLAGS if flag.key in values]
    for message in line.notes + ignored:
        note(message)

    if line.positional and options["arch"] is None:
        _note_overridden_arch(source)
    if runs:
        from rockgen.tools.rockgen_run import run

        if not run(source, options, values):
            return 1
    if output is not None:
        content = _emit(source, output.stage, options, values)
        if output.stage == "binary" and output.destination.lower().endswith(".hsaco") and content[:4] != b"\x7fELF":
            note(f"{output.destination} holds PTX, as the target is NVIDIA's")
        write_output(content, output.destination)
    return 0


def _compile_options(values: Mapping[str, Any]) -> dict[str, Any]:
    # rocMLIR's scripts pass an empty -perf_config to mean none.
    options = {flag.key: values.get(flag.key) or None for flag in COMPILE_FLAGS}
    if "arch" in values:
        try:
            targets.lookup(values["arch"])
        except targets.UnknownTarget as error:
            raise RockgenError(str(error)) from None
    return options


def _note_overridden_arch(source: Any) -> None:
    from rockgen.driver.options import resolve

    if (found := resolve(None, None, None, None, None).arch) is None:
        return
    with suppress(ImportError):  # A cached program runs without MLIR.
        from rockgen.driver.pipeline import other_chips

        for named in other_chips(source, found):
            note(f"{source.name} names {named}, but the target is this machine's {found}; -arch chooses another")


def _output(values: Mapping[str, Any], runs: bool) -> _Output | None:
    """A run writes IR only on request."""
    asked = [name for name in ("emit", "emit-tuning-key", "emit-tuning-space") if values.get(name.replace("-", "_"))]
    if len(asked) > 1:
        raise RockgenError(f"--{asked[0]} and --{asked[1]} cannot go together")
    if runs and not asked and "o" not in values:
        return None
    destination = values.get("o", "-")
    if not destination:
        raise RockgenError("-o needs a file name")
    if asked and asked != ["emit"]:
        return _Output(asked[0].removeprefix("emit-"), destination)
    stage = values.get("emit", "binary" if destination.lower().endswith(".hsaco") else "rock")
    if stage in ("binary", "program"):
        if is_terminal(destination):
            raise RockgenError(f"--emit={stage} is not written to a terminal; use -o FILE")
        if runs and destination == "-":
            raise RockgenError(f"--emit={stage} cannot share stdout with a run; use -o FILE")
    return _Output(stage, destination)


def _file_source(line: CommandLine, takes_data: bool) -> Source:
    name, *others = line.positional
    if others:
        raise RockgenError(f"takes one input file, got {name!r} and {others[0]!r}")
    for flag in (flag for flag in (*STATIC_FLAGS, *DYNAMIC_FLAGS) if flag.key in line.values):
        if flag.key not in _ALLOWED_WITH_FILE:
            raise RockgenError(f"-{flag.name} describes a problem, so it cannot go with the input file {name!r}")
        if flag.key != "operation" and not takes_data:
            line.notes.append(f"-{flag.name} is run-time data: beside a file it matters only with -pv or -ph")
    destination = Path(line.values.get("o", ""))
    content = read_input(name)
    if name != "-" and destination.is_file() and destination.samefile(name):
        raise RockgenError(f"-o would overwrite the input file {name!r}")

    from rockgen.driver import Source

    return Source(content, STDIN_NAME if name == "-" else name)


def _emit(source: Problem | Source, stage: str, options: Mapping[str, Any], values: Mapping[str, Any]) -> str | bytes:
    if stage in ("tuning-key", "tuning-space", "tiles"):
        from rockgen.tools import rockgen_tuning

        return rockgen_tuning.emit(source, stage, options, values)
    from rockgen import driver
    from rockgen.program import saved

    if stage == "program":
        return saved.encode(driver.compile(source, **options).plan)
    content = driver.emit(source, stage, **options)
    return content.rstrip("\n") + "\n" if isinstance(content, str) else content
