"""A tuning database: rocMLIR's tab-separated columns, and one of ours. Imports neither MLIR nor NumPy."""

from __future__ import annotations

import fcntl
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from rockgen.errors import MachineError, RockgenError
from rockgen.files import NO_HOME, read_text, write_atomically
from rockgen.frontends.tuning_keys import parse_key
from rockgen.passes.targets import DEFAULT_TARGET, TARGETS, UnknownTarget, lookup
from rockgen.sheets import is_comment, numbered_lines, read_count, read_number, split_cells

VARIABLE = "ROCKGEN_TUNING_DB"
FORMAT = 1
COLUMNS = ("arch", "numCUs", "numChiplets", "testVector", "perfConfig", "TFlops", "tunedFor")
HEADER = "# " + "\t".join(COLUMNS)
VERSION_LINE = f"# rockgen tuning database, format {FORMAT}"
ESTIMATE = "estimate"
SPLIT_CHOICES = re.compile(r"\b(splits|balanced)\s*=[^,]*,?")  # In a perfConfig.

_VERSION = re.compile(r"rockgen tuning database\W+format\W*([0-9]{1,9})")
_FLAGS = re.compile(r"(^|\s)--?[A-Za-z]")
_NOT_MEASURED = ("", "nan", "n/a", "#n/a", "na", "none", "null", "-", "inf", "-inf")
_NAMES = {name.lower(): name for name in COLUMNS} | {"numcu": "numCUs"}
_VARIANT = re.compile(r"(auto|fixed)-split(\+lengths)?(\+extras)?")
_KEY_COUNT = re.compile(r"seq[_-]len[_-]k[\s=]+\+?0*([0-9]{1,18})")
_log = logging.getLogger("rockgen")


class Chip(NamedTuple):
    arch: str
    compute_units: int
    chiplets: int

    @classmethod
    def named(cls, arch: str | None, num_cu: int | None = None, num_chiplets: int | None = None) -> Chip:
        """`arch` is a target's own name. What is not given is that of the usual card."""
        target = TARGETS[arch] if arch else DEFAULT_TARGET
        return cls(target.name, num_cu or target.compute_units, num_chiplets or target.chiplets)


class Row(NamedTuple):
    """The test vector stays text until a lookup needs it. None is a cell that an older format lacks."""

    arch: str
    compute_units: int | None
    chiplets: int | None
    vector: str
    config: str
    tflops: float | None
    is_estimate: bool
    variant: str | None


@dataclass(slots=True)
class Line:
    """A row, a header, a comment, or a fault. `text` is what a writer puts back."""

    number: int
    text: str
    row: Row | None = None
    is_header: bool = False
    fault: str | None = None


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
        self.name, self.lines = name, _read_lines(text, name)
        # Parsing every test vector would take far longer than a cache hit, so only likely rows are parsed.
        self._unparsed: dict[tuple[str, int], list[Line]] = defaultdict(list)
        self._parsed: dict[tuple[str, str], list[Line]] = defaultdict(list)
        self.arches: set[str] = set()
        for line in self.lines:
            if line.row and "seq" in line.row.vector and (arch := _known_arch(line.row.arch)):
                self._unparsed[arch, _key_count(line.row.vector)].append(line)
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

    def matching(self, chip: Chip, key: str) -> list[tuple[Line, Row]]:
        """In the file's order. `key` is spelt as `tuning_key` spells it."""
        self._parse(chip.arch, _key_count(key))
        return [
            (line, row)
            for line in self._parsed.get((chip.arch, key), ())
            if (row := line.row)
            and row.compute_units in (None, chip.compute_units)
            and row.chiplets in (None, chip.chiplets)
        ]

    def _parse(self, arch: str, keys: int) -> None:
        for line in self._unparsed.get((arch, keys), ()):
            assert line.row
            try:
                self._parsed[arch, parse_key(line.row.vector)].append(line)
            except RockgenError as error:
                _log.warning("%s:%d: the row is not used: %s", self.name, line.number, error)
        self._unparsed.pop((arch, keys), None)


def _key_count(vector: str) -> int:
    """0 where the text does not show it. A key counts whole pages."""
    found = _KEY_COUNT.search(vector)
    return int(found[1]) if found and "page" not in vector else 0


@lru_cache(maxsize=64)
def _known_arch(text: str) -> str | None:
    try:
        return lookup(text).name
    except UnknownTarget:
        return None


def add_row(path: str, chip: Chip, key: str, variant: str, config: str, tflops: float | None) -> None:
    """Replaces the rows that were tuned for the same case, but never a measured one by an estimate."""
    cells = *chip, key, config, ESTIMATE if tflops is None else f"{tflops:.6g}", variant
    with _locked(path):
        database = Database.read(path)
        same = [(line, row) for line, row in database.matching(chip, parse_key(key)) if row.variant == variant]
        if tflops is None and not all(row.is_estimate for _, row in same):
            return
        replaced = {line.number for line, _ in same}
        texts = [line.text for line in database.lines if line.number not in replaced]
        if [line.text for line in database.lines if line.is_header][-1:] != [HEADER]:
            texts.append(HEADER)
        if VERSION_LINE not in texts:
            texts.append(VERSION_LINE)
        write_atomically(path, "\n".join([*texts, "\t".join(map(str, cells)), ""]))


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


def _read_lines(text: str, name: str) -> list[Line]:
    """Raises only for a later format. A header holds for the rows below it, and a title may stand above the first."""
    if (version := _VERSION.search(text)) and int(version[1]) > FORMAT:
        number = text.count("\n", 0, version.start()) + 1
        raise RockgenError(f"{name}:{number}: this database has format {version[1]}, which needs a later rockgen")
    lines = list(_lines(text))
    first_header = next((index for index, line in enumerate(lines) if line.is_header), 0)
    for line in lines[:first_header]:
        if line.fault and not _FLAGS.search(line.text):
            line.text, line.fault = f"# {line.text}", None
    for line in lines:
        line.fault = line.fault and f"{name}:{line.number}: {line.fault}"
    return lines


def _lines(text: str) -> Iterator[Line]:
    columns: list[str] = []
    unended = 0 if text.endswith("\n") else text.count("\n") + 1
    for number, line in numbered_lines(text):
        try:
            if header := _header(line):
                columns = header
                yield Line(number, "# " + "\t".join(header), is_header=True)
            elif is_comment(line):
                yield Line(number, line.strip("\t;,\"' "))
            else:
                cells = split_cells(line)
                yield Line(number, "\t".join(cells), _row(cells, columns, may_be_cut=number == unended))
        except RockgenError as error:
            yield Line(number, line, fault=str(error))


def _header(line: str) -> list[str] | None:
    if "vector" not in line.lower() or line.count('"') % 2:
        return None
    cells = [cell.lstrip("# ") for cell in split_cells(line)]
    # Some versions of rocMLIR write "perfConfig (exhaustive)".
    names = [_NAMES.get(re.sub(r"\(.*|[\s_-]", "", cell.lower()), cell) for cell in cells]
    return names if {"arch", "testVector", "perfConfig"} <= set(names) else None


def _row(cells: list[str], columns: list[str], may_be_cut: bool) -> Row:
    place = next((index for index, cell in enumerate(cells) if _FLAGS.search(cell)), None)
    if place is None or columns[place : place + 1] != ["testVector"]:
        if place not in (1, 2, 3):
            raise RockgenError(f"a row of a tuning database has the columns {', '.join(COLUMNS[:6])}")
        names = [*COLUMNS[:place], *COLUMNS[3:]]
    else:
        names = columns
    named = dict(zip(names, cells, strict=False))
    if not named.get("perfConfig") or not named.get("arch"):
        raise RockgenError("the row lacks its arch or its perfConfig; is the file cut short?")
    variant = cell if _VARIANT.fullmatch(cell := named.get("tunedFor", "").lower()) else None
    if may_be_cut and (("TFlops" in columns and "TFlops" not in named) or ("tunedFor" in columns and not variant)):
        raise RockgenError("the file ends in the middle of this row; if the row is whole, end its line")
    speed = named.get("TFlops", "").lower()
    tflops = read_number(speed)
    if tflops is None and speed not in (ESTIMATE, *_NOT_MEASURED):
        raise RockgenError(f"TFlops must be a number or {ESTIMATE!r}, got {speed[:80]!r}")
    units, chiplets = (read_count(named[name], name) if named.get(name) else None for name in COLUMNS[1:3])
    vector, config = named["testVector"], named["perfConfig"]
    return Row(named["arch"], units, chiplets, vector, config, tflops, speed == ESTIMATE, variant)
