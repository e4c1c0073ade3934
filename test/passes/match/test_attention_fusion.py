"""Which work around an attention its kernels take, and which gets a kernel of its own."""

import numpy as np
import pytest

import rockgen
from rockgen import dialect, driver
from rockgen.dialect.fused_maps import fused_maps
from rockgen.dialect.operations import find_ops
from rockgen.driver.report import describe_attention
from support import fused_attentions as graphs
from support.fused_attentions import FUSED, Layer
from support.matching import check_values
from support.tosa_text import Dynamic, Inputs


def planned(graph, arch="gfx942", perf_config=None, **sizes):
    """The report of each attention, and how many maps are kernels of their own."""
    results = graph(layer := Layer(**sizes))
    text = driver.emit(layer.f.text(*results), "gridwise", arch=arch, perf_config=perf_config)
    with dialect.create_context() as context:
        module = dialect.parse(text, context)
        ops = find_ops(module.operation, "rock.gridwise_attention")
        apart = len(find_ops(module.operation, "rock.map")) - sum(len(fused_maps(op)) for op in ops)
        return list(map(describe_attention, ops)), apart


@pytest.mark.parametrize("graph", FUSED)
def test_a_decode_takes_all_of_it(graph):
    (attention,), apart = planned(graph, "sm_90a")
    assert (attention["fused"], apart) == (FUSED[graph], 0)
    assert attention["numHeadsKV"] == (1 if graph is graphs.perceptron else 2)


@pytest.mark.parametrize(
    ("graph", "wanted"),
    [
        (graphs.int8_per_key, {"typeK": "i8", "typeV": "i8", "keyScale": True, "valueScale": True}),
        (graphs.int8_in_groups, {"typeK": "i8", "keyScale": True, "valueScale": True}),
        (graphs.fp8_per_head, {"typeK": "f8E4M3FN", "typeV": "f8E4M3FN", "valueScale": True}),
        (graphs.paged_int8, {"typeK": "i8", "pageSize": 8, "keyScale": True, "valueScale": True}),
        (graphs.causal_sigmoid, {"causal": True}),
    ],
)
def test_it_reaches_the_kernels_own_features(graph, wanted):
    (attention,), _ = planned(graph, rows=4)
    assert {name: attention[name] for name in wanted} == wanted


@pytest.mark.parametrize(
    ("graph", "arch", "perf_config", "sizes", "fused"),
    [
        (graphs.biases, "gfx942", None, {"rows": 4096}, ["queries"]),
        (graphs.biases, "sm_90a", None, {"rows": 64}, ["queries"]),
        (graphs.past_and_new, "sm_90a", None, {"rows": 64}, []),
        (graphs.int8_in_groups, "sm_90a", None, {"rows": 64}, []),
        (graphs.biases, "sm_90a", "directToLds=1,stages=2", {}, ["queries"]),
        (graphs.biases, "gfx942", "blockD=32", {}, ["keys", "values"]),
    ],
)
def test_work_that_would_be_repeated_or_cost_the_pipeline_is_apart(graph, arch, perf_config, sizes, fused):
    (attention,), apart = planned(graph, arch, perf_config, **sizes)
    assert attention["fused"] == fused and apart == (3 if graph is graphs.biases else 2) - len(fused)
    assert attention["tiling"].get("warpgroups", False) == (arch == "sm_90a" and not perf_config)


def test_a_concatenation_keeps_the_copies_that_bypass_the_registers():
    (attention,), _ = planned(graphs.past_and_new, "sm_90a")
    assert attention["tiling"]["directToLds"]


def test_work_on_the_new_keys_of_a_long_cache_is_not_done_for_all():
    (attention,), apart = planned(graphs.past_and_rotated_new, "sm_90a", keys=32768)
    assert attention["fused"] == ["keys"] and attention["tiling"]["directToLds"] and apart == 1


def test_fused_work_has_rows_of_its_own_in_the_tuning_database():
    variants = [
        planned(graph)[0][0]["tuningVariant"] for graph in (graphs.gated, graphs.two_products, lambda n: [n.attend()])
    ]
    assert variants == ["auto-split+extras", "auto-split+extras", "auto-split"]


def test_a_chip_that_computes_its_rows_again_finds_the_gate_that_it_fetched():
    results = graphs.gated(n := Layer(keys=16))
    program = rockgen.compile(n.f.text(*results), arch="sm_80")
    assert len(program.kernels) == 1 and program.plan.report["attentions"][0]["fused"] == ["output"]


def test_a_batch_may_be_empty():
    f = Dynamic()
    q, k = (f.data(f.length("batch"), length, 8) for length in (1, 300))
    text = f.text((q @ k.mT).softmax() @ k + 1).replace("rock.range = [1,", "rock.range = [0,")
    program = rockgen.compile(text, arch="gfx942")
    for batch in (0, 2):
        found = program(*(np.ones((batch, length, 8), np.float32) for length in (1, 300)))
        np.testing.assert_allclose(found, np.full((batch, 1, 8), 2), rtol=1e-5)


def output_used_twice(n):
    output = n.attend()
    return [output * 2, output]


def rotated_output(n):
    return [n.rope(n.attend())]


def returned_cache(n):
    k = n.cache() * n.cache()
    return [n.attend(k=k), k]


def gate_from_the_lse(n):
    scores = n.scores()
    return [n.weigh(scores) * (scores.logsumexp().reduce("max", 1)).cast(n.dtype)]


def merged_attentions(n):
    q = n.rows_like()
    first, second = n.scores(q), n.scores(q)
    share = (first.logsumexp() - second.logsumexp()).map("sigmoid").cast(n.dtype)
    return [n.weigh(first) * share + n.weigh(second) * (1 - share)]


def later_gate(n):
    return [n.attend() * n.rows_like().reduce("max")]


def stacked(n):
    return [n.attend(n.rope(n.attend() * 3)) + 1]


@pytest.mark.parametrize(
    ("graph", "fused"),
    [
        (output_used_twice, [[]]),
        (rotated_output, [[]]),
        (returned_cache, [[]]),
        (gate_from_the_lse, [[]]),
        (merged_attentions, [[], ["output"]]),
        (later_gate, [["output"]]),
        (stacked, [["output"], ["queries", "output"]]),
    ],
)
def test_what_has_other_users_or_comes_later(graph, fused, full):
    sizes = {"batch": 1, "rows": 2, "keys": 16, "dim": 16}
    assert [attention["fused"] for attention in planned(graph, **sizes)[0]] == fused
    if full or graph is merged_attentions:
        results = graph(layer := Layer(**sizes))
        check_values(layer.f.text(*results), layer.f.inputs)


def test_roundings_to_narrow_types_are_kept():
    n = Layer(batch=1, heads=1, kv_heads=1, keys=16, dim=16, dtype="f32")
    q, k, v = n.rows_like(), n.cache(), n.cache()
    text = n.f.text((n.attend(q, k, v.cast("f8E4M3FN").cast("f32")) * 3).cast("bf16").cast("f32"))
    q, k, v = (np.float64(array).reshape(-1, 16) for array in n.f.inputs)
    weights = np.exp(q @ k.T / 2)
    wanted = 3 * weights / weights.sum() @ np.float64(v.astype("float8_e4m3fn"))
    program = rockgen.compile(text, arch="gfx942")
    assert len(program.kernels) == 1
    np.testing.assert_array_equal(program(*n.f.inputs)[0, 0], np.float32(wanted.astype("bfloat16")))


def shared_first_product(n):
    hidden = n.data(4, 64) @ n.data(64, 32)
    return [hidden.map("tanh") @ n.data(32, 64), hidden]


def normalised_between(n):
    hidden = n.data(4, 64) @ n.data(64, 32)
    return [(hidden - hidden.reduce("sum")) @ n.data(32, 64)]


def halves_of_one_product(n):
    hidden = n.data(4, 64) @ n.data(64, 64)
    return [(hidden.slice(1, 0, 32).map("sigmoid") * hidden.slice(1, 32, 32)) @ n.data(32, 64)]


def repeated_first_product(n):
    return [(n.data(1, 4, 64) @ n.data(1, 64, 32)).tile(8, 1, 1) @ n.data(8, 32, 64)]


def wide_perceptron(n):
    return [(n.data(4, 1024) @ n.data(1024, 64)).map("tanh") @ n.data(64, 1024)]


@pytest.mark.parametrize(
    "graph", [shared_first_product, normalised_between, halves_of_one_product, repeated_first_product, wide_perceptron]
)
def test_products_that_one_kernel_would_not_spare_stay_apart(graph):
    assert not planned(graph)[0]


@pytest.mark.parametrize(
    ("rows", "width", "hidden", "is_joined"),
    [
        (128, 384, 1536, False),
        (16384, 384, 1536, False),
        (None, 384, 1536, False),
        (2048, 256, 1024, False),
        (16384, 256, 1024, True),
        (1, 384, 1536, True),
        (200, 64, 256, True),
        (1024, 64, 4096, True),
    ],
)
def test_a_perceptron_is_one_kernel_only_where_that_keeps_the_chip_busy(rows, width, hidden, is_joined):
    f = Dynamic()
    x, up, down = (f.data(*shape) for shape in ((rows or f.length("rows"), width), (width, hidden), (hidden, width)))
    text = driver.emit(f.text((x @ up).map("tanh") @ down), "rock", arch="sm_90a")
    assert ("rock.attention" in text, "rock.gemm" in text) == (is_joined, not is_joined)


def test_a_mask_that_skips_tiles_pays_for_one_kernel():
    sizes = {"batch": 1, "heads": 1, "kv_heads": 1, "rows": 1024, "keys": 1024, "dim": 128}
    assert planned(graphs.causal_sigmoid, **sizes)[0] and not planned(graphs.two_products, **sizes)[0]


def test_work_in_f64_between_two_products_keeps_its_digits():
    f = Inputs()
    hidden = (f.data(5, 3) @ f.data(3, 8)).cast("f64") + 1e9 - f.argument([1e9], "f64")
    text = f.text(hidden.cast("f32") @ f.data(8, 4), (f.data(5, 3) @ f.data(3, 8)).cast("f64"))
    check_values(text, f.inputs, "float32")


def test_the_report_lists_each_kernels_work_once():
    n = Layer(keys=8, dim=8)
    report = rockgen.compile(n.f.text(*graphs.gated(n), *graphs.perceptron(n)), arch="gfx942").report
    assert [len(report[name]) for name in ("attentions", "gemm_pairs", "gemms", "fused")] == [1, 1, 0, 0]
    assert report["attentions"][0]["fused"] == report["gemm_pairs"][0]["fused"] == ["output"]


def weights_on_the_right(n):
    return [n.data(24, 40) @ (n.data(40, 16) @ n.data(16, 5)).map("abs")]


def gated_perceptron(n):
    x = n.data(3, 16)
    return [((x @ n.data(16, 40)).map("sigmoid") * (x @ n.data(16, 40))) @ n.data(40, 16)]


def weights_past_f16(n):
    wide = [n.data(*shape).cast("f32") for shape in ((3, 16), (16, 40), (40, 16))]
    return [((wide[0] @ wide[1] * 1e6) @ wide[2] * 1e-6).cast("f16")]


def four_products(n):
    x = n.data(3, 16)
    for _ in range(4):
        x = (x @ n.data(16, 16)).map("tanh")
    return [x]


@pytest.mark.parametrize("graph", [weights_on_the_right, gated_perceptron, weights_past_f16, four_products])
def test_other_spellings_of_two_products(graph, full):
    assert len(planned(graph)[0]) == 1 + (graph is four_products)
    if full or graph is weights_past_f16:
        results = graph(layer := Layer())
        check_values(layer.f.text(*results), layer.f.inputs)
