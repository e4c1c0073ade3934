"""The custom ops, and the drop-in for scaled_dot_product_attention."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

import rockgen.torch
from rockgen.torch import custom_ops
from rockgen.torch import scaled_dot_product_attention as sdpa


def random(*shapes, device="cpu"):
    return [torch.randn(*shape, 16).to(device) for shape in shapes]


def test_opcheck(device):
    q, k, v = random((2, 4, 5), (2, 2, 9), (2, 2, 9), device=device)
    options = {"last_valid_kv_index": torch.tensor([8, 5], device=device), "diagonal": 2, "rows_first": True}
    torch.library.opcheck(torch.ops.rockgen.attention.default, (q, k, v), options)
    torch.library.opcheck(torch.ops.rockgen.linear_attention.default, (q, k, v))


def test_the_op_has_no_backward_pass():
    with torch.enable_grad(), pytest.raises(rockgen.RockgenError, match="requires a gradient"):
        rockgen.torch.attention(*(tensor.requires_grad_() for tensor in random(*[(1, 1, 2)] * 3)))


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
    "empty": ([(0, 4, 5), (0, 4, 9), (0, 4, 9)], {}, None),
}


@pytest.mark.parametrize("name", CASES)
def test_the_drop_in_gives_torchs_results(name, device, calls):
    shapes, options, mask = CASES[name]
    inputs = [*random(*shapes, device=device), mask and mask().to(device)]
    wanted = torch_sdpa(*(tensor if tensor is None else tensor.cpu() for tensor in inputs), **options)
    torch.testing.assert_close(sdpa(*inputs, **options).cpu(), wanted, atol=1e-5, rtol=1e-5)
    assert len(calls) == 1


def test_the_drop_in_keeps_the_memory_order_of_q():
    q, k, v = (tensor.transpose(1, 2) for tensor in random((2, 5, 4), (2, 9, 4), (2, 9, 4)))
    assert sdpa(q, k, v).stride() == torch_sdpa(q, k, v).stride()


def test_the_drop_in_can_replace_torchs_and_be_compiled(monkeypatch, calls):
    inputs = random(*SAME)
    wanted = torch_sdpa(*inputs, is_causal=True)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", sdpa)
    found = torch.compile(sdpa, backend="aot_eager", fullgraph=True, dynamic=True)(*inputs, is_causal=True)
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-5)
    assert len(calls) == 1 and sdpa(*inputs, dropout_p=1.0).count_nonzero() == 0


def test_the_drop_in_leaves_gradients_to_torch(caplog, calls):
    with torch.enable_grad():
        q, k, v = (tensor.requires_grad_() for tensor in random(*SAME))
        for _ in range(2):
            torch.testing.assert_close(*(torch.autograd.grad(f(q, k, v).sum(), q) for f in (sdpa, torch_sdpa)))
    assert caplog.text.count("needs gradients") == 1 and not calls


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
    given = [getattr(call, name) for name in ("q", "k", "v", *custom_ops.read_description(call.description)[0])]
    tensors, numbers = ([item for item in given if isinstance(item, kind)] for kind in (torch.Tensor, int))
    torch.library.opcheck(torch.ops.rockgen.spec.default, (call.description, tensors, numbers, True))
