"""Moves each border of the masks across the edges of tiles. One batch holds all positions, so one kernel serves."""

import numpy as np
import pytest

from support.ramp import Compiled

KEYS = 290
EDGES = sorted({0, KEYS - 1} | {edge + step for edge in (16, 32, 64, 128, 256) for step in (-1, 0)})


def per_group(flag, values):
    return f"-g {len(values)} -seq_len_k {KEYS} -{flag} {','.join(map(str, values))}"


def assert_runs(compiled, first, last):
    """Each row keeps the keys from its entry of `first` to that of `last`."""
    first, last = np.broadcast_arrays(np.maximum(first, 0), np.minimum(last, KEYS - 1))
    counts = np.maximum(last - first + 1, 0)
    compiled.assert_rows(compiled.ramp(), np.where(counts, (first + last) / 2, 0), counts.reshape(-1))
    compiled.assert_verifies()


@pytest.mark.parametrize(("rows", "look_back"), [(1, -1), (1, 1), (1, 64), (70, 129)])
def test_p_and_its_window(chip, rows, look_back):
    # Puts now the window's end, now its start, at each edge.
    lasts = sorted({*EDGES, *(min(edge + max(look_back, 0), KEYS - 1) for edge in EDGES)})
    flags = f"{per_group('last_valid_kv_index', lasts)} -seq_len_q {rows} -sliding_window_look_back {look_back}"
    last = np.repeat(lasts, rows)
    assert_runs(Compiled(chip, f"{flags} -transK -return_lse"), last - look_back if look_back > 0 else 0, last)


@pytest.mark.parametrize(("rows", "look_back"), [(3, -1), (3, 64), (130, 0), (130, 100)])
def test_diagonal_and_its_window(chip, rows, look_back):
    offsets = [-2, *EDGES] if rows == 3 else [-129, -1, 0, 63, 161]
    flags = f"{per_group('prefix_offset', offsets)} -seq_len_q {rows} -causal_look_back {look_back}"
    last = np.add.outer(offsets, np.arange(rows))
    assert_runs(Compiled(chip, f"{flags} -return_lse"), last - look_back if look_back >= 0 else 0, last)


@pytest.mark.parametrize(("rows", "keys"), [(127, 129), (129, 127), (257, 64)])
def test_causal_with_unequal_lengths(chip, rows, keys):
    compiled = Compiled(chip, f"-seq_len_q {rows} -seq_len_k {keys} -causal -transK -return_lse")
    assert_runs(compiled, 0, np.minimum(np.arange(rows), keys - 1))


@pytest.mark.parametrize("extra", ["-split_kv 3", "-split_kv 16 -sliding_window_look_back 100 -t bf16"])
def test_splits_share_the_visible_keys(chip, extra):
    flags = f"{per_group('last_valid_kv_index', EDGES)} -num_heads_q 3 -seq_len_q 2 -return_lse {extra}"
    Compiled(chip, flags).assert_verifies()


def test_the_compilers_own_splits(chip):
    flags = "-g 3 -num_heads_q 4 -seq_len_q 1 -seq_len_k 4100 -last_valid_kv_index 4099,2048,0 -transK -return_lse"
    compiled = Compiled(chip, flags)
    compiled.assert_verifies()
    empty = compiled.ramp() | {"last_valid_kv_index": np.int32([-1, -1, -1])}
    compiled.assert_rows(empty, np.zeros(12), np.zeros(12))


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "i8"])
def test_all_masks_at_once(chip, dtype):
    masks = "-sliding_window_look_back 140 -prefix_offset 100,-20,250 -causal_look_back 90"
    shape = "-num_heads_q 4 -num_heads_kv 2 -seq_len_q 45 -head_dim_v 48 -with-attn-bias -scale 0.25 -return_lse"
    Compiled(chip, f"-t {dtype} {per_group('last_valid_kv_index', [128, 15, 289])} {masks} {shape}").assert_verifies()
