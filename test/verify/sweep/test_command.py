"""rockgen-sweep, with real workers. Faults are planted in them through sitecustomize."""

import os
import re
import shlex
import signal
import subprocess
import sys
from functools import partial

import pytest

from rockgen.tools import rockgen_main
from rockgen.tools.sweep_main import main

COMMAND = [sys.executable, "-m", "rockgen.tools.sweep_main", "--jobs", "1"]
# Drawing is not under test here, and small samples are quick.
SMALL_SAMPLES = """
from rockgen import Problem
from rockgen.verify.sweep import sample_checks
from rockgen.verify.sweep.drawing import Sample

def draw(seed, number, targets, backward):
    sizes = {"seq_len_q": 1, "seq_len_k": 1, "head_dim_qk": 32, "head_dim_v": 32}
    problem = Problem(**sizes, trans_o=True)
    return Sample(targets[0].name, problem, data={"rand": number}, wishes={"waves": 3, "blockN": 64})

sample_checks.draw = draw
"""


@pytest.fixture
def planted(tmp_path):
    def environment(code):
        (tmp_path / "sitecustomize.py").write_text(SMALL_SAMPLES + code)
        return {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path[1:]])}

    return environment


def sweep(environment, *words):
    return subprocess.run([*COMMAND, *words], env=environment, capture_output=True, text=True)


def test_samples_pass_and_their_commands_run(capsys):
    assert main(["--seed", "3", "--range", "5:7", "--arch", "gfx90a,gfx942", "--jobs", "1", "--verbose"]) == 0
    *samples, summary = capsys.readouterr().out.splitlines()
    assert [line.partition(":")[0] for line in samples] == ["sample 5", "sample 6"]
    assert re.fullmatch(r"2 passed \(gfx90a 1, gfx942 1\), 0 failed, \d+ s", summary)
    assert rockgen_main.main([*shlex.split(samples[0])[3:-1], "--emit=program", "-o", os.devnull]) == 0


def test_a_kernel_with_no_waits_is_caught_and_shrunk(planted):
    code = """
import re, rockgen.emulator
decode = rockgen.emulator.decode
rockgen.emulator.decode = lambda text, name: decode(re.sub(r"s_waitcnt vmcnt.*", "s_nop 0", text), name)
"""
    run = sweep(planted(code), "--samples", "1", "--verbose")
    heading, drawn, smallest, summary = run.stdout.splitlines()
    assert run.returncode == 1 and heading.startswith("sample 0 FAILED (sanitizer)") and "1 failed" in summary
    assert drawn.endswith("-transO -perf_config blockN=64 -rand 0 -pv")
    assert smallest == "  rockgen -arch gfx908 -seq_len_q 1 -seq_len_k 1 -head_dim_qk 32 -head_dim_v 32 -pv"


def test_a_crash_and_a_hang_are_failures_and_an_interrupt_says_how_to_resume(planted):
    code = """
import os, signal, time
def check(sample, place):
    if sample.data["rand"] == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0 if sample.data["rand"] == 2 else 1000)
sample_checks.check = check
sample_checks._granted = lambda sample: {}
"""
    words = [*COMMAND, "--samples", "9", "--timeout", "3", "--no-shrink", "--verbose"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell's background job ignores SIGINT, and so would its children.
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(words, env=planted(code), preexec_fn=listen, **pipes) as run:
        lines = [run.stdout.readline() for _ in range(5)]
        run.send_signal(signal.SIGINT)
        _, errors = run.communicate()
    assert "0 FAILED (crash)" in lines[0] and "1 FAILED (timeout)" in lines[2] and lines[4].startswith("sample 2")
    assert run.returncode == 130 and re.search(r"--range [23]:9\n$", errors) and "Traceback" not in errors


def test_a_machine_with_no_compiler_gets_the_samples_that_were_compiled_ahead(planted, empty_cache):
    ahead = sweep(planted(""), "--samples", "1", "--arch", "gfx950", "--compile-ahead", "--verbose")
    run = sweep(planted("import sys; sys.modules['torch_mlir'] = None"), "--samples", "2", "--arch=gfx950", "--verbose")
    assert ahead.returncode == 0 and "1 compiled" in ahead.stdout and "blockN=64" in ahead.stdout
    assert run.stdout.splitlines()[0] == ahead.stdout.splitlines()[0] and "1 passed" in run.stdout
    assert run.returncode == 1 and "not in the cache" in run.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--range 5:5", "FIRST below END"),
        ("--samples 4 --range 2:9", "past the 4 of -samples"),
        ("--arch gfx942,gfx9", "unknown arch 'gfx9'"),
        ("--arch sm_90a", "add -gpu, or -compile-ahead"),
        ("--compile-ahead", "needs -arch"),
        ("60", "neither a flag"),
    ],
)
def test_refusals(words, message, capsys):
    assert main(words.split()) == 1
    assert message in capsys.readouterr().err
