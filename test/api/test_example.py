import runpy
from pathlib import Path

import pytest

pytest.importorskip("torch_mlir")


def test_the_continuous_batch_is_right_and_frees_pages_behind_the_window(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "serve_paged.py"), run_name="__main__")
    *steps, last = capsys.readouterr().out.splitlines()
    assert last == "every token matches the plain formula; 10 pages are free again"
    assert "a at 41, c at 32, d at 54: 8 of 10 pages in use" in steps
