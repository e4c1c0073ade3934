"""Tuning keys of problems, chips and test vectors. Imports neither MLIR nor NumPy."""

from __future__ import annotations

from dataclasses import fields
from functools import lru_cache
from typing import NamedTuple

from rockgen.errors import RockgenError
from rockgen.frontends.flag_syntax import CommandLine, Flag, integer, parse
from rockgen.frontends.flags import STATIC_FLAGS
from rockgen.frontends.problem import Problem
from rockgen.passes.planning.key import TuningKey, Variant
from rockgen.passes.targets import DEFAULT_TARGET, TARGETS

SIZES = ("seq_len_q", "seq_len_k", "head_dim_qk", "head_dim_v")
# What the tuner runs beyond the key.
TUNED_FIELDS = (*TuningKey._fields, "last_valid_kv_index", "prefix_offset", "scale")

_VECTOR_FLAGS = (*STATIC_FLAGS, Flag("perf_priority", "", integer), Flag("supportsSplitK", ""))


class Chip(NamedTuple):
    arch: str
    compute_units: int
    chiplets: int

    @classmethod
    def named(cls, arch: str | None, num_cu: int | None = None, num_chiplets: int | None = None) -> Chip:
        """`arch` is a target's own name. What is not given is that of the usual card."""
        target = TARGETS[arch] if arch else DEFAULT_TARGET
        return cls(target.name, num_cu or target.compute_units, num_chiplets or target.chiplets)


def key_line(chip: Chip, key: TuningKey) -> str:
    return "\t".join(map(str, (*chip, key)))


def problem_key(problem: Problem) -> TuningKey:
    return TuningKey(*(getattr(problem, name) for name in TuningKey._fields))._replace(split_kv=problem.splits)


def extra_fields(problem: Problem) -> list[str]:
    """The features of this problem that the tuner does not run."""
    given = (field.name for field in fields(problem) if getattr(problem, field.name) != field.default)
    return [name for name in given if name not in TUNED_FIELDS]


def problem_variant(problem: Problem) -> Variant:
    lengths = problem.last_valid_kv_index is not None or problem.prefix_offset is not None
    return Variant(problem.split_kv is not None, lengths, bool(extra_fields(problem)))


def problem_of(key: TuningKey, variant: Variant) -> Problem:
    """With a full cache, where the variant has lengths."""
    has_lengths = variant.lengths or key.sliding_window_look_back is not None
    values = key._asdict()
    values["split_kv"] = key.split_kv if variant.fixed_split else None
    return Problem(**values, last_valid_kv_index=[key.seq_len_k - 1] * key.g if has_lengths else None)


def parse_vector(text: str) -> CommandLine:
    """The flags of a database's test vector, or of a line of a problem list."""
    line = parse(text.split(), _VECTOR_FLAGS)
    if line.positional:
        raise RockgenError(f"{line.positional[0][:80]!r} is neither a flag nor a flag's value")
    return line


@lru_cache(maxsize=1024)
def parse_key(text: str) -> TuningKey:
    """By flag name: flags may come in any order, under an old name, or not at all where they are off."""
    values = parse_vector(text).values
    for name in SIZES:
        if name not in values:
            raise RockgenError(f"Value for: {name} not specified")
    key = TuningKey(**{name: values[name] for name in TuningKey._fields if name in values})
    window, look_back = key.sliding_window_look_back or -1, key.causal_look_back
    look_back = None if look_back == -1 else look_back
    return key._replace(
        dtype=key.dtype.replace("fp16", "f16").replace("fp32", "f32"),
        causal=key.causal or "prefix_offset" in values or look_back is not None,
        sliding_window_look_back=None if window == -1 else window,
        causal_look_back=look_back,
    )
