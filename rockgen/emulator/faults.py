"""The emulator's errors."""

import numpy as np

from rockgen.errors import RockgenError


class EmulatorError(RockgenError):
    """The emulator cannot read the assembly, or cannot make the launch."""


class SanitizerError(EmulatorError):
    """The kernel did something whose result is undefined on a GPU."""


class Fault(Exception):
    """A finding on its way to the scheduler, which knows the instruction and reports it as a SanitizerError.

    `row` counts among the running waves; `wave` instead names a wave of the batch.
    """

    def __init__(self, message: str, *, row: int = 0, wave: int | None = None, lane: int | None = None) -> None:
        super().__init__(message)
        self.row, self.wave, self.lane = row, wave, lane


def first_lane(flags: np.ndarray) -> tuple[int, int]:
    """The row and lane of the first flag that is set in a [waves, lanes] array."""
    row, lane = divmod(int(flags.argmax()), flags.shape[1])
    return row, lane
