"""Graphs with gradients, through torch.compile(backend="rockgen")."""

import math
from functools import partial

import pytest
import torch
from torch.nn.functional import dropout, elu
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import rockgen.torch
from support.compiling import positions, with_full
from support.gradients import assert_same_gradients, dropout_factors, formula, leaves, qkv

pytestmark = pytest.mark.usefixtures("backward_calls")
compiled = partial(torch.compile, backend="rockgen", fullgraph=True)


def plain(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


def in_place(q, k, v):
    rows, keys = positions(q, k)
    scores = q @ k.mT
    scores /= 4
    scores.masked_fill_(keys > rows, -math.inf)
    weights = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    output = weights @ v
    output.div_(weights.sum(-1, keepdim=True))
    return output


def finite_fill(q, k, v):
    """The first row has only the fill."""
    rows, keys = positions(q, k)
    return (q @ k.mT / 4).masked_fill(keys > rows - 5, -1e9).softmax(-1) @ v


def zeroed_rows(q, k, v):
    rows, keys = positions(q, k)
    return (q @ k.mT / 4).masked_fill(keys > rows - 5, -math.inf).softmax(-1).nan_to_num() @ v


def zeroed_weights(q, k, v):
    rows, keys = positions(q, k)
    return (q @ k.mT / 4).masked_fill(keys > rows - 5, -1e4).softmax(-1).masked_fill(keys > rows - 5, 0) @ v


def detached_operands(q, k, v):
    with torch.no_grad():
        keys = k * 0.5
    return plain(q, keys * 2, v.detach()) + k.mean()


def written_later(q, k, v):
    keys = k + 1
    scaled = keys * 0.25
    keys[:, :, 0] = 9
    return (q @ scaled.mT).softmax(-1) @ v + keys.mean()


def detached_and_written(q, k, v):
    keys = k + 1
    frozen = keys.detach().mT
    keys.mul_(0.25)
    scores = q @ frozen
    weights = (scores - scores.detach().amax(-1, keepdim=True)).exp()
    output = (weights / weights.sum(-1, keepdim=True)) @ v
    output[..., 0] = keys.mean()
    return output


def written_without_gradient(q, k, v):
    keys = (k + 1).mT
    with torch.no_grad():
        keys.mul_(0.25)
    return (q @ keys).softmax(-1) @ v


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x

    @staticmethod
    def backward(context, gradient):
        return -gradient


TAKEN = {
    "sdpa": partial(sdpa, enable_gqa=True),
    "written later": written_later,
    "a result that is written to": lambda *inputs: plain(*inputs).mul_(2),
    "detached and written": detached_and_written,
    "finite fill": finite_fill,
    "detached operands": detached_operands,
    "an operand's own gradient": lambda q, k, v: plain(q, Reversed.apply(k), v),
    "checkpoint": lambda *inputs: checkpoint(plain, *inputs, use_reentrant=False),
    "weights used elsewhere": lambda q, k, v: ((weights := (q @ k.mT / 4).softmax(-1)) @ v, weights),
    "in place": in_place,
    "written without gradient": written_without_gradient,
    "zeroed rows": zeroed_rows,
    "zeroed weights": zeroed_weights,
}


@pytest.mark.parametrize("name", [*list(TAKEN)[:9], *with_full(*list(TAKEN)[9:])])
def test_it_trains_on_our_kernels(name, device, backward_calls):
    assert_same_gradients(compiled(lambda *inputs: TAKEN[name](*inputs)), TAKEN[name], qkv(device=device))
    assert len(backward_calls) == 1


@pytest.mark.full
def test_a_score_of_0_keeps_its_gradient_under_a_clamp(device, backward_calls):
    def attend(q, k, v):
        return (q @ k.mT / 4).clamp(min=0).softmax(-1) @ v

    q, k, v = qkv(device=device)
    q.detach()[:, :, 0] = 0
    assert_same_gradients(compiled(attend), attend, [q, k, v])
    assert len(backward_calls) == 1


@pytest.mark.full
def test_one_graph_trains_at_any_length(device, backward_calls):
    function = compiled(in_place, dynamic=True)
    assert_same_gradients(function, in_place, qkv(device=device))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_gradients(function, in_place, qkv(7, 12, device))
    assert len(backward_calls) == 2


@pytest.mark.full
def test_a_learned_table_and_sinks_get_their_gradients(device, backward_calls):
    def attend(q, k, v, table, sinks):
        rows, keys = positions(q, k)
        scores = q @ k.mT / 4 + table[(rows - keys).abs()]
        return torch.cat([scores, sinks.view(2, 1, 1).expand(2, 2, 5, 1)], -1).softmax(-1)[..., :-1] @ v

    assert_same_gradients(compiled(attend), attend, qkv(device=device) + leaves(9, 2, device=device))
    assert [len(call.gradients_of) for call in backward_calls] == [2]


def test_a_layer_of_torch_nn_trains(backward_calls):
    layer, x = torch.nn.MultiheadAttention(32, 2), torch.randn(9, 2, 32)

    def loss(x):
        return layer(x, x, x, need_weights=False)[0].square().sum()

    found, wanted = (torch.autograd.grad(function(x), list(layer.parameters())) for function in (compiled(loss), loss))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    assert len(backward_calls) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: dropout((q @ k.mT / 4).softmax(-1), 0.25) @ v,
        *with_full(lambda q, k, v: sdpa(q, k, v, dropout_p=0.25, enable_gqa=True)),
    ],
)
@pytest.mark.parametrize("trains", [True, False])
def test_dropout_is_the_kernels(function, trains, device, backward_calls):
    inputs = [item.requires_grad_(trains) for item in qkv(device=device)]
    kept = dropout_factors(partial(rockgen.torch.attention, dropout_p=0.25), *inputs[:2])
    if trains:
        assert_same_gradients(compiled(function), lambda *x: formula(*x, factors=kept / 0.75)[0], inputs)
    else:
        torch.testing.assert_close(compiled(function)(*inputs), formula(*inputs, factors=kept / 0.75)[0])
    assert len(backward_calls) == trains


@pytest.mark.parametrize(
    "attend",
    [
        lambda q, k, v: dropout((q @ k.mT / 4).softmax(-1), 0.25) @ v,
        lambda q, k, v: rockgen.torch.attention(q, k, v, dropout_p=0.25),
        lambda q, k, v: dropout(v, 0.25),
    ],
)
def test_a_checkpoint_drops_the_same_weights_again(attend):
    q, k, v = qkv()
    output = compiled(lambda *inputs: checkpoint(attend, *inputs, use_reentrant=False))(q, k, v).sum()
    (dv,) = torch.autograd.grad(output, v)  # The result is linear in V.
    torch.testing.assert_close((dv * v).sum(), output, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("function", [in_place, lambda q, k, v: dropout((q @ k.mT).softmax(-1), 0.25) @ v])
def test_torch_computes_no_scores(function):
    shapes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            shapes.append(getattr(result := op(*args, **kwargs or {}), "shape", ())[-2:])
            return result

    def backend(module, inputs):
        run = torch._dynamo.lookup_backend("rockgen")(module, inputs)
        return lambda *values: watched(run, values)

    def watched(run, values):
        with Watch():
            return run(*values)

    torch.compile(function, backend=backend)(*qkv(device="meta"))
    assert (5, 16) in shapes and (5, 9) not in shapes


def linear(q, k, v):
    q, k = elu(q) + 1, elu(k) + 1
    return q @ (k.mT @ v) / (q @ k.sum(2).unsqueeze(-1))


class Whole(Reversed):
    @staticmethod
    def forward(context, x):
        return plain(x, x, x)


DECLINED = {
    "linear": (linear, "linear attention has no backward"),
    "wide": (lambda q, k, v: sdpa(q, k, v.repeat(1, 1, 1, 17)), "head dims to 256"),
    "detached weights": (lambda q, k, v: (q @ k.mT).softmax(-1).detach() @ v, "is detached"),
    "the scores' own gradient": (lambda q, k, v: Reversed.apply(q @ k.mT).softmax(-1) @ v, "an autograd function"),
    "inside a function": (lambda q, k, v: Whole.apply(q), "inside an autograd function"),
}


@pytest.mark.parametrize("name", DECLINED)
def test_what_has_no_gradient_stays_with_torch(name, caplog, calls):
    function, reason = DECLINED[name]
    assert_same_gradients(compiled(function), function, qkv(kv_heads=2))
    assert reason in caplog.text and not calls


@pytest.mark.full
def test_a_module_with_dropout_trains_under_autocast_at_any_length(device, backward_calls):
    layer = torch.nn.TransformerEncoderLayer(32, 2, 16, dropout=0.25, batch_first=True).to(device)
    function = compiled(layer, dynamic=True)
    for length in (9, 12):
        with torch.autocast(device, torch.bfloat16):
            function(torch.randn(2, length, 32).to(device), is_causal=False).square().sum().backward()
    assert [call.d_out.dtype for call in backward_calls] == [torch.bfloat16] * 2
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


@pytest.mark.parametrize("attend", [rockgen.torch.attention, *with_full(rockgen.torch.scaled_dot_product_attention)])
def test_our_own_functions_train_in_a_graph(attend, backward_calls):
    assert_same_gradients(compiled(lambda *inputs: attend(*inputs)), plain, qkv())
    assert len(backward_calls) == 1


def test_a_frozen_attention_has_no_backward_pass(device, calls, backward_calls):
    def step(q, k, v):
        with torch.no_grad():
            target = plain(q + 1, k, v)
        return plain(q, k, v) * target

    assert_same_gradients(compiled(step), step, qkv(device=device))
    assert [getattr(call, "return_lse", False) for call in calls] == [False, True] and len(backward_calls) == 1
