"""Backward calls for the parts of a merge, against the derivative of what the forward calls and the merge computed."""

import numpy as np
import pytest

import rockgen
from support.serving import ints, qkv, random

PARTS = slice(0, 20), slice(20, 50), slice(50, 70)


def softmax(scores, axis):
    """All 0 where all are -inf."""
    largest = scores.max(axis, keepdims=True)
    weights = np.exp(scores - np.where(np.isinf(largest), 0, largest))
    return weights / weights.sum(axis, keepdims=True).clip(1)


def shares_of(lses):
    """As docs/training.md has them. They are NaN for a row with no key."""
    with np.errstate(invalid="ignore"):
        shares = np.exp(lses - np.max(lses, 0))
    return shares / shares.sum(0)


def exact(d_out, d_lse, q, k, v, bias, lses, sink=-np.inf):
    """O, dQ, dK, dV and the sink's gradient, for one head. The first part has the sink."""
    d_out, q, k, v = (array.astype(np.float64) for array in (d_out, q, k, v))
    scores = (q @ k.T / 4 + bias).astype(np.float32).astype(np.float64)
    parts = [np.pad(scores[:, keys], ((0, 0), (1, 0)), constant_values=-np.inf) for keys in PARTS]
    parts[0][:, 0] = sink
    parts = [share[:, None] * softmax(own, 1) for share, own in zip(softmax(lses.astype(float), 0), parts, strict=True)]
    weights = np.concatenate([own[:, 1:] for own in parts], 1)
    out = weights @ v
    delta = ((d_out * out).sum(1) - d_lse)[:, None]
    d_scores = weights * (d_out @ v.T - delta)
    return out, d_scores @ k / 4, d_scores.T @ q / 4, weights.T @ d_out, -(parts[0][:, :1] * delta).sum()


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float16, 4e-3), pytest.param(np.float32, 2e-5, marks=pytest.mark.full)]
)
def test_rows_at_a_fill_get_each_part_s_share(dtype, tolerance, arch):
    q, k, v = qkv(1, 1, 1, 24, 70, 16, dtype=dtype)
    (d_out,), (d_lse, bias) = random(1, q.shape, dtype=dtype), random(2, q.shape[:3], (24, 70), dtype=np.float32)
    bias[:6], bias[1], bias[6], bias[7, :50] = -1e9, np.finfo(np.float32).min, -np.inf, -1e9
    bias[2, :20], bias[3, 20:50], bias[4, 50:], bias[5, 1:49] = -np.inf, -np.inf, -2e9, -np.inf
    q[:, :, 8:10], bias[8], bias[9] = 0, -1e6, -3e7  # These LSEs keep a few bits of their sums.
    keywords = [{"bias": bias[:, keys].copy(), "sinks": [-np.inf], "arch": arch} for keys in PARTS]
    keywords[0]["sinks"] = [-1e9]
    calls = [((q, k[:, :, keys], v[:, :, keys]), own) for keys, own in zip(PARTS, keywords, strict=True)]
    outputs, lses = zip(*(rockgen.attention(*operands, return_lse=True, **own) for operands, own in calls), strict=True)
    out, _ = rockgen.merge_attention(outputs, lses, arch=arch)
    parts = [
        rockgen.attention_backward(d_out, *operands, out, lse, d_lse=d_lse, share=share, gradients_of=["sinks"], **own)
        for (operands, own), lse, share in zip(calls, lses, shares_of(lses), strict=True)
    ]
    dq, dk, dv, d_sinks = zip(*parts, strict=True)
    found = out, sum(dq), np.concatenate(dk, 2), np.concatenate(dv, 2), sum(d_sinks)
    wanted = exact(*(array[0, 0] for array in (d_out, d_lse, q, k, v)), bias, np.array(lses)[:, 0, 0], -1e9)
    assert lses[0][0, 0, 0] == lses[1][0, 0, 0] == lses[2][0, 0, 0]
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours.squeeze(), theirs, atol=tolerance, rtol=tolerance)


@pytest.mark.full
def test_packed_parts_with_no_bias_and_rows_with_no_key(arch):
    q, d_out, k, v = random(0, *[(24, 1, 16)] * 2, *[(70, 1, 16)] * 2)
    offsets, bias = [-4 - keys.start for keys in PARTS], np.where(np.tri(24, 70, -4), 0, -np.inf)
    calls = [
        (
            (q, k[keys], v[keys]),
            {"cu_seqlens_q": ints(0, 24), "cu_seqlens_k": ints(0, len(k[keys])), "prefix_offset": at},
        )
        for keys, at in zip(PARTS, offsets, strict=True)
    ]
    results = (rockgen.attention(*operands, return_lse=True, arch=arch, **own) for operands, own in calls)
    outputs, lses = zip(*results, strict=True)
    out, _ = rockgen.merge_attention(outputs, lses, arch=arch)
    wanted = exact(d_out[:, 0], 0, q[:, 0], k[:, 0], v[:, 0], bias, np.array(lses)[..., 0])
    q[:4] = d_out[:4] = np.nan
    parts = [
        rockgen.attention_backward(d_out, *operands, out, lse, share=share, arch=arch, **own)
        for (operands, own), lse, share in zip(calls, lses, shares_of(lses), strict=True)
    ]
    dq, dk, dv = zip(*parts, strict=True)
    for ours, theirs in zip((sum(dq), np.concatenate(dk), np.concatenate(dv)), wanted[1:4], strict=True):
        np.testing.assert_allclose(ours[:, 0], theirs, atol=4e-3, rtol=4e-3)
