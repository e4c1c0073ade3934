"""Input data for a graph from a file.

The specs of the graph's attentions tell what its arguments are for. They choose the data only, never the reference.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch_mlir import ir

from rockgen.core.expr import DIAGONAL, KEY_INDEX, ROW_INDEX
from rockgen.core.masks import BOUNDS
from rockgen.core.spec import KEY, AttentionSpec, Score
from rockgen.core.views import View
from rockgen.dialect.conversion import read_spec
from rockgen.dialect.operations import find_ops
from rockgen.driver import Source, modules
from rockgen.errors import RockgenError
from rockgen.passes.shape_inference import infer_shapes
from rockgen.passes.tosa_to_rock import TosaToRock
from rockgen.verify.data import DataOptions, DataSource
from rockgen.verify.edges import edge_values
from rockgen.verify.floats import numpy_type

_LAST, _OFFSET = "last_valid_kv_index", "prefix_offset"


def attentions_of(source: Source, function: str) -> list[AttentionSpec]:
    """Each buffer is the number of an argument, or the set of those that it is computed from."""
    with modules.opened(source) as module:
        chosen = modules.keep_only(module, function)
        infer_shapes(chosen)
        modules.run_pass(module, TosaToRock())
        specs = map(read_spec, find_ops(chosen.operation, "rock.attention", "rock.gridwise_attention"))
        return [spec.with_views(lambda view: replace(view, buffer=_origin(view.buffer))) for spec in specs]


def _origin(buffer: ir.Value) -> int | frozenset[int]:
    if isinstance(buffer, ir.BlockArgument):
        return buffer.arg_number
    pending, seen = [buffer], set()
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            pending += value.owner.operands if isinstance(value, ir.OpResult) else ()
    return frozenset(value.arg_number for value in seen if isinstance(value, ir.BlockArgument))


def graph_inputs(
    arguments: Sequence[Any],
    attentions: Sequence[AttentionSpec],
    options: DataOptions,
    flags: Mapping[str, Any],
) -> list[np.ndarray]:
    """Random data, with key indices and masks where the graph needs them.

    `flags` may hold the values of the bounds. A range of integers that the user chose holds for masks too.
    """
    source, given = DataSource(options), {name: flags[name] for name in BOUNDS if name in flags}
    has_integer_range = "rand_min_int" in flags or "rand_max_int" in flags
    inputs = [source.array(buffer.shape, buffer.dtype) for buffer in arguments]
    roles = _roles(arguments, attentions)
    for index, array in enumerate(inputs):
        if index not in roles and not has_integer_range and options.rand != "none":
            _make_valid(array, any(_is_per_key(index, found) for found in attentions), source.random)
    for index, (role, attention) in roles.items():
        low, high = _index_range(role, attention)
        inputs[index][...] = source.random.integers(low, high, inputs[index].shape, endpoint=True)
    whole = DataSource(replace(options, rand_type="int"))
    for index in sorted(set(flags.get("rand_type_int_for_inputs", ())) & set(range(len(inputs)))):
        inputs[index] = whole.array(arguments[index].shape, arguments[index].dtype)
        roles = {other: role for other, role in roles.items() if other != index or role[0] in given}
    for role, values in given.items():
        for index in _holders(role, roles):
            inputs[index][...] = _spread(role, values, inputs[index])
    if _OFFSET not in given:
        _align_offsets(inputs, roles)
    return inputs


def graph_edge_inputs(inputs: Sequence[np.ndarray], attentions: Sequence[AttentionSpec]) -> list[np.ndarray] | None:
    """Data as in rockgen.verify.edges, or None where the graph gives no way to make all scores equal."""
    if len(attentions) != 1:
        return None
    (attention,) = attentions
    scores = _scores(attention)
    factors = [view for score in scores for view in score.inputs]
    if not all(isinstance(view.buffer, int) for view in (attention.queries, attention.values, *factors)):
        return None
    uses_indices = any(score.value.uses(index) for score in scores for index in (ROW_INDEX, DIAGONAL, KEY_INDEX))
    if uses_indices or not all(view.dtype.is_float for view in factors):
        return None
    changed = [array.copy() for array in inputs]
    contents: list[tuple[View, Any]] = [(attention.values, edge_values(*attention.values.shape[2:]))]
    contents += [(factor, 1) for factor in factors] + [(attention.queries, 0)]
    for view, content in contents:
        digits = view.layout.digits_in(changed[view.buffer].reshape(-1))
        digits[...] = np.broadcast_to(content, view.shape).reshape(digits.shape)
    return changed


def _scores(attention: AttentionSpec) -> list[Score]:
    of_hidden_keys = (attention.hidden.score, attention.hidden.weight_factor) if attention.hidden else ()
    return [score for score in (attention.score, *of_hidden_keys) if score]


def _arguments_behind(views: Iterable[View]) -> set[int]:
    return set().union(*({view.buffer} if isinstance(view.buffer, int) else view.buffer for view in views))


def _is_per_key(index: int, attention: AttentionSpec) -> bool:
    """Whether the argument is behind an input of the scores that has a value for each key."""
    views = (view for score in _scores(attention) for view in score.broadcast_inputs.values() if view.varies_along(KEY))
    return index in _arguments_behind(views)


def _make_valid(array: np.ndarray, is_per_key: bool, random: np.random.Generator) -> None:
    """Gives 0 and 1 to a mask, and to wide integers, which may be tokens or other indices into a table of any size.

    Each row starts with 1 and ends with 0, so it keeps a key and hides one, whichever of the two the graph keeps.
    """
    if array.dtype.kind in "iu" and (is_per_key or array.itemsize >= 4):
        array[...] = random.integers(0, 1, array.shape, endpoint=True)
        if array.ndim and array.shape[-1] > 1:
            array[..., 0], array[..., -1] = 1, 0


def _roles(arguments: Sequence[Any], attentions: Sequence[AttentionSpec]) -> dict[int, tuple[str, AttentionSpec]]:
    """Arguments that hold key indices: those of folded masks, and any other wide integers too few to be a mask."""
    roles: dict[int, tuple[str, AttentionSpec]] = {}
    for index, buffer in enumerate(arguments):
        dtype = numpy_type(buffer.dtype)
        if dtype.kind not in "iu" or not attentions:
            continue
        folded = [
            (role, found)
            for found in attentions
            for role, bound in found.masks.bounds.items()
            if role in BOUNDS and index in _arguments_behind(bound.inputs)
        ]
        if folded and dtype.itemsize > 1:
            roles[index] = folded[0]
        elif dtype.itemsize >= 4 and math.prod(buffer.shape) <= attentions[0].batch * attentions[0].heads:
            if any(_is_per_key(index, found) and buffer.shape[-1:] == (found.key_count,) for found in attentions):
                continue  # A short mask, in a model with many heads.
            roles[index] = "", attentions[0]
    return roles


def _index_range(role: str, attention: AttentionSpec) -> tuple[int, int]:
    """Values that hide some keys and keep others, whether the graph reads them as indices or as lengths."""
    if role == "first_valid_kv_index":
        return 0, attention.key_count // 4
    if role == _OFFSET:
        return 0, max(attention.key_count - attention.rows - 1, 0)
    top_left = attention.masks.causal and attention.masks.prefix_offset is None
    reach = min(attention.key_count, attention.rows) if top_left else attention.key_count
    return reach // 2, max(reach - 2, reach // 2)


def _holders(role: str, roles: Mapping[int, tuple[str, AttentionSpec]]) -> list[int]:
    if holders := [index for index, (found, _) in roles.items() if found == role]:
        return holders
    if len(unknown := [index for index, (found, _) in roles.items() if not found]) == 1:
        return unknown
    raise RockgenError(f"-{role} was given, but no argument of the function can be told to hold it")


def _spread(role: str, values: Sequence[int], array: np.ndarray) -> np.ndarray:
    if array.size % len(values):
        raise RockgenError(f"{role} must contain one value per group (expected {array.size}, got {len(values)})")
    limits = np.iinfo(array.dtype)
    if not all(limits.min <= value <= limits.max for value in values):
        raise RockgenError(f"{role} values must fit in their argument's type, {array.dtype}")
    return np.repeat(values, array.size // len(values)).reshape(array.shape)


def _align_offsets(inputs: Sequence[np.ndarray], roles: Mapping[int, tuple[str, AttentionSpec]]) -> None:
    """Puts the diagonal across P. Far from P, it would hide either nothing or the whole window."""
    lasts = [inputs[index] for index, (role, _) in roles.items() if role == _LAST]
    for index, (role, attention) in roles.items():
        if role == _OFFSET and lasts:
            last = lasts[0].astype(np.int64).clip(0, attention.key_count)
            last = last.reshape(inputs[index].shape) if last.size == inputs[index].size else last.max()
            inputs[index][...] = np.maximum(last - max(attention.rows // 2, 1), 0)
