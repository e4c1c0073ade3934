"""The part of rockgen-bench that takes problem lists, writes CSV and HTML, and compares two runs."""

from __future__ import annotations

import argparse
import math
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import replace

from rockgen import cache
from rockgen.bench import comparing
from rockgen.bench.listed import run_list
from rockgen.bench.page import page
from rockgen.bench.records import Record, read_records, to_csv
from rockgen.bench.tables import markdown_table
from rockgen.driver.options import resolve
from rockgen.errors import RockgenError
from rockgen.frontends.tuning_keys import read_problems
from rockgen.passes.targets import DEFAULT_TARGET, TARGETS
from rockgen.runtime.device import find_device
from rockgen.tools.bench_outputs import print_table
from rockgen.tools.console import STDIN_NAME, note, read_input, write_output

_MOST_JOBS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("lists and reports").add_argument
    add("--problems", metavar="LIST", help="run rockgen alone on these, one problem's flags a line, not on the shapes")
    add("--csv", metavar="FILE", help="write the results with the column names of rocMLIR's reports")
    add("--html", metavar="FILE", help="write one self-contained page with a roofline")
    add("--compare", nargs=2, metavar=("BEFORE", "AFTER"), help="compare two runs, each CSV or JSON, and stop")


def check_arguments(options: argparse.Namespace) -> None:
    modes = [name for name in ("problems", "compare", "show") if getattr(options, name)]
    clashes = {"problems": ("chart", "perf_configs"), "compare": ("chart", "csv")}
    for mode in modes:
        for other in (*modes, "json", "modules", "model", *clashes.get(mode, ())):
            if other != mode and getattr(options, other):
                raise RockgenError(f"--{mode} cannot go with --{other.replace('_', '-')}")
    if (options.show or options.compare) and options.shapes != "*":
        raise RockgenError(f"--{modes[0]} takes whole runs, and no --shapes")


def write_reports(options: argparse.Namespace, records: Sequence[Record]) -> None:
    if options.csv:
        write_output(to_csv(records), options.csv)
    if options.html:
        write_output(page(records), options.html)


def show(options: argparse.Namespace, records: Sequence[Record]) -> None:
    print_table(options, markdown_table(comparing.records_table(records)) + "\n")
    write_reports(options, records)


def compare(options: argparse.Namespace) -> int:
    before, after = map(read_records, options.compare)
    pairs = comparing.pair_up(before, after)
    print_table(options, f"{markdown_table(comparing.comparison_table(pairs))}\n\n{comparing.summary(pairs)}\n")
    if options.html:
        write_output(page(after, before), options.html)
    return 0


def run_problems(options: argparse.Namespace) -> int:
    if len(options.perf_config) > 1 or options.shapes != "*":
        raise RockgenError("--problems takes one --perf-config at most, and no --shapes")
    name = STDIN_NAME if options.problems == "-" else options.problems
    if not isinstance(text := read_input(options.problems), str):
        raise RockgenError(f"{name}:1: this is MLIR bytecode, not a list of problems")
    problems = read_problems(text, name)
    arch = options.arch or ("sm_90a" if options.compile_only else None)
    compiling = resolve(arch, None, next(iter(options.perf_config), None), None, None)
    target = TARGETS[compiling.arch or DEFAULT_TARGET.name]
    device = None if options.count or options.compile_only else find_device(target.vendor)
    repeats = options.repeats if device and device.arch == target.name else None
    if not repeats:
        note(f"nothing is run or timed: the kernels are compiled for {target.name}, and their resources counted")
    deadline = time.monotonic() + (options.budget or math.inf)
    jobs = min(len(os.sched_getaffinity(0)), _MOST_JOBS)

    found: dict[int, Record] = {}
    try:
        for place, record in run_list(problems, replace(compiling, arch=target.name), jobs, repeats, deadline):
            found[place] = record
            print(f"[{len(found)}/{len(problems)}] {record.name}", file=sys.stderr)
    finally:
        if found:
            show(options, [found[place] for place in sorted(found)])
    if len(found) < len(problems):
        note(f"the budget was spent after {len(found)} of {len(problems)} problems")
    if options.compile_only:
        note(f"the programs are in {cache.directory()}")
    return int(not found or any(record.failure for record in found.values()))
