"""Programs whose result a capture could change in silence, and attention in forms that it could miss."""

import math
import sys
from functools import partial

import pytest
import torch
from functorch.compile import make_boxed_func
from torch.autograd import forward_ad
from torch.nn.functional import scaled_dot_product_attention as sdpa

import rockgen.torch
from rockgen.torch.capture import planning
from support.compiling import Backend, with_full


def qkv(rows=8, keys=8):
    return [torch.randn(1, 2, length, 16) for length in (rows, keys, keys)]


def agree(compiled, function, *inputs):
    torch.testing.assert_close(compiled(*inputs), function(*inputs), atol=2e-5, rtol=2e-5)


def check(function, *inputs):
    agree(torch.compile(function, backend="rockgen"), function, *inputs)


def attend(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def multiplied_in_place(x, w):
    h = x.softmax(-1)
    kept = h
    h @= w
    return h + kept


@pytest.mark.parametrize("function", [multiplied_in_place, lambda x, w: 1 - x.softmax(-1).gt_(0.1)])
def test_a_graph_with_no_attention_is_untouched(function, caplog):
    def backend(module, inputs):
        before = list(module.graph.nodes)
        compiled = torch._dynamo.lookup_backend("rockgen")(module, inputs)
        assert compiled == module.forward and list(module.graph.nodes) == before
        return compiled

    inputs = torch.randn(2, 2, 8, 8)
    assert torch.equal(torch.compile(function, backend=backend)(*inputs), function(*inputs))
    assert "stays with PyTorch" not in caplog.text


@pytest.mark.parametrize("writes_first", [False, True])
@pytest.mark.parametrize("aliased", [(False, True), (True, False)])
def test_inputs_that_alias_in_one_call_only(writes_first, aliased, calls):
    def function(q, k, v, other):
        if writes_first:
            other.mul_(2)
        scores = q @ k.mT
        other.mul_(2)
        return scores.softmax(-1) @ v

    compiled, (q, k, v) = torch.compile(function, backend="rockgen"), qkv()
    for is_aliased in aliased:
        results = []
        for candidate in (compiled, function):
            keys = k / 4
            results.append((candidate(q, keys, v, keys.view_as(keys) if is_aliased else keys.clone()), keys))
        torch.testing.assert_close(*results, atol=2e-5, rtol=2e-5)
    assert calls


def test_a_write_to_part_of_another_input_as_the_sizes_change():
    def function(q, k, v, part):
        part.mul_(2)
        return attend(q, k, v)

    compiled = torch.compile(function, backend="rockgen")
    for keys, is_aliased in ((11, True), (13, False), (14, True)):
        (q, k, v), results = qkv(7, keys), []
        for candidate in (compiled, function):
            values = v.clone()
            results.append((candidate(q, k, values, values[..., 8:] if is_aliased else v.clone()), values))
        torch.testing.assert_close(*results, atol=2e-5, rtol=2e-5)


def test_integers_keep_their_width(calls):
    def function(q, k, v, times):
        i = torch.arange(8)
        scores = q @ k.mT - (times[:, None] - times).abs() / 2.6e9
        return scores.masked_fill((i > i[:, None]) | (i[:, None] - i >= sys.maxsize), -math.inf).softmax(-1) @ v

    check(function, *qkv(), 1_700_000_000_000 + torch.randint(0, 10**10, (8,)))
    assert calls[0].causal


@pytest.mark.parametrize(
    "keeps",
    [
        lambda j, t: (j / 49).floor() == 1,
        lambda j, t: t - t[0] < 49,
        lambda j, t: (j - 52) // 4 == -1,
        lambda j, t: ((j - 50) * 0.75).int() == 0,
        lambda j, t: (j + 230).bfloat16() + 1 == 256,
    ],
)
def test_a_mask_rounds_as_eager_does(keeps, calls):
    def function(q, k, v, times):
        return (q @ k.mT).masked_fill(~keeps(torch.arange(52), times), -math.inf).softmax(-1) @ v

    check(function, *qkv(keys=52), 1e12 + torch.arange(52, dtype=torch.float64))
    assert calls


def test_scores_in_f64_keep_their_digits(caplog):
    check(lambda q, k, v, b: (q @ k.mT + b).softmax(-1).float() @ v, *qkv(), torch.randn(8, 8).double() + 1e9)
    assert "`add` of torch.float64" in caplog.text


def test_a_mild_constant_is_outweighed(calls):
    def function(q, k, v):
        return (q @ k.mT + ~torch.ones(8, 8, dtype=torch.bool).tril() * -1e4).softmax(-1) @ v

    q, k, v = qkv()
    check(function, q.round() * 60, k.round() * 60, v)
    assert calls[0].bias is None


def test_the_order_of_arguments_is_in_the_cache_key(calls):
    inputs = *qkv(), torch.randn(8, 8)
    check(lambda q, k, v, b: torch.sub(q @ k.mT, b).softmax(-1) @ v, *inputs)
    check(lambda q, k, v, b: torch.sub(b, q @ k.mT).softmax(-1) @ v, *inputs)
    check(lambda q, k, v, b: torch.sub(other=q @ k.mT, input=b).softmax(-1) @ v, *inputs)
    assert calls[0].description != calls[1].description == calls[2].description


GROWING = {
    "half of the keys": (lambda i, j, keys: ((i - j).abs() >= 1) & (j <= keys // 2), (9, 11, 12, 13)),
    "all but the diagonal": (lambda i, j, keys: ~((i - j).abs() < 1), (5, 6, 7, 2, 30)),
}


@pytest.mark.parametrize("name", GROWING)
def test_one_row_over_a_growing_cache(name, calls):
    keeps, lengths = GROWING[name]

    def function(q, k, v):
        keys = k.shape[2]
        mask = keeps(torch.arange(1)[:, None], torch.arange(keys), keys)
        return (q @ k.mT).masked_fill(~mask, -math.inf).softmax(-1) @ v

    backend = Backend()
    compiled = torch.compile(function, backend=backend)
    for keys in lengths:
        agree(compiled, function, *qkv(1, keys))
    assert len(calls) == len(lengths) and len(backend.graphs) == 2
    assert len({call.description for call in calls[1:]}) == 1


def test_a_length_folds_with_separate_k_and_v(calls, caplog):
    def function(q, k, v, p):
        return sdpa(q, k, v, attn_mask=(torch.arange(k.shape[2]) <= p)[None])

    compiled = torch.compile(function, backend="rockgen")
    for keys in (9, 10, 11):
        agree(compiled, function, *qkv(1, keys), torch.tensor(6))
    assert [(call.last_valid_kv_index is None, call.bias) for call in calls] == [(False, None)] * 3
    assert "Traceback" not in caplog.text


class Causal(torch.nn.Module):
    def forward(self, q, k, v):
        return sdpa(q, k, v, is_causal=True)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("table", [None, *with_full({})])
def test_an_exported_program(table, calls):
    inputs = tuple(qkv())
    module = torch.export.export(Causal(), inputs).run_decompositions(table).module()
    backend = Backend()
    agree(torch.compile(module, backend=backend), Causal(), *inputs)
    assert calls[0].causal and calls[0].bias is None and not backend.left_to_torch


@pytest.mark.parametrize("op", ["flash_attention_for_cpu", *with_full("attention_math")])
def test_a_back_end_of_sdpa(op, calls):
    function = getattr(torch.ops.aten, f"_scaled_dot_product_{op}")
    check(lambda q, k, v: function(q, k, v, is_causal=True)[0], *qkv())
    assert calls[0].causal


def test_an_encoder_layer_adds_a_float_mask(calls):
    layer = torch.nn.TransformerEncoderLayer(32, 2, 16, dropout=0, batch_first=True)
    x, mask = torch.randn(2, 9, 32), torch.randn(9, 9)
    wanted = layer(x, mask)
    torch.testing.assert_close(torch.compile(layer.eval(), backend="rockgen")(x, mask), wanted, atol=2e-5, rtol=2e-5)
    assert len(calls) == 1


@pytest.mark.parametrize("place", ["scores", "weights"])
def test_a_graph_break_in_an_attention_is_logged(place, caplog):
    def function(q, k, v):
        scores = q @ k.mT
        if place == "scores":
            torch._dynamo.graph_break()
        weights = scores.softmax(-1)
        if place == "weights":
            torch._dynamo.graph_break()
        return weights @ v

    check(function, *qkv())
    assert caplog.text.count("a graph break cuts it in two") == 1


def test_a_tangent_goes_through(calls):
    (q, k, v), compiled, tangents = qkv(), torch.compile(attend, backend="rockgen"), []
    compiled(q, k, v)
    for function in (compiled, attend):
        with forward_ad.dual_level():
            tangents.append(forward_ad.unpack_dual(function(forward_ad.make_dual(q, v), k, v)).tangent)
    torch.testing.assert_close(*tangents)
    assert len(calls) == 1


def test_the_plain_call_runs_inside_a_compiled_function():
    inputs = qkv()
    compiled = torch.compile(lambda q, k, v: rockgen.attention(q, k, v, scale=1.0), backend="rockgen", fullgraph=True)
    agree(compiled, attend, *inputs)


TRANSFORMS = {
    "jvp": lambda f, k: torch.func.jvp(f, (k,), (k.flip(2),)),
    "grad": lambda f, k: torch.func.grad(lambda k: f(k).square().sum())(k),
    "vmap": lambda f, k: torch.vmap(f)(torch.stack([k, -k])),
}


@pytest.mark.parametrize("place", ["inside", "outside"])
@pytest.mark.parametrize("function", [attend, sdpa])
@pytest.mark.parametrize("name", ["jvp", *with_full("grad", "vmap")])
def test_a_transform_of_torch_func(name, function, place):
    (q, k, v), transform = (x[0] / 2 for x in qkv()), TRANSFORMS[name]

    def of_keys(k):
        return function(q, k, v)

    if place == "inside":
        found = torch.compile(lambda k: transform(of_keys, k), backend="rockgen")(k)
    else:
        found = transform(torch.compile(of_keys, backend="rockgen"), k)
    torch.testing.assert_close(found, transform(of_keys, k), atol=2e-5, rtol=2e-5)


def test_the_key_has_no_names_and_no_example_sizes(monkeypatch):
    texts, match_of = [], planning.match_of
    monkeypatch.setattr(planning, "match_of", lambda text, *rest: texts.append(text) or match_of(text, *rest))
    for function, rows in ((attend, 5), (lambda a, b, c: torch.softmax(torch.matmul(a, b.transpose(2, 3)), 3) @ c, 7)):
        agree(torch.compile(function, backend="rockgen", dynamic=True), attend, *qkv(rows, 2 * rows))
    assert texts[0] == texts[1] and "?" in texts[0]


def test_inductor_gets_constants_and_knows_the_parameters(monkeypatch, calls):
    """As on a GPU, but with no code generated. A CUDA graph would copy a parameter that is not marked static."""
    from torch._inductor import compile_fx

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.randn(16))

        def forward(self, q, k, v):
            return attend(q, k, v) * self.gain + torch.tensor([1.0, 2.0]).view(2, 1, 1)

    static = []

    def generate(module, inputs, static_input_idxs, **_):
        static.extend(inputs[number].shape for number in static_input_idxs)
        return make_boxed_func(module.forward)

    monkeypatch.setattr(rockgen.torch.backend, "uses_gpu", lambda module: True)
    monkeypatch.setattr(compile_fx, "compile_fx", partial(compile_fx.compile_fx, inner_compile=generate))
    model, options = Model(), {"pattern_matcher": False, "fx_graph_cache": False}
    agree(torch.compile(model, backend="rockgen", options=options), model, *qkv())
    assert len(calls) == 1 and static == [(16,)]


@pytest.mark.full
def test_inductor_takes_the_rest(monkeypatch, calls):
    """As on a GPU, with a write to an input and sizes that change."""

    def function(q, k, v, steps):
        steps.add_(1)
        return sdpa(q, k, v, is_causal=True).transpose(1, 2).flatten(2) * torch.tensor([2.0] * 32)

    monkeypatch.setattr(rockgen.torch.backend, "uses_gpu", lambda module: True)
    compiled, steps = torch.compile(function, backend="rockgen", dynamic=True), torch.zeros(())
    for keys in (9, 12):
        agree(compiled, function, *qkv(5, keys), steps)
    assert len(calls) == 2 and steps == 4


def added(scores, keeps, fill):
    return scores + torch.zeros_like(keeps, dtype=scores.dtype).masked_fill(~keeps, fill)


@pytest.mark.parametrize(
    ("dtype", "masked"),
    [
        (torch.float16, lambda s, keeps, stored: added(s, keeps, -65504)),
        (torch.bfloat16, lambda s, keeps, stored: s + stored),
        (torch.float16, lambda s, keeps, stored: (s + torch.where(keeps, 0.0, -1e4)).half()),
    ],
    ids=["computed", "stored", "cast"],
)
def test_a_16_bit_sum_erases_the_scores_of_a_row_with_no_key(dtype, masked, calls):
    def function(q, k, v, lengths, stored):
        return masked(q @ k.mT / 8, torch.arange(8) < lengths, stored).softmax(-1) @ v

    q, k, v = (item.to(dtype) for item in qkv())
    lengths = torch.tensor([0, 5]).view(2, 1, 1)
    inputs = q, k, v, lengths, ((torch.arange(8) >= lengths) * -1e4).to(dtype)
    found, tolerance = torch.compile(function, backend="rockgen")(*inputs), 2 * torch.finfo(dtype).eps
    torch.testing.assert_close(found, function(*inputs), atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(found[0, 0], v[0, 0].mean(0).expand(8, 16), atol=tolerance, rtol=tolerance)
    assert len(calls) == 1
