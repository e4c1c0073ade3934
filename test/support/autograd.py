"""A Problem's gradients by PyTorch's autograd, written from its flags and not from its spec."""

import numpy as np
import torch

from rockgen.runtime.host_arrays import to_torch
from rockgen.verify.data import static_spec
from rockgen.verify.reference import Head, Tensors


def autograd(problem, arrays, dtype=torch.float64):
    """dQ, dK, dV and `gradients_of`, as float64 arrays. Each op rounds to `dtype`, as in an eager attention."""
    tensors = {name: to_torch(np.array(array)) for name, array in arrays.items()}
    names = ["q", "k", "v", *(problem.gradients_of or ())]
    tensors |= {name: tensor.to(dtype) for name, tensor in tensors.items() if tensor.is_floating_point()}
    leaves = [tensors[name].requires_grad_() for name in names]
    loss = sum(leaf.sum() * 0 for leaf in leaves)
    for entry in range(problem.g):
        sequence = _Sequence(problem, tensors, entry)
        output, lse = sequence.attend(_dropout_factors(problem, arrays, sequence).to(dtype) if problem.dropout else 1)
        loss = loss + (output * sequence.rows_of("d_out")).sum()
        if problem.d_lse:
            loss = loss + (lse * sequence.rows_of("d_lse")).sum()
    return [gradient.double().numpy() for gradient in torch.autograd.grad(loss, leaves)]


class _Sequence:
    def __init__(self, problem, tensors, entry):
        self.problem, self.tensors, self.entry = problem, tensors, entry
        self.rows, self.keys = (
            range(*starts[entry : entry + 2]) if starts else range(length)
            for starts, length in ((problem.cu_seqlens_q, problem.seq_len_q), (problem.cu_seqlens_k, problem.seq_len_k))
        )

    def _part(self, name, *spans):
        """An axis of one entry broadcasts."""
        tensor = self.tensors[name]
        tensor = tensor[self.entry if len(tensor) > 1 else 0]
        for axis, span in enumerate(spans, 1):
            is_whole = tensor.shape[axis] == 1 and name in ("bias", "scale")
            tensor = tensor if is_whole else tensor.narrow(axis, span.start, len(span))
        return tensor

    def rows_of(self, name):
        return self._part(name, self.rows)

    def _bound(self, name, default):
        return default if (values := getattr(self.problem, name)) is None else values[self.entry]

    def attend(self, factors):
        problem, heads = self.problem, self.problem.num_heads_q
        k, v = (self._part(name, self.keys) for name in "kv")
        k, v = (tensor.repeat_interleave(heads // len(tensor), 0) for tensor in (k, v))
        scores = self.rows_of("q") @ k.mT * (1 if problem.scale is None else problem.scale)
        kept, distance = self._kept()
        if problem.with_attn_scale:
            scores = scores * self._part("scale", self.rows, self.keys)
        if problem.softcap:
            scores = torch.tanh(scores / problem.softcap) * problem.softcap
        if problem.bias_type == "bool":
            kept = kept & self._part("bias", self.rows, self.keys)
        elif problem.with_attn_bias:
            scores = scores + self._part("bias", self.rows, self.keys)
        if problem.alibi:
            scores = scores - self.tensors["alibi_slopes"][:, None, None] * distance.abs().to(scores.dtype)
        scores = scores.masked_fill(~kept, -torch.inf)
        # One more key, with no value: the sink, or else what keeps an empty row from 0 / 0.
        is_empty = scores.isneginf().all(-1, keepdim=True)
        sinks = self.tensors["sinks"][:, None, None] if problem.sinks else torch.where(is_empty, 0, -torch.inf)
        scores = torch.cat([scores, sinks.to(scores.dtype).expand(*scores.shape[:2], 1)], -1)
        return (scores.softmax(-1)[..., :-1] * factors) @ v, scores.logsumexp(-1)

    def _kept(self):
        problem = self.problem
        row, key = torch.arange(len(self.rows))[:, None], torch.arange(len(self.keys))
        last = self._bound("last_valid_kv_index", len(self.keys) - 1)
        offset = first_own = min(last + 1, len(self.keys)) - len(self.rows)
        if problem.causal and not problem.bottom_right:
            offset = self._bound("prefix_offset", 0)
        distance = row + offset - key
        kept = ((key <= last) & (key >= self._bound("first_valid_kv_index", 0))).expand_as(distance)
        if problem.sliding_window_look_back:
            kept = kept & (key >= last - problem.sliding_window_look_back)
        if problem.causal:
            kept = kept & (distance >= 0)
        if problem.causal_look_back is not None:
            kept = kept & (distance <= problem.causal_look_back)
        if problem.tree_mask and len(self.rows) <= self.tensors["tree_mask"].shape[-1]:
            node = (key - first_own).clamp(max=len(self.rows) - 1)
            kept = kept & ((node < 0) | self.tensors["tree_mask"][self.entry, row, node.clamp(min=0)])
        if problem.key_ranges:
            ranges = self.tensors["key_ranges"][0 if problem.cu_seqlens_q else self.entry, row + self.rows.start]
            kept = kept & (ranges[..., 0] <= key + self.keys.start) & (key + self.keys.start <= ranges[..., 1])
        if problem.block_density is not None:
            kept = kept & self._blocks()[:, row // problem.block_sides[0], key // problem.block_sides[1]]
        return kept, distance

    def _blocks(self):
        if not self.problem.block_lists:
            return self.tensors["block_mask"][self.entry]
        indices, counts = (self.tensors[name][self.entry].long() for name in ("block_indices", "block_counts"))
        listed = torch.arange(indices.shape[-1]) < counts[..., None]
        return torch.zeros_like(listed).scatter(-1, indices, listed)


def _dropout_factors(problem, arrays, sequence):
    """Only the spec says which weights are dropped."""
    spec = static_spec(problem)
    tensors = Tensors(spec, lambda view: view.layout.read(arrays[view.buffer]))
    factors = np.zeros((spec.heads, len(sequence.rows), len(sequence.keys)))
    with np.errstate(all="ignore"):
        for number in range(spec.heads):
            head = Head(spec, tensors, sequence.entry, number)
            for row, _ in head.row_groups(None):
                factors[number, row, head.key] = head.softmax(row).factors
    return torch.from_numpy(factors)
