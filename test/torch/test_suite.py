"""The benchmark's nine modules, at small sizes."""

from dataclasses import replace

import pytest
import torch

import rockgen.torch
from rockgen.bench import torch_modules
from rockgen.bench.torch_modules import SUITE
from rockgen.tools.bench_main import main
from support.compiling import with_full

SMALL = {
    "block-sparse": ((1, 1, 1, 256, 256, 32), "block-sparse"),
    "flash-tiled": ((1, 2, 2, 32, 32, 32), "multi-head"),
    "grouped-query": ((2, 4, 2, 24, 24, 32), "grouped-query"),
    "multi-head": ((2, 3, 3, 24, 24, 32), "multi-head"),
    "latent": ((2, 4, 1, 1, 40, 72), "latent"),
    "multi-query": ((2, 4, 1, 1, 40, 32), "multi-query"),
    "paged": ((2, 4, 2, 1, 64, 32), "paged"),
    "sdpa": ((2, 3, 3, 24, 24, 32), "multi-head"),
    "linear": ((2, 3, 3, 24, 24, 32), "linear"),
}


@pytest.mark.parametrize("name", [name if name in ("flash-tiled", "paged") else with_full(name)[0] for name in SUITE])
def test_each_module_is_taken_whole(name, calls):
    entry = replace(SUITE[name], shape=SMALL[name][0])
    inputs = entry.inputs("cpu")
    found = torch_modules.contender(entry, "rockgen", inputs)(*inputs)[-1]
    torch.testing.assert_close(found.float(), entry.reference(inputs, -1), atol=0.02, rtol=0.02)
    assert rockgen.torch.explain(entry.module("cpu", ours=True), *inputs)[0].variant == SMALL[name][1]
    assert calls[-1].q.dtype == torch.bfloat16


def test_the_table_shows_losses_and_failures():
    rows = [
        {"name": "a", "shape": [1], "microseconds": {"eager": 80, "inductor": 5, "rockgen": 10}, "failures": {}},
        {
            "name": "b",
            "shape": [2],
            "microseconds": {"eager": 20, "rockgen": 10},
            "failures": {"inductor": "no memory"},
        },
    ]
    lines = [[cell.strip() for cell in line.split("|")] for line in torch_modules.describe(rows).splitlines()]
    assert lines[2][-3:-1] == ["8.00x", "0.50x"] and lines[4][-3:-1] == ["4.00x", "0.50x"]
    assert lines[-1] == ["- b, inductor: no memory"]


def test_the_command_fills_the_cache_with_no_gpu(empty_cache, capsys):
    assert main(["--modules", "multi-query", "--compile-only"]) == 0
    assert len(list(empty_cache.iterdir())) == 2, "a match and a program"
    assert main(["--modules", "nothing"]) == 1 and "no module matches" in capsys.readouterr().err
