"""rockgen-tune: finds each problem's best configuration, and keeps it in the tuning database."""

from __future__ import annotations

import math
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from rockgen import cache
from rockgen.driver import database
from rockgen.driver.database import Chip
from rockgen.driver.options import Options, resolve
from rockgen.driver.source import Source
from rockgen.errors import MachineError, RockgenError
from rockgen.frontends.flag_syntax import CommandLine, Flag, describe, number, one_of, parse, positive_integer
from rockgen.frontends.flags import DYNAMIC_FLAGS, PROBLEM_FLAGS, STATIC_FLAGS, flags_of, problem_from_values
from rockgen.frontends.problem import Problem
from rockgen.frontends.tuning_keys import keyed_problem, read_problems
from rockgen.passes.planning.key import tuned_for, tuning_key
from rockgen.passes.targets import DEFAULT_TARGET, TARGETS
from rockgen.runtime.device import find_device
from rockgen.tools.console import (
    COMPILE_FLAGS,
    HELP_FLAGS,
    note,
    print_help_or_version,
    read_input,
    run_command,
    write_output,
)
from rockgen.tuning import SPACES, timing
from rockgen.tuning.judges import Cycles, Judge, Times
from rockgen.tuning.tuner import Progress, Result, Tuner, list_space
from rockgen.workers import Workers, default_count

NAME = "rockgen-tune"
DEFAULT_TIMEOUT = 120


def _seconds(text: str) -> float:
    if number(text) <= 0:
        raise ValueError("a positive number of seconds")
    return float(text)


_TUNING_FLAGS = (
    Flag("space", f"{', '.join(SPACES)}; quick by default", one_of(*SPACES), "KIND", aliases=("tuning-space",)),
    Flag("db", "the database; by default the one that compiling reads", str, "FILE", aliases=("o", "output")),
    Flag("budget", "stop after this long, and keep the best so far", _seconds, "SECONDS"),
    Flag("timeout", f"give up on a candidate after this long, {DEFAULT_TIMEOUT} by default", _seconds, "SECONDS"),
    Flag("jobs", "compile this many at once; one per core by default", positive_integer, "N", aliases=("j",)),
    Flag("retune", "start again, even where the database has a row"),
    Flag("estimate", "rank by counts, even where there is a GPU"),
    Flag("compile-only", "fill the cache (ROCKGEN_CACHE_DIR) for a machine with a GPU and no compiler"),
    *HELP_FLAGS,
)
_SECTIONS = {
    "Tuning": _TUNING_FLAGS,
    "The chip, and the function of a graph": tuple(flag for flag in COMPILE_FLAGS if flag.key != "perf_config"),
    "One problem, in place of a file": STATIC_FLAGS,
    "Serving: the kernel of rockgen.attention": DYNAMIC_FLAGS,
}
ALL_FLAGS = tuple(flag for flags in _SECTIONS.values() for flag in flags)

_USAGE = """usage: rockgen-tune [LIST | GRAPH.mlir | -]... [flags]

Checks each candidate configuration, and keeps the best in the tuning database, which rockgen then compiles with.
On a GPU the best is the fastest. Without one, AMD's kernels are ranked by counts and their rows marked as estimates.
A LIST has one problem's flags a line. Run a command again to resume it.

  rockgen-tune -t bf16 -transK -g 8 -num_heads_q 32 -seq_len_q 1 -seq_len_k 8192 -head_dim_qk 128 -head_dim_v 128
  rockgen-tune problems.txt --space full --budget 600
"""


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(NAME, _run, arguments)


def _run(arguments: Sequence[str]) -> int:
    line = parse(arguments, ALL_FLAGS)
    values = line.values
    if print_help_or_version(NAME, values, lambda: _USAGE + describe(_SECTIONS)):
        return 0
    deadline = time.monotonic() + values.get("budget", math.inf)
    options = resolve(values.get("arch"), None, None, values.get("num_cu"), values.get("num_chiplets"))
    (problems, options), space = _problems(line, options), values.get("space", "quick")
    jobs = values.get("jobs", default_count())
    with closing(Workers(jobs, values.get("timeout", DEFAULT_TIMEOUT))) as workers:
        if values.get("compile_only"):
            with cache.as_product():
                return _compile_only(problems, options, space, workers, deadline)
        if values.get("db") in ("", "-"):
            raise RockgenError("--db needs a file name")
        with closing(_judge(options, workers, values)) as judge:
            tuner = Tuner(judge, values.get("db") or database.user_path(), space)
            database.require_writable(tuner.database)
            for problem in problems if values.get("retune") else ():
                tuner.forget(problem)
            try:
                return _tune(tuner, problems, deadline)
            except KeyboardInterrupt:
                _say_how_to_resume("interrupted")
                raise


def _problems(line: CommandLine, options: Options) -> tuple[list[Problem], Options]:
    """The options come back with the chip that the graphs name, where the flags name none."""
    given = [flag.name for flag in PROBLEM_FLAGS if flag.key in line.values and flag.key != "operation"]
    if line.positional and given:
        raise RockgenError(f"-{given[0]} describes a problem, so it cannot go with the file {line.positional[0]!r}")
    if not line.positional and not given:
        raise RockgenError("give a problem's flags, a list of problems or a graph (--help says how)")
    found = [] if line.positional else [problem_from_values(line.values, line.notes)]
    chips = set()
    for name in line.positional:
        chip, problems = _read(read_input(name, line.values), replace(options, function=line.values.get("function")))
        found += problems
        chips |= {chip} if chip else set()
    if len(chips) > 1:
        listed = ", ".join(sorted(f"{chip.arch} with {chip.compute_units} CUs" for chip in chips))
        raise RockgenError(f"the graphs are for several chips ({listed}): tune them apart, or give -arch and -num_cu")
    for chip in chips:
        options = replace(options, arch=chip.arch)
        if chip != Chip.named(chip.arch, options.num_cu, options.num_chiplets):
            options = replace(options, num_cu=chip.compute_units, num_chiplets=chip.chiplets)
    # The database has one row for all problems that differ only in their run-time data.
    distinct: dict[object, Problem] = {}
    for problem in found:
        if problem.backward:
            raise RockgenError("only a forward pass is tuned; rockgen-bench --suite backward times configurations")
        distinct.setdefault((tuning_key(problem.spec, problem.scalars), tuned_for(problem.spec)), problem)
    for message in line.notes:
        note(message)
    return list(distinct.values()), replace(options, arch=options.arch or DEFAULT_TARGET.name)


def _read(source: Source, options: Options) -> tuple[Chip | None, list[Problem]]:
    content, label = source.content, source.name
    if isinstance(content, str) and "func.func" not in content and not label.endswith(".mlir"):
        return None, read_problems(content, label)
    try:
        from rockgen.driver.attentions import graph_keys
    except ImportError:
        raise RockgenError(f"reading the graph {label} needs torch-mlir; give its --emit-tuning-key instead") from None
    chip, keys = graph_keys(source, options)
    if not keys:
        raise RockgenError(f"{label} holds no attention")
    return chip, [keyed_problem(*key) for key in keys]


def _judge(options: Options, workers: Workers, values: Mapping[str, Any]) -> Judge:
    target = TARGETS[str(options.arch)]
    device = None if values.get("estimate") else find_device(target.vendor)
    if device is not None and device.arch == target.name:
        gpu = Workers(1, workers.timeout)
        if failure := gpu.run_one(timing.require_torch):
            gpu.close()
            raise RockgenError(failure.reason)
        if (planned := options.num_cu or target.compute_units) != device.compute_units:
            note(f"the rows are for {planned} compute units, though this {device.name} has {device.compute_units}")
        return Times(options, workers, gpu, device.name)
    if target.vendor != "amd":
        raise RockgenError(
            f"{target.name} has no emulator, so its candidates can be checked only on its GPU; "
            "--compile-only fills the cache for a machine that has one"
        )
    note(f"nothing is timed: candidates for {target.name} are checked on the emulator and ranked by their counts")
    return Cycles(options, workers)


def _tune(tuner: Tuner, problems: Sequence[Problem], deadline: float) -> int:
    failed = finished = 0
    for place, problem in enumerate(problems, 1):
        if time.monotonic() >= deadline:
            break
        try:
            with _progress(place, problems) as progress:
                result = tuner.tune(problem, deadline, progress)
        except MachineError:
            raise
        except RockgenError as error:
            print(f"{NAME}: error: {_label(problem)}: {error}", file=sys.stderr)
            failed += 1
            continue
        write_output(f"{_label(problem)}\n  {_describe(result)}\n")
        finished += result is None or result.tried == result.total
    write_output(f"{finished} of {len(problems)} problems are tuned in {tuner.database}\n")
    if finished + failed < len(problems):
        _say_how_to_resume("the budget is spent" if time.monotonic() >= deadline else "some candidates were not tried")
    if os.path.realpath(tuner.database) != os.path.realpath(database.user_path()):
        note(f"compiling uses this database where {database.VARIABLE} names it")
    return int(failed > 0)


def _describe(result: Result | None) -> str:
    if result is None:
        return "tuned before; --retune starts again"
    tried = f"{result.tried} of {result.total} candidates"
    if (choice := result.choice) is None:
        return f"no row yet, after {tried}"
    if choice.default_cost is None:
        against = "the default failed"
    elif choice.default_cost == choice.cost:
        against = "the default stays"
    elif choice.tflops is None:
        against = f"{1 - choice.cost / choice.default_cost:.0%} less work than the default"
    else:
        against = f"{choice.default_cost / choice.cost:.3f}x the default's speed"
    figures = "estimate" if choice.tflops is None else f"{choice.cost:.1f} us, {choice.tflops:.4g} TFlops"
    return f"{choice.config}\n  {figures}; {against}; {tried}"


def _compile_only(problems: Sequence[Problem], options: Options, kind: str, workers: Workers, deadline: float) -> int:
    compiled = total = 0
    for place, problem in enumerate(problems, 1):
        configs = list_space(workers, problem, options, kind)
        jobs = {item: partial(timing.prepare, problem, replace(options, perf_config=item), False) for item in configs}
        total += len(configs)
        with _progress(place, problems) as progress:
            for done, (config, failure) in enumerate(workers.run(jobs, deadline), 1):
                progress(done, len(configs), failure and (config, failure.reason))
                compiled += failure is None
        if time.monotonic() >= deadline:
            _say_how_to_resume("the budget is spent")
            break
    write_output(f"{compiled} of {total} candidates for {options.arch} are in {cache.directory()}\n")
    return int(compiled == 0)


def _say_how_to_resume(why: str) -> None:
    note(f"{why}; nothing is lost, and the same command (without --retune) goes on from here")


def _label(problem: Problem) -> str:
    """The flags, with a long list of values cut short."""
    return re.sub(r"((?:-?[0-9]+,){3})\S+,\S+", r"\1...", " ".join(flags_of(problem)))


@contextmanager
def _progress(place: int, problems: Sequence[Problem]) -> Iterator[Progress]:
    """A bar on a terminal. A log gets a line for each tenth of the candidates."""
    from rich import progress as bars
    from rich.console import Console

    console, label = Console(stderr=True), f"problem {place} of {len(problems)}"
    columns = bars.TextColumn(label), bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn()
    with bars.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(label, total=None)

        def report(done: int, total: int, failure: tuple[str, str] | None) -> None:
            bar.update(task, completed=done, total=total)
            if failure:
                print(f"{NAME}: dropped {failure[0]}: {failure[1]}", file=sys.stderr)
            if not console.is_terminal and done * 10 // total != (done - 1) * 10 // total:
                print(f"{label}: {done} of {total} candidates", file=sys.stderr)

        yield report


if __name__ == "__main__":
    sys.exit(main())
