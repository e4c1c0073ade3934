"""What FlashAttention-3 and FlashInfer are given. Stand-ins compute it as those libraries define their arguments."""

from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from rockgen.bench import serving_peers
from rockgen.bench.case import MAX_ROW_ERROR, Case
from rockgen.bench.peer_data import NotApplicable
from rockgen.bench.shapes import RAGGED, Shape

PAGES = f"{RAGGED} -page_size 16 -pool_layout nhd"
SHAPES = {
    "prefill": ((2, 4, 2, 20, 20, 64), "-causal_look_back 7"),
    "packed": ((2, 4, 2, 9, 9, 64), "-cu_seqlens 0,2,9 -causal -softcap 2"),
    "mixed": ((2, 4, 2, 6, 48, 64), f"{PAGES} -cu_seqlens 0,1,6 -bottom_right -kv_type e4m3 -kv_scale tensor"),
    "window": ((2, 4, 2, 1, 80, 64), f"{PAGES} -sliding_window_look_back 20"),
    "ragged": ((2, 4, 2, 1, 48, 64), RAGGED),
    "latent": ((2, 4, 1, 2, 48, 96), f"{PAGES} -bottom_right -head_dim_v 64 -latent_v"),
    "fp8": ((2, 4, 2, 9, 9, 64), "-kv_type e4m3 -kv_scale tensor"),
}


def case_of(name):
    sizes, flags = SHAPES[name]
    return Case(replace(Shape.of(name, sizes, f"-dynamic {flags}"), as_served=True, fp8_queries=name == "fp8"), "cpu")


def attend(sequences, scale, causal, look_back=-1, cap=None):
    """Each sequence is its Q, K and V as [tokens,heads,D]. The masks end at its last key."""
    outputs = []
    for q, k, v in ([tensor.float().transpose(0, 1) for tensor in sequence] for sequence in sequences):
        k, v = (cache.repeat_interleave(len(q) // len(k), 0) for cache in (k, v))
        scores, (rows, keys) = q @ k.mT * scale, (q.shape[1], k.shape[1])
        back = torch.arange(keys - rows, keys)[:, None] - torch.arange(keys)
        hidden = (back < 0) & causal | (back > look_back) & (look_back >= 0)
        scores = cap * torch.tanh(scores / cap) if cap else scores
        outputs.append((scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v).transpose(0, 1))
    return torch.cat(outputs)


def cut(tensor, starts):
    return list(tensor) if starts is None else [tensor[low:high] for low, high in pairwise(starts)]


def flash(q, k, v, *, softmax_scale, causal, softcap, window_size=(-1, -1), qv=None, cache_seqlens=None, **more):
    if qv is not None:
        q, k = torch.cat([qv, q], -1), torch.cat([v, k], -1)
    q, k, v = (
        x.float() * more.get(f"{name}_descale", torch.ones(1)).max() for name, x in (("q", q), ("k", k), ("v", v))
    )
    q, k, v = cut(q, more.get("cu_seqlens_q")), *(cut(cache, more.get("cu_seqlens_k")) for cache in (k, v))
    lengths = [None] * len(q) if cache_seqlens is None else cache_seqlens
    sequences = [(q[at], k[at][:length], v[at][:length]) for at, length in enumerate(lengths)]
    return attend(sequences, softmax_scale, causal, window_size[0], softcap)


class Wrapper:
    def __init__(self, *_, backend):
        pass

    def plan(self, *lists, metadata=None, **options):
        self.lists, self.options = metadata or lists, options

    def compute(self, q, keys, values, scale):
        sequences, get = zip(cut(q, self.lists[0]), keys, values, strict=True), self.options.get
        return attend(sequences, scale * get("sm_scale"), get("causal"), get("window_left", -1), get("logits_soft_cap"))

    def gather(self, pool, lengths):
        assert pool.shape[1] == self.options["page_size"] and self.lists[2].min() >= 0
        pages = cut(self.lists[2], self.lists[1])
        return [pool.float()[own].flatten(0, 1)[:length] for own, length in zip(pages, lengths, strict=True)]


class Ragged(Wrapper):
    def run(self, q, k, v, q_scale=1, k_scale=1, v_scale=1, *, out):
        return out.copy_(self.compute(q, cut(k, self.lists[1]), cut(v, self.lists[1]), q_scale * k_scale) * v_scale)


class Paged(Wrapper):
    def run(self, q, pools, *, out, k_scale=1, v_scale=1):
        lengths = (self.lists[1].diff() - 1) * self.options["page_size"] + self.lists[3]
        return out.copy_(self.compute(q, *(self.gather(pool, lengths) for pool in pools), k_scale) * v_scale)


class Latent(Wrapper):
    def run(self, *, query, kv_cache, out):
        keys = self.gather(kv_cache[:, :, None], self.lists[3])
        return out.copy_(self.compute(query, keys, [key[..., : self.options["head_dim_ckv"]] for key in keys], 1))


LIBRARIES = SimpleNamespace(
    flash_attn_with_kvcache=flash,
    flash_attn_varlen_func=flash,
    BatchPrefillWithRaggedKVCacheWrapper=Ragged,
    BatchPrefillWithPagedKVCacheWrapper=Paged,
    mla=SimpleNamespace(
        BatchMLAPagedAttentionWrapper=Latent, MLAPlanMetadata=SimpleNamespace(csr=lambda *lists: lists)
    ),
)


@pytest.mark.parametrize("name", SHAPES)
def test_each_is_given_the_cases_attention(name, monkeypatch):
    monkeypatch.setattr(serving_peers, "_library", lambda *_: LIBRARIES)
    monkeypatch.setattr(serving_peers, "_WORKSPACE_BYTES", 16)
    case = case_of(name)
    assert case.error(serving_peers.flash_attention_3(case).call()) < MAX_ROW_ERROR / 2
    assert case.error(serving_peers.flashinfer(case, "fa3" if name == "fp8" else "fa2").call()) < MAX_ROW_ERROR / 2


def test_a_library_that_is_absent_or_broken_is_named(tmp_path, monkeypatch):
    (tmp_path / "broken_peer.py").write_text("raise OSError('no libcudart')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(NotApplicable, match="absent_peer is not installed"):
        serving_peers._library("absent_peer")
    with pytest.raises(NotApplicable, match="cannot be imported: no libcudart"):
        serving_peers._library("absent_peer", "broken_peer")
