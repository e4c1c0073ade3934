"""Runs graphs on the CPU, through upstream MLIR's own lowering and its JIT."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rockgen.driver import modules
from rockgen.driver.source import read_source
from rockgen.errors import RockgenError
from rockgen.passes.host_lowering import to_linalg
from rockgen.runtime.host_arrays import to_numpy
from rockgen.runtime.host_function import HostFunction


def evaluate(source: Any, inputs: Sequence[Any], function: str | None = None) -> list[np.ndarray]:
    """The results of the graph as written, with no matcher and no kernel, and every float widened to float64.

    An input may have any shape that holds the right number of elements.
    """
    parsed = read_source(source)
    with modules.opened(parsed) as module:
        chosen = modules.keep_only(module, function)
        modules.require_static_tensors(chosen)
        if len(inputs) != len(chosen.arguments):
            raise RockgenError(f"{chosen.name.value} takes {len(chosen.arguments)} inputs, got {len(inputs)}")
        to_linalg(module)
        runnable = HostFunction(module, in_float64=True)
    return runnable([to_numpy(value) for value in inputs])
