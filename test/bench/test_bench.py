"""All of rockgen-bench that needs no GPU."""

import json
import os
import sys
from argparse import Namespace
from xml.etree import ElementTree

import pytest

import rockgen
from rockgen.bench import tables
from rockgen.bench.results import Measurement, Results, Row
from rockgen.bench.shapes import SHAPES
from rockgen.tools.bench_main import main, reporting
from support.svg import points_of


@pytest.fixture
def results():
    fast = [Measurement("rockgen", None, 50, 12), Measurement("rockgen", "a|b", 40)]
    fast += [Measurement("cudnn", None, 400), Measurement("flex", None, 200)]
    slow = [Measurement("rockgen", None, 1000), Measurement("cudnn", None, 250), Measurement("flex", failure="no room")]
    rows = [Row("<decode>", True, 1, 10**8, fast), Row("prefill", False, 5 * 10**11, 1, slow)]
    rows.append(Row("unserved", True, 1, 1, [Measurement("rockgen", failure="too wide"), Measurement("flex", None, 9)]))
    return Results("H & Co", {"torch": "2"}, 25, 4e12, rows)


def test_the_work_of_each_shape():
    work = [round(shape.cache_bytes / 1e6) if shape.is_decode else round(shape.flops / 1e9) for shape in SHAPES]
    assert work == [1100, 1100, 550, 962, 1074, 537, 1107, 512, 17, 268, 604]


def test_the_table_gives_each_shape_its_best_peer_and_every_loss(results):
    text = tables.describe(results)
    cells = [[cell.strip() for cell in line.split(" | ")] for line in text.splitlines()]
    assert ["| <decode>", "50.0", "2.00 TB/s (50%)", "12.0", "400", "200", "4.00x |"] in cells
    assert ["| prefill", "1000", "500 TFLOP/s", "", "250", "", "0.25x |"] in cells
    assert "over 2 of 3 shapes, each against its best peer: 1.00x. " in text
    assert "Losses: unserved (does not run), prefill (0.25x)." in text
    assert "- rockgen: too wide (unserved)" in text and "<decode> a\\|b" in text


def test_each_reason_and_note_is_given_once_with_its_shapes(results):
    for row in results.rows[:2]:
        row.measurements += [Measurement("flash3", None, 999, note="a copy"), Measurement("flash2", failure="absent")]
    results.rows.append(Row("late", True, 1, 1, [Measurement("rockgen", failure="out of time")]))
    text = tables.describe(results)
    assert "- flash2: absent (<decode>, prefill)\n- flash3: a copy (<decode>, prefill)\n" in text
    assert "late (does not run)" not in text


def test_a_shape_is_also_given_against_its_baseline(results):
    assert "baseline" not in tables.describe(results)
    results.rows[0].baseline = "prefill"
    line = next(line for line in tables.describe(results).splitlines() if line.startswith("| <decode>"))
    assert line.replace(" ", "").endswith("|prefill|20.00x|")


def test_a_run_is_read_from_its_text(results):
    assert Results.parse(results.to_json(), "run.json") == results
    with pytest.raises(rockgen.RockgenError, match=r"run\.json holds no results"):
        Results.parse("{}", "run.json")


def test_a_chart_without_matplotlib_is_refused_before_the_run(monkeypatch, capfd):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["--html", "-"]) == 1 and "need matplotlib" in capfd.readouterr().err


def test_an_earlier_run_is_shown_and_drawn(results, tmp_path, capfd):
    (tmp_path / "run.json").write_text(results.to_json())
    assert main(["--show", str(tmp_path / "run.json"), "--chart", str(tmp_path / "chart.svg")]) == 0
    assert capfd.readouterr().out == tables.describe(results)
    chart = ElementTree.parse(tmp_path / "chart.svg").getroot()
    assert {"<decode>", "4.00x FlexAttention", "0.25x cuDNN", "does not run"} <= {
        element.text for element in chart.iter()
    }
    win, loss = (corners[1][0] - corners[0][0] for corners in (points_of(chart, f"bar-{place}") for place in (0, 1)))
    assert win == pytest.approx(16 * loss)


@pytest.mark.parametrize("change", [{"format": 2}, {"rows": [{}]}, {"read_bandwidth": "fast"}, {"versions": 3}])
def test_other_json_is_refused(results, tmp_path, capfd, change):
    (tmp_path / "run.json").write_text(json.dumps(json.loads(results.to_json()) | change))
    assert main(["--show", str(tmp_path / "run.json")]) == 1
    assert "run.json holds no results" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format"', '"counts_format"', "it is from --count"),
        ('"rows"', '"lines"', "it has no 'rows'"),
        ("100000000", "1" + "0" * 400, "not a number between"),
        (": 50,", ": 1e-310,", "not a number between"),
        ('"a|b"', "5", "a configuration is not text"),
    ],
    ids=range(5),
)
def test_what_is_wrong_with_a_run_is_named(results, tmp_path, capfd, old, new, message):
    (tmp_path / "run.json").write_text(results.to_json().replace(old, new))
    assert main(["--show", str(tmp_path / "run.json")]) == 1
    assert message in capfd.readouterr().err


def test_a_run_from_a_pipe_with_any_text_is_drawn_on_stdout(results, capfd):
    results.device = "H\x1b\ud800]]>é $\\x$ 卡"
    readable, writable = os.pipe()
    with os.fdopen(writable, "w") as pipe:
        pipe.write(results.to_json())
    with os.fdopen(readable):
        assert main(["--show", f"/dev/fd/{readable}", "--chart", "-"]) == 0
    texts = [element.text for element in ElementTree.fromstring(capfd.readouterr().out).iter()]
    assert texts.count("Speed against the best peer on H  ]]>é $\\x$ 卡") == 2, "the tooltip and the heading"


@pytest.mark.parametrize(("name", "printed"), [("-", "[1, 2]"), ("run.json", "table")])
def test_a_run_that_is_cut_short_writes_stdout_once(tmp_path, monkeypatch, capfd, name, printed):
    monkeypatch.chdir(tmp_path)
    options, rows = Namespace(json=name, chart=None, csv=None, html=None), []
    with pytest.raises(KeyboardInterrupt), reporting(options, lambda: "table", {name: lambda: str(rows)}) as save:
        for row in (1, 2):
            rows.append(row)
            save()
        raise KeyboardInterrupt
    assert capfd.readouterr().out == printed
    assert [path.read_text() for path in tmp_path.iterdir()] == ["[1, 2]"] * (name != "-")


def test_compile_only_fills_the_cache_and_names_what_it_skips(empty_cache, capfd, monkeypatch):
    pytest.importorskip("torch_mlir")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0})
    configs = ["--perf-config", "decode-*@nonsense=1", "--perf-config", "prefill-*@blockM=64"]
    assert main(["--compile-only", "--shapes", "decode-short*", *configs]) == 0
    output = capfd.readouterr()
    assert "1 of 2 programs for sm_90a" in output.out and "decode-short-window nonsense=1: skipped: " in output.err
    (entry,) = empty_cache.iterdir()
    assert rockgen.load(entry).arch == "sm_90a"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shapes", "decod"], "no shape matches 'decod'; there are prefill-mha"),
        (["--peers", "flash9"], "no peer matches"),
        (["--arch", "sm_1"], "unknown arch"),
        (["--json", "/no/such/place.json"], "its directory does not exist"),
        (["--json", "a" * 300 + "/b"], "its directory does not exist"),
        (["--csv", "."], "it is a directory"),
        (["--show", "a.json", "--chart", "./a.json"], "would overwrite the input file './a.json'"),
        (["--perf-configs", "a", "--json", "a"], "would overwrite the input file 'a'"),
        (["--json", "a", "--html", "./a"], "--json and --html both write to './a'"),
        (["--json", "-", "--csv", "-"], "--json and --csv both write to '-'"),
        (["--show", "a", "--json", "b"], "--show cannot go with --json"),
        (["--show", "a", "--shapes", "decode-*"], "--show takes whole runs"),
        (["--compare", "a", "b", "--model"], "--compare cannot go with --model"),
        (["--serving", "--modules"], "--serving cannot go with --modules"),
        (["--serving", "--count"], "--serving cannot go with --count"),
        (["--serving", "--suite", "models"], "--serving cannot go with --suite"),
        (["--suite", "models", "--flex"], "--suite cannot go with --flex"),
        (["--projections", "--csv", "x.csv"], "--projections cannot go with --csv"),
        (["--suite", "models", "--shapes", "decode-mqa"], "there are latent/deepseek"),
        (["--peers", "none", "--chart", "a.svg"], "cannot go with --peers none"),
    ],
)
def test_bad_arguments(capfd, arguments, message):
    assert main(arguments) == 1
    assert message in capfd.readouterr().err
