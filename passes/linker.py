"""Links an AMDGPU object into a code object, with the lld of the ziglang package or of ROCm."""

from __future__ import annotations

import importlib.util
import os
import signal
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from rockgen.errors import MachineError, RockgenError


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
