"""What a backward pass does around its main loops: sinks, filled rows, padding, and results that are given."""

import numpy as np
import pytest

import rockgen
from rockgen import calls
from rockgen.frontends.backward_call import backward_call
from rockgen.runtime.readers import read_array
from support import gpu
from support.serving import ints, qkv, random


def softmax(scores):
    """The weights and the LSE. The scores are rounded to f32, as a kernel's are."""
    scores = scores.astype(np.float32).astype(np.float64)
    weights = np.exp(scores - (largest := scores.max(-1, keepdims=True)))
    total = weights.sum(-1, keepdims=True)
    return weights / total, (largest + np.log(total))[..., 0].astype(np.float32)


def test_sinks_get_the_lse_s_gradient_alone_from_an_empty_row(arch):
    q, k, v = qkv(2, 2, 1, 70, 20, 16, 40, np.float32)
    d_out, d_lse, sinks = random(1, (2, 2, 70, 40), (2, 2, 70), (2,), dtype=np.float32)
    scores = np.where(np.tri(70, 20, -50), q @ k.swapaxes(2, 3) / 4, -np.inf)
    weights, lse = softmax(np.concatenate([scores, np.broadcast_to(sinks[:, None, None], (2, 2, 70, 1))], -1))
    out = (weights[..., :-1] @ v).astype(np.float32)
    wanted = (weights[..., -1] * (d_lse - (d_out * out).sum(-1))).sum((0, 2))
    d_out[:, :, :50] = np.nan
    *gradients, d_sinks = rockgen.attention_backward(
        d_out, q, k, v, out, lse, d_lse=d_lse, causal="bottom_right", sinks=sinks, gradients_of=("sinks",), arch=arch
    )
    np.testing.assert_allclose(d_sinks, wanted, atol=1e-4)
    assert np.isfinite(np.concatenate(gradients, axis=None)).all() and not gradients[0][:, :, :50].any()


def test_a_row_whose_sink_takes_nearly_all_is_not_taken_for_an_empty_one(arch):
    q, k, v = qkv(2, 2, 1, 70, 20, 16, 40, np.float32)
    d_out, d_lse = random(1, (2, 2, 70, 40), (2, 2, 70), dtype=np.float32)
    scores = np.where(np.tri(70, 20, -50), q @ k.swapaxes(2, 3) / 4, -np.inf).astype(np.float64)
    weights, lse = softmax(np.concatenate([scores, np.full((2, 2, 70, 1), 20.0)], -1))
    q[:, :, :50, -1] = np.nan
    keywords = {"causal": "bottom_right", "sinks": np.full(2, 20, np.float32), "gradients_of": ("sinks",), "arch": arch}
    dq, dk, dv, _ = rockgen.attention_backward(d_out, q, k, 0 * v, 0 * d_out, lse, d_lse=d_lse, **keywords)
    np.testing.assert_allclose(dv, (weights[..., :-1].swapaxes(2, 3) @ d_out).sum(1, keepdims=True), atol=1e-11)
    assert np.isfinite(dk).all() and not dq[:, :, :50].any() and dq[:, :, 50:].all()


def test_a_row_at_a_finite_fill_keeps_the_sum_of_its_weights(arch):
    q, k, v = qkv(1, 1, 1, 40, 50, 16, dtype=np.float32)
    d_out, bias = random(1, q.shape, (40, 50), dtype=np.float32)
    bias[3], bias[20], bias[33] = -1e9, np.finfo(np.float32).min, bias[33] - 300
    keywords = {"bias": bias, "block_mask": np.array([[True, False, True, True]]), "block_size": 16, "arch": arch}
    scores = np.where(np.arange(50) // 16 == 1, -np.inf, q @ k.swapaxes(2, 3) / 4 + bias)
    weights, lse = softmax(np.concatenate([scores, np.full((1, 1, 40, 1), -1e9)], -1))
    out = (weights[..., :-1] @ v).astype(np.float32)
    _, _, dv, d_sinks = rockgen.attention_backward(
        d_out, q, k, v, out, lse, sinks=[-1e9], gradients_of=("sinks",), **keywords
    )
    np.testing.assert_allclose(dv, weights[..., :-1].swapaxes(2, 3) @ d_out, atol=1e-4)
    np.testing.assert_allclose(d_sinks, -(weights[..., -1:] * d_out * out).sum(), rtol=1e-3)


def test_a_large_lse_may_count_the_keys_of_other_calls(arch):
    q, k, v = qkv(1, 1, 1, 40, 50, 16, dtype=np.float32)
    d_out, bias = random(1, q.shape, (40, 50), dtype=np.float32)
    weights, lse = softmax(q @ k.swapaxes(2, 3) / 4 + (bias := bias - 300))
    part = k[:, :, :25], v[:, :, :25], (weights @ v).astype(np.float32), lse
    _, _, dv = rockgen.attention_backward(d_out, q, *part, bias=bias[:, :25], arch=arch)
    np.testing.assert_allclose(dv, weights[..., :25].swapaxes(2, 3) @ d_out, atol=1e-3)


def test_one_bias_for_a_whole_sequence_may_be_a_fill(arch):
    q, k, v = qkv(3, 1, 1, 20, 30, 16)
    (d_out,), bias = random(1, q.shape), np.array([0, -1e9, -np.inf], np.float32).reshape(3, 1, 1, 1)
    weights, lse = softmax(q.astype(np.float64) @ k.swapaxes(2, 3) / 4 + bias.clip(-1e9))
    weights[2], lse[2], q[2] = 0, -np.inf, np.nan
    dq, dk, dv = rockgen.attention_backward(d_out, q, k, v, (weights @ v).astype(q.dtype), lse, bias=bias, arch=arch)
    np.testing.assert_allclose(dv, weights.swapaxes(2, 3) @ d_out, atol=5e-3)
    assert np.isfinite(dk).all() and np.isfinite(dq).all() and not dk[2].any() and not dq[2].any()


def test_each_packed_sequence_has_the_gradient_of_its_own_slopes(arch):
    q, k, v, d_out, slopes = random(2, *[(30, 2, 16)] * 4, (3, 2), dtype=np.float32)
    starts, wanted = ints(0, 9, 9, 30), np.zeros((3, 2))
    out, lse = np.empty_like(q), np.empty((30, 2), np.float32)
    for entry in (0, 2):
        own = np.arange(*starts[entry : entry + 2])
        own_q, own_k, own_v, own_d_out = (array[own].swapaxes(0, 1) for array in (q, k, v, d_out))
        distances = abs(own[:, None] - own)
        weights, own_lse = softmax(own_q @ own_k.swapaxes(1, 2) / 4 - slopes[entry, :, None, None] * distances)
        out[own], lse[own] = (weights @ own_v).swapaxes(0, 1), own_lse.T
        terms = weights * (own_d_out @ own_v.swapaxes(1, 2))
        wanted[entry] = ((weights * terms.sum(-1, keepdims=True) - terms) * distances).sum((1, 2))
    keywords = {"cu_seqlens": starts, "alibi_slopes": slopes, "gradients_of": ("alibi_slopes",), "arch": arch}
    np.testing.assert_allclose(rockgen.attention_backward(d_out, q, k, v, out, lse, **keywords)[3], wanted, atol=5e-3)


def test_slices_of_a_packed_gradient_are_0_where_no_sequence_is(arch, tmp_path):
    packed, d_out = random(0, (300, 3, 2, 16), (300, 2, 16))
    owned, (q, k, v) = slice(3, 24), packed.swapaxes(0, 1)
    own_q, own_k, own_v, own_d_out = (array[owned].swapaxes(0, 1).astype(np.float64) for array in (q, k, v, d_out))
    weights, own_lse = softmax(own_q @ own_k.swapaxes(1, 2) / 4)
    out, lse = np.full_like(d_out, np.nan), np.full((300, 2), np.nan, np.float32)
    out[owned], lse[owned] = (weights @ own_v).swapaxes(0, 1), own_lse.T
    gradient = np.full_like(packed, np.nan)
    given = {"d_out": d_out, "q": q, "k": k, "v": v, "out": out, "lse": lse, "cu_seqlens": ints(3, 24)}
    slices = dict(zip(("dq", "dk", "dv"), gradient.swapaxes(0, 1), strict=True))
    assert rockgen.attention_backward(**given, **slices, arch=arch)[2] is slices["dv"]
    np.testing.assert_allclose(gradient[owned, 2].swapaxes(0, 1), weights.swapaxes(1, 2) @ own_d_out, atol=5e-3)
    assert np.isfinite(gradient).all() and not gradient[:3].any() and not gradient[24:].any()

    call = backward_call(given, read_array)
    calls.compile_call(call, arch).save(tmp_path / "backward.rockgen")
    if arch == gpu.ARCH:
        gpu.require()
    results = calls.host_results(call)
    inputs, outputs = calls.host_views(call, results)
    rockgen.load(tmp_path / "backward.rockgen")(*inputs, out=outputs, **call.scalars)
    np.testing.assert_array_equal(np.stack(results, 1), gradient)
    with pytest.raises(rockgen.RockgenError, match="dk overlaps dq"):
        rockgen.attention_backward(**given, **slices | {"dk": slices["dq"]}, arch=arch)


def test_with_no_keys_only_the_sinks_have_a_gradient(arch):
    q, k, v = qkv(1, 2, 2, 5, 0, 16)
    d_lse, sinks = random(1, (1, 2, 5), (2,), dtype=np.float32)
    lse, further = np.broadcast_to(sinks[:, None], (1, 2, 5)), {"alibi_slopes": sinks, "sinks": sinks}
    dq, dk, _, d_slopes, d_sinks = rockgen.attention_backward(
        q, q, k, v, 0 * q, lse, d_lse=d_lse, **further, gradients_of=tuple(further), arch=arch
    )
    assert dk.shape == k.shape and not dq.any() and not d_slopes.any()
    np.testing.assert_allclose(d_sinks, d_lse.sum((0, 2)), atol=1e-6)
