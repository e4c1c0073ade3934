"""An attention whose rows list their keys, as one that the kernels have: a decode over pages of one key."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from rockgen.core.dtypes import I32
from rockgen.core.masks import Bound, Masks
from rockgen.core.spec import BATCH, POSITION, ROW, SPLIT, AttentionSpec
from rockgen.core.views import Layout, Mode, View


def slot_views(spec: AttentionSpec, buffers: tuple[Any, Any] = (None, None)) -> tuple[View, View]:
    """For each row of the batch: where its visible keys lie among all of the cache's, and the last entry in use."""
    assert spec.key_indices is not None
    rows = spec.queries.shape[BATCH] * spec.rows
    shapes = (rows, spec.key_indices.shape[-1]), (rows, 1)
    slots, lasts = (
        View(own, I32, Layout.row_major(shape).simplified()) for own, shape in zip(buffers, shapes, strict=True)
    )
    return slots, lasts


def with_rows_apart(spec: AttentionSpec, buffers: tuple[Any, Any] = (None, None)) -> AttentionSpec:
    """Each row becomes a batch entry. The kernel that fills the `buffers` of slot_views has applied the masks."""
    if spec.key_indices is None:
        return spec
    slots, lasts = slot_views(spec, buffers)

    def by_row(view: Any, axis: int = ROW) -> Any:
        return _folded(view, axis, spec.queries)

    def by_key(view: Any) -> Any:
        return _folded(view, POSITION, spec.keys)

    return replace(
        spec,
        **{name: by_row(getattr(spec, name)) for name in ("queries", "query_scale", "output_scale")},
        **{name: by_row(getattr(spec, name), SPLIT + 1) for name in ("output", "lse")},
        **{name: by_key(getattr(spec, name)) for name in ("keys", "values", "key_scale", "value_scale")},
        masks=Masks(last_valid_kv_index=Bound.stored_in(lasts)),
        block_table=slots,
        wraps_pages=False,
        cu_seqlens_q=None,
        cu_seqlens_k=None,
        key_indices=None,
        row_limit=None,
    )


def _folded(view: Any, axis: int, like: View) -> Any:
    """The positions along `axis` join the batch. A scale may broadcast to `like`, or be no view at all."""
    if not isinstance(view, View):
        return view
    axes = list(view.layout.axes)
    if view.shape[BATCH] == view.shape[axis] == 1:
        return view
    sizes = (BATCH, like.shape[BATCH]), (axis, like.shape[POSITION])
    axes[BATCH] = tuple(mode for at, size in sizes for mode in ((Mode(size, 0),) if view.shape[at] == 1 else axes[at]))
    axes[axis] = (Mode(1, 0),)
    return replace(view, layout=Layout(tuple(axes), view.layout.offset).simplified())
