"""Mutated rock ops are taken, or refused with a clear error."""

import pytest

import rockgen
from rockgen import driver
from rockgen.frontends.flags import parse_problem
from rockgen.tools import opt_main
from support import fuzzing
from support.fuzzing import FLAGS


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
