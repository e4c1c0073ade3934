"""Checks and times every contender on one shape after another."""

from __future__ import annotations

import importlib.metadata
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import torch

import rockgen
from rockgen.bench import peers
from rockgen.bench.cases import MAX_ROW_ERROR, Case
from rockgen.bench.preparing import Candidate
from rockgen.bench.results import OURS, Measurement, Results, Row
from rockgen.bench.shapes import Shape
from rockgen.driver.database import Chip
from rockgen.driver.options import resolve
from rockgen.errors import RockgenError
from rockgen.tuning.timer import Timer, host_microseconds
from rockgen.version import __version__

WRONG_OUTPUT = "wrong output"


class Bench:
    def __init__(self, arch: str | None, repeats: int, deadline: float | None) -> None:
        """After `deadline`, on the monotonic clock, no further measurement starts."""
        self.arch, self.deadline, self.timer = arch, deadline, Timer(repeats)
        self.results = Results(torch.cuda.get_device_name(), versions(), repeats, self.timer.read_bandwidth())
        options = resolve(arch, None, None, None, None)
        chip = Chip.named(options.arch, options.num_cu, options.num_chiplets)
        self.results.arch, self.results.compute_units, self.results.chiplets = chip
        self.results.matmul_rate = self.timer.matmul_rate()

    def run(self, shape: Shape, candidates: Sequence[Candidate], peer_names: Sequence[str]) -> Iterator[Measurement]:
        """Adds a row to the results, and yields each measurement as it ends."""
        row = Row(shape.name, shape.is_decode, shape.flops, shape.cache_bytes)
        self.results.rows.append(row)
        case = Case(shape)
        entries: list[tuple[Measurement, Callable[[Measurement], peers.Call]]] = [
            (Measurement(OURS, item.perf_config), partial(self._set_up_ours, case, item)) for item in candidates
        ]
        entries += [(Measurement(name), partial(_set_up_peer, case)) for name in peer_names]
        for measurement, set_up in entries:
            if self.deadline is not None and time.monotonic() > self.deadline:
                measurement.failure = "out of time"
            else:
                with suppress(peers.NotApplicable), failure_recorded(measurement), torch.no_grad():
                    self._measure(case, measurement, set_up(measurement))
            if measurement.microseconds or measurement.failure:
                row.measurements.append(measurement)
            yield measurement
            require_working_gpu(shape, measurement)
        del case, entries
        torch.cuda.empty_cache()

    def _set_up_ours(self, case: Case, candidate: Candidate, measurement: Measurement) -> peers.Call:
        program = candidate.compile(self.arch)
        measurement.tiling = next((item["tiling"] for item in program.plan.report["attentions"]), None)
        if host_ops := program.plan.report["host_ops"]:
            raise RockgenError(f"ops were left on the host: {', '.join(host_ops)}")
        if latent_dim := case.shape.latent_dim:
            arrays = case.q, case.k, case.k[..., :latent_dim]
            return partial(rockgen.attention, *arrays, arch=self.arch, perf_config=candidate.perf_config)
        return partial(program, case.q, case.k, case.v, *([case.last_valid] if case.shape.ragged else []))

    def _measure(self, case: Case, measurement: Measurement, call: peers.Call) -> None:
        graph, output = self.timer.capture(call)
        error = case.error(output)
        if not error <= MAX_ROW_ERROR:
            measurement.failure = f"{WRONG_OUTPUT}: a row is off by {error:.3g} of its norm"
            return
        measurement.error, measurement.microseconds = error, self.timer.microseconds(graph)
        if measurement.contender == OURS:
            measurement.host_microseconds = host_microseconds(call)


def _set_up_peer(case: Case, measurement: Measurement) -> peers.Call:
    return peers.SET_UPS[measurement.contender](case)


@contextmanager
def failure_recorded(measurement: Measurement) -> Iterator[None]:
    """Peers refuse shapes with every kind of exception, and none of that should end the run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except peers.NotApplicable:
        raise
    except Exception as error:
        measurement.failure = (str(error).strip() or type(error).__name__).splitlines()[0][:300]


def require_working_gpu(shape: Shape, measurement: Measurement) -> None:
    """After a fault, every later call in this process would fail too."""
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        who = f"{measurement.contender} {measurement.perf_config or ''}".strip()
        raise RockgenError(f"{who} faulted the GPU on {shape.name}: {str(error).splitlines()[0]}") from None


def versions() -> dict[str, str]:
    found = {"rockgen": __version__, "torch": torch.__version__}
    if number := torch.version.cuda and torch.backends.cudnn.version():
        found["cuDNN"] = f"{number // 10000}.{number // 100 % 100}.{number % 100}"
    for package in ("triton", "nvidia-cudnn-frontend"):
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found
