"""Reads files as people save them, and writes them so that a reader, or a crash, never sees half of one."""

from __future__ import annotations

import os
import re
import stat
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from rockgen.errors import MachineError, RockgenError

TEMPORARY_NAME = re.compile(r"\.[0-9a-f]{16}\.tmp")
# Stands for the home of a user who has none, as in many containers. Nothing can be read or written below it.
NO_HOME = Path(os.devnull, "no-home-directory")
BYTECODE_MAGIC = b"ML\xefR"
ONNX_MAGIC = b"\x08"  # Protobuf's tag of a model's first field, its IR version. No text starts with a backspace.
MAX_BYTES = 2**31
_CHUNK_BYTES = 2**20
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Replaces the file at `path`, or the one that it links to. A device or a pipe is written in place."""
    data = content.encode() if isinstance(content, str) else content
    try:
        given = Path(path)
        if given.exists() and not given.is_file():
            given.write_bytes(data)
        else:
            _replace(Path(os.path.realpath(given)), data)
    except OSError as error:
        raise MachineError(f"cannot write {path}: {error.strerror or error}") from None
    except (ValueError, TypeError) as error:
        raise RockgenError(f"cannot write {path}: {error}") from None


def _replace(path: Path, data: bytes) -> None:
    temporary = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            with suppress(FileNotFoundError):
                os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return read_stream(file, str(path), os.fstat(file.fileno()).st_size)
    except RockgenError:
        raise
    except (OSError, ValueError) as error:
        raise RockgenError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def read_stream(file: BinaryIO, name: str, expected_bytes: int = 0) -> bytes:
    """A pipe or a device may never end."""
    chunks: list[bytes] = []
    size = 0
    while max(size, expected_bytes) <= MAX_BYTES:
        if not (chunk := file.read(max(expected_bytes - size, _CHUNK_BYTES))):
            return b"".join(chunks)
        chunks.append(chunk)
        size += len(chunk)
    raise RockgenError(f"{name} is larger than 2 GiB; make a graph's weights arguments of its function")


def read_text(path: str | os.PathLike[str]) -> str:
    return decode_text(read_bytes(path), str(path))


def read_ir(path: str | os.PathLike[str]) -> str | bytes:
    """The text of an MLIR file, or its bytes if it is bytecode or ONNX."""
    return decode_ir(read_bytes(path), str(path))


def decode_ir(data: bytes, name: str) -> str | bytes:
    return data if data.startswith((BYTECODE_MAGIC, ONNX_MAGIC)) else decode_text(data, name)


def decode_text(data: bytes, name: str) -> str:
    """`name` says in an error where the bytes came from."""
    from charset_normalizer import from_bytes

    # IR is no prose: by the default threshold its punctuation could count as noise.
    found = from_bytes(data, cp_isolation=_ENCODINGS, threshold=1.0, preemptive_behaviour=False).best()
    if found is None or "\0" in str(found):
        raise RockgenError(f"{name} is not UTF-8 or UTF-16 text")
    return plain_lines(str(found))


def plain_lines(text: str) -> str:
    """With no BOM, and a line feed at the end of each line."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
