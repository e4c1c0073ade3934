"""A problem too large for the host: its data is made on the device, and the reference computes a sample of its rows."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from rockgen.core.dtypes import DTYPES
from rockgen.core.views import View
from rockgen.frontends.problem import Problem
from rockgen.runtime.host_arrays import to_numpy, to_torch
from rockgen.verify.data import backward_spec, choose_keys, draw_factors, static_spec
from rockgen.verify.gradient_reference import differentiate
from rockgen.verify.reference import Sample, attend_to_some

_ROWS, _FEWEST_HEADS, _MOST_HEADS = 48, 2, 16
_CACHE_ELEMENTS = 2**24  # Of K and V, over all sampled heads. The reference's time follows them.
_LARGEST_INTEGER = 5


class SampledProblem:
    """`inputs` are the program's arguments, and `tensors` the same by name, shaped as `problem.arrays` has them.

    `where` indexes the sample in [B,Hq,Sq], and `output` and `lse` are the reference there. A backward pass's
    `out` and `lse` are left to be filled.
    """

    def __init__(self, problem: Problem, device: str, score_deviation: float = 1) -> None:
        self.problem, self.spec, self.device = problem, static_spec(problem), device
        read = (backward_spec(problem) if problem.backward else self.spec).inputs
        views, names = {view.buffer: view for view in reversed(read)}, dict.fromkeys(view.buffer for view in read)
        self.tensors = {name: self.empty(name) for name in names}
        self._fill(score_deviation)
        if problem.latent_v:
            self.tensors["v"] = self.tensors["k"][..., : problem.head_dim_v]
        if problem.dynamic:
            self.inputs = [self.tensors[name].as_strided(views[name].shape, views[name].strides) for name in names]
        else:
            self.inputs = [_memory(self.tensors[buffer.name]).view(buffer.shape) for buffer in problem.arguments]

        sample, places = self._sample(), []
        for (entry, head), rows in sample.items():
            owner = 0 if problem.cu_seqlens_q else entry
            places += [(owner, head, self.spec.entry(entry, problem.lengths).rows[row]) for row in rows]
        where = tuple(np.array(places, np.int64).reshape(-1, 3).T)
        reference = attend_to_some(self.spec, self._read, sample)
        self.where = tuple(torch.tensor(index, device=device) for index in where)
        self.output, self.lse = (torch.tensor(part[where], device=device) for part in (reference.output, reference.lse))

    def _read(self, view: View) -> _Remote:
        return _Remote(self.tensors[view.buffer], view)

    def sampled_gradients(self) -> list[np.ndarray]:
        """The backward pass's results, if dO and dLSE were 0 outside the sample."""
        return [gradient.values for gradient in differentiate(backward_spec(self.problem), self._read, self._sample())]

    def empty(self, name: str) -> Any:
        """A tensor that is laid out as the problem's array of that name."""
        array = self.problem.arrays[name]
        dtype = getattr(torch, DTYPES[array.dtype].array_name)
        return torch.empty_strided(array.shape, array.strides, dtype=dtype, device=self.device)

    def _fill(self, score_deviation: float) -> None:
        problem, generator = self.problem, torch.Generator(self.device).manual_seed(0)
        spread = score_deviation / math.sqrt(problem.head_dim_qk) / min(max(abs(problem.scale or 1), 1e-3), 1e3)
        small = {}
        for name, tensor in self.tensors.items():
            if tensor.dtype == torch.int8:
                tensor.random_(-_LARGEST_INTEGER, _LARGEST_INTEGER, generator=generator)
            elif name == "quant_scale":
                tensor.fill_(spread * 3 / _LARGEST_INTEGER**2)
            elif name in ("out", "lse"):
                tensor.zero_()
            elif name in ("q", "k", "v", "scale", "bias", "d_out", "d_lse") and tensor.is_floating_point():
                # torch draws no fp8.
                drawn = tensor if tensor.itemsize > 1 else torch.empty_like(tensor, dtype=torch.bfloat16)
                tensor.copy_(drawn.normal_(0, spread if name == "q" else 1, generator=generator))
            else:
                small[name] = np.zeros(tensor.shape, DTYPES[problem.arrays[name].dtype].numpy)
                small[name][...] = problem.lengths.get("cu_seqlens_q" if name == "cu_seqlens" else name) or 0
        random = np.random.default_rng(0)
        draw_factors(small, random)
        choose_keys(problem, small, random)
        for name, array in small.items():
            self.tensors[name].copy_(to_torch(array))

    def _sample(self) -> Sample:
        """The first and the last head of the batch, the first and the last row of each, and others at random."""
        spec, random, sample = self.spec, np.random.default_rng(0), {}
        sequences = spec.sequences(self.problem.lengths)
        keys = sum(count * entry.visible().key_count() for entry, count in sequences.items()) // spec.batch + 1
        heads = min(max(_CACHE_ELEMENTS // (keys * (spec.head_dim + spec.head_dim_v)), _FEWEST_HEADS), _MOST_HEADS)
        for number in _ends_and_others(spec.batch * spec.heads, heads, random).tolist():
            entry, head = divmod(number, spec.heads)
            sample[entry, head] = _ends_and_others(len(spec.entry(entry, self.problem.lengths).rows), _ROWS, random)
        return sample


def _ends_and_others(total: int, count: int, random: np.random.Generator) -> np.ndarray:
    if total <= count:
        return np.arange(total)
    return np.sort([0, total - 1, *(1 + random.choice(total - 2, count - 2, replace=False))])


def _memory(tensor: Any) -> Any:
    return tensor.as_strided([tensor.numel()], [1])


class _Remote:
    """A view of a tensor, of which only what is indexed comes to the host."""

    def __init__(self, tensor: Any, view: View) -> None:
        self.shape, self._dtype = view.shape, view.dtype.numpy
        # As integers, which every device can index.
        self._bits = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")).as_strided(view.shape, view.strides)

    def __getitem__(self, indices: tuple[Any, ...]) -> np.ndarray:
        chosen = self._bits[
            tuple(torch.tensor(index, dtype=torch.int64, device=self._bits.device) for index in indices)
        ]
        return to_numpy(chosen.cpu()).view(self._dtype)[()]
