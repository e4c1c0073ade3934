"""Problem: an attention by the values of the command's flags. Each field is also a flag."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from rockgen.core.arrays import Array
from rockgen.core.dtypes import DTYPES, FLAG_NAMES
from rockgen.core.extents import ceil_div
from rockgen.core.masks import BOUNDS, RULES, Bound, Masks
from rockgen.core.spec import AttentionSpec, Score
from rockgen.core.views import Layout, View
from rockgen.frontends import keywords, scores
from rockgen.frontends.backward_call import backward_call
from rockgen.frontends.call import Call
from rockgen.frontends.problem_fields import BIAS_AXES, STARTS, TREE_ROWS, ProblemFields
from rockgen.runtime.plan import Buffer

SPARE_PAGES = 3  # In the pool, beside those of the sequences.
_MLIR_NAMES = {name: dtype.name for dtype, name in FLAG_NAMES.items()} | {"bool": "i1"}


@dataclass(frozen=True, kw_only=True)
class Problem(ProblemFields):
    """An attention by its sizes. The fields are named as the flags of `rockgen`.

    The bounds hold one value per group. They are run-time arguments of the compiled program, which takes any other
    values too. `scale` is a constant factor on the scores: there is no implicit 1/sqrt(d). Without `split_kv` the
    compiler may split the keys and merge the parts by itself.

    `dynamic`, any field after it or an fp8 `dtype` gives the kernel that rockgen.attention would run on arrays of
    these sizes. With `backward` it is that of rockgen.attention_backward, and `spec` is the attention whose
    gradients it computes.
    """

    @cached_property
    def arrays(self) -> dict[str, Array]:
        """The call's arrays by name, as logical tensors with no memory. Packed ones lie as [total,heads,D].

        Among them are `out`, and for the backward pass `dq`, `dk` and `dv`, which lie as their operands do.
        """
        batch, heads, floats, packs_rows = self.g, self.num_heads_q, self.float_type, bool(self.cu_seqlens_q)
        pages = ceil_div(self.seq_len_k, self.page_size or 1)
        entries = batch * pages + SPARE_PAGES if self.page_size else 1 if self.cu_seqlens_k else batch
        rows = 1 if packs_rows else batch, heads, self.seq_len_q
        cache, keys = (entries, self.num_heads_kv, self.page_size or self.seq_len_k), pages * (self.page_size or 1)
        heads_inside = bool(self.cu_seqlens_k) or self.pool_layout == "nhd"
        found: dict[str, Array] = {}

        def add(name: str, shape: Sequence[int], dtype: str, transposed: bool = False, by_token: bool = False) -> None:
            order = ((0, 1, 3, 2) if transposed else (0, 2, 1, 3) if by_token else range(4))[: len(shape)]
            stored = Array.row_major(name, [shape[axis] for axis in order], _MLIR_NAMES.get(dtype, dtype))
            found[name] = stored.axes(*order)._replace(address=len(found) << 64)

        add("q", (*rows, self.head_dim_qk), self.dtype, self.trans_q, packs_rows)
        add("k", (*cache, self.head_dim_qk), self.kv_type or self.dtype, not self.trans_k, heads_inside)
        add(
            "v", (*cache, self.head_dim_v), self.kv_type or self.dtype.replace("i8", floats), self.trans_v, heads_inside
        )
        if self.latent_v:
            found["v"] = found["k"]._replace(name="v", shape=found["v"].shape)
        if self.dtype == "i8":
            add("quant_bias", (1, 1, 1, 1), "i8")
            add("quant_scale", (1, 1, 1, 1), "f16")
        if self.with_attn_scale:
            add("scale", (*rows, keys), floats)
        if self.with_attn_bias:
            sizes = zip(BIAS_AXES, (*rows, keys), strict=True)
            shape = [1 if axis in (self.bias_broadcast or ()) else size for axis, size in sizes]
            add("bias", shape, self.bias_type or floats, self.trans_bias)
        shares_starts = self.cu_seqlens_q == self.cu_seqlens_k
        for name, values in self.lengths.items():
            if values is not None:
                add("cu_seqlens" if shares_starts and name in STARTS else name, [len(values)], "i32")
        for name, kind in self.scales.items():
            is_cache = name in ("k_scale", "v_scale")
            shape = list(cache if is_cache else rows)
            if is_cache and self.kv_scale_group:
                shape.append(found[name[0]].shape[-1] // self.kv_scale_group)
            if kind != "tensor":
                by_token = kind == "token" and (heads_inside if is_cache else packs_rows)
                add(name, shape if kind == "token" else shape[1:2], "f32", by_token=by_token)
        for name in [*["alibi_slopes"] * self.alibi, *["sinks"] * self.sinks]:
            add(name, [heads], "f32")
        if self.page_size:
            add("block_table", (batch, pages), "i32")
        longest = [
            max(1, *(high - low for low, high in pairwise(starts or (0, total))))
            for starts, total in ((self.cu_seqlens_q, self.seq_len_q), (self.cu_seqlens_k, keys))
        ]
        if self.tree_mask:
            add("tree_mask", (batch, *[min(longest[0], TREE_ROWS) if packs_rows else longest[0]] * 2), "i1")
        if self.top_k:
            add("key_indices", (rows[0], self.seq_len_q, self.top_k), "i32")
        if self.block_density is not None:
            grid = batch, heads, *map(ceil_div, longest, self.block_sides)
            add("block_indices" if self.block_lists else "block_mask", grid, "i32" if self.block_lists else "i1")
            if self.block_lists:
                add("block_counts", grid[:3], "i32")
        if self.key_ranges:
            add("key_ranges", (rows[0], self.seq_len_q, 2), "i32")
        if self.dropout:
            add("dropout_seed", [1], "i64")
        add("out", (*rows, self.head_dim_v), self.out_type or floats, self.trans_o, packs_rows)
        if self.backward:
            add("d_out", (*rows, self.head_dim_v), floats, self.trans_o, packs_rows)
            for name in ["lse", *["d_lse"] * self.d_lse]:
                add(name, rows, "f32")
            add("dq", found["q"].shape, floats, self.trans_q, packs_rows)
            add("dk", found["k"].shape, floats, not self.trans_k, heads_inside)
            add("dv", found["v"].shape, floats, self.trans_v, heads_inside)
        return found

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of rockgen.attention, or of its kin, that are no arrays."""
        if self.linear:
            return {"causal": self.causal, "eps": self.linear_eps or 0.0}
        names = ["gradients_of", "deterministic"] if self.backward else ["return_lse", "split_kv"]
        names += "softcap", *(name for name, rule in RULES.items() if rule.kind is int)
        names_output = self.out_type and not self.backward
        return {
            **{name: getattr(self, name) for name in names},
            **{name: 1.0 for name, kind in self.scales.items() if kind == "tensor"},
            **({"out_dtype": DTYPES[self.arrays["out"].dtype].array_name} if names_output else {}),
            **({"dropout_p": self.dropout} if self.dropout else {}),
            "causal": "bottom_right" if self.bottom_right else self.causal,
            "scale": self._scaling(self.arrays)[0],
            "block_size": self.block_sides,
        }

    @cached_property
    def call(self) -> Call:
        """Of a dynamic problem."""
        if self.linear:
            return keywords.linear_attention_call(self.arrays | self.options, _as_given)
        describe = backward_call if self.backward else keywords.attention_call
        return describe(self.arrays | self.options, _as_given, self._scaling(self.arrays)[1])

    @property
    def scalars(self) -> dict[str, Any]:
        """A dynamic kernel's sizes and strides."""
        return self.call.scalars if self.dynamic else {}

    @cached_property
    def spec(self) -> AttentionSpec:
        if self.dynamic:
            return self.call.spec.attention if self.backward else self.call.spec
        views = {
            name: View(name, DTYPES[array.dtype], Layout.strided(array.shape, array.strides))
            for name, array in self.arrays.items()
        }
        scale, score = self._scaling(views)
        rules = {name: getattr(self, name) for name in RULES}
        rules |= {name: Bound.stored_in(views[name].with_unit_axis(1)) for name in BOUNDS if name in views}
        floats, (*_, rows, columns) = DTYPES[self.float_type], views["out"].layout.axes
        leading = self.g, self.num_heads_q, self.splits
        matrices = Layout.row_major((*leading, self.seq_len_q * self.head_dim_v)).axes[:3]
        return AttentionSpec(
            views["q"],
            views["k"],
            views["v"],
            output=View("o", floats, Layout((*matrices, rows, columns))),
            lse=View("lse", floats, Layout.row_major((*leading, self.seq_len_q))) if self.return_lse else None,
            probability_dtype=floats,
            scale=scale,
            score=scores.with_bias(score, views["bias"]) if self.with_attn_bias else score,
            masks=Masks(**rules),
            split_count=self.split_kv,
        )

    def _scaling(self, tensors: dict[str, Any]) -> tuple[float, Score | None]:
        """The product's scale, and the score up to its bias. An i8 product is scaled in the score."""
        scale, score = 1.0 if self.scale is None else self.scale, None
        if self.dtype == "i8":
            score = scores.dequantised(tensors["quant_bias"], tensors["quant_scale"])
            scale, score = 1.0, score if self.scale is None else scores.scaled(score, scale)
        return scale, scores.multiplied(score, tensors["scale"]) if self.with_attn_scale else score

    @property
    def arguments(self) -> tuple[Buffer, ...]:
        """A static program's inputs, in order."""
        swapped = {"q": self.trans_q, "k": not self.trans_k, "v": self.trans_v, "bias": self.trans_bias}
        return tuple(_buffer(view, swapped.get(view.buffer, False)) for view in self.spec.inputs)

    @property
    def results(self) -> tuple[Buffer, ...]:
        """O, then LSE if it is returned. With splits, the split index is the fastest part of the first axis."""
        return tuple(_buffer(view, self.trans_o and view.buffer == "o") for view in self.spec.results)


def _as_given(_name: str, array: Array, *_: Any) -> Array:
    return array


def _buffer(view: View, is_transposed: bool) -> Buffer:
    """Row-major, with the batch, the heads and the splits as one axis."""
    inner = 0 if view.buffer in BOUNDS else 1 if view.buffer == "lse" else 2
    leading, trailing = view.shape[: len(view.shape) - inner], view.shape[len(view.shape) - inner :]
    return Buffer(view.buffer, (math.prod(leading), *(trailing[::-1] if is_transposed else trailing)), view.dtype.name)
