"""GPU tensors go to the kernels as they lie, and a repeated call skips no check that matters."""

import numpy as np
import pytest

import rockgen
from support import gpu
from support.serving import ints, qkv, reference

pytestmark = pytest.mark.gpu


def shifted(array):
    return np.append(array[0, 0, 0, :1], array)[1:].reshape(array.shape)


def assert_close(found, wanted):
    np.testing.assert_allclose(found.cpu().numpy(), wanted, atol=2e-3)


def test_calls_that_differ_only_in_their_addresses():
    q, k, v = qkv(2, 4, 2, 1, 300, 64)
    lasts = ints(299, 40)
    for keys, values in ((k, v), (shifted(k), v), (k, k)):
        rockgen.compile_attention(q, keys, values, last_valid_kv_index=lasts, arch=gpu.ARCH)
    torch = gpu.cuda_torch()
    on_gpu = [torch.from_numpy(array).cuda() for array in (q, k, v, lasts)]
    moved = torch.cat([on_gpu[1].new_zeros(1), on_gpu[1].flatten()])[1:].view(k.shape)
    for keys, values in ((on_gpu[1], on_gpu[1]), on_gpu[1:3], (moved, on_gpu[2])) * 2:
        wanted = reference(q, k, values.cpu().numpy(), last_valid_kv_index=lasts)[0]
        for given in (on_gpu[3], lasts.tolist()):
            assert_close(rockgen.attention(on_gpu[0], keys, values, last_valid_kv_index=given), wanted)


def test_a_strided_cache_is_not_copied():
    q, k, v = qkv(2, 4, 2, 150, 4096, 64)
    k, v = (np.ascontiguousarray(array.swapaxes(1, 2)).swapaxes(1, 2) for array in (k, v))
    # So few rows would split their keys, and need a workspace.
    rockgen.compile_attention(q, k, v, arch=gpu.ARCH, split_kv=1)
    torch = gpu.cuda_torch()
    tensors = [torch.from_numpy(array).cuda() for array in (q, k, v)]
    out = torch.empty(2, 150, 4, 64, dtype=torch.float16, device="cuda").transpose(1, 2)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert not tensors[1].is_contiguous() and rockgen.attention(*tensors, out=out, split_kv=1) is out
    assert torch.cuda.max_memory_allocated() == before
    assert_close(out, reference(q, k, v)[0])
    for wrong, message in (({"out": tensors[0]}, "overlaps q"), ({"sinks": torch.zeros(4)}, "on one device")):
        with pytest.raises(rockgen.RockgenError, match=message):
            rockgen.attention(*tensors, **wrong)


def test_merge():
    outputs, lses = np.float16([[[1] * 8], [[3] * 8]]), np.float32([[0], [np.log(3)]])
    rockgen.merge_attention(outputs, lses, arch=gpu.ARCH)
    torch = gpu.cuda_torch()
    output, lse = rockgen.merge_attention(*(list(torch.from_numpy(array).cuda()) for array in (outputs, lses)))
    assert_close(output, [[2.5] * 8])
    assert_close(lse, [np.log(4)])
