"""The tables of a run or of two, and Markdown whose columns line up in a terminal too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from statistics import geometric_mean

from rockgen.bench.records import Pair, Record
from rockgen.bench.results import OURS, PEERS, Results, Row

NOISE = 0.02

Table = list[list[str]]


def describe(results: Results) -> str:
    tables = _main_table(results), _summary(results), _configuration_table(results)
    return document(heading(results), *tables, _remarks(results))


def document(*sections: str) -> str:
    return "\n\n".join(filter(None, sections)) + "\n"


def heading(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    bandwidth = f"{results.read_bandwidth / 1e12:.2f} TB/s"
    return f"{results.device} ({versions}), reading {bandwidth}. Microseconds, the median of {results.repeats}."


def _remarks(results: Results) -> str:
    """Why a contender has no time, or what other data it had. Each is said once, with its shapes."""
    shapes: dict[tuple[str, str], list[str]] = {}
    for row in results.rows:
        for item in row.measurements:
            if remark := item.failure or item.note:
                who = f"{item.contender} {item.perf_config or ''}".strip()
                shapes.setdefault((who, str(remark)), []).append(row.shape)
    ordered = sorted(shapes.items(), key=lambda entry: (not entry[0][0].startswith(OURS), entry[0]))
    return "\n".join(f"- {who}: {remark} ({', '.join(names)})" for (who, remark), names in ordered)


def rate(results: Results, row: Row, microseconds: float | None) -> str:
    if not microseconds:
        return ""
    if not row.is_decode:
        return f"{row.flops / microseconds / 1e6:.0f} TFLOP/s"
    per_second = row.cache_bytes / microseconds * 1e6
    return f"{per_second / 1e12:.2f} TB/s ({per_second / results.read_bandwidth:.0%})"


def _time(microseconds: float | None) -> str:
    return "" if not microseconds else f"{microseconds:.{1 if microseconds < 200 else 0}f}"


def _main_table(results: Results) -> str:
    peers = [peer for peer in PEERS if any(row.time_of(peer) for row in results.rows)]
    ours, lines = {row.shape: row.time_of(OURS) for row in results.rows}, []
    for row in results.rows:
        time, baseline = ours[row.shape], ours.get(row.baseline or "")
        host = next((item.host_microseconds for item in row.measurements if item.perf_config is None), None)
        cells = [row.shape, _time(time), rate(results, row, time), _time(host)]
        cells += [*(_time(row.time_of(peer)) for peer in peers), factor(row.speed_up)]
        lines.append([*cells, row.baseline or "", factor(time and baseline and baseline / time)])
    header = ["shape", OURS, "rate", "host", *(PEERS[peer] for peer in peers), "against the best"]
    return markdown_table(_without_empty_columns([*header, "baseline", "against it"], lines))


def _summary(results: Results) -> str:
    ratios = {row.shape: row.speed_up for row in results.rows if row.speed_up}
    losses = [f"{row.shape} (does not run)" for row in results.rows if row.is_unserved]
    losses += [
        f"{shape} ({ratios[shape]:.2f}x)" for shape in sorted(ratios, key=ratios.__getitem__) if ratios[shape] < 1
    ]
    listed = f"Losses: {', '.join(losses) or 'none'}."
    if not ratios:
        return listed if losses else ""
    return (
        f"Geometric mean over {len(ratios)} of {len(results.rows)} shapes, each against its best peer: "
        f"{results.mean_speed_up:.2f}x. {listed}"
    )


def _configuration_table(results: Results) -> str:
    lines = [["shape and configuration", "time", "rate"]]
    for row in results.rows:
        ours = [item for item in row.measurements if item.contender == OURS and item.microseconds]
        if any(item.perf_config for item in ours):
            for item in sorted(ours, key=lambda item: item.microseconds or 0):
                label = f"{row.shape} {item.perf_config or 'default'}"
                lines.append([label, _time(item.microseconds), rate(results, row, item.microseconds)])
    return markdown_table(lines) if len(lines) > 1 else ""


def figure(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def factor(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else ""


_COLUMNS: dict[str, Callable[[Record], str]] = {
    "µs": lambda record: figure(record.microseconds),
    "TFlops": lambda record: figure(record.tflops),
    "TB/s": lambda r: figure(r.bytes_moved / r.microseconds / 1e6 if r.bytes_moved and r.microseconds else None),
    "best peer": lambda record: record.peer,
    "against it": lambda r: factor(r.peer_microseconds and r.microseconds and r.peer_microseconds / r.microseconds),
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
        rows.append([named.name if named else "", *cells, factor(pair.speed_up), _remark(pair)])
    return _without_empty_columns(header, rows)


def _remark(pair: Pair) -> str:
    if pair.before is None or pair.after is None:
        return "only before" if pair.before else "only after"
    if pair.after.failure or pair.before.failure:
        return f"fails: {pair.after.failure}" if pair.after.failure else "failed before"
    ratio = pair.speed_up or 1
    return "slower" if ratio < 1 - NOISE else "faster" if ratio > 1 + NOISE else ""


def comparison_summary(pairs: Sequence[Pair]) -> str:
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


def markdown_table(lines: Sequence[Sequence[str]]) -> str:
    cells = [[" ".join(cell.replace("|", "\\|").split()) for cell in line] for line in lines]
    first, *widths = (max(3, *map(len, column)) for column in zip(*cells, strict=True))
    cells.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    padded = [[name.ljust(first), *map(str.rjust, rest, widths)] for name, *rest in cells]
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)
