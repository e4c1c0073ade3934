"""The goals of rockgen-bench --serving."""

import json

import pytest

from rockgen.bench.goals import all_goals, describe, to_json, trials_of
from rockgen.bench.results import Measurement, Results, Row
from rockgen.tools.bench_main import main


def test_a_name_stands_for_one_shape():
    shapes = {trial.shape for trial in trials_of(list(all_goals()))}
    assert len({shape.name for shape in shapes}) == len(shapes) > 30


def test_each_kind_of_goal_is_judged_in_its_direction():
    times = {
        "latent": (170, None),
        "dynamic-decode-long": (106, 100),
        "fp8-decode-llama": (50, 100),
        "host-growing": (26, None),
        "window-ten-times": (None, 100),
    }
    goals, rows = [goal for goal in all_goals() if goal.name in times], []
    for goal in goals:
        for trial, time in zip((goal.ours, goal.theirs), times[goal.name], strict=True):
            if trial:
                spent = (5, time) if goal.measure == "host" else (time, 5)
                found = Measurement("rockgen", None, *spent, failure=None if time else "wrong output")
                rows.append(Row(trial.shape.name, True, 1, 1, [found]))
    results = Results("H", {}, 25, 4e12, rows)
    stored = {goal["name"]: (goal["figure"], goal["met"]) for goal in json.loads(to_json(goals, results))["goals"]}
    assert stored == {
        "latent": (pytest.approx(0.888, abs=1e-3), True),
        "dynamic-decode-long": (1.06, False),
        "fp8-decode-llama": (2, True),
        "host-growing": (26, False),
        "window-ten-times": (None, False),
    }
    for text in ("89% of the read", "1.06x the time", "not measured", "2 of 5 goals", "81920, rockgen: wrong output"):
        assert text in describe(goals, results)


def test_options_of_the_other_modes_are_refused(capsys):
    assert main(["--serving", "--count"]) == 1 and "--serving cannot go with --count" in capsys.readouterr().err
