"""A shape's data, calls, masks and check, and the runner around them, on CPU tensors."""

import json
import os
from dataclasses import replace
from functools import partial, reduce
from types import SimpleNamespace

import pytest
import torch

from rockgen.bench import peers, runner
from rockgen.bench.backward_case import case_of
from rockgen.bench.case import MAX_ROW_ERROR, Case
from rockgen.bench.peer_data import NotApplicable, dense_operands
from rockgen.bench.shapes import RAGGED, Shape
from rockgen.bench.suites import SUITES
from rockgen.bench.trials import Trial
from rockgen.tools.bench_main import main
from support.serving import call_of

DECODE, WINDOW = (2, 4, 2, 1, 64, 32), f"{RAGGED} -sliding_window_look_back 20"
PAGES = "-page_size 16 -pool_layout nhd"


def served(name, sizes, flags, **fields):
    return replace(Shape.of(name, sizes, f"-dynamic {flags}"), as_served=True, **fields)


SMALL = {
    shape.name: shape
    for shape in (
        Shape.of("latent", DECODE, "-head_dim_v 16 -latent_v"),
        Shape.of("window", (1, 4, 2, 40, 40, 16), "-causal_look_back 7"),
        Shape.of("ragged", (4, 4, 1, 1, 64, 16), WINDOW),
        Shape.of("latent-pages", DECODE, f"{WINDOW} -head_dim_v 16 -latent_v -page_size 16 -pool_layout nhd"),
        Shape.of("fp8-per-token", DECODE, f"{WINDOW} -kv_type e4m3 -kv_scale token"),
        Shape.of("mixed", (3, 4, 2, 9, 32, 16), "-cu_seqlens 0,1,2,9 -page_size 16 -bottom_right -kv_scale tensor"),
        Shape.of("sparse", (1, 2, 1, 128, 128, 16), "-block_density 0.25 -block_size 32"),
        replace(Shape.of("growing", DECODE, "-dynamic"), grows=True),
        served("served-pages", DECODE, f"{WINDOW} {PAGES} -kv_type e4m3 -kv_scale token"),
        served("served-latent", (2, 4, 1, 2, 64, 32), f"{RAGGED} {PAGES} -head_dim_v 16 -latent_v -bottom_right"),
        served("served-padding", (2, 2, 2, 24, 24, 16), "-bias_broadcast head,row", bias_is_padding=True),
    )
}


@pytest.mark.parametrize("shape", SMALL.values(), ids=SMALL)
def test_the_check_passes_the_kernel_that_was_compiled_ahead_and_nothing_near_it(shape, empty_cache):
    case, program = Case(shape, "cpu"), Trial(shape).compile("gfx942")
    compiled, calls = set(empty_cache.iterdir()), case.our_calls(program, 9, arch="gfx942")
    output = calls[-1]()
    assert case.error(output) < MAX_ROW_ERROR / 2
    assert set(empty_cache.iterdir()) == compiled
    if shape.grows:
        assert len({call_of(**call.keywords).spec for call in calls}) == 1
        assert len({call.keywords["k"].shape for call in calls}) == len(calls)
    wrong = output.clone()
    wrong[-1, -1] *= 1.05
    assert case.error(wrong) > MAX_ROW_ERROR
    output[0, 0, 0] = torch.nan
    assert case.error(output) == float("inf")
    if "last_valid_kv_index" in case.tensors:
        case.tensors["last_valid_kv_index"] -= 1
        assert case.error(calls[-1]()) > MAX_ROW_ERROR


@pytest.mark.parametrize("name", ["window", "ragged", "sparse"])
def test_the_peers_masks_are_the_references(name):
    case = Case(SMALL[name], "cpu")
    indices = torch.meshgrid(*map(torch.arange, (*case.q.shape[:3], case.k.shape[2])), indexing="ij")
    kept = reduce(torch.logical_and, (keeps(*indices) for keeps in case.masks()))
    output = torch.nn.functional.scaled_dot_product_attention(case.q, case.k, case.v, kept, enable_gqa=True)
    assert case.error(output) < MAX_ROW_ERROR and kept.float().mean() <= 1 / 3


def test_a_served_case_lies_by_token_in_a_pool_with_no_spare_page():
    case = Case(SMALL["served-pages"], "cpu")
    keywords, table = case.keywords(), case.tensors["block_table"]
    assert all(keywords[name].transpose(1, 2).is_contiguous() for name in ("q", "k", "v", "out"))
    assert sorted(table[table >= 0].tolist()) == list(range(len(case.k))) and (table < 0).any()


def test_padding_hides_the_end_of_a_sequence():
    bias = Case(SMALL["served-padding"], "cpu").tensors["bias"][:, 0, 0]
    assert (bias == 0).sum(1).tolist() == [24, 7] and (bias[1, 7:] < -1e38).all()


def test_fp8_queries_hold_exactly_what_the_reference_saw():
    case = Case(served("fp8", (1, 2, 2, 9, 9, 16), "-kv_type e4m3 -kv_scale tensor", fp8_queries=True), "cpu")
    keywords = case.keywords()
    assert (keywords["q"].dtype, keywords["out"].dtype) == (torch.float8_e4m3fn, torch.bfloat16)
    operands = (keywords[name].double() * keywords[f"{name}_scale"] for name in "qkv")
    assert case.error(torch.nn.functional.scaled_dot_product_attention(*operands)) < 1e-9


@pytest.mark.parametrize("name", ["served-pages", "served-latent", "latent-pages", "fp8-per-token"])
def test_a_peers_dense_copy_holds_the_same_cache(name):
    case = Case(SMALL[name], "cpu")
    (q, k, v), note = dense_operands(case)
    indices = torch.meshgrid(*map(torch.arange, (*q.shape[:3], k.shape[2])), indexing="ij")
    kept = reduce(torch.logical_and, (keeps(*indices) for keeps in case.masks()))
    assert case.error(torch.nn.functional.scaled_dot_product_attention(q, k, v, kept, enable_gqa=True)) < MAX_ROW_ERROR
    assert ("dense" in note, "bf16" in note) == (bool(case.problem.page_size), bool(case.problem.kv_type))


@pytest.mark.parametrize("peer", peers.SET_UPS)
def test_no_peer_is_given_a_feature_that_it_lacks(peer):
    with pytest.raises(NotApplicable, match="has no call here for -sinks"):
        peers.SET_UPS[peer](Case(Shape.of("sinks", DECODE, "-sinks"), "cpu"))


@pytest.fixture
def run_on_the_cpu(monkeypatch, capfd):
    """Gives the exit status, and each shape's measurements by contender."""
    timer = SimpleNamespace(capture=lambda call: (None, call()), microseconds=lambda *_: 7.0)
    timer.read_bandwidth = timer.matmul_rate = lambda: 1e12
    stand_ins = {
        "Timer": lambda _: timer,
        "case_of": partial(case_of, device="cpu"),
        "_HOST_WARM_UPS": 0,
        "_HOST_CALLS": 1,
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(runner, name, value)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "card")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr("rockgen.tools.bench_main._require_gpu", lambda: None)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0})

    def run(shapes, *flags):
        monkeypatch.setitem(SUITES, "kernels", lambda: shapes)
        status = main(["--arch", "gfx942", "--shapes", "?*", "--json", "-", "--csv", os.devnull, *flags])
        rows = json.loads(capfd.readouterr().out)["rows"]
        return status, [{item["contender"]: item for item in row["measurements"]} for row in rows]

    return run


def test_the_command_times_only_what_is_right_and_says_why_not(monkeypatch, run_on_the_cpu):
    monkeypatch.setitem(peers.SET_UPS, "flex", lambda case: (lambda: case.v[:, :1, :4] * 1, None))
    monkeypatch.setitem(peers.SET_UPS, "cudnn", lambda _: 1 / 0)
    status, rows = run_on_the_cpu((SMALL["latent"], SMALL["ragged"]), "--peers", "cudnn,flex,matmuls")
    times = [[item["microseconds"] for item in row.values()] for row in rows]
    assert status == 0 and times == [[7, None, None, 7], [7, None, None, None]]
    assert rows[0]["rockgen"]["host_microseconds"] > 0 and rows[0]["flex"]["failure"].startswith("wrong output")
    assert rows[0]["cudnn"]["failure"] == "division by zero" and "-last_valid" in rows[1]["matmuls"]["failure"]


def test_a_peer_that_differs_from_ours_outside_the_sample_has_no_time(monkeypatch, run_on_the_cpu):
    def right_on_the_sample(case):
        output = case.new_output().fill_(1)
        output[case.where] = case.output.to(output.dtype)
        return lambda: output, None

    monkeypatch.setitem(peers.SET_UPS, "flex", right_on_the_sample)
    status, (row,) = run_on_the_cpu((replace(Shape.of("rows", (1, 1, 1, 64, 16, 16)), peers=("flex",)),))
    assert status == 1 and list(row) == ["rockgen", "flex"]
    assert row["flex"]["microseconds"] is None and row["flex"]["failure"].startswith("differs from rockgen")


def sdpa(case):
    def call():
        arguments = case.q, case.tensors["k"], case.tensors["v"], None, case.problem.dropout or 0.0, True
        return torch.nn.functional.scaled_dot_product_attention(*arguments, enable_gqa=True)

    return call, None


def test_a_backward_pass_is_checked_in_each_gradient(monkeypatch, run_on_the_cpu, empty_cache):
    def with_wrong_dk(case):
        case.tensors["k"].register_hook(lambda gradient: gradient * (1 + (torch.arange(64) == 9)[:, None]))
        return sdpa(case)

    shape = served("backward", (1, 2, 1, 64, 64, 32), "-causal -backward -deterministic")
    Trial(shape).compile("gfx942")
    compiled = set(empty_cache.iterdir())
    monkeypatch.setitem(peers.SET_UPS, "flex", sdpa)
    monkeypatch.setitem(peers.SET_UPS, "cudnn", with_wrong_dk)
    status, (row,) = run_on_the_cpu((shape,), "--peers", "cudnn,flex,matmuls")
    assert status == 0 and [item["microseconds"] for item in row.values()] == [7, None, 7, None]
    assert row["cudnn"]["failure"].startswith("wrong output") and "backward" in row["matmuls"]["failure"]
    assert set(empty_cache.iterdir()) == compiled and not torch.are_deterministic_algorithms_enabled()
    assert shape.flops == shape.forward.flops * 5 / 2


def test_a_shape_that_we_cannot_run_fails_the_run_and_its_peers_are_still_timed(monkeypatch, run_on_the_cpu):
    compile_trial = Trial.compile
    monkeypatch.setattr(Trial, "compile", lambda self, arch: self.shape.name == "ragged" and compile_trial(self, arch))
    status, rows = run_on_the_cpu((SMALL["latent"], SMALL["ragged"]), "--peers", "matmuls")
    assert status == 1 and rows[0]["rockgen"]["failure"]
    assert rows[0]["matmuls"]["microseconds"] == rows[1]["rockgen"]["microseconds"] == 7
