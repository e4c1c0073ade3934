"""What each rank of a group checks against one process's result. Run as a script, it starts the groups."""

import fcntl
import sys
from datetime import timedelta
from itertools import groupby, pairwise
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh

import rockgen.driver.pipeline
import rockgen.torch
from rockgen import RockgenError
from rockgen.torch.distributed import ring_attention, ring_positions, sharded_attention

IS_FULL = "--full" in sys.argv
SINKS, SLOPES = torch.tensor([0.5, -1.0, 2.0, 0.0]), torch.tensor([0.1, 0.2, 0.05, 0.3])


def draw(batch, rows, keys, heads=4, kv_heads=2):
    torch.manual_seed(0)
    return torch.randn(batch, heads, rows, 16).half(), *torch.randn(2, batch, kv_heads, keys, 16).half()


def one_process(q, k, v, visible, offset=0, sinks=None, alibi_slopes=None):
    """`visible` takes how far each key is ahead of its row's diagonal, and the key's index."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    keys = torch.arange(k.shape[2])
    ahead = keys - torch.arange(q.shape[2])[:, None] - offset
    scores = q.double() @ k.mT / 4 - (0 if alibi_slopes is None else alibi_slopes[:, None, None] * ahead.abs())
    scores = scores.masked_fill(~visible(ahead, keys), -torch.inf)
    lse = scores.logsumexp(-1) if sinks is None else scores.logsumexp(-1).logaddexp(sinks[:, None])
    return ((scores - lse[..., None]).exp().nan_to_num() @ v).half(), lse.float()


def assert_same(found, wanted):
    torch.testing.assert_close(tuple(found), tuple(wanted), atol=2e-3, rtol=2e-3)


def shard_of(group):
    """Uneven, and with four ranks one has no keys."""
    cuts = {2: (0, 9, 40), 3: (0, 9, 26, 40), 4: (0, 9, 9, 26, 40)}[group.size()]
    return slice(*list(pairwise(cuts))[group.rank()])


def decode_with_a_window_that_leaves_a_rank_empty(group):
    (q, k, v), own, last = draw(2, 1, 40), shard_of(group), torch.tensor([38, 27])
    masks = {"last_valid_kv_index": last, "sliding_window_look_back": 14, "sinks": SINKS, "return_lse": True}
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as exchange:
        found = sharded_attention(q, k[:, :, own], v[:, :, own], shard_start=own.start, group=group, **masks)
    assert [call.args[1].nbytes for call in exchange.call_args_list] == [4 * 2 * 4 * (16 + 1)]
    ends = last.view(2, 1, 1, 1)
    assert_same(found, one_process(q, k, v, lambda _, keys: (keys <= ends) & (keys >= ends - 14), sinks=SINKS))


def speculation_on_pages_with_spare_room(group):
    (q, k, v), own = draw(1, 3, 40), shard_of(group)
    pools = torch.full((2, 2, 32, 16), torch.nan).half()
    pools[:, :, : own.stop - own.start] = torch.cat([k, v])[:, :, own]
    pools = pools.unflatten(2, (2, 16)).transpose(1, 2).flip(1)
    shard = {"shard_start": own.start, "shard_length": own.stop - own.start, "block_table": torch.tensor([[1, 0]])}
    masks = {"causal": "bottom_right", "last_valid_kv_index": 27, "causal_look_back": 20, "alibi_slopes": SLOPES}
    found = sharded_attention(q, *pools, group=group, return_lse=True, **shard, **masks)
    assert_same(found, one_process(q, k, v, lambda ahead, _: (ahead <= 0) & (ahead >= -20), 25, alibi_slopes=SLOPES))


def check_ring(group, length, visible, masks, **scores):
    whole, own = draw(1, length, length), ring_positions(length, group)
    found = ring_attention(
        *(x[:, :, own] for x in whole), length=length, group=group, return_lse=True, **masks, **scores
    )
    assert_same(found, (x[:, :, own] for x in one_process(*whole, visible, **scores)))


def causal_ring_is_balanced_and_overlapped(group):
    events, attention, start = [], rockgen.attention, dist.batch_isend_irecv

    def attend(q, k, v, **options):
        visible = torch.ones(q.shape[2], k.shape[2]).tril(options["prefix_offset"])
        events.append(int(visible.sum()))
        return attention(q, k, v, **options)

    def transfer(operations):
        events.append("start")
        return [mock.Mock(wait=lambda work=work: (events.append("wait"), work.wait())) for work in start(operations)]

    with mock.patch.object(rockgen, "attention", attend), mock.patch.object(dist, "batch_isend_irecv", transfer):
        check_ring(group, 10 * group.size(), lambda ahead, _: ahead <= 0, {"causal": True})
    assert sum(event for event in events if isinstance(event, int)) == 5 * (10 * group.size() + 1)  # An equal share.
    assert [type(after) for event, after in pairwise(events) if event == "start"] == [int] * (group.size() - 1)


def uneven_ring_with_a_window(group):
    masks = {"causal_look_back": 11}
    check_ring(group, 43, lambda ahead, _: (ahead <= 0) & (ahead >= -11), masks, sinks=SINKS, alibi_slopes=SLOPES)


def ring_with_no_mask_and_empty_ranks(group):
    for length in (1, 2 * group.size()):
        check_ring(group, length, lambda _, keys: keys >= 0, {})


def gradients_of(results, inputs, weights):
    return torch.autograd.grad(sum((x * w).sum() for x, w in zip(results, weights, strict=True)), inputs)


@torch.enable_grad()
def ring_trains_with_its_transfers_overlapped(group):
    length, events, backward, start = 21, [], rockgen.attention_backward, dist.batch_isend_irecv
    whole, own = draw(1, length, length), ring_positions(length, group)
    weights = torch.randn(1, 4, length, 16).half(), torch.randn(1, 4, length)
    whole = [x.clone().requires_grad_() for x in (*whole, SINKS)]
    parts = [x.detach()[:, :, own].requires_grad_() for x in whole[:3]] + whole[3:]
    results = ring_attention(*parts[:3], length=length, group=group, causal=True, sinks=parts[3], return_lse=True)

    def transfer(operations):
        return [mock.Mock(wait=lambda work=work: (events.append("wait"), work.wait())) for work in start(operations)]

    with (
        mock.patch.object(rockgen, "attention_backward", lambda *x, **o: events.append("work") or backward(*x, **o)),
        mock.patch.object(dist, "batch_isend_irecv", lambda given: events.append("start") or transfer(given)),
    ):
        *found, d_sinks = gradients_of(results, parts, [x[:, :, own] for x in weights])
    dist.all_reduce(d_sinks, group=group)
    wanted = gradients_of(one_process(*whole[:3], lambda ahead, _: ahead <= 0, sinks=whole[3]), whole, weights)
    torch.testing.assert_close(
        [*found, d_sinks], [*(x[:, :, own] for x in wanted[:3]), wanted[3]], atol=8e-3, rtol=4e-3
    )
    assert [event for event, _ in groupby(events)].count("work") == group.size()


@torch.enable_grad()
def ring_drops_other_weights_in_each_pair_of_chunks(group):
    length = 4 * group.size()
    own = ring_positions(length, group)
    torch.manual_seed(0)
    q, v = torch.zeros(1, 8, len(own), 16).half(), torch.eye(16)[own].repeat(1, 8, 1, 1).half().requires_grad_()
    weights = ring_attention(q, q, v, length=length, group=group, dropout_p=0.5)
    (dv,) = torch.autograd.grad(weights, v, v.detach())
    whole = torch.zeros(8, 16, 16).index_copy(1, own, weights[0].detach().float())
    dist.all_reduce(whole, group=group)
    assert_same([dv[0].float()], [whole.mT[:, own]])
    chunks = 2 * group.size()
    blocks = whole[:, :length, :length].unflatten(2, (chunks, -1)).unflatten(1, (chunks, -1)).permute(1, 3, 0, 2, 4)
    assert len(blocks.flatten(2).flatten(0, 1).unique(dim=0)) == chunks**2 and 0.4 < blocks.bool().float().mean() < 0.6


@torch.enable_grad()
def dtensors_train(group):
    mesh, whole = (
        dist.DeviceMesh.from_group(group, "cpu"),
        [x.clone().requires_grad_() for x in (*draw(4, 5, 9, 4, 1), SINKS)],
    )
    wanted = torch.autograd.grad(one_process(*whole[:3], lambda _, keys: keys >= 0, sinks=whole[3])[0].sum(), whole)
    for placement in (Shard(1), *[Shard(0)] * IS_FULL):
        parts = [distribute_tensor(x, mesh, own) for x, own in zip(whole, ([placement], None, None), strict=False)]
        output = rockgen.attention(*parts, sinks=whole[3])
        *found, d_sinks = torch.autograd.grad(output.full_tensor().sum(), [*parts, whole[3]])
        assert [x.placements for x in found] == [x.placements for x in parts]
        torch.testing.assert_close([*(x.full_tensor() for x in found), d_sinks], list(wanted), atol=8e-3, rtol=4e-3)


def dtensors_drop_the_same_weights_only_in_replicas(group):
    mesh, q = dist.DeviceMesh.from_group(group, "cpu"), torch.zeros(1, 4, 4, 16).half()
    k, v = q.new_zeros(1, 4, 16, 16), torch.eye(16).repeat(1, 4, 1, 1).half()
    for placement, seed in ((Replicate(), group.rank()), (Shard(1), 0)):
        torch.manual_seed(seed)
        own = rockgen.attention(DTensor.from_local(q, mesh, [placement]), *(x[:, :1] for x in (k, v)), dropout_p=0.5)
        parts = [q.clone() for _ in range(group.size())]
        dist.all_gather(parts, own.to_local(), group=group)
        assert torch.equal(*parts[:2]) == placement.is_replicate()


def check_dtensors(mesh, placements, kv_heads, attention=rockgen.attention):
    heads = 2 * kv_heads if kv_heads > 1 else 5  # Five heads make uneven shards.
    whole, last = draw(3, 1, 20, heads, kv_heads), torch.tensor([19, 3, 11])
    q, k, v = (distribute_tensor(x, mesh, own) for x, own in zip(whole, (placements, placements, None), strict=True))
    sinks = torch.linspace(-1, 1, heads)
    found = attention(q, k, v, last_valid_kv_index=last, sinks=sinks, return_lse=True)
    assert all(list(result.placements) == placements for result in found)
    wanted = one_process(*whole, lambda _, keys: keys <= last.view(3, 1, 1, 1), sinks=sinks)
    assert_same((result.full_tensor() for result in found), wanted)


def dtensors_by_batch_and_by_head(group):
    mesh = dist.DeviceMesh.from_group(group, "cpu")
    check_dtensors(mesh, [Shard(0)], 2)
    check_dtensors(mesh, [Shard(1)], group.size())
    if IS_FULL:
        check_dtensors(mesh, [Shard(1)], 1)
    if group.size() == 4:
        check_dtensors(init_device_mesh("cpu", (2, 2)), [Shard(0), Shard(1)], 2)
    if group.size() == 2 and IS_FULL:
        check_dtensors(mesh, [Shard(1)], 2, torch.compile(rockgen.torch.attention, backend="aot_eager", fullgraph=True))
        whole = draw(3, 1, 20)
        found = rockgen.torch.scaled_dot_product_attention(
            *(distribute_tensor(x, mesh, [Shard(1)]) for x in whole), enable_gqa=True
        )
        assert_same([found.full_tensor()], one_process(*whole, lambda _, keys: keys >= 0)[:1])


def refusals(group):
    mesh, (q, k, v) = dist.DeviceMesh.from_group(group, "cpu"), draw(1, 12, 12, 10, 5)
    by_head, by_row = (DTensor.from_local(q, mesh, [Replicate()]).redistribute(mesh, [Shard(at)]) for at in (1, 2))
    learned = torch.zeros((), requires_grad=True)
    for call, message in (
        (lambda: rockgen.torch.attention(by_head, k, v), "do not divide k's 5"),
        (lambda: rockgen.torch.attention(by_row, k, v), "use rockgen.torch.distributed"),
        (torch.enable_grad()(lambda: sharded_attention(q + learned, k, v, shard_start=0, group=group)), "has none"),
        (lambda: ring_attention(q, k, v, length=12, group=group), "ring_positions"),
        (lambda: sharded_attention(q, k, v, shard_start=0, group=group, key_ranges=q), "key_ranges cannot"),
        (lambda: sharded_attention(q, k, v, shard_start=0, group=group, causal="bottom_right"), "needs last_valid"),
    ):
        with pytest.raises(RockgenError, match=message):
            call()


SIZES = (2, 3, 4)
# With --full every case runs at every size.
CASES = {
    decode_with_a_window_that_leaves_a_rank_empty: SIZES,
    speculation_on_pages_with_spare_room: (),
    causal_ring_is_balanced_and_overlapped: (3,),
    uneven_ring_with_a_window: (2,),
    ring_with_no_mask_and_empty_ranks: (),
    ring_trains_with_its_transfers_overlapped: (3,),
    ring_drops_other_weights_in_each_pair_of_chunks: (),
    dtensors_by_batch_and_by_head: (2,),
    dtensors_train: (),
    dtensors_drop_the_same_weights_only_in_replicas: (),
    refusals: (2,),
}
RUN_PROGRAM = rockgen.Program.__call__


def compile_in_turn(lock):
    """So one rank compiles each kernel, and the others find it in the cache."""
    cached_plan = rockgen.driver.cached_plan

    def in_turn(*arguments):
        with lock.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            return cached_plan(*arguments)

    rockgen.driver.cached_plan = in_turn


def run_rank(rank, store):
    compile_in_turn(Path(f"{store}.lock"))
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    dist.init_process_group("gloo", f"file://{store}", timedelta(minutes=5), max(SIZES), rank)
    for size in SIZES:
        # The last ranks, so that a rank's number in its group is not its global one.
        group = dist.new_group(range(max(SIZES) - size, max(SIZES)))
        cases = [case for case, sizes in CASES.items() if IS_FULL or size in sizes]
        for case in cases if rank >= max(SIZES) - size else ():
            with mock.patch.object(rockgen.Program, "__call__", autospec=True, side_effect=RUN_PROGRAM) as ran:
                case(group)
            assert ran.called or case is refusals
            if rank == max(SIZES) - 1:
                print(case.__name__, size, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forked ranks import torch and the compiler once between them.
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1],), max(SIZES), start_method="fork")
