"""Two runs side by side, and the tables of records that the terminal and the page share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from rockgen.bench.records import Record, canonical

NOISE = 0.02

Table = list[list[str]]


@dataclass(frozen=True)
class Pair:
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
    return record.key and canonical(record.key), record.name if by_name or record.key is None else ""


def figure(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _times(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else ""


_COLUMNS: dict[str, Callable[[Record], str]] = {
    "µs": lambda record: figure(record.microseconds),
    "TFlops": lambda record: figure(record.tflops),
    "TB/s": lambda r: figure(r.bytes_moved / r.microseconds / 1e6 if r.bytes_moved and r.microseconds else None),
    "best peer": lambda record: record.peer,
    "against it": lambda r: _times(r.peer_microseconds and r.microseconds and r.peer_microseconds / r.microseconds),
    "registers": lambda record: figure(record.registers),
    "spills": lambda record: figure(record.spills),
    "LDS bytes": lambda record: figure(record.lds_bytes),
    "loop census": lambda record: figure(record.census),
    "failure": lambda record: record.failure,
}


def records_table(records: Sequence[Record]) -> Table:
    rows = [[record.name, *(cell(record) for cell in _COLUMNS.values())] for record in records]
    return _without_empty_columns(["problem", *_COLUMNS], rows)


def comparison_table(pairs: Sequence[Pair]) -> Table:
    compared = ["µs", "TFlops"] if any(pair.speed_up for pair in pairs) else ["registers", "spills", "loop census"]
    header = ["problem", *(f"{name} {when}" for name in compared for when in ("before", "after")), "speed-up", "note"]
    rows = []
    for pair in pairs:
        cells = [_COLUMNS[name](record) if record else "" for name in compared for record in (pair.before, pair.after)]
        named = pair.after or pair.before
        rows.append([named.name if named else "", *cells, _times(pair.speed_up), _remark(pair)])
    return _without_empty_columns(header, rows)


def _remark(pair: Pair) -> str:
    if pair.before is None or pair.after is None:
        return "only before" if pair.before else "only after"
    if pair.after.failure or pair.before.failure:
        return f"fails: {pair.after.failure}" if pair.after.failure else "failed before"
    ratio = pair.speed_up or 1
    return "slower" if ratio < 1 - NOISE else "faster" if ratio > 1 + NOISE else ""


def summary(pairs: Sequence[Pair]) -> str:
    ratios = [pair.speed_up for pair in pairs if pair.speed_up]
    if not ratios:
        return "No problem was timed in both runs."
    faster, slower = sum(ratio > 1 + NOISE for ratio in ratios), sum(ratio < 1 - NOISE for ratio in ratios)
    text = (
        f"Geometric mean over {len(ratios)} of {len(pairs)} problems: {geometric_mean(ratios):.3f}x. "
        f"{faster} faster and {slower} slower by over {NOISE:.0%}."
    )
    both = [(pair.before, pair.after) for pair in pairs if pair.before and pair.after]
    for first, second in ((a.device, b.device) if a.device and b.device else (a.chip, b.chip) for a, b in both):
        if first and second and first != second:
            return f"{text} The runs are from different chips, {first} and {second}."
    return text


def _without_empty_columns(header: list[str], rows: Table) -> Table:
    kept = [place for place in range(len(header)) if place == 0 or any(row[place] for row in rows)]
    return [[line[place] for place in kept] for line in (header, *rows)]
