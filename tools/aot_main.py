"""The rockgen-aot command: writes a program as a C header and source."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rockgen import aot, driver
from rockgen.errors import RockgenError
from rockgen.frontends.call import Call
from rockgen.frontends.flag_syntax import CommandLine, Flag, describe, parse
from rockgen.frontends.flags import PROBLEM_FLAGS, problem_from_values
from rockgen.passes.targets import lookup
from rockgen.program import Program, load, saved
from rockgen.tools.console import (
    COMPILE_FLAGS,
    HELP_FLAGS,
    compile_options,
    input_file,
    note,
    print_help_or_version,
    read_input,
    run_command,
    write_output,
)

_USAGE = """usage: rockgen-aot [FILE | -] [flags] -arch NAME -name NAME [-o DIRECTORY]

Writes NAME.h and NAME.c, which hold a program's kernels and launch them through HIP or the CUDA driver.
The program comes from flags, from MLIR, or from a saved program. CMake's rockgen_add_program() runs this command.

  rockgen-aot -p -causal -arch sm_90a -name prefill -o generated
"""
_OUTPUT_FLAGS = (
    Flag("name", "a C identifier, for the files and all that they declare", str, "NAME"),
    Flag("o", "the directory to write to; by default the current one", str, "DIRECTORY"),
    Flag("cmake-dir", "print the directory of the CMake package, for -Drockgen_DIR"),
    *HELP_FLAGS,
)


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command("rockgen-aot", _run, arguments)


def _run(arguments: Sequence[str]) -> int:
    line = parse(arguments, (*_OUTPUT_FLAGS, *COMPILE_FLAGS, *PROBLEM_FLAGS))
    values = line.values
    sections = {"Output": _OUTPUT_FLAGS, "Compiling": COMPILE_FLAGS, "The problem": PROBLEM_FLAGS}
    if print_help_or_version("rockgen-aot", values, lambda: _USAGE + describe(sections)):
        return 0
    if values.get("cmake_dir"):
        write_output(f"{aot.CMAKE_DIRECTORY}\n")
        return 0
    if "name" not in values:
        raise RockgenError("-name is required: it names the files and their functions")
    aot.check_name(values["name"])
    program, call = _program(line)
    files = aot.c_files(program, values["name"], call)
    for message in line.notes:
        note(message)
    directory = Path(values.get("o", "."))
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise RockgenError(f"cannot make the directory {directory}: {getattr(error, 'strerror', error)}") from None
    for name, text in files.items():
        write_output(text, str(directory / name))
    return 0


def _program(line: CommandLine) -> tuple[Program, Call | None]:
    """Serving flags give a dynamic kernel, and a call with its usual sizes."""
    options, name = compile_options(line.values), input_file(line, PROBLEM_FLAGS)
    if name is not None and _is_saved_program(Path(name)):
        return _saved_program(name, options), None
    if options["arch"] is None:
        raise RockgenError("-arch is required, so that a build does not depend on the GPU of the machine that runs it")
    if name is not None:
        return driver.compile(read_input(name, line.values), **options), None
    problem = problem_from_values(line.values, line.notes)
    return driver.compile(problem, **options), problem.call if problem.dynamic else None


def _is_saved_program(path: Path) -> bool:
    """A pipe is left unread."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(len(saved.MAGIC)) == saved.MAGIC
    except (OSError, ValueError):
        return False


def _saved_program(name: str, options: dict[str, Any]) -> Program:
    program = load(name)
    if options["arch"] and (arch := lookup(options["arch"]).name) != program.arch:
        raise RockgenError(f"{name} was compiled for {program.arch}, not for {arch}")
    for flag in (flag for flag in COMPILE_FLAGS if flag.key != "arch" and options.get(flag.key)):
        raise RockgenError(f"{name} is already compiled, so -{flag.name} cannot apply to it")
    return program


if __name__ == "__main__":
    sys.exit(main())
