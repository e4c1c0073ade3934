"""How compiling consults the tuning databases. Nothing in a database can make it fail."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache

from rockgen.driver.options import Options
from rockgen.driver.source import Source
from rockgen.errors import RockgenError
from rockgen.files import read_text
from rockgen.frontends.problem import Problem
from rockgen.passes.planning.key import TuningKey, Variant
from rockgen.runtime.plan import Plan
from rockgen.tuning.database import SHIPPED, Database, user_path
from rockgen.tuning.keys import Chip, parse_key, problem_key, problem_variant

_SPLIT_CHOICES = re.compile(r"\b(splits|balanced)\s*=[^,]*,?")
_log = logging.getLogger("rockgen")


def tuned_config(chip: Chip, key: TuningKey, variant: Variant) -> str | None:
    """The user's row for this variant, else the shipped one, else the tiles of the user's row for another variant.

    A measured row beats an estimate, and a later row an earlier one.
    """
    user = _user_database()
    rows = [row for _, row in user.matching(chip, key)] if user else []
    shipped = [row for _, row in _shipped().matching(chip, key) if row.variant == variant]
    if fitting := shipped + [row for row in rows if row.variant in (None, variant)]:
        return max(reversed(fitting), key=lambda row: not row.is_estimate).config
    if rows:
        return _SPLIT_CHOICES.sub("", max(reversed(rows), key=lambda row: not row.is_estimate).config).rstrip(",")
    return None


def tuned_sizes() -> frozenset[tuple[int, int, int]]:
    """The batch, rows and keys at which a call consults the databases: those of the user's rows.

    The shipped rows were measured with static extents, and would cost a growing cache another kernel.
    """
    return _sizes(_user_database())


@lru_cache(maxsize=1)
def _sizes(database: Database | None) -> frozenset[tuple[int, int, int]]:
    keys = []
    for row in (line.row for line in (database.lines if database else ())):
        with suppress(RockgenError):
            keys += [parse_key(row.vector)] if row else []
    return frozenset((key.g, key.seq_len_q, key.seq_len_k) for key in keys)


def tuned_options(source: Source, options: Options) -> Options:
    """The options with what the databases suggest. For a graph this needs MLIR."""
    if options.perf_config is not None or options.tuned:
        return options
    if isinstance(problem := source.content, Problem):
        chip = Chip.named(options.arch, options.num_cu, options.num_chiplets)
        config = tuned_config(chip, problem_key(problem), problem_variant(problem))
        return options if config is None else replace(options, tuned=(("", config),))
    arches = _shipped().arches | (user.arches if (user := _user_database()) else set())
    if options.arch is not None and options.arch not in arches:
        return options
    from rockgen.tuning.attentions import graph_keys

    with suppress(RockgenError):  # The compiler will say what is wrong with the graph.
        return _with_suggestions(options, *graph_keys(source, options))
    return options


def tuned_plan(source: Source, options: Options, plan_for: Callable[[Source, Options], Plan]) -> Plan:
    """`plan_for` fetches or compiles. A graph's keys come from its default program, so a hit needs no MLIR."""
    default = None
    if isinstance(source.content, Problem) or options.perf_config is not None or options.tuned:
        tuned = tuned_options(source, options)
    else:
        default = plan_for(source, options)
        planned: dict[str, int] = next(iter(default.report.get("attentions", ())), {})
        chip = Chip.named(default.arch, planned.get("numCU"), planned.get("numChiplets"))
        tuned = _with_suggestions(options, chip, _reported_keys(default))
    if not tuned.tuned:
        return default or plan_for(source, options)
    try:
        return plan_for(source, tuned)
    except RockgenError as error:
        if isinstance(source.content, Problem):
            # A machine that tuned without a compiler has the program under the name of its configuration.
            with suppress(RockgenError):
                return plan_for(source, replace(options, perf_config=tuned.tuned[0][1], tuned=()))
        default = default or plan_for(source, replace(options, tuned=()))
        _log.warning("the tuning database's row is not used: %s", error)
        return default


def _reported_keys(plan: Plan) -> Iterable[tuple[TuningKey, Variant]]:
    for attention in plan.report.get("attentions", ()):
        # A key can name a type that the flags, and so the rows, cannot.
        with suppress(RockgenError):
            if variant := Variant.parse(attention.get("tuningVariant", "")):
                yield parse_key(attention["tuningKey"]), variant


def _with_suggestions(options: Options, chip: Chip, keys: Iterable[tuple[TuningKey, Variant]]) -> Options:
    configs = {f"{variant} {key}": tuned_config(chip, key, variant) for key, variant in keys}
    return replace(options, tuned=tuple((name, config) for name, config in configs.items() if config))


@cache
def _shipped() -> Database:
    return Database.read(SHIPPED)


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
