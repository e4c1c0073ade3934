"""The attentions of a source, as the planner sees them. This needs MLIR."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from rockgen.core.extents import evaluate, plain
from rockgen.core.spec import AttentionSpec
from rockgen.core.views import Mode
from rockgen.dialect.fused_maps import read_fused_spec
from rockgen.dialect.operations import find_ops
from rockgen.driver import modules, pipeline
from rockgen.driver.database import SPLIT_CHOICES, Chip
from rockgen.driver.options import Options
from rockgen.driver.source import Source
from rockgen.errors import RockgenError, Unsupported
from rockgen.passes.graph_options import target_for
from rockgen.passes.planning.choose import checked_plan, choose_plan
from rockgen.passes.planning.kernel_plan import Plan
from rockgen.passes.planning.key import tuned_for, tuning_key
from rockgen.passes.planning.space import QUICK_SIZE, tuning_space
from rockgen.passes.planning.tiling import PerfConfig
from rockgen.passes.targets import Target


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
        yield [read_fused_spec(op) for op in ops], target


@contextmanager
def plans_in(source: Source, options: Options) -> Iterator[list[Plan]]:
    """Likewise, the plans that compiling with these options makes. A dynamic one has the sizes of its launch."""
    with _ops_in(source, options) as (ops, _):
        plans = map(pipeline.planner(options).plan, ops)
        yield [
            _at_launch(plan, read_fused_spec(op, plan.attention.fused.given), source)
            for plan, op in zip(plans, ops, strict=True)
        ]


def graph_keys(source: Source, options: Options) -> tuple[Chip, list[tuple[str, str]]]:
    """Each key with what it leaves out."""
    with attentions_in(source, options) as (attentions, target):
        keys = dict.fromkeys((tuning_key(attention), tuned_for(attention)) for attention in attentions)
        return Chip(target.name, target.compute_units, target.chiplets), list(keys)


def spaces(source: Source, options: Options, kind: str) -> dict[str, list[str]]:
    """The configurations of each attention, by its key. The default comes first."""
    found = {}
    with _ops_in(source, options) as (ops, target):
        for key, op in {tuning_key(read_fused_spec(op), source.scalars): op for op in ops}.items():
            if (attention := read_fused_spec(op)).fused.given:
                attention = read_fused_spec(op, pipeline.planner(options).plan(op).attention.fused.given)
            if attention.is_dynamic:
                found[key] = _dynamic_space(attention, source, target, kind)
            else:
                found[key] = [tiling.to_perf_config() for tiling in tuning_space(attention, target, kind)]
    return found


def _dynamic_space(attention: AttentionSpec, source: Source, target: Target, kind: str) -> list[str]:
    """The default leaves the splits to each launch. The others suit this launch, and fit a kernel for any."""
    typical, fixed = attention.typical(), attention.merged_splits
    default = choose_plan(typical, target, PerfConfig({"splits": fixed} if fixed else {})).tiling.to_perf_config()
    configs = [default if fixed else SPLIT_CHOICES.sub("", default)]
    for tiling in tuning_space(replace(_sized(attention, source), split_count=fixed), target, kind):
        with suppress(Unsupported):
            configs.append(checked_plan(typical, target, tiling).tiling.to_perf_config())
    return list(dict.fromkeys(configs))[: QUICK_SIZE if kind == "quick" else None]


def _sized(attention: AttentionSpec, source: Source) -> AttentionSpec:
    """As `typical`, with the sizes of the source's launch where it has one."""

    def sized(mode: Mode) -> Mode:
        return Mode(evaluate(plain(mode.size), source.scalars), mode.stride)

    if not source.scalars:
        return attention.typical()
    launched = attention.with_views(lambda view: view.with_modes(sized))
    return replace(launched, row_limit=attention.most_rows, is_typical=True)


def _at_launch(plan: Plan, attention: AttentionSpec, source: Source) -> Plan:
    tiling = plan.tiling
    if plan.splits_at_launch is not None and source.scalars:
        tiling = replace(tiling, splits=evaluate(plain(plan.splits_at_launch), source.scalars))
    return replace(plan, attention=_sized(attention, source), tiling=tiling, splits_at_launch=None)
