"""The torch.compile backend, which gives attention to our kernels and the rest to Inductor on a GPU, and `explain`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, noop_context_fn

from rockgen.torch.fallback import TANGENTS, log
from rockgen.torch.findings import Finding, Findings


def compile_graph(
    module: Any, inputs: list[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's."""
    from rockgen.torch.capture.grafts import insert_grafts
    from rockgen.torch.capture.rewriting import rewrite
    from rockgen.torch.capture.tracing import unless_forward_mode
    from rockgen.torch.capture.twins import copied

    def compiled() -> Any:
        return _with_inductor(module, inputs, mode, options) if uses_gpu(module) else _uncompiled(module)

    findings = _before_tracing(module, rewrites=True)
    trace, plans = _plan(module, inputs, explaining=False)
    findings += [plan.finding for plan in plans]
    for finding in findings:
        if finding.reason is not None:
            log.warning("the attention at %s stays with PyTorch: %s", finding.source, finding.reason)
        else:
            log.debug("%s", finding)
    if not any(plan.function for plan in plans):
        return compiled()
    if trace.twins:
        original = copied(module)
        insert_grafts(trace.twins, [plan.graft for plan in plans if plan.graft])
        return unless_forward_mode(compiled(), original)
    rewrite(trace.module, plans)
    if not uses_gpu(module):
        return trace.wrapped(trace.module.forward)
    return trace.wrapped(_compiled_part(trace.module, trace.example_inputs(), mode, options))


def explain(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Findings:
    """Lists each attention that torch.compile finds in `model(*args, **kwargs)`, and what the backend does with it.

    The model runs once, as it is written.
    """
    findings = Findings()
    model = getattr(model, "_orig_mod", model)

    def backend(module: Any, inputs: list[Any]) -> Any:
        findings.extend(_before_tracing(module, rewrites=False))
        findings.extend(plan.finding for plan in _plan(module, inputs, explaining=True)[1])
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


def _before_tracing(module: Any, *, rewrites: bool) -> list[Finding]:
    """Takes what must be taken in Dynamo's own graph, and says what it found."""
    from rockgen.torch.flex import take_flex_attention

    # FX would print `a @= b` as that statement, which renames `a`. A tensor has no such op in place.
    for node in module.graph.find_nodes(op="call_function", target=operator.imatmul):
        node.target = operator.matmul
        module.recompile()
    return take_flex_attention(module, rewrites=rewrites)


def _plan(module: Any, inputs: list[Any], *, explaining: bool) -> tuple[Any, list[Any]]:
    from rockgen.torch.capture.planning import plan_graph
    from rockgen.torch.capture.rewriting import prepare_grafts
    from rockgen.torch.capture.tracing import Trace

    if any("dual_level" in getattr(node.target, "__name__", "") for node in module.graph.nodes):
        log.warning("a graph stays with PyTorch, with any attention in it: %s", TANGENTS)
        return None, []
    depth = torch._C._functorch.get_dynamic_layer_stack_depth()
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            trace = Trace(module, inputs)
    except torch._dynamo.exc.RestartAnalysis:
        raise
    except Exception as error:  # PyTorch refuses with every kind of exception, and can still run the graph.
        # It may have stopped inside a transform of torch.func.
        torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)
        log.warning("a graph stays with PyTorch, with any attention in it, as AOTAutograd cannot trace it: %s", error)
        return None, []
    reason = getattr(module, "compile_subgraph_reason", None)
    ends_in_break = bool(reason and reason.graph_break)
    plans = plan_graph(trace.module, trace.twins, ends_in_break=ends_in_break, explaining=explaining)
    if trace.twins:
        prepare_grafts(trace.module, plans)
    return trace, plans


def _uncompiled(module: Any) -> Any:
    """Dynamo's checkpoints leave the generator's state to a compiler. Without one, a dropout would draw anew."""
    for inner in (inner for inner in module.modules() if isinstance(inner, torch.fx.GraphModule)):
        for node in inner.graph.find_nodes(op="call_function", target=torch.ops.higher_order.tag_activation_checkpoint):
            node.target, node.kwargs = _checkpointed, {}
            inner.recompile()
    return module.forward


def _checkpointed(body: Any, *given: Any) -> Any:
    policy = body.meta.get("_checkpoint_context_fn", noop_context_fn)
    return checkpoint(body, *given, use_reentrant=False, context_fn=policy)


def _compiled_part(module: Any, inputs: list[Any], mode: str | None, options: dict[str, Any] | None) -> Any:
    """An ATen graph has autocast's conversions in it, and needs no derivative."""
    with torch.no_grad(), torch._C._DisableAutocast():
        return _with_inductor(module, inputs, mode, options)


def _with_inductor(module: Any, inputs: list[Any], mode: str | None, options: dict[str, Any] | None) -> Any:
    from torch._inductor import list_mode_options
    from torch._inductor.compile_fx import compile_fx

    patches = {**(list_mode_options(mode) if mode else {}), **(options or {})}
    return compile_fx(module, inputs, config_patches={name.replace("-", "_"): item for name, item in patches.items()})
