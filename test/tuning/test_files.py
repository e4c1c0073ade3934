"""Databases and problem lists, as rocMLIR, people and spreadsheets write them."""

import csv
import io
import logging
import random
import subprocess
import sys
from contextlib import suppress

import pytest

from rockgen import Problem, RockgenError
from rockgen.driver.database import HEADER, VERSION_LINE, Chip, Database, add_row
from rockgen.driver.lookup import tuned_config
from rockgen.files import read_text
from rockgen.frontends.tuning_keys import parse_key, read_problems

CHIP = Chip("gfx942", 304, 8)
SIZES = "-g 2 -seq_len_q 1 -seq_len_k 4096 -head_dim_qk 64 -head_dim_v 32"


def key_with(flags):
    return parse_key(f"-t f16 -transK true {SIZES} {flags}")


KEY = key_with("")
CONFIG = "rock:v1:blockN=32,splits=4,balanced=0"
AUTO = "auto-split"
CELLS = [
    ["# arch", "numCUs", "numChiplets", "testVector", "perfConfig", "TFlops", "tunedFor"],
    [VERSION_LINE],
    ["gfx942", "304", "8", KEY, CONFIG, "1234.5", "auto-split"],
    ["gfx942", "304", "8", key_with("-g 3"), "rock:v1:blockN=16", "estimate", "auto-split"],
]
TEXT = "".join("\t".join(row) + "\n" for row in CELLS)


def sheet(rows, change=str, **dialect):
    text, width = io.StringIO(), max(map(len, rows))
    csv.writer(text, **dialect).writerows([change(cell) for cell in row] + [""] * (width - len(row)) for row in rows)
    return text.getvalue()


def shouting(cell):
    return cell.replace("true", "TRUE").replace("false", "FALSE")


SAVED = {
    "as written": TEXT.encode(),
    "bom, crlf and blank lines": ("\n" + TEXT.replace("\n", "\n \n\t\t\n")).replace("\n", "\r\n").encode("utf-8-sig"),
    "no-break spaces": TEXT.replace(" -", "\xa0-").encode("cp1252"),
    "no last line end": TEXT.rstrip().encode(),
    "utf-16": sheet(CELLS, delimiter="\t").encode("utf-16"),
    "commas": sheet(CELLS, shouting).encode(),
    "all quoted": sheet(CELLS, delimiter="\t", quoting=csv.QUOTE_ALL).encode(),
    "semicolons": ("sep=;\n" + sheet(CELLS, lambda cell: cell.replace("1234.5", "1.234,50"), delimiter=";")).encode(),
    "zero decimals": TEXT.replace("304\t8", "304.0\t8,00").encode(),
    "exponents": TEXT.replace("304", "3.04E+02").replace("1234.5", "1,2345E+03").encode(),
    "text marks": TEXT.replace("\t-t ", "\t'-t ").encode(),
    "formulas": sheet(CELLS, lambda cell: f'="{cell}"' if cell.startswith("-") else cell).encode(),
    "a title": ("Rows of last week\n\n" + TEXT).encode(),
    "columns moved": sheet([row[::-1] for row in CELLS], delimiter="\t").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_database_reads_alike_however_it_was_saved_and_takes_more_rows(database, form):
    database.write_bytes(SAVED[form])
    for _ in range(2):
        read = Database.read(str(database))
        [(_, measured)], [(_, estimate)] = (read.matching(CHIP, key_with(f"-g {g}")) for g in (2, 3))
        assert (measured.config, measured.tflops, measured.variant) == (CONFIG, 1234.5, AUTO)
        assert (estimate.tflops, estimate.is_estimate) == (None, True)
        add_row(str(database), CHIP, key_with("-g 9"), AUTO, "rock:v1:waves=4", 1.5)
    assert tuned_config(CHIP, key_with("-g 9"), AUTO) == "rock:v1:waves=4"
    assert database.read_text().count("waves=4") == 1


@pytest.mark.parametrize(
    "row",
    [
        f"amdgcn-amd-amdhsa:gfx942:sramecc+:xnack-\t-transK True {SIZES}\tattn:v1:32,32",
        f"gfx942\t304\t-t fp16 {SIZES} -transK=true -current_seq_len=5,6\tattn:v1:32,32",
        f"gfx942\t304\t-t f16 -transK true {SIZES} -sliding_window_size 0\tattn:v1:32,32\tNaN",
        f"gfx942\t304\t8\t{KEY} -supportsSplitK false\tattn:v1:32,32\t7.5\tfull\tabc123\t2026-01-01T00:00:00Z\t3.5",
    ],
)
def test_rocmlirs_rows_of_every_age_match(database, row):
    others = "gfx942\t304\t8\t-t f32 -transA false -m 1 -n 2 -k 3\tv3:1,2\t1\n" + f"gfx908\t120\t1\t{KEY}\tv1:3\t1\n"
    database.write_text(f"# commit: abc\n{others}{row}\n")
    assert tuned_config(CHIP, KEY, AUTO) == "attn:v1:32,32"
    for change in ("-sliding_window_look_back 9", "-with-attn-bias", "-transK false", "-t bf16", "-dynamic"):
        assert tuned_config(CHIP, key_with(change), AUTO) is None
    add_row(str(database), CHIP, KEY, AUTO, CONFIG, 2.0)
    assert tuned_config(CHIP, KEY, AUTO) == CONFIG
    assert database.read_text().startswith(f"# commit: abc\n{others}{row}\n{HEADER}\n")


def test_a_window_matches_under_its_old_name_and_only_on_its_chip(database):
    database.write_text(f"gfx942\t304\t8\t-transK true {SIZES} -sliding_window_size 9\t{CONFIG}\t1\n")
    window = key_with("-sliding_window_look_back 9")
    assert tuned_config(CHIP, window, AUTO) == CONFIG
    assert tuned_config(CHIP, KEY, AUTO) is None
    assert tuned_config(CHIP._replace(compute_units=80), window, AUTO) is None


def test_an_estimate_never_displaces_a_measurement_and_another_variant_lends_only_its_tiles(database):
    add_row(str(database), CHIP, KEY, AUTO, "rock:v1:waves=8", None)
    add_row(str(database), CHIP, KEY, AUTO, CONFIG, 3.0)
    add_row(str(database), CHIP, KEY, AUTO, "rock:v1:waves=2", None)
    assert database.read_text() == f"{HEADER}\n{VERSION_LINE}\ngfx942\t304\t8\t{KEY}\t{CONFIG}\t3\tauto-split\n"
    assert tuned_config(CHIP, KEY, "fixed-split") == "rock:v1:blockN=32"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT[: TEXT.rindex("-seq_len_k")], ":4: the row lacks its arch or its perfConfig"),
        (TEXT[: TEXT.rindex("6\testimate")], ":4: the file ends in the middle of this row"),
        (TEXT[: TEXT.rindex("-split")], ":4: the file ends in the middle of this row"),
        (TEXT.replace(KEY, "#NAME?"), ":3: a spreadsheet took the flags for a formula"),
        (TEXT.replace("\t", ","), ":3: TFlops must be a number or 'estimate', got 'splits=4'"),
        (TEXT.replace("format 1", "format 2"), ":2: this database has format 2, which needs a later rockgen"),
        ("Dear reader,\n", ":1: a row of a tuning database has the columns arch"),
        (f"{KEY}\n", ":1: a row of a tuning database has the columns arch"),
    ],
    ids=range(8),
)
def test_a_wrong_database_is_named_with_its_line_and_left_alone(database, caplog, text, message):
    database.write_text(text)
    with pytest.raises(RockgenError) as error:
        add_row(str(database), CHIP, KEY, AUTO, CONFIG, 1.0)
    assert f"{database}{message}" in str(error.value)
    assert database.read_text() == text
    assert tuned_config(CHIP, key_with("-g 3"), AUTO) in (None, "rock:v1:blockN=16")
    assert f"{database}{message}" in caplog.text


def test_writers_at_the_same_time_lose_no_row(database):
    code = f"""
import sys
from rockgen.driver.database import *
sys.stdin.read()
for g in range(1, 26):
    add_row({str(database)!r}, {CHIP!r}, f"-p -g {{g}} -seq_len_q {{sys.argv[1]}}", "auto-split", "rock:v1:", 1.0)
"""
    writers = [subprocess.Popen([sys.executable, "-c", code, rows], stdin=subprocess.PIPE) for rows in "123"]
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert len({line.text for line in Database.read(str(database)).lines if line.row}) == 75


FLAGS = [f"-t f16 -transK true -causal false {SIZES} -last_valid_kv_index 5,6", f"-t i8 {SIZES} -perf_priority 2"]
SHAPE = {"g": 2, "seq_len_q": 1, "seq_len_k": 4096, "head_dim_qk": 64, "head_dim_v": 32}
LISTS = {
    "comments": f"# mine\n\n{FLAGS[0]}  # first\n{FLAGS[1]}\n{FLAGS[0]}".encode(),
    "utf-16": "\r\n".join(FLAGS).encode("utf-16"),
    "one cell": sheet([["# mine, all", "", ""], *([flags] for flags in FLAGS)]).encode("utf-8-sig"),
    "text marks": sheet([[f"'{flags}", ""] for flags in FLAGS], delimiter=";").encode(),
    "formulas": "\n".join(f"={flags}" for flags in FLAGS).encode(),
    "a word per cell": sheet([flags.split() for flags in FLAGS], shouting).encode(),
    "words and tabs": sheet([flags.split() for flags in FLAGS], shouting, delimiter="\t").encode(),
    "rows": "".join(f"gfx942\t304\t8\t{flags}\t{CONFIG}\t1\n" for flags in FLAGS).encode(),
}


@pytest.mark.parametrize("form", LISTS)
def test_a_list_reads_alike_however_it_was_saved(tmp_path, form):
    (path := tmp_path / "list").write_bytes(LISTS[form])
    expected = [Problem(**SHAPE, dtype="i8"), Problem(**SHAPE, trans_k=True, last_valid_kv_index=[5, 6])]
    assert read_problems(read_text(path), "list") == expected


def test_a_line_without_a_type_is_every_type():
    assert [problem.dtype for problem in read_problems(SIZES, "list")] == ["f16", "bf16", "f32", "i8"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{SIZES}\n\n-t f16 -seq_len_q 1", "list:3: Value for: seq_len_k not specified"),
        (f"{SIZES}\n{SIZES} -num_heads_q", "list:2: -num_heads_q needs a value"),
        ("-t f32 -transA false -m 1", "list:1: unknown flag -transA"),
        (f"{SIZES}\n#NAME?\n", "list:2: a spreadsheet took the flags for a formula"),
        ("hello", "list:1: expected flags"),
        ("# nothing\n", "list:1: the list holds no problem"),
    ],
    ids=range(6),
)
def test_a_wrong_list_is_named_with_its_line(text, message):
    with pytest.raises(RockgenError) as error:
        read_problems(text, "list")
    assert str(error.value).startswith(message)


def test_damaged_text_gives_an_answer_or_a_message(caplog):
    caplog.set_level(logging.ERROR, "rockgen")
    draw, matches = random.Random(0), 0
    pieces = [*"\t\n\"',;|#=-. 09\xa0\u0663\u00b2", "9" * 5000, "1e999", "-g", "-seq_len_k", "sep=", "testVector"]
    for _ in range(1500):
        text = draw.choice([TEXT, SAVED["commas"].decode().replace("\r", ""), "\n".join(FLAGS)])
        for _ in range(draw.randint(1, 4)):
            at = draw.randrange(len(text) + 1)
            text = text[:at] + draw.choice(["", *pieces]) + text[at + draw.choice([0, 0, 1, 7, 300]) :]
        with suppress(RockgenError):
            matches += len(Database(text, "file").matching(CHIP, KEY))
        try:
            assert read_problems(text, "file")
        except RockgenError as error:
            assert str(error).startswith("file:")
    assert 100 < matches < 1000
