"""rockgen-bench: times our kernels beside the peers that run on this GPU, or counts AMD's without one."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TypeVar

from rockgen import cache
from rockgen.bench import chart, preparing, tables
from rockgen.bench.page import page
from rockgen.bench.preparing import Candidate
from rockgen.bench.records import from_results, is_json, parse_records, to_csv
from rockgen.bench.results import OURS, PEERS, Results
from rockgen.bench.shapes import SHAPES, Shape, select, select_shapes
from rockgen.driver.options import resolve
from rockgen.errors import RockgenError
from rockgen.files import read_text
from rockgen.passes.targets import lookup
from rockgen.tools import bench_reports, bench_serving, bench_torch
from rockgen.tools.bench_outputs import check_paths, print_table, reporting
from rockgen.tools.console import run_command, write_output
from rockgen.version import __version__

NAME = "rockgen-bench"
T = TypeVar("T")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=NAME,
        description="Checks and times rockgen's attention kernels beside the peers that run on this GPU. "
        "With no GPU, counts the AMD kernels' instructions, registers and bytes beside Triton's.",
        epilog=f"The shapes are {', '.join(shape.name for shape in SHAPES)}.",
    )
    add = parser.add_argument
    add("--shapes", default="*", metavar="GLOBS", help="the shapes to run, such as 'decode-*,prefill-mha'")
    add("--peers", default="*", metavar="GLOBS", help=f"'none', or some of {', '.join(PEERS)}")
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
    add("--serving", action="store_true", help="time rockgen.attention against its goals; --shapes then picks goals")
    add("--repeats", type=_positive, default=25, metavar="N", help="replays whose median is taken (25)")
    add("--budget", type=_positive, metavar="SECONDS", help="start no measurement after this long")
    add("--json", metavar="FILE", help="write the results, again after each shape")
    add("--chart", metavar="FILE", help="draw the results as SVG")
    add(
        "--show", metavar="FILE", help="print the JSON or CSV of an earlier run, and write its reports, without running"
    )
    bench_reports.add_arguments(parser)
    add("--modules", nargs="?", const="*", metavar="GLOBS", help="time PyTorch modules: eager, Inductor and ours")
    add("--model", action="store_true", help="time a Mistral-shaped Transformers model beside its sdpa attention")
    add("--version", action="version", version=f"{NAME} {__version__}")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive 32-bit integer")
    return int(text)


def _candidates(options: argparse.Namespace, shapes: Sequence[Shape]) -> list[Candidate]:
    lines = [*options.perf_config, *(read_text(options.perf_configs).splitlines() if options.perf_configs else ())]
    found = [Candidate(shape) for shape in shapes]
    for line in filter(None, (line.partition("#")[0].strip() for line in lines)):
        globs, _, config = line.rpartition("@")
        found += [Candidate(shape, config.strip() or None) for shape in select_shapes(globs or "*") if shape in shapes]
    return list(dict.fromkeys(found))


def _progress(items: Iterable[T], total: int, label: str) -> Iterator[T]:
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    return iter(track(items, label, total, console=console, transient=True, disable=not console.is_terminal))


def _compile_only(candidates: Sequence[Candidate], arch: str) -> int:
    failed = 0
    for candidate, failure in _progress(preparing.compile_all(candidates, arch), len(candidates), "compiling"):
        print(f"{candidate}: {f'skipped: {failure}' if failure else 'compiled'}", file=sys.stderr)
        failed += failure is not None
    write_output(f"{len(candidates) - failed} of {len(candidates)} programs for {arch} are in {cache.directory()}\n")
    return int(failed == len(candidates))


def _counts_instead(options: argparse.Namespace) -> bool:
    """Without a GPU to time them on, AMD's kernels are counted, unless an option asks for times."""
    if options.count:
        return True
    if options.compile_only or options.chart or options.csv or options.html or options.shapes != "*":
        return False
    if options.peers not in ("*", "none", "triton"):
        return False
    if options.arch is not None and lookup(options.arch).vendor != "amd":
        return False
    try:
        import torch
    except ImportError:
        return True
    return not torch.cuda.is_available() or (options.arch is not None and not torch.version.hip)


def _count(options: argparse.Namespace) -> int:
    from rockgen.bench import amd_report

    if options.compile_only or options.chart or options.shapes != "*" or options.perf_configs:
        raise RockgenError(
            "counting has its own shapes, and takes no --shapes, --chart, --compile-only or --perf-configs"
        )
    if options.csv or options.html:
        raise RockgenError("with --count, --csv and --html need a list of --problems")
    with_triton = options.peers != "none" and bool(select(["triton"], options.peers, "peer"))
    targets = amd_report.targets_to_count(options.arch)
    report = amd_report.Report()
    for target in _progress(targets, len(targets), "counting"):
        report.add(target, options.perf_config, with_triton)
    print_table(options, report.describe())
    if options.json:
        write_output(report.to_json(), options.json)
    return 0


def _require_gpu() -> None:
    advice = "--compile-only fills the cache for a machine that has one, and --count counts the AMD kernels"
    try:
        import torch
    except ImportError:
        raise RockgenError(f"timing needs torch and a GPU; {advice}") from None
    if not torch.cuda.is_available():
        raise RockgenError(f"timing needs a GPU that torch can use; {advice}")


def _measure(options: argparse.Namespace, shapes: list[Shape], candidates: list[Candidate], peers: list[str]) -> int:
    if options.chart and not peers:
        raise RockgenError("--chart compares with the peers, so it cannot go with --peers none")
    deadline = options.budget and time.monotonic() + options.budget
    _require_gpu()
    from rockgen.bench.running import WRONG_OUTPUT, Bench

    flex_shapes = shapes if "flex" in peers else []
    warming = preparing.warm_up(candidates, flex_shapes, options.arch)
    for _ in _progress(warming, len(candidates) + len(flex_shapes), "compiling"):
        if deadline and time.monotonic() > deadline:
            break
    bench = Bench(options.arch, options.repeats, deadline)
    files = {
        options.json: bench.results.to_json,
        options.csv: lambda: to_csv(list(from_results(bench.results))),
        options.html: lambda: page(list(from_results(bench.results))),
    }
    with reporting(options, partial(tables.describe, bench.results), files) as save:
        for number, shape in enumerate(shapes, 1):
            ours = [candidate for candidate in candidates if candidate.shape == shape]
            label = f"[{number}/{len(shapes)}] {shape.name}"
            times = list(_progress(bench.run(shape, ours, peers), len(ours) + len(peers), label))
            best = ", ".join(
                f"{m.contender} {m.microseconds:.1f}" for m in times if m.microseconds and not m.perf_config
            )
            print(f"{label}: {best or 'nothing ran'}", file=sys.stderr)
            save()
    if options.chart:
        write_output(chart.draw(bench.results), options.chart)
    measured = [item for row in bench.results.rows for item in row.measurements if item.contender == OURS]
    is_wrong = any((item.failure or "").startswith(WRONG_OUTPUT) for item in measured)
    return int(is_wrong or not any(item.microseconds for item in measured))


def _serving(options: argparse.Namespace) -> int:
    goals = bench_serving.chosen_goals(options)
    if options.arch is not None:
        options.arch = resolve(options.arch, None, None, None, None).arch
    if options.compile_only:
        return _compile_only(bench_serving.own_trials(goals), options.arch or "sm_90a")
    _require_gpu()
    return bench_serving.measure(options, goals)


def _show(options: argparse.Namespace) -> int:
    if not is_json(text := read_text(options.show)):
        if options.chart:
            raise RockgenError(f"--chart needs the JSON of a run, which {options.show} is not")
        bench_reports.show(options, parse_records(text, options.show))
        return 0
    results = Results.parse(text, options.show)
    print_table(options, tables.describe(results))
    bench_reports.write_reports(options, list(from_results(results)))
    if options.chart:
        write_output(chart.draw(results), options.chart)
    return 0


def _run(arguments: Sequence[str]) -> int:
    options = _parser().parse_args(arguments)
    check_paths(options)
    bench_reports.check_arguments(options)
    with cache.as_product() if options.compile_only else nullcontext():
        return _dispatch(options)


def _dispatch(options: argparse.Namespace) -> int:
    if options.serving:
        return _serving(options)
    if options.compare:
        return bench_reports.compare(options)
    if options.modules or options.model:
        return bench_torch.run(options, _require_gpu)
    if options.problems:
        return bench_reports.run_problems(options)
    if options.show:
        return _show(options)
    if options.arch is not None:
        options.arch = resolve(options.arch, None, None, None, None).arch
    if _counts_instead(options):
        return _count(options)
    shapes = select_shapes(options.shapes)
    peers = [] if options.peers == "none" else select(list(PEERS), options.peers, "peer")
    candidates = _candidates(options, shapes)
    if options.compile_only:
        return _compile_only(candidates, options.arch or "sm_90a")
    return _measure(options, shapes, candidates, peers)


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(NAME, _run, arguments)


if __name__ == "__main__":
    sys.exit(main())
