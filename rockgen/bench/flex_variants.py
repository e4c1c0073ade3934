"""Masks and score functions that no keyword says, timed beside compiled FlexAttention."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch.nn.attention import flex_attention as flex

import rockgen.torch
from rockgen.bench.case import MAX_ROW_ERROR, row_error
from rockgen.bench.results import Measurement, by_contender
from rockgen.bench.runner import Runner
from rockgen.bench.tables import document, factor, markdown_table

BATCH, HEADS, TOKENS, HEAD_DIM = SHAPE = 4, 16, 8192, 128
# PyTorch's, ours on the same arguments, and ours with the mask in the score, as a compiled model has it.
CONTENDERS = ("flex", "drop-in", "computed")
_DOCUMENTS = (1100, 300, 2500, 700, 1900, 192, 1500)
_PICTURE_WIDTH = 128
_SAMPLE = [0, BATCH - 1], [0, HEADS - 1]  # The batch entries and the heads that the reference computes.

Mods = tuple[Any, Any]  # A score_mod and a mask_mod. Either may be None.


def _document(device: str) -> Mods:
    """Causal, and each sequence has its documents in another order."""
    ends = [list(accumulate(_DOCUMENTS[entry:] + _DOCUMENTS[:entry])) for entry in range(BATCH)]
    ids = (torch.arange(TOKENS)[:, None] >= torch.tensor(ends)[:, None]).sum(2).to(device)
    return None, lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (j <= i)


def _prefix_lm(device: str) -> Mods:
    lengths = torch.tensor([500, 1000, 2000, 3000]).to(device)
    return None, lambda b, h, i, j: (j < lengths[b]) | (j <= i)


def _neighbourhood(_device: str) -> Mods:
    """13 by 13 pixels."""

    def is_near(b: Any, h: Any, i: Any, j: Any) -> Any:
        down, across = i // _PICTURE_WIDTH - j // _PICTURE_WIDTH, i % _PICTURE_WIDTH - j % _PICTURE_WIDTH
        return (down.abs() <= 6) & (across.abs() <= 6)

    return None, is_near


def _relative_bias(device: str) -> Mods:
    table = torch.randn(HEADS, 2 * TOKENS - 1).to(device)
    return lambda s, b, h, i, j: s + table[h, i - j + (TOKENS - 1)], None


def _alibi(device: str) -> Mods:
    slopes = torch.exp2(-8 * torch.arange(1, HEADS + 1) / HEADS).to(device)
    return lambda s, b, h, i, j: s + slopes[h] * (j - i), _is_causal


def _is_causal(b: Any, h: Any, i: Any, j: Any) -> Any:
    return j <= i


SUITE: dict[str, Callable[[str], Mods]] = {
    "document": _document,
    "prefix-lm": _prefix_lm,
    "chunked": lambda _: (None, lambda b, h, i, j: (i // 2048 == j // 2048) & (j <= i)),
    "sink-window": lambda _: (None, lambda b, h, i, j: (j <= i) & ((j < 4) | (i - j < 1024))),
    "neighbourhood": _neighbourhood,
    "relative-bias": _relative_bias,
    "alibi": _alibi,
    "soft-cap": lambda _: (lambda s, b, h, i, j: 30 * torch.tanh(s / 30), _is_causal),
}


def _masked(score_mod: Any, mask_mod: Any) -> Any:
    def masked(score: Any, *indices: Any) -> Any:
        score = score if score_mod is None else score_mod(score, *indices)
        return score if mask_mod is None else torch.where(mask_mod(*indices), score, -torch.inf)

    return masked


def _operands(device: str) -> list[Any]:
    return list(torch.randn(3, *SHAPE, dtype=torch.bfloat16, device=device))


def contender(name: str, who: str, mods: Mods, operands: Sequence[Any]) -> Callable[[], Any]:
    """A BlockMask is built beforehand, and that is not timed."""
    (score_mod, mask_mod), (q, k, v) = mods, operands
    if who == "computed":
        return partial(rockgen.torch.flex_attention, q, k, v, _masked(*mods))
    batch = BATCH if name in ("document", "prefix-lm") else None
    blocks = mask_mod and flex.create_block_mask(mask_mod, batch, None, TOKENS, TOKENS, operands[0].device)
    if who == "drop-in":
        return partial(rockgen.torch.flex_attention, q, k, v, score_mod, blocks)
    torch.compiler.reset()  # After a few functions, Dynamo would give up and run the slow eager form.
    return partial(torch.compile(flex.flex_attention, dynamic=False), *operands, score_mod, blocks)


@torch.no_grad()
def compile_ahead(names: Sequence[str], arch: str) -> None:
    with rockgen.torch.target(arch):
        for name in names:
            for who in CONTENDERS[1:]:
                contender(name, who, SUITE[name]("meta"), _operands("meta"))()


@torch.no_grad()
def warm_up(name: str, contenders: Sequence[str]) -> None:
    """Fills Inductor's and the driver's caches on disk, which takes longer than all the timing."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    for who in contenders:
        contender(name, who, SUITE[name]("cuda"), _operands("cuda"))()
    torch.cuda.empty_cache()


def warm_up_jobs(names: Sequence[str]) -> dict[str, Callable[[], None]]:
    groups = CONTENDERS[:1], CONTENDERS[1:]
    return {f"{name} {group[0]}": partial(warm_up, name, group) for group in groups for name in names}


def _reference(mods: Mods, operands: Sequence[Any], entry: int, head: int) -> Any:
    q, k, v = (tensor[entry, head].double() for tensor in operands)
    positions = torch.arange(TOKENS, device=q.device)
    place = (torch.tensor(index, device=q.device) for index in (entry, head))
    return _masked(*mods)(q @ k.T * HEAD_DIM**-0.5, *place, positions[:, None], positions).softmax(1) @ v


def _error(output: Any, expected: Any, outputs: list[Any]) -> float:
    """A sample against the reference, and all of it against the first contender's. `outputs` keeps that one."""
    error = row_error(output, _SAMPLE, expected)
    if error <= MAX_ROW_ERROR and not outputs:
        outputs.append(output.float())
    return max([error, *(row_error(output, ..., first) for first in outputs)])


def _peak_bytes(call: Callable[[], Any]) -> int:
    """What one call allocates beside its result."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result_bytes = call().nbytes
    return torch.cuda.max_memory_allocated() - before - result_bytes


def measure(names: Sequence[str], runner: Runner) -> Iterator[dict[str, Any]]:
    for name in names:
        operands, mods = _operands("cuda"), SUITE[name]("cuda")
        expected = torch.stack([_reference(mods, operands, *place) for place in zip(*_SAMPLE, strict=True)])
        error_of = partial(_error, expected=expected, outputs=[])
        found, peaks = {who: Measurement(who) for who in CONTENDERS}, {}
        for who, measurement in found.items():
            with runner.measuring(measurement, f"{name} {who}"):
                call = contender(name, who, mods, operands)
                runner.check_and_time(measurement, call, error_of, MAX_ROW_ERROR)
                peaks[who] = _peak_bytes(call)
        yield {"name": name, "shape": SHAPE, "peak_bytes": peaks, **by_contender(found.values())}


def describe(rows: Sequence[dict[str, Any]]) -> str:
    lines = [["variant", "FlexAttention µs", "drop-in µs", "as fast", "computed µs", "as fast", "our peak KiB"]]
    for row in rows:
        times, peaks = row["microseconds"], [size for who, size in row["peak_bytes"].items() if who != "flex"]
        lines.append([row["name"]])
        for who in CONTENDERS:
            lines[-1].append(f"{times[who]:.0f}" if who in times else "")
            if who != "flex":
                lines[-1].append(factor(times["flex"] / times[who]) if {"flex", who} <= times.keys() else "")
        lines[-1].append(f"{max(peaks) / 1024:.0f}" if peaks else "")
    notes = [f"- {row['name']}, {who}: {why}" for row in rows for who, why in row["failures"].items()]
    return document(markdown_table(lines), "\n".join(notes)).rstrip() if rows else ""
