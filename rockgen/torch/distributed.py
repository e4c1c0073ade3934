"""One sequence over the ranks of a torch.distributed group. docs/distributed.md describes the two calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist

import rockgen
from rockgen.errors import RockgenError, require
from rockgen.torch import targeting

# These mean the same for a part of the keys as for all.
_ANY_KEYS = frozenset({"scale", "softcap", "alibi_slopes", "sinks", "split_kv", "arch", "perf_config"})
# These describe the rank's own keys, or rows that all ranks have.
_OWN_KEYS = frozenset({"block_table", "k_scale", "v_scale", "bias"})
# A ring merges so many partial results at once. More would take more memory, and fewer more passes over it.
_PARTS = 4


def sharded_attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    shard_start: Any,
    shard_length: Any = None,
    group: Any = None,
    causal: bool | Literal["bottom_right"] = False,
    last_valid_kv_index: Any = None,
    first_valid_kv_index: Any = None,
    sliding_window_look_back: int | None = None,
    prefix_offset: Any = None,
    causal_look_back: int | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """rockgen.attention over keys that the ranks share out. All have the same q, and get the same result.

    This rank's k and v begin at key `shard_start`, and hold `shard_length` keys, or are full. The masks count from the
    start of the whole sequence.
    """
    is_causal = bool(causal) or prefix_offset is not None or causal_look_back is not None
    _check(q, options, _ANY_KEYS | _OWN_KEYS, is_causal)
    require(causal in (True, False, "bottom_right"), f"causal must be True, False or 'bottom_right', got {causal!r}")
    start, length = _indices("shard_start", shard_start, q), _indices("shard_length", shard_length, q)
    first = _indices("first_valid_kv_index", first_valid_kv_index, q)
    last, offset = _indices("last_valid_kv_index", last_valid_kv_index, q), _indices("prefix_offset", prefix_offset, q)
    require(start is not None, "shard_start must be the index of this rank's first key, got None")
    if causal == "bottom_right":
        require(last is not None, "causal='bottom_right' needs last_valid_kv_index, as no rank sees the whole cache")
        require(offset is None, "causal='bottom_right' and prefix_offset both place the diagonal: give one of them")
        offset = last + (1 - q.shape[2])
    if sliding_window_look_back is not None:
        require(last is not None, "sliding_window_look_back requires last_valid_kv_index, where the window ends")
        window = last - sliding_window_look_back
        first = window if first is None else torch.maximum(first, window)
    last = None if last is None else last - start
    if length is not None:
        last = length - 1 if last is None else torch.minimum(last, length - 1)

    shape, ranks = (*q.shape[:3], v.shape[-1]), dist.get_world_size(group)
    rows = q.shape[:3].numel()
    message = q.new_empty(rows * (shape[3] + 1), dtype=torch.float32)
    output, lse = message.split([rows * shape[3], rows])
    masks = {
        "last_valid_kv_index": last,
        "first_valid_kv_index": None if first is None else first - start,
        "prefix_offset": None if not is_causal else -start if offset is None else offset - start,
        "causal_look_back": causal_look_back,
    }
    if dist.get_rank(group) > 0:
        options.pop("sinks", None)
    lse.view(shape[:3]).copy_(_partial(q, k, v, output.view(shape), masks | options))
    messages = message.new_empty((ranks, message.numel()))
    dist.all_gather(list(messages), message, group=group)
    outputs, lses = messages.split([rows * shape[3], rows], 1)
    output, lse = _merged(outputs.unflatten(1, shape), lses.unflatten(1, shape[:3]), options)
    return (output.to(q.dtype), lse) if return_lse else output.to(q.dtype)


def ring_positions(length: int, group: Any = None) -> Any:
    """The positions in a sequence of `length` tokens that this rank gives to `ring_attention`, in order."""
    chunks = _chunks(length, dist.get_rank(group), dist.get_world_size(group))
    return torch.cat([torch.arange(chunk.start, chunk.stop) for chunk in chunks])


def ring_attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    length: int,
    group: Any = None,
    causal: bool = False,
    causal_look_back: int | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """Self-attention over `length` tokens, of which q, k, v and the result hold those at `ring_positions`.

    K and V pass from rank to rank. Each rank attends to those that it has while the next ones arrive.
    """
    causal = bool(causal) or causal_look_back is not None
    _check(q, options, _ANY_KEYS, causal)
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    chunks = [_chunks(length, other, ranks) for other in range(ranks)]
    sizes = [[len(chunk) for chunk in pair] for pair in chunks]
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.dim() != 4 or tensor.shape[2] != sum(sizes[rank]):
            raise RockgenError(
                f"{name} must be [B,heads,{sum(sizes[rank])},D], with the ring_positions of rank {rank} among "
                f"{length} tokens, got {list(tensor.shape)}"
            )
    sinks = options.pop("sinks", None)
    results = [_RunningResult(rows, v.shape[3], options) for rows in q.split(sizes[rank], 2)]
    held = [k.contiguous(), v.contiguous()]
    for step in range(ranks):
        owner = (rank - step) % ranks
        arriving, transfers = _pass_on(held, sum(sizes[owner - 1]), group) if step < ranks - 1 else ([], [])
        for keys, *operands in zip(chunks[owner], *(tensor.split(sizes[owner], 2) for tensor in held), strict=True):
            for rows, result in zip(chunks[rank], results, strict=True):
                is_behind = causal_look_back is not None and keys.stop <= rows.start - causal_look_back
                if rows and keys and not (causal and keys.start >= rows.stop) and not is_behind:
                    offset = rows.start - keys.start if causal else None
                    once = sinks if rows == keys else None
                    result.add(*operands, prefix_offset=offset, causal_look_back=causal_look_back, sinks=once)
        for transfer in transfers:
            transfer.wait()
        held = arriving
    outputs, lses = zip(*(result.merged() for result in results), strict=True)
    output = torch.cat([part.to(q.dtype) for part in outputs], 2)
    return (output, torch.cat(lses, 2)) if return_lse else output


def _chunks(length: int, rank: int, ranks: int) -> tuple[range, range]:
    """An early chunk and its mirror image, so that each rank has the same share of a causal triangle."""
    require(isinstance(length, int) and length >= 0, f"length must be an integer of at least 0, got {length!r}")
    count = 2 * ranks
    early, late = (range(length * at // count, length * (at + 1) // count) for at in (rank, count - 1 - rank))
    return early, late


def _pass_on(held: Sequence[Any], tokens: int, group: Any) -> tuple[list[Any], list[Any]]:
    """Starts to send to the next rank, and to receive so many tokens from the one before."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    arriving = [tensor.new_empty((*tensor.shape[:2], tokens, tensor.shape[3])) for tensor in held]
    operations = [
        dist.P2POp(operation, tensor, group=group, group_peer=peer % ranks)
        for operation, tensors, peer in ((dist.isend, held, rank + 1), (dist.irecv, arriving, rank - 1))
        for tensor in tensors
        if tensor.numel()
    ]
    return arriving, dist.batch_isend_irecv(operations) if operations else []


class _RunningResult:
    """Some rows' attention over the keys so far, as partial results in f32."""

    def __init__(self, q: Any, value_dim: int, options: Mapping[str, Any]) -> None:
        self._q, self._options, self._count = q, options, 0
        self._outputs = q.new_empty((_PARTS, *q.shape[:3], value_dim), dtype=torch.float32)
        self._lses = self._outputs.new_empty(self._outputs.shape[:-1])

    def add(self, k: Any, v: Any, **masks: Any) -> None:
        if self._count == _PARTS:
            self._outputs[0], self._lses[0] = self.merged()
            self._count = 1
        self._lses[self._count] = _partial(self._q, k, v, self._outputs[self._count], {**self._options, **masks})
        self._count += 1

    def merged(self) -> tuple[Any, Any]:
        if self._count <= 1:  # With no part there are no rows.
            return self._outputs[0], self._lses[0]
        return _merged(self._outputs[: self._count], self._lses[: self._count], self._options)


def _partial(q: Any, k: Any, v: Any, out: Any, options: Mapping[str, Any]) -> Any:
    """Fills `out` and returns the LSE."""
    return targeting.run(rockgen.attention, q, k, v, out=out, out_dtype=out.dtype, return_lse=True, **options)[1]


def _merged(outputs: Any, lses: Any, options: Mapping[str, Any]) -> tuple[Any, Any]:
    return targeting.run(rockgen.merge_attention, outputs, lses, arch=options.get("arch"))


def _check(q: Any, options: Mapping[str, Any], known: frozenset[str], is_causal: bool) -> None:
    require(dist.is_initialized(), "there is no process group: call torch.distributed.init_process_group first")
    if unknown := options.keys() - known:
        raise RockgenError(f"{min(unknown)} cannot be used across ranks; these can: {', '.join(sorted(known))}")
    require(isinstance(q, torch.Tensor) and q.dim() == 4, "q must be a torch tensor of shape [B,Hq,Sq,D]")
    require(q.element_size() > 1, f"q must be f16, bf16 or f32 across ranks, got {q.dtype}")
    require(is_causal or options.get("alibi_slopes") is None, "across ranks, alibi_slopes needs a causal mask")


def _indices(name: str, value: Any, q: Any) -> Any:
    """A bound in 64 bits, with the axes [B,Hq]."""
    if value is None:
        return None
    # A copy from the host could not be captured in a graph.
    bound = (
        torch.full((), value, device=q.device) if isinstance(value, int) else torch.as_tensor(value, device=q.device)
    )
    if bound.is_floating_point() or bound.dim() > 2:
        raise RockgenError(f"{name} must be integers of shape [], [B] or [B,Hq], got {bound.dtype}{list(bound.shape)}")
    return bound.long() if bound.dim() == 2 else bound.long().reshape(-1, 1)
