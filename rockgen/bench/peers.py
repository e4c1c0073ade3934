"""The kernels that we compare with. Each function does its set-up and returns the call to time."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial, reduce
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from rockgen.bench.case import Case
from rockgen.bench.peer_data import (
    BAND,
    BIAS,
    FP8_CACHE,
    PACKED,
    PAGES,
    NotApplicable,
    SetUp,
    band_of,
    by_token,
    dense_operands,
    integers,
    require_only,
)
from rockgen.bench.serving_peers import flash_attention_3, flashinfer
from rockgen.core.dtypes import INT32_MAX
from rockgen.core.masks import RULES


def _operands(case: Case, *features: str) -> tuple[list[Any], str | None]:
    """Q, K and a V of its own, and the note on them."""
    require_only(case, *features)
    (q, k, v), note = dense_operands(case)
    return [q, k, v.contiguous() if case.problem.latent_v else v], note


def _lengths(case: Case) -> Any:
    return case.problem.last_valid_kv_index and integers(band_of(case).keys, case.device)


def cudnn_sdpa(case: Case) -> SetUp:
    """cuDNN as PyTorch calls it, where any mask but the plain causal one is a tensor."""
    (q, k, v), note = _operands(case, *RULES, *BIAS, *FP8_CACHE, "dropout")
    spec, mask, dropout = case.spec, case.tensors.get("bias"), case.problem.dropout or 0.0
    is_causal = mask is None and list(spec.masks.given) == ["causal"]
    if not is_causal and (masks := case.masks()):
        batch, row, key = (torch.arange(size, device=case.device) for size in (spec.batch, spec.rows, spec.key_count))
        indices = batch.view(-1, 1, 1, 1), None, row.view(1, 1, -1, 1), key.view(1, 1, 1, -1)
        kept = reduce(torch.logical_and, (keeps(*indices) for keeps in masks))
        mask = torch.where(kept, q.new_zeros(()) if mask is None else mask, -torch.inf)

    def call() -> Any:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, mask, dropout, is_causal=is_causal, scale=spec.scale, enable_gqa=True
            )

    return SetUp(call, note)


def cudnn_graph(case: Case) -> SetUp:
    """cuDNN through its own graph API, which takes lengths and a band."""
    if case.problem.latent_v and case.problem.page_size:
        raise NotApplicable("has no call here for a paged latent cache")
    # An offset that overflowed would fault the GPU, and so end the run.
    if case.problem.page_size and case.spec.batch * case.spec.key_count * case.k[0, :, 0].numel() > INT32_MAX:
        raise NotApplicable("has no call here for a dense copy of 2^31 elements")
    operands, note = _operands(case, *BAND, "bottom_right", *PAGES, *FP8_CACHE)
    tensors, options = dict(zip("qkv", operands, strict=True)), dict[str, Any]()
    lengths, look_back, spec = _lengths(case), band_of(case).look_back, case.spec
    import cudnn

    handle, floats = cudnn.create_handle(), cudnn.data_type.FLOAT
    stored = cudnn.data_type.BFLOAT16 if case.q.dtype == torch.bfloat16 else cudnn.data_type.HALF
    graph = cudnn.pygraph(io_data_type=stored, intermediate_data_type=floats, compute_data_type=floats, handle=handle)
    if lengths is not None:
        lengths = lengths.view(-1, 1, 1, 1)
        tensors |= {"seq_len_kv": lengths, "seq_len_q": torch.full_like(lengths, spec.rows)}
        options["use_padding_mask"] = True
    if spec.masks.causal or look_back is not None:
        is_square = spec.masks.causal and not spec.masks.bottom_right
        alignment = cudnn.diagonal_alignment.TOP_LEFT if is_square else cudnn.diagonal_alignment.BOTTOM_RIGHT
        options |= {"diagonal_alignment": alignment, "diagonal_band_right_bound": 0}
    if look_back is not None:
        options["diagonal_band_left_bound"] = look_back + 1
    nodes = {name: graph.tensor_like(tensor) for name, tensor in tensors.items()}
    result, _ = graph.sdpa(name="attention", generate_stats=False, attn_scale=spec.scale, **nodes, **options)
    output = case.new_output()
    result.set_output(True).set_dim(output.shape).set_stride(output.stride())
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    workspace = torch.empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8, device=case.device)
    bound = {nodes[name]: tensor for name, tensor in tensors.items()} | {result: output}

    def call() -> Any:
        cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
        graph.execute(bound, workspace, handle=handle)
        return output

    return SetUp(call, note)


def flash_attention_2(case: Case) -> SetUp:
    """The copy inside PyTorch, on data in its own layout."""
    q, k, v = map(by_token, _operands(case, *BAND, *PACKED, "dropout")[0])
    lengths, look_back, spec = _lengths(case), band_of(case).look_back, case.spec
    batch, rows, keys, causal = spec.batch, spec.rows, spec.key_count, spec.masks.causal
    starts: tuple[Any, Any] = (None, None)
    options: dict[str, Any] = {"scale": spec.scale}
    if look_back is not None:
        options |= {"window_size_left": look_back, "window_size_right": 0}
    if case.problem.cu_seqlens_q or case.problem.cu_seqlens_k:
        if lengths is not None or case.problem.cu_seqlens_q != case.problem.cu_seqlens_k:
            raise NotApplicable("has no call here for packed rows and keys of other lengths")
        q, k, v, starts = q.squeeze(0), k.squeeze(0), v.squeeze(0), (case.tensors["cu_seqlens"],) * 2
        rows = keys = max(band_of(case).rows)
    elif lengths is not None:
        q, k, v = (tensor.flatten(0, 1) for tensor in (q, k, v))
        entries = torch.arange(batch + 1, dtype=torch.int32, device=case.device)
        starts, options["seqused_k"] = (entries * rows, entries * keys), lengths

    def call() -> Any:
        arguments = q, k, v, *starts, rows, keys, case.problem.dropout or 0.0, causal, False
        output = torch.ops.aten._flash_attention_forward(*arguments, **options)[0]
        return output.view(len(case.q), spec.rows, spec.heads, -1).transpose(1, 2)

    return SetUp(call)


def flex_attention(case: Case) -> SetUp:
    """Compiled, with its block mask built beforehand."""
    from torch.nn.attention import flex_attention as flex

    (q, k, v), spec, mask = _operands(case, *RULES, "block_density", "block_size")[0], case.spec, None
    if masks := case.masks():
        batch, heads = spec.batch if spec.masks.bounds or spec.blocks else None, spec.heads if spec.blocks else None
        mask = flex.create_block_mask(flex.and_masks(*masks), batch, heads, spec.rows, spec.key_count, case.device)
    # After a few shapes, Dynamo would give up and run the slow eager form.
    torch.compiler.reset()
    compiled = torch.compile(flex.flex_attention, dynamic=False)
    return SetUp(lambda: compiled(q, k, v, block_mask=mask, scale=spec.scale, enable_gqa=True))


def matmuls(case: Case) -> SetUp:
    """Two products and a softmax, with each KV head's query heads as the rows."""
    (q, k, v), spec = _operands(case)[0], case.spec
    if not case.shape.is_decode:
        raise NotApplicable("is for decode only")
    q = q.reshape(spec.batch, spec.kv_heads, -1, spec.head_dim)
    return SetUp(lambda: ((q * spec.scale) @ k.mT).softmax(-1) @ v)


SET_UPS: dict[str, Callable[[Case], SetUp]] = {
    "cudnn": cudnn_sdpa,
    "cudnn-graph": cudnn_graph,
    "flash2": flash_attention_2,
    "flash3": flash_attention_3,
    "flashinfer-fa2": partial(flashinfer, backend="fa2"),
    "flashinfer-fa3": partial(flashinfer, backend="fa3"),
    "flex": flex_attention,
    "matmuls": matmuls,
}
_TRAINING = ("cudnn", "flash2", "flex")


def set_up(peer: str, case: Case) -> SetUp:
    """A backward pass is autograd's, from one forward call that is not timed."""
    if not case.problem.backward:
        return SET_UPS[peer](case)
    if peer not in _TRAINING:
        raise NotApplicable("has no call here for the backward pass")
    forward, leaves = copy.copy(case), {name: case.tensors[name].detach().requires_grad_() for name in "qkv"}
    forward.problem = replace(case.shape.forward.problem, return_lse=False)
    forward.q, forward.tensors = leaves["q"], case.tensors | leaves
    # An op's gradient is computed on that op's stream. So all ops wait for the first call, which is on the timer's.
    output = cache(lambda: SET_UPS[peer](forward)[0]())

    def call() -> Any:
        with _training(case.problem.deterministic):
            return torch.autograd.grad(output(), list(leaves.values()), case.tensors["d_out"], retain_graph=True)

    return SetUp(call)


@contextmanager
def _training(is_deterministic: bool) -> Iterator[None]:
    """A compiled backward pass must leave what it saved for the next call, and torch.empty must stay free."""
    settings = torch.utils.deterministic
    before = torch.are_deterministic_algorithms_enabled(), settings.fill_uninitialized_memory
    torch.use_deterministic_algorithms(is_deterministic)
    settings.fill_uninitialized_memory = False
    try:
        with torch.enable_grad(), torch._functorch.config.patch(donated_buffer=False):
            yield
    finally:
        torch.use_deterministic_algorithms(before[0])
        settings.fill_uninitialized_memory = before[1]
