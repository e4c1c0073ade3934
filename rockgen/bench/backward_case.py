"""A shape's backward pass: its data, our calls on it, and the check of dQ, dK and dV."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import rockgen
from rockgen.bench.case import Call, Case
from rockgen.bench.shapes import Shape

_GRADIENTS = ("dq", "dk", "dv")
_BLOCK_ROWS = 16
_MOST_CALLS = 40  # Each takes milliseconds.


def case_of(shape: Shape, device: str = "cuda") -> Case:
    return (BackwardCase if shape.problem.backward else Case)(shape, device)


class BackwardCase(Case):
    """An output is (dQ, dK, dV). A key's gradients sum over all rows, so they are checked with dO cut to the sample."""

    def _fill(self, score_deviation: float) -> None:
        """The reference reads the tensors in the problem's own layout, so it comes before any other."""
        super()._fill(score_deviation)
        self._gradients = self.sampled_gradients()

    def _lay_out_as_served(self) -> None:
        super()._lay_out_as_served()
        self.tensors["d_out"] = self.new_output().copy_(self.tensors["d_out"])

    def _expected(self, number: int, where: tuple[Any, ...]) -> Any:
        return torch.tensor(self._gradients[number][tuple(index.cpu().numpy() for index in where)], device=self.device)

    def error(self, output: Any) -> float:
        if not all(gradient.isfinite().all() for gradient in output):
            return math.inf
        return block_error(output[0][self.where], self._expected(0, self.where))

    def further_error(self, call: Call) -> float:
        d_out = self.tensors["d_out"]
        whole = d_out.clone()
        d_out.zero_()[self.where] = whole[self.where]
        try:
            output = [gradient.clone() for gradient in call()]
        finally:
            d_out.copy_(whole)
        call()  # Its results may lie where those of every call do.
        owners, heads, _ = self.where
        where = tuple(torch.stack([owners, heads * self.spec.kv_heads // self.spec.heads]).unique(dim=1))
        return max(block_error(output[number][where], self._expected(number, where)) for number in (1, 2))

    def difference(self, output: Any, ours: Any) -> float:
        return max(block_error(theirs, own.float()) for theirs, own in zip(output, ours, strict=True))

    def output_of(self, results: Any) -> Any:
        return results

    def our_calls(self, program: rockgen.Program, count: int, **options: Any) -> list[Call]:
        inputs = {name: tensor for name, tensor in self.tensors.items() if name not in ("d_out", "out", "lse")}
        given = {"out": self.new_output()} if self.shape.as_served else {}
        out, lse = rockgen.attention(**inputs | given | self.shape.forward.problem.options, arch=options["arch"])
        gradients = {name: self._allocate(name, self.shape.arrays[name].shape) for name in _GRADIENTS}
        keywords = self.tensors | gradients | self.problem.options | options | {"out": out, "lse": lse}
        return [partial(rockgen.attention_backward, **keywords)] * min(count, _MOST_CALLS)


def block_error(found: Any, expected: Any) -> float:
    """The largest relative error among blocks of rows. One row's gradient may cancel to nearly nothing."""

    def norms(values: Any) -> Any:
        squares = values.norm(dim=-1).square().flatten()
        return torch.nn.functional.pad(squares, (0, -len(squares) % _BLOCK_ROWS)).view(-1, _BLOCK_ROWS).sum(1).sqrt()

    sizes = norms(expected)
    errors = norms(found - expected) / sizes.clamp(min=sizes.mean() / 10 + 1e-30)
    return errors.nan_to_num(math.inf).max().item()


def norm_difference(output: Any, ours: Any) -> float:
    pairs = zip(tree_leaves(output), tree_leaves(ours), strict=True)
    ratios = torch.stack([theirs.float().norm() / own.float().norm() for theirs, own in pairs])
    return (ratios - 1).abs().nan_to_num(math.inf).max().item()
