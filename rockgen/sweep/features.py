"""The problems of a sweep. They are valid by construction: each feature draws its flags to suit those before it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rockgen.core.dtypes import INT32_MAX
from rockgen.sweep.dice import Dice

Draft = dict[str, Any]

_USUAL_HEAD_DIMS = (32, 64, 64, 64, 128, 128, 128, 16, 48, 80, 96, 192, 256)
_ALIGNED_HEAD_DIMS = (8, 24, 40, 72, 112, 136, 160, 224, 264, 320, 512, 576)
_ODD_HEAD_DIMS = (1, 2, 3, 4, 7, 12, 15, 17, 20, 31, 33, 36, 63, 65, 100, 127, 129, 130, 257)
_MOST_KEYS = 2200


def draw_flags(dice: Dice, multiply_adds: int) -> Draft:
    """A problem of at most about that much work."""
    flags = _sizes(dice, multiply_adds)
    for probability, feature in FEATURES:
        if dice.chance(probability):
            feature(dice, flags)
    return flags


def _head_dim(dice: Dice) -> int:
    return dice.choice(dice.choices((_USUAL_HEAD_DIMS, _ALIGNED_HEAD_DIMS, _ODD_HEAD_DIMS), (13, 3, 4))[0])


def _sizes(dice: Dice, multiply_adds: int) -> Draft:
    depth = _head_dim(dice)
    value_depth = depth if dice.chance(0.65) else _head_dim(dice)
    batch, kv_heads = dice.choice((1, 1, 2, 2, 3, 5)), dice.choice((1, 1, 2, 3))
    heads = kv_heads * dice.choice((1, 1, 1, 2, 3, 4, 6, 8, 16, 17))
    # A key costs the emulator as much as one row tile, however few rows use it.
    pairs = multiply_adds // (max(depth, 32) + max(value_depth, 32))
    most_rows = 1 if dice.chance(0.25) else 17 if dice.chance(0.2) else 600
    rows = dice.between(1, max(min(most_rows, pairs // (batch * heads * 160)), 1))
    most_keys = min(pairs // (batch * max(heads * rows, 64 * kv_heads)), dice.choice((70, 600, 600, _MOST_KEYS)))
    keys = max(dice.between(1, max(most_keys, 1), rows) for _ in range(dice.choice((1, 2, 2))))
    return {
        "t": dice.choices(("f16", "bf16", "f32", "i8"), (8, 7, 2, 3))[0],
        "g": batch,
        "num_heads_q": heads,
        "num_heads_kv": kv_heads,
        "seq_len_q": rows,
        "seq_len_k": keys,
        "head_dim_qk": depth,
        "head_dim_v": value_depth,
    }


def switch(name: str) -> Callable[[Dice, Draft], None]:
    return lambda _, flags: flags.update({name: True})


def _last_valid_key(dice: Dice, flags: Draft) -> None:
    flags["last_valid_kv_index"] = [dice.between(0, flags["seq_len_k"] - 1) for _ in range(flags["g"])]


def _window(dice: Dice, flags: Draft) -> None:
    if (lasts := flags.get("last_valid_kv_index")) and flags["seq_len_k"] > 1:
        last = dice.choice(lasts)
        # The second mark puts the window's first key at a tile's edge.
        flags["sliding_window_look_back"] = dice.between(1, flags["seq_len_k"] - 1, last, last - dice.between(0, last))


def _causal(dice: Dice, flags: Draft) -> None:
    if flags["seq_len_q"] > 17 or dice.chance(0.2):  # With few rows, it would hide nearly every key.
        flags["causal"] = True


def _prefix(dice: Dice, flags: Draft) -> None:
    rows, keys = flags["seq_len_q"], flags["seq_len_k"]

    def offset(last: int) -> int:
        if dice.chance(0.05):
            return dice.choice((-INT32_MAX - 1, INT32_MAX, INT32_MAX - rows))
        return last + 1 - rows if dice.chance(0.5) else dice.between(-rows, keys, 0)

    flags["prefix_offset"] = [offset(last) for last in flags.get("last_valid_kv_index", [keys - 1] * flags["g"])]


def _row_window(dice: Dice, flags: Draft) -> None:
    if "prefix_offset" in flags or flags["seq_len_q"] > 1:
        longest = flags["seq_len_k"] if "prefix_offset" in flags else flags["seq_len_q"]
        flags["causal_look_back"] = INT32_MAX if dice.chance(0.03) else dice.between(0, longest)


def _scale(dice: Dice, flags: Draft) -> None:
    flags["scale"] = dice.choice((0.125, 0.0883883, 0.3, 2.0, -0.25))


def _bias(dice: Dice, flags: Draft) -> None:
    flags["with-attn-bias"] = True
    if dice.chance(0.3):
        flags["transBias"] = True


def _splits(dice: Dice, flags: Draft) -> None:
    flags["split_kv"] = dice.choice((1, 1, 2, 3, 4, 8, 33) if flags["seq_len_q"] < 64 else (1, 2, 3))
    if flags["split_kv"] > 1:
        flags["return_lse"] = True


# The share of samples that try a feature, and what draws its flags.
FEATURES: tuple[tuple[float, Callable[[Dice, Draft], None]], ...] = (
    (0.55, _last_valid_key),
    (0.5, _window),
    (0.35, _causal),
    (0.25, _prefix),
    (0.25, _row_window),
    (0.3, _scale),
    (0.1, switch("with-attn-scale")),
    (0.18, _bias),
    (0.15, switch("transQ")),
    (0.7, switch("transK")),
    (0.15, switch("transV")),
    (0.15, switch("transO")),
    (0.35, switch("return_lse")),
    (0.22, _splits),
)
