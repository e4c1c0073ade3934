import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rockgen import RockgenError
from rockgen.frontends.flag_syntax import parse
from rockgen.frontends.flags import PROBLEM_FLAGS, STATIC_FLAGS, flags_of, parse_problem
from rockgen.frontends.problem import Problem

SIZES = "-seq_len_q 3 -seq_len_k 8 -head_dim_qk 4 -head_dim_v 5"


@pytest.mark.parametrize(
    ("words", "values"),
    [
        ("-g 2", {"g": 2}),
        ("--g=2", {"g": 2}),
        ("--groupsize 2", {"g": 2}),
        ("-g 1 -g 2", {"g": 2}),
        ("-transK", {"trans_k": True}),
        ("--transK=False", {"trans_k": False}),
        ("-transK false -transQ true -causal", {"trans_k": False, "trans_q": True, "causal": True}),
        ("-with_attn_bias --seq-len-q 4", {"with_attn_bias": True, "seq_len_q": 4}),
        ("-prefix_offset -1,2 -prefix_offset=3", {"prefix_offset": (-1, 2, 3)}),
        ("-sliding_window_look_back -1", {"sliding_window_look_back": -1}),
    ],
)
def test_spellings(words, values):
    line = parse(words.split(), STATIC_FLAGS)
    assert (line.values, line.positional, line.notes) == (values, [], [])


def test_other_words_are_positional():
    assert parse(["-causal", "a.mlir", "-", "--", "-g"], STATIC_FLAGS).positional == ["a.mlir", "-", "-g"]


def test_old_names_keep_their_values_and_name_the_new_flag():
    line = parse(["-current_seq_len=17,1", "--sliding_window_size", "3"], STATIC_FLAGS)
    assert line.values == {"last_valid_kv_index": (17, 1), "sliding_window_look_back": 3}
    assert line.notes == [
        "-current_seq_len is the old name of -last_valid_kv_index",
        "-sliding_window_size is the old name of -sliding_window_look_back",
    ]


def test_a_tuning_key_replays():
    problem = parse_problem(
        "-t bf16 -transQ false -transK true -transV false -transO false -causal false -return_lse true -split_kv 1 "
        f"-sliding_window_look_back 3 -num_heads_q 4 -num_heads_kv 2 -g 2 {SIZES} -with-attn-scale false "
        "-with-attn-bias true -transBias false"
    )
    assert problem == Problem(
        dtype="bf16", trans_k=True, return_lse=True, split_kv=1, sliding_window_look_back=3, num_heads_q=4,
        num_heads_kv=2, g=2, seq_len_q=3, seq_len_k=8, head_dim_qk=4, head_dim_v=5, with_attn_bias=True,
        last_valid_kv_index=(7, 7),
    )  # fmt: skip


def test_p_fills_only_missing_sizes():
    assert parse_problem("-p -seq_len_q 2") == Problem(seq_len_q=2, seq_len_k=1024, head_dim_qk=32, head_dim_v=32)


def test_flags_of_gives_the_problem_back():
    problem = parse_problem(
        f"{SIZES} -t i8 -g 2 -prefix_offset -3,0 -causal_look_back 0 -scale 1e-7 -transO -with-attn-bias -transBias"
    )
    assert parse_problem(" ".join(flags_of(problem))) == problem


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-sliding_window_lookback 3", "did you mean -sliding_window_look_back?"),
        ("-transk", "unknown flag -transk; did you mean -transK?"),
        ("--zzz", "unknown flag -zzz; --help lists the flags"),
        ("-g", "-g needs a value"),
        ("-g -causal", "-g needs a value"),
        ("-g 1.5", "-g takes an integer, got '1.5'"),
        ("-causal=maybe", "-causal takes true or false, got 'maybe'"),
        ("-prefix_offset 1,,2", "takes integers separated by commas"),
        ("-operation gemm", "-operation takes only 'attention', got 'gemm'"),
        ("-scale inf", "takes a finite number"),
        ("-head_dim_v 0", "Value for: head_dim_v not specified (it must be positive, got 0)"),
        ("-g 99999999999 -sliding_window_look_back 1", "g must not exceed"),
        ("stray", "'stray' is neither a flag nor a flag's value"),
        ("'open", "no closing quotation"),
    ],
)
def test_mistakes_are_named(words, message):
    with pytest.raises(RockgenError, match=re.escape(message)):
        parse_problem(f"{SIZES} {words}")


def test_any_words_give_a_clear_error_or_a_problem_that_round_trips():
    flags = st.sampled_from([f"-{flag.name}" for flag in PROBLEM_FLAGS])
    values = st.integers(-1, 8).map(str) | st.integers().map(str) | st.text(max_size=4)
    problems, errors = set(), set()

    @settings(derandomize=True, max_examples=400, deadline=None, database=None)
    @given(st.lists(flags | values | st.tuples(flags, values).map(" ".join), max_size=4))
    def check(words):
        try:
            problem = parse_problem(" ".join([SIZES, *words]))
        except RockgenError as error:
            errors.add(str(error))
        else:
            problems.add(problem)
            assert parse_problem(" ".join(flags_of(problem))) == problem

    check()
    assert len(problems) >= 10 and len(errors) >= 10
