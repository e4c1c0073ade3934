"""A finite fill over each kind of cache, in a batch whose first sequence is empty."""

import numpy as np
import pytest

import rockgen
from support.oracle import run_oracle
from support.tosa_text import Inputs


def integers(f):
    q, k = (f.argument(f.random.integers(-128, 128, (2, 2, count, 32)), "i8") for count in (3, 45))
    return (q @ k.mT).cast("f32") * 1e-4, f.data(2, 2, 45, 16, dtype="f16")


def fp8(f):
    k, v = (f.data(2, 2, 45, 32, dtype="f8E4M3FN").cast("f16") for _ in "kv")
    return f.data(2, 2, 1, 32, dtype="f16") @ k.mT, v


def latent(f):
    k = f.data(2, 1, 45, 96, dtype="f16")
    return f.data(2, 1, 3, 96, dtype="f16") @ k.mT, k.slice(3, 0, 64)


@pytest.mark.parametrize("cache", [integers, fp8, latent])
def test_hidden_keys_count_in_an_empty_sequence(arch, cache):
    f = Inputs()
    scores, v = cache(f)
    hidden = f.arange(45) >= f.argument(np.reshape([0, 17], (2, 1, 1, 1)), "i32")
    text = f.text(scores.fill(hidden, -1e4).softmax().cast("f16") @ v)
    program = rockgen.compile(text, arch=arch)
    assert program.kernels[-1].name == "main_hidden"
    # The weights and O are each rounded once, and V is within [-1, 1].
    np.testing.assert_allclose(program(*f.inputs), run_oracle(text, f.inputs), rtol=0, atol=2 * 2**-11)
