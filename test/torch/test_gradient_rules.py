"""The ops, and the plain calls that become them, under autograd."""

import threading
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa
from torch.utils.checkpoint import checkpoint

import rockgen.torch
from rockgen import RockgenError, api, calls
from rockgen.core.spec import Formulas
from rockgen.torch import descriptions
from rockgen.torch import scaled_dot_product_attention as sdpa
from support.gradients import assert_same_gradients, dropout_factors, formula, future, leaves, qkv

pytestmark = pytest.mark.usefixtures("backward_calls")
attention = rockgen.torch.attention


def test_every_input_gets_its_gradient(device, backward_calls):
    def ours(q, k, v, bias, sinks, slopes):
        return attention(q, k, v, causal=True, bias=bias, sinks=sinks, alibi_slopes=slopes, return_lse=True)

    def theirs(q, k, v, bias, sinks, slopes):
        distances = (torch.arange(5)[:, None] - torch.arange(9)).to(q)
        return formula(q, k, v, bias + future(q, k) - slopes[:, None, None] * distances, sinks)

    assert_same_gradients(ours, theirs, qkv(device=device) + leaves((2, 1, 9), 2, 2, device=device))
    assert [set(call.gradients_of) for call in backward_calls] == [{"bias", "sinks", "alibi_slopes"}]


@pytest.mark.parametrize("result", [0, 1])
def test_a_sum_of_either_result_alone(result, device):
    inputs = qkv(device=device)
    found, wanted = (
        torch.autograd.grad(function(*inputs)[result].sum(), inputs, materialize_grads=True)
        for function in (partial(attention, return_lse=True), formula)
    )
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_the_plain_call_trains_and_fills_its_output(backward_calls):
    def ours(q, k, v):
        out = torch.empty(q.shape)
        assert rockgen.attention(q, k, v, out=out) is out
        return out

    assert_same_gradients(ours, lambda *inputs: formula(*inputs)[0], qkv())
    assert len(backward_calls) == 1


def test_only_the_operands_and_the_results_are_saved():
    saved, inputs = [], qkv()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape) or tensor, lambda x: x):
        output = attention(*inputs)
    assert saved == [*(item.shape for item in inputs), output.shape, output.shape[:3]]


@calls.recording(None)
def test_a_gradient_has_its_operands_layout():
    inputs = [item.transpose(1, 2) for item in leaves(*[(2, 5, 2, 16)] * 3, dtype=torch.bfloat16)]
    found = torch.autograd.grad(attention(*inputs, out_dtype=torch.float32).sum(), inputs)
    assert [(item.stride(), item.dtype) for item in found] == [(item.stride(), item.dtype) for item in inputs]


def test_opcheck():
    q, k, v = qkv()
    torch.library.opcheck(torch.ops.rockgen.attention.default, (q, k, v))
    description = descriptions.description([], {}, Formulas(None))
    torch.library.opcheck(torch.ops.rockgen.spec.default, (description, [q, k, v], [], False))
    q, k, v, out, lse = (item.detach() for item in (q, k, v, *formula(q, k, v)))
    torch.library.opcheck(torch.ops.rockgen.attention_backward.default, (out + 1, None, out, lse, "", q, k, v))


def test_the_backward_call_can_be_compiled():
    q, k, v = (item.detach() for item in qkv())
    given, dk = (q + 1, q, k, v, *formula(q, k, v)), torch.empty_like(k)
    found = torch.compile(api.attention_backward, backend="aot_eager", fullgraph=True)(*given, dk=dk)
    torch.testing.assert_close(found, rockgen.attention_backward(*given))
    assert found[1] is dk


@pytest.mark.full
def test_the_backward_op_takes_a_share():
    q, k, v = (item.detach() for item in qkv())
    given, share = (q, k, v, *formula(q, k, v)), torch.rand(q.shape[:3])
    found = rockgen.torch.attention_backward((q + 1).requires_grad_(), *given, share=share)
    torch.testing.assert_close(found, rockgen.attention_backward((q + 1) * share[..., None], *given))
    with pytest.raises(RockgenError, match="with a share has no derivative"):
        found[0].sum().backward()


@calls.recording(None)
def test_it_follows_deterministic_algorithms(backward_calls):
    output = attention(*qkv()).sum()
    output.backward(retain_graph=True)
    torch.use_deterministic_algorithms(True)
    try:
        output.backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert [call.deterministic for call in backward_calls] == [False, True]


def test_the_target_and_a_recording_hold_in_another_thread():
    with calls.recording(None) as requests, rockgen.torch.target("gfx1100"):
        thread = threading.Thread(target=attention(*qkv(device="meta")).sum().backward)
    thread.start()
    thread.join()
    assert [(request.spec.operation, request.options.arch) for request in requests] == [
        ("attention", "gfx1100"),
        ("attention_backward", "gfx1100"),
    ]


@pytest.mark.full
def test_autocast_gives_mixed_operands_one_type():
    def ours(q, k, v):
        with torch.autocast("cpu", torch.bfloat16):
            return attention(q, k, v.bfloat16())

    assert_same_gradients(ours, lambda *inputs: formula(*inputs)[0], qkv(), 4e-2)


def test_merged_parts_have_the_gradient_of_the_whole(device):
    def ours(q, k, v):
        parts = [attention(q, k[:, :, keys], v[:, :, keys], return_lse=True) for keys in (slice(4), slice(4, None))]
        parts.append((parts[0][0].detach() + torch.nan, parts[0][1].detach() - torch.inf))  # One with no key.
        return rockgen.merge_attention(*zip(*parts, strict=True))

    assert_same_gradients(ours, formula, qkv(device=device))


def filled(keys):
    """A bias whose first row is a fill."""
    return torch.zeros(5, keys).index_fill(0, torch.tensor(0), torch.finfo(torch.float32).min)


def in_two_parts(attend, merge):
    def merged(q, k, v):
        parts = [attend(q, k[:, :, keys], v[:, :, keys], filled(9)[:, keys]) for keys in (slice(2), slice(2, None))]
        return merge(*map(torch.stack, zip(*parts, strict=True)))[0]

    return merged


@pytest.mark.parametrize("order", [1, pytest.param(2, marks=pytest.mark.full)])
def test_merged_parts_at_a_fill_weigh_alike(order):
    def attend(q, k, v, bias):
        scores = q @ k.mT / 4 + bias
        weights = scores.softmax(-1)
        # Its value is the LSE, and its gradient the weights, which that of logsumexp is not at a fill.
        largest = scores.detach().amax(-1, keepdim=True)
        return weights @ v, (scores - largest).logsumexp(-1) + largest[..., 0]

    ours = in_two_parts(lambda q, k, v, bias: attention(q, k, v, bias=bias, return_lse=True), rockgen.merge_attention)
    theirs = in_two_parts(attend, lambda outputs, lses: [(lses.softmax(0)[..., None] * outputs).sum(0)])
    assert_same_gradients(*(penalised(own) if order == 2 else own for own in (ours, theirs)), qkv(), 1e-3)


def test_torch_func_takes_gradients():
    q, k, v = (item.detach() for item in qkv())

    def derived(attend):
        def loss(k):
            return attend(q, k, v).square().sum()

        return torch.func.grad(loss)(k), torch.vmap(torch.func.grad(loss))(torch.stack([k, -k]))

    torch.testing.assert_close(derived(rockgen.attention), derived(lambda *x: formula(*x)[0]), atol=1e-4, rtol=1e-4)


def dropping(q, k, v):
    return rockgen.attention(q, k, v, dropout_p=0.25)


def test_dropout_drops_the_same_weights_in_both_passes(device):
    inputs = qkv(device=device)
    kept = dropout_factors(dropping, *inputs[:2])
    assert 0.6 < kept.float().mean() < 0.9
    for function in (dropping, partial(checkpoint, dropping, use_reentrant=False)):
        torch.manual_seed(0)
        assert_same_gradients(function, lambda *x: formula(*x, factors=kept / 0.75)[0], inputs)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_a_compiled_dropout_draws_eagers_seeds(backend, device):
    def thrice(*inputs):
        return dropping(*inputs), dropping(*inputs), checkpoint(dropping, *inputs, use_reentrant=False)

    inputs, found = qkv(device=device), []
    for function in (thrice, torch.compile(thrice, backend=backend, fullgraph=True)):
        torch.manual_seed(0)
        found.append(outputs := function(*inputs))
    # On a GPU, PyTorch gives each random op in a compiled checkpoint a generator of its own.
    torch.testing.assert_close(*(items[: 2 if device == "cuda" else 3] for items in found))
    assert not torch.equal(*outputs[:2])
    (dv,) = torch.autograd.grad(outputs[2].sum(), inputs[2])  # O is linear in V.
    torch.testing.assert_close((dv * inputs[2]).sum(), outputs[2].sum(), atol=1e-3, rtol=1e-3)


def test_neither_pass_prints_a_tensor(monkeypatch):
    """On a GPU that reads it, which ends the capture of a graph."""
    monkeypatch.setattr(torch.Tensor, "__repr__", lambda *_, **__: pytest.fail("a tensor was printed"))
    q, k, v = qkv()
    assert torch.autograd.grad(dropping(q, k, v).sum(), v)[0].any()


@pytest.mark.full
def test_a_seed_may_be_any_integer():
    inputs, options = [item.detach() for item in qkv()], {"dropout_p": 0.25, "dropout_seed": 2**64 - 3}
    assert torch.equal(attention(*inputs, **options), rockgen.attention(*inputs, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_each_replay_of_a_graph_drops_other_weights(device):
    q, k, v = qkv(device=device)

    def step():
        output = dropping(q, k, v)
        return output.detach(), *torch.autograd.grad(output.sum(), v)

    step()
    if device == "cpu":
        return
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output, dv = step()
    sums = set()
    for _ in range(3):
        graph.replay()
        torch.testing.assert_close(output.sum(), (dv * v).sum(), atol=1e-3, rtol=1e-3)
        sums.add(output.sum().item())
    assert len(sums) == 3


def penalised(attend):
    def gradients(*inputs):
        return torch.autograd.grad(attend(*inputs).square().sum(), inputs, create_graph=True)

    return gradients


def test_the_drop_in_has_a_second_derivative():
    assert_same_gradients(penalised(sdpa), penalised(lambda *x: formula(*x)[0]), qkv(), 1e-3)


@pytest.mark.full
def test_a_second_derivative_follows_masks_sinks_and_dropout():
    def ours(q, k, v, bias, sinks):
        return attention(q, k, v, causal=True, bias=bias, sinks=sinks, dropout_p=0.25)

    def theirs(q, k, v, bias, sinks):
        return formula(q, k, v, bias + future(q, k), sinks, kept / 0.75)[0]

    inputs = qkv() + leaves((5, 9), 2)
    kept = dropout_factors(dropping, *inputs[:2])
    assert_same_gradients(penalised(ours), penalised(theirs), inputs, 1e-3)


def test_a_matched_attention_refuses_a_second_derivative():
    inputs, description = qkv(), descriptions.description([], {}, Formulas(None))
    gradients = penalised(lambda *x: torch.ops.rockgen.spec(description, list(x), [], False))(*inputs)
    with pytest.raises(RockgenError, match="has no second derivative"):
        gradients[0].sum().backward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q, k, v: attention(q, k, v, block_table=[[0], [1]]), "with block_table has no backward"),
        (lambda q, k, v: attention(q, k, v, key_indices=torch.zeros(2, 5, 1).int()), "with key_indices has no"),
        (lambda q, k, v: attention(q, k, v.to(torch.float8_e4m3fn)), "in torch.float8_e4m3fn has no"),
        (lambda q, k, v: rockgen.attention(q, k, v.repeat(1, 1, 1, 17)), "head dims to 256"),
        (lambda q, k, v: rockgen.linear_attention(q, k, v), "linear attention has no"),
        (lambda q, k, v: rockgen.append_kv(k.detach(), None, k[0, 0, :1, None], None, [0]), "write to the cache"),
    ],
)
def test_what_has_no_gradient_is_refused_by_the_forward_call(call, message):
    with pytest.raises(RockgenError, match=f"requires a gradient, but .*{message}"):
        call(*qkv())


@pytest.mark.full
def test_the_drop_in_trains_with_a_mask_and_dropout(device, backward_calls):
    inputs = qkv(device=device) + leaves((1, 2, 5, 9), device=device)
    attend = partial(sdpa, dropout_p=0.25, enable_gqa=True)
    kept = dropout_factors(partial(attend, attn_mask=inputs[3]), *inputs[:2])
    assert_same_gradients(attend, lambda *x: formula(*x, factors=kept / 0.75)[0], inputs)
    assert [call.bias.shape for call in backward_calls] == [(1, 2, 5, 9)] and not kept.all()


def overwriting(attend, q, k, v):
    q, k = q + 1, k + 1
    q += attend(q, k, v).mul_(2)
    return q, k.neg_()


def test_the_drop_ins_tensors_may_be_written_to_where_torchs_may():
    with sdpa_kernel(SDPBackend.MATH):
        assert_same_gradients(partial(overwriting, sdpa), partial(overwriting, torch_sdpa), qkv())


def test_the_drop_in_leaves_a_wide_head_to_torch(caplog, backward_calls):
    with sdpa_kernel(SDPBackend.MATH):
        assert_same_gradients(sdpa, torch_sdpa, leaves(*[(1, 1, 3, 272)] * 3))
    assert "head dims to 256" in caplog.text and not backward_calls


@calls.recording(None)
def test_a_mask_from_inference_mode_trains(backward_calls):
    with torch.inference_mode():
        mask = torch.ones(5, 9).tril().bool().expand(2, 2, 5, 9)
    sdpa(*qkv(), mask).sum().backward()
    torch.testing.assert_close(backward_calls[0].bias, mask, check_stride=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, p: rockgen.attention(*x, scale=p), RockgenError, "scale must be a number"),
        (lambda x, p: attention(*x, softcap=p), RockgenError, "softcap must be a number"),
        (lambda x, p: sdpa(*x, scale=p), TypeError, "'scale' must be float"),
        (lambda x, p: rockgen.attention(*x, sinks=[p, p]), RockgenError, "sinks is a list of tensors"),
        (lambda x, p: rockgen.attention(x[0].numpy(), *x[1:], bias=p), RockgenError, "must all be tensors"),
        (lambda x, p: rockgen.attention(*x[:2], x[2].numpy(), bias=p), RockgenError, "must all be tensors"),
    ],
)
def test_a_parameter_that_would_get_no_gradient_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call([item.detach() for item in qkv()], torch.ones((), requires_grad=True))


@pytest.mark.parametrize(
    "write",
    [
        lambda x: rockgen.attention(x + 1, x + 2, x + 3, out=x),
        lambda x: rockgen.attention_backward(*(x + n for n in range(5)), x[..., 0] + 1, dq=x),
        lambda x: rockgen.append_kv(x, None, x[:1, :, 0] + 1, None, [0]),
        lambda x: rockgen.torch.append_kv(x, None, x[:1, :, 0] + 1, None, [0]),
    ],
)
@calls.recording(None)
def test_autograd_notices_a_kernels_write_to_a_saved_tensor(write):
    (weight,), saved = leaves(16), torch.zeros(2, 2, 5, 16)
    loss = (saved * weight).sum()
    write(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
