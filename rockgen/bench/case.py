"""A shape's data on the GPU, our calls on it, and the check that every contender passes before it is timed."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import rockgen
from rockgen.bench.shapes import Shape
from rockgen.verify.data import scalars_of
from rockgen.verify.samples import SampledProblem

# Rounding the probabilities and O to bf16 costs a row about 0.003. Peers that also round the scores reach 0.01.
MAX_ROW_ERROR = 0.02

Call = Callable[[], Any]
Mask = Callable[[Any, Any, Any, Any], Any]  # Of index tensors that broadcast: batch, head, row and key.


class Case(SampledProblem):
    """Q, K and V are [batch, heads, position, dim]."""

    def __init__(self, shape: Shape, device: str = "cuda") -> None:
        super().__init__(shape.problem, device)
        self.shape = shape
        self.q, self.k, self.v = (self.tensors[name] for name in "qkv")

    def error(self, output: Any) -> float:
        output = output.reshape(self.problem.arrays["out"].shape)
        return row_error(output, self.where, self.output)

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
        scales = {name: value for name, value in scalars_of(self.problem).items() if name in self.problem.options}
        output = self.empty("out")
        return self.tensors | self.problem.options | scales | ({} if output.is_contiguous() else {"out": output})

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


def row_error(output: Any, where: Any, expected: Any) -> float:
    """The largest relative error among the rows of `output[where]`. Infinite for a NaN anywhere in `output`."""
    if not output.isfinite().all():
        return float("inf")
    # A row that sees no key must be zero.
    return ((output[where] - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).max().item()
