"""An ONNX model as it was given: its bytes, the files of its weights, and the sizes that the user has fixed."""

from __future__ import annotations

import hashlib
import importlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

from rockgen.errors import RockgenError, require

Dims: TypeAlias = Mapping[str, int | tuple[int, int]]

_LOCATION_KEY = b"\n\x08location"  # As protobuf writes it in a tensor's external_data.


@dataclass(frozen=True, eq=False)
class ModelFile:
    data: bytes = field(repr=False)
    name: str
    path: Path | None = None
    dims: Dims = field(default_factory=dict)

    def __post_init__(self) -> None:
        require(isinstance(self.dims, Mapping), f"dims must be a dict of sizes by name, got {self.dims!r}")
        for name, size in self.dims.items():
            ends = size if isinstance(size, tuple) else (size, size)
            is_valid = len(ends) == 2 and all(type(end) is int for end in ends) and 0 <= ends[0] <= ends[1] <= 2**30
            wanted = "a size from 0 to 2^30, or the least and the greatest of such sizes"
            require(isinstance(name, str) and is_valid, f"the dimension {name!r} must be {wanted}, got {size!r}")

    def require_onnx(self) -> None:
        try:
            importlib.import_module("onnx")
        except ImportError:
            advice = "pip install 'rockgen[onnx]'"
            raise RockgenError(f"{self.name} is an ONNX model, and reading it needs the onnx extra: {advice}") from None

    def parsed(self) -> Any:
        """The ModelProto, without its external weights."""
        self.require_onnx()
        import onnx
        from google.protobuf.message import DecodeError

        try:
            model = onnx.ModelProto.FromString(self.data)
        except DecodeError:
            raise RockgenError(f"{self.name}: this ONNX model is damaged or cut short; export it again") from None
        require(model.graph.output, f"{self.name}: this ONNX model has no graph with an output; it may be cut short")
        return model

    @cached_property
    def identity(self) -> bytes:
        """All that decides the translation."""
        digest = hashlib.sha256(self.data)
        for location in sorted(set(_locations(self.parsed()))) if _LOCATION_KEY in self.data else ():
            try:
                with self.weights_file(location).open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
            except (RockgenError, OSError):  # If the weights are used, the translation reports this with their name.
                digest.update(b"unreadable")
        return digest.digest() + repr(sorted(self.dims.items())).encode()

    def weights_file(self, location: str) -> Path:
        """A model may come from anyone, so it can name no file outside its own folder.

        Hugging Face's cache links both files to another folder, so that of the model's target counts too.
        """
        if self.path is None:
            raise RockgenError(f"its data is in the file {location!r}, so the model must be given by its path")
        outside = f"its data file {location!r} is not in the model's own folder"
        require("\0" not in location and not Path(location).is_absolute() and ".." not in Path(location).parts, outside)
        target = Path(os.path.realpath(self.path.parent / location))
        is_inside = target.is_relative_to(os.path.realpath(self.path.parent))
        require(is_inside or target.parent == Path(os.path.realpath(self.path)).parent, outside)
        require(os.path.isfile(target), f"its data file {location!r} is missing from {self.path.parent}")  # noqa: PTH113
        return target


def shown(name: str | bytes) -> str:
    """A name as a message or an MLIR string can hold it. Protobuf gives bytes for one that is not UTF-8."""
    text = name if isinstance(name, str) else name.decode(errors="replace")
    return "".join(letter if " " <= letter <= "~" and letter not in '"\\' else "_" for letter in text[:200])


def external_fields(tensor: Any) -> dict[str, str]:
    return {entry.key: os.fsdecode(entry.value) for entry in tensor.external_data}


def nested_nodes(nodes: Iterable[Any]) -> Iterator[Any]:
    """With those of their branches. Protobuf limits the depth."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from nested_nodes(attribute.g.node)


def _locations(model: Any) -> Iterator[str]:
    nodes = [node for body in (model.graph, *model.functions) for node in nested_nodes(body.node)]
    attributes = [attribute for node in nodes for attribute in node.attribute]
    attributes += [attribute for function in model.functions for attribute in function.attribute_proto]
    stored = [tensor for graph in (model.graph, *(item.g for item in attributes)) for tensor in graph.initializer]
    for tensor in (*stored, *(attribute.t for attribute in attributes)):
        if location := external_fields(tensor).get("location"):
            yield location
