"""A run as one record per problem: read from CSV or JSON, paired with another run's, and written as rocMLIR's CSV."""

from __future__ import annotations

import csv
import io
import re
from collections import namedtuple
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple

from rockgen.bench.results import OURS, PEERS, Results
from rockgen.bench.suites import SUITES, select_shapes
from rockgen.core.masks import RULES
from rockgen.errors import RockgenError
from rockgen.files import read_text
from rockgen.frontends.flag_syntax import BOOLEANS
from rockgen.frontends.flags import problem_from_values
from rockgen.frontends.problem import Problem
from rockgen.frontends.problem_fields import FLAGS
from rockgen.frontends.tuning_keys import parse_key
from rockgen.passes.planning.key import spell
from rockgen.passes.planning.tiling import Tiling
from rockgen.sheets import is_comment, numbered_lines, read_count, read_number, separator_of, split_cells

_KEY_COLUMNS = {
    "DataType": "dtype",
    "TransQ": "trans_q",
    "TransK": "trans_k",
    "TransV": "trans_v",
    "TransO": "trans_o",
    "Causal": "causal",
    "ReturnLSE": "return_lse",
    "SplitKV": "split_kv",
    "SlidingWindowLookBack": "sliding_window_look_back",
    "WithAttnScale": "with_attn_scale",
    "WithAttnBias": "with_attn_bias",
    "TransBias": "trans_bias",
    "G": "g",
    "SeqLenQ": "seq_len_q",
    "SeqLenK": "seq_len_k",
    "NumHeadsQ": "num_heads_q",
    "NumHeadsKV": "num_heads_kv",
    "HeadDimQK": "head_dim_qk",
    "HeadDimV": "head_dim_v",
}
_LOOK_BACKS = [name for name, rule in RULES.items() if rule.kind is int]
_KEY_COLUMNS |= {name.title().replace("_", ""): name for name in _LOOK_BACKS}
SIZES = ("seq_len_q", "seq_len_k", "head_dim_qk", "head_dim_v")
_DEFAULTS = [1 if name in (*SIZES, "split_kv") else getattr(Problem, name) for name in _KEY_COLUMNS.values()]
if TYPE_CHECKING:
    Key = Any  # Its fields are known only at run time.
else:
    Key = namedtuple("Key", _KEY_COLUMNS.values(), defaults=_DEFAULTS)
_MISSING = ("", "nan", "n/a", "#n/a", "none", "null")


def _column(name: str, default: Any = None) -> Any:
    return field(default=default, metadata={"column": name})


@dataclass
class Record:
    """None is what was not measured. A column is never renamed, and one that a file lacks reads as missing."""

    key: Key | None
    chip: str = _column("Chip", "")
    compute_units: int | None = _column("numCU")
    chiplets: int | None = _column("numChiplets")
    config: str = _column("PerfConfig", "")
    tflops: float | None = _column("TFlops")
    name: str = _column("Name", "")
    microseconds: float | None = _column("Microseconds")
    flops: float | None = _column("Flops")
    bytes_moved: float | None = _column("Bytes")
    peer: str = _column("BestPeer", "")
    peer_microseconds: float | None = _column("BestPeerMicroseconds")
    registers: int | None = _column("Registers")
    spills: int | None = _column("Spills")
    lds_bytes: int | None = _column("LDSBytes")
    census: float | None = _column("LoopCensus")
    device: str = _column("Device", "")
    read_terabytes: float | None = _column("DeviceReadTBps")
    matmul_tflops: float | None = _column("DeviceMatmulTFlops")
    failure: str = _column("Failure", "")

    def set_time(self, microseconds: float) -> None:
        self.microseconds, self.tflops = microseconds, self.flops and self.flops / microseconds / 1e6


_FIELDS = {item.metadata["column"]: item for item in fields(Record) if item.metadata}
_KEY_NAMES, _OWN_NAMES = list(_KEY_COLUMNS), list(_FIELDS)
# rocMLIR's come first, in its order.
_THEIRS = [_KEY_NAMES[0], *_OWN_NAMES[:3], *_KEY_NAMES[1 : _KEY_NAMES.index("HeadDimV") + 1], *_OWN_NAMES[3:5]]
COLUMNS = list(dict.fromkeys([*_THEIRS, *_KEY_NAMES, *_OWN_NAMES]))


def problem_key(problem: Problem) -> Key:
    return Key(*(getattr(problem, name) for name in Key._fields))._replace(split_kv=problem.splits)


def name_of(key: Key) -> str:
    heads = f"{key.num_heads_q}" + f"/{key.num_heads_kv}" * (key.num_heads_kv != key.num_heads_q)
    depth = f"{key.head_dim_qk}" + f"/{key.head_dim_v}" * (key.head_dim_v != key.head_dim_qk)
    words = [key.dtype, f"B{key.g}", f"H{heads}", f"{key.seq_len_q}x{key.seq_len_k}", f"D{depth}"]
    words += [column for column, name in _KEY_COLUMNS.items() if getattr(key, name) is True]
    for name in (name for name in _LOOK_BACKS if getattr(key, name) is not None):
        words.append(f"{'C' if RULES[name].needs == 'causal' else 'L'}{getattr(key, name)}")
    return " ".join(words + [f"S{key.split_kv}"] * (key.split_kv > 1))


def from_results(results: Results) -> Iterator[Record]:
    shapes = {shape.name: shape for suite in SUITES for shape in select_shapes(suite)}
    for row in results.rows:
        shape = shapes.get(row.shape)
        moved = shape.spec.bytes_moved(shape.problem.lengths) if shape and not row.is_decode else row.cache_bytes
        for item in (item for item in row.measurements if item.contender == OURS):
            record = Record(
                problem_key(shape.problem) if shape else None,
                chip=str(results.arch),
                compute_units=results.compute_units,
                chiplets=results.chiplets,
                config=item.perf_config or config_of(item.tiling),
                name=f"{row.shape} {item.perf_config or ''}".strip(),
                flops=row.flops,
                bytes_moved=moved,
                device=str(results.device),
                read_terabytes=results.read_bandwidth / 1e12,
                matmul_tflops=results.matmul_rate and results.matmul_rate / 1e12,
                failure=str(item.failure or ""),
            )
            if item.microseconds:
                record.set_time(item.microseconds)
            if best := row.best_peer:
                record.peer_microseconds, record.peer = best[0], PEERS[best[1]]
            yield record


class Pair(NamedTuple):
    before: Record | None
    after: Record | None

    @property
    def speed_up(self) -> float | None:
        """By time where both runs have it, since programs differ in which operations they count."""
        if self.before is None or self.after is None:
            return None
        if self.before.microseconds and self.after.microseconds:
            return self.before.microseconds / self.after.microseconds
        return self.after.tflops / self.before.tflops if self.before.tflops and self.after.tflops else None


def pair_up(before: Sequence[Record], after: Sequence[Record]) -> list[Pair]:
    """By problem and name, then by problem alone. What only one run has comes with None."""
    partners: dict[int, Record] = {}
    left = list(before)
    for by_name in (True, False):
        waiting: dict[object, list[Record]] = {}
        for record in left:
            waiting.setdefault(_identity(record, by_name), []).append(record)
        for place, record in enumerate(after):
            if place not in partners and (found := waiting.get(_identity(record, by_name))):
                partners[place] = found.pop(0)
        left = [record for records in waiting.values() for record in records]
    return [Pair(partners.get(place), record) for place, record in enumerate(after)] + [Pair(x, None) for x in left]


def _identity(record: Record, by_name: bool) -> object:
    return record.key and _canonical(record.key), record.name if by_name or record.key is None else ""


def _canonical(key: Key) -> object:
    """Without the transposes that move no element."""
    with suppress(RockgenError):
        return parse_key(spell({FLAGS[name].name: value for name, value in key._asdict().items()}))
    return key


def config_of(tiling: Mapping[str, Any] | None) -> str:
    """Of a report's `tiling`."""
    with suppress(Exception):  # An earlier run may hold other choices than today's.
        return Tiling.from_choices(tiling or {}).to_perf_config()
    return ""


def to_csv(records: Sequence[Record]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, lineterminator="\n")
    writer.writeheader()
    for record in records:
        cells = {column: _cell(getattr(record, item.name)) for column, item in _FIELDS.items()}
        for column, name in _KEY_COLUMNS.items() if record.key else ():
            cells[column] = -1 if getattr(record.key, name) is None else getattr(record.key, name)
        writer.writerow(cells)
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, str):  # A spreadsheet would run text that starts like a formula.
        text = " ".join(value.split())
        return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text
    return f"{value:.6g}" if isinstance(value, float) else value


def read_records(path: str) -> list[Record]:
    """From our CSV or JSON, or from one of rocMLIR's reports."""
    return parse_records(read_text(path), path)


def is_json(text: str) -> bool:
    return text.lstrip().startswith("{")


def parse_records(text: str, path: str) -> list[Record]:
    if is_json(text):
        return list(from_results(Results.parse(text, path)))
    records: list[Record] = []
    header: list[str] = []
    number, separator = 1, ","
    for number, line in numbered_lines(text):
        try:
            if "seqlenq" in _plain(line):
                separator = separator_of(line)
                header = [_plain(cell) for cell in split_cells(line, separator)]
            elif header and not is_comment(line):
                cells = split_cells(line, separator, keep_empty=True)
                if any(cells[len(header) :]) or (len(cells) < len(header) and text.endswith(line)):
                    raise RockgenError(f"the row has {len(cells)} cells, and the header {len(header)}")
                records.append(_record(dict(zip(header, cells, strict=False)), separator))
        except RockgenError as error:
            raise RockgenError(f"{path}:{number}: {error}") from None
    if not records:
        raise RockgenError(f"{path}:{number}: this is no report: it has no rows under columns such as SeqLenQ")
    return records


def _plain(name: str) -> str:
    return re.sub("[ _]", "", name.lower())


def _record(cells: Mapping[str, str], separator: str) -> Record:
    def given(column: str) -> str:
        return "" if (cell := cells.get(column.lower(), "")).lower() in _MISSING else cell

    values = {name: _key_value(column, given(column)) for column, name in _KEY_COLUMNS.items() if given(column)}
    record = Record(Key(**values) if all(name in values for name in SIZES) else None)
    for column, item in _FIELDS.items():
        if not (cell := given(column)):
            continue
        if item.type == "str":
            setattr(record, item.name, cell)
        elif item.type == "int | None":
            setattr(record, item.name, read_count(cell, column))
        elif (number := read_number(cell, comma_groups=separator == ",")) is None or not 0 <= number < 1e30:
            raise RockgenError(f"{column} must be a number that is not negative, got {cell[:80]!r}")
        else:
            setattr(record, item.name, number if number > 1e-30 else None)
    if record.key is None and not record.name:
        raise RockgenError("the row names no problem: it needs SeqLenQ, SeqLenK, HeadDimQK and HeadDimV")
    if record.key is not None:
        record.name = record.name or name_of(record.key)
        if record.flops is None and record.key.g <= 2**20:
            problem = problem_from_values(
                {name: value for name, value in record.key._asdict().items() if value is not None}, []
            )
            spec, lengths = problem.spec, problem.lengths
            record.flops, record.bytes_moved = spec.flops(lengths), spec.bytes_moved(lengths)
    return record


def _key_value(column: str, cell: str) -> Any:
    default = Key._field_defaults[_KEY_COLUMNS[column]]
    if isinstance(default, str):
        if not re.fullmatch(r"(b?f|fp|i)[0-9]\w*", cell.lower()):
            raise RockgenError(f"{column} must be a type such as f16, got {cell[:80]!r}")
        return cell.lower()
    if isinstance(default, bool):
        if cell.lower() not in BOOLEANS:
            raise RockgenError(f"{column} must be True or False, got {cell[:80]!r}")
        return BOOLEANS[cell.lower()]
    return None if (count := read_count(cell, column)) == -1 and default is None else count
