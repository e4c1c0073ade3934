"""attn_implementation="rockgen" against eager attention."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rockgen
from support.compiling import with_full
from support.models import LAYERS, WINDOW, assert_same_generation, assert_same_outputs, batch, build, transformers


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.seen.append((op.__name__.partition(".")[0], tuple(getattr(result, "shape", ()))))
        return result


def pair(name, device="cpu", **changes):
    return build(name, "rockgen", device, **changes), build(name, "eager", device, **changes)


@pytest.mark.parametrize(
    ("name", "padding"),
    [
        *[(name, "left") for name in ("mistral", "gemma2", "gpt_oss", "bert")],
        ("bert", "right"),
        *with_full(("mistral", "right"), ("gemma2", "right"), ("gpt_oss", "right")),
    ],
)
def test_padding_reaches_every_layer_as_bounds(name, padding, device, calls):
    (model, eager), inputs = pair(name, device), batch(padding, 19, device)
    assert_same_outputs(model, eager, inputs)
    assert len(calls) == LAYERS and all(call.bias is None for call in calls)
    bound = calls[0].first_valid_kv_index if padding == "left" else calls[0].last_valid_kv_index
    assert bound.tolist() == ([0, 3] if padding == "left" else [18, 15])
    assert calls[0].causal_look_back == (None if name == "bert" else WINDOW - 1)


@pytest.mark.parametrize("name", ["mistral", "gemma2", "gpt_oss", "bert"])
def test_torch_makes_no_scores_and_no_square_mask(name):
    model = build(name, "rockgen")
    with Watch() as watch:
        model(**batch("left", 19))
    assert [op for op, _ in watch.seen].count("attention") == LAYERS
    assert [op for op, shape in watch.seen if shape[-2:] == (19, 19) or "scaled_dot" in op] == []


@pytest.mark.parametrize(
    ("name", "cache"),
    [
        ("mistral", "dynamic"),
        ("gpt_oss", "dynamic"),
        *with_full(("gemma2", "dynamic"), ("mistral", "static"), ("gemma2", "static"), ("gpt_oss", "static")),
    ],
)
def test_generates_past_the_window(name, cache, device, calls):
    options = {"cache_implementation": cache, "disable_compile": True}
    assert_same_generation(*pair(name, device), batch("left", 5, device), 4, **options)
    assert len(calls) == 4 * LAYERS


def test_generates_with_a_compiled_static_cache(device, monkeypatch):
    """As generate() does on a GPU. Inductor's CUDA graphs let nobody keep their tensors, so `calls` is no use."""
    rows, attention = [], rockgen.attention
    monkeypatch.setattr(
        rockgen, "attention", lambda q, *rest, **options: rows.append(q.shape[2]) or attention(q, *rest, **options)
    )
    config = transformers.CompileConfig(backend="inductor" if device == "cuda" else "eager", fullgraph=True)
    config.mode, config._compile_all_devices = config.mode if device == "cuda" else None, True
    options = {"cache_implementation": "static", "compile_config": config}
    assert_same_generation(*pair("gemma2", device), batch("left", 5, device), 5, **options)
    assert rows.count(1) >= LAYERS


def test_a_step_reads_nothing_back_from_the_device():
    """A meta tensor has no elements to read."""
    model = build("mistral", "rockgen", "meta")
    cache = transformers.DynamicCache(config=model.config)
    for rows, seen in ((4, 4), (1, 5)):
        ids, mask = (torch.ones(2, size, dtype=torch.long, device="meta") for size in (rows, seen))
        assert model(ids, attention_mask=mask, past_key_values=cache).logits.shape == (2, rows, 64)


def test_padding_with_holes_is_exact(caplog, calls):
    assert_same_outputs(*pair("llama"), batch("holes", 19))
    assert "padding has holes" in caplog.text and calls[0].bias.shape == (2, 1, 1, 19)


def test_generates_after_right_padding():
    assert_same_generation(*pair("llama"), batch("right", 19), 2)


@pytest.mark.parametrize("name", ["gpt2", "modernbert", *with_full("qwen3", "phi")])
def test_other_architectures(name, calls):
    assert_same_outputs(*pair(name), batch("left", 19))
    assert len(calls) == LAYERS and all(call.bias is None for call in calls)


@pytest.mark.parametrize(
    ("name", "said"), [("deepseek_v32", "picks its keys with `indices`"), ("deepseek_v4", "the whole mask is built")]
)
def test_a_model_that_picks_or_adds_keys_gets_a_whole_mask(name, said, caplog, calls):
    assert_same_outputs(*pair(name), batch("left", 19))
    assert len(calls) == LAYERS and said in caplog.text


def test_an_unused_window_of_no_keys_builds_no_mask(caplog):
    assert_same_outputs(*pair("qwen2_moe"), batch("left", 19))
    assert "whole mask" not in caplog.text


def test_bounds_move_to_another_device_as_bounds():
    config, padding = build("mistral", "rockgen").config, batch("left", 9)["attention_mask"]
    mask = transformers.masking_utils.create_sliding_window_causal_mask(config, torch.zeros(2, 9, 8), padding, None)
    moved = mask.to("meta", non_blocking=False)
    assert type(moved) is type(mask) and moved.first.is_meta and moved.kept.is_meta and moved.look_back == WINDOW - 1
    assert torch.equal(mask.to(mask.device).visible(), mask.visible()) and mask.to(torch.half).dtype == torch.half


def test_an_encoder_with_no_mask(calls):
    pixels = torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(*(model(pixels)[0] for model in pair("vit")), atol=1e-4, rtol=1e-4)
    assert len(calls) == LAYERS


@pytest.mark.parametrize("name", ["t5", *with_full("bart")])
def test_cross_attention_and_position_bias(name, calls):
    assert_same_generation(*pair(name), batch("right", 19), 3)
    assert len(calls) == 1 + 3 * 2


def test_a_loaded_model_switches_to_rockgen_and_back(calls):
    model, inputs = build("t5", "eager"), batch("right", 19)
    for implementation in ("rockgen", "eager"):
        model.set_attn_implementation(implementation)
        model(**inputs, decoder_input_ids=inputs["input_ids"][:, :1])
        assert len(calls) == 3


def test_a_mask_for_one_key_broadcasts():
    """generate() makes such a mask for the cross-attention of a chunked prefill."""
    forward, (q, k) = transformers.AttentionInterface()["rockgen"], (torch.randn(1, 2, n, 16) for n in (1, 19))
    mask = transformers.AttentionMaskInterface()["rockgen"](1, 1, 1, attention_mask=torch.ones(1, 1))
    found, _ = forward(torch.nn.Identity(), q, k, k, mask)
    torch.testing.assert_close(found.transpose(1, 2), (q @ k.mT / 4).softmax(-1) @ k)


def packed():
    positions = torch.tensor([[0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2], [0, 1, 0, 1, 2, 0, 1, 2, 3, 4, 5]])
    return {"input_ids": batch("none", 11)["input_ids"], "position_ids": positions, "use_cache": False}


@pytest.mark.parametrize(
    ("name", "is_compiled"), [("mistral", False), ("llama4_text", True), *with_full(("llama", True), ("mistral", True))]
)
def test_packed_sequences_reach_the_kernel_as_bounds(name, is_compiled, calls):
    model, eager = pair(name)
    model = torch.compile(model, backend="eager", fullgraph=True) if is_compiled else model
    torch.testing.assert_close(model(**packed())[0], eager(**packed())[0], atol=1e-4, rtol=1e-4)
    assert len(calls) == LAYERS and all(call.bias is None for call in calls)
    assert calls[-1].key_ranges[1, 3].tolist() == [2, 4]


def test_chunks_reach_the_kernel_as_bounds(calls):
    model, eager = pair("llama4_text")
    with Watch() as watch:
        model(**batch("left", 19))
    assert [op for op, shape in watch.seen if shape[-2:] == (19, 19)] == []
    assert calls[0].bias is None and calls[0].key_ranges[:, 9].tolist() == [[8, 11], [7, 10]]
    assert_same_generation(model, eager, batch("left", 7), 3)


def test_sequences_that_are_not_runs_get_the_whole_mask(caplog):
    ids, masks = torch.tensor([[0, 1, 0, 1]]), transformers.masking_utils
    config = build("bert", "rockgen").config
    function = masks.packed_sequence_mask_function(ids)
    mask = masks.create_bidirectional_mask(config, torch.zeros(1, 4, 8), None, and_mask_function=function)
    assert torch.equal(mask[0, 0] == 0, ids == ids.T) and "the whole mask is built" in caplog.text


def test_a_model_that_computes_with_its_mask_gets_a_real_one(caplog):
    mask = transformers.masking_utils.create_causal_mask(
        build("llama", "rockgen").config, torch.zeros(1, 3, 8), None, None
    )
    assert torch.equal((torch.zeros(()) + mask)[0, 0] == 0, torch.ones(3, 3, dtype=torch.bool).tril())
    assert "computes with its attention mask" in caplog.text


@pytest.mark.parametrize("name", ["bloom", "falcon", "gptj", "deberta-v2", "longformer"])
def test_a_model_that_bypasses_the_interface_says_what_to_do(name, caplog):
    model, eager = pair(name)
    assert_same_outputs(model, eager, batch("right", 9))
    assert caplog.text.count('torch.compile(model, backend="rockgen")') == 1
    assert model.config._attn_implementation == ("sdpa" if name == "falcon" else "eager")


def test_only_the_layers_that_bypass_the_interface_stay_with_torch(caplog, calls):
    vision = {"hidden_size": 16, "output_channels": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "mlp_dim": 8}
    vision |= {"image_size": 8, "patch_size": 4, "window_size": 2, "global_attn_indexes": [0], "num_pos_feats": 16}
    prompts = {"hidden_size": 32, "image_size": 8, "patch_size": 4}
    decoder = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "mlp_dim": 8}
    found = []
    for implementation in ("rockgen", "eager"):
        torch.manual_seed(0)
        config = transformers.SamConfig(
            vision_config=vision, prompt_encoder_config=prompts, mask_decoder_config=decoder
        )
        model = transformers.AutoModel.from_config(config, attn_implementation=implementation).eval()
        found.append(model(torch.randn(1, 3, 8, 8), input_points=torch.ones(1, 1, 1, 2)).iou_scores)
    torch.testing.assert_close(*found)
    assert caplog.text.count("SamVisionSdpaAttention stays with PyTorch") == 1 and len(calls) == 4


@pytest.mark.parametrize("name", ["llama", "bert", "t5", "vit"])
def test_a_model_that_uses_the_interface_loads_without_a_warning(name, caplog):
    assert build(name, "rockgen").config._attn_implementation == "rockgen" and "stays with" not in caplog.text


@pytest.mark.parametrize("name", ["llama", "bert", "t5"])
def test_output_attentions_in_the_config_gives_weights(name):
    inputs, field = batch("right", 9), "encoder_attentions" if name == "t5" else "attentions"
    inputs |= {"decoder_input_ids": inputs["input_ids"]} if name == "t5" else {}
    found, wanted = (model(**inputs)[field] for model in pair(name, output_attentions=True))
    torch.testing.assert_close(found, wanted)
    assert len(found) > 0


def test_a_forward_mode_derivative_is_eagers(caplog):
    x = torch.randn(2, 5, 32)
    found = (
        torch.func.jvp(lambda x, m=model: m(inputs_embeds=x).logits, (x,), (x.flip(1),)) for model in pair("llama")
    )
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
    assert "forward-mode" in caplog.text


def test_attention_weights_come_from_torch(caplog, calls):
    found, wanted = (model(**batch("none", 9), output_attentions=True).attentions for model in pair("gpt_oss"))
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-4)
    assert len(found) == LAYERS and not calls and caplog.text.count("output_attentions") == 1


def test_keys_that_only_a_special_kernel_picks_are_refused():
    forward, q = transformers.AttentionInterface()["rockgen"], torch.randn(1, 1, 2, 16)
    with pytest.raises(rockgen.RockgenError, match="picks its keys with `block_indices`"):
        forward(torch.nn.Identity(), q, q, q, None, block_indices=torch.zeros(1, 2, 1))
