"""The calls that one attention layer of vLLM makes in a step. Nothing here needs vLLM, or waits for the GPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

import rockgen
from rockgen.core.extents import ceil_div
from rockgen.torch import targeting
from rockgen.torch.windows import window_masks


@dataclass
class Step:
    """A batch. A captured graph reads these tensors at each replay, and vLLM's drafters know them by these names."""

    num_actual_tokens: int
    query_start_loc: Any
    seq_lens: Any
    block_table: Any
    slot_mapping: Any
    causal: bool = True


@dataclass(frozen=True)
class StandIns:
    """What a layer's tensors will be like, known before vLLM has made them."""

    device: Any
    dtype: Any
    heads: int
    kv_heads: int
    value_dim: int
    page: int | None  # An encoder has no cache.
    cache_dtype: Any
    scales: tuple[tuple[Any, Any], ...]  # The shapes and types of K's and V's.
    causal: bool = True

    def rows(self, *shape: int) -> Any:
        return torch.empty(shape, dtype=self.dtype, device=self.device)


@dataclass
class PagedLayer:
    """Its cache is [pool,Hkv,page,D+Dv], with each token's key before its value."""

    head_dim: int
    scale: float
    window: int | None = None
    softcap: float | None = None
    alibi_slopes: Any = None
    sinks: Any = None
    fp8_dtype: Any = None  # vLLM hands an fp8 cache over as bytes.
    latent_dim: int | None = None  # The value is so many of the key's first columns, and is not stored again.

    @property
    def kind(self) -> tuple[Any, ...]:
        """Layers of one kind run the same programs on like tensors."""
        return tuple(value.dtype if torch.is_tensor(value) else value for value in vars(self).values())

    def append(self, cache: Any, k: Any, v: Any, slots: Any, k_scale: Any, v_scale: Any) -> None:
        """k and v may be padded beyond the slots. A latent layer has no v."""
        k_cache, v_cache, scales = self._pools(cache, k_scale, v_scale)
        count = min(slots.shape[0], k.shape[0])
        if v is None:
            v_cache, scales["v_scale"] = None, None
        else:
            v = v[:count]
        targeting.run(rockgen.append_kv, k_cache, v_cache, k[:count], v, slots[:count], **scales)

    def attend(self, step: Step, q: Any, cache: Any, out: Any, k_scale: Any, v_scale: Any) -> None:
        """q and out are [tokens,Hq,D]."""
        k, v, scales = self._pools(cache, k_scale, v_scale)
        keys = {"block_table": step.block_table, "last_valid_kv_index": step.seq_lens - 1}
        self._attend(step, q, k, v, out, step.causal, keys | scales)

    def encode(self, step: Step, q: Any, k: Any, v: Any, out: Any) -> None:
        """An encoder has no cache, and looks both ways."""
        self._attend(step, q, k, v, out, False, {"cu_seqlens_k": step.query_start_loc})

    def rehearse(self, like: StandIns, batch: int, rows: int, keys: int) -> None:
        """A step for rockgen.precompile, which reads no element."""
        tokens = batch * rows
        q, out = (like.rows(tokens, like.heads, dim) for dim in (self.head_dim, like.value_dim))
        k, v = (like.rows(tokens, like.kv_heads, dim) for dim in (self.head_dim, like.value_dim))
        shapes = (batch + 1,), (batch,), (batch, ceil_div(keys, like.page or keys))
        starts, lengths, table = (q.new_zeros(shape, dtype=torch.int32) for shape in shapes)
        step = Step(tokens, starts, lengths, table, q.new_empty(tokens, dtype=torch.int64), like.causal)
        if like.page is None:
            self.encode(step, q, k, v, out)
            return
        width = self.head_dim + (0 if self.latent_dim else like.value_dim)
        cache = q.new_empty((2, like.kv_heads, like.page, width), dtype=like.cache_dtype)
        scales = [q.new_empty(shape, dtype=dtype) for shape, dtype in like.scales]
        self.append(cache, k, None if self.latent_dim else v, step.slot_mapping, *scales)
        self.attend(step, q, cache, out, *scales)

    def _attend(self, step: Step, q: Any, k: Any, v: Any, out: Any, is_causal: bool, options: dict[str, Any]) -> None:
        if self.alibi_slopes is not None:
            self.alibi_slopes = self.alibi_slopes.to(q.device)
        q, out = q[: step.num_actual_tokens], out[: step.num_actual_tokens]
        options |= {"scale": self.scale, "softcap": self.softcap, "alibi_slopes": self.alibi_slopes}
        options |= {"sinks": self.sinks, "cu_seqlens_q": step.query_start_loc}
        reach = -1 if self.window is None else self.window - 1
        options |= window_masks(reach, 0 if is_causal else reach, q, k, options)
        targeting.run(rockgen.attention, q, k, v, out=out, **options)

    def _pools(self, cache: Any, k_scale: Any, v_scale: Any) -> tuple[Any, Any, dict[str, Any]]:
        scales = {}
        if self.fp8_dtype is not None:
            cache, scales = cache.view(self.fp8_dtype), {"k_scale": k_scale, "v_scale": v_scale}
        values = slice(self.latent_dim) if self.latent_dim else slice(self.head_dim, None)
        return cache[..., : self.head_dim], cache[..., values], scales
