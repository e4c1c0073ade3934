"""Small Transformers models with random weights."""

import pytest
import torch

import rockgen.torch  # noqa: F401

transformers = pytest.importorskip("transformers")

LAYERS, WINDOW = 2, 6
_COMMON = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4}
_COMMON |= {"num_hidden_layers": LAYERS, "initializer_range": 0.2, "pad_token_id": 0}
_DECODER = _COMMON | {"num_key_value_heads": 2, "head_dim": 16, "eos_token_id": None, "bos_token_id": None}
_SEQ2SEQ = {"vocab_size": 64, "d_model": 32, "decoder_start_token_id": 1, "pad_token_id": 0, "eos_token_id": None}
_BART = {
    f"{side}_{name}": n
    for side in ("encoder", "decoder")
    for name, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_INDEXER = {"index_topk": 4, "index_n_heads": 2, "index_head_dim": 16, "q_lora_rank": 16}
CONFIGS = {
    "mistral": _DECODER | {"sliding_window": WINDOW},
    "gemma2": _DECODER | {"sliding_window": WINDOW, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gpt_oss": _DECODER | {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama": _DECODER,
    "qwen3": _DECODER,
    "phi": _DECODER | {"hidden_size": 64},
    "gpt2": _COMMON
    | {"hidden_size": 64, "eos_token_id": None, "bos_token_id": None, "scale_attn_by_inverse_layer_idx": True},
    "bert": _COMMON | {"hidden_size": 64},
    "modernbert": _COMMON
    | {
        "hidden_size": 64,
        "local_attention": 6,
        **dict.fromkeys(("eos_token_id", "bos_token_id", "cls_token_id", "sep_token_id"), 1),
    },
    "vit": _COMMON | {"hidden_size": 64, "image_size": 8, "patch_size": 2},
    "t5": _SEQ2SEQ | {"d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2},
    "bart": _SEQ2SEQ | _BART | {"init_std": 0.2, "forced_eos_token_id": None},
    "bloom": {"vocab_size": 64, "hidden_size": 32, "n_layer": 1, "n_head": 2},
    "llama4_text": _DECODER
    | {"attention_chunk_size": 4, "no_rope_layers": [1, 0], "intermediate_size_mlp": 32, "moe_layers": []},
    "qwen2_moe": _DECODER | _EXPERTS | {"num_experts": 2, "shared_expert_intermediate_size": 16},
    "deepseek_v32": _COMMON
    | _INDEXER
    | {"num_key_value_heads": 4, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16},
    "deepseek_v4": _COMMON
    | _INDEXER
    | _EXPERTS
    | {"head_dim": 16, "qk_rope_head_dim": 8, "o_groups": 2, "o_lora_rank": 8, "n_routed_experts": 2}
    | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "compressed_sparse_attention"]},
    "falcon": {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2},
    "gptj": {"vocab_size": 64, "n_embd": 32, "n_layer": 1, "n_head": 2, "rotary_dim": 4},
    "deberta-v2": _COMMON,
    "longformer": _COMMON | {"attention_window": 4},
}
ENCODERS = ("bert", "modernbert", "vit", "deberta-v2", "longformer")


def build(name, implementation, device="cpu", **changes):
    """The same weights every time."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name] | changes)
    kind = (
        "AutoModel"
        if name in ENCODERS
        else "AutoModelForSeq2SeqLM"
        if config.is_encoder_decoder
        else "AutoModelForCausalLM"
    )
    return getattr(transformers, kind).from_config(config, attn_implementation=implementation).eval().to(device)


def batch(padding, length, device="cpu"):
    """Two sequences, of which the second is padded."""
    ids = torch.randint(2, 64, (2, length), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(ids)
    mask[1, {"none": slice(0), "left": slice(3), "right": slice(-3, None), "holes": slice(2, 8, 2)}[padding]] = 0
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def assert_same_outputs(model, eager, inputs):
    """At the positions that are no padding."""
    real = inputs["attention_mask"].bool()
    torch.testing.assert_close(model(**inputs)[0][real], eager(**inputs)[0][real], atol=1e-4, rtol=1e-4)


def assert_same_generation(model, eager, inputs, steps, **options):
    options = {
        "max_new_tokens": steps,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    } | options
    found, wanted = model.generate(**inputs, **options), eager.generate(**inputs, **options | {"disable_compile": True})
    torch.testing.assert_close(found.logits, wanted.logits, atol=1e-4, rtol=1e-4)
    assert found.sequences.tolist() == wanted.sequences.tolist()
