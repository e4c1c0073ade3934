"""Rows that rest on a few keys, which come after the softmax has chosen its row_max."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import rockgen
from support import gpu

PING_PONG = "splits=1,pingPong=1,waves=8,blockN=32"
KEYS = 640


def case(name, arch, dtype, config="splits=1", rows=256, depth=32, lse=False, marks=()):
    options = {"arch": arch, "perf_config": config, "return_lse": lse}
    return pytest.param(dtype, rows, depth, options, id=name, marks=marks)


def on_hopper(name, dtype, depth, **more):
    return case(f"hopper-{name}", gpu.ARCH, dtype, depth=depth, marks=pytest.mark.gpu, **more)


each_kernel = pytest.mark.parametrize(
    ("dtype", "rows", "depth", "options"),
    [
        case("cut-weights", "gfx942", bfloat16, PING_PONG),
        case("speculative", "gfx950", bfloat16, PING_PONG),
        case("speculative-lse", "gfx942", np.float16, PING_PONG, lse=True),
        case("maxima-first-lse", "gfx90a", np.float16, PING_PONG, lse=True),
        case("cooperative-lse", "gfx942", bfloat16, "splits=1,pingPong=0,blockN=32", rows=64, lse=True),
        case("paired-sums", "gfx1250", np.float16, PING_PONG, marks=pytest.mark.full),
        case("rdna", "gfx1201", bfloat16, PING_PONG, marks=pytest.mark.full),
        case("rdna-lse", "gfx1100", bfloat16, PING_PONG, lse=True, marks=pytest.mark.full),
        on_hopper("bf16", bfloat16, 64),
        on_hopper("f16", np.float16, 128),
        on_hopper("lse", bfloat16, 128, lse=True),
        on_hopper("one-consumer", np.float16, 64, rows=64, lse=True),
        on_hopper("decode", bfloat16, 128, rows=8),
    ],
)


def attend(q, k, v, options):
    """O, and the LSE if there is one, of a single head."""
    results = rockgen.attention(q[None, None], k[None, None], v[None, None], scale=1.0, **options)
    return [result[0, 0] for result in (results if options["return_lse"] else [results])]


@each_kernel
def test_a_late_key_that_takes_all_the_weight_gives_its_own_values(dtype, rows, depth, options):
    """Key 0 sets row_max, and has the same values. The leaps are too small to rescale, or to start a tile again."""
    q, k = np.zeros((rows, depth), dtype), np.zeros((KEYS, depth), dtype)
    v = np.random.default_rng(0).normal(size=k.shape).astype(dtype)
    q[:, 0], k[1:, 0], v[0] = np.linspace(0.6, 1, rows), -50, v[500]
    for leap in (1.3, 5, 9):
        k[500, 0] = leap
        np.testing.assert_array_equal(attend(q, k, v, options)[0], np.tile(v[500], (rows, 1)))


@each_kernel
def test_peaked_scores_cost_no_more_accuracy_than_rounding(dtype, rows, depth, options, full):
    """Beside the roundings of PyTorch's kernels, whose largest weight is 1: each weight to nearest, and then O."""
    random = np.random.default_rng(0)

    def normal(deviation, *shape):
        """With no denormals, which gfx90a would read as zero."""
        return random.normal(0, deviation, shape).round(3).astype(dtype)

    k, v = normal(1, 2, KEYS, depth)
    values = v.astype(np.float64)
    for deviation in (1, 3, 6, 15, 100) if full or options["arch"] == gpu.ARCH else (15,):
        q = normal(deviation / np.sqrt(depth), rows, depth)
        scores = q.astype(np.float64) @ k.astype(np.float64).T
        row_max = scores.max(axis=1, keepdims=True)
        weights = np.exp(scores - row_max)
        total = weights.sum(axis=1, keepdims=True)
        plain = (weights.astype(dtype).astype(np.float64) @ values / total).astype(dtype)
        output, *lse = attend(q, k, v, options)
        ours, theirs = (np.abs(own.astype(np.float64) - weights @ values / total) for own in (output, plain))
        # Where no key has most of a row, the two round different numbers, and their largest errors differ by chance.
        assert ours.max() < (2 if deviation == 1 else 1.5) * theirs.max()
        assert np.linalg.norm(ours) < 1.2 * np.linalg.norm(theirs)
        for own in lse:
            np.testing.assert_allclose(own, (row_max + np.log(total))[:, 0], rtol=1e-6, atol=1e-5)
