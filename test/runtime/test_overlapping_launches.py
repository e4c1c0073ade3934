"""However launches are ordered and placed, each computes all its tiles."""

import ctypes
import struct
from functools import partial
from itertools import pairwise

import numpy as np
import pytest

import rockgen
from rockgen.aot import c_files
from rockgen.frontends.flags import parse_problem
from rockgen.runtime.plan import Kernel, Launch
from support import embedding, gpu

pytestmark = pytest.mark.gpu

ROWS, DIM, STREAMS = 300, 128, 8
DEALS = pytest.mark.parametrize("flags", ["", "-split_kv 1"], ids=["counter", "halves"])


class Causal:
    """Q and K are zero, so row i has the mean of V's first i + 1 rows, and an LSE of log(i + 1)."""

    def __init__(self, flags="", batch=400, num_cu=None):
        sizes = f"-g {batch} -seq_len_q {ROWS} -seq_len_k {ROWS} -head_dim_qk {DIM} -head_dim_v {DIM}"
        problem = parse_problem(f"-transK -causal -return_lse {sizes} {flags}")
        self.program = rockgen.compile(problem, arch=gpu.ARCH, num_cu=num_cu)
        assert self.program.plan.report["attentions"][0]["tiling"]["warpgroups"]
        self.torch = torch = gpu.cuda_torch()
        self.inputs = [torch.zeros(buffer.shape, dtype=torch.float16, device="cuda") for buffer in problem.arguments]
        rows = torch.arange(ROWS, device="cuda")
        self.inputs[2][:] = rows[:, None]
        self.output, self.lse = self.program(*self.inputs)
        assert ((self.output - rows[:, None] / 2).abs() < 0.13).all()
        assert ((self.lse - rows.log1p()).abs() < 0.01).all()

    def poisoned(self):
        return [self.torch.full_like(result, self.torch.nan) for result in (self.output, self.lse)]

    def assert_overlapping(self, streams, prepare, rounds=20):
        """All launches share O. Each stream has its own LSE, where no other launch can make up for a skipped tile."""
        torch, output = self.torch, self.poisoned()[0]
        lses = [self.poisoned()[1] for _ in streams]
        launches = [prepare((output, lse)) for lse in lses]
        wrong = torch.zeros(len(streams), dtype=torch.bool, device="cuda")
        torch.cuda.synchronize()
        for round_ in range(rounds):
            for stream, launch, lse, is_wrong in zip(streams, launches, lses, wrong, strict=True):
                with torch.cuda.stream(stream):
                    # The first wait lets the host queue everything, so that the streams run together.
                    torch.cuda._sleep(0 if round_ else 200_000_000)
                    lse.fill_(torch.nan)
                    launch()
                    is_wrong |= (lse != self.lse).any()
        for stream in streams:
            stream.synchronize()
        assert not wrong.any()
        assert torch.equal(output, self.output)

    def streams(self):
        return [self.torch.cuda.Stream(priority=-(number % 2)) for number in range(STREAMS)]

    def as_call(self, out):
        return partial(self.program, *self.inputs, out=out)

    def as_graph(self, out):
        with self.torch.cuda.graph(graph := self.torch.cuda.CUDAGraph()):
            self.program(*self.inputs, out=out)
        return graph.replay

    def as_dlpack(self, out):
        inputs, out = list(map(gpu.Foreign, self.inputs)), list(map(gpu.Foreign, out))
        return lambda: self.program(*inputs, out=out, stream=self.torch.cuda.current_stream().cuda_stream)


@DEALS
@pytest.mark.parametrize(("batch", "num_cu"), [(24, 3), (400, None)], ids=["side-by-side", "whole-chip"])
@pytest.mark.parametrize("route", ["call", "graph", "dlpack"])
def test_launches_that_share_an_out(flags, batch, num_cu, route):
    case = Causal(flags, batch, num_cu)
    case.assert_overlapping(case.streams(), getattr(case, f"as_{route}"))


def test_the_c_code_of_a_saved_program_with_workspaces_that_are_not_clear(tmp_path):
    case = Causal()
    torch = case.torch
    embedding.require_tools("cc")
    case.program.save(tmp_path / "saved")
    for name, text in c_files(rockgen.load(tmp_path / "saved"), "causal").items():
        (tmp_path / name).write_text(text)
    flags = ["-shared", "-fPIC", "-isystem", embedding.headers("nvidia")]
    embedding.run("cc", *flags, tmp_path / "causal.c", "-o", tmp_path / "causal.so")
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    library, loaded = ctypes.CDLL(str(tmp_path / "causal.so")), ctypes.create_string_buffer(256)
    assert library.causal_load(loaded) == 0

    def launch(out, workspace):
        workspace.fill_(77)
        pointers = [tensor.data_ptr() for tensor in (*case.inputs, *out, workspace)]
        stream = torch.cuda.current_stream().cuda_stream
        assert library.causal_launch(loaded, *map(ctypes.c_void_p, [*pointers, stream])) == 0

    workspace = partial(torch.empty, 1024, dtype=torch.int32, device="cuda")
    case.assert_overlapping(case.streams(), lambda out: partial(launch, out, workspace()))
    assert library.causal_unload(loaded) == 0


def streams_on_few_multiprocessors(torch, count, request):
    """Streams of one green context, which has the fewest multiprocessors that the driver gives."""
    from cuda.bindings import driver

    def call(name, *arguments):
        status, *values = getattr(driver, name)(*arguments)
        assert not status, f"{name}: {status}"
        return values[0] if values else None

    device, kind = call("cuCtxGetDevice"), driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    part, *_ = call("cuDevSmResourceSplitByCount", 1, call("cuDeviceGetDevResource", device, kind), 0, 1)
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    context = call("cuGreenCtxCreate", call("cuDevResourceGenerateDesc", [part], 1), device, flags)
    request.addfinalizer(partial(call, "cuGreenCtxDestroy", context))
    assert call("cuGreenCtxGetDevResource", context, kind).sm.smCount <= 16
    streams = []
    for _ in range(count):
        handle = call("cuGreenCtxStreamCreate", context, driver.CUstream_flags.CU_STREAM_NON_BLOCKING, 0)
        request.addfinalizer(partial(call, "cuStreamDestroy", handle))
        streams.append(torch.cuda.ExternalStream(int(handle)))
    request.addfinalizer(torch.cuda.empty_cache)  # torch keeps freed memory by its stream.
    return streams


@DEALS
@pytest.mark.parametrize(("confined", "free"), [(1, 0), (3, 2)], ids=["alone", "among-others"])
def test_a_launch_confined_to_a_few_multiprocessors(flags, confined, free, request):
    """Most of its workgroups start only when others have ended."""
    case = Causal(flags)
    streams = streams_on_few_multiprocessors(case.torch, confined, request) + case.streams()[:free]
    case.assert_overlapping(streams, case.as_call, rounds=5)


@pytest.mark.parametrize("captured", [False, True], ids=["calls", "graph"])
@pytest.mark.parametrize("batch", [2, 200], ids=["no-counter", "counter"])
def test_a_chain_of_dynamic_calls(batch, captured):
    """Each call's V is the last one's O, and each takes over the last one's workspace."""
    shape = batch, 1, 1024, DIM
    rockgen.compile_attention(*[np.empty(shape, np.float16) for _ in "qkv"], causal=True, arch=gpu.ARCH)
    torch = gpu.cuda_torch()
    q, k, first = torch.randn(3, *shape, dtype=torch.float16, device="cuda")
    values = torch.empty(9, *shape, dtype=torch.float16, device="cuda")

    def chain(after_each=lambda: None):
        values.fill_(torch.nan)
        values[0].copy_(first)
        for v, out in pairwise(values):
            rockgen.attention(q, k, v, causal=True, out=out)
            after_each()

    chain(torch.cuda.synchronize)
    expected = values.clone()
    if captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            chain()
    for _ in range(10):
        torch.cuda._sleep(20_000_000)
        graph.replay() if captured else chain()
        assert torch.equal(values, expected)


# Lets the next kernel start at once, and clears a word ten million cycles later.
LATE_WRITER = """
.version 8.0
.target sm_90a
.address_size 64
.visible .entry late(.param .u64 word) {
  .reg .u64 %end, %now, %word;
  .reg .pred %early;
  griddepcontrol.launch_dependents;
  mov.u64 %end, %clock64;
  add.u64 %end, %end, 10000000;
spin:
  mov.u64 %now, %clock64;
  setp.lt.u64 %early, %now, %end;
  @%early bra spin;
  ld.param.u64 %word, [word];
  st.global.u32 [%word], 0;
  ret;
}
"""


@pytest.mark.parametrize("batch", [2, 200], ids=["no-counter", "counter"])
def test_a_launch_that_may_start_early_waits_for_its_inputs(batch):
    shape = batch, 1, 1024, DIM
    rockgen.compile_attention(*[np.empty(shape, np.float16) for _ in "qkv"], causal=True, arch=gpu.ARCH)
    torch = gpu.cuda_torch()
    q, k, v = torch.zeros(3, *shape, dtype=torch.float16, device="cuda")
    kernel = Kernel("late", LATE_WRITER.encode(), LATE_WRITER, (1, 1, 1), (1, 1, 1), 0)
    write_late = gpu.require().load(Launch(kernel, (), (0,)))
    for _ in range(5):
        v[0, 0, 0, :2] = 1000
        write_late(kernel.grid, torch.cuda.current_stream().cuda_stream, struct.pack("Q", v.data_ptr()))
        assert not rockgen.attention(q, k, v, causal=True).any()
