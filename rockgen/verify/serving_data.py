"""The two sets of data for a ServingProblem: random, and that which shows one wrong key or page."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rockgen.flags.serving_problem import ServingProblem
from rockgen.verify.data import DataOptions, DataSource, spreading_factor
from rockgen.verify.edges import KEY, SCORE, STEP, edge_values, inverse_scale
from rockgen.verify.serving_arrays import blank_arguments, layouts

# FNUZ ends at 240.
EDGE_STEP = STEP // 2
_LARGEST_DEVIATION = 64
_FAINT_FEATURE = -6


def random_arguments(problem: ServingProblem, options: DataOptions) -> dict[str, Any]:
    source, arguments = DataSource(options), blank_arguments(problem)
    amplitude = 1.0
    if options.is_default_range and not problem.linear:
        # Small scores would pass through the cap unchanged.
        deviation = min(max((problem.softcap or 0) / 4, 2), _LARGEST_DEVIATION)
        amplitude = spreading_factor(problem.attention, 1 / 3, deviation)
    for name, layout in layouts(problem).items():
        if name in ("q", "k", "v", "bias") and layout.dtype != "i1":
            arguments[name][...] = source.array(layout.shape, layout.dtype, amplitude if name == "q" else 1)
    random = source.random
    for name, low, high in (("k_scale", 0.5, 1.5), ("v_scale", 0.5, 2), ("sinks", 0, 6), ("alibi_slopes", 0, 0.25)):
        if name in arguments:
            _assign(arguments, name, random.uniform(low, high, np.shape(arguments[name])))
    if problem.linear and options.is_default_range:
        _sharpen(arguments)
    _choose_keys(problem, arguments, random)
    return arguments


def _assign(arguments: dict[str, Any], name: str, values: Any) -> None:
    if isinstance(arguments[name], float):
        arguments[name] = float(np.float32(values))
    else:
        arguments[name][...] = values


def _sharpen(arguments: dict[str, Any]) -> None:
    """Linear attention's weights are sums over the features, so all would be alike and O near zero.

    Here one feature rules each row, and V follows K.
    """
    q, k, v = (arguments[name] for name in "qkv")
    rows, depth = q.shape[2:]
    q[...] = q.astype(np.float32) + _FAINT_FEATURE * (np.arange(rows)[:, None] % depth != np.arange(depth))
    v[...] = v.astype(np.float32) / 2 + k[..., np.arange(v.shape[3]) % depth].astype(np.float32)


def _choose_keys(problem: ServingProblem, arguments: dict[str, Any], random: np.random.Generator) -> None:
    """Fills the block table, the sparse blocks and a boolean bias."""
    if problem.bias_type == "bool":
        arguments["bias"][...] = random.random(arguments["bias"].shape) < 0.75
    if page := problem.page_size:
        # The pool's first and last pages stay unused, since that is where a clamped entry would lead.
        table = arguments["block_table"]
        table[...] = 1 + random.permutation(len(arguments["k"]) - 2)[: table.size].reshape(table.shape)
        for entry, pages in enumerate(table):
            visible = problem.visible_keys(entry)
            pages[: visible.start // page] = -1
            pages[-(-visible.stop // page) if visible else 0 :] = -1
    if (density := problem.block_density) is not None:
        shape = arguments["block_indices" if problem.block_lists else "block_mask"].shape
        ranks = random.permuted(np.broadcast_to(np.arange(shape[3]), shape), axis=3)
        present = ranks < np.maximum(np.floor(density * shape[3] + random.random((*shape[:3], 1))), density > 0)
        if problem.block_lists:
            # The absent blocks follow the listed ones, where a count read wrongly would find them.
            arguments["block_indices"][...] = np.argsort(~present, axis=3, kind="stable")
            arguments["block_counts"][...] = present.sum(axis=3)
        else:
            arguments["block_mask"][...] = present


def edge_arguments(problem: ServingProblem) -> dict[str, Any]:
    """As in rockgen.verify.edges, with other values in each sequence and head. All that no row may see is NaN."""
    attention, arguments, random = problem.attention, blank_arguments(problem), np.random.default_rng(0)
    _choose_keys(problem, arguments, random)
    # Where V takes all of K's columns, none is left to hold the score.
    has_score = not problem.linear and (not problem.latent_v or attention.head_dim_v < attention.head_dim_qk)
    arguments["q"][...] = 0
    arguments["q"][..., -1] = SCORE * has_score / KEY * inverse_scale(attention)
    if problem.alibi:
        arguments["alibi_slopes"][...] = 0
    if problem.sinks:
        product = float(arguments["q"].flat[-1]) * KEY * arguments["scale"]
        arguments["sinks"][...] = problem.softcap * math.tanh(product / problem.softcap) if problem.softcap else product
    if problem.kv_scale:
        for name in ("k_scale", "v_scale"):
            _assign(arguments, name, 2.0 ** random.integers(0, 4, np.shape(arguments[name])))
    _fill_cache(problem, arguments)
    if attention.with_attn_bias and problem.bias_type != "bool":
        _fill_bias(problem, arguments["bias"])
    return arguments


def with_stray_pages(problem: ServingProblem, arguments: dict[str, Any]) -> dict[str, Any]:
    """Makes some pages absent. One sequence, unless it is alone and all rows see the same, gets one past the pool."""
    attention, table = problem.attention, arguments["block_table"].copy()
    random = np.random.default_rng([table.size, attention.seq_len_q])
    for entry, pages in enumerate(table):
        (visible,) = np.nonzero(pages >= 0)
        if not len(visible):
            continue
        # One page, or a share of them up to all.
        is_absent = random.random(len(visible)) < random.choice([0, 0, 0.3, 0.3, 0.9])
        is_absent[random.integers(len(visible))] = True
        pages[visible[is_absent]] = random.choice([-1, -2, -(2**31)], is_absent.sum())
        if entry == len(table) - 1 and (entry > 0 or attention.causal or problem.bottom_right):
            pages[random.choice(visible[len(visible) // 2 :])] = random.choice([len(arguments["k"]), 2**31 - 1])
    return arguments | {"block_table": table}


def _fill_cache(problem: ServingProblem, arguments: dict[str, Any]) -> None:
    k, v = arguments["k"], arguments["v"]
    k[...], v[...] = np.nan, np.nan
    scales = [np.asarray(arguments.get(name, 1.0)) for name in ("k_scale", "v_scale")]
    key_scale, value_scale = (np.broadcast_to(s[:, None] if s.ndim == 1 else s, k.shape[:3]) for s in scales)
    is_used = np.zeros(k.shape[:3], bool)
    for entry, head in np.ndindex(problem.attention.g, k.shape[1]):
        visible = problem.visible_keys(entry)
        key = _in_present_blocks(problem, arguments, entry, head, np.arange(visible.start, visible.stop))
        where: tuple[Any, int, np.ndarray] = (
            0 if problem.cu_seqlens_k else entry,
            head,
            problem.keys_of(entry).start + key,
        )
        if problem.page_size:
            where = arguments["block_table"][entry, key // problem.page_size], head, key % problem.page_size
        values = edge_values(len(visible), v.shape[3], seed=entry * k.shape[1] + head)[key - visible.start]
        is_used[where], k[where] = True, 0
        k[(*where, -1)] = KEY / key_scale[where]
        v[where] = values * (EDGE_STEP / STEP) / value_scale[where][:, None]
    if problem.kv_scale == "token":
        arguments["k_scale"][~is_used] = arguments["v_scale"][~is_used] = np.nan


def _in_present_blocks(
    problem: ServingProblem, arguments: dict[str, Any], entry: int, kv_head: int, key: np.ndarray
) -> np.ndarray:
    """The keys whose block some row of the KV head's query heads has."""
    if problem.block_density is None:
        return key
    group = problem.attention.num_heads_q // problem.attention.num_heads_kv
    heads = entry, slice(kv_head * group, (kv_head + 1) * group)
    if problem.block_lists:
        indices = arguments["block_indices"][heads]
        blocks = indices[np.arange(indices.shape[-1]) < arguments["block_counts"][heads][..., None]]
    else:
        blocks = np.nonzero(arguments["block_mask"][heads])[-1]
    return key[np.isin(key // problem.block_sides[1], blocks)]


def _fill_bias(problem: ServingProblem, bias: np.ndarray) -> None:
    bias[...] = np.nan
    for entry in range(problem.attention.g):
        rows, visible, start = problem.rows_of(entry), problem.visible_keys(entry), problem.keys_of(entry).start
        own = slice(entry, entry + 1), slice(None), slice(rows.start, rows.stop)
        spans = zip((*own, slice(start + visible.start, start + visible.stop)), bias.shape, strict=True)
        bias[tuple(span if size > 1 else slice(None) for span, size in spans)] = 0
