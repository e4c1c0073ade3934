"""What a tuning database knows an attention by. Loads no MLIR."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from rockgen.core.dtypes import I8
from rockgen.core.expr import Expr
from rockgen.core.extents import typical
from rockgen.core.spec import KEY, ROW, AttentionSpec
from rockgen.core.views import View


class TuningKey(NamedTuple):
    """The problem of a key, in the order of its flags. The fields are named as those of rockgen.Problem."""

    dtype: str = "f16"
    trans_q: bool = False
    trans_k: bool = False
    trans_v: bool = False
    trans_o: bool = False
    causal: bool = False
    return_lse: bool = False
    split_kv: int = 1
    sliding_window_look_back: int | None = None
    causal_look_back: int | None = None
    num_heads_q: int = 1
    num_heads_kv: int = 1
    g: int = 1
    seq_len_q: int = 1
    seq_len_k: int = 1
    head_dim_qk: int = 1
    head_dim_v: int = 1
    with_attn_scale: bool = False
    with_attn_bias: bool = False
    trans_bias: bool = False

    def __str__(self) -> str:
        given = ((name, value) for name, value in zip(self._fields, self, strict=True) if value is not None)
        return " ".join(f"-{_FLAG_NAMES.get(name, name)} {str(value).lower()}" for name, value in given)

    def canonical(self) -> TuningKey:
        """Without the transposes that move no element, which a graph cannot show."""
        rows, keys = self.seq_len_q > 1, self.seq_len_k > 1
        depth, value_depth = self.head_dim_qk > 1, self.head_dim_v > 1
        return self._replace(
            trans_q=self.trans_q and rows and depth,
            trans_k=self.trans_k and keys and depth,
            trans_v=self.trans_v and keys and value_depth,
            trans_o=self.trans_o and rows and value_depth,
            trans_bias=self.trans_bias and rows and keys,
        )


_FLAG_NAMES = {
    "dtype": "t",
    "trans_q": "transQ",
    "trans_k": "transK",
    "trans_v": "transV",
    "trans_o": "transO",
    "trans_bias": "transBias",
    "with_attn_scale": "with-attn-scale",
    "with_attn_bias": "with-attn-bias",
}


class Variant(NamedTuple):
    """What rocMLIR's key leaves out, though it decides how the keys are best split."""

    fixed_split: bool = False  # The caller set the number of splits.
    lengths: bool = False  # A bound is run-time data.
    extras: bool = False  # A feature that the tuner does not run.

    def __str__(self) -> str:
        split = "fixed-split" if self.fixed_split else "auto-split"
        return split + "+lengths" * self.lengths + "+extras" * self.extras

    @classmethod
    def parse(cls, text: str) -> Variant | None:
        words = text.lower().split("+")
        variant = cls("fixed-split" in words, "lengths" in words, "extras" in words)
        return variant if str(variant) == text.lower() else None


def key_of(attention: AttentionSpec) -> TuningKey:
    tensors = list(_score_tensors(attention))
    biases = [operand for operand, multiplies in tensors if not multiplies]
    return TuningKey(
        dtype=attention.queries.dtype.name,
        trans_q=_is_transposed(attention.queries),
        trans_k=_is_matrix(attention.keys) and not _is_transposed(attention.keys),
        trans_v=_is_transposed(attention.values),
        trans_o=_is_transposed(attention.output),
        causal=attention.masks.causal,
        return_lse=attention.lse is not None,
        split_kv=attention.split_count or 1,
        sliding_window_look_back=attention.masks.sliding_window_look_back,
        causal_look_back=attention.masks.causal_look_back,
        num_heads_q=attention.heads,
        num_heads_kv=attention.kv_heads,
        g=attention.batch,
        seq_len_q=attention.rows,
        seq_len_k=attention.key_count,
        head_dim_qk=attention.head_dim,
        head_dim_v=attention.head_dim_v,
        with_attn_scale=any(multiplies for _, multiplies in tensors),
        with_attn_bias=bool(biases),
        trans_bias=any(map(_is_transposed, biases)),
    )


def variant_of(attention: AttentionSpec) -> Variant:
    has_plain_scores = attention.score is None or attention.queries.dtype == I8 or any(_score_tensors(attention))
    features = (
        attention.masks.first_valid_kv_index,
        attention.sinks,
        attention.blocks,
        attention.cu_seqlens_q,
        attention.key_scale,
    )
    is_plain = has_plain_scores and attention.has_plain_cache and not attention.values_in_keys and not any(features)
    return Variant(
        fixed_split=attention.split_count is not None,
        lengths=any(not isinstance(bound.value, int) for bound in attention.masks.bounds.values()),
        extras=not is_plain,
    )


def _is_matrix(operand: View) -> bool:
    return operand.varies_along(-2) and operand.varies_along(-1)


def _is_transposed(operand: View) -> bool:
    outer, inner = (axis[-1].stride for axis in operand.layout.axes[-2:])
    return _is_matrix(operand) and inner != 1 and (outer == 1 or typical(outer) < typical(inner))


def _score_tensors(attention: AttentionSpec) -> Iterator[tuple[View, bool]]:
    """The score inputs with a value per row or key, and whether each multiplies. Any other counts as a bias."""
    nodes = attention.score.value.nodes() if attention.score else ()
    factors = [_uncast(arg) for node in nodes if node.op == "arith.mulf" for arg in node.args]
    for number, view in enumerate(attention.score_inputs):
        if view.varies_along(ROW) or view.varies_along(KEY):
            yield view, any(factor.op == "input" and factor.value == number for factor in factors)


def _uncast(node: Expr) -> Expr:
    return _uncast(node.args[0]) if node.op in ("arith.extf", "arith.truncf") else node
