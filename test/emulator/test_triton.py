"""Kernels from a compiler that we did not write give NumPy's result."""

import ml_dtypes
import numpy as np
import pytest

from rockgen.bench import triton_kernels
from support.triton_runs import DTYPES, compiled, launch, run_attention

pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")

ARCHS = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]
SMALL = {"matrix_instr_nonkdim": 16}
MATMULS = [
    *[(arch, dtype, {}) for arch in ARCHS for dtype in ("f16", "bf16", "i8", "f32")],
    *[(arch, dtype, SMALL) for arch in ARCHS[:3] for dtype in ("f16", "bf16", "i8", "f32")],
    *[(arch, "f16", {"buffer_loads": False}) for arch in ARCHS],
    *[(arch, "f16", {}) for arch in ("gfx1101", "gfx1151", "gfx1200")],
    ("gfx942", "e4m3fnuz", {}),
    ("gfx942", "e5m2fnuz", SMALL),
    ("gfx950", "e4m3", {}),
    ("gfx950", "e5m2", SMALL),
    ("gfx950", "e4m3", {"tile": (64, 64, 64)}),
    ("gfx1201", "e4m3", {}),
    *[("gfx908", dtype, {}) for dtype in ("f16", "bf16")],
    *[("gfx1250", dtype, {}) for dtype in ("bf16", "i8", "f32")],
    *[("gfx1030", dtype, {"tile": (64, 64, 8)}) for dtype in ("f16", "i8")],
    *[
        pytest.param(*case, marks=pytest.mark.full)
        for case in (
            *[("gfx908", dtype, options) for dtype in ("i8", "f32") for options in ({}, SMALL)],
            *[("gfx908", dtype, SMALL) for dtype in ("f16", "bf16")],
            *[("gfx1250", dtype, {}) for dtype in ("f16", "e4m3", "e5m2")],
            *[(arch, "f16", {}) for arch in ("gfx1102", "gfx1103", "gfx1150")],
            ("gfx1030", "f32", {"buffer_loads": False}),
        )
    ],
]


@pytest.mark.parametrize(("arch", "dtype", "options"), MATMULS, ids=str)
def test_matmul_of_small_integers_is_exact(arch, dtype, options):
    m, n, k = 70, 80, 112
    random = np.random.default_rng(1)
    limit = 128 if dtype == "i8" else 8
    a, b = (random.integers(-limit, limit, shape) for shape in ((m, k), (k, n)))
    c = np.full((m, n), 12345, np.int32 if dtype == "i8" else np.float32)
    kernel = compiled(triton_kernels.matmul, arch, dtype, m, n, k, **options)
    counters = launch(kernel, {"a": a.astype(DTYPES[dtype]), "b": b.astype(DTYPES[dtype])}, {"c": c})
    np.testing.assert_array_equal(c, a @ b)
    assert counters.workgroups == counters.busy_workgroups == 4
    assert counters.bytes_written == c.nbytes
    is_vector_code = arch == "gfx1030" or (dtype == "f32" and arch in ARCHS[3:])
    padding = 2 if arch == "gfx1250" and dtype in ("i8", "e4m3", "e5m2") else 1  # Of a tile's depth, from 32 to 64.
    assert counters.matrix_flops == (0 if is_vector_code else 2 * 128**3 * padding)


ATTENTIONS = [
    *[(arch, "f16", {"warps": 2, "stages": 2}) for arch in ARCHS],
    *[(arch, "bf16", {"causal": True}) for arch in ARCHS],
    ("gfx942", "f32", {"causal": True}),
    ("gfx908", "f16", {"warps": 2, "stages": 2}),
    ("gfx1030", "f16", {"causal": True, "head_dim": 16, "tile": (32, 16)}),
    ("gfx1250", "f16", {"warps": 2, "stages": 2}),
    *[
        pytest.param(arch, "bf16", {"causal": True}, marks=pytest.mark.full)
        for arch in ("gfx908", "gfx1102", "gfx1250")
    ],
    ("gfx942", "f16", {"buffer_loads": False, **SMALL}),
    ("gfx950", "bf16", {"causal": True, "stages": 3, **SMALL}),
]


@pytest.mark.parametrize(("arch", "dtype", "options"), ATTENTIONS, ids=str)
def test_flash_attention(arch, dtype, options):
    result, exact, _ = run_attention(arch, dtype, **options)
    # The probabilities and the result are each rounded once; f32 also shows the rounding of its sums.
    epsilon = float(ml_dtypes.finfo(DTYPES[dtype]).eps) * (16 if dtype == "f32" else 1)
    np.testing.assert_allclose(result, exact, rtol=epsilon, atol=epsilon)
