"""Options and fixtures for all tests.

A test that takes `arch` runs on gfx942, in the emulator, and on a GPU for sm_90a. So does one that takes `chip`, and a
share of its cases also runs on another AMD target. With --full every case runs on every family.

Tests marked `gpu` are skipped without one. To run them on a GPU machine that has no compiler, share ROCKGEN_CACHE_DIR
between these two commands:

    pytest -m gpu --compile-ahead       # with the compiler
    python -m pytest -m gpu             # with the GPU
"""

import gc
import importlib.util
import os
import re
import shutil
import tempfile
from collections import Counter
from random import Random

import pytest

from rockgen import RockgenError
from rockgen.passes.targets import DEFAULT_TARGET, lookup
from support import compile_ahead, gpu

# One of each family. The others differ from these only in their records.
MAIN_TARGETS = ("gfx908", "gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201", "gfx1250", gpu.ARCH)
ALWAYS = (DEFAULT_TARGET.name, gpu.ARCH)
CHIPS = (*MAIN_TARGETS, "gfx1102", "gfx1151")  # With fewer registers, and with other hazards.
OTHERS = [name for name in CHIPS if name not in ALWAYS]
EVERY = 2  # One case in so many of a test that takes `chip` runs on one of the others.


def pytest_addoption(parser):
    parser.addoption("--arch", help="the targets of the tests that take `arch`, with commas")
    parser.addoption("--full", action="store_true", help="run every case on every target, however long it takes")
    parser.addoption(
        "--programs", default="4", help="how many random PyTorch programs to try, or FIRST:STOP of their seeds"
    )
    parser.addoption(
        "--compile-ahead", action="store_true", help="with no GPU: put what the GPU tests need in ROCKGEN_CACHE_DIR"
    )


def pytest_configure(config):
    gc.set_threshold(30_000)  # Compiling makes many objects, and by default much of its time goes to collecting.
    os.environ["ROCKGEN_TUNING_DB"] = os.devnull  # A developer's own rows would change what the tests compile.
    config.addinivalue_line("markers", f"gpu: needs an {gpu.ARCH} GPU")
    config.addinivalue_line("markers", "full: a further case, which runs only with --full")
    if not os.environ.get("ROCKGEN_CACHE_DIR"):
        if config.getoption("--compile-ahead"):
            raise pytest.UsageError("--compile-ahead needs ROCKGEN_CACHE_DIR")
        directory = os.environ["ROCKGEN_CACHE_DIR"] = tempfile.mkdtemp(prefix="rockgen-test-cache-")
        config.add_cleanup(lambda: shutil.rmtree(directory, ignore_errors=True))
    if config.getoption("--compile-ahead"):
        compile_ahead.start()


def leaves_open(test, argument):
    """Whether a test takes `argument` without listing its values."""
    listed = (re.findall(r"\w+", str(mark.args[0])) for mark in test.iter_markers("parametrize"))
    return argument in getattr(test, "fixturenames", ()) and not any(argument in names for names in listed)


def pytest_generate_tests(metafunc):
    named = [lookup(name).name for name in (metafunc.config.getoption("--arch") or "").split(",") if name]
    defaults = {"arch": MAIN_TARGETS if metafunc.config.getoption("--full") else ALWAYS, "chip": CHIPS}
    for argument, names in defaults.items():
        if leaves_open(metafunc.definition, argument):
            metafunc.parametrize(argument, [gpu.arch_param(name) for name in named or names])


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        items[:] = [item for item in items if not item.get_closest_marker("full")]
    if config.getoption("--full") or config.getoption("--arch"):
        return
    cases = {}

    def is_kept(item):
        if not leaves_open(item, "chip") or (chip := item.callspec.params["chip"]) in ALWAYS:
            return True
        turn, rest = divmod(cases.setdefault(item.nodeid.replace(chip, ""), len(cases)), EVERY)
        return rest == 0 and chip == OTHERS[turn % len(OTHERS)]

    items[:] = filter(is_kept, items)


def pytest_runtest_setup(item):
    if item.config.getoption("--compile-ahead"):
        compile_ahead.start_test()
    elif item.get_closest_marker("gpu"):
        gpu.require()


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """On a machine with a GPU and no compiler, the compiler's own tests cannot even be imported."""
    report = yield
    missing = report.failed and re.search(
        r"NotFoundError: .*?\b(torch_mlir|flydsl|lit|rocm|onnx|lark)\b", str(report.longrepr)
    )
    if missing and importlib.util.find_spec("torch_mlir") is None:
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"needs {missing[1]}")
    return report


@pytest.fixture
def target(arch):
    """The record of `arch`."""
    return lookup(arch)


@pytest.fixture
def full(request):
    return request.config.getoption("--full")


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCKGEN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def fuzz(full):
    """Mutated input must be taken, or refused with a RockgenError. --full tries ten times as much."""

    def run(count, mutate, use, refusal=RockgenError):
        """Both outcomes must occur, or the mutations test nothing."""
        outcomes, faults = Counter(), {}
        for seed in range(count * (10 if full else 1)):
            mutant = mutate(Random(seed))
            try:
                use(mutant)
                outcomes["taken"] += 1
            except refusal:
                outcomes["refused"] += 1
            except Exception as error:
                place = pytest.ExceptionInfo.from_exception(error).traceback[-1]
                faults.setdefault(f"{place.path}:{place.lineno + 1}", f"seed {seed}: {error!r:.300}")
        assert not faults, "\n".join(map(": ".join, faults.items()))
        assert outcomes["taken"] and outcomes["refused"]

    return run
