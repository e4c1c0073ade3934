"""An attention's tuning key, and the configuration that a database suggests for it."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any

from rockgen.dialect.symbols import typical
from rockgen.passes.attention import FIRST_SCORE_INPUT, HEAD, KEY, ROW, Attention, Operand
from rockgen.passes.diagnostics import Unsupported
from rockgen.passes.dtypes import I8
from rockgen.passes.planning.choose import choose_plan
from rockgen.passes.planning.key import TuningKey, Variant
from rockgen.passes.planning.tiling import PerfConfig
from rockgen.passes.targets import Target

# Pairs of an attention's `tuning_name`, or "" for any attention, and a configuration.
Suggestions = tuple[tuple[str, str], ...]

_CASTS = ("arith.extf", "arith.truncf")


def suggested_config(attention: Attention, target: Target, suggestions: Suggestions) -> PerfConfig | None:
    """None if nothing is suggested for this attention, or what is does not fit."""
    config = next((config for name, config in suggestions if not name or name == tuning_name(attention)), None)
    if config is None:
        return None
    try:
        parsed = PerfConfig.parse(config)
        if not parsed.is_hint:
            choose_plan(attention, target, parsed)
    except (Unsupported, ArithmeticError) as refusal:
        logging.getLogger("rockgen").warning(
            "the tuning database's %.200s does not fit, so the default is used: %s", config, refusal
        )
        return None
    return parsed


def describe_tuning(op: Any) -> dict[str, str]:
    """For the report, from which a cached program's rows are found without MLIR."""
    attention = Attention.read_from(op)
    if attention.is_dynamic:
        return {}
    return {"tuningKey": str(key_of(attention)), "tuningVariant": str(variant_of(attention))}


def tuning_name(attention: Attention) -> str:
    return f"{variant_of(attention)} {key_of(attention)}"


def key_of(attention: Attention) -> TuningKey:
    tensors = list(_score_tensors(attention))
    biases = [operand for operand, multiplies in tensors if not multiplies]
    return TuningKey(
        dtype=attention.queries.dtype.name,
        trans_q=_is_transposed(attention.queries),
        trans_k=_is_matrix(attention.keys) and not _is_transposed(attention.keys),
        trans_v=_is_transposed(attention.values),
        trans_o=_is_transposed(attention.output),
        causal=attention.causal,
        return_lse=attention.lse is not None,
        split_kv=attention.split_count or 1,
        sliding_window_look_back=attention.window_look_back,
        causal_look_back=attention.causal_look_back,
        num_heads_q=attention.heads,
        num_heads_kv=max(attention.keys.shape[HEAD], attention.values.shape[HEAD]),
        g=attention.batch,
        seq_len_q=attention.rows,
        seq_len_k=attention.key_count,
        head_dim_qk=attention.depth,
        head_dim_v=attention.value_depth,
        with_attn_scale=any(multiplies for _, multiplies in tensors),
        with_attn_bias=bool(biases),
        trans_bias=any(map(_is_transposed, biases)),
    )


def variant_of(attention: Attention) -> Variant:
    has_plain_scores = attention.score_body is None or attention.queries.dtype == I8 or any(_score_tensors(attention))
    features = (attention.first_key, attention.sinks, attention.blocks, attention.row_starts, attention.key_scale)
    is_plain = has_plain_scores and attention.has_plain_cache and not attention.values_in_keys and not any(features)
    return Variant(
        fixed_split=attention.split_count is not None,
        lengths=any(bound.constant is None for bound in attention.bounds),
        extras=not is_plain,
    )


def _is_matrix(operand: Operand) -> bool:
    return operand.varies_along(-2) and operand.varies_along(-1)


def _is_transposed(operand: Operand) -> bool:
    outer, inner = (axis[-1].stride for axis in operand.layout.axes[-2:])
    return _is_matrix(operand) and inner != 1 and (outer == 1 or typical(outer) < typical(inner))


def _score_tensors(attention: Attention) -> Iterator[tuple[Operand, bool]]:
    """The score inputs with a value per row or key, and whether each multiplies. Any other counts as a bias."""
    if attention.score_body is None:
        return
    arguments = list(attention.score_body.arguments)[FIRST_SCORE_INPUT:]
    for operand, argument in zip(attention.score_inputs, arguments, strict=True):
        if operand.varies_along(ROW) or operand.varies_along(KEY):
            yield operand, _multiplies(argument)


def _multiplies(value: Any) -> bool:
    users = [use.owner.operation for use in value.uses]
    return any(user.name == "arith.mulf" or (user.name in _CASTS and _multiplies(user.result)) for user in users)
