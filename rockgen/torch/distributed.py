"""One sequence over the ranks of a torch.distributed group. docs/distributed.md describes the two calls."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist

import rockgen
from rockgen.errors import RockgenError, require
from rockgen.torch import targeting
from rockgen.torch.custom_ops import drawn_seed
from rockgen.torch.gradient_rules import missing_gradient
from rockgen.torch.transforms import Derivative, needs_gradient, recorded

# These mean the same for a part of the keys as for all.
_ANY_KEYS = frozenset({"scale", "softcap", "alibi_slopes", "sinks", "split_kv", "arch", "perf_config"})
# These describe the rank's own keys, or rows that all ranks have.
_OWN_KEYS = frozenset({"block_table", "k_scale", "v_scale", "bias"})
_DROPOUT = frozenset({"dropout_p", "dropout_seed"})
# A ring merges so many partial results at once. More would take more memory, and fewer more passes over it.
_PARTS = 4
_SEED_STEP = 0x9E3779B9  # It keeps the pairs' seeds apart from those of a caller who counts up.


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
    if needs_gradient(q, k, v, *options.values()):
        raise RockgenError("an input requires a gradient, but sharded_attention has none: train with ring_attention")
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
    _check(q, options, _ANY_KEYS | _DROPOUT, causal)
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    chunks = [_chunks(length, other, ranks) for other in range(ranks)]
    count = sum(map(len, chunks[rank]))
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.dim() != 4 or tensor.shape[2] != count:
            raise RockgenError(
                f"{name} must be [B,heads,{count},D], with the ring_positions of rank {rank} among "
                f"{length} tokens, got {list(tensor.shape)}"
            )
    if options.get("dropout_p") and options.get("dropout_seed") is None:
        options["dropout_seed"] = drawn_seed(q.device)
    tensors = {"q": q, "k": k, "v": v} | {name: item for name, item in options.items() if torch.is_tensor(item)}
    options = {name: item for name, item in options.items() if name not in tensors}
    ring = _Ring(chunks, rank, group, causal, causal_look_back, options)
    if not needs_gradient(*tensors.values()):
        output, lse = ring.forward(tensors)
    elif reason := missing_gradient(q, k, v, options):
        raise RockgenError(f"an input of ring_attention requires a gradient, but {reason}: use torch.no_grad()")
    else:
        output, lse = recorded(Derivative(tensors, ring.forward, ring.backward))
    return (output, lse) if return_lse else output


@dataclass(frozen=True)
class _Ring:
    """Both passes of one call. They take its tensors by keyword, and `options` has its other keywords."""

    chunks: Sequence[tuple[range, range]]  # By rank.
    rank: int
    group: Any
    causal: bool
    look_back: int | None
    options: Mapping[str, Any]

    def forward(self, tensors: Mapping[str, Any]) -> tuple[Any, Any]:
        q, v = tensors["q"], tensors["v"]
        results = [_RunningResult(rows, v.shape[3], self.options) for rows in self._halves(q, self.rank)]
        for owner, held in self._laps(tensors):
            for row_half, key_half, keywords in self._pairs(owner, tensors):
                keys, values = (self._halves(tensor, owner)[key_half] for tensor in held)
                results[row_half].add(keys, values, keywords)
        outputs, lses = zip(*(result.merged() for result in results), strict=True)
        return torch.cat([part.to(q.dtype) for part in outputs], 2), torch.cat(lses, 2)

    def backward(
        self, tensors: dict[str, Any], results: Sequence[Any], given: Sequence[Any], wanted: list[str]
    ) -> dict[str, Any]:
        """The sums of dK and dV follow K and V one step behind, so they too travel while a rank computes.

        With no bias no row lies at a fill. So the merged LSE holds each pair's share, and no pair's LSE need be kept.
        """
        require(not torch.is_grad_enabled(), "ring_attention has no second derivative")
        (out, lse), (d_out, d_lse), q = results, given, tensors["q"]
        d_out = torch.zeros_like(out) if d_out is None else d_out.contiguous()
        further = [name for name in wanted if name not in ("q", "k", "v")]
        found = {name: torch.zeros_like(tensors[name], dtype=torch.float32) for name in ("q", *further)}
        arriving, transfers = list[Any](), list[Any]()
        for owner, held in self._laps(tensors):
            sums = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in held]
            for row_half, key_half, keywords in self._pairs(owner, tensors):
                d_rows, *rows = (self._halves(item, self.rank)[row_half] for item in (d_out, q, out, lse))
                keys = (self._halves(tensor, owner)[key_half] for tensor in held)
                names = tuple(name for name in further if keywords[name] is not None)
                dq, dk, dv, *others = targeting.run(
                    rockgen.attention_backward,
                    *(d_rows, rows[0], *keys, *rows[1:]),
                    d_lse=None if d_lse is None else self._halves(d_lse, self.rank)[row_half],
                    gradients_of=names,
                    deterministic=torch.are_deterministic_algorithms_enabled(),
                    **keywords | {"split_kv": None, "perf_config": None},
                )
                totals = (
                    self._halves(found["q"], self.rank)[row_half],
                    *(self._halves(t, owner)[key_half] for t in sums),
                )
                for total, term in zip((*totals, *map(found.__getitem__, names)), (dq, dk, dv, *others), strict=True):
                    total.add_(term)
            _wait(transfers)
            for total, earlier in zip(sums, arriving, strict=False):
                total.add_(earlier)
            arriving, transfers = self._pass_on(sums, owner) if len(self.chunks) > 1 else (sums, [])
        _wait(transfers)
        return found | {"k": arriving[0], "v": arriving[1]}

    def _laps(self, tensors: Mapping[str, Any]) -> Iterator[tuple[int, list[Any]]]:
        """Each rank in turn, with its K and V. The next ones arrive meanwhile."""
        held, ranks = [tensors[name].contiguous() for name in "kv"], len(self.chunks)
        for step in range(ranks):
            owner = (self.rank - step) % ranks
            arriving, transfers = self._pass_on(held, owner) if step < ranks - 1 else ([], [])
            yield owner, held
            _wait(transfers)
            held = arriving

    def _pairs(self, owner: int, tensors: Mapping[str, Any]) -> Iterator[tuple[int, int, dict[str, Any]]]:
        """Each chunk of rows that sees a chunk of the owner, that chunk, and the keywords for the two."""
        shared = {name: item for name, item in {**self.options, **tensors}.items() if name not in ("q", "k", "v")}
        for key_half, keys in enumerate(self.chunks[owner]):
            for row_half, rows in enumerate(self.chunks[self.rank]):
                is_behind = self.look_back is not None and keys.stop <= rows.start - self.look_back
                if not rows or not keys or (self.causal and keys.start >= rows.stop) or is_behind:
                    continue
                offset, sinks = rows.start - keys.start if self.causal else None, shared.get("sinks")
                keywords = {"prefix_offset": offset, "causal_look_back": self.look_back}
                keywords["sinks"] = sinks if rows == keys else None
                if shared.get("dropout_p"):  # The indices of every pair start at 0, so each needs a seed of its own.
                    number = ((2 * self.rank + row_half) * len(self.chunks) + owner) * 2 + key_half
                    keywords["dropout_seed"] = shared["dropout_seed"] ^ number * _SEED_STEP
                yield row_half, key_half, shared | keywords

    def _halves(self, tensor: Any, owner: int) -> Sequence[Any]:
        return tensor.split([len(chunk) for chunk in self.chunks[owner]], 2)

    def _pass_on(self, held: Sequence[Any], owner: int) -> tuple[list[Any], list[Any]]:
        """Starts to send what is the owner's to the next rank, and to receive what is of the rank before the owner."""
        tokens, ranks = sum(map(len, self.chunks[owner - 1])), len(self.chunks)
        arriving = [tensor.new_empty((*tensor.shape[:2], tokens, tensor.shape[3])) for tensor in held]
        sides = (dist.isend, held, self.rank + 1), (dist.irecv, arriving, self.rank - 1)
        operations = [
            dist.P2POp(operation, tensor, group=self.group, group_peer=peer % ranks)
            for operation, tensors, peer in sides
            for tensor in tensors
            if tensor.numel()
        ]
        return arriving, dist.batch_isend_irecv(operations) if operations else []


def _wait(transfers: Sequence[Any]) -> None:
    for transfer in transfers:
        transfer.wait()


def _chunks(length: int, rank: int, ranks: int) -> tuple[range, range]:
    """An early chunk and its mirror image, so that each rank has the same share of a causal triangle."""
    require(isinstance(length, int) and length >= 0, f"length must be an integer of at least 0, got {length!r}")
    count = 2 * ranks
    early, late = (range(length * at // count, length * (at + 1) // count) for at in (rank, count - 1 - rank))
    return early, late


class _RunningResult:
    """Some rows' attention over the keys so far, as partial results in f32."""

    def __init__(self, q: Any, value_dim: int, options: Mapping[str, Any]) -> None:
        self._q, self._options, self._count = q, options, 0
        self._outputs = q.new_empty((_PARTS, *q.shape[:3], value_dim), dtype=torch.float32)
        self._lses = self._outputs.new_empty(self._outputs.shape[:-1])

    def add(self, k: Any, v: Any, keywords: Mapping[str, Any]) -> None:
        if self._count == _PARTS:
            self._outputs[0], self._lses[0] = self.merged()
            self._count = 1
        self._lses[self._count] = _partial(self._q, k, v, self._outputs[self._count], keywords)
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
