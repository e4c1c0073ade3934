"""The problems of a sweep. They are valid by construction: each feature draws its fields to suit those before it."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from math import gcd, isqrt
from random import Random
from typing import Any

from rockgen.core.dtypes import INT32_MAX
from rockgen.core.row_classes import FEW_SEQUENCES
from rockgen.frontends.backward_call import MAX_HEAD_DIM
from rockgen.frontends.problem_fields import BIAS_AXES, DIFFERENTIABLE, FP8_NAMES, LINEAR_TAKES, SCALE_KINDS

Draft = dict[str, Any]  # A Problem's fields.

_TILES = (16, 32, 64, 64, 128, 128, 256)
_USUAL_HEAD_DIMS = (32, 64, 64, 64, 128, 128, 128, 16, 48, 80, 96, 192, 256)
_ALIGNED_HEAD_DIMS = (8, 24, 40, 72, 112, 136, 160, 224, 264, 320, 512, 576)
_LATENT_HEAD_DIMS = ((576, 512), (576, 512), (576, 512), (320, 256), (288, 256), (512, 512), (392, 328))
_ODD_HEAD_DIMS = (1, 2, 3, 4, 7, 12, 15, 17, 20, 31, 33, 36, 63, 65, 100, 127, 129, 130, 257)
_MOST_KEYS, _MOST_BACKWARD_LENGTH = 2200, 1100


class Dice(Random):
    """Random numbers that favour the edges of tiles and windows."""

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def between(self, low: int, high: int, *marks: int) -> int:
        """From `low` to `high`: mostly at or beside either end, a multiple of a tile, or one of `marks`."""
        anywhere, tile = self.randint(low, high), self.choice(_TILES)
        if self.chance(0.25):
            return anywhere
        border = -(-anywhere // tile) * tile
        edge = self.choice([low, high, border, border, border, *marks])
        return min(max(edge + self.choice((-1, 0, 0, 1)), low), high)


def _head_dim(dice: Dice) -> int:
    return dice.choice(dice.choices((_USUAL_HEAD_DIMS, _ALIGNED_HEAD_DIMS, _ODD_HEAD_DIMS), (13, 3, 4))[0])


def forward_sizes(dice: Dice, multiply_adds: int) -> Draft:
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
        "dtype": dice.choices(("f16", "bf16", "f32", "i8"), (8, 7, 2, 3))[0],
        "g": batch,
        "num_heads_q": heads,
        "num_heads_kv": kv_heads,
        "seq_len_q": rows,
        "seq_len_k": keys,
        "head_dim_qk": depth,
        "head_dim_v": value_depth,
    }


def backward_sizes(dice: Dice, multiply_adds: int) -> Draft:
    """Rows and keys both come in tiles here, so neither is favoured."""
    dims = (size for size in iter(lambda: _head_dim(dice), 0) if size <= MAX_HEAD_DIM)
    depth = next(dims)
    depth, value_depth = dice.choices(((depth, depth), (depth, next(dims)), (192, 128)), (13, 6, 1))[0]
    # A head costs at least one tile, however short it is.
    pairs = multiply_adds // (max(depth, 32) + max(value_depth, 32))
    batch, kv_heads, group = dice.choice((1, 1, 2, 2, 3)), dice.choice((1, 1, 2, 3)), dice.choice((1, 1, 2, 2, 3, 4, 7))
    while batch * kv_heads * group > max(pairs // 128**2, 4):
        batch, kv_heads, group = (max(size - dice.randint(0, 1), 1) for size in (batch, kv_heads, group))
    pairs //= batch * kv_heads * group
    side = min(isqrt(pairs), _MOST_BACKWARD_LENGTH)
    rows = keys = max(dice.between(1, side) for _ in range(dice.choice((1, 2, 3))))
    if dice.chance(0.6):
        other = dice.between(1, min(pairs // max(rows, 64), _MOST_BACKWARD_LENGTH), rows)
        rows, keys = dice.sample((rows, other), 2)
    sizes = {"g": batch, "num_heads_q": kv_heads * group, "num_heads_kv": kv_heads, "seq_len_q": rows}
    sizes |= {"seq_len_k": keys, "head_dim_qk": depth, "head_dim_v": value_depth}
    return {"dtype": dice.choices(("f16", "bf16", "f32"), (4, 4, 1))[0], **sizes, "dynamic": True, "backward": True}


def switch(name: str) -> Callable[[Dice, Draft], None]:
    return lambda _, flags: flags.update({name: True})


def _last_valid_key(dice: Dice, flags: Draft) -> None:
    flags["last_valid_kv_index"] = [dice.between(0, flags["seq_len_k"] - 1) for _ in range(flags["g"])]


def _window(dice: Dice, flags: Draft) -> None:
    if flags["seq_len_k"] > 1:
        last = dice.choice(flags["last_valid_kv_index"])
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
    flags |= {"with_attn_bias": True, "trans_bias": dice.chance(0.3)}


def _splits(dice: Dice, flags: Draft) -> None:
    flags["split_kv"] = dice.choice((1, 1, 2, 3, 4, 8, 33) if flags["seq_len_q"] < 64 else (1, 2, 3))
    if flags["split_kv"] > 1:
        flags["return_lse"] = True


def _pages(dice: Dice, flags: Draft) -> None:
    flags["page_size"] = dice.choice((1, 2, 5, 8, 16, 16, 32, 48, 64, 64, 128, 256))
    flags["pool_layout"] = dice.choice(("hnd", "nhd"))
    if flags["seq_len_k"] % flags["page_size"]:
        flags.setdefault("last_valid_kv_index", [flags["seq_len_k"] - 1] * flags["g"])


def _float_type(flags: Draft) -> str:
    return "bf16" if flags["dtype"] in FP8_NAMES else flags["dtype"].replace("i8", "f16")


def _latent(dice: Dice, flags: Draft) -> None:
    flags |= {"latent_v": True, "trans_k": True, "trans_v": False, "dtype": _float_type(flags)}
    flags["head_dim_v"] = min(flags["head_dim_v"], flags["head_dim_qk"])
    if flags["g"] * flags["num_heads_q"] * flags["seq_len_q"] * flags["seq_len_k"] < 2**16 and dice.chance(0.6):
        depth, value_depth = dice.choice(_LATENT_HEAD_DIMS)
        flags |= {"head_dim_qk": depth, "head_dim_v": value_depth}


def _fp8(dice: Dice, flags: Draft) -> None:
    flags |= {"kv_type": dice.choice((*FP8_NAMES, "i8")), "dtype": _float_type(flags)}
    if dice.chance(0.8):
        flags["kv_scale"] = dice.choice(SCALE_KINDS)
    if flags.get("kv_scale") == "token" and dice.chance(0.4):
        both = gcd(flags["head_dim_qk"], flags["head_dim_v"])
        flags["kv_scale_group"] = gcd(both, dice.choice((8, 16, 32, 64, 128)))


def _much_read_keys(dice: Dice, flags: Draft) -> None:
    heads, depth = dice.choice((7, 8, 16)), dice.choice((32, 64, 80, 128))
    flags |= {"g": dice.choice((1, 1, 2)), "num_heads_q": heads, "num_heads_kv": 1, "dynamic": True, "trans_k": True}
    flags |= {"seq_len_q": dice.between(3300 // heads, 3700 // heads), "seq_len_k": dice.between(2048, 2600)}
    flags |= {"head_dim_qk": depth, "head_dim_v": depth, "dtype": dice.choice(("f16", "bf16"))}


def _much_read_fp8_values(dice: Dice, flags: Draft) -> None:
    del flags["kv_type"]
    if flags.get("page_size", 0) % 8:  # wgmma takes no such pages in fp8.
        del flags["page_size"], flags["pool_layout"]
    flags |= {"dtype": "e4m3", "kv_scale": "head", "kv_scale_group": None, "trans_q": False, "trans_v": False}
    flags["head_dim_v"] = dice.choice((144, 192, 256))
    flags["seq_len_q"] = dice.between(7700, 8200) // flags["num_heads_q"]


def _usual_layout(dice: Dice, flags: Draft, heads: int, kv_heads: int, depth: int) -> None:
    flags |= {"num_heads_q": heads, "num_heads_kv": kv_heads, "head_dim_qk": depth, "head_dim_v": depth}
    flags |= {"dtype": dice.choice(("f16", "bf16")), "dynamic": True, "trans_k": True}


def _mixed_batch(dice: Dice, flags: Draft) -> None:
    kv_heads, draft = dice.choice((1, 2)), dice.choice((1, 1, 3, 4, 16))
    _usual_layout(dice, flags, kv_heads * dice.choice((1, 2, 4, 7)), kv_heads, dice.choice((64, 64, 96, 128, 128, 256)))
    lengths = [dice.choice((0, 1, 1, draft)) for _ in range(dice.randint(FEW_SEQUENCES, 2 * FEW_SEQUENCES))]
    lengths += [dice.between(1, 300) for _ in range(dice.choice((1, 1, 2)))]
    dice.shuffle(lengths)
    flags |= {"g": len(lengths), "cu_seqlens_q": list(accumulate(lengths, initial=0))}
    flags |= {"seq_len_q": sum(lengths) + dice.choice((0, 0, 3)), "seq_len_k": dice.between(200, 1200)}


def _tall_decode(dice: Dice, flags: Draft) -> None:
    _usual_layout(dice, flags, dice.choice((8, 16)), 1, dice.choice((64, 128)))
    flags |= {"g": dice.randint(1, 8), "seq_len_q": dice.between(5, 16), "seq_len_k": dice.between(200, _MOST_KEYS)}


def _latent_decode(dice: Dice, flags: Draft) -> None:
    depth, value_depth = dice.choice(_LATENT_HEAD_DIMS)
    _usual_layout(dice, flags, dice.choice((16, 20, 32, 64, 128)), 1, depth)
    flags |= {"g": dice.randint(1, 3), "seq_len_q": dice.randint(1, 4), "seq_len_k": dice.between(1, 1200)}
    flags |= {"latent_v": True, "head_dim_v": value_depth}


def _fp8_prefill(dice: Dice, flags: Draft) -> None:
    _usual_layout(dice, flags, dice.choice((2, 4, 6)), dice.choice((1, 2)), dice.choice((64, 96, 128, 128, 192, 256)))
    flags |= {"g": dice.randint(1, 2), "seq_len_q": dice.between(17, 400), "seq_len_k": dice.between(1, 1200)}
    flags |= {"dtype": "e4m3", "q_scale": dice.choice(SCALE_KINDS), "kv_scale": dice.choice(("tensor", "head"))}


def _long_row_window(dice: Dice, flags: Draft) -> None:
    flags["causal_look_back"] = dice.between(1900, 2600)


def _fp8_queries(dice: Dice, flags: Draft) -> None:
    flags["dtype"] = dice.choices(FP8_NAMES, (6, 3, 1))[0]
    if dice.chance(0.85):
        del flags["kv_type"]
    if dice.chance(0.8):
        flags["q_scale"] = dice.choice(SCALE_KINDS)
    if dice.chance(0.6):  # As Hopper's wgmma takes it.
        flags |= {"trans_q": False, "trans_k": True, "trans_v": False, "kv_scale": "head", "kv_scale_group": None}


def _output_type(dice: Dice, flags: Draft) -> None:
    flags["out_type"] = dice.choice(("f16", "f32", *FP8_NAMES))
    if dice.chance(0.7):
        flags["out_scale"] = dice.choice(SCALE_KINDS)


def _packed(axis: str) -> Callable[[Dice, Draft], None]:
    def pack(dice: Dice, flags: Draft) -> None:
        if axis == "k" and ("page_size" in flags or dice.chance(0.1 if "cu_seqlens_q" in flags else 0.9)):
            return
        longest = flags[f"seq_len_{axis}"]
        lengths = [longest, *(dice.between(0, longest) for _ in range(flags["g"] - 1))]
        if axis == "q" and dice.chance(0.4):  # A prefill among decodes.
            lengths[1:] = (min(dice.choice((1, 1, 1, 3)), longest) for _ in lengths[1:])
        dice.shuffle(lengths)
        flags[f"cu_seqlens_{axis}"] = list(accumulate(lengths, initial=0))
        flags[f"seq_len_{axis}"] = sum(lengths) + dice.choice((0, 0, 0, 3))

    return pack


def _left_padding(dice: Dice, flags: Draft) -> None:
    lasts = flags.get("last_valid_kv_index", [flags["seq_len_k"] - 1] * flags["g"])
    flags["first_valid_kv_index"] = [dice.between(-1, last + 1) for last in lasts]


def _bottom_right(dice: Dice, flags: Draft) -> None:
    if "prefix_offset" not in flags:
        flags["bottom_right"] = True


def _bias_form(dice: Dice, flags: Draft) -> None:
    flags["bias_broadcast"] = [axis for axis in BIAS_AXES if dice.chance(0.4)] or None
    flags["bias_type"] = dice.choice(("f32", "bool", _float_type(flags)))


def _softcap(dice: Dice, flags: Draft) -> None:
    flags["softcap"] = dice.choice((1.5, 30.0, 50.0))


def _sparse(dice: Dice, flags: Draft) -> None:
    flags["block_density"] = dice.choice((0.0, 0.2, 0.5, 0.5, 0.8, 1.0))
    flags["block_size"] = [dice.choice((16, 32, 48, 64, 128, 128)) for _ in "qk"]
    flags["block_lists"] = dice.chance(0.5)


def _top_k(dice: Dice, flags: Draft) -> None:
    """Each row costs as much as a decode."""
    decodes = flags["seq_len_q"] * flags["num_heads_kv"] * (1 if "cu_seqlens_q" in flags else flags["g"])
    if decodes <= 128:
        for name in [name for name in flags if "bias" in name or name.startswith(("block_", "with_", "alibi", "tree"))]:
            del flags[name]
        flags |= {
            "top_k": dice.between(1, min(flags["seq_len_k"] + 8, 8192 // decodes)),
            "dtype": flags["dtype"].replace("i8", "f16"),
        }


def _linear(dice: Dice, flags: Draft) -> None:
    """It takes none of the other features."""
    for name in flags.keys() - LINEAR_TAKES:
        del flags[name]
    flags |= {"linear": True, "causal": False, "dtype": _float_type(flags)}
    if dice.chance(0.6):
        length = min(max(flags["seq_len_q"], flags["seq_len_k"] // flags["num_heads_q"]), 600)
        flags |= {"causal": True, "seq_len_q": length, "seq_len_k": length}
    if dice.chance(0.3):
        flags["linear_eps"] = dice.choice((1e-6, 0.5))


def _key_ranges(dice: Dice, flags: Draft) -> None:
    if not flags.keys() & {"top_k", "linear"}:
        flags["key_ranges"] = True


def _dropout(dice: Dice, flags: Draft) -> None:
    if not flags.keys() & {"top_k", "linear"} and flags["dtype"] not in (*FP8_NAMES, "i8"):
        flags["dropout"] = dice.choices((0.1, 0.5, 0.9, 1.0), (8, 4, 2, 1))[0]


def _wide_output(dice: Dice, flags: Draft) -> None:
    flags["out_type"] = "f32"


def _shared_values(dice: Dice, flags: Draft) -> None:
    flags |= {"latent_v": True, "trans_k": True, "trans_v": False}
    flags["head_dim_v"] = min(flags["head_dim_v"], flags["head_dim_qk"])


def _further_gradients(dice: Dice, flags: Draft) -> None:
    given = {*flags, *["with_attn_bias"] * ("bias_type" in flags)}
    given -= {"with_attn_bias"} if flags.get("bias_type") == "bool" else set()
    names = [name for name, field in DIFFERENTIABLE.items() if field in given and dice.chance(0.8)]
    flags["gradients_of"] = dice.sample(names, len(names)) or None


# The share of samples that try a feature, what draws its fields, and the field that it needs.
Features = tuple[tuple[float, Callable[[Dice, Draft], None], str | None], ...]
FEATURES: Features = (
    (0.55, _last_valid_key, None),
    (0.5, _window, "last_valid_kv_index"),
    (0.35, _causal, None),
    (0.25, _prefix, None),
    (0.25, _row_window, None),
    (0.3, _scale, None),
    (0.1, switch("with_attn_scale"), None),
    (0.18, _bias, None),
    (0.15, switch("trans_q"), None),
    (0.7, switch("trans_k"), None),
    (0.15, switch("trans_v"), None),
    (0.15, switch("trans_o"), None),
    (0.35, switch("return_lse"), None),
    (0.22, _splits, None),
    (0.5, switch("dynamic"), None),
    (0.4, _pages, "dynamic"),
    (0.18, _latent, "dynamic"),
    (0.35, _fp8, "dynamic"),
    (0.45, _fp8_queries, "kv_type"),
    (0.1, _output_type, "dynamic"),
    (0.2, _left_padding, "dynamic"),
    (0.25, _packed("q"), "dynamic"),
    (1.0, _packed("k"), "dynamic"),
    (0.35, _bottom_right, "dynamic"),
    (0.15, _bias_form, "dynamic"),
    (0.18, switch("alibi"), "dynamic"),
    (0.18, _softcap, "dynamic"),
    (0.22, switch("sinks"), "dynamic"),
    (0.25, _sparse, "dynamic"),
    (0.12, switch("tree_mask"), "dynamic"),
    (0.25, _top_k, "dynamic"),
    (0.08, _linear, "dynamic"),
)
BACKWARD_FEATURES: Features = (
    (0.3, _last_valid_key, None),
    (0.4, _window, "last_valid_kv_index"),
    (0.35, _causal, None),
    (0.15, _prefix, None),
    (0.25, _row_window, None),
    (0.5, _scale, None),
    (0.07, switch("with_attn_scale"), None),
    (0.12, _bias, None),
    (0.06, switch("trans_q"), None),
    (0.9, switch("trans_k"), None),
    (0.06, switch("trans_v"), None),
    (0.06, switch("trans_o"), None),
    (0.03, _shared_values, None),
    (0.05, _wide_output, None),
    (0.15, _left_padding, None),
    (0.25, _packed("q"), None),
    (1.0, _packed("k"), None),
    (0.2, _bottom_right, None),
    (0.18, _bias_form, None),
    (0.15, switch("alibi"), None),
    (0.15, _softcap, None),
    (0.22, switch("sinks"), None),
    (0.18, _sparse, None),
    (0.05, switch("tree_mask"), None),
    (0.3, switch("d_lse"), None),
    (0.3, switch("deterministic"), None),
    (1.0, _further_gradients, None),
)
# Drawn after all else, so an entry that is added here leaves the samples without it as they were.
LAST_FEATURES: Features = (
    (0.15, _dropout, "dynamic"),
    (0.1, _key_ranges, "dynamic"),
)
# Hopper widens or transposes a cache of bytes once only where it is larger than the others, and most of it is visible.
PREPARED_CACHE: Features = (
    (1.0, _much_read_keys, None),
    (1.0, _fp8, None),
    (0.5, _pages, None),
    (0.35, _much_read_fp8_values, None),
    (0.5, _packed("q"), None),
    (1.0, _packed("k"), None),
    (0.6, _bottom_right, None),
    (0.25, _long_row_window, "bottom_right"),
    (0.15, _left_padding, None),
    (0.2, _softcap, None),
    (0.3, switch("return_lse"), None),
)
_SERVING: Features = (
    (0.9, _last_valid_key, None),
    (0.7, _pages, None),
    (0.7, _bottom_right, None),
    (0.2, _window, "last_valid_kv_index"),
    (0.15, _left_padding, None),
    (0.15, _softcap, None),
    (0.2, switch("sinks"), None),
    (0.15, _output_type, None),
    (0.3, switch("return_lse"), None),
)
MIXED_BATCH: Features = ((1.0, _mixed_batch, None), *_SERVING, (0.25, _fp8, None), (0.4, _fp8_queries, "kv_type"))
# Hopper has kernels of their own for these, which FEATURES would seldom reach. Each comes with its share.
HOPPER_PATHS: tuple[tuple[Features, float], ...] = (
    (FEATURES, 0.88),
    (MIXED_BATCH, 0.03),
    (((1.0, _tall_decode, None), *_SERVING, (0.25, _fp8, None)), 0.02),
    (((1.0, _latent_decode, None), *_SERVING), 0.03),
    (((1.0, _fp8_prefill, None), *_SERVING, (0.25, _packed("q"), None), (1.0, _packed("k"), None)), 0.04),
)
