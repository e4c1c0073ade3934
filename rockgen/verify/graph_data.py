"""Input data for a graph from a file."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rockgen.errors import RockgenError
from rockgen.verify.data import DataOptions, DataSource
from rockgen.verify.edges import edge_values
from rockgen.verify.floats import is_float, numpy_type
from rockgen.verify.graph_roles import Attention, Operand

_LAST, _OFFSET = "last_valid_kv_index", "prefix_offset"


def graph_inputs(
    arguments: Sequence[Any],
    attentions: Sequence[Attention],
    options: DataOptions,
    given: Mapping[str, Sequence[int]],
    has_integer_range: bool = False,
) -> list[np.ndarray]:
    """Random data, with key indices and masks where the graph needs them.

    `given` has the values of P and the offset, if any. A range of integers that the user chose holds for masks too.
    """
    source = DataSource(options)
    inputs = [source.array(buffer.shape, buffer.dtype) for buffer in arguments]
    roles = _roles(arguments, attentions)
    for index, array in enumerate(inputs):
        if index not in roles and not has_integer_range and options.rand != "none":
            _make_valid(array, any(index in attention.per_key for attention in attentions), source.random)
    for index, (role, attention) in roles.items():
        low, high = _index_range(role, attention)
        inputs[index][...] = source.random.integers(low, high, inputs[index].shape, endpoint=True)
    for role, values in given.items():
        for index in _holders(role, roles):
            inputs[index][...] = _spread(role, values, inputs[index])
    if _OFFSET not in given:
        _align_offsets(inputs, roles)
    return inputs


def graph_edge_inputs(inputs: Sequence[np.ndarray], attentions: Sequence[Attention]) -> list[np.ndarray] | None:
    """Data as in rockgen.verify.edges, or None where the graph gives no way to make all scores equal."""
    if len(attentions) != 1:
        return None
    (attention,) = attentions
    factors = [operand for operand in attention.score_inputs if operand and is_float(inputs[operand.argument].dtype)]
    all_equal = len(factors) == len(attention.score_inputs) and not attention.scores_use_indices
    if not all_equal or attention.queries is None or attention.values is None:
        return None
    changed = [array.copy() for array in inputs]
    _write(changed, attention.values, edge_values(*attention.values.layout.shape[2:]))
    for operand in factors:
        _write(changed, operand, 1)
    _write(changed, attention.queries, 0)
    return changed


def _make_valid(array: np.ndarray, is_per_key: bool, random: np.random.Generator) -> None:
    """Gives 0 and 1 to a mask, and to wide integers, which may be tokens or other indices into a table of any size.

    Each row starts with 1 and ends with 0, so it keeps a key and hides one, whichever of the two the graph keeps.
    """
    if array.dtype.kind in "iu" and (is_per_key or array.itemsize >= 4):
        array[...] = random.integers(0, 1, array.shape, endpoint=True)
        if array.ndim and array.shape[-1] > 1:
            array[..., 0], array[..., -1] = 1, 0


def _roles(arguments: Sequence[Any], attentions: Sequence[Attention]) -> dict[int, tuple[str, Attention]]:
    """Arguments that hold key indices: those of folded masks, and any other wide integers too few to be a mask."""
    roles: dict[int, tuple[str, Attention]] = {}
    for index, buffer in enumerate(arguments):
        dtype = numpy_type(buffer.dtype)
        if dtype.kind not in "iu" or not attentions:
            continue
        folded = [(role, found) for found in attentions for role, users in found.bounds.items() if index in users]
        if folded and dtype.itemsize > 1:
            roles[index] = folded[0]
        elif dtype.itemsize >= 4 and math.prod(buffer.shape) <= attentions[0].heads:
            if any(index in found.per_key and buffer.shape[-1:] == (found.keys,) for found in attentions):
                continue  # A short mask, in a model with many heads.
            roles[index] = "", attentions[0]
    return roles


def _index_range(role: str, attention: Attention) -> tuple[int, int]:
    """Values that hide some keys and keep others, whether the graph reads them as indices or as lengths."""
    if role == "first_valid_kv_index":
        return 0, attention.keys // 4
    if role == _OFFSET:
        return 0, max(attention.keys - attention.rows - 1, 0)
    top_left = attention.causal and _OFFSET not in attention.bounds
    reach = min(attention.keys, attention.rows) if top_left else attention.keys
    return reach // 2, max(reach - 2, reach // 2)


def _holders(role: str, roles: Mapping[int, tuple[str, Attention]]) -> list[int]:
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


def _align_offsets(inputs: Sequence[np.ndarray], roles: Mapping[int, tuple[str, Attention]]) -> None:
    """Puts the diagonal across P. Far from P, it would hide either nothing or the whole window."""
    lasts = [inputs[index] for index, (role, _) in roles.items() if role == _LAST]
    for index, (role, attention) in roles.items():
        if role == _OFFSET and lasts:
            last = lasts[0].astype(np.int64).clip(0, attention.keys)
            last = last.reshape(inputs[index].shape) if last.size == inputs[index].size else last.max()
            inputs[index][...] = np.maximum(last - max(attention.rows // 2, 1), 0)


def _write(arrays: Sequence[np.ndarray], operand: Operand, content: np.ndarray | int) -> None:
    flat, layout = arrays[operand.argument].reshape(-1), operand.layout
    sizes = [mode.size for mode in layout.modes]
    strides = [mode.stride * flat.itemsize for mode in layout.modes]
    view = np.lib.stride_tricks.as_strided(flat[layout.offset :], sizes, strides)
    view[...] = np.broadcast_to(content, layout.shape).reshape(sizes)
