"""Which weights dropout drops, and that every tiling drops the same ones."""

import numpy as np
import pytest

import rockgen
from rockgen import calls
from rockgen.core import conditions
from rockgen.core.expr import KEY_INDEX, ROW_INDEX, product
from rockgen.core.spec import Score
from rockgen.frontends.keywords import attention_call
from rockgen.runtime.readers import read_array
from rockgen.verify.reference import attend
from support.serving import OCP, check, ints, qkv, ramp, reference


def kept_by(attend, shape, rate, seed):
    """[B,H,Sq,Sk]. With equal scores and V an identity, O is the factors over the number of keys."""
    *leading, rows, keys = shape
    q, k = np.zeros((*leading, rows, 16), np.float16), np.zeros((*leading, keys, 16), np.float16)
    v = np.broadcast_to(np.eye(keys, dtype=np.float16), (*leading, keys, keys))
    output = attend(q, k, v, dropout_p=rate, dropout_seed=seed).astype(np.float64)
    np.testing.assert_allclose(output[output != 0], 1 / (1 - rate) / keys, rtol=1e-3)
    return output != 0


def kept(shape, rate, seed):
    return kept_by(lambda *arrays, **options: reference(*arrays, **options)[0], shape, rate, seed)


def test_the_kernel_drops_what_the_reference_does(arch):
    found = kept_by(
        lambda *arrays, **options: rockgen.attention(*arrays, **options, arch=arch), (2, 2, 40, 64), 0.3, -5
    )
    assert (found == kept((2, 2, 40, 64), 0.3, 2**64 - 5)).all()


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_the_coins_are_fair_and_independent(rate):
    coins = np.stack([kept((2, 2, 256, 256), rate, seed) for seed in (0, 1)])
    normal = (coins - (1 - rate)) / np.sqrt(rate * (1 - rate))
    rectangles = normal[..., ::2, ::2] * normal[..., 1::2, ::2] * normal[..., ::2, 1::2] * normal[..., 1::2, 1::2]
    pairs = [normal * np.roll(normal, 1, axis) for axis in range(5)]
    for values in (normal, rectangles, *pairs, np.triu(normal * normal.swapaxes(3, 4), 1)):
        assert abs(values.mean()) * np.sqrt(values.size) < 5
    # Whole rows, and whole columns, are as unlike one another as chance makes them.
    for lines in (normal[0, 0, 0], normal[0, 0, 0].T):
        assert (lines @ lines.T / 16)[np.triu_indices(256, 1)].std() == pytest.approx(1, abs=0.1)


def test_it_combines_with_masks_scores_and_splits(chip):
    q, k, v = qkv(2, 4, 2, 150, 300, 64)
    options = {"softcap": 20.0, "sinks": np.float32([0, 1, 2, 3]), "last_valid_kv_index": ints(299, 200)}
    check(q, k, v, chip, causal="bottom_right", dropout_p=0.25, dropout_seed=np.int64(7), **options)
    check(q[:, :, :1], k, v, chip, split_kv=3, dropout_p=0.25, dropout_seed=7)


def test_the_gain_does_not_overflow_f16_weights(arch):
    """The later keys score higher, but by too little for the row's maximum to follow."""
    bias = np.float32(np.arange(512) >= 256) * 5
    assert check(*ramp(130, 512), arch, bias=bias, dropout_p=0.999, dropout_seed=1)[0].any()


def test_a_row_at_a_finite_fill_is_dropped_too():
    score = Score(product().where(KEY_INDEX.compare("slt", ROW_INDEX - 100), -1e9))
    q, k, v = qkv(1, 1, 1, conditions.FEWEST_ROWS, conditions.MANY_KEYS, 16)
    keywords = {"q": q, "k": k, "v": v, "dropout_p": 0.5, "dropout_seed": 3}
    call = attention_call(keywords, read_array, score)
    assert conditions.with_condition_apart(call.spec).hidden
    (output,), _ = calls.run(call, q, keywords)
    wanted = attend(call.spec.at(call.scalars), {array.name: array.source for array in call.inputs}).output
    np.testing.assert_allclose(output, wanted, atol=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dropout_p": 1.5, "dropout_seed": 0}, "dropout_p must be from 0 to 1"),
        ({"dropout_p": 0.1}, "needs dropout_seed"),
        ({"dropout_p": 0.1, "dropout_seed": 1.5}, "an integer or an int64 array, got 1.5"),
        ({"dropout_p": 0.1, "dropout_seed": 2**64}, "64 bits"),
        ({"dropout_p": 0.1, "dropout_seed": np.int64([1, 2])}, "one integer"),
        ({"dropout_p": 0.1, "dropout_seed": np.float32(1)}, "must be int64"),
        ({"dropout_p": 0.1, "dropout_seed": 0, "key_indices": ints(0, 1)}, "key_indices cannot be combined"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(rockgen.RockgenError, match=message):
        rockgen.attention(*qkv(1, 1, 1, 4, 4), **options)


def test_an_fp8_q_is_refused():
    with pytest.raises(rockgen.RockgenError, match="fp8 q cannot be combined with dropout_p"):
        rockgen.attention(*qkv(1, 1, 1, 4, 4, dtype=OCP), dropout_p=0.1, dropout_seed=0)
