"""The kernels that compute dQ, dK and dV, by their schedule."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from rockgen.core.backward_spec import BackwardSpec
from rockgen.core.views import View
from rockgen.errors import Unsupported
from rockgen.passes.kernel.backward.kernel_launch import KernelLaunch
from rockgen.passes.kernel.backward.row_terms import RowTerms
from rockgen.passes.targets import Target


def main_kernels(
    spec: BackwardSpec, target: Target, choices: dict[str, Any], terms: RowTerms, workspace: Callable[..., View]
) -> Iterable[KernelLaunch]:
    raise Unsupported(f"has no schedule for {target.name}")
