"""rockgen-tune: the real thing on one small problem, and its bookkeeping with stand-in candidates."""

import math
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest

import rockgen
from rockgen import RockgenError
from rockgen.driver import cached_plan
from rockgen.driver.database import Database
from rockgen.driver.options import Options
from rockgen.frontends.flags import parse_problem
from rockgen.passes.planning.tiling import PerfConfig
from rockgen.tools.tune_main import main
from rockgen.tuning import estimates, timing, tuner
from rockgen.tuning.judges import Cycles, Times
from rockgen.workers import Failure, Workers
from support import gpu
from support.processes import run_python
from support.tuning_faults import trial

FLAGS = "-transK -seq_len_q 16 -seq_len_k 32 -head_dim_qk 16 -head_dim_v 16 -split_kv 1"
PROBLEM = parse_problem(FLAGS)
OPTIONS = Options("gfx942")


def rows(database):
    return [line.row for line in Database.read(str(database)).lines if line.row]


def test_without_a_gpu_the_row_is_an_estimate_that_compiling_uses(database, capfd, tmp_path):
    (tmp_path / "list").write_text(f"-t f16 {FLAGS}\n")
    assert main([str(tmp_path / "list"), "-arch", "gfx90a", "-j", "1"]) == 0
    output, [row] = capfd.readouterr(), rows(database)
    assert (row.is_estimate, row.tflops) == (True, None)
    assert "estimate;" in output.out and "TFlops" not in output.out and "dropped" not in output.err
    used = rockgen.compile(PROBLEM, arch="gfx90a").report["attentions"][0]["tiling"]
    assert PerfConfig.parse(row.config).choices["block_n"] == used["blockN"]

    # The space and the outcomes are in the cache, so a machine without a compiler can finish the job.
    database.unlink()
    code = f"from rockgen.tools.tune_main import main; main({FLAGS.split()} + ['-arch', 'gfx90a']) and exit(1)"
    (tmp_path / "torch_mlir.py").write_text("raise ModuleNotFoundError(name='torch_mlir')")
    run_python(code, PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
    assert rows(database) == [row]


def test_a_dynamic_problem_is_tuned_with_its_features(database, capfd, monkeypatch):
    flags = "-seq_len_k 4000 -head_dim_qk 16 -head_dim_v 16 -page_size 16 -cu_seqlens_q 0,1,3 -first_valid_kv_index 0,9"
    monkeypatch.setattr(tuner, "list_space", lambda *_: ["rock:v1:splits=1", "rock:v1:splits=7"])
    assert main([*flags.split(), "-arch", "gfx942", "-j", "1"]) == 0
    [row] = rows(database)
    assert (
        "-page_size 16" in row.vector
        and row.variant == "auto-split+lengths"
        and not capfd.readouterr().err.count("dropped")
    )
    assert rockgen.compile(parse_problem(flags), arch="gfx942").report["attentions"][0]["tiling"]["splits"] == 7


def test_a_candidate_with_wrong_results_is_refused(monkeypatch):
    def scaled_wrongly(source, options):
        return cached_plan(replace(source, content=replace(source.content, scale=1.1)), options)

    monkeypatch.setattr(estimates, "cached_plan", scaled_wrongly)
    with pytest.raises(RockgenError, match="wrong results"):
        estimates.estimate(PROBLEM, OPTIONS)


def test_the_estimate_sees_a_decode_that_leaves_the_chip_idle():
    problem = parse_problem("-transK -seq_len_q 1 -seq_len_k 65536 -head_dim_qk 16 -head_dim_v 16")
    one, many = (estimates.estimate(problem, replace(OPTIONS, perf_config=f"splits={count}")) for count in (1, 32))
    assert one > 10 * many


def test_the_estimate_sees_when_instructions_issue():
    """The two schedules have the same tiles, and nearly the same count of instructions."""
    problem = parse_problem("-t bf16 -transK -g 304 -seq_len_q 256 -seq_len_k 4096 -head_dim_qk 128 -head_dim_v 128")
    configs = (replace(OPTIONS, perf_config=f"waves=8,pingPong={on}") for on in (0, 1))
    in_phase, out_of_phase = (estimates.estimate(problem, options) for options in configs)
    assert in_phase > 1.25 * out_of_phase
    # Two waves of a SIMD, with 64 products of 32 cycles each, in 64 tiles and a prologue.
    assert out_of_phase == pytest.approx(2 * 64 * 32 * 65.5, rel=0.03)


class StandIns(Cycles):
    """A candidate's name says what it does."""

    log = None

    def trials(self, problem, configs, deadline):
        return self.workers.run({config: partial(trial, config, self.log) for config in configs}, deadline)


@pytest.fixture
def tune(database, empty_cache, monkeypatch):
    with closing(Workers(2, 60)) as workers:

        def run(configs, progress=lambda *_: None, deadline=math.inf, log=None):
            monkeypatch.setattr(tuner, "list_space", lambda *_: configs)
            judge = StandIns(OPTIONS, workers)
            judge.log = log
            return tuner.Tuner(judge, str(database), "quick").tune(PROBLEM, deadline, progress)

        yield run


def test_the_best_correct_candidate_wins_and_failures_are_reported(tune, database):
    failures = []
    tune(["100", "crash", "wrong", "70", "50", "oops"], lambda *report: failures.append(report[2]))
    assert [row.config for row in rows(database)] == ["50"]
    reasons = dict(filter(None, failures))
    assert reasons.pop("oops").startswith("ValueError: ")
    assert reasons == {"crash": "crashed (Aborted)", "wrong": "wrong results"}


def test_a_small_estimated_gain_keeps_the_default_and_no_pass_writes_no_row(tune, database):
    with pytest.raises(RockgenError, match="no candidate passed; the default failed with: wrong results"):
        tune(["wrong"])
    assert rows(database) == []
    assert tune(["100", "95"]).choice.config == "100"


def test_neither_a_killed_worker_nor_a_full_disk_counts_against_a_candidate(tune, tmp_path):
    log = tmp_path / "log"
    for _ in range(2):
        result = tune(["100", "killed", "crash"], log=log)
        assert (result.tried, result.total) == (2, 3)
        with pytest.raises(RockgenError, match=r"^cannot write /dev/full: No space left on device$"):
            tune(["100", "full"], log=log)
    assert sorted(log.read_text().split()) == ["100", "crash", "full", "full", "killed", "killed"]


def test_a_job_that_hangs_is_ended_and_the_next_one_runs():
    with closing(Workers(1, 60)) as workers:
        first = workers.run_one(partial(trial, "pid"))
        workers.timeout = 0.1
        assert workers.run_one(partial(trial, "hang")) == Failure("no end after 0.1 s", "timeout")
        workers.timeout = 60
        assert workers.run_one(partial(trial, "pid")) != first
    with pytest.raises(ProcessLookupError):
        os.kill(first, 0)


def test_a_spent_budget_keeps_the_best_so_far_and_a_later_run_tries_only_the_rest(tune, database, tmp_path):
    assert tune(["100"], deadline=0).choice is None

    def interrupt(done, *_):
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tune(["100", "60", "hang"], interrupt)
    result = tune(["100", "60", "30"], deadline=0)
    assert (result.choice.config, result.tried, result.total) == ("60", 2, 3)
    assert tune(["100", "60", "30"], log=tmp_path / "log").choice.config == "30"
    assert tune(["100", "60", "30"], log=tmp_path / "log") is None
    assert (tmp_path / "log").read_text() == "30\n"
    assert [row.config for row in rows(database)] == ["30"]


def test_a_writer_killed_at_any_moment_leaves_every_earlier_row(database):
    code = f"""
from rockgen.driver.database import *
for g in range(1, 10**6):
    add_row({str(database)!r}, Chip.named(None), f"-p -g {{g}} -seq_len_k {{g}}", "auto-split", "rock:v1:", 1.0)
    print(g, flush=True)
"""
    for delay in (0, 0.0007, 0.003):
        database.unlink(missing_ok=True)
        with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as writer:
            writer.stdout.readline()
            time.sleep(delay)
            writer.send_signal(signal.SIGKILL)
            acknowledged = 1 + len(writer.stdout.readlines())
        assert len(rows(database)) - acknowledged in (0, 1)


@pytest.mark.parametrize(
    ("rival", "winner"),
    [([90, 91, 90], "rival"), ([99.5, 99.5, 99.5], "default"), ([90, 90, 104], "default"), ([120] * 3, "default")],
)
def test_a_timed_winner_must_beat_the_default_again_beyond_noise(rival, winner):
    class Gpu:
        def run_one(self, job):
            return [{"default": [100, 100, 100], "rival": rival}[options.perf_config] for options in job.args[1]]

    choice = Times(OPTIONS, None, Gpu(), "card").choose(PROBLEM, {"default": 100, "rival": 50}, "default")
    assert choice.config == winner
    assert choice.tflops == pytest.approx(2 * 16 * 32 * 32 / choice.cost / 1e6) and choice.cost >= 90


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give a problem's flags"),
        ("list -seq_len_q 3", "cannot go with the file 'list'"),
        ("missing.txt", "cannot read missing.txt"),
        (f"{FLAGS} --budget 0", "a positive number of seconds"),
        (f"{FLAGS} -arch sm_90a --estimate", "sm_90a has no emulator"),
        (f"{FLAGS} -arch gfx942 --db .", "cannot read .: Is a directory"),
    ],
    ids=range(6),
)
def test_bad_arguments(capfd, flags, message):
    assert main(flags.split()) == 1
    assert message in capfd.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        "-causal",
        "-prefix_offset 9,-4 -causal_look_back 5",
        "-prefix_offset 20,3 -causal_look_back 11 -last_valid_kv_index 25,6 -sliding_window_look_back 7",
        "-last_valid_kv_index 0,29",
    ],
)
def test_the_work_counts_the_keys_that_the_reference_keeps(flags):
    from rockgen.verify.data import problem_inputs
    from rockgen.verify.problems import reference_of

    problem = parse_problem(f"-g 2 -num_heads_q 3 -seq_len_q 37 -seq_len_k 30 -head_dim_qk 2 -head_dim_v 3 {flags}")
    assert problem.spec.flops(problem.lengths) == 2 * 5 * reference_of(problem, problem_inputs(problem)).kept_keys.sum()


@pytest.mark.parametrize(
    "flags",
    [
        "-t bf16 -transQ -transO -with-attn-bias -transBias -prefix_offset=-3,30 -causal_look_back 40",
        "-t i8 -with-attn-scale -last_valid_kv_index 69,3 -return_lse -split_kv 2",
        "-page_size 10 -kv_type e4m3 -kv_scale tensor -cu_seqlens_q 0,9,70 -bottom_right -sinks -return_lse",
    ],
)
def test_the_check_for_large_problems_passes_a_kernel_and_nothing_near_it(flags):
    pytest.importorskip("torch")
    from rockgen.tuning.checker import Checker

    sizes = "-g 2 -num_heads_q 4 -num_heads_kv 2 -seq_len_q 70 -seq_len_k 70 -head_dim_qk 16 -head_dim_v 16"
    problem = parse_problem(f"{sizes} {flags}")
    checker = Checker(problem, "cpu")
    checker.poison()
    with pytest.raises(RockgenError, match="never written"):
        checker.check()
    checker.run(partial(rockgen.compile(problem, arch="gfx942").emulate, sanitize=False))
    checker.check()
    output = checker.results[0]
    sampled = {
        place[1:] for place in zip(*(index.tolist() for index in checker.sampled.where), strict=True) if not place[0]
    }
    unsampled = next(row for row in range(40, 70) if (0, row) not in sampled)
    rows = output[0, 0] if problem.dynamic else output[: problem.splits].transpose(0, 2 if problem.trans_o else 1)
    for row, against in ((unsampled, "an earlier candidate"), (69, "the reference")):
        rows[row] *= 1.2
        with pytest.raises(RockgenError, match=against):
            checker.check()


@pytest.mark.gpu
def test_on_a_gpu_the_row_is_measured(database, request):
    flags = [*FLAGS.split(), "-arch", gpu.ARCH]
    if request.config.getoption("--compile-ahead"):
        timing.prepare(PROBLEM, Options(gpu.ARCH), load=False)
        assert main([*flags, "--compile-only"]) == 0
    gpu.cuda_torch()
    assert timing.microseconds(PROBLEM, Options(gpu.ARCH)) > 0
    pytest.importorskip("pebble")
    assert main(flags) == 0
    [row] = rows(database)
    assert row.tflops > 0 and not row.is_estimate
