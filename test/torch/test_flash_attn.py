"""rockgen.flash_attn against the formulas of FlashAttention's documentation."""

import runpy
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

import rockgen
from rockgen import RockgenError
from support.compiling import with_full
from support.gradients import assert_same_gradients

fa = rockgen.flash_attn
HEADS, KV_HEADS, DIM = 4, 2, 32


def draw(device, *shape):
    return torch.randn(*shape, DIM).half().to(device)


def ints(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def formula(q, k, v, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, softmax_scale=DIM**-0.5):
    """One sequence, as [S,H,D]. Returns O and the LSE [H,S]."""
    q, k, v = (x.cpu().double().repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (q, k, v))
    scores = q @ k.mT * softmax_scale
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    ahead = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None] - (k.shape[1] - q.shape[1])
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.cpu()[:, None, None] * ahead.abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    scores = scores.masked_fill((ahead < -left) & (left >= 0) | (ahead > right) & (right >= 0), -torch.inf)
    lse = scores.logsumexp(-1)
    return (scores.softmax(-1).nan_to_num() @ v).transpose(0, 1), lse.masked_fill(lse == -torch.inf, torch.inf)


def assert_matches(out, lse, *sequence, **options):
    torch.testing.assert_close(
        (out.cpu().double(), lse.cpu().double()), formula(*sequence, **options), atol=4e-3, rtol=4e-3
    )


OPTIONS = {
    "plain": {},
    "causal": {"causal": True, "softmax_scale": 0.3},
    "causal-window": {"causal": True, "window_size": (3, 5), "softcap": 1.5},
    "both-ways": {"window_size": (3, 2)},
    "left": {"window_size": (2, -1)},
    "right": {"window_size": (-1, 2)},
    "alibi": {"alibi_slopes": True},
    "alibi-window": {"alibi_slopes": True, "window_size": (3, 2)},
}


def options_for(name, device):
    slopes = torch.linspace(0.1, 0.7, HEADS, device=device)
    return {key: slopes if key == "alibi_slopes" else value for key, value in OPTIONS[name].items()}


def cases(*always):
    return [*always, *(pytest.param(name, marks=pytest.mark.full) for name in OPTIONS if name not in always)]


@pytest.mark.parametrize("name", cases("causal-window"))
def test_dense(name, device, calls):
    options = options_for(name, device)
    for rows, keys in ((7, 13), (13, 7)):
        q, k, v = draw(device, 2, rows, HEADS), *draw(device, 2, 2, keys, KV_HEADS)
        out, lse, weights = fa.flash_attn_func(q, k, v, return_attn_probs=True, **options)
        assert out.is_contiguous() and weights.numel() == 0
        for b in range(2):
            assert_matches(out[b], lse[b], q[b], k[b], v[b], **options)
    assert len(calls) == 2


@pytest.mark.full
def test_alibi_with_a_window_over_enough_keys_to_skip_tiles(device):
    options, q, (k, v) = options_for("alibi-window", device), draw(device, 1, 130, HEADS), draw(device, 2, 1, 1030, 1)
    out, lse, _ = fa.flash_attn_func(q, k, v, return_attn_probs=True, **options)
    assert_matches(out[0], lse[0], q[0], k[0], v[0], **options)


@pytest.mark.parametrize("is_paged", [False, *with_full(True)])
@pytest.mark.parametrize("name", cases("alibi-window"))
def test_varlen(name, is_paged, device, calls):
    options, rows, keys = options_for(name, device), (0, 9, 9, 10, 16), (0, 20, 23, 23, 27)
    q, k, v = draw(device, 16, HEADS), *draw(device, 2, 27, KV_HEADS)
    given, table = (k, v), None
    if is_paged:
        given, table = draw(device, 2, 8, 16, KV_HEADS), ints(device, 5, 1, 7, 0, 2, 3, 6, 4).view(4, 2)
        for b, (first, end) in enumerate(pairwise(keys)):
            at = torch.arange(end - first, device=device)
            given[:, table[b, at // 16].long(), at % 16] = torch.stack([k, v])[:, first:end]
    starts = ints(device, *rows), ints(device, *keys)
    out, lse, _ = fa.flash_attn_varlen_func(
        q, *given, *starts, 9, 20, return_attn_probs=True, block_table=table, **options
    )
    for own, seen in zip(pairwise(rows), pairwise(keys), strict=True):
        own, seen = slice(*own), slice(*seen)
        assert_matches(out[own], lse[:, own], q[own], k[seen], v[seen], **options)
    assert len(calls) == 1


def test_the_packed_forms_take_the_same_positional_arguments(device, calls):
    qkv, starts = draw(device, 1, 9, 3, KV_HEADS), ints(device, 0, 9)
    others = 0.0, 0.3, True, (np.int64(3), -1), 1.5, None, False, True
    q, kv = qkv[:, :, 0], qkv[:, :, 1:]
    dense = fa.flash_attn_qkvpacked_func(qkv, *others), fa.flash_attn_kvpacked_func(q, kv, *others)
    for out, lse, _ in (
        *((out[0], lse[0], weights) for out, lse, weights in dense),
        fa.flash_attn_varlen_qkvpacked_func(qkv[0], starts, 9, *others),
        fa.flash_attn_varlen_kvpacked_func(q[0], kv[0], starts, starts, 9, 9, *others),
    ):
        assert_matches(out, lse, *qkv[0].unbind(1), softmax_scale=0.3, causal=True, window_size=(3, 0), softcap=1.5)
    assert len(calls) == 4


def turned(x, angles, is_interleaved):
    """As complex numbers. x is [S,H,D] and the angles are [S,half]."""
    half, result = angles.shape[1], x.cpu().double()
    columns = torch.arange(2 * half).view(half, 2) if is_interleaved else torch.arange(2 * half).view(2, half).T
    pairs = torch.view_as_complex(result[..., columns].contiguous()) * torch.exp(1j * angles[:, None])
    result[..., columns] = torch.view_as_real(pairs)
    return result.half()


@pytest.mark.parametrize(
    ("layout", "name", "is_interleaved"),
    [
        ("dense", "plain", True),
        ("paged", "both-ways", False),
        *with_full(("indexed", "causal", True)),
        *with_full(("dense", "alibi-window", False), ("indexed", "left", True), ("paged", "causal-window", False)),
    ],
)
def test_kvcache_rotates_writes_in_place_and_attends(layout, name, is_interleaved, device, calls):
    options, lengths, pads = options_for(name, device), (14, 4), (0, 2)
    q, k, v = draw(device, 2, 3, HEADS), *draw(device, 2, 2, 3, KV_HEADS)
    table = {"dense": [[0], [1]], "indexed": [[3], [0]], "paged": [[2, 0], [1, 3]]}[layout]
    caches, angles = draw(device, 2, 4, 32 // len(table[0]), KV_HEADS), torch.rand(32, 8) * 6
    wanted = caches.cpu().clone()
    out, lse = fa.flash_attn_with_kvcache(
        q,
        *caches,
        k,
        v,
        angles.cos().to(device),
        angles.sin().to(device),
        ints(device, *lengths),
        ints(device, 3, 0) if layout == "indexed" else None,
        ints(device, *pads),
        ints(device, *table) if layout == "paged" else None,
        rotary_interleaved=is_interleaved,
        return_softmax_lse=True,
        **options,
    )
    for b, (length, pad) in enumerate(zip(lengths, pads, strict=True)):
        own, new = wanted[:, table[b]].flatten(1, 2), slice(length, length + 3)
        own[0, new], own[1, new] = turned(k[b], angles[new], is_interleaved), v[b]
        wanted[:, table[b]] = own.unflatten(1, (len(table[b]), -1))
        query = turned(q[b], angles[length : length + 1 if name == "plain" else new.stop], is_interleaved)
        assert_matches(out[b], lse[b], query, *own[:, pad : new.stop], **options)
    torch.testing.assert_close(caches.cpu(), wanted)
    assert len(calls) == 1


def test_a_token_past_the_capacity_spares_the_next_sequence(device):
    caches, new = torch.zeros(2, 2, 8, KV_HEADS, DIM, dtype=torch.half, device=device), draw(device, 2, 3, KV_HEADS)
    fa.flash_attn_with_kvcache(draw(device, 2, 3, HEADS), *caches, new, new, cache_seqlens=ints(device, 7, 4))
    assert caches[0].any(-1).any(-1).nonzero().tolist() == [[0, 7], [1, 4], [1, 5], [1, 6]]


@pytest.mark.full
def test_a_cache_step_compiles_to_one_graph():
    q, new, caches = draw("cpu", 2, 3, HEADS), draw("cpu", 2, 3, KV_HEADS), draw("cpu", 2, 2, 8, KV_HEADS)
    k_cache, v_cache = caches[0].clone(), caches[1].clone()
    step = torch.compile(fa.flash_attn_with_kvcache, backend="aot_eager", fullgraph=True)
    found = step(q, k_cache, v_cache, new, new, cache_seqlens=4)
    assert torch.equal(found, fa.flash_attn_with_kvcache(q, *caches, new, new, cache_seqlens=4))
    assert torch.equal(k_cache, caches[0])


X, TABLE = torch.zeros(1, 4, 2, DIM), torch.zeros(1, 1, dtype=torch.int32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fa.flash_attn_func(X, X, X, 1.1), "dropout_p must be from 0 to 1"),
        (lambda: fa.flash_attn_with_kvcache(X.clone().requires_grad_(), X, X), "flash_attn_with_kvcache has none"),
        (lambda: fa.flash_attn_func(X[0], X, X), "q must be a 4D tensor"),
        (lambda: fa.flash_attn_func(X, X, X, window_size=4), "window_size must be two integers"),
        (lambda: fa.flash_attn_qkvpacked_func(X[None]), r"qkv must be \[...,3,heads,D\]"),
        (lambda: fa.flash_attn_with_kvcache(X, X, X, X, X), "need cache_seqlens"),
        (lambda: fa.flash_attn_with_kvcache(X, X, X, X, cache_seqlens=0), "v must be a 4D tensor"),
        (lambda: fa.flash_attn_with_kvcache(X, X, X, X, X, cache_seqlens=1), "4 more do not fit after 1"),
        (lambda: fa.flash_attn_with_kvcache(X, X, X, X, X, None, None, 0, block_table=TABLE[:, :0]), "holds 0 tokens"),
        (lambda: fa.flash_attn_with_kvcache(X, X, X, X, X, cache_seqlens=torch.ones(1)), "cache_seqlens must be int32"),
        (lambda: fa.flash_attn_with_kvcache(X, X, X, cache_seqlens=TABLE[0].numpy()), "cache_seqlens must be a tensor"),
        (lambda: fa.flash_attn_with_kvcache(X, X, X, cache_leftpad=TABLE), "cache_leftpad must be a tensor of shape"),
        (lambda: fa.flash_attn_with_kvcache(X, X, X, rotary_cos=X), "need the new k and v"),
        (lambda: fa.flash_attn_with_kvcache(X, X, X, X, X, TABLE, TABLE, 0), "the cache's 4 positions"),
        (lambda: fa.flash_attn_with_kvcache(X, X, X, cache_batch_idx=TABLE[0], block_table=TABLE), "cache_batch_idx"),
    ],
)
def test_a_refusal_names_its_argument(call, message):
    with torch.enable_grad(), pytest.raises(RockgenError, match=message):
        call()


def test_a_packed_batch_trains(device, backward_calls):
    starts, options = (0, 7, 19), {"causal": True, "window_size": (5, 0), "softcap": 3.0}

    def ours(qkv):
        return fa.flash_attn_varlen_qkvpacked_func(qkv, ints(device, *starts), 12, deterministic=True, **options)

    def theirs(qkv):
        return torch.cat([formula(*qkv[a:b].unbind(1), **options)[0] for a, b in pairwise(starts)]).to(device)

    assert_same_gradients(ours, theirs, [draw(device, 19, 3, 2).requires_grad_()], 5e-3)
    assert [call.deterministic for call in backward_calls] == [True]


@pytest.mark.full
def test_dropout_follows_the_seed_in_both_passes(device, backward_calls):
    q, k, v = (draw(device, 1, 9, 2).requires_grad_() for _ in range(3))
    outputs = [fa.flash_attn_func(q, k, v, 0.5) for seed in (1, 2, 1) if torch.manual_seed(seed)]
    assert torch.equal(outputs[0], outputs[2]) and not torch.equal(outputs[0], outputs[1])
    (dv,) = torch.autograd.grad(outputs[0].sum(), v)  # O is linear in V.
    torch.testing.assert_close((dv.float() * v).sum((1, 3)), outputs[0].float().sum((1, 3)), atol=3e-2, rtol=0)


@pytest.mark.full
def test_the_example(capsys, calls):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "flash_attn_decode.py"))
    assert "match" in capsys.readouterr().out and len(calls) == 3
