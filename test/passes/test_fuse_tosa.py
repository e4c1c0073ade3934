"""Whole graphs: random work around an attention, and models of many layers."""

import numpy as np
import pytest

import rockgen
from rockgen.passes.match import elements
from rockgen.runtime.binding import measure
from support.drawn_work import DrawnWork
from support.fused_work import rms_norm, rotated
from support.matching import check_values
from support.tosa_text import Inputs


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.full] * (seed >= 6)) for seed in range(100)])
def test_random_work_around_an_attention(seed):
    work = DrawnWork(seed)
    program = rockgen.compile(work.text, arch=["gfx942", "gfx1100", "gfx950", "gfx1201", "gfx90a"][seed % 5])
    assert program.report["host_ops"] == [] and len(program.report["attentions"]) == 1
    check_values(work.text, work.inputs, program=program)


def model(layers):
    """Each layer has weights of its own."""
    f = Inputs()
    x, cos, sin = f.data(2, 8, 16), f.data(8, 16), f.data(8, 16)
    for _ in range(layers):
        normed = rms_norm(x, f.const(f.random.uniform(0, 1, 16), "f32"))
        x = (x + (rotated(normed, cos, sin) @ normed.mT).softmax() @ normed).map("tanh")
    return f.text(x), f.inputs


def test_more_layers_need_no_more_kernels_or_memory_and_only_linear_work(monkeypatch, empty_cache):
    built, own = [], elements.Elements._expand
    monkeypatch.setattr(elements.Elements, "_expand", lambda *args: built.append(1) or own(*args))
    few = rockgen.compile(model(6)[0], arch="gfx942")
    count, many = len(built), rockgen.compile(model(12)[0], arch="gfx942")
    assert len(many.kernels) > 1.9 * len(few.kernels) and len(built) - count < 2.2 * count
    assert len({kernel.name for kernel in many.kernels}) == len({kernel.name for kernel in few.kernels})
    assert measure(many.plan, {}).workspace_bytes == measure(few.plan, {}).workspace_bytes
    check_values(*model(6), program=few)


def test_a_long_chain_is_cut_into_kernels_of_bounded_size():
    f = Inputs()
    x = f.data(2, 8)
    for _ in range(10):
        x = rms_norm(x, f.data(8)).map("tanh")
    program = rockgen.compile(f.text(x), arch="gfx942")
    assert max(len(fused["reductions"]) for fused in program.report["fused"]) == 6 and len(program.kernels) <= 3
    check_values(f.text(x), f.inputs, program=program)


def test_a_tensor_that_is_read_at_ever_more_places_is_stored():
    f = Inputs()
    x = f.data(40)
    for _ in range(14):
        x = (x.slice(0, 1, x.shape[0] - 1) + x.slice(0, 0, x.shape[0] - 1).reverse(0)) * 0.5
    program = rockgen.compile(f.text(x), arch="gfx942")
    assert 1 < len(program.kernels) < 6
    check_values(f.text(x), f.inputs, program=program)


def test_the_report_names_what_is_left_on_the_host():
    f = Inputs()
    text = f.text((f.data(8) * 2).cast("f64").map("exp").cast("f32") + 1)
    program = rockgen.compile(text, arch="gfx942")
    assert program.report["host_ops"] == ["tosa.exp"] and len(program.kernels) == 2
    np.testing.assert_allclose(program(*f.inputs), np.exp(2 * f.inputs[0]) + 1, rtol=1e-6)
