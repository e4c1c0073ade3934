"""Plans for the backward pass on Hopper's wgmma pipeline: which problems it takes, and with which tiles."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from rockgen.core.backward_spec import BackwardSpec
from rockgen.core.conditions import mask_apart
from rockgen.core.dtypes import BF16, F16, F32
from rockgen.core.extents import Extent, ceil_div, largest, one_if_below, round_up, smallest
from rockgen.core.masks import attribute_name
from rockgen.core.spec import HEAD, HEAD_DIM, AttentionSpec
from rockgen.core.views import View
from rockgen.errors import Unsupported
from rockgen.passes.planning.hopper import (
    BARRIER_BYTES,
    MAX_COLUMNS,
    PANEL_ROW_BYTES,
    REGISTER_SHARES,
    WARPGROUP_ROWS,
    WARPGROUP_WAVES,
    panels,
    suits_tma,
)
from rockgen.passes.planning.kernel_plan import is_key_major
from rockgen.passes.planning.score_tiles import ScoreTiles
from rockgen.passes.planning.tiling import Choices
from rockgen.passes.targets import Target

CONSUMERS = 2
CONSUMER_WARPS = CONSUMERS * WARPGROUP_WAVES
THREADS = (CONSUMER_WARPS + WARPGROUP_WAVES) * 32
STRIP_COLUMNS, BLOCK_ROWS = 16, 8  # A warp's share of a product for dQ, and the rows in four of a lane's registers.
_TILE_LINES = CONSUMERS * WARPGROUP_ROWS
_BOOKKEEPING_REGISTERS = 24
_MOST_SPLITS, _LEAST_SPLIT_STEPS = 32, 16
_PACKED_HEADS_TOGETHER = 8
_APART_KEYS = 704  # Measured: a row that sees fewer does not pay for clearing and rounding its f32 sums.
# Of each owned operand and of the streamed pair, best first. With two, the next owned tile arrives early.
_STAGES = ((2, 2, 3), (2, 1, 3), (2, 2, 2), (2, 1, 2), (1, 1, 3), (1, 1, 2))
# The fields of a Pipeline that the tuning choices set.
_KEY_CHOICES = {"dkv_block_m": "step", "dkv_block_n": "owned_lines", "dkv_splits": "most_splits"}
_ROW_CHOICES = {"dq_block_n": "step"}


@dataclass(frozen=True)
class WarpgroupBackwardTiling(Choices):
    dkv_block_m: int
    dkv_block_n: int
    dkv_splits: int
    dq_block_n: int
    dq_apart_keys: int  # dQ has a kernel of its own in a launch whose rows see fewer keys.
    warpgroups: bool = False

    prefix: ClassVar[str] = "rock:backward:"

    def pipelines(self, spec: BackwardSpec) -> tuple[Pipeline, Pipeline]:
        """The one that owns keys, and the one that owns rows."""
        keys = Pipeline(spec, True, self.dkv_block_m, self.dkv_block_n, self.dkv_splits)
        return keys, Pipeline(spec, False, self.dq_block_n)

    def is_apart(self, spec: BackwardSpec) -> Extent:
        """1 where dQ has its own kernel, else 0. Adding to it has no fixed order, and takes a panel a consumer."""
        attention, masks = spec.attention, spec.attention.masks
        if spec.is_deterministic or panels(attention.head_dim) > CONSUMERS or self.dkv_block_n < _TILE_LINES:
            return 1
        if self.dq_apart_keys == 1:
            return 0
        rows, keys = (
            total // largest(attention.batch, 1) if starts else total
            for total, starts in (
                (attention.rows, attention.cu_seqlens_q),
                (attention.key_count, attention.cu_seqlens_k),
            )
        )
        if masks.causal:
            keys = smallest(
                keys, rows // 2 + (largest(keys - rows, 0) if masks.bottom_right or masks.prefix_offset else 0)
            )
        return one_if_below(smallest(keys, *masks.look_backs.values()), self.dq_apart_keys)


@dataclass(frozen=True)
class Pipeline:
    """One kernel. A workgroup owns a tile of K and V and streams Q and dO past it, or the other way round."""

    spec: BackwardSpec
    owns_keys: bool
    step: int  # The lines of a streamed tile.
    owned_lines: int = _TILE_LINES
    most_splits: int = 1
    adds_queries: bool = False  # It owns keys, and adds each step's part of dQ to a workspace.

    @property
    def attention(self) -> AttentionSpec:
        return self.spec.attention

    @property
    def score_tiles(self) -> ScoreTiles:
        rows, keys = (self.step, self.owned_lines) if self.owns_keys else (self.owned_lines, self.step)
        return ScoreTiles(rows, keys, self.owns_keys)

    @property
    def operands(self) -> tuple[tuple[View, View], tuple[View, View]]:
        """The owned pair and the streamed one. The first of each makes the scores, and the second dP."""
        keys = self.attention.keys, self.attention.values
        rows = self.attention.queries, self.spec.output_gradient
        return (keys, rows) if self.owns_keys else (rows, keys)

    @property
    def results(self) -> dict[str, View]:
        spec = self.spec
        return {"k": spec.key_gradient, "v": spec.value_gradient} if self.owns_keys else {"q": spec.query_gradient}

    @property
    def head_dims(self) -> tuple[int, int]:
        return round_up(self.attention.head_dim, 16), round_up(self.attention.head_dim_v, 16)

    @property
    def shares_keys(self) -> bool:
        """Whether both consumers have the same keys. Each then computes half of the scores, and one of dK and dV."""
        return self.owned_lines == WARPGROUP_ROWS

    @property
    def score_columns(self) -> int:
        """Of a consumer."""
        return self.step // CONSUMERS if self.shares_keys else self.step

    @property
    def sum_columns(self) -> tuple[int, ...]:
        """Of each gradient that a consumer holds."""
        return (max(self.head_dims),) if self.shares_keys else self.head_dims[: len(self.results)]

    @property
    def piece_rows(self) -> int:
        """A consumer's piece of the product for dQ is a panel of the head dim, or half of the only panel's rows."""
        return self.step // CONSUMERS if panels(self.attention.head_dim) == 1 else self.step

    @property
    def has_plain_weights(self) -> bool:
        """Whether a weight is all that the gradient of its score needs beside dP."""
        return self.attention.score is None and self.attention.weight_factor is None

    @property
    def takes_turns(self) -> bool:
        """Measured: a fixed order of the consumers' products pays only where the weights take longer than those."""
        return self.adds_queries and self.attention.weight_factor is not None and panels(max(self.head_dims)) == 1

    @property
    def heads(self) -> int:
        """Of the owned side."""
        return self.operands[0][0].shape[HEAD]

    @property
    def is_packed(self) -> bool:
        return self.score_tiles.starts(self.attention) is not None

    @property
    def groups(self) -> Extent:
        """The heads of the whole batch. Packed sequences lie in one entry."""
        return self.heads * (1 if self.is_packed else self.attention.batch)

    @property
    def head_tiles(self) -> Extent:
        return self.score_tiles.per_entry(self.attention)

    @property
    def is_uneven(self) -> bool:
        """Most conditions are causal too."""
        return self.attention.masks.causal or self.attention.condition is not None

    @property
    def sloping_tiles(self) -> Extent:
        """A head's shortest tiles, of which each is shorter than the one before by as much. They come in pairs."""
        if not self.is_uneven or self.is_packed:
            return 0
        window = self.attention.masks.band
        return self.head_tiles if window is None else smallest(self.head_tiles, (window + 1) // self.owned_lines)

    def last_groups(self, target: Target) -> Extent:
        """Those that go through their tiles together, longest first. They keep the chip busy for one long tile."""
        if not self.is_uneven:
            return 0
        wanted = target.compute_units // largest(self.head_tiles - self.sloping_tiles // 2, 1)
        if self.is_packed:
            wanted = largest(ceil_div(2 * target.compute_units, largest(self.head_tiles, 1)), _PACKED_HEADS_TOGETHER)
        return largest(smallest(self.groups, wanted), 1)

    def splits(self, target: Target) -> Extent:
        """Workgroups that share a tile's steps, so that few tiles fill the chip. A triangle's must fill it twice."""
        attention, masks = self.attention, self.attention.masks
        room = target.compute_units * (5 if masks.causal and masks.band is None else 2) // 2
        steps = attention.rows * (attention.heads // self.heads) // self.step
        if attention.cu_seqlens_q:
            steps //= largest(attention.batch, 1)
        wanted = room // largest(self.groups * self.head_tiles, 1)
        return largest(smallest(wanted, steps // _LEAST_SPLIT_STEPS, self.most_splits), 1)

    def numbers(self, target: Target) -> Extent:
        """That the workgroups draw."""
        pairs = (self.groups - self.last_groups(target)) * (self.sloping_tiles // 2)
        return (self.groups * self.head_tiles - pairs) * self.splits(target)

    @property
    def gradient_tile_bytes(self) -> int:
        """Of dS, and where the consumers share their keys also of P."""
        return CONSUMERS * self.step * PANEL_ROW_BYTES * (self.adds_queries or self.shares_keys)

    @property
    def strip_bytes(self) -> int:
        """Of a warp's share of a piece."""
        return self.piece_rows * STRIP_COLUMNS * F32.size * self.adds_queries

    @property
    def term_bytes(self) -> int:
        """Of a stage's row terms."""
        return (2 + self.attention.may_yield_fill) * self.step * F32.size * self.owns_keys

    def regions(self, stages: tuple[int, int, int]) -> tuple[int, ...]:
        """The bytes of each owned operand, the streamed ones, dS, the strips and the row terms. The barriers follow."""
        first, second = (panels(size) * PANEL_ROW_BYTES for size in self.head_dims)
        tiles = stages[0] * self.owned_lines * first, stages[1] * self.owned_lines * second
        queries = 2 * self.gradient_tile_bytes, CONSUMER_WARPS * self.strip_bytes
        return *tiles, stages[2] * self.step * (first + second), *queries, stages[2] * self.term_bytes

    def stages(self, target: Target) -> tuple[int, int, int]:
        fitting = (stages for stages in _STAGES if sum(self.regions(stages)) + BARRIER_BYTES <= target.lds_bytes)
        return next(fitting, _STAGES[-1])

    def lds_bytes(self, target: Target) -> int:
        return sum(self.regions(self.stages(target))) + BARRIER_BYTES

    def fault(self, target: Target) -> str | None:
        registers = sum(self.sum_columns) // 2 + self.score_columns + _BOOKKEEPING_REGISTERS
        for holds, reason in (
            (self.owned_lines in (WARPGROUP_ROWS, _TILE_LINES), "dkvBlockN must be 64 or 128"),
            (self.score_columns % 16 == 0, "a step must be a multiple of 16, or with a dkvBlockN of 64 of 32"),
            (self.step <= MAX_COLUMNS, "no block may exceed 256"),
            (self.lds_bytes(target) <= target.lds_bytes, "these tiles do not fit shared memory"),
            (registers <= REGISTER_SHARES[CONSUMERS][0], "these tiles do not fit a consumer's registers"),
        ):
            if not holds:
                return reason
        return None


def why_no_backward_warpgroups(spec: BackwardSpec, target: Target) -> str | None:
    attention = spec.attention
    operands = attention.queries, attention.keys, attention.values, spec.output_gradient
    results = spec.query_gradient, spec.key_gradient, spec.value_gradient
    for holds, reason in (
        (target.warpgroups, f"{target.name} has none"),
        ({view.dtype for view in operands} in ({F16}, {BF16}), "Q, K and V must all be f16, or all bf16"),
        (
            all(suits_tma(view) and not is_key_major(view) for view in operands),
            "the TMA needs each line of Q, K, V and dO to be contiguous, and to start at a multiple of 16 bytes",
        ),
        (all(view.vector_width(HEAD_DIM) > 1 for view in results), "gradients are stored in aligned pairs of elements"),
        (attention.keys.shape[HEAD] == attention.values.shape[HEAD], "K and V must have as many heads"),
    ):
        if not holds:
            return reason
    return None


def _candidates(spec: BackwardSpec, owns_keys: bool) -> Iterator[Pipeline]:
    """Best first. A score expression needs registers, and a step that a sparse block cuts needs a mask."""
    attention, plain = spec.attention, Pipeline(spec, owns_keys, 128, most_splits=_MOST_SPLITS if owns_keys else 1)
    block = attention.blocks and (attention.blocks.rows if owns_keys else attention.blocks.keys)
    is_long = plain.has_plain_weights and (block or 0) % 128 == 0
    plain = replace(plain, adds_queries=owns_keys and panels(attention.head_dim) <= CONSUMERS)
    yield from (replace(plain, step=step) for step in (*[128] * is_long, 64, 48))
    if owns_keys:
        yield replace(plain, step=64, owned_lines=WARPGROUP_ROWS, adds_queries=False)


def choose_warpgroup_backward(spec: BackwardSpec, target: Target, choices: dict[str, Any]) -> WarpgroupBackwardTiling:
    """`choices` are the user's, by field name."""
    if reason := why_no_backward_warpgroups(spec, target) if choices.get("warpgroups", True) else "they are turned off":
        raise Unsupported(f"warpgroups cannot be used: {reason}")
    if others := choices.keys() - WarpgroupBackwardTiling.field_names().values():
        raise Unsupported(f"with warpgroups, {attribute_name(min(others))} cannot be chosen")
    attention = spec.attention
    # The host does not know how many keys a listed mask leaves.
    is_listed = attention.blocks or attention.tree_mask or mask_apart(attention)[1] is not None
    chosen: dict[str, Any] = {"dq_apart_keys": 1 if is_listed else _APART_KEYS}
    for owns_keys, names in ((True, _KEY_CHOICES), (False, _ROW_CHOICES)):
        given = {field: choices[name] for name, field in names.items() if name in choices}
        pipelines = [replace(pipeline, **given) for pipeline in _candidates(spec, owns_keys)]
        if not (fitting := [pipeline for pipeline in pipelines if not pipeline.fault(target)]):
            raise Unsupported(f"with warpgroups, {pipelines[0].fault(target)}")
        chosen |= {name: getattr(fitting[0], field) for name, field in names.items()}
    return WarpgroupBackwardTiling(**chosen | choices | {"warpgroups": True})
