"""One HTML page for a run, or for two. It has no script and loads nothing."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from rockgen.bench.charts import roofline
from rockgen.bench.records import Pair, Record, pair_up
from rockgen.bench.tables import Table, comparison_summary, comparison_table, records_table

_STYLE = """
:root { color-scheme: light dark; --ink: #1f2328; --faint: #59636e; --rule: #d8dee4; --paper: #fff;
  --loss: #b3510a; --win: #1a7f37; }
@media (prefers-color-scheme: dark) { :root { --ink: #e6edf3; --faint: #9aa4af; --rule: #30363d; --paper: #0d1117;
  --loss: #f0a060; --win: #56d364; } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 940px; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; margin-bottom: 0; } h2 { font-size: 1.1rem; margin: 2rem 0 0.25rem; }
p { color: var(--faint); margin: 0.25rem 0 0.75rem; } summary { margin-top: 2rem; cursor: pointer; }
.wide { overflow-x: auto; } svg { width: 100%; height: auto; min-width: 640px; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: 0.3rem 0.6rem; border-bottom: 1px solid var(--rule); text-align: right; }
th { font-weight: 600; } td:first-child { color: var(--faint); } .text { text-align: left; }
td.text, th.text { padding-left: 1.2rem; }
.slower { color: var(--loss); } .faster { color: var(--win); }
"""
_TEXT_COLUMNS = ("problem", "best peer", "failure", "note", "configuration")


def page(records: Sequence[Record], earlier: Sequence[Record] | None = None) -> str:
    pairs = [Pair(None, record) for record in records] if earlier is None else pair_up(earlier, records)
    chips = ", ".join(dict.fromkeys(filter(None, (record.device or record.chip for record in records))))
    title = escape("Attention" + f" on {chips}" * bool(chips) + ", against an earlier run" * (earlier is not None))
    parts = [f"<h1>{title}</h1>"]
    if earlier is not None:
        parts.append(f"<p>{escape(comparison_summary(pairs))}</p>")
    if chart := roofline(pairs):
        caption = "Operations and bytes count visible keys only, and each byte once."
        caption += " The ceilings were measured in the same run." * any(record.read_terabytes for record in records)
        caption += " Hollow points are the earlier run." * (earlier is not None)
        parts += ["<h2>Roofline</h2>", f"<p>{caption}</p>", f'<div class="wide">{chart}</div>']
    else:
        parts.append("<p>Nothing was timed, so there is no roofline. The figures are counted in the compiled code.</p>")
    parts += ["<h2>Problems</h2>", _table(records_table(records) if earlier is None else comparison_table(pairs))]
    if any(record.config for record in records):
        configs = [["problem", "configuration"], *([record.name, record.config] for record in records)]
        parts.append(f"<details><summary>Configurations</summary>{_table(configs)}</details>")
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{title}</title>'
    return "\n".join(["<!doctype html>", f'<html lang="en">{head}<style>{_STYLE}</style>', *parts, "</html>\n"])


def _table(table: Table) -> str:
    header, *rows = table

    def line(tag: str, number: object, cells: list[str]) -> str:
        parts = [f"<{tag}>{number}</{tag}>"]
        for name, cell in zip(header, cells, strict=True):
            kinds = ["text"] * (name in _TEXT_COLUMNS) + [cell] * (cell in ("slower", "faster"))
            parts.append(f'<{tag} class="{" ".join(kinds)}">{escape(cell)}</{tag}>')
        return f"<tr>{''.join(parts)}</tr>"

    lines = [line("th", "", header), *(line("td", number, row) for number, row in enumerate(rows, 1))]
    return '<div class="wide"><table>\n' + "\n".join(lines) + "\n</table></div>"
