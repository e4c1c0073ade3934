"""What a sweep draws, and how it shrinks."""

import shlex
from collections import Counter
from dataclasses import replace

from rockgen import Problem
from rockgen.frontends.flag_syntax import parse
from rockgen.frontends.flags import DYNAMIC_FLAGS, PROBLEM_FLAGS, STATIC_FLAGS, problem_from_values
from rockgen.frontends.problem_fields import DIFFERENTIABLE, NO_GRADIENT
from rockgen.passes.planning.backward_plan import BackwardTiling
from rockgen.passes.planning.choose import choose_plan
from rockgen.passes.planning.tile_kinds import wants_kinds
from rockgen.passes.planning.tiling import FIELD_NAMES, PerfConfig
from rockgen.passes.targets import TARGETS
from rockgen.tools.rockgen_main import ALL_FLAGS
from rockgen.verify.sweep.drawing import Sample, draw
from rockgen.verify.sweep.shrinker import shrink

SAMPLES = [draw(7, number, list(TARGETS.values())) for number in range(1500)]
BACKWARD = [draw(7, number, list(TARGETS.values()), backward=True) for number in range(600)]
# These change no kernel, or are another spelling of flags that are drawn.
NOT_DRAWN = {"operation", "populate", "softmax_dtype", "cu_seqlens"}


def test_every_sample_is_valid_and_is_a_rockgen_command():
    for sample in SAMPLES + BACKWARD:
        values = parse(shlex.split(replace(sample, choices=sample.wishes).command)[1:], ALL_FLAGS).values
        assert values["pv"] and values["arch"] == sample.arch and values["rand"] == sample.data["rand"]
        assert problem_from_values(values, []) == sample.problem


def test_every_flag_target_and_tuning_choice_is_drawn():
    drawn = Counter(name for sample in SAMPLES for name in (*sample.problem.given, *sample.wishes, sample.arch))
    wanted = {flag.key for flag in (*STATIC_FLAGS, *DYNAMIC_FLAGS)} - NOT_DRAWN | {*FIELD_NAMES, *TARGETS}
    assert [name for name in wanted if drawn[name] < 10] == []
    dynamic = [sample.problem for sample in SAMPLES if sample.problem.dynamic]
    assert any(problem.dtype == "i8" and problem.with_attn_scale for problem in dynamic)


def test_every_flag_that_has_a_gradient_is_drawn_for_the_backward_pass():
    drawn = Counter(name for sample in BACKWARD for name in (*sample.problem.given, *sample.wishes))
    refused = {*NO_GRADIENT, "pool_layout", "kv_scale_group", "linear_eps", "split_kv", "return_lse"}
    wanted = {flag.key for flag in PROBLEM_FLAGS} - NOT_DRAWN - refused | {*BackwardTiling.field_names(), "dqApartKeys"}
    assert [name for name in wanted if drawn[name] < 10] == []
    assert {name for sample in BACKWARD for name in sample.problem.gradients_of or ()} == set(DIFFERENTIABLE)
    assert all(sample.problem.call.spec.operation == "attention_backward" for sample in BACKWARD[:100])


def test_hoppers_rarer_kernels_are_each_drawn_often():
    target, reached = TARGETS["sm_90a"], Counter()
    problems = [draw(0, number, [target]).problem for number in range(500)]
    for problem in problems:
        if problem.dynamic and not (problem.linear or problem.top_k):
            plan = choose_plan(problem.call.spec.typical(), target, PerfConfig({}))
            reached[type(plan).__name__] += 1
            if wants_kinds(replace(plan, attention=problem.call.spec), PerfConfig({})):
                reached["mixed" if problem.cu_seqlens_q else "ragged"] += 1
    assert min(reached[path] for path in ("Fp8Plan", "LatentPlan", "mixed", "ragged")) >= 5, reached


def test_lengths_favour_tile_edges():
    lasts = [last for sample in SAMPLES for last in sample.problem.last_valid_kv_index or () if last > 32]
    assert sum(last % 16 in (15, 0, 1) for last in lasts) > len(lasts) / 2  # Chance alone gives 0.19.


def test_a_sample_depends_on_its_seed_and_number_alone():
    targets = list(TARGETS.values())
    assert draw(7, 1234, targets) == SAMPLES[1234] != draw(8, 1234, targets)


def test_shrinking_keeps_only_what_the_fault_needs():
    def fails(sample):
        lasts = sample.problem.last_valid_kv_index or ()
        return sample.problem.trans_v and sample.choices.get("waves") == 2 and any(p % 64 == 63 for p in lasts)

    sizes = {
        "num_heads_q": 6,
        "num_heads_kv": 3,
        "seq_len_q": 50,
        "seq_len_k": 900,
        "head_dim_qk": 96,
        "head_dim_v": 32,
    }
    masks = {"last_valid_kv_index": [5, 831, 700], "sliding_window_look_back": 800, "cu_seqlens_q": [0, 9, 9, 50]}
    flags = {"dtype": "bf16", "g": 3, **sizes, **masks, "trans_v": True, "sinks": True}
    sample = Sample("gfx942", Problem(**flags), {"num_cu": 3}, {"rand": 5}, choices={"blockN": 32, "waves": 2})
    assert shrink(sample, fails).command == (
        "rockgen -arch gfx942 -seq_len_q 1 -seq_len_k 64 -head_dim_qk 32 -head_dim_v 32 -last_valid_kv_index 63 "
        "-transV -perf_config waves=2 -pv"
    )
