"""What the model finds in a loop's steady state: how busy the matrix unit is, why it is idle, and a timeline."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from math import ceil
from typing import NamedTuple

from rockgen.emulator.assembly import Instruction, KernelText
from rockgen.emulator.cycles.chip_timings import SIMDS, find_timing
from rockgen.emulator.cycles.compute_unit import Issue, Simd, Wave
from rockgen.emulator.cycles.issue_costs import Activity, Pricer
from rockgen.emulator.cycles.loop_paths import wave_paths
from rockgen.emulator.faults import EmulatorError

MOST_WAVES = 16  # On a SIMD.
_WARM_PASSES, _MEASURED_PASSES = 3, 6


class _Span(NamedTuple):
    start: float
    end: float
    activity: Activity
    instruction: Instruction


@dataclass(frozen=True)
class LoopProfile:
    """A *pass* takes each wave of a SIMD once round the loop."""

    waves: int  # On the SIMD.
    groups: int  # 2 where half of a workgroup's waves run out of phase with the others.
    lines: tuple[int, int]  # The first and last of the loop.
    flops: int  # Of one wave in a pass.
    cycles: float  # Of a pass.
    busy: float  # The share of them in which the matrix unit works.
    # The other cycles of a pass, by what the wave that ended each gap was doing in it.
    stalls: Mapping[tuple[Activity, Instruction], float] = field(repr=False)
    _start: float = field(repr=False)
    _rows: list[list[_Span]] = field(repr=False)  # The matrix unit's, then each wave's.

    @property
    def stalls_by_activity(self) -> dict[Activity, float]:
        """The largest first."""
        totals: dict[Activity, float] = {}
        for (activity, _), cycles in self.stalls.items():
            totals[activity] = totals.get(activity, 0) + cycles
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def timeline(self, cycles_per_letter: int) -> list[str]:
        """One pass, with a row for the matrix unit and one for each wave. A letter is the longest activity there."""
        starts = [self._start + at * cycles_per_letter for at in range(ceil(self.cycles / cycles_per_letter))]

        def letter(spans: list[_Span], start: float) -> str:
            shares: dict[str, float] = {}
            for span in _within(spans, start, start + cycles_per_letter):
                shares[span.activity.value[0]] = shares.get(span.activity.value[0], 0) + span.end - span.start
            shares[" "] = cycles_per_letter - sum(shares.values())
            # A wave that feeds the matrix unit spends few of its own cycles on that.
            return "M" if "M" in shares and spans is not self._rows[0] else max(shares, key=shares.__getitem__)

        return ["".join(letter(spans, start) for start in starts) for spans in self._rows]


def profile_loop(
    kernel: KernelText, waves: int, workgroups: int = 1, conflicts: Mapping[int, float] | None = None
) -> LoopProfile:
    """With `workgroups` resident ones of `waves` waves. `conflicts` are the extra cycles of an LDS access, by line."""
    timing, paths = find_timing(kernel.target.name), wave_paths(kernel)
    together = ceil(waves / SIMDS)
    apart = workgroups if waves >= SIMDS else ceil(waves * workgroups / SIMDS)
    if not 0 < together * apart <= MOST_WAVES:
        raise EmulatorError(f"a SIMD holds 1 to {MOST_WAVES} waves, so not {workgroups} workgroups of {waves}")
    paths = paths[:together]
    pricer = Pricer(kernel.target, timing, min(waves * workgroups, timing.simds_per_unit), conflicts or {})
    code = [[list(pricer.costs(part, path.taken)) for part in (path.entry, path.body)] for path in paths]
    simd = Simd(timing, [[Wave(*code[at * len(code) // together]) for at in range(together)] for _ in range(apart)])

    per_pass = together * apart * sum(cost.activity is Activity.MATRIX for cost in code[0][1])
    rows: list[list[_Span]] = [[] for _ in range(together * apart)]
    products: list[Issue] = []
    for issue in simd.run():
        cost = issue.cost
        if issue.cycle > issue.since:
            rows[issue.wave].append(_Span(issue.since, issue.cycle, issue.held_by, cost.instruction))
        is_product = cost.activity is Activity.MATRIX
        end = issue.cycle + (timing.turn if is_product else cost.cycles)
        rows[issue.wave].append(_Span(issue.cycle, end, cost.activity, cost.instruction))
        if is_product:
            products.append(issue)
            if len(products) > (_WARM_PASSES + _MEASURED_PASSES) * per_pass:
                break

    products = products[_WARM_PASSES * per_pass :]
    unit = [_Span(at.cycle, at.cycle + at.cost.unit_cycles, Activity.MATRIX, at.cost.instruction) for at in products]
    stalls: Counter[tuple[Activity, Instruction]] = Counter()
    for (before, after), issue in zip(pairwise(unit), products[1:], strict=True):
        for span in _within(rows[issue.wave], before.end, after.start):
            stalls[span.activity, span.instruction] += round(span.end - span.start)
    cycles, lines = unit[-1].start - unit[0].start, [step.line for path in paths for step in path.body]
    return LoopProfile(
        len(rows),
        len(paths),
        (min(lines), max(lines)),
        paths[0].flops,
        cycles / _MEASURED_PASSES,
        sum(span.end - span.start for span in unit[:-1]) / cycles,
        {key: total / _MEASURED_PASSES for key, total in stalls.items()},
        unit[0].start,
        [unit, *rows],
    )


def _within(spans: list[_Span], start: float, end: float) -> Iterator[_Span]:
    """Their parts between two cycles."""
    for at in range(bisect_right(spans, start, key=lambda span: span.end), len(spans) if start < end else 0):
        if spans[at].start >= end:
            return
        yield spans[at]._replace(start=max(spans[at].start, start), end=min(spans[at].end, end))
