"""The torch.compile backend, which gives attention to our kernels and the rest to Inductor on a GPU, and `explain`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from rockgen.torch.fallback import log
from rockgen.torch.findings import Findings


def compile_graph(
    module: Any, inputs: list[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's."""
    from rockgen.torch.capture.planning import plan_graph
    from rockgen.torch.capture.rewriting import rewrite

    plans = plan_graph(module, inputs, explaining=False)
    for plan in plans:
        finding = plan.finding
        if finding.reason is not None:
            log.warning("the attention at %s stays with PyTorch: %s", finding.source, finding.reason)
        else:
            log.debug("%s", finding)
    rewrite(module, plans)
    if not uses_gpu(module):
        return module.forward

    stored = [item for plan in plans for item in plan.stored]
    eager = module.forward
    if stored:  # Inductor may change the graph that it is given.
        eager = torch.fx.GraphModule(module, _copied(module.graph)).forward
    compiled = _with_inductor(module, inputs, mode, options)
    if not stored:
        return compiled

    def run(*values: Any) -> Any:
        return (compiled if all(item.is_in(values[item.position]) for item in stored) else eager)(*values)

    return run


def explain(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Findings:
    """Lists each attention that torch.compile finds in `model(*args, **kwargs)`, and what the backend does with it.

    The model runs once, as it is written.
    """
    from rockgen.torch.capture.planning import plan_graph

    findings = Findings()
    model = getattr(model, "_orig_mod", model)

    def backend(module: Any, inputs: list[Any]) -> Any:
        findings.extend(plan.finding for plan in plan_graph(module, inputs, explaining=True))
        return module.forward

    def call() -> Any:
        return model(*args, **kwargs)

    # torch.compile keeps its work on the code object, and gives up on one that it has compiled often.
    call.__code__ = call.__code__.replace()
    with torch._dynamo.config.patch(recompile_limit=1 << 16, accumulated_recompile_limit=1 << 16):
        torch.compile(call, backend=backend, dynamic=False)()
    return findings


def uses_gpu(module: Any) -> bool:
    return any(getattr(node.meta.get("example_value"), "is_cuda", False) for node in module.graph.nodes)


def _copied(graph: Any) -> Any:
    copy = torch.fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def _with_inductor(module: Any, inputs: list[Any], mode: str | None, options: dict[str, Any] | None) -> Any:
    from torch._inductor import list_mode_options
    from torch._inductor.compile_fx import compile_fx

    patches = {**(list_mode_options(mode) if mode else {}), **(options or {})}
    return compile_fx(module, inputs, config_patches={name.replace("-", "_"): item for name, item in patches.items()})
