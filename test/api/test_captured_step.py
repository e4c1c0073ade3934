"""An engine's step, captured once in a CUDA graph, follows the batch that its tensors hold at each replay."""

import numpy as np
import pytest

import rockgen
from rockgen.verify.appends import appended
from support import gpu
from support.serving import ints, random, reference

pytestmark = pytest.mark.gpu

TOKENS, SEQUENCES, PAGES, PAGE = 160, 20, 32, 16
# The new tokens of each sequence. The rest of the tokens and of the sequences are padding.
STEPS = ([150, 3], [1, 1, 140, 7], [1] * 20, [0, 4, 1, 0, 100], [], [130, 1, 1])


def step(arch, pools, projected, slots, starts, lasts, table):
    scales = {"k_scale": 0.03, "v_scale": 0.04, "arch": arch}
    rockgen.append_kv(*pools, projected[:, 8:10], projected[:, 10:], slots, **scales)
    options = {"cu_seqlens_q": starts, "last_valid_kv_index": lasts, "block_table": table, "causal": "bottom_right"}
    return rockgen.attention(projected[:, :8], *pools, **options, **scales)


def batches(table):
    lengths = np.zeros(SEQUENCES, np.int32)
    for seed, counts in enumerate(STEPS):
        counts, slots = ints(*counts, *[0] * (SEQUENCES - len(counts))), np.full(TOKENS, -1)
        starts = ints(0, *counts.cumsum())
        for pages, start, count, length in zip(table, starts, counts, lengths, strict=False):
            keys = length + np.arange(count)
            slots[start : start + count] = pages[keys // PAGE] * PAGE + keys % PAGE
        lengths = lengths + counts
        yield random(seed, (TOKENS, 12, 64))[0], slots, starts, lengths - 1, table


def test_replays_on_changing_batches():
    pools = np.zeros((2, SEQUENCES * PAGES, 2, PAGE, 64), np.int8)
    table = np.random.default_rng(0).permutation(len(pools[0])).reshape(SEQUENCES, PAGES).astype(np.int32)
    first = next(batches(table))
    rockgen.precompile(lambda *_: step(gpu.ARCH, pools, *first), max_batch=1, max_rows=1, max_keys=1, jobs=1)
    torch = gpu.cuda_torch()
    on_gpu, *inputs = (torch.tensor(array, device="cuda") for array in (pools, *first))
    for _ in range(3):  # The capture then takes the fast path.
        step(None, on_gpu.clone(), *inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = step(None, on_gpu, *inputs)
    for batch in batches(table):
        for tensor, array in zip(inputs, batch, strict=True):
            tensor.copy_(torch.from_numpy(array))
        graph.replay()
        projected, slots, starts, lasts, _ = batch
        for pool, new, scale in zip(pools, (projected[:, 8:10], projected[:, 10:]), (0.03, 0.04), strict=True):
            pool[...] = appended(pool, new, slots, scale)
        np.testing.assert_array_equal(on_gpu.cpu().numpy(), pools)
        options = {"cu_seqlens_q": starts, "last_valid_kv_index": lasts, "block_table": table, "causal": "bottom_right"}
        wanted = reference(projected[:, :8], *pools, **options, k_scale=0.03, v_scale=0.04)[0]
        np.testing.assert_allclose(output.cpu().numpy(), wanted, atol=5e-3)
