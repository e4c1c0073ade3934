"""Builds embedded programs against the vendors' headers and a fake driver."""

import ctypes
import importlib.util
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

from rockgen.aot import c_files
from rockgen.runtime.host_arrays import aligned_empty
from support.fake_driver import FakeDriver

TESTS = Path(__file__).parents[1]
STRICT = ["-Wall", "-Wextra", "-Wshadow", "-pedantic", "-Werror"]


def require_tools(*names):
    for name in names:
        if shutil.which(name) is None:
            pytest.skip(f"needs {name}")


def run(*command, **options):
    """Returns all that the command prints."""
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


def headers(vendor):
    """Triton's wheel carries both vendors'."""
    if (triton := importlib.util.find_spec("triton")) is None:
        pytest.skip("needs triton")
    return Path(triton.origin).parent / "backends" / vendor / "include"


@cache
def fake_driver(vendor, directory):
    """Its name is not the real driver's, so rockgen's own runtime never finds it."""
    require_tools("cc")
    library = directory / f"libfake_{vendor}.so"
    flags = ["-shared", "-fPIC", "-w", f"-I{headers(vendor)}", *["-DFAKE_CUDA"] * (vendor == "nvidia")]
    run("cc", *flags, TESTS / "aot" / "fake_driver.c", "-o", library)
    return library


def shared_library(program, call, directory, driver):
    """The program as C, under the name `sum`."""
    for name, text in c_files(program, "sum", call).items():
        (directory / name).write_text(text)
    flags = [*STRICT, "-fPIC", "-isystem", headers(program.plan.vendor), directory / "sum.c"]
    run("c++", "-std=c++11", "-fsyntax-only", "-xc++", *flags)
    run("cc", "-std=c99", "-shared", *flags, driver, "-o", directory / "sum.so")
    return ctypes.CDLL(str(directory / "sum.so"))


class Embedded:
    def __init__(self, program, directory, drivers, request):
        vendor = program.plan.vendor
        fake = fake_driver(vendor, drivers)
        self.driver = FakeDriver(str(fake))
        self.driver.know(program)
        if vendor == "nvidia":
            self.driver.library.cuCtxSetCurrent(ctypes.c_void_p(100))
        self.library, self.program = (
            shared_library(program, request, directory, fake),
            ctypes.create_string_buffer(1024),
        )

    def call(self, verb, *pointers):
        return getattr(self.library, f"sum_{verb}")(self.program, *map(ctypes.c_void_p, pointers))

    def upload(self, array):
        block = aligned_empty(array.shape, "f32")
        block[:] = array
        self.driver.memory[block.ctypes.data] = block
        return block.ctypes.data
