"""A dynamic program's C, which takes its sizes at each launch."""

import ctypes
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import rockgen
from rockgen.aot import c_files
from rockgen.frontends.flags import parse_problem
from rockgen.runtime.binding import measure
from rockgen.runtime.host_arrays import aligned_empty
from rockgen.verify.harness import run_problem
from rockgen.verify.problems import check_problem
from support import embedding, gpu
from support.fused_work import rms_norm, rotated
from support.tosa_text import Dynamic

INVALID_VALUE = 1
HEADS = "-p -num_heads_q 4 -num_heads_kv 2 -return_lse"
# The flags that stay, the sizes to compile with, and other sizes to launch with.
PROBLEMS = {
    "paged": (
        "-seq_len_q 1 -page_size 16 -pool_layout nhd -sinks",
        "-g 1 -seq_len_k 16 -last_valid_kv_index 3",
        ["-g 3 -seq_len_k 700 -last_valid_kv_index 699,40,0", "-g 2 -seq_len_k 40 -last_valid_kv_index 5,39"],
    ),
    "scaled": (
        "-causal -alibi -softcap 5 -kv_type e4m3 -kv_scale tensor",
        "-g 2 -seq_len_q 150 -seq_len_k 150",
        ["-g 1 -seq_len_q 131 -seq_len_k 290"],
    ),
}


def sizes_of(program, values):
    given = [scalar for scalar in program.plan.scalars if scalar.value is None]
    fields = [(scalar.name, ctypes.c_float if scalar.dtype == "f32" else ctypes.c_int64) for scalar in given]
    return type("Sizes", (ctypes.Structure,), {"_fields_": fields})(**values)


def workspace_bytes(library, sizes):
    found = ctypes.c_size_t()
    assert library.sum_workspace_bytes(ctypes.byref(sizes), ctypes.byref(found)) == 0
    return found.value


def check_other_sizes(name, program, library, launch):
    common, _, others = PROBLEMS[name]

    def run(*inputs, out, **scalars):
        sizes = sizes_of(program, {name: value for name, value in scalars.items() if "stride" not in name})
        library.sum_dense_strides(ctypes.byref(sizes))
        needed = workspace_bytes(library, sizes)
        assert needed == measure(program.plan, scalars).workspace_bytes
        assert launch(sizes, [*inputs, *out, aligned_empty((needed,), "i8")]) == 0
        return tuple(out)

    run.plan, run.emulate = program.plan, lambda *inputs, **keywords: (run(*inputs, **keywords), None)
    for flags in others:
        problem = parse_problem(f"{HEADS} {common} {flags}")
        assert check_problem(problem, partial(run_problem, problem, run)).passed, flags


def compiled(name, arch):
    problem = parse_problem(" ".join([HEADS, *PROBLEMS[name][:2]]))
    return rockgen.compile(problem, arch=arch), problem.call


def whole(array):
    """The memory that a view with no gaps lies in."""
    return np.lib.stride_tricks.as_strided(array, (array.size,), (array.itemsize,))


def launch_on_emulator(built, sizes, arrays):
    built.driver.memory.update({array.ctypes.data: whole(array) for array in arrays if array.size})
    return built.call("launch_sized", ctypes.addressof(sizes), *(array.ctypes.data for array in arrays), None)


@pytest.mark.parametrize("name", PROBLEMS)
def test_one_function_for_other_sizes_through_hip(embed, name):
    program, call = compiled(name, "gfx942")
    built = embed(program, call)
    assert built.call("load") == 0
    check_other_sizes(name, program, built.library, partial(launch_on_emulator, built))


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROBLEMS)
def test_one_function_for_other_sizes_through_cuda(name, tmp_path):
    program, call = compiled(name, gpu.ARCH)
    torch = gpu.cuda_torch()
    torch.zeros(1, device="cuda")
    library = embedding.shared_library(program, call, tmp_path, "-l:libcuda.so.1")
    loaded = ctypes.create_string_buffer(1024)
    assert library.sum_load(loaded) == 0

    def launch(sizes, arrays):
        spans = [whole(array).view(np.uint8) for array in arrays]
        copies = [torch.tensor(span, device="cuda") for span in spans]
        pointers = (ctypes.c_void_p(copy.data_ptr()) for copy in copies)
        status = library.sum_launch_sized(loaded, ctypes.byref(sizes), *pointers, None)
        for span, copy in list(zip(spans, copies, strict=True))[len(program.plan.arguments) :]:
            span[:] = copy.cpu().numpy()
        return status

    check_other_sizes(name, program, library, launch)


def test_sizes_that_the_kernels_cannot_take_launch_nothing(embed):
    program, call = compiled("paged", "gfx942")
    built = embed(program, call)
    built.library.sum_check_sizes.restype = ctypes.c_char_p
    assert built.call("load") == 0
    assert built.library.sum_check_sizes(ctypes.byref(sizes_of(program, call.scalars))) is None
    for change, complaint in [
        ({"sequences": 0}, "sequences must be from 1 to"),
        ({"sequences": 2**32 + 1}, "sequences must be from 1 to"),
        ({"k_stride0": 1028}, "k_stride0 must be a multiple of 8"),
        ({"pool": 2**30, "k_stride0": 2**38}, "too large for 64 bits"),
        ({"sequences": 2**30}, "workgroups, past the limit"),
    ]:
        sizes = sizes_of(program, call.scalars | change)
        assert complaint in built.library.sum_check_sizes(ctypes.byref(sizes)).decode()
        pointers = [0x100] * (len(program.plan.parameters) + 1)
        assert built.call("launch_sized", ctypes.addressof(sizes), *pointers, None) == INVALID_VALUE
    assert "ModuleLaunchKernel" not in built.driver.names()


def graph(**options):
    f = Dynamic(**options)
    batch, rows, keys = f.length("batch"), f.length("rows"), f.length("keys")
    q, k, v = f.data(batch, rows, 8), f.data(batch, keys, 8), f.data(batch, keys, 8)
    return f.text(((q @ k.mT).softmax() @ v + q).softmax()), f.inputs


def test_a_saved_dynamic_graph(embed, tmp_path):
    oracle = pytest.importorskip("support.oracle")
    rockgen.compile(graph()[0], arch="gfx942").save(tmp_path / "saved")
    program = rockgen.load(tmp_path / "saved")
    built = embed(program)
    assert built.call("load") == 0
    for values in ({"batch": 1, "rows": 1, "keys": 300}, {"batch": 3, "rows": 21, "keys": 5}):
        text, inputs = graph(at=values)
        sizes, result = sizes_of(program, values), aligned_empty(inputs[0].shape, "f32")
        workspace = aligned_empty((workspace_bytes(built.library, sizes),), "i8")
        assert launch_on_emulator(built, sizes, [*inputs, result, workspace]) == 0
        np.testing.assert_allclose(result, oracle.run_oracle(text, inputs), atol=1e-5)


def decoder_layer(**options):
    f = Dynamic(**options)
    batch, rows, keys = f.length("batch"), f.length("rows"), f.length("keys")
    x, cache, cos, sin = f.data(batch, rows, 8), f.data(batch, keys, 8), f.data(rows, 8), f.data(rows, 8)

    def projected(x):
        return (x.reshape(batch * rows, 8) @ f.data(8, 8)).reshape(batch, rows, 8)

    normed = rms_norm(x, f.data(8))
    cache = cache.scatter(f.integers(range(rows) if f.at else 0, batch, rows), projected(normed))
    attended = (rotated(projected(normed), cos, sin) @ cache.mT).softmax() @ cache
    return f.text(x + projected(attended), cache), f.inputs


def test_a_dynamic_layer_updates_its_cache_in_place(embed):
    oracle = pytest.importorskip("support.oracle")
    program = rockgen.compile(decoder_layer()[0], arch="gfx942")
    built = embed(program)
    assert built.call("load") == 0
    for values in ({"batch": 1, "rows": 1, "keys": 1}, {"batch": 3, "rows": 7, "keys": 40}):
        text, inputs = decoder_layer(at=values)
        wanted, cache = oracle.run_oracle(text, inputs), inputs[1]
        sizes, result = sizes_of(program, values), aligned_empty(inputs[0].shape, "f32")
        workspace = aligned_empty((workspace_bytes(built.library, sizes),), "i8")
        assert launch_on_emulator(built, sizes, [*inputs, result, cache, workspace]) == 0
        for found, right in zip((result, cache), wanted, strict=True):
            np.testing.assert_allclose(found, right, atol=1e-4)


def test_a_program_whose_sizes_have_no_limits_is_refused():
    plan = compiled("paged", "gfx942")[0].plan
    plan = replace(plan, scalars=tuple(replace(scalar, limits=None) for scalar in plan.scalars))
    with pytest.raises(rockgen.RockgenError, match="compile it again"):
        c_files(rockgen.Program(plan), "sum")


def test_python_refuses_the_same_strides():
    program, call = compiled("paged", "gfx942")
    with pytest.raises(rockgen.RockgenError, match="k_stride0 must be a multiple of 8"):
        program(*(aligned_empty(array.shape, array.dtype) for array in call.inputs), k_stride0=1028)
