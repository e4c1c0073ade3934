"""Whole models, as their exporters write them."""

import warnings
from pathlib import Path

import numpy as np
import pytest

from support.onnx_models import agreeing, normal

pytestmark = pytest.mark.full
SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def softmaxes(program):
    assert program.report["not_taken"] == []
    return program.report["attentions"]


def test_minilm_gives_onnx_runtimes_embeddings():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    try:
        path, words = (hf_hub_download("Xenova/all-MiniLM-L6-v2", own) for own in ("onnx/model.onnx", "tokenizer.json"))
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    tokenizer = Tokenizer.from_file(words)
    tokenizer.enable_padding(length=9)
    encoded = tokenizer.encode("A rock is not soft.")
    inputs = {"input_ids": encoded.ids, "attention_mask": encoded.attention_mask, "token_type_ids": encoded.type_ids}
    program = agreeing(Path(path), {name: np.array([numbers]) for name, numbers in inputs.items()}, tolerance=1e-4)
    assert len(softmaxes(program)) == 6


@pytest.mark.parametrize(("kind", "implementation"), [("llama", "sdpa"), ("gpt2", "eager")])
def test_a_decoder_from_pytorchs_exporter_takes_a_prompt_and_a_step(kind, implementation, tmp_path):
    import torch
    import transformers

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            config = transformers.AutoConfig.for_model(kind, intermediate_size=48, **SMALL)
            self.model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation)

        def forward(self, ids, mask, positions, keys, values):
            (cache := transformers.DynamicCache()).update(keys, values, 0)
            logits = self.model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
            return logits, cache.layers[0].keys, cache.layers[0].values

    def feeds(rows, past):
        mask, positions = np.ones((2, past + rows), int), np.tile(np.arange(past, past + rows), (2, 1))
        mask[1, 3] = 0
        caches = {name: normal(2, 2, past, 16, seed=seed) for seed, name in enumerate("kv")}
        return {"ids": positions + 7, "mask": mask, "positions": positions, **caches}

    axes = {name: {0: "batch", 1: "total" if name == "mask" else "rows"} for name in ("ids", "mask", "positions")}
    axes |= {name: {0: "batch", 2: "past"} for name in "kv"}
    example, path = tuple(map(torch.from_numpy, feeds(5, 3).values())), tmp_path / "model.onnx"
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Step().eval(), example, path, dynamo=False, input_names=list(axes), dynamic_axes=axes)
    assert len(softmaxes(agreeing(path, feeds(6, 0), feeds(1, 6), tolerance=1e-4))) == 1
