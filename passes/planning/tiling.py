"""The tuning choices of an attention or a GEMM, and their spelling in the IR and in -perf_config. Loads no MLIR."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

from rockgen.core.masks import attribute_name
from rockgen.errors import Unsupported

PREFIX = "rock:v1:"
_NUMBER = "-?[0-9]{1,9}"


@dataclass(frozen=True)
class Choices:
    """A record of tuning choices, which spells its fields as attributes are spelt."""

    prefix: ClassVar[str] = PREFIX

    @classmethod
    def field_names(cls) -> dict[str, str]:
        return {attribute_name(field.name): field.name for field in fields(cls)}

    def to_choices(self) -> dict[str, Any]:
        return {spelling: getattr(self, name) for spelling, name in self.field_names().items()}

    def to_perf_config(self) -> str:
        spelt = (
            f"{name}={value if isinstance(value, str) else int(value)}" for name, value in self.to_choices().items()
        )
        return self.prefix + ",".join(spelt)

    @classmethod
    def from_choices(cls, choices: Mapping[str, Any]) -> Self:
        try:
            return cls(**cls.to_fields(choices))
        except TypeError:
            needed = (attribute_name(field.name) for field in fields(cls) if field.type != "bool")
            raise Unsupported(f"the tiling lacks {', '.join(name for name in needed if name not in choices)}") from None

    @classmethod
    def to_fields(cls, choices: Mapping[str, Any]) -> dict[str, Any]:
        """Checks spelt choices, whose values may still be text, and returns them by field name."""
        kinds = {attribute_name(field.name): str(field.type) for field in fields(cls)}
        return {cls._field_name(name): _checked(name, kinds.get(name, ""), value) for name, value in choices.items()}

    @classmethod
    def _field_name(cls, spelling: str) -> str:
        names = cls.field_names()
        if spelling not in names:
            close = [name for name in names if name.lower() == spelling.lower().replace("_", "")]
            close += difflib.get_close_matches(spelling, names, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the choices are {', '.join(names)}"
            raise Unsupported(f"unknown tuning choice {spelling!r}; {hint}")
        return names[spelling]


@dataclass(frozen=True)
class Tiling(Choices):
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
    ping_pong: bool = False  # The waves of a SIMD take turns at the products and the softmax.


@dataclass(frozen=True)
class GemmTiling(Choices):
    block_m: int  # Rows per workgroup.
    block_n: int  # Columns per workgroup.
    block_k: int  # How much of the inner dim a tile has.
    waves: int  # That multiply.
    column_waves: int  # Waves that share rows and split the columns.
    matrix: str
    stages: int
    splits: int = 1  # Workgroups that share one sum.
    direct_to_lds: bool = False
    warpgroups: bool = False

    prefix: ClassVar[str] = "rock:gemm:"


FIELD_NAMES = Tiling.field_names()


def _checked(name: str, kind: str, value: Any) -> int | bool | str:
    text = str(value).strip().lower()
    if kind == "str":
        return text
    if kind == "bool":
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
    def parse(cls, text: str | None, record: type[Choices] = Tiling) -> PerfConfig:
        text = (text or "").strip()
        if text.startswith("attn:"):
            return cls(_rocmlir_hints(text), is_hint=True)
        choices: dict[str, str] = {}
        for item in filter(None, text.removeprefix(record.prefix).split(",")):
            name, equals, value = (part.strip() for part in item.partition("="))
            if not equals or name in choices:
                raise Unsupported(
                    f"perf_config must look like {record.prefix}blockM=128,blockN=64, each choice once, or be a "
                    f"rocMLIR attn:vN: string; got {text[:200]!r}"
                )
            choices[name] = value
        if record is Tiling and choices.keys() >= FIELD_NAMES.keys() - {"pingPong", "splits", "balanced"}:
            choices.setdefault("pingPong", "0")  # A whole tiling from before that choice names the same kernel.
        return cls(record.to_fields(choices))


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
