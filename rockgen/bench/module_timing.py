"""Checks and times the PyTorch modules: eager, under Inductor, and under our backend."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch

import rockgen.torch
from rockgen.bench.cases import MAX_ROW_ERROR
from rockgen.bench.modules import SUITE, Entry
from rockgen.bench.tables import markdown_table
from rockgen.errors import RockgenError
from rockgen.tuning.timer import Timer

CONTENDERS = ("eager", "inductor", "rockgen")
_MAX_WORKERS = 9


def describe_machine() -> dict[str, str]:
    return {"device": torch.cuda.get_device_name(), "torch": torch.__version__}


def contender(entry: Entry, name: str, inputs: list[Any]) -> Any:
    """The module as `name` runs it. Ours must take its attention."""
    module = entry.module(inputs[0].device, ours=name == "rockgen")
    if name == "rockgen":
        findings = rockgen.torch.explain(module, *inputs)
        if len(findings) != 1 or findings[0].reason or findings[0].unfolded:
            raise RockgenError(f"the backend does not take the whole attention: {' '.join(str(findings).split())}")
    return module if name == "eager" else torch.compile(module, backend=name, dynamic=False, fullgraph=True)


@torch.no_grad()
def compile_ahead(names: Sequence[str], arch: str) -> None:
    with rockgen.torch.target(arch):
        for name in names:
            inputs = SUITE[name].inputs("meta")
            contender(SUITE[name], "rockgen", inputs)(*inputs)


def measure(names: Sequence[str], repeats: int) -> Iterator[dict[str, Any]]:
    _warm_inductor(names)
    timer = Timer(repeats)
    for name in names:
        with torch.no_grad():
            row = _measure(name, timer)
        torch.cuda.empty_cache()
        yield row


def _measure(name: str, timer: Timer) -> dict[str, Any]:
    entry = SUITE[name]
    inputs = entry.inputs("cuda")
    wanted = torch.stack([entry.reference(inputs, number) for number in (0, -1)])
    row: dict[str, Any] = {"name": name, "shape": entry.shape, "microseconds": {}, "errors": {}, "failures": {}}
    for who in CONTENDERS:
        try:
            graph, output = timer.capture(partial(contender(entry, who, inputs), *inputs))
            error = ((output[[0, -1]] - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max().item()
            row["errors"][who] = error
            # The others round the scores to bf16.
            if not error <= MAX_ROW_ERROR * (1 if who == "rockgen" else 5) or not output.isfinite().all():
                raise RockgenError(f"wrong output: a row is off by {error:.3g} of its norm")
            row["microseconds"][who] = timer.microseconds(graph)
            del graph, output
        except Exception as failure:  # No contender's failure should end the run.
            row["failures"][who] = " ".join(str(failure).split())[:300] or type(failure).__name__
    return row


def _warm_inductor(names: Sequence[str]) -> None:
    """Inductor takes longer than all the timing, so it fills its disk cache on several cores first."""
    workers = min(len(names), len(os.sched_getaffinity(0)), _MAX_WORKERS)
    if workers > 1:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            wait([pool.submit(_compile_with_inductor, name) for name in names])


def _compile_with_inductor(name: str) -> None:
    from torch._inductor.compile_fx import compile_fx

    def compile_only(module: Any, inputs: list[Any]) -> Any:
        compile_fx(module, inputs)
        raise RockgenError("several modules at once would not fit in memory, so it is not run")

    torch._inductor.config.compile_threads = 1
    with suppress(Exception), torch.no_grad():
        torch.compile(SUITE[name].module("cuda"), backend=compile_only, dynamic=False)(*SUITE[name].inputs("cuda"))


def describe(rows: Sequence[dict[str, Any]]) -> str:
    if not rows:
        return ""
    lines = [
        ["module", "B, Hq, Hkv, Sq, Sk, D", "eager µs", "Inductor µs", "rockgen µs", "over eager", "over Inductor"]
    ]
    ratios: dict[str, list[float]] = {"eager": [], "inductor": []}
    for row in rows:
        times = row["microseconds"]
        lines.append([row["name"], ", ".join(map(str, row["shape"]))])
        lines[-1] += [f"{times[who]:.0f}" if who in times else "" for who in CONTENDERS]
        for peer, found in ratios.items():
            is_timed = peer in times and "rockgen" in times
            found += [times[peer] / times["rockgen"]] if is_timed else []
            lines[-1].append(f"{found[-1]:.2f}x" if is_timed else "")
    lines.append(
        ["geometric mean", *[""] * 4, *(f"{geometric_mean(found):.2f}x" if found else "" for found in ratios.values())]
    )
    notes = [f"- {row['name']}, {who}: {why}" for row in rows for who, why in row["failures"].items()]
    if any(row["name"] == "flash-tiled" for row in rows):
        notes.append(
            "- flash-tiled: its loops hide the attention from the graph, so ours calls rockgen.torch.attention"
        )
    return "\n\n".join(filter(None, [markdown_table(lines), "\n".join(notes)]))
