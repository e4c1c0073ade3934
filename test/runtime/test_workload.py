"""A call that the emulator would take hours over is refused."""

import numpy as np
import pytest

import rockgen
from support.tosa_text import Dynamic


def test_the_emulators_limit_counts_only_the_keys_that_a_call_sees():
    q = np.zeros((1, 1, 1024, 32), np.float16)
    k = np.broadcast_to(np.ones(32, np.float16), (1, 1, 2**24, 32))
    for last in (15, [15]):
        assert (rockgen.attention(q, k, k, last_valid_kv_index=last, arch="gfx942") == 1).all()
    with pytest.raises(rockgen.RockgenError, match="too large for the emulator"):
        rockgen.attention(q, k, k, last_valid_kv_index=[2**24 - 1], arch="gfx942")


def test_it_counts_a_gemm_at_the_sizes_of_the_call():
    f = Dynamic()
    text = f.text(f.data(f.length("rows"), 8192, dtype="f16") @ f.data(8192, 8192, dtype="f16"))
    x, weights = np.zeros((16384, 8192), np.float16), np.zeros((8192, 8192), np.float16)
    with pytest.raises(rockgen.RockgenError, match=r"too large for the emulator: about 1\.1e\+12"):
        rockgen.compile(text, arch="gfx942")(x, weights)


def test_a_backward_pass_counts_its_seven_products():
    """The forward pass has 2^38 multiply-adds, which is within the limit."""
    q, lse = np.zeros((1, 1, 2**16, 32), np.float16), np.zeros((1, 1, 2**16), np.float32)
    with pytest.raises(rockgen.RockgenError, match=r"too large for the emulator: about 9\.6e\+11"):
        rockgen.attention_backward(q, q, q, q, q, lse, arch="gfx942")
