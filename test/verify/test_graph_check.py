"""-pv for a file, whose reference is upstream's lowering of the graph."""

from pathlib import Path

import pytest

import rockgen
from rockgen import driver
from rockgen.frontends.flags import parse_problem
from rockgen.tools.rockgen_main import main

DIMS = "-head_dim_qk 32 -head_dim_v 32"
WINDOW = "-t bf16 -g 2 -seq_len_q 1 -seq_len_k 900 -last_valid_kv_index 0,0 -sliding_window_look_back 400"


def graph(flags):
    return driver.emit(parse_problem(f"{DIMS} {flags}"), "tosa")


@pytest.fixture
def verify(tmp_path, capsys):
    def run(text, *flags):
        Path(tmp_path, "graph.mlir").write_text(text)
        return main([str(tmp_path / "graph.mlir"), "-arch", "gfx942", "-pv", *flags]), *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "flags",
    [
        WINDOW,
        "-t f32 -seq_len_q 5 -seq_len_k 70 -last_valid_kv_index 0 -prefix_offset 0 -return_lse",
        "-t i8 -seq_len_q 5 -seq_len_k 70 -with-attn-bias",
        "-seq_len_q 1 -seq_len_k 70 -last_valid_kv_index 0 -return_lse -split_kv 4",
    ],
)
def test_right_programs_pass(verify, flags):
    status, output, errors = verify(graph(flags))
    assert (status, output) == (0, "[1 1 1]\n" * (1 + ("-return_lse" in flags))), errors


def test_p_lies_inside_the_cache_unless_given(verify):
    def lasts(*flags):
        status, output, errors = verify(graph(WINDOW), "-pi", *flags)
        assert status == 0, errors
        return [int(last) for last in output.splitlines()[-2].strip("[]").split(",")]

    assert all(400 < last < 899 for last in lasts())
    assert lasts("-last_valid_kv_index", "-1,5") == [-1, 5]
    assert "(expected 2, got 3)" in verify(graph(WINDOW), "-last_valid_kv_index=1,2,3")[2]


def test_an_empty_row_is_zero_in_the_reference(verify):
    text = graph("-seq_len_q 1 -seq_len_k 8 -head_dim_v 2 -last_valid_kv_index 0 -return_lse")
    status, output, _ = verify(text, "-last_valid_kv_index=-1", "-pvr")
    assert status == 0
    assert [line for line in output.splitlines() if line.startswith("[")][2:] == ["[0,  0]", "[-inf]"]


def test_ops_on_the_host_are_checked_too(verify):
    text, kind = graph("-seq_len_q 4 -seq_len_k 40"), "tensor<1x4x32xf16>"
    head, _, tail = text.partition("return ")
    result, _, tail = tail.partition(" ")
    status, output, errors = verify(f"{head}%y = tosa.tanh {result} : ({kind}) -> {kind}\nreturn %y {tail}")
    assert (status, output) == (0, "[1 1 1]\n"), errors


@pytest.mark.parametrize("look_back", [399, 401])
def test_one_wrong_key_fails(verify, monkeypatch, look_back):
    wrong = rockgen.compile(graph(f"{WINDOW} -sliding_window_look_back {look_back}"), arch="gfx942")
    monkeypatch.setattr(driver, "compile", lambda *_, **__: wrong)
    status, output, errors = verify(graph(WINDOW))
    assert status == 1
    assert "0" in output
    assert "mismatch: result 0" in errors


def test_each_function_is_checked_unless_one_is_named(verify):
    body = graph("-seq_len_q 4 -seq_len_k 40").strip().removeprefix("module {").removesuffix("}")
    text = body + body.replace("@rock_attention", "@second")
    assert verify(text)[:2] == (0, "@rock_attention:\n[1 1 1]\n@second:\n[1 1 1]\n")
    assert verify(text, "-fut", "second")[:2] == (0, "[1 1 1]\n")


def test_a_graph_too_large_for_the_reference_is_refused(verify):
    assert "too large to check" in verify(graph("-seq_len_q 16384 -seq_len_k 16384"))[2]


def test_rock_ir_has_no_reference(verify):
    assert "the reference is computed from TOSA" in verify(driver.emit(graph(WINDOW), "rock"))[2]


def test_p_needs_an_argument_to_go_to(verify):
    assert "no argument of the function" in verify(graph("-seq_len_q 4 -seq_len_k 40"), "-last_valid_kv_index=1")[2]
