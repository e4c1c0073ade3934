"""The benchmark of Llama's projections."""

import numpy as np
import pytest

import rockgen
from rockgen.core.dtypes import BF16

projections = pytest.importorskip("rockgen.bench.projections")


def test_its_graph_is_one_linear_layer():
    program = rockgen.compile(projections.linear_graph(3, 16, 32), arch="gfx942")
    random, dtype = np.random.default_rng(0), BF16.numpy
    x, w = (random.integers(-2, 3, (1, lines, 32)) for lines in (3, 16))
    np.testing.assert_array_equal(program(x.astype(dtype), w.astype(dtype)).astype(int), x @ w.swapaxes(1, 2))


def test_its_table_has_ratios_and_failures():
    rows = [
        {"name": "q-1", "shape": (1, 2, 3), "microseconds": {"rockgen": 10, "torch.matmul": 12}, "failures": {}},
        {"name": "q-16", "shape": (16, 2, 3), "microseconds": {"torch.matmul": 9}, "failures": {"rockgen": "wrong"}},
    ]
    table = projections.describe(rows)
    assert "1.20x" in table and table.endswith("- q-16, rockgen: wrong")
