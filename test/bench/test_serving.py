"""All of rockgen-bench --serving that needs no GPU."""

import json
from dataclasses import replace

import pytest

import rockgen
from rockgen.bench.results import Measurement
from rockgen.bench.serving_goals import GOALS, SparseShape, Trial
from rockgen.bench.serving_results import ServingResults
from rockgen.bench.shapes import Shape
from rockgen.tools.bench_main import main
from support.serving import call_of

DECODE = Shape("decode", 2, 4, 2, 1, 64, 32, ragged=True, look_back=20)
TRIALS = [
    Trial(replace(DECODE, head_dim=64, latent_dim=32), way="latent pages"),
    Trial(DECODE, way="fp8 per token"),
    Trial(SparseShape("blocks", 1, 1, 1, 1024, 1024, 16), way="sparse"),
    Trial(replace(DECODE, ragged=False, look_back=None), grows=True),
]


@pytest.mark.parametrize("trial", TRIALS, ids=str)
def test_a_trial_passes_its_check_on_the_kernel_that_was_compiled_ahead(trial):
    pytest.importorskip("torch")
    pytest.importorskip("torch_mlir")
    from rockgen.bench.cases import MAX_ROW_ERROR
    from rockgen.bench.serving_cases import ServingCase, shapes_only

    case = ServingCase(trial, "cpu")
    calls = list(case.growing(9)) if trial.grows else [case.keywords]
    assert len({call_of(**keywords).spec for keywords in (*calls, shapes_only(trial))}) == 1
    assert len({keywords["k"].shape for keywords in calls}) == len(calls)
    assert case.error(rockgen.attention(**calls[-1], arch="gfx942")) < MAX_ROW_ERROR / 2
    if case.blocks is not None:
        assert case.blocks.diagonal().all() and case.blocks.float().mean() == 0.25


def test_each_kind_of_goal_is_judged_in_its_direction():
    times = {
        "latent": (170, None),
        "dynamic-decode-long": (106, 100),
        "fp8-decode-llama": (50, 100),
        "host-growing": (26, None),
        "window-ten-times": (None, 100),
    }
    goals, found = [goal for goal in GOALS if goal.name in times], {}
    for goal in goals:
        for trial, time in zip((goal.ours, goal.theirs), times[goal.name], strict=True):
            if trial:
                found[trial] = Measurement(str(trial), microseconds=time, failure=None if time else "wrong output")
    results = ServingResults("H", {}, 25, 4e12, goals, found)
    stored = {goal["name"]: (goal["figure"], goal["met"]) for goal in json.loads(results.to_json())["goals"]}
    assert stored == {
        "latent": (pytest.approx(0.888, abs=1e-3), True),
        "dynamic-decode-long": (1.06, False),
        "fp8-decode-llama": (2, True),
        "host-growing": (26, False),
        "window-ten-times": (None, False),
    }
    for text in ("89% of the read", "1.06x the time", "not measured", "2 of 5 goals", "81920 dynamic: wrong output"):
        assert text in results.describe()


def test_options_of_the_other_modes_are_refused(capsys):
    assert main(["--serving", "--count"]) == 1 and "--serving cannot go with --count" in capsys.readouterr().err
