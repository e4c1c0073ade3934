"""The errors that rockgen raises."""


class RockgenError(ValueError):
    """Base of every error raised for bad input."""


class MachineError(RockgenError):
    """The machine is at fault and not the input, as with a full disk. Another try may succeed."""


class Unsupported(Exception):
    """A valid op that cannot be lowered as asked. The message says why."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise RockgenError(message)
