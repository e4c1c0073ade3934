"""The kernels that we compare with. Each function does its set-up and returns the call to time."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from rockgen.bench.case import Call, Case
from rockgen.bench.shapes import SIZES
from rockgen.core.masks import RULES

_PLAIN_FIELDS = (*SIZES, "dtype", "scale", "trans_k", "dynamic", "latent_v")
_BAND_RULES = ("causal", "last_valid_kv_index", *(name for name, rule in RULES.items() if rule.kind is int))


class NotApplicable(Exception):
    """The peer has no sensible way to compute this shape."""


def _operands(case: Case, *features: str) -> list[Any]:
    """Q, K and a V of its own, for a peer that has these fields of a Problem beside the plain ones."""
    if case.problem.given.keys() - {*_PLAIN_FIELDS, *features}:
        raise NotApplicable
    return [tensor.contiguous() for tensor in (case.q, case.k, case.v)]


def _band(case: Case) -> tuple[Any, int | None]:
    """Any lengths and look-back, where the masks are a band along a square's diagonal or before a decode's last key."""
    spec, last = case.spec, case.tensors.get("last_valid_kv_index")
    look_back = next(iter(spec.masks.look_backs.values()), None)
    if spec.masks.causal and (last is not None or spec.rows != spec.key_count):
        raise NotApplicable
    if not spec.masks.causal and look_back is not None and spec.rows > 1:
        raise NotApplicable
    return None if last is None else last + 1, look_back


def cudnn_sdpa(case: Case) -> Call:
    """cuDNN as PyTorch calls it, where any mask but the plain causal one is a tensor."""
    (q, k, v), spec, mask = _operands(case, *RULES), case.spec, None
    is_causal = list(spec.masks.given) == ["causal"]
    if not is_causal and (masks := case.masks()):
        batch, row, key = (torch.arange(size, device=case.device) for size in (spec.batch, spec.rows, spec.key_count))
        indices = batch.view(-1, 1, 1, 1), None, row.view(1, 1, -1, 1), key.view(1, 1, 1, -1)
        kept = reduce(torch.logical_and, (keeps(*indices) for keeps in masks))
        mask = torch.zeros(kept.shape, dtype=q.dtype, device=case.device).masked_fill_(~kept, -torch.inf)

    def call() -> Any:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, mask, is_causal=is_causal, scale=spec.scale, enable_gqa=True
            )

    return call


def cudnn_graph(case: Case) -> Call:
    """cuDNN through its own graph API, which takes lengths and a band."""
    tensors, options = dict(zip("qkv", _operands(case, *_BAND_RULES), strict=True)), dict[str, Any]()
    (lengths, look_back), spec = _band(case), case.spec
    import cudnn

    handle, floats = cudnn.create_handle(), cudnn.data_type.FLOAT
    stored = cudnn.data_type.BFLOAT16 if case.q.dtype == torch.bfloat16 else cudnn.data_type.HALF
    graph = cudnn.pygraph(io_data_type=stored, intermediate_data_type=floats, compute_data_type=floats, handle=handle)
    if lengths is not None:
        lengths = lengths.view(-1, 1, 1, 1)
        tensors |= {"seq_len_kv": lengths, "seq_len_q": torch.full_like(lengths, spec.rows)}
        options["use_padding_mask"] = True
    if spec.masks.causal or look_back is not None:
        alignment = cudnn.diagonal_alignment.TOP_LEFT if spec.masks.causal else cudnn.diagonal_alignment.BOTTOM_RIGHT
        options |= {"diagonal_alignment": alignment, "diagonal_band_right_bound": 0}
    if look_back is not None:
        options["diagonal_band_left_bound"] = look_back + 1
    nodes = {name: graph.tensor_like(tensor) for name, tensor in tensors.items()}
    result, _ = graph.sdpa(name="attention", generate_stats=False, attn_scale=spec.scale, **nodes, **options)
    output = case.empty("out")
    result.set_output(True).set_dim(output.shape).set_stride(output.stride())
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    workspace = torch.empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8, device=case.device)
    bound = {nodes[name]: tensor for name, tensor in tensors.items()} | {result: output}

    def call() -> Any:
        cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
        graph.execute(bound, workspace, handle=handle)
        return output

    return call


def flash_attention_2(case: Case) -> Call:
    """The copy inside PyTorch, on data in its own layout."""
    q, k, v = (tensor.transpose(1, 2).contiguous() for tensor in _operands(case, *_BAND_RULES))
    (lengths, look_back), spec = _band(case), case.spec
    batch, rows, keys, heads, causal = spec.batch, spec.rows, spec.key_count, spec.heads, spec.masks.causal
    starts: tuple[Any, Any] = (None, None)
    options: dict[str, Any] = {"scale": spec.scale}
    if look_back is not None:
        options |= {"window_size_left": look_back, "window_size_right": 0}
    if lengths is not None:
        q, k, v = (tensor.flatten(0, 1) for tensor in (q, k, v))
        entries = torch.arange(batch + 1, dtype=torch.int32, device=case.device)
        starts, options["seqused_k"] = (entries * rows, entries * keys), lengths

    def call() -> Any:
        output = torch.ops.aten._flash_attention_forward(q, k, v, *starts, rows, keys, 0.0, causal, False, **options)[0]
        return output.view(batch, rows, heads, -1).transpose(1, 2)

    return call


def flex_attention(case: Case) -> Call:
    """Compiled, with its block mask built beforehand."""
    from torch.nn.attention import flex_attention as flex

    (q, k, v), spec, mask = _operands(case, *RULES, "block_density", "block_size"), case.spec, None
    if masks := case.masks():
        batch, heads = spec.batch if spec.masks.bounds or spec.blocks else None, spec.heads if spec.blocks else None
        mask = flex.create_block_mask(flex.and_masks(*masks), batch, heads, spec.rows, spec.key_count, case.device)
    # After a few shapes, Dynamo would give up and run the slow eager form.
    torch.compiler.reset()
    compiled = torch.compile(flex.flex_attention, dynamic=False)
    return lambda: compiled(q, k, v, block_mask=mask, scale=spec.scale, enable_gqa=True)


def matmuls(case: Case) -> Call:
    """Two products and a softmax, with each KV head's query heads as the rows."""
    (q, k, v), spec = _operands(case), case.spec
    if not case.shape.is_decode:
        raise NotApplicable
    q = q.view(spec.batch, spec.kv_heads, -1, spec.head_dim)
    return lambda: ((q * spec.scale) @ k.mT).softmax(-1) @ v


SET_UPS: dict[str, Callable[[Case], Call]] = {
    "cudnn": cudnn_sdpa,
    "cudnn-graph": cudnn_graph,
    "flash2": flash_attention_2,
    "flex": flex_attention,
    "matmuls": matmuls,
}
