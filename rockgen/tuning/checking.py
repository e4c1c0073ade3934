"""Checks programs on a problem that is too large for the float64 reference. The data is made where it is used."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch

from rockgen.core.dtypes import DTYPES, INT32_MAX
from rockgen.errors import RockgenError
from rockgen.frontends.problem import Buffer, Problem
from rockgen.runtime.host_arrays import to_numpy
from rockgen.verify.floats import epsilon
from rockgen.verify.problems import reference_of

SAMPLE_ROWS = 16
_SCORE_DEVIATION = 2
_LARGEST_INTEGER = 5


class Checker:
    """Some rows of three heads are compared with the reference, and all rows with the first result that passed."""

    def __init__(self, problem: Problem, device: str) -> None:
        self.problem, self._device = problem, device
        self._generator = torch.Generator(device).manual_seed(0)
        self.inputs = [self._random(buffer) for buffer in problem.arguments]
        self.results = [self._empty(buffer) for buffer in problem.results]
        rows = max(problem.seq_len_q - SAMPLE_ROWS, 0)
        last_head = problem.g * problem.num_heads_kv - 1
        places = dict.fromkeys((last_head * half // 2, rows * half // 2) for half in range(3))
        self._samples = [self._sample(*place) for place in places]
        self._first: tuple[Any, Any] | None = None

    def poison(self) -> None:
        for result in self.results:
            result.fill_(torch.nan)

    def check(self) -> None:
        """Raises unless `results` are right."""
        output, lse = self._merged()
        if not output.isfinite().all() or (lse is not None and lse.isnan().any()):
            raise RockgenError("wrong results: an element is NaN, infinite or never written")
        for where, *expected in self._samples:
            self._compare("the reference", output[where], None if lse is None else lse[where], *expected)
        if self._first is not None:
            self._compare("an earlier candidate", output, lse, *self._first, slack=2)
        self._first = self._first or (output, lse)

    def _empty(self, buffer: Buffer) -> Any:
        return torch.empty(buffer.shape, dtype=getattr(torch, DTYPES[buffer.dtype].array_name), device=self._device)

    def _random(self, buffer: Buffer) -> Any:
        problem, tensor = self.problem, self._empty(buffer)
        spread = _SCORE_DEVIATION / math.sqrt(problem.head_dim_qk) / min(max(abs(problem.scale or 1), 1e-3), 1e3)
        if buffer.dtype == "i32":
            return tensor.copy_(torch.tensor(getattr(problem, buffer.name)))
        if buffer.dtype == "i8":
            return tensor.random_(-_LARGEST_INTEGER, _LARGEST_INTEGER, generator=self._generator)
        if buffer.name == "quant_scale":
            return tensor.fill_(spread * 3 / _LARGEST_INTEGER**2)
        return tensor.normal_(0, spread if buffer.name == "q" else 1, generator=self._generator)

    def _sample(self, kv_head: int, row: int) -> tuple[tuple[slice, slice], Any, Any]:
        """Where in the merged results, then O and LSE there. `kv_head` counts through the batch."""
        problem = self.problem
        group, batch = problem.num_heads_q // problem.num_heads_kv, kv_head // problem.num_heads_kv
        heads, rows = slice(kv_head * group, (kv_head + 1) * group), slice(row, row + SAMPLE_ROWS)
        offset = min(row + (problem.prefix_offset[batch] if problem.prefix_offset else 0), INT32_MAX)
        part = replace(
            problem,
            g=1,
            num_heads_q=group,
            num_heads_kv=1,
            seq_len_q=min(problem.seq_len_q, SAMPLE_ROWS),
            last_valid_kv_index=problem.last_valid_kv_index and [problem.last_valid_kv_index[batch]],
            prefix_offset=[offset] if problem.causal else None,
        )
        given = {buffer.name: tensor for buffer, tensor in zip(problem.arguments, self.inputs, strict=True)}
        by_row = {"q": problem.trans_q, "scale": False, "bias": problem.trans_bias}

        def cut(buffer: Buffer) -> Any:
            if buffer.dtype == "i32":
                return torch.tensor(getattr(part, buffer.name))
            if buffer.name in by_row:
                return given[buffer.name][(heads, slice(None), rows) if by_row[buffer.name] else (heads, rows)]
            return given[buffer.name][kv_head : kv_head + 1] if buffer.name in ("k", "v") else given[buffer.name]

        reference = reference_of(part, [to_numpy(cut(buffer).contiguous().cpu()) for buffer in part.arguments])
        output, lse = (torch.from_numpy(array[0]).to(self._device) for array in (reference.output, reference.lse))
        return (heads, rows), output, lse

    def _merged(self) -> tuple[Any, Any]:
        """Copies of O as [B*Hq,Sq,Dv] and of LSE, if there is one, in f32."""
        problem = self.problem
        output, *others = (result.to(torch.float32, copy=True) for result in self.results)
        output, lse = output.mT if problem.trans_o else output, others[0] if others else None
        if lse is None or problem.splits == 1:
            return output, lse
        output, lse = (parts.unflatten(0, (-1, problem.splits)) for parts in (output, lse))
        total = lse.logsumexp(1, keepdim=True)
        weights = (lse - total).exp().masked_fill(total == -torch.inf, 0)
        return (output * weights[..., None]).sum(1), total[:, 0]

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
