"""What the cycle model says of the kernels in a file of AMDGPU assembly, whoever wrote them."""

from __future__ import annotations

from collections.abc import Iterator
from math import ceil

from rockgen.bench.tables import document, markdown_table
from rockgen.emulator.assembly import KernelText, parse_kernels, whole_number
from rockgen.emulator.census import matrix_loops
from rockgen.emulator.control_flow import analyse
from rockgen.emulator.cycles import LoopProfile, profile_loop
from rockgen.emulator.cycles.chip_timings import SIMDS, find_timing
from rockgen.emulator.cycles.issue_costs import Activity
from rockgen.emulator.disassembly import is_disassembly, parse_disassembly
from rockgen.emulator.targets import find_target
from rockgen.errors import require
from rockgen.passes.targets import lookup

_WIDTH, _MOST_LETTERS, _WORST = 112, 448, 5


def describe_assembly(text: str, arch: str | None, waves: int | None, workgroups: int | None) -> str:
    """`waves` are those of a workgroup, and `workgroups` the resident ones. LLVM's assembly says both itself."""
    if is_disassembly(text):
        require(arch and waves, "a listing does not say its chip or a workgroup's waves: give --arch and --waves")
        find_timing(str(arch))
        kernels = parse_disassembly(text, find_target(str(arch)))
    else:
        kernels = parse_kernels(text)
        require(arch in (None, kernels[0].target.name), f"the assembly is for {kernels[0].target.name}, not {arch}")
    find_timing(kernels[0].target.name)
    kernels = [kernel for kernel in kernels if matrix_loops(kernel, analyse(kernel))]
    require(kernels, "the assembly has no loop with a matrix instruction")
    sections: list[str] = []
    for kernel in kernels:
        own = waves or ceil(_metadata(kernel, "max_flat_workgroup_size") / kernel.target.lanes)
        require(own, f"the metadata gives kernel {kernel.name} no threads: give --waves")
        resident = workgroups or (resident_workgroups(kernel, own) if kernel.metadata else 1)
        sections += _describe(kernel, own, resident, profile_loop(kernel, own, resident))
    legend = "\n".join("  ".join(activity.value) for activity in Activity)
    return document("Modelled cycles, not times. LDS is taken to have no bank conflicts.", *sections, legend)


def _metadata(kernel: KernelText, name: str) -> int:
    return whole_number(kernel.metadata.get(name), f".{name} of kernel {kernel.name}")


def resident_workgroups(kernel: KernelText, waves: int, dynamic_lds: int = 0) -> int:
    lds_bytes = _metadata(kernel, "group_segment_fixed_size") + dynamic_lds
    per_simd = lookup(kernel.target.name).waves_per_simd(waves, _metadata(kernel, "vgpr_count"), lds_bytes)
    return max(int(per_simd * SIMDS) // waves, 1)


def _describe(kernel: KernelText, waves: int, workgroups: int, profile: LoopProfile) -> Iterator[str]:
    halves = ", half of them out of phase" * (profile.groups > 1)
    yield (
        f"{kernel.name} on {kernel.target.name}: the loop in lines {profile.lines[0]} to {profile.lines[1]}\n"
        f"Resident workgroups: {workgroups}, of {waves} waves. Waves on a SIMD: {profile.waves}{halves}.\n"
        f"One pass of each takes {profile.cycles:.0f} cycles. The matrix unit is busy in {profile.busy:.1%} of them."
    )
    rows = [[activity.value[1], f"{cycles:.0f}"] for activity, cycles in profile.stalls_by_activity.items()]
    if rows:
        yield markdown_table([["while it is idle, the wave that it waits for is at", "cycles"], *rows])
        worst = sorted(profile.stalls.items(), key=lambda item: -item[1])[:_WORST]
        rows = [[f"{step.line}: {step.text[:60]}", why.value[1], f"{cycles:.0f}"] for (why, step), cycles in worst]
        yield markdown_table([["the longest stalls, by line", "cause", "cycles"], *rows])
    scale = 4 * ceil(profile.cycles / _MOST_LETTERS / 4)
    timeline, names = profile.timeline(scale), ["matrix", *(f"wave {number}" for number in range(profile.waves))]
    yield f"One pass, at {scale} cycles a letter:"
    for start in range(0, len(timeline[0]), _WIDTH):
        lines = (f"{name:7} {row[start : start + _WIDTH]}".rstrip() for name, row in zip(names, timeline, strict=True))
        yield "\n".join(lines)
