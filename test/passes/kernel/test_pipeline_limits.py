"""Bounds and addresses at their limits, with enough rows for the wgmma pipeline and its TMA loads."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import rockgen
from support import gpu
from support.ramp import Compiled

pytestmark = pytest.mark.gpu

ROWS = 130


def assert_on_warpgroups(program):
    assert program.plan.report["attentions"][0]["tiling"]["warpgroups"]


@pytest.mark.parametrize(
    ("look_back", "means", "counts"),
    [(-1, [99.5, 99.5, 0, 0], [200, 200, 0, 0]), (3, [198.5, 0, 0, 0], [2, 0, 0, 0])],
    ids=["no-window", "window"],
)
def test_any_run_time_p(look_back, means, counts):
    masks = f"-last_valid_kv_index 0,0,0,0 -sliding_window_look_back {look_back}"
    compiled = Compiled(gpu.ARCH, f"-g 4 -seq_len_q {ROWS} -seq_len_k 200 -transK -return_lse {masks}")
    assert_on_warpgroups(compiled.program)
    arrays = compiled.ramp() | {"last_valid_kv_index": np.int32([201, 2**31 - 1, -1, -(2**31)])}
    compiled.assert_rows(arrays, np.repeat(means, ROWS), np.repeat(counts, ROWS))


@pytest.mark.parametrize("paged", [False, True], ids=["batch", "page"])
def test_offsets_past_four_gigabytes(paged):
    step = 2**30 + 1024  # Elements: entries 1 and 2 lie past 2^31 and 2^32 bytes.
    cache = as_strided(np.zeros(2 * step + 1024, np.float16), (3, 1, 16, 64), (2 * step, 2048, 128, 2))
    cache[...] = np.arange(1, 4).reshape(3, 1, 1, 1)
    arrays = np.zeros((3, 1, ROWS, 64), np.float16), cache, cache
    options = {"arch": gpu.ARCH} | ({"block_table": np.int32([[0], [1], [2]])} if paged else {})
    assert_on_warpgroups(rockgen.compile_attention(*arrays, **options))
    assert (rockgen.attention(*arrays, **options) == cache[:, :, :1]).all()
