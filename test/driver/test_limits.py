"""Past a limit comes a refusal that says what to do, and under an 8 GB cap that comes before any large allocation."""

import io
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rockgen
from rockgen import cache, driver, files
from rockgen.dialect import parsing
from rockgen.frontends.flags import parse_problem
from rockgen.tools import opt_main
from rockgen.tools.rockgen_main import main
from support.processes import run_python

DEEP = 50_000
MILLION = "-causal -seq_len_q 1048576 -seq_len_k 1048576 -head_dim_qk 128 -head_dim_v 128 -arch gfx942"
SMALL = parse_problem("-seq_len_q 4 -seq_len_k 8 -head_dim_qk 16 -head_dim_v 16 -last_valid_kv_index 3")
CAPPED = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (8 * 10**9, 8 * 10**9))
"""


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


def test_under_a_cap_a_million_tokens_compile_and_what_cannot_run_is_refused(tmp_path):
    outer = """func.func @f(%a: tensor<60000x1xf32>, %b: tensor<1x60000xf32>) -> tensor<60000x1xf32> {
      %0 = tosa.add %a, %b : (tensor<60000x1xf32>, tensor<1x60000xf32>) -> tensor<60000x60000xf32>
      %1 = tosa.reduce_max %0 {axis = 1 : i32} : (tensor<60000x60000xf32>) -> tensor<60000x1xf32>
      return %1 : tensor<60000x1xf32> }"""
    code = f"""
import numpy as np, pytest, rockgen
from rockgen.frontends.flags import parse_problem
from rockgen.tools.rockgen_main import main

assert main([*{MILLION.split()}, "-o", {str(tmp_path / "a.hsaco")!r}]) == 0
assert main([*{MILLION.split()}, "-g", "4096", "-pv"]) == 1
q = np.zeros((1, 1, 2**20, 128), np.float16)
with pytest.raises(rockgen.RockgenError, match="too large for the emulator: about 2.8e.14 .* run it on a GPU"):
    rockgen.compile(parse_problem({MILLION.partition(" -arch")[0]!r}), arch="gfx942")(*[q.ravel()] * 3)
with pytest.raises(rockgen.RockgenError, match="too large for the emulator: about 2.8e.14"):
    rockgen.attention(q, q, q, causal=True, arch="gfx942")
for columns, message in (("60000", "need 13.4 GiB"), ("600000", "too large for an op outside the kernels")):
    with pytest.raises(rockgen.RockgenError, match=message):
        graph = {outer!r}.replace("x60000x", f"x{{columns}}x")
        rockgen.compile(graph, arch="gfx942")(np.zeros(60000, np.float32), np.zeros(int(columns), np.float32))
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    assert int(run_python(CAPPED + code)) < 2**20  # In KiB.
    assert (tmp_path / "a.hsaco").stat().st_size < 2**17


def test_the_emulators_limit_counts_only_the_keys_that_a_call_sees():
    q = np.zeros((1, 1, 1024, 32), np.float16)
    k = np.broadcast_to(np.ones(32, np.float16), (1, 1, 2**24, 32))
    for last in (15, [15]):
        assert (rockgen.attention(q, k, k, last_valid_kv_index=last, arch="gfx942") == 1).all()
    with pytest.raises(rockgen.RockgenError, match="too large for the emulator"):
        rockgen.attention(q, k, k, last_valid_kv_index=[2**24 - 1], arch="gfx942")


def test_a_compile_that_is_killed_as_it_writes_loses_nothing(empty_cache, tmp_path):
    """Killed with half of a file written: first the cache's entry, then the output."""
    words = ["-p", "-seq_len_q", "1", "-seq_len_k", "1", "-arch", "gfx942", "--emit=program", "-o", f"{tmp_path}/out"]
    code = """
import os, signal, sys
from rockgen.tools.rockgen_main import main
os.fsync = lambda file: (os.ftruncate(file, 1000), os.kill(os.getpid(), signal.SIGKILL))
main(sys.argv[1:])
"""
    (tmp_path / "out").write_text("the last good output")
    assert subprocess.run([sys.executable, "-c", code, *words]).returncode == -9
    assert [path.suffix for path in empty_cache.iterdir()] == [".tmp"]
    assert main([*words[:-1], os.devnull]) == 0
    assert subprocess.run([sys.executable, "-c", code, *words]).returncode == -9
    assert (tmp_path / "out").read_text() == "the last good output"

    (abandoned,), (entry,) = empty_cache.glob(".*.tmp"), empty_cache.glob("*.rockgen")
    cache.trim(cache.MAX_BYTES)
    assert abandoned.exists()
    os.utime(abandoned, (0, 0))
    cache.trim(cache.MAX_BYTES)
    assert list(empty_cache.iterdir()) == [entry] and rockgen.load(entry).arch == "gfx942"
