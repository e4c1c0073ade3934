"""Masks that a matcher has folded wrongly. What stays explicit runs in each target's own kernel."""

import numpy as np
import pytest

import rockgen
from support.ramp_graph import RampGraph

MASKS = {
    "window_with_another_p": (lambda g: (g.j > g.bound(6), g.j < g.bound(4) - 3), 3.5),
    "window_with_no_upper_bound": (lambda g: (g.j < g.bound(4) - 3,), 4),
    "clip_on_p": (lambda g: (g.j > (last := g.bound(7).minimum(4)), g.j < last - 3), 2.5),
}


def assert_means(chip, graph, means):
    program = rockgen.compile(graph.text, arch=chip)
    assert not program.plan.report["host_ops"]
    np.testing.assert_allclose(program(*graph.f.inputs)[..., 0].reshape(-1), means, atol=1e-5)


@pytest.mark.parametrize("name", MASKS)
def test_bounds_that_only_look_like_a_window(chip, name):
    graph, (masks, mean) = RampGraph(), MASKS[name]
    assert_means(chip, graph.hide(*masks(graph)), [mean])


def test_a_nearly_causal_constant(chip):
    graph, mask = RampGraph(rows=4, keys=4), np.where(np.tri(4), 0, -np.inf)
    mask[1, 2] = 0
    graph.scores += graph.f.const(mask, "f32")
    assert_means(chip, graph, [0, 1, 1, 1.5])
