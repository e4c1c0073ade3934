"""The keywords that give Q, K and V, and say how they are paged or packed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rockgen.core.arrays import Array
from rockgen.core.dtypes import (
    DTYPES,
    FLOAT_TYPES,
    INDEX_TYPES,
    QUANTISED_TYPES,
)
from rockgen.core.spec import (
    BATCH,
    HEAD,
    HEAD_DIM,
    POSITION,
)
from rockgen.errors import RockgenError, require
from rockgen.frontends.keyword_values import (
    ANY_FLOATS,
    Keywords,
    Read,
)


class Operands(Keywords):
    """Q, K and V have four axes here, however they were given."""

    def __init__(self, keywords: Mapping[str, Any], read: Read) -> None:
        super().__init__(keywords, read)
        q = read("q", keywords["q"], ANY_FLOATS, False)
        k, v = (read(name, keywords[name], (*FLOAT_TYPES, *QUANTISED_TYPES), False) for name in "kv")
        for array in (k, v):
            wanted, found = DTYPES[q.dtype], DTYPES[array.dtype]
            if wanted.is_float and found not in (wanted, *QUANTISED_TYPES):
                raise RockgenError(
                    f"{array.name} must have q's type, {wanted.array_name}, or be fp8 or int8, got {found.array_name}"
                )
        self.table = self.array("block_table", INDEX_TYPES)
        if self.table and len(self.table.shape) != 2:
            raise RockgenError(f"block_table must have shape [B,pages], got {list(self.table.shape)}")
        self.row_starts, self.key_starts = self._starts()
        # Q came as [rows,Hq,D], and the results go back likewise.
        self.has_flat_rows, self.has_flat_keys = len(q.shape) == 3, len(k.shape) == 3
        self.q = _four_axes(q, self.row_starts)
        self.k, self.v = _four_axes(k, self.key_starts), _four_axes(v, self.key_starts)
        self.batch = self.q.shape[BATCH] if self.row_starts is None else self.row_starts.shape[0] - 1
        _, self.heads, self.rows, _ = self.q.shape
        self.keys = self.k.shape[POSITION] * (1 if self.table is None else self.table.shape[1])
        self._check_extents()

    def _starts(self) -> tuple[Array | None, Array | None]:
        both, rows, keys = given = [self.array(f"cu_seqlens{axis}", INDEX_TYPES) for axis in ("", "_q", "_k")]
        for array in filter(None, given):
            if len(array.shape) != 1 or array.shape[0] == 0:
                raise RockgenError(f"{array.name} must have shape [B+1], got {list(array.shape)}")
        require(not (both and (rows or keys)), "give cu_seqlens, or cu_seqlens_q and cu_seqlens_k, not both")
        require(
            not (self.table and keys),
            "block_table cannot be combined with cu_seqlens_k: give the lengths as last_valid_kv_index",
        )
        return (both, None if self.table else both) if both else (rows, keys)

    def _check_extents(self) -> None:
        q, k, v = self.q, self.k, self.v
        if q.shape[HEAD_DIM] != k.shape[HEAD_DIM] or q.shape[HEAD_DIM] == 0:
            dims = f"{q.shape[HEAD_DIM]} and {k.shape[HEAD_DIM]}"
            raise RockgenError(f"q and k must have the same positive head dim, got {dims}")
        for array in (k, v):
            if self.heads and (array.shape[HEAD] == 0 or self.heads % array.shape[HEAD]):
                raise RockgenError(f"q's {self.heads} heads are not divisible by {array.name}'s {array.shape[HEAD]}")
        words = ("pages", "keys in a page") if self.table else ("sequences", "keys")
        for axis, word in zip((BATCH, POSITION), words, strict=True):
            require(k.shape[axis] == v.shape[axis], f"k has {k.shape[axis]} {word}, but v has {v.shape[axis]}")
        holder = self.table or self.key_starts or k
        found = holder.shape[0] - (holder is self.key_starts)
        require(found == self.batch, f"q has batch size {self.batch}, but {holder.name} has {found}")
        if self.batch == 0 and self.rows and self.row_starts:
            raise RockgenError(f"{self.row_starts.name} names no sequence, but q has {self.rows} rows")


def _four_axes(array: Array, starts: Array | None) -> Array:
    name, shape = array.name, list(array.shape)
    if starts is None:
        require(len(shape) == 4, f"{name} must have 4 axes (batch, heads, positions, head dim), got shape {shape}")
        return array
    if len(shape) != 3 and (len(shape) != 4 or shape[BATCH] != 1):
        raise RockgenError(f"with {starts.name}, {name} must be [total,heads,D] or [1,heads,total,D], got {shape}")
    array = array.axes(None, 1, 0, 2) if len(shape) == 3 else array
    if starts.is_list:
        values = starts.source
        if values[0] != 0 or values[-1] > array.shape[POSITION] or (values[1:] < values[:-1]).any():
            raise RockgenError(f"{starts.name} must rise from 0 to at most the {array.shape[POSITION]} rows of {name}")
    return array
