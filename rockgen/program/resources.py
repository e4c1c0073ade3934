"""What a kernel uses of the chip. Only its assembly knows, and for PTX only NVIDIA's assembler."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from functools import cache, lru_cache
from pathlib import Path

from rockgen.errors import MachineError


def amd_resources(assembly: str, name: str) -> dict[str, int]:
    """From the kernel's entry in the code object's metadata."""
    entries = re.split(r"^  - ", assembly.partition(".amdgpu_metadata")[2], flags=re.MULTILINE)
    entry = next(entry for entry in entries if re.search(rf"\.name: +['\"]?{re.escape(name)}['\"]?$", entry, re.M))
    counts = {field: int(value) for field, value in re.findall(r"\.(\w+): +(\d+)$", entry, re.MULTILINE)}
    return {
        "lds_bytes": counts["group_segment_fixed_size"],
        "registers": counts["vgpr_count"],
        "scalar_registers": counts["sgpr_count"],
        "spills": counts["vgpr_spill_count"] + counts["sgpr_spill_count"],
        "scratch_bytes": counts["private_segment_fixed_size"],
    }


def ptx_static_shared_bytes(ptx: str) -> int:
    declared = re.findall(r"\.shared\s+\.align\s+(\d+)\s+\.[a-z]+(\d+)\s+[\w$]+(?:\[(\d+)\])?;", ptx)
    total = 0
    for alignment, bits, count in declared:
        total += -total % int(alignment) + int(bits) // 8 * int(count or 1)
    return total


@cache
def find_ptxas() -> Path | None:
    candidates = [Path(found)] if (found := shutil.which("ptxas")) else []
    candidates.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin", "ptxas"))
    for package, pattern in (("triton", "backends/nvidia/bin/ptxas"), ("nvidia", "*/bin/ptxas")):
        spec = importlib.util.find_spec(package)
        for root in (spec and spec.submodule_search_locations) or ():
            candidates += Path(root).glob(pattern)
    return next((path for path in candidates if os.access(path, os.X_OK)), None)


@lru_cache(maxsize=64)
def ptxas_resources(ptx: str, name: str, arch: str) -> dict[str, int]:
    """Empty where there is no ptxas that takes this PTX. `spills` counts the 32-bit words stored."""
    if (ptxas := find_ptxas()) is None:
        return {}
    try:
        with tempfile.TemporaryDirectory(prefix="rockgen-") as directory:
            source = Path(directory, "kernel.ptx")
            source.write_text(ptx)
            command = [str(ptxas), "-v", f"--gpu-name={arch}", f"--entry={name}", str(source), "-o", f"{source}.cubin"]
            run = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        raise MachineError(f"cannot run ptxas on a temporary file: {error.strerror}; TMPDIR moves it") from None
    registers = re.search(r"Used (\d+) registers", run.stderr)
    stack = re.search(r"(\d+) bytes stack frame, (\d+) bytes spill stores", run.stderr)
    if run.returncode or not registers or not stack:
        return {}
    return {"registers": int(registers[1]), "spills": int(stack[2]) // 4, "scratch_bytes": int(stack[1])}
