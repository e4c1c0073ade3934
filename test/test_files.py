import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import rockgen
from rockgen import RockgenError
from rockgen.files import BYTECODE_MAGIC, read_ir, read_text, write_atomically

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


def test_what_windows_saves_as_ansi_is_read(tmp_path):
    (tmp_path / "a").write_bytes(TEXT.encode("cp1252"))
    assert read_text(tmp_path / "a") == TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_text_that_is_no_prose_is_read(tmp_path, encoding):
    text = "// é, coding: utf_16\n" + '%0 = "a.b"(%1, %2) <{[[[-1]]]}> : (!t<?x?>) -> ()\n' * 200
    (tmp_path / "a").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a") == text


@pytest.mark.parametrize("content", [bytes(range(256)) * 4, bytes(64), TEXT.encode("utf-16")[:-1]])
def test_other_bytes_are_refused_by_name(tmp_path, content):
    (tmp_path / "list.txt").write_bytes(content)
    with pytest.raises(RockgenError, match=r"list\.txt is not UTF-8 or UTF-16 text"):
        read_text(tmp_path / "list.txt")


def test_unreadable_paths_are_named(tmp_path):
    with pytest.raises(RockgenError, match=r"cannot read .*missing: No such file"):
        read_text(tmp_path / "missing")
    with pytest.raises(RockgenError, match="Is a directory"):
        read_text(tmp_path)


def test_readers_never_see_half_a_file(tmp_path):
    def write_and_read(number):
        write_atomically(tmp_path / "file", bytes([number]) * 100_000)
        data = (tmp_path / "file").read_bytes()
        return len(data), len(set(data))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(24))) == {(100_000, 1)}
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_failed_write_loses_nothing(tmp_path, monkeypatch):
    def no_space(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "file").write_text("old")
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(rockgen.RockgenError, match=r"cannot write .*file: No space"):
        write_atomically(tmp_path / "file", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_links_modes_and_devices_stay(tmp_path):
    (tmp_path / "file").touch(mode=0o600)
    (tmp_path / "link").symlink_to("file")
    write_atomically(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "file").read_text() == "new"
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit((tmp_path / "pipe").read_text)
        write_atomically(tmp_path / "pipe", "through")
        assert received.result() == "through" and (tmp_path / "pipe").is_fifo()
