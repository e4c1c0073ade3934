"""The benchmark's shapes, and the work that each needs. Only visible keys count."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from rockgen.errors import RockgenError
from rockgen.frontends.problem import Problem

_ELEMENT_BYTES = 2


@dataclass(frozen=True)
class Shape:
    """An attention in bf16, scaled by 1/sqrt(head_dim)."""

    name: str
    batch: int
    heads_q: int
    heads_kv: int
    rows: int
    keys: int
    head_dim: int
    causal: bool = False
    ragged: bool = False
    """The cache of batch entry b holds (b + 1) / batch of the keys."""
    look_back: int | None = None
    """From each row if causal, else from the last valid key."""
    latent_dim: int | None = None
    """V is this many of K's columns."""

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def scale(self) -> float:
        return self.head_dim**-0.5

    @property
    def is_decode(self) -> bool:
        return self.rows == 1

    @property
    def is_masked(self) -> bool:
        return self.causal or self.ragged

    @property
    def last_valid(self) -> list[int]:
        return [((b + 1) * self.keys // self.batch if self.ragged else self.keys) - 1 for b in range(self.batch)]

    def _in_window(self, last: int) -> int:
        return 1 + (last if self.look_back is None else min(last, self.look_back))

    @property
    def flops(self) -> int:
        if self.causal:
            scores = self.batch * sum(self._in_window(min(row, self.keys - 1)) for row in range(self.rows))
        else:
            scores = self.rows * sum(map(self._in_window, self.last_valid))
        return 2 * scores * self.heads_q * (self.head_dim + self.value_dim)

    @property
    def cache_bytes(self) -> int:
        """Of K and V, each read once."""
        keys = self.batch * self.keys if self.causal else sum(map(self._in_window, self.last_valid))
        return keys * self.heads_kv * self.head_dim * (1 if self.latent_dim else 2) * _ELEMENT_BYTES

    def problem(self) -> Problem:
        return Problem(
            dtype="bf16",
            g=self.batch,
            num_heads_q=self.heads_q,
            num_heads_kv=self.heads_kv,
            seq_len_q=self.rows,
            seq_len_k=self.keys,
            head_dim_qk=self.head_dim,
            head_dim_v=self.value_dim,
            trans_k=True,
            scale=self.scale,
            causal=self.causal,
            causal_look_back=self.look_back if self.causal else None,
            last_valid_kv_index=self.last_valid if self.ragged else None,
            sliding_window_look_back=self.look_back if self.ragged else None,
        )


SHAPES = (
    Shape("prefill-mha", 4, 32, 32, 4096, 4096, 128),
    Shape("prefill-llama", 2, 32, 8, 8192, 8192, 128, causal=True),
    Shape("prefill-d64", 8, 16, 16, 4096, 4096, 64),
    Shape("prefill-window", 1, 32, 8, 16384, 16384, 128, causal=True, look_back=4095),
    Shape("decode-llama", 32, 32, 8, 1, 8192, 128),
    Shape("decode-long", 1, 32, 8, 1, 131072, 128),
    Shape("decode-ragged", 32, 32, 8, 1, 16384, 128, ragged=True),
    Shape("decode-window", 32, 32, 8, 1, 32768, 128, ragged=True, look_back=4095),
    Shape("decode-short-window", 64, 64, 8, 1, 8192, 64, ragged=True, look_back=127),
    Shape("decode-mqa", 64, 32, 1, 1, 8192, 128),
    Shape("decode-mla", 64, 16, 1, 1, 8192, 576, latent_dim=512),
)


def select(names: Sequence[str], patterns: str, what: str) -> list[str]:
    """The names that match any of `patterns`, which are globs with commas between them."""
    globs = [pattern.strip() for pattern in patterns.split(",")]
    for glob in globs:
        if not any(fnmatchcase(name, glob) for name in names):
            raise RockgenError(f"no {what} matches {glob!r}; there are {', '.join(names)}")
    return [name for name in names if any(fnmatchcase(name, glob) for glob in globs)]


def select_shapes(patterns: str) -> list[Shape]:
    names = select([shape.name for shape in SHAPES], patterns, "shape")
    return [shape for shape in SHAPES if shape.name in names]
