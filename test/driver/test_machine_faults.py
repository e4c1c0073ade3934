"""A full disk, and a fork in the middle of a compilation."""

import subprocess
import sys

import pytest

from support.processes import run_python

SMALL = "-seq_len_q 16 -seq_len_k 32 -head_dim_qk 16 -head_dim_v 16 -split_kv 1"


def on_a_nearly_full_disk(tool, arguments, directory):
    """A probe of a few bytes fits, and nothing useful does."""
    code = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000));"
        f"from rockgen.tools.{tool}_main import main; sys.exit(main({arguments.split()}))"
    )
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=directory)


@pytest.mark.parametrize(
    ("tool", "arguments", "message"),
    [
        ("rockgen", f"{SMALL} -arch gfx942 -o x.hsaco", "cannot write the linker's input"),
        ("rockgen", f"{SMALL} -arch sm_90a --emit=asm -o x.ptx", "cannot write x.ptx"),
        ("tune", f"{SMALL} -arch sm_90a --compile-only -j 1", "ROCKGEN_CACHE_DIR moves it"),
        ("bench", "--compile-only --shapes decode-short*", "ROCKGEN_CACHE_DIR moves it"),
    ],
)
def test_a_full_disk_is_one_line(empty_cache, tmp_path, monkeypatch, tool, arguments, message):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    run = on_a_nearly_full_disk(tool, arguments, tmp_path)
    (line,) = run.stderr.splitlines()
    assert (run.returncode, run.stdout) == (1, "") and message in line and "File too large" in line
    assert not list(tmp_path.glob("x.*"))


@pytest.mark.parametrize(
    "busy",
    [
        "rockgen.compile(problem, arch='gfx942')",
        # The passes take these outside the driver too, in a user's own pipeline.
        "with codegen._flydsl.without_init(), nodes._lock: inside.set(); forked.wait()",
    ],
    ids=["importing", "locks"],
)
def test_a_child_forked_during_a_compilation_can_compile(empty_cache, busy):
    code = f"""
        import os, signal, sys, threading, time
        import rockgen
        from rockgen.frontends.flags import parse_problem

        problem, inside, forked = parse_problem({SMALL!r}), threading.Event(), threading.Event()
        if {"codegen" in busy}:
            from rockgen.passes import codegen
            from rockgen.passes.match import nodes

        def work():
            {busy}

        thread = threading.Thread(target=work)
        thread.start()
        while not inside.is_set() and "rockgen.driver.pipeline" not in sys.modules:
            time.sleep(0.001)
        if (child := os.fork()) == 0:
            signal.alarm(120)
            os._exit(len(rockgen.compile(problem, arch="gfx90a").kernels))
        forked.set()
        thread.join()
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_python(code) == "1"
