"""The forms that a graph may come in, reduced to one. Reading a source imports no MLIR."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rockgen import files
from rockgen.core.spec import Spec
from rockgen.errors import RockgenError
from rockgen.frontends.onnx.model_file import Dims, ModelFile
from rockgen.frontends.problem import Problem


@dataclass(frozen=True)
class Source:
    content: str | bytes | ModelFile | Problem | Spec
    """MLIR text, MLIR bytecode, an ONNX model, a static problem, or a dynamic spec."""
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
        if isinstance(self.content, ModelFile):
            return b"onnx " + self.content.identity
        return b"text " + self.content.encode() if isinstance(self.content, str) else b"bytecode " + self.content


def file_source(content: str | bytes, name: str, path: Path | None = None) -> Source:
    """Of what `files.decode_ir` gives. A model's external weights lie beside its `path`."""
    if isinstance(content, bytes) and content.startswith(files.ONNX_MAGIC):
        return Source(ModelFile(content, name, path), name)
    return Source(content, name)


def read_source(source: Any, dims: Dims | None = None) -> Source:
    """`dims` fixes named dimensions of an ONNX model."""
    if dims is not None:
        source = read_source(source)
        if not isinstance(source.content, ModelFile):
            raise RockgenError(f"dims fixes the named dimensions of an ONNX model, which {source.name} is not")
        return replace(source, content=replace(source.content, dims=dims))
    if isinstance(source, Source):
        return source
    if isinstance(source, Problem):
        return Source(source.call.spec if source.dynamic else source, "<problem>", source.scalars)
    if isinstance(source, Spec):
        return Source(source, f"rockgen.{'merge_attention' if source.operation == 'merge' else source.operation}")
    if isinstance(source, os.PathLike):
        return file_source(files.read_ir(source), str(source), Path(source))
    if isinstance(source, str):
        if source.endswith((".mlir", ".mlirbc", ".onnx")) and "\n" not in source:
            raise RockgenError(f"a str is MLIR text; to compile the file, pass pathlib.Path({source!r})")
        return Source(files.plain_lines(source.encode(errors="replace").decode()))
    if isinstance(source, bytes | bytearray):
        return file_source(files.decode_ir(bytes(source), Source.name), Source.name)
    if type(source).__name__ == "ModelProto":
        return Source(ModelFile(source.SerializeToString(), "<model>"), "<model>")
    if hasattr(getattr(source, "operation", None), "write_bytecode"):
        # The compiler works on a copy in its own context, so the caller's module and context stay as they are.
        stream = io.BytesIO()
        source.operation.write_bytecode(stream)
        return Source(stream.getvalue(), "<module>")
    raise RockgenError(
        f"the source must be MLIR text, a Path, an ir.Module or a rockgen.Problem, got {type(source).__name__}"
    )
