"""Transformers' continuous batching on rockgen's kernels. With no GPU it needs psutil, and takes seconds a step."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

import rockgen.torch  # noqa: F401  Registers attn_implementation="paged|rockgen".

NAME, PROMPTS = "HuggingFaceTB/SmolLM2-135M", ["The capital of France is", "One, two,"]

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, attn_implementation="paged|rockgen")
model.to("cuda" if torch.cuda.is_available() else "cpu")
results = model.generate_batch(
    tokenizer(PROMPTS).input_ids,
    GenerationConfig(max_new_tokens=2, do_sample=False, eos_token_id=tokenizer.eos_token_id),
    continuous_batching_config=ContinuousBatchingConfig(block_size=16, num_blocks=16, max_batch_tokens=32),
)
for result in results.values():
    print(repr(tokenizer.decode(result.prompt_ids + result.generated_tokens)))
