"""What MLIR's parser would not survive is refused first."""

import io
import re
from pathlib import Path

import pytest

import rockgen
from rockgen import driver, files
from rockgen.dialect import parsing
from rockgen.frontends.flags import parse_problem
from rockgen.tools import opt_main

DEEP = 50_000
SMALL = parse_problem("-seq_len_q 4 -seq_len_k 8 -head_dim_qk 16 -head_dim_v 16 -last_valid_kv_index 3")


def attribute(value):
    return f"\nmodule attributes {{a.b = {value}}} {{}}"


def aliases(count, body):
    return "#a0 = [1]\n" + "".join(f"#a{n + 1} = {body.format(n)}\n" for n in range(count)) + attribute(f"#a{count}")


TOO_DEEP = {
    "arrays": (attribute("[" * DEEP + "]" * DEEP), "2: brackets are nested"),
    "types": (attribute("tuple<" * DEEP + "i1" + ">" * DEEP), "2: brackets are nested"),
    "arrows": (attribute("(() -> " * DEEP + "i1" + ")" * DEEP), "2: brackets are nested"),
    "regions": ("module { // }\n" * DEEP + "}" * DEEP, "257: brackets are nested"),
    "signs": (attribute(f"affine_map<(d0) -> ({'- ' * DEEP}d0)>"), "2: this affine expression"),
    "sums": (attribute(f"affine_map<(d0) -> ({'d0 mod 3 + ' * DEEP}d0)>"), "2: this affine expression"),
    "alias chain": (aliases(2000, "[#a{0}]"), "1025: #a1024 nests"),
    "alias doubling": (aliases(60, "[#a{0}, #a{0}]"), r"\d+: #a\d+ nests"),
}


@pytest.mark.parametrize("kind", TOO_DEEP)
def test_nesting_that_would_crash_or_hang_mlir(kind, tmp_path, capsys):
    text, message = TOO_DEEP[kind]
    (path := tmp_path / "deep.mlir").write_text(text)
    with pytest.raises(rockgen.RockgenError, match=f"deep.mlir:{message}"):
        rockgen.compile(path, arch="gfx942")
    assert opt_main.main([str(path)]) == 1 and re.search(f"deep.mlir:{message}", capsys.readouterr().err)


def test_nesting_within_the_limit_and_brackets_in_strings_are_taken():
    graph, depth = driver.emit(SMALL, "tosa"), parsing.MAX_DEPTH - 1
    marked = f'module attributes {{a.b = {"[" * depth + "]" * depth}, a.c = "\\"{"(" * DEEP}"}} {{ // {"{" * DEEP}'
    assert "rock.attention" in driver.emit(graph.replace("module {", marked), "rock")


def test_too_many_ops_and_too_many_bytes(monkeypatch, tmp_path):
    monkeypatch.setattr(parsing, "MAX_OPS", 10)
    with pytest.raises(rockgen.RockgenError, match="<input>:13: the graph has over 10 ops; compile it in parts"):
        driver.emit(driver.emit(SMALL, "tosa"), "rock")
    with (tmp_path / "sparse.mlir").open("wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    with pytest.raises(rockgen.RockgenError, match=r"sparse\.mlir is larger than 2 GiB"):
        rockgen.compile(tmp_path / "sparse.mlir")
    monkeypatch.setattr(files, "MAX_BYTES", 2**22)
    with pytest.raises(rockgen.RockgenError, match="zero is larger than"):
        rockgen.compile(Path("/dev/zero"))
    assert files.read_stream(io.BytesIO(b"x" * 2**22), "a pipe") == b"x" * 2**22
