"""An attention's tuning key, and the configuration that a database suggests for it."""

from __future__ import annotations

import logging
from typing import Any

from rockgen.core.spec import AttentionSpec
from rockgen.dialect.conversion import read_spec
from rockgen.errors import Unsupported
from rockgen.passes.planning.choose import choose_plan
from rockgen.passes.planning.key import tuned_for, tuning_key
from rockgen.passes.planning.tiling import PerfConfig
from rockgen.passes.targets import Target

# Pairs of an attention's `tuning_name`, or "" for any attention, and a configuration.
Suggestions = tuple[tuple[str, str], ...]


def suggested_config(attention: AttentionSpec, target: Target, suggestions: Suggestions) -> PerfConfig | None:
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
    attention = read_spec(op)
    if attention.is_dynamic:
        return {}
    return {"tuningKey": tuning_key(attention), "tuningVariant": tuned_for(attention)}


def tuning_name(attention: AttentionSpec) -> str:
    return f"{tuned_for(attention)} {tuning_key(attention)}"
