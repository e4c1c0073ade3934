"""How compiling consults the tuning databases. Nothing in a database can make it fail."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from rockgen.core.extents import evaluate, plain
from rockgen.core.spec import AttentionSpec, Spec
from rockgen.driver.database import SPLIT_CHOICES, Chip, Database, user_path
from rockgen.driver.options import Options
from rockgen.driver.source import Source
from rockgen.errors import RockgenError
from rockgen.files import read_text
from rockgen.frontends.tuning_keys import keyed_problem
from rockgen.passes.planning.key import has_extras, tuned_for, tuning_key
from rockgen.runtime.plan import Plan

_log = logging.getLogger("rockgen")


def tuned_config(chip: Chip, key: str, variant: str) -> str | None:
    """The user's row for this variant, else the tiles of the user's row for another variant.

    A measured row beats an estimate, and a later row an earlier one.
    """
    user = _user_database()
    rows = [row for _, row in user.matching(chip, key)] if user else []
    if fitting := [row for row in rows if row.variant in (None, variant)]:
        return max(reversed(fitting), key=lambda row: not row.is_estimate).config
    if rows:
        return SPLIT_CHOICES.sub("", max(reversed(rows), key=lambda row: not row.is_estimate).config).rstrip(",")
    return None


def tuned_sizes() -> frozenset[tuple[int, ...]]:
    """The batch, rows and keys at which a call consults the database: those of its rows."""
    return _sizes(_user_database())


@lru_cache(maxsize=1)
def _sizes(database: Database | None) -> frozenset[tuple[int, ...]]:
    sizes = set()
    for row in filter(None, (line.row for line in (database.lines if database else ()))):
        with suppress(RockgenError):
            problem = keyed_problem(row.vector)
            sizes.add(_sizes_at(problem.spec, problem.scalars))
    return frozenset(sizes)


def _sizes_at(spec: AttentionSpec, scalars: Mapping[str, Any]) -> tuple[int, ...]:
    return tuple(evaluate(plain(extent), scalars) for extent in (spec.batch, spec.rows, spec.key_count))


def _config_for(chip: Chip, spec: Spec, scalars: Mapping[str, Any]) -> str | None:
    """A dynamic kernel with no row of its own takes that of the static kernel, unless its splits are fixed."""
    if not isinstance(spec, AttentionSpec) or spec.linear_eps is not None:
        return None
    if spec.is_dynamic and not (scalars and _sizes_at(spec, scalars) in tuned_sizes()):
        return None
    config = tuned_config(chip, tuning_key(spec, scalars), tuned_for(spec))
    if config or not spec.is_dynamic or spec.merged_splits:
        return config
    return tuned_config(chip, tuning_key(spec.at(scalars)), tuned_for(spec) + "+extras" * has_extras(spec))


def tuned_options(source: Source, options: Options) -> Options:
    """The options with what the databases suggest. For a graph this needs MLIR."""
    if options.perf_config is not None or options.tuned:
        return options
    if (spec := source.spec) is not None:
        config = _config_for(Chip.named(options.arch, options.num_cu, options.num_chiplets), spec, source.scalars)
        return options if config is None else replace(options, tuned=(("", config),))
    arches = user.arches if (user := _user_database()) else set()
    if options.arch is not None and options.arch not in arches:
        return options
    from rockgen.driver.attentions import graph_keys

    with suppress(RockgenError):  # The compiler will say what is wrong with the graph.
        return _with_suggestions(options, *graph_keys(source, options))
    return options


def tuned_plan(source: Source, options: Options, plan_for: Callable[[Source, Options], Plan]) -> Plan:
    """`plan_for` fetches or compiles. A graph's keys come from its default program, so a hit needs no MLIR."""
    default = None
    if source.spec or options.perf_config is not None or options.tuned:
        tuned = tuned_options(source, options)
    else:
        default = plan_for(source, options)
        attentions = default.attention_entries or [{}]
        chip = Chip.named(default.arch, attentions[0].get("numCU"), attentions[0].get("numChiplets"))
        keys = [(item["tuningKey"], item["tuningVariant"]) for item in attentions if "tuningKey" in item]
        tuned = _with_suggestions(options, chip, keys)
    if not tuned.tuned:
        return default or plan_for(source, options)
    try:
        return plan_for(source, tuned)
    except RockgenError as error:
        if source.spec:
            # A machine that tuned without a compiler has the program under the name of its configuration.
            with suppress(RockgenError):
                return plan_for(source, replace(options, perf_config=tuned.tuned[0][1], tuned=()))
        default = default or plan_for(source, replace(options, tuned=()))
        _log.warning("the tuning database's row is not used: %s", error)
        return default


def _with_suggestions(options: Options, chip: Chip, keys: Iterable[tuple[str, str]]) -> Options:
    configs = {f"{variant} {key}": tuned_config(chip, key, variant) for key, variant in keys}
    return replace(options, tuned=tuple((name, config) for name, config in configs.items() if config))


def _user_database() -> Database | None:
    path = user_path()
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path costs more than the rest of a lookup)
    except (OSError, ValueError):
        return None
    return _read(path, (status.st_ino, status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=2)
def _read(path: str, _version: tuple[int, ...]) -> Database | None:
    try:
        database = Database(read_text(path), path)
    except RockgenError as error:
        _log.warning("the tuning database is not used: %s", error)
        return None
    if faults := database.faults:
        others = f" (nor are {len(faults) - 1} more)" if len(faults) > 1 else ""
        _log.warning("a line of the tuning database is not used%s: %s", others, faults[0])
    return database
