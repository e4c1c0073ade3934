"""The calls of vLLM's back end, without vLLM."""

from functools import partial
from itertools import accumulate
from unittest import mock

import pytest
import torch

import rockgen
from rockgen.calls import recording
from rockgen.vllm.paged_layer import PagedLayer, StandIns, Step
from support.compiling import with_full

PAGE, PAGES, SEQUENCES, TOKENS, HEADS = 16, 3, 4, 24, 4
# Each sequence's new tokens: prefills, then a chunk among decodes, then drafts and an unused row of the batch.
BATCHES = [(20, 3, 0, 0), (1, 1, 19, 2), (4, 4, 4, 0), (1, 1, 1, 1), (17, 0, 1, 0)]
KINDS = {
    "window": {"window": 9, "softcap": 2.0},
    "plain": {},
    "fp8": {"fp8_dtype": torch.float8_e4m3fn},
    "latent": {"latent_dim": 32},
}


def expected(layer, q, k, v):
    k, v = (x.double().repeat_interleave(HEADS // x.shape[1], 1).transpose(0, 1) for x in (k, v))
    scores = q.double().transpose(0, 1) @ k.mT * layer.scale
    scores = layer.softcap * (scores / layer.softcap).tanh() if layer.softcap else scores
    behind = torch.arange(k.shape[1] - len(q), k.shape[1])[:, None] - torch.arange(k.shape[1])
    scores = scores.masked_fill((behind < 0) | (behind >= (layer.window or k.shape[1])), -torch.inf)
    return (scores.softmax(-1) @ v).transpose(0, 1).half()


def replayed(step):
    """The first batch is empty, so the run that compiles the kernels writes nothing."""
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


@pytest.mark.parametrize("kind", ["window", *with_full("plain", "fp8", "latent")])
def test_one_step_follows_changing_batches(kind, device, calls):
    """On a GPU the step is captured once, and replayed."""
    layer, is_latent = PagedLayer(64, 0.2, **KINDS[kind]), kind == "latent"
    kv_heads, stored = 1 if is_latent else 2, layer.fp8_dtype or torch.half
    cache = torch.full((SEQUENCES * PAGES, PAGE, kv_heads, 64 if is_latent else 128), torch.nan).to(stored).to(device)
    cache = (cache.view(torch.uint8) if layer.fp8_dtype else cache).transpose(1, 2)
    table, scale = torch.randperm(SEQUENCES * PAGES).view(SEQUENCES, PAGES), torch.tensor(0.5, device=device)
    starts, lengths = (torch.zeros(size, dtype=torch.int32, device=device) for size in (SEQUENCES + 1, SEQUENCES))
    batch = Step(TOKENS, starts, lengths, table.int().to(device), torch.full((TOKENS,), -1, device=device))
    projected = torch.zeros(TOKENS, HEADS + 2 * kv_heads, 64, dtype=torch.half, device=device)
    q, k, v = projected.split([HEADS, kv_heads, kv_heads], 1)
    out = q.new_empty(TOKENS, HEADS, layer.latent_dim or 64)

    def step():
        layer.append(cache, k, None if is_latent else v, batch.slot_mapping, scale, scale)
        layer.attend(batch, q, cache, out, scale, scale)

    run, seen = replayed(step) if device == "cuda" else step, [torch.zeros(0, 2 * kv_heads, 64)] * SEQUENCES
    for counts in BATCHES:
        projected.copy_(drawn := torch.randn(projected.shape).half())
        kept = (drawn * 2).to(stored).float() / 2
        rows = [slice(end - count, end) for end, count in zip(accumulate(counts), counts, strict=True)]
        batch.slot_mapping.fill_(-1)
        for b, own in enumerate(rows):
            places = len(seen[b]) + torch.arange(counts[b])
            batch.slot_mapping[own] = table[b, places // PAGE] * PAGE + places % PAGE
            seen[b] = torch.cat([seen[b], kept[own, HEADS:]])
        starts[1:], lengths[:] = torch.tensor([own.stop for own in rows]), torch.tensor(list(map(len, seen)))
        run()
        for own, tokens in zip(rows, seen, strict=True):
            keys, values = tokens.chunk(2, 1)
            wanted = expected(layer, drawn[own, :HEADS], keys, keys[..., :32] if is_latent else values)
            torch.testing.assert_close(out[own].cpu(), wanted, atol=4e-3, rtol=4e-3)
    assert len(calls) == (2 if device == "cuda" else len(BATCHES))


@pytest.mark.parametrize("kind", ["fp8", "latent", "encoder"])
def test_a_rehearsal_asks_for_the_programs_of_real_steps(kind):
    """Their tensors have other strides: q, k and v are parts of one projection, and the cache has its heads inside."""
    options = {"window": 9, "sinks": torch.ones(HEADS), "alibi_slopes": torch.ones(HEADS)} | KINDS.get(kind, {})
    layer, kv_heads, scale = PagedLayer(64, 0.2, **options), 1 if kind == "latent" else 2, torch.tensor(0.5)
    stored, page = torch.uint8 if layer.fp8_dtype else torch.half, None if kind == "encoder" else PAGE
    like = StandIns("cpu", torch.half, HEADS, kv_heads, layer.latent_dim or 64, page, stored, (((), scale.dtype),) * 2)
    limits = {"max_batch": SEQUENCES, "max_rows": TOKENS, "max_tokens": TOKENS, "max_keys": PAGES * PAGE}
    with mock.patch("rockgen.calls.kept_program", side_effect=lambda spec, _: spec):
        ready = rockgen.precompile(partial(layer.rehearse, like), **limits, jobs=1, progress=False)
    cache = torch.empty(9, PAGE, kv_heads, 64 if layer.latent_dim else 128, dtype=stored).transpose(1, 2)
    with recording(None) as requests:
        for batch, tokens in ((1, 1), (1, 23), (3, 3), (4, 9), (2, 17)):
            q, k, v = torch.empty(tokens, HEADS + 2 * kv_heads, 64).half().split([HEADS, kv_heads, kv_heads], 1)
            indices = (torch.zeros(shape, dtype=torch.int32) for shape in (batch + 1, batch, (batch, PAGES)))
            step, out = Step(tokens, *indices, torch.arange(tokens)), q.new_empty(tokens, HEADS, like.value_dim)
            if page is None:
                layer.encode(step, q, k, v, out)
            else:
                layer.append(cache, k, None if layer.latent_dim else v, step.slot_mapping, scale, scale)
                layer.attend(step, q, cache, out, scale, scale)
    assert len(requests) >= 4 and {request.spec for request in requests} <= set(ready)
