"""What rockgen does on one GPU, as a page that its owner can attach to a report."""

from __future__ import annotations

import getpass
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata

from rockgen.bench.device_trial import DeviceTime
from rockgen.bench.shapes import Shape
from rockgen.bench.tables import document, markdown_table
from rockgen.runtime.device import Device
from rockgen.verify.sweep.sample_checks import Result
from rockgen.version import __version__
from rockgen.workers import Failure

_PACKAGES = ("numpy", "torch-mlir", "flydsl", "ziglang", "cuda-bindings", "rocm-bindings-hip", "torch")
_FOLDERS = re.compile(r"(?<![\w.])(?:/[^/\n'\"`:()]*[^/\s'\"`:()])+/(?=\S)")
_HOST_BOUND = 0.9  # A launch's share of the time from which the GPU may have idled.


def software() -> dict[str, str]:
    """Nothing that names the machine or its user."""
    facts = {"rockgen": __version__, "Python": platform.python_version()}
    facts["system"] = " ".join((platform.system(), platform.machine(), *platform.libc_ver())).strip()
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    return facts


def without_private_data(message: str) -> str:
    """An error may quote a path, the user's name or the machine's."""
    names = [platform.node()]
    with suppress(OSError, KeyError):
        names.append(getpass.getuser())
    message = _FOLDERS.sub(".../", message)
    for name in filter(None, names):
        message = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", "...", message)
    return message


@dataclass
class Checkup:
    set_up: dict[str, str] = field(default_factory=software)
    obstacle: str | None = None
    """Why nothing more could be tried."""
    clock_mhz: int = 0
    seed: int = 0
    samples: list[Result] = field(default_factory=list)
    times: list[tuple[Shape, DeviceTime | Failure]] = field(default_factory=list)
    is_complete: bool = False

    def note_device(self, device: Device, arch: str) -> None:
        self.clock_mhz = device.clock_mhz
        self.set_up |= {"GPU": device.name, "chip": device.arch, "target": arch, "driver": device.driver_version()}
        self.set_up |= {"compute units": str(device.compute_units), "highest clock": f"{device.clock_mhz} MHz"}
        self.set_up |= {"chiplets": str(device.chiplets)} if device.chiplets else {}

    @property
    def failures(self) -> int:
        """A shape that the card has no room for is none."""
        shapes = sum(isinstance(found, Failure) and not _lacks_memory(found) for _, found in self.times)
        return bool(self.obstacle) + sum(result.failure is not None for result in self.samples) + shapes

    @property
    def verdict(self) -> str:
        if self.obstacle:
            return f"The checkup could not go on: {without_private_data(self.obstacle)}"
        ending = "" if self.is_complete else " The run did not reach its end."
        return f"{self.failures} of {len(self.samples) + len(self.times)} checks failed.{ending}"

    def markdown(self) -> str:
        set_up = markdown_table([["set-up", ""], *map(list, self.set_up.items())])
        return document("# rockgen checkup", self.verdict, set_up, *self._sweep(), *self._benchmark())

    def _sweep(self) -> Sequence[str]:
        failed = [
            f"Sample {result.number} ({failure.kind}): {without_private_data(failure.reason)}\n\n"
            f"    {result.smallest.command}"
            for result in self.samples
            if (failure := result.failure)
        ]
        count = f"{len(self.samples) - len(failed)} of {len(self.samples)} samples passed, with seed {self.seed}."
        return ["## Sweep", count, *failed] if self.samples else []

    def _benchmark(self) -> Sequence[str]:
        lines, failed = [["shape", "type", "µs", "rate", "launch µs", "modelled / measured cycles"]], []
        for shape, found in self.times:
            if isinstance(found, Failure):
                why = "skipped, for lack of memory" if _lacks_memory(found) else without_private_data(found.reason)
                failed.append(f"{shape.name}: {why}")
            else:
                lines.append([shape.name, str(shape.problem.dtype), *self._cells(shape, found)])
        method = (
            "The last head of each result was compared with a float64 reference. A time is that of one call among "
            "others in a row, and has a * where launching took as long. Measured cycles assume the highest clock. The "
            "cycle model covers prefill on AMD's matrix units, and leaves out memory, masks and all but the main loop."
        )
        return ["## Benchmark", markdown_table(lines), *failed, method] if self.times else []

    def _cells(self, shape: Shape, found: DeviceTime) -> list[str]:
        taken, cycles = found.microseconds, found.microseconds * self.clock_mhz
        rate = (
            f"{shape.cache_bytes / taken / 1e3:.0f} GB/s"
            if shape.is_decode
            else f"{shape.flops / taken / 1e6:.1f} TFLOP/s"
        )
        modelled = found.modelled_cycles
        compared = f"{modelled:,.0f} / {cycles:,.0f} = {modelled / cycles:.2f}" if modelled and cycles else ""
        mark = "*" * (found.host_microseconds > _HOST_BOUND * taken)
        return [f"{taken:.1f}{mark}", rate, f"{found.host_microseconds:.1f}", compared]


def _lacks_memory(failure: Failure) -> bool:
    return re.search("hipErrorOutOfMemory|CUDA_ERROR_OUT_OF_MEMORY", failure.reason) is not None
