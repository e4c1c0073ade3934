"""Past a limit comes a refusal that says what to do, and under an 8 GB cap that comes before any large allocation."""

import os
import subprocess
import sys

import rockgen
from rockgen import cache
from rockgen.tools.rockgen_main import main
from support.processes import run_python

MILLION = "-causal -seq_len_q 1048576 -seq_len_k 1048576 -head_dim_qk 128 -head_dim_v 128 -arch gfx942"
CAPPED = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (8 * 10**9, 8 * 10**9))
"""


def test_under_a_cap_a_million_tokens_compile_and_what_cannot_run_is_refused(tmp_path):
    outer = """func.func @f(%a: tensor<60000x1xf32>, %b: tensor<1x60000xf32>) -> tensor<60000x1xf32> {
      %0 = tosa.maximum %a, %b : (tensor<60000x1xf32>, tensor<1x60000xf32>) -> tensor<60000x60000xf32>
      %1 = tosa.reduce_max %0 {axis = 1 : i32} : (tensor<60000x60000xf32>) -> tensor<60000x1xf32>
      return %1 : tensor<60000x1xf32> }"""
    code = f"""
import numpy as np, pytest, rockgen
from rockgen.frontends.flags import parse_problem
from rockgen.tools.rockgen_main import main

assert main([*{MILLION.split()}, "-o", {str(tmp_path / "a.hsaco")!r}]) == 0
assert main([*{MILLION.split()}, "-g", "4096", "-pv"]) == 1
q = np.zeros((1, 1, 2**20, 128), np.float16)
with pytest.raises(rockgen.RockgenError, match="too large for the emulator: about 1.4e.14 .* run it on a GPU"):
    rockgen.compile(parse_problem({MILLION.partition(" -arch")[0]!r}), arch="gfx942")(*[q.ravel()] * 3)
with pytest.raises(rockgen.RockgenError, match="too large for the emulator: about 1.4e.14"):
    rockgen.attention(q, q, q, causal=True, arch="gfx942")
for columns, dtype, message in (
    ("60000", "f64", "need 26.8 GiB"),
    ("600000", "f64", "too large for an op outside the kernels"),
    ("60000", "f32", "too large for the emulator: fused kernels over 3,600,000,000 elements"),
):
    with pytest.raises(rockgen.RockgenError, match=message):
        graph = {outer!r}.replace("x60000x", f"x{{columns}}x").replace("f32", dtype)
        rockgen.compile(graph, arch="gfx942")(*(np.zeros(int(n), f"float{{dtype[1:]}}") for n in (60000, columns)))
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    assert int(run_python(CAPPED + code)) < 2**20  # In KiB.
    assert (tmp_path / "a.hsaco").stat().st_size < 2**17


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
