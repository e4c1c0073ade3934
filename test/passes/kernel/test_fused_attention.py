"""The work around an attention runs in the attention's kernels, and gives the graph's values."""

import hashlib
import os
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import rockgen
from rockgen import Problem, driver
from support import fused_attentions as graphs
from support import gpu
from support.fused_attentions import FUSED, Layer
from support.tosa_text import Dynamic

# Without --full, only these are run: each takes other code.
IN_DECODE = [graphs.biases, graphs.bias_on_transposed_k, graphs.past_and_new, graphs.int4_cache, graphs.paged_int8]
IN_DECODE += [graphs.gated_by_lse, graphs.finite_fill, graphs.perceptron]
IN_PREFILL = [graphs.rope_on_q, graphs.quantised_output, graphs.causal_sigmoid]
_TOLERANCE = {"f16": 4e-3, "bf16": 3e-2, "f32": 3e-5}


def kept(compute, text, inputs=()):
    """Arrays that take the compiler to make. They stay in the cache, for a machine with a GPU and no compiler."""
    digest = hashlib.sha256(b"".join([text.encode(), *(array.tobytes() for array in inputs)])).hexdigest()
    path = Path(os.environ["ROCKGEN_CACHE_DIR"], f"test-{digest}.npz")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, *compute())
    return list(np.load(path).values())


def oracle(text, inputs):
    return kept(lambda: import_module("rockgen.host").evaluate(text, inputs), text, inputs)


def cases(usual):
    return [pytest.param(graph, marks=[pytest.mark.full] * (graph not in usual)) for graph in FUSED]


def compare(program, layer, results):
    found, wanted = program(*layer.f.inputs), oracle(layer.f.text(*results), layer.f.inputs)
    for result, values in zip(found if isinstance(found, tuple) else [found], wanted, strict=True):
        allowed = _TOLERANCE[layer.dtype] * np.abs(values).max()
        # A value near the middle of two steps may round to either.
        allowed = {"int8": 1, "float8_e4m3fn": allowed + np.abs(values) / 8}.get(result.dtype.name, allowed)
        assert (np.abs(result.astype(np.float64) - values) <= allowed).all()


def check(graph, arch, perf_config=None, **sizes):
    """Returns the names of the kernels, and the attention's report."""
    results = graph(layer := Layer(**sizes))
    program = rockgen.compile(layer.f.text(*results), arch=arch, perf_config=perf_config)
    compare(program, layer, results)
    return [kernel.name for kernel in program.kernels], program.plan.attention_entries[0]


@pytest.mark.parametrize("graph", cases(IN_DECODE))
def test_a_split_decode_takes_no_kernel_more(graph, arch):
    kernels, _ = check(graph, arch, "splits=2", heads=2, kv_heads=1, rows=2, keys=136, dim=32)
    assert kernels == ["main", "main_merge", *["main_hidden"] * (graph is graphs.finite_fill)]


@pytest.mark.parametrize("graph", cases(IN_PREFILL))
def test_a_prefill_with_a_padded_head_dim(graph, arch):
    _, attention = check(graph, arch, heads=1, kv_heads=1, rows=70, keys=88, dim=48, dtype="bf16")
    assert {*FUSED[graph]} - {"keys", "values"} <= {*attention["fused"]}
    assert arch != gpu.ARCH or attention["tiling"].get("warpgroups") or graph is graphs.quantised_q_and_k


@pytest.mark.parametrize("graph", [graphs.everything, graphs.past_and_new])
def test_waves_out_of_phase(graph):
    check(graph, "gfx90a", "pingPong=1,waves=8,blockN=32", batch=1, heads=1, kv_heads=1, rows=70, keys=136, dim=64)


@pytest.mark.full
def test_a_long_latent_head_dim(arch):
    _, attention = check(graphs.latent, arch, batch=1, heads=16, kv_heads=1, keys=100, dim=576)
    assert attention["latent"] and "output" in attention["fused"]
    assert arch != gpu.ARCH or (attention["tiling"]["warpgroups"] and "queries" in attention["fused"])


@pytest.mark.full
def test_head_dims_in_parts(arch):
    check(graphs.everything, arch, "blockD=32,blockDv=32", batch=1, heads=1, kv_heads=1, rows=2, keys=70, dim=80)


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["f16", "f32"])
@pytest.mark.parametrize("graph", [graphs.everything, graphs.causal_sigmoid])
def test_odd_sizes_on_every_chip(graph, dtype, chip):
    check(graph, chip, batch=1, heads=2, kv_heads=1, rows=3, keys=37, dim=10, dtype=dtype)


@pytest.mark.parametrize("graph", [graphs.everything, pytest.param(graphs.two_products, marks=pytest.mark.full)])
def test_one_program_serves_all_lengths_split_or_not(graph, arch):
    def layer(at=None):
        f = Dynamic(at=at)
        return Layer(
            f, batch=f.length("B"), keys=f.length("Sk") + (graph is graphs.everything), heads=2, kv_heads=1, dim=32
        )

    dynamic = layer()
    program = rockgen.compile(dynamic.f.text(*graph(dynamic)), arch=arch)
    assert len(program.kernels) == 2
    for sizes in ({"B": 3, "Sk": 6}, {"B": 1, "Sk": 700}):
        compare(program, static := layer(sizes), graph(static))


_PLUS_COLUMN = """%mapped = "rock.map"(%0) ({
    ^bb0(%b: i32, %h: i32, %i: i32, %d: i32, %x: f16):
      %place = arith.addi %b, %d : i32
      %number = arith.sitofp %place : i32 to f16
      %sum = arith.addf %x, %number : f16
      "rock.yield"(%sum) : (f16) -> ()
    }) {operandSegmentSizes = array<i32: 1>, shape = [1, 2, "rows", 32]}
      : (tensor<1x2x?x32xf16>) -> tensor<1x2x?x32xf16>
    return %mapped"""


def test_a_work_list_applies_the_output_in_its_kernels_and_its_merge(arch):
    starts = np.int32([*range(17), 60])
    sizes = {"g": 17, "num_heads_q": 2, "seq_len_q": 60, "seq_len_k": 700, "head_dim_qk": 32, "head_dim_v": 32}
    problem = Problem(dtype="f16", trans_k=True, cu_seqlens_q=starts.tolist(), **sizes)
    text = kept(lambda: [driver.emit(problem, "rock")], repr(problem))[0].item()
    program = rockgen.compile(text.replace("return %0", _PLUS_COLUMN), arch=arch)
    names = [kernel.name for kernel in program.kernels]
    assert names[0].endswith("_work") and names[-1].endswith("_merge") and not any("fused" in name for name in names)
    q, k, v = (
        np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float16)
        for shape in [(1, 2, 60, 32), *[(17, 1, 700, 32)] * 2]
    )
    sequences = np.searchsorted(starts, np.arange(60), "right") - 1
    weights = np.exp(np.einsum("hid,ijd->hij", np.float64(q[0]), np.float64(k[sequences, 0])))
    wanted = np.einsum("hij,ijd->hid", weights / weights.sum(-1, keepdims=True), np.float64(v[sequences, 0]))
    np.testing.assert_allclose(program(q, starts, k, v)[0], wanted + np.arange(32), atol=0.02)
