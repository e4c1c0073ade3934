"""Mutated input is taken, or refused with a RockgenError. --full tries ten times as much."""

import hashlib
import json
import struct
from collections import Counter
from dataclasses import replace
from random import Random

import numpy as np
import pytest

import rockgen
from rockgen import driver
from rockgen.aot import c_files
from rockgen.emulator import Memory, decode
from rockgen.errors import Unsupported
from rockgen.frontends.flag_syntax import parse
from rockgen.frontends.flags import parse_problem
from rockgen.passes.planning.tiling import PerfConfig
from rockgen.program import saved
from rockgen.tools import opt_main
from rockgen.tools.rockgen_main import ALL_FLAGS
from support import fuzzing, small_kernels

FLAGS = (
    "-t bf16 -g 2 -num_heads_q 4 --num_heads_kv=2 -seq_len_q 3 -seq_len_k 40 -head_dim_qk 16 -head_dim_v 16 -transK "
    "true -last_valid_kv_index 5,39 -sliding_window_look_back 7 -prefix_offset 1,-2 -scale 0.5 -with-attn-bias"
)
CONFIG = "rock:v1:blockM=16,blockN=64,blockD=32,blockDv=32,waves=4,keyWaves=4,matrix=16x16x16,stages=1,splits=2"
INPUTS = np.ones((2, 2, 64), np.float32)


@pytest.fixture
def fuzz(full):
    def run(count, mutate, use, refusal=rockgen.RockgenError):
        """Both outcomes must occur, or the mutations test nothing."""
        outcomes, faults = Counter(), {}
        for seed in range(count * (10 if full else 1)):
            mutant = mutate(Random(seed))
            try:
                use(mutant)
                outcomes["taken"] += 1
            except refusal:
                outcomes["refused"] += 1
            except Exception as error:
                place = pytest.ExceptionInfo.from_exception(error).traceback[-1]
                faults.setdefault(f"{place.path}:{place.lineno + 1}", f"seed {seed}: {error!r:.300}")
        assert not faults, "\n".join(map(": ".join, faults.items()))
        assert outcomes["taken"] and outcomes["refused"]

    return run


def test_problem_flags(fuzz):
    fuzz(1500, lambda random: fuzzing.mutated_text(random, FLAGS), lambda text: parse_problem(text).arguments)


def test_command_flags(fuzz):
    line = "-arch gfx942 -num_cu 3 -rand 5 -rand_min -1.5 --kernel-repeats=2 -RMS_threshold 0.1 --emit=asm -pv false"
    fuzz(500, lambda random: fuzzing.mutated_text(random, line).split(" "), lambda words: parse(words, ALL_FLAGS))


@pytest.mark.parametrize(
    "config", [CONFIG, "attn:v2:32,64,128,8,32,32,4,1,1,2,1", "attn:mPerBlockG0=64,nPerBlockG0=32"]
)
def test_the_syntax_of_perf_config(fuzz, config):
    fuzz(500, lambda random: fuzzing.mutated_text(random, config), PerfConfig.parse, Unsupported)


@pytest.mark.parametrize("arch", ["gfx942", "sm_90a"])
def test_the_values_of_perf_config(fuzz, arch):
    rock = driver.emit(parse_problem(FLAGS), "rock")
    names = ["blockM", "blockN", "blockD", "blockDv", "waves", "keyWaves", "stages", "packedHeads", "splits"]

    def mutate(random):
        sizes = [f"{name}={random.choice([*fuzzing.NUMBERS[1:12], 999999])}" for name in random.sample(names, 2)]
        return ",".join(sizes[: random.randint(1, 2)] + random.sample(["warpgroups=1", "balanced=1", "", ""], 1))

    fuzz(30, mutate, lambda config: driver.emit(rock, "gridwise", arch=arch, perf_config=config))


@pytest.mark.parametrize(("stage", "count"), [("rock", 40), ("gridwise", 40)])
def test_attributes_of_rock_ops(fuzz, stage, count, tmp_path, capsys):
    text = driver.emit(parse_problem(FLAGS), stage, arch="gfx942", perf_config="splits=2")

    def use(mutant):
        (tmp_path / "in.mlir").write_text(mutant)
        status = opt_main.main([str(tmp_path / "in.mlir"), "--rock-to-gridwise", "--gridwise-to-gpu"])
        errors = capsys.readouterr().err
        assert "Traceback" not in errors and "Error:" not in errors and bool(status) == ("error" in errors), errors
        if status:
            raise rockgen.RockgenError(errors)

    fuzz(count, lambda random: fuzzing.mutated_attribute(random, text), use)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_saved_programs_with_a_valid_checksum(fuzz, is_dynamic):
    program = small_kernels.dynamic_program() if is_dynamic else rockgen.compile(small_kernels.two_launches())
    data = saved.encode(program.plan)
    end = 20 + struct.unpack_from("<Q", data, 12)[0]

    def mutate(random):
        header = json.dumps(fuzzing.mutated_json(random, json.loads(data[20:end]))).encode()
        body = data[:12] + struct.pack("<Q", len(header)) + header + data[end:-32]
        return body + hashlib.sha256(body).digest()

    def use(mutant):
        loaded = rockgen.Program(saved.decode(mutant, "saved"))
        assert repr(loaded) and isinstance(loaded.report, dict)
        if not is_dynamic:
            c_files(loaded, "name")
        loaded(*INPUTS, **({"factor": 2} if is_dynamic else {}))

    fuzz(400, mutate, use)


def test_assembly(fuzz):
    plan = rockgen.compile(small_kernels.two_launches()).plan
    (kernel,) = {step.kernel.assembly for step in plan.steps}

    def use(mutant):
        steps = tuple(replace(step, kernel=replace(step.kernel, assembly=mutant)) for step in plan.steps)
        rockgen.Program(replace(plan, steps=steps))(*INPUTS)

    fuzz(500, lambda random: fuzzing.mutated_lines(random, kernel, r"^\s*(\w|\.amd|- \.|\.\w+:)"), use)


@pytest.mark.parametrize("arch", ["gfx950", "gfx1201"])
def test_the_instructions_of_an_attention(fuzz, arch):
    """Each mutant runs as the whole of the kernel's code."""
    (kernel,) = rockgen.compile(parse_problem(f"{FLAGS} -split_kv 1"), arch=arch).kernels
    lines = kernel.assembly.split("\n")
    code = [at for at, line in enumerate(lines) if line.startswith("\t") and line[1].isalpha()]
    before, after = "\n".join(lines[: code[0]]), "\n".join(lines[code[-1] :])
    kinds = list({lines[at].split()[0]: lines[at] for at in code}.values())
    size = int(after.partition(".amdhsa_kernarg_size")[2].split()[0])

    def use(line):
        decode(f"{before}\n{line}\n\ts_endpgm\n{after}").launch(Memory(), bytes(size), (1, 1, 1), kernel.block)

    fuzz(300, lambda random: fuzzing.mutated_text(random, random.choice(kinds)), use)
