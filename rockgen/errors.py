"""The errors that rockgen raises."""


class RockgenError(ValueError):
    """Base of every error raised for bad input."""


class SourceError(RockgenError):
    """A fault at a place in a graph's text."""

    def __init__(self, name: str, line: int, column: int, reason: str) -> None:
        super().__init__(name, line, column, reason)
        self.name, self.line, self.column, self.reason = name, line, column, reason

    def __str__(self) -> str:
        return f"{self.name}:{self.line}:{self.column}: {self.reason}"


class MachineError(RockgenError):
    """The machine is at fault and not the input, as with a full disk. Another try may succeed."""


class Unsupported(Exception):
    """A valid op that cannot be lowered as asked. The message says why."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise RockgenError(message)
