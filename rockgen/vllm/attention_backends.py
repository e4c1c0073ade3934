"""vLLM's attention interface over PagedLayer. What these classes do not claim, vLLM refuses at start-up."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm.platforms import current_platform
from vllm.v1.attention import backend
from vllm.v1.attention.backend import AttentionType

from rockgen.errors import RockgenError, require
from rockgen.torch import fallback
from rockgen.vllm.paged_layer import PagedLayer, Step

_CACHE_TYPES = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2"]
_ENCODERS = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


@dataclass
class LatentStep(Step):
    """Tells vLLM that every token is a decode, so that it hands all of them over with the up-projection absorbed."""

    num_prefills, prefill, decode = 0, None, True

    @property
    def num_decodes(self) -> int:
        return self.seq_lens.shape[0]

    @property
    def num_decode_tokens(self) -> int:
        return self.num_actual_tokens


class StepBuilder(backend.AttentionMetadataBuilder):
    # The kernels read all lengths on the device, so one graph serves any mix of prefills and decodes.
    _cudagraph_support = backend.AttentionCGSupport.ALWAYS
    _kind = Step

    def __init__(self, *arguments: Any, **named: Any) -> None:  # The base's is abstract.
        super().__init__(*arguments, **named)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        batch = common_attn_metadata
        require(isinstance(batch.causal, bool), "rockgen cannot mix causal and bidirectional requests in one batch")
        tensors = batch.query_start_loc, batch.seq_lens, batch.block_table_tensor, batch.slot_mapping
        return self._kind(batch.num_actual_tokens, *tensors, batch.causal)


class LatentStepBuilder(StepBuilder):
    _kind = LatentStep


class _Layer:
    """What the two implementations share."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Any = None,
        **others: Any,
    ) -> None:
        is_latent = isinstance(self, backend.MLAAttentionImpl)
        if not is_latent and (given := [name for name, value in others.items() if value is not None]):
            raise RockgenError(f"the model's attention has `{given[0]}`, which rockgen's back end lacks")
        if kv_cache_dtype not in _CACHE_TYPES:
            raise RockgenError(f"kv_cache_dtype must be one of {', '.join(_CACHE_TYPES)}, got {kv_cache_dtype}")
        if reason := fallback.refusal(torch.empty(0, device=current_platform.device_type)):
            raise RockgenError(reason)
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.num_kv_heads, self.kv_cache_dtype, self.attn_type = num_kv_heads, kv_cache_dtype, attn_type
        fp8_dtype = torch.float8_e5m2 if kv_cache_dtype == "fp8_e5m2" else current_platform.fp8_dtype()
        self._layer = PagedLayer(
            head_size,
            self.scale,
            sliding_window,
            logits_soft_cap or None,
            None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32),
            sinks,
            fp8_dtype if kv_cache_dtype.startswith("fp8") else None,
            others["kv_lora_rank"] if is_latent else None,
        )


class RockgenImpl(_Layer, backend.AttentionImpl):
    def do_kv_cache_update(self, layer: Any, key: Any, value: Any, kv_cache: Any, slot_mapping: Any) -> None:
        if self.attn_type not in _ENCODERS and kv_cache.numel():
            self._layer.append(kv_cache, key, value, slot_mapping, layer._k_scale, layer._v_scale)

    def forward(
        self,
        layer: Any,
        query: Any,
        key: Any,
        value: Any,
        kv_cache: Any,
        attn_metadata: Step | None,
        output: Any,
        output_scale: Any = None,
        output_block_scale: Any = None,
    ) -> Any:
        require(output_scale is None and output_block_scale is None, "rockgen's back end does not quantise its output")
        if attn_metadata is None:  # vLLM is measuring its memory.
            return output.zero_()
        if self.attn_type in _ENCODERS:
            self._layer.encode(attn_metadata, query, key, value, output)
        else:
            self._layer.attend(attn_metadata, query, kv_cache, output, layer._k_scale, layer._v_scale)
        return output


class RockgenLatentImpl(_Layer, backend.MLAAttentionImpl):
    """Its cache is [pool,page,D]."""

    supports_pcp = False

    def do_kv_cache_update(
        self,
        kv_c_normed: Any,
        k_pe: Any,
        kv_cache: Any,
        slot_mapping: Any,
        kv_cache_dtype: str,
        k_scale: Any,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel():
            key, scale = torch.cat([kv_c_normed, k_pe.flatten(1)], 1), None if skip_scale else k_scale
            self._layer.append(kv_cache[:, None], key[:, None], None, slot_mapping.flatten(), scale, None)

    def forward_mqa(self, q: Any, kv_c_and_k_pe_cache: Any, attn_metadata: Step, layer: Any) -> tuple[Any, None]:
        q = torch.cat(q, -1) if isinstance(q, tuple) else q
        out = q.new_empty((*q.shape[:2], self._layer.latent_dim))
        self._layer.attend(attn_metadata, q, kv_c_and_k_pe_cache[:, None], out, layer._k_scale, layer._k_scale)
        return out, None


def _yes(*_arguments: Any) -> bool:
    return True


class RockgenBackend(backend.AttentionBackend):
    supported_dtypes: ClassVar[list[Any]] = list(fallback.FLOATS)
    supported_kv_cache_dtypes = _CACHE_TYPES
    forward_includes_kv_cache_update = False
    supports_sink = supports_sliding_window = supports_non_causal = staticmethod(_yes)
    supports_per_head_quant_scales = supports_head_size_v = staticmethod(_yes)

    @staticmethod
    def get_name() -> str:
        return "ROCKGEN"

    @staticmethod
    def get_impl_cls() -> type:
        return RockgenImpl

    @staticmethod
    def get_builder_cls() -> type:
        return StepBuilder

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_DECODER, *_ENCODERS)


class RockgenLatentBackend(RockgenBackend):
    is_mla = staticmethod(_yes)

    @staticmethod
    def get_name() -> str:
        return "ROCKGEN_MLA"

    @staticmethod
    def get_impl_cls() -> type:
        return RockgenLatentImpl

    @staticmethod
    def get_builder_cls() -> type:
        return LatentStepBuilder
