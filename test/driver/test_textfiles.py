import pytest

from rockgen import RockgenError
from rockgen.textfiles import BYTECODE_MAGIC, read_ir, read_text

TEXT = "// größe\n\nmodule {}\n"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_files_read_alike(tmp_path, encoding, mark, ending):
    path = tmp_path / "a graph.mlir"
    path.write_bytes((mark + TEXT.replace("\n", ending)).encode(encoding))
    assert read_text(path) == read_ir(path) == TEXT


def test_bytecode_stays_bytes(tmp_path):
    (tmp_path / "a").write_bytes(BYTECODE_MAGIC + b"\r\n\0")
    assert read_ir(tmp_path / "a") == BYTECODE_MAGIC + b"\r\n\0"


@pytest.mark.parametrize("content", [b"one\r\ntw\xff", b"one\ntw\0o", "one\ntwo".encode("utf-16")[:-1]])
def test_other_bytes_are_refused_with_name_and_line(tmp_path, content):
    (tmp_path / "list.txt").write_bytes(content)
    with pytest.raises(RockgenError, match=r"list\.txt:2: this is not UTF-8 or UTF-16 text"):
        read_text(tmp_path / "list.txt")


def test_unreadable_paths_are_named(tmp_path):
    with pytest.raises(RockgenError, match=r"cannot read .*missing: No such file"):
        read_text(tmp_path / "missing")
    with pytest.raises(RockgenError, match="Is a directory"):
        read_text(tmp_path)
