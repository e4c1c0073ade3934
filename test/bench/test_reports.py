"""rockgen-bench's problem lists, CSV, comparison and page."""

import csv
import random
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from rockgen import RockgenError
from rockgen.bench.charts import roofline
from rockgen.bench.records import Key, Pair, Record, pair_up, read_records, to_csv
from rockgen.bench.results import Measurement, Results, Row
from rockgen.tools.bench_main import main
from support.svg import points_of

ROCMLIR = """\
DataType,Chip,numCU,TransQ,TransK,TransV,TransO,Causal,G,SeqLenQ,SeqLenK,HeadDimQK,HeadDimV,PerfConfig,TFlops
f16,gfx942,304,False,True,False,False,False,2,64,128,32,32,"attn:v1:1,2,3",40.5
f16,gfx942,304,False,True,False,False,True,2,64,128,32,32,,
"""
KEY = Key(trans_k=True, g=2, seq_len_q=64, seq_len_k=128, head_dim_qk=32, head_dim_v=32)


def timed(name, microseconds, key=KEY, flops=1e9, bytes_moved=1e7):
    record = Record(key, "gfx942", 304, 8, "rock:v1:a=1,b=2", name=name, flops=flops, bytes_moved=bytes_moved)
    record.read_terabytes, record.matmul_tflops = 2.0, 800.0
    record.set_time(microseconds)
    return record


@pytest.fixture(autouse=True)
def _in_a_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_run_becomes_csv_with_rocmlirs_columns(tmp_path):
    row = Row(
        "decode-window", True, 2 * 10**9, 10**8, [Measurement("rockgen", None, 50), Measurement("flex", None, 75)]
    )
    (tmp_path / "run.json").write_text(Results("card", {}, 25, 4e12, [row], 8e14, "sm_90a", 132, 1).to_json())
    assert main(["--show", "run.json", "--csv", "run.csv"]) == 0
    [cells] = csv.DictReader((tmp_path / "run.csv").read_text().splitlines())
    assert ",".join(list(cells)[:24]) == (
        "DataType,Chip,numCU,numChiplets,TransQ,TransK,TransV,TransO,Causal,ReturnLSE,SplitKV,SlidingWindowLookBack,"
        "WithAttnScale,WithAttnBias,TransBias,G,SeqLenQ,SeqLenK,NumHeadsQ,NumHeadsKV,HeadDimQK,HeadDimV,PerfConfig,TFlops"
    )
    expected = {"Chip": "sm_90a", "TransK": "True", "SlidingWindowLookBack": "4095", "CausalLookBack": "-1"}
    assert cells.items() >= (expected | {"TFlops": "40", "BestPeer": "FlexAttention"}).items()


def test_csv_reads_back_also_after_a_spreadsheet(tmp_path):
    records = [timed('=a "b"; c', 12.5), Record(None, name="other", failure="too wide, and; more")]
    text = to_csv(records)
    assert "'=a" in text
    with (tmp_path / "sheet.csv").open("w", encoding="utf-16", newline="") as file:
        rows = csv.reader(text.replace("True", "TRUE").splitlines())
        csv.writer(file, delimiter=";").writerows([re.sub(r"^(\d+)\.", r"\1,", cell) for cell in row] for row in rows)
    assert read_records("sheet.csv") == [replace(records[0], name='a "b"; c'), records[1]]


def test_two_runs_are_paired_by_problem(tmp_path, capfd):
    other = KEY._replace(g=9)
    (tmp_path / "a.csv").write_text(to_csv([timed("x", 10), timed("y", 40), timed("gone", 1, other)]))
    (tmp_path / "b.csv").write_text(to_csv([timed("y", 10), timed("x", 20), timed("new", 1, other._replace(g=8))]))
    assert main(["--compare", "a.csv", "b.csv"]) == 0
    output = capfd.readouterr().out
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines()]
    assert ["y", "40", "10", "25", "100", "4.00x", "faster"] in cells
    assert ["x", "10", "20", "100", "50", "0.50x", "slower"] in cells
    assert [line[-1] for line in cells[4:6]] == ["only after", "only before"]
    assert "over 2 of 4 problems: 1.414x. 1 faster and 1 slower" in output


def test_rocmlirs_own_report_is_a_run(tmp_path, capfd):
    (tmp_path / "theirs.csv").write_text(ROCMLIR)
    (tmp_path / "ours.csv").write_text(to_csv([timed("x", 1e3 / 81)]))
    assert main(["--compare", "theirs.csv", "ours.csv"]) == 0
    assert "over 1 of 2 problems: 2.000x" in capfd.readouterr().out


def test_the_page_stands_alone_and_puts_points_where_they_belong(tmp_path):
    on_the_slope, at_the_ridge = timed("<script>x</script>", 5, flops=4e7), timed("b", 5, flops=4e9)
    (tmp_path / "run.csv").write_text(to_csv([on_the_slope, at_the_ridge]))
    assert main(["--show", "run.csv", "--html", "run.html"]) == 0
    text = (tmp_path / "run.html").read_text()
    assert not re.search(r"<script|<link|<img|src=|href=|url\(", text) and "&lt;script&gt;" in text
    chart = ElementTree.fromstring(re.search("<svg.*</svg>", text, re.DOTALL)[0])
    (x0, y0), ridge, _ = points_of(chart, "roof")
    dots = (zip(*points_of(chart, f"after-{number}"), strict=True) for number in (1, 2))
    (x, y), second = (tuple((min(values) + max(values)) / 2 for values in dot) for dot in dots)
    assert second == pytest.approx(ridge, abs=0.01)
    assert y == pytest.approx(y0 + (x - x0) * (ridge[1] - y0) / (ridge[0] - x0), abs=0.2)


def test_without_a_gpu_a_list_is_counted_and_gets_no_tflops(tmp_path, capfd):
    (tmp_path / "list").write_text("-t f16 -transK -seq_len_q 64 -seq_len_k 256 -head_dim_qk 32 -head_dim_v 32\n")
    assert main(["--problems", "list", "--count", "--arch", "gfx950", "--csv", "run.csv", "--html", "run.html"]) == 0
    [record] = read_records("run.csv")
    assert (record.chip, record.tflops, record.flops) == ("gfx950", None, 2 * 64 * 256 * 64)
    assert record.registers > 0 and record.config.startswith("rock:v1:")
    assert "Nothing was timed" in (tmp_path / "run.html").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ROCMLIR.replace("40.5", "fast"), "bad.csv:2: TFlops must be a number"),
        (ROCMLIR[:-12], "bad.csv:3: the row has 11 cells, and the header 15"),
        (ROCMLIR + "Total,,608,,,,,,4,128,256,64,64,,40.5\n", "bad.csv:4: DataType must be a type"),
        ("a,b\n1,2\n", "bad.csv:2: this is no report"),
    ],
    ids=range(4),
)
def test_a_wrong_report_is_named_with_its_line(tmp_path, capfd, text, message):
    (tmp_path / "bad.csv").write_text(text)
    assert main(["--compare", "bad.csv", "bad.csv"]) == 1
    assert message in capfd.readouterr().err


def test_a_damaged_report_gives_a_page_or_a_message(tmp_path, monkeypatch):
    from rockgen.bench.page import page

    draw, pages = random.Random(0), 0
    for _ in range(400):
        text = draw.choice([ROCMLIR, to_csv([timed("x", 3), timed("y", 4)])])
        at = draw.randrange(len(text) // 2, len(text))
        piece = draw.choice([*',";\n-0.', "1e308", "1e-320", "9" * 400, "nan", ""])
        (tmp_path / "run.csv").write_text(text[:at] + piece + text[at + draw.choice([0, 1, 3]) :])
        try:
            records = read_records("run.csv")
        except RockgenError as error:
            assert str(error).startswith("run.csv:")
        else:
            pages += "</html>" in page(records, records[::-1])
            if pages == 10:  # Each chart takes a tenth of a second.
                monkeypatch.setattr("rockgen.bench.page.roofline", lambda _: None)
    assert pages > 50


def test_the_roofline_holds_the_farthest_numbers_that_a_report_may_have():
    ends = [(1e-29, 1e29), (1e29, 1e-29)]
    records = [Record(None, tflops=a, flops=a, bytes_moved=b, read_terabytes=b, matmul_tflops=a) for a, b in ends]
    chart = ElementTree.fromstring(roofline([Pair(*records), Pair(None, records[0])]))
    assert points_of(chart, "before-1") == points_of(chart, "after-2") != points_of(chart, "after-1")


def test_the_files_of_release_2cf6836_are_read_and_written_alike(tmp_path):
    release = Path(__file__).with_name("release-2cf6836.csv")
    assert main(["--show", str(release.with_suffix(".json")), "--csv", "run.csv"]) == 0
    assert (tmp_path / "run.csv").read_text() == release.read_text()
    from_csv, from_json = (read_records(str(release.with_suffix(suffix))) for suffix in (".csv", ".json"))
    assert [pair.speed_up for pair in pair_up(from_csv, from_json)] == [1, 1, 1]
