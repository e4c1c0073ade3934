"""The rockgen-sweep command: checks random problems and configurations."""

from __future__ import annotations

import os
import re
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from typing import Any

from rockgen import cache
from rockgen.errors import RockgenError
from rockgen.frontends.flag_syntax import Flag, describe, integer, parse, positive_integer, require_only_flags
from rockgen.passes.targets import TARGETS, Target, lookup
from rockgen.runtime.device import find_device
from rockgen.tools.console import HELP_FLAGS, note, print_help_or_version, run_command, write_output
from rockgen.verify.sweep.sample_checks import MAX_SHRINKS, Place, Result, Sweep

_USAGE = """usage: rockgen-sweep [flags]

Draws problems and tuning configurations, and checks each as rockgen -pv does, with the emulator's sanitizer on.
A failure is shrunk to one rockgen command, and makes the exit status 1.

  rockgen-sweep --samples 60 --seed 1
  rockgen-sweep --range 1000:2000 --seed 1 --arch gfx950
  rockgen-sweep --backward --samples 60
"""
_PROGRESS_SECONDS = 30
_MOST_JOBS = 256
_LONGEST_TIMEOUT = 86_400


def _range(text: str) -> range:
    found = re.fullmatch(r"([0-9]{1,12}):([0-9]{1,12})", text)
    if not found or int(found[1]) >= int(found[2]):
        raise ValueError("FIRST:END, with FIRST below END")
    return range(int(found[1]), int(found[2]))


_FLAGS = (
    Flag("samples", "check samples 0 to N - 1; 60 by default", positive_integer, "N"),
    Flag("range", "check only the samples from FIRST up to, but not including, END", _range, "FIRST:END"),
    Flag("seed", "0 by default; with the targets, it decides every sample", integer, "S"),
    Flag("arch", "the targets; by default the GPU's with -gpu, else all that the emulator runs", str, "NAME,..."),
    Flag("backward", "draw backward passes"),
    Flag("gpu", "run on this machine's GPU"),
    Flag("compile-ahead", "only fill the cache, for the same sweep on a machine with a GPU and no compiler"),
    Flag("jobs", "worker processes; by default one per core, and at most 8 on a GPU", positive_integer, "N"),
    Flag("timeout", "a sample that takes longer fails; 300 by default", positive_integer, "SECONDS"),
    Flag("no-shrink", "print failures as they were drawn"),
    Flag("verbose", "print every sample's command"),
    *HELP_FLAGS,
)


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command("rockgen-sweep", _run, arguments)


def _run(arguments: Sequence[str]) -> int:
    line = parse(arguments, _FLAGS)
    values = line.values
    if print_help_or_version("rockgen-sweep", values, lambda: _USAGE + describe({"Flags": _FLAGS})):
        return 0
    require_only_flags(line)
    numbers = values.get("range", range(values.get("samples", 60)))
    if numbers.stop > values.get("samples", numbers.stop):
        raise RockgenError(f"-range ends at {numbers.stop}, past the {values['samples']} of -samples")
    place, targets = _place_and_targets(values)
    cores = len(os.sched_getaffinity(0))
    sweep = Sweep(
        seed=values.get("seed", 0),
        targets=targets,
        place=place,
        jobs=len(numbers[: min(values.get("jobs", min(cores, 8) if place is Place.GPU else cores), _MOST_JOBS)]),
        timeout=min(values.get("timeout", 300), _LONGEST_TIMEOUT),
        shrinks_left=0 if values.get("no_shrink") else MAX_SHRINKS,
        backward=values.get("backward", False),
    )
    with cache.as_product() if place is Place.NOWHERE else nullcontext():
        return 0 if _report(sweep, numbers, values.get("verbose", False)) else 1


def _place_and_targets(values: Mapping[str, Any]) -> tuple[Place, list[Target]]:
    named = {lookup(name).name for name in values["arch"].split(",")} if "arch" in values else set()
    targets = [target for target in TARGETS.values() if (target.name in named if named else target.vendor == "amd")]
    if values.get("compile_ahead"):
        if not named:
            raise RockgenError("-compile-ahead needs -arch, the target of the machine that will run the sweep")
        return Place.NOWHERE, targets
    if not values.get("gpu"):
        if others := [target.name for target in targets if target.vendor != "amd"]:
            raise RockgenError(f"the emulator cannot run {others[0]}: add -gpu, or -compile-ahead")
        return Place.EMULATOR, targets
    if (device := find_device()) is None:
        raise RockgenError("-gpu needs a GPU, with its driver and bindings, and this machine has none")
    if not (all(map(device.runs, named)) if named else device.arch in TARGETS):
        raise RockgenError(f"this GPU ({device.name}) is {device.arch}, not {' or '.join(sorted(named or TARGETS))}")
    return Place.GPU, targets if named else [TARGETS[device.arch]]


def _report(sweep: Sweep, numbers: range, verbose: bool) -> bool:
    passed: Counter[str] = Counter()
    failed, started = 0, time.monotonic()
    last_note = started
    try:
        with closing(sweep.run(numbers)) as results:
            for result in results:
                write_output(_describe(result, verbose))
                if result.failure is None:
                    passed[result.sample.arch] += 1
                else:
                    failed += 1
                if time.monotonic() - last_note > _PROGRESS_SECONDS:
                    last_note = time.monotonic()
                    note(f"samples {numbers.start}:{result.number + 1} are done, and {failed} failed")
    except KeyboardInterrupt:
        note(f"interrupted; to resume, add --range {numbers.start + passed.total() + failed}:{numbers.stop}")
        raise
    finally:
        if passed or failed:
            verb = "compiled" if sweep.place is Place.NOWHERE else "passed"
            shares = ", ".join(f"{arch} {passed[arch]}" for arch in TARGETS if passed[arch]) or "none"
            write_output(f"{passed.total()} {verb} ({shares}), {failed} failed, {time.monotonic() - started:.0f} s\n")
    return not failed


def _describe(result: Result, verbose: bool) -> str:
    if result.failure is None:
        return f"sample {result.number}: {result.sample.command}\n" if verbose else ""
    drawn = f"  drawn as: {result.sample.command}\n" if verbose and result.smallest != result.sample else ""
    heading = f"sample {result.number} FAILED ({result.failure.kind}): {result.failure.reason}\n"
    return f"{heading}{drawn}  {result.smallest.command}\n"


if __name__ == "__main__":
    sys.exit(main())
