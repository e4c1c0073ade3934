"""Generates a few tokens with vLLM, on rockgen's kernels. With no GPU they run on the emulator, slowly."""

import os

os.environ["ROCKGEN_VLLM_ON_CPU"] = "1"  # vLLM's CPU platform ignores attention_backend.

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    sizes = {"max_model_len": 64, "kv_cache_memory_bytes": 2**26}
    engine = LLM("HuggingFaceTB/SmolLM2-135M", attention_backend="ROCKGEN", enforce_eager=True, **sizes)
    (result,) = engine.generate("One, two,", SamplingParams(temperature=0, max_tokens=2))
    print(result.prompt + result.outputs[0].text)
