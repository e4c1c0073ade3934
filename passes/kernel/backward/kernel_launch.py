"""KernelLaunch: one kernel of a backward pass, as a schedule lists it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rockgen.core.extents import Extent
from rockgen.core.views import View


@dataclass(frozen=True)
class KernelLaunch:
    """It reads each view in its record that is an operand of the op, or a workspace that an earlier kernel wrote."""

    suffix: str  # Of its name.
    work: Any  # A record of one of the kinds in passes/steps.py.
    writes: Sequence[View]
    workgroups: Extent
    threads: int
    lds_bytes: int = 0
    adds_to: Sequence[View] = ()  # Each is the whole of its buffer, and is cleared before the first kernel.
    tma_tiles: Sequence[Any] = ()  # In the order of the frame's tensor maps.
    overlaps_previous: bool = False
