"""A shape's data, calls, masks and check, and the runner around them, on CPU tensors."""

import json
from dataclasses import replace
from functools import partial, reduce
from types import SimpleNamespace

import pytest
import torch

from rockgen.bench import peers, runner
from rockgen.bench.case import MAX_ROW_ERROR, Case
from rockgen.bench.shapes import RAGGED, Shape
from rockgen.bench.trials import Trial
from rockgen.tools.bench_main import main
from support.serving import call_of

DECODE, WINDOW = (2, 4, 2, 1, 64, 32), f"{RAGGED} -sliding_window_look_back 20"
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


@pytest.mark.parametrize("peer", peers.SET_UPS)
def test_no_peer_is_given_a_feature_that_it_lacks(peer):
    with pytest.raises(peers.NotApplicable):
        peers.SET_UPS[peer](Case(SMALL["latent-pages"], "cpu"))


def test_the_command_times_only_what_is_right(monkeypatch, capfd):
    timer = SimpleNamespace(capture=lambda call: (None, call()), microseconds=lambda _: 7.0)
    timer.read_bandwidth = timer.matmul_rate = lambda: 1e12
    stand_ins = {"Timer": lambda _: timer, "Case": partial(Case, device="cpu"), "_HOST_WARM_UPS": 0, "_HOST_CALLS": 1}
    for name, value in stand_ins.items():
        monkeypatch.setattr(runner, name, value)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "card")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr("rockgen.tools.bench_main._require_gpu", lambda: None)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0})
    monkeypatch.setattr("rockgen.bench.shapes.SHAPES", (SMALL["latent"], SMALL["ragged"]))
    monkeypatch.setitem(peers.SET_UPS, "flex", lambda case: lambda: case.v[:, :1, :4] * 1)
    assert main(["--arch", "gfx942", "--shapes", "l*,r*", "--peers", "flex,matmuls", "--json", "-"]) == 0
    rows = [row["measurements"] for row in json.loads(capfd.readouterr().out)["rows"]]
    times = [{item["contender"]: item["microseconds"] for item in row} for row in rows]
    assert times == [{"rockgen": 7, "flex": None, "matmuls": 7}, {"rockgen": 7, "flex": None}]
    assert rows[0][0]["host_microseconds"] > 0 and rows[0][1]["failure"].startswith("wrong output")
