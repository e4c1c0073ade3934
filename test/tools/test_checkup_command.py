"""rockgen-checkup with no GPU. test/runtime/on_fake_hip.py runs it on one."""

import getpass
import platform

import pytest

from rockgen.bench.checkup import without_private_data
from rockgen.runtime.device import DeviceError
from rockgen.tools import checkup_main


def test_with_no_gpu_the_page_says_why_and_names_no_folder(tmp_path, monkeypatch, capsys):
    def refuse(vendor):
        raise DeviceError(f"cannot open /home/some one/{vendor}/libdriver.so.1: no such file")

    monkeypatch.setattr(checkup_main, "current_device", refuse)
    monkeypatch.chdir(tmp_path)
    assert checkup_main.main([]) == 1
    page = (tmp_path / "rockgen-checkup.md").read_text()
    assert page == capsys.readouterr().out
    assert "NVIDIA: cannot open .../libdriver.so.1: no such file. AMD:" in page
    assert "some one" not in page and platform.python_version() in page


def test_the_users_name_and_the_machines_are_left_out(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "lab-7")
    assert without_private_data("ada@lab-7 has no adapter at 1/2 rate") == "...@... has no adapter at 1/2 rate"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-shapes nothing", "no shape matches"),
        ("-arch gfx1", "unknown arch"),
        ("-compile-ahead", "needs -arch"),
        ("-o no/such/folder/page.md", "no/such/folder"),
    ],
)
def test_bad_flags_are_refused_before_any_work(arguments, message, capsys):
    assert checkup_main.main(arguments.split()) == 1
    assert message in capsys.readouterr().err
