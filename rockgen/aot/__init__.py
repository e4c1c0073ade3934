"""Writes a program as C: a header, and a source that holds its kernels and launches them with no Python."""

from __future__ import annotations

from pathlib import Path

from rockgen.aot.c_header import header_text
from rockgen.aot.c_source import source_text
from rockgen.aot.interface import Interface, check_name
from rockgen.frontends.call import Call
from rockgen.program import Program

__all__ = ["CMAKE_DIRECTORY", "c_files", "check_name"]

CMAKE_DIRECTORY = Path(__file__).parent.parent / "cmake"


def c_files(program: Program, name: str, call: Call | None = None) -> dict[str, str]:
    """The texts of NAME.c and NAME.h, by file name. `call` gives a dynamic program its usual sizes."""
    interface = Interface(program.plan, name, call)
    return {f"{name}.c": source_text(interface), f"{name}.h": header_text(interface)}
