"""Mask functions read as bands, against the same functions on real indices."""

import pytest
import torch

from rockgen.torch.bands import band_of

ROWS, KEYS, TABLE = torch.arange(9)[:, None], torch.arange(9), torch.arange(9) // 3


@pytest.mark.parametrize(
    "function",
    [
        lambda b, h, i, j: j <= i,
        lambda b, h, i, j: i > j - 2,
        lambda b, h, i, j: (j < i + 1) & (j > i - 4) & (i - j <= 5),
        lambda b, h, i, j: abs(i - j) < 3,
        lambda b, h, i, j: (i >= 0) & (j >= 0),
        lambda b, h, i, j: (j < i) & (j > i),
        lambda b, h, i, j: ((i - j >= 0) & (i - j < 3)) | ((i - j < 0) & (-(i - j) < 2)),
        lambda b, h, i, j: (j < i - 3) | ((i - j < 0) & (j <= i)),
    ],
)
def test_a_band_keeps_the_same_keys(function):
    band = band_of(function)
    ahead, behind = (99 if side is None else side for side in (band.ahead, band.behind))
    assert torch.equal((ahead >= KEYS - ROWS) & (behind >= ROWS - KEYS), function(0, 0, ROWS, KEYS))


@pytest.mark.parametrize(
    "function",
    [
        lambda b, h, i, j: j >= i,
        lambda b, h, i, j: j <= 4,
        lambda b, h, i, j: j <= i + h,
        lambda b, h, i, j: (j <= i) | (j < 2),
        lambda b, h, i, j: (j <= i) & (j != i),
        lambda b, h, i, j: (j < i) | ((j > i) & (j < i + 3)),
        lambda b, h, i, j: j <= i and j > i - 3,
        lambda b, h, i, j: (j <= i) & (TABLE[i] == TABLE[j]),
    ],
)
def test_anything_else_is_no_band(function):
    assert band_of(function) is None
