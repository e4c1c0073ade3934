"""Gradients of an attention against those of its formula in float64."""

import torch


def leaves(*shapes, device="cpu", dtype=torch.float32):
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def qkv(rows=5, keys=9, device="cpu", dtype=torch.float32, kv_heads=1):
    return leaves((2, 2, rows, 16), *[(2, kv_heads, keys, 16)] * 2, device=device, dtype=dtype)


def formula(q, k, v, bias=0, sinks=None, factors=1):
    """O and the LSE."""
    scores = q @ k.mT / q.shape[-1] ** 0.5 + bias
    lse = scores.logsumexp(-1) if sinks is None else scores.logsumexp(-1).logaddexp(sinks[:, None])
    return (scores - lse[..., None]).exp() * factors @ v, lse


def future(q, k):
    return torch.full((q.shape[-2], k.shape[-2]), -torch.inf, device=q.device).triu(1)


def results_and_gradients(function, inputs):
    """Each result is weighed by numbers of its own."""
    results = function(*inputs)
    results = [results] if isinstance(results, torch.Tensor) else results
    weights = [torch.arange(item.numel(), device=item.device).view(item.shape) % 7 / 4 - 0.5 for item in results]
    loss = sum((result * weight).sum() for result, weight in zip(results, weights, strict=True))
    gradients = torch.autograd.grad(loss, [item for item in inputs if item.requires_grad], materialize_grads=True)
    return [item.detach().double() for item in (*results, *gradients)]


def assert_same_gradients(function, reference, inputs, tolerance=1e-4):
    wide = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs]
    found, wanted = results_and_gradients(function, inputs), results_and_gradients(reference, wide)
    torch.testing.assert_close(found, wanted, atol=tolerance, rtol=tolerance)


def dropout_factors(attend, q, k, seed=0):
    """What `attend(q, k, v)` multiplies the weights by after this seed. There are at most 16 keys."""
    torch.manual_seed(seed)
    units = torch.eye(k.shape[-2], 16).to(k).expand(k.shape).clone()
    inputs = (x.detach().requires_grad_(q.requires_grad) for x in (q * 0, k, units))
    kept = attend(*inputs)[..., : k.shape[-2]].detach() != 0
    torch.manual_seed(seed)
    return kept
