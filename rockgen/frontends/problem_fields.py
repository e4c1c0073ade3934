"""The fields of a Problem, each of which is also a flag, and the rules that their values must keep."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, field, fields
from itertools import pairwise
from typing import Any

from rockgen.core.dtypes import FLAG_NAMES, INT32_MAX, INT32_MIN
from rockgen.core.extents import MAX_EXTENT
from rockgen.core.masks import BOUNDS, RULES
from rockgen.core.spec import Lengths
from rockgen.errors import RockgenError, require
from rockgen.frontends import key_selections, keywords
from rockgen.frontends.flag_syntax import Flag, boolean, integer, integers, non_negative_number, number, one_of

TYPES = ("f16", "bf16", "f32", "i8")
FP8_NAMES = tuple(FLAG_NAMES.values())
SCALE_KINDS = ("tensor", "head", "token")
BIAS_AXES = ("batch", "head", "row", "key")
MAX_SPLITS = 2**16
TREE_ROWS = 64
# The further inputs that have a gradient, and the field that gives each.
DIFFERENTIABLE = {"bias": "with_attn_bias", "scale": "with_attn_scale", "alibi_slopes": "alibi", "sinks": "sinks"}
NO_GRADIENT = ("page_size", "kv_type", "kv_scale", "q_scale", "out_scale", "top_k", "linear")

_TYPE_NAMES = {"fp16": "f16", "fp32": "f32", "int8": "i8"}
_EXTENTS = ("g", "num_heads_q", "num_heads_kv", "seq_len_q", "seq_len_k", "head_dim_qk", "head_dim_v")
STARTS = {"cu_seqlens_q": "seq_len_q", "cu_seqlens_k": "seq_len_k"}
LINEAR_TAKES = (*_EXTENTS, "dtype", "causal", "trans_q", "trans_k", "trans_v", "dynamic", "linear", "linear_eps")


def _flag(help_: str, read: Any = boolean, shown: str = "", default: Any = None, **more: Any) -> Any:
    """A field, and the arguments of its Flag."""
    flag = {"help": help_, "read": read, "placeholder": shown, **more}
    return field(default=False if read is boolean else default, metadata={"flag": flag})


def _some_of(*choices: str) -> Callable[[str], tuple[str, ...]]:
    def read(text: str) -> tuple[str, ...]:
        if not set(names := text.split(",")) <= set(choices):
            raise ValueError(f"some of {','.join(choices)}")
        return tuple(names)

    return read


@dataclass(frozen=True, kw_only=True)
class ProblemFields:
    dtype: str = _flag(
        "f16 (default), bf16, f32 or i8; or fp8, which implies -dynamic: e4m3, e4m3fnuz or e5m2",
        one_of(*TYPES, *FP8_NAMES, "fp16", "fp32"),
        "TYPE",
        "f16",
        name="t",
    )
    g: int = _flag("batch size, 1 by default", integer, "N", 1, aliases=("groupsize",))
    num_heads_q: int = _flag("query heads, 1 by default", integer, "N", 1)
    num_heads_kv: int = _flag("key and value heads, 1 by default; must divide -num_heads_q", integer, "N", 1)
    seq_len_q: int = _flag("query rows (required)", integer, "N", MISSING)
    seq_len_k: int = _flag("keys (required)", integer, "N", MISSING)
    head_dim_qk: int = _flag("head dim of Q and K (required)", integer, "N", MISSING)
    head_dim_v: int = _flag("head dim of V and O (required)", integer, "N", MISSING)
    last_valid_kv_index: Sequence[int] | None = _flag(
        "keep keys j <= P; one per group", integers, "P,...", old_names=("current_seq_len",)
    )
    sliding_window_look_back: int | None = _flag(
        "keep keys j >= P - L", integer, "L", old_names=("sliding_window_size",)
    )
    causal: bool = _flag("keep keys j <= i in row i")
    prefix_offset: Sequence[int] | None = _flag(
        "keep keys j <= i + offset; one per group; implies -causal", integers, "N,..."
    )
    causal_look_back: int | None = _flag("keep keys j >= i + offset - C; implies -causal", integer, "C")
    scale: float | None = _flag("a constant factor on the scores; there is no implicit 1/sqrt(d)", number, "X")
    with_attn_scale: bool = _flag("multiply the scores by a tensor", name="with-attn-scale")
    with_attn_bias: bool = _flag("add a tensor to the scores", name="with-attn-bias")
    trans_q: bool = _flag("Q is [D,Sq], not [Sq,D]", name="transQ")
    trans_k: bool = _flag("K is [Sk,D] as in PyTorch, not [D,Sk]", name="transK")
    trans_v: bool = _flag("V is [Dv,Sk], not [Sk,Dv]", name="transV")
    trans_o: bool = _flag("O is [Dv,Sq], not [Sq,Dv]", name="transO")
    trans_bias: bool = _flag("the bias is [Sk,Sq], not [Sq,Sk]", name="transBias")
    return_lse: bool = _flag("also return each row's log-sum-exp")
    split_kv: int | None = _flag("return S partial results (needs -return_lse); 1 forbids any split", integer, "S")

    dynamic: bool = _flag("batch, lengths and strides are kernel arguments; each flag below implies it")
    page_size: int | None = _flag("K and V lie in a pool of pages of N keys, found through a block table", integer, "N")
    pool_layout: str | None = _flag(
        "a page is [Hkv,N,D] (hnd, default) or [N,Hkv,D] (nhd)", one_of("hnd", "nhd"), "LAYOUT"
    )
    latent_v: bool = _flag("V is the first head_dim_v columns of K, read once")
    kv_type: str | None = _flag(
        "a cache of 8 bits: e4m3 (OCP), e4m3fnuz, e5m2 or i8", one_of(*FP8_NAMES, "i8", "int8"), "TYPE"
    )
    kv_scale: str | None = _flag("K and V have a scale per tensor, head or token", one_of(*SCALE_KINDS), "KIND")
    kv_scale_group: int | None = _flag("a token has a scale for each N columns; implies -kv_scale token", integer, "N")
    q_scale: str | None = _flag("Q has a scale per tensor, head or token", one_of(*SCALE_KINDS), "KIND")
    out_type: str | None = _flag(
        "O's type, a float or fp8; Q's by default, and bf16 for fp8", one_of("f16", "bf16", "f32", *FP8_NAMES), "TYPE"
    )
    out_scale: str | None = _flag("O is divided by a scale per tensor, head or token", one_of(*SCALE_KINDS), "KIND")
    cu_seqlens_q: Sequence[int] | None = _flag(
        "packed rows: where each sequence starts, then the end", integers, "0,N,..."
    )
    cu_seqlens_k: Sequence[int] | None = _flag("packed keys, likewise", integers, "0,N,...")
    first_valid_kv_index: Sequence[int] | None = _flag(
        "keep keys j >= F (left padding); one per group", integers, "F,..."
    )
    bottom_right: bool = _flag("causal, with the last row at key P or else at the last key, as in speculation")
    bias_broadcast: Sequence[str] | None = _flag(
        f"a bias that is the same along some of {','.join(BIAS_AXES)}", _some_of(*BIAS_AXES), "AXES"
    )
    bias_type: str | None = _flag(
        "a bias in f16, bf16 or f32, or a bool mask", one_of("f16", "bf16", "f32", "bool"), "TYPE"
    )
    alibi: bool = _flag("subtract a slope per head times the distance to the row's own key")
    softcap: float | None = _flag("map each score s to X * tanh(s / X), before the bias", number, "X")
    sinks: bool = _flag("add a logit per head to each row's denominator")
    block_density: float | None = _flag("block-sparse; a run keeps this share of the blocks, at random", number, "X")
    block_size: Sequence[int] | None = _flag("the rows and keys of a sparse block, 128 by default", integers, "N[,N]")
    block_lists: bool = _flag("the blocks come as counts and indices, not as a mask")
    tree_mask: bool = _flag(f"the rows are a draft tree, with a mask over their own keys; packed, up to {TREE_ROWS}")
    top_k: int | None = _flag("each row lists N keys, and sees no others", integer, "N")
    key_ranges: bool = _flag("each row has a first and a last key; a run draws them")
    dropout: float | None = _flag("drop this share of the weights; a run draws the seed", number, "X")
    linear: bool = _flag("linear attention, with the feature map elu + 1")
    linear_eps: float | None = _flag("added to linear attention's denominator", non_negative_number, "X")

    backward: bool = _flag("the backward pass: dQ, dK and dV from dO, O and the LSE")
    gradients_of: Sequence[str] | None = _flag(
        f"also the gradients of some of {','.join(DIFFERENTIABLE)}", _some_of(*DIFFERENTIABLE), "NAMES"
    )
    d_lse: bool = _flag("the LSE's gradient is given too")
    deterministic: bool = _flag("every run gives the same bits")

    def __post_init__(self) -> None:
        for name, value in _normalised(self).items():
            object.__setattr__(self, name, value)
        for check in (_check_extents, _check_masks, _check_backward, _check_combinations, _check_values, _check_limits):
            check(self)

    @property
    def given(self) -> dict[str, Any]:
        """The fields that are not at their default."""
        return {
            item.name: getattr(self, item.name) for item in fields(self) if getattr(self, item.name) != item.default
        }

    @property
    def lengths(self) -> Lengths:
        return {name: getattr(self, name) for name in (*BOUNDS, *STARTS)}

    @property
    def splits(self) -> int:
        """How many partial results the program returns."""
        return 1 if self.dynamic else self.split_kv or 1

    @property
    def float_type(self) -> str:
        """The type of the scale and bias tensors and a static kernel's LSE, and by default of O."""
        return "f16" if self.dtype == "i8" else "bf16" if self.dtype in FP8_NAMES else self.dtype

    @property
    def scales(self) -> dict[str, str]:
        """The kind of each scale that it has, by its keyword."""
        kinds = {"k": self.kv_scale, "v": self.kv_scale, "q": self.q_scale, "out": self.out_scale}
        return {f"{name}_scale": kind for name, kind in kinds.items() if kind}

    @property
    def block_sides(self) -> tuple[int, int]:
        """Rows and keys."""
        sides = self.block_size or (128,)
        return sides[0], sides[-1]


FLAGS = {
    item.name: Flag(**{"name": item.name, "key": item.name, **item.metadata["flag"]}) for item in fields(ProblemFields)
}
DYNAMIC_FIELDS = tuple(FLAGS)[tuple(FLAGS).index("dynamic") :]
BACKWARD_FIELDS = tuple(FLAGS)[tuple(FLAGS).index("backward") :]


def _integer(name: str, value: Any) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise RockgenError(f"{name} must be an integer, got {value!r}")


def _items(values: Any) -> list[Any]:
    try:
        return [values] if isinstance(values, str | bytes) else list(values)
    except TypeError:
        return [values]


def _normalised(problem: ProblemFields) -> dict[str, Any]:
    """Each field in its one spelling, so that equal problems compare and hash equal."""
    values: dict[str, Any] = {}
    for item in fields(problem):
        name, value, read = item.name, getattr(problem, item.name), FLAGS[item.name].read
        if value is None and item.default is None:
            pass
        elif read is boolean:
            is_boolean = not hasattr(value, "__len__") and value in (True, False)
            require(is_boolean, f"{name} must be True or False, got {value!r}")
            value = bool(value)
        elif read is integer:
            value = _integer(name, value)
            value = None if name in RULES and value == -1 else value
        elif read is integers:
            value = tuple(_integer(f"each value of {name}", entry) for entry in _items(value))
        elif read in (number, non_negative_number):
            is_real = isinstance(value, numbers.Real)
            require(is_real and abs(value) <= 3.4e38, f"{name} must be a finite 32-bit float, got {value!r}")
            value = float(value)
        else:
            try:
                value = read(",".join(map(str, _items(value))))
            except ValueError as wanted:
                types = ", ".join((*TYPES, *FP8_NAMES))
                wanted_, name = (f"one of {types}", "the data type") if name == "dtype" else (wanted, name)
                raise RockgenError(f"{name} must be {wanted_}, got {value!r}") from None
        values[item.name] = value
    on = [name for name, value in values.items() if value is not None and value is not False]
    values["causal"] |= any(RULES[name].needs == "causal" for name in on if name in RULES)
    values["with_attn_bias"] |= "bias_broadcast" in on or "bias_type" in on
    values["dynamic"] = any(name in DYNAMIC_FIELDS for name in on) or values["dtype"] in FP8_NAMES
    for name in ("dtype", "kv_type"):
        values[name] = _TYPE_NAMES.get(values[name], values[name])
    if "kv_scale_group" in on:
        values["kv_scale"] = values["kv_scale"] or "token"
    return values


def _check_extents(problem: ProblemFields) -> None:
    for name in _EXTENTS:
        require(getattr(problem, name) > 0, f"{name} must be positive, got {getattr(problem, name)}")
    require(
        problem.num_heads_q % problem.num_heads_kv == 0,
        f"num_heads_q ({problem.num_heads_q}) must be divisible by num_heads_kv ({problem.num_heads_kv})",
    )


def _check_masks(problem: ProblemFields) -> None:
    given = problem.given
    for name in (name for name, rule in RULES.items() if rule.kind is int and name in given):
        rule = RULES[name]
        kind = "a positive integer" if rule.least else "a non-negative integer"
        require(given[name] >= rule.least, f"{name} must be -1 or {kind}")
        require(given[name] <= INT32_MAX, f"{name} must fit in a 32-bit integer")
        if name == "sliding_window_look_back":
            require(given[name] < problem.seq_len_k, f"{name} must not exceed seq_len_k - 1")
        require(rule.needs in given, f"{name} requires {rule.needs}")
    for name in (name for name in BOUNDS if name in given):
        values = given[name]
        require(
            len(values) == problem.g,
            f"{name} must contain one value per group (expected {problem.g}, got {len(values)})",
        )
        if name == "last_valid_kv_index":
            is_inside = all(0 <= last < problem.seq_len_k for last in values)
            require(is_inside, f"{name} values must satisfy 0 <= P < seq_len_k")
        require(all(INT32_MIN <= value <= INT32_MAX for value in values), f"{name} values must fit in a 32-bit integer")
    for name, length in ((name, length) for name, length in STARTS.items() if name in given):
        starts, total = given[name], given[length]
        require(
            len(starts) == problem.g + 1,
            f"{name} must contain one value per group and one more (expected {problem.g + 1}, got {len(starts)})",
        )
        rises = starts[0] == 0 and starts[-1] <= total and all(low <= high for low, high in pairwise(starts))
        require(rises, f"{name} must rise from 0 to at most {length} ({total})")


def _check_backward(problem: ProblemFields) -> None:
    given = problem.given
    for name in BACKWARD_FIELDS:
        require(name not in given or problem.backward, f"-{name} requires -backward")
    if not problem.backward:
        return
    refused = [f"-{name}" for name in NO_GRADIENT if name in given]
    for flag, dtype in (("t", problem.dtype), ("out_type", problem.out_type)):
        refused += [f"-{flag} {dtype}"] * (dtype in ("i8", *FP8_NAMES))
    if refused:
        raise RockgenError(f"an attention with {refused[0]} has no backward pass")
    require(problem.split_kv is None, "-split_kv is for the forward pass alone")
    require(not problem.return_lse, "-backward reads the LSE, so it takes no -return_lse; -d_lse adds its gradient")
    for name in (names := problem.gradients_of or ()):
        require(DIFFERENTIABLE[name] in given, f"-gradients_of {name} requires -{FLAGS[DIFFERENTIABLE[name]].name}")
    require("bias" not in names or problem.bias_type != "bool", "a bias of -bias_type bool has no gradient")


def _check_combinations(problem: ProblemFields) -> None:
    given = problem.given
    for name in given if problem.linear else ():
        require(name in LINEAR_TAKES, f"-linear cannot be combined with -{FLAGS[name].name}")
    for name, needed in (
        ("pool_layout", "page_size"),
        ("block_size", "block_density"),
        ("block_lists", "block_density"),
        ("linear_eps", "linear"),
    ):
        require(name not in given or needed in given, f"-{name} requires -{needed}")
    for name, other in (
        ("page_size", "cu_seqlens_k"),
        *(("top_k", other) for other in ("with_attn_scale", "with_attn_bias", "alibi", "block_density", "tree_mask")),
        *(("top_k", other) for other in ("key_ranges", "dropout")),
        ("bottom_right", "prefix_offset"),
    ):
        require(name not in given or other not in given, f"-{name} cannot be combined with -{FLAGS[other].name}")
    for name in ("linear", "latent_v", "kv_type", "kv_scale", "q_scale", "top_k"):
        require(name not in given or problem.dtype != "i8", f"-{name} cannot be combined with -t i8")
    for name in ("linear", "dropout") if problem.dtype in FP8_NAMES else ():
        require(name not in given, f"-{name} cannot be combined with -t {problem.dtype}")
    if (group := problem.kv_scale_group) is not None:
        require(problem.kv_scale == "token", f"-kv_scale_group cannot be combined with -kv_scale {problem.kv_scale}")
        require(problem.kv_type or problem.dtype in FP8_NAMES, "-kv_scale_group requires -kv_type, or an fp8 -t")
        divides = group > 0 and problem.head_dim_qk % group == problem.head_dim_v % group == 0
        require(divides, f"kv_scale_group must divide both head dims, got {group}")
    require(problem.with_attn_bias or not problem.trans_bias, "--transBias requires --with-attn-bias")
    if problem.latent_v:
        require(problem.head_dim_v <= problem.head_dim_qk, "with -latent_v, head_dim_v must not exceed head_dim_qk")
        require(problem.trans_k and not problem.trans_v, "-latent_v cannot be combined with -transV or -transK=false")
    if problem.linear and problem.causal:
        require(problem.seq_len_q == problem.seq_len_k, "-linear with -causal needs seq_len_q equal to seq_len_k")


def _check_values(problem: ProblemFields) -> None:
    most_splits = keywords.MAX_MERGED_SPLITS if problem.dynamic else MAX_SPLITS
    for name, most in (("split_kv", most_splits), ("page_size", MAX_EXTENT), ("top_k", MAX_EXTENT)):
        value = getattr(problem, name)
        require(value is None or 1 <= value <= most, f"{name} must be from 1 to {most}, got {value}")
    require(problem.splits == 1 or problem.return_lse, "If split-kv > 1 (flash decoding), we need to return LSE")
    require(problem.softcap is None or 1e-38 < problem.softcap < 1e38, "softcap must be a positive 32-bit float")
    for name in ("block_density", "dropout"):
        require(0 <= (getattr(problem, name) or 0) <= 1, f"{name} must be from 0 to 1")
    if problem.block_size is not None:
        key_selections.block_sides(problem.block_sides if len(problem.block_size) == 1 else problem.block_size)
    require(
        problem.seq_len_k % (problem.page_size or 1) == 0 or problem.last_valid_kv_index,
        "a last page that is not full needs last_valid_kv_index",
    )


def _check_limits(problem: ProblemFields) -> None:
    for name in _EXTENTS:
        require(getattr(problem, name) <= MAX_EXTENT, f"{name} must not exceed {MAX_EXTENT}")
    longest = sorted([problem.seq_len_q, problem.seq_len_k, max(problem.head_dim_qk, problem.head_dim_v)])[1:]
    elements = math.prod([problem.g, problem.num_heads_q, problem.splits, *longest])
    require(elements < 2**62, "the problem is too large: one of its tensors would have 2^62 elements or more")
