"""rockgen-bench: times our kernels beside the peers that run on this GPU, or counts AMD's without one."""

from __future__ import annotations

import argparse
import json
import math
import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypeVar

from rockgen import cache
from rockgen.bench import tables
from rockgen.bench.charts import speed_chart
from rockgen.bench.page import page
from rockgen.bench.records import Record, from_results, is_json, pair_up, parse_records, read_records, to_csv
from rockgen.bench.results import DISAGREES, FORMAT, OURS, PEERS, WRONG_OUTPUT, Results
from rockgen.bench.shapes import SHAPES, select
from rockgen.bench.suites import SUITES, select_shapes
from rockgen.bench.trials import Trial, compile_all, in_parallel, warm_up_jobs
from rockgen.driver.options import resolve
from rockgen.errors import RockgenError, require
from rockgen.files import read_text
from rockgen.frontends.tuning_keys import read_problems
from rockgen.passes.targets import DEFAULT_TARGET, TARGETS, lookup
from rockgen.runtime.device import find_device
from rockgen.tools.console import STDIN_NAME, note, read_input, run_command, write_output
from rockgen.version import __version__
from rockgen.workers import Job, default_count

if TYPE_CHECKING:
    from rockgen.bench.runner import Runner

NAME = "rockgen-bench"
T = TypeVar("T")

_STDOUT = "-"
_USUAL_ARCH, _USUAL_SUITE = "sm_90a", "kernels"
_OF_THE_SHAPES = ("chart", "csv", "html", "count", "perf_config", "perf_configs")
_NOT_OF_A_SUITE = ("show", "compare", "problems", "modules", "model", "flex", "projections", "count")
# By mode, the options that it has no use for.
_CLASHES = {
    "cycles": (*_OF_THE_SHAPES, *_NOT_OF_A_SUITE, "suite", "serving", "json", "budget", "compile_only", "peers"),
    "serving": ("suite", *_NOT_OF_A_SUITE),
    "suite": _NOT_OF_A_SUITE,
    "problems": ("compare", "show", "json", "modules", "model", "chart", "perf_configs"),
    "compare": ("show", "json", "modules", "model", "chart", "csv"),
    "show": ("json", "modules", "model"),
    "modules": (*_OF_THE_SHAPES, "budget"),
    "flex": (*_OF_THE_SHAPES, "budget", "problems", "compare", "show"),
    "projections": (*_OF_THE_SHAPES, "budget", "problems", "compare", "show"),
    "model": (*_OF_THE_SHAPES, "budget"),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=NAME,
        description="Checks and times rockgen's attention kernels beside the peers that run on this GPU. "
        "With no GPU, counts the AMD kernels' instructions, registers and bytes beside Triton's.",
        epilog=f"The shapes of the suite {_USUAL_SUITE} are {', '.join(shape.name for shape in SHAPES)}.",
    )
    add = parser.add_argument
    add(
        "--suite",
        choices=SUITES,
        help="static kernels (the default), calls of rockgen.attention from real models, each of its features, "
        "or the backward pass",
    )
    add("--shapes", default="*", metavar="GLOBS", help="the shapes to run, such as 'decode-*,prefill-mha'")
    add("--peers", metavar="GLOBS", help=f"'none', or some of {', '.join(PEERS)}; by default the suite's own")
    add(
        "--perf-config",
        action="append",
        default=[],
        metavar="[GLOBS@]CONFIG",
        help="also time this configuration, on these shapes or on all; may be repeated",
    )
    add("--perf-configs", metavar="FILE", help="a file with one [GLOBS@]CONFIG a line, and # comments")
    add("--arch", "-arch", help="the target; by default the GPU found, and with --compile-only sm_90a")
    add("--compile-only", action="store_true", help="fill the cache (ROCKGEN_CACHE_DIR) and stop; needs no GPU")
    add("--count", action="store_true", help="count the AMD kernels instead of timing, even where there is a GPU")
    add("--serving", action="store_true", help="the same as --suite serving")
    add("--repeats", type=_positive, default=25, metavar="N", help="replays whose median is taken (25)")
    add("--budget", type=_positive, metavar="SECONDS", help="start no measurement after this long")
    add("--json", metavar="FILE", help="write the results, again after each measurement")
    add("--chart", metavar="FILE", help="draw the results as SVG")
    add(
        "--show", metavar="FILE", help="print the JSON or CSV of an earlier run, and write its reports, without running"
    )
    add("--modules", nargs="?", const="*", metavar="GLOBS", help="time PyTorch modules: eager, Inductor and ours")
    add("--flex", nargs="?", const="*", metavar="GLOBS", help="time masks and score functions beside FlexAttention")
    add("--projections", nargs="?", const="*", metavar="GLOBS", help="time Llama's GEMMs beside torch.matmul")
    add("--model", action="store_true", help="time a Mistral-shaped Transformers model beside its sdpa attention")
    add("--version", action="version", version=f"{NAME} {__version__}")
    add = parser.add_argument_group("lists and reports").add_argument
    add("--problems", metavar="LIST", help="run rockgen alone on these, one problem's flags a line, not on the shapes")
    add("--csv", metavar="FILE", help="write the results with the column names of rocMLIR's reports")
    add("--html", metavar="FILE", help="write one self-contained page with a roofline")
    add("--compare", nargs=2, metavar=("BEFORE", "AFTER"), help="compare two runs, each CSV or JSON, and stop")
    add = parser.add_argument_group("the cycle model of an AMD compute unit").add_argument
    add("--cycles", metavar="FILE", help="model the main loops in LLVM's assembly, or in llvm-objdump's listing")
    add("--waves", type=_positive, metavar="N", help="of a workgroup; a listing needs this and --arch")
    add("--workgroups", type=_positive, metavar="N", help="resident ones; by default all that fit, and 1 in a listing")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive 32-bit integer")
    return int(text)


def _check_options(options: Namespace) -> None:
    for mode in _CLASHES:  # Else an unset shell variable would start the whole benchmark.
        require(getattr(options, mode) != "", f"--{mode} got an empty value")
    for mode in (mode for mode in _CLASHES if getattr(options, mode)):
        for other in _CLASHES[mode]:
            require(not getattr(options, other), f"--{mode} cannot go with --{other.replace('_', '-')}")
        require(mode not in ("show", "compare") or options.shapes == "*", f"--{mode} takes whole runs, and no --shapes")
    require(options.cycles or not (options.waves or options.workgroups), "--waves and --workgroups need --cycles")
    if (options.chart or options.html) and find_spec("matplotlib") is None:
        raise RockgenError("--chart and --html need matplotlib: install it, or rockgen's bench extra")


def _outputs(options: Namespace) -> dict[str, str]:
    return {f"--{name}": path for name in ("json", "chart", "csv", "html") if (path := getattr(options, name))}


def _check_paths(options: Namespace) -> None:
    """Fails now, rather than after minutes of measuring."""
    read = (options.problems, options.show, options.perf_configs, *(options.compare or ()))
    inputs = {os.path.realpath(path) for path in read if path}
    taken: dict[str, str] = {}
    for flag, path in _outputs(options).items():
        place = path if path == _STDOUT else os.path.realpath(path)
        if place in inputs:
            raise RockgenError(f"the output would overwrite the input file {path!r}")
        if place != os.devnull and taken.setdefault(place, flag) != flag:
            raise RockgenError(f"{taken[place]} and {flag} both write to {path!r}")
        if path == _STDOUT:
            continue
        # Unlike Path's, these tests raise nothing for a name that is too long or may not be searched.
        if os.path.isdir(place):  # noqa: PTH112
            raise RockgenError(f"cannot write {path}: it is a directory")
        if not os.path.isdir(os.path.dirname(path) or "."):  # noqa: PTH112, PTH120
            raise RockgenError(f"cannot write {path}: its directory does not exist")


def _print_table(options: Namespace, text: str) -> None:
    if _STDOUT not in _outputs(options).values():
        write_output(text)


@contextmanager
def reporting(
    options: Namespace, describe: Callable[[], str], files: Mapping[str | None, Callable[[], str]]
) -> Iterator[Callable[[], None]]:
    """Yields what writes `files` again as a run goes on. Stdout is written once, however the run ends."""

    def save() -> None:
        for path, content in files.items():
            if path and path != _STDOUT:
                write_output(content(), path)

    try:
        yield save
    finally:
        _print_table(options, describe())
        if _STDOUT in files:
            write_output(files[_STDOUT]())


def _progress(items: Iterable[T], total: int, label: str) -> Iterator[T]:
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    return iter(track(items, label, total, console=console, transient=True, disable=not console.is_terminal))


def _peers(options: Namespace, names: Iterable[str]) -> list[str]:
    return [] if options.peers == "none" else select(names, "*" if options.peers is None else options.peers, "peer")


def _deadline(options: Namespace) -> float:
    return time.monotonic() + (options.budget or math.inf)


def _require_gpu() -> None:
    advice = "--compile-only fills the cache for a machine that has one, and --count counts the AMD kernels"
    try:
        import torch
    except ImportError:
        raise RockgenError(f"timing needs torch and a GPU; {advice}") from None
    if not torch.cuda.is_available():
        raise RockgenError(f"timing needs a GPU that torch can use; {advice}")


def _start(options: Namespace, warm_up: Mapping[Any, Job]) -> Runner:
    deadline = _deadline(options)
    _require_gpu()
    from rockgen.bench.runner import Runner

    if min(len(warm_up), default_count()) > 1:
        list(_progress(in_parallel(warm_up, deadline), len(warm_up), "compiling"))
    return Runner(options.arch, options.repeats, deadline)


def _measure(runner: Runner, trials: Sequence[Trial], save: Callable[[], None]) -> None:
    for number, (trial, item) in enumerate(zip(trials, runner.run(trials), strict=True), 1):
        print(f"[{number}/{len(trials)}] {trial}: {item.failure or f'{item.microseconds:.1f}'}", file=sys.stderr)
        save()


def _has_fault(results: Results) -> bool:
    """A kernel of ours is wrong or disagrees with a peer's, a default does not run, or nothing of ours was timed."""
    items = [item for row in results.rows for item in row.measurements]
    return (
        any((item.failure or "").startswith(WRONG_OUTPUT if item.contender == OURS else DISAGREES) for item in items)
        or any(row.is_unserved for row in results.rows)
        or not any(item.microseconds for item in items if item.contender == OURS)
    )


def _compile_only(options: Namespace, trials: Sequence[Trial]) -> int:
    ours, arch, failed = [trial for trial in trials if trial.is_ours], options.arch or _USUAL_ARCH, 0
    for trial, failure in _progress(compile_all(ours, arch), len(ours), "compiling"):
        print(f"{trial}: {f'skipped: {failure.reason}' if failure else 'compiled'}", file=sys.stderr)
        failed += failure is not None
    write_output(f"{len(ours) - failed} of {len(ours)} programs for {arch} are in {cache.directory()}\n")
    return int(failed == len(ours))


def _shape_trials(options: Namespace) -> list[Trial]:
    suite = "serving" if options.serving else options.suite or _USUAL_SUITE
    configs, peers = {shape: [""] for shape in select_shapes(suite, options.shapes)}, _peers(options, PEERS)
    require(peers or not options.chart, "--chart compares with the peers, so it cannot go with --peers none")
    lines = [*options.perf_config, *(read_text(options.perf_configs).splitlines() if options.perf_configs else ())]
    for line in filter(None, (line.partition("#")[0].strip() for line in lines)):
        globs, _, config = line.rpartition("@")
        for shape in configs.keys() & select_shapes(suite, globs or "*"):
            configs[shape].append(config.strip())
    trials = []
    for shape, own in configs.items():
        trials += [Trial(shape, OURS, config or None) for config in dict.fromkeys(own)]
        trials += [Trial(shape, peer) for peer in (shape.peers if options.peers is None else peers)]
    return trials


def _shapes(options: Namespace) -> int:
    trials = _shape_trials(options)
    if options.compile_only:
        return _compile_only(options, trials)
    runner = _start(options, warm_up_jobs(trials, options.arch))
    results = runner.results
    files = {options.json: results.to_json, options.csv: lambda: to_csv(list(from_results(results)))}
    try:
        with reporting(options, partial(tables.describe, results), files) as save:
            _measure(runner, trials, save)
    finally:
        if options.html:
            write_output(page(list(from_results(results))), options.html)
    if options.chart:
        write_output(speed_chart(results), options.chart)
    return int(_has_fault(results))


def _torch(options: Namespace) -> int:
    for package in ["torch", *["transformers"] * options.model]:
        require(find_spec(package), f"this benchmark needs {package}, which is not installed")
    from rockgen.bench import flex_variants, model, projections, torch_modules

    names = select(torch_modules.SUITE, options.modules, "module") if options.modules else []
    variants = select(flex_variants.SUITE, options.flex, "variant") if options.flex else []
    products = select(projections.SUITE, options.projections, "projection") if options.projections else []
    if options.compile_only:
        arch = options.arch or _USUAL_ARCH
        torch_modules.compile_ahead(names, arch)
        flex_variants.compile_ahead(variants, arch)
        projections.compile_ahead(products, arch)
        if options.model:
            model.compile_ahead(arch)
        write_output(f"the kernels for {arch} are in {cache.directory()}\n")
        return 0
    jobs = {name: partial(torch_modules.compile_with_inductor, name) for name in names}
    runner = _start(options, jobs | flex_variants.warm_up_jobs(variants))
    machine = {"format": FORMAT, "device": runner.results.device, "torch": runner.results.versions["torch"]}
    rows: dict[str, list[dict[str, Any]]] = {"modules": [], "model": [], "flex": [], "projections": []}
    runs = {"modules": torch_modules.measure(names, runner), "model": model.measure() if options.model else iter(())}
    runs |= {"flex": flex_variants.measure(variants, runner), "projections": projections.measure(products, runner)}

    def describe() -> str:
        heading = f"{machine['device']} (torch {machine['torch']})"
        parts = (("modules", torch_modules), ("model", model), ("flex", flex_variants), ("projections", projections))
        return tables.document(heading, *(part.describe(rows[name]) for name, part in parts))

    with reporting(options, describe, {options.json: lambda: json.dumps(machine | rows, indent=1) + "\n"}) as save:
        for part, row in ((part, row) for part, run in runs.items() for row in run):
            rows[part].append(row)
            print(f"{row['name']}: done", file=sys.stderr)
            save()
    ours = {OURS, *flex_variants.CONTENDERS[1:]}
    return int(any(ours & row["failures"].keys() for part in rows.values() for row in part))


def _counts_instead(options: Namespace) -> bool:
    """Without a GPU to time them on, AMD's kernels are counted, unless an option asks for times."""
    if options.count:
        return True
    if options.compile_only or options.chart or options.csv or options.html or options.shapes != "*":
        return False
    if options.suite or options.serving or options.peers not in (None, "*", "none", "triton"):
        return False
    if options.arch is not None and lookup(options.arch).vendor != "amd":
        return False
    try:
        import torch
    except ImportError:
        return True
    return not torch.cuda.is_available() or (options.arch is not None and not torch.version.hip)


def _count(options: Namespace) -> int:
    from rockgen.bench import amd_report

    if options.compile_only or options.chart or options.shapes != "*" or options.perf_configs:
        raise RockgenError(
            "counting has its own shapes, and takes no --shapes, --chart, --compile-only or --perf-configs"
        )
    if options.csv or options.html:
        raise RockgenError("with --count, --csv and --html need a list of --problems")
    with_triton = bool(_peers(options, ["triton"]))
    targets = amd_report.targets_to_count(options.arch)
    report = amd_report.Report()
    for target in _progress(targets, len(targets), "counting"):
        report.add(target, options.perf_config, with_triton)
    _print_table(options, report.describe())
    if options.json:
        write_output(report.to_json(), options.json)
    return 0


def _cycles(options: Namespace) -> int:
    from rockgen.bench.cycle_report import describe_assembly

    require(options.shapes == "*", "--cycles cannot go with --shapes")
    text = read_input(options.cycles, {}).content
    require(isinstance(text, str), "--cycles takes AMDGPU assembly, not MLIR bytecode")
    write_output(describe_assembly(str(text), options.arch, options.waves, options.workgroups))
    return 0


def _problems(options: Namespace) -> int:
    from rockgen.bench.problem_lists import run_list

    if len(options.perf_config) > 1 or options.shapes != "*":
        raise RockgenError("--problems takes one --perf-config at most, and no --shapes")
    name = STDIN_NAME if options.problems == "-" else options.problems
    if not isinstance(text := read_input(options.problems, {}).content, str):
        raise RockgenError(f"{name}:1: this is MLIR bytecode, not a list of problems")
    problems = read_problems(text, name)
    arch = options.arch or (_USUAL_ARCH if options.compile_only else None)
    compiling = resolve(arch, None, next(iter(options.perf_config), None), None, None)
    target = TARGETS[compiling.arch or DEFAULT_TARGET.name]
    device = None if options.count or options.compile_only else find_device(target.vendor)
    repeats = options.repeats if device and device.arch == target.name else None
    if not repeats:
        note(f"nothing is run or timed: the kernels are compiled for {target.name}, and their resources counted")

    found: dict[int, Record] = {}
    try:
        for place, record in run_list(problems, replace(compiling, arch=target.name), repeats, _deadline(options)):
            found[place] = record
            print(f"[{len(found)}/{len(problems)}] {record.name}", file=sys.stderr)
    finally:
        if found:
            _show_records(options, [found[place] for place in sorted(found)])
    if len(found) < len(problems):
        note(f"the budget was spent after {len(found)} of {len(problems)} problems")
    if options.compile_only:
        note(f"the programs are in {cache.directory()}")
    return int(not found or any(record.failure for record in found.values()))


def _show_records(options: Namespace, records: Sequence[Record], table: str = "") -> None:
    _print_table(options, table or tables.markdown_table(tables.records_table(records)) + "\n")
    if options.csv:
        write_output(to_csv(records), options.csv)
    if options.html:
        write_output(page(records), options.html)


def _show(options: Namespace) -> int:
    if not is_json(text := read_text(options.show)):
        require(not options.chart, f"--chart needs the JSON of a run, which {options.show} is not")
        _show_records(options, parse_records(text, options.show))
        return 0
    results = Results.parse(text, options.show)
    _show_records(options, list(from_results(results)), tables.describe(results))
    if options.chart:
        write_output(speed_chart(results), options.chart)
    return 0


def _compare(options: Namespace) -> int:
    before, after = map(read_records, options.compare)
    pairs = pair_up(before, after)
    table = tables.markdown_table(tables.comparison_table(pairs))
    _print_table(options, tables.document(table, tables.comparison_summary(pairs)))
    if options.html:
        write_output(page(after, before), options.html)
    return 0


def _run(arguments: Sequence[str]) -> int:
    options = _parser().parse_args(arguments)
    _check_paths(options)
    _check_options(options)
    if options.arch is not None and not options.problems:
        options.arch = resolve(options.arch, None, None, None, None).arch
    modes = {"modules": _torch, "model": _torch, "flex": _torch, "projections": _torch}
    modes |= {"problems": _problems, "show": _show, "compare": _compare, "cycles": _cycles}
    chosen = next((run for name, run in modes.items() if getattr(options, name)), None)
    with cache.as_product() if options.compile_only else nullcontext():
        return (chosen or (_count if _counts_instead(options) else _shapes))(options)


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(NAME, _run, arguments)


if __name__ == "__main__":
    sys.exit(main())
