"""The kernels of a backward pass that come after its row terms."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from rockgen.core.backward_spec import BackwardSpec
from rockgen.core.views import View
from rockgen.passes.kernel.backward.cooperative_loop import GradientKernel
from rockgen.passes.kernel.backward.kernel_launch import KernelLaunch
from rockgen.passes.kernel.backward.part_launches import finishing_launches, input_sums, mask_launches
from rockgen.passes.kernel.backward.row_balance import balance_launch
from rockgen.passes.kernel.backward.row_terms import RowTerms
from rockgen.passes.kernel.backward.split_sums import SplitSums
from rockgen.passes.kernel.backward.warpgroup_kernels import warpgroup_kernels
from rockgen.passes.planning.backward_plan import BackwardTiling
from rockgen.passes.planning.gradient_plan import GradientPlan, needs_balance
from rockgen.passes.targets import Target


def main_kernels(
    spec: BackwardSpec,
    target: Target,
    choices: dict[str, Any],
    terms: RowTerms,
    sink_shares: View | None,
    workspace: Callable[..., View],
) -> Iterator[KernelLaunch]:
    if choices.get("warpgroups"):
        yield from warpgroup_kernels(spec, target, choices, terms, workspace)
        return
    *of_keys, of_queries = BackwardTiling.from_choices(choices).plans(spec, target)
    tiles = [of_keys[0].score_tiles, of_queries.score_tiles]
    key_spec, query_spec = yield from mask_launches(spec, target, terms, workspace, tiles)
    of_queries = replace(of_queries, spec=query_spec)
    if needs_balance(spec):
        yield balance_launch(of_queries, terms, sink_shares)
    for plan in (*(replace(plan, spec=key_spec) for plan in of_keys), of_queries):
        yield from cooperative_launches(plan, terms, workspace)
    yield from finishing_launches(query_spec, target)


def cooperative_launches(plan: GradientPlan, terms: RowTerms, workspace: Callable[..., View]) -> Iterator[KernelLaunch]:
    plan.check()
    split = SplitSums.of(dict(zip(plan.gradients, plan.results.values(), strict=True)), plan.splits, workspace)
    kernel = GradientKernel(plan.spec, terms, plan.tiling, plan.gradients, split.partials)
    sums = [
        *split.cleared(plan.score_tiles.starts(plan.spec.attention)),
        *([] if plan.owns_keys else input_sums(plan.spec)),
    ]
    name = "".join(f"d{gradient}" for gradient in plan.gradients)
    yield KernelLaunch(name, kernel, split.writes, plan.workgroups, plan.threads, plan.lds_bytes, sums)
    yield from split.launches(plan.target)
