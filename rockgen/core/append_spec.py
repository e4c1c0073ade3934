"""AppendSpec: new keys and values, written into the pages of a cache."""

from __future__ import annotations

from dataclasses import dataclass

from rockgen.core.extents import Symbolic
from rockgen.core.spec import Spec
from rockgen.core.views import View


@dataclass(frozen=True)
class CacheWrite:
    """K's part or V's."""

    new: View  # [n,H,D]
    cache: View  # [pool,H,page,D]
    scale: View | Symbolic | None = None  # As an attention's key_scale. It divides what is written.


@dataclass(frozen=True)
class AppendSpec(Spec):
    """Token i goes to place slots[i] % page of page slots[i] // page, if the pool has that."""

    slots: View  # [n]
    writes: tuple[CacheWrite, ...]  # K, and V unless the cache is latent.

    @property
    def inputs(self) -> list[View]:
        scales = (write.scale for write in self.writes if isinstance(write.scale, View))
        return [*(write.new for write in self.writes), self.slots, *scales]

    @property
    def results(self) -> list[View]:
        return [write.cache for write in self.writes]

    @property
    def operation(self) -> str:
        return "append_kv"
