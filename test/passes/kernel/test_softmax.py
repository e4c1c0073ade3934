"""The online softmax at the ends of its range."""

import numpy as np
import pytest

from support import gpu
from support.ramp import Compiled

KEYS = 300


def in_one_pass(arch, flags, perf_config=None):
    """Split over the chip, so few keys would give each workgroup one tile, and nothing would be carried along."""
    return Compiled(arch, f"-transK -seq_len_k {KEYS} -split_kv 1 {flags}", perf_config)


def in_each_loop(arch, flags):
    """Hopper guesses only over many tiles, which these keys are if the tiles are short."""
    configs = [None, "warpgroups=1,waves=8,blockN=32"] if arch == gpu.ARCH else [None]
    return [in_one_pass(arch, flags, config) for config in configs]


def with_scores(compiled, scores, root):
    """Ramp data in which key j has the score root * scores[j] in every row."""
    arrays = compiled.ramp()
    arrays["q"][..., 0] = root
    arrays["k"][...] = 0
    arrays["k"][..., 0] = scores
    return arrays


@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize(("dtype", "root"), [("f16", 60000), ("bf16", 2.0**60), ("f32", 1e18)])
def test_huge_scores_pick_their_maximum(arch, dtype, root, rows):
    compiled = in_one_pass(arch, f"-t {dtype} -seq_len_q {rows}")
    scores = np.full(KEYS, -root, np.float64)
    scores[[7, 201]], scores[100] = root, root / 2
    compiled.assert_rows(with_scores(compiled, scores, root), [104] * rows)


@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize("slope", [1 / 16, 1 / 2, -1 / 2])
def test_a_maximum_that_keeps_moving(arch, slope, rows):
    compiled = in_one_pass(arch, f"-seq_len_q {rows} -return_lse")
    scores = slope * np.arange(KEYS)
    weights = np.exp(scores - scores.max())
    outputs, lses = compiled.results(with_scores(compiled, scores, 1))
    np.testing.assert_allclose(outputs, weights @ np.arange(KEYS) / weights.sum(), rtol=2**-9)
    np.testing.assert_allclose(lses, scores.max() + np.log(weights.sum()), rtol=2**-10)


@pytest.mark.parametrize(("scale", "mean"), [(-50, 0), (0, (KEYS - 1) / 2)])
def test_a_scale_that_is_not_positive(arch, scale, mean):
    compiled = Compiled(arch, f"-transK -seq_len_q 3 -seq_len_k {KEYS} -scale={scale}")
    compiled.assert_rows(with_scores(compiled, np.arange(KEYS), 1), [mean] * 3)


def test_a_nan_that_a_row_sees_reaches_its_output(arch):
    scores = np.zeros(KEYS)
    scores[130] = np.nan
    for compiled in in_each_loop(arch, f"-t bf16 -seq_len_q {KEYS} -causal"):
        outputs, _ = compiled.results(with_scores(compiled, scores, 1))
        assert np.isnan(outputs[0, 0, 0]).all(axis=1).tolist() == [row >= 130 for row in range(KEYS)]
        assert np.isfinite(outputs[0, 0, 0, :130]).all()


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("jump", [4, 9, 10, 11, 12, 88, 89, 200])
def test_a_maximum_that_jumps_in_a_late_tile(arch, dtype, jump):
    """Around the largest weights that the speculative softmax takes, that f16 holds, and that f32 holds."""
    scores, two_roundings = np.zeros(KEYS), {"f16": 2**-10, "bf16": 2**-7}[dtype]
    scores[200], scores[256] = jump, jump - 1
    for compiled in in_each_loop(arch, f"-t {dtype} -seq_len_q 70 -return_lse"):
        arrays, weights = with_scores(compiled, scores, 1), np.exp(scores - jump)
        outputs, lses = compiled.results(arrays)
        expected = weights @ arrays["v"][0, :, 0].astype(np.float64) / weights.sum()
        np.testing.assert_allclose(outputs, expected, rtol=two_roundings)
        np.testing.assert_allclose(lses, jump + np.log(weights.sum()), rtol=two_roundings)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("lse", ["", "-return_lse"])
def test_a_strong_sink_costs_no_more_accuracy_than_rounding(arch, dtype, lse):
    """Beside the roundings of PyTorch's kernels: each weight to nearest, and then O. The sink's own V is zero."""
    compiled = Compiled(arch, f"-t {dtype} -transK -seq_len_q 96 -seq_len_k 1024 -split_kv 1 {lse}")
    arrays, gaps = compiled.random(), np.arange(8, 20, 2)
    q, k, v = (arrays[name][0] for name in "qkv")
    q[:] = np.random.default_rng(0).normal(0, 0.3, q.shape)
    q[:, 0], k[:, 0], k[0], v[:] = np.repeat(gaps, 16), 0, 0, 64 * (v.astype(np.float32) + 0.5)
    k[0, 0], v[0] = 1, 0
    scores = q.astype(np.float64) @ k.astype(np.float64).T
    weights, values = np.exp(scores - scores.max(axis=1, keepdims=True)), v.astype(np.float64)
    total = weights.sum(axis=1, keepdims=True)
    rounded = (weights.astype(v.dtype).astype(np.float64) @ values / total).astype(v.dtype)
    ours, theirs = (
        (output.astype(np.float64) - weights @ values / total).reshape(len(gaps), -1)
        for output in (compiled.results(arrays)[0][0, 0, 0], rounded)
    )
    rms = np.sqrt(np.square(theirs).mean(axis=1))
    np.testing.assert_array_less(np.sqrt(np.square(ours).mean(axis=1)), 1.3 * rms)
    np.testing.assert_array_less(np.abs(ours).max(axis=1), 2 * np.abs(theirs).max(axis=1))
    np.testing.assert_array_less(np.abs(ours.mean(axis=1)), np.abs(theirs.mean(axis=1)) + rms / 2)


def test_a_row_whose_first_keys_are_all_masked_and_whose_others_score_low(arch):
    compiled = in_one_pass(arch, "-seq_len_q 70 -with-attn-bias")
    arrays, first = compiled.ramp(), np.arange(70) * 4
    arrays["bias"][:] = np.where(np.arange(KEYS) < first[:, None], -np.inf, -3000)
    compiled.assert_rows(arrays, (first + KEYS - 1) / 2)


def test_low_scores_after_a_whole_tile_of_minus_infinity(arch):
    scores = np.where(np.arange(KEYS) < 200, -np.inf, -3000)
    for compiled in in_each_loop(arch, "-seq_len_q 70"):
        compiled.assert_rows(with_scores(compiled, scores, 1), [(200 + KEYS - 1) / 2] * 70)


@pytest.mark.parametrize(
    ("flags", "speculates"),
    [("-seq_len_q 70", True), ("-seq_len_q 64", False), ("-seq_len_q 70 -with-attn-bias", True)],
    ids=["plain", "one-consumer", "bias"],
)
def test_which_hopper_kernels_have_the_speculative_softmax(flags, speculates):
    limit = "0fC7000000"  # 2^15, negated
    compiled = Compiled(gpu.ARCH, f"-transK -seq_len_k 4096 -split_kv 1 {flags}")
    assert (limit in compiled.program.kernels[0].assembly) == speculates


def assert_softmax(compiled, arrays, scores, lse_error):
    """Every row has these scores."""
    outputs, lses = compiled.results(arrays)
    weights = np.exp(scores - scores.max())
    np.testing.assert_allclose(outputs, weights @ np.arange(KEYS) / weights.sum(), rtol=2**-9)
    np.testing.assert_allclose(lses, scores.max() + np.log(weights.sum()), rtol=lse_error)


@pytest.mark.gpu
@pytest.mark.parametrize("key", [5, 130, 131, 299])
@pytest.mark.parametrize("peak", [-1000, -40, 3, 9, 14.5, 16, 40, 1000])
def test_a_soft_cap_on_both_sides_of_its_series(peak, key):
    """The series reaches to half the cap. The first tile and the last never take it."""
    compiled = in_one_pass(gpu.ARCH, "-seq_len_q 70 -softcap 30 -scale 1 -return_lse")
    scores = np.arange(KEYS) % 17 / 2 - 4
    scores[key] = peak
    assert_softmax(compiled, with_scores(compiled, scores, 1), 30 * np.tanh(scores / 30), lse_error=5e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("before", "after"), [(0, 2), (0, 12), (0, -60000), (-60000, 0), (-np.inf, 1), (300, 301), (0, 30000)]
)
def test_a_bias_that_steps_in_a_late_tile(before, after):
    for compiled in in_each_loop(gpu.ARCH, "-seq_len_q 70 -with-attn-bias -return_lse"):
        arrays, scores = compiled.ramp(), np.where(np.arange(KEYS) < 140, before, after).astype(np.float64)
        arrays["bias"][:] = scores
        assert_softmax(compiled, arrays, scores, lse_error=2**-10)  # This program's LSE is in f16.


def test_the_series_of_tanh_has_15_good_bits():
    soft_cap = pytest.importorskip("rockgen.passes.kernel.attention.soft_cap")
    x = np.linspace(1e-3, soft_cap.REACH, 500)
    np.testing.assert_allclose(x * soft_cap.TANH_RATIO(x * x), np.tanh(x), rtol=2**-15)
