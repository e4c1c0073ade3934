"""The tiles of a backward pass."""

from __future__ import annotations

from rockgen.core.backward_spec import BackwardSpec
from rockgen.errors import Unsupported
from rockgen.passes.planning.tiling import Choices
from rockgen.passes.targets import Target


def choose_backward(spec: BackwardSpec, target: Target, perf_config: str | None, spare_registers: int) -> Choices:
    raise Unsupported(f"has no schedule for {target.name}")
