"""AttentionSpec: what an attention computes. Every front end makes one, and a rock op reads into one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from math import gcd, inf, prod
from typing import Any, Self

from rockgen.core.dtypes import F32, FP8_TYPES, QUANTISED_TYPES, DType
from rockgen.core.expr import BATCH_INDEX, HEAD_INDEX, KEY_INDEX, LOOKUPS, READS, ROW_INDEX, Expr
from rockgen.core.extents import Extent, Symbolic, evaluate, highest, largest, one_if_below, plain, symbols_in, typical
from rockgen.core.fused_work import OPERANDS, FusedWork
from rockgen.core.masks import Masks, VisibleKeys
from rockgen.core.runs import only_moves
from rockgen.core.tensor_expr import TensorExpr
from rockgen.core.views import Mode, View
from rockgen.errors import RockgenError

# Axes of Q, K, V and the scores. Along KEY the scores have keys, and the others their head dim.
BATCH, HEAD, ROW, KEY = range(4)
POSITION, HEAD_DIM = ROW, KEY
SPLIT = 2  # The results have this axis more.

MAX_LINEAR_HEAD_DIM = 1024  # The state has D * Dv elements per head.
SPARSE_UNIT = 16  # Divides both sides of a sparse block.
_LISTS = ("block_counts", "block_indices")
# The names of the tensors that give the sparse blocks, by how many they are.
BLOCK_FORMS = {1: ("block_mask",), 2: _LISTS, 4: (*_LISTS, "full_block_counts", "full_block_indices")}
BLOCK_OPERANDS = (*BLOCK_FORMS[1], *BLOCK_FORMS[4])
_LARGE_SCORE = 256  # From here on, rounding a score times log2(e) moves its weight by more than 1e-5.
_TAKES_FILL = ("arith.addf", "arith.subf", "arith.select")

# Run-time data, by the names of the bounds, cu_seqlens_q and cu_seqlens_k.
Lengths = Mapping[str, Sequence[int] | None]


@dataclass(frozen=True)
class Score(TensorExpr):
    """An f32 expression over [B,Hq,Sq,Sk], in the product, the indices and inputs. -inf hides a key."""

    @property
    def follows_batch(self) -> Extent:
        """1 or 0. A launch may give an input the stride 0."""
        return self._follows(BATCH, BATCH_INDEX)

    @property
    def follows_heads(self) -> Extent:
        return self._follows(HEAD, HEAD_INDEX)

    def times(self, other: Score) -> Score:
        moved = other.value.renumbered({at: at + len(self.inputs) for at in range(len(other.inputs))})
        return Score(self.value * moved, (*self.inputs, *other.inputs))

    def _follows(self, axis: int, index: Expr) -> Extent:
        strides = (mode.stride for view in self.broadcast_inputs.values() for mode in view.layout.axes[axis])
        return largest(int(self.value.uses(index)), *(one_if_below(0, stride) for stride in strides))


@dataclass(frozen=True)
class HiddenKeys:
    """What a finite fill leaves of the keys that the masks and blocks hide."""

    highest_score: float
    score: Score | None  # Of any key, hidden or not.
    weight_factor: Score | None = None
    keeps_masks: bool = False  # The fill is only that of the spec's condition. What the others hide stays hidden.


@dataclass(frozen=True)
class SparseBlocks:
    """Which blocks of `rows` by `keys` scores exist: a mask, or a count and a list per block of rows.

    A second count and list name more blocks, the full ones, which a score can tell by IN_FULL_BLOCK.
    """

    rows: int
    keys: int
    given: tuple[View, ...]
    is_inverted: bool = False  # The mask marks the blocks that are absent.
    table: View | None = None  # What the kernel reads instead, once a launch has listed the present blocks.

    @property
    def has_full_blocks(self) -> bool:
        return len(self.given) == 4

    @property
    def per_batch(self) -> bool:
        return any(view.varies_along(BATCH) for view in self.given)

    @property
    def per_head(self) -> bool:
        return any(view.varies_along(HEAD) for view in self.given)


@dataclass(frozen=True)
class Formulas:
    """The parts of an AttentionSpec that no keyword of a call can say. Their inputs are arrays, or name keywords."""

    score: Score | None = None
    hidden: HiddenKeys | None = None
    masks: Masks = Masks()
    zeroes_nan_rows: bool = False
    wraps_pages: bool = False
    checks_pages: bool = False
    inverts_blocks: bool = False


class Spec:
    """What all specs share. An extent or a stride is an int, or an expression in the scalars of a launch."""

    output: View
    lse: View | None

    @property
    def inputs(self) -> list[View]:
        """In the order of a program's arguments. Several may lie in one buffer."""
        raise NotImplementedError

    @property
    def operation(self) -> str:
        raise NotImplementedError

    @property
    def results(self) -> list[View]:
        return [self.output] if self.lse is None else [self.output, self.lse]

    @cached_property
    def symbols(self) -> list[Symbolic]:
        """The scalars that a launch must give."""
        return symbols_in(*parts_of(self, Symbolic))

    @cached_property
    def key(self) -> str:
        """All that decides the compiled code, for a spec whose buffers are names."""
        return repr((self, [(symbol.dtype, *symbol.value) for symbol in self.symbols]))

    def at(self, scalars: Mapping[str, Any]) -> Self:
        """The static spec of one launch."""
        return _mapped(self, Symbolic, lambda extent: evaluate(plain(extent), scalars))

    def with_views(self, change: Callable[[View], View]) -> Self:
        return _mapped(self, View, change)


@dataclass(frozen=True)
class MergeSpec(Spec):
    """Partial results over disjoint keys, [B,Hq,S,Sq,Dv] and [B,Hq,S,Sq], merged into one."""

    partial_output: View
    partial_lse: View
    output: View
    lse: View | None

    @property
    def inputs(self) -> list[View]:
        return [self.partial_output, self.partial_lse]

    @property
    def operation(self) -> str:
        return "merge"


@dataclass(frozen=True)
class AttentionSpec(Spec):
    """softmax(masks(score(scale * Q K^T))) V."""

    queries: View  # [B,Hq,Sq,D]
    keys: View  # [B,Hk,Sk,D]
    values: View  # [B,Hv,Sk,Dv]
    output: View  # [B,Hq,S,Sq,Dv]; S is 1 unless partial results are returned.
    lse: View | None  # [B,Hq,S,Sq]
    probability_dtype: DType
    scale: float = 1.0
    score: Score | None = None  # None leaves the product as it is.
    masks: Masks = Masks()
    hidden: HiddenKeys | None = None  # None when hidden keys score -inf.
    weight_factor: Score | None = None  # Multiplies a probability, after that has counted in its row's sum.
    zeroes_nan_rows: bool = False  # As nan_to_num of the probabilities does.
    omits_softmax: bool = False  # The scores themselves weigh V, and a hidden key weighs 0.
    fused: FusedWork = FusedWork()
    blocks: SparseBlocks | None = None
    # [B,T,T]. A sequence of n <= T rows has a tree: row i keeps the j-th of the last n keys where [i,j] holds.
    tree_mask: View | None = None
    key_indices: View | None = None  # [B,Sq,n]. A row sees these keys of its sequence alone. See listed_keys.py.
    sinks: View | None = None  # [Hq]
    # Each multiplies what its tensor stores, and has that tensor's first three axes. K's and V's may have a fourth,
    # for equal groups of columns.
    key_scale: View | Symbolic | None = None
    value_scale: View | Symbolic | None = None
    query_scale: View | Symbolic | None = None
    output_scale: View | Symbolic | None = None

    block_table: View | None = None  # [B,pages]. K and V are then [pool,heads,page,D].
    wraps_pages: bool = False  # A negative entry counts from the pool's end.
    checks_pages: bool = False  # A negative entry is an absent page, and one past the pool's end gives NaN.
    cu_seqlens_q: View | None = None  # [B+1]. Q, O and the score's inputs then hold all sequences in one batch entry,
    cu_seqlens_k: View | None = None  # and likewise K and V. Rows and keys count from the start of the tensor.

    split_count: int | None = None  # So many partial results are returned. None leaves splitting to the planner.
    split_length: int | None = None
    merged_splits: int | None = None  # So many splits, whose results come merged.
    linear_eps: float | None = None  # With it, the weights are (elu(q) + 1) . (elu(k) + 1), and this joins their sum.

    # Where Q or K is an identity, the other as [B,Hq,Sq,Sk]. It stands in for a product that 0 * inf has made NaN.
    known_product: View | None = None

    # conditions.py moves a mask from the score to here, for the kernel alone. It keeps a key where this i1 holds.
    condition: Score | None = None
    tile_lists: View | None = None  # The key tiles that it leaves, once a launch has listed them.

    row_limit: int | None = None  # The most rows at run time, where `rows` is only typical.
    is_typical: bool = False  # The extents stand for those that a launch will give.

    def typical(self) -> AttentionSpec:
        """What the planner sees: each size is an int."""
        spec = self.with_views(lambda view: view.with_modes(lambda mode: Mode(typical(mode.size), mode.stride)))
        return replace(spec, row_limit=self.most_rows, is_typical=self.is_typical or self.is_dynamic)

    def over_all_keys(self) -> AttentionSpec:
        """The same attention with no bounds and no blocks: its score does all the masking."""
        assert self.hidden is not None
        score, factor = self.hidden.score, self.hidden.weight_factor
        factor = factor.times(self.weight_factor) if factor and self.weight_factor else factor or self.weight_factor
        spec = replace(self, score=score, weight_factor=factor, hidden=None, condition=None, tile_lists=None)
        return spec if self.hidden.keeps_masks else replace(spec, masks=Masks(), blocks=None)

    @property
    def inputs(self) -> list[View]:
        blocks = () if self.blocks is None else (self.blocks.table,) if self.blocks.table else self.blocks.given
        bounds = (view for bound in self.masks.bounds.values() for view in bound.inputs)
        queries, keys, values = (None if getattr(self.fused, name) else getattr(self, name) for name in OPERANDS)
        operands = queries, self.cu_seqlens_q, self.block_table, self.cu_seqlens_k, keys, values
        others = *self.score_inputs, self.key_scale, self.value_scale, *blocks, *bounds, self.sinks
        others += self.query_scale, self.output_scale, self.tree_mask, self.key_indices
        rest = parts_of((self.weight_factor, self.hidden, self.condition, self.tile_lists, self.fused), View)
        return [view for view in (*operands, *others, *rest) if isinstance(view, View)]

    @property
    def operation(self) -> str:
        return "attention" if self.linear_eps is None else "linear_attention"

    @property
    def score_inputs(self) -> tuple[View, ...]:
        return self.score.inputs if self.score else ()

    @property
    def broadcast_inputs(self) -> list[View]:
        """The score's inputs, less its tables."""
        return list(self.score.broadcast_inputs.values()) if self.score else []

    @property
    def condition_inputs(self) -> list[View]:
        """Likewise."""
        return list(self.condition.broadcast_inputs.values()) if self.condition else []

    @property
    def batch(self) -> Extent:
        return self.queries.shape[BATCH] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def heads(self) -> int:
        return self.queries.shape[HEAD]

    @property
    def kv_heads(self) -> int:
        return max(self.keys.shape[HEAD], self.values.shape[HEAD])

    @property
    def rows(self) -> Extent:
        return self.queries.shape[POSITION]

    @property
    def most_rows(self) -> int:
        return self.row_limit or highest(self.rows)

    @property
    def key_count(self) -> Extent:
        return self.keys.shape[POSITION] * (1 if self.block_table is None else self.block_table.shape[1])

    @property
    def head_dim(self) -> int:
        return self.queries.shape[HEAD_DIM]

    @property
    def head_dim_v(self) -> int:
        return self.values.shape[HEAD_DIM]

    @property
    def is_dynamic(self) -> bool:
        return any(isinstance(extent, Symbolic) for extent in (self.batch, self.rows, self.key_count))

    @property
    def key_bytes(self) -> int:
        """Of one key's K and V."""
        return self.head_dim * self.keys.dtype.size + self.head_dim_v * self.values.dtype.size

    @property
    def product_dtypes(self) -> tuple[DType, DType]:
        """The operand types of the two products. Both are fp8, or neither is."""
        if self.queries.dtype in FP8_TYPES:
            return self.probability_dtype, self.probability_dtype
        first = self.queries.dtype if self.keys.dtype in (self.queries.dtype, *QUANTISED_TYPES) else F32
        return first, self.probability_dtype

    @property
    def shared_heads(self) -> int:
        """How many neighbouring query heads see the same keys and values."""
        if any(bound.per_head for bound in self.masks.bounds.values()) or (self.blocks and self.blocks.per_head):
            return 1
        return gcd(self.heads // self.keys.shape[HEAD], self.heads // self.values.shape[HEAD])

    @property
    def scores_follow_keys(self) -> bool:
        """Whether the score reads the key's index, or an input that has a value per key."""
        uses_index = self.score is not None and self.score.value.uses(KEY_INDEX)
        return uses_index or any(view.varies_along(KEY) for view in self.broadcast_inputs)

    @property
    def may_yield_fill(self) -> bool:
        """Whether the score has a large constant, or a bias, that may put a whole row far from zero."""
        nodes = list(self.score.value.nodes()) if self.score else []
        biases = (node for node in nodes if node.op in LOOKUPS and node.dtype.is_float)
        if any(bias.uses(ROW_INDEX) or bias.uses(KEY_INDEX) for bias in biases):
            return True
        # One number for a whole head or sequence may be a fill too, unless it is only a factor, as a slope is.
        terms = (_uncast(arg) for node in nodes if node.op in _TAKES_FILL for arg in node.args)
        if any(term.op in READS and term.dtype.is_float for term in terms):
            return True
        numbers = (node.value for node in nodes if node.op == "arith.constant" and node.dtype.is_float)
        return any(_LARGE_SCORE <= abs(number) < inf for number in numbers) or any(
            view.dtype.is_float and (view.varies_along(ROW) or view.varies_along(KEY)) for view in self.broadcast_inputs
        )

    @property
    def has_plain_cache(self) -> bool:
        """Whether K and V are dense tensors of plain floats: in no pages, not quantised, with no scale per key."""
        is_quantised = self.keys.dtype in FP8_TYPES or self.values.dtype in QUANTISED_TYPES
        return not (self.block_table or is_quantised or self.scales_each_key(self.value_scale) or self.has_group_scales)

    @property
    def computes_cache_values(self) -> bool:
        """Whether fused work on K or V does more than to move their elements, so that they need registers."""
        work = (self.fused.keys, self.keys), (self.fused.values, self.values)
        return any(expression and not only_moves(expression, view.dtype, HEAD_DIM) for expression, view in work)

    @property
    def has_row_factors(self) -> bool:
        """Whether Q is quantised, so that its scale and K's make one factor for each row of scores."""
        return self.query_scale is not None or (self.queries.dtype in FP8_TYPES and self.key_scale is not None)

    @property
    def has_group_scales(self) -> bool:
        return any(map(by_column_group, (self.key_scale, self.value_scale)))

    def scales_each_key(self, scale: View | Symbolic | None) -> bool:
        """With one factor for all of its columns."""
        if not isinstance(scale, View) or by_column_group(scale):
            return False
        return scale.varies_along(POSITION) or (self.block_table is not None and scale.varies_along(BATCH))

    @property
    def values_in_keys(self) -> bool:
        """Whether each key's V is the start of its K."""
        keys, values = self.keys, self.values
        return (
            not self.fused.computes_cache
            and values.buffer == keys.buffer
            and (values.layout.offset, values.layout.axes[:HEAD_DIM])
            == (keys.layout.offset, keys.layout.axes[:HEAD_DIM])
            and values.stride(HEAD_DIM) == keys.stride(HEAD_DIM) == 1
            and self.head_dim_v <= self.head_dim
        )

    def entry(self, number: int, lengths: Lengths) -> Entry:
        """One batch entry of a static spec. A bound that is not given is at its widest, or 0."""
        bounds: dict[str, int] = {}
        for name, bound in self.masks.bounds.items():
            widest = self.key_count - 1 if name == "last_valid_kv_index" else 0
            if name == "window_start":
                widest = bounds["last_valid_kv_index"] - (self.masks.sliding_window_look_back or 0)
            values = (lengths.get(name) or [widest]) if bound.constant is None else [bound.constant]
            if len(values) not in (1, self.batch):
                raise RockgenError(
                    f"{name} must contain one value per group (expected {self.batch}, got {len(values)})"
                )
            bounds[name] = values[number % len(values)]
        rows, keys = (
            range(*starts[number : number + 2]) if (starts := lengths.get(name)) else range(length)
            for name, length in (("cu_seqlens_q", self.rows), ("cu_seqlens_k", self.key_count))
        )
        return Entry(self.masks, tuple(bounds.items()), rows, keys)

    def sequences(self, lengths: Lengths) -> Counter[Entry]:
        """The batch entries that differ, with how often each occurs."""
        if all(len(values or ()) <= 1 for values in lengths.values()):
            return Counter({self.entry(0, lengths): self.batch})
        return Counter(self.entry(number, lengths) for number in range(self.batch))

    def flops(self, lengths: Lengths) -> int:
        """Of both products, over the visible scores alone. Sparse blocks and listed keys count as present."""
        return 2 * self.score_count(lengths) * (self.head_dim + self.head_dim_v)

    def cache_bytes(self, lengths: Lengths) -> int:
        """What is visible of K and V, each byte once."""
        keys = sum(count * entry.visible().key_count() for entry, count in self.sequences(lengths).items())
        caches = [self.keys] if self.values_in_keys else [self.keys, self.values]
        return keys * sum(view.shape[HEAD] * view.shape[HEAD_DIM] * view.dtype.size for view in caches)

    def bytes_moved(self, lengths: Lengths) -> int:
        """Q, the results, and what is visible of K, V and the tensors that have a value per score, each once."""
        whole = sum(prod(view.shape) * view.dtype.size for view in (self.queries, *self.results))
        per_score = sum(view.dtype.size for view in self.broadcast_inputs if view.varies_along(KEY))
        return whole + self.cache_bytes(lengths) + per_score * self.score_count(lengths)

    def score_count(self, lengths: Lengths) -> int:
        if self.key_indices is not None:
            return self.heads * self.queries.shape[BATCH] * self.rows * self.key_indices.shape[-1]
        entries = self.sequences(lengths).items()
        return self.heads * sum(count * entry.visible().score_count() for entry, count in entries)


@dataclass(frozen=True)
class Entry:
    """One sequence of a batch: the values of its bounds, and where its rows and keys lie in their tensors."""

    masks: Masks
    bounds: tuple[tuple[str, int], ...]
    rows: range
    keys: range

    def visible(self, within: tuple[int, int] | None = None) -> VisibleKeys:
        read, starts = dict(self.bounds).__getitem__, (self.rows.start, self.keys.start)
        return VisibleKeys(self.masks, read, len(self.rows), len(self.keys), within=within, starts=starts)


def by_column_group(scale: View | Symbolic | None) -> View | None:
    """The scale, if it varies along the head dim. It must then be applied before the product."""
    return scale if isinstance(scale, View) and len(scale.shape) > HEAD_DIM else None


def _uncast(node: Expr) -> Expr:
    return _uncast(node.args[0]) if node.op in ("arith.extf", "arith.truncf") else node


def parts_of(value: Any, kind: type) -> Iterator[Any]:
    """A record's parts of this kind, however deep they lie."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, tuple) or is_dataclass(value):
        for item in value if isinstance(value, tuple) else (getattr(value, field.name) for field in fields(value)):
            yield from parts_of(item, kind)


def _mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """A record with each of its parts of this kind changed, however deep they lie."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, tuple):
        return tuple(_mapped(item, kind, change) for item in value)
    if not is_dataclass(value) or isinstance(value, DType | type):
        return value
    return replace(value, **{field.name: _mapped(getattr(value, field.name), kind, change) for field in fields(value)})
