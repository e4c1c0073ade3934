"""A graph's kernel has its function's name and signature, and holds its constants."""

import struct

import numpy as np
import pytest

import rockgen
from rockgen import driver, emulator, host
from rockgen.frontends.flags import parse_problem
from rockgen.program.resources import find_ptxas
from support.tosa_text import Inputs


def parameters(program):
    return [[item["name"] for item in kernel["arguments"]] for kernel in program.plan.report["kernels"]]


def attention(name="main"):
    f = Inputs()
    f.name = name
    q, k, v = f.qkv()
    return f, f.text((q @ k.mT).softmax() @ v)


def check(f, text, arch, tolerance=1e-4):
    program = rockgen.compile(text, arch=arch)
    assert parameters(program) == [[*(f"arg{number}" for number in range(len(f.inputs))), "result0"]]
    assert not program.plan.constants
    result = program(*f.inputs)
    np.testing.assert_allclose(result.astype(np.float64), host.evaluate(text, f.inputs)[0], atol=tolerance)
    return program


@pytest.mark.parametrize("lse_first", [False, True])
def test_a_caller_who_knows_only_the_function_can_launch_its_kernel(lse_first):
    f = Inputs()
    f.name = "mlir_attention"
    v, _, k, bias, q, _ = (f.data(2, *shape) for shape in ((6, 8), (5,), (6, 8), (3, 6), (3, 8), (1,)))
    scores = q @ k.mT * f.const(np.cos(np.arange(18)).reshape(1, 3, 6), "f32") + bias
    text = f.text(*[(scores.softmax() @ v).reshape(48), scores.logsumexp().reshape(6)][:: -1 if lse_first else 1])
    (kernel,) = rockgen.compile(text, arch="gfx942").kernels
    assert kernel.binary == driver.emit(text, "binary", arch="gfx942")

    wanted, memory = host.evaluate(text, f.inputs), emulator.Memory()
    results = [np.full(array.shape, np.nan, np.float32) for array in wanted]
    pointers = [memory.map("input", array) for array in f.inputs]
    pointers += [memory.map("result", array, writable=True) for array in results]
    decoded = emulator.decode(kernel.assembly, "mlir_attention")
    decoded.launch(memory, struct.pack("8Q", *pointers), kernel.grid, kernel.block)
    for result, expected in zip(results, wanted, strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-4)


def test_flags_keep_the_order_of_rocmlir_gen_through_the_stages():
    problem = parse_problem("-seq_len_q 4 -seq_len_k 8 -head_dim_qk 8 -head_dim_v 8 -return_lse")
    assert parameters(rockgen.compile(problem, arch="gfx942")) == [["q", "k", "v", "lse", "o"]]
    later = rockgen.compile(driver.emit(problem, "rock"), arch="gfx942")
    assert parameters(later)[0][3:] == ["result1", "result0"]


def test_the_merge_of_splits_writes_the_results_in_their_order():
    f = Inputs()
    _, q, k, v = f.data(1), f.data(1, 1, 8), f.data(1, 256, 8), f.data(1, 256, 8)
    scores = q @ k.mT
    text = f.text(scores.softmax() @ v, scores.logsumexp())
    program = rockgen.compile(text, arch="gfx942", perf_config="splits=2")
    assert [kernel.name for kernel in program.kernels] == ["main", "main_merge"]
    first, merge = parameters(program)
    assert (first[:4], merge[-2:]) == (["arg0", "arg1", "arg2", "arg3"], ["result0", "result1"])


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_constants_of_every_kind_lie_in_the_code_object(arch, dtype):
    f = Inputs()
    q, v = f.data(2, 40, 16, dtype=dtype), f.data(2, 24, 16, dtype=dtype)
    halves = [f.const(f.random.uniform(-1, 1, (2, 24, 8)), dtype) for _ in range(2)]
    bias = f.const(f.random.uniform(-2, 2, (2, 40, 24)), dtype, resource=True)
    hidden = f.const(f.random.random((1, 40, 24)) < 0.3, "i1")
    check(f, f.text((q @ halves[0].concat(halves[1]).mT + bias).fill(hidden).softmax() @ v), arch, 2e-2)


@pytest.mark.parametrize("value", [0, 0.5])
def test_a_splat_operand_and_constant_lengths(arch, value):
    f = Inputs()
    k, v = f.data(2, 6, 8), f.data(2, 6, 8)
    hidden = f.arange(6).reshape(1, 1, 6) > f.const([[[1]], [[4]]], "i32")
    check(f, f.text((f.const(value, "f32", (2, 3, 8)) @ k.mT).fill(hidden).softmax() @ v), arch)


def test_a_constant_that_is_too_large_is_a_buffer_of_the_program(monkeypatch, empty_cache):
    monkeypatch.setattr("rockgen.passes.parameters.MAX_EMBEDDED_BYTES", 64)
    f = Inputs()
    q, k, v = f.qkv()
    text = f.text((q @ k.mT + f.const(f.random.random((2, 3, 6)), "f32")).softmax() @ v)
    program = rockgen.compile(text, arch="gfx942")
    assert len(program.plan.constants) == 1
    np.testing.assert_allclose(program(*f.inputs), host.evaluate(text, f.inputs)[0], atol=1e-4)


@pytest.mark.parametrize(
    ("function", "on_amd", "on_nvidia"),
    [("y", "y", "y"), ("v0", "v0", "v0"), ('"layer.0/a b"', "layer.0_a_b", "layer_0_a_b"), ('"1"', *["kernel_1"] * 2)],
)
def test_names_that_an_assembler_might_misread(function, on_amd, on_nvidia):
    f, text = attention(function)
    assert check(f, text, "gfx942").kernels[0].name == on_amd
    (kernel,) = rockgen.compile(text, arch="sm_90a").report["kernels"]
    assert kernel["name"] == on_nvidia and (kernel["registers"] or not find_ptxas())


def test_no_kernel_takes_the_name_of_another_function():
    f = Inputs()
    q, k, v = f.qkv()
    twice = f.text((((q @ k.mT).softmax() @ v) @ k.mT).softmax() @ v)
    text = driver.emit(twice + attention("main_1")[1], "gpu", arch="gfx942")
    names = [line.split("@")[1].partition("(")[0] for line in text.splitlines() if "gpu.func" in line]
    assert names == ["main", "main_2", "main_1"]
