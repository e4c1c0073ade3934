"""Groups of 2, 3 and 4 ranks, with gloo on loopback. One set of processes runs all the cases."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import rank_cases


def run(*arguments):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_every_case_gives_one_processs_result(tmp_path, full):
    passed = run(rank_cases.__file__, tmp_path / "store", *["--full"] * full).splitlines()
    for case, sizes in rank_cases.CASES.items():
        assert all(f"{case.__name__} {size}" in passed for size in (rank_cases.SIZES if full else sizes))


@pytest.mark.full
def test_the_example():
    assert run(Path(__file__).parents[2] / "examples" / "many_ranks.py").count("match one process") == 2
