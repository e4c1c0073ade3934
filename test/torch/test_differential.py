"""Random programs through torch.compile(backend="rockgen"), against eager. `--programs 0:2000` runs more of them."""

import torch

import rockgen.torch  # noqa: F401
from support.drawn_programs import draw


def pytest_generate_tests(metafunc):
    first, _, stop = metafunc.config.getoption("--programs").rpartition(":")
    metafunc.parametrize("seed", range(int(first or 0), int(stop)))


def test_agrees_with_eager_wherever_that_is_finite(seed, calls, caplog):
    program = draw(seed)
    eager, compiled = program.function(), torch.compile(program.function(), backend="rockgen", dynamic=program.dynamic)
    for number, call in enumerate(program.calls):
        ours, theirs = program.inputs(number), program.inputs(number)
        found, wanted = compiled(*ours), eager(*theirs)
        finite = wanted.isfinite()

        def message(text, call=call):
            return f"{text}\n{program.source}dynamic={program.dynamic}, {call}"

        # A score near -1e4 has steps of 1e-3 in f32, so a rounding moves the weights of an all-fill row so far.
        tolerance = 4e-3 if "1e4" in program.source else 1e-4
        torch.testing.assert_close(found[finite], wanted[finite], atol=tolerance, rtol=tolerance, msg=message)
        torch.testing.assert_close(ours, theirs, msg=message)
    assert calls or "stays with PyTorch" in caplog.text, program.source
