"""GroupQueryAttention against ONNX Runtime, step by step."""

import numpy as np
import pytest

import rockgen
from support.onnx_models import agreeing, assert_same, declared, model, node, normal, run, session

HEADS, KV_HEADS, DIM, ROOM = 4, 2, 16, 24
ANGLES = np.arange(64)[:, None] * 0.7 ** np.arange(DIM // 2)
ROTARY = {"cos": np.cos(ANGLES), "sin": np.sin(ANGLES)}


def step_model(batch="batch", rows="rows", past="room", present="room", more="", stored=None, extra=(), **attributes):
    dtype, packed = attributes.pop("dtype", np.float32), attributes.pop("packed", False)
    cache = attributes.pop("cache", dtype)
    widths = {"q": HEADS + 2 * KV_HEADS} if packed else {"q": HEADS, "k": KV_HEADS, "v": KV_HEADS}
    inputs = {name: (dtype, [batch, rows, heads * DIM]) for name, heads in widths.items()}
    inputs |= dict.fromkeys(["past_k", "past_v"], (cache, [batch, KV_HEADS, past, DIM]))
    inputs |= {"last": (np.int32, [batch]), "total": (np.int32, []), **dict(extra)}
    outputs = {"y": None, **dict.fromkeys(["new_k", "new_v"], (cache, [batch, KV_HEADS, present, DIM]))}
    names = f"q {'_ _' if packed else 'k v'} past_k past_v last total {more}"
    op = node("ms.GroupQueryAttention", names, "y new_k new_v", num_heads=HEADS, kv_num_heads=KV_HEADS, **attributes)
    return model([op], inputs, outputs, {name: array.astype(dtype) for name, array in (stored or {}).items()})


def feeds_of(source, rows, lengths, caches, seed=0):
    """`lengths` are those after the step."""
    feeds = {"past_k": caches[0], "past_v": caches[1], "last": np.array(lengths, np.int32) - 1}
    for number, item in enumerate(item for item in source.graph.input if item.name in ("q", "k", "v")):
        tensor = item.type.tensor_type
        dtype = np.float16 if tensor.elem_type == 10 else np.float32
        feeds[item.name] = normal(
            len(lengths), rows, tensor.shape.dim[2].dim_value, dtype=dtype, seed=3 * seed + number
        )
    return feeds | {"total": np.array(max(lengths), np.int32)}


def generate(source, program, prompts, steps, room, dtype=np.float32, tolerance=2e-5, in_place=False):
    """Each side keeps its own cache. Rows past a sequence's end are unspecified."""
    oracle, shape = session(source), (len(prompts), KV_HEADS, room, DIM)
    ours, theirs = ([np.zeros(shape, dtype) for _ in range(2)] for _ in range(2))
    lengths = np.zeros(len(prompts), int)
    for seed, counts in enumerate([prompts, *([count] * len(prompts) for count in steps)]):
        lengths += counts
        feeds = feeds_of(source, max(counts), lengths, ours, seed)
        wanted, *theirs = oracle.run(None, feeds_of(source, max(counts), lengths, theirs, seed))
        if in_place:
            result = program(*(feeds[item.name] for item in program.arguments), out=[np.empty_like(wanted), *ours])[0]
        else:
            result, *ours = run(program, feeds)
        assert ours[0].shape == theirs[0].shape
        for entry, (count, length) in enumerate(zip(counts, lengths, strict=True)):
            found, expected = (
                [output[entry, :count], *(cache[entry, :, :length] for cache in caches)]
                for output, caches in ((result, ours), (wanted, theirs))
            )
            assert_same(found, expected, tolerance)


def folded(program):
    (attention,) = program.report["attentions"]
    assert (attention["unfolded"], program.report["host_ops"]) == ([], [])
    return attention


@pytest.mark.parametrize(
    "arch", ["gfx942", *(pytest.param(own, marks=pytest.mark.full) for own in ("gfx1201", "sm_90a"))]
)
def test_one_program_serves_a_padded_prompt_and_many_steps_in_place(arch, full):
    options = {"do_rotary": 1, "local_window_size": 5, "softcap": 3.0, "packed": True}
    source = step_model(more="cos sin _ _ sink", stored={**ROTARY, "sink": normal(HEADS)}, **options)
    program = rockgen.compile(source, arch=arch)
    attention = folded(program)
    assert all(attention[name] for name in ("lastValidKVIndex", "causal", "prefixOffset", "softcap", "sinks"))
    assert (attention["causalLookBack"], attention["numHeadsKV"]) == (4, KV_HEADS)
    if program.plan.can_emulate:
        generate(source, program, [7, 3], [1] * (17 if full else 6), ROOM, in_place=True)
        generate(source, program, [2], [6, 1], 11, in_place=True)


def test_a_growing_cache_starts_empty():
    source = step_model(
        past="past", present="present", more="cos sin", stored=ROTARY, do_rotary=1, rotary_interleaved=1
    )
    program = rockgen.compile(source, arch="gfx942")
    assert folded(program)["lastValidKVIndex"]
    generate(source, program, [5, 2], [1, 1], 0)


def test_a_decode_folds_p_and_l_and_gives_nan_past_the_caches_end():
    source = step_model(2, 1, ROOM, ROOM, local_window_size=6, dtype=np.float16)
    caches = [normal(2, KV_HEADS, ROOM, DIM, dtype=np.float16, seed=seed) for seed in (1, 2)]
    program = rockgen.compile(source, arch="gfx942")
    assert (folded(program)["lastValidKVIndex"], folded(program)["slidingWindowLookBack"]) == (True, 5)
    feeds = feeds_of(source, 1, [ROOM, 4], caches)
    assert_same(run(program, feeds)[:1], session(source).run(["y"], feeds), 3e-3)
    result = run(program, feeds_of(source, 1, [ROOM + 1, 4], caches))[0]
    assert np.isnan(result[0]).all() and np.isfinite(result[1]).all()


VARIANTS = {
    "a window of one": {"local_window_size": 1, "scale": 0.5},
    "smooth": {"smooth_softmax": 1},
    "bidirectional": {"causal": 0},
    "positions": {"do_rotary": 1, "more": "cos sin at", "stored": ROTARY, "extra": {"at": np.array([[9, 4, 30]])}},
    "bias": {"more": "_ _ _ bias", "extra": {"bias": normal(1, HEADS, 3, 8)}},
    "a padded chunk": {"more": "_ _ _ _ _ _ _ _ _ valid", "extra": {"valid": np.array([2], np.int32)}},
    **{
        f"an int8 cache {mode}": {
            "more": "_ _ _ _ _ scale scale",
            "stored": {"scale": scale},
            "cache": np.int8,
            **{"k_quant_type": mode, "v_quant_type": mode, "kv_cache_bit_width": 8},
        }
        for mode, scale in {
            "PER_TENSOR": np.array([0.03]),
            "PER_CHANNEL": 0.03 + normal(1, 2, 1, DIM) ** 2 / 99,
        }.items()
    },
}


@pytest.mark.full
@pytest.mark.parametrize("stage", [1, 2])
def test_a_prompts_positions_and_scores(stage):
    extra = {"at": np.array([[9, 4, 30], [1, 7, 2]])}
    source = step_model(2, 3, 3, 3, "cos sin at", ROTARY, extra, do_rotary=1, softcap=2.0, qk_output=stage)
    source.graph.node[0].output.append("scores")
    source.graph.output.add(name="scores")
    agreeing(source, feeds_of(source, 3, [3, 3], [normal(2, KV_HEADS, 3, DIM)] * 2) | extra)


@pytest.mark.full
def test_a_total_from_the_masks_shape_serves_a_growing_cache_and_a_shared_one():
    source = step_model(1, past="past", present="total")
    del source.graph.input[-1]
    source.graph.input.append(declared("mask", (np.int64, [1, "total"])))
    sizing = [node("Shape", "mask", "length", start=1), node("Cast", "length", "total", to=6)]
    source.graph.node.extend(sizing)

    def feeds(rows, total, past):
        is_past = np.arange(past)[:, None] < total - rows
        given = feeds_of(
            source, rows, [total], [normal(1, KV_HEADS, past, DIM, seed=seed) * is_past for seed in (1, 2)]
        )
        del given["total"]
        return given | {"mask": np.ones((1, total), int)}

    assert not agreeing(source, feeds(5, 5, 0), feeds(1, 6, 5), feeds(1, 6, 20)).plan.in_place
    assert len(agreeing(source, feeds(1, 6, 20), dims={"past": 20, "total": (1, 20)}).plan.in_place) == 2


@pytest.mark.full
@pytest.mark.parametrize("name", VARIANTS)
def test_variant(name):
    variant = VARIANTS[name]
    source = step_model(1, 3, ROOM, ROOM, **variant)
    caches = [normal(1, KV_HEADS, ROOM, DIM, seed=seed) for seed in (1, 2)]
    caches = [(20 * cache).astype(np.int8) for cache in caches] if "cache" in variant else caches
    feeds = feeds_of(source, 3, [8], caches) | variant.get("extra", {})
    program, rows = rockgen.compile(source, arch="gfx942"), int(feeds.get("valid", [3])[0])
    assert program.report["host_ops"] == [] and len(program.report["attentions"]) == 1
    found, expected = (
        [output[:, :rows], keys[:, :, :8], values[:, :, :8]]
        for output, keys, values in (run(program, feeds), session(source).run(None, feeds))
    )
    assert_same(found, expected, 1e-4)
