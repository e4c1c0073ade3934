"""The generated C, compiled strictly and called on the fake drivers."""

import struct
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import rockgen
from rockgen.aot import c_files
from rockgen.frontends.flags import parse_problem
from rockgen.runtime.host_arrays import aligned_empty
from rockgen.tools.aot_main import main
from rockgen.verify.harness import run_problem
from rockgen.verify.problems import check_problem
from support import small_kernels

A, B = np.random.default_rng(0).integers(-99, 99, (2, 2, 64)).astype(np.float32)
INVALID_VALUE, STREAM = 1, 0x5000
SIZES = ["-p", "-seq_len_q", "16", "-seq_len_k", "64"]


def with_scalars(arch):
    """a + 2 * b, and a copy of a."""
    source = small_kernels.graph(small_kernels.add("%r", "%a", "%b"), "%r, %a", arch, scalars=True)
    plan = rockgen.compile(source, arch=arch).plan
    launch = replace(plan.steps[0], scalars=(("f32", 2), ("i64", 64)))
    return rockgen.Program(replace(plan, steps=(launch, *plan.steps[1:])))


def test_a_workspace_and_a_constant_through_hip(embed):
    built = embed(rockgen.compile(small_kernels.two_launches()))
    pointers = [built.upload(array) for array in (A, B, A * np.nan, A * np.nan)]
    assert built.call("launch", *pointers, STREAM) == INVALID_VALUE
    assert built.call("load") == 0
    built.driver.calls.clear()
    for place in range(4):
        for wrong in (None, pointers[place] + 8):
            assert built.call("launch", *pointers[:place], wrong, *pointers[place + 1 :], STREAM) == INVALID_VALUE
    assert built.call("launch", *pointers, STREAM) == 0
    np.testing.assert_array_equal(built.driver.memory[pointers[2]], A + B + np.arange(128).reshape(2, 64))
    assert [call.arguments[-1] for call in built.driver.calls] == [STREAM] * 2
    assert built.call("unload") == built.call("unload") == 0
    assert built.driver.names() == ["ModuleLaunchKernel"] * 2 + ["ModuleUnload", "Free"]


def test_a_failed_load_leaves_nothing_loaded(embed):
    built = embed(rockgen.compile(small_kernels.two_launches()))
    built.driver._Malloc = lambda *_: 1 / 0
    assert built.call("load") != 0
    assert built.driver.names()[-2:] == ["Malloc", "ModuleUnload"]


def test_scalars_and_a_copy_through_hip(embed):
    built = embed(with_scalars("gfx942"))
    pointers = [built.upload(array) for array in (A, B, A * np.nan, A * np.nan)]
    assert built.call("load") == built.call("launch", *pointers, None, None) == 0
    np.testing.assert_array_equal([built.driver.memory[at] for at in pointers[2:]], [A + 2 * B, A])


def test_a_paged_decode_of_the_serving_flags_through_hip(embed, tmp_path):
    flags = "-p -g 2 -seq_len_q 1 -seq_len_k 300 -page_size 16 -pool_layout nhd -num_heads_q 4 -num_heads_kv 2"
    flags += " -last_valid_kv_index 299,40 -sinks -scale 0.3 -return_lse"
    problem = parse_problem(flags)
    program = rockgen.compile(problem, arch="gfx942")
    built = embed(program, problem.call)
    assert main([*flags.split(), "-arch", "gfx942", "-name", "sum", "-o", str(tmp_path / "out")]) == 0
    assert (tmp_path / "out" / "sum.c").read_text() == (tmp_path / "sum.c").read_text()

    def launch(*inputs, out, **scalars):
        arrays = [*inputs, *out, aligned_empty((2**20,), "i8")]
        built.driver.memory.update({array.ctypes.data: array for array in arrays})
        assert built.call("launch", *(array.ctypes.data for array in arrays), None) == 0
        return tuple(out), None

    assert built.call("load") == 0
    embedded = SimpleNamespace(plan=program.plan, emulate=launch)
    assert check_problem(problem, partial(run_problem, problem, embedded)).passed


def test_dynamic_shared_memory_and_an_early_launch_through_cuda(embed):
    program = rockgen.compile(small_kernels.two_launches("sm_90a"))
    built = embed(program)
    assert built.call("load") == built.call("launch", 0x100, 0x200, 0x300, 0x400, STREAM) == 0
    assert built.driver.handles[1] == program.kernels[0].assembly
    (constant,) = built.driver.memory
    np.testing.assert_array_equal(built.driver.memory[constant].view(np.float32), np.arange(128))
    first, second = built.driver.launches
    assert first[:5] == ((2, 1, 1), (64, 1, 1), 0, False, STREAM)
    assert second[:5] == ((2, 1, 1), (64, 1, 1), 65536, True, STREAM)
    assert struct.unpack("6Q", b"".join(first[5] + second[5])) == (0x100, 0x200, 0x400, 0x400, constant, 0x300)


def test_scalars_and_a_tensor_map_through_cuda(embed):
    fields = "parameter = 1, offset = 32, type = f32, sizes = [56, 2], strides = [256], box = [32, 1], swizzle = 128"
    launch = small_kernels.add("%r", "%a", "%b", attributes=f", tensorMaps = [{{{fields}}}]")
    plan = rockgen.compile(small_kernels.graph(launch, arch="sm_90a")).plan
    built = embed(rockgen.Program(replace(plan, steps=(replace(plan.steps[0], scalars=(("f32", 2), ("i32", -3))),))))
    built.driver.parameter_sizes += [4, 4, 128]
    assert built.call("load") == built.call("launch", 0x100, 0x200, 0x300, None, None) == 0
    *_, factor, count, tensor_map = built.driver.launches[0].parameters
    assert struct.unpack("fi", factor + count) == (2, -3)
    assert struct.unpack_from("11Q", tensor_map) == (1, 1, 2, 0x220, 56, 2, 256, 32, 1, 1, 1)


def test_names_in_a_program_never_become_code():
    plan = rockgen.compile(small_kernels.two_launches()).plan
    odd = '*/ x"\n??/'
    steps = tuple(replace(step, kernel=replace(step.kernel, name=odd)) for step in plan.steps)
    buffers = tuple(replace(buffer, name=odd) for buffer in plan.buffers)
    text = "".join(c_files(rockgen.Program(replace(plan, name=odd, steps=steps, buffers=buffers)), "sum").values())
    assert "??" not in text and r'"\052\057 x\042\012\077\077\057"' in text and "const void *arg1," in text


def test_a_saved_program_gives_the_same_files(tmp_path):
    rockgen.compile(rockgen.Problem(seq_len_q=16, seq_len_k=64, head_dim_qk=32, head_dim_v=32), arch="gfx942").save(
        tmp_path / "saved"
    )
    assert main([str(tmp_path / "saved"), "-name", "a", "-o", str(tmp_path / "one")]) == 0
    assert main([*SIZES, "-arch", "gfx942", "-name", "a", "-o", str(tmp_path / "two" / "deep")]) == 0
    assert (tmp_path / "one" / "a.c").read_text() == (tmp_path / "two" / "deep" / "a.c").read_text()
    assert main([str(tmp_path / "saved"), "-arch", "gfx950", "-name", "b", "-o", str(tmp_path)]) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*SIZES, "-arch", "gfx942"], "-name is required"),
        ([*SIZES, "-name", "a"], "-arch is required"),
        ([*SIZES, "-arch", "gfx942", "-name", "../a"], "must be a C identifier"),
        (["host.mlir", "-arch", "gfx942", "-name", "a"], "outside its kernels (tosa.abs)"),
        (["host.mlir", "-causal", "-arch", "gfx942", "-name", "a"], "-causal describes a problem"),
        (["missing.mlir", "-arch", "gfx942", "-name", "a"], "cannot read missing.mlir"),
        ([*SIZES, "-arch", "gfx942", "-name", "a", "-o", "host.mlir"], "cannot make the directory host.mlir"),
    ],
)
def test_refusals(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "host.mlir").write_text(small_kernels.with_host_op())
    assert main(words) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["host.mlir"]
