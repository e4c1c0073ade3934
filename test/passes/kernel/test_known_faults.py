"""Kinds of fault that attention kernels have shipped with, each on a small case whose values are worked out by hand."""

import numpy as np
import pytest

from rockgen.verify.data import DataOptions, logical
from rockgen.verify.problems import check_problem
from support.ramp import Compiled

RAMPS = {
    "p_is_an_index": ("-seq_len_q 1 -seq_len_k 8 -last_valid_kv_index 0", [0], [1]),
    "l_is_a_look_back": ("-seq_len_q 1 -seq_len_k 8 -last_valid_kv_index 4 -sliding_window_look_back 3", [2.5], [4]),
    "widest_window": ("-seq_len_q 1 -seq_len_k 8 -last_valid_kv_index 7 -sliding_window_look_back 7", [3.5], [8]),
    "row_window": ("-seq_len_q 4 -seq_len_k 4 -causal_look_back 1", [0, 0.5, 1.5, 2.5], [1, 2, 2, 2]),
    "window_at_the_row": ("-seq_len_q 2 -seq_len_k 4 -prefix_offset 2 -causal_look_back 1", [1.5, 2.5], [2, 2]),
    "window_at_p": (
        "-seq_len_q 2 -seq_len_k 4 -prefix_offset 2 -last_valid_kv_index 3 -sliding_window_look_back 1",
        [2, 2.5],
        [1, 2],
    ),
    "empty_row": (
        "-seq_len_q 4 -seq_len_k 4 -last_valid_kv_index 2 -sliding_window_look_back 1 -causal",
        [0, 1, 1.5, 1.5],
        [0, 1, 2, 2],
    ),
    "no_padding_in_the_softmax": ("-seq_len_q 1 -seq_len_k 3", [1], [3]),
    "causal_in_every_row_of_a_tile": ("-seq_len_q 200 -seq_len_k 200 -causal", np.arange(200) / 2, np.arange(1, 201)),
    "causal_with_one_row": ("-seq_len_q 1 -seq_len_k 4 -causal", [0], [1]),
    "prefix_replaces_causal": ("-seq_len_q 1 -seq_len_k 4 -causal -prefix_offset 2", [1], [3]),
    "p_spreads_over_heads": (
        "-g 2 -num_heads_q 2 -num_heads_kv 2 -seq_len_q 1 -seq_len_k 8 -last_valid_kv_index 1,5",
        [0.5, 0.5, 2.5, 2.5],
        [2, 2, 6, 6],
    ),
}


@pytest.mark.parametrize("name", RAMPS)
def test_kept_keys(chip, name):
    flags, means, counts = RAMPS[name]
    compiled = Compiled(chip, f"{flags} -return_lse")
    compiled.assert_rows(compiled.ramp(), means, counts)
    compiled.assert_verifies()


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_hidden_keys_never_matter(chip, poison):
    compiled = Compiled(
        chip, "-seq_len_q 1 -seq_len_k 4 -last_valid_kv_index 2 -sliding_window_look_back 1 -with-attn-bias"
    )
    arrays = compiled.ramp()
    views = logical(compiled.problem, arrays)
    views["bias"][:] = [poison, 0, 0, poison]
    views["k"][:, :, [0, 3]] = views["v"][:, :, [0, 3]] = poison
    compiled.assert_rows(arrays, [1.5])


def test_any_run_time_p(chip):
    compiled = Compiled(chip, "-g 4 -seq_len_q 1 -seq_len_k 33 -last_valid_kv_index 0,0,0,0 -return_lse")
    arrays = compiled.ramp() | {"last_valid_kv_index": np.int32([64, 2**31 - 1, -1, -(2**31)])}
    compiled.assert_rows(arrays, [16, 16, 0, 0], [33, 33, 0, 0])


def test_a_window_follows_p_past_the_cache(chip):
    compiled = Compiled(
        chip, "-g 5 -seq_len_q 1 -seq_len_k 33 -last_valid_kv_index 0,0,0,0,0 -sliding_window_look_back 3 -return_lse"
    )
    arrays = compiled.ramp() | {"last_valid_kv_index": np.int32([34, 35, 36, 2**31 - 1, -(2**31)])}
    compiled.assert_rows(arrays, [31.5, 32, 0, 0, 0], [2, 1, 0, 0, 0])


def test_any_run_time_offset(chip):
    offsets = f"{2**31 - 1},{2**31 - 2},-1,{-(2**31)}"
    compiled = Compiled(
        chip, f"-g 4 -seq_len_q 2 -seq_len_k 5 -prefix_offset {offsets} -causal_look_back {2**31 - 2} -return_lse"
    )
    compiled.assert_rows(compiled.ramp(), [2.5, 3, 2, 2.5, 0, 0, 0, 0], [4, 3, 5, 4, 0, 1, 0, 0])


def test_idle_splits_are_written(chip):
    compiled = Compiled(chip, "-seq_len_q 1 -seq_len_k 256 -last_valid_kv_index 0 -return_lse -split_kv 4")
    arrays = compiled.random()
    outputs, lses = (result.reshape(4, -1) for result in compiled.results(arrays))
    busy, *others = np.flatnonzero(lses != -np.inf)
    assert not others
    np.testing.assert_allclose(outputs[busy], arrays["v"][0, 0], atol=2**-14)
    assert not np.delete(outputs, busy, axis=0).any()


def test_a_group_of_three_heads(chip):
    compiled = Compiled(chip, "-num_heads_q 6 -num_heads_kv 2 -seq_len_q 1 -seq_len_k 8")
    arrays = compiled.random()
    arrays["v"][:] = np.arange(2)[:, None, None]
    compiled.assert_rows(arrays, [0, 0, 0, 1, 1, 1])
    compiled.assert_verifies()


@pytest.mark.parametrize("depth", [8, 31, 80, 96, 224])
def test_odd_head_dims(chip, depth):
    flags = f"-num_heads_q 2 -seq_len_q 19 -seq_len_k 70 -head_dim_qk {depth} -head_dim_v {depth} -transK"
    Compiled(chip, flags).assert_verifies()


@pytest.mark.parametrize("dtype", ["f16", "i8"])
def test_rows_narrower_than_one_load(chip, dtype):
    flags = "-g 3 -seq_len_q 2 -seq_len_k 130 -head_dim_qk 1 -head_dim_v 1 -last_valid_kv_index 32,33,34 -return_lse"
    Compiled(chip, f"-t {dtype} {flags}").assert_verifies()


def test_a_sequence_gives_the_same_bits_alone_and_in_a_batch(chip):
    flags = "-num_heads_q 4 -seq_len_q 1 -seq_len_k 300 -return_lse -split_kv 2"
    alone = Compiled(chip, f"{flags} -last_valid_kv_index 200")
    batch = Compiled(chip, f"{flags} -g 3 -last_valid_kv_index 299,200,5")
    arrays = batch.random()
    second = {name: np.split(array, 3)[1].copy() for name, array in arrays.items()}
    for single, among_others in zip(alone.results(second), batch.results(arrays), strict=True):
        np.testing.assert_array_equal(single[0], among_others[1])


def test_i8_over_its_whole_range(arch):
    compiled = Compiled(arch, "-t i8 -transK -seq_len_q 3 -seq_len_k 40 -head_dim_qk 64")
    arrays = compiled.ramp()
    arrays["q"][:], arrays["k"][:], arrays["quant_bias"][:], arrays["quant_scale"][:] = -128, 127, 5, 2**-7
    # Products near 2^20, and 128 apart: one unit of the score.
    arrays["k"][0, [10, 20]], arrays["k"][0, 20, 0] = -128, -127
    compiled.assert_rows(arrays, [(10 * np.e + 20) / (np.e + 1)] * 3)

    outcome = check_problem(compiled.problem, compiled.run, DataOptions(rand_min_int=-128, rand_max_int=128))
    assert outcome.passed, outcome.reasons
