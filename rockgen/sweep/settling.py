"""Turns a sample's wishes into a configuration that the planner accepts, so that no sample is thrown away."""

from __future__ import annotations

import json
from dataclasses import asdict, replace

from rockgen import cache, driver
from rockgen.errors import Unsupported
from rockgen.passes.planning.tiling import PerfConfig
from rockgen.passes.targets import lookup
from rockgen.sweep.sample import Choices, Sample, spell_choices


def settle(sample: Sample) -> Sample:
    """The answer is cached, so a machine with no compiler gets the configurations that were compiled for it."""
    if not sample.wishes:
        return sample
    key = cache.key(json.dumps(asdict(sample)).encode(), {})
    if (granted := cache.fetch_note(key)) is None:
        granted = " ".join(_granted(sample))
        cache.store_note(key, granted)
    choices = {name: value for name, value in sample.wishes.items() if name in granted.split()}
    return replace(sample, wishes={}, choices=choices)


def _granted(sample: Sample) -> Choices:
    """Each wish that fits with those before it. A second round grants those that needed a later one."""
    rock = driver.emit(sample.problem, "rock", arch=sample.arch)

    from rockgen.dialect.conversion import read_spec
    from rockgen.driver import modules
    from rockgen.passes.diagnostics import find_ops
    from rockgen.passes.planning.choose import choose_plan

    target = lookup(sample.arch)
    units, chiplets = sample.chip.get("num_cu", target.compute_units), sample.chip.get("num_chiplets", target.chiplets)
    target = replace(target, compute_units=units, chiplets=chiplets)
    granted: Choices = {}
    with modules.opened(driver.Source(rock)) as module:
        for op in find_ops(module.operation, "rock.attention")[:1]:
            attention = read_spec(op).typical()
            fixed = {"splits": merged} if (merged := op.option("mergedSplits")) else {}
            for name, value in [*sample.wishes.items()] * 2:
                if name in granted or name in fixed:
                    continue
                try:
                    choose_plan(attention, target, PerfConfig.parse(spell_choices(fixed | granted | {name: value})))
                except Unsupported:
                    continue
                except Exception:
                    return granted | {name: value}  # A fault of the planner's, which the sample's command must show.
                granted[name] = value
    return granted
