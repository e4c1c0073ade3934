"""A graph reads alike however it was saved, and a broken one is refused with its name."""

import io

import pytest
from torch_mlir import ir

import rockgen
from rockgen import dialect, driver
from rockgen.frontends.flags import parse_problem
from rockgen.tools.rockgen_main import main

PROBLEM = parse_problem("-seq_len_q 4 -seq_len_k 8 -head_dim_qk 16 -head_dim_v 16 -last_valid_kv_index 3")


@pytest.fixture(scope="module")
def graph():
    return driver.emit(PROBLEM, "tosa")


def as_bytecode(text):
    stream = io.BytesIO()
    with dialect.create_context():
        ir.Module.parse(text).operation.write_bytecode(stream)
    return stream.getvalue()


@pytest.fixture
def command(tmp_path, capsys):
    def run(data, *words):
        (path := tmp_path / "my gräph (1).mlir").write_bytes(data)
        status = main([str(path), "-arch", "gfx942", *words])
        printed = capsys.readouterr()
        return status, printed.err.replace(f"{tmp_path}/", "") if status else printed.out

    return run


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r").encode("utf-16-be"),
        lambda text: ("\n\n// é\n" + text.replace("\n", " \t\n\n").rstrip()).encode(),
        as_bytecode,
    ],
    ids=["BOM", "UTF-16 CRLF", "UTF-16 CR", "blank lines", "bytecode"],
)
def test_the_same_graph(graph, command, save):
    assert command(save(graph)) == (0, driver.emit(graph, "rock").rstrip("\n") + "\n")


def test_a_file_cut_anywhere_names_its_last_line(graph, command):
    for length in range(1, len(graph.rstrip()), 97):
        status, message = command(graph[:length].encode())
        assert status == 1 and f"my gräph (1).mlir:{graph[:length].rstrip().count(chr(10)) + 1}:" in message


def test_bytecode_cut_short(graph, command):
    status, message = command(as_bytecode(graph)[:-100])
    assert status == 1 and "my gräph (1).mlir: this bytecode cannot be read" in message


def test_bytecode_that_crashes_mlir(command):
    """A zero here makes a count huge, and the reader trusts it."""
    data = as_bytecode("func.func @f(%a: i1) -> i1 { return %a : i1 }")
    status, message = command(data[:21] + b"\0" + data[22:])
    assert status == 1 and "it crashes MLIR's reader" in message


def test_bytecode_has_the_limits_of_text(command):
    status, message = command(as_bytecode("module {" * 300 + "}" * 300))
    assert status == 1 and "nested over 256 deep" in message


def test_a_name_that_is_not_utf8(graph):
    with pytest.raises(rockgen.RockgenError, match="is not UTF-8"):
        rockgen.compile(graph.replace("@rock_attention", r'@"a\FF"'), arch="gfx942")


def test_an_unranked_tensor_is_refused_by_name(graph, command):
    status, message = command(graph.replace("tensor<1x4x16xf16>", "tensor<*xf16>").encode(), "--emit=asm")
    assert status == 1 and "argument 0 of @rock_attention has the dynamic shape tensor<*xf16>" in message
