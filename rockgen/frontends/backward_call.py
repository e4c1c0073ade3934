"""Checks the arguments of rockgen.attention_backward, and makes its call. docs/training.md describes them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rockgen.core.arrays import Array
from rockgen.core.backward_spec import BackwardSpec, InputGradient
from rockgen.core.dtypes import DTYPES, F32, FLOAT_TYPES, KERNEL_TYPES, DType
from rockgen.core.extents import MAX_EXTENT, Extent
from rockgen.core.masks import BOUNDS, Masks
from rockgen.core.spec import BLOCK_OPERANDS, HEAD_DIM, KEY, AttentionSpec, Formulas, Score
from rockgen.core.views import Layout, View
from rockgen.errors import RockgenError, require
from rockgen.frontends.call import Call
from rockgen.frontends.keyword_values import WIDE_FLOATS, Read, checked_boolean, require_writable
from rockgen.frontends.keywords import AttentionKeywords

MAX_HEAD_DIM = 256
NO_GRADIENT = ("block_table", "key_indices", "q_scale", "k_scale", "v_scale", "out_scale")
FORWARD_ONLY = ("split_kv", "out_dtype", "return_lse")
DIFFERENTIABLE = ("bias", "alibi_slopes", "sinks")
_TYPICAL_BATCH, _TYPICAL_ROWS = 4, 4096


def backward_call(keywords: Mapping[str, Any], read: Read, formulas: Score | Formulas | None = None) -> Call:
    """`formulas` is attention_call's `score`. `gradients_of` may name its inputs too.

    The call's results are dq, dk, dv and then the further gradients, in the order of `gradients_of`.
    """
    for name in NO_GRADIENT:
        require(keywords.get(name) is None, f"an attention with {name} has no backward pass")
    for name in FORWARD_ONLY:
        require(keywords.get(name) is None, f"{name} is for the forward pass alone: leave it out")
    is_from_graph = isinstance(formulas, Formulas)
    # A row that held NaN has a gradient of NaN in the graph too, whatever became of its weights.
    formulas = replace(formulas, zeroes_nan_rows=False) if isinstance(formulas, Formulas) else Formulas(formulas)
    if formulas.hidden:  # The score does all the masking. The kernels skip the tiles where its fill does not count.
        formulas = replace(formulas, score=formulas.hidden.score, masks=Masks())
        keywords = {name: value for name, value in keywords.items() if name not in (*BOUNDS, *BLOCK_OPERANDS)}
    given = _BackwardKeywords(keywords, read)
    given.is_from_graph = is_from_graph
    return given.backward(formulas)


class _BackwardKeywords(AttentionKeywords):
    """O and the LSE are read. One program serves any batch and length, as no class of those has tiles of its own."""

    _may_be_short = _may_be_light = False

    def backward(self, formulas: Formulas) -> Call:
        self._check_operands()
        is_deterministic = checked_boolean("deterministic", self.get("deterministic", False))
        call, further = self.call(formulas), self._further_inputs(formulas.score)
        out, lse = call.results
        output_gradient = self._matching("d_out", out.shape, [DTYPES[self.q.dtype]])
        lse_gradient, share = (
            None if self.get(name) is None else self._matching(name, lse.shape, [F32]) for name in ("d_lse", "share")
        )
        gradients = list(map(self._gradient, "qkv"))
        others = {array.name: Array.row_major(f"d_{array.name}", array.shape, F32.name) for array in further}
        call.results = [*gradients, *others.values()]
        for array in filter(None, (output_gradient, lse_gradient, share, *gradients)):
            call.check_device(array)
        if (attention := call.spec) is None:
            call.zeros = [result.name for result in call.results]
            return call

        attention = attention.over_all_keys() if attention.hidden else attention
        entries, heads, rows, _ = attention.queries.shape
        dq, dk, dv = map(_with_four_axes, gradients)
        sinks, names = others.get("sinks"), [name for name in others if name != "sinks"]
        if self.keys == 0:  # The attention then has no score.
            call.zeros, names = [others[name].name for name in names], []

        def per_row(array: Array | None) -> View | None:
            return array and call.view(array.axes(None, 1, 0) if self.has_flat_rows else array, (entries, heads, rows))

        call.spec = BackwardSpec(
            attention,
            self._queries(_with_four_axes(output_gradient), entries, heads, rows),
            call.rows(dq, entries, heads, rows),
            self._cache_gradient(dk, attention.keys),
            self._cache_gradient(dv, attention.values),
            lse_gradient=per_row(lse_gradient),
            share=per_row(share),
            sink_gradient=sinks and self._dense(sinks, (heads,)),
            input_gradients=tuple(self._input_gradient(attention, name, others[name]) for name in names),
            is_deterministic=is_deterministic,
            sink_place=list(others).index("sinks") if sinks and names else 0,
        )
        return call

    def _check_operands(self) -> None:
        for array in (self.q, self.k, self.v):
            dtype, size = DTYPES[array.dtype], array.shape[HEAD_DIM]
            require(dtype in FLOAT_TYPES, f"{array.name} is {dtype.array_name}, which has no gradient")
            require(
                size <= MAX_HEAD_DIM, f"the backward pass takes head dims to {MAX_HEAD_DIM}, got {size} in {array.name}"
            )

    def _results(self) -> list[Array]:
        """Those of the forward pass."""
        leading = (self.rows, self.heads) if self.has_flat_rows else self.q.shape[:HEAD_DIM]
        out = self._matching("out", (*leading, self.v.shape[HEAD_DIM]), FLOAT_TYPES)
        return [out, self._matching("lse", leading, [F32])]

    def _matching(self, name: str, shape: Sequence[int], dtypes: Sequence[DType]) -> Array:
        array = self.read(name, self.get(name), dtypes, False)
        require(array.shape == tuple(shape), f"{name} must have shape {list(shape)}, got {list(array.shape)}")
        return array

    def _query_extents(self) -> tuple[Extent, Extent]:
        batch = self._call.extent("sequences", self.batch, _TYPICAL_BATCH)
        return batch, self._call.extent("rows", self.rows, _TYPICAL_ROWS, high=MAX_EXTENT // self.heads)

    def _queries(self, q: Array, entries: Extent, heads: int, rows: Extent) -> View:
        """Tiles of Q and dO stream through LDS, as those of K and V do."""
        return self._call.cache(q, entries, rows, key_run=1)

    def _gradient(self, of: str) -> Array:
        """With the shape that the operand was given in."""
        name, operand = f"d{of}", self.read(of, self.get(of), FLOAT_TYPES, False)
        if self.get(name) is None:
            return Array.row_major(name, operand.shape, operand.dtype)
        require_writable(array := self._matching(name, operand.shape, [DTYPES[operand.dtype]]))
        return array

    def _cache_gradient(self, array: Array, operand: View) -> View:
        if self.keys > 0:
            return self._call.rows(array, *operand.shape[:HEAD_DIM])
        empty = array._replace(shape=(self.batch, 1, 0, array.shape[HEAD_DIM]), strides=(0,) * 4, origin=None)
        return self._call.view(empty, operand.shape, zeros=range(4))

    def _further_inputs(self, score: Score | None) -> list[Array]:
        """Those that `gradients_of` names, as they were given."""
        names = self.get("gradients_of") or ()
        if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
            raise RockgenError(f"gradients_of must be a tuple of names, such as ('bias',), got {names!r}")
        own = {getattr(item, "name", item): item for item in (score.inputs if score else ())}
        arrays = []
        for name in names:
            known = ", ".join([*DIFFERENTIABLE, *own])
            require(name in (*DIFFERENTIABLE, *own), f"gradients_of may name {known}, got {name!r}")
            require(names.count(name) == 1, f"gradients_of names {name} twice")
            array = own.get(name)
            if not isinstance(array, Array):
                array = self.array(name, KERNEL_TYPES if name in ("bias", *own) else WIDE_FLOATS)
            if array is None:
                raise RockgenError(f"gradients_of names {name}, which is not given")
            require(DTYPES[array.dtype].is_float, f"{name} is {DTYPES[array.dtype].array_name}, which has no gradient")
            arrays.append(array)
        return arrays

    def _input_gradient(self, attention: AttentionSpec, name: str, gradient: Array) -> InputGradient:
        assert attention.score is not None
        numbers = [at for at, view in enumerate(attention.score_inputs) if view.buffer == name]
        require(len(numbers) == 1, f"{name} is several inputs of the score, so it has no gradient of its own")
        shape = attention.score_inputs[number := numbers[0]].shape
        if number in attention.score.tables:
            return InputGradient(number, self._dense(gradient, shape))
        sizes = (*self.q.shape[:KEY], self.keys)
        if name == "alibi_slopes":
            gradient, sizes = gradient.padded(2).axes(0, 1, None, None), (self.batch, self.heads, 1, 1)
        axes = zip(shape, sizes, (gradient := gradient.padded(4)).shape, strict=True)
        return InputGradient(
            number, self._dense(gradient, [extent if own == size else 1 for extent, size, own in axes])
        )

    def _dense(self, array: Array, shape: Sequence[Extent]) -> View:
        """A result whose strides follow from its extents."""
        self._call.arrays[array.name] = array
        self._call.seen.append((array, shape, [0] * len(shape)))
        return View(array.name, F32, Layout.row_major(shape).simplified())


def _with_four_axes(array: Array) -> Array:
    return array.axes(None, 1, 0, 2) if len(array.shape) == 3 else array
