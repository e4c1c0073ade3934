"""Checks programs on a problem that is too large for the whole reference."""

from __future__ import annotations

from typing import Any

import torch

from rockgen.core.spec import SPLIT
from rockgen.errors import RockgenError
from rockgen.frontends.problem import Problem
from rockgen.program import Program
from rockgen.verify.data import scalars_of
from rockgen.verify.floats import epsilon
from rockgen.verify.samples import SampledProblem

_SCORE_DEVIATION = 2


class Checker:
    """A sample of the rows is compared with the reference, and all rows with the first result that passed."""

    def __init__(self, problem: Problem, device: str) -> None:
        self.problem, self.sampled = problem, SampledProblem(problem, device, _SCORE_DEVIATION)
        self._first: tuple[Any, Any] | None = None
        self._scalars, self._logical, self.results = scalars_of(problem), [], []
        for number, view in enumerate(self.sampled.spec.results):
            memory = torch.empty(view.layout.span, dtype=getattr(torch, view.dtype.array_name), device=device)
            self._logical.append(tensor := memory.as_strided(view.shape, view.strides))
            self.results.append(
                tensor.squeeze(SPLIT) if problem.dynamic else memory.view(problem.results[number].shape)
            )

    def run(self, program: Program) -> Any:
        program(*self.sampled.inputs, out=self.results, **self._scalars)
        return self.results[0]

    def poison(self) -> None:
        for result in self.results:
            result.fill_(torch.nan)

    def check(self) -> None:
        """Raises unless `results` are right."""
        (output, lse), sampled = self._merged(), self.sampled
        if not output.isfinite().all() or (lse is not None and lse.isnan().any()):
            raise RockgenError("wrong results: an element is NaN, infinite or never written")
        where = sampled.where
        self._compare("the reference", output[where], None if lse is None else lse[where], sampled.output, sampled.lse)
        if self._first is not None:
            self._compare("an earlier candidate", output, lse, *self._first, slack=2)
        self._first = self._first or (output, lse)

    def _merged(self) -> tuple[Any, Any]:
        """Copies of O as [B,Hq,Sq,Dv] and of LSE, if there is one, in f32."""
        output, *lses = (result.to(torch.float32, copy=True) for result in self._logical)
        if self.problem.splits == 1:
            return output.squeeze(SPLIT), lses[0].squeeze(SPLIT) if lses else None
        total = lses[0].logsumexp(SPLIT, keepdim=True)
        weights = (lses[0] - total).exp().masked_fill(total == -torch.inf, 0)
        return (output * weights[..., None]).sum(SPLIT), total.squeeze(SPLIT)

    def _compare(self, other: str, output: Any, lse: Any, wanted: Any, wanted_lse: Any, slack: int = 1) -> None:
        rounding = max(epsilon(self.problem.float_type), epsilon("f16")) * slack
        # A row may cancel to nearly nothing. Partial results are weighed by an LSE that has been rounded.
        sizes = wanted.norm(dim=-1)
        limit = (sizes + sizes.mean(dim=-1, keepdim=True) + (sizes > 0) / 64) * rounding * 2
        errors = (output - wanted).norm(dim=-1)
        if (errors > limit * (8 if self.problem.splits > 1 else 1)).any():
            raise RockgenError(f"wrong results: a row of O is {errors.max().item():.3g} away from {other}")
        if lse is not None and not torch.isclose(lse, wanted_lse.float(), rounding, 4 * rounding).all():
            raise RockgenError(f"wrong results: LSE differs from {other}")
