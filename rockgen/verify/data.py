"""Seeded input data."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rockgen.core.arrays import Array
from rockgen.core.backward_spec import BackwardSpec
from rockgen.core.extents import ceil_div
from rockgen.core.spec import AttentionSpec
from rockgen.core.views import Layout
from rockgen.errors import RockgenError
from rockgen.frontends.problem import Problem
from rockgen.runtime.host_arrays import aligned_empty
from rockgen.verify.floats import is_float, largest, numpy_type

_CHUNK = 2**20
# Scores this far apart make a wrong product show in O, yet leave many keys a share of each row.
_SCORE_DEVIATION = 2.0
_LARGEST_DEVIATION = 64
_FAINT_FEATURE = -6
_DRAWN = ("q", "k", "v", "quant_bias", "quant_scale", "scale", "bias")
# Powers of two, so that the edge data stay exact.
_TENSOR_SCALES = {"k_scale": 2.0, "v_scale": 4.0, "q_scale": 0.5, "out_scale": 0.5}
_FACTOR_RANGES = {"k_scale": (0.5, 1.5), "v_scale": (0.5, 2), "sinks": (0, 6), "alibi_slopes": (0, 0.25)}
_FACTOR_RANGES |= {"q_scale": (0.5, 1.5), "out_scale": (0.25, 2)}


@dataclass(frozen=True)
class DataOptions:
    """The -rand flags. Ranges include their lower end only, unless both ends are equal."""

    rand: int | str = 1
    rand_type: str = "float"
    rand_min: float | None = None
    rand_max: float | None = None
    rand_min_int: int = -5
    rand_max_int: int = 5

    def __post_init__(self) -> None:
        if self.float_range[0] > self.float_range[1]:
            raise RockgenError("rand_min ({:g}) must not exceed rand_max ({:g})".format(*self.float_range))
        if self.rand_min_int > self.rand_max_int:
            raise RockgenError(f"rand_min_int ({self.rand_min_int}) must not exceed rand_max_int ({self.rand_max_int})")

    @property
    def float_range(self) -> tuple[float, float]:
        return -1 if self.rand_min is None else self.rand_min, 1 if self.rand_max is None else self.rand_max

    @property
    def is_default_range(self) -> bool:
        return isinstance(self.rand, int) and self.rand_type == "float" and self.rand_min is self.rand_max is None


class DataSource:
    """Draws arrays one after another from one seed."""

    def __init__(self, options: DataOptions) -> None:
        self.options = options
        self.random = np.random.default_rng(options.rand if isinstance(options.rand, int) else 1)

    def array(self, shape: Sequence[int], dtype: Any, amplitude: float = 1.0) -> np.ndarray:
        flat = np.empty(math.prod(shape), numpy_type(dtype))
        for start in range(0, flat.size, _CHUNK):
            flat[start : start + _CHUNK] = self._draw(start, min(_CHUNK, flat.size - start), flat.dtype, amplitude)
        return flat.reshape(shape)

    def _draw(self, start: int, count: int, dtype: np.dtype, amplitude: float) -> np.ndarray:
        options = self.options
        if options.rand == "none":
            return np.ones(count)
        if options.rand == "fixed":
            pattern = np.array([0.5, -1, 0.75] if is_float(dtype) else [1, -1, 2])
            return pattern[np.arange(start, start + count) % len(pattern)]
        if dtype.kind == "b":
            return self.random.random(count) < 0.5
        if is_float(dtype) and options.rand_type == "float":
            low, high = options.float_range
            _check_fits(low, high, dtype, "rand_min and rand_max")
            return self.random.uniform(low, high, count) * amplitude
        low = max(options.rand_min_int, 0) if dtype.kind == "u" else options.rand_min_int
        high = max(options.rand_max_int - 1, low)
        _check_fits(low, high, dtype, "rand_min_int and rand_max_int")
        return self.random.integers(low, high, count, endpoint=True)


def blank_inputs(problem: Problem) -> dict[str, np.ndarray]:
    """The program's inputs by name, with the bounds and the starts of the sequences filled in."""
    views = {view.buffer: view for view in reversed(static_spec(problem).inputs)}
    shapes: dict[str, Any] = {} if problem.dynamic else {buffer.name: buffer.shape for buffer in problem.arguments}
    inputs = {}
    for name in dict.fromkeys(view.buffer for view in problem.spec.inputs):
        memory = aligned_empty((math.prod(problem.arrays[name].shape),), problem.arrays[name].dtype)
        memory[:] = problem.lengths.get("cu_seqlens_q" if name == "cu_seqlens" else name) or 0
        inputs[name] = memory.reshape(shapes[name]) if shapes else views[name].layout.read(memory)
    return inputs


def logical(problem: Problem, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Writable views of the inputs, shaped as `problem.arrays` has them: Q, K and V are [B,heads,position,D]."""
    memory = {"v": inputs["k"], **inputs}
    arrays = (array for array in problem.arrays.values() if array.name in memory)
    return {array.name: Layout.strided(array.shape, array.strides).read(memory[array.name]) for array in arrays}


def scalars_of(problem: Problem) -> dict[str, Any]:
    """What a run gives the program beside its arrays."""
    scalars = problem.call.scalars if problem.dynamic else {}
    return scalars | {name: value for name, value in _TENSOR_SCALES.items() if name in scalars}


def static_spec(problem: Problem) -> AttentionSpec:
    return problem.spec.at(scalars_of(problem))


def backward_spec(problem: Problem) -> BackwardSpec:
    """Likewise, of a problem with `backward`."""
    return problem.call.spec.at(scalars_of(problem))


def empty_array(array: Array) -> np.ndarray:
    layout = Layout.strided(array.shape, array.strides)
    return layout.read(aligned_empty((layout.span,), array.dtype))


def problem_inputs(problem: Problem, options: DataOptions | None = None) -> list[np.ndarray]:
    """One array per argument. With the default range, Q (for i8, quantScale) is sized to spread the scores evenly."""
    options = options or DataOptions()
    source, inputs = DataSource(options), blank_inputs(problem)
    arrays, spreads = logical(problem, inputs), options.is_default_range and not problem.linear
    integer_square = max(options.rand_min_int**2, options.rand_max_int**2, 1) / 3
    term = math.sqrt(integer_square / 3) if problem.kv_type == "i8" else 1 / 3  # The size of one in a product.
    for name in filter(inputs.__contains__, _DRAWN):
        if name == "quant_scale" and spreads:
            arrays[name][...] = _spreading_factor(problem, integer_square)
        elif arrays[name].dtype != bool:
            memory = Layout.row_major([arrays[name].size]).read(arrays[name])
            is_sized = name == "q" and spreads and is_float(memory.dtype)
            amplitude = min(_spreading_factor(problem, term), largest(memory.dtype)) if is_sized else 1
            memory[:] = source.array(memory.shape, memory.dtype, amplitude)
    draw_factors(arrays, source.random)
    if problem.linear and options.is_default_range:
        _sharpen(arrays["q"], arrays["k"], arrays["v"])
    choose_keys(problem, arrays, source.random)
    return list(inputs.values())


def draw_factors(arrays: Mapping[str, np.ndarray], random: np.random.Generator) -> None:
    """Fills the scales, the sinks and the slopes."""
    for name, (low, high) in _FACTOR_RANGES.items():
        if name in arrays:
            arrays[name][...] = random.uniform(low, high, arrays[name].shape)


def choose_keys(problem: Problem, arrays: Mapping[str, np.ndarray], random: np.random.Generator) -> None:
    """Fills the block table, the sparse blocks, the tree, the lists and ranges of keys, a boolean bias and the seed."""
    if problem.tree_mask:
        arrays["tree_mask"][...] = random.random(arrays["tree_mask"].shape) < 0.5
    if count := problem.top_k:  # No key comes twice. Some are negative or past the sequence's end.
        choices = np.arange(-count // 8, max(problem.seq_len_k + 2, count))
        for row in np.ndindex(arrays["key_indices"].shape[:2]):
            arrays["key_indices"][row] = random.choice(choices, count, replace=False)
    if problem.key_ranges:  # Neighbouring rows share a range, as those of a document do. A few ranges are empty.
        ranges = arrays["key_ranges"]
        ends = np.sort(random.integers(-2, problem.seq_len_k + 2, ranges.shape), axis=2)
        ends[random.random(ends.shape[:2]) < 0.1] = 1, 0
        starts_document = random.random(ranges.shape[1]) < random.choice([0.01, 0.05, 1])
        ranges[...] = ends[:, np.maximum.accumulate(np.arange(ranges.shape[1]) * starts_document)]
    if problem.dropout:
        arrays["dropout_seed"][...] = random.integers(-(2**63), 2**63)
    if problem.bias_type == "bool":
        arrays["bias"][...] = random.random(arrays["bias"].shape) < 0.75
    if page := problem.page_size:
        # The pool's first and last pages stay unused, since that is where a clamped entry would lead.
        table, spec = arrays["block_table"], static_spec(problem)
        table[...] = 1 + random.permutation(problem.arrays["k"].shape[0] - 2)[: table.size].reshape(table.shape)
        for number, pages in enumerate(table):
            visible = spec.entry(number, problem.lengths).visible()
            pages[: visible.begin // page] = -1
            pages[ceil_div(visible.end, page) if visible.end > visible.begin else 0 :] = -1
    if (density := problem.block_density) is not None:
        shape = arrays["block_indices" if problem.block_lists else "block_mask"].shape
        ranks = random.permuted(np.broadcast_to(np.arange(shape[3]), shape), axis=3)
        present = ranks < np.maximum(np.floor(density * shape[3] + random.random((*shape[:3], 1))), density > 0)
        if problem.block_lists:
            # The absent blocks follow the listed ones, where a count read wrongly would find them.
            arrays["block_indices"][...] = np.argsort(~present, axis=3, kind="stable")
            arrays["block_counts"][...] = present.sum(axis=3)
        else:
            arrays["block_mask"][...] = present


def _spreading_factor(problem: Problem, mean_square: float) -> float:
    # Small scores would pass through a cap unchanged.
    wanted = min(max((problem.softcap or 0) / 4, _SCORE_DEVIATION), _LARGEST_DEVIATION)
    deviation = math.sqrt(problem.head_dim_qk) * mean_square * abs(problem.scale or 1)
    return min(max(wanted / deviation, 2**-14), 2**10)


def _sharpen(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> None:
    """Linear attention's weights are sums over the features, so all would be alike and O near zero.

    Here one feature rules each row, and V follows K.
    """
    rows, head_dim = q.shape[2:]
    q[...] = q.astype(np.float32) + _FAINT_FEATURE * (np.arange(rows)[:, None] % head_dim != np.arange(head_dim))
    v[...] = v.astype(np.float32) / 2 + k[..., np.arange(v.shape[3]) % head_dim].astype(np.float32)


def _check_fits(low: float, high: float, dtype: np.dtype, flags: str) -> None:
    most = min(largest(dtype), 2.0**62) if is_float(dtype) else np.iinfo(dtype).max
    least = -most if is_float(dtype) else np.iinfo(dtype).min
    if low < least or high > most:
        raise RockgenError(f"the range of {flags} does not fit in {dtype}")
