"""A shape's data on the GPU, our calls on it, and the check that every contender passes before it is timed."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import rockgen
from rockgen.bench.shapes import Shape
from rockgen.core.dtypes import DTYPES
from rockgen.verify.data import scalars_of
from rockgen.verify.samples import SampledProblem

# Rounding the probabilities and O to bf16 costs a row about 0.003. Peers that also round the scores reach 0.01.
MAX_ROW_ERROR = 0.02
# fp8 products round the probabilities to three bits, which costs a row about 0.03.
MAX_FP8_ROW_ERROR = 0.1
_QUERY_SCALE = 0.25  # A power of two, so that the problem's type holds the scaled values exactly.

Call = Callable[[], Any]
Mask = Callable[[Any, Any, Any, Any], Any]  # Of index tensors that broadcast: batch, head, row and key.


class Case(SampledProblem):
    """Q, K and V are [batch, heads, position, dim]."""

    def __init__(self, shape: Shape, device: str = "cuda") -> None:
        self.shape = shape
        super().__init__(shape.problem, device, shape.score_deviation)
        scalars = scalars_of(self.problem)
        self.scales: dict[str, float] = {name: scalars[name] for name in ("k_scale", "v_scale") if name in scalars}
        self.limit = MAX_FP8_ROW_ERROR if shape.fp8_queries else MAX_ROW_ERROR
        if shape.fp8_queries:
            self.tensors["q"], self.scales["q_scale"] = self._fp8_queries(), _QUERY_SCALE
        if shape.as_served:
            self._lay_out_as_served()
        self.q, self.k, self.v = (self.tensors[name] for name in "qkv")

    def _fill(self, score_deviation: float) -> None:
        super()._fill(score_deviation)
        if self.shape.fp8_queries:
            self.tensors["q"].copy_(self._fp8_queries().float() * _QUERY_SCALE)
        if self.shape.bias_is_padding:
            bias, keys = self.tensors["bias"], self.spec.key_count
            lengths = torch.linspace(keys, keys // 4 + 1, len(bias), device=self.device).view(-1, 1, 1, 1)
            bias.zero_().masked_fill_(torch.arange(keys, device=self.device) >= lengths, torch.finfo(bias.dtype).min)

    def _fp8_queries(self) -> Any:
        return (self.tensors["q"] / _QUERY_SCALE).to(self.tensors["k"].dtype)

    def _lay_out_as_served(self) -> None:
        tensors, self.inputs = self.tensors, []
        if (table := tensors.get("block_table")) is not None:
            used = table[table >= 0].unique()
            table.copy_(torch.where(table < 0, table, torch.searchsorted(used, table)))
            for name in ("k", "v", *("k_scale", "v_scale") * (self.problem.kv_scale == "token")):
                tensors[name] = pages_of(tensors[name], used).transpose(1, 2)
        for name in "qkv":
            tensors[name] = self._allocate(name, tensors[name].shape).copy_(tensors[name])
        if self.problem.latent_v:
            tensors["v"] = tensors["k"][..., : self.spec.head_dim_v]

    def _allocate(self, name: str, shape: Any) -> Any:
        array = self.shape.arrays[name]
        dtype = getattr(torch, DTYPES[array.dtype].array_name)
        return torch.empty_strided(shape, array.strides, dtype=dtype, device=self.device)

    def new_output(self) -> Any:
        return self._allocate("out", self.shape.arrays["out"].shape)

    def error(self, output: Any) -> float:
        """Against the reference, on its sample of the rows."""
        return row_error(output.reshape(self.shape.arrays["out"].shape), self.where, self.output)

    def difference(self, output: Any, ours: Any) -> float:
        """On every row."""
        shape = self.shape.arrays["out"].shape
        return row_error(output.reshape(shape), ..., ours.reshape(shape).float())

    def output_of(self, results: Any) -> Any:
        """What is checked of our call's results."""
        return results[0] if isinstance(results, tuple) else results

    def further_error(self, _call: Call) -> float:
        """Of what only another run of a contender can show."""
        return 0

    def our_calls(self, program: rockgen.Program, count: int, **options: Any) -> list[Call]:
        """Of a cache that grows, only the last call holds this case's keys in order."""
        if not self.problem.dynamic:
            return [partial(program, *self.inputs)] * count
        if self.problem.linear:
            return [partial(rockgen.linear_attention, **self.keywords(), arch=options["arch"])] * count
        keywords, keys = self.keywords() | options, self.spec.key_count
        changes = [self._cache_of(keys - back) if self.shape.grows else {} for back in reversed(range(count))]
        return [partial(rockgen.attention, **keywords | change) for change in changes]

    def keywords(self) -> dict[str, Any]:
        """Of rockgen.attention. It makes its own result, unless the problem lays that out in another way."""
        output = self.new_output()
        is_given = self.shape.as_served or not output.is_contiguous()
        return self.tensors | self.problem.options | self.scales | ({"out": output} if is_given else {})

    def _cache_of(self, length: int) -> dict[str, Any]:
        """Laid out as torch.cat leaves it."""

        def shortened(cache: Any) -> Any:
            batch, heads, _, depth = cache.shape
            return cache.flatten()[: batch * heads * length * depth].view(batch, heads, length, depth)

        return {"k": shortened(self.k), "v": shortened(self.v), "prefix_offset": length - 1}

    def masks(self) -> list[Mask]:
        """A key is visible where all of these keep it. None of them keeps every key."""
        visible = [self.spec.entry(number, self.problem.lengths).visible() for number in range(self.spec.batch)]
        masks = [
            self._limit(compare, limits, follows_row=widest is None)
            for compare, limits, widest in (
                (operator.ge, [keys.begin for keys in visible], 0),
                (operator.lt, [keys.end for keys in visible], self.spec.key_count),
                (operator.ge, [keys.behind for keys in visible], None),
                (operator.lt, [keys.ahead for keys in visible], None),
            )
            if set(limits) != {widest}
        ]
        if (blocks := self.tensors.get("block_mask")) is not None:
            rows, keys = self.problem.block_sides
            masks.append(lambda batch, head, row, key: blocks[batch, head, row // rows, key // keys])
        return masks

    def _limit(self, compare: Callable[[Any, Any], Any], limits: list[Any], follows_row: bool) -> Mask:
        # A peer that compiles the mask should not have to load what is a constant.
        constant = limits[0] if len(set(limits)) == 1 else None
        table = torch.tensor(limits, dtype=torch.int32, device=self.device)

        def keeps(batch: Any, _head: Any, row: Any, key: Any) -> Any:
            limit = table[batch] if constant is None else constant
            return compare(key, row + limit if follows_row else limit)

        return keeps


def pages_of(pool: Any, numbers: Any) -> Any:
    """A copy of these pages of a pool [pool,Hkv,page,...], as [pages,page,Hkv,...]."""
    # As integers, which every device can index.
    bits = pool.view(getattr(torch, f"int{8 * pool.itemsize}"))
    return bits.transpose(1, 2).index_select(0, numbers).view(pool.dtype)


def row_error(output: Any, where: Any, expected: Any) -> float:
    """The largest relative error among the rows of `output[where]`. Infinite for a NaN anywhere in `output`."""
    if not output.isfinite().all():
        return float("inf")
    # A row that sees no key must be zero.
    return ((output[where] - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).max().item()
