"""Attention as people write it in PyTorch, exported by torch-mlir."""

import math

import numpy as np
import pytest

import rockgen
from support.matching import as_tuple, only_attention

torch = pytest.importorskip("torch")
fx = pytest.importorskip("torch_mlir.fx")
sdpa = torch.nn.functional.scaled_dot_product_attention
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

LOWEST = torch.finfo(torch.float32).min
TRIANGLE = torch.ones(1, 1, 8, 8).tril()


def keys():
    return torch.arange(6)


def rows():
    return torch.arange(3)[:, None]


def repeated(x):
    return x.repeat_interleave(2, dim=1)


def with_scores(change):
    def attend(q, k, v, p):
        return change(q @ repeated(k).mT / math.sqrt(8), p.view(-1, 1, 1, 1)).softmax(-1) @ repeated(v)

    return attend


def grouped_einsum(q, k, v, p):
    scores = torch.einsum("bhgqd,bhkd->bhgqk", q.view(2, 2, 2, 3, 8), k)
    scores = (5 * torch.tanh(scores / 5) - 0.5 * (keys() - rows()).abs()).masked_fill(keys() > rows(), -math.inf)
    return torch.einsum("bhgqk,bhkd->bqhgd", scores.softmax(-1), v), scores.logsumexp(-1)


def divided_last(q, k, v, p):
    scores = q @ k[:, torch.arange(4) // 2].mT
    weights = torch.exp2((scores - scores.amax(-1, keepdim=True)) * 0.3)
    return weights @ repeated(v) / weights.sum(-1, keepdim=True).clamp(min=1e-20)


def guarded(q, k, v, p):
    hidden = keys() >= p.view(-1, 1, 1, 1) - 1
    return (q @ repeated(k).mT).masked_fill(hidden, -math.inf).softmax(-1).nan_to_num() @ repeated(v)


def broadcast_sums(q, k, v, p):
    scores = (q[:, :, :1] * repeated(k)).sum(-1).masked_fill(keys() > p.view(-1, 1, 1), -math.inf)
    return (scores.softmax(-1)[..., None] * repeated(v)).sum(-2)


def packed_sequences(s, p):
    positions = keys()[None]
    sequence = (torch.diff(positions, prepend=positions[:, :1] - 1) != 1).cumsum(-1)
    kept = (keys() <= rows()) & (sequence[0, rows()] == sequence[0, keys()])
    return s + torch.where(kept, 0.0, LOWEST)


WINDOW, BOTTOM_RIGHT = {"P": True, "L": 3}, {"causal": True, "offset": True}
RUN = {
    "window": (
        with_scores(lambda s, p: s.masked_fill(keys() > p, -math.inf).masked_fill(keys() < p - 3, -math.inf)),
        WINDOW,
    ),
    "sdpa causal": (lambda q, k, v, p: sdpa(q, k, v, is_causal=True, enable_gqa=True), {"causal": True}),
    "grouped einsum": (grouped_einsum, {"causal": True}),
    "divided last": (divided_last, {}),
    "guarded": (guarded, {"P": True}),
    "broadcast sums": (broadcast_sums, {"P": True}),
}
FOLD = {
    "sdpa mask": (lambda q, k, v, p: sdpa(q, k, v, keys() < p.view(-1, 1, 1, 1), enable_gqa=True), {"P": True}),
    "clamped window": (
        with_scores(lambda s, p: s.where((keys() <= p) & (keys() >= (p - 3).clamp(min=0)), LOWEST)),
        WINDOW,
    ),
    "buffer": (with_scores(lambda s, p: s.masked_fill(TRIANGLE[:, :, 3:6, :6] == 0, -1e9)), BOTTOM_RIGHT),
    "cache positions": (
        with_scores(lambda s, p: s + torch.full((3, 6), LOWEST).triu(1) * (keys() > rows() + 3)),
        BOTTOM_RIGHT,
    ),
    "blend": (
        with_scores(lambda s, p: s * TRIANGLE[0, 0, :3, :6] - 1e4 * (1 - TRIANGLE[0, 0, :3, :6])),
        {"causal": True},
    ),
    "both sides": (
        with_scores(lambda s, p: s.masked_fill((keys() - rows()).abs() > 1, -math.inf)),
        BOTTOM_RIGHT | {"C": 2},
    ),
    "packed sequences": (with_scores(packed_sequences), {"causal": True}),
    "maximum twice": (with_scores(lambda s, p: s - s.amax(-1, keepdim=True)), {}),
}


def exported(attend, inputs):
    class Attention(torch.nn.Module):
        def forward(self, *arguments):
            return attend(*arguments)

    return str(fx.export_and_import(Attention(), *inputs, output_type="tosa"))


def folded(attend, masks):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(2, heads, length, 8, generator=generator) for heads, length in ((4, 3), (2, 6), (2, 6))]
    inputs.append(torch.tensor([1, 5]))
    text = exported(attend, inputs)
    found = only_attention(text)
    assert (found.masks, found.unfolded, found.batch, found.heads) == (masks, [], 2, (4, 2, 2))
    return text, inputs


@pytest.mark.parametrize("name", FOLD)
def test_folds(name):
    folded(*FOLD[name])


@pytest.mark.parametrize("name", RUN)
def test_folds_and_gives_eager_values(name):
    text, inputs = folded(*RUN[name])
    results = rockgen.compile(text, arch="gfx942")(*(x.numpy() for x in inputs))
    for found, wanted in zip(as_tuple(results), as_tuple(RUN[name][0](*inputs)), strict=True):
        np.testing.assert_allclose(found, wanted.numpy(), atol=2e-5)


def test_sinks_as_gpt_oss_writes_them():
    def attend(q, k, v, sinks):
        scores = q @ repeated(k).mT + torch.where(keys() > rows(), torch.finfo(q.dtype).min, 0.0).to(q.dtype)
        scores = torch.cat([scores, sinks.reshape(1, -1, 1, 1).expand(2, -1, 3, -1)], -1)
        return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ repeated(v)

    inputs = [torch.zeros(shape, dtype=torch.bfloat16) for shape in ((2, 4, 3, 8), (2, 2, 6, 8), (2, 2, 6, 8), (4,))]
    found = only_attention(exported(attend, inputs))
    assert (found.masks, found.extras, found.heads, found.region) == ({"causal": True}, {"sinks": (4,)}, (4, 2, 2), [])


GATHERS = {
    "index": lambda pool, table: pool[table].flatten(1, 2),
    "clamp": lambda pool, table: pool[table.clamp(min=0)].flatten(1, 2),
    "index_select": lambda pool, table: pool.index_select(0, table.flatten()).view(2, 6, 2, 8),
    "slots": lambda pool, table: pool.flatten(0, 1)[(table[..., None] * 2 + torch.arange(2)).flatten(1)],
}


@pytest.mark.parametrize("name", GATHERS)
def test_gathers_through_a_block_table(name):
    def attend(q, k, v, table, p):
        k, v = (GATHERS[name](pool, table).transpose(1, 2) for pool in (k, v))
        return with_scores(lambda s, p: s.masked_fill(keys() >= p, -math.inf))(q, k, v, p)

    inputs = [torch.zeros(2, 4, 3, 8), torch.zeros(5, 2, 2, 8), torch.zeros(5, 2, 2, 8)]
    found = only_attention(exported(attend, [*inputs, torch.zeros(2, 3, dtype=torch.int64), torch.tensor([1, 5])]))
    assert (found.masks, found.extras, found.heads) == ({"P": True}, {"blockTable": (2, 3)}, (4, 2, 2))


POSITIONS = torch.arange(64)
BLOCK_MASKS = {
    "kron": lambda blocks: torch.kron(blocks.float(), torch.ones(16, 16)) == 0,
    "indexed": lambda blocks: ~blocks[POSITIONS[:, None] // 16, POSITIONS // 16],
    "local and global": lambda _: ~(((POSITIONS[:, None] // 16 - POSITIONS // 16).abs() <= 1) | (POSITIONS < 16)),
}


@pytest.mark.parametrize("name", BLOCK_MASKS)
def test_block_masks(name):
    def attend(x, blocks):
        return (x @ x.mT).masked_fill(BLOCK_MASKS[name](blocks), -math.inf).softmax(-1) @ x

    found = only_attention(exported(attend, [torch.zeros(1, 2, 64, 8), torch.eye(4).bool()]))
    assert (found.extras, found.block_size, found.region) == ({"blockMask": (1, 1, 4, 4)}, (16, 16), [])
