"""Mutated assembly is taken, or refused with a clear error."""

from dataclasses import replace

import numpy as np
import pytest

import rockgen
from rockgen.emulator import Memory, decode
from rockgen.frontends.flags import parse_problem
from support import fuzzing, small_kernels
from support.fuzzing import FLAGS

INPUTS = np.ones((2, 2, 64), np.float32)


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
