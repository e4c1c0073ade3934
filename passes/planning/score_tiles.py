"""How a backward kernel cuts the scores into tiles."""

from __future__ import annotations

from dataclasses import dataclass

from rockgen.core.extents import Extent, ceil_div
from rockgen.core.spec import AttentionSpec
from rockgen.core.views import View


@dataclass(frozen=True)
class ScoreTiles:
    """A workgroup owns one tile of keys, or one of rows, and walks the other side's. All start with their sequence."""

    rows: int
    keys: int
    owns_keys: bool

    @property
    def owned(self) -> int:
        return self.keys if self.owns_keys else self.rows

    @property
    def walked(self) -> int:
        return self.rows if self.owns_keys else self.keys

    def lengths(self, attention: AttentionSpec) -> tuple[Extent, Extent]:
        """Of the owned side and of the walked one."""
        return (attention.key_count, attention.rows) if self.owns_keys else (attention.rows, attention.key_count)

    def starts(self, attention: AttentionSpec) -> View | None:
        """Of the sequences, where the owned side is packed."""
        return attention.cu_seqlens_k if self.owns_keys else attention.cu_seqlens_q

    def per_entry(self, attention: AttentionSpec) -> Extent:
        """The owned tiles of a batch entry. Packed sequences all lie in one, and each may end inside a tile."""
        length = self.lengths(attention)[0]
        return length // self.owned + attention.batch if self.starts(attention) else ceil_div(length, self.owned)

    def count(self, attention: AttentionSpec) -> Extent:
        return self.per_entry(attention) * (1 if self.starts(attention) else attention.batch)
