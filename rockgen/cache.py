"""The disk cache of compiled programs. Each entry is a saved program, named by the hash of all that decides it."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from rockgen.errors import MachineError, RockgenError
from rockgen.files import NO_HOME, TEMPORARY_NAME, write_atomically
from rockgen.program import saved
from rockgen.runtime.plan import Plan

MAX_BYTES = 4 << 30
_SUFFIX, _NOTE_SUFFIX = ".rockgen", ".note"
_ABANDONED_SECONDS = 3600
_IS_PRODUCT = "_ROCKGEN_CACHE_IS_PRODUCT"  # In the environment, which worker processes inherit.
# The code that decides what a program holds. Launching and checking do not, nor do the parts that only read flags
# and tuning databases: what they yield is in the key itself.
_COMPILER = (
    *(f"{package}/**/*.py" for package in ("core", "dialect", "passes", "frontends", "driver")),
    "program/resources.py",
    "program/saved.py",
    "runtime/host_function.py",
    "runtime/plan.py",
    "version.py",
)
_READERS = ("frontends/flags.py", "frontends/tuning_keys.py", "driver/database.py", "driver/lookup.py")

_log = logging.getLogger("rockgen")


def directory() -> Path:
    try:
        moved = os.environ.get("ROCKGEN_CACHE_DIR")
        return Path(moved).expanduser() if moved else _default_directory()
    except RuntimeError:
        return NO_HOME


def _default_directory() -> Path:
    try:
        import platformdirs
    except ImportError:
        return Path("~/.cache/rockgen").expanduser()
    return platformdirs.user_cache_path("rockgen")


@contextmanager
def as_product() -> Iterator[None]:
    """For a command whose only product is the cache: here and in its workers, a failed store is an error."""
    try:
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory(), buffering=0) as probe:
            probe.write(b"\0")
    except OSError as error:
        raise _unwritable(error) from None
    os.environ[_IS_PRODUCT] = "1"
    try:
        yield
    finally:
        os.environ.pop(_IS_PRODUCT, None)


def _unwritable(error: BaseException | None) -> MachineError:
    reason = getattr(error, "strerror", error)
    return MachineError(f"cannot write {directory()}: {reason}; ROCKGEN_CACHE_DIR moves it")


def compiler_files() -> list[str]:
    """Relative to the package."""
    package = Path(__file__).parent
    # An editor's lock file may be a dangling link.
    paths = (path for pattern in _COMPILER for path in package.glob(pattern) if path.is_file())
    return sorted({path.relative_to(package).as_posix() for path in paths}.difference(_READERS))


@cache
def compiler_digest() -> str:
    """A hash of the compiler's source, the same wherever it is installed."""
    digest = hashlib.sha256()
    for name in compiler_files():
        source = (Path(__file__).parent / name).read_bytes().replace(b"\r\n", b"\n")
        digest.update(f"{name} {len(source)}\n".encode() + source)
    return digest.hexdigest()


def key(content: bytes, options: dict[str, object]) -> str:
    digest = hashlib.sha256(json.dumps([compiler_digest(), options], sort_keys=True).encode())
    digest.update(content)
    return digest.hexdigest()


def fetch(name: str) -> Plan | None:
    """The entry, or None if it is missing or damaged."""
    path = directory() / (name + _SUFFIX)
    try:
        plan = saved.decode(path.read_bytes(), str(path))
    except (OSError, RockgenError):
        return None
    with suppress(OSError):
        os.utime(path)
    return plan


def store(name: str, plan: Plan) -> None:
    _write(name + _SUFFIX, saved.encode(plan))


def fetch_note(name: str) -> str | None:
    """A short text that only the compiler could work out, kept for machines that have none."""
    try:
        return (directory() / (name + _NOTE_SUFFIX)).read_text("utf-8")
    except (OSError, ValueError):
        return None


def store_note(name: str, text: str) -> None:
    _write(name + _NOTE_SUFFIX, text.encode())


def _write(name: str, data: bytes) -> None:
    """A cache that cannot be written only costs time, so it is no error unless it is the product."""
    try:
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(directory() / name, data)
    except (OSError, RockgenError) as error:
        if _IS_PRODUCT in os.environ:
            raise _unwritable(error if isinstance(error, OSError) else error.__context__) from None
        _log.info("the compiled program was not cached: %s", error)
    # Listing the directory at every store would cost more than it saves.
    if name.startswith("00"):
        trim(MAX_BYTES)


def trim(max_bytes: int) -> None:
    """Removes the entries that were used longest ago, until the rest fit, and what killed writers left behind."""
    entries = []
    for path in directory().glob("*"):
        with suppress(OSError):
            status = path.stat()
            if re.fullmatch("[0-9a-f]{64}", path.stem) and path.suffix in (_SUFFIX, _NOTE_SUFFIX):
                entries.append((status.st_mtime, status.st_size, path))
            elif TEMPORARY_NAME.fullmatch(path.name) and status.st_mtime < time.time() - _ABANDONED_SECONDS:
                path.unlink()
    for _, size, path in sorted(entries, reverse=True):
        max_bytes -= size
        if max_bytes < 0:
            with suppress(OSError):
                path.unlink()
