"""Dynamo's graph through AOTAutograd: ATen ops with no mutation and no aliasing, and SDPA kept whole."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.autograd import forward_ad
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.fx import Node

from rockgen.core.conditions import FEWEST_KEYS, FEWEST_ROWS
from rockgen.torch import fallback
from rockgen.torch.capture.graph_nodes import (
    SDPA,
    STORED,
    arguments_of,
    name_of,
    storage_of,
    value_of,
)
from rockgen.torch.capture.layers import DECOMPOSITIONS
from rockgen.torch.capture.twins import Twins, tensors_of

_BACK_ENDS = (
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_fused_attention_overrideable",
)
_MILDEST_FILL = -1e4
_ALIASED = "the graph writes to an input, and its inputs overlap otherwise than when it was compiled (clone one)"

_SHARED = "its sizes are dynamic, and it writes to an input that overlaps another (clone one)"


class Trace:
    """`module` is the ATen graph. `wrapped` calls something in its place, and then applies its writes to the inputs.

    A graph with gradients is traced without them, and has `twins`. It is Dynamo's graph that then runs.
    """

    module: Any

    def __init__(self, source: Any, inputs: Sequence[Any]) -> None:
        self._source, self._inputs = source, inputs
        self._run: Callable[..., Any]
        made = (tensor for node in source.graph.nodes if node.op != "placeholder" for tensor in tensors_of(node))
        self.twins = Twins(source) if any(tensor.grad_fn is not None for tensor in made) else None
        backend = aot_autograd(
            fw_compiler=self._keep, decompositions=DECOMPOSITIONS, keep_inference_input_mutations=True
        )
        with (
            _override_composite_implicit_decomp({SDPA: lambda *_, **__: NotImplemented}),
            torch.no_grad() if self.twins else nullcontext(),
        ):
            self._outer = backend(self.twins.module if self.twins else source, list(inputs))
        _drop_storage_guards(torch._guards.TracingContext.get().fake_mode.shape_env)
        _join_back_ends(self.module.graph)
        self._mark_stored_inputs()

    def _mark_stored_inputs(self) -> None:
        """A module's buffer or attribute, or a global, is likely to hold in later calls what it holds now."""
        twins = list(self._source.graph.find_nodes(op="placeholder"))
        for node in self.module.graph.find_nodes(op="placeholder"):
            number = getattr(node.meta.get("desc"), "idx", None)
            if number is not None and type(tensor := self._inputs[number]) is torch.Tensor and not tensor.is_meta:
                is_static = twins[number].meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
                is_static = is_static or twins[number].name.lower().startswith("g_")
                if is_static and not (self.twins and tensor.requires_grad) and (values := _mask_values(tensor)):
                    node.meta[STORED] = values

    def _keep(self, module: Any, _: Any) -> Any:
        def run(values: list[Any]) -> Any:
            return self._run(*values)

        inputs = torch._guards.TracingContext.get().fw_metadata.input_info
        # The numbers of the inputs that it writes to. None stands for several, which it reads as views of one.
        own = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False)
        self._written = {getattr(node.meta.get("desc"), "idx", None) for node, info in own if info.mutates_data}
        self._writes_inputs = any(info.mutates_data for info in inputs)
        self.module, run._boxed_call = module, True  # type: ignore[attr-defined]
        return run

    def example_inputs(self) -> list[Any]:
        """For a compiler of `module`. It learns from Dynamo's marks which inputs a CUDA graph need not copy."""
        # The graph's constants are buffers, each of which AOTAutograd would want a source in the user's code for.
        for holder in self.module.modules():
            for name, constant in list(holder.named_buffers(recurse=False, remove_duplicate=False)):
                delattr(holder, name)
                setattr(holder, name, constant)
        own, marked = (list(item.graph.find_nodes(op="placeholder")) for item in (self.module, self._source))
        if [getattr(node.meta.get("desc"), "idx", None) for node in own] == list(range(len(marked))):
            for node, twin in zip(own, marked, strict=True):
                node._dynamo_source = getattr(twin, "_dynamo_source", None)
                node.meta["tensor_dict"] = twin.meta.get("tensor_dict", {})
            self.module.meta["dynamo_compile_id"] = self._source.meta.get("dynamo_compile_id")
            self.module._param_name_to_source = {}
        else:
            self.module.meta.pop("dynamo_compile_id", None)
        return list(map(value_of, own))

    def wrapped(self, run: Callable[..., Any]) -> Callable[..., Any]:
        self._run, inputs, self._inputs = run, self._inputs, ()
        # PyTorch has no guard on which inputs overlap, though a graph that writes is right only for those that it saw.
        tensors = [number for number, value in enumerate(inputs) if self._writes_inputs and storage_of(value)]
        tensors = [number for number in tensors if not isinstance(inputs[number], torch.nn.Parameter)]
        compiled_for = _overlaps(inputs, tensors)
        # With dynamic sizes, AOTAutograd does not rebuild such views rightly.
        shared = {None, *(number for pair in compiled_for for number in pair[:2])}
        is_unsafe = bool(compiled_for and self._written & shared) and any(isinstance(n, torch.SymInt) for n in inputs)

        def checked(*values: Any) -> Any:
            if is_unsafe:
                reason = _SHARED
            elif tensors and _overlaps(values, tensors) != compiled_for:
                reason = _ALIASED
            else:
                return self._outer(*values)
            return _with_pytorch(self._source, values, reason)

        return unless_forward_mode(checked, self._source)


def unless_forward_mode(run: Callable[..., Any], source: Any) -> Callable[..., Any]:
    def checked(*values: Any) -> Any:
        return run(*values) if forward_ad._current_level < 0 else _with_pytorch(source, values, fallback.TANGENTS)

    return checked


def _with_pytorch(source: Any, values: Sequence[Any], reason: str) -> Any:
    fallback.notify(f"in this call a compiled graph's attention stays with PyTorch: {reason}", source)
    return source(*values)


def _drop_storage_guards(shapes: Any) -> None:
    """Tracing a write to an input that is a view guards that it lies inside its base, as every view does.

    Dynamo cannot read the base's dynamic sizes, and would fail on that guard.
    """

    def is_of_base(symbol: Any) -> bool:
        return all("._base" in str(source.name) for source in shapes.var_to_sources.get(symbol, ()))

    shapes.guards[:] = [
        guard
        for guard in shapes.guards
        if "_as_strided_scatter_meta" not in str(guard.sloc) or not any(map(is_of_base, guard.expr.free_symbols))
    ]


def _mask_values(tensor: Any) -> tuple[float, ...]:
    """Of a float tensor that is large enough for tiles to be skipped: its fill, or 0 and 1, if it looks like a mask."""
    if not storage_of(tensor) or tensor.dtype not in (*fallback.FLOATS, torch.float64) or tensor.dim() < 2:
        return ()
    with unset_fake_temporarily():
        if tensor.shape[-2] < FEWEST_ROWS or tensor.shape[-1] < FEWEST_KEYS or not tensor.numel():
            return ()
        low, high = (end.item() for end in tensor.detach().aminmax())
    return (low,) if low <= _MILDEST_FILL else (0.0, 1.0) if (low, high) == (0, 1) else ()


def _overlaps(values: Sequence[Any], numbers: Sequence[int]) -> list[tuple[int, int, int]]:
    """The pairs of inputs whose memory may overlap, and how far apart they start."""
    sharing = defaultdict(list)
    for number in numbers:
        sharing[storage_of(values[number])].append(number)
    found = []
    for group in (group for group in sharing.values() if len(group) > 1):
        spans = sorted((*_span(values[number]), number) for number in group)
        for place, (start, end, number) in enumerate(spans):
            found += [(number, other, begin - start) for begin, _, other in spans[place + 1 :] if begin < end]
    return found


def _span(tensor: Any) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.storage_offset() * tensor.itemsize, (tensor.storage_offset() + last + 1) * tensor.itemsize


def _join_back_ends(graph: Any) -> None:
    """Writes the op of one of SDPA's back ends, which an exported program may hold, as SDPA."""
    for node in list(graph.nodes):
        if name_of(node) not in _BACK_ENDS or not _uses_only_output(node):
            continue
        given = arguments_of(node)
        q, k, v = given["query"], given["key"], given["value"]
        rows, keys = (value_of(item).shape[-2] for item in (q, k))
        # This back end alone puts the diagonal at the bottom right.
        if name_of(node) == "_scaled_dot_product_flash_attention" and given["is_causal"] and rows != keys:
            continue
        arguments = q, k, v, given.get("attn_mask", given.get("attn_bias")), given["dropout_p"], given["is_causal"]
        grouped = bool(value_of(q).shape[1] != value_of(k).shape[1])
        for user in list(node.users):
            if user.args[1] == 0:
                user.target, user.args, user.kwargs = SDPA, arguments, {"scale": given["scale"], "enable_gqa": grouped}
            else:
                graph.erase_node(user)
        graph.erase_node(node)


def _uses_only_output(node: Node) -> bool:
    return all(user.target is operator.getitem and (user.args[1] == 0 or not user.users) for user in node.users)
