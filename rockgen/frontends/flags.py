"""From a command line to a Problem and back, with what the flags leave to be implied."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from rockgen.errors import RockgenError, require
from rockgen.frontends.flag_syntax import CommandLine, Flag, integers, one_of, parse_only_flags
from rockgen.frontends.problem import Problem
from rockgen.frontends.problem_fields import BACKWARD_FIELDS, DYNAMIC_FIELDS, FLAGS, FP8_NAMES

_REQUIRED = {"seq_len_q": 1024, "seq_len_k": 1024, "head_dim_qk": 32, "head_dim_v": 32}  # With what -p gives them.
_MOST_FILLED_GROUPS = 2**20
_FLOATS = ("f32", "f16", "bf16", "fp32", "fp16")


def _operation(text: str) -> str:
    if text != "attention":
        raise ValueError("only 'attention'")
    return text


STATIC_FLAGS = (
    Flag("operation", "optional: rockgen compiles only attention", _operation, "attention", aliases=("op",)),
    *(flag for name, flag in FLAGS.items() if name not in DYNAMIC_FIELDS),
    Flag("p", "fill in missing sizes: 1024, 1024, 32, 32", key="populate"),
    Flag("softmax_dtype", "accepted; the softmax is always computed in f32", one_of(*_FLOATS), "TYPE"),
)
DYNAMIC_FLAGS = (
    *(FLAGS[name] for name in DYNAMIC_FIELDS if name not in BACKWARD_FIELDS),
    Flag("cu_seqlens", "-cu_seqlens_q and -cu_seqlens_k at once; with pages, the rows only", integers, "0,N,..."),
)
BACKWARD_FLAGS = tuple(FLAGS[name] for name in BACKWARD_FIELDS)
PROBLEM_FLAGS = (*STATIC_FLAGS, *DYNAMIC_FLAGS, *BACKWARD_FLAGS)


def problem_from_values(values: Mapping[str, Any], notes: list[str]) -> Problem:
    """The Problem that parsed flags describe. Values of other flags are ignored. Appends to `notes` what it assumed."""
    given = {name: values[name] for name in FLAGS if name in values}
    for flag in (*DYNAMIC_FLAGS, *BACKWARD_FLAGS) if values.get("dynamic") is False else ():
        require(
            values.get(flag.key, False) is False,
            f"-{flag.name} needs a dynamic kernel, so it cannot be combined with -dynamic=false",
        )
    if values.get("dynamic") is False and given.get("dtype") in FP8_NAMES:
        raise RockgenError(f"-t {given['dtype']} needs a dynamic kernel, so it cannot be combined with -dynamic=false")
    if "cu_seqlens" in values:
        require(
            not given.keys() & {"cu_seqlens_q", "cu_seqlens_k"},
            "give -cu_seqlens, or -cu_seqlens_q and -cu_seqlens_k, not both",
        )
        given |= dict.fromkeys(["cu_seqlens_q", *["cu_seqlens_k"] * ("page_size" not in given)], values["cu_seqlens"])
    for axis in "qk":
        if starts := given.get(f"cu_seqlens_{axis}"):
            given.setdefault("g", max(len(starts) - 1, 1))
            given.setdefault(f"seq_len_{axis}", max(*starts, 1))
    if "page_size" in given or "cu_seqlens_k" in given or given.get("latent_v"):
        given.setdefault("trans_k", True)
    for name, populated in _REQUIRED.items():
        if values.get("populate"):
            given.setdefault(name, populated)
        detail = f" (it must be positive, got {given[name]})" if name in given else ""
        require(given.get(name, 0) > 0, f"Value for: {name} not specified{detail}")

    # A tuning key holds L but no P, and must replay.
    has_window = given.get("sliding_window_look_back", -1) != -1
    ends_inside_page = given["seq_len_k"] % max(given.get("page_size", 1), 1)
    if "last_valid_kv_index" in given or not (has_window or ends_inside_page):
        return Problem(**given)
    last, groups = given["seq_len_k"] - 1, given.get("g", 1)
    reason = "a last page that is not full" if ends_inside_page else "the window"
    require(groups <= _MOST_FILLED_GROUPS, f"with {reason}, g must not exceed {_MOST_FILLED_GROUPS}")
    problem = Problem(**given, last_valid_kv_index=(last,) * max(groups, 0))
    notes.append(f"no -last_valid_kv_index was given for {reason}, so it is seq_len_k - 1 = {last}")
    return problem


def parse_problem(text: str) -> Problem:
    """The Problem of a string of flags, such as the last field of a tuning key."""
    line = parse_flags(text, PROBLEM_FLAGS)
    return problem_from_values(line.values, line.notes)


def parse_flags(text: str, flags: Sequence[Flag]) -> CommandLine:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise RockgenError(f"cannot split the flags: {str(error).lower()}") from None
    return parse_only_flags(words, flags)


def flags_of(problem: Problem) -> list[str]:
    """The flags that give this problem back."""
    words = []
    for name, value in problem.given.items():
        words.append(f"-{FLAGS[name].name}")
        if not FLAGS[name].is_boolean:
            words.append(",".join(map(str, value)) if isinstance(value, tuple) else str(value))
    implies_transposed_keys = problem.page_size or problem.cu_seqlens_k
    return words + ["-transK=false"] * bool(implies_transposed_keys and not problem.trans_k)
