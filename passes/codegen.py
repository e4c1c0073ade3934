"""From gpu.modules to the llvm dialect, and on through LLVM's code generators to assembly and code objects.

torch-mlir is built without GPU back ends, so each module is printed in generic form and parsed by the MLIR inside
FlyDSL's wheel. This is the only file that touches it. The lld of the ziglang package, or of ROCm, links.
"""

from __future__ import annotations

import ctypes
import importlib
import importlib.machinery
import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from rockgen.dialect.operations import find_ops
from rockgen.errors import MachineError, RockgenError
from rockgen.passes.targets import TARGETS, Erratum, Target, lookup
from rockgen.passes.targets.target import Backend
from rockgen.passes.workarounds import (
    break_unreplayable_clauses,
    pad_coexecution,
    pad_shorter_paths,
    selects_high_half,
    split_same_parity_pairs,
    wait_for_lds_at_barriers,
    widen_extrema,
)

CODE_OBJECT_VERSION = 500  # Version 6 needs ROCm 6.2, and adds only generic targets.
TENSOR_MAP_BYTES = 128


class GeneratedKernel(NamedTuple):
    name: str
    assembly: str
    binary: bytes
    """A linked AMDGPU code object, or PTX, which NVIDIA's driver loads as it is."""


def lower_to_llvm(module: Any) -> None:
    """Lowers each gpu.module that has no target yet, in place, and attaches its target."""
    for kernels in find_ops(module.operation, "gpu.module"):
        if "targets" not in kernels.attributes and "rock.arch" in kernels.attributes:
            target = lookup(kernels.attributes["rock.arch"].value)
            conversion, attribute = _BACKENDS[target.backend](target)
            passes = f"gpu.module(cse, convert-scf-to-cf, {conversion}, reconcile-unrealized-casts)"
            pipeline = PassManager.parse(passes, kernels.context)
            pipeline.enable_verifier(False)
            pipeline.run(kernels.operation)
            kernels.attributes["targets"] = ir.Attribute.parse(f"[{attribute}]", kernels.context)
            for function in find_ops(kernels, "llvm.func"):
                _leave_tensor_maps_in_place(function)


def _rocdl(target: Target) -> tuple[str, str]:
    wave = "" if target.wave_size == 64 else ", flags = {no_wave64}"
    attribute = f'#rocdl.target<O = 3, chip = "{target.name}", abi = "{CODE_OBJECT_VERSION}"{wave}>'
    return f"convert-gpu-to-rocdl{{chipset={target.name}}}", attribute


def _nvvm(target: Target) -> tuple[str, str]:
    return "convert-gpu-to-nvvm", f'#nvvm.target<O = 3, chip = "{target.name}", features = "+ptx{target.ptx_version}">'


_BACKENDS = {Backend.AMDGPU: _rocdl, Backend.NVPTX: _nvvm}  # Each gives its pass and its target attribute.


def _leave_tensor_maps_in_place(function: Any) -> None:
    """A tensor map is passed by value, and TMA reads it where the launch put it. Only an llvm.func can say so."""
    if "arg_attrs" in function.attributes:
        with function.context:
            arguments = [{item.name: item.attr for item in argument} for argument in function.attributes["arg_attrs"]]
            for argument, value in zip(arguments, function.regions[0].blocks[0].arguments, strict=True):
                if str(value.type) == "!llvm.ptr":
                    argument["llvm.byval"] = ir.Attribute.parse(f"!llvm.array<{TENSOR_MAP_BYTES} x i8>")
                    argument["nvvm.grid_constant"] = ir.UnitAttr.get()
            function.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(argument) for argument in arguments])


def generate(module: Any) -> list[GeneratedKernel]:
    """Compiles each gpu.module of `module`, which is left unchanged. The binary is made from the assembly returned."""
    kernels = []
    for op in module.body.operations:
        if op.operation.name != "gpu.module":
            continue
        if "targets" not in op.attributes or len(op.attributes["targets"]) != 1:
            raise RockgenError(f"gpu.module {op.attributes['sym_name']} must have exactly one target attached")
        target = str(op.attributes["targets"][0])
        assembly = _sound_assembly(op.operation.get_asm(print_generic_op_form=True, use_local_scope=True), target)
        binary = link(_assemble(assembly, target)) if target.startswith("#rocdl.") else assembly.encode()
        kernels += [GeneratedKernel(name, assembly, binary) for name in _kernel_names(op)]
    return kernels


def _sound_assembly(generic_text: str, target: str) -> str:
    """LLVM's assembly, clear of the known faults of the chip and of NVIDIA's assembler."""
    assembly = _emit_assembly(generic_text)
    if target.startswith("#nvvm."):
        return widen_extrema(assembly)
    fields = _fields(target)
    errata = TARGETS[fields["chip"]].errata if fields["chip"] in TARGETS else ()
    if Erratum.PACKED_F32_OP_SEL in errata and selects_high_half(assembly):
        # Two plain instructions in its place might need a free register, which only LLVM can find.
        features = ",".join(filter(None, [fields["features"], "-packed-fp32-ops"]))
        unpacked = re.sub(r', features = "[^"]*"', "", target).removesuffix(">") + f', features = "{features}">'
        assembly = _emit_assembly(generic_text.replace(target, unpacked))
    assembly = wait_for_lds_at_barriers(assembly)
    if Erratum.CLAUSE_REPLAY in errata:
        assembly = break_unreplayable_clauses(assembly)
    if Erratum.COEXECUTION in errata:
        assembly = pad_coexecution(assembly)
    if Erratum.SHORTER_PATH in errata:
        assembly = pad_shorter_paths(assembly)
    return split_same_parity_pairs(assembly) if Erratum.DUAL_SOURCE_PARITY in errata else assembly


def _fields(target: str) -> dict[str, str]:
    """Those of a #rocdl.target that are text. MLIR does not print its defaults."""
    defaults = {"triple": "amdgcn-amd-amdhsa", "chip": "gfx900", "features": ""}
    return defaults | dict(re.findall(r'(\w+) = "([^"]*)"', target))


def _kernel_names(gpu_module: Any) -> list[str]:
    return [
        op.attributes["sym_name"].value
        for op in gpu_module.regions[0].blocks[0].operations
        if any(mark in op.attributes for mark in ("gpu.kernel", "rocdl.kernel", "nvvm.kernel"))
    ]


def _emit_assembly(generic_text: str) -> str:
    with _flydsl.without_init():
        flydsl_ir = importlib.import_module("flydsl._mlir.ir")
        passmanager = importlib.import_module("flydsl._mlir.passmanager")
        gpu = importlib.import_module("flydsl._mlir._mlir_libs._mlirDialectsGPU")
        with flydsl_ir.Context() as context:
            context.enable_multithreading(False)
            try:
                module = flydsl_ir.Module.parse(generic_text)
                pipeline = passmanager.PassManager.parse("builtin.module(gpu-module-to-binary{format=isa})")
                pipeline.enable_verifier(False)
                pipeline.run(module.operation)
            except flydsl_ir.MLIRError as error:
                raise RockgenError(f"LLVM's code generator refused the kernel: {str(error)[:2000]}") from None
            (compiled,) = module.body.operations[0].attributes["objects"]
            return gpu.ObjectAttr(compiled).object.rstrip(b"\0").decode()


class _Span(ctypes.Structure):
    """llvm::StringRef, and an empty llvm::function_ref."""

    _fields_ = (("data", ctypes.c_char_p), ("size", ctypes.c_size_t))


class _MaybeBytes(ctypes.Structure):
    """mlir::FailureOr<llvm::SmallVector<char, 0>>."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("capacity", ctypes.c_size_t),
        ("present", ctypes.c_bool),
    )


_ASSEMBLE_ISA = "_ZN4mlir5ROCDL11assembleIsaEN4llvm9StringRefES2_S2_S2_NS1_12function_refIFNS_18InFlightDiagnosticEvEEE"


@cache
def _assembler() -> Any:
    (library,) = (_flydsl.directory / "_mlir" / "_mlir_libs").glob("libFlyPythonCAPI.so*")
    function = ctypes.CDLL(str(library))[_ASSEMBLE_ISA]
    function.argtypes = [_Span] * 5
    function.restype = _MaybeBytes
    return function


def _assemble(assembly: str, target: str) -> bytes:
    """Calls mlir::ROCDL::assembleIsa, as `format=bin` does, but without running the code generator a second time.

    The bindings do not wrap it. FlyDSL is pinned, and a test compares the result with that of `format=bin`.
    """
    fields = _fields(target)
    texts = [text.encode() for text in (assembly, fields["triple"], fields["chip"], fields["features"])]
    # The last argument reports an unknown target, which cannot be: LLVM has just compiled for it.
    result = _assembler()(*(_Span(text, len(text)) for text in texts), _Span())
    if not result.present or not result.size:
        raise RockgenError(f"LLVM could not assemble the kernel for {fields['chip']}")
    relocatable = ctypes.string_at(result.data, result.size)
    ctypes.CDLL(None).free(ctypes.c_void_p(result.data))
    return relocatable


class _FlyDslPackage:
    """Reaches `flydsl._mlir` without running FlyDSL's `__init__`, which imports torch.

    A bare package module stands in sys.modules only while a kernel is compiled. Afterwards this object is an import
    finder, so that a user's own `import flydsl` runs the real `__init__` in that same module.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._bare: ModuleType | None = None
        self._is_standing_in = False
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        """The thread that was compiling does not exist in the child."""
        self._lock = threading.RLock()
        if self._is_standing_in:
            self._step_aside()

    def _step_aside(self) -> None:
        sys.modules.pop("flydsl", None)
        self._is_standing_in = False

    @staticmethod
    def _spec() -> Any:
        spec = importlib.machinery.PathFinder.find_spec("flydsl")
        if spec is None:
            raise RockgenError("compiling needs the flydsl package, which is not installed")
        return spec

    @property
    def directory(self) -> Path:
        return Path(self._spec().origin).parent

    @contextmanager
    def without_init(self) -> Iterator[None]:
        with self._lock:
            if "flydsl" in sys.modules:
                yield
                return
            if self._bare is None:
                self._bare = importlib.util.module_from_spec(self._spec())
                sys.meta_path.insert(0, self)
            self._is_standing_in, sys.modules["flydsl"] = True, self._bare
            try:
                yield
            finally:
                self._step_aside()

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != "flydsl":
            return None
        spec = self._spec()
        spec.loader.create_module = lambda _spec: self._bare
        return spec


_flydsl = _FlyDslPackage()


@cache
def linker_command() -> list[str]:
    # zig's comes first, so that a kernel is the same bytes with and without ROCm.
    spec = importlib.util.find_spec("ziglang")
    if spec is not None and spec.origin is not None:
        zig = Path(spec.origin).with_name("zig")
        if zig.is_file():
            return [str(zig), "ld.lld"]
    lld = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "llvm", "bin", "ld.lld")
    if lld.is_file():
        return [str(lld)]
    raise MachineError(f"no linker: install the ziglang package, or ROCm ({lld} does not exist)")


def link(relocatable: bytes) -> bytes:
    try:
        with tempfile.NamedTemporaryFile(prefix="rockgen-", suffix=".o") as source:
            source.write(relocatable)
            source.flush()
            return _run_linker(source.name)
    except OSError as error:
        place = f" in {tempfile.tempdir}" if tempfile.tempdir else ""
        raise MachineError(f"cannot write the linker's input{place}: {error.strerror}; TMPDIR moves it") from None


def _run_linker(path: str) -> bytes:
    # To a pipe, since lld maps an output file into memory and then dies of SIGBUS on a full disk.
    command = [*linker_command(), "-shared", "--no-undefined", "--threads=1", path, "-o", "-"]
    try:
        run = subprocess.run(command, capture_output=True, check=False)
    except OSError as error:
        raise MachineError(f"cannot run the linker {command[0]}: {error.strerror}") from None
    if run.returncode < 0:
        raise MachineError(f"the linker was ended by a signal ({signal.strsignal(-run.returncode)})")
    if run.returncode:
        raise RockgenError(f"linking the kernel failed: {run.stderr.decode(errors='replace').strip()}")
    return run.stdout
