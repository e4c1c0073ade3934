"""The attentions of a source, as the planner sees them. This needs MLIR."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rockgen.core.spec import AttentionSpec
from rockgen.dialect.conversion import read_spec
from rockgen.driver import modules, pipeline
from rockgen.driver.options import Options
from rockgen.driver.source import Source
from rockgen.errors import RockgenError, Unsupported
from rockgen.passes.diagnostics import find_ops
from rockgen.passes.graph_options import target_for
from rockgen.passes.planning.choose import choose_plan
from rockgen.passes.planning.kernel_plan import Plan
from rockgen.passes.planning.key import TuningKey, Variant, key_of, variant_of
from rockgen.passes.planning.space import tuning_space
from rockgen.passes.targets import Target
from rockgen.tuning.keys import Chip


@contextmanager
def _ops_in(source: Source, options: Options) -> Iterator[tuple[list[Any], Target]]:
    with modules.opened(source, options.arch) as module:
        arch = pipeline.advance_to_rock(module, source, options)
        ops = find_ops(module.operation, "rock.attention", "rock.gridwise_attention")
        try:
            yield ops, target_for(ops[0] if ops else module, arch, options.num_cu, options.num_chiplets)
        except Unsupported as refusal:
            raise RockgenError(f"{source.name}: the attention {refusal}") from None


@contextmanager
def attentions_in(source: Source, options: Options) -> Iterator[tuple[list[AttentionSpec], Target]]:
    """Those of all functions, unless one is named. The records hold IR, so they last only as long as the block."""
    with _ops_in(source, options) as (ops, target):
        yield [read_spec(op) for op in ops], target


@contextmanager
def plans_in(source: Source, options: Options) -> Iterator[list[Plan]]:
    """Likewise, the plans that compiling with these options makes."""
    with _ops_in(source, options) as (ops, target):
        planner, attentions = pipeline.planner(options), map(read_spec, ops)
        yield [
            choose_plan(attention, target, planner.config(op, attention, target))
            for op, attention in zip(ops, attentions, strict=True)
        ]


def graph_keys(source: Source, options: Options) -> tuple[Chip, list[tuple[TuningKey, Variant]]]:
    with attentions_in(source, options) as (attentions, target):
        return chip_of(target), list(dict.fromkeys((key_of(item), variant_of(item)) for item in attentions))


def spaces(source: Source, options: Options, kind: str) -> dict[str, list[str]]:
    """The configurations of each attention, by the problem of its key."""
    with attentions_in(source, options) as (attentions, target):
        distinct = {str(key_of(attention)): attention for attention in attentions}
        return {
            key: [tiling.to_perf_config() for tiling in tuning_space(attention, target, kind)]
            for key, attention in distinct.items()
        }


def chip_of(target: Target) -> Chip:
    return Chip(target.name, target.compute_units, target.chiplets)
