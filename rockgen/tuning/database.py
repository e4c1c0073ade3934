"""A tuning database on disk: where it is, which rows match, and adding one. Imports neither MLIR nor NumPy."""

from __future__ import annotations

import fcntl
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path

from rockgen.errors import MachineError, RockgenError
from rockgen.files import NO_HOME, read_text, write_atomically
from rockgen.passes.planning.key import TuningKey, Variant
from rockgen.passes.targets import UnknownTarget, lookup
from rockgen.tuning.keys import Chip, parse_key
from rockgen.tuning.rows import HEADER, VERSION_LINE, Line, Row, format_row, read_lines

VARIABLE = "ROCKGEN_TUNING_DB"
SHIPPED = str(Path(__file__).with_name("shipped.tsv"))

_KEY_COUNT = re.compile(r"seq[_-]len[_-]k[\s=]+\+?0*([0-9]{1,18})")
_log = logging.getLogger("rockgen")


def user_path() -> str:
    moved = os.environ.get(VARIABLE)
    try:
        return os.path.expanduser(moved) if moved else _default_path()  # noqa: PTH111 (a Path costs more than a lookup)
    except RuntimeError:
        return str(NO_HOME / "tuning.tsv")


@cache
def _default_path() -> str:
    try:
        import platformdirs
    except ImportError:
        return str(Path("~/.local/share/rockgen/tuning.tsv").expanduser())
    return str(platformdirs.user_data_path("rockgen") / "tuning.tsv")


class Database:
    """Rows of other operations and of chips that we lack are kept, and match nothing."""

    def __init__(self, text: str, name: str) -> None:
        self.name, self.lines = name, read_lines(text, name)
        # Parsing every test vector would take far longer than a cache hit, so only likely rows are parsed.
        self._unparsed: dict[tuple[str, int], list[Line]] = defaultdict(list)
        self._parsed: dict[tuple[str, TuningKey], list[Line]] = defaultdict(list)
        self.arches: set[str] = set()
        for line in self.lines:
            if line.row and "seq" in line.row.vector and (arch := _known_arch(line.row.arch)):
                keys = _KEY_COUNT.search(line.row.vector)
                self._unparsed[arch, int(keys[1]) if keys else 0].append(line)
                self.arches.add(arch)
        for arch in self.arches:
            self._parse(arch, 0)

    @classmethod
    def read(cls, path: str) -> Database:
        """An error names the first line that is no row. A file that does not exist is empty."""
        database = cls(read_text(path) if Path(path).exists() else "", path)
        if faults := database.faults:
            raise RockgenError(faults[0])
        return database

    @property
    def faults(self) -> list[str]:
        return [line.fault for line in self.lines if line.fault]

    def matching(self, chip: Chip, key: TuningKey) -> list[tuple[Line, Row]]:
        """In the file's order."""
        self._parse(chip.arch, key.seq_len_k)
        if not self._parsed:
            return []
        return [
            (line, row)
            for line in self._parsed.get((chip.arch, key.canonical()), ())
            if (row := line.row)
            and row.compute_units in (None, chip.compute_units)
            and row.chiplets in (None, chip.chiplets)
        ]

    def _parse(self, arch: str, keys: int) -> None:
        for line in self._unparsed.get((arch, keys), ()):
            assert line.row
            try:
                self._parsed[arch, parse_key(line.row.vector).canonical()].append(line)
            except RockgenError as error:
                _log.warning("%s:%d: the row is not used: %s", self.name, line.number, error)
        self._unparsed.pop((arch, keys), None)


@lru_cache(maxsize=64)
def _known_arch(text: str) -> str | None:
    try:
        return lookup(text).name
    except UnknownTarget:
        return None


def add_row(path: str, chip: Chip, key: TuningKey, variant: Variant, config: str, tflops: float | None) -> None:
    """Replaces the rows that were tuned for the same case, but never a measured one by an estimate."""
    with _locked(path):
        database = Database.read(path)
        same = [(line, row) for line, row in database.matching(chip, key) if row.variant == variant]
        if tflops is None and not all(row.is_estimate for _, row in same):
            return
        replaced = {line.number for line, _ in same}
        texts = [line.text for line in database.lines if line.number not in replaced]
        if [line.text for line in database.lines if line.is_header][-1:] != [HEADER]:
            texts.append(HEADER)
        if VERSION_LINE not in texts:
            texts.append(VERSION_LINE)
        write_atomically(path, "\n".join([*texts, format_row(chip, key, variant, config, tflops), ""]))


def require_writable(path: str) -> None:
    """Fails now, rather than when the first result is to be kept."""
    Database.read(path)
    with _locked(path):
        if not os.access(Path(path).resolve().parent, os.W_OK):
            raise RockgenError(f"cannot write {path}: its directory is read-only")


@contextmanager
def _locked(path: str) -> Iterator[None]:
    """A writer replaces the file, so one that has waited for the lock may hold that of a file that is gone."""
    file = Path(path)
    try:
        with suppress(FileExistsError):
            file.parent.mkdir(parents=True, exist_ok=True)
        while True:
            with file.open("ab") as opened:
                fcntl.flock(opened, fcntl.LOCK_EX)
                if file.exists() and os.path.samestat(os.fstat(opened.fileno()), file.stat()):
                    yield
                    return
    except OSError as error:
        raise MachineError(f"cannot write {path}: {error.strerror}") from None
