"""Trains a tiny Mistral with a window for a few steps, with rockgen's kernels in both passes, and then with SDPA.

It uses the GPU if there is one, and else the emulator.
"""

import torch
from transformers import AutoModelForCausalLM, MistralConfig

import rockgen.torch  # noqa: F401

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def train(implementation: str) -> torch.Tensor:
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config = MistralConfig(**sizes, num_attention_heads=2, num_key_value_heads=1, sliding_window=8)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=implementation).to(DEVICE).train()
    optimiser, tokens = torch.optim.AdamW(model.parameters(), 1e-2), torch.randint(64, (2, 24)).to(DEVICE)
    losses = []
    for _ in range(5):
        optimiser.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    print(f"{implementation:8}", *(f"{loss:.4f}" for loss in losses))
    return torch.tensor(losses)


torch.testing.assert_close(train("rockgen"), train("sdpa"), atol=1e-3, rtol=0)
print("the losses match")
