"""rockgen compiles attention from TOSA graphs to GPU kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from rockgen.errors import RockgenError
from rockgen.version import __version__

if TYPE_CHECKING:
    from rockgen.api import (
        append_kv,
        attention,
        attention_backward,
        compile_attention,
        linear_attention,
        merge_attention,
    )
    from rockgen.driver import compile
    from rockgen.frontends.problem import Problem
    from rockgen.program import Program, load
    from rockgen.warm_up import precompile

__all__ = [
    "Problem",
    "Program",
    "RockgenError",
    "__version__",
    "append_kv",
    "attention",
    "attention_backward",
    "compile",
    "compile_attention",
    "linear_attention",
    "load",
    "merge_attention",
    "precompile",
]

# Imported on first use, so that `import rockgen` costs nothing.
_HOMES = {
    "append_kv": "rockgen.api",
    "attention": "rockgen.api",
    "attention_backward": "rockgen.api",
    "compile_attention": "rockgen.api",
    "linear_attention": "rockgen.api",
    "merge_attention": "rockgen.api",
    "precompile": "rockgen.warm_up",
    "compile": "rockgen.driver",
    "load": "rockgen.program",
    "Problem": "rockgen.frontends.problem",
    "Program": "rockgen.program",
}


def __getattr__(name: str) -> Any:
    if name == "flash_attn":
        return importlib.import_module("rockgen.flash_attn")
    if name not in _HOMES:
        raise AttributeError(f"module 'rockgen' has no attribute '{name}'")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
