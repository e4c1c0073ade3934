"""Masks that are stored, that follow the sizes or that have a finite fill, through torch.compile."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from rockgen.core.conditions import with_condition_apart
from rockgen.torch import descriptions
from support.compiling import Backend, check, positions, qkv, with_full


class Masked(torch.nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.register_buffer("mask", mask)

    def forward(self, q, k, v):
        return (q @ k.mT).masked_fill(self.mask[: q.shape[2], : k.shape[2]] == 0, -math.inf).softmax(-1) @ v


@pytest.mark.parametrize("side", [21, *with_full(192)])
def test_a_stored_mask_is_read_in_every_call(side, device, calls):
    module, backend = Masked(torch.ones(side, side).tril()).to(device), Backend()
    inputs, compiled = (
        qkv(side, side, batch=1, heads=1, kv_heads=1, device=device),
        torch.compile(module, backend=backend),
    )
    for _ in range(2):
        torch.testing.assert_close(compiled(*inputs), module(*inputs), atol=2e-5, rtol=2e-5)
        module.mask.data.copy_(module.mask.T.clone())
    assert len(backend.graphs) == 1 and [call.bias.data_ptr() for call in calls] == [module.mask.data_ptr()] * 2


HALF_LOWEST = torch.tensor(-65504, dtype=torch.float16)
STORED = {
    "boolean": (lambda keeps: keeps, lambda q, k, v, m: (q @ k.mT).where(m, torch.finfo(q.dtype).min).softmax(-1) @ v),
    "added": (lambda keeps: keeps.float().log(), lambda q, k, v, m: (q @ k.mT / 4 + m).softmax(-1) @ v),
    "added by SDPA": (lambda keeps: ~keeps * -1e9, sdpa),
    "added in f16": (lambda keeps: ~keeps * HALF_LOWEST, lambda q, k, v, m: (q @ k.mT / 4 + m).softmax(-1) @ v),
    "blend": (torch.Tensor.float, lambda q, k, v, m: (q @ k.mT * m - 1e4 * (1 - m)).softmax(-1) @ v),
    "boolean blend": (lambda keeps: keeps, lambda q, k, v, m: (q @ k.mT * m - 1e4 * ~m).softmax(-1) @ v),
    "weight": (lambda keeps: (~keeps).float(), lambda q, k, v, m: (q @ k.mT + m * -1e9).softmax(-1) @ v),
}


@pytest.mark.parametrize(
    "name", ["added in f16", *with_full("blend", "added", "boolean", "added by SDPA", "boolean blend", "weight")]
)
def test_a_stored_mask_skips_its_tiles_whatever_it_comes_to_hold(name, monkeypatch):
    spell, attend = STORED[name]

    class Stored(Masked):
        def forward(self, q, k, v):
            return attend(q, k, v, self.mask[: q.shape[2], : k.shape[2]])

    specs, launch = [], descriptions.attention_call
    monkeypatch.setattr(descriptions, "attention_call", lambda *given: specs.append(call := launch(*given)) or call)
    module, inputs = Stored(spell(torch.ones(1024, 1024, dtype=torch.bool).tril())), qkv(130, 1024, 1, 1, 1)
    inputs, tolerance = ([item.half() for item in inputs], 2e-3) if name == "added in f16" else (inputs, 2e-5)
    compiled = torch.compile(module, backend="rockgen")
    compiled(*inputs)
    assert with_condition_apart(specs[0].spec).condition is not None
    module.mask.data.copy_(spell(torch.ones(1024, 1024, dtype=torch.bool).triu(800).roll(1, 1)))
    module.mask.data[:, 900] = 0.5
    module.mask.data[7] = spell(torch.zeros(1024, dtype=torch.bool))
    found, wanted = compiled(*inputs), module(*inputs)
    torch.testing.assert_close(found, wanted.nan_to_num(), atol=tolerance, rtol=tolerance)


def square(q, k, fill=True):
    return torch.full((q.shape[2], k.shape[2]), fill, device=q.device)


SIZED_MASKS = {
    "length": (lambda q, k, n: positions(q, k)[1] < n, True),
    "window at a position": (lambda q, k, n: (positions(q, k)[1] <= n) & (positions(q, k)[1] > n - 4), True),
    "as many keys as rows": (lambda q, k, n: positions(q, k)[1] < 4 * q.shape[2], True),
    "range from a position": (lambda q, k, n: positions(q, k)[1] <= torch.arange(n, n + q.shape[2])[:, None], True),
    "moving triangle": (lambda q, k, n: square(q, k).tril(n), True),
    "end of a range": (lambda q, k, n: positions(q, k)[1] < torch.arange(q.shape[2])[-1].clamp(max=5), True),
    "rows of a triangle": (lambda q, k, n: torch.ones(64, 21).tril()[n : n + q.shape[2]] > 0, False),
}


@pytest.mark.parametrize("name", [*list(SIZED_MASKS)[:3], *with_full(*list(SIZED_MASKS)[3:])])
def test_sizes_that_a_mask_uses_as_numbers(name, calls):
    """The cache is static, so each of these hides nothing once its size is large."""
    keeps, folds = SIZED_MASKS[name]

    def attend(q, k, v, n):
        return (q @ k.mT).masked_fill(~keeps(q, k, n), -math.inf).softmax(-1) @ v

    compiled = torch.compile(attend, backend="rockgen")
    for rows, n in ((9, 20), (8, 19), (3, 6)):
        inputs = qkv(rows)
        torch.testing.assert_close(compiled(*inputs, n), attend(*inputs, n), atol=2e-5, rtol=2e-5)
    assert len(calls) == 3 and (calls[2].bias is None) == folds


def test_a_float_that_follows_the_sizes(calls):
    def attend(q, k, v):
        return (q @ k.mT).masked_fill(positions(q, k)[1] > math.sqrt(k.shape[2]) * 2, -math.inf).softmax(-1) @ v

    compiled = torch.compile(attend, backend="rockgen", dynamic=True)
    for keys in (21, 90):
        inputs = qkv(keys=keys)
        torch.testing.assert_close(compiled(*inputs), attend(*inputs), atol=2e-5, rtol=2e-5)
    assert len(calls) == 2


def test_cosine_scores_and_a_bias_hide_the_nan_of_masked_keys():
    def attend(q, k, v, bias, keeps):
        cosines = q @ k.mT / (q.norm(dim=-1)[..., None] * k.norm(dim=-1)[..., None, :])
        return (cosines + bias).masked_fill(~keeps, -math.inf).softmax(-1) @ v

    (q, k, v), keeps = qkv(), torch.arange(21) % 3 > 0
    assert not check(attend, q, k * keeps[:, None], v, torch.randn(5, 21), keeps).left_to_torch


def test_a_stored_mask_with_a_finite_fill(calls):
    class Filled(Masked):
        def forward(self, q, k, v):
            return (q @ k.mT).masked_fill(~self.mask, -1e4).softmax(-1) @ v

    q, k, v = qkv(21)
    check(Filled(torch.ones(21, 21, dtype=torch.bool).tril()), q.round() * 4096, k.round(), v)
    assert len(calls) == 1


def test_a_finite_mask_keeps_the_mean_of_a_hidden_row(calls):
    keeps = torch.rand(2, 1, 5, 21) > 0.3
    keeps[0, 0, 2] = False
    check(lambda q, k, v, m: (q @ k.mT).masked_fill(~m, -1e9).softmax(-1) @ v, *qkv(), keeps)
    assert len(calls) == 1


def nan_query(s, i, j, n):
    return (s + torch.where(i == 17, math.nan, 0.0)).softmax(-1).nan_to_num()


FINITE_MASKS = {
    "empty sequence": lambda s, i, j, n: s.masked_fill(j >= n, -1e9).softmax(-1),
    "added constant": lambda s, i, j, n: (s * 4096 + (j > i - 16) * -1e4).softmax(-1),
    "fill under large scores": lambda s, i, j, n: (s * 4096).masked_fill(j > i - 16, -1e4).softmax(-1),
    "zeroed weights": lambda s, i, j, n: (
        (s * 4096).masked_fill(j > i - 16, -1e4).softmax(-1).masked_fill(j > i - 16, 0)
    ),
    "divided fill": lambda s, i, j, n: (s.masked_fill(j > i, -1e4) / 2000).softmax(-1),
    "two fills": lambda s, i, j, n: s.masked_fill(j > i - 16, -1e4).masked_fill(j < n + 3, -1e9).softmax(-1),
    "nan_to_num": nan_query,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", FINITE_MASKS)
def test_finite_masks_are_numbers(name, dynamic):
    def attend(q, k, v, n):
        return FINITE_MASKS[name](q @ k.mT, *positions(q, k), n) @ v

    q, k, v = qkv(batch=1, heads=2, kv_heads=2)
    assert not check(attend, q.round(), k.round(), v, torch.tensor(0), dynamic=dynamic).left_to_torch
