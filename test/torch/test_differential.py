"""Random programs through torch.compile(backend="rockgen"), against eager. `--programs 0:2000` runs more of them."""

import torch

import rockgen.torch  # noqa: F401
from support.drawn_programs import draw

ONCE_FAILED = (626, 636, 681, 1722)


def pytest_generate_tests(metafunc):
    first, _, stop = metafunc.config.getoption("--programs").rpartition(":")
    seeds = range(int(first or 0), int(stop))
    metafunc.parametrize("seed", seeds if first else sorted({*seeds, *ONCE_FAILED}))


def tolerance_of(program, number, wanted):
    """In 16 bits eager rounds every step and a kernel does not, so it grows with eager's own error in that row."""
    # A score near -1e4 has steps of 1e-3 in f32, so a rounding moves the weights of an all-fill row so far.
    relative = max(4e-3 if "1e4" in program.source else 1e-4, 4 * torch.finfo(program.dtype).eps)
    relative = max(relative, 2 * torch.finfo(wanted.dtype).eps)
    error = (program.function()(*program.inputs(number, torch.float32)) - wanted).abs().nan_to_num(0, 0, 0)
    return relative * (1 + wanted.abs()) + 2 * error.amax(-1, keepdim=True)


def test_agrees_with_eager_wherever_that_is_finite(seed, calls, caplog, record_property):
    program = draw(seed)
    eager, compiled = program.function(), torch.compile(program.function(), backend="rockgen", dynamic=program.dynamic)
    for number, call in enumerate(program.calls):
        ours, theirs = program.inputs(number), program.inputs(number)
        found, wanted = compiled(*ours), eager(*theirs)
        case = f"{program.source}{program.dtype}, dynamic={program.dynamic}, {call}"
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), case
        error = (found.float() - wanted).abs()
        is_right = (error <= tolerance_of(program, number, wanted)) | ~wanted.isfinite()
        assert is_right.all(), f"off by {error[~is_right].max()}:\n{case}"
        torch.testing.assert_close(ours, theirs, msg=case)
    record_property("kernel_calls", len(calls))
    assert calls or "stays with PyTorch" in caplog.text, program.source
