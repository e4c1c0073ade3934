"""The benchmark's shapes. Each is a named Problem, whose spec gives its work, its data, its mask and its check."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from rockgen.bench.results import PEERS
from rockgen.core.arrays import Array
from rockgen.core.spec import AttentionSpec
from rockgen.errors import RockgenError
from rockgen.frontends.backward_call import backward_call
from rockgen.frontends.call import Call
from rockgen.frontends.flags import PROBLEM_FLAGS, parse_flags, problem_from_values
from rockgen.frontends.keywords import attention_call
from rockgen.frontends.problem import Problem
from rockgen.frontends.problem_fields import BACKWARD_FIELDS

# The cache of batch entry b holds (b + 1) / B of the keys.
RAGGED = "-last_valid_kv_index {ragged}"
MISTRAL_WINDOW = "-causal_look_back 4095"
SIZES = ("g", "num_heads_q", "num_heads_kv", "seq_len_q", "seq_len_k", "head_dim_qk", "head_dim_v")


@dataclass(frozen=True)
class Shape:
    """A static problem runs as its program, and a dynamic one through rockgen.attention."""

    name: str
    problem: Problem
    grows: bool = False
    """Each call has one key more than the last, in a cache of its own shape and strides."""
    as_served: bool = False
    """Q, K, V and O lie as [B,S,H,D], and a pool holds only the pages that are in use."""
    fp8_queries: bool = False
    """The problem's Q is rounded to the cache's type, and given in it with a `q_scale`."""
    bias_is_padding: bool = False
    """The bias is 0, and the type's lowest value past each sequence's end."""
    score_deviation: float = 1
    peers: tuple[str, ...] = tuple(PEERS)
    """Those that run unless --peers names others."""
    baseline: Shape | None = None
    """Our time is also given against our time on this one."""

    @classmethod
    def of(cls, name: str, sizes: tuple[int, int, int, int, int, int], flags: str = "") -> Shape:
        """The sizes are B, Hq, Hkv, Sq, Sk and D. Unless the flags differ, it is in bf16 and scaled by 1/sqrt(D)."""
        batch, *_, keys, head_dim = sizes
        ragged = ",".join(str((entry + 1) * keys // batch - 1) for entry in range(batch))
        usual = dict(zip(SIZES, (*sizes, head_dim), strict=True), dtype="bf16", trans_k=True, scale=head_dim**-0.5)
        given = parse_flags(flags.format(ragged=ragged), PROBLEM_FLAGS).values
        return cls(name, problem_from_values(usual | given, []))

    @cached_property
    def arrays(self) -> dict[str, Array]:
        """The problem's, in the layouts and types that the call has."""
        arrays = dict(self.problem.arrays)
        for name in filter(arrays.get, ("q", "k", "v", "out", "d_out", "dq", "dk", "dv")) if self.as_served else ():
            array = arrays[name]
            by_token = Array.row_major(name, array.axes(0, 2, 1, 3).shape, array.dtype).axes(0, 2, 1, 3)
            arrays[name] = by_token._replace(address=array.address)
        if self.problem.latent_v:
            arrays["v"] = arrays["k"]._replace(name="v", shape=arrays["v"].shape)
        if self.fp8_queries:
            arrays["q"] = arrays["q"]._replace(dtype=arrays["k"].dtype)
        return arrays

    @property
    def call(self) -> Call:
        """Of a dynamic problem."""
        if not (self.grows or self.as_served or self.fp8_queries):
            return self.problem.call
        more = {"prefix_offset": 0 if self.grows else None, "q_scale": 1.0 if self.fp8_queries else None}
        describe = backward_call if self.problem.backward else attention_call
        return describe(more | self.arrays | self.problem.options, lambda _, array, *__: array)

    @property
    def forward(self) -> Shape:
        """The pass that gives a backward pass its O and LSE."""
        cleared: dict[str, Any] = {name: getattr(Problem, name) for name in BACKWARD_FIELDS}
        return replace(self, problem=replace(self.problem, **cleared, return_lse=True))

    @cached_property
    def spec(self) -> AttentionSpec:
        """At the problem's sizes."""
        return self.problem.spec.at(self.problem.call.scalars if self.problem.dynamic else {})

    @property
    def is_decode(self) -> bool:
        return self.spec.rows == 1

    @property
    def flops(self) -> int:
        call = self.problem.backward and self.problem.call
        return (call.spec.at(call.scalars) if call else self.spec).flops(self.problem.lengths)

    @property
    def cache_bytes(self) -> int:
        return self.spec.cache_bytes(self.problem.lengths)


SHAPES = (
    Shape.of("prefill-mha", (4, 32, 32, 4096, 4096, 128)),
    Shape.of("prefill-llama", (2, 32, 8, 8192, 8192, 128), "-causal"),
    Shape.of("prefill-d64", (8, 16, 16, 4096, 4096, 64)),
    Shape.of("prefill-window", (1, 32, 8, 16384, 16384, 128), MISTRAL_WINDOW),
    Shape.of("decode-llama", (32, 32, 8, 1, 8192, 128)),
    Shape.of("decode-long", (1, 32, 8, 1, 131072, 128)),
    Shape.of("decode-ragged", (32, 32, 8, 1, 16384, 128), RAGGED),
    Shape.of("decode-window", (32, 32, 8, 1, 32768, 128), f"{RAGGED} -sliding_window_look_back 4095"),
    Shape.of("decode-short-window", (64, 64, 8, 1, 8192, 64), f"{RAGGED} -sliding_window_look_back 127"),
    Shape.of("decode-mqa", (64, 32, 1, 1, 8192, 128)),
    Shape.of("decode-mla", (64, 16, 1, 1, 8192, 576), "-head_dim_v 512 -latent_v"),
)


def select(names: Iterable[str], patterns: str, what: str) -> list[str]:
    """The names that match any of `patterns`, which are globs with commas between them."""
    names, globs = list(names), [pattern.strip() for pattern in patterns.split(",")]
    for glob in globs:
        if not any(fnmatchcase(name, glob) for name in names):
            raise RockgenError(f"no {what} matches {glob!r}; there are {', '.join(names)}")
    return [name for name in names if any(fnmatchcase(name, glob) for glob in globs)]
