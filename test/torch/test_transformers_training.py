"""Models that train with attn_implementation="rockgen"."""

import runpy
from pathlib import Path

import pytest
import torch

from rockgen import calls as launches
from support.compiling import with_full
from support.models import LAYERS, batch, build

pytestmark = pytest.mark.usefixtures("backward_calls")


def losses(model, inputs, steps):
    optimiser, found = torch.optim.Adam(model.train().parameters(), 3e-3), []
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    for _ in range(steps):
        optimiser.zero_grad()
        (loss := model(**inputs, labels=labels).loss).backward()
        optimiser.step()
        found.append(loss.item())
    return torch.tensor(found)


@pytest.mark.parametrize(("name", "peer"), [("mistral", "sdpa"), ("gpt_oss", "eager")])
def test_the_loss_follows_pytorchs_for_20_steps(name, peer, device, calls, backward_calls):
    sizes, inputs = (
        {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1},
        batch("right", 12, device),
    )
    found, wanted = (losses(build(name, own, device, **sizes), inputs, 20) for own in ("rockgen", peer))
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=0)
    assert found[-1] < found[0] / 2 and len(calls) == len(backward_calls) == 20
    assert backward_calls[0].causal_look_back == 5
    assert backward_calls[0].gradients_of == (("sinks",) if name == "gpt_oss" else ())


def gradients(model, inputs):
    loss = model(**inputs).logits[inputs.get("attention_mask", inputs["input_ids"]) > 0].square().mean()
    return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


def packed(device):
    places = torch.tensor([[*range(5), *range(7)]], device=device)
    return {"input_ids": batch("none", 12, device)["input_ids"][:1], "position_ids": places, "use_cache": False}


INPUTS = {
    "llama": packed,
    "gemma2": lambda device: batch("left", 19, device),
    "t5": lambda device: batch("right", 9, device) | {"decoder_input_ids": batch("none", 9, device)["input_ids"]},
}


@pytest.mark.parametrize("name", with_full(*INPUTS))
def test_the_gradients_are_eagers(name, device, backward_calls):
    found, wanted = (gradients(build(name, own, device), INPUTS[name](device)) for own in ("rockgen", "eager"))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-3)
    assert len(backward_calls) == (3 if name == "t5" else LAYERS)


@pytest.mark.parametrize(("name", "implementation"), with_full(("gpt_oss", "eager"), ("mistral", "sdpa")))
def test_a_compiled_model_has_eagers_gradients(name, implementation, device, backward_calls):
    model, inputs = build(name, implementation, device), batch("right", 9, device) | {"use_cache": False}
    found = gradients(torch.compile(model, backend="rockgen"), inputs)
    torch.testing.assert_close(found, gradients(model, inputs), atol=1e-4, rtol=1e-3)
    assert len(backward_calls) == LAYERS


@pytest.mark.full
def test_dropout_is_the_same_under_checkpointing(device, backward_calls):
    found = []
    for is_checkpointed in (False, True):
        model = build("llama", "rockgen", device, attention_dropout=0.25).train()
        if is_checkpointed:
            model.gradient_checkpointing_enable()
        found.append(gradients(model, batch("none", 9, device) | {"use_cache": False}))
    torch.testing.assert_close(*found)
    assert [call.dropout_p for call in backward_calls] == [0.25] * 2 * LAYERS


def saved_bytes(model, inputs):
    sizes = {}

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor), launches.recording(None):
        loss = model.train()(**inputs).logits.square().mean()
    assert loss.requires_grad
    return sum(sizes.values())


@pytest.mark.parametrize(("name", "padding"), [("llama", "none"), ("mistral", "right"), ("gemma2", "left")])
def test_a_step_saves_no_more_than_plain_sdpa_does(name, padding):
    """Beside Q, K, V, O and the LSE, we save only the bounds."""
    found = saved_bytes(build(name, "rockgen", attention_dropout=0.1), batch(padding, 600))
    assert found <= saved_bytes(build(name, "sdpa", sliding_window=600), batch("none", 600)) + 64


def test_a_wide_head_trains_with_pytorch(caplog, calls):
    found, wanted = (gradients(build("gemma2", own, head_dim=272), batch("right", 9)) for own in ("rockgen", "eager"))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-3)
    assert "head dims to 256" in caplog.text and not calls


@pytest.mark.full
def test_the_example(capsys, backward_calls):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train.py"))
    assert "the losses match" in capsys.readouterr().out and len(backward_calls) == 5
