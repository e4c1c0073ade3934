"""Compiling with a tuning database."""

import json
from pathlib import Path

import numpy as np
import pytest

import rockgen
from rockgen import driver
from rockgen.driver.database import Chip, Database, add_row
from rockgen.frontends.flags import parse_problem
from rockgen.frontends.tuning_keys import keyed_problem, stated_key
from rockgen.passes.planning.key import tuned_for
from support.processes import run_python

FLAGS = "-transK -seq_len_q 8 -seq_len_k 96 -head_dim_qk 32 -head_dim_v 32 -last_valid_kv_index 70"
PROBLEM = parse_problem(FLAGS)
CHIP = Chip.named("gfx942")


def tune(database, config, problem=PROBLEM):
    add_row(str(database), CHIP, stated_key(problem), tuned_for(problem.spec), config, None)


def tiling(source, **options):
    return rockgen.compile(source, arch="gfx942", **options).report["attentions"][0]["tiling"]


@pytest.mark.parametrize("as_graph", [False, True])
def test_a_row_is_used_at_once_and_a_cache_hit_needs_no_compiler(database, as_graph, tmp_path):
    source = driver.emit(PROBLEM, "tosa") if as_graph else PROBLEM
    default = tiling(source)
    tune(database, "rock:v1:blockN=48,keyWaves=1,splits=1")
    assert tiling(source)["blockN"] == 48 != default["blockN"]
    assert "blockN = 48" in driver.emit(source, "gridwise", arch="gfx942")
    assert "blockN = 48" not in driver.emit(source, "gridwise", arch="gfx942", perf_config="rock:v1:")
    assert "blockN = 48" not in driver.emit(source, "gridwise", arch="gfx950")

    again = repr(source) if as_graph else f"rockgen.{source!r}"
    code = f"import rockgen, json; print(json.dumps(rockgen.compile({again}, arch='gfx942').report))"
    assert json.loads(run_python(code, without=["torch_mlir"]))["attentions"][0]["tiling"]["blockN"] == 48
    database.unlink()
    assert tiling(source) == default


def test_each_attention_of_a_file_gets_its_own_row(database):
    other = parse_problem(FLAGS.replace("96", "160"))
    first, second = (
        driver.emit(item, "tosa").strip().removesuffix("}").partition("\n")[2] for item in (PROBLEM, other)
    )
    tune(database, "rock:v1:blockN=48,keyWaves=1")
    tune(database, "rock:v1:blockN=80,keyWaves=1", other)
    text = driver.emit(first + second.replace("@rock_attention", "@other"), "gridwise", arch="gfx942")
    assert 0 < text.index("blockN = 48") < text.index("blockN = 80")


@pytest.mark.parametrize(
    "config", ["rock:v1:blockN=7", "rock:v9:what", "rock:v1:waves=2,keyWaves=8", "packedHeads=8", "attn:v1:x"]
)
def test_a_row_that_does_not_fit_gives_the_default_and_a_note(database, caplog, config):
    default = driver.emit(PROBLEM, "gridwise", arch="gfx942")
    tune(database, config)
    assert driver.emit(PROBLEM, "gridwise", arch="gfx942") == default
    assert f"the tuning database's {config} does not fit, so the default is used" in caplog.text


def test_without_a_compiler_a_row_takes_the_tuners_program_or_the_default(database):
    tiling(PROBLEM), tiling(PROBLEM, perf_config="rock:v1:blockN=48,keyWaves=1")
    code = f"import rockgen; print(rockgen.compile(rockgen.{PROBLEM!r}, arch='gfx942').report['attentions'])"
    for size, is_cached in ((48, True), (80, False)):
        tune(database, f"rock:v1:blockN={size},keyWaves=1")
        assert (f"'blockN': {size}" in run_python(code, without=["torch_mlir"])) == is_cached


def test_attention_uses_the_row_of_its_shape(database):
    tune(
        database, "rock:v1:blockN=7", parse_problem("-transK -seq_len_q 5 -seq_len_k 96 -head_dim_qk 32 -head_dim_v 32")
    )
    code = """
        import logging, sys, numpy as np, rockgen
        logging.basicConfig(stream=sys.stdout)
        q, k = np.ones((1, 1, 5, 32), np.float16), np.ones((1, 1, 96, 32), np.float16)
        print(rockgen.attention(q, k, k, arch="gfx942").mean())
    """
    printed = run_python(code)
    assert "blockN=7 does not fit" in printed and printed.endswith("1.0")


def test_attention_prefers_the_row_of_its_features(database):
    q, pool = np.ones((2, 4, 1, 32), np.float16), np.ones((9, 16, 2, 32), np.float16).swapaxes(1, 2)
    paged = {"block_table": np.zeros((2, 6), np.int32), "last_valid_kv_index": [70, 3], "arch": "gfx942"}

    def tile_keys(**keywords):
        program = rockgen.compile_attention(q, pool, pool.copy("K"), **paged, **keywords)
        return program.report["attentions"][0]["tiling"]["blockN"]

    flags = f"{FLAGS},8 -g 2 -num_heads_q 4 -num_heads_kv 2 -seq_len_q 1"
    problem = parse_problem(f"{flags} -page_size 16 -pool_layout nhd -softcap 30")
    tune(database, "rock:v1:blockN=48,keyWaves=1", problem)
    tune(database, "rock:v1:blockN=80,keyWaves=1", parse_problem(flags))
    assert tile_keys(softcap=30) == tiling(problem)["blockN"] == 48
    assert tile_keys() == 80
    assert tile_keys(softcap=30, split_kv=2) not in (48, 80)


def test_a_database_of_the_first_release_opens_whole_and_its_rows_apply(database):
    text = Path(__file__).with_name("release-2cf6836.tsv").read_text()
    database.write_text(text)
    rows = [line.row for line in Database.read(str(database)).lines if line.row]
    assert len(rows) == 6
    for row in rows:
        problem = keyed_problem(row.vector, row.variant)
        assert (stated_key(problem), tuned_for(problem.spec)) == (row.vector, row.variant)
        assert "blockN = 48" in driver.emit(problem, "gridwise", arch=row.arch)
    tune(database, "rock:v1:", parse_problem(f"{FLAGS} -sinks"))
    assert database.read_text().startswith(text)
