"""rockgen_add_program, found as it is in an installed environment."""

import ctypes
import os
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest

import rockgen
import rockgen.driver
from rockgen.aot import CMAKE_DIRECTORY
from rockgen.runtime.host_arrays import aligned_empty
from support import embedding, gpu
from support.fake_driver import FakeDriver
from support.processes import run_python

EXAMPLE = embedding.TESTS.parent / "examples" / "aot"
# Stands for the vendor's own package. A module of the example lets Python, the fake driver's other half, call main.
FAKE_PACKAGE = """
add_library({name} SHARED IMPORTED GLOBAL)
set_target_properties({name} PROPERTIES IMPORTED_LOCATION [[{library}]] INTERFACE_INCLUDE_DIRECTORIES [[{headers}]])
"""
EXAMPLE_AS_MODULE = """
add_subdirectory([[{example}]] example)
add_library(check MODULE [[{example}/main.c]])
target_link_libraries(check PRIVATE decode prefill m)
"""


class Project:
    def __init__(self, root, drivers):
        embedding.require_tools("cmake", "cc", "c++")
        self.source, self.build, self._prefix = root / "my source (1)", root / "my büild", root / "an env"
        self._drivers = drivers
        self.source.mkdir()
        shutil.copytree(CMAKE_DIRECTORY, self._prefix / "share" / "cmake" / "rockgen")
        command = self._prefix / "bin" / "rockgen-aot"
        command.parent.mkdir()
        command.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m rockgen.tools.aot_main "$@"\n')
        command.chmod(0o755)

    @property
    def _environment(self):
        return {**os.environ, "PATH": f"{self._prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"}

    def fake_package(self, vendor):
        name = {"amd": "hip::host", "nvidia": "CUDA::cuda_driver"}[vendor]
        self.library = embedding.fake_driver(vendor, self._drivers)
        return FAKE_PACKAGE.format(name=name, library=self.library, headers=embedding.headers(vendor))

    def install_hip(self):
        (self._prefix / "share" / "hip").mkdir()
        (self._prefix / "share" / "hip" / "hip-config.cmake").write_text(self.fake_package("amd"))

    def configure(self, languages, body, *options):
        text = f"cmake_minimum_required(VERSION 3.20)\nproject(p LANGUAGES {languages})\n{body}"
        (self.source / "CMakeLists.txt").write_text(text)
        command = ["cmake", "-S", self.source, "-B", self.build, *options]
        return subprocess.run(command, env=self._environment, capture_output=True, text=True)

    def make(self, *arguments):
        if arguments:
            configured = self.configure(*arguments)
            assert configured.returncode == 0, configured.stderr
        return embedding.run("cmake", "--build", self.build, env=self._environment)


@pytest.fixture
def project(tmp_path, tmp_path_factory):
    return Project(tmp_path, tmp_path_factory.getbasetemp())


def test_the_example_through_hip_on_the_emulator(project, empty_cache):
    project.install_hip()
    project.make("C CXX", EXAMPLE_AS_MODULE.format(example=EXAMPLE), f"-DCMAKE_C_FLAGS={' '.join(embedding.STRICT)}")
    printed = run_python(
        f"""
        import ctypes, pathlib, rockgen
        from support.fake_driver import FakeDriver

        driver = FakeDriver({str(project.library)!r})
        for entry in pathlib.Path({str(empty_cache)!r}).glob("*.rockgen"):
            driver.know(rockgen.load(entry))
        assert ctypes.CDLL({str(project.build / "libcheck.so")!r}).main() == 0
        assert driver.names().count("ModuleLaunchKernel") == 3
        """,
        PYTHONPATH=os.pathsep.join(sys.path),
    )
    assert "decode on gfx942" in printed and "prefill on gfx942" in printed


@pytest.mark.gpu
def test_the_example_through_cuda(project, request):
    fake = project.fake_package("nvidia") if request.config.getoption("--compile-ahead") else ""
    project.make("C CXX", f"{fake}add_subdirectory([[{EXAMPLE}]] example)", f"-DROCKGEN_ARCH={gpu.ARCH}")
    decode, prefill = (next(project.build.rglob(f"{name}.c")).read_text() for name in ("decode", "prefill"))
    assert "program->kernels[1]" in decode and "encodeMap(&maps[1]" in prefill
    gpu.require()
    printed = embedding.run(project.build / "example" / "attention")
    print(printed)
    assert "decode on sm_90a" in printed and "prefill on sm_90a" in printed


@pytest.mark.parametrize("name", ["decode", pytest.param("bert", marks=pytest.mark.full)])
def test_a_whole_layer_through_hip_with_its_caches_in_place(project, name):
    layers = pytest.importorskip("support.layers")
    text, inputs, wanted = layers.exported(name)
    inputs, output = [array.copy() for array in inputs], np.empty_like(inputs[0])
    arrays = [*inputs, output, *inputs[4:], aligned_empty((2**16,), "i8")]
    (project.source / "layer.mlir").write_text(text)
    (project.source / "run.c").write_text(
        f"""#include <rockgen/layer.h>
        int run(void **at) {{
          layer_program program;
          if (LAYER_WORKSPACE_BYTES > 65536 || layer_load(&program)) return 1;
          return layer_launch(&program, {", ".join(f"at[{number}]" for number in range(len(arrays)))}, 0);
        }}"""
    )
    project.install_hip()
    body = """find_package(rockgen CONFIG REQUIRED)
        rockgen_add_program(layer ARCH gfx942 GRAPH layer.mlir)
        add_library(run MODULE run.c)
        target_link_libraries(run PRIVATE layer)"""
    project.make("C CXX", body)
    driver = FakeDriver(str(project.library))
    driver.know(rockgen.compile(project.source / "layer.mlir", arch="gfx942"))
    driver.memory.update({array.ctypes.data: array for array in arrays})
    pointers = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
    assert ctypes.CDLL(str(project.build / "librun.so")).run(pointers) == 0
    layers.assert_close([output, *inputs[4:]], wanted)
    assert "MemcpyAsync" not in driver.names()[driver.names().index("ModuleLaunchKernel") :]


def test_a_graph_in_a_project_with_only_cxx_is_compiled_again_when_it_changes(project):
    graph = project.source / "a graph's file.mlir"

    def write_graph(rows):
        problem = rockgen.Problem(seq_len_q=rows, seq_len_k=64, head_dim_qk=32, head_dim_v=32, trans_k=True)
        graph.write_text(rockgen.driver.emit(problem, "tosa"), encoding="utf-16")

    write_graph(64)
    (project.source / "main.cpp").write_text(
        """#include <rockgen/_1st_graph_v2.h>
        #include <cstdio>
        int main() { std::printf("%zu %d", _1ST_GRAPH_V2_RESULT0_BYTES, _1st_graph_v2_unload(nullptr)); }
        """
    )
    body = f"""{project.fake_package("nvidia")}
        find_package(rockgen {rockgen.__version__} EXACT CONFIG REQUIRED)
        set(CMAKE_CXX_STANDARD 11)
        rockgen_add_program(1st-graph.v2 ARCH sm_90a GRAPH "{graph.name}" FLAGS "-perf_config 'blockN=64, stages=2'")
        add_executable(main main.cpp)
        target_link_libraries(main PRIVATE 1st-graph.v2)
        """
    project.make("CXX", body, f"-DCMAKE_CXX_FLAGS={' '.join(embedding.STRICT)}")
    assert embedding.run(project.build / "main") == f"{64 * 32 * 2} 1"
    assert "Compiling" not in project.make()
    write_graph(2)
    project.make()
    assert embedding.run(project.build / "main") == f"{2 * 32 * 2} 1"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("a FLAGS -p", "give ARCH"),
        ("a ARCH gfx942", "give GRAPH or FLAGS"),
        ("a ARCH gfx942 x.mlir", "unknown arguments: x.mlir"),
        ("a ARCH gfx942 FLAGS -p -arch=gfx950", "-arch cannot be among"),
        ("a ARCH gfx942 NAME a-b FLAGS -p", "must be a C identifier"),
    ],
)
def test_wrong_calls(project, call, message):
    configured = project.configure("NONE", f"find_package(rockgen CONFIG REQUIRED)\nrockgen_add_program({call})")
    assert configured.returncode != 0 and message in " ".join(configured.stderr.split())
