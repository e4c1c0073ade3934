"""The keywords that pick each row's keys: sparse blocks, a draft tree, and lists of keys."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from rockgen.core.arrays import Array
from rockgen.core.dtypes import I1, INDEX_TYPES, KERNEL_TYPES
from rockgen.core.extents import MAX_EXTENT, Extent, ceil_div
from rockgen.core.spec import (
    BATCH,
    BLOCK_FORMS,
    BLOCK_OPERANDS,
    HEAD,
    POSITION,
    ROW,
    SPARSE_UNIT,
    AttentionSpec,
    SparseBlocks,
)
from rockgen.core.views import View
from rockgen.errors import require
from rockgen.frontends.call import Call
from rockgen.frontends.keyword_values import Keywords, is_integer

_TYPICAL_LIST, _TYPICAL_TREE = 2048, 16
_FOLLOW_KEYS = ("bias", "alibi_slopes", "key_ranges", "tree_mask", *BLOCK_OPERANDS)


@dataclass(frozen=True)
class KeySelections:
    """Adds them to a spec that has all else. `sizes` are the batch, the heads, the rows and the keys of this call."""

    given: Keywords
    call: Call
    spec: AttentionSpec
    sizes: tuple[int, int, int, int]

    def blocks(self, is_inverted: bool, is_from_graph: bool) -> SparseBlocks | None:
        given, call, spec = self.given, self.call, self.spec
        if not (names := tuple(name for name in BLOCK_OPERANDS if given.get(name) is not None)):
            return None
        require(names in BLOCK_FORMS.values(), "give block_mask, or both block_counts and block_indices")
        sides, mask_types = block_sides(given.get("block_size", 128)), KERNEL_TYPES if is_from_graph else [I1]
        arrays = [
            given.read(name, given.get(name), mask_types if name == "block_mask" else INDEX_TYPES, True)
            for name in names
        ]
        counts = list(map(ceil_div, self.sizes[ROW:], sides))
        extents = list(map(ceil_div, (spec.rows, spec.key_count), sides))
        if spec.cu_seqlens_q or spec.cu_seqlens_k:  # The host does not know the longest sequence.
            own = arrays[0].padded(4).shape[-2:] if len(names) == 1 else arrays[0].padded(3).shape[-1:]
            require(0 not in own, f"{names[0]} must have at least one block, got shape {list(arrays[0].shape)}")
            counts[: len(own)] = own
            extents[: len(own)] = [
                call.extent(*pair, typical=32) for pair in zip(("row_blocks", "key_blocks"), own, strict=False)
            ]
        grid, views = (*self.sizes[:ROW], counts[0]), []
        for array in arrays:
            last: list[Extent] = []
            if array.name == "block_mask":
                array = array.broadcast((*grid, counts[1]), "[B,Hq,row blocks,key blocks]")
                last.append(extents[1])
            elif array.name.endswith("counts"):
                array = array.broadcast(grid, "[B,Hq,row blocks]")
            else:
                array = array.broadcast((*grid, array.padded(1).shape[-1]), "[B,Hq,row blocks,listed blocks]")
                last.append(call.extent(array.name.replace("block_indices", "listed"), array.shape[-1], 16, low=0))
            outer = (size if array.varies_along(axis) else 1 for axis, size in enumerate((spec.batch, spec.heads)))
            views.append(call.view(array, (*outer, extents[0], *last)))
        return SparseBlocks(*sides, tuple(views), is_inverted)

    def tree_mask(self) -> View | None:
        if (mask := self.given.array("tree_mask", [I1])) is None:
            return None
        side, nodes = self.sizes[ROW], self.spec.rows
        if self.spec.cu_seqlens_q:
            require(mask.shape and mask.shape[-1], f"tree_mask must have shape [B,T,T], got {list(mask.shape)}")
            side, nodes = mask.shape[-1], self.call.extent("nodes", mask.shape[-1], _TYPICAL_TREE)
        axes = "[B,T,T]" if self.spec.cu_seqlens_q else "[B,Sq,Sq]"
        require(
            mask.shape[-2:] == (side, side),
            f"tree_mask must end in two axes of {side}, as {axes}, got {list(mask.shape)}",
        )
        return self.call.view(mask.broadcast((self.sizes[BATCH], side, side), axes), (self.spec.batch, nodes, nodes))

    def key_indices(self, k: Array) -> View | None:
        if (indices := self.given.array("key_indices", INDEX_TYPES)) is None:
            return None
        call, spec = self.call, self.spec
        for name in _FOLLOW_KEYS:
            require(self.given.get(name) is None, f"key_indices cannot be combined with {name}")
        for name, bound in spec.masks.bounds.items():
            require(not bound.per_head, f"with key_indices all heads see the same keys, so {name} cannot vary by head")
        require(
            indices.shape and indices.shape[-1],
            f"key_indices must have shape [B,Sq,n] with n > 0, got {list(indices.shape)}",
        )
        entries = 1 if spec.cu_seqlens_q else self.sizes[BATCH]
        indices = indices.broadcast((entries, self.sizes[ROW], indices.shape[-1]), "[B,Sq,n]")
        # The kernels number the cache's keys, and the heads of all rows, with 32 bits.
        for count, extent, name in (
            (k.shape[BATCH] * k.shape[POSITION], spec.keys.shape[BATCH] * spec.keys.shape[POSITION], "keys in k"),
            (
                entries * self.sizes[ROW] * self.sizes[HEAD],
                spec.queries.shape[BATCH] * spec.rows * spec.heads,
                "rows of all heads",
            ),
        ):
            require(count <= MAX_EXTENT, f"key_indices takes at most {MAX_EXTENT} {name}, got {count}")
            call.depends_on(extent, MAX_EXTENT + 1)
        listed = call.extent("listed", indices.shape[-1], _TYPICAL_LIST)
        return call.view(indices, (spec.queries.shape[BATCH], spec.rows, listed))


def block_sides(size: Any) -> tuple[int, int]:
    """The rows and the keys of a sparse block."""
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    require(
        len(sides) == 2 and all(is_integer(side) and 0 < side <= 2**20 and side % SPARSE_UNIT == 0 for side in sides),
        f"block_size must be a multiple of {SPARSE_UNIT}, or two of them (rows, keys), got {size!r}",
    )
    return int(sides[0]), int(sides[1])
