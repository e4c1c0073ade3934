"""What a tuning database knows an attention by: the text of its key, and of what that leaves out. Loads no MLIR."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import gcd
from typing import Any

from rockgen.core.dtypes import BF16, F16, FLAG_NAMES, FP8_TYPES, I1, I8, QUANTISED_TYPES, DType
from rockgen.core.expr import DIAGONAL, Expr
from rockgen.core.extents import typical
from rockgen.core.masks import RULES
from rockgen.core.spec import HEAD, KEY, POSITION, ROW, AttentionSpec, by_column_group
from rockgen.core.views import View
from rockgen.errors import RockgenError

_BLOCK_DENSITY = 0.5  # The blocks are run-time data, and the flags need a share.


def tuning_key(spec: AttentionSpec, scalars: Mapping[str, Any] | None = None) -> str:
    """The flags of a problem that has the same key. `scalars` are one launch's; without them, sizes are typical."""
    return spell(key_flags(spec, scalars))


def spell(flags: Mapping[str, Any]) -> str:
    return " ".join(f"-{name} {str(value).lower()}" for name, value in flags.items() if value is not None)


def key_flags(spec: AttentionSpec, scalars: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """rocMLIR's flags in its order, then a dynamic kernel's. A transpose that moves no element is off."""
    if spec.linear_eps is not None:
        raise RockgenError("linear attention has no tiling to tune or draw")
    if is_dynamic := spec.is_dynamic:
        spec = spec.at(scalars or {symbol.value.name: symbol.typical for symbol in spec.symbols})
    biases = [view for view, multiplies in _score_tensors(spec) if not multiplies]
    flags = {
        "t": _flag_name(spec.queries.dtype),
        "transQ": _is_transposed(spec.queries),
        "transK": _is_matrix(spec.keys) and not _is_transposed(spec.keys),
        "transV": _is_transposed(spec.values),
        "transO": _is_transposed(spec.output),
        "causal": spec.masks.causal,
        "return_lse": spec.lse is not None,
        "split_kv": spec.merged_splits if is_dynamic else spec.split_count or 1,
        **spec.masks.look_backs,
        "num_heads_q": spec.heads,
        "num_heads_kv": spec.kv_heads,
        "g": spec.batch,
        "seq_len_q": spec.rows,
        "seq_len_k": spec.key_count,
        "head_dim_qk": spec.head_dim,
        "head_dim_v": spec.head_dim_v,
        "with-attn-scale": any(multiplies for _, multiplies in _score_tensors(spec)),
        "with-attn-bias": bool(biases),
        "transBias": any(map(_is_transposed, biases)),
    }
    if is_dynamic:
        flags |= {"transK": not _is_transposed(spec.keys), "dynamic": True}
        flags |= {name: value for name, value in _serving_flags(spec, biases) if value and name not in flags}
    return flags


def tuned_for(spec: AttentionSpec) -> str:
    """What the key leaves out, though it decides how the keys are best split."""
    has_lengths = any(not isinstance(bound.value, int) for bound in spec.masks.bounds.values())
    split = "fixed-split" if spec.split_count or spec.merged_splits else "auto-split"
    return split + "+lengths" * has_lengths + "+extras" * (not spec.is_dynamic and has_extras(spec))


def has_extras(spec: AttentionSpec) -> bool:
    """Whether it has a feature that a static key does not hold."""
    has_plain_scores = spec.score is None or spec.queries.dtype == I8 or any(_score_tensors(spec))
    features = spec.masks.first_valid_kv_index, spec.sinks, spec.blocks, spec.cu_seqlens_q, spec.key_scale
    has_feature = any((*features, spec.tree_mask, spec.key_indices, spec.weight_factor))
    has_feature |= any((spec.query_scale, spec.output_scale, spec.omits_softmax, spec.fused.given))
    return not (has_plain_scores and spec.has_plain_cache) or spec.values_in_keys or has_feature


def _serving_flags(spec: AttentionSpec, biases: list[View]) -> Iterator[tuple[str, Any]]:
    """Run-time data that a flag needs gets a usual value."""
    keys, score, queries = spec.keys, spec.score, spec.queries.dtype
    if spec.block_table:
        yield "page_size", keys.shape[POSITION]
        head_step, key_step = (keys.layout.axes[axis][-1].stride for axis in (HEAD, POSITION))
        yield "pool_layout", _varies(keys, HEAD) and _varies(keys, POSITION) and head_step < key_step and "nhd"
    yield "latent_v", spec.values_in_keys
    yield "kv_type", keys.dtype in QUANTISED_TYPES and keys.dtype != queries and _flag_name(keys.dtype)
    for scale, cache in ((spec.key_scale, keys), (spec.value_scale, spec.values)):
        if groups := by_column_group(scale):
            yield "kv_scale", "token"
            yield "kv_scale_group", gcd(cache.shape[-1] // groups.shape[-1], spec.head_dim, spec.head_dim_v)
        elif isinstance(scale, View):
            yield "kv_scale", "token" if spec.scales_each_key(scale) else "head"
        else:
            yield "kv_scale", scale is not None and "tensor"
    for name, scale in (("q_scale", spec.query_scale), ("out_scale", spec.output_scale)):
        if scale is not None:
            yield name, "tensor" if not isinstance(scale, View) else "token" if _varies(scale, ROW) else "head"
    usual = BF16 if queries in FP8_TYPES else queries if queries.is_float else F16
    yield "out_type", spec.output.dtype != usual and _flag_name(spec.output.dtype)
    for name, total in (("cu_seqlens_q", spec.rows), ("cu_seqlens_k", spec.key_count)):
        if getattr(spec, name):
            yield name, ",".join(str(total * entry // spec.batch) for entry in range(spec.batch + 1))
    yield from ((name, getattr(spec.masks, name)) for name, rule in RULES.items() if rule.kind is bool)
    for bias in biases:
        same = (axis for axis, size in enumerate(bias.shape) if size > 1 and not bias.varies_along(axis))
        yield "bias_broadcast", ",".join(("batch", "head", "row", "key")[axis] for axis in same)
        if bias.dtype != usual:
            yield "bias_type", "bool" if bias.dtype == I1 else bias.dtype.name.replace("f64", "f32")
    yield "alibi", score and score.value.uses(DIAGONAL)
    for node in score.value.nodes() if score else ():
        if node.op == "arith.mulf" and [arg.op for arg in node.args] == ["math.tanh", "arith.constant"]:
            yield "softcap", f"{node.args[1].value:g}"
    yield "sinks", spec.sinks is not None
    yield "tree_mask", spec.tree_mask is not None
    yield "top_k", spec.key_indices and spec.key_indices.shape[-1]
    if spec.blocks:
        yield "block_density", _BLOCK_DENSITY
        yield "block_size", f"{spec.blocks.rows},{spec.blocks.keys}"
        yield "block_lists", len(spec.blocks.given) > 1


def _flag_name(dtype: DType) -> str:
    return FLAG_NAMES.get(dtype, dtype.name)


def _varies(view: View, axis: int) -> bool:
    return view.shape[axis] != 1 and view.varies_along(axis)


def _is_matrix(operand: View) -> bool:
    return _varies(operand, -2) and _varies(operand, -1)


def _is_transposed(operand: View) -> bool:
    outer, inner = (axis[-1].stride for axis in operand.layout.axes[-2:])
    return _is_matrix(operand) and inner != 1 and (outer == 1 or typical(outer) < typical(inner))


def _score_tensors(spec: AttentionSpec) -> Iterator[tuple[View, bool]]:
    """The score inputs with a value per row or key, and whether each multiplies. Any other counts as a bias."""
    nodes = spec.score.value.nodes() if spec.score else ()
    factors = [_uncast(arg) for node in nodes if node.op == "arith.mulf" for arg in node.args]
    for number, view in spec.score.broadcast_inputs.items() if spec.score else ():
        if _varies(view, ROW) or _varies(view, KEY):
            yield view, any(factor.op == "input" and factor.value == number for factor in factors)


def _uncast(node: Expr) -> Expr:
    return _uncast(node.args[0]) if node.op in ("arith.extf", "arith.truncf") else node
