"""The tuning choices of one attention, and their spelling in the IR and in -perf_config. Loads no MLIR."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from rockgen.core.masks import attribute_name
from rockgen.errors import Unsupported

PREFIX = "rock:v1:"
_NUMBER = "-?[0-9]{1,9}"


@dataclass(frozen=True)
class Tiling:
    block_m: int  # Query rows per workgroup, packed heads included.
    block_n: int  # Keys per tile.
    block_d: int  # How much of Q's and K's head dim is held at once.
    block_dv: int  # How much of V's head dim one workgroup computes.
    waves: int
    key_waves: int  # Waves that share rows and split each tile's keys.
    matrix: str  # The PV product's instruction, as rows x columns x inner dim.
    stages: int  # Tiles that LDS holds.
    packed_heads: int  # Query heads that share a workgroup's rows.
    splits: int = 1  # Workgroups that share one row's keys.
    balanced: bool = False  # Deal the splits out over the batch by visible length.
    direct_to_lds: bool = False
    warpgroups: bool = False  # The wgmma pipeline.

    def to_choices(self) -> dict[str, Any]:
        return {spelling: getattr(self, name) for spelling, name in FIELD_NAMES.items()}

    def to_perf_config(self) -> str:
        spelt = (
            f"{name}={value if isinstance(value, str) else int(value)}" for name, value in self.to_choices().items()
        )
        return PREFIX + ",".join(spelt)

    @classmethod
    def from_choices(cls, choices: Mapping[str, Any]) -> Tiling:
        try:
            return cls(**to_fields(choices))
        except TypeError:
            missing = [name for name in FIELD_NAMES if name not in choices and _KINDS[name] != "bool"]
            raise Unsupported(f"the tiling lacks {', '.join(missing)}") from None


FIELD_NAMES = {attribute_name(field.name): field.name for field in fields(Tiling)}
_KINDS = {attribute_name(field.name): str(field.type) for field in fields(Tiling)}


def to_fields(choices: Mapping[str, Any]) -> dict[str, Any]:
    """Checks spelt choices, whose values may still be text, and returns them by field name."""
    return {_field_name(name): _checked(name, value) for name, value in choices.items()}


def _field_name(spelling: str) -> str:
    if spelling not in FIELD_NAMES:
        close = [name for name in FIELD_NAMES if name.lower() == spelling.lower().replace("_", "")]
        close += difflib.get_close_matches(spelling, FIELD_NAMES, n=1)
        hint = f"did you mean {close[0]}?" if close else f"the choices are {', '.join(FIELD_NAMES)}"
        raise Unsupported(f"unknown tuning choice {spelling!r}; {hint}")
    return FIELD_NAMES[spelling]


def _checked(name: str, value: Any) -> int | bool | str:
    text = str(value).strip().lower()
    if _KINDS[name] == "str":
        return text
    if _KINDS[name] == "bool":
        if text not in ("0", "1", "true", "false"):
            raise Unsupported(f"{name} must be 0 or 1, got {value!r}")
        return text in ("1", "true")
    if not re.fullmatch(r"[0-9]{1,6}", text) or int(text) == 0:
        raise Unsupported(f"{name} must be a positive integer below a million, got {value!r}")
    return int(text)


@dataclass(frozen=True)
class PerfConfig:
    """Some or all of a tiling's fields. A hint may be left unfollowed; other choices are met or refused."""

    choices: dict[str, Any]
    is_hint: bool = False
    spare_registers: int = 0  # What the planner leaves free beyond its usual margin.

    @classmethod
    def parse(cls, text: str | None) -> PerfConfig:
        text = (text or "").strip()
        if text.startswith("attn:"):
            return cls(_rocmlir_hints(text), is_hint=True)
        choices: dict[str, str] = {}
        for item in filter(None, text.removeprefix(PREFIX).split(",")):
            name, equals, value = (part.strip() for part in item.partition("="))
            if not equals or name in choices:
                raise Unsupported(
                    f"perf_config must look like {PREFIX}blockM=128,blockN=64, each choice once, or be a rocMLIR "
                    f"attn:vN: string; got {text[:200]!r}"
                )
            choices[name] = value
        return cls(to_fields(choices))


def _rocmlir_hints(text: str) -> dict[str, int]:
    """Only the tile sizes carry over. The other numbers describe rocMLIR's own kernel."""
    body = re.sub(r"\s", "", text.removeprefix("attn:"))
    if positional := re.fullmatch(rf"v([0-9]{{1,3}}):({_NUMBER}(?:,{_NUMBER}){{2,}})", body):
        version, numbers = int(positional[1]), [int(number) for number in positional[2].split(",")]
        # Two generators share these version numbers. The Triton-based one has 11 fields in v1, and 16 or more later.
        is_triton = version > 3 or len(numbers) >= 16 or (version, len(numbers)) == (1, 11)
        # The other one transposes the scores: it lists keys, V's head dim, then rows.
        rows, keys = numbers[:2] if is_triton else (numbers[2], numbers[0])
    elif re.fullmatch(rf"(\w+={_NUMBER}(,\w+={_NUMBER})*)?", body):
        named = dict(item.split("=") for item in body.split(",") if item)
        rows, keys = (int(named.get(name, 0)) for name in ("mPerBlockG0", "nPerBlockG0"))
    else:
        raise Unsupported(
            f"a rocMLIR perf_config is attn:vN: and three or more integers, or attn:name=value,...; got {text[:200]!r}"
        )
    return {name: size for name, size in (("block_m", rows), ("block_n", keys)) if size > 0}
