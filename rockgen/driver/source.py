"""The forms that a graph may come in, reduced to one. Reading a source imports no MLIR."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rockgen import files
from rockgen.core.spec import Spec
from rockgen.errors import RockgenError
from rockgen.frontends.problem import Problem


@dataclass(frozen=True)
class Source:
    content: str | bytes | Problem | Spec
    """MLIR text, MLIR bytecode, a static problem, or a dynamic spec."""
    name: str = "<input>"
    """What errors call it."""
    scalars: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The launch that a dynamic spec is to be tuned for, if it is known."""

    @property
    def spec(self) -> Spec | None:
        """None for a graph."""
        if isinstance(self.content, Problem):
            return self.content.spec
        return self.content if isinstance(self.content, Spec) else None

    @property
    def identity(self) -> bytes:
        """All that decides the compiled code."""
        if isinstance(self.content, Problem):
            return f"problem {self.content.spec.key} {self.content.arguments} {self.content.results}".encode()
        if isinstance(self.content, Spec):
            return b"spec " + self.content.key.encode()
        return b"text " + self.content.encode() if isinstance(self.content, str) else b"bytecode " + self.content


def read_source(source: Any) -> Source:
    if isinstance(source, Source):
        return source
    if isinstance(source, Problem):
        return Source(source.spec if source.dynamic else source, "<problem>", source.scalars)
    if isinstance(source, Spec):
        return Source(source, f"rockgen.{'merge_attention' if source.operation == 'merge' else source.operation}")
    if isinstance(source, os.PathLike):
        return Source(files.read_ir(source), str(source))
    if isinstance(source, str):
        if source.endswith((".mlir", ".mlirbc")) and "\n" not in source:
            raise RockgenError(f"a str is MLIR text; to compile the file, pass pathlib.Path({source!r})")
        return Source(files.plain_lines(source.encode(errors="replace").decode()))
    if isinstance(source, bytes | bytearray):
        return Source(files.decode_ir(bytes(source), Source.name))
    if hasattr(getattr(source, "operation", None), "write_bytecode"):
        # The compiler works on a copy in its own context, so the caller's module and context stay as they are.
        stream = io.BytesIO()
        source.operation.write_bytecode(stream)
        return Source(stream.getvalue(), "<module>")
    raise RockgenError(
        f"the source must be MLIR text, a Path, an ir.Module or a rockgen.Problem, got {type(source).__name__}"
    )
