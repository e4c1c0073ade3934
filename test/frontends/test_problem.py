import dataclasses
import re

import numpy as np
import pytest

from rockgen import RockgenError
from rockgen.driver import read_source
from rockgen.frontends.problem import Problem

SIZES = {"seq_len_q": 3, "seq_len_k": 8, "head_dim_qk": 4, "head_dim_v": 5}


def described(buffers):
    return [(buffer.name, buffer.shape, buffer.dtype) for buffer in buffers]


def test_arguments_and_results_are_in_the_kernels_order():
    problem = Problem(
        **SIZES, dtype="i8", g=2, num_heads_q=6, num_heads_kv=2, with_attn_scale=True, with_attn_bias=True,
        last_valid_kv_index=[0, 7], prefix_offset=[1, 2], return_lse=True, split_kv=4,
    )  # fmt: skip
    assert described(problem.arguments) == [
        ("q", (12, 3, 4), "i8"),
        ("k", (4, 4, 8), "i8"),
        ("v", (4, 8, 5), "f16"),
        ("quant_bias", (1, 1, 1), "i8"),
        ("quant_scale", (1, 1, 1), "f16"),
        ("scale", (12, 3, 8), "f16"),
        ("bias", (12, 3, 8), "f16"),
        ("last_valid_kv_index", (2,), "i32"),
        ("prefix_offset", (2,), "i32"),
    ]
    assert described(problem.results) == [("o", (48, 3, 5), "f16"), ("lse", (48, 3), "f16")]


def test_transposes_swap_the_last_axes():
    swaps = dict.fromkeys(["trans_q", "trans_k", "trans_v", "trans_o", "trans_bias"], True)
    problem = Problem(**SIZES, with_attn_bias=True, **swaps)
    shapes = [buffer.shape for buffer in problem.arguments + problem.results]
    assert shapes == [(1, 4, 3), (1, 8, 4), (1, 5, 8), (1, 8, 3), (1, 5, 3)]


def test_spellings_of_one_problem_are_equal():
    plain = Problem(**SIZES, last_valid_kv_index=(3,), causal=True, prefix_offset=(1,), scale=2.0)
    other = Problem(
        **SIZES, dtype="fp16", g=np.int64(1), last_valid_kv_index=np.array([3]), prefix_offset=1, scale=np.float32(2),
        sliding_window_look_back=-1, trans_q=np.False_,
    )  # fmt: skip
    assert {plain} == {other}
    assert read_source(plain).identity == read_source(other).identity


def test_signature_holds_all_but_the_run_time_values():
    base = Problem(**SIZES, num_heads_q=2, last_valid_kv_index=[3], with_attn_bias=True)
    assert read_source(dataclasses.replace(base, last_valid_kv_index=[7])).identity == read_source(base).identity
    changes = [
        {field.name: not getattr(base, field.name)}
        for field in dataclasses.fields(base)
        if field.type == "bool" and field.name not in ("latent_v", "block_lists", "linear", "d_lse", "deterministic")
    ]
    more = {"d_lse": True}, {"deterministic": True}, {"gradients_of": ["bias"]}, {"dropout": 0.1}, {"dropout": 0.2}
    changes += [{"backward": True, **change} for change in more]
    changes += [{name: 6} for name in [*SIZES, "num_heads_q", "sliding_window_look_back"]]
    changes += [{"causal_look_back": 0}, {"scale": 0.0}, {"split_kv": 1}, {"prefix_offset": [0]}, {"dtype": "bf16"}]
    changes += [{"num_heads_kv": 2}, {"last_valid_kv_index": None}, {"g": 2, "last_valid_kv_index": [3, 3]}, {}]
    assert len({read_source(dataclasses.replace(base, **change)).identity for change in changes}) == len(changes)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"sliding_window_look_back": 3}, "sliding_window_look_back requires last_valid_kv_index"),
        ({"last_valid_kv_index": 3, "sliding_window_look_back": 8}, "must not exceed seq_len_k - 1"),
        ({"last_valid_kv_index": 8}, "0 <= P < seq_len_k"),
        ({"last_valid_kv_index": []}, "(expected 1, got 0)"),
        ({"last_valid_kv_index": [1.5]}, "each value of last_valid_kv_index must be an integer, got 1.5"),
        ({"last_valid_kv_index": "3"}, "must be an integer, got '3'"),
        ({"prefix_offset": 2**31}, "prefix_offset values must fit in a 32-bit integer"),
        ({"causal_look_back": -2}, "causal_look_back must be -1 or a non-negative integer"),
        ({"causal_look_back": 2**31}, "causal_look_back must fit in a 32-bit integer"),
        ({"seq_len_q": 0}, "seq_len_q must be positive, got 0"),
        ({"seq_len_q": True}, "seq_len_q must be an integer"),
        ({"seq_len_q": np.arange(2)}, "seq_len_q must be an integer"),
        ({"seq_len_k": 2**31}, "seq_len_k must not exceed 1073741824"),
        ({"g": 2**30, "seq_len_q": 2**30}, "too large"),
        ({"num_heads_q": 3, "num_heads_kv": 2}, "num_heads_q (3) must be divisible by num_heads_kv (2)"),
        ({"dtype": "f64"}, "must be one of f16, bf16, f32, i8, e4m3, e4m3fnuz, e5m2, got 'f64'"),
        ({"causal": "false"}, "causal must be True or False"),
        ({"scale": float("nan")}, "scale must be a finite"),
        ({"scale": 1e39}, "scale must be a finite"),
        ({"split_kv": 0}, "split_kv must be from 1 to"),
    ],
)
def test_bad_values_are_named(fields, message):
    with pytest.raises(RockgenError, match=re.escape(message)):
        Problem(**SIZES | fields)


def test_a_dynamic_program_keeps_the_order_that_generated_c_relies_on():
    bounds = {name: [1] for name in ("last_valid_kv_index", "prefix_offset", "first_valid_kv_index")}
    features = {"page_size": 4, "with_attn_bias": True, "alibi": True, "kv_scale": "head", "block_density": 0.5}
    problem = Problem(**SIZES, **bounds, **features, sinks=True)
    assert [array.name for array in problem.call.inputs] == [
        *("q", "block_table", "k", "v", "bias", "alibi_slopes", "k_scale", "v_scale", "block_mask", *bounds, "sinks")
    ]
