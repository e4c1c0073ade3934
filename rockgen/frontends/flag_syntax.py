"""The flag syntax of LLVM's tools and of tuning keys, which argparse cannot express.

One dash or two; `-x v` or `-x=v`; a boolean bare, with `=`, or followed by `true` or `false`. The last of a repeated
flag wins, but lists add up. In a name, `-` and `_` are the same.
"""

from __future__ import annotations

import difflib
import math
import re
import textwrap
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rockgen.errors import RockgenError

_HELP_COLUMN = 34
_HELP_WIDTH = 110
BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


# Each reader of a value raises a ValueError whose message says what it wanted.
def boolean(text: str) -> bool:
    if text.lower() not in BOOLEANS:
        raise ValueError("true or false")
    return BOOLEANS[text.lower()]


def integer(text: str) -> int:
    if not re.fullmatch(r"\s*[-+]?[0-9]{1,100}\s*", text):
        raise ValueError("an integer")
    return int(text)


def positive_integer(text: str) -> int:
    if integer(text) <= 0:
        raise ValueError("a positive integer")
    return int(text)


def integers(text: str) -> tuple[int, ...]:
    try:
        return tuple(integer(item) for item in text.split(","))
    except ValueError:
        raise ValueError("integers separated by commas") from None


def number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        raise ValueError("a number") from None
    if not math.isfinite(value):
        raise ValueError("a finite number")
    return value


def non_negative_number(text: str) -> float:
    if number(text) < 0:
        raise ValueError("a number that is not negative")
    return float(text)


def one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return text

    return read


@dataclass(frozen=True)
class Flag:
    """`key` names the value in the result; by default it is the name. `old_names` work, with a note."""

    name: str
    help: str
    read: Callable[[str], Any] = boolean
    placeholder: str = ""
    key: str = ""
    aliases: tuple[str, ...] = ()
    old_names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", self.key or _plain(self.name))

    @property
    def is_boolean(self) -> bool:
        return self.read is boolean


@dataclass
class CommandLine:
    """The values of the flags that were given, the words that are no flags, and notes for the user."""

    values: dict[str, Any] = field(default_factory=dict)
    positional: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def parse(
    words: Iterable[str], flags: Sequence[Flag], on_unknown: Callable[[str, str | None], None] | None = None
) -> CommandLine:
    """`on_unknown` takes the name and `=` value of each flag that is not in `flags`, in place of an error."""
    known = {_plain(name): flag for flag in flags for name in (flag.name, *flag.aliases, *flag.old_names)}
    line, rest = CommandLine(), deque(words)
    while rest:
        word = rest.popleft()
        if word == "--":
            line.positional += rest
            break
        if word == "-" or not word.startswith("-"):
            line.positional.append(word)
            continue
        name, attached = _split(word)
        flag = known.get(_plain(name))
        if flag is not None:
            if _plain(name) in flag.old_names:
                line.notes.append(f"-{name} is the old name of -{flag.name}")
            text = _following_value(flag, rest, known) if attached is None else attached
            _store(line.values, flag, name, text)
        elif on_unknown is not None:
            on_unknown(name, attached)
        else:
            raise unknown_flag(name, [spelling for flag in flags for spelling in (flag.name, *flag.aliases)])
    return line


def parse_only_flags(words: Iterable[str], flags: Sequence[Flag]) -> CommandLine:
    line = parse(words, flags)
    require_only_flags(line)
    return line


def require_only_flags(line: CommandLine) -> None:
    if line.positional:
        raise RockgenError(f"{line.positional[0][:80]!r} is neither a flag nor a flag's value")


def unknown_flag(name: str, names: Iterable[str]) -> RockgenError:
    spellings = {_plain(known).lower(): known for known in names}
    close = difflib.get_close_matches(_plain(name).lower()[:100], spellings, n=1)
    advice = f"did you mean -{spellings[close[0]]}?" if close else "--help lists the flags"
    return RockgenError(f"unknown flag -{name}; {advice}")


def describe(sections: Mapping[str, Sequence[Flag]]) -> str:
    """The flags' part of a command's help."""
    lines = []
    for title, flags in sections.items():
        lines += ["", f"{title}:"]
        for flag in flags:
            usage = f"  -{flag.name} {flag.placeholder}"
            also = f" (also -{', -'.join(flag.aliases)})" if flag.aliases else ""
            first, *others = textwrap.wrap(flag.help + also, _HELP_WIDTH - _HELP_COLUMN, break_on_hyphens=False)
            lines += [f"{usage:{_HELP_COLUMN - 1}} {first}", *(" " * _HELP_COLUMN + other for other in others)]
    return "\n".join(lines) + "\n"


def _plain(name: str) -> str:
    return name.replace("-", "_")


def _split(word: str) -> tuple[str, str | None]:
    name, equals, value = word[2 if word.startswith("--") else 1 :].partition("=")
    return name, value if equals else None


def _following_value(flag: Flag, rest: deque[str], known: Mapping[str, Flag]) -> str:
    if flag.is_boolean:
        return rest.popleft() if rest and rest[0].lower() in BOOLEANS else "true"
    if not rest or (rest[0].startswith("-") and _plain(_split(rest[0])[0]) in known):
        raise RockgenError(f"-{flag.name} needs a value")
    return rest.popleft()


def _store(values: dict[str, Any], flag: Flag, name: str, text: str) -> None:
    try:
        value = flag.read(text)
    except ValueError as wanted:
        raise RockgenError(f"-{name} takes {wanted}, got {text!r}") from None
    values[flag.key] = values.get(flag.key, ()) + value if isinstance(value, tuple) else value
