"""FlexAttention on our kernels: a drop-in, and the rewrite of PyTorch's higher-order op in a captured graph.

Both let Dynamo capture score_mod and mask_mod, so it is PyTorch that notices when a closure changes.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from types import CodeType, FunctionType
from typing import Any

import torch
from torch._higher_order_ops.flex_attention import flex_attention as flex_op
from torch.nn.attention import flex_attention as pytorch

from rockgen.core.expr import IN_FULL_BLOCK, READS, product
from rockgen.core.spec import BLOCK_FORMS, SPARSE_UNIT, Formulas, Score
from rockgen.torch import descriptions, fallback
from rockgen.torch.fallback import Declined
from rockgen.torch.findings import Finding, Findings, variant_of
from rockgen.torch.gradient_rules import missing_gradient

_NO_BLOCKS = 1 << 30  # The size of the one block that stands for a missing BlockMask.
_MOST_GRAPHS = 1024  # Of one pair of functions.
# Some releases of Dynamo take the 3 of `lambda ..., window=3` to be the same in every function with that code.
_GUARDS = {"skip_guards_on_constant_func_defaults": False}
# After these a value's gradient is not that of the arithmetic that made it, and an expression holds only that.
_OWN_GRADIENTS = ("detach", "_get_data_attr", "_set_grad_enabled", "autograd_function_apply")


def flex_attention(
    query: Any,
    key: Any,
    value: Any,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """PyTorch's arguments and results. What our kernels cannot take goes to PyTorch, and the reason is logged."""
    arguments = query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options
    # PyTorch's function refuses gradients on the CPU.
    is_refused = query.device.type == "cpu" and (query.requires_grad or key.requires_grad or value.requires_grad)
    if torch.compiler.is_dynamo_compiling() and not is_refused and _stays_in_graph():
        return pytorch.flex_attention(*arguments, return_aux=return_aux)
    return _outside_a_graph(arguments, return_aux)


@torch.compiler.assume_constant_result
def _stays_in_graph() -> bool:
    """Our backend takes the op from the graph. Another needs a graph break, where that is allowed."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    backend = tracer.output.compiler_fn
    while inner := getattr(backend, "_torchdynamo_orig_backend", None) or getattr(backend, "compiler_fn", None):
        backend = inner
    if (getattr(backend, "__module__", None) or "").startswith("rockgen."):
        return True
    if tracer.one_graph or tracer.export:
        fallback.log.warning("flex_attention stays with PyTorch: a whole graph holds ours only with backend='rockgen'")
    return bool(tracer.one_graph or tracer.export)


@torch.compiler.disable
def _outside_a_graph(arguments: tuple[Any, ...], aux: Any) -> Any:
    query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, _ = arguments
    try:
        if aux is not None and (aux.max_scores or return_lse):
            raise Declined("it returns the rows' maxima")
        _check_operands(query, key, value, block_mask, enable_gqa)
        wants_lse = bool(return_lse or (aux and aux.lse))
        score_mod, block_mask = score_mod or pytorch._identity, _no_blocks() if block_mask is None else block_mask
        compiled = _compiled(*(getattr(mod, "__code__", None) for mod in (score_mod, block_mask.mask_mod)))
        with torch._dynamo.config.patch(
            recompile_limit=_MOST_GRAPHS, accumulated_recompile_limit=_MOST_GRAPHS, **_GUARDS
        ):
            output, lse = compiled(query, key, value, score_mod, block_mask, scale, wants_lse)
    except Declined as reason:
        with torch._dynamo.config.patch(_GUARDS):
            results = (_compiled_pytorch() if query.is_cuda else pytorch.flex_attention)(*arguments, return_aux=aux)
        fallback.notify(f"flex_attention stays with PyTorch: {reason}", sys._getframe(3).f_code)
        return results
    if aux is not None:
        return output, pytorch.AuxOutput(lse=lse)
    return (output, lse) if return_lse else output


def _check_operands(query: Any, key: Any, value: Any, block_mask: Any, enable_gqa: bool) -> None:
    """PyTorch then says what is wrong, in its own words."""
    if any(tensor.is_nested or tensor.dim() != 4 or tensor.dtype != query.dtype for tensor in (query, key, value)):
        raise Declined("its operands are not dense tensors of four axes and one type")
    if reason := fallback.refusal(query, key, value):
        raise Declined(reason)
    (batch, heads, rows, depth), (entries, kv_heads, keys, key_depth) = query.shape, key.shape
    fits = depth == key_depth and key.shape[:3] == value.shape[:3] and entries in (1, batch)
    if not (fits and (heads == kv_heads or (enable_gqa and kv_heads and heads % kv_heads == 0))):
        raise Declined("the shapes of its operands do not agree")
    if block_mask is not None and block_mask.BLOCK_SIZE[0] != _NO_BLOCKS and block_mask.shape[-2:] != (rows, keys):
        raise Declined("its BlockMask is for other lengths")


@cache
def _compiled_pytorch() -> Any:
    return torch.compile(pytorch.flex_attention)


@cache
def _no_blocks() -> Any:
    return pytorch._create_empty_block_mask(*torch.empty(2, 0, device="cpu"))


def _as_op(query: Any, key: Any, value: Any, score_mod: Any, block_mask: Any, scale: Any, wants_lse: bool) -> Any:
    for tensor in (query, key, value):
        torch._dynamo.mark_static(tensor, 1)
        torch._dynamo.mark_static(tensor, 3)
    scale = query.shape[3] ** -0.5 if scale is None else scale
    # For this backend alone, the op's LSE is a natural logarithm.
    output, lse, _ = flex_op(query, key, value, score_mod, block_mask.as_tuple(), scale, {"BACKEND": "FLASH"})
    return output, lse if wants_lse else None


@lru_cache(256)
def _compiled(*mods: CodeType | None) -> Any:
    """Dynamo keeps its graphs on the code object, and which numbers have varied under its name."""
    code = _as_op.__code__.replace(co_name=f"flex_{hash(mods):x}")
    return torch.compile(FunctionType(code, globals()), backend=_only_ours, fullgraph=True)


def _only_ours(module: Any, _inputs: list[Any]) -> Callable[..., Any]:
    reason = take_flex_attention(module)[0].reason
    if reason is None:
        return module.forward

    def decline(*_: Any) -> Any:
        raise Declined(reason)

    return decline


def rewrite_flex_attention(module: Any) -> Findings:
    """Puts our op in the place of each FlexAttention of an exported program's `module()`, which Dynamo cannot trace."""
    findings = Findings()
    findings.extend(take_flex_attention(module))
    for finding in (finding for finding in findings if finding.reason is not None):
        fallback.log.warning("the attention at %s stays with PyTorch: %s", finding.source, finding.reason)
    return findings


def take_flex_attention(module: Any, *, rewrites: bool = True) -> list[Finding]:
    """Gives each FlexAttention of Dynamo's graph to our op, where that can take it."""
    findings = []
    for inner in [inner for inner in module.modules() if isinstance(inner, torch.fx.GraphModule)]:
        for node in inner.graph.find_nodes(op="call_function", target=flex_op):
            frames = [line.strip() for line in (node.stack_trace or "").split("\n") if line.strip().startswith("File ")]
            own = [
                frame for frame in frames if not frame.partition(",")[0].endswith(('flex_attention.py"', 'flex.py"'))
            ]
            path, _, rest = (own or frames or ['File "?", line ?'])[-1].removeprefix('File "').partition('", line ')
            findings.append(finding := Finding(f"{path}:{rest.partition(',')[0]}"))
            try:
                arguments = _our_arguments(inner, node, finding)
            except Declined as reason:
                finding.reason = str(reason)
                continue
            if rewrites:
                node.target, node.args = _run, arguments
                inner.recompile()
    return findings


def _example(value: Any) -> Any:
    return value.meta.get("example_value", value.meta.get("val")) if isinstance(value, torch.fx.Node) else value


def _our_arguments(module: Any, node: Any, finding: Finding) -> tuple[Any, ...]:
    """Those of `_run`."""
    from rockgen.torch.flex_scores import translated

    query, key, value, score_mod, block_mask, scale, options, of_score, of_mask = node.args
    q, k, output = _example(query), _example(key), _example(node)[0]
    used = {user.args[1] if user.target is operator.getitem else 2 for user in node.users if user.users}
    if output.requires_grad and (reason := missing_gradient(q, k, _example(value), {})):
        raise Declined(fallback.GRADIENTS.format(reason))
    if output.requires_grad and _has_own_gradient(module.get_submodule(score_mod.target)):
        raise Declined(fallback.GRADIENTS.format("its score_mod detaches a value, or has an autograd function"))
    if 2 in used:
        raise Declined("it returns the rows' maxima")
    if reason := fallback.refusal(output):
        raise Declined(reason)
    if not q.dtype == k.dtype == _example(value).dtype:
        raise Declined("the types of its operands do not agree")

    captured, (*sides, mask_mod) = [*of_score, *of_mask], block_mask[-3:]
    lists = [] if sides == [_NO_BLOCKS] * 2 else [tensor for tensor in block_mask[2:6] if tensor is not None]
    if lists:
        sides = [int(_example(side)) for side in sides]
        _check_blocks(list(map(_example, lists)), sides, q)
    examples, count = list(map(_example, captured)), len(of_score)
    score = translated(module.get_submodule(score_mod.target), q, examples[:count], 0, takes_score=True)
    kept = translated(module.get_submodule(mask_mod.target), q, examples[count:], count, takes_score=False)
    if not (kept.op == "arith.constant" and kept.value):
        score = score.where(IN_FULL_BLOCK.apply("arith.ori", kept) if len(lists) == 4 else kept, -math.inf)

    # In the order of use, since Dynamo's own order changes once sizes are dynamic.
    read = list(dict.fromkeys(item.value for item in score.nodes() if item.op in READS))
    for tensor in (examples[number] for number in read if isinstance(examples[number], torch.Tensor)):
        if tensor.dim() and (tensor.device != q.device or tensor.numel() == 0):
            raise Declined("it captures a tensor that is empty, or on another device")
    numbers = {old: new for new, old in enumerate(read)}
    named = Score(score.renumbered(numbers), tuple(f"captured{number}" for number in numbers.values()))
    names = [*BLOCK_FORMS.get(len(lists), ()), *named.inputs]
    formulas = Formulas(None if score == product() else named)
    description = descriptions.description(names, {"block_size": sides} if lists else {}, formulas)

    finding.variant = variant_of(
        int(q.shape[1]), int(k.shape[1]), is_latent=False, is_paged=False, is_sparse=bool(lists)
    )
    finding.folded = ["block_indices"] * bool(lists)
    order = sorted(range(4), key=lambda axis: -_hint(output.stride(axis)))
    lse_unit = 0.0 if 1 not in used else 1.0 if options.get("BACKEND") == "FLASH" else math.log2(math.e)
    return description, output.dtype, order, scale, lse_unit, query, key, value, *lists, *(captured[at] for at in read)


def _has_own_gradient(mod: Any) -> bool:
    targets = (node.target for node in mod.graph.nodes if node.op.startswith("call"))
    return any(word in getattr(target, "__name__", str(target)) for target in targets for word in _OWN_GRADIENTS)


def _hint(number: Any) -> int:
    """Its value in the example, with no guard."""
    return int(number.node.hint or 0) if isinstance(number, torch.SymInt) else number


def _check_blocks(lists: Sequence[Any], sides: Sequence[int], q: Any) -> None:
    if any(side % SPARSE_UNIT for side in sides):
        raise Declined(f"the sides of its blocks, {list(sides)}, are no multiples of {SPARSE_UNIT}")
    grid = q.shape[0], q.shape[1], (q.shape[2] + sides[0] - 1) // sides[0]
    for tensor, rank in zip(lists, (3, 4, 3, 4), strict=False):
        if tensor.dim() != rank or not all(
            size == 1 or size == own for size, own in zip(tensor.shape, grid, strict=False)
        ):
            raise Declined("its BlockMask does not broadcast to the batch, the heads and the blocks of rows")


def _run(description: str, dtype: Any, order: list[int], scale: float, lse_unit: float, *given: Any) -> tuple[Any, ...]:
    """The results of PyTorch's op. `order` is that of the output's axes in memory, and `dtype` may be autocast's."""
    query, key, value = (tensor if tensor.dtype == dtype else tensor.to(dtype) for tensor in given[:3])
    if key.shape[0] != query.shape[0]:
        key, value = (tensor.expand(query.shape[0], -1, -1, -1) for tensor in (key, value))
    others = [_as_tensor(item, query.device) for item in given[3:]]
    output, *lse = torch.ops.rockgen.flex.default(
        description, [query, key, value, *others], order, scale, bool(lse_unit)
    )
    return output, None if not lse else lse[0] if lse_unit == 1 else lse[0] * lse_unit, None


def _as_tensor(value: Any, device: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value if value.device == device else value.to(device)
    return torch.full(
        (), value, dtype=torch.float32 if isinstance(value, float | torch.SymFloat) else None, device=device
    )
