"""Makes a failing sample as small as it can be and still fail in the same way."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any

from rockgen.core.extents import MAX_EXTENT
from rockgen.errors import RockgenError
from rockgen.sweep.sample import Sample

MAX_TRIES = 120


def shrink(sample: Sample, still_fails: Callable[[Sample], bool]) -> Sample:
    """Goes round all the flags, taking each step that still fails, until a whole round changes nothing."""
    tried, before = {sample.command}, None
    while sample != before:
        before = sample
        for part, name in _settings(sample):
            while len(tried) <= MAX_TRIES:
                steps = (step for step in _steps(sample, part, name) if step.command not in tried and _is_valid(step))
                if (step := next(steps, None)) is None:
                    break
                tried.add(step.command)
                if still_fails(step):
                    sample = step
    return sample


def _settings(sample: Sample) -> list[tuple[str, str]]:
    """Switches come before sizes, since dropping one takes a single try."""
    found = [(part, name) for part in ("choices", "chip", "data") for name in getattr(sample, part)]
    # A flag is drawn after those that it needs, so it goes before them.
    latest_first = list(reversed(sample.flags))
    names = sorted(latest_first, key=lambda name: type(sample.flags[name]) is int)
    return found + [("flags", name) for name in names]


def _steps(sample: Sample, part: str, name: str) -> Iterator[Sample]:
    values = getattr(sample, part)
    if name not in values:
        return
    if name != "g":
        rest: Any = {other: value for other, value in values.items() if other != name}
        yield replace(sample, **{part: rest})
    if part == "flags":
        yield from (replace(sample, flags=flags) for flags in _smaller_flags(values, name))


def _smaller_flags(flags: dict[str, Any], name: str) -> Iterator[dict[str, Any]]:
    value = flags[name]
    if name == "g":
        lists = {other: items for other, items in flags.items() if isinstance(items, list)}
        groups = range(value)
        for kept in [*([group] for group in groups), *([at for at in groups if at != group] for group in groups)]:
            picked = {other: _of_groups(items, kept, value) for other, items in lists.items()}
            smaller = flags | picked | {"g": len(kept)}
            yield {other: item for other, item in smaller.items() if other != "g" or len(kept) != 1}
    elif name == "num_heads_kv":
        yield flags | {name: 1, "num_heads_q": flags.get("num_heads_q", 1) // value}
    elif name == "page_size":
        yield flags | {name: min(value, 16)}
    elif type(value) is int:
        yield from (_within_keys(flags | {name: size}) for size in _below(value, name))
    elif isinstance(value, list):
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
    last = flags.get("seq_len_k", MAX_EXTENT) - 1
    for name in ("last_valid_kv_index", "first_valid_kv_index"):
        if name in flags:
            flags[name] = [min(index, last) for index in flags[name]]
    if "sliding_window_look_back" in flags:
        flags["sliding_window_look_back"] = min(flags["sliding_window_look_back"], last)
    return flags


def _is_valid(sample: Sample) -> bool:
    try:
        return bool(sample.problem)
    except RockgenError:
        return False
