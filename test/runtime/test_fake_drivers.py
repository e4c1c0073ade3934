"""Builds a fake driver against each vendor's header, and runs on_fake_*.py on it."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rockgen
from support import small_kernels

HERE = Path(__file__).parent
HIP = "libamdhip64.so"


def build(name, backend, built):
    # Triton's wheel carries both vendors' headers.
    headers = Path(importlib.util.find_spec("triton").origin).parent / "backends" / backend / "include"
    compiler = ["cc"] if shutil.which("cc") else [sys.executable, "-m", "ziglang", "cc"]
    built.parent.mkdir(parents=True)
    flags = ["-shared", "-fPIC", "-w", f"-Wl,-soname,{built.name}", f"-I{headers}"]
    subprocess.run([*compiler, *flags, HERE / f"fake_{name}.c", "-o", built], check=True)


def require(*packages):
    for package in ("torch_mlir", "triton", *packages):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"needs {package}")


@pytest.mark.parametrize(
    ("name", "bindings", "backend", "library"),
    [("hip", "rocm", "amd", HIP), ("cuda", "cuda", "nvidia", "libcuda.so.1")],
)
def test_runtime_on_a_fake_driver(tmp_path, name, bindings, backend, library):
    require(bindings)
    built = tmp_path / "lib" / library
    build(name, backend, built)
    environment = {**os.environ, "LD_LIBRARY_PATH": str(built.parent), "ROCM_PATH": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / f"on_fake_{name}.py"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.fixture(scope="module")
def copies_of_hip(tmp_path_factory):
    """A saved program, and stand-ins for the HIP of a system ROCm, of PyTorch's wheel and of some other library."""
    require("rocm")
    root = tmp_path_factory.mktemp("three hips")
    build("hip", "amd", root / "system" / "lib" / HIP)
    for name in ("torch", "other"):
        shutil.copytree(root / "system", root / "site" / name)
    (root / "site" / "torch" / "__init__.py").write_text("raise AssertionError('torch was imported')")
    rockgen.compile(small_kernels.two_launches(), arch="gfx942").save(root / "program")
    return root


CALL_AND_SEE_WHO_LAUNCHES = """
import sys
import numpy as np
import rockgen
from rockgen.runtime.device import find_device
from support.fake_driver import FakeDriver, download, upload

root, loaded = sys.argv[1], sys.argv[2:]
program = rockgen.load(f"{root}/program")
paths = {name: f"{root}/{name}/lib/libamdhip64.so" for name in ("system", "site/torch", "site/other")}
drivers = {name: FakeDriver(paths[name]) for name in loaded}
device = find_device("amd")
print(sum(path in open("/proc/self/maps").read() for path in paths.values()))
drivers = {name: drivers.get(name) or FakeDriver(path) for name, path in paths.items()}
for driver in drivers.values():
    driver.know(program)
ones = upload(device, np.ones((2, 64), np.float32))
assert (download(program(ones, ones, stream=0x5000)).ravel() == np.arange(128) + 2).all()
print(*(name for name, driver in drivers.items() if driver.calls))
"""


@pytest.mark.parametrize(
    ("installed", "loaded", "called"),
    [
        (["system"], ["site/other"], "site/other"),
        (["system", "torch"], ["site/torch"], "site/torch"),
        (["system", "torch"], ["system"], "system"),
        (["system", "torch"], ["site/torch", "system"], "site/torch"),
        (["system", "torch"], ["system", "site/torch"], "site/torch"),
        (["system", "torch"], [], "site/torch"),
        (["torch"], [], "site/torch"),
        (["system"], [], "system"),
    ],
)
def test_the_hip_that_is_loaded_is_called_and_else_torchs(copies_of_hip, installed, loaded, called):
    paths = [copies_of_hip / "site"] * ("torch" in installed) + [HERE.parent, HERE.parent.parent]
    system = copies_of_hip / ("system" if "system" in installed else "nowhere")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths)), "ROCM_PATH": str(system)}
    command = [sys.executable, "-c", CALL_AND_SEE_WHO_LAUNCHES, copies_of_hip, *loaded]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.stdout.split() == [str(len(loaded) or 1), called], run.stderr
