"""Ramp data: Q = 0 and V[j, :] = j, so O is the mean index of the kept keys and LSE is the log of their count."""

import numpy as np

import rockgen
from rockgen.frontends.flags import parse_problem
from rockgen.verify.data import logical, problem_inputs
from rockgen.verify.harness import run_program
from rockgen.verify.problems import check_problem, logical_results


class Compiled:
    """The problem that `flags` describe, compiled for `arch`. Head dims are 32 unless the flags say otherwise."""

    def __init__(self, arch, flags, perf_config=None):
        self.problem = parse_problem(f"-head_dim_qk 32 -head_dim_v 32 {flags}")
        self.program = rockgen.compile(self.problem, arch=arch, perf_config=perf_config)

    def run(self, inputs):
        return run_program(self.program, inputs)

    def random(self):
        """The arguments by name."""
        return dict(zip((buffer.name for buffer in self.problem.arguments), problem_inputs(self.problem), strict=True))

    def ramp(self):
        arrays = self.random()
        views = logical(self.problem, arrays)
        views["q"][:] = 0
        views["v"][:] = np.arange(self.problem.seq_len_k)[:, None]
        return arrays

    def results(self, arrays):
        """O as [B,Hq,S,Sq,Dv] and LSE as [B,Hq,S,Sq]."""
        return logical_results(self.problem, self.run(list(arrays.values())))

    def assert_rows(self, arrays, means, counts=None):
        """Every column of each row of O, in order, holds its entry of `means`."""
        outputs, lses = self.results(arrays)
        rows = outputs.reshape(-1, self.problem.head_dim_v)
        np.testing.assert_allclose(rows, np.broadcast_to(np.reshape(means, (-1, 1)), rows.shape), rtol=2**-10)
        if counts is not None:
            with np.errstate(divide="ignore"):
                np.testing.assert_allclose(lses.reshape(-1), np.log(counts), rtol=2**-10, atol=1e-6)

    def assert_verifies(self):
        """What -pv checks: random data, and data that shows one wrong key."""
        outcome = check_problem(self.problem, self.run)
        assert outcome.passed, outcome.reasons
