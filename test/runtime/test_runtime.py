"""The CUDA runtime on a GPU. Each test compiles before it asks for the GPU, so that --compile-ahead sees it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rockgen
from support import gpu, small_kernels

pytestmark = pytest.mark.gpu

KEYS, DIM = 4096, 64
DECODE = rockgen.Problem(
    g=2,
    num_heads_q=4,
    seq_len_q=1,
    seq_len_k=KEYS,
    head_dim_qk=DIM,
    head_dim_v=DIM,
    trans_k=True,
    last_valid_kv_index=[0, 0],
)


@pytest.fixture(scope="module")
def program():
    program = rockgen.compile(DECODE, arch=gpu.ARCH)
    assert program.plan.workspaces, "these tests are about a program that splits the keys"
    return program


@pytest.fixture
def torch(program):
    return gpu.cuda_torch()


def ramp(torch, lasts):
    """O is the mean of the kept keys' indices, which is P / 2."""
    q, k, v = (torch.zeros(buffer.shape, dtype=torch.float16, device="cuda") for buffer in DECODE.arguments[:3])
    v[:] = torch.arange(KEYS, device="cuda")[:, None]
    return [q, k, v, torch.tensor(lasts, dtype=torch.int32, device="cuda")]


def assert_means(output, lasts):
    expected = np.broadcast_to(np.float32(lasts)[:, None] / 2, (2, 4 * DIM))
    np.testing.assert_allclose(output.float().cpu().numpy().reshape(2, -1), expected, rtol=1e-3)


def hold_stream(torch):
    """Keeps the current stream busy for about a tenth of a second."""
    torch.cuda._sleep(200_000_000)


def test_a_captured_graph_reads_p_at_each_replay(program, torch):
    inputs, graph = ramp(torch, [0, 0]), torch.cuda.CUDAGraph()
    # Not even the first call, which loads the kernels, needs to come before the capture.
    fresh = rockgen.Program(program.plan)
    with torch.cuda.graph(graph):
        output = fresh(*inputs)
    del fresh
    for lasts in ([199, 0], [1, 2000]):
        inputs[3].copy_(torch.tensor(lasts))
        graph.replay()
        assert_means(output, lasts)


def test_a_call_follows_the_current_stream_and_does_not_wait(program, torch):
    inputs, stream, lasts = ramp(torch, [0, 0]), torch.cuda.Stream(), torch.tensor([50, 700], device="cuda")
    with torch.cuda.stream(stream):
        stream.wait_stream(torch.cuda.default_stream())
        inputs[3].copy_(lasts * 0)
        program(*inputs)
        hold_stream(torch)
        inputs[3].copy_(lasts)
        current = program(*inputs)
    named = [program(*inputs, stream=spelling) for spelling in (stream, stream.cuda_stream)]
    assert not stream.query()
    stream.synchronize()
    for output in (current, *named):
        assert_means(output, [50, 700])


def test_two_streams_and_threads_share_nothing(program, torch):
    work = [(torch.cuda.Stream(), lasts, ramp(torch, lasts)) for lasts in ([2000, 10], [30, 1500])]
    torch.cuda.synchronize()
    together = threading.Barrier(2)

    def run(stream, lasts, inputs):
        with torch.cuda.stream(stream):
            together.wait()
            hold_stream(torch)
            outputs = [program(*inputs) for _ in range(100)]
            stream.synchronize()
            for output in outputs:
                assert_means(output, lasts)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, *zip(*work, strict=True)))


def test_a_call_allocates_only_its_output_and_one_workspace(program, torch):
    inputs = ramp(torch, [9, 9])
    out = program(*inputs)
    for keywords, allocations in (({}, 2), ({"out": out}, 1)):
        before, held = torch.cuda.memory_stats()["allocation.all.allocated"], torch.cuda.memory_allocated()
        program(*inputs, **keywords)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] - before == allocations
        assert torch.cuda.memory_allocated() == held


def test_dlpack(program, torch):
    inputs = [gpu.Foreign(tensor) for tensor in ramp(torch, [11, 400])]
    assert_means(torch.from_dlpack(program(*inputs)), [11, 400])
    out = torch.empty(DECODE.results[0].shape, dtype=torch.float16, device="cuda")
    program(*inputs, out=gpu.Foreign(out))
    assert_means(out, [11, 400])


def test_cupy_arrays_give_a_cupy_array(program, torch):
    cupy = pytest.importorskip("cupy")
    inputs = [cupy.asarray(tensor.cpu().numpy()) for tensor in ramp(torch, [11, 400])]
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        output = program(*inputs)
        assert isinstance(output, cupy.ndarray)
        assert_means(torch.from_numpy(output.get()), [11, 400])


def test_host_arrays_and_a_saved_program(program, torch, tmp_path):
    program.save(tmp_path / "decode")
    output = rockgen.load(tmp_path / "decode")(*(tensor.cpu() for tensor in ramp(torch, [3, 1000])))
    assert not output.is_cuda
    assert_means(output, [3, 1000])


def test_p_may_be_a_slice(program, torch):
    *inputs, lasts = ramp(torch, [0, 20, 40])
    assert_means(program(*inputs, lasts[1:]), [20, 40])


def test_wrong_inputs(program, torch):
    q, k, v, lasts = ramp(torch, [1, 1])
    program(q, k, v, lasts)
    misaligned = torch.zeros(k.numel() + 1, dtype=k.dtype, device="cuda")[1:].view(k.shape)
    for wrong, message in (
        (k[:, 1:], "k must have shape"),
        (k.float(), "k must have type f16, got f32"),
        (k.mT.contiguous().mT, "k must be contiguous"),
        (k.cpu(), "q is on GPU 0, k on the host"),
        (None, "k on the host"),
        (misaligned, "k must start at a multiple of 16 bytes"),
        (k.clone().requires_grad_(), "k requires a gradient"),
    ):
        with pytest.raises(rockgen.RockgenError, match=message):
            program(q, wrong, v, lasts)
    with pytest.raises(rockgen.RockgenError, match="overlaps q"):
        program(q, k, v, lasts, out=q)


def test_a_program_for_another_gpu_is_refused():
    other = rockgen.compile(small_kernels.two_launches(), arch="gfx942")
    x = gpu.cuda_torch().zeros(2, 64, device="cuda")
    with pytest.raises(rockgen.RockgenError, match=r"compiled for gfx942, but GPU 0 .* is sm_90a"):
        other(x, x)


def test_a_constant_is_uploaded_even_inside_a_capture():
    body = f"  %c = arith.constant dense<7.0> : {small_kernels.T}\n"
    body += small_kernels.add("%r", "%a", "%c", attributes=", dynamicLdsBytes = 200000")
    program = rockgen.compile(small_kernels.graph(body, arch=gpu.ARCH), arch=gpu.ARCH)
    torch = gpu.cuda_torch()
    x, graph = torch.randn(2, 64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = program(x, x)
    graph.replay()
    assert torch.equal(output, x + 7)


def test_dynamic_extents_strides_and_scalars():
    program = small_kernels.dynamic_program(gpu.ARCH)
    torch = gpu.cuda_torch()
    wide = torch.randn(9, 80, device="cuda")
    for a, factor in ((wide[:, :64], 2), (wide[::4, 16:], 2), (wide[::4, 16:], -1), (wide[:0, :64], 1)):
        assert torch.equal(program(a, torch.ones_like(a).contiguous(), factor=factor), a + factor)
