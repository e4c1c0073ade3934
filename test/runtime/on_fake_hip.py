"""The HIP runtime on a driver that hands each launch to the emulator. test_fake_drivers.py runs this file."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from rocm.bindings.hip import ihipStream_t

import rockgen
from rockgen.bench import device_trial
from rockgen.bench.shapes import RAGGED, Shape
from rockgen.driver.options import resolve
from rockgen.frontends.flags import parse_problem
from rockgen.runtime import hip, hip_memory
from rockgen.runtime.device import find_device, get_device
from rockgen.runtime.hip_library import DeviceProperties
from rockgen.tools import checkup_main
from rockgen.verify.sweep import sample_checks
from rockgen.verify.sweep.drawing import Sample
from rockgen.verify.sweep.sample_checks import Place, check
from rockgen.workers import Failure
from support import small_kernels
from support.fake_driver import FakeDriver, download, upload

A, B = np.random.default_rng(0).integers(-99, 99, (2, 2, 64)).astype(np.float32)
RAMP = np.arange(128, dtype=np.float32).reshape(2, 64)
STREAM, MIB = 0x5000, 1 << 20
driver = FakeDriver("libamdhip64.so")


def on_gpu(*arrays, index=0):
    uploaded = [upload(get_device("amd", index), array) for array in arrays]
    driver.calls.clear()
    return uploaded


@pytest.fixture(scope="module")
def program():
    return driver.know(rockgen.compile(small_kernels.two_launches()))


def test_constants_are_those_of_the_header():
    ours = [hip.LAUNCH_PARAM_BUFFER_POINTER, hip.LAUNCH_PARAM_BUFFER_SIZE, hip.LAUNCH_PARAM_END]
    ours += [hip.STREAM_NON_BLOCKING, hip.EVENT_DISABLE_TIMING, hip_memory.CAPTURE_MODE_RELAXED]
    ours += [hip_memory.ERROR_OUT_OF_MEMORY, hip_memory.STREAM_PER_THREAD]
    ours += [hip.MEMCPY_HOST_TO_DEVICE, hip.MEMCPY_DEFAULT, ctypes.sizeof(DeviceProperties)]
    assert list((ctypes.c_uint64 * len(ours)).in_dll(driver.library, "header_values")) == ours


def test_the_gpu_is_found():
    device = find_device("amd")
    assert (device.name, device.arch, device.compute_units) == ("Fake Instinct", "gfx942", 80)
    assert get_device("amd", 3).compute_units == 160  # RDNA


def test_programs_are_planned_for_the_gpus_chiplets(monkeypatch):
    monkeypatch.setattr("rockgen.driver.options.find_device", lambda: find_device("amd"))
    problem = rockgen.Problem(seq_len_q=64, seq_len_k=64, head_dim_qk=32, head_dim_v=32)
    assert "numChiplets = 4" in rockgen.driver.emit(problem, "gridwise")
    assert resolve(None, None, None, None, 2).num_chiplets == 2


def test_a_hip_that_cannot_count_chiplets_is_left_with_no_error():
    assert hip.open_device(2).chiplets is None
    assert driver.library.hipGetLastError() == 0


@pytest.mark.parametrize("flags", ["-last_valid_kv_index 70", "-page_size 16 -return_lse"])
def test_a_sweeps_sample_runs_on_the_gpu(flags):
    sample = Sample("gfx942", parse_problem(f"-p -seq_len_q 1 -seq_len_k 200 {flags}"))
    driver.know(rockgen.compile(sample.problem, arch="gfx942"))
    driver.calls.clear()
    assert check(sample, Place.GPU) is None
    assert "ModuleLaunchKernel" in driver.names()


def test_values(program):
    np.testing.assert_array_equal(download(program(*on_gpu(A, B))), A + B + RAMP)


def test_attention_with_a_split_and_a_merge():
    problem = rockgen.Problem(seq_len_q=1, seq_len_k=2048, head_dim_qk=32, head_dim_v=32, last_valid_kv_index=[0])
    program = driver.know(rockgen.compile(problem, arch="gfx942"))
    q, k, v = (np.zeros(buffer.shape, np.float16) for buffer in problem.arguments[:3])
    v[:] = np.arange(2048)[:, None]
    assert len(program.kernels) == 2
    np.testing.assert_allclose(download(program(*on_gpu(q, k, v, np.int32([900])))), 450, rtol=1e-3)


def test_a_later_call_only_launches_on_its_stream(program):
    program(*on_gpu(A, B), stream=STREAM)
    inputs = on_gpu(A, B)
    result = program(*inputs, stream=STREAM)
    work = [call for call in driver.calls if not call.name.startswith(("Event", "StreamWait"))]
    assert [(call.name, call.arguments[-1]) for call in work] == [("ModuleLaunchKernel", STREAM)] * 2
    # The inputs were made on the default stream, so this one waits for it.
    assert [call.arguments[-1] for call in driver.calls if call.name == "StreamWaitEvent"] == [STREAM] * 2
    np.testing.assert_array_equal(download(result), A + B + RAMP)


def test_results_are_freed_with_their_last_capsule(program):
    inputs = on_gpu(A, B)
    result = program(*inputs)
    address, capsule = result.address, result.__dlpack__()
    del result
    assert address not in [array.address for array in on_gpu(A, A, A)]
    del capsule
    assert address in [array.address for array in on_gpu(A, A, A)]


def borrowed(device, nbytes, stream):
    """The address of a block that was allocated and freed again."""
    address = device.allocate(nbytes, stream)
    device.free(address, stream)
    return address


def test_a_freed_block_is_used_again_only_in_its_streams_order():
    device = hip.open_device(0)
    first = borrowed(device, 5000, STREAM)
    assert borrowed(device, 5001, STREAM) == first and driver.memory[first].size >= 5001
    assert first not in (borrowed(device, 5000, STREAM + 1), borrowed(device, 9000, STREAM))
    ours = borrowed(device, 5000, hip_memory.STREAM_PER_THREAD)
    with ThreadPoolExecutor(1) as other:
        assert other.submit(borrowed, device, 5000, hip_memory.STREAM_PER_THREAD).result() != ours


def test_a_graph_keeps_its_blocks_to_itself(monkeypatch):
    device, capturing = hip.open_device(0), ctypes.c_int.in_dll(driver.library, "capturing")
    blocks = []
    for capture in (0, 1, 1, 2, 0):
        monkeypatch.setattr(capturing, "value", capture)
        blocks.append(borrowed(device, 9 * MIB, STREAM))
    assert [blocks.index(block) for block in blocks] == [0, 1, 1, 3, 0]
    driver.calls.clear()
    borrowed(device, MIB, STREAM)
    assert [call.arguments for call in driver.calls if call.name == "Free"] == [blocks[:1]]


def test_streams_that_come_and_go_leave_little_memory_behind():
    device, before = hip.open_device(0), set(driver.memory)
    held = device.allocate(MIB, STREAM)
    for stream in range(40):
        borrowed(device, MIB, STREAM + stream)
    assert held in driver.memory and len(set(driver.memory) - before) <= 10


def test_idle_blocks_give_way_when_memory_runs_out(monkeypatch):
    device = hip.open_device(0)
    idle = borrowed(device, MIB, STREAM)

    def scarce(result, size):
        if idle in driver.memory or size > 2 * MIB:
            raise MemoryError
        driver._allocate(result, size)

    monkeypatch.setattr(driver, "_Malloc", scarce)
    assert driver.memory[device.allocate(2 * MIB, STREAM)].size == 2 * MIB
    with pytest.raises(rockgen.RockgenError, match="hipMalloc failed with hipErrorOutOfMemory"):
        device.allocate(3 * MIB, STREAM)


def test_a_first_call_may_be_inside_a_capture(program, monkeypatch):
    get_device.cache_clear()
    inputs = on_gpu(A, B)
    capturing, mode = (ctypes.c_int.in_dll(driver.library, name) for name in ("capturing", "capture_mode"))
    monkeypatch.setattr(capturing, "value", 1)
    result = rockgen.Program(program.plan)(*inputs)
    assert {"ModuleLoadData", "Malloc"} <= set(driver.names()) and mode.value == 0
    np.testing.assert_array_equal(download(result), A + B + RAMP)


def test_out(program):
    a, b, out = on_gpu(A, B, np.zeros_like(A))
    assert program(a, b, out=out) is out
    np.testing.assert_array_equal(download(out), A + B + RAMP)


def test_launches_on_the_device_of_the_arrays_and_restores_the_current_one(program):
    program(*on_gpu(A, B, index=1))
    assert {call.arguments[-2] for call in driver.calls if call.name == "ModuleLaunchKernel"} == {1}
    assert hip.current_index() == 0


def launch_streams():
    return {call.arguments[-1] for call in driver.calls if call.name == "ModuleLaunchKernel"}


@pytest.mark.parametrize("spell", [np.uint64, ihipStream_t.fromObj], ids=["numpy", "bindings"])
def test_spellings_of_a_stream(program, spell):
    program(*on_gpu(A, B), stream=spell(STREAM))
    assert launch_streams() == {STREAM}


def test_the_librarys_current_stream_is_that_of_the_arrays_gpu(program, monkeypatch):
    cuda = SimpleNamespace(get_current_stream=lambda device_id=0: STREAM + device_id)
    monkeypatch.setattr(rockgen, "cuda", cuda, raising=False)  # The library of these arrays.
    program(*on_gpu(A, B, index=1))
    assert launch_streams() == {STREAM + 1}


def test_host_ops_without_mlir_launch_nothing(monkeypatch):
    program = driver.know(rockgen.compile(small_kernels.with_host_op()))
    monkeypatch.setitem(sys.modules, "rockgen.runtime.host_function", None)
    with pytest.raises(rockgen.RockgenError, match="has host ops, which need"):
        program(*on_gpu(A, B))
    assert not launch_streams()


def test_host_ops_between_launches():
    program = driver.know(rockgen.compile(small_kernels.with_host_op()))
    np.testing.assert_array_equal(download(program(*on_gpu(A, B))), np.abs(A + B) + B)


def test_scalars_are_packed_as_the_kernel_reads_them():
    program = driver.know(small_kernels.dynamic_program())
    np.testing.assert_array_equal(download(program(*on_gpu(A[:1], B[:1]), factor=3)), A[:1] + 3 * B[:1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: on_gpu(A, B, index=2), r"compiled for gfx942, but GPU 2 \(Fake Instinct\) is gfx90a"),
        (lambda: [*on_gpu(A), *on_gpu(B, index=1)], "arg0 is on GPU 0, arg1 on GPU 1"),
        (lambda: [*on_gpu(A), B], "arg0 is on GPU 0, arg1 on the host"),
        (lambda: on_gpu(A, B.astype(np.int32)), "arg1 must have type f32, got i32"),
        (lambda: on_gpu(A, B.T), r"arg1 must have shape \[2, 64\], got \[64, 2\]"),
    ],
)
def test_wrong_inputs_launch_nothing(program, make, message):
    with pytest.raises(rockgen.RockgenError, match=message):
        program(*make())
    assert "ModuleLaunchKernel" not in driver.names()


def test_a_misaligned_address_is_refused(program):
    a, b = on_gpu(A, B)
    b.address += 4
    with pytest.raises(rockgen.RockgenError, match="arg1 must start at a multiple of 16 bytes"):
        program(a, b)


class InThisProcess:
    """In place of Workers, whose processes would have no hook in their driver."""

    def __init__(self, *_):
        self.close = lambda: None

    def run_one(self, job):
        try:
            return job()
        except rockgen.RockgenError as error:
            return Failure(str(error))

    def run(self, jobs):
        return ((name, self.run_one(job)) for name, job in jobs)


def test_the_checkup_checks_times_and_models_and_tells_of_wrong_results(tmp_path, monkeypatch):
    def known(*arguments, compile_plan=rockgen.driver.cached_plan):
        return driver.know(rockgen.Program(compile_plan(*arguments))).plan

    shapes = [
        Shape.of("prefill", (1, 2, 1, 64, 256, 32)),
        Shape.of("ragged", (3, 2, 1, 1, 90, 32), RAGGED),
        Shape.of("latent", (2, 2, 1, 1, 40, 64), "-head_dim_v 32 -latent_v"),
    ]
    sample = Sample("gfx942", shapes[1].problem, {}, {}, {})
    for module, name, value in (
        (checkup_main, "SHAPES", shapes),
        (checkup_main, "Workers", InThisProcess),
        (sample_checks, "Workers", InThisProcess),
        (sample_checks, "draw", lambda *_: sample),
        (rockgen.driver, "cached_plan", known),
        (device_trial, "cached_plan", known),
        (device_trial, "ROUNDS", 1),
        (device_trial, "MOST_CALLS", 1),
    ):
        monkeypatch.setattr(module, name, value)
    page = tmp_path / "page.md"
    assert checkup_main.main(["-samples", "1", "-o", str(page)]) == 0
    words = " ".join(page.read_text().split())
    assert "0 of 4 checks failed. |" in words and "1 of 1 samples passed" in words
    assert all(fact in words for fact in ("Fake Instinct", "HIP 6.4", "2100 MHz", "| compute units | 80 |"))
    assert words.count("GB/s") == 2 and words.count("TFLOP/s") == words.count(" = ") == 1

    monkeypatch.setattr(driver, "_ModuleLaunchKernel", lambda *_: None, raising=False)
    monkeypatch.setattr(sample_checks, "shrink", lambda sample, _: sample)
    assert checkup_main.main(["-samples", "1", "-shapes", "rag*", "-o", str(page)]) == 1
    assert all(line in page.read_text() for line in ("2 of 2 checks failed", "ragged: wrong results", sample.command))
