"""The chips that rockgen compiles for, as records. Importing them loads no MLIR."""

from rockgen.errors import RockgenError
from rockgen.passes.targets.chips import AMD_TARGETS, SM_90A
from rockgen.passes.targets.matrix_instructions import MatrixInstruction
from rockgen.passes.targets.target import Erratum, Target

__all__ = ["DEFAULT_TARGET", "TARGETS", "Erratum", "MatrixInstruction", "Target", "UnknownTarget", "lookup"]

TARGETS = {target.name: target for target in (*AMD_TARGETS, SM_90A)}
DEFAULT_TARGET = TARGETS["gfx942"]
_ALIASES = {"sm_90": "sm_90a"}


class UnknownTarget(RockgenError):
    """No record has this name."""


def lookup(arch: str) -> Target:
    """The target named in `arch`, which may have a triple before it and features after it."""
    for part in arch.strip().lower().split(":"):
        chip = part.rpartition("--")[2]
        if target := TARGETS.get(_ALIASES.get(chip, chip)):
            return target
    raise UnknownTarget(f"unknown arch {arch!r}; the known ones are {', '.join(TARGETS)}")
