"""What a compilation depends on besides its source."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rockgen.errors import RockgenError
from rockgen.passes.targets import TARGETS, lookup
from rockgen.runtime.device import Device, find_device


@dataclass(frozen=True)
class Options:
    arch: str | None = None
    """A target's own name. None leaves the choice to the graph."""
    function: str | None = None
    perf_config: str | None = None
    num_cu: int | None = None
    num_chiplets: int | None = None
    spare_registers: int = 0
    """Set by the pipeline itself, after a default tiling has spilled."""
    tuned: tuple[tuple[str, str], ...] = ()
    """A tuning database's configurations, by attention ("" is any). One that does not fit gives way to the default."""


def resolve(
    arch: str | None = None,
    function: str | None = None,
    perf_config: str | None = None,
    num_cu: int | None = None,
    num_chiplets: int | None = None,
) -> Options:
    """Checks the options and gives each its one spelling. Only without `arch` is the machine asked for its GPU."""
    for name, text in (("arch", arch), ("function", function), ("perf_config", perf_config)):
        if text is not None and not isinstance(text, str):
            raise RockgenError(f"{name} must be a string, got {text!r}")
    for name, count in (("num_cu", num_cu), ("num_chiplets", num_chiplets)):
        if count is not None and (type(count) is not int or not 0 < count < 2**31):
            raise RockgenError(f"{name} must be a positive 32-bit integer, got {count!r}")
    arch = None if arch is None else lookup(arch).name
    options = Options(arch, function and function.removeprefix("@"), perf_config or None, num_cu, num_chiplets)
    if arch is None and (device := find_device()) is not None and device.arch in TARGETS:
        return sized_for(device, replace(options, arch=device.arch))
    return options


def sized_for(device: Device, options: Options) -> Options:
    """Fills in the GPU's counts, but not the usual ones, so that what another machine cached for its arch is found."""
    usual = TARGETS[options.arch or device.arch]
    if options.num_cu is None and device.compute_units != usual.compute_units:
        options = replace(options, num_cu=device.compute_units)
    if options.num_chiplets is None and device.chiplets != usual.chiplets:
        options = replace(options, num_chiplets=device.chiplets)
    return options
