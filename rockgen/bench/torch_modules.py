"""Nine attention modules as people write them in PyTorch, with no projections, and their three contenders."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
from torch import nn
from torch.nn import functional

import rockgen.torch
from rockgen.bench.case import MAX_ROW_ERROR, row_error
from rockgen.bench.results import OURS, Measurement, by_contender
from rockgen.bench.runner import Runner
from rockgen.bench.tables import document, factor, markdown_table
from rockgen.errors import RockgenError

PAGE = 16
CONTENDERS = ("eager", "inductor", OURS)


class MultiHead(nn.Module):
    def forward(self, q: Any, k: Any, v: Any) -> Any:
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
        return scores.softmax(dim=-1) @ v


class Sdpa(nn.Module):
    def forward(self, q: Any, k: Any, v: Any) -> Any:
        return functional.scaled_dot_product_attention(q, k, v)


class GroupedQuery(nn.Module):
    def forward(self, q: Any, k: Any, v: Any) -> Any:
        group, length = q.size(1) // k.size(1), q.size(2)
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
        future = torch.ones(length, length, dtype=torch.bool, device=q.device).triu(1)
        return scores.masked_fill(future, -math.inf).softmax(dim=-1) @ v


class MultiQuery(nn.Module):
    """einsum makes the heads the rows of one product, where matmul would copy the cache for each head."""

    def forward(self, q: Any, k: Any, v: Any) -> Any:
        scores = torch.einsum("bhqd,bkd->bhqk", q, k[:, 0]) / math.sqrt(q.size(-1))
        return torch.einsum("bhqk,bkd->bhqd", scores.softmax(dim=-1), v[:, 0])


class Latent(nn.Module):
    """With the projections absorbed: the cache holds the latent vector and then the rotary part."""

    def forward(self, q: Any, cache: Any) -> Any:
        rank = q.size(-1) * 8 // 9
        scores = torch.einsum("bhqd,bkd->bhqk", q, cache) / math.sqrt(q.size(-1))
        return torch.einsum("bhqk,bkd->bhqd", scores.softmax(dim=-1), cache[..., :rank])


class Paged(nn.Module):
    def forward(self, q: Any, k_pool: Any, v_pool: Any, table: Any, lengths: Any) -> Any:
        k, v = k_pool[table].flatten(1, 2), v_pool[table].flatten(1, 2)
        grouped = q.unflatten(1, (k.size(2), -1))
        scores = torch.einsum("bhgqd,bkhd->bhgqk", grouped, k) / math.sqrt(q.size(-1))
        unused = torch.arange(k.size(1), device=q.device) >= lengths.view(-1, 1, 1, 1, 1)
        weights = scores.masked_fill(unused, -math.inf).softmax(dim=-1)
        return torch.einsum("bhgqk,bkhd->bhgqd", weights, v).flatten(1, 2)


class FlashTiled(nn.Module):
    """Causal, with an online softmax over eight tiles."""

    def forward(self, q: Any, k: Any, v: Any) -> Any:
        tile = q.size(2) // 8
        future = torch.ones(tile, tile, dtype=torch.bool, device=q.device).triu(1)
        outputs = []
        for row, queries in enumerate(q.split(tile, dim=2)):
            top = torch.full((*queries.shape[:3], 1), -math.inf, device=q.device)
            total, output = torch.zeros_like(top), torch.zeros_like(queries, dtype=torch.float32)
            for column in range(row + 1):
                keys = slice(column * tile, (column + 1) * tile)
                scores = (queries @ k[:, :, keys].transpose(-2, -1)).float() / math.sqrt(q.size(-1))
                if column == row:
                    scores = scores.masked_fill(future, -math.inf)
                new_top = torch.maximum(top, scores.amax(dim=-1, keepdim=True))
                weights, decay = (scores - new_top).exp(), (top - new_top).exp()
                total = total * decay + weights.sum(dim=-1, keepdim=True)
                output = output * decay + weights.to(v.dtype) @ v[:, :, keys]
                top = new_top
            outputs.append((output / total).to(q.dtype))
        return torch.cat(outputs, dim=2)


class CausalOp(nn.Module):
    """Takes FlashTiled's place, whose loops leave no single attention in the graph."""

    def forward(self, q: Any, k: Any, v: Any) -> Any:
        return rockgen.torch.attention(q, k, v, causal=True)


class BlockSparse(nn.Module):
    """A random quarter of the blocks, and the diagonal."""

    def __init__(self, length: int, block: int = 128) -> None:
        super().__init__()
        count, self.block = length // block, block
        chosen = torch.rand(count, count, generator=torch.Generator().manual_seed(0)) < 0.25
        self.register_buffer("blocks", chosen | torch.eye(count, dtype=torch.bool))

    def forward(self, q: Any, k: Any, v: Any) -> Any:
        mask = self.blocks.repeat_interleave(self.block, dim=0).repeat_interleave(self.block, dim=1)
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
        return scores.masked_fill(~mask, -math.inf).softmax(dim=-1) @ v


class Linear(nn.Module):
    def forward(self, q: Any, k: Any, v: Any) -> Any:
        q, k = functional.elu(q) + 1, functional.elu(k) + 1
        state = torch.einsum("bhkd,bhke->bhde", k, v)
        norm = torch.einsum("bhqd,bhd->bhq", q, k.sum(dim=2))
        return torch.einsum("bhqd,bhde->bhqe", q, state) / (norm.unsqueeze(-1) + 1e-6)


@dataclass(frozen=True)
class Entry:
    kind: Callable[..., Any]
    shape: tuple[int, int, int, int, int, int]  # B, Hq, Hkv, Sq, Sk, D

    def module(self, device: str, *, ours: bool = False) -> Any:
        if self.kind is BlockSparse:
            return BlockSparse(self.shape[4]).to(device)
        return CausalOp() if ours and self.kind is FlashTiled else self.kind()

    def inputs(self, device: str) -> list[Any]:
        batch, heads, kv_heads, rows, keys, depth = self.shape
        torch.manual_seed(0)

        def random(*shape: int) -> Any:
            return torch.randn(*shape, depth, dtype=torch.bfloat16, device=device)

        q = random(batch, heads, rows)
        if self.kind is Latent:
            return [q, random(batch, keys)]
        if self.kind is not Paged:
            return [q, random(batch, kv_heads, keys), random(batch, kv_heads, keys)]
        pages = batch * keys // PAGE
        table, lengths = torch.randperm(pages).view(batch, -1), torch.arange(1, batch + 1) * keys // batch
        pools = random(pages, PAGE, kv_heads), random(pages, PAGE, kv_heads)
        return [q, *pools, table.int().to(device), lengths.int().to(device)]

    def reference(self, inputs: list[Any], entry: int) -> Any:
        """The module's own result for one batch entry, in f32."""
        pools = (1, 2) if self.kind is Paged else ()
        chosen = [tensor if number in pools else tensor[entry, None] for number, tensor in enumerate(inputs)]
        return self.module(inputs[0].device)(*(x.float() if x.is_floating_point() else x for x in chosen))[0]


SUITE = {
    "block-sparse": Entry(BlockSparse, (4, 16, 16, 4096, 4096, 64)),
    "flash-tiled": Entry(FlashTiled, (4, 16, 16, 4096, 4096, 64)),
    "grouped-query": Entry(GroupedQuery, (2, 32, 8, 8192, 8192, 128)),
    "multi-head": Entry(MultiHead, (8, 16, 16, 4096, 4096, 64)),
    "latent": Entry(Latent, (64, 16, 1, 1, 8192, 576)),
    "multi-query": Entry(MultiQuery, (64, 32, 1, 1, 8192, 128)),
    "paged": Entry(Paged, (32, 32, 8, 1, 16384, 128)),
    "sdpa": Entry(Sdpa, (4, 32, 32, 4096, 4096, 128)),
    "linear": Entry(Linear, (4, 16, 16, 4096, 4096, 64)),
}


def contender(entry: Entry, name: str, inputs: list[Any]) -> Any:
    """The module as `name` runs it. Ours must take its attention."""
    module = entry.module(inputs[0].device, ours=name == OURS)
    if name == OURS:
        findings = rockgen.torch.explain(module, *inputs)
        if len(findings) != 1 or findings[0].reason or findings[0].unfolded:
            raise RockgenError(f"the backend does not take the whole attention: {' '.join(str(findings).split())}")
    return module if name == "eager" else torch.compile(module, backend=name, dynamic=False, fullgraph=True)


@torch.no_grad()
def compile_ahead(names: Sequence[str], arch: str) -> None:
    with rockgen.torch.target(arch):
        for name in names:
            inputs = SUITE[name].inputs("meta")
            contender(SUITE[name], OURS, inputs)(*inputs)


def compile_with_inductor(name: str) -> None:
    """Fills Inductor's cache on disk, which takes longer than all the timing."""
    from torch._inductor.compile_fx import compile_fx

    def compile_only(module: Any, inputs: list[Any]) -> Any:
        compile_fx(module, inputs)
        raise RockgenError("several modules at once would not fit in memory, so it is not run")

    torch._inductor.config.compile_threads = 1
    with torch.no_grad():
        torch.compile(SUITE[name].module("cuda"), backend=compile_only, dynamic=False)(*SUITE[name].inputs("cuda"))


def measure(names: Sequence[str], runner: Runner, device: str = "cuda") -> Iterator[dict[str, Any]]:
    for name in names:
        entry, found = SUITE[name], {who: Measurement(who) for who in CONTENDERS}
        inputs, ends = entry.inputs(device), [0, -1]
        error_of = partial(row_error, where=ends, expected=torch.stack([entry.reference(inputs, end) for end in ends]))
        for who, measurement in found.items():
            limit = MAX_ROW_ERROR * (1 if who == OURS else 5)  # The others round the scores to bf16.
            with runner.measuring(measurement, f"{name} {who}"):
                runner.check_and_time(measurement, partial(contender(entry, who, inputs), *inputs), error_of, limit)
        del inputs, error_of
        torch.cuda.empty_cache()
        yield {"name": name, "shape": entry.shape, **by_contender(found.values())}


def describe(rows: Sequence[dict[str, Any]]) -> str:
    lines = [
        ["module", "B, Hq, Hkv, Sq, Sk, D", "eager µs", "Inductor µs", "rockgen µs", "over eager", "over Inductor"]
    ]
    ratios: dict[str, list[float]] = {"eager": [], "inductor": []}
    for row in rows:
        times = row["microseconds"]
        lines.append([row["name"], ", ".join(map(str, row["shape"]))])
        lines[-1] += [f"{times[who]:.0f}" if who in times else "" for who in CONTENDERS]
        for peer, found in ratios.items():
            is_timed = peer in times and OURS in times
            found += [times[peer] / times[OURS]] if is_timed else []
            lines[-1].append(factor(found[-1]) if is_timed else "")
    lines.append(["geometric mean", *[""] * 4, *(factor(geometric_mean(x)) if x else "" for x in ratios.values())])
    notes = [f"- {row['name']}, {who}: {why}" for row in rows for who, why in row["failures"].items()]
    if any(row["name"] == "flash-tiled" for row in rows):
        notes.append(
            "- flash-tiled: its loops hide the attention from the graph, so ours calls rockgen.torch.attention"
        )
    return document(markdown_table(lines), "\n".join(notes)).rstrip() if rows else ""
