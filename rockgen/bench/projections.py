"""The projections of Llama 3 8B, timed beside torch.matmul, which calls the vendor's BLAS."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

import rockgen
from rockgen.bench.case import MAX_ROW_ERROR, row_error
from rockgen.bench.results import OURS, Measurement, by_contender
from rockgen.bench.runner import Runner
from rockgen.bench.tables import document, factor, markdown_table

PEER = "torch.matmul"
_WEIGHTS = {  # The outputs and the inputs of each.
    "q": (4096, 4096),
    "kv": (1024, 4096),
    "qkv": (6144, 4096),
    "up": (14336, 4096),
    "down": (4096, 14336),
    "head": (128256, 4096),
}
SUITE = {f"{name}-{rows}": (rows, *sizes) for rows in (1, 16, 64, 512, 4096) for name, sizes in _WEIGHTS.items()}
_SAMPLED_ROWS = 64


def linear_graph(rows: int, columns: int, inner: int) -> str:
    """torch.nn.Linear in bf16 with no bias, as torch-mlir writes it."""
    x, w, turned, y = (
        f"tensor<1x{first}x{second}xbf16>"
        for first, second in ((rows, inner), (columns, inner), (inner, columns), (rows, columns))
    )
    zero, sums = "tensor<1xbf16>", y.replace("bf16", "f32")
    return f"""func.func @projection(%x: {x}, %w: {w}) -> {y} {{
      %zero = "tosa.const"() {{values = dense<0.0> : {zero}}} : () -> {zero}
      %turned = "tosa.transpose"(%w) {{perms = array<i32: 0, 2, 1>}} : ({w}) -> {turned}
      %sums = "tosa.matmul"(%x, %turned, %zero, %zero) : ({x}, {turned}, {zero}, {zero}) -> {sums}
      %y = "tosa.cast"(%sums) : ({sums}) -> {y}
      return %y : {y}
    }}"""


def compile_ahead(names: Sequence[str], arch: str) -> None:
    for name in names:
        rockgen.compile(linear_graph(*SUITE[name]), arch=arch)


def measure(names: Sequence[str], runner: Runner) -> Iterator[dict[str, Any]]:
    for name in names:
        rows, columns, inner = SUITE[name]
        torch.manual_seed(0)
        x, w = (torch.randn(1, lines, inner, dtype=torch.bfloat16, device="cuda") for lines in (rows, columns))
        sample = 0, torch.linspace(0, rows - 1, min(rows, _SAMPLED_ROWS), device="cuda").long()
        error_of = partial(_error, sample, x[sample].double() @ w[0].double().T)
        found = {who: Measurement(who) for who in (OURS, PEER)}
        for who, measurement in found.items():
            with runner.measuring(measurement, f"{name} {who}"):
                call = partial(torch.matmul, x, w[0].T)
                if who == OURS:
                    call = partial(rockgen.compile(linear_graph(*SUITE[name]), arch=runner.arch), x, w)
                runner.check_and_time(measurement, call, error_of, MAX_ROW_ERROR)
        yield {"name": name, "shape": SUITE[name], **by_contender(found.values())}


def _error(sample: Any, expected: Any, output: Any) -> float:
    return row_error(output, sample, expected)


def describe(rows: Sequence[dict[str, Any]]) -> str:
    lines = [["projection", "rows, columns, inner dim", f"{PEER} µs", f"{OURS} µs", "as fast"]]
    for row in rows:
        times = row["microseconds"]
        cells = [f"{times[who]:.1f}" if who in times else "" for who in (PEER, OURS)]
        ratio = factor(times[PEER] / times[OURS]) if all(cells) else ""
        lines.append([row["name"], ", ".join(map(str, row["shape"])), *cells, ratio])
    notes = [f"- {row['name']}, {who}: {why}" for row in rows for who, why in row["failures"].items()]
    return document(markdown_table(lines), "\n".join(notes)).rstrip() if rows else ""
