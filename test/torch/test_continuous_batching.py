"""generate_batch against eager attention, one prompt at a time."""

import pytest
import torch

import rockgen
from support.compiling import with_full
from support.models import WINDOW, build, transformers

PROMPTS = [list(range(2, 21)), [5, 9, 33], [*range(2, 19), 40]]


@pytest.mark.parametrize("name", ["gemma2", *with_full("llama", "mistral", "gpt_oss")])
def test_chunked_and_mixed_steps_give_eagers_tokens(name, calls, monkeypatch):
    # On a CPU, Transformers needs psutil to learn how much memory there is.
    memory = torch.device("cpu"), 2**30, 0, 0
    monkeypatch.setattr(
        "transformers.generation.continuous_batching.cache.get_device_and_memory_breakdown", lambda: memory
    )
    model, eager = build(name, "rockgen"), build(name, "eager")
    generation = transformers.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1, pad_token_id=0)
    batching = transformers.ContinuousBatchingConfig(
        block_size=8, num_blocks=32, max_batch_tokens=16, return_logprobs=True
    )
    results = model.generate_batch(PROMPTS, generation, continuous_batching_config=batching, progress_bar=False)
    assert sorted(result.prompt_ids for result in results.values()) == sorted(PROMPTS)
    for result in results.values():
        logits = eager(torch.tensor([result.prompt_ids + result.generated_tokens[:-1]])).logits[0, -3:]
        best = logits.log_softmax(-1).max(-1)
        assert result.generated_tokens == best.indices.tolist()
        assert result.logprobs == pytest.approx(best.values.tolist(), abs=1e-4)
    assert any(hasattr(call, "block_table") for call in calls) == (name != "mistral")
    assert any(call.causal_look_back == WINDOW - 1 for call in calls) == (name != "llama")
    assert model.config._attn_implementation == "rockgen"


def test_a_plain_forward_pass_is_refused():
    with pytest.raises(rockgen.RockgenError, match="continuous batching only"):
        build("llama", "paged|rockgen")(torch.tensor([[3, 4]]))
