"""rockgen-checkup: checks and times rockgen on this machine's GPU, and writes one page about it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from rockgen import cache
from rockgen.bench.checkup import Checkup
from rockgen.bench.device_trial import compile_shape, in_native_type, time_shape
from rockgen.bench.shapes import SHAPES, Shape, select
from rockgen.driver.options import Options, resolve, sized_for
from rockgen.errors import RockgenError, require
from rockgen.frontends.flag_syntax import Flag, describe, integer, parse, positive_integer, require_only_flags
from rockgen.passes.targets import TARGETS, Target, lookup
from rockgen.runtime.device import Device, DeviceError, current_device
from rockgen.tools.console import HELP_FLAGS, note, print_help_or_version, run_command, write_output
from rockgen.verify.sweep.sample_checks import Place, Sweep
from rockgen.workers import Workers, default_count

_USAGE = """usage: rockgen-checkup [flags]

Checks the set-up, runs a sweep on this machine's GPU, times the benchmark and compares it with the cycle model.
It takes a few minutes and needs no torch. The page that it writes names no user, machine or folder.
Any failure makes the exit status 1.
"""
_PAGE, _SAMPLES, _MOST_JOBS, _TIMEOUT = "rockgen-checkup.md", 60, 8, 300
_FLAGS = (
    Flag("o", f"the page to write; {_PAGE} by default", str, "FILE", key="output"),
    Flag("samples", f"of the sweep; {_SAMPLES} by default", positive_integer, "N"),
    Flag("seed", "of the sweep; 0 by default", integer, "S"),
    Flag("shapes", "the benchmark's shapes to time, as globs; all by default", str, "NAME,..."),
    Flag("arch", "the target; by default the GPU's", str, "NAME"),
    Flag("jobs", f"the sweep's processes; by default one per core, and at most {_MOST_JOBS}", positive_integer, "N"),
    Flag("compile-ahead", "only fill the cache, for the same checkup on a machine with no compiler"),
    *HELP_FLAGS,
)


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command("rockgen-checkup", _run, arguments)


def _run(arguments: Sequence[str]) -> int:
    line = parse(arguments, _FLAGS)
    values = line.values
    if print_help_or_version("rockgen-checkup", values, lambda: _USAGE + describe({"Flags": _FLAGS})):
        return 0
    require_only_flags(line)
    names = select((shape.name for shape in SHAPES), values.get("shapes", "*"), "shape")
    shapes = [shape for shape in SHAPES if shape.name in names]
    named = lookup(values["arch"]) if "arch" in values else None
    if values.get("compile_ahead"):
        if named is None:
            raise RockgenError("-compile-ahead needs -arch, the target of the machine that will run the checkup")
        return _compile_ahead(named, shapes, values)
    checkup, page = Checkup(seed=values.get("seed", 0)), values.get("output", _PAGE)

    def save() -> None:
        """After each step, so that a GPU that takes the machine down leaves what came before."""
        if page != "-":
            write_output(checkup.markdown(), page)

    save()
    try:
        _examine(checkup, named, shapes, values, save)
    except RockgenError as error:
        checkup.obstacle = str(error)
    save()
    write_output(checkup.markdown())
    if page != "-":
        note(f"this is also in {page}, to attach to a report")
    return int(checkup.failures > 0)


def _find_gpu(vendors: Sequence[str]) -> Device:
    reasons = []
    for vendor in vendors:
        try:
            return current_device(vendor)
        except DeviceError as error:
            reasons.append(f"{vendor.upper()}: {error}".rstrip("."))
    raise RockgenError(f"no GPU can be used. {'. '.join(reasons)}")


def _sweep(target: Target, place: Place, values: Mapping[str, Any]) -> Sweep:
    jobs = min(values.get("jobs", default_count()), _MOST_JOBS)
    return Sweep(values.get("seed", 0), [target], place, jobs, _TIMEOUT, shrinks_left=3)


def _examine(
    checkup: Checkup, named: Target | None, shapes: Sequence[Shape], values: Mapping[str, Any], save: Callable[[], None]
) -> None:
    device = _find_gpu([named.vendor] if named else ["nvidia", "amd"])
    arch = named.name if named else device.arch
    checkup.note_device(device, arch)
    require(arch in TARGETS, f"rockgen has no kernels for {arch}; it has them for {', '.join(TARGETS)}")
    require(device.runs(arch), f"this GPU ({device.name}) is {device.arch}, and cannot run the kernels of {arch}")
    target, count = TARGETS[arch], values.get("samples", _SAMPLES)
    note(f"checking {count} random problems on {device.name}")
    with closing(_sweep(target, Place.GPU, values).run(range(count))) as results:
        for result in results:
            checkup.samples.append(result)
            save()
    options = sized_for(device, resolve(arch))
    with closing(Workers(1, _TIMEOUT)) as workers:
        for shape in (in_native_type(shape, target) for shape in shapes):
            note(f"timing {shape.name}")
            checkup.times.append((shape, workers.run_one(partial(time_shape, shape, options))))
            save()
    checkup.is_complete = True


def _compile_ahead(target: Target, shapes: Sequence[Shape], values: Mapping[str, Any]) -> int:
    with cache.as_product():
        results = list(_sweep(target, Place.NOWHERE, values).run(range(values.get("samples", _SAMPLES))))
        for shape in shapes:
            compile_shape(in_native_type(shape, target), Options(target.name))
    failed = [f"{result.failure.reason}\n  {result.smallest.command}\n" for result in results if result.failure]
    write_output(f"{''.join(failed)}the checkup's kernels for {target.name} are in {cache.directory()}\n")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
