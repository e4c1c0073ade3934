"""Transformers' mask interface: causal, window, padding, packing and chunks become bounds, with no square mask."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from transformers import masking_utils

from rockgen.torch import fallback
from rockgen.torch.bands import band_of, grouping

# With more rows it pays to wait for the GPU once, and learn whether the padding is a plain range.
_FEW_ROWS = 16
_ALL = slice(None)
# The config classes, by name, of the models that pass over a mask that is no tensor.
NEED_TENSORS: set[str] = set()


class Bounds:
    """Stands where a 4D mask would. A model that computes with it gets the additive mask of eager attention."""

    ndim = 4

    def __init__(self, shape: tuple[int, ...], dtype: Any, device: Any) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        self.owner: Any = Bounds  # Each is warned once that the whole mask is built.
        self.offset: Any = None  # None when it is not causal.
        self.look_back: int | None = None
        self.first: Any = None
        self.last: Any = None
        self.ranges: Any = None  # [B,Sq,2], the first and last key of each row's sequence or chunk.
        self.kept: Any = None  # [B,1,1,Sk], where the bounds alone may not say which keys are padding.

    def is_plain(self) -> bool:
        """Whether it is no mask at all or, with an offset, what SDPA means by is_causal."""
        if any(part is not None for part in (self.first, self.last, self.ranges, self.kept)):
            return False
        if self.offset is None:
            return True
        is_whole = self.look_back is None or self.look_back >= self.shape[2] - 1
        return not isinstance(self.offset, torch.Tensor) and self.offset == 0 and is_whole

    def visible(self, part: slice = _ALL) -> Any:
        """The boolean mask of these rows, with 4 axes that broadcast."""
        rows, keys = (torch.arange(size, device=self.device) for size in self.shape[2:])
        rows = rows[part]
        kept = (
            torch.ones((1, 1, 1, self.shape[3]), dtype=torch.bool, device=self.device)
            if self.kept is None
            else self.kept
        )
        if self.offset is not None:
            ends = rows[:, None] + self.offset
            kept = kept & (keys <= ends)
            kept = kept if self.look_back is None else kept & (keys >= ends - self.look_back)
        if self.first is not None:
            kept = kept & (keys >= self.first.view(-1, 1, 1, 1))
        if self.last is not None:
            kept = kept & (keys <= self.last.view(-1, 1, 1, 1))
        if self.ranges is not None:
            kept = kept & (keys >= self.ranges[:, None, part, :1]) & (keys <= self.ranges[:, None, part, 1:])
        return kept

    def explicit(self) -> Any:
        zero = torch.zeros((), dtype=self.dtype, device=self.device)
        return torch.where(self.visible(), zero, torch.finfo(self.dtype).min).expand(self.shape)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*_spelt_out(args), **{name: _spelt_out(value) for name, value in (kwargs or {}).items()})


def _spelt_out(value: Any) -> Any:
    if isinstance(value, Bounds):
        fallback.notify("the model computes with its attention mask, so the whole mask is built", value.owner)
        return value.explicit()
    return type(value)(_spelt_out(item) for item in value) if type(value) in (list, tuple) else value


def _delegate(name: str) -> None:
    def method(self: Bounds, *args: Any, **kwargs: Any) -> Any:
        return getattr(_spelt_out(self), name)(*args, **kwargs)

    setattr(Bounds, name, method)


for _name in "getitem add radd sub rsub mul rmul truediv neg eq ne lt le gt ge".split():  # noqa: SIM905
    _delegate(f"__{_name}__")
for _name in dir(torch.Tensor):
    if not _name.startswith("_") and not _name.endswith("_") and callable(getattr(torch.Tensor, _name)):
        _delegate(_name)
Bounds.dim = lambda self: 4  # type: ignore[attr-defined]
Bounds.size = lambda self, dim=None: self.shape if dim is None else self.shape[dim]  # type: ignore[attr-defined]
Bounds.contiguous = lambda self: self  # type: ignore[attr-defined]


def _to(self: Bounds, *args: Any, **kwargs: Any) -> Any:
    """A model that is spread over devices moves its mask to each layer's."""
    if len(args) != 1 or not isinstance(args[0], (torch.device, str, int)) or kwargs.keys() - {"non_blocking"}:
        return _spelt_out(self).to(*args, **kwargs)
    moved = Bounds(self.shape, self.dtype, torch.device(args[0]))
    for name in ("owner", "offset", "look_back", "first", "last", "ranges", "kept"):
        part = getattr(self, name)
        setattr(moved, name, part.to(*args, **kwargs) if isinstance(part, torch.Tensor) else part)
    return moved


Bounds.to = _to  # type: ignore[attr-defined]


class _Sequences:
    """Positions with the same number in `ids` [B,S] belong together."""

    def __init__(self, packed_sequence_mask: Any) -> None:
        self.ids = packed_sequence_mask

    def has_runs(self, is_models_own: bool) -> bool:
        """Transformers numbers packed sequences in order. A model's own numbers may come in any."""
        if is_models_own:
            return _may_synchronise(self.ids) and bool((self.ids[:, 1:] >= self.ids[:, :-1]).all())
        return True

    def run_of(self, positions: Any) -> tuple[Any, Any]:
        ids = self.ids[: positions.shape[0]].long().contiguous()
        own = ids.gather(1, positions)
        return torch.searchsorted(ids, own), torch.searchsorted(ids, own, right=True) - 1


class _Chunks:
    """Chunks of one size, counted from the end of each sequence's left padding."""

    def __init__(self, chunk_size: int, left_padding: Any) -> None:
        self.size, self.padding = chunk_size, left_padding

    def has_runs(self, is_models_own: bool) -> bool:
        return True

    def run_of(self, positions: Any) -> tuple[Any, Any]:
        first = positions - (positions - self.padding[: positions.shape[0], None]) % self.size
        return first, first + self.size - 1


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    dtype: Any = torch.float32,
    device: Any = "cpu",
    **kwargs: Any,
) -> Any:
    if isinstance(attention_mask, Bounds):  # With a static cache, generate() makes the mask and the model asks again.
        return attention_mask
    owner = kwargs.get("config", Bounds)
    may_be_packed = attention_mask is None and q_length == kv_length
    is_opaque = torch.compiler.is_compiling() and _may_read_tensors(mask_function, may_be_packed, kwargs)
    band = None if is_opaque else band_of(mask_function)
    if band is None or not all(group.has_runs(bool(kwargs.get("use_vmap"))) for group in band.groups):
        fallback.notify("the mask function is not one that bounds can express, so the whole mask is built", owner)
        sizes = batch_size, q_length, kv_length, q_offset, kv_offset
        return masking_utils.eager_mask(*sizes, mask_function, attention_mask, dtype=dtype, device=device, **kwargs)
    bounds = Bounds((batch_size, 1, q_length, kv_length), dtype, device)
    bounds.owner = owner
    ahead, behind = band.ahead, band.behind
    if band.is_empty:  # Qwen2-MoE makes a mask for a window of 0, which none of its layers reads.
        bounds.offset = -q_length
    elif ahead is not None:
        # This also copies a static cache's length, which the first layer is about to advance in place.
        bounds.offset = q_offset + (ahead - kv_offset)
        bounds.look_back = None if behind is None else ahead + behind
    if attention_mask is not None:
        _add_padding(bounds, attention_mask, kv_offset, owner)
    for group in band.groups:
        first, last = group.run_of((torch.arange(q_length, device=device) + q_offset).expand(batch_size, -1))
        _add_ranges(bounds, first - kv_offset, last - kv_offset)
    return _spelt_out(bounds) if type(owner).__name__ in NEED_TENSORS else bounds


def _add_ranges(bounds: Bounds, first: Any, last: Any) -> None:
    """Both are [B,Sq]. The range of a single row is its sequence's, and only by those does a decode skip tiles."""
    if bounds.shape[2] == 1:
        bounds.first = first[:, 0] if bounds.first is None else first[:, 0].maximum(bounds.first)
        bounds.last = last[:, 0] if bounds.last is None else last[:, 0].minimum(bounds.last)
        return
    if bounds.ranges is not None:
        first, last = first.maximum(bounds.ranges[..., 0]), last.minimum(bounds.ranges[..., 1])
    bounds.ranges = torch.stack([first, last], -1).int()


def _may_read_tensors(function: Any, may_be_packed: bool, options: dict[str, Any]) -> bool:
    """Those are not tried under torch.compile, which breaks its graph where a symbolic index meets a tensor."""
    if function is masking_utils.causal_mask_function or function is masking_utils.bidirectional_mask_function:
        return False
    is_causal = "allow_is_bidirectional_skip" not in options
    is_packed = may_be_packed and is_causal and not options.get("allow_is_causal_skip")
    return (options.get("local_size") is None and not is_packed) or bool(options.get("use_vmap"))


def _add_padding(bounds: Bounds, mask: Any, kv_offset: int, owner: Any) -> None:
    batch, _, rows, keys = bounds.shape
    kept = mask[:batch, kv_offset : kv_offset + keys].bool()
    given = kept.shape[1]
    if given < keys:
        kept = torch.nn.functional.pad(kept, (0, keys - given))
    bounds.first = kept.max(1).indices
    if rows > _FEW_ROWS and _may_synchronise(kept):
        count = kept.sum(1)
        last = bounds.first + count - 1
        is_range = (kept.cumsum(1).gather(1, last.clamp(min=0)[:, None])[:, 0] == count).all()
        has_no_holes, pads_left, pads_right = torch.stack(
            [is_range, bounds.first.any(), (last < keys - 1).any()]
        ).tolist()
        if has_no_holes:
            bounds.first, bounds.last = bounds.first if pads_left else None, last if pads_right else None
            return
        fallback.notify("the padding has holes, so the kernel reads it as a mask over the keys", owner)
    if rows > 1 or bounds.offset is None:
        bounds.last = keys - 1 - kept.flip(1).max(1).indices
    bounds.kept = kept[:, None, None]


def _may_synchronise(tensor: Any) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(tensor) is not torch.Tensor or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def register(name: str) -> None:
    masking_utils.AttentionMaskInterface.register(name, make_mask)
    for maker, kind in (("packed_sequence_mask_function", _Sequences), ("chunked_overlay", _Chunks)):
        if hasattr(masking_utils, maker):
            setattr(masking_utils, maker, _labelled(getattr(masking_utils, maker), kind))


def _labelled(maker: Callable[..., Any], kind: Any) -> Callable[..., Any]:
    """The interface gets only a function, and torch.compile cannot look into its closure."""

    @wraps(maker)
    def make(*args: Any, **kwargs: Any) -> Any:
        return grouping(maker(*args, **kwargs), kind(*args, **kwargs))

    return make
