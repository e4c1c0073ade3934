"""The chips that rockgen compiles for, as records. Importing them loads no MLIR."""

from rockgen.errors import RockgenError
from rockgen.passes.targets.chips import AMD_TARGETS, NVIDIA_SIBLINGS, NVIDIA_TARGETS
from rockgen.passes.targets.matrix_instructions import MatrixInstruction
from rockgen.passes.targets.target import Erratum, Target

__all__ = ["DEFAULT_TARGET", "TARGETS", "Erratum", "MatrixInstruction", "Target", "UnknownTarget", "lookup"]

TARGETS = {target.name: target for target in (*AMD_TARGETS, *NVIDIA_TARGETS)}
DEFAULT_TARGET = TARGETS["gfx942"]


class UnknownTarget(RockgenError):
    """No record has this name."""


def lookup(arch: str) -> Target:
    """The target named in `arch`, which may have a triple before it and features after it."""
    for part in arch.strip().lower().split(":"):
        chip = part.rpartition("--")[2]
        if target := TARGETS.get(NVIDIA_SIBLINGS.get(chip, chip)):
            return target
    raise UnknownTarget(f"unknown arch {arch!r}; the known ones are {', '.join(TARGETS)}")
