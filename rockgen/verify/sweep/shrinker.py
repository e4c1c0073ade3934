"""Makes a failing sample as small as it can be and still fail in the same way."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from typing import Any

from rockgen.core.masks import BOUNDS, RULES
from rockgen.errors import RockgenError
from rockgen.frontends.problem import Problem
from rockgen.verify.sweep.drawing import Sample

MAX_TRIES = 120
_PER_GROUP = (*BOUNDS, "cu_seqlens_q", "cu_seqlens_k")


def shrink(sample: Sample, still_fails: Callable[[Sample], bool]) -> Sample:
    """Goes round all the flags, taking each step that still fails, until a whole round changes nothing."""
    tried, before = {sample.command}, None
    while sample != before:
        before = sample
        for part, name in _settings(sample):
            while len(tried) <= MAX_TRIES:
                steps = (step for step in _steps(sample, part, name) if step.command not in tried)
                if (step := next(steps, None)) is None:
                    break
                tried.add(step.command)
                if still_fails(step):
                    sample = step
    return sample


def _settings(sample: Sample) -> list[tuple[str, str]]:
    """Switches come before sizes, since dropping one takes a single try."""
    found = [(part, name) for part in ("choices", "chip", "data") for name in getattr(sample, part)]
    # A field follows those that it needs, so it goes before them.
    given = sample.problem.given
    latest_first = list(reversed(given))
    return found + [("problem", name) for name in sorted(latest_first, key=lambda name: type(given[name]) is int)]


def _steps(sample: Sample, part: str, name: str) -> Iterator[Sample]:
    values = sample.problem.given if part == "problem" else getattr(sample, part)
    if name not in values:
        return
    rest: Any = {other: value for other, value in values.items() if other != name}
    if part != "problem":
        yield replace(sample, **{part: rest})
        return
    has_default = hasattr(Problem, name)
    for flags in (*[rest] * has_default, *_smaller_flags(values, name)):
        with suppress(RockgenError):
            yield replace(sample, problem=Problem(**flags))


def _smaller_flags(flags: dict[str, Any], name: str) -> Iterator[dict[str, Any]]:
    value = flags[name]
    if name == "g":
        lists = {other: items for other, items in flags.items() if other in _PER_GROUP}
        groups = range(value)
        for kept in [*([group] for group in groups), *([at for at in groups if at != group] for group in groups)]:
            picked = {other: _of_groups(items, kept, value) for other, items in lists.items()}
            yield flags | picked | {"g": len(kept)}
    elif name == "num_heads_kv":
        yield flags | {name: 1, "num_heads_q": flags.get("num_heads_q", 1) // value}
    elif name == "page_size":
        yield flags | {name: min(value, 16)}
    elif type(value) is int:
        yield from (_within_keys(flags | {name: size}) for size in _below(value, name))
    elif name in _PER_GROUP:
        for index, item in enumerate(value):
            yield from (flags | {name: [*value[:index], size, *value[index + 1 :]]} for size in _below(item, name))


def _of_groups(items: list[int], kept: list[int], groups: int) -> list[int]:
    """A list that is one longer than the batch holds the starts of packed sequences."""
    if len(items) == groups:
        return [items[group] for group in kept]
    return list(accumulate((items[group + 1] - items[group] for group in kept), initial=0))


def _below(value: int, name: str) -> list[int]:
    """Halves that keep the distance from a tile's edge come first."""
    if name.startswith("head_dim"):
        return [size for size in (32, 64, 128) if size < value]
    sizes = (1, value % 64, value // 128 * 64 + value % 64, value // 2, value // 16 * 16, value - 64, value - 16)
    return [size for size in sizes if 0 < size < value]


def _within_keys(flags: dict[str, Any]) -> dict[str, Any]:
    last = flags["seq_len_k"] - 1
    for name in flags.keys() & RULES:
        if name in BOUNDS:
            flags[name] = [min(index, last) for index in flags[name]]
        elif RULES[name].kind is int:
            flags[name] = min(flags[name], last)
    return flags
