"""vLLM's attention interface over PagedLayer. What these classes do not claim, vLLM refuses at start-up."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention import backend
from vllm.v1.attention.backend import AttentionType

import rockgen
from rockgen.errors import RockgenError, require
from rockgen.torch import fallback
from rockgen.vllm.paged_layer import PagedLayer, StandIns, Step

_CACHE_TYPES = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2"]
_ENCODERS = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
_ONE_RULE = "rockgen cannot mix causal and bidirectional requests in one batch"
_TABLE_ALIGNMENT = 128  # vLLM widens its block table to a multiple of so many keys.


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

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        """vLLM makes its builders at start-up, once the block size is settled, whether or not it then warms up."""
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        require(not vllm_config.model_config.is_diffusion, f"{_ONE_RULE}, as a diffusion model does")
        kinds = {}
        for name in layer_names:
            layer = vllm_config.compilation_config.static_forward_context[name]
            for like in layer.impl.stand_ins(layer, kv_cache_spec, device):
                kinds[layer.impl.paged.kind, like] = layer.impl.paged

        def step(*sizes: int) -> None:
            for (_, like), paged in kinds.items():
                paged.rehearse(like, *sizes)

        if not kinds:
            return
        limits = vllm_config.scheduler_config
        keys = max(vllm_config.model_config.max_model_len, limits.max_num_encoder_input_tokens)
        keys += -keys % _TABLE_ALIGNMENT
        tokens = limits.max_num_batched_tokens
        with torch.no_grad():
            rockgen.precompile(step, max_batch=limits.max_num_seqs, max_rows=tokens, max_keys=keys, max_tokens=tokens)
        torch.cuda.empty_cache()  # The stand-ins' memory is the cache's to have.

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        batch = common_attn_metadata
        require(isinstance(batch.causal, bool), _ONE_RULE)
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
        self._dtype = torch.get_default_dtype()  # vLLM builds a model with its type as the default.
        self._may_look_ahead = get_current_vllm_config().attention_config.use_non_causal
        self.paged = PagedLayer(
            head_size,
            self.scale,
            sliding_window,
            logits_soft_cap or None,
            None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32),
            sinks,
            fp8_dtype if kv_cache_dtype.startswith("fp8") else None,
            others["kv_lora_rank"] if is_latent else None,
        )

    def stand_ins(self, layer: Any, spec: Any, device: Any) -> list[StandIns]:
        """One for each way in which vLLM may call this layer."""
        sizes = self.num_heads, self.num_kv_heads or self.num_heads, self.paged.latent_dim or layer.head_size_v
        page = None if self.attn_type in _ENCODERS else spec.block_size
        scales = tuple((scale.shape, scale.dtype) for scale in (layer._k_scale, layer._v_scale))
        is_decoder = self.attn_type == AttentionType.DECODER
        rules = dict.fromkeys([is_decoder, is_decoder and not self._may_look_ahead])
        return [StandIns(device, self._dtype, *sizes, page, spec.dtype, scales, causal) for causal in rules]


class RockgenImpl(_Layer, backend.AttentionImpl):
    def do_kv_cache_update(self, layer: Any, key: Any, value: Any, kv_cache: Any, slot_mapping: Any) -> None:
        if self.attn_type not in _ENCODERS and kv_cache.numel():
            self.paged.append(kv_cache, key, value, slot_mapping, layer._k_scale, layer._v_scale)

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
            self.paged.encode(attn_metadata, query, key, value, output)
        else:
            self.paged.attend(attn_metadata, query, kv_cache, output, layer._k_scale, layer._v_scale)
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
            self.paged.append(kv_cache[:, None], key[:, None], None, slot_mapping.flatten(), scale, None)

    def forward_mqa(self, q: Any, kv_c_and_k_pe_cache: Any, attn_metadata: Step, layer: Any) -> tuple[Any, None]:
        q = torch.cat(q, -1) if isinstance(q, tuple) else q
        out = q.new_empty((*q.shape[:2], self.paged.latent_dim))
        self.paged.attend(attn_metadata, q, kv_c_and_k_pe_cache[:, None], out, layer._k_scale, layer._k_scale)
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
