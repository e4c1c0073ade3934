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


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bias", "softcap", "latent"])
@pytest.mark.parametrize(("key", "lse"), [(300, False), (301, False), (300, True)])
def test_a_late_key_in_hoppers_other_softmaxes(kind, key, lse):
    """A soft cap's series, which takes every other key, reaches to half the cap."""
    heads, rows, depth, width = (64, 1, 576, 512) if kind == "latent" else (1, 256, 64, 64)
    q, k = np.zeros((1, heads, rows, depth), bfloat16), np.zeros((1, 1, KEYS, depth), bfloat16)
    k[..., : width - 1] = np.random.default_rng(0).normal(size=(KEYS, width - 1))
    k[..., 0, :] = k[..., key, :]
    q[..., -1], k[..., 1:, -1] = np.linspace(0.8, 1, heads * rows).reshape(heads, rows), -24
    more = {"bias": {"bias": np.zeros((1, 1, rows, KEYS), bfloat16)}, "softcap": {"softcap": 50.0}}.get(kind, {})
    more |= {"scale": 1.0, "arch": gpu.ARCH, "perf_config": "splits=1", "return_lse": lse}
    for leap in (2, 5):
        k[..., key, -1] = leap
        results = rockgen.attention(q, k, k[..., :width], **more)
        output = results[0] if lse else results
        values = np.broadcast_to(k[..., key, : width - 1], output[..., :-1].shape)
        np.testing.assert_allclose(output[..., :-1].astype(np.float32), values.astype(np.float32), rtol=0, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "depth", "features"),
    [
        (bfloat16, 64, ()),
        (bfloat16, 128, ("lse",)),
        (np.float16, 128, ("causal",)),
        (bfloat16, 256, ("stray",)),
        (bfloat16, 64, ("bias",)),
        (bfloat16, 128, ("softcap", "stray")),
    ],
)
def test_late_keys_end_hoppers_guesses_after_a_flat_start(dtype, depth, features):
    """The first two are each weighed again, and the others meet the wary loop. All keys share their first values."""
    rows, keys, page, random = 256, 2048, 16, np.random.default_rng(0)
    q, k = np.zeros((rows, depth), dtype), np.zeros((keys, depth), dtype)
    v = random.normal(size=k.shape).astype(dtype)
    q[:, 0], v[:, :32] = np.linspace(0.9, 1, rows), v[0, :32]
    options = {"scale": 1.0, "arch": gpu.ARCH, "perf_config": "splits=1", "return_lse": "lse" in features}
    table, is_seen = np.arange(keys // page, dtype=np.int32)[None], np.ones((rows, keys), bool)
    if "causal" in features:
        options["causal"], is_seen = "bottom_right", np.tri(rows, keys, keys - rows, bool)
    if "stray" in features:
        table[0, 10], is_seen[:, 10 * page : 11 * page] = -1, False
        options["block_table"] = table
    options |= {"bias": np.zeros((1, 1, rows, keys), dtype)} if "bias" in features else {}
    options |= {"softcap": 50.0} if "softcap" in features else {}
    q[16:32, 1] = 1  # One warp's rows, which alone meet the last leap.
    for place, leap in {
        (401, 0): 12,
        (700, 0): 18,
        (1200, 0): 24,
        (1501, 0): 30,
        (1700, 0): 90,
        (1790, 1): 200,
    }.items():
        k[place] = leap
        cache = (own.reshape(-1, 1, page if "stray" in features else keys, depth) for own in (k, v))
        results = rockgen.attention(q[None, None], *cache, **options)
        output, *lse = (own[0, 0].astype(np.float64) for own in (results if "lse" in features else [results]))
        scores = q.astype(np.float64) @ k.astype(np.float64).T
        weights = np.exp(50 * np.tanh(scores / 50) if "softcap" in features else scores) * is_seen
        total = weights.sum(axis=1, keepdims=True)
        np.testing.assert_array_equal(output[:, :32], np.tile(v[0, :32].astype(np.float64), (rows, 1)))
        np.testing.assert_allclose(output, weights @ v.astype(np.float64) / total, rtol=2**-7, atol=2**-9)
        for own in lse:  # A lane adds 512 equal weights, each of which f32 rounds the same way.
            np.testing.assert_allclose(own, np.log(total)[:, 0], rtol=0, atol=512 * 2**-23)
