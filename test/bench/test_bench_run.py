"""The benchmark's timed part."""

import json

import pytest

from rockgen.bench.shapes import RAGGED, Shape
from rockgen.bench.suites import SUITES
from rockgen.bench.trials import Trial
from rockgen.tools.bench_main import main
from support import gpu


@pytest.mark.gpu
def test_outputs_are_checked_before_they_are_timed(monkeypatch):
    shape = Shape.of("small", (4, 8, 2, 1, 1024, 64), f"{RAGGED} -sliding_window_look_back 300")
    Trial(shape).compile(gpu.ARCH)
    gpu.cuda_torch()
    from rockgen.bench import peers
    from rockgen.bench.runner import Runner

    monkeypatch.setitem(peers.SET_UPS, "flex", lambda case: (lambda: case.q * 1, None))
    bench = Runner(gpu.ARCH, repeats=3)
    ours, flash, wrong, unfit = bench.run([Trial(shape, name) for name in ("rockgen", "flash2", "flex", "matmuls")])
    assert (ours.failure, flash.failure) == (None, None) and ours.microseconds > 0 and flash.microseconds > 0
    assert wrong.microseconds is None and wrong.failure.startswith("wrong output")
    assert bench.results.rows[0].measurements == [ours, flash, wrong, unfit] and "has no call" in unfit.failure


@pytest.mark.gpu
def test_the_command_writes_what_show_reads(tmp_path, capfd, monkeypatch):
    shape = Shape.of("small", (4, 8, 2, 1, 1024, 64), f"{RAGGED} -sliding_window_look_back 300")
    Trial(shape).compile(gpu.ARCH)
    gpu.cuda_torch()
    monkeypatch.setitem(SUITES, "kernels", lambda: [shape])
    monkeypatch.chdir(tmp_path)
    flags = f"--arch {gpu.ARCH} --peers flash2 --repeats 3 --json - --csv a.csv --chart a.svg"
    assert main(flags.split()) == 0
    text = capfd.readouterr().out
    assert [row["shape"] for row in json.loads(text)["rows"]] == ["small"]
    (tmp_path / "a.json").write_text(text)
    assert main(["--show", "a.json", "--csv", "b.csv", "--chart", "b.svg"]) == 0
    for suffix in ("csv", "svg"):
        assert (tmp_path / f"a.{suffix}").read_text() == (tmp_path / f"b.{suffix}").read_text()
