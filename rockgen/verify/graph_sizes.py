"""The sizes at which a graph with `?` is run, and the static graph that it is at those sizes."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rockgen import dialect
from rockgen.core.extents import Symbolic, evaluate, round_up
from rockgen.dialect import signature
from rockgen.driver import Source, modules, read_source
from rockgen.errors import RockgenError
from rockgen.frontends.onnx.model_file import ModelFile
from rockgen.passes.shape_inference import infer_shapes
from rockgen.passes.specialization import specialize

_TRIES = 4096
_LARGEST_BATCH = 8  # A scalar that is typically no larger is taken for a batch.


def static_graph(source: Source, function: str, given: Mapping[str, int]) -> tuple[Source, dict[str, int]]:
    """Also returns each scalar's value. Those that are not `given` are small, unequal and no multiple of a tile."""
    with modules.opened(source) as module:
        chosen = modules.keep_only(module, function)
        if not any(op.operation.name == "tosa.matmul" for op in modules.body_ops(chosen)):
            advice = "run its TOSA graph or its flags, or call it from Python"
            raise RockgenError(f"@{function} is rock IR with dynamic sizes, for which no data is drawn: {advice}")
        infer_shapes(chosen)
        scalars = signature.symbols(chosen)
        if unknown := given.keys() - scalars.keys():
            raise RockgenError(f"-sizes names {min(unknown)}, but the sizes of @{function} are {', '.join(scalars)}")
        requirements, complaints = signature.requirements(chosen), []
        for drawn in _candidates(scalars):
            sizes = {**drawn, **given}
            if (complaint := _complaint(requirements, sizes)) is None:
                specialize(chosen, sizes)
                if isinstance(source.content, ModelFile):  # Its weights are too many to print.
                    return read_source(module), sizes
                return Source(dialect.to_text(module), source.name), sizes
            complaints.append(complaint)
    raise RockgenError(f"{complaints[0]}; -sizes gives values to {', '.join(scalars)}")


def _candidates(scalars: Mapping[str, Symbolic]) -> Iterator[dict[str, int]]:
    def fitted(scalar: Symbolic, size: int) -> int:
        return min(round_up(max(size, scalar.low), scalar.factor), scalar.high)

    yield {
        name: fitted(scalar, max(2 * scalar.factor, 0 if scalar.typical <= _LARGEST_BATCH else 21 + 14 * number))
        for number, (name, scalar) in enumerate(scalars.items())
    }
    generator = random.Random(0)
    for _ in range(_TRIES):
        yield {name: fitted(scalar, round(2 ** generator.uniform(0, 8))) for name, scalar in scalars.items()}


def _complaint(requirements: Sequence[Any], sizes: Mapping[str, int]) -> str | None:
    for expression, low, high, complaint in requirements:
        if not low <= (number := evaluate(expression, sizes)) <= high:
            return complaint.replace("{}", str(number))
    return None
