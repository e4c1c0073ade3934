"""Command lines in the style and at the sizes of rocMLIR's end-to-end tests, run as typed."""

import pytest

from rockgen.tools.rockgen_main import main

SQUARE = "-seq_len_q 384 -seq_len_k 384 -head_dim_qk 64 -head_dim_v 64"
SMALL = "-seq_len_q 64 -seq_len_k 64 -head_dim_qk 64 -head_dim_v 64"
DECODE = "-g 3 -num_heads_q 4 -num_heads_kv 2 -seq_len_q 1 -seq_len_k 384 -head_dim_qk 64 -head_dim_v 64"
FUSED = "--with-attn-scale --with-attn-bias"
F16_LIMITS = "-relDiff_threshold 0.02 -absDiff_threshold 0.02 -RMS_threshold 0.015"
V6 = "attn:v6:64,32,32,64,1,1,2,0,1,1,0,0,-1,-1,-1,-1,-1,-1,-1"

# Each with the number of results that it checks.
LINES = {
    "dense": (f"-t f16 {SQUARE} --transK=true {F16_LIMITS}", 1),
    "all_transposed": (f"-t bf16 {SMALL} --transQ=true --transK=true --transV=true --transO=true", 1),
    "causal_fused": (f"-t f16 {SQUARE} -causal {FUSED} -transBias -rand 1 -rand_type float", 1),
    "f32_accuracy": (f"-t f32 {SQUARE} --transK=false -relDiff_threshold 0.000005", 1),
    "i8_cross": (f"-t i8 -seq_len_q 128 -seq_len_k 27 -head_dim_qk 64 -head_dim_v 32 {FUSED}", 1),
    "v1_config": (f"-t fp16 {SMALL} -perf_config attn:v1:64,32,128,1,1,2,0,1,1,0,0 -rand fixed", 1),
    "old_names": (f"-t f16 -rand 1 -return_lse -current_seq_len=17,1,32 -sliding_window_size=9 {DECODE} {FUSED}", 2),
    "idle_splits": (f"-t f32 {DECODE} -last_valid_kv_index=17,0,383 {FUSED} -return_lse -split_kv 8 --transK=true", 1),
    "v6_config": (
        f"-t bf16 -return_lse -split_kv 8 -prefix_offset=18,5,16 -current_seq_len=17,1,32 {DECODE} -perf_config {V6}",
        1,
    ),
    "whole_numbers": (f"-t f16 {SMALL} -rand 2 -rand_type int -return_lse -softmax_dtype f16", 2),
    "wide_heads": ("-t f16 -seq_len_q 33 -seq_len_k 65 -head_dim_qk 512 -head_dim_v 512", 1),
}


@pytest.mark.parametrize("name", LINES)
def test_line_verifies(chip, name, capsys):
    flags, results = LINES[name]
    status = main(["--operation", "attention", "--arch", chip, "-pv", *flags.split()])
    printed = capsys.readouterr()
    assert (status, printed.out) == (0, "[1 1 1]\n" * results), printed.err
