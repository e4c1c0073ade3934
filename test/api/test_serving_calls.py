"""rockgen.attention on torch's GPU tensors: captured graphs, a growing cache, streams and threads."""

import threading

import numpy as np
import pytest

import rockgen
from support import gpu
from support.serving import attend_call, ints, qkv, random

pytestmark = pytest.mark.gpu


def assert_right(output, *arrays, **options):
    def to_numpy(value):
        return value.cpu().numpy() if hasattr(value, "cpu") else value

    wanted = attend_call(*map(to_numpy, arrays), **{key: to_numpy(item) for key, item in options.items()})
    assert (np.abs(to_numpy(output) - wanted.output) <= 2**-9 * wanted.magnitude).all()


@pytest.mark.parametrize("warm_ups", [0, 3])
def test_a_captured_decode_follows_p_and_the_block_table(warm_ups):
    arrays = random(0, (2, 8, 1, 64), (600, 2, 16, 64), (600, 2, 16, 64))
    indices = {"block_table": np.full((2, 256), -1, np.int32), "last_valid_kv_index": ints(0, 0)}
    program = rockgen.compile_attention(*arrays, **indices, sliding_window_look_back=2000, arch=gpu.ARCH)
    assert len(program.kernels) == 2
    torch = gpu.cuda_torch()
    arrays = [torch.from_numpy(array).cuda() for array in arrays]
    options = {name: torch.from_numpy(array).cuda() for name, array in indices.items()}
    options["sliding_window_look_back"], graph = 2000, torch.cuda.CUDAGraph()
    for _ in range(warm_ups):
        rockgen.attention(*arrays, **options)
    with torch.cuda.graph(graph):
        output = rockgen.attention(*arrays, **options)
    for lasts in ([199, 0], [4095, 2500], [-1, 17]):
        options["last_valid_kv_index"].copy_(torch.tensor(lasts))
        options["block_table"].copy_(torch.randperm(600, device="cuda")[:512].view(2, 256))
        for pages, last in zip(options["block_table"], lasts, strict=True):
            pages[: max(last - 2000, 0) // 16] = pages[last // 16 + 1 :] = -1
        # Had the graph's workspace gone back to the common pool, a replay would write into these.
        others = [torch.zeros(size, device="cuda") for size in (1 << 10, 1 << 14, 1 << 17) for _ in range(8)]
        graph.replay()
        assert_right(output, *arrays, **options)
        assert not any(other.any() for other in others)


def test_a_cache_that_grows_by_concatenation():
    q, k, v = qkv(2, 8, 2, 1, 1100, 64)
    rockgen.compile_attention(q, k, v, prefix_offset=0, arch=gpu.ARCH)
    torch = gpu.cuda_torch()
    q, k, v = (torch.from_numpy(array).cuda() for array in (q, k, v))
    for length in (*range(1, 12), *range(1015, 1035), 1100):
        cache = k[:, :, :length].contiguous(), v[:, :, :length].contiguous()
        with torch.inference_mode():
            output = rockgen.attention(q, *cache, prefix_offset=max(length - 2, 0))
        assert_right(output, q, *cache, prefix_offset=max(length - 2, 0))


def test_prefills_of_every_length_into_a_given_output():
    q, k, v = qkv(1, 4, 2, 400, 400, 64)
    lengths = range(130, 400, 37)
    for length in lengths:
        rockgen.compile_attention(*(array[:, :, :length].copy() for array in (q, k, v)), causal=True, arch=gpu.ARCH)
    torch = gpu.cuda_torch()
    whole = [torch.from_numpy(array).cuda() for array in (q, k, v)]
    for length in lengths:
        arrays = [array[:, :, :length].contiguous() for array in whole]
        out = torch.full_like(arrays[0], torch.nan)
        assert rockgen.attention(*arrays, causal=True, out=out) is out
        assert_right(out, *arrays, causal=True)


def test_threads_on_their_own_streams_share_no_workspace():
    q, k, v = qkv(2, 8, 2, 1, 4000, 64)
    rockgen.compile_attention(q, k, v, prefix_offset=0, arch=gpu.ARCH)
    torch = gpu.cuda_torch()
    arrays, found = [torch.from_numpy(array).cuda() for array in (q, k, v)], {}
    torch.cuda.synchronize()

    def serve(offset, stream):
        with torch.cuda.stream(stream):
            found[offset] = [rockgen.attention(*arrays, prefix_offset=offset) for _ in range(200)]

    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    threads = [threading.Thread(target=serve, args=(3999 - 900 * at, streams[at % 2])) for at in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    torch.cuda.synchronize()
    assert len(found) == 4
    for offset, outputs in found.items():
        assert_right(outputs[0], *arrays, prefix_offset=offset)
        assert all(torch.equal(output, outputs[0]) for output in outputs)
