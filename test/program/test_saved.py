"""Saved programs."""

import copy
import hashlib
import json
import lzma
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rockgen
from rockgen.program import saved
from rockgen.runtime.plan import Scalar
from support import gpu, small_kernels
from support.processes import run_python

# Written by release 0.1.0, for gfx942. It must keep opening and running, so it is never made again.
FORMAT_1 = Path(__file__).with_name("format1.rockgen")


@pytest.fixture(scope="module")
def data():
    return saved.encode(rockgen.compile(small_kernels.two_launches(), arch="gfx942").plan)


def resealed(data, change, version=saved.FORMAT):
    """With another header, and a checksum to match."""
    (length,) = struct.unpack_from("<Q", data, 12)
    header = json.dumps(change(json.loads(data[20 : 20 + length]))).encode()
    body = data[:8] + struct.pack("<IQ", version, len(header)) + header + data[20 + length : -32]
    return body + hashlib.sha256(body).digest()


def test_round_trip(tmp_path):
    program = rockgen.compile(small_kernels.with_host_op(), arch="gfx942")
    program.save(tmp_path / "a program")
    loaded = rockgen.load(str(tmp_path / "a program"))
    assert loaded.plan == program.plan
    x = np.full((2, 64), -1, np.float32)
    assert (loaded(x, x) == 1).all() and (copy.deepcopy(loaded)(x, x) == 1).all()


def test_format_1_runs_without_mlir_or_torch():
    code = f"""
        import numpy as np, rockgen
        program = rockgen.load({str(FORMAT_1)!r})
        q, k, v = (np.zeros(buffer.shape, np.float16) for buffer in program.arguments[:3])
        v[:] = np.arange(v.shape[1])[:, None]
        print(np.unique(program(q, k, v, [40])), program.report["attentions"][0]["slidingWindowLookBack"])
    """
    assert run_python(code, without=["torch_mlir", "flydsl", "torch"]) == "[36.5] 7"


def released(name):
    """Saved by release 0.1.0, and never made again."""
    return saved.decode(lzma.decompress(FORMAT_1.with_name(f"format1-{name}.rockgen.xz").read_bytes()), name)


def test_a_released_program_with_a_split_runs():
    program = rockgen.Program(released("split"))
    q, k, v = (np.zeros(buffer.shape, np.float16) for buffer in program.arguments)
    v[:] = np.arange(128)[:, None]
    assert len(program.kernels) == 2 and (program(q, k, v) == 63.5).all()


def test_a_released_program_with_pages_runs_at_any_size():
    q, k, v = np.zeros((3, 2, 1, 16), np.float16), *np.zeros((2, 7, 1, 16, 16), np.float16)
    v[:] = np.arange(7)[:, None, None, None]
    table, last = np.int32([[1, 2, 6], [4, 0, 0], [5, 3, 0]]), np.int32([[47], [3], [31]])
    np.testing.assert_allclose(rockgen.Program(released("paged"))(q, table, k, v, last)[:, 1, 0, 0], [3, 4, 4], 1e-3)


def test_released_programs_with_constants_and_host_ops_run():
    a, b = np.random.default_rng(0).integers(-99, 99, (2, 2, 64)).astype(np.float32)
    np.testing.assert_array_equal(rockgen.Program(released("constants"))(a, b), a + b + np.arange(128).reshape(2, 64))
    np.testing.assert_array_equal(rockgen.Program(released("host_ops"))(a, b), abs(a + b) + b)


def test_a_released_hopper_program_keeps_its_tensor_maps():
    plan = released("hopper")
    assert plan.arch == "sm_90a" and [len(launch.tensor_maps) for launch in plan.launches] == [2]
    assert saved.decode(saved.encode(plan), "again") == plan


@pytest.mark.gpu
def test_a_released_hopper_program_runs():
    gpu.require()
    program = rockgen.Program(released("hopper"))
    q, k, v = (np.zeros(buffer.shape, np.float16) for buffer in program.arguments)
    v[:] = np.arange(128)[:, None]
    assert (program(q, k, v) == 63.5).all()


def test_any_flipped_bit_or_cut_is_refused(data):
    for position in [*range(24), *range(24, len(data), 97), len(data) - 1]:
        for damaged in (data[:position], data[:position] + bytes([data[position] ^ 4]) + data[position + 1 :]):
            with pytest.raises(rockgen.RockgenError, match=r"the file is (damaged|not a saved)"):
                saved.decode(damaged, "the file")


def test_a_later_format_is_refused_by_number(data):
    with pytest.raises(rockgen.RockgenError, match="has format 2"):
        saved.decode(resealed(data, lambda header: header, version=2), "file")


def test_a_later_releases_field_is_not_called_damage(data):
    def change(header):
        header["plan"]["Plan"]["clusters"] = 2
        return header | {"rockgen": "99.0"}

    with pytest.raises(rockgen.RockgenError, match=r"file is from rockgen 99\.0, and .* cannot read it .*clusters"):
        saved.decode(resealed(data, change), "file")


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.randoms(use_true_random=False), st.sampled_from([None, -1, 10**6, "x", [], {}, [[]], {"bytes": [0, 10**9]}]))
def test_a_header_that_makes_no_sense_is_refused_or_harmless(data, random, wrong):
    def change(header):
        parent, name = header, "plan"
        while isinstance(parent[name], dict | list) and parent[name] and random.random() < 0.9:
            parent = parent[name]
            name = random.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        parent[name] = wrong
        return header

    try:
        program = rockgen.Program(saved.decode(resealed(data, change), "file"))
    except rockgen.RockgenError as error:
        assert "file is damaged" in str(error)
    else:
        assert program.name in repr(program) and all(kernel.binary is not None for kernel in program.kernels)


def test_a_float_where_an_integer_belongs_and_an_empty_block_are_refused():
    plan = small_kernels.dynamic_program().plan
    (launch,), (first, *others) = plan.steps, plan.buffers
    assert saved.decode(saved.encode(plan), "file") == plan
    for change in (
        {"buffers": (replace(first, alignment=16.0), *others)},
        {"buffers": (replace(first, strides=("factor", 1)), *others)},
        {"scalars": (*plan.scalars, Scalar("twice", "i64", ("*", "factor", 2)))},
        {"steps": (replace(launch, scalars=(("f32", "factor"), ("i64", "factor"))),)},
        {"steps": (replace(launch, kernel=replace(launch.kernel, grid=("factor", 1, 1))),)},
        {"steps": (replace(launch, kernel=replace(launch.kernel, block=(0, 1, 1))),)},
    ):
        with pytest.raises(rockgen.RockgenError, match="file is damaged"):
            saved.decode(saved.encode(replace(plan, **change)), "file")


def test_other_files_are_refused_by_name(tmp_path):
    (tmp_path / "graph.mlir").write_text("module {}")
    for name, message in (
        ("graph.mlir", "is not a saved rockgen program"),
        ("none", "No such file"),
        (".", "directory"),
    ):
        with pytest.raises(rockgen.RockgenError, match=message):
            rockgen.load(tmp_path / name)
