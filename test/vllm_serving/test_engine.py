"""vLLM with our back end against its stock one. docs/vllm.md says how to set the environment up."""

import importlib.util

import pytest

from support.vllm_runs import generate

pytestmark = pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vllm")

TINY = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TINY |= {"initializer_range": 0.2, "max_position_embeddings": 256, "pad_token_id": 0}
GROUPED = {"num_key_value_heads": 2, "head_dim": 32}
LATENT = {"num_key_value_heads": 4, "q_lora_rank": None, "first_k_dense_replace": 2, "n_routed_experts": 2}
SHARED = [3 + 7 * at % 11 for at in range(35)]
PROMPTS = [[[*SHARED, 50], [9, 8, 7]], [[*SHARED, 60, 61]]]


def assert_like_stock(model, rounds, backend="ROCKGEN", **options):
    (stock, idle), (ours, ran) = (generate(model, rounds, name, **options) for name in (None, backend))
    assert not any(idle.values()) and all(ran.values())
    # On most CPUs, vLLM turns chunking and prefix caching off for latent attention.
    assert ours[-1].num_cached_tokens == 32 or backend == "ROCKGEN_MLA"
    for found, wanted in zip(ours, stock, strict=True):
        assert found.outputs[0].token_ids == wanted.outputs[0].token_ids
        assert found.outputs[0].cumulative_logprob == pytest.approx(wanted.outputs[0].cumulative_logprob, abs=1e-3)


def saved(folder, name, kind="AutoModelForCausalLM", **sizes):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **TINY | sizes)
    getattr(transformers, kind).from_config(config).save_pretrained(folder)
    return folder


def test_smollm2_with_chunked_prefill_and_prefix_caching():
    shared = "Paris lies on the Seine, Rome on the Tiber, London on the Thames and Vienna on the Danube. Each of "
    shared += "them is the capital of its country, and "
    rounds = [[f"{shared}the capital of France is", "One, two,"], [f"{shared}the capital of Italy is"]]
    assert_like_stock("HuggingFaceTB/SmolLM2-135M", rounds, tokens=2)


def test_a_window_and_a_soft_cap(tmp_path):
    model = saved(tmp_path, "gemma2", **GROUPED, sliding_window=10, attn_logit_softcapping=2.0, query_pre_attn_scalar=9)
    assert_like_stock(model, PROMPTS, skip_tokenizer_init=True)


def test_alibi(tmp_path):
    assert_like_stock(saved(tmp_path, "bloom", hidden_size=128), PROMPTS, skip_tokenizer_init=True)


def test_an_encoder(tmp_path):
    import torch
    import transformers

    model, prompts = (
        saved(tmp_path, "bert", "AutoModel", hidden_size=128),
        [[at * at % 5 for at in range(19)], [2, 1, 3]],
    )
    transformers.BertTokenizer().save_pretrained(model)  # vLLM's pooling needs one, even for prompts of tokens.
    options = {"enable_chunked_prefill": False, "enable_prefix_caching": False, "max_num_batched_tokens": 64}
    results, ran = generate(model, [prompts], "ROCKGEN", runner="pooling", **options)
    assert ran["attention"] and not ran["append_kv"]
    reference = transformers.AutoModel.from_pretrained(model)
    for result, prompt in zip(results, prompts, strict=True):
        first = reference(torch.tensor([prompt])).last_hidden_state[0, 0]
        assert result.outputs.embedding == pytest.approx((first / first.norm()).tolist(), abs=1e-4)


def test_speculation_on_an_fp8_cache(tmp_path):
    """Against Transformers with K and V rounded to fp8, as the stock CPU back end truncates them."""
    import torch
    import transformers
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    def rounded(module, q, k, v, *others, **named):
        k, v = (x.to(torch.float8_e4m3fn).float() for x in (k, v))
        return sdpa_attention_forward(module, q, k, v, *others, **named)

    # The prompt has every token, so there is always a draft.
    model, prompt = saved(tmp_path, "llama", **GROUPED, vocab_size=16), [7 * at % 16 for at in range(35)]
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2, "prompt_lookup_min": 1}
    options = {"kv_cache_dtype": "fp8", "speculative_config": drafts, "skip_tokenizer_init": True}
    (result,), ran = generate(model, [[prompt]], "ROCKGEN", tokens=6, **options)
    assert 3 in ran["attention"]
    transformers.AttentionInterface.register("rounded", rounded)
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, attn_implementation="rounded")
    tokens = list(result.outputs[0].token_ids)
    best = reference(torch.tensor([prompt + tokens[:-1]])).logits[0, -6:].log_softmax(-1).max(-1)
    assert tokens == best.indices.tolist()
    assert result.outputs[0].cumulative_logprob == pytest.approx(best.values.sum().item(), abs=1e-3)


def test_latent_attention(tmp_path):
    model = saved(tmp_path, "deepseek_v2", **LATENT)
    assert_like_stock(model, PROMPTS, "ROCKGEN_MLA", skip_tokenizer_init=True)
