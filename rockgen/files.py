"""Writing files so that a reader, or a crash, never sees half of one."""

from __future__ import annotations

import os
import re
import stat
from contextlib import suppress
from pathlib import Path

from rockgen.errors import MachineError, RockgenError

TEMPORARY_NAME = re.compile(r"\.[0-9a-f]{16}\.tmp")
# Stands for the home of a user who has none, as in many containers. Nothing can be read or written below it.
NO_HOME = Path(os.devnull, "no-home-directory")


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
