"""Mutated flags are taken, or refused with a clear error."""

from rockgen.frontends.flag_syntax import parse
from rockgen.frontends.flags import parse_problem
from rockgen.tools.rockgen_main import ALL_FLAGS
from support import fuzzing
from support.fuzzing import FLAGS


def test_problem_flags(fuzz):
    fuzz(1500, lambda random: fuzzing.mutated_text(random, FLAGS), lambda text: parse_problem(text).arguments)


def test_command_flags(fuzz):
    line = "-arch gfx942 -num_cu 3 -rand 5 -rand_min -1.5 --kernel-repeats=2 -RMS_threshold 0.1 --emit=asm -pv false"
    fuzz(500, lambda random: fuzzing.mutated_text(random, line).split(" "), lambda words: parse(words, ALL_FLAGS))
