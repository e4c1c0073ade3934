"""Attention as people write it, through torch.compile(backend="rockgen")."""

import math

import pytest
import torch
from torch.nn.functional import dropout, elu
from torch.nn.functional import scaled_dot_product_attention as sdpa

import rockgen.torch
from support.compiling import Backend, check, positions, qkv, with_full


def grouped(q, k, v):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v


def windowed(q, k, v):
    rows, keys = positions(q, k)
    return (q @ k.mT).masked_fill((keys > rows) | (keys <= rows - 9), -math.inf).softmax(-1) @ v


def in_place(q, k, v):
    scores = q @ k.transpose(-2, -1)
    scores *= 0.25
    scores.masked_fill_(torch.ones(5, 21, dtype=torch.bool, device=q.device).triu_(1), -math.inf)
    return dropout(scores.softmax(-1), 0.1, training=False) @ v


def assigned(q, k, v):
    scores = q @ k.mT
    scores[:, :, torch.ones(5, 21, dtype=torch.bool, device=q.device).triu(1)] = -math.inf
    return scores.softmax(-1) @ v


def capped(q, k, v):
    scores = 3 * torch.tanh(torch.einsum("bhqd,bhkd->bhqk", q, k) / 7)
    return torch.einsum("bhqk,bhkd->bqhd", scores.softmax(-1), v)


def divided_last(q, k, v):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights @ v.flatten(0, 1) / weights.sum(-1, keepdim=True)


def latent(q, k, v):
    return (q @ k.mT).softmax(-1) @ k[..., :8]


def linear(q, k, v):
    q, k = elu(q) + 1, elu(k) + 1
    return q @ (k.mT @ v) / (q @ k.sum(2).unsqueeze(-1))


def causal_linear(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    weights = torch.einsum("bqhd,bkhd->bhqk", elu(q) + 1, elu(k) + 1).tril()
    return torch.einsum("bhqk,bkhd->bqhd", weights / (weights.sum(-1, keepdim=True) + 0.5), v)


CASES = {
    "grouped": (grouped, {"kv_heads": 2}, "grouped-query", []),
    "one kv head": (grouped, {"kv_heads": 1}, "multi-query", []),
    "window": (windowed, {}, "multi-head", ["causal", "prefix_offset", "causal_look_back=8"]),
    "in place": (in_place, {}, "multi-head", ["causal"]),
    "assigned": (assigned, {}, "multi-head", ["causal"]),
    "soft cap": (capped, {}, "multi-head", ["softcap=3"]),
    "divided last": (divided_last, {}, "multi-head", []),
    "sdpa": (
        lambda q, k, v: sdpa(q, k, v, is_causal=True, enable_gqa=True),
        {"kv_heads": 2},
        "grouped-query",
        ["causal"],
    ),
    "latent": (latent, {"kv_heads": 1, "rows": 1}, "latent", []),
    "linear": (linear, {}, "linear", []),
    "causal linear": (causal_linear, {"rows": 21}, "linear", ["causal"]),
}


@pytest.mark.parametrize("name", [*list(CASES)[:-1], *with_full("causal linear")])
def test_runs_on_our_kernels(name, device, calls):
    function, sizes, variant, folded = CASES[name]
    inputs = qkv(**sizes, device=device)
    assert not check(function, *inputs).left_to_torch
    assert len(calls) == 1 and getattr(calls[0], "bias", None) is None
    (finding,) = rockgen.torch.explain(function, *inputs)
    assert (finding.variant, finding.folded, finding.unfolded, finding.reason) == (variant, folded, [], None)


def test_the_cache_is_read_where_it_lies(calls):
    q, k, v = qkv(kv_heads=2)
    k = k.transpose(1, 2).contiguous().transpose(1, 2)
    check(grouped, q, k, v)
    assert (calls[0].k.data_ptr(), calls[0].k.stride(), calls[0].v.data_ptr()) == (
        k.data_ptr(),
        k.stride(),
        v.data_ptr(),
    )


def test_a_gather_through_a_table_is_paged(device, calls):
    def attend(q, k_pool, v_pool, table, lengths):
        k, v = (pool[table].flatten(1, 2).transpose(1, 2).repeat_interleave(2, 1) for pool in (k_pool, v_pool))
        hidden = torch.arange(k.shape[2], device=q.device) >= lengths.view(-1, 1, 1, 1)
        return (q @ k.mT).masked_fill(hidden, -math.inf).softmax(-1) @ v

    inputs = [torch.randn(2, 4, 1, 16), *torch.randn(2, 7, 16, 2, 16), torch.tensor([[4, -1, 2], [1, 5, 0]])]
    inputs = [tensor.to(device) for tensor in (*inputs, torch.tensor([40, 17]))]
    assert not check(attend, *inputs).left_to_torch and calls[0].k.data_ptr() == inputs[1].data_ptr()
    (finding,) = rockgen.torch.explain(attend, *inputs)
    assert (finding.variant, finding.folded, finding.unfolded) == ("paged", ["last_valid_kv_index", "block_table"], [])


def paged(q, k, v, table):
    k, v = (pool[table].flatten(1, 2).transpose(1, 2) for pool in (k, v))
    return sdpa(q, k, v, enable_gqa=True)


def paged_inputs(step):
    return torch.randn(3, 4, 1, 8), *torch.randn(2, 9 + step, 16, 2, 8), torch.randint(-9, 9, (3, 5 + step))


def in_blocks(q, k, v, blocks):
    return sdpa(q, k, v, blocks.repeat_interleave(16, 0).repeat_interleave(16, 1))


def block_inputs(step):
    length = 48 + 16 * step
    return *qkv(length, length, 1, 1, 1), (torch.eye(3 + step) + torch.rand(3 + step, 3 + step)) > 0.7


def reordered(q, k, v, beams):
    return sdpa(q, k.index_select(0, beams), v.index_select(0, beams))


def beam_inputs(step):
    return *qkv(1, 9 + step), torch.tensor([1, 1])


@pytest.mark.parametrize(
    ("function", "draw", "keyword"),
    [(paged, paged_inputs, "block_table"), (in_blocks, block_inputs, "block_mask"), (reordered, beam_inputs, "k")],
)
def test_one_graph_serves_a_pool_a_block_mask_or_a_cache_that_grows(function, draw, keyword, calls):
    backend = Backend()
    compiled = torch.compile(function, backend=backend, dynamic=True)
    for inputs in map(draw, (0, 1)):
        torch.testing.assert_close(compiled(*inputs), function(*inputs), atol=2e-5, rtol=2e-5)
    assert len(backend.graphs) == 1 and getattr(calls[1], keyword) is not None and calls[1].bias is None


def test_a_clamped_table_has_no_absent_pages(device, calls):
    def attend(q, k_pool, v_pool, table):
        k, v = (pool[table.clamp(0, 6)].flatten(1, 2).transpose(1, 2) for pool in (k_pool, v_pool))
        return (q @ k.mT).softmax(-1) @ v

    inputs = [torch.randn(2, 2, 1, 16), *torch.randn(2, 7, 16, 2, 16), torch.tensor([[4, -1, 2], [2**32 + 1, 7, 0]])]
    inputs = [tensor.to(device) for tensor in inputs]
    assert not check(attend, *inputs).left_to_torch and calls[0].k.data_ptr() == inputs[1].data_ptr()


def test_a_growing_cache_compiles_once_and_keeps_its_window(device, calls):
    """The window hides nothing at the first sizes."""
    backend = Backend()
    compiled = torch.compile(windowed, backend=backend, dynamic=True)
    for rows, keys, batch in ((3, 5, 2), (3, 6, 2), (7, 30, 3), (2, 70, 2)):
        inputs = qkv(rows, keys, batch, device=device)
        torch.testing.assert_close(compiled(*inputs), windowed(*inputs), atol=2e-5, rtol=2e-5)
    assert len(backend.graphs) == 1 and not backend.left_to_torch
    assert [(call.prefix_offset, call.causal_look_back, call.bias) for call in calls] == [
        (n, 8, None) for n in (2, 3, 23, 68)
    ]


def squashed(q, k, v):
    return (q @ k.mT).sigmoid().softmax(-1) @ v


@pytest.mark.parametrize("dynamic", [False, True])
def test_other_work_on_the_scores_runs_in_the_kernel(dynamic, device, calls):
    assert not check(squashed, *qkv(device=device), dynamic=dynamic).left_to_torch and len(calls) == 1


def test_a_score_that_follows_the_sizes_needs_one_kernel_and_no_bias(calls):
    def attend(q, k, v, slopes):
        rows, keys = positions(q, k)
        return (q @ k.mT - slopes[:, None, None] * (rows - keys).abs()).softmax(-1) @ v

    compiled, slopes = torch.compile(attend, backend="rockgen", dynamic=True), torch.rand(4)
    for rows, keys in ((5, 21), (7, 30)):
        inputs = *qkv(rows, keys), slopes
        torch.testing.assert_close(compiled(*inputs), attend(*inputs), atol=2e-5, rtol=2e-5)
    assert calls[0].description == calls[1].description and calls[0].bias is None


def test_a_cache_written_after_it_was_read(calls):
    def attend(q, k, v):
        scaled = k * 0.5
        k[:, :, 0] = 9
        return (q @ scaled.mT).softmax(-1) @ v

    q, k, v = qkv()
    found = torch.compile(attend, backend="rockgen")(q, k.clone(), v)
    torch.testing.assert_close(found, attend(q, k, v), atol=2e-5, rtol=2e-5)
    assert len(calls) == 1


def test_weights_stay_available(calls):
    def attend(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    inputs = qkv()
    check(attend, *inputs)
    assert len(calls) == 1 and "PyTorch still computes them" in str(rockgen.torch.explain(attend, *inputs))


@pytest.mark.parametrize("masks", ["both", *with_full("padding")])
@pytest.mark.parametrize("layer", ["self", "cross", "encoder", "gelu encoder"])
def test_the_layers_of_torch_nn(layer, masks, calls):
    x, memory = torch.randn(2, 2, 9, 32)
    padding = torch.arange(9) >= torch.tensor([[9], [6]])
    future = torch.ones(9, 9, dtype=torch.bool).triu(1) if masks == "both" else None
    if layer.endswith("encoder"):
        options = {"activation": "gelu", "norm_first": True} if "gelu" in layer else {}
        module = torch.nn.TransformerEncoderLayer(32, 2, 16, batch_first=True, **options).eval()
        check(module, x, future, padding)
    else:
        module = torch.nn.MultiheadAttention(32, 2, batch_first=True).eval()
        check(lambda x, y: module(x, y, y, padding, attn_mask=future)[0], x, x if layer == "self" else memory)
    assert len(calls) == 1


def test_a_layer_whose_weights_are_used_stays_with_torch(caplog, calls):
    module, x = torch.nn.MultiheadAttention(32, 2).eval(), torch.randn(9, 2, 32)
    check(module, x, x, x)
    assert "need_weights=False" in caplog.text and not calls


def test_attention_in_a_checkpoint_is_taken(calls):
    check(lambda *inputs: torch.utils.checkpoint.checkpoint(grouped, *inputs, use_reentrant=False), *qkv())
    assert len(calls) == 1


def test_attention_in_a_condition_is_reported(caplog, calls):
    check(lambda q, k, v: torch.cond(q.sum() > 0, squashed, lambda q, k, v: q + 1, (q, k, v)), *qkv())
    assert "inside torch.cond" in caplog.text and not calls


def test_autocast(calls):
    with torch.autocast("cpu", torch.bfloat16):
        check(grouped, *qkv(), tolerance=2e-2)
    assert calls[0].q.dtype == torch.bfloat16


def near_linear(q, k, v):
    q, k = elu(q) + 1, elu(k) + 1
    return q @ (k.mT @ v) / (q @ k[:, :, :12].sum(2).unsqueeze(-1))


def windowed_linear(q, k, v):
    length = q.shape[2]
    weights = (elu(q) + 1) @ (elu(k) + 1).mT * torch.ones(length, length).tril().triu(-8)
    return weights @ v / weights.sum(-1, keepdim=True)


@pytest.mark.parametrize(("length", "dynamic"), [(12, False), (5, True)])
def test_linear_attention_with_a_window_is_not_taken_for_causal(length, dynamic, calls):
    check(windowed_linear, *qkv(length, length), dynamic=dynamic)
    assert not calls


def test_linear_attention_with_dynamic_sizes(calls):
    check(causal_linear, *qkv(5, 5), dynamic=True)
    assert len(calls) == 1


def running_sums(q, k, v):
    q, k = elu(q) + 1, elu(k) + 1
    states = (k[..., None] * v[..., None, :]).cumsum(2)
    return torch.einsum("bhnd,bhnde->bhne", q, states) / ((q * k.cumsum(2)).sum(-1, keepdim=True) + 1e-6)


def floored(q, k, v):
    """The floor is above some rows' sums, and the first row's is 0."""
    q, k = elu(q[:, 0] - 99 * (torch.arange(q.shape[2]) == 0)[:, None]) + 1, elu(k[:, 0]) + 1
    return q @ (k.mT @ v[:, 0]) / (q * k.sum(1, keepdim=True)).sum(-1, keepdim=True).clamp(min=150)


def grouped_linear(q, k, v):
    q, k, v = elu(q * 0.5) + 1, (elu(k[:, :2]) + 1).repeat_interleave(2, 1), v[:, :2].repeat_interleave(2, 1)
    return torch.einsum("bhld,bhdm,bhl->blhm", q, k.mT @ v, 1 / (torch.einsum("bhld,bhd->bhl", q, k.sum(2)) + 1e-6))


@pytest.mark.parametrize("dynamic", [False, *with_full(True)])
@pytest.mark.parametrize("function", [running_sums, floored, grouped_linear])
def test_other_spellings_of_linear_attention(function, dynamic, calls):
    assert not check(function, *qkv(7, 7), dynamic=dynamic).left_to_torch
    assert calls[0].causal == (function is running_sums)
    assert calls[0].k.shape[:2] == (2, {running_sums: 4, floored: 1, grouped_linear: 2}[function])


@pytest.mark.parametrize("order", [1, -1])
def test_latent_attention_as_the_sum_of_two_products(order):
    def function(q, k, v, rotary):
        first, second = [(q, k), (q.flip(-1), rotary)][::order]
        return ((first[0] @ first[1].mT + second[0] @ second[1].mT) / 4).softmax(-1) @ v

    q, k, v = qkv(kv_heads=1)
    for values, variant in ((k, "latent"), (v, "multi-query")):
        assert [item.variant for item in rockgen.torch.explain(function, q, k, values, k + 1)] == [variant]


def normalised(scores):
    weights = scores.clamp(max=9).exp()
    return weights / weights.sum(-1, keepdim=True)


DECLINED = {
    "dropout of the scores": (lambda q, k, v: dropout(q @ k.mT, 0.5).softmax(-1) @ v, "not the last op"),
    "double": (lambda q, k, v: sdpa(q.double(), k.double(), v.double()), "float64"),
    "other axis": (lambda q, k, v: (q @ k.mT).softmax(-2) @ v, "not a softmax over the keys"),
    "unknown op on the scores": (lambda q, k, v: (q @ k.mT).cumprod(-1).softmax(-1) @ v, "its `cumprod`"),
    "unknown op on the weights": (lambda q, k, v: (q @ k.mT).softmax(-1).roll(1, -1) @ v, "its `roll`"),
    "unknown ops before an exp": (lambda q, k, v: normalised((q @ k.mT).roll(1, -1).cumprod(-1)) @ v, "its `cumprod`"),
    "unknown ops on both sides": (lambda q, k, v: (q @ k.mT).roll(1, -1).softmax(-1).cumprod(-1) @ v, "its `roll`"),
    "near linear": (near_linear, "normalised form"),
}


@pytest.mark.parametrize("name", DECLINED)
def test_what_stays_with_torch_is_logged(name, caplog, calls):
    (function, reason), inputs, results = DECLINED[name], qkv(), []
    for candidate in (torch.compile(function, backend="rockgen"), function):
        torch.manual_seed(1)
        results.append(candidate(*inputs))
    assert torch.equal(*results) and not calls
    assert "stays with PyTorch" in caplog.text and reason in caplog.text
