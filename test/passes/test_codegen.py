"""The hand-over to LLVM."""

import shutil

from torch_mlir import ir

from rockgen.passes import codegen
from rockgen.program.resources import ptx_static_shared_bytes
from support import small_kernels
from support.processes import run_python


def generate(arch):
    with ir.Context():
        (kernel,) = codegen.generate(ir.Module.parse(small_kernels.kernel_module(arch)))
    return kernel


def test_the_code_object_is_what_mlirs_own_route_makes_and_flydsl_still_imports(tmp_path):
    script = tmp_path / "llvm" / "bin" / "ld.lld"
    script.parent.mkdir(parents=True)
    script.write_text("#!/bin/sh\nexec " + " ".join(f'"{word}"' for word in codegen.linker_command()) + ' "$@"\n')
    script.chmod(0o755)
    code = f"""
        from torch_mlir import ir
        from rockgen.passes.codegen import generate
        text = {small_kernels.kernel_module()!r}
        (kernel,) = generate(ir.Module.parse(text, ir.Context()))
        assert "torch" not in sys.modules and "flydsl" not in sys.modules

        sys.modules["torch"] = None
        import flydsl
        from flydsl._mlir.dialects import gpu
        assert callable(flydsl.autotune) and flydsl.__version__
        with flydsl._mlir.ir.Context():
            module = flydsl._mlir.ir.Module.parse(text)
            pipeline = "builtin.module(gpu-module-to-binary{{format=bin toolkit={tmp_path}}})"
            flydsl._mlir.passmanager.PassManager.parse(pipeline).run(module.operation)
            print(gpu.ObjectAttr(module.body.operations[0].attributes["objects"][0]).object == kernel.binary)
    """
    assert run_python(code) == "True"


def test_paths_with_spaces(tmp_path, monkeypatch):
    expected, directory = generate("gfx942"), tmp_path / "a b 'c'"
    directory.mkdir()
    program, *arguments = codegen.linker_command()
    (directory / "linker").write_text(f'#!/bin/sh\nexec "{shutil.which(program)}" "$@"\n')
    (directory / "linker").chmod(0o755)
    monkeypatch.setattr(codegen, "linker_command", lambda: [str(directory / "linker"), *arguments])
    monkeypatch.setattr("tempfile.tempdir", str(directory))
    assert generate("gfx942") == expected
    assert expected.binary[:4] == b"\x7fELF" and expected.binary[16:20] == bytes([3, 0, 224, 0])  # ET_DYN, EM_AMDGPU


def test_nvidia_gets_ptx():
    kernel = generate("sm_90a")
    assert ".entry add" in kernel.assembly and kernel.binary == kernel.assembly.encode()


def test_static_shared_memory_of_ptx():
    ptx = ".shared .align 4 .b8 a[6];\n.shared .align 16 .b32 b[4];\n.extern .shared .align 16 .b8 dynamic[];"
    assert ptx_static_shared_bytes(ptx) == 32
