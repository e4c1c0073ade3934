"""The disk cache, and writing files whole."""

import ast
import importlib
import os
import shutil
from pathlib import Path

import pytest

import rockgen
from rockgen import cache
from rockgen.driver import pipeline
from support import small_kernels
from support.processes import run_python

GRAPH = small_kernels.graph(small_kernels.add("%r", "%a", "%b"))
NO_COMPILER = ["torch_mlir", "flydsl", "torch", "platformdirs", "numpy"]


@pytest.fixture
def compilations(empty_cache, monkeypatch):
    """Counts the misses, which all give the same plan."""
    plan, seen = rockgen.compile(GRAPH, arch="gfx942").plan, []
    shutil.rmtree(empty_cache)
    monkeypatch.setattr(pipeline, "compile_plan", lambda source, options: seen.append(options) or plan)
    return seen


def test_what_is_and_is_not_in_the_key(compilations, tmp_path):
    def problem(**fields):
        return rockgen.Problem(seq_len_q=1, seq_len_k=8, head_dim_qk=8, head_dim_v=8, **fields)

    (tmp_path / "graph.mlir").write_text(GRAPH, encoding="utf-16", newline="\r\n")
    for source, options, is_new in [
        (GRAPH, {}, True),
        (tmp_path / "graph.mlir", {}, False),
        (GRAPH, {"arch": "gfx942:sramecc+:xnack-"}, False),
        (GRAPH + " ", {}, True),
        (GRAPH, {"arch": "gfx90a"}, True),
        (GRAPH, {"function": "main"}, True),
        (GRAPH, {"perf_config": "blockM=32"}, True),
        (GRAPH, {"num_cu": 80}, True),
        (GRAPH, {"num_chiplets": 2}, True),
        (problem(last_valid_kv_index=[1]), {}, True),
        (problem(last_valid_kv_index=[5]), {}, False),
        (problem(last_valid_kv_index=[5], split_kv=1), {}, True),
    ]:
        before = len(compilations)
        rockgen.compile(source, **{"arch": "gfx942"} | options)
        assert len(compilations) - before == is_new, options


def test_a_damaged_entry_is_rebuilt(compilations, empty_cache):
    rockgen.compile(GRAPH)
    (entry,) = empty_cache.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(whole[:-100])
    rockgen.compile(GRAPH)
    assert len(compilations) == 2 and entry.read_bytes() == whole


def test_a_cache_that_cannot_be_written_is_no_error(compilations, empty_cache):
    empty_cache.write_text("a file in its place")
    assert rockgen.compile(GRAPH).kernels


@pytest.mark.parametrize("moved", ["", "~/cache"])
@pytest.mark.parametrize("without", [[], ["platformdirs"]])
def test_a_user_with_no_home_gets_no_cache_and_no_error(tmp_path, monkeypatch, moved, without):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME", "ROCKGEN_TUNING_DB"):
        monkeypatch.delenv(name, raising=False)
    code = """
        import pwd
        pwd.getpwuid = {}.__getitem__
        from rockgen import cache
        from rockgen.driver import lookup
        cache.store_note("a", "text")
        print(cache.fetch("a"), cache.fetch_note("a"), len(lookup.tuned_sizes()))
    """
    root = str(Path(cache.__file__).parents[1])
    assert run_python(code, without=without, ROCKGEN_CACHE_DIR=moved, PYTHONPATH=root) == "None None 0"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("bench", "--compile-only"),
        ("bench", "--compile-only --serving"),
        ("bench", "--compile-only --modules"),
        ("tune", "--compile-only -p -arch sm_90a"),
        ("sweep", "--compile-ahead -arch sm_90a"),
    ],
)
def test_filling_a_cache_that_cannot_be_written_is_an_error(empty_cache, capfd, tool, arguments):
    empty_cache.write_text("a file in its place")
    assert importlib.import_module(f"rockgen.tools.{tool}_main").main(arguments.split()) == 1
    assert f"cannot write {empty_cache}: File exists; ROCKGEN_CACHE_DIR" in capfd.readouterr().err


def test_a_hit_needs_no_compiler_and_a_miss_says_so(empty_cache):
    rockgen.compile(GRAPH, arch="gfx942")
    code = f"""
        import rockgen
        print(rockgen.compile({GRAPH!r}, arch="gfx942").kernels[0].name)
        try:
            rockgen.compile({GRAPH!r}, arch="gfx950")
        except rockgen.RockgenError as error:
            print(error)
    """
    hit, miss = run_python(code, without=NO_COMPILER).splitlines()
    assert hit == "add" and "not in the cache" in miss and "torch-mlir" in miss


def test_the_digest_follows_the_compilers_source_and_not_its_place(tmp_path, monkeypatch):
    package = shutil.copytree(Path(cache.__file__).parent, tmp_path / "rockgen", ignore=shutil.ignore_patterns("*.pyc"))
    digest = cache.compiler_digest.__wrapped__
    original = digest()
    monkeypatch.setattr(cache, "__file__", str(package / "cache.py"))
    (package / "bench" / "shapes.py").write_text("")
    assert digest() == original
    (package / "passes" / "targets" / "chips.py").write_text("")
    assert digest() != original


def test_the_digest_covers_all_that_compiling_imports():
    """A file that moves, or a new one, must not drop out of it unnoticed."""
    package, covered = Path(cache.__file__).parent, set(cache.compiler_files())
    assert {"dialect/ops.py", "passes/targets/chips.py", "runtime/host_function.py"} < covered
    imported = set()
    for node in (node for name in covered for node in ast.walk(ast.parse((package / name).read_text()))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rockgen"):
            for alias in node.names:
                path = Path(*node.module.split(".")[1:])
                files = (f"{module}{end}" for module in (path / alias.name, path) for end in (".py", "/__init__.py"))
                imported.add(next(file for file in files if (package / file).is_file()))
    plumbing = {"cache.py", "errors.py", "files.py", "forking.py", "program/__init__.py", "runtime/device.py"}
    assert imported - covered == plumbing | {"driver/database.py", "driver/lookup.py"}


def test_trim_keeps_what_was_used_last_and_other_files(empty_cache):
    empty_cache.mkdir()
    names = [f"{digit * 64}.rockgen" for digit in "abc"] + ["mine.rockgen"]
    for age, name in enumerate(names):
        (empty_cache / name).write_bytes(b"x" * 10)
        os.utime(empty_cache / name, (1000 - age, 1000 - age))
    cache.trim(25)
    assert sorted(path.name for path in empty_cache.iterdir()) == [*names[:2], names[3]]
