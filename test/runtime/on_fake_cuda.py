"""What the CUDA runtime asks of a driver that records it. test_fake_drivers.py runs this file."""

import itertools
import struct
import sys
from collections import namedtuple
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver as cuda

import rockgen
from rockgen.runtime.device import get_device
from support import small_kernels
from support.fake_driver import FakeDriver, upload

A = np.ones((2, 64), np.float32)
STREAM = 0x5000
ADDRESSES = itertools.count(1 << 40, 1 << 20)
driver = FakeDriver("libcuda.so.1")


@pytest.fixture
def inputs():
    arrays = [upload(get_device("nvidia", 0), A) for _ in "ab"]
    driver.calls.clear()
    driver.launches.clear()
    driver.parameter_sizes = [8, 8, 8]
    return arrays


def pointers(launch):
    return [int.from_bytes(value, "little") for value in launch.parameters[:3]]


def test_the_gpu_found_shares_its_cache_entry_with_the_named_arch(empty_cache):
    graph = small_kernels.two_launches("sm_90a")
    assert rockgen.compile(graph).arch == rockgen.compile(graph, arch="sm_90a").arch == "sm_90a"
    assert len(list(empty_cache.iterdir())) == 1


def test_launches(inputs):
    program = rockgen.compile(small_kernels.two_launches("sm_90a"))
    result = program(*inputs, stream=STREAM)
    first, second = driver.launches
    assert first[:5] == ((2, 1, 1), (64, 1, 1), 0, False, STREAM)
    assert second[:5] == ((2, 1, 1), (64, 1, 1), 65536, True, STREAM)
    a, b, workspace = pointers(first)
    read_workspace, constant, output = pointers(second)
    assert (a, b, workspace, output) == (inputs[0].address, inputs[1].address, read_workspace, result.address)
    np.testing.assert_array_equal(driver.memory[constant].view(np.float32), np.arange(128))
    assert int(cuda.cuCtxGetCurrent()[1]) == 0

    driver.calls.clear()
    program(*inputs, out=result)
    assert [name for name in driver.names() if not name.startswith(("Event", "StreamWait"))] == [
        "MemAllocAsync",
        *["LaunchKernelEx"] * 2,
        "MemFreeAsync",
    ]
    assert driver.launches[-1].stream == 0


def test_a_result_keeps_its_stream_until_it_is_freed(inputs):
    class Stream:
        ptr = STREAM

        def __del__(self):
            cuda.cuStreamDestroy(STREAM)

    program = rockgen.compile(small_kernels.two_launches("sm_90a"))
    result = program(*inputs, stream=Stream())
    driver.calls.clear()
    del result
    assert driver.names() == ["MemFreeAsync", "StreamDestroy"]


def test_tensor_maps_are_encoded_once_per_address(inputs):
    fields = "parameter = 1, offset = 32, type = f32, sizes = [56, 2], strides = [256], box = [32, 1], swizzle = 128"
    launch = small_kernels.add("%r", "%a", "%b", attributes=f", tensorMaps = [{{{fields}}}]")
    program = rockgen.compile(small_kernels.graph(launch, arch="sm_90a"))
    driver.parameter_sizes.append(128)
    for order in (1, 1, -1):
        program(*inputs[::order])
        encoded = struct.unpack_from("11Q", driver.launches[-1].parameters[3])
        assert encoded == (1, 1, 2, inputs[::order][1].address + 32, 56, 2, 256, 32, 1, 1, 1)
    assert driver.names().count("TensorMapEncodeTiled") == 2


def test_scalars_and_a_grid_that_depends_on_them(inputs):
    program = small_kernels.dynamic_program("sm_90a")
    driver.parameter_sizes += [4, 8]
    for rows in (2, 5):
        program(*[upload(inputs[0].device, np.ones((rows, 64), np.float32))] * 2, factor=0.5)
        assert driver.launches[-1].grid == (rows, 1, 1)
        assert driver.launches[-1].parameters[3:] == [struct.pack("f", 0.5), struct.pack("q", 64)]


def test_the_same_addresses_with_other_scalars(inputs):
    program, out = small_kernels.dynamic_program("sm_90a"), upload(inputs[0].device, A)
    driver.parameter_sizes += [4, 8]
    for factor in (0.5, 2, 0.5):
        program(*inputs, out=out, factor=factor)
        assert driver.launches[-1].parameters[3] == struct.pack("f", factor)


def test_host_arrays_go_to_the_gpu_and_come_back_poisoned_where_nothing_wrote(inputs):
    result = rockgen.compile(small_kernels.two_launches("sm_90a"))(A, A)
    assert len(driver.launches) == 2
    assert isinstance(result, np.ndarray) and result.shape == A.shape and np.isnan(result).all()


def test_another_gpu_is_refused_by_name():
    program = rockgen.compile(small_kernels.two_launches("sm_90a"))
    with pytest.raises(rockgen.RockgenError, match=r"compiled for sm_90a, but GPU 1 \(Fake Hopper\) is sm_80"):
        program(*[upload(get_device("nvidia", 1), A)] * 2)


def test_the_drivers_log_explains_bad_ptx(inputs):
    plan = rockgen.compile(small_kernels.two_launches("sm_90a")).plan
    broken = replace(plan.steps[0], kernel=replace(plan.steps[0].kernel, binary=b"nonsense"))
    with pytest.raises(rockgen.RockgenError, match="CUDA_ERROR_INVALID_PTX\nptxas: no entry"):
        rockgen.Program(replace(plan, steps=(broken,)))(*inputs)


class Tensor:
    """As much of a torch GPU tensor as the runtime uses."""

    is_cuda, is_nested, requires_grad, layout = True, False, False, "torch.strided"
    device = namedtuple("Device", "type index")("cuda", 0)

    def __init__(self, shape, dtype="torch.float32", device=None, strides=(64, 1), offset=0):
        self.shape, self.dtype, self.stride = shape, dtype, lambda: strides
        address = next(ADDRESSES) + offset
        self.data_ptr = lambda: address


def test_torch_tensors_use_torchs_stream_and_allocator(inputs, monkeypatch):
    allocated, released = [], []

    def allocate(shape, dtype):
        allocated.append(Tensor(shape, dtype))
        return allocated[-1]

    torch = SimpleNamespace(
        Tensor=Tensor,
        float32="torch.float32",
        version=SimpleNamespace(hip=None),
        is_grad_enabled=bool,
        autograd=SimpleNamespace(forward_ad=SimpleNamespace(_current_level=-1)),
        empty_strided=lambda shape, strides, dtype, device: allocate(shape, dtype),
        cuda=SimpleNamespace(
            Stream=namedtuple("Stream", "device"),
            stream=nullcontext,
            device=nullcontext,
            current_device=lambda: 0,
            caching_allocator_alloc=lambda size, device, stream: allocate((size,), "torch.uint8").data_ptr(),
            caching_allocator_delete=released.append,
        ),
        _C=SimpleNamespace(_cuda_getCurrentRawStream=lambda index: STREAM, _are_functorch_transforms_active=bool),
    )
    monkeypatch.setitem(sys.modules, "torch", torch)
    program = rockgen.compile(small_kernels.two_launches("sm_90a"))
    for _ in range(2):
        driver.calls.clear()
        a, b = Tensor((2, 64)), Tensor((2, 64))
        result = program(a, b)
        assert result is allocated[-2] and (result.shape, result.dtype) == (a.shape, a.dtype)
        assert pointers(driver.launches[-2]) == [tensor.data_ptr() for tensor in (a, b, allocated[-1])]
        assert (pointers(driver.launches[-1])[2], driver.launches[-1].stream) == (result.data_ptr(), STREAM)
    assert released == [workspace.data_ptr() for workspace in allocated[1::2]]
    assert len(allocated) == 4 and driver.names() == ["LaunchKernelEx"] * 2
    # The checks that a repeated call skips must not let these through.
    for wrong, message in (
        (Tensor((2, 64), offset=8), "multiple of 16 bytes"),
        (Tensor((2, 64), strides=(1, 2)), "must be contiguous"),
        (Tensor((2, 64), "torch.int32"), "must have type f32"),
        (A, "on the host"),
    ):
        with pytest.raises(rockgen.RockgenError, match=message):
            program(a, wrong)
    with pytest.raises(rockgen.RockgenError, match="overlaps arg1"):
        program(a, b, out=b)
    with pytest.raises(rockgen.RockgenError, match="stream is on GPU 1, but the arrays are on GPU 0"):
        program(a, b, stream=torch.cuda.Stream(a.device._replace(index=1)))
    vars(torch.autograd.forward_ad).update(_current_level=0, unpack_dual=lambda x: SimpleNamespace(tangent=x))
    with pytest.raises(rockgen.RockgenError, match="has a tangent"):
        program(a, b)
    assert len(driver.launches) == 4


def test_a_gpu_takes_older_ptx_that_its_shared_memory_holds():
    hopper, ampere = get_device("nvidia", 0), get_device("nvidia", 1)
    assert [hopper.runs(arch) for arch in ("sm_80", "sm_89", "sm_90a", "sm_100", "gfx90a")] == [True] * 3 + [False] * 2
    assert [ampere.runs(arch) for arch in ("sm_80", "sm_86", "sm_90a")] == [True, False, False]
    assert hopper.driver_version() == "CUDA 13.0"
    (launch, _) = rockgen.compile(small_kernels.two_launches("sm_90a")).plan.launches
    with pytest.raises(rockgen.RockgenError, match=r"needs 200000 bytes of shared memory, .* compile it for sm_80"):
        ampere.load(replace(launch, dynamic_lds_bytes=200_000))
