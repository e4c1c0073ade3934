"""ONNX's own tests of Attention and RotaryEmbedding, and the other attentions against ONNX Runtime."""

import numpy as np
import onnx.reference
import pytest

import rockgen
from support.onnx_models import agreeing, arrays_of, assert_same, model, node, node_tests, normal, run

IN_CI = (
    "attention_3d_gqa_with_past_and_present",
    "attention_4d_with_qk_matmul_softmax",
    "attention_4d_causal_nonpad_batch_prefill_expanded",
    "rotary_embedding_with_interleaved_rotary_dim",
)
F32 = np.float32


def check_node_test(case, folder):
    (inputs, expected), path = arrays_of(case), folder / "model.onnx"
    onnx.save(case.model, path)
    program = rockgen.compile(path, arch="gfx942")
    assert program.report["host_ops"] == []
    assert len(program.report["attentions"]) == ("attention" in case.name)
    results = run(program, dict(zip((item.name for item in case.model.graph.input), inputs, strict=True)))
    assert_same(results, expected, {"float16": 2e-3, "bfloat16": 2e-2}.get(expected[0].dtype.name, 1e-5))
    for result, wanted in zip(results, expected, strict=True):
        if wanted.dtype == F32 and "expanded" not in case.name:
            np.testing.assert_allclose(result, wanted, case.rtol, case.atol)


@pytest.mark.parametrize("name", IN_CI)
def test_node_test(name, tmp_path):
    check_node_test(node_tests("attention" if "attention" in name else "rotaryembedding")[name], tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("module", ["attention", "rotaryembedding", "tensorscatter"])
def test_all_node_tests(module, tmp_path, subtests):
    for name, case in node_tests(module).items():
        if name != "attention_local_window_gqa_rank4_mask_expanded":  # Its softmax is in f64, and so on the host.
            with subtests.test(name):
                check_node_test(case, tmp_path)


def test_a_dynamic_past_is_a_causal_offset_and_may_be_empty():
    inputs = {name: (F32, ["batch", heads, "rows", 8]) for name, heads in {"q": 4, "k": 2, "v": 2}.items()}
    inputs |= dict.fromkeys(["past_k", "past_v"], (F32, ["batch", 2, "past", 8]))
    source = model([node("Attention", "q k v _ past_k past_v", "y new_k new_v", is_causal=1)], inputs, "y new_k new_v")
    calls = [
        {
            name: normal(2, shape[1], past if "past" in name else rows, 8, seed=seed)
            for seed, (name, (_, shape)) in enumerate(inputs.items())
        }
        for rows, past in ((5, 0), (2, 5))
    ]
    (attention,) = agreeing(source, *calls).report["attentions"]
    assert (attention["causal"], attention["prefixOffset"], attention["unfolded"]) == (True, True, [])


@pytest.mark.parametrize(("rows", "window"), [(1, "slidingWindowLookBack"), (3, "causalLookBack")])
def test_lengths_fold_to_p_and_a_window_to_its_look_back(rows, window):
    inputs = {"q": normal(2, 2, rows, 8), "k": normal(2, 2, 9, 8), "v": normal(2, 2, 9, 8), "n": np.array([9, 4])}
    source = model([node("Attention", "q k v _ _ _ n", is_causal=1, left_window_size=3)], inputs, opset=25)
    program = rockgen.compile(source, arch="gfx942")
    (attention,) = program.report["attentions"]
    assert (attention["lastValidKVIndex"], attention[window], attention["unfolded"]) == (True, 3, [])
    assert_same(run(program, inputs), onnx.reference.ReferenceEvaluator(source).run(None, inputs))


def test_a_row_that_a_float_mask_empties_is_zero_whatever_its_query_holds():
    inputs = {name: normal(1, 2, 3, 8, seed=seed) for seed, name in enumerate("qkv")} | {"mask": normal(3, 3)}
    inputs["q"][:, :, 1], inputs["mask"][1], inputs["mask"][2, 0] = np.nan, -np.inf, -np.inf
    source = model([node("Attention", "q k v mask")], inputs)
    (result,) = run(rockgen.compile(source, arch="gfx942"), inputs)
    assert not result[:, :, 1].any()
    assert_same([result], onnx.reference.ReferenceEvaluator(source).run(None, inputs))


QKV = {"q": normal(2, 3, 16), "k": normal(2, 5, 16), "v": normal(2, 5, 24)}
SELF = {name: normal(2, 3, 16, seed=seed) for seed, name in enumerate("qkv")}
PASTS = {"past_k": normal(2, 2, 4, 8), "past_v": normal(2, 2, 4, 8, seed=1)}
CACHED = {"q": QKV["q"], "k": PASTS["past_k"], "v": PASTS["past_v"]}
MASK = np.array([[1, 1, 0, 1, 0], [0, 0, 0, 1, 1]], np.int32)
ENCODER = {"x": normal(2, 5, 8), "w": normal(8, 48) / 3, "b": normal(48)}
CONTRIB_CASES = {
    "lengths": ("MultiHeadAttention", "q k v b m", {**QKV, "b": normal(56), "m": np.array([2, 5], np.int32)}, {}),
    "mask": ("MultiHeadAttention", "q k v _ m b", {**QKV, "m": MASK, "b": normal(1, 2, 3, 5)}, {"scale": 0.2}),
    "mild mask": ("MultiHeadAttention", "q k v _ m", {**QKV, "m": MASK}, {"mask_filter_value": -2.0}),
    "past": ("MultiHeadAttention", "q k v _ _ _ past_k past_v", SELF | PASTS, {"unidirectional": 1}),
    "cross": ("MultiHeadAttention", "q k v b", {**CACHED, "b": normal(48)}, {}),
    "projected": ("Attention", "x w b m", {**ENCODER, "m": MASK}, {}),
    "left padding": ("Attention", "x w b m", {**ENCODER, "m": np.array([5, 4, 2, 0], np.int32)}, {}),
}


@pytest.mark.parametrize(
    "name", ["lengths", *(pytest.param(name, marks=pytest.mark.full) for name in [*CONTRIB_CASES][1:])]
)
def test_contrib_attention(name):
    op, names, inputs, attributes = CONTRIB_CASES[name]
    outputs = "y new_k new_v" if "past_k" in inputs else "y"
    source = model([node(f"ms.{op}", names, outputs, num_heads=2, **attributes)], inputs, outputs)
    (attention,) = agreeing(source, inputs).report["attentions"]
    assert (attention["lastValidKVIndex"], attention["causal"]) == (name == "lengths", name == "past")
