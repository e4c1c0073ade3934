"""Transformers' continuous batching, which packs its requests into one row and keeps their keys in pages."""

from __future__ import annotations

from typing import Any

import torch

import rockgen
from rockgen.errors import RockgenError
from rockgen.torch.targeting import run_or_trace
from rockgen.torch.windows import window_masks

_UNSERVED = ("position_bias", "indices", "block_indices", "block_table")


def paged_attention_forward(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Any = None,
    cache: Any = None,
    **batch: Any,
) -> tuple[Any, None]:
    """Takes the new tokens as [1,heads,total,D], and returns [1,total,Hq,Dv]."""
    if cache is None:
        raise RockgenError('"paged|rockgen" serves continuous batching only: use attn_implementation="rockgen"')
    for name in _UNSERVED:
        if batch.get(name) is not None:
            raise RockgenError(f"{type(module).__name__} passes `{name}`, which rockgen's continuous batching lacks")
    group, layer = cache.layer_index_to_group_indices[module.layer_idx]
    window = cache.sliding_windows[module.layer_idx]  # 1 stands for none.
    kind = "full_attention" if window == 1 else "sliding_attention"
    key_starts, longest = (
        item[kind] if isinstance(item, dict) else item for item in (batch["cu_seq_lens_k"], batch["max_seqlen_k"])
    )
    read_slots, value_dim = batch["read_index"][group], value.shape[3]
    if window == 1 and read_slots.numel():
        k, v = (
            pools[layer].unflatten(0, (-1, cache.block_size)).transpose(1, 2)
            for pools in (cache.key_cache, cache.value_cache)
        )
        v = v[..., :value_dim]
        new = key[0].transpose(0, 1), value[0].transpose(0, 1)
        run_or_trace(rockgen.append_kv, k, v, *new, batch["write_index"][group])
        # The batch lists the slot of every key, so that of each page's first key names the page.
        firsts = key_starts[:-1, None] + torch.arange(0, longest, cache.block_size, device=query.device)
        table = read_slots[firsts.clamp(max=read_slots.numel() - 1)] // cache.block_size
        keys = {"block_table": table, "last_valid_kv_index": key_starts.diff() - 1}
    else:
        # A window's cache is a ring that the new tokens overwrite, so Transformers copies it out first.
        if value_dim < key.shape[3]:
            value = torch.nn.functional.pad(value, (0, key.shape[3] - value_dim))
        k, v = cache.update(key, value, module.layer_idx, batch["read_index"], batch["write_index"])
        v, keys = v[..., :value_dim], {"cu_seqlens_k": key_starts}
    options = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "cu_seqlens_q": batch["cu_seq_lens_q"]}
    masks = window_masks(-1 if window == 1 else window - 1, 0, query, k, keys | options)
    return run_or_trace(rockgen.attention, query[0].transpose(0, 1), k, v, **keys, **options, **masks)[None], None
