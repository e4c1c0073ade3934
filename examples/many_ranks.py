"""One sequence over two processes: a ring prefill, and then a decode step over a cache that they share out.

It runs on the CPU with gloo. For GPUs, use "nccl" and put each rank's tensors on its own.
"""

import tempfile

import torch
import torch.distributed as dist

import rockgen
from rockgen.torch.distributed import ring_attention, ring_positions, sharded_attention

RANKS, LENGTH = 2, 40


def run(rank: int, folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=RANKS, rank=rank)
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, LENGTH, 32).half()
    whole = rockgen.attention(q, k, v, causal=True)

    own = ring_positions(LENGTH)
    prefill = ring_attention(q[:, :, own], k[:, :, own], v[:, :, own], length=LENGTH, causal=True)
    torch.testing.assert_close(prefill, whole[:, :, own], atol=2e-3, rtol=2e-3)

    # With no mask the order of the keys does not matter, so they can stay where the prefill had them.
    decode = sharded_attention(q[:, :, -1:], k[:, :, own], v[:, :, own], shard_start=0)
    torch.testing.assert_close(decode, whole[:, :, -1:], atol=2e-3, rtol=2e-3)
    print(f"rank {rank}: prefill and decode match one process")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (folder,), RANKS)
