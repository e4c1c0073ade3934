"""The custom ops, and the drop-in for scaled_dot_product_attention."""

import inspect
import itertools

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

import rockgen.torch
from rockgen.core.spec import Formulas
from rockgen.torch import descriptions
from rockgen.torch import scaled_dot_product_attention as sdpa
from support.gpu import ARCH


def random(*shapes, device="cpu"):
    return [torch.randn(*shape, 16).to(device) for shape in shapes]


def test_opcheck(device):
    q, k, v = random((2, 4, 5), (2, 2, 9), (2, 2, 9), device=device)
    options = {"last_valid_kv_index": torch.tensor([8, 5], device=device), "diagonal": 2, "rows_first": True}
    torch.library.opcheck(torch.ops.rockgen.attention.default, (q, k, v), options)
    torch.library.opcheck(torch.ops.rockgen.linear_attention.default, (q, k, v))


@pytest.mark.parametrize("last", [None, 6, [8, 5]])
def test_the_op_takes_the_keywords_of_the_call(last):
    inputs, options = random((2, 4, 3), (2, 2, 9), (2, 2, 9)), {"causal": "bottom_right", "last_valid_kv_index": last}
    torch.testing.assert_close(rockgen.torch.attention(*inputs, **options), rockgen.attention(*inputs, **options))


SAME = [(2, 4, 5), (2, 4, 9), (2, 4, 9)]
CASES = {
    "causal": (SAME, {"is_causal": True, "scale": 0.3}, None),
    "grouped": ([(2, 4, 5), (2, 2, 9), (2, 2, 9)], {"enable_gqa": True}, None),
    "bool mask with empty rows": (SAME, {}, lambda: (torch.rand(2, 1, 5, 9) > 0.3) & (torch.arange(5)[:, None] > 0)),
    "float mask": (SAME, {}, lambda: torch.randn(5, 9)),
    "two axes": ([(5,), (9,), (9,)], {}, None),
    "three axes": ([(4, 5), (4, 9), (4, 9)], {}, lambda: torch.randn(4, 5, 9)),
    "five axes that broadcast": ([(3, 2, 1, 5), (2, 4, 9), (3, 1, 4, 9)], {}, lambda: torch.randn(2, 1, 5, 9)),
}


@pytest.mark.parametrize("name", CASES)
def test_the_drop_in_gives_torchs_results(name, device, calls):
    shapes, options, mask = CASES[name]
    inputs = [*random(*shapes, device=device), mask and mask().to(device)]
    wanted = torch_sdpa(*(tensor if tensor is None else tensor.cpu() for tensor in inputs), **options)
    torch.testing.assert_close(sdpa(*inputs, **options).cpu(), wanted, atol=1e-5, rtol=1e-5)
    assert len(calls) == 1


@pytest.mark.parametrize("shapes", [[(0, 4, 5), (0, 4, 9)], [(1, 4, 0), (1, 4, 9)], [(1, 1, 5), (2, 4, 0)]])
def test_the_drop_in_gives_torchs_results_for_empty_operands(shapes, caplog):
    inputs = *random(*shapes, shapes[1]), torch.zeros(shapes[1][2])
    torch.testing.assert_close(sdpa(*inputs), torch_sdpa(*inputs))
    assert not caplog.text


@pytest.mark.parametrize("is_traced", [False, True])
def test_the_drop_in_gives_torchs_strides(is_traced, device, monkeypatch):
    monkeypatch.setattr(rockgen, "attention", lambda *_, out, **__: out)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: is_traced)
    for rank, value_dim, mask_rank in itertools.product((2, 3, 4, 5), (16, 32), (0, 2, 3)):
        shape = (3, 2, 4, 8, 16)[-rank:]
        for order in itertools.islice(itertools.permutations(range(rank)), 24):
            q = torch.empty_permuted(shape, order, device=device).zero_()
            k, v = q.contiguous(), q.new_zeros(*shape[:-1], value_dim)
            mask = q.new_zeros((4, 8, 8)[-min(mask_rank, rank) :]) if mask_rank else None
            assert sdpa(q, k, v, mask).stride() == torch_sdpa(q, k, v, mask).stride(), (rank, order, mask_rank)


def test_a_transposed_q_of_three_axes_can_be_viewed():
    q, k, v = (tensor.transpose(0, 1) for tensor in random((5, 4), (9, 4), (9, 4)))
    wanted = torch_sdpa(q, k, v)
    found = sdpa(q, k, v)
    assert found.stride() == wanted.stride()
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("is_patched", [False, True])
@pytest.mark.parametrize("kind", [causal_lower_right, causal_upper_left])
def test_the_drop_in_takes_a_causal_bias(kind, is_patched, monkeypatch, calls):
    (q, k, v), bias = random(*SAME), kind(5, 9)
    wanted = torch_sdpa(q, k, v, bias)
    if is_patched:
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", sdpa)
    torch.testing.assert_close(sdpa(q, k, v, bias), wanted)
    with torch.enable_grad():
        torch.testing.assert_close(sdpa(q.requires_grad_(), k, v, bias), wanted)
    assert [call.bias for call in calls] == [None] * 2
    with pytest.raises(ValueError, match="causal=True"):
        sdpa(q, k, v, bias, is_causal=True)


def test_the_drop_in_can_replace_torchs_and_be_compiled(monkeypatch, calls):
    inputs = random(*SAME)
    wanted = torch_sdpa(*inputs, is_causal=True)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", sdpa)
    found = torch.compile(sdpa, backend="aot_eager", fullgraph=True, dynamic=True)(*inputs, is_causal=True)
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-5)
    assert len(calls) == 1 and sdpa(*inputs, dropout_p=1.0).count_nonzero() == 0


def test_the_op_of_a_matched_attention_passes_opcheck_and_compiles_for_hopper(calls):
    def attend(q, k, v, padding):
        future = torch.arange(k.shape[2]) > torch.arange(q.shape[2])[:, None] + 4
        return (q @ k.mT + padding).masked_fill(future, -1e4).softmax(-1) @ v

    inputs = *(tensor.half() for tensor in random(*SAME)), torch.randn(2, 1, 1, 9).half()
    with rockgen.torch.target("sm_90a"):
        torch.testing.assert_close(
            torch.compile(attend, backend="rockgen")(*inputs), attend(*inputs), atol=2e-2, rtol=0
        )
    (call,) = calls
    assert call.formulas.hidden and call.bias.shape == (2, 1, 1, 9)
    given = [getattr(call, name) for name in ("q", "k", "v", *descriptions.read_description(call.description)[0])]
    tensors, numbers = ([item for item in given if isinstance(item, kind)] for kind in (torch.Tensor, int))
    torch.library.opcheck(torch.ops.rockgen.spec.default, (call.description, tensors, numbers, True))


def test_the_op_has_every_keyword_of_the_call():
    names = {item.name for item in torch.ops.rockgen.attention.default._schema.arguments}
    assert inspect.signature(rockgen.attention).parameters.keys() - names == {"out", "return_lse"}
    with pytest.raises(TypeError, match="unexpected keyword argument 'window'"):
        rockgen.torch.attention(*random(*SAME), window=3)


def test_the_op_takes_packed_rows_scales_and_an_output(device):
    q, k, v = random((7, 4), (12, 2), (12, 2), device=device)
    k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
    options = {"cu_seqlens_q": [0, 2, 7], "cu_seqlens_k": range(0, 13, 6), "causal": "bottom_right", "split_kv": 1}
    options |= {"k_scale": 2, "v_scale": 0.5, "alibi_slopes": [1, 0, 2, 1], "return_lse": True}
    rockgen.compile_attention(q, k, v, **options, arch=ARCH)  # rockgen.torch.target does not reach the plain call.
    found = rockgen.torch.attention(q, k, v, out=(out := torch.empty_like(q)), **options)
    torch.testing.assert_close(found, rockgen.attention(q, k, v, **options))
    assert found[0] is out
    with pytest.raises(rockgen.RockgenError, match="out must be"):
        rockgen.torch.attention(q, k, v, out=out[None], **options)


def test_the_compiled_op_takes_key_ranges_and_bounds_that_vary():
    def attend(q, k, v):
        rows = torch.arange(q.shape[2])
        ranges = torch.stack([rows // 2, rows + 2], -1).int()
        last = k.shape[2] - 4
        return rockgen.torch.attention(q, k, v, key_ranges=ranges[None], last_valid_kv_index=last, return_lse=True)

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, keys in ((5, 9), (7, 12)):
        q, k, v = random((2, 4, rows), (2, 4, keys), (2, 4, keys))
        i, j = torch.arange(rows)[:, None], torch.arange(keys)
        scores = (q @ k.mT / 4).masked_fill((j < i // 2) | (j > i + 2) | (j > keys - 4), -torch.inf)
        wanted = scores.softmax(-1) @ v, scores.logsumexp(-1)
        torch.testing.assert_close(compiled(q, k, v), wanted)


def test_the_op_takes_an_fp8_q_and_gives_fp8(device):
    q, k, v = (tensor.to(torch.float8_e4m3fn) for tensor in random(*SAME, device=device))
    scales = {"q_scale": 0.5, "out_scale": 0.25}
    assert rockgen.torch.attention(q.to("meta"), k.to("meta"), v.to("meta"), **scales).dtype == torch.bfloat16
    out = torch.empty(q.shape, dtype=torch.float8_e5m2, device=device)
    rockgen.torch.attention(q, k, v, out=out, **scales)
    scales = {name: torch.tensor([value], device=device) for name, value in scales.items()}
    wanted = rockgen.attention(q, k, v, out_dtype=torch.float8_e5m2, **scales)
    assert wanted.float().any() and torch.equal(out.float(), wanted.float())


def in_two_parts(q, k, v):
    parts = [rockgen.attention(q, k[:, :, keys], v[:, :, keys], return_lse=True) for keys in (slice(4), slice(4, None))]
    merged, lse = rockgen.merge_attention([part[0] for part in parts], [part[1] for part in parts])
    return merged + rockgen.linear_attention(q, k, v), lse


@pytest.mark.parametrize("backend", ["aot_eager", "rockgen"])
def test_the_plain_calls_work_inside_a_compiled_function(backend, device):
    inputs = random(*SAME, device=device)
    compiled = torch.compile(in_two_parts, backend=backend, fullgraph=True, dynamic=backend == "aot_eager")
    torch.testing.assert_close(compiled(*inputs), in_two_parts(*inputs))


def test_the_plain_call_can_itself_be_compiled_and_takes_numpy_there():
    inputs = random(*SAME)
    wanted = rockgen.attention(*inputs)
    torch.testing.assert_close(torch.compile(rockgen.attention, backend="eager", fullgraph=True)(*inputs), wanted)
    found = torch.compile(lambda *arrays: rockgen.attention(*arrays), backend="eager")(*(t.numpy() for t in inputs))
    np.testing.assert_array_equal(found, wanted.numpy())


def test_the_plain_calls_can_be_exported_with_gradients_on():
    class Model(torch.nn.Linear):
        def forward(self, q, k, v):
            return in_two_parts(super().forward(q), k, v)

    model, inputs = Model(16, 16), tuple(random(*SAME))
    with torch.enable_grad():
        exported = torch.export.export(model, inputs).run_decompositions().module()
        with pytest.raises(rockgen.RockgenError, match="requires a gradient"):
            exported(*inputs)
    torch.testing.assert_close(exported(*inputs), model(*inputs))


def by_hand(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


def dual_tangent(function, primals, tangents):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(function(*map(forward_ad.make_dual, primals, tangents))))


def spec_op(q, k, v):
    return torch.ops.rockgen.spec(descriptions.description([], {}, Formulas(None)), [q, k, v], [], False)


DERIVATIVES = {
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
    "dual": lambda f, x: dual_tangent(f, (x,), (x.clone(),)),
    "jvp of vmap": lambda f, x: torch.func.jvp(torch.vmap(f), (x[None],), (x[None],)),
    "vmap of jvp": lambda f, x: torch.vmap(lambda t: torch.func.jvp(f, (x,), (t,)))(x[None]),
}
WITHOUT_FALLBACK = {
    "call": rockgen.attention,
    "linear": rockgen.linear_attention,
    "merge": lambda q, k, v: rockgen.merge_attention(k, v[..., 0])[0],
    "op": rockgen.torch.attention,
    "linear op": rockgen.torch.linear_attention,
    "spec op": spec_op,
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_a_derivative_is_right_or_refused(name, device, caplog):
    derive, (q, k, v) = DERIVATIVES[name], random(*SAME, device=device)
    caplog.set_level("DEBUG", "rockgen")
    torch.testing.assert_close(derive(lambda k: sdpa(q, k, v), k), derive(lambda k: by_hand(q, k, v), k))
    assert "stays with PyTorch" in caplog.text
    for function in WITHOUT_FALLBACK.values():
        with pytest.raises(rockgen.RockgenError, match="has a tangent"):
            derive(lambda k, function=function: function(q, k, v), k)


def test_a_compiled_jvp_is_right_or_refused():
    q, k, v = random(*SAME)
    found = torch.compile(lambda k: DERIVATIVES["jvp"](lambda k: sdpa(q, k, v), k), backend="aot_eager")(k)
    torch.testing.assert_close(found, DERIVATIVES["jvp"](lambda k: by_hand(q, k, v), k))
    with pytest.raises(rockgen.RockgenError, match="has a tangent"):
        torch.compile(lambda k: DERIVATIVES["jvp"](lambda k: rockgen.attention(q, k, v), k), backend="aot_eager")(k)


def test_a_jvp_inside_our_backend_is_right():
    q, k, v = random(*SAME)

    def derive(k):
        return DERIVATIVES["jvp"](lambda k: by_hand(q, k, v), k)

    torch.testing.assert_close(torch.compile(derive, backend="rockgen")(k), derive(k))


@pytest.mark.parametrize("function", [sdpa, rockgen.attention, rockgen.torch.attention, spec_op])
def test_vmap_is_right(function):
    q, k, v = random((2, 3, 4, 5), *SAME[1:])
    found = torch.vmap(function, (1, None, None))(q, k, v)
    torch.testing.assert_close(found, by_hand(q.transpose(0, 1), k, v))
