"""Checks the keywords of rockgen.attention and its kin, and makes their call. docs/serving.md describes them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rockgen.core.arrays import Array
from rockgen.core.dtypes import (
    BF16,
    BY_ARRAY_NAME,
    DTYPES,
    E4M3_TYPES,
    F16,
    F32,
    FLOAT_TYPES,
    FP8_TYPES,
    I1,
    I32,
    I64,
    INDEX_TYPES,
    INT32_MAX,
    KERNEL_TYPES,
    QUANTISED_TYPES,
    DType,
)
from rockgen.core.expr import HEAD_INDEX, load
from rockgen.core.extents import MAX_EXTENT, Extent, ceil_div, one_if_below, smallest, symbol
from rockgen.core.masks import BOUNDS, RULES, Bound, Masks
from rockgen.core.prefill_classes import PrefillClasses
from rockgen.core.row_classes import FEW_KEYS, FEW_SEQUENCES, ROW_CLASSES, SHORT_CLASSES, row_class, short_class
from rockgen.core.spec import (
    BATCH,
    BLOCK_OPERANDS,
    HEAD,
    HEAD_DIM,
    KEY,
    MAX_LINEAR_HEAD_DIM,
    POSITION,
    ROW,
    SPLIT,
    AttentionSpec,
    Formulas,
    Score,
    by_column_group,
)
from rockgen.core.views import VECTOR_BYTES, View
from rockgen.errors import RockgenError, require
from rockgen.frontends import scores
from rockgen.frontends.call import Call, is_key_major
from rockgen.frontends.dropout import checked_dropout
from rockgen.frontends.key_selections import KeySelections
from rockgen.frontends.keyword_values import (
    ANY_FLOATS,
    WIDE_FLOATS,
    Read,
    checked_boolean,
    checked_integer,
    checked_number,
    checked_softcap,
    is_integer,
    require_writable,
)
from rockgen.frontends.operand_keywords import Operands
from rockgen.frontends.scale_keywords import cache_scale, row_scale

MAX_MERGED_SPLITS = 4096

_TYPICAL_KEYS = 8192
_LIGHT_WORK = 2**32  # Multiply-adds: about what a GPU does in the time of a few launches.
_LIGHT_KEYS = 2048
_ROWS_PER_READ = 128  # Reading a key takes about as long as its products with so many rows.
KEY_RUN = 8  # Operands whose keys are neighbours load this many at once, where the key count is a multiple.


def attention_call(keywords: Mapping[str, Any], read: Read, score: Score | Formulas | None = None) -> Call:
    """`score` comes before the keywords' soft cap, ALiBi and bias. Its inputs are Arrays, or the names of keywords.

    Formulas come from a graph, whose P may have any value and whose block mask any type.
    """
    given = AttentionKeywords(keywords, read)
    given.is_from_graph = isinstance(score, Formulas)
    return given.call(score if isinstance(score, Formulas) else Formulas(score, checks_pages=True))


def linear_attention_call(keywords: Mapping[str, Any], read: Read) -> Call:
    given = Operands(keywords, read)
    q, k, v, causal = given.q, given.k, given.v, checked_boolean("causal", keywords.get("causal", False))
    epsilon = checked_number("eps", keywords.get("eps", 0.0))
    require(epsilon >= 0, f"eps must not be negative, got {epsilon}")
    is_plain = q.dtype == k.dtype == v.dtype and DTYPES[q.dtype] in FLOAT_TYPES
    require(is_plain, "linear attention cannot take an fp8 cache, an int8 one or an fp8 q")
    require(
        k.shape[HEAD] == v.shape[HEAD], f"k and v must have the same heads, got {k.shape[HEAD]} and {v.shape[HEAD]}"
    )
    require(
        not causal or given.rows == given.keys,
        f"causal linear attention needs a key per row, got {given.keys} for {given.rows}",
    )
    require(
        q.shape[HEAD_DIM] <= MAX_LINEAR_HEAD_DIM,
        f"the head dim of linear attention must be at most {MAX_LINEAR_HEAD_DIM}, got {q.shape[HEAD_DIM]}",
    )
    output = Array.row_major("out", (*q.shape[:HEAD_DIM], v.shape[HEAD_DIM]), q.dtype)
    call = Call(q.device, [output])
    if math.prod(output.shape) == 0:
        return call
    require(given.keys > 0, "linear attention needs at least one key")
    # The kernels number the elements with 32 bits.
    elements = max(math.prod(array.shape) for array in (q, k, output))
    require(
        elements <= MAX_EXTENT,
        f"linear attention takes {MAX_EXTENT} elements a tensor, got {elements}: split the batch",
    )
    batch = call.extent("sequences", given.batch, typical=4)
    rows = call.extent("rows", given.rows, typical=4096, high=MAX_EXTENT // given.heads)
    keys = rows if causal else call.extent("keys", given.keys, typical=4096)
    call.spec = AttentionSpec(
        call.rows(q, batch, given.heads, rows),
        call.cache(k, batch, keys, key_run=1),
        call.cache(v, batch, keys, key_run=1),
        call.rows(output, batch, given.heads, rows).with_unit_axis(SPLIT),
        None,
        DTYPES[v.dtype],
        masks=Masks(causal=causal),
        linear_eps=epsilon,
    )
    for view in (call.spec.queries, call.spec.keys, call.spec.output):
        call.depends_on(math.prod(view.shape), MAX_EXTENT + 1)
    return call


class AttentionKeywords(Operands):
    is_from_graph = False

    def call(self, formulas: Formulas) -> Call:
        get, q = self.get, self.q
        rules, softcap = self._rules(), checked_softcap(get("softcap"))
        scale = 1 / math.sqrt(q.shape[HEAD_DIM]) if get("scale") is None else checked_number("scale", get("scale"))
        self._splits = checked_integer("split_kv", get("split_kv"), 1, MAX_MERGED_SPLITS)
        self._call = call = Call(q.device, self._results())
        for array in (self.k, self.v, *call.results):
            call.check_device(array)
        if math.prod(q.shape[:HEAD_DIM]) == 0:
            return call
        require(self.v.shape[HEAD_DIM] > 0, "v must have a positive head dim")
        formulas = replace(formulas, score=self._score(formulas.score, softcap))
        rules |= formulas.masks.given

        self._long = PrefillClasses(self.heads, self.k.shape[HEAD], q.shape[HEAD_DIM], formulas.score, rules["causal"])
        self._batch, self._rows = self._query_extents()
        leading = 1 if self.row_starts else self._batch, self.heads, self._rows
        flat = (1, 0, 2) if self.has_flat_rows else ()
        output, *lse = (array.axes(None, *flat[: len(array.shape)]) if flat else array for array in call.results)
        row_starts = self.row_starts and call.view(self.row_starts, (self._batch + 1,))
        has_keys = self.keys > 0 and self.k.shape[BATCH] > 0
        cache = self._cache(formulas, row_starts) if has_keys else self._no_cache()
        call.spec = AttentionSpec(
            queries=self._queries(q, *leading),
            output=call.rows(output, *leading).with_unit_axis(SPLIT),
            lse=call.view(lse[0], leading).with_unit_axis(SPLIT) if lse else None,
            probability_dtype=self._probability_dtype(cache),
            scale=scale,
            cu_seqlens_q=row_starts,
            **cache,
            query_scale=self._row_scale("q_scale"),
            output_scale=self._row_scale("out_scale"),
            masks=Masks(**rules | self._bounds(rules)),
            zeroes_nan_rows=formulas.zeroes_nan_rows,
            sinks=self._sinks(),
            weight_factor=checked_dropout(self, call),
            merged_splits=self._splits,
        )
        is_fp8 = DTYPES[q.dtype] in FP8_TYPES
        require(not (is_fp8 and call.spec.weight_factor), "an fp8 q cannot be combined with dropout_p")
        if has_keys:
            selections = KeySelections(self, call, call.spec, (self.batch, self.heads, self.rows, self.keys))
            call.spec = replace(
                call.spec,
                key_indices=selections.key_indices(self.k),
                blocks=selections.blocks(formulas.inverts_blocks, self.is_from_graph),
                tree_mask=selections.tree_mask(),
            )
        return call

    def _queries(self, q: Array, entries: Extent, heads: int, rows: Extent) -> View:
        return self._call.rows(q, entries, heads, rows)

    def _probability_dtype(self, cache: Mapping[str, Any]) -> DType:
        q, k, v = (DTYPES[array.dtype] for array in (self.q, self.k, self.v))
        key_groups, value_groups = (by_column_group(cache.get(name)) for name in ("key_scale", "value_scale"))
        if v not in QUANTISED_TYPES:
            return v
        if q in FP8_TYPES and (key_groups or value_groups):
            return BF16  # It takes the scaled values, which may have any size.
        if q == F32 or value_groups or (q == k == v and q in E4M3_TYPES):
            return q
        # f16 holds every 8-bit value, weighs more finely than bf16, and is what the chips widen fp8 to.
        return F16

    def _rules(self) -> dict[str, Any]:
        """The masks that are no run-time data."""
        get, causal = self.get, self.get("causal", False)
        bottom_right = isinstance(causal, str) and causal == "bottom_right"
        causal = bottom_right or checked_boolean("causal", causal, "True, False or 'bottom_right'")
        require(
            not bottom_right or get("prefix_offset") is None,
            "causal='bottom_right' and prefix_offset both place the diagonal: give one of them",
        )
        look_backs = {
            name: checked_integer(name, get(name), rule.least) for name, rule in RULES.items() if rule.kind is int
        }
        for name, rule in RULES.items():
            if rule.needs and get(name) is not None:
                causal |= rule.needs == "causal"
                require(
                    rule.needs == "causal" or get(rule.needs) is not None,
                    f"{name} requires {rule.needs}, where the window ends; "
                    "for a window that moves with each row, use causal_look_back",
                )
        # Past the range of int32, a look-back hides no key.
        hiding = {name: value for name, value in look_backs.items() if value is not None and value <= INT32_MAX}
        return {"causal": causal, "bottom_right": bottom_right, **hiding}

    def _results(self) -> list[Array]:
        leading = (self.rows, self.heads) if self.has_flat_rows else self.q.shape[:HEAD_DIM]
        given = self.array("out", ANY_FLOATS, takes_list=False)
        dtype = output_dtype(DTYPES[self.q.dtype], self.get("out_dtype"), given and DTYPES[given.dtype])
        wanted = Array.row_major("out", (*leading, self.v.shape[HEAD_DIM]), dtype.name)
        output = given or wanted
        if (output.shape, output.dtype) != (wanted.shape, wanted.dtype):
            spelt = [f"{DTYPES[array.dtype].array_name}{list(array.shape)}" for array in (wanted, output)]
            raise RockgenError(f"out must be {spelt[0]}, got {spelt[1]}")
        require_writable(output)
        has_lse = checked_boolean("return_lse", self.get("return_lse", False))
        return [output, Array.row_major("lse", leading, "f32")] if has_lse else [output]

    def _score(self, score: Score | None, softcap: float | None) -> Score | None:
        """Its inputs are arrays that have the scores' shape, but for ALiBi's slopes."""
        shape = (*self.q.shape[:HEAD_DIM], self.keys), "[B,Hq,Sq,Sk]"
        score = score and replace(score, inputs=self._inputs(score, *shape))
        if softcap is not None:
            score = scores.capped(score, softcap)
        if bias := self.array("bias", (*WIDE_FLOATS, I1), takes_list=False):
            score = scores.with_bias(score, bias.broadcast(*shape))
        if slopes := self.array("alibi_slopes", WIDE_FLOATS):
            score = scores.with_alibi(score, slopes.broadcast((self.batch, self.heads), "[B,Hq]"))
        if ranges := self.array("key_ranges", INDEX_TYPES):
            require(ranges.shape[-1:] == (2,), f"key_ranges must have shape [B,Sq,2], got {list(ranges.shape)}")
            score = scores.within_ranges(score, ranges.broadcast((self.q.shape[BATCH], self.rows, 2), "[B,Sq,2]"))
        return score

    def _inputs(self, formula: Score | Bound, shape: Sequence[int], axes: str) -> tuple[Array, ...]:
        def array(given: Any) -> Array:
            return given if isinstance(given, Array) else self.read(given, self.get(given), KERNEL_TYPES, False)

        tables = formula.tables if isinstance(formula, Score) else ()
        arrays = enumerate(map(array, formula.inputs))
        return tuple(item if at in tables else item.broadcast(shape, axes) for at, item in arrays)

    def _query_extents(self) -> tuple[Extent, Extent]:
        """The batch size and the rows."""
        rows, is_packed = self.rows, self.row_starts is not None
        if self._lists_keys:  # Each row is then a decode, however many there are.
            return self._call.extent("sequences", self.batch, ROW_CLASSES[0][1]), self._call.extent("rows", rows, 1)
        # With the splits fixed, the other sequences must not choose a sequence's tile.
        own_rows = rows if not is_packed else 128 if self._splits else ceil_div(rows, self.batch)
        typical_rows, typical_batch = row_class(own_rows)
        if self._may_be_light and _room_for_a_prefill(self.batch, rows) > 0:
            typical_rows, typical_batch = ROW_CLASSES[1]
        high = typical_rows if not is_packed and own_rows <= ROW_CLASSES[-1][0] else MAX_EXTENT // self.heads
        if self._short_class:
            typical_rows = high = self._short_class[0]
        if self._has_prefill_classes:
            high = self._long.most_rows(self.batch, rows) or high
        is_light = self._may_be_light and self.batch <= FEW_SEQUENCES
        is_light = is_light and (self.batch == 1 or self._spare_keys(self.batch, rows, self.keys) >= 0)
        most_sequences = FEW_SEQUENCES if is_light else MAX_EXTENT
        batch = self._call.extent("sequences", self.batch, typical_batch, high=most_sequences)
        extent = 1 if high == 1 else self._call.extent("rows", rows, typical_rows, high=high)
        if not (is_packed and self._splits):
            self._call.depends_on(ceil_div(extent, batch if is_packed else 1), *(most + 1 for most, _ in ROW_CLASSES))
        if self._may_be_light:
            self._call.depends_on(batch, 2, FEW_SEQUENCES + 1)
            self._call.depends_on(_room_for_a_prefill(batch, extent), 1)
        if self._has_prefill_classes:
            self._call.borders += self._long.borders(batch, extent)
        return batch, extent

    @property
    def _has_prefill_classes(self) -> bool:
        is_long = self.rows > ROW_CLASSES[-1][0] and not (self._short_class or self.row_starts or self._splits)
        return is_long and DTYPES[self.q.dtype].size == DTYPES[self.k.dtype].size == 2

    @property
    def _lists_keys(self) -> bool:
        return self.get("key_indices") is not None

    @property
    def _may_be_short(self) -> bool:
        """With the splits fixed, a batch's longest sequence must not choose the tile."""
        return not (self.row_starts or self.key_starts or self.table or self._splits or self._lists_keys)

    @property
    def _short_class(self) -> tuple[int, int] | None:
        return short_class(self.rows, self.keys) if self._may_be_short else None

    @property
    def _may_have_few_keys(self) -> bool:
        is_long = self.rows > ROW_CLASSES[-1][0] and not self._short_class
        return self._may_be_short and is_long and DTYPES[self.q.dtype] in FP8_TYPES

    @property
    def _may_be_light(self) -> bool:
        """Whether a larger batch could have its work listed: it is packed."""
        return self.row_starts is not None and not (self._splits or self._lists_keys)

    def _spare_keys(self, batch: Extent, rows: Extent, keys: Extent) -> Extent:
        """How many more keys each sequence could have, for the batch to be light."""
        weighed_rows = rows * self.heads + batch * (self.k.shape[HEAD] * _ROWS_PER_READ)
        most = _LIGHT_WORK // (self.q.shape[HEAD_DIM] + self.v.shape[HEAD_DIM]) // weighed_rows
        # A long cache beside prompts would be one tall tile's.
        most = smallest(most, _LIGHT_KEYS + one_if_below(rows, ROW_CLASSES[-2][0] * batch + 1) * most)
        return most - (keys // batch if self.key_starts else keys)

    def _cache(self, formulas: Formulas, row_starts: View | None) -> dict[str, Any]:
        """The spec's fields that depend on the keys."""
        call, k, v, batch = self._call, self.k, self.v, self._batch
        score, hidden = formulas.score, formulas.hidden
        inputs = score.broadcast_inputs.values() if score else ()
        # Such loads move the tiles' borders. With fixed splits, the longest sequence must not do that to the others.
        has_runs = any(array.strides[KEY:] == (1,) for array in inputs)
        has_runs = not self._splits and (has_runs or (not self.table and (is_key_major(k) or is_key_major(v))))
        # The sparse blocks of packed keys start anywhere, as listed keys do.
        has_blocks = any(self.get(name) is not None for name in BLOCK_OPERANDS)
        has_runs &= not (self._lists_keys or (has_blocks and self.key_starts is not None))
        key_run = KEY_RUN if has_runs and self.keys % KEY_RUN == 0 else 1
        table = None
        entries: Extent
        positions: Extent
        if self.table:
            page = k.shape[POSITION]
            pages = call.extent("pages", self.table.shape[1], _TYPICAL_KEYS // page | 1, high=MAX_EXTENT // page)
            table = call.view(self.table, (batch, pages))
            keys, entries, positions = pages * page, call.extent("pool", k.shape[BATCH], 1024), page
        else:
            short, has_few = self._short_class, self._may_have_few_keys and 0 < self.keys <= FEW_KEYS
            most_keys = short[1] if short else FEW_KEYS * has_few
            typical, high = (most_keys - key_run, most_keys) if most_keys else (_TYPICAL_KEYS + key_run, MAX_EXTENT)
            keys = call.extent("keys", self.keys, typical, high=high, factor=key_run)
            entries, positions = 1 if self.key_starts else batch, keys
        if has_runs:
            call.depends_on(keys % KEY_RUN, 1)
        if self._may_be_short and self.rows > 1:
            call.depends_on(self._rows, *(border for span, _ in SHORT_CLASSES for border in (span.start, span.stop)))
            call.depends_on(keys, *(most + 1 for span, most in SHORT_CLASSES if self.rows in span))
        if self._may_have_few_keys:
            call.depends_on(keys, FEW_KEYS + 1)
        if self._may_be_light and 1 < self.batch <= FEW_SEQUENCES:
            call.depends_on(self._spare_keys(batch, self._rows, keys), 0)
        self._key_count, key_starts = keys, row_starts
        if self.key_starts is not self.row_starts:
            key_starts = self.key_starts and call.view(self.key_starts, (batch + 1,))
        cache_run = VECTOR_BYTES if table else key_run
        stored = call.cache(k, entries, positions, cache_run)
        if _is_start_of(v, k):
            values = stored.narrowed(v.shape[HEAD_DIM])
            call.seen.append((v, values.shape, values.strides))
        else:
            values = call.cache(v, entries, positions, cache_run)
            call.is_unique |= v.address == k.address

        def viewed(score: Score | None) -> Score | None:
            if score is None:
                return None
            views = (
                self._table(item) if at in score.tables else self._score_input(item, keys, key_run)
                for at, item in enumerate(score.inputs)
            )
            return Score(score.value, tuple(views))

        if hidden:
            of_any_key, factor = (item and self._score(item, None) for item in (hidden.score, hidden.weight_factor))
            hidden = replace(hidden, score=viewed(of_any_key), weight_factor=viewed(factor))
        return {
            "keys": stored,
            "values": values,
            "block_table": table,
            "checks_pages": table is not None and formulas.checks_pages,
            "wraps_pages": formulas.wraps_pages,
            "cu_seqlens_k": key_starts,
            "score": viewed(score),
            "hidden": hidden,
            "key_scale": cache_scale(self, call, "k_scale", k, entries, positions, self.has_flat_keys),
            "value_scale": cache_scale(self, call, "v_scale", v, entries, positions, self.has_flat_keys),
        }

    def _no_cache(self) -> dict[str, Any]:
        """With no key, a kernel that reads none still writes each row's zeros and its LSE."""
        keys, views = self._call.extent("keys", 0, typical=1, low=0, high=1), {}
        self._key_count = keys
        for name, array in (("keys", self.k), ("values", self.v)):
            empty = array._replace(shape=(self.batch, 1, 0, array.shape[HEAD_DIM]), strides=(0,) * 4, origin=None)
            views[name] = self._call.view(empty, (self._batch, 1, keys, array.shape[HEAD_DIM]), zeros=range(4))
        return views

    def _score_input(self, array: Array, keys: Extent, key_run: int) -> View:
        if len(array.shape) == 2:
            return self._call.view(array.axes(0, 1, None, None), (self._batch, self.heads, 1, 1))
        shape = 1 if self.row_starts else self._batch, self.heads, self._rows, keys
        # The kernel reads one value for all rows where it knows them to be the same.
        zeros = [ROW] if self.rows > 1 and array.strides[ROW] == 0 else []
        if array.is_contiguous_along(KEY):
            return self._call.view(array, shape, inner=KEY, run=key_run, zeros=zeros)
        return self._call.view(array, shape, zeros=[*zeros, KEY] if array.strides[KEY] == 0 else zeros)

    def _table(self, array: Array) -> View:
        """Its sizes are symbols of its own."""
        require(0 not in array.shape, f"{array.name} is a table, so it must not be empty, got {list(array.shape)}")
        sizes = enumerate(array.shape)
        shape = [self._call.extent(f"{array.name}_size{axis}", size, _TYPICAL_KEYS) for axis, size in sizes]
        is_contiguous = bool(shape) and array.is_contiguous_along(-1)
        return self._call.view(array, shape, inner=len(shape) - 1 if is_contiguous else None)

    def _row_scale(self, name: str) -> View | Extent | None:
        extents = 1 if self.row_starts else self._batch, self._rows
        return row_scale(self, self._call, name, self.q, self.k.shape[HEAD], *extents, self.has_flat_rows)

    def _computed(self, bound: Bound | None) -> Bound | None:
        if bound is None:
            return None
        arrays = self._inputs(bound, (self.batch, self.heads), "[B,Hq]")
        per_head = bound.value.uses(HEAD_INDEX) or any(array.varies_along(HEAD) for array in arrays)
        shape = self._batch, self.heads if per_head else 1
        return Bound(bound.value, tuple(self._call.view(array, shape) for array in arrays))

    def _bounds(self, rules: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._computed(rules.get(name)) or self._bound(name) for name in BOUNDS}

    def _bound(self, name: str) -> Bound | None:
        if (value := self.get(name)) is None:
            return None
        # Past the range of int32, no index hides or shows another key.
        low, high = -INT32_MAX - 1, INT32_MAX
        if is_integer(value):
            known = [int(value)]
            bound = Bound(self._call.scalar(symbol(name), max(low, min(known[0], high))))
            if name == "last_valid_kv_index":
                self._call.depends_on(bound.value, 0)
                self._call.depends_on(self._key_count - bound.value, 1)
        else:
            array = self.read(name, value, INDEX_TYPES, True)
            known = array.source.ravel().tolist() if array.is_list else []
            array = array.axes(0, None) if len(array.shape) == 1 else array
            array = array.broadcast((self.batch, self.heads), "[B,Hq]")
            view = self._call.view(array, (self._batch, self.heads if array.varies_along(HEAD) else 1))
            bound = Bound.stored_in(view)
            if view.dtype == I64:
                bound = Bound(load(0, I64).apply("arith.maxsi", low).apply("arith.minsi", high).to(I32), (view,))
        for last in known if name == "last_valid_kv_index" and not self.is_from_graph else ():
            require(0 <= last < self.keys, f"{name} values must satisfy 0 <= P < seq_len_k ({self.keys}), got {last}")
        return bound

    def _sinks(self) -> View | None:
        if (sinks := self.array("sinks", WIDE_FLOATS)) is None:
            return None
        require(sinks.shape == (self.heads,), f"sinks must have shape [Hq] = [{self.heads}], got {list(sinks.shape)}")
        return self._call.view(sinks, sinks.shape)


def output_dtype(queries: DType, named: Any = None, given: DType | None = None) -> DType:
    """O's type: that `named` by out_dtype, or that of a `given` out where it or Q is fp8, or else what suits Q."""
    if named is not None:
        name = getattr(named, "__name__", str(named)).removeprefix("torch.")
        if (found := BY_ARRAY_NAME.get(name)) is None or found not in ANY_FLOATS:
            wanted = ", ".join(dtype.array_name for dtype in ANY_FLOATS)
            raise RockgenError(f"out_dtype must be one of {wanted}, got {named!r}")
        return found
    if given and (given in FP8_TYPES or queries in FP8_TYPES):
        return given
    return BF16 if queries in FP8_TYPES else queries if queries.is_float else F16


def _room_for_a_prefill(batch: Extent, rows: Extent) -> Extent:
    """Positive where some packed sequences must be empty, so that a mean of one row does not tell of decodes alone."""
    return smallest(batch - rows, rows - ROW_CLASSES[2][0])


def _is_start_of(v: Array, k: Array) -> bool:
    """Whether V is k[..., :Dv]."""
    axes = zip(v.shape[:HEAD_DIM], v.strides, k.strides, strict=False)
    return (
        (v.address, v.dtype, v.shape[:HEAD_DIM]) == (k.address, k.dtype, k.shape[:HEAD_DIM])
        and v.shape[HEAD_DIM] <= k.shape[HEAD_DIM]
        and v.strides[HEAD_DIM] == k.strides[HEAD_DIM] == 1
        and all(size == 1 or own == other for size, own, other in axes)
    )
