"""The AMD counts of one run, as tables and as JSON."""

from __future__ import annotations

import importlib.util
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from rockgen.bench.amd_counts import DECODE_SHAPES, DecodeCounts, PrefillCounts, count_decode, count_prefill
from rockgen.bench.tables import document, markdown_table
from rockgen.errors import RockgenError
from rockgen.passes.targets import Target, lookup
from rockgen.version import __version__

FORMAT = 1
FAMILIES = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")


def targets_to_count(arch: str | None) -> list[Target]:
    targets = [lookup(name) for name in ([arch] if arch else FAMILIES)]
    if targets[0].vendor != "amd":
        raise RockgenError(f"only AMD kernels can be counted, and {arch} is no AMD target")
    return targets


@dataclass
class Report:
    versions: dict[str, str] = field(default_factory=lambda: {"rockgen": __version__})
    prefill: list[PrefillCounts] = field(default_factory=list)
    decode: list[DecodeCounts] = field(default_factory=list)

    def add(self, target: Target, perf_configs: Sequence[str], with_triton: bool) -> None:
        self.prefill += [count_prefill(target, config) for config in (None, *perf_configs)]
        self.decode += [count_decode(target, shape) for shape in DECODE_SHAPES]
        if with_triton and importlib.util.find_spec("triton") is None:
            self.versions["Triton"] = "not installed"
        elif with_triton:
            from rockgen.bench import amd_peer

            self.versions["Triton"] = importlib.import_module("triton").__version__
            self.prefill += amd_peer.count_prefill(target)
            self.decode += [
                amd_peer.count_decode(target, shape) for shape in DECODE_SHAPES if not shape.spec.masks.given
            ]

    def to_json(self) -> str:
        return json.dumps({"counts_format": FORMAT, **asdict(self)}, indent=1) + "\n"

    def describe(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return document(
            f"Counts, not times: from the assembly and the emulator ({versions}).",
            "Prefill's main loop. Busy is the matrix unit's share of the modelled cycles.\n"
            "The census is of vector, LDS and memory instructions per MFLOP of matrix work.",
            self._prefill_table(),
            "Decode's reads of K and V, and its workgroups.",
            self._decode_table(),
        )

    def _prefill_table(self) -> str:
        resources = ["registers", "spills", "waves per SIMD", "LDS KiB"]
        lines = [["kernel", "tile", "busy", "census", *resources, "overlap", "conflicts"]]
        for row in self.prefill:
            loop = row.loop
            counts = (
                round(loop.census),
                loop.registers,
                loop.spills,
                loop.waves_per_simd,
                round(loop.lds_bytes / 1024),
            )
            cells = [*(f"{count:g}" for count in counts), f"{loop.overlap:.0%}", str(row.bank_conflicts)]
            lines.append([f"{row.arch} {row.contender}", row.configuration, f"{row.matrix_busy:.1%}", *cells])
        return markdown_table(lines)

    def _decode_table(self) -> str:
        lines = [
            ["kernel", "shape", "read / needed", "in 16-byte loads", "busy workgroups", "units", "tiles", "conflicts"]
        ]
        for row in self.decode:
            shares = f"{row.bytes_read / row.bytes_needed:.3f}", f"{row.bytes_in_wide_loads / row.bytes_read:.0%}"
            counts = row.busy_workgroups, row.compute_units, row.visible_tiles, row.bank_conflicts
            lines.append([f"{row.arch} {row.contender}", row.shape, *shares, *map(str, counts)])
        return markdown_table(lines)
