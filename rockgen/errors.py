"""The errors that rockgen raises."""


class RockgenError(ValueError):
    """Base of every error raised for bad input."""


class MachineError(RockgenError):
    """The machine is at fault and not the input, as with a full disk. Another try may succeed."""
