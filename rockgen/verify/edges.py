"""Data on which one key too many, or too few, changes O by as much as O itself, however many keys there are.

All keys of a row get the same score, and V[j] = r[j + 1] - r[j] for random bits r. The sum over any run of keys is
then -1, 0 or 1, and exact in every type, so O is that sum over the number of keys.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from rockgen.frontends.problem import Problem
from rockgen.frontends.problem_fields import FP8_NAMES
from rockgen.verify.data import blank_inputs, choose_keys, logical, scalars_of, static_spec

# Keeps STEP / keys a normal f16 number up to two million keys. FNUZ ends at 240.
STEP = 128
# Far below zero, so that a key of zero padding would outweigh all the real ones.
SCORE = -16
KEY = 4


def edge_step(problem: Problem) -> int:
    return STEP // 2 if problem.kv_type == "i8" else STEP


def edge_values(keys: int, columns: int, seed: int = 0, step: int = STEP) -> np.ndarray:
    """V for one head. Column 0 alternates in sign, so no key is zero throughout."""
    bits = np.random.default_rng(seed).integers(0, 2, (keys + 1, columns), dtype=np.int8)
    bits[:, 0] = np.arange(keys + 1) % 2
    return np.diff(bits, axis=0) * np.int16(step)


def edge_inputs(problem: Problem) -> list[np.ndarray]:
    """One array per argument, with another V in each sequence and head. All that no row may see is NaN."""
    inputs, random = blank_inputs(problem), np.random.default_rng(0)
    arrays, scale = logical(problem, inputs), problem.scale or 1
    choose_keys(problem, arrays, random)
    # Undoes the problem's scale, as far as Q's type can hold the factor.
    reach = 2**5 if problem.dtype in FP8_NAMES else 2**10
    unscale = math.copysign(min(max(1 / abs(scale), 1 / reach), reach), scale)
    # Where V takes all of K's columns, none is left to hold the score.
    has_score = not problem.linear and (not problem.latent_v or problem.head_dim_v < problem.head_dim_qk)
    arrays["q"][..., -1] = SCORE * has_score / KEY * (1 if problem.dtype == "i8" else unscale)
    score = float(arrays["q"].flat[-1]) * KEY * (1 if problem.scale is None else problem.scale)
    score *= unscale if problem.dtype == "i8" else 1
    score *= scalars_of(problem).get("q_scale", 1)
    sink = problem.softcap * math.tanh(score / problem.softcap) if problem.softcap else score
    for name, value in (("quant_scale", unscale), ("scale", 1), ("sinks", sink), ("q_scale", 1), ("out_scale", 1)):
        if name in arrays:
            arrays[name][...] = value
    for name in sorted(arrays.keys() & {"k_scale", "v_scale"}):
        arrays[name][...] = 2.0 ** random.integers(0, 3 if problem.kv_type == "i8" else 4, arrays[name].shape)
    _fill_cache(problem, arrays)
    return list(inputs.values())


def with_stray_pages(problem: Problem, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Makes some pages absent. One sequence, unless it is alone and all rows see the same, gets one past the pool."""
    place = [array.name for array in problem.call.inputs].index("block_table")
    table, pool = np.array(inputs[place], order="C"), problem.arrays["k"].shape[0]
    random = np.random.default_rng([table.size, problem.seq_len_q])
    for entry, pages in enumerate(table):
        (visible,) = np.nonzero(pages >= 0)
        if not len(visible):
            continue
        # One page, or a share of them up to all.
        is_absent = random.random(len(visible)) < random.choice([0, 0, 0.3, 0.3, 0.9])
        is_absent[random.integers(len(visible))] = True
        pages[visible[is_absent]] = random.choice([-1, -2, -(2**31)], is_absent.sum())
        if entry == len(table) - 1 and (entry > 0 or problem.causal):
            pages[random.choice(visible[len(visible) // 2 :])] = random.choice([pool, 2**31 - 1])
    return [*inputs[:place], table, *inputs[place + 1 :]]


def _fill_cache(problem: Problem, arrays: Mapping[str, np.ndarray]) -> None:
    """K, V, their scales and the bias."""
    k, v, spec = arrays["k"], arrays["v"], static_spec(problem)
    bias = arrays["bias"] if problem.with_attn_bias and problem.bias_type != "bool" else np.zeros((1, 1, 1, 1))
    k[...], v[...], bias[...] = 0 if k.dtype == np.int8 else np.nan, 127 if v.dtype == np.int8 else np.nan, np.nan
    scales = [np.asarray(arrays.get(name, scalars_of(problem).get(name, 1.0))) for name in ("k_scale", "v_scale")]
    key_scale, value_scale = map(_by_element, scales, (k, v))
    is_used = np.zeros(k.shape[:3], bool)
    for number in range(problem.g):
        entry = spec.entry(number, problem.lengths)
        visible = range(entry.visible().begin, entry.visible().end)
        own = range(number, number + 1), range(spec.heads), entry.rows, visible
        spans = zip(own, bias.shape, strict=True)
        bias[tuple(slice(span.start, span.stop) if size > 1 else slice(None) for span, size in spans)] = 0
        for head in range(k.shape[1]):
            own_keys = np.arange(visible.start, visible.stop) - entry.keys.start
            key = _in_present_blocks(problem, arrays, number, head, own_keys) + entry.keys.start
            where = np.array(0 if problem.cu_seqlens_k else number), head, key
            if problem.page_size:
                where = arrays["block_table"][number, key // problem.page_size], head, key % problem.page_size
            values = edge_values(len(visible), v.shape[3], seed=number * k.shape[1] + head, step=edge_step(problem))
            is_used[where], k[where] = True, 0
            k[(*where, -1)] = KEY / key_scale[(*where, -1)]
            v[where] = values[key - visible.start] / value_scale[where]
    if problem.kv_scale == "token":
        arrays["k_scale"][~is_used] = arrays["v_scale"][~is_used] = np.nan


def _by_element(scale: np.ndarray, cache: np.ndarray) -> np.ndarray:
    if scale.ndim == cache.ndim:
        return np.repeat(scale, cache.shape[-1] // scale.shape[-1], axis=-1)
    return np.broadcast_to(scale[:, None, None] if scale.ndim == 1 else scale[..., None], cache.shape)


def _in_present_blocks(
    problem: Problem, arrays: Mapping[str, np.ndarray], entry: int, kv_head: int, key: np.ndarray
) -> np.ndarray:
    """The keys whose block some row of the KV head's query heads has."""
    if problem.block_density is None:
        return key
    group = problem.num_heads_q // problem.num_heads_kv
    heads = entry, slice(kv_head * group, (kv_head + 1) * group)
    if problem.block_lists:
        indices = arrays["block_indices"][heads]
        blocks = indices[np.arange(indices.shape[-1]) < arrays["block_counts"][heads][..., None]]
    else:
        blocks = np.nonzero(arrays["block_mask"][heads])[-1]
    return key[np.isin(key // problem.block_sides[1], blocks)]
